"""What the solvers for normal effects share.

The noise has unit variance here, and `roots` holds each factor's Lambda (K, q, q): the root of
its covariance over sigma. Integrating the effects out leaves the Gram matrix of the columns
[x, y] under the inverse of the marginal covariance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Index, Ints, group_grams


@dataclass(frozen=True)
class Reply:
    """Given gamma, a sum has the mean loadings @ [gamma, -1] and the variance `variance`."""

    loadings: Floats  # (p + 1, K, M)
    variance: Floats  # (K, M)
    # From a solver that takes the factors in turn: the variance of each one's part, given those above.
    local: dict[int, Floats]

    def split(self, queries: Sequence[Linear]) -> list["Reply"]:
        """From the reply to all of them together."""
        ends = np.cumsum([len(query) for query in queries])
        parts = [slice(end - len(query), end) for query, end in zip(queries, ends, strict=True)]
        return [
            Reply(
                self.loadings[..., s],
                self.variance[:, s],
                {f: v[:, s] for f, v in self.local.items()},
            )
            for s in parts
        ]


class Solution(Protocol):
    gram: Floats  # (p + 1, p + 1, K)
    log_determinant: Floats

    def reply(self, queries: Sequence[Linear]) -> list[Reply]: ...

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        """Effects (q, K, wanted) of each factor, given the `weights` [gamma, -1] (p + 1, K).

        A solution at one node serves all K.
        """


class Solver(Protocol):
    cost: float
    batch: int
    threads: bool  # whether each node may have a thread, or needs them all

    def solve(self, roots: list[Floats]) -> Solution: ...


class Memory:
    """Keeps costly results by node: the nodes that are integrated over are then mixed over."""

    def __init__(self, worthwhile: bool) -> None:
        self.room = 600 * worthwhile
        self.results: dict[bytes, tuple[Floats, ...]] = {}

    def recall(
        self, nodes: Floats, compute: Callable[[Index], tuple[Floats, ...]]
    ) -> tuple[Floats, ...]:
        """`compute` gives arrays (K, ...) for some rows of `nodes`."""
        if len(nodes) > self.room:
            return compute(slice(None))
        keys = [row.tobytes() for row in nodes]
        found = {key: self.results[key] for key in keys if key in self.results}
        if missing := {key: i for i, key in enumerate(keys) if key not in found}:
            fresh = zip(*compute(np.array(list(missing.values()))), strict=True)
            found |= zip(missing, fresh, strict=True)
            if len(self.results) < self.room:
                self.results |= found
        return tuple(np.array(part) for part in zip(*(found[key] for key in keys), strict=True))


def as_lanes(root: Floats) -> Floats:
    """(K, q, q) to (q, q, K, 1)"""
    return root.transpose(1, 2, 0)[..., None]


def conditional_effect(spread: Floats, z: Floats) -> tuple[Floats, Floats]:
    """V z and z' V z, where V = spread' spread is an effect's conditional covariance."""
    loading = lanes.times(spread, z)
    return lanes.transposed_times(spread, loading), lanes.dot(loading, loading)


def own_grams(z: Sequence[Floats], codes: Sequence[Ints]) -> list[Floats]:
    """By factor (q, q, 1, J)."""
    return [group_grams(part, code)[:, :, None] for part, code in zip(z, codes, strict=True)]


def own_parts(
    grams: list[Floats], roots: list[Floats], query: Linear
) -> tuple[dict[int, Floats], dict[int, Floats]]:
    """By factor: V z and z' V z, with all other effects given."""
    carried, local = {}, {}
    for f, (gram, codes) in enumerate(zip(grams, query.codes, strict=True)):
        named, places = np.unique(codes, return_inverse=True)
        block = gram.take(np.maximum(named, 0), axis=3) * (named >= 0)
        spread = lanes.conditional_root(block, as_lanes(roots[f]))[0].take(places, axis=3)
        carried[f], local[f] = conditional_effect(spread, query.z[f][:, None])
    return carried, local


def draw_effects(
    gram: Floats, score: Floats, root: Floats, sigma: Floats, rng: np.random.Generator
) -> Floats:
    """(q, K, M), from groups' own Gram matrices (q, q, ., M) and right-hand sides (q, K, M)."""
    spread, noise = lanes.conditional_root(gram, root)[0], rng.standard_normal(score.shape)
    return lanes.transposed_times(spread, lanes.times(spread, score) + sigma[:, None] * noise)


@dataclass
class NoGroups:
    """Its own solution: there is nothing to integrate out."""

    gram: Floats
    log_determinant: Floats
    cost: float = 1e-7
    batch: int = 1 << 14
    threads: bool = True

    def solve(self, roots: list[Floats]) -> "NoGroups":
        return self

    def reply(self, queries: Sequence[Linear]) -> list[Reply]:
        return [
            Reply(np.vstack([q.x, np.zeros(len(q))])[:, None], np.zeros((1, 1)), {})
            for q in queries
        ]

    def draw(
        self, weights: Floats, sigma: Floats, wanted: list[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        return []
