"""A `Glmm` whose coefficients are hyperparameters.

On its own it integrates nothing out, and can only be sampled. `OneEffect` and `OnGrid` add a rule for the groups.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from partialpool.engines.base import Ask, Given
from partialpool.engines.coefficients_in_theta import CoefficientsInTheta
from partialpool.engines.glmm_engine import GlmmEngine, Maker
from partialpool.engines.joint_parts import HasJoint, JointParts
from partialpool.errors import InputError
from partialpool.model.glmm import Glmm
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import CHUNK, chunks
from partialpool.terms.glmm_coefficients import GlmmCoefficients
from partialpool.terms.space import Parameter, Scale


class Uncollapsed(CoefficientsInTheta, GlmmEngine, HasJoint):
    coefficients: GlmmCoefficients
    obstacle = "Student-t effects come in several terms, with s(), or with rows that are not plain logistic or Poisson counts"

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

    def rows_at(self, theta: Floats, rows: Ints | slice) -> tuple[Floats, list[Floats]]:
        """Their etas without effects, and the family's own parameters."""
        block, columns = self.coefficients, self.data.linear.own
        own = self.model.own.at(
            self.own_values(theta), None if columns is None else columns[:, rows]
        )
        return self.unpack(theta)[0] @ block.x[:, rows] + block.offset[rows], own

    def log_likelihood_without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        if not self.pinned:
            return super().log_likelihood_without(theta, factor, groups)
        codes, total = self.data.linear.codes[factor], self.log_likelihood(theta)
        rows = np.flatnonzero(np.isin(codes, groups))
        outcomes, members = self.data.outcomes.take(rows), codes[rows, None] == groups
        own = [
            outcomes.log_density(*self.rows_at(theta[part], rows)) @ members
            for part in chunks(len(theta), CHUNK / len(rows))
        ]
        return np.asarray(
            total[:, None] - np.vstack(own) - self.data.group_constants(factor, groups)
        )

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
