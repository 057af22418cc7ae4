"""A model's hyperparameters as a density to integrate."""

from functools import partial

import numpy as np

from partialpool.inference.probes import Probes, existing
from partialpool.integrate.target import Target
from partialpool.model.base import Model
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats


def log_posterior(model: Model, points: Floats) -> Floats:
    theta, log_prior = model.space.decode(points)
    return model.log_likelihood(theta) + log_prior


def _cheap_part(model: Model, points: Floats) -> Floats:
    theta, log_prior = model.space.decode(points)
    return log_prior + model.rough_log_likelihood(theta)


def target_of(model: Model, probes: Probes) -> Target:
    space, theta = model.space, model.space.values
    # A known value has no error, and a derived one, being a power of a scale, is judged by its log.
    free = np.array([p.free and not p.by_log for p in model.reported], bool)
    derived = np.array([p.prior is None or p.by_log for p in model.reported], bool)
    floors = np.array([p.least_unit for p in model.reported])
    moments = existing(model.moment_bounds())
    groups = min(map(len, model.data.factors), default=model.data.rows)

    def report(points: Floats) -> Floats:
        values = model.report(theta(points))
        if not derived.any():
            return np.asarray(values[free])
        with np.errstate(divide="ignore"):
            return np.vstack([values[free], np.log(np.abs(values[derived]))])

    def watch(points: Floats) -> Floats:
        values, heavy = theta(points), derived & (moments > 0)
        if not heavy.any():
            return model.watch(values)
        powers = np.abs(model.report(values)[heavy]) ** (moments[heavy, None] / 2)
        return np.vstack([model.watch(values), powers])

    return Target(
        log_density=partial(log_posterior, model),
        cheap_part=partial(_cheap_part, model),
        smooth=space.smooth,
        guides=space.guides,
        starts=model.starts(),
        logarithmic=space.axes == "log",
        logistic=space.axes == "logit",
        report=report,
        moments=np.append(moments[free], np.zeros(derived.sum())),
        floors=np.append(floors[free], np.zeros(derived.sum())),
        watch=watch,
        influence=probes.influence,
        exact_influence=probes.exact_influence,
        regular=groups >= costs.MANY_GROUPS,
        heavy=groups < costs.FEW_GROUPS,
        cost=model.cost,
        approximate=model.iterative,
        shelf=model.shelf,
        sketched=model.sketched,
        slack=model.request.limit / model.request.tolerance,
    )
