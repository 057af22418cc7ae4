"""Draws ask about the same rows at hundreds of nodes, so what no node changes is found once."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from partialpool.data.reduced import Linear

Layout = TypeVar("Layout")


class ByRows(Generic[Layout]):
    """Keeps a layout for as long as its rows live. The layout must not refer to them."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[int, ...], Layout] = {}

    def get(self, queries: Sequence[Linear], find: Callable[[], Layout]) -> Layout:
        key = tuple(map(id, queries))
        if key not in self._layouts:
            self._layouts[key] = find()
            for rows in queries:
                weakref.finalize(rows, self._layouts.pop, key, None)
        return self._layouts[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, since the keys are addresses."""
        return type(self), ()
