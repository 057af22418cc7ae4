"""A model's posterior as weighted nodes: integrated, or at a plug-in estimate."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from partialpool.engines.base import POINT_ERROR, Approximate, Collapsed, Engine
from partialpool.errors import InputError
from partialpool.inference.plugin import Estimate, estimate
from partialpool.inference.probes import Probes
from partialpool.inference.target import log_posterior, target_of
from partialpool.integrate.choose import at_point, integrate
from partialpool.integrate.modes import Mode, find_modes
from partialpool.integrate.normal import NormalDensity
from partialpool.integrate.target import Function, Integral, Nodes, Point, Target
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, triangular_root

THINNING_SHARE = 0.25  # of the tolerance
QUANTILE_SHARE = 0.08
INNER_SHARE = 0.05
SIMULATION_SHARE = 0.6  # of the limit
MAX_RHAT = 1.01


@dataclass(frozen=True)
class Accuracy:
    """How the integral was done.

    `error` estimates the largest numerical error of a reported number, in posterior SDs; for NUTS it is
    a Monte Carlo standard error. `tolerance` is the aim if that was met, and else the limit.
    """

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
    engine: Collapsed
    integral: Integral
    table_nodes: Nodes  # few, and good for every group's own values
    accuracy: Accuracy
    theta: Function  # from the integral's points
    centre: Floats  # a central theta (1, D)
    plugin: Estimate | None = None
    coordinates: Function = np.asarray  # in the model's space, from the integral's points

    @cached_property
    def log_value(self) -> float:
        """The log of the integral. One exact node removes a simulating solver's offset; NaN if too large for that."""
        engine, value = self.engine, float(self.integral.log_value)
        if not engine.simulates or math.isnan(value):
            return value
        if not (exact := engine.factored):
            return math.nan
        return value + float(
            (exact.log_likelihood(self.centre) - engine.log_likelihood(self.centre))[0]
        )

    @property
    def log_evidence(self) -> float | None:
        flat = any(p.flat for p in self.engine.parameters)
        return None if flat or math.isnan(self.log_value) else self.log_value


def plug_in(engine: Engine) -> Posterior:
    found, request, noise = estimate(engine.refined() or engine), engine.request, 0.0
    if engine.simulates:
        noise = engine.anchor(found.around, SIMULATION_SHARE * request.limit)
        found = estimate(engine)
    integral = at_point(f"plug-in ({request.method})", Point(found.theta[0]), np.nan)
    error = QUANTILE_SHARE * request.tolerance if found.converged else np.inf
    error = math.hypot(error, noise)
    reached = request.tolerance if error <= request.tolerance or not noise else request.limit
    accuracy = Accuracy(integral.method, len(engine.space.axes), 1, error, reached)
    return Posterior(engine, integral, integral.nodes, accuracy, np.asarray, found.theta, found)


def with_coefficient_errors(posterior: Posterior) -> Posterior:
    """A plug-in posterior in which the coefficients among theta have Wald's normal distribution."""
    assert posterior.plugin is not None
    space, (estimate, *others) = posterior.engine.space, posterior.plugin.around
    is_coefficient = [all(p.group == "coef" for p in block.parameters) for block in space.blocks]
    moving = np.repeat(is_coefficient, [block.width for block in space.blocks]).astype(bool)
    if not moving.any():
        return posterior
    steps = np.array(others) - estimate
    root = np.zeros((moving.sum(), len(estimate)))
    root[:, moving] = triangular_root(steps[:, moving].T)
    density = NormalDensity(estimate, root)
    integral = replace(posterior.integral, nodes=density.cloud(), density=density)
    return replace(posterior, integral=integral)


def _integrate(
    target: Target, modes: list[Mode], engine: Collapsed, tolerance: float, direct: bool = False
) -> Integral:
    spare = THINNING_SHARE**2 * tolerance + QUANTILE_SHARE * engine.request.tolerance
    return integrate(target, modes, tolerance, spare, engine.request.seed, direct)


def _modes(target: Target) -> list[Mode]:
    if (modes := find_modes(target)) or not target.dimension:
        return modes
    raise InputError(
        "The posterior can't be computed: the priors or known values are too far from the data. "
        "Check their units."
    )


def _anchor(engine: Collapsed, modes: list[Mode]) -> float:
    """The error of a solver that simulates."""
    if not engine.simulates:
        return 0.0
    points: Floats = np.zeros((1, 0))
    if modes:
        points = modes[0].point + np.pad(modes[0].root.T, [(1, 0), (0, 0)])
    return engine.anchor(engine.space.values(points), SIMULATION_SHARE * engine.request.limit)


def _table_nodes(
    engine: Collapsed, probes: Probes, integral: Integral, tolerance: float
) -> tuple[Nodes, float]:
    """Few nodes, and the error of the integral with them."""
    own = integral.node_error + QUANTILE_SHARE * engine.request.tolerance
    own = math.hypot(own, POINT_ERROR / (engine.points or math.inf) ** 0.5)
    allowed = np.sqrt(np.clip(0.99 - (own / tolerance) ** 2, THINNING_SHARE**2, 0.16)) * tolerance
    values = sum(map(engine.groups, engine.group_values)) + engine.node_values
    nodes, thinning_error = probes.thinned(integral.nodes, values, float(allowed))
    return nodes, max(integral.error, math.hypot(own, thinning_error))


def _posterior(engine: Collapsed, integral: Integral, nodes: Nodes, error: float) -> Posterior:
    request, theta = engine.request, engine.space.values
    reached = request.tolerance if error <= request.tolerance else request.limit
    d, count = len(engine.space.axes), integral.evaluations
    accuracy = Accuracy(integral.method, d, count, float(error), reached, integral.ess)
    centre = theta((integral.nodes.weights @ integral.nodes.points)[None])
    return Posterior(engine, integral, nodes, accuracy, theta, centre)


def integrate_engine(engine: Collapsed) -> Posterior:
    if isinstance(engine, Approximate):
        return _approximately(engine)
    theta, finer, inner_error = engine.space.values, engine.refined(), 0.0
    probes, tolerance = Probes.of_tables(engine), engine.request.tolerance
    target, outer = target_of(engine, probes), (1 - INNER_SHARE * bool(finer)) * tolerance
    modes = _modes(target)
    noise = _anchor(engine, modes)
    outer *= math.sqrt(max(1 - (noise / engine.request.limit) ** 2, 0.5))
    integral = _integrate(replace(target, cost=engine.cost), modes, engine, outer)
    if finer:
        count = 2 + int(min(10, 1e5 / len(engine.data.y)))
        points = integral.nodes.points[integral.nodes.spaced(count)]
        change = finer.log_likelihood(theta(points)) - engine.log_likelihood(theta(points))
        inner_error = 2 * change.std() + max(probes.differences(finer, points), default=0)
        if not inner_error <= INNER_SHARE * max(tolerance, integral.error) and finer.refined():
            return integrate_engine(finer)
        integral = replace(integral, log_value=integral.log_value + change.mean())
    settled = max(outer, min(integral.node_error, 0.9 * engine.request.limit))
    nodes, error = _table_nodes(engine, probes, integral, settled)
    return _posterior(engine, integral, nodes, math.hypot(error + inner_error, noise))


def _spread(values: Floats) -> float:
    """Their SD along one line of three points, or the larger of two that cross in the middle."""
    return float(max(values[::2].std(), values[1:-1].std()) if len(values) == 5 else values.std())


def _worst(integral: Integral) -> float:
    return float(np.nan_to_num(np.maximum(integral.error, integral.node_error), nan=np.inf))


def _approximately(engine: Approximate) -> Posterior:
    """The approximation's error is found first, at the mode. The integral gets what that leaves."""
    theta, plain, limit = engine.space.values, engine.uncorrected(), engine.request.limit
    probes = Probes.of_tables(plain)
    target = replace(target_of(plain, probes), slack=1)
    modes = _modes(target)
    noise = _anchor(engine, modes)
    points: Floats = np.zeros((1, 0))
    if modes:
        points = modes[0].point + np.outer(
            [-1, 0, 1], step := np.linalg.norm(modes[0].root, axis=1).clip(0, 1)
        )
        if engine.likelihood.own:  # the corrections follow the groups' SD over the noise
            step[0] *= -1
            points = np.vstack([modes[0].point - step, points, modes[0].point + step])
    sharp = np.ptp(points, axis=0).max(initial=0) < 0.1  # then the shapes are the same at all
    with np.errstate(all="ignore"):
        change = engine.log_likelihood(theta(points)) - plain.log_likelihood(theta(points))
        moved, shaped = (
            2 * _spread(change),
            probes.differences(engine, points[len(points) // 2][None] if sharp else points),
        )
        own = float(np.nan_to_num(engine.error(theta(points), moved, shaped), nan=np.inf))
    own = math.hypot(own, noise)
    slower = engine.alternative(own > limit) if own > 0.9 * limit else None
    exact = integrate_engine(slower) if slower else None
    if exact and exact.accuracy.error <= max(limit, own):
        return exact
    left = math.sqrt(limit**2 - own**2) if own < 0.95 * limit else max(limit / 2, min(own, 0.1) / 3)
    if skipped := moved < left / 5:
        own, left = math.hypot(own, moved), 0.97 * left
    else:
        target = replace(target, log_density=partial(log_posterior, engine))
    integral = _integrate(target, modes, engine, 0.97 * left)
    affordable = target.dimension > 2 and engine.cost < costs.UNSAMPLED
    if own < limit < _worst(integral) and affordable:
        # No polynomial follows a narrow, bent ridge, so the density itself is sampled, noise and all.
        integral = min(integral, _integrate(target, modes, engine, 0.97 * left, True), key=_worst)
    method = (
        "expectation propagation"
        + f" and {'a ' * (not integral.ess)}{integral.method}" * bool(modes)
    )
    integral = replace(
        integral, method=method, log_value=integral.log_value + skipped * change.mean()
    )
    nodes, error = _table_nodes(engine, probes, integral, 0.97 * left)
    engine.close()
    if (
        (error := math.hypot(error, own)) > limit
        and not exact
        and (slower := engine.alternative(True))
    ):
        exact = integrate_engine(slower)
    return (
        exact
        if exact and exact.accuracy.error < error
        else _posterior(engine, integral, nodes, error)
    )


def at_mode(engine: Collapsed) -> Posterior:
    """One node, with no error estimate. It serves for means where the data all but fix the hyperparameters."""
    plain = engine.uncorrected() if isinstance(engine, Approximate) else engine
    modes = _modes(target_of(plain, Probes(plain, engine.space.values, [], [], [])))
    integral = at_point("mode", Point(modes[0].point if modes else np.zeros(0)), math.nan)
    return _posterior(plain, integral, integral.nodes, math.inf)
