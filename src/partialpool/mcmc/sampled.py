"""A model whose posterior is a set of draws. The last entry of theta says which draw it is."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer, Engine, Etas, Given
from partialpool.engines.effort import Effort
from partialpool.mcmc.joint import Joint
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.distributions import Exact
from partialpool.numerics.links import IDENTITY, LOG
from partialpool.numerics.work import CHUNK, chunks
from partialpool.terms.priors.space import Parameter

_SHRINKAGE_DRAWS = 400


class Sampled(Engine):
    effort = Effort(1e-7)

    def __init__(self, joint: Joint, points: Floats) -> None:
        """`points` (N, dimension) are draws of the joint density."""
        super().__init__(joint.model, joint.space)
        self.joint = joint
        self.base = joint.engine
        self.coordinates = points[:, : joint.hyperparameters].copy()
        self.thetas = np.column_stack([self.space.values(self.coordinates), np.arange(len(points))])
        self.effects = joint.effects(points)

    def coordinates_of(self, numbers: Floats) -> Floats:
        return self.coordinates[numbers[:, 0].astype(np.int64)]

    def look_up(self, numbers: Floats) -> Floats:
        return self.thetas[numbers[:, 0].astype(np.int64)]

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        draws = theta[:, -1].astype(np.int64)

        def fitted(block: int, levels: Ints) -> Floats:
            q = self.joint.shapes[block][1]
            places = self.joint.spans[block].start + q * levels + np.arange(q)[:, None]
            return np.asarray(self.effects[draws[:, None], places[:, None]])

        return self.joint.parts.draw(theta, asks, rng, fitted)

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def etas(self, theta: Floats) -> Callable[[Linear], Etas]:
        def of_rows(rows: Linear) -> Etas:
            ask = Ask(rows, "response" if self.model.conjugate else "linear")
            (values,) = self.draw(theta, [ask], np.random.default_rng(self.request.seed))
            return Etas.of(Exact(self.model.link(ask).working(values)))

        return of_rows

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        values = self.draw(theta, asks, np.random.default_rng(self.request.seed))
        return [
            Answer(Exact(drawn), self._shrinkage(ask), self._bounds(ask))
            for ask, drawn in zip(asks, values, strict=True)
        ]

    def _shrinkage(self, ask: Ask) -> Floats | None:
        """(1, M), from rough weights of the group's rows."""
        if ask.factor is None:
            return None
        parts = self.joint.parts
        terms = self.model.terms
        theta = self.thetas[:: len(self.thetas) // _SHRINKAGE_DRAWS + 1]
        if ask.quantity == "sigma":
            spread = parts.roots(theta)[-1][:, 0]
            rows = self.data.factors[ask.factor].weight[ask.linear.codes[ask.factor]]
            return np.asarray((1 / (1 + spread**2 * rows / 2)).mean(axis=0, keepdims=True))
        block = next(block for block in parts.blocks if block.term is terms.of_factor(ask.factor))
        weights = self.joint.row_information(block)[None]
        total = np.zeros((1, len(ask.linear)))
        for chunk in chunks(len(theta), 16 * CHUNK / len(self.data.y)):
            priors = terms.priors(self.of_model(theta[chunk]), parts.sigma(theta[chunk]))
            shrinkage = terms.shrinkage(priors, weights)(ask.factor, ask.linear)
            total += shrinkage.mean(axis=0) * (chunk.stop - chunk.start)
        return total / len(theta)

    def _bounds(self, ask: Ask) -> Floats:
        """Draws always have moments, but a new group's value lacks those that its SD lacks."""
        bounds = self.model.moment_bounds(ask)
        if self.model.conjugate or self.model.link(ask) not in (IDENTITY, LOG):
            return bounds
        for term in self.model.terms.varying:
            names = {scale.parameters[0].name for scale in term.scales}
            of_scales = [tail.bound for tail in self.base.tails if names & set(tail.names)]
            if_new = np.minimum(bounds, min(of_scales, default=np.inf))
            bounds = np.where(term.has_unseen(ask.linear), if_new, bounds)
        return bounds

    def coefficients_at(self, theta: Floats) -> Floats:
        blocks = zip(self.joint.parts.blocks, self.joint.spans, strict=True)
        splines = [span for block, span in blocks if block.term in self.model.terms.smooths]
        penalised = (self.effects[:, span].mean(axis=0) for span in splines)
        return np.concatenate([*penalised, self.base.coefficients_at(theta)])

    def log_likelihood(self, theta: Floats) -> Floats:
        return self.base.log_likelihood(theta)

    def without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        return self.base.without(theta, factor, groups)

    def of_model(self, theta: Floats) -> Floats:
        return self.base.of_model(theta)

    @property
    def reported(self) -> list[Parameter]:
        return self.base.reported

    def report(self, theta: Floats) -> Floats:
        return self.base.report(theta)

    def moment_bounds(self) -> Floats:
        return self.base.moment_bounds()
