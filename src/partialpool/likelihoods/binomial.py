"""y ~ Binomial(trials, proportion), with a logit link."""

import narwhals as nw
import numpy as np
from scipy.special import betainc, betaln, expit, gammaln

from partialpool.likelihoods.base import WHOLE, Likelihood, Rule, not_count
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import LOGIT, Beta


class Binomial(Likelihood):
    link, value, scale, bounded = LOGIT, "proportion", "log odds", True
    size_terms, size_name = ("trials",), "trials"
    prior_row = 1.0, 2.0  # Beta(1, 1)

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        return [
            Rule(not_count(y), ("y",), f"a count {WHOLE}"),
            Rule(not_count(size), ("size",), f"the number of trials {WHOLE}"),
            Rule(y > size, ("y", "size"), "there can't be more successes than trials"),
        ]

    def constant(self, y: Floats, size: Floats) -> Floats:
        if size.max() < len(size):  # a table is faster where counts repeat
            factorial = gammaln(np.arange(size.max() + 1) + 1)
            k, n = y.astype(np.int64), size.astype(np.int64)
            return np.asarray(factorial[n] - factorial[k] - factorial[n - k])
        return np.asarray(-np.log1p(size) - betaln(y + 1, size - y + 1))

    def log_density(self, y: Floats, size: Floats, eta: Floats) -> Floats:
        odds = np.exp(np.minimum(eta, 40))  # logaddexp is four times slower, and log1p twice
        softplus = np.log1p(odds) if np.max(size, initial=0) > 1e6 else np.log(1 + odds)
        return np.asarray(y * eta - size * np.maximum(softplus, eta))

    def derivatives(self, y: Floats, size: Floats, eta: Floats) -> tuple[Floats, Floats]:
        odds = np.exp(np.minimum(eta, 300))
        rest = 1 / (1 + odds)
        expected = size * odds * rest
        return y - expected, expected * rest

    def cdf(self, y: Floats, size: Floats, eta: Floats) -> Floats:
        """From the rarer outcome, whose chance keeps its digits."""
        shapes, rare = np.broadcast_arrays(y + 1, size - y), eta < 0
        first, second = (np.where(rare, *own) for own in (shapes, shapes[::-1]))
        tail = betainc(first, second, expit(-np.abs(eta)))
        return np.where(y < size, np.where(rare, 1 - tail, tail), 1)

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def sample(self, mean: Floats, size: Floats, rng: np.random.Generator) -> Floats:
        return rng.binomial(np.asarray(size).astype(np.int64), mean).astype(np.float64)

    def describe(self, y: str, size: str, mean: str) -> tuple[str, str]:
        return f"In each row, {y} counts successes.", f"{y} ~ Binomial({size or 1}, {mean})"

    def alone(self, y: Floats, size: Floats) -> Beta:
        return Beta(y + 1, size - y + 1)
