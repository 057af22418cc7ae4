"""A model whose posterior is a set of draws. The last entry of theta says which draw it is."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer, Ask, Collapsed, Given
from partialpool.engines.coefficients_in_theta import CoefficientsInTheta
from partialpool.engines.glmm_engine import GlmmEngine
from partialpool.engines.joint_parts import NO_FACTOR, HasJoint, JointParts
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.mcmc.joint import Joint
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.distributions import Exact
from partialpool.numerics.links import IDENTITY, LOG
from partialpool.solvers.shrinkage import GroupInformation
from partialpool.terms.space import Parameter

_SHRINKAGE_DRAWS = 400


class Sampled(HasJoint):
    def __init__(self, joint: Joint, points: Floats, obstacle: str = "") -> None:
        """`points` (N, dimension) are draws of the joint density."""
        self.joint, self.base = joint, joint.engine
        self.request, self.data, self.space, self.group_values = (
            self.base.request,
            self.base.data,
            self.base.space,
            self.base.group_values,
        )
        self.cost, self.obstacle = 1e-7, obstacle
        self.has_curves = self.base.has_curves
        self.heavier_family, self.pinned = self.base.heavier_family, self.base.pinned
        self.coordinates = points[:, : joint.hyperparameters].copy()
        self.thetas = np.column_stack([self.space.values(self.coordinates), np.arange(len(points))])
        self.effects = joint.effects(points)
        bends = [
            s for b, s in zip(joint.parts.blocks, joint.spans, strict=True) if b.factor == NO_FACTOR
        ]
        if bends and isinstance(self.base, Uncollapsed):
            self.base.sampled_bends = self.effects[:, bends[0].start : bends[-1].stop].mean(axis=0)

    def coordinates_of(self, numbers: Floats) -> Floats:
        return self.coordinates[numbers[:, 0].astype(np.int64)]

    def look_up(self, numbers: Floats) -> Floats:
        return self.thetas[numbers[:, 0].astype(np.int64)]

    def _effects(
        self, b: int, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator
    ) -> list[Floats]:
        """(K, M, q) for each ask, of one block. A new group is drawn once for all the asks."""
        joint, parts = self.joint, self.joint.parts
        block, q, draws = parts.blocks[b], joint.shapes[b][1], theta[:, -1].astype(np.int64)
        if block.factor == NO_FACTOR:
            return [self.effects[draws, None, joint.spans[b]]] * len(asks)
        codes = np.concatenate([ask.linear.codes[block.factor] for ask in asks])
        places = joint.spans[b].start + q * np.maximum(codes, 0)[:, None] + np.arange(q)
        effects = self.effects[draws[:, None, None], places]
        if len(new := np.flatnonzero(codes < 0)):
            _, example, which = np.unique(codes[new], return_index=True, return_inverse=True)
            means = np.hstack([parts.fixed(theta, ask.linear) for ask in asks])[:, new[example]]
            drawn = block.draw(parts.roots(theta)[b], means, self.request.effects_df, rng)
            effects[:, new] = drawn[:, which]
        return np.split(effects, np.cumsum([len(ask.linear) for ask in asks])[:-1], axis=1)

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        parts = self.joint.parts
        blocks = [self._effects(b, theta, asks, rng) for b in range(len(parts.blocks)) if asks]
        return [
            parts.value(theta, ask, [own[i] for own in blocks], rng) for i, ask in enumerate(asks)
        ]

    def _shrinkage(self, ask: Ask) -> Floats:
        """(1, M), from rough weights of the group's rows."""
        assert ask.factor is not None
        parts, theta = self.joint.parts, self.thetas[:: len(self.thetas) // _SHRINKAGE_DRAWS + 1]
        blocks = list(zip(parts.blocks, parts.roots(theta), strict=True))
        if ask.quantity == "sigma":
            (spread,) = (root[:, 0] for block, root in blocks if block.columns is None)
            rows = self.data.factors[ask.factor].weight[ask.linear.codes[ask.factor]]
            return np.asarray((1 / (1 + spread**2 * rows / 2)).mean(axis=0, keepdims=True))
        factors = dict(enumerate(self.data.factors))
        z = {f: np.zeros(own.shape) for f, own in enumerate(self.data.linear.z)}
        roots = [1e-100 * np.eye(len(z[f])) + np.zeros((len(theta), 1, 1)) for f in factors]
        asked, weights = 0 * ask.linear.z[ask.factor], self.data.size
        for block, root in blocks:
            if block.columns is None or block.factor == NO_FACTOR:
                continue
            z[block.factor][block.columns] = block.z(self.data.linear)
            roots[block.factor][:, block.columns, block.columns] += (
                root / parts.sigma(theta)[:, None, None]
            )
            if block.factor == ask.factor:
                asked[block.columns], weights = (
                    block.z(ask.linear),
                    self.joint.row_information(block),
                )
        information = GroupInformation(factors, self.data.linear.codes, z)
        found = information.shrinkage(
            ask.factor, ask.linear.codes[ask.factor], asked, roots, weights[None]
        )
        return np.asarray(found.mean(axis=0, keepdims=True))

    def _bounds(self, ask: Ask) -> Floats:
        """Draws always have moments, but a new group's value lacks those that its SD lacks."""
        base, bounds = self.base, np.full(len(ask.linear), np.inf)
        if not isinstance(base, CoefficientsInTheta):
            return bounds
        for f, scales in enumerate(base.scales):
            names = {scale.parameters[0].name for scale in scales}
            heavy = [tail.bound for tail in base.tails if names & set(tail.names)]
            bound = min([self.request.effects_df or np.inf, *heavy])
            bounds = np.where(ask.linear.unseen([f]), np.minimum(bounds, bound), bounds)
        if isinstance(base, GlmmEngine):
            limited = base.link(ask) not in (IDENTITY, LOG)
            own = base.unseen_bounds(ask, ask.linear.unseen(base.model.varying))
            return own if limited else np.minimum(own, bounds)
        return bounds

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        values = self.draw(theta, asks, np.random.default_rng(self.request.seed))
        return [
            Answer(Exact(v), None if a.factor is None else self._shrinkage(a), self._bounds(a))
            for a, v in zip(asks, values, strict=True)
        ]

    def log_likelihood(self, theta: Floats) -> Floats:
        return self.base.log_likelihood(theta)

    @property
    def reported(self) -> list[Parameter]:
        return self.base.reported

    def report(self, theta: Floats) -> Floats:
        return self.base.report(theta)

    def moment_bounds(self) -> Floats:
        return self.base.moment_bounds()

    def ask(self, term: GroupValue, groups: Index = slice(None)) -> Ask:
        return self.base.ask(term, groups)

    def own_at(self, theta: Floats, linear: Linear) -> list[Floats]:
        return self.base.own_at(theta, linear)

    def ask_effect(self, term: GroupValue, groups: Ints, new: bool = False) -> Ask:
        return self.base.ask_effect(term, groups, new)

    def extra_variation(self, theta: Floats) -> tuple[float, float]:
        return self.base.extra_variation(theta)

    def notes(self, theta: Floats) -> list[str]:
        return self.base.notes(theta)

    def raw(self, term: GroupValue, theta: Floats) -> Floats:
        return self.base.raw(term, theta)

    def unpooled(self, factor: int) -> Collapsed:
        return self.base.unpooled(factor)

    def complete(self) -> Collapsed:
        return self.base.complete()

    def joint_parts(self) -> JointParts:
        return self.joint.parts
