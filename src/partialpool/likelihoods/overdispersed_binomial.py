"""Binomial counts, each at a proportion of its own from a Beta distribution."""

import numpy as np
from scipy.special import betainc, betaln, expit, gammaln, polygamma

from partialpool.likelihoods.base import Own
from partialpool.likelihoods.beta import MEANING, shapes
from partialpool.likelihoods.counts import LEAST_DISPERSION, Successes
from partialpool.numerics.arrays import Floats
from partialpool.numerics.special import log_multichoose, softplus

_STEPS = np.linspace(-3.3, 3.3, 45)  # steps of an integral, whose sinh is in SDs


class OverdispersedBinomial(Successes):
    suits = "a count of successes that varies more than a binomial one"
    own = (Own("dispersion", "excess", MEANING),)

    def objection(self, y: Floats, size: Floats) -> str:
        if size.max() <= 1:
            return "Single trials can't be overdispersed. Use family='binomial'."
        return ""

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        return [unit * float(self.unit_variance(self.link.value(np.array(level)))) ** 0.5]

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        dispersion = np.maximum(own[0], LEAST_DISPERSION)
        a, b = shapes(self.link, eta, dispersion)
        total = dispersion**-2
        if max(total.max(), size.max(initial=0)) > 1e5:  # the quick form below would cancel
            return (
                log_multichoose(a, y) + log_multichoose(b, size - y) - log_multichoose(total, size)
            )
        rest = gammaln(y + 1) + gammaln(size - y + 1) + log_multichoose(total, size)
        return gammaln(a + y) - gammaln(a) + gammaln(b + (size - y)) - gammaln(b) - rest

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        """y is exceeded if the row's proportion exceeds a Beta(y + 1, size - y) variable.

        The smaller tail is an integral over the narrower of the two, where both have their mass.
        """
        a, b = shapes(self.link, eta, np.maximum(own[0], 1e-5))
        a, b, c, d = np.broadcast_arrays(a, b, y + 1, np.maximum(size - y, 1))
        upper_is_smaller = a * d < c * b
        # Swap the two so that Beta(a, b) is the narrower. Then mirror both if need be, so that the
        # smaller tail is the chance that it exceeds Beta(c, d).
        swapped = 1 / a + 1 / b > 1 / c + 1 / d
        a, b, c, d = np.where(swapped, (c, d, a, b), (a, b, c, d))
        a, b, c, d = np.where(upper_is_smaller == swapped, (b, a, d, c), (a, b, c, d))
        centre = np.log((a + c) / (b + d))
        sd = 2 * np.sqrt(1 / (a + c) + 1 / (b + d))
        log_normaliser = betaln(a, b)
        smaller = np.zeros(a.shape)
        for step in _STEPS:
            logit = centre + sd * np.sinh(step)
            density = np.exp(-a * softplus(-logit) - b * softplus(logit) - log_normaliser)
            smaller += (
                density * betainc(c, d, expit(logit)) * sd * np.cosh(step) * (_STEPS[1] - _STEPS[0])
            )
        tail = np.where(upper_is_smaller == above, smaller, 1 - smaller)
        return np.where(y < size, tail, 0.0 if above else 1.0)

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        inflation = (1 + size * own[0] ** 2) / (1 + own[0] ** 2)
        return size * self.link.value(eta) * self.link.rest(eta) * inflation

    def link_variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        """Each row's own chance adds the variance of a beta's logit, carried to the link's scale."""
        alpha, beta = shapes(self.link, eta, np.maximum(own[0], LEAST_DISPERSION))
        per_logit = self.link.value(eta) * self.link.rest(eta) / self.link.slope(eta)
        of_rows = (polygamma(1, alpha) + polygamma(1, beta)) * per_logit**2
        return np.asarray(super().link_variance(size, eta, *own) + of_rows)

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        proportions = rng.beta(*shapes(self.link, eta, np.maximum(own[0], LEAST_DISPERSION)))
        return rng.binomial(np.asarray(size).astype(np.int64), proportions).astype(np.float64)

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        words = f"In each row, {y} counts successes, at a chance of that row's own."
        return words, f"{y} ~ Binomial({size}, Beta({centre}, dispersion))"
