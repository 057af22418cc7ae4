"""From a normal eta to the response's own scale, for rows that are normal in their logs."""

import numpy as np

from partialpool.engines.base import Answer
from partialpool.model.base import Model
from partialpool.model.moments import mean_bound
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Normal


def on_response(model: Model, ask: Ask, mean: Floats, variance: Floats, sigma: Floats) -> Answer:
    likelihood = model.likelihood
    noise = model.own.noise
    mean, variance = np.broadcast_arrays(mean, variance)
    if not likelihood.scale or ask.quantity in ("linear", "printed"):
        return Answer(Normal(mean, variance))
    assert noise is not None
    if ask.quantity == "response":
        mean = likelihood.working_mean(np.ones(1), mean, sigma)
    varying = [term.factor for term in model.terms.groups if term.varies]
    bound = mean_bound(model.data, [noise.guess], [not noise.axes], varying)
    bounds = np.full(len(ask.linear), bound)
    # A new group's mean holds exp(sd^2 / 2), which outgrows the tail of any usual prior.
    for term in model.terms.varying:
        if any(scale.axes for scale in term.scales):
            bounds[term.has_unseen(ask.linear)] = 0
    # The doubt about sigma, or about another factor's average, may give the mean a long tail.
    return Answer(Normal(mean, variance, likelihood.link), None, bounds, wild=True)
