"""P(life > y) = exp(-(y / exp(eta))^shape)"""

import numpy as np
from scipy.special import gammaln

from partialpool.likelihoods.base import Own
from partialpool.likelihoods.measurements import Positive
from partialpool.numerics.arrays import Floats

_MEANING = (
    "63% fail by the characteristic life. With a shape above 1 the risk of failing grows with age."
)


class Weibull(Positive):
    suits = "a life, or another positive value with a long lower tail"
    centre = "characteristic life"
    own = (Own("shape", "shape", _MEANING),)

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        return [np.pi / (6**0.5 * unit)]

    def width(self, size: Floats, *own: Floats) -> Floats:
        return 0.5 / own[0]

    def constant(self, y: Floats, size: Floats) -> Floats:
        return -np.log(y)

    def _log_hazard(self, y: Floats, eta: Floats, shape: Floats) -> Floats:
        """The cumulative one."""
        return np.minimum(shape * (np.log(y) - eta), 300)

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        log_hazard = self._log_hazard(y, eta, *own)
        return log_hazard - np.exp(log_hazard) + np.log(own[0])

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        hazard = np.exp(self._log_hazard(y, eta, *own))
        return np.exp(-hazard) if above else -np.expm1(-hazard)

    def working_mean(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return eta + gammaln(1 + 1 / own[0])

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        ratio = np.expm1(gammaln(1 + 2 / own[0]) - 2 * gammaln(1 + 1 / own[0]))
        return self.mean(size, eta, *own) ** 2 * ratio

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.link.value(eta + np.log(rng.standard_exponential(eta.shape)) / own[0])

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        return f"Each {y} is a life.", f"{y} ~ Weibull(shape, {centre})"
