"""A model whose rows are not normal, with nothing integrated out: what a sampler starts from."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from partialpool.engines.glmm_engine import GlmmEngine, Maker
from partialpool.errors import InputError
from partialpool.model.base import Ask, Given
from partialpool.model.glmm import Glmm
from partialpool.model.joint_parts import HasJoint, JointParts
from partialpool.model.mixed_model import MixedModel
from partialpool.numerics.arrays import Floats
from partialpool.terms.glmm_coefficients import GlmmCoefficients
from partialpool.terms.space import Parameter, Scale


class Uncollapsed(MixedModel, GlmmEngine, HasJoint):
    coefficients: GlmmCoefficients
    obstacle = "there are Student-t effects in several terms, or in rows that are not plain logistic or Poisson counts"

    def __init__(self, model: Glmm, make: Maker) -> None:
        GlmmEngine.__init__(self, model, make)
        self.coefficients, self.blocks, self.cost = (
            model.coefficients,
            model.blocks,
            1e-8 * len(self.data.y),
        )
        self.sampled_bends = np.zeros(self.smooths.count)  # a sampler fills in their means
        self.assemble(model.own.blocks, model.separation_tails())
        self.check_priors()

    def decay(self, grown: tuple[Scale, ...]) -> float:
        return self.model.decay(grown)

    @property
    def reported(self) -> list[Parameter]:
        return [*self.model.printed[0], *self.population]

    def report(self, theta: Floats) -> Floats:
        values, (_, loadings, shifts) = self.space.report(theta), self.model.printed
        printed = values[: len(loadings)]
        if self.model.own.thresholds:
            printed = loadings.T @ printed + shifts.T @ self.own_values(theta).T
        return np.vstack([printed, values[len(values) - len(self.population) :]])

    def coefficients_at(self, theta: Floats) -> Floats:
        beta = self.coefficients.report(self.unpack(theta)[0])[:, 0]
        return np.append(self.sampled_bends, beta)

    def shift(self, gamma: Floats, ask: Ask) -> Floats:
        """The asked sums, without their effects."""
        return self.coefficients.predict(gamma, ask.linear.x) + ask.linear.offset

    def joint_parts(self) -> JointParts:
        fresh = Glmm.of(self.request, self.data, self.coefficients.defaults)
        twin = type(self)(self.model if self.model.source else fresh, self.make)
        information = twin.model.rough.information if twin.model.rough else None
        return JointParts(
            twin, twin.coefficients, twin.effect_blocks(), None, twin.model.own, information
        )

    def _refuse(self) -> NoReturn:
        raise InputError(f"The groups can't be integrated out when {self.obstacle}.")

    def fitted(self, theta: Floats, without: int | None = None) -> tuple[Floats, float]:
        self._refuse()

    def log_likelihood(self, theta: Floats) -> Floats:
        self._refuse()

    def given(self, theta: Floats) -> Given:
        self._refuse()

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        self._refuse()
