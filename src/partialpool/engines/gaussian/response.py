"""From a normal eta to the response's own scale, for rows that are normal in their logs."""

import numpy as np

from partialpool.engines.base import Answer, Ask, Collapsed
from partialpool.model.moments import mean_bound
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Normal
from partialpool.terms.space import Scale


def on_response(
    engine: Collapsed, ask: Ask, mean: Floats, variance: Floats, sigma: Floats, noise: Scale | None
) -> Answer:
    likelihood, (mean, variance) = engine.likelihood, np.broadcast_arrays(mean, variance)
    if not likelihood.scale or ask.quantity == "linear":
        return Answer(Normal(mean, variance))
    assert noise is not None
    if ask.quantity == "response":
        mean = likelihood.working_mean(np.ones(1), mean, sigma)
    # A new group's mean holds exp(sd^2 / 2), which outgrows the tail of any usual prior.
    free = any(p.free and p.group == "sd" for p in engine.parameters)
    unseen = ask.linear.unseen(range(len(ask.linear.z) * free))
    bound = mean_bound(
        engine.data, [noise.guess], [not noise.axes], range(len(engine.data.factors))
    )
    # The doubt about sigma, or about another factor's average, may give the mean a long tail.
    bounds = np.where(unseen, 0, bound)
    return Answer(Normal(mean, variance, likelihood.link), None, bounds, wild=True)
