"""A model whose posterior is a set of draws. The last entry of theta says which draw it is."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from partialpool.arrays import Floats, Ints
from partialpool.models import lanes
from partialpool.models.base import Answer, Ask, Family, Given, Layers, Model, Term
from partialpool.models.conditionals import Exact
from partialpool.models.joint import Joint
from partialpool.models.joint_parts import EffectBlock, JointParts
from partialpool.models.solver import as_lanes, conditional_effect
from partialpool.models.space import Parameter

_SHRINKAGE_DRAWS = 400


class Sampled(Family):
    def __init__(self, joint: Joint, points: Floats) -> None:
        """`points` (N, dimension) are draws of the joint density."""
        self.joint, self.base = joint, joint.model
        self.request, self.data, self.space, self.terms = (
            self.base.request,
            self.base.data,
            self.base.space,
            self.base.terms,
        )
        self.cost, self.obstacle = self.base.cost, self.base.obstacle
        self.coordinates = points[:, : joint.hyperparameters].copy()
        self.thetas = np.column_stack([self.space.values(self.coordinates), np.arange(len(points))])
        self.effects = joint.effects(points)

    def look_up(self, numbers: Floats) -> Floats:
        return self.thetas[numbers[:, 0].astype(np.int64)]

    def _new(
        self, block: EffectBlock, root: Floats, mean: Floats, rng: np.random.Generator
    ) -> Floats:
        """(K, M, q): effects from the population, for groups whose linear predictor is `mean`."""
        if block.population in ("normal", "student"):
            df, standard = (
                self.request.effects_df,
                rng.standard_normal((*mean.shape, root.shape[1])),
            )
            standard /= np.sqrt(rng.chisquare(df, (*mean.shape, 1)) / df) if df else 1
            return standard @ root.swapaxes(1, 2)
        size = np.maximum(root[:, 0], 1e-14) ** -2 + 0 * mean

        def log_gamma(shape: Floats) -> Floats:
            return np.log(rng.standard_gamma(shape) + 1e-300)

        if block.population == "gamma":
            return (log_gamma(size) - np.log(size))[..., None]
        return (
            log_gamma(size / (1 + np.exp(-mean))) - log_gamma(size / (1 + np.exp(mean))) - mean
        )[..., None]

    def _value(self, theta: Floats, ask: Ask, rng: np.random.Generator) -> Floats:
        joint, linear, draws = self.joint, ask.linear, theta[:, -1].astype(np.int64)
        parts = joint.parts
        fixed = (
            parts.coefficients.predict(joint.values_of(parts.coefficients, theta), linear.x)
            + linear.offset
        )
        value, sigma = fixed.copy(), joint.noise(theta)[:, None] + 0 * fixed
        for block, root, span, (_, q) in zip(
            parts.blocks, joint.roots(theta), joint.spans, joint.shapes, strict=True
        ):
            codes = linear.codes[block.factor]
            places: Ints = span.start + q * np.maximum(codes, 0)[:, None] + np.arange(q)
            effects = self.effects[draws[:, None, None], places]
            if (new := codes < 0).any():
                _, example, which = np.unique(codes[new], return_index=True, return_inverse=True)
                effects[:, new] = self._new(block, root, fixed[:, new][:, example], rng)[:, which]
            if block.columns is None:
                sigma *= np.exp(-effects[..., 0] / 2)
            else:
                value += np.einsum(
                    "kmq,qm->km", effects, block.turn.T @ linear.z[block.factor][block.columns]
                )
        if ask.quantity == "observation":
            return np.asarray(
                value + sigma / np.sqrt(linear.size) * rng.standard_normal(value.shape)
            )
        return (
            sigma
            if ask.quantity == "sigma"
            else parts.link.value(value)
            if ask.quantity == "response"
            else value
        )

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        return [self._value(theta, ask, rng) for ask in asks]

    def _shrinkage(self, ask: Ask) -> Floats:
        """(1, M), from each group's information, given all the other effects."""
        joint, theta = self.joint, self.thetas[:: len(self.thetas) // _SHRINKAGE_DRAWS + 1]
        kept = prior = np.zeros((len(theta), len(ask.linear)))
        for block, root, information in zip(
            joint.parts.blocks, joint.roots(theta), joint.information, strict=True
        ):
            if block.factor == ask.factor and (block.columns is None) == (ask.quantity == "sigma"):
                z = (
                    np.ones((1, 1, 1))
                    if block.columns is None
                    else (block.turn.T @ ask.linear.z[block.factor][block.columns])[:, None]
                )
                noise = 1 if block.columns is None else joint.noise(theta)[:, None, None]
                lifted = as_lanes(root / noise + 1e-100 * np.eye(len(z)))
                inverse = lanes.invert_inner(
                    information[:, :, None, ask.linear.codes[block.factor]], lifted
                )[0]
                loading = lanes.transposed_times(lifted, z)
                kept, prior = (
                    kept + conditional_effect(inverse, lifted, z)[1],
                    prior + lanes.dot(loading, loading),
                )
        return np.asarray((kept / prior).mean(axis=0, keepdims=True))

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        values = self.draw(theta, asks, np.random.default_rng(self.request.seed))
        return [
            Answer(Exact(v), None if a.factor is None else self._shrinkage(a))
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

    def layers(self) -> Layers:
        return self.base.layers()

    def notes(self, theta: Floats) -> list[str]:
        return self.base.notes(theta)

    def raw(self, term: Term, theta: Floats) -> Floats:
        return self.base.raw(term, theta)

    def unpooled(self, factor: int) -> list[Model]:
        return self.base.unpooled(factor)

    def complete(self) -> Model:
        return self.base.complete()

    def joint_parts(self) -> JointParts:
        return self.joint.parts
