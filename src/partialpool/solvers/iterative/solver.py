"""Crossed factors of any size, in time and memory linear in the rows.

Means come from conjugate gradients, and the log determinant from random probes that stay fixed.
Given the border, whitened effects have the covariance I - B + B C B, where B = U + U' and C is that
same covariance. Only the small last term is simulated (Siden and others, 2018), and only at the
mode; the other nodes reuse it. `whitened.py` explains the border, the inner effects and U.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from partialpool.errors import InputError
from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Bools, Floats, Ints, consecutive
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.base import EffectPriors, Effects
from partialpool.solvers.iterative.whitened import BLOCK, ROUGH, Precision, Structure
from partialpool.solvers.weighted import Slots, WeightedSolution, WeightedSolver

_FEWEST_PROBES = 8
_MOST_PROBES = 128
_STANDARD_ERRORS = 2.5  # of the probes' mean, which count as its error
_MOST_SAMPLES = 4096  # of B C B
_MOST_SAMPLED_NUMBERS = 1.5e8  # samples times inner effects
_HOPELESS = 10  # sampling stops if the aim would take this many times the most samples
_HALF_Z = 0.98  # a variance that is off by a small share moves a 95% limit by 1.96 / 2 times that
_MOST_SMALL = 200  # effects in the border
_MOST_BORDER_NUMBERS = 2e7  # effects in the border times all effects
_KEPT_NUMBERS = 8e7  # in the nodes that are kept
_KEPT_BATCHES = 4
_PROBE_STREAM = 3
_SAMPLE_STREAM = 4


class _SlotPair(NamedTuple):
    """What the covariance of the effects in two slots is made from."""

    first: int
    second: int
    sums: Ints  # those that have an inner effect in both slots
    simulated: Floats  # each one's entry of B C B
    entries: Ints  # each one's place among the entries of U; -1 if the two effects share no row


def _signs(shape: tuple[int, int], rng: np.random.Generator) -> Floats:
    """Random signs. As noise they have the covariance of normal draws, and cost a tenth."""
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
        # The border takes the smallest factors that fit in it, but never the largest two.
        room = min(_MOST_SMALL, _MOST_BORDER_NUMBERS / self.count)
        self.inner = next(spans[t].stop for t in order[1:] if self.count - spans[t].stop <= room)
        self.small = self.count - self.inner
        self.seed = seed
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
        self.batch = max(1, int(_KEPT_NUMBERS / self.numbers / _KEPT_BATCHES))
        self._draw_probes(_FEWEST_PROBES)
        self._keep_samples(np.zeros((self.inner, 0), np.float32))

    def _draw_probes(self, count: int) -> None:
        # Probes are solved along with the border's columns, and filling up the last block is free.
        count += -(count + self.small + self.x.shape[1]) % BLOCK
        shape = self.inner - self.structure.eliminated, count
        self.probes = _signs(shape, np.random.default_rng([self.seed, _PROBE_STREAM]))
        self._kept: dict[bytes, Precision] = {}

    def _keep_samples(self, samples: np.ndarray) -> None:
        """`samples` (inner, S) times its transpose estimates B C B."""
        self.samples = samples
        # The last entry serves every effect in the border.
        self.simulated_variances = np.append(np.einsum("es,es->e", samples, samples), 0)
        self._row_pairs: list[_SlotPair] | None = None

    def solve(self, priors: EffectPriors, weights: Floats | None = None) -> "IterativeSolution":
        nodes = len(priors[0].root)
        z = self.row_loadings(priors, nodes)
        row_weights = np.broadcast_to(1.0, z[:, 0].shape) if weights is None else weights
        precisions = np.empty(nodes, object)

        def at_node(k: int) -> None:
            # Under unit weights the latest nodes are kept, as those are the ones that the tables use.
            key = b"".join(prior.root[k].round(90).tobytes() for prior in priors)
            kept = self._kept.get(key) if weights is None else None
            precisions[k] = kept or Precision.of(
                self.structure, np.ascontiguousarray(z[k].T), row_weights[k], self.x, self.probes
            )
            if weights is None:
                self._kept[key] = precisions[k]
                for old in list(self._kept)[: -_KEPT_BATCHES * self.batch]:
                    self._kept.pop(old, None)

        each(at_node, range(nodes))
        return IterativeSolution(self, priors, z, row_weights, precisions)

    def tune(self, priors: EffectPriors, weights: Floats | None, aim: float) -> float:
        """Adds probes for the log determinant, and then samples for the variances."""
        while True:
            solution = self.solve(priors, weights)
            at_mode, *others = (precision.log_determinants for precision in solution.precisions)
            probes = len(at_mode)
            # An error in the log density's change across one SD moves a hyperparameter by as many
            # SDs, and the log density has half of the log determinant.
            changes = np.reshape(others, (-1, probes)) - at_mode
            spread = changes.std(axis=1, ddof=1).max(initial=0)
            probe_error = _STANDARD_ERRORS * spread / 2 / math.sqrt(probes)
            if not probe_error > 0.9 * aim or probes >= _MOST_PROBES:
                break
            self._draw_probes(int(min(1.5 * probes * (probe_error / aim) ** 2, _MOST_PROBES)))
        z = np.ascontiguousarray(solution.z[0].T)
        sample_error = self._simulate_variances(solution.precisions[0], z, solution.weights[0], aim)
        return max(float(probe_error), sample_error)

    def _factor_sums(self, precision: Precision) -> tuple[Floats, Floats]:
        """Loadings S (inner, sums) of each inner factor's sums of effects, and (C - I) S.

        The sums are first made independent, with unit variance.
        """
        row_effects = self.structure.row_effects
        sums: Floats = np.zeros((self.count, row_effects.shape[1]))
        sums[row_effects, np.arange(sums.shape[1])] = 1
        inner_slots = sums[: self.inner].any(axis=0)
        sums = precision.whitening.scores(sums[:, inner_slots])[: self.inner]
        covariances = precision.given_border(sums)[: self.inner]
        inverse_root = np.linalg.inv(np.linalg.cholesky(sums.T @ covariances))
        return sums @ inverse_root.T, (covariances - sums) @ inverse_root.T

    def _simulate_variances(
        self, precision: Precision, z: Floats, weights: Floats, aim: float
    ) -> float:
        """Samples B C B until every effect's interval is within the `aim`, in SDs. Gives that error.

        One factor's effects can all rise as another's fall. That is most of the variance of a
        large group, so the factors' sums are taken out of the samples and handled exactly.
        """
        inner = self.inner
        sums, exact = self._factor_sums(precision)

        def sample(block: int) -> np.ndarray:
            """The scores have the covariance I + B, so (C - I) times them has B C B."""
            rng = np.random.default_rng([self.seed, _SAMPLE_STREAM, block])
            scores = precision.random_scores(z, weights, _signs((len(z) + self.count, BLOCK), rng))
            solved = precision.given_border(scores, ROUGH)[:inner]
            return np.asarray(solved - scores[:inner] - exact @ (sums.T @ solved), np.float32)

        # With an aim, the first round is about ten nodes' work.
        wanted_blocks = 1 if math.isinf(aim) else 4 + 2 * (len(precision.border) // 4)
        most_blocks = int(min(_MOST_SAMPLES, _MOST_SAMPLED_NUMBERS / inner) // BLOCK)
        # The k effects with the largest simulated shares must all hold at once (Bonferroni's bound).
        bounds = -ndtri(0.025 / np.arange(1, inner + 1))
        known = 1 + (exact**2).sum(axis=1)
        blocks: list[np.ndarray] = []
        while True:
            blocks += each(sample, range(len(blocks), min(wanted_blocks, most_blocks)))
            count = BLOCK * len(blocks)
            simulated = sum(np.einsum("es,es->e", b, b) for b in blocks) / count
            shares = -np.sort(-simulated / (known + simulated))
            error = float((shares * bounds).max() * _HALF_Z * math.sqrt(2 / count))
            hopeless = len(blocks) * (error / aim) ** 2 > _HOPELESS * most_blocks
            if not error > aim or len(blocks) >= most_blocks or hopeless:
                break
            growth = min((error / aim) ** 1.8, 8)
            wanted_blocks = 2 * math.ceil(len(blocks) * growth / 2 + 0.01)
        samples = np.hstack([*blocks, np.float32(exact * math.sqrt(count))])
        samples /= math.sqrt(count)
        self._keep_samples(samples)
        return error

    def _find_slot_pairs(self, effects: Ints, loaded: Bools) -> list[_SlotPair]:
        structure = self.structure
        pairs = []
        used = (effects >= 0) & (effects < self.inner)
        # Whitening mixes a group's effects, so a loading on one of them is a loading on all.
        for slots in structure.slots:
            used[:, slots] &= loaded[:, slots].any(axis=1, keepdims=True)
        for s, t in combinations(np.flatnonzero(used.any(axis=0)).tolist(), 2):
            sums = np.flatnonzero(used[:, s] & used[:, t])
            if not len(sums):
                continue
            left = effects[sums, s]
            right = effects[sums, t]
            products = [
                np.einsum("ms,ms->m", self.samples[left[chunk]], self.samples[right[chunk]])
                for chunk in chunks(len(sums), 8 * CHUNK / (1 + self.samples.shape[1]))
            ]
            keys = structure.key(left, right)
            entries = np.searchsorted(structure.keys, keys) % len(structure.keys)
            entries[structure.keys[entries] != keys] = -1
            pairs.append(_SlotPair(s, t, sums, np.concatenate(products), entries))
        return pairs

    def slot_pairs(self, effects: Ints, loaded: Bools) -> list[_SlotPair]:
        """Each two slots that are `loaded` (M, Q) together in sums of `effects` (M, Q).

        Those of the fitted rows are kept, because every sweep needs them.
        """
        if effects is not self.structure.row_effects:
            return self._find_slot_pairs(effects, loaded)
        self._row_pairs = self._row_pairs or self._find_slot_pairs(effects, np.ones_like(loaded))
        return self._row_pairs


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
        self.solver = solver
        self.priors = priors
        self.z = z
        self.weights = weights
        # There is one for each node, in an array so that `take` picks from them.
        self.precisions = precisions
        small = solver.small
        borders = np.array([precision.border for precision in precisions])
        roots = [lanes.cholesky(border[:small, :small]) for border in borders]
        # The small factors' covariance is W' W, and this is W.
        self.small_roots = np.array([lanes.inverse_triangular(root) for root in roots])
        self.explained = self.small_roots @ borders[:, :small, small:]
        self.gram = borders[:, small:, small:] - self.explained.swapaxes(1, 2) @ self.explained
        self.log_determinant = np.array([node.log_determinants.mean() for node in precisions])
        self.log_determinant -= 2 * np.log(np.einsum("kaa->ka", self.small_roots)).sum(axis=1)

    def _along_small(self, k: int) -> Floats:
        """(E, small): how the whitened effects move with independent standard axes of the small factors."""
        return np.asarray(self.precisions[k].shifts[:, : self.solver.small] @ self.small_roots[k].T)

    def _shifts(self) -> Floats:
        shifts = []
        for k, precision in enumerate(self.precisions):
            with_columns = precision.shifts[:, self.solver.small :]
            white = self._along_small(k) @ self.explained[k] - with_columns
            shifts.append(precision.whitening.scores(white, back=True))
        return np.array(shifts)

    def times_covariance(self, scores: Floats) -> Floats:
        for k, precision in enumerate(self.precisions):
            right = precision.whitening.scores(scores[k])
            along = self._along_small(k)
            white = precision.given_border(right) + along @ (along.T @ right)
            scores[k] = precision.whitening.scores(white, back=True)
        return scores

    def _slot_covariances(
        self, effects: Ints, z: Floats
    ) -> Iterator[tuple[Precision, Floats, Floats]]:
        """For sums of `effects` (M, Q) with the loadings z (K, Q, M), node by node.

        Gives their loadings (M, Q) on the whitened effects, and their covariances (M, Q) with those.
        """
        solver = self.solver
        structure = solver.structure
        pairs = solver.slot_pairs(effects, np.transpose(z.any(axis=0)))
        codes = (
            structure.row_codes if effects is structure.row_effects else structure.codes(effects)
        )
        simulated = solver.simulated_variances[np.minimum(effects, solver.inner)]
        variances = (1 + simulated) * (effects < solver.inner)
        for k, precision in enumerate(self.precisions):
            # First comes the covariance given the border, I - B + B C B.
            white = precision.whitening.loadings(z[k].T, codes)
            covariances = variances * white
            for pair in pairs:
                between = pair.simulated - precision.upper[pair.entries] * (pair.entries >= 0)
                sums = slice(None) if len(pair.sums) == len(effects) else pair.sums
                covariances[sums, pair.first] += between * white[sums, pair.second]
                covariances[sums, pair.second] += between * white[sums, pair.first]
            # The small factors add what moves with them.
            if solver.small:
                along = self._along_small(k)
                for chunk in chunks(len(effects), 8 * CHUNK / solver.small):
                    moves = along.take(effects[chunk], axis=0) * (effects[chunk, :, None] >= 0)
                    loadings = np.einsum("mq,mqt->mt", white[chunk], moves)
                    covariances[chunk] += np.einsum("mqt,mt->mq", moves, loadings)
            yield precision, white, covariances

    def _own_covariances(self) -> Floats:
        structure = self.solver.structure
        by_node = [
            precision.whitening.loadings(covariances, structure.row_codes, back=True).T
            for precision, _, covariances in self._slot_covariances(structure.row_effects, self.z)
        ]
        return np.array(by_node, order="C")

    def variances(self, sums: Slots) -> Floats:
        by_node = self._slot_covariances(np.ascontiguousarray(sums.effects.T), sums.z)
        return np.array(
            [np.einsum("mq,mq->m", white, covariances) for _, white, covariances in by_node]
        )

    def deviations(self, effects: Ints, count: int, rng: np.random.Generator) -> Floats:
        drawn = np.empty((len(self.z), len(effects), count))

        def draw_block(task: tuple[tuple[int, int], np.random.Generator]) -> None:
            (k, first), stream = task
            precision = self.precisions[k]
            z = self.z[k].T
            size = min(BLOCK, count - first)
            noise = stream.standard_normal((len(z) + self.solver.count, size))
            scores = precision.random_scores(z, self.weights[k], noise)
            white = precision.given_border(scores, ROUGH)
            white += self._along_small(k) @ stream.standard_normal((self.solver.small, size))
            standard = precision.whitening.scores(white, back=True)
            drawn[k, :, first : first + size] = standard[effects]

        blocks = list(product(range(len(self.z)), range(0, count, BLOCK)))
        each(draw_block, list(zip(blocks, rng.spawn(len(blocks)), strict=True)))
        return drawn
