"""y ~ Binomial(trials, proportion)"""

import numpy as np
from scipy.special import betainc, betaln, gammaln

from partialpool.likelihoods.base import Merging
from partialpool.likelihoods.counts import Successes
from partialpool.numerics.arrays import Floats
from partialpool.numerics.links import LOGIT


class Binomial(Successes):
    suits = "one of two outcomes, or a count of successes"
    merges: Merging = "sums"

    def constant(self, y: Floats, size: Floats) -> Floats:
        if size.max() < len(size):  # a table is faster where counts repeat
            k = y.astype(np.int64)
            n = size.astype(np.int64)
            if (k == y).all() and (n == size).all():
                log_factorial = gammaln(np.arange(size.max() + 1) + 1)
                return np.asarray(log_factorial[n] - log_factorial[k] - log_factorial[n - k])
        return np.asarray(-np.log1p(size) - betaln(y + 1, size - y + 1))

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        if self.link != LOGIT:
            return y * self.link.log_value(eta) + (size - y) * self.link.log_rest(eta)
        odds = np.exp(np.minimum(eta, 40))  # logaddexp is four times slower, and log1p twice
        softplus = np.log1p(odds) if np.max(size, initial=0) > 1e6 else np.log(1 + odds)
        return np.asarray(y * eta - size * np.maximum(softplus, eta))

    def derivatives(
        self, y: Floats, size: Floats, eta: Floats, *own: Floats
    ) -> tuple[Floats, Floats] | None:
        if self.link != LOGIT:
            return None
        odds = np.exp(np.minimum(eta, 300))
        rest = 1 / (1 + odds)
        expected = size * odds * rest
        return y - expected, expected * rest

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        if above:
            return np.where(y < size, betainc(y + 1, size - y, self.link.value(eta)), 0)
        return np.where(y < size, betainc(size - y, y + 1, self.link.rest(eta)), 1)

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return size * self.link.value(eta) * self.link.rest(eta)

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        trials = np.asarray(size).astype(np.int64)
        return rng.binomial(trials, self.link.value(eta)).astype(np.float64)

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        return f"In each row, {y} counts successes.", f"{y} ~ Binomial({size or 1}, {centre})"
