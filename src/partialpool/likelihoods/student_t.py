"""y ~ StudentT(df, mean, sigma), or with each row's known error as its scale."""

import numpy as np
from scipy.special import betaln, stdtr

from partialpool.likelihoods.base import Own
from partialpool.likelihoods.measurements import Located
from partialpool.numerics.arrays import Floats
from partialpool.numerics.special import log1p


class StudentT(Located):
    suits = "a measurement with some wild values"

    @property
    def own(self) -> tuple[Own, ...]:
        meaning = (
            "The lower df, the heavier the noise's tails; above 30 or so it is as good as normal."
        )
        return *super().own, Own("df", "shape", meaning, levels_off=True)

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        return [*super().guess(y, weights, level, unit), 8.0]

    def width(self, size: Floats, *own: Floats) -> Floats | float:
        return super().width(size, *own) * np.minimum(np.sqrt(own[-1]) / 3, 2)

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        df = own[-1]
        error = self.error(size, own)
        at_peak = -betaln(0.5, df / 2) - np.log(error * np.sqrt(size * df / (2 * np.pi)))
        return at_peak - (df + 1) / 2 * log1p((y - self.link.value(eta)) ** 2 / (df * error**2))

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        standard = (y - self.link.value(eta)) / self.error(size, own)
        return stdtr(own[-1], -standard if above else standard)

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        df = own[-1]
        return np.where(df > 2, self.error(size, own) ** 2 * df / np.maximum(df - 2, 1e-9), np.inf)

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.link.value(eta) + rng.standard_t(own[-1], eta.shape) * self.error(size, own)

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        words = f"Each {y} is measured with noise that is now and then wild."
        return words, f"{y} ~ StudentT(df, {centre}, {size or 'sigma'})"
