"""A model's posterior as weighted nodes: integrated, or at a plug-in estimate."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from partialpool.arrays import Floats
from partialpool.errors import InputError
from partialpool.inference.plugin import Estimate, estimate
from partialpool.inference.probes import Probes, existing
from partialpool.integrate.choose import at_point, integrate
from partialpool.integrate.target import Function, Integral, Nodes, Point, Target
from partialpool.models.base import Family, Model

THINNING_SHARE = 0.25  # of the tolerance
QUANTILE_SHARE = 0.08
INNER_SHARE = 0.05
MAX_RHAT = 1.01


@dataclass(frozen=True)
class Accuracy:
    """How the integral was done. `error` is in posterior SDs, and bounds any reported number's."""

    method: str
    hyperparameters: int
    evaluations: int
    error: float
    tolerance: float
    ess: float | None = None  # importance sampling: a share of its points; NUTS: the least bulk ESS
    draws: int | None = None  # this and the rest are for NUTS
    rhat: float | None = None
    divergences: int | None = None
    reason: str = ""  # why the default method handed over to NUTS

    @property
    def met(self) -> bool:
        return self.error <= self.tolerance and (self.rhat or 1) <= MAX_RHAT


@dataclass(frozen=True)
class Posterior:
    model: Model
    integral: Integral
    table_nodes: Nodes  # few, and good for every group's own values
    accuracy: Accuracy
    theta: Function  # from the integral's points
    centre: Floats  # a central theta (1, D)
    plugin: Estimate | None = None
    coordinates: Function = np.asarray  # in the model's space, from the integral's points

    @property
    def log_evidence(self) -> float | None:
        flat = any(p.flat for p in self.model.parameters)
        return None if flat or np.isnan(self.integral.log_value) else float(self.integral.log_value)


def plug_in(model: Family) -> Posterior:
    found, request = estimate(model.refined() or model), model.request
    integral = at_point(f"plug-in ({request.method})", Point(found.theta[0]), np.nan)
    error = QUANTILE_SHARE * request.tolerance if found.converged else np.inf
    accuracy = Accuracy(integral.method, len(model.space.axes), 1, error, request.tolerance)
    return Posterior(model, integral, integral.nodes, accuracy, np.asarray, found.theta, found)


def log_posterior(model: Model, points: Floats) -> Floats:
    theta, log_prior = model.space.decode(points)
    return model.log_likelihood(theta) + log_prior


def integrate_model(model: Model) -> Posterior:
    space, tolerance, theta = model.space, model.request.tolerance, model.space.values

    # A known value has no error, and a derived one, being a power of a scale, is judged by its log.
    free = np.array([p.free for p in model.reported], bool)
    derived = np.array([p.prior is None for p in model.reported], bool)
    floors = np.array([p.least_unit for p in model.reported])
    moments = existing(model.moment_bounds())

    def report(points: Floats) -> Floats:
        values = model.report(theta(points))
        with np.errstate(divide="ignore"):
            return (
                np.vstack([values[free], np.log(values[derived])])
                if derived.any()
                else values[free]
            )

    def watch(points: Floats) -> Floats:
        values, powers = theta(points), (moments / 2)[derived & (moments > 0), None]
        heavy = (
            model.report(values)[derived & (moments > 0)] ** powers if len(powers) else points.T[:0]
        )
        return np.vstack([model.watch(values), heavy])

    probes = Probes.of_tables(model, theta)
    target = Target(
        log_density=partial(log_posterior, model),
        cheap_part=space.log_prior,
        smooth=space.smooth,
        starts=model.starts(),
        logarithmic=space.axes == "log",
        logistic=space.axes == "logit",
        report=report,
        moments=np.append(moments[free], np.zeros(derived.sum())),
        floors=np.append(floors[free], np.zeros(derived.sum())),
        watch=watch,
        influence=probes.influence,
        regular=min(map(len, model.data.factors), default=model.data.rows) >= 200,
        cost=model.cost,
    )
    inner_share = INNER_SHARE * (model.refined() is not None)
    spare = (THINNING_SHARE + QUANTILE_SHARE) * tolerance
    integral = integrate(target, (1 - inner_share) * tolerance, spare, model.request.seed)
    if integral is None:
        raise InputError(
            "The posterior can't be computed: the priors or known values are too far from the data. "
            "Check their units."
        )
    inner_error = 0.0
    if finer := model.refined():
        points = integral.nodes.points[
            integral.nodes.spaced(2 + int(min(10, 1e5 / len(model.data.y))))
        ]
        change = finer.log_likelihood(theta(points)) - model.log_likelihood(theta(points))
        inner_error = 2 * change.std() + probes.differences(finer, points)
        if not inner_error <= inner_share * tolerance and finer.refined():
            return integrate_model(finer)
        integral = replace(integral, log_value=integral.log_value + change.mean())
    values = sum(map(model.groups, model.terms))
    left = (0.99 - QUANTILE_SHARE) * tolerance - integral.node_error - inner_error
    nodes, thinning_error = probes.thinned(
        integral.nodes, values, float(np.clip(left / tolerance, THINNING_SHARE, 0.4)) * tolerance
    )
    error = integral.node_error + thinning_error + QUANTILE_SHARE * tolerance
    error = max(integral.error, error) + inner_error
    accuracy = Accuracy(
        integral.method, len(space.axes), integral.evaluations, float(error), tolerance
    )
    centre = theta((integral.nodes.weights @ integral.nodes.points)[None])
    return Posterior(model, integral, nodes, replace(accuracy, ess=integral.ess), theta, centre)
