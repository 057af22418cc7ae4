"""y ~ Binomial(n, proportion), proportion ~ Beta(alpha, beta)."""

import numpy as np
from scipy.special import expit

from partialpool.engines.conjugate.engine import Conjugate, Tally
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Beta
from partialpool.numerics.special import log_multichoose


class BetaBinomial(Conjugate):
    def tally(self) -> int:
        self.successes = Tally.of(self.pattern, self.y)
        self.failures = Tally.of(self.pattern, self.size - self.y)
        self.trials = Tally.of(np.zeros_like(self.pattern), self.size)
        return sum(len(tally.counts) for tally in (self.successes, self.failures, self.trials))

    def marginal(self, linear: Floats, concentration: Floats) -> Floats:
        """p(y) = C(alpha, y) C(beta, n - y) / C(alpha + beta, n), with C the multichoose."""
        alpha, beta = self.shapes(linear, concentration)
        numerator = self.successes.log_multichoose(alpha) + self.failures.log_multichoose(beta)
        return numerator - self.trials.log_multichoose(concentration)

    def each_marginal(self, alpha: Floats, beta: Floats, y: Floats, size: Floats) -> Floats:
        numerator = log_multichoose(alpha, y) + log_multichoose(beta, size - y)
        return numerator - log_multichoose(alpha + beta, size)

    def shapes(self, linear: Floats, concentration: Floats) -> tuple[Floats, Floats]:
        return concentration * expit(linear), concentration * expit(-linear)

    def update(self, alpha: Floats, beta: Floats, y: Floats, size: Floats) -> tuple[Beta, Floats]:
        return Beta(alpha + y, beta + (size - y)), (alpha + beta) / (alpha + beta + size)

    def sample(
        self, alpha: Floats, beta: Floats, y: Floats, size: Floats, rng: np.random.Generator
    ) -> Floats:
        posterior = self.update(alpha, beta, y, size)[0]
        return rng.beta(posterior.a, posterior.b)
