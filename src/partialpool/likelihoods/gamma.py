"""y ~ Gamma, with the mean exp(eta) and the SD dispersion * mean."""

import numpy as np
from scipy.special import gammainc, gammaincc

from partialpool.likelihoods.base import Own
from partialpool.likelihoods.measurements import Positive
from partialpool.numerics.arrays import Floats
from partialpool.numerics.special import log_gamma_constant


class Gamma(Positive):
    suits = "positive and skewed, with noise in proportion to its mean"
    own = (Own("dispersion", "spread", "dispersion is the SD of the noise over the mean."),)

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        return [min(unit, unit**0.5)]

    def width(self, size: Floats, *own: Floats) -> float:
        return 0.5  # eta's long tail is the upper one, which the mean stretches further

    def constant(self, y: Floats, size: Floats) -> Floats:
        return -np.log(y)

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        shape = own[0] ** -2
        log_ratio = np.minimum(np.log(y) - eta, 300)  # of y to its mean
        return np.asarray(shape * (log_ratio + 1 - np.exp(log_ratio)) + log_gamma_constant(shape))

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        shape = own[0] ** -2
        return (gammaincc if above else gammainc)(shape, shape * y * self.link.value(-eta))

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return (own[0] * self.link.value(eta)) ** 2

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        standard = rng.standard_gamma(own[0] ** -2, eta.shape) * own[0] ** 2
        return np.maximum(standard * self.link.value(eta), 1e-300)

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        words = f"Each {y} is positive, with noise in proportion to its mean."
        return words, f"{y} ~ Gamma(shape 1 / dispersion^2, {centre})"
