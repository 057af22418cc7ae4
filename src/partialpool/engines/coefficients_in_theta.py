"""What models share whose coefficients are hyperparameters, beside their effects' covariances."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from partialpool.engines.base import Collapsed
from partialpool.engines.joint_parts import NO_FACTOR, EffectBlock
from partialpool.model.effects import (
    Tail,
    scale_tails,
)
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.terms.fixed import Coefficients
from partialpool.terms.groups import Centring, Covariance, factor_root
from partialpool.terms.smooth import Smooths
from partialpool.terms.space import Block, Scale, Space

_FINEST = 4.0


class CoefficientsInTheta(Collapsed):
    coefficients: Coefficients
    centrings: list[Centring]
    blocks: list[list[Covariance]]
    smooths: Smooths
    pinned: bool
    fineness = 1.0  # of the inner rule

    def assemble(self, others: Sequence[Block], tails: Sequence[Tail] = ()) -> None:
        """Completes a model that has the attributes above. `others` come last in theta."""
        groups = (block for blocks in self.blocks for block in blocks)
        self.space = Space([self.coefficients, *groups, *self.smooths.scales, *others])
        self.scales = [
            [scale for block in blocks for scale in block.scales] for blocks in self.blocks
        ]
        # A coefficient under a flat prior ranges as widely as the scales do.
        flat = [p.name for p in self.coefficients.parameters if p.flat]
        grown = [
            replace(t, names=(*t.names, *flat)) if t.bound > 0 else t
            for t in scale_tails(self.space, self.decay)
        ]
        self.tails = [*tails, *grown]

    @abstractmethod
    def decay(self, grown: tuple[Scale, ...]) -> float:
        """The power at which the likelihood falls as these scales grow."""

    def unpack(self, theta: Floats) -> tuple[Floats, list[Floats], list[Floats]]:
        """gamma (K, p), each factor's root (K, q, q), and the other scales (K, 1)."""
        gamma, *values = self.space.split(theta)
        roots = [factor_root(blocks, self.space, theta) for blocks in self.blocks]
        return gamma, roots, values[sum(map(len, self.blocks)) :]

    def starts(self) -> Floats:
        return self.coefficients.starts(
            self.space, bool(self.request.priors.given) and self.cost < 10 * costs.COSTLY
        )

    def refined(self) -> Self | None:
        if self.fineness >= _FINEST or self.pinned:
            return None
        finer = copy.copy(self)
        finer.fineness = self.fineness * math.sqrt(2)
        return finer

    def effect_blocks(self) -> list[EffectBlock]:
        """For the joint density, which wants each prior on an axis of its own."""
        population: Literal["normal", "student"] = (
            "student" if self.request.effects_df else "normal"
        )
        found = []
        for f, blocks in enumerate(self.blocks):
            for block, columns in zip(blocks, self.data.factors[f].effects.blocks, strict=True):
                block.axes_at_zero = block.priors_at_zero
                found.append(EffectBlock(f, columns, block, population))
        bends = zip(self.smooths.spans, self.smooths.scales, strict=True)
        return [*found, *(EffectBlock(NO_FACTOR, *pair, "normal") for pair in bends)]
