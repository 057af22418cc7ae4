"""Normal data made ready for a solver: centred, whitened, weighted and projected."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.numerics.arrays import Floats, triangular_root
from partialpool.solvers.tree.projection import Projection, project
from partialpool.spec.priors import Prior
from partialpool.terms.basis import Basis, whiten
from partialpool.terms.covariance import Centring
from partialpool.terms.defaults import response_spread


def typical(values: Floats) -> float:
    """The median, of a subsample if there are many."""
    return float(np.median(values[:: len(values) // 20_000 + 1]))


@dataclass(frozen=True)
class Within:
    """The regression of y on x that is left once a factor's effects are free."""

    slopes: Floats  # (p,)
    root: Floats  # (rank, p): the slopes' covariance is root.T @ root
    blind: Floats  # (p - rank, p): directions about which it says nothing
    squares: float
    freedom: float


@dataclass(frozen=True)
class NormalData:
    """`columns` (free + 1, R) is [x, y] with y net of basis.origin; it and `z` carry sqrt(weight).

    Here x starts with the splines' bends, which differ from coefficients only in their prior.
    """

    data: Reduced
    basis: Basis
    centrings: list[Centring]
    columns: Floats
    z: list[Floats]
    prior_rows: Floats  # (n, free + 1): each normal prior as one more row, of unit noise
    spread: float

    @classmethod
    def of(cls, data: Reduced, priors: list[Prior | None]) -> "NormalData":
        spread = response_spread(data)
        known_errors = data.design.formula.size is not None
        # One tiny error must not decide the basis.
        weights = data.size / (data.size * (spread**2 + 1e-200) + known_errors)
        basis, x = whiten(data, priors, weights)
        y = data.y - data.offset
        if basis.origin.any():
            y -= basis.origin @ data.linear.x
        normal = [(i, p.arguments) for i, p in enumerate(priors) if p and p.kind == "normal"]
        rows = [
            np.append(basis.transform[i], mean - basis.origin[i]) / sd for i, (mean, sd) in normal
        ]
        prior_rows = np.reshape(rows, (len(rows), len(x) + 1))
        if normal:  # nor may a tight prior spoil the conditioning
            change = np.linalg.inv(
                triangular_root(np.hstack([np.eye(len(x)), prior_rows[:, :-1].T]))
            )
            basis, x = replace(basis, transform=basis.transform @ change), change.T @ x
            prior_rows[:, :-1] = prior_rows[:, :-1] @ change
        fitted = np.einsum("pr,r,r->p", x, y, weights) + prior_rows[:, -1] @ prior_rows[:, :-1]
        centrings = [Centring.of(data, f) for f in range(len(data.factors))]
        z = [centring.apply(z) for centring, z in zip(centrings, data.linear.z, strict=True)]
        if penalised := len(data.design.penalised):
            x = replace(data.linear, x=x).with_penalised(penalised)
            basis, fitted = basis.after(penalised), np.pad(fitted, (penalised, 0))
            prior_rows = np.pad(prior_rows, [(0, 0), (penalised, 0)])
        columns = np.vstack([x, y])
        if known_errors:
            root = np.sqrt(data.size)
            columns *= root
            z = [part * root for part in z]
        return cls(data, basis, centrings, columns, z, prior_rows, spread).shifted(fitted)

    @property
    def penalised(self) -> int:
        return len(self.data.design.penalised)

    def shifted(self, gamma: Floats) -> "NormalData":
        """With x.gamma taken out of y, so that sums of squares don't cancel."""
        gamma = gamma * (np.arange(len(gamma)) >= self.penalised)  # whose prior must stay centred
        x, y = self.columns[:-1], self.columns[-1]
        prior_rows = self.prior_rows.copy()
        prior_rows[:, -1] -= prior_rows[:, :-1] @ gamma
        return replace(
            self,
            basis=replace(self.basis, origin=self.basis.origin + self.basis.transform @ gamma),
            columns=np.vstack([x, y - np.einsum("p,pr->r", gamma, x)]),
            prior_rows=prior_rows,
        )

    def whitened(self, rows: Linear) -> tuple[Floats, Floats]:
        """Their loadings (free, M) on gamma, and the constant (M,) to add."""
        transform, given = self.basis.transform, rows.with_penalised(self.penalised)
        x = transform.T @ given if len(transform) > 6 else np.einsum("pf,pm->fm", transform, given)
        return x, np.einsum("p,pm->m", self.basis.origin, given) + rows.offset

    @cached_property
    def order(self) -> list[int]:
        """The factors, from the one with most groups down."""
        factors = self.data.factors
        return sorted(range(len(factors)), key=lambda f: (len(factors[f]), f), reverse=True)

    @cached_property
    def nested(self) -> bool:
        return all(
            outer in self.data.factors[inner].enclosing for inner, outer in pairwise(self.order)
        )

    @cached_property
    def projections(self) -> list[Projection]:
        """By factor. The last columns of each are [x, y]."""
        projections = []
        for f, factor in enumerate(self.data.factors):
            outer = [self.z[g] for g in self.order[1:] if self.nested and f == self.order[0]]
            others = np.vstack([*outer, self.columns]) if outer else self.columns
            projections.append(project(self.z[f], others, self.data.linear.codes[f], len(factor)))
        return projections

    @cached_property
    def withins(self) -> list[Within]:
        """By factor; with no factor, the plain regression."""
        p = len(self.columns) - 1
        lengths = np.sqrt(np.einsum("pr,pr->p", self.columns[:p], self.columns[:p]))
        found = []
        parts = [(part.residual[-p - 1 :], part.rank) for part in self.projections]
        for residual, rank in parts or [(self.columns, 0)]:
            root = triangular_root(residual)
            left, values, right = np.linalg.svd(root[:, :p] / lengths)
            seen = int((values > 1e-9).sum())
            inverse = right[:seen] / values[:seen, None] / lengths
            along = left.T @ root[:, p]
            squares, freedom = float(along[seen:] @ along[seen:]), self.data.weight - rank - seen
            found.append(
                Within(along[:seen] @ inverse, inverse, right[seen:] / lengths, squares, freedom)
            )
        return found

    def guess_sds(self, f: int, sigma: float) -> list[tuple[float, float]]:
        """Each SD's guess and noise floor: by moments, from each group's own regression."""
        part, guesses = self.projections[f], []
        sample = slice(None, None, part.r.shape[2] // 20_000 + 1)
        for t, spread in enumerate(self.centrings[f].spreads):
            r, c = part.r[t, t, sample], part.c[t, -1, sample]
            if not r.any():
                guesses.append(((self.spread or sigma) / spread, sigma / spread))
                continue
            estimates, variances = c[r != 0] / r[r != 0], (sigma / r[r != 0]) ** 2
            usual = typical(variances)
            weights = 1 / (variances + usual) ** 2
            excess = np.average(estimates**2 - variances, weights=weights)
            guess = math.sqrt(max(excess, usual / math.sqrt(len(weights) + 4)))
            guesses.append((guess, math.sqrt(usual)))
        return guesses
