"""y ~ Poisson(exposure * rate), with a log link."""

import numpy as np
from scipy.special import gammainc, gammaincc, gammaln, xlogy

from partialpool.likelihoods.base import Merging
from partialpool.likelihoods.counts import Events
from partialpool.numerics.arrays import Floats

_LARGEST_MEAN = 1e18  # NumPy's limit


def draw_counts(rng: np.random.Generator, means: Floats) -> Floats:
    return np.asarray(rng.poisson(np.minimum(means, _LARGEST_MEAN)), np.float64)


class Poisson(Events):
    suits = "a count of events"
    merges: Merging = "sums"

    def constant(self, y: Floats, size: Floats) -> Floats:
        return xlogy(y, size) - gammaln(y + 1)

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return y * eta - self.expected(size, eta)

    def derivatives(
        self, y: Floats, size: Floats, eta: Floats, *own: Floats
    ) -> tuple[Floats, Floats]:
        expected = self.expected(size, eta)
        return y - expected, expected

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        return (gammainc if above else gammaincc)(y + 1, self.expected(size, eta))

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.expected(size, eta)

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return draw_counts(rng, self.expected(size, eta))

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        mean = f"{size}*{centre}" if size else centre
        return f"In each row, {y} counts events.", f"{y} ~ Poisson({mean})"
