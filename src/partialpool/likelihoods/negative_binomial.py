"""Poisson counts, each at a rate of its own from a gamma distribution."""

import numpy as np
from scipy.special import betainc

from partialpool.likelihoods.base import Own
from partialpool.likelihoods.counts import LEAST_DISPERSION, Events
from partialpool.likelihoods.poisson import draw_counts
from partialpool.numerics.arrays import Floats
from partialpool.numerics.special import log1p, log_multichoose

_MEANING = "A count with the mean m has the variance m + (dispersion*m)^2."


def _shape(dispersion: Floats) -> Floats:
    return np.maximum(dispersion, LEAST_DISPERSION) ** -2


class NegativeBinomial(Events):
    suits = "a count that varies more than a Poisson one"
    own = (Own("dispersion", "excess", _MEANING),)

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        return [unit]

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        shape = _shape(*own)
        largest = np.max(y, initial=0)
        if shape.shape[-1:] == (1,) and largest < y.size / 2:  # a table is faster
            ways = log_multichoose(shape, np.arange(largest + 1))[..., y.astype(np.int64)]
        else:
            ways = log_multichoose(shape, y)
        log_odds = np.minimum(eta, 300) + np.log((size + 1e-300) / shape)
        odds = np.exp(log_odds)
        if largest > 1e5:  # the form below would cancel
            return ways - y * log1p(1 / (odds + 1e-300)) - shape * log1p(odds)
        # The plain log is quicker, but its last digits count under a large shape or with only zeros.
        quick = largest > 0 and shape.max() < 1e5
        logs = np.log(1 + odds) if quick else log1p(odds)
        return np.asarray(ways + y * log_odds - (y + shape) * logs)

    def derivatives(
        self, y: Floats, size: Floats, eta: Floats, *own: Floats
    ) -> tuple[Floats, Floats]:
        shape = _shape(*own)
        expected = self.expected(size, eta)
        share = shape / (shape + expected)
        return (y - expected) * share, expected * share * share * (1 + y / shape)

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        shape = np.minimum(_shape(*own), 1e10)
        expected = self.expected(size, eta)
        if above:
            return betainc(y + 1, shape, expected / (shape + expected))
        return betainc(shape, y + 1, shape / (shape + expected))

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        expected = self.expected(size, eta)
        return expected + (own[0] * expected) ** 2

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        shape = _shape(*own)
        factors = rng.standard_gamma(shape, eta.shape) / shape
        return draw_counts(rng, self.expected(size, eta) * factors)

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        words = (
            f"In each row, {y} counts events, which vary more than chance alone would make them."
        )
        mean = f"{size}*{centre}" if size else centre
        return words, f"{y} ~ NegativeBinomial({mean}, dispersion)"
