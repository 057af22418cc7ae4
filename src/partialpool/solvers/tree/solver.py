"""Integrates out the effects of nested factors, innermost first, in time linear in the groups.

Level 0 is the innermost factor, whose groups are the leaves. Each group has a Gram matrix of
[its own z, z of the levels above, x, y]. Integrating its effects out leaves a Schur complement,
which is added to its parent's Gram matrix. No level needs the part that has only x and y, so that
part is added up over all groups at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, membership
from partialpool.solvers.base import Conditionals, EffectPriors, Solution, Solver, Sums
from partialpool.solvers.one_group import as_lanes, conditional_effect, draw_effects
from partialpool.solvers.tree.leaves import Grams, Leaves
from partialpool.solvers.tree.projection import Projection

_ROUNDING = 1e-15  # this share more on the diagonal keeps a Schur complement positive
_BATCH_NUMBERS = 5e5  # in the nodes that are solved at once


class TreeSolver(Solver):
    keeps_solutions = True
    threads = False  # the sums over the leaves are shared out instead

    def __init__(
        self, leaves: Projection, order: list[int], sizes: list[int], parents: list[Ints]
    ) -> None:
        """`order` lists the factors from the innermost out, with `sizes` effects each.

        `leaves` projects [z of the outer factors in that order, x, y] on the innermost one's z.
        parents[i] gives each group of order[i] its group in order[i + 1].
        """
        self.leaves = leaves
        self.order = order
        self.sizes = sizes
        self.parents = parents
        self.counts = [leaves.c.shape[2], *(int(parent.max()) + 1 for parent in parents)]
        outer = sum(sizes[1:])
        self.leaf_sums = Leaves(leaves, parents[0] if parents else None, outer)
        self.members = [membership(parent) for parent in parents[1:]]
        m = leaves.c.shape[1]
        numbers = m * (m + outer * sum(self.counts[1:]))  # in one node's Gram matrices
        self.cost = 1e-7 + self.leaf_sums.cost + 6e-9 * numbers
        self.batch = max(1, int(_BATCH_NUMBERS / numbers))

    def _eliminate(self, level: int, grams: Grams, root: Floats) -> Grams:
        """Integrates out the effects of one level above the leaves."""
        q = self.sizes[level]
        rows = grams.by_group
        outer = len(rows) - q
        conditional_root, determinant = lanes.conditional_root(rows[:q, :q], as_lanes(root))
        explained = lanes.product(conditional_root, rows[:q, q:])  # (q, m, K, J)

        of_columns = explained[:, outer:].transpose(2, 1, 0, 3)
        of_columns = of_columns.reshape(*grams.total.shape[:2], -1)
        total = grams.total * (1 + _ROUNDING * np.eye(of_columns.shape[1]))
        total -= of_columns @ of_columns.swapaxes(1, 2)

        rows = rows[q:, q:] * (1 + _ROUNDING * np.eye(outer, explained.shape[1])[..., None, None])
        if outer:
            rows -= lanes.product(explained[:, :outer].swapaxes(0, 1), explained)
            by_parent = self.members[level - 1] @ rows.reshape(-1, rows.shape[3]).T
            rows = by_parent.T.reshape(*rows.shape[:3], -1)
        return Grams(rows, total, grams.log_determinant + np.log(determinant).sum(axis=1))

    def solve(self, priors: EffectPriors) -> "TreeSolution":
        roots = [prior.root for prior in priors]
        grams = self.leaf_sums.eliminate(roots[self.order[0]])
        blocks = []
        for level in range(1, len(self.order)):
            blocks.append(grams.by_group[: self.sizes[level]])
            grams = self._eliminate(level, grams, roots[self.order[level]])
        return TreeSolution(self, roots, blocks, grams.total, grams.log_determinant)


@dataclass
class TreeSolution(Solution):
    tree: TreeSolver
    roots: list[Floats]
    blocks: list[Floats]  # for the levels above the leaves: (q, q + m, K, J)
    gram: Floats
    log_determinant: Floats

    def _block(self, level: int, groups: Ints) -> Floats:
        """The first q rows of these groups' Gram matrices. A new group's, with a negative code, are zero."""
        seen = np.maximum(groups, 0)
        if level > 0:
            block = self.blocks[level - 1].take(seen, axis=3)
        else:
            r = self.tree.leaves.r.take(seen, axis=2)
            c = self.tree.leaves.c.take(seen, axis=2)
            block = lanes.product(r.swapaxes(0, 1), np.concatenate([r, c], axis=1))[:, :, None]
        return block * (groups >= 0) if groups.min(initial=0) < 0 else block

    def conditionals(self, queries: Sequence[Sums]) -> list[Conditionals]:
        """From the leaves up, each effect gives way to its mean given the levels above it."""
        tree = self.tree
        conditionals = []
        # The values of one factor are asked together, and share their groups.
        inverted: dict[tuple[int, bytes], tuple[Floats, Floats]] = {}
        for designs, x in queries:
            loadings = np.vstack([*(designs[term].z for term in tree.order), x])[:, None]
            by_term = {}
            for level, (term, q) in enumerate(zip(tree.order, tree.sizes, strict=True)):
                z = loadings[:q]
                loadings = loadings[q:]
                (codes,) = designs[term].levels
                if not z.any():
                    continue
                if (key := (level, codes.tobytes())) not in inverted:
                    block = self._block(level, codes)
                    root = as_lanes(self.roots[term])
                    inverted[key] = block[:, q:], lanes.conditional_root(block[:, :q], root)[0]
                coupling, conditional_root = inverted[key]
                covariances, by_term[term] = conditional_effect(conditional_root, z)
                loadings = loadings - lanes.transposed_times(coupling, covariances)
            variances = sum(by_term.values(), start=np.zeros((1, 1)))
            conditionals.append(Conditionals(loadings, variances, by_term))
        return conditionals

    def draw(
        self, weights: Floats, sigma: Floats, wanted: Sequence[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        """From the top down. Every group above the leaves is drawn, and of the leaves only those wanted."""
        tree = self.tree
        effects: dict[int, Floats] = {}
        above = weights[:, :, None]  # the effects drawn so far, and then the weights on the columns
        for level in reversed(range(len(tree.order))):
            term = tree.order[level]
            q = tree.sizes[level]
            groups = np.arange(tree.counts[level]) if level > 0 else wanted[term]
            if level < len(tree.parents):
                above = above.take(tree.parents[level][groups], axis=2)
            block = self._block(level, groups)
            score = -lanes.times(block[:, q:], above)
            drawn = draw_effects(block[:, :q], score, as_lanes(self.roots[term]), sigma, rng)
            if level > 0:
                effects[term] = drawn.take(wanted[term], axis=2)
                above = np.concatenate(
                    [drawn, np.broadcast_to(above, (len(above), *drawn.shape[1:]))]
                )
            else:
                effects[term] = drawn
        return [effects[term] for term in range(len(effects))]
