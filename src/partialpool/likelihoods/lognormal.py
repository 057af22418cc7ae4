"""log(y) ~ Normal(log median, sigma)"""

import math

import numpy as np
from scipy.special import ndtr

from partialpool.likelihoods.base import Merging, Own
from partialpool.likelihoods.measurements import Positive
from partialpool.numerics.arrays import Floats


class Lognormal(Positive):
    suits = "positive and skewed, so that it is best modelled in logs"
    centre = "median"
    own = (Own("sigma", "spread", "sigma is the SD of the noise in the logs."),)
    merges: Merging = "squares"

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        return [unit]

    def width(self, size: Floats, *own: Floats) -> Floats:
        return own[0]

    def constant(self, y: Floats, size: Floats) -> Floats:
        return -np.log(y) - 0.5 * math.log(2 * math.pi)

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return -0.5 * ((np.log(y) - eta) / own[0]) ** 2 - np.log(own[0])

    def derivatives(
        self, y: Floats, size: Floats, eta: Floats, *own: Floats
    ) -> tuple[Floats, Floats]:
        precision = own[0] ** -2 + 0 * y
        return (np.log(y) - eta) * precision, precision

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        return ndtr((np.log(y) - eta) / (-own[0] if above else own[0]))

    def working_mean(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return eta + own[0] ** 2 / 2

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.mean(size, eta, *own) ** 2 * np.expm1(own[0] ** 2)

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.link.value(eta + own[0] * rng.standard_normal(eta.shape))

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        return f"The log of each {y} has normal noise.", f"log({y}) ~ Normal(log({centre}), sigma)"
