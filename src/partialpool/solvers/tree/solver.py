"""Integrates out the effects of nested factors, innermost first, in time linear in the groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, membership
from partialpool.solvers.base import Conditionals, EffectPriors, Solution, Solver, Sums
from partialpool.solvers.one_group import as_lanes, conditional_effect, draw_effects
from partialpool.solvers.tree.leaves import Leaves
from partialpool.solvers.tree.projection import Projection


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
        self.leaves, self.order, self.sizes, self.parents = leaves, order, sizes, parents
        self.counts = [leaves.c.shape[2], *(int(parent.max()) + 1 for parent in parents)]
        self.sums = Leaves(leaves, parents[0] if parents else None)
        self.members = [membership(parent) for parent in parents[1:]]
        m, above = leaves.c.shape[1], sum(self.counts[1:], 1)
        self.cost = 1e-7 + self.sums.cost + 6e-9 * m**2 * above
        self.batch = max(1, int(5e5 / (m**2 * above)))

    def solve(self, priors: EffectPriors) -> "TreeSolution":
        roots = [prior.root for prior in priors]
        gram, log_determinant = self.sums.eliminate(roots[self.order[0]])
        blocks = []
        for level in range(1, len(self.order)):
            q, lifted = self.sizes[level], as_lanes(roots[self.order[level]])
            blocks.append(gram[:q])
            spread, determinant = lanes.conditional_root(gram[:q, :q], lifted)
            log_determinant += np.log(determinant).sum(axis=1)
            coupling = lanes.product(spread, gram[:q, q:])
            rounding = 1e-15 * np.eye(len(gram) - q)[..., None, None]  # keeps what is left positive
            gram = gram[q:, q:] * (1 + rounding) - lanes.product(coupling.swapaxes(0, 1), coupling)
            if level < len(self.parents):
                flat = self.members[level - 1] @ gram.reshape(-1, gram.shape[3]).T
                gram = flat.T.reshape(*gram.shape[:3], -1)
        return TreeSolution(
            self, roots, blocks, gram.sum(axis=3).transpose(2, 0, 1), log_determinant
        )


@dataclass
class TreeSolution(Solution):
    tree: TreeSolver
    roots: list[Floats]
    blocks: list[Floats]  # for the levels above the leaves: (q, q + m, K, J)
    gram: Floats
    log_determinant: Floats

    def _block(self, level: int, groups: Ints) -> Floats:
        """A new group, whose code is negative, has no data."""
        seen = np.maximum(groups, 0)
        if level:
            block = self.blocks[level - 1].take(seen, axis=3)
        else:
            r, c = self.tree.leaves.r.take(seen, axis=2), self.tree.leaves.c.take(seen, axis=2)
            block = lanes.product(r.swapaxes(0, 1), np.concatenate([r, c], axis=1))[:, :, None]
        return block * (groups >= 0) if groups.min(initial=0) < 0 else block

    def conditionals(self, queries: Sequence[Sums]) -> list[Conditionals]:
        tree, found = self.tree, []
        # The values of one factor are asked together, and share their groups.
        inverted: dict[tuple[int, bytes], tuple[Floats, Floats]] = {}
        for designs, x in queries:
            rest = np.vstack([*(designs[f].z for f in tree.order), x])[:, None]
            by_term = {}
            for level, (f, q) in enumerate(zip(tree.order, tree.sizes, strict=True)):
                z, rest, (codes,) = rest[:q], rest[q:], designs[f].levels
                if not z.any():
                    continue
                if (key := (level, codes.tobytes())) not in inverted:
                    block, root = self._block(level, codes), as_lanes(self.roots[f])
                    inverted[key] = block[:, q:], lanes.conditional_root(block[:, :q], root)[0]
                coupling, spread = inverted[key]
                carried, by_term[f] = conditional_effect(spread, z)
                rest = rest - lanes.transposed_times(coupling, carried)
            found.append(Conditionals(rest, sum(by_term.values(), start=np.zeros((1, 1))), by_term))
        return found

    def draw(
        self, weights: Floats, sigma: Floats, wanted: Sequence[Ints], rng: np.random.Generator
    ) -> list[Floats]:
        tree = self.tree
        effects: dict[int, Floats] = {}
        above = weights[:, :, None]
        for level in reversed(range(len(tree.order))):
            f, q = tree.order[level], tree.sizes[level]
            groups = np.arange(tree.counts[level]) if level else wanted[f]
            if level < len(tree.parents):
                above = above.take(tree.parents[level][groups], axis=2)
            block = self._block(level, groups)
            score = -lanes.times(block[:, q:], above)
            drawn = draw_effects(block[:, :q], score, as_lanes(self.roots[f]), sigma, rng)
            effects[f] = drawn.take(wanted[f], axis=2) if level else drawn
            if level:
                above = np.concatenate(
                    [drawn, np.broadcast_to(above, (len(above), *drawn.shape[1:]))]
                )
        return [effects[f] for f in range(len(effects))]
