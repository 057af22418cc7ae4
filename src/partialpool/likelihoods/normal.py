"""y ~ Normal(mean, sigma), or with each row's known error."""

import numpy as np
from scipy.special import ndtr

from partialpool.likelihoods.base import Merging
from partialpool.likelihoods.measurements import Located
from partialpool.numerics.arrays import Floats
from partialpool.numerics.links import IDENTITY


class Normal(Located):
    suits = "a measurement with symmetric noise"

    @property
    def merges(self) -> Merging:
        return "squares" if self.link == IDENTITY else None

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        error = self.error(size, own)
        return -0.5 * ((y - self.link.value(eta)) / error) ** 2 - np.log(error * size**0.5)

    def derivatives(
        self, y: Floats, size: Floats, eta: Floats, *own: Floats
    ) -> tuple[Floats, Floats] | None:
        if self.link != IDENTITY:
            return None
        precision = self.error(size, own) ** -2 + 0 * y
        return (y - eta) * precision, precision

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        return ndtr((y - self.link.value(eta)) / self.error(size, own) * (-1 if above else 1))

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.error(size, own) ** 2

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.link.value(eta) + rng.standard_normal(eta.shape) * self.error(size, own)

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        noise = "its own known error" if size else "the same noise, sigma, in every row"
        return f"Each {y} is measured with {noise}.", f"{y} ~ Normal({centre}, {size or 'sigma'})"
