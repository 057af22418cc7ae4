"""A model's hyperparameters as a density to integrate."""

from functools import partial

import numpy as np

from partialpool.engines.base import Collapsed
from partialpool.inference.probes import Probes, existing
from partialpool.integrate.target import Function, Target
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.terms.priors.space import Space


def log_posterior(space: Space, log_likelihood: Function, points: Floats) -> Floats:
    theta, log_prior = space.decode(points)
    return log_likelihood(theta) + log_prior


def target_of(engine: Collapsed, probes: Probes) -> Target:
    space = engine.space
    theta = engine.space.values
    # A known value has no error, and a derived one, being a power of a scale, is judged by its log.
    by_value = np.array([p.free and not p.by_log for p in engine.reported], bool)
    by_log = np.array([p.prior is None or p.by_log for p in engine.reported], bool)
    floors = np.array([p.least_unit for p in engine.reported])
    moments = existing(engine.moment_bounds())
    fewest_groups = min(map(len, engine.data.factors), default=engine.data.rows)

    def report(points: Floats) -> Floats:
        values = engine.report(theta(points))
        if not by_log.any():
            return np.asarray(values[by_value])
        with np.errstate(divide="ignore"):
            return np.vstack([values[by_value], np.log(np.abs(values[by_log]))])

    def watch(points: Floats) -> Floats:
        """A log hides a long tail. The variance of these powers needs the highest moment that exists."""
        values = theta(points)
        has_moments = by_log & (moments > 0)
        if not has_moments.any():
            return engine.watch(values)
        powers = np.abs(engine.report(values)[has_moments]) ** (moments[has_moments, None] / 2)
        return np.vstack([engine.watch(values), powers])

    approximation = None
    if engine.approximation:
        approximation = partial(log_posterior, space, engine.approximation)
    return Target(
        log_density=partial(log_posterior, space, engine.log_likelihood),
        log_prior=space.log_prior,
        smooth=space.smooth,
        guides=space.guides,
        starts=engine.starts(),
        logarithmic=space.axes == "log",
        logistic=space.axes == "logit",
        order=space.order,
        report=report,
        moments=np.append(moments[by_value], np.zeros(by_log.sum())),
        floors=np.append(floors[by_value], np.zeros(by_log.sum())),
        watch=watch,
        influence=probes.influence,
        regular=fewest_groups >= costs.MANY_GROUPS,
        heavy=fewest_groups < costs.FEW_GROUPS,
        cost=engine.effort.node,
        noisy=engine.noisy,
        approximation=approximation,
    )
