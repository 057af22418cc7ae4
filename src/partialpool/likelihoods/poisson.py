"""y ~ Poisson(exposure * rate), with a log link."""

import narwhals as nw
import numpy as np
from scipy.special import gammaincc, gammaln, xlogy

from partialpool.likelihoods.base import WHOLE, Likelihood, Rule, not_count
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import LOG, Gamma

_LARGEST_MEAN = 1e18  # NumPy's limit


class Poisson(Likelihood):
    link, value, scale, offset_in_size = LOG, "rate", "the log of the rate", True
    size_terms, size_name = ("exposure",), "exposure"
    prior_row = 0.5, 0.0  # Gamma(1/2, 0)

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        return [
            Rule(not_count(y), ("y",), f"a count {WHOLE}"),
            Rule(size < 0, ("size",), "an exposure can't be negative"),
            Rule((y > 0) & (size == 0), ("y", "size"), "there can't be events in zero exposure"),
        ]

    def constant(self, y: Floats, size: Floats) -> Floats:
        return xlogy(y, size) - gammaln(y + 1)

    def log_density(self, y: Floats, size: Floats, eta: Floats) -> Floats:
        return np.asarray(y * eta - size * np.exp(np.minimum(eta, 300)))

    def derivatives(self, y: Floats, size: Floats, eta: Floats) -> tuple[Floats, Floats]:
        expected = size * np.exp(np.minimum(eta, 300))
        return y - expected, expected

    def cdf(self, y: Floats, size: Floats, eta: Floats) -> Floats:
        return gammaincc(y + 1, size * np.exp(np.minimum(eta, 300)))

    def variance(self, mean: Floats) -> Floats:
        return mean

    def sample(self, mean: Floats, size: Floats, rng: np.random.Generator) -> Floats:
        return np.asarray(
            rng.poisson(np.minimum(np.minimum(mean, 1e200) * size, _LARGEST_MEAN)), np.float64
        )

    def describe(self, y: str, size: str, mean: str) -> tuple[str, str]:
        return f"In each row, {y} counts events.", f"{y} ~ Poisson({size}{'·' * bool(size)}{mean})"

    def alone(self, y: Floats, size: Floats) -> Gamma:
        return Gamma(y + 0.5, np.where(size > 0, size, np.nan))
