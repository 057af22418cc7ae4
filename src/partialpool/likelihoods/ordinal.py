"""P(y <= k) = F(threshold k - eta), where y numbers the levels from 0 (McCullagh, 1980)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import narwhals as nw
import numpy as np

from partialpool.likelihoods.base import Own, Rule
from partialpool.likelihoods.counts import Successes
from partialpool.numerics.arrays import Floats
from partialpool.numerics.links import Link, Logit, Range

_MEANING = (
    "threshold[a|b] parts the levels a and b, and a positive coefficient goes with higher levels. "
    "predict(target='probability') gives each level's chance."
)


def levels_named(names: Iterable[str]) -> tuple[str, ...]:
    """Those that the thresholds among these parameters part, in order."""
    matches = (re.fullmatch(r"threshold\[(.*)\|(.*)\]", name) for name in names)
    following = {match[1]: match[2] for match in matches if match}
    levels = [level for level in following if level not in following.values()][:1]
    while levels and levels[-1] in following:
        levels.append(following.pop(levels[-1]))
    return tuple(levels)


def _threshold(numbers: Floats, thresholds: tuple[Floats, ...]) -> Floats:
    """Each row's threshold above the level with that number: -inf for -1, and inf for the last level."""
    every = np.stack(np.broadcast_arrays(-np.inf, *thresholds, np.inf), axis=-1)
    places = (numbers + 1).astype(np.int64)[..., None]
    axes = max(every.ndim, places.ndim)
    every, places = (np.array(values, ndmin=axes, copy=None) for values in (every, places))
    return np.take_along_axis(every, places, axis=-1)[..., 0]


@dataclass(frozen=True)
class Ordinal(Successes):
    link: Logit
    labels: tuple[str, ...] = ()

    suits = "one of a few ordered values"
    value = "mean"
    centre = "eta"
    size_terms = ()
    size_name = "rows"
    ordered = True

    def with_levels(self, labels: tuple[str, ...]) -> Self:
        return replace(self, labels=labels)

    @cached_property
    def _scores(self) -> Floats:
        """The levels themselves if they are rising numbers, and else 1, 2, 3 and so on."""
        try:
            numbers = np.array([float(label) for label in self.labels])
        except ValueError:
            numbers = np.zeros(2)
        rising = np.isfinite(numbers).all() and (np.diff(numbers) > 0).all()
        return numbers if rising else np.arange(1.0, len(self.labels) + 1)

    @property
    def own(self) -> tuple[Own, ...]:
        names = (f"threshold[{a}|{b}]" for a, b in pairwise(self.labels))
        return tuple(Own(name, "threshold", _MEANING) for name in names)

    @property
    def mean_link(self) -> Link:
        return Range(*self._scores[[0, -1]].tolist())

    def scores(self, y: Floats) -> Floats:
        return self._scores[y.astype(np.int64)]

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        return []

    def tally(self, y: Floats, size: Floats) -> tuple[Floats, Floats]:
        return y, size * (len(self.labels) - 1)

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        counts = np.bincount(y.astype(np.int64), weights, len(self.labels)) + 0.5
        return list(self.link.working(np.cumsum(counts)[:-1] / counts.sum()))

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.link.log_between(_threshold(y - 1, own), _threshold(y, own), eta)

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        distance = _threshold(y, own) - eta
        return np.asarray(self.link.rest(distance) if above else self.link.value(distance))

    def working_mean(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        steps = list(zip(np.diff(self._scores), own, strict=True))
        above_lowest, below_highest = (
            sum(step * tail(threshold - eta) for step, threshold in steps) + 1e-300
            for tail in (self.link.rest, self.link.value)
        )
        return np.asarray(np.log(above_lowest / below_highest))

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        rises = zip(np.diff((self._scores - self._scores[0]) ** 2), own, strict=True)
        square = sum(rise * self.link.rest(threshold - eta) for rise, threshold in rises)
        return np.asarray(
            np.maximum(square - (self.mean(size, eta, *own) - self._scores[0]) ** 2, 0)
        )

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        latent = eta + self.link.working(rng.random(eta.shape))
        return np.asarray(sum(latent > threshold for threshold in own), np.float64)

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        words = f"Each {y} is one of {len(self.labels)} ordered levels."
        if f"{self._scores[-1]:g}" != self.labels[-1]:
            words += " In a mean, they count as 1, 2, 3 and so on."
        return words, f"{self.link.name}(P({y} <= k)) = threshold[k] - {centre}"
