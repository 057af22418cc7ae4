"""The precision of large crossed factors, at one node, in a form that suits conjugate gradients.

Each group's effects are whitened by its own rows, so that the precision is I + U + U', and U joins
only groups that share a row. The E effects are numbered from the largest factor down, in three runs:

    eliminated   the largest factor's, which are eliminated exactly
    iterated     the other large factors', which conjugate gradients solve for
    small        the small factors', which form a dense border together with the columns x

The first two runs are the inner effects. With F the entries of U that join eliminated to iterated
effects, and H those among the iterated ones, the iteration's matrix is I + H + H' - F' F.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import sparse

from partialpool.data.labels import rank_integers
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, consecutive, sum_by
from partialpool.numerics.compiled import kernel
from partialpool.numerics.krylov import conjugate_gradients, log_forms

BLOCK = 16  # right-hand sides that are solved at once, since one pass over U serves them all
ROUGH = 1e-7  # the share of the squared residual that a draw may leave


@kernel
def _subtract_square(
    starts: Ints, places: Ints, values: Floats, v: Floats, image: Floats, out: Floats
) -> None:
    """out -= F' F v, in one pass over the sparse rows of F. `image` is scratch for one row of F v."""
    for row in range(len(starts) - 1):
        entries = range(np.uint64(starts[row]), np.uint64(starts[row + 1]))
        image[:] = 0.0
        for i in entries:
            place = np.uint64(places[i])
            value = values[i]
            for column in range(len(image)):
                image[column] += value * v[place, column]
        for i in entries:
            place = np.uint64(places[i])
            value = values[i]
            for column in range(len(image)):
                out[place, column] -= value * image[column]


class Structure:
    """Where U has entries, which is the same at every node."""

    def __init__(self, row_effects: Ints, widths: list[int], groups: list[int], inner: int) -> None:
        """`row_effects` (R, Q) has the effect in each slot of each row.

        The factors have these `widths` q and numbers of `groups` J, with the largest first.
        """
        sizes = np.multiply(widths, groups).tolist()
        self.row_effects = row_effects
        self.groups = groups
        self.eliminated: int = sizes[0]
        self.inner = inner
        self.effects: int = sum(sizes)
        self.slots = consecutive(widths)  # each factor's, among the Q
        self.spans = consecutive(sizes)  # each factor's, among the E
        # The share of the squared residual that a solve for the density may leave.
        self.residual_share = min(1e-3 / len(row_effects), 1e-8)

        factor_of = np.repeat(np.arange(len(widths)), widths)
        self.slot_pairs = [
            (s, t)
            for s, t in combinations(range(len(factor_of)), 2)
            if factor_of[s] != factor_of[t]
        ]
        keys = [self.key(row_effects[:, s], row_effects[:, t]) for s, t in self.slot_pairs]
        self.keys, entries = rank_integers(np.concatenate(keys))
        # The entry of U to which each pair of slots adds, in each row.
        self.entries = entries.reshape(len(self.slot_pairs), -1)

        # Entries among inner effects are kept as compressed rows, and the others by row and column.
        split = int(np.searchsorted(self.keys, self.effects**2))
        rows, columns = np.divmod(self.keys % self.effects**2, self.effects)
        self.starts = np.searchsorted(rows[:split], np.arange(inner + 1)).astype(np.int32)
        self.places = (columns[:split] - self.eliminated).astype(np.int32)
        self.border_places = rows[split:].copy(), columns[split:] - inner

    def key(self, row: Ints, column: Ints) -> Ints:
        """A number that sorts the entries of U by row, with those in the border last."""
        in_border = column >= self.inner
        return np.asarray((self.effects * in_border + row) * self.effects + column)

    def codes(self, effects: Ints) -> list[Ints]:
        """Each factor's groups in sums of `effects` (M, Q); -1 for a new group."""
        return [
            np.maximum((effects[:, slots.start] - span.start) // (slots.stop - slots.start), -1)
            for slots, span in zip(self.slots, self.spans, strict=True)
        ]

    @cached_property
    def row_codes(self) -> list[Ints]:
        return self.codes(self.row_effects)

    def design(self, z: Floats) -> sparse.csr_array:
        """(R, E), from the rows' loadings z (R, Q)."""
        entries = z.ravel(), self.row_effects.ravel(), np.arange(len(z) + 1) * z.shape[1]
        return sparse.csr_array(entries, shape=(len(z), self.effects))


@dataclass(frozen=True)
class Whitening:
    """A group's standard effects are W' times its whitened ones.

    W' W is their covariance given all other effects.
    """

    structure: Structure
    matrices: Sequence[Floats]  # W by factor (q, q, J + 1); the last is that of a new group

    def loadings(self, z: Floats, codes: list[Ints], back: bool = False) -> Floats:
        """W z (M, Q): loadings on the whitened effects, from those on the standard ones.

        `back` gives W' z, which takes covariances with whitened effects to those with standard ones.
        """
        times = lanes.transposed_times if back else lanes.times
        product = np.empty(z.shape)
        for slots, matrix, groups in zip(self.structure.slots, self.matrices, codes, strict=True):
            product[:, slots] = times(matrix.take(groups, axis=2), z[:, slots].T).T
        return product

    def scores(self, values: Floats, back: bool = False) -> Floats:
        """W values (E, S): right-hand sides for the whitened effects, from those for the standard ones.

        `back` gives W' values, which takes whitened effects to standard ones.
        """
        subscripts = "baj,jbs->jas" if back else "abj,jbs->jas"
        by_factor = []
        for span, matrix in zip(self.structure.spans, self.matrices, strict=True):
            by_group = values[span].reshape(-1, len(matrix), values.shape[1])
            product = np.einsum(subscripts, matrix[..., :-1], by_group)
            by_factor.append(product.reshape(-1, values.shape[1]))
        return np.vstack(by_factor)


def _whiten(structure: Structure, z: Floats, weights: Floats) -> tuple[Whitening, float]:
    """Also gives the log determinant of the groups' own blocks of the precision."""
    weighted = z.T * weights
    matrices = []
    log_determinant = 0.0
    for slots, codes, groups in zip(
        structure.slots, structure.row_codes, structure.groups, strict=True
    ):
        gram = [[sum_by(codes, a * b, groups + 1) for b in z.T[slots]] for a in weighted[slots]]
        matrix, determinant = lanes.conditional_root(np.array(gram), np.eye(len(gram))[..., None])
        matrices.append(matrix)
        log_determinant += np.log(determinant).sum()
    return Whitening(structure, matrices), log_determinant


def _border_blocks(
    whitening: Whitening, upper: Floats, z: Floats, weights: Floats, x: Floats
) -> tuple[Floats, Floats]:
    """The precision's blocks that join the inner effects to the border (inner, T), and it to itself."""
    structure = whitening.structure
    small = structure.effects - structure.inner
    size = small + x.shape[1]
    x_weighted = x * weights[:, None]
    columns = np.zeros((structure.effects, size))
    columns[structure.border_places] = upper[len(structure.places) :]
    columns[:, small:] = whitening.scores(structure.design(z).T @ x_weighted)
    border = np.zeros((size, size))
    border[:small] = columns[structure.inner :]
    border += border.T + np.diag(np.arange(size) < small)
    border[small:, small:] = x.T @ x_weighted
    return columns[: structure.inner], border


def solve_inner(
    structure: Structure,
    upper: Floats,
    right: Floats,
    share: float,
    totals: Floats | float = np.inf,
) -> tuple[Floats, Floats, Floats]:
    """The inverse of the inner effects' precision, times `right` (inner, S).

    Also gives the residuals and steps of `conjugate_gradients`, which explains `share` and `totals`.
    """
    eliminated = structure.eliminated

    def rows_of_upper(first: int, last: int) -> sparse.csr_array:
        starts = structure.starts[first : last + 1]
        span = slice(starts[0], starts[-1])
        entries = upper[span], structure.places[span], starts - starts[0]
        return sparse.csr_array(entries, shape=(last - first, structure.inner - eliminated))

    coupling = rows_of_upper(0, eliminated)  # F
    among_iterated = rows_of_upper(eliminated, structure.inner)  # H

    def times(v: Floats) -> Floats:
        if v.shape[1] < BLOCK:
            image = v - coupling.T @ (coupling @ v)
        else:
            image = v.copy()
            entries = coupling.indptr, coupling.indices, coupling.data
            _subtract_square(*entries, np.ascontiguousarray(v), np.empty(v.shape[1]), image)
        if among_iterated.nnz:
            image = image + among_iterated @ v + among_iterated.T @ v
        return np.asarray(image)

    of_eliminated = right[:eliminated]
    iterated, residual, steps = conjugate_gradients(
        times,
        right[eliminated:] - coupling.T @ of_eliminated,
        share,
        totals - np.einsum("ns,ns->s", of_eliminated, of_eliminated),
    )
    return np.vstack([of_eliminated - coupling @ iterated, iterated]), residual, steps


@dataclass(frozen=True)
class Precision:
    """The border has T unknowns: the small factors' effects, and then the weights on the columns."""

    whitening: Whitening
    upper: Floats  # the entries of U
    shifts: Floats  # (E, T): how the effects' means move with each unknown of the border
    border: (
        Floats  # (T, T): its precision with all else integrated out, and no prior on the columns
    )
    log_determinants: Floats  # of all but the border, as each probe estimates it

    @classmethod
    def of(
        cls, structure: Structure, z: Floats, weights: Floats, x: Floats, probes: Floats
    ) -> "Precision":
        """z is (R, Q) and x (R, m). `probes` (iterated, S) are random signs."""
        whitening, of_groups = _whiten(structure, z, weights)
        white = whitening.loadings(z, structure.row_codes).T
        products = [weights * white[s] * white[t] for s, t in structure.slot_pairs]
        upper = sum_by(structure.entries.ravel(), np.ravel(products), len(structure.keys))
        with_inner, border = _border_blocks(whitening, upper, z, weights, x)
        size = len(border)

        # One iteration serves the border's columns and the probes.
        right = np.hstack([with_inner, np.pad(probes, [(structure.eliminated, 0), (0, 0)])])
        totals = np.append(border.diagonal(), np.full(probes.shape[1], np.inf))
        solved, residual, steps = solve_inner(
            structure, upper, right, structure.residual_share, totals
        )
        solved = solved[:, :size]
        # With the residual's term, the error is of the second order.
        border -= with_inner.T @ solved + solved[structure.eliminated :].T @ residual[:, :size]
        shifts = np.vstack([-solved, np.eye(structure.effects - structure.inner, size)])

        # With A the iteration's matrix, the trace of A - I is minus the sum of F's squares. A probe b
        # estimates it as b' (A - I) b, which its first step gives. The error of that estimate is
        # most of the probe's error in the log determinant, so it is taken out.
        coupling = upper[: structure.starts[structure.eliminated]]
        first_lengths = steps[0, 0, size:]
        trace_errors = len(probes) * (1 / first_lengths - 1) + np.einsum(
            "e,e->", coupling, coupling
        )
        log_determinants = of_groups + len(probes) * log_forms(steps[..., size:]) - trace_errors
        return cls(whitening, upper, shifts, (border + border.T) / 2, log_determinants)

    def given_border(self, scores: Floats, share: float | None = None) -> Floats:
        """The covariance of whitened effects given the border, times scores (E, S)."""
        structure = self.whitening.structure
        share = share or structure.residual_share
        solved = solve_inner(structure, self.upper, scores[: structure.inner], share)[0]
        return np.pad(solved, [(0, structure.effects - structure.inner), (0, 0)])

    def random_scores(self, z: Floats, weights: Floats, noise: Floats) -> Floats:
        """(E, S), whose covariance is the precision; from noise (R + E, S)."""
        design = self.whitening.structure.design(z * np.sqrt(weights)[:, None])
        return self.whitening.scores(design.T @ noise[: len(z)] + noise[len(z) :])
