"""Crossed factors of any size, in time and memory linear in the rows.

Means come from conjugate gradients, and the log determinant from random probes that stay fixed.
Given the border, whitened effects have the covariance I - B + B C B, where B = U + U' and C is that
same covariance. Only the small last term is simulated (Siden and others, 2018), and only at one
central node, the anchor.
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import TypeAlias

import numpy as np
from scipy.special import ndtri

from partialpool.data.reduced import Factor
from partialpool.errors import InputError, listing
from partialpool.numerics import costs, lanes, simd
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.layout import Gaussian, Pattern, Sums, WeightedSolver, width_of
from partialpool.solvers.whitened import ROUGH, Precision, Structure

_BLOCK = simd.WIDTH  # right-hand sides at once, which the compiled loop takes in one step
_FEWEST_PROBES, _MOST_PROBES = 8, 128
_MOST_SAMPLES, _MOST_NUMBERS = 4096, 1.5e8  # of the anchor
_BORDER, _BORDER_NUMBERS = 200, 2e7  # the most effects in it, and those times all effects

_Pair: TypeAlias = tuple[int, int, Ints, Floats, Ints]


def _signs(shape: tuple[int, int], rng: np.random.Generator) -> Floats:
    """As noise they have the covariance of normal draws, and cost a tenth."""
    count = math.prod(shape)
    bits = np.unpackbits(np.frombuffer(rng.bytes(count // 8 + 1), np.uint8), count=count)
    return (1 - 2 * bits.view(np.int8)).reshape(shape).astype(np.float64)


class IterativeSolver(WeightedSolver):
    def __init__(
        self, factors: dict[int, Factor], codes: Sequence[Ints], x: Floats, seed: int
    ) -> None:
        order = sorted(factors, key=lambda f: (-width_of(factors[f]), -f))
        super().__init__(factors, order, 0, len(x))
        if self.effects > costs.MOST_CROSSED:
            raise InputError(
                f"The crossed factors {listing(factors[f].name for f in order)} have "
                f"{self.effects:,} effects, past the limit of {costs.MOST_CROSSED:,}. "
                "Merge rare levels, or fit a subset of them."
            )
        room = min(_BORDER, _BORDER_NUMBERS / self.effects)
        ends = [*(self.firsts[f] for f in order[2:]), self.effects]
        self.inner = next(end for end in ends if self.effects - end <= room)
        columns, none = self.columns(codes, x.shape[1]), np.zeros(0, np.int64)
        self.x, self.seed = np.ascontiguousarray(x.T), seed
        self.pattern = Pattern(
            none,
            none,
            columns,
            columns[:0],
            np.arange(self.unknowns),
            none,
            self.x,
            0,
            self.unknowns,
        )
        self.structure = Structure(
            columns, list(self.widths.values()), [len(factors[f]) for f in order], self.inner
        )
        self.small, border = self.effects - self.inner, self.unknowns - self.inner
        self.entries = len(self.structure.keys) + self.effects * border
        self.cost = 5e-9 * (len(self.structure.keys) + 2 * self.effects) * (border + 8)
        self._draw_probes(_FEWEST_PROBES)
        self._keep(np.zeros((self.inner, 0), np.float32))

    def _draw_probes(self, count: int) -> None:
        count += -(count + self.unknowns - self.inner) % _BLOCK  # the spare lanes are free
        shape = self.inner - self.structure.leaves, count
        self.probes = _signs(shape, np.random.default_rng([self.seed, 3]))

    def _keep(self, samples: np.ndarray) -> None:
        """Their products are B C B."""
        self.samples = samples
        self.squares = np.append(np.einsum("es,es->e", samples, samples), 0)
        self._for_rows: list[_Pair] | None = None

    def precision(self, z: Floats, weights: Floats) -> Precision:
        return Precision.of(self.structure, z, weights, self.x, self.probes)

    def probe_error(self, around: Callable[[], Sequence[Precision]], aim: float) -> float:
        """How far the probes may move a hyperparameter, in SDs; past the `aim` they are redrawn.

        `around` gives the precision at the mode, and then one SD along each axis from it.
        """
        while True:
            centre, *others = (own.log_determinants for own in around())
            tilts = np.reshape(others, (-1, len(centre))) - centre
            error = 2.5 * tilts.std(axis=1, ddof=1).max(initial=0) / 2 / math.sqrt(len(centre))
            if not error > aim or len(centre) >= _MOST_PROBES:
                return float(error)
            self._draw_probes(int(min(1.2 * len(centre) * (error / aim) ** 2, _MOST_PROBES)))

    def anchor(self, at: Precision, z: Floats, weights: Floats, aim: float) -> float:
        """Samples until every effect's interval is within the `aim`, in SDs. Gives that error.

        One factor's effects can all rise as another's fall. That is most of the variance of a
        large group, so the factors' sums are taken out of the samples and handled exactly.
        """
        structure, n = self.structure, self.inner
        sums = np.zeros((self.effects, structure.columns.shape[1]))
        sums[structure.columns, np.arange(sums.shape[1])] = 1
        sums = at.whitening.scores(sums[:, sums[:n].any(axis=0)])[:n]
        along = at.given_border(sums)[:n]
        inverse = np.linalg.inv(np.linalg.cholesky(sums.T @ along))
        exact, sums = (along - sums) @ inverse.T, sums @ inverse.T

        def sample(block: int) -> np.ndarray:
            rng = np.random.default_rng([self.seed, 4, block])
            scores = at.random_scores(z, weights, _signs((len(z) + self.effects, _BLOCK), rng))
            found = at.given_border(scores, ROUGH)[:n]
            return np.asarray(found - scores[:n] - exact @ (sums.T @ found), np.float32)

        blocks: list[np.ndarray] = []
        wanted = 1 if math.isinf(aim) else 4 + 2 * (len(at.border) // 4)  # about ten nodes' work
        most = int(min(_MOST_SAMPLES, _MOST_NUMBERS / n) // _BLOCK)
        # The k largest shares must all hold at once, each within its own normal bound.
        cover, known = -ndtri(0.025 / np.arange(1, n + 1)), 1 + (exact**2).sum(axis=1)
        while True:
            blocks += each(sample, range(len(blocks), min(wanted, most)))
            count = _BLOCK * len(blocks)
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

    def covariances(
        self, columns: Ints, used: Bools
    ) -> Callable[[Precision, Floats, Floats], tuple[Floats, Floats, Floats]]:
        """For sums with loadings z (M, Q) on the `used` slots, and x (M, p), at any node.

        It gives their loadings on the whitened effects; their covariances with those given the
        border; and their loadings (M, T) on the border, with all else integrated out.
        """
        structure = self.structure
        if columns is not structure.columns:
            pairs, codes = self._pairs(columns, used), structure.codes(columns)
        else:
            self._for_rows = self._for_rows or self._pairs(columns, used)
            pairs, codes = self._for_rows, structure.row_codes
        own = (1 + self.squares[np.minimum(columns, self.inner)]) * (columns < self.inner)

        def at(precision: Precision, z: Floats, x: Floats) -> tuple[Floats, Floats, Floats]:
            white = precision.whitening.loadings(z, codes)
            within = own * white
            for s, t, some, products, entries in pairs:
                between = products - precision.upper[entries] * (entries >= 0)
                part = slice(None) if len(some) == len(z) else some
                within[part, s] += between * white[part, t]
                within[part, t] += between * white[part, s]
            loadings = structure.design(white, columns) @ precision.shifts
            loadings[:, self.small :] += x
            return white, within, loadings

        return at

    def solve(self, z: Floats, weights: Floats, prior: Floats, plugged: bool) -> Gaussian:
        structure, slots, found = self.structure, z.shape[2], []
        factors = np.empty(len(z), object)
        at_rows = self.covariances(structure.columns, np.ones(z.shape[1:], bool))
        for k, (own, weight) in enumerate(zip(z, weights, strict=True)):
            precision = self.precision(own, weight)
            root = lanes.cholesky(precision.border + np.pad(prior, (self.small, 0)))
            inverse = lanes.inverse_triangular(root)
            kept = self.small if plugged else len(root)
            whole, dense = inverse.T @ inverse, inverse[:kept].T @ inverse[:kept]
            logs = precision.log_determinants.mean() + 2 * np.log(root.diagonal()[:kept]).sum()
            cliques = np.empty((len(own), slots + len(prior)))
            white, within, loadings = at_rows(precision, own, self.x)
            variances = np.einsum("rq,rq->r", white, within)
            for part in chunks(len(own), 8 * CHUNK / len(root)):
                spread = loadings[part] @ dense
                variances[part] += np.einsum("rt,rt->r", spread, loadings[part])
                shifts = precision.shifts.take(structure.columns[part], axis=0)
                within[part] += np.einsum("rqt,rt->rq", shifts, spread)
                cliques[part, slots:] = spread[:, self.small :]
            cliques[:, :slots] = precision.whitening.loadings(within, structure.row_codes, True)
            factors[k], shared = (precision, weight, whole), whole[self.small :, self.small :]
            found.append((dense.ravel(), shared, logs, np.maximum(variances, 1e-200), cliques))
        return Gaussian(z, factors, *(np.array(part) for part in zip(*found, strict=True)))

    def mean(self, gaussian: Gaussian, scores: Floats, shift: Floats) -> tuple[Floats, Floats]:
        means, etas = np.empty((len(scores), self.unknowns)), np.empty(scores.shape)
        for k, (precision, _, covariance) in enumerate(gaussian.factors):
            design = self.structure.design(gaussian.z[k], self.structure.columns)
            right = precision.whitening.scores(design.T @ scores[k, :, None])
            direct = np.pad(scores[k] @ self.x + shift, (self.small, 0))
            border = covariance @ (right[:, 0] @ precision.shifts + direct)
            white = precision.given_border(right) + precision.shifts @ border[:, None]
            effects = precision.whitening.scores(white, back=True)[:, 0]
            means[k] = np.append(effects, border[self.small :])
            etas[k] = design @ effects + self.x @ border[self.small :]
        return means, etas

    def spreads(self, gaussian: Gaussian, sums: Sums) -> tuple[Floats, Floats]:
        at, found = self.covariances(sums.columns, np.asarray(sums.z.any(axis=0))), []
        for (precision, *_), z, dense in zip(gaussian.factors, sums.z, gaussian.dense, strict=True):
            white, within, loadings = at(precision, z, sums.x)
            spread = loadings @ dense.reshape(loadings.shape[1], -1)
            variances = np.einsum("mq,mq->m", white, within) + (spread * loadings).sum(axis=1)
            found.append((np.maximum(variances, 1e-200), spread[:, self.small :]))
        variances, shared = map(np.array, zip(*found, strict=True))
        return variances, shared

    def draw(
        self, at: Precision, z: Floats, weights: Floats, border: Floats, rng: np.random.Generator
    ) -> Floats:
        """Standard effects (effects, S), given draws of the border (T, S)."""

        def block(task: tuple[slice, np.random.Generator]) -> Floats:
            own = border[:, task[0]]
            noise = task[1].standard_normal((len(z) + self.effects, own.shape[1]))
            white = at.given_border(at.random_scores(z, weights, noise), ROUGH) + at.shifts @ own
            return at.whitening.scores(white, back=True)

        parts = [slice(i, i + _BLOCK) for i in range(0, border.shape[1], _BLOCK)]
        return np.hstack(each(block, list(zip(parts, rng.spawn(len(parts)), strict=True))))

    def deviations(
        self, gaussian: Gaussian, k: int, count: int, rng: np.random.Generator
    ) -> Floats:
        precision, weights, whole = gaussian.factors[k]
        dense = gaussian.dense[k].reshape(whole.shape)
        root = lanes.cholesky(dense + 1e-200 * np.eye(len(dense)))
        border = root @ rng.standard_normal((len(root), count))
        effects = self.draw(precision, gaussian.z[k], weights, border, rng)
        return np.vstack([effects, border[self.small :]]).T
