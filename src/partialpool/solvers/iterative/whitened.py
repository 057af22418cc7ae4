"""The precision of large crossed factors, at one node, in a form that suits conjugate gradients.

Each group's effects are whitened by its own rows, so that the precision is I + U + U', and U joins
only groups that share a row. The coefficients and the effects of small factors form a dense border.
Given that, the largest factor is eliminated exactly and the others are found by iteration.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations

import numpy as np
from scipy import sparse

from partialpool.data.labels import rank_integers
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.numerics.compiled import kernel
from partialpool.numerics.krylov import conjugate_gradients, log_forms

BLOCK = 16  # right-hand sides that are solved at once, since one pass over B serves them all
ROUGH = 1e-7  # the share of the squared residual that a draw may leave


@kernel
def _subtract_square(starts: Ints, places: Ints, values: Floats, v: Floats, out: Floats) -> None:
    """out -= B' B v, in one pass over the sparse rows of B."""
    image = np.empty(v.shape[1])
    for row in range(len(starts) - 1):
        entries = range(np.uint64(starts[row]), np.uint64(starts[row + 1]))
        image[:] = 0.0
        for i in entries:
            place, value = np.uint64(places[i]), values[i]
            for column in range(len(image)):
                image[column] += value * v[place, column]
        for i in entries:
            place, value = np.uint64(places[i]), values[i]
            for column in range(len(image)):
                out[place, column] -= value * image[column]


class Structure:
    """`columns` (R, Q) has the slots of factors with these `widths` and `groups`, largest first.

    The first `inner` effects lie within the border.
    """

    def __init__(self, columns: Ints, widths: list[int], groups: list[int], inner: int) -> None:
        sizes = np.multiply(widths, groups)
        self.columns, self.groups, self.inner = columns, groups, inner
        self.smooth = min(
            1e-3 / len(columns), 1e-8
        )  # what a density may leave of a squared residual
        self.leaves, self.effects = int(sizes[0]), int(sizes.sum())
        self.slots = [slice(b - q, b) for q, b in zip(widths, accumulate(widths), strict=True)]
        self.spans = [slice(b - n, b) for n, b in zip(sizes, accumulate(sizes), strict=True)]
        owner = np.repeat(np.arange(len(widths)), widths)
        self.pairs = [(s, t) for s, t in combinations(range(len(owner)), 2) if owner[s] != owner[t]]
        keys = np.concatenate([self.key(columns[:, s], columns[:, t]) for s, t in self.pairs])
        self.keys, entries = rank_integers(keys)
        self.entries = entries.reshape(len(self.pairs), -1)
        split = int(np.searchsorted(self.keys, self.effects**2))
        rows, places = np.divmod(self.keys % self.effects**2, self.effects)
        self.starts = np.searchsorted(rows[:split], np.arange(inner + 1)).astype(np.int32)
        self.places = (places[:split] - self.leaves).astype(np.int32)
        self.bordering = rows[split:].copy(), places[split:] - inner

    def key(self, first: Ints, second: Ints) -> Ints:
        """Of an entry of U. Those in the border come last."""
        return np.asarray((self.effects * (second >= self.inner) + first) * self.effects + second)

    def codes(self, columns: Ints) -> list[Ints]:
        """Each factor's groups; -1 for a new one."""
        return [
            np.maximum((columns[:, s.start] - span.start) // (s.stop - s.start), -1)
            for s, span in zip(self.slots, self.spans, strict=True)
        ]

    @cached_property
    def row_codes(self) -> list[Ints]:
        return self.codes(self.columns)

    def design(self, z: Floats, columns: Ints) -> sparse.csr_array:
        """(M, effects). A new group has no part in it."""
        if columns is not self.columns:
            z, columns = z * (columns >= 0), np.maximum(columns, 0)
        entries = z.ravel(), columns.ravel(), np.arange(len(z) + 1) * z.shape[1]
        return sparse.csr_array(entries, shape=(len(z), self.effects))


@dataclass(frozen=True)
class Whitening:
    structure: Structure
    matrices: Sequence[Floats]  # by factor (q, q, J + 1); the last is that of a new group

    def loadings(self, z: Floats, codes: list[Ints], back: bool = False) -> Floats:
        """(M, Q), on whitened effects. `back` takes covariances with those to the standard ones."""
        times, found = lanes.transposed_times if back else lanes.times, np.empty(z.shape)
        for own, matrix, groups in zip(self.structure.slots, self.matrices, codes, strict=True):
            found[:, own] = times(matrix.take(groups, axis=2), z[:, own].T).T
        return found

    def scores(self, values: Floats, back: bool = False) -> Floats:
        """(effects, S), likewise. `back` takes whitened effects to standard ones."""
        found = []
        for span, matrix in zip(self.structure.spans, self.matrices, strict=True):
            own = values[span].reshape(-1, len(matrix), values.shape[1])
            turned = np.einsum("baj,jbs->jas" if back else "abj,jbs->jas", matrix[..., :-1], own)
            found.append(turned.reshape(-1, values.shape[1]))
        return np.vstack(found)


def solve_inner(
    structure: Structure,
    upper: Floats,
    right: Floats,
    share: float,
    totals: Floats | float = np.inf,
) -> tuple[Floats, Floats, Floats]:
    """For the effects within the border (inner, S); with the residuals and steps of the iteration."""
    leaves, rest = structure.leaves, structure.inner - structure.leaves

    def rows(first: int, last: int) -> sparse.csr_array:
        starts = structure.starts[first : last + 1]
        own = slice(starts[0], starts[-1])
        entries = upper[own], structure.places[own], starts - starts[0]
        return sparse.csr_array(entries, shape=(last - first, rest))

    def times(v: Floats) -> Floats:
        if v.shape[1] < BLOCK:
            image = v - coupling.T @ (coupling @ v)
        else:
            image = v.copy()
            entries = coupling.indptr, coupling.indices, coupling.data
            _subtract_square(*entries, np.ascontiguousarray(v), image)
        return np.asarray(image + others @ v + others.T @ v if others.nnz else image)

    coupling, others = rows(0, leaves), rows(leaves, structure.inner)
    found, residual, steps = conjugate_gradients(
        times,
        right[leaves:] - coupling.T @ right[:leaves],
        share,
        totals - np.einsum("ns,ns->s", right[:leaves], right[:leaves]),
    )
    return np.vstack([right[:leaves] - coupling @ found, found]), residual, steps


@dataclass(frozen=True)
class Precision:
    whitening: Whitening
    upper: Floats  # the entries of U
    shifts: Floats  # (effects, T): how the effects' means move with each unknown of the border
    border: (
        Floats  # (T, T): its precision, with all else integrated out and no prior on coefficients
    )
    log_determinants: Floats  # of all but the border, as each probe has it

    @classmethod
    def of(
        cls, structure: Structure, z: Floats, weights: Floats, x: Floats, probes: Floats
    ) -> "Precision":
        """z is (R, Q) and x (R, p). `probes` are random signs, for the effects that are iterated."""
        weighted, matrices, logs = z.T * weights, [], 0.0
        for own, codes, groups in zip(
            structure.slots, structure.row_codes, structure.groups, strict=True
        ):
            gram = [[sum_by(codes, a * b, groups + 1) for b in z.T[own]] for a in weighted[own]]
            matrix, determinant = lanes.conditional_root(
                np.array(gram), np.eye(len(gram))[..., None]
            )
            matrices.append(matrix)
            logs += np.log(determinant).sum()
        whitening, n = Whitening(structure, matrices), structure.inner
        white, small = whitening.loadings(z, structure.row_codes).T, structure.effects - n
        products = [weights * white[s] * white[t] for s, t in structure.pairs]
        upper = sum_by(structure.entries.ravel(), np.ravel(products), len(structure.keys))

        x_weighted, size = x * weights[:, None], small + x.shape[1]
        columns = np.zeros((structure.effects, size))
        columns[structure.bordering] = upper[len(structure.places) :]
        columns[:, small:] = whitening.scores(structure.design(z, structure.columns).T @ x_weighted)
        border = np.zeros((size, size))
        border[:small] = columns[n:]
        border += border.T + np.diag(np.arange(size) < small)
        border[small:, small:] = x.T @ x_weighted

        right = np.hstack([columns[:n], np.pad(probes, [(structure.leaves, 0), (0, 0)])])
        found, residual, steps = solve_inner(
            structure,
            upper,
            right,
            structure.smooth,
            np.append(border.diagonal(), np.full(probes.shape[1], np.inf)),
        )
        found = found[:, :size]
        # With the residual's term, the error is of the second order.
        border -= columns[:n].T @ found + found[structure.leaves :].T @ residual[:, :size]
        shifts = np.vstack([-found, np.eye(small, size)])
        # The probes' error in the trace is known, and is most of that in the log determinant.
        coupling = upper[: structure.starts[structure.leaves]]
        excess = len(probes) * (1 / steps[0, 0, size:] - 1) + np.einsum("e,e->", coupling, coupling)
        each_probe = logs + len(probes) * log_forms(steps[..., size:]) - excess
        return cls(whitening, upper, shifts, (border + border.T) / 2, each_probe)

    def given_border(self, scores: Floats, share: float | None = None) -> Floats:
        """The covariance of whitened effects given the border, times scores (effects, S)."""
        structure = self.whitening.structure
        found = solve_inner(
            structure, self.upper, scores[: structure.inner], share or structure.smooth
        )[0]
        return np.pad(found, [(0, structure.effects - structure.inner), (0, 0)])

    def random_scores(self, z: Floats, weights: Floats, noise: Floats) -> Floats:
        """(effects, S), whose covariance is the precision; from noise (R + effects, S)."""
        structure = self.whitening.structure
        design = structure.design(z * np.sqrt(weights)[:, None], structure.columns)
        return self.whitening.scores(design.T @ noise[: len(z)] + noise[len(z) :])
