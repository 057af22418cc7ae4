"""A model's hyperparameters as a density to integrate."""

from functools import partial

import numpy as np

from partialpool.engines.base import Collapsed
from partialpool.inference.probes import Probes, existing
from partialpool.integrate.target import Function, Target
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.terms.space import Space


def log_posterior(space: Space, log_likelihood: Function, points: Floats) -> Floats:
    theta, log_prior = space.decode(points)
    return log_likelihood(theta) + log_prior


def target_of(engine: Collapsed, probes: Probes) -> Target:
    space, theta = engine.space, engine.space.values
    # A known value has no error, and a derived one, being a power of a scale, is judged by its log.
    free = np.array([p.free and not p.by_log for p in engine.reported], bool)
    derived = np.array([p.prior is None or p.by_log for p in engine.reported], bool)
    floors = np.array([p.least_unit for p in engine.reported])
    moments = existing(engine.moment_bounds())
    groups = min(map(len, engine.data.factors), default=engine.data.rows)

    def report(points: Floats) -> Floats:
        values = engine.report(theta(points))
        if not derived.any():
            return np.asarray(values[free])
        with np.errstate(divide="ignore"):
            return np.vstack([values[free], np.log(np.abs(values[derived]))])

    def watch(points: Floats) -> Floats:
        values, heavy = theta(points), derived & (moments > 0)
        if not heavy.any():
            return engine.watch(values)
        powers = np.abs(engine.report(values)[heavy]) ** (moments[heavy, None] / 2)
        return np.vstack([engine.watch(values), powers])

    return Target(
        log_density=partial(log_posterior, space, engine.log_likelihood),
        log_prior=space.log_prior,
        smooth=space.smooth,
        guides=space.guides,
        starts=engine.starts(),
        logarithmic=space.axes == "log",
        logistic=space.axes == "logit",
        report=report,
        moments=np.append(moments[free], np.zeros(derived.sum())),
        floors=np.append(floors[free], np.zeros(derived.sum())),
        watch=watch,
        influence=probes.influence,
        regular=groups >= costs.MANY_GROUPS,
        heavy=groups < costs.FEW_GROUPS,
        cost=engine.effort.node,
        noisy=engine.noisy and not engine.exact_sites,
        approximation=engine.approximation and partial(log_posterior, space, engine.approximation),
    )
