"""rw(t | g): each group has a random walk, which is zero at the data's first time."""

import math

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import plain
from partialpool.numerics.arrays import Floats
from partialpool.spec.priors import Priors
from partialpool.spec.syntax import show
from partialpool.terms.base import Description, Scaling
from partialpool.terms.path import Path
from partialpool.terms.priors.space import Parameter, Scale


class RandomWalk(Path):
    """Its SD is for one unit of time, and its effects are in units of a step over the median gap."""

    def __init__(self, data: Reduced, place: int, given: Priors, scaling: Scaling) -> None:
        super().__init__(data, place)
        self.origin = float(self.times.min())
        self.unit = math.sqrt(self.median_gap)
        name = f"sd({self.process.label})"
        # By default, a walk over the whole span is as wide as a group's effect.
        usual = scaling.usual.times(1 / math.sqrt(np.ptp(self.times)))
        prior = given.find(name, "sd", "scale") or usual
        steps = self.count / len(data.factors[self.factor])
        # With an SD of 1, a walk moves this far in a time between one step and a group's whole span.
        typical_move = math.sqrt(self.median_gap * math.sqrt(steps))
        guess, noise_floor = scaling.guess(self.factor, self.row_levels)
        sd = Scale(Parameter(name, prior, "sd"), guess / typical_move, noise_floor / typical_move)
        self.scales = [sd]
        self.blocks = [sd]

    def transition(self, values: Floats, gaps: Floats) -> tuple[Floats, Floats]:
        return np.ones((1, len(gaps))), gaps[None] / self.median_gap

    def describe(self, data: Reduced) -> Description:
        time = plain(show(self.process.time), 40)
        return Description(
            self.symbol,
            f"RandomWalk(sd({plain(self.process.label, 44)}))",
            f"Over a span of {time}, a walk moves by sd(rw|...) times the root of the span.",
        )


TERM = RandomWalk
