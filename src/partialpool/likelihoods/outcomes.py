"""Rows under any likelihood, with their censoring and weights.

Rows that are kept as sums or squares got their weights in the reduce step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from partialpool.likelihoods.base import Likelihood
from partialpool.numerics.arrays import Floats, Ints, sum_by

LEFT, OBSERVED, RIGHT = -1, 0, 1  # a row's y is an upper limit, the value, or a lower limit
_FAINTEST = 1e-280  # of a tail; beyond it, the density says how it goes on
_STEP = 1e-4  # of differences, in widths


def of_rows(values: Any, rows: Any) -> Any:
    """The `values` of these rows, or all the values if every row shares them."""
    return values if np.shape(values)[-1:] in ((), (1,)) else values[..., rows]


@dataclass(frozen=True)
class Outcomes:
    """eta ends in the shape of y, as a rule (R,), and each of `own` broadcasts with it."""

    likelihood: Likelihood
    y: Floats
    size: Floats
    censored: Floats | None = None
    weights: Floats | None = None

    def take(self, rows: Any) -> Self:
        return self.mapped(lambda values: values[rows])

    def mapped(self, change: Callable[[Any], Any]) -> Self:
        """With the same `change` made to each array that has a value for each row."""
        censored, weights = (
            None if a is None else change(a) for a in (self.censored, self.weights)
        )
        return replace(
            self, y=change(self.y), size=change(self.size), censored=censored, weights=weights
        )

    def weighted(self, values: Floats) -> Floats:
        return values if self.weights is None else values * self.weights

    @property
    def constants(self) -> Floats:
        constants = self.likelihood.constant(self.y, self.size)
        if self.censored is not None:  # a censored row's tail is whole, with no constant left out
            constants = constants * (self.censored == OBSERVED)
        return self.weighted(constants)

    def _of_kind(self, kind: int, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        likelihood = self.likelihood
        if kind == OBSERVED:
            return likelihood.log_density(y, size, eta, *own)
        tail = likelihood.tail(y, size, eta, *own, above=kind == RIGHT)
        log_tail: Floats = np.log(np.maximum(tail, _FAINTEST))
        if (tail < _FAINTEST).any():
            beyond = likelihood.log_density(y, size, eta, *own)
            return np.where(tail < _FAINTEST, np.minimum(beyond, log_tail), log_tail)
        return log_tail

    def log_density(self, eta: Floats, own: Sequence[Floats] = ()) -> Floats:
        """Without the `constants`."""
        if self.censored is None:
            return self.weighted(self.likelihood.log_density(self.y, self.size, eta, *own))
        logs = np.empty(np.broadcast_shapes(eta.shape, self.y.shape, *map(np.shape, own)))
        for kind, rows in self._kinds:
            given = (self._in_rows(values, rows) for values in (eta, *own))
            logs[..., *rows] = self._of_kind(kind, self.y[rows], self.size[rows], *given)
        return self.weighted(logs)

    def _in_rows(self, values: Floats, rows: Any) -> Floats:
        if self.y.ndim == 1:
            return np.asarray(of_rows(values, rows[0]))
        return np.broadcast_to(values, np.broadcast_shapes(values.shape, self.y.shape))[..., *rows]

    @cached_property
    def _kinds(self) -> list[tuple[int, Any]]:
        """Each kind of censoring, with its rows' places on each axis."""
        assert self.censored is not None
        every = ((kind, np.nonzero(self.censored == kind)) for kind in (LEFT, OBSERVED, RIGHT))
        return [(kind, rows) for kind, rows in every if len(rows[0])]

    def derivatives(self, eta: Floats, own: Sequence[Floats] = ()) -> tuple[Floats, Floats]:
        """The score, and the information. Where the density is convex, that is made positive."""
        if self.censored is None and (
            exact := self.likelihood.derivatives(self.y, self.size, eta, *own)
        ):
            return self.weighted(exact[0]), self.weighted(exact[1])
        width = self.likelihood.width(self.size, *own)
        step = _STEP * width
        unweighted = replace(self, weights=None)
        down, middle, up = (unweighted.log_density(eta + way * step, own) for way in (-1, 0, 1))
        score = (up - down) / (2 * step)
        least = np.minimum(np.abs(up - down) / 2, _STEP) ** 2 / 4
        information = np.maximum(2 * middle - up - down, least) / step**2
        return self.weighted(score), self.weighted(information)

    @cached_property
    def sides(self) -> Floats:
        """As the likelihood's `side`."""
        sides = self.likelihood.side(self.y, self.size)
        if self.censored is not None:
            sides = np.where(self.censored == OBSERVED, sides, self.censored)
        return sides if self.weights is None else np.where(self.weights > 0, sides, np.nan)

    def sides_by(self, codes: Ints, groups: int = 0) -> Floats:
        """The same, of each group's rows together."""
        # A group's density falls away as eta falls if any of its rows' does, and likewise as eta grows.
        bounded_below = sum_by(codes, 1.0 * (self.sides >= 0), groups) > 0
        bounded_above = sum_by(codes, 1.0 * (self.sides <= 0), groups) > 0
        return np.where(bounded_below | bounded_above, 1.0 * bounded_below - bounded_above, np.nan)
