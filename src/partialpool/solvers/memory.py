"""Keeps costly results by node, because the nodes that are integrated over are then mixed over."""

from collections.abc import Callable

import numpy as np

from partialpool.numerics.arrays import Floats, Index

_MOST_NODES = 600


class Memory:
    def __init__(self, worthwhile: bool) -> None:
        self.room = _MOST_NODES if worthwhile else 0
        self.results: dict[bytes, tuple[Floats, ...]] = {}

    def recall(
        self, nodes: Floats, compute: Callable[[Index], tuple[Floats, ...]]
    ) -> tuple[Floats, ...]:
        """`compute` gives arrays (K, ...) for some rows of `nodes`."""
        if len(nodes) > self.room:
            return compute(slice(None))
        keys = [row.tobytes() for row in nodes]
        results = {key: self.results[key] for key in keys if key in self.results}
        if missing := {key: i for i, key in enumerate(keys) if key not in results}:
            fresh = zip(*compute(np.array(list(missing.values()))), strict=True)
            results |= zip(missing, fresh, strict=True)
            if len(self.results) < self.room:
                self.results |= results
        by_output = zip(*(results[key] for key in keys), strict=True)
        return tuple(np.array(by_node) for by_node in by_output)
