"""The fitted rows as the user gave them, in order and unmerged, for answers about each row."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.spec.syntax import Node


@dataclass(frozen=True)
class UserRows:
    """N rows, by their variables. Their columns come on request, as a long table's would not fit in memory."""

    y: Floats
    size: Floats
    offset: Floats
    weights: Floats
    censored: Floats | None
    variables: dict[Node, Floats]  # a number or a level
    codes: tuple[Ints, ...]  # by factor
    places: Ints  # in the user's table, from 0
    length: int  # of that table, with the rows that the fit left out
    index: Any = None  # that table's, if it came from pandas

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Index) -> Self:
        return replace(
            self,
            y=self.y[rows],
            size=self.size[rows],
            offset=self.offset[rows],
            weights=self.weights[rows],
            censored=None if self.censored is None else self.censored[rows],
            variables={v: values[rows] for v, values in self.variables.items()},
            codes=tuple(codes[rows] for codes in self.codes),
            places=self.places[rows],
        )

    def sample(self, most: int) -> Self:
        """The same rows at each call."""
        if len(self) <= most:
            return self
        return self.take(np.sort(np.random.default_rng(0).choice(len(self), most, replace=False)))

    @property
    def repeats(self) -> Floats:
        """How many observations each row is. Whole weights count repeats, and any others are a survey's."""
        is_whole = (self.weights == np.floor(self.weights)).all()
        return self.weights if is_whole else np.ones(len(self))

    def in_place(self, values: Floats) -> Floats:
        """One value for each row of the user's table; NaN in those that the fit left out."""
        if len(self) == self.length:
            return values
        placed = np.full(self.length, np.nan)
        placed[self.places] = values
        return placed
