"""Crossed factors of any size, in time and memory linear in the rows.

Means come from conjugate gradients, and the log determinant from random probes that stay fixed.
Given the border, whitened effects have the covariance I - B + B C B, where B = U + U' and C is that
same covariance. Only the small last term is simulated (Siden and others, 2018), and only at one
central node, the anchor.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import Any, TypeAlias

import numpy as np
from scipy.special import ndtri

from partialpool.errors import InputError
from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Bools, Floats, Ints, consecutive
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.base import EffectPriors, Effects
from partialpool.solvers.iterative.whitened import BLOCK, ROUGH, Precision, Structure
from partialpool.solvers.weighted import Slots, WeightedSolution, WeightedSolver

_FEWEST_PROBES, _MOST_PROBES = 8, 128
_MOST_SAMPLES, _MOST_NUMBERS = 4096, 1.5e8  # of the anchor
_BORDER, _BORDER_NUMBERS = 200, 2e7  # the most effects in it, and those times all effects
_KEPT_NUMBERS = 8e7  # in the nodes that are kept

_Pair: TypeAlias = tuple[int, int, Ints, Floats, Ints]


def _signs(shape: tuple[int, int], rng: np.random.Generator) -> Floats:
    """As noise they have the covariance of normal draws, and cost a tenth."""
    count = math.prod(shape)
    bits = np.unpackbits(np.frombuffer(rng.bytes(count // 8 + 1), np.uint8), count=count)
    return (1 - 2 * bits.view(np.int8)).reshape(shape).astype(np.float64)


class IterativeSolver(WeightedSolver):
    def __init__(self, terms: Sequence[Effects], columns: Floats, seed: int) -> None:
        """The terms are plain groups. `columns` is (m, R)."""
        order = sorted(range(len(terms)), key=lambda t: (-terms[t].size, -t))
        spans = dict(zip(order, consecutive(terms[t].size for t in order), strict=True))
        widths = [len(term.rows.z) for term in terms]
        firsts = [np.arange(spans[t].start, spans[t].stop, q) for t, q in enumerate(widths)]
        super().__init__(terms, columns, order, firsts)
        if self.count > costs.MOST_CROSSED:
            raise InputError(
                f"The crossed factors have {self.count:,} effects, past the limit of "
                f"{costs.MOST_CROSSED:,}. Merge rare levels, or fit a subset of them."
            )
        room = min(_BORDER, _BORDER_NUMBERS / self.count)
        self.inner = next(spans[t].stop for t in order[1:] if self.count - spans[t].stop <= room)
        self.small, self.seed = self.count - self.inner, seed
        self.structure = Structure(
            np.ascontiguousarray(self.row_effects.T),
            [widths[t] for t in order],
            [terms[t].count for t in order],
            self.inner,
        )
        border = self.small + len(columns)
        self.numbers = len(self.structure.keys) + self.count * border + self.row_effects.size
        self.cost = 5e-9 * (len(self.structure.keys) + 2 * self.count) * (border + 8)
        self.cost += 3e-8 * columns.size
        self.batch = max(1, int(_KEPT_NUMBERS / self.numbers / 4))
        self._draw_probes(_FEWEST_PROBES)
        self._keep(np.zeros((self.inner, 0), np.float32))

    def _draw_probes(self, count: int) -> None:
        count += -(count + self.small + self.x.shape[1]) % BLOCK  # the spare lanes are free
        shape = self.inner - self.structure.leaves, count
        self.probes = _signs(shape, np.random.default_rng([self.seed, 3]))
        self._kept: dict[bytes, Precision] = {}

    def _keep(self, samples: np.ndarray) -> None:
        """Their products are B C B."""
        self.samples = samples
        self.squares = np.append(np.einsum("es,es->e", samples, samples), 0)
        self._for_rows: list[_Pair] | None = None

    def solve(self, priors: EffectPriors, weights: Floats | None = None) -> "IterativeSolution":
        nodes = len(priors[0].root)
        z, precisions = self.row_loadings(priors, nodes), np.empty(nodes, object)
        row_weights = np.broadcast_to(1.0, z[:, 0].shape) if weights is None else weights

        def at_node(k: int) -> None:
            # Under unit weights the latest nodes are kept, as those are the ones that the tables use.
            key = b"".join(prior.root[k].round(90).tobytes() for prior in priors)
            precisions[k] = self._kept.get(key) or Precision.of(
                self.structure, np.ascontiguousarray(z[k].T), row_weights[k], self.x, self.probes
            )
            if weights is None:
                self._kept[key] = precisions[k]
                for old in list(self._kept)[: -4 * self.batch]:
                    self._kept.pop(old, None)

        each(at_node, range(nodes))
        return IterativeSolution(self, priors, z, row_weights, precisions)

    def tune(self, priors: EffectPriors, weights: Floats | None, aim: float) -> float:
        """Adds probes for the log determinant, and then samples for the variances."""
        while True:
            solution = self.solve(priors, weights)
            centre, *others = (precision.log_determinants for precision in solution.precisions)
            tilts = np.reshape(others, (-1, len(centre))) - centre
            # How far the probes may move a hyperparameter.
            moved = 2.5 * tilts.std(axis=1, ddof=1).max(initial=0) / 2 / math.sqrt(len(centre))
            if not moved > 0.9 * aim or len(centre) >= _MOST_PROBES:
                break
            self._draw_probes(int(min(1.5 * len(centre) * (moved / aim) ** 2, _MOST_PROBES)))
        z = np.ascontiguousarray(solution.z[0].T)
        return max(float(moved), self._anchor(solution.precisions[0], z, solution.weights[0], aim))

    def _anchor(self, at: Precision, z: Floats, weights: Floats, aim: float) -> float:
        """Samples until every effect's interval is within the `aim`, in SDs. Gives that error.

        One factor's effects can all rise as another's fall. That is most of the variance of a
        large group, so the factors' sums are taken out of the samples and handled exactly.
        """
        structure, n = self.structure, self.inner
        sums: Floats = np.zeros((self.count, structure.columns.shape[1]))
        sums[structure.columns, np.arange(sums.shape[1])] = 1
        sums = at.whitening.scores(sums[:, sums[:n].any(axis=0)])[:n]
        along = at.given_border(sums)[:n]
        inverse = np.linalg.inv(np.linalg.cholesky(sums.T @ along))
        exact, sums = (along - sums) @ inverse.T, sums @ inverse.T

        def sample(block: int) -> np.ndarray:
            rng = np.random.default_rng([self.seed, 4, block])
            scores = at.random_scores(z, weights, _signs((len(z) + self.count, BLOCK), rng))
            found = at.given_border(scores, ROUGH)[:n]
            return np.asarray(found - scores[:n] - exact @ (sums.T @ found), np.float32)

        blocks: list[np.ndarray] = []
        wanted = 1 if math.isinf(aim) else 4 + 2 * (len(at.border) // 4)  # about ten nodes' work
        most = int(min(_MOST_SAMPLES, _MOST_NUMBERS / n) // BLOCK)
        # The k largest shares must all hold at once, each within its own normal bound.
        cover, known = -ndtri(0.025 / np.arange(1, n + 1)), 1 + (exact**2).sum(axis=1)
        while True:
            blocks += each(sample, range(len(blocks), min(wanted, most)))
            count = BLOCK * len(blocks)
            simulated = sum(np.einsum("es,es->e", b, b) for b in blocks) / count
            shares = -np.sort(-simulated / (known + simulated))
            error = float((shares * cover).max() * 0.98 * math.sqrt(2 / count))
            hopeless = len(blocks) * (error / aim) ** 2 > 10 * most
            if not error > aim or len(blocks) >= most or hopeless:
                break
            wanted = 2 * math.ceil(len(blocks) * min((error / aim) ** 1.8, 8) / 2 + 0.01)
        samples = np.hstack([*blocks, np.float32(exact * math.sqrt(count))])
        samples /= math.sqrt(count)
        self._keep(samples)
        return error

    def _pairs(self, columns: Ints, used: Bools) -> list[_Pair]:
        """For each two slots that sums use together: those sums, their B C B, and entries of U."""
        structure = self.structure
        found: list[_Pair] = []
        used = used & (columns >= 0) & (columns < self.inner)
        for s, t in combinations(np.flatnonzero(used.any(axis=0)).tolist(), 2):
            some = np.flatnonzero(used[:, s] & used[:, t])
            if not len(some):
                continue
            left, right = columns[some, s], columns[some, t]
            products = [
                np.einsum("ms,ms->m", self.samples[left[part]], self.samples[right[part]])
                for part in chunks(len(some), 8 * CHUNK / (1 + self.samples.shape[1]))
            ]
            keys = structure.key(left, right)
            entries = np.searchsorted(structure.keys, keys) % len(structure.keys)
            entries[structure.keys[entries] != keys] = -1
            found.append((s, t, some, np.concatenate(products), entries))
        return found

    def pairs_in(self, effects: Ints, used: Bools) -> list[_Pair]:
        """As `_pairs`, which the fitted rows need at every sweep."""
        if effects is not self.structure.columns:
            return self._pairs(effects, used)
        self._for_rows = self._for_rows or self._pairs(effects, used)
        return self._for_rows


class IterativeSolution(WeightedSolution):
    solver: IterativeSolver

    def __init__(
        self,
        solver: IterativeSolver,
        priors: EffectPriors,
        z: Floats,
        weights: Floats,
        precisions: Any,
    ) -> None:
        self.solver, self.priors, self.z, self.weights = solver, priors, z, weights
        self.precisions = precisions  # an array of objects, one for each node
        small = solver.small
        borders = np.array([precision.border for precision in precisions])
        roots = [lanes.cholesky(border[:small, :small]) for border in borders]
        # The small factors' covariance is W' W, and this is W.
        self.small_roots = np.array([lanes.inverse_triangular(root) for root in roots])
        self.explained = self.small_roots @ borders[:, :small, small:]
        self.gram = borders[:, small:, small:] - self.explained.swapaxes(1, 2) @ self.explained
        self.log_determinant = np.array([own.log_determinants.mean() for own in precisions])
        self.log_determinant -= 2 * np.log(np.einsum("kaa->ka", self.small_roots)).sum(axis=1)

    def _along_small(self, k: int) -> Floats:
        """(E, small): how the whitened effects move with independent standard axes of the small factors."""
        return np.asarray(self.precisions[k].shifts[:, : self.solver.small] @ self.small_roots[k].T)

    def _shifts(self) -> Floats:
        shifts = []
        for k, precision in enumerate(self.precisions):
            white = (
                self._along_small(k) @ self.explained[k] - precision.shifts[:, self.solver.small :]
            )
            shifts.append(precision.whitening.scores(white, back=True))
        return np.array(shifts)

    def times_covariance(self, scores: Floats) -> Floats:
        for k, precision in enumerate(self.precisions):
            right, along = precision.whitening.scores(scores[k]), self._along_small(k)
            white = precision.given_border(right) + along @ (along.T @ right)
            scores[k] = precision.whitening.scores(white, back=True)
        return scores

    def _with_slots(self, effects: Ints, z: Floats) -> Iterator[tuple[Precision, Floats, Floats]]:
        """At each node, for sums of `effects` (M, Q): their loadings on the whitened effects, and their
        covariances with those."""
        solver, structure = self.solver, self.solver.structure
        pairs = solver.pairs_in(effects, np.transpose(z.any(axis=0)))
        codes = structure.row_codes if effects is structure.columns else structure.codes(effects)
        own = (1 + solver.squares[np.minimum(effects, solver.inner)]) * (effects < solver.inner)
        for k, precision in enumerate(self.precisions):
            white = precision.whitening.loadings(z[k].T, codes)
            covariances = own * white
            for s, t, some, products, entries in pairs:
                between = products - precision.upper[entries] * (entries >= 0)
                part = slice(None) if len(some) == len(effects) else some
                covariances[part, s] += between * white[part, t]
                covariances[part, t] += between * white[part, s]
            along = self._along_small(k)
            for part in chunks(len(effects), 8 * CHUNK / solver.small) if solver.small else ():
                moves = along.take(effects[part], axis=0) * (effects[part, :, None] >= 0)
                loadings = np.einsum("mq,mqt->mt", white[part], moves)
                covariances[part] += np.einsum("mqt,mt->mq", moves, loadings)
            yield precision, white, covariances

    def _own_covariances(self) -> Floats:
        structure = self.solver.structure
        return np.array(
            [
                precision.whitening.loadings(covariances, structure.row_codes, back=True).T
                for precision, _, covariances in self._with_slots(structure.columns, self.z)
            ],
            order="C",
        )

    def variances(self, sums: Slots) -> Floats:
        by_node = self._with_slots(np.ascontiguousarray(sums.effects.T), sums.z)
        return np.array([np.einsum("mq,mq->m", *both) for _, *both in by_node])

    def deviations(self, effects: Ints, count: int, rng: np.random.Generator) -> Floats:
        drawn = np.empty((len(self.z), len(effects), count))

        def block(task: tuple[tuple[int, int], np.random.Generator]) -> None:
            (k, first), stream = task
            precision, z, size = self.precisions[k], self.z[k].T, min(BLOCK, count - first)
            noise = stream.standard_normal((len(z) + self.solver.count, size))
            white = precision.given_border(
                precision.random_scores(z, self.weights[k], noise), ROUGH
            )
            white += self._along_small(k) @ stream.standard_normal((self.solver.small, size))
            drawn[k, :, first : first + size] = precision.whitening.scores(white, back=True)[
                effects
            ]

        blocks = list(product(range(len(self.z)), range(0, count, BLOCK)))
        each(block, list(zip(blocks, rng.spawn(len(blocks)), strict=True)))
        return drawn
