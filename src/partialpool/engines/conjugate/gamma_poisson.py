"""y ~ Poisson(exposure * rate), rate ~ Gamma(shape alpha, rate beta)."""

import numpy as np

from partialpool.data.labels import distinct
from partialpool.engines.conjugate.engine import Conjugate, Tally
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Gamma
from partialpool.numerics.special import log_multichoose
from partialpool.numerics.work import CHUNK, chunks


class GammaPoisson(Conjugate):
    def tally(self) -> int:
        self.events = Tally.of(np.zeros_like(self.pattern), self.y)
        self.exposures = Tally.of(self.pattern, self.size)
        # The events of all the groups that share each entry of `exposures`.
        example, kind = distinct([self.pattern, self.size])
        self.events_by_exposure = np.bincount(kind, self.y)[self.size[example] > 0]
        return len(self.events.counts) + len(self.events_by_exposure) // 5

    def marginal(self, linear: Floats, concentration: Floats) -> Floats:
        """p(y) = C(alpha, y) (1 + 1/r)^-y (1 + r)^-alpha, with C the multichoose and r = exposure / beta."""
        total = self.events.log_multichoose(concentration)
        scale = np.exp(linear) / concentration
        alpha = concentration[:, 0]
        exposures = self.exposures
        for chunk in chunks(len(self.events_by_exposure), CHUNK / len(linear)):
            r = scale.take(exposures.pattern[chunk], axis=1) * exposures.counts[chunk]
            total -= np.einsum("kt,t->k", np.log1p(1 / r), self.events_by_exposure[chunk])
            total -= np.einsum("kt,t->k", np.log1p(r), exposures.groups[chunk]) * alpha
        return total

    def each_marginal(self, alpha: Floats, beta: Floats, y: Floats, size: Floats) -> Floats:
        r = np.maximum(size / beta, 1e-300)
        return log_multichoose(alpha, y) - y * np.log1p(1 / r) - alpha * np.log1p(r)

    def shapes(self, linear: Floats, concentration: Floats) -> tuple[Floats, Floats]:
        return np.broadcast_to(concentration, linear.shape), concentration * np.exp(-linear)

    def update(self, alpha: Floats, beta: Floats, y: Floats, size: Floats) -> tuple[Gamma, Floats]:
        return Gamma(alpha + y, beta + size), beta / (beta + size)

    def sample(
        self, alpha: Floats, beta: Floats, y: Floats, size: Floats, rng: np.random.Generator
    ) -> Floats:
        posterior = self.update(alpha, beta, y, size)[0]
        return rng.standard_gamma(posterior.shape) / posterior.rate
