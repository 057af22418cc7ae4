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
from partialpool.terms.coefficients.basis import Basis, whiten
from partialpool.terms.priors.covariance import Centring, Guesses
from partialpool.terms.priors.defaults import response_spread

_SAMPLE = 20_000  # rows or groups, at most, behind a median or a guess
_LEAST_SINGULAR_VALUE = 1e-9  # of columns of unit length; below it, a direction is not determined


def typical(values: Floats) -> float:
    """The median, of a subsample if there are many."""
    return float(np.median(values[:: len(values) // _SAMPLE + 1]))


@dataclass(frozen=True)
class Within:
    """The regression of y on x that is left once a factor's effects are free."""

    slopes: Floats  # (p,)
    root: Floats  # (rank, p): under unit noise, the slopes' covariance is root.T @ root
    blind: Floats  # (p - rank, p): directions about which it says nothing
    squares: float  # of the residuals
    freedom: float  # their degrees of freedom


@dataclass(frozen=True)
class NormalData:
    """`columns` (free + 1, R) is [x, y] with y net of basis.origin; it and `z` carry sqrt(weight).

    Here x starts with the splines' penalised columns, whose coefficients differ from the others
    only in their prior.
    """

    data: Reduced
    basis: Basis
    centrings: list[Centring]
    columns: Floats
    z: list[Floats]
    prior_rows: Floats  # (n, free + 1): each normal prior as one more row, of unit noise
    spread: float  # of the response

    @classmethod
    def of(cls, data: Reduced, priors: list[Prior | None]) -> "NormalData":
        spread = response_spread(data)
        known_errors = data.design.formula.size is not None
        # The spread is added to each known error, since one tiny error must not decide the basis.
        weights = data.size / (data.size * (spread**2 + 1e-200) + (1 if known_errors else 0))
        basis, x = whiten(data, priors, weights)
        y = data.y - data.offset
        if basis.origin.any():
            y -= basis.origin @ data.linear.x
        prior_rows = _prior_rows(priors, basis)
        if len(prior_rows):  # x is whitened together with them, or a tight prior would spoil it
            joint_root = triangular_root(np.hstack([np.eye(len(x)), prior_rows[:, :-1].T]))
            change = np.linalg.inv(joint_root)
            basis = replace(basis, transform=basis.transform @ change)
            x = change.T @ x
            prior_rows[:, :-1] = prior_rows[:, :-1] @ change
        # On orthonormal columns, least squares is a plain product.
        fitted = np.einsum("pr,r,r->p", x, y, weights) + prior_rows[:, -1] @ prior_rows[:, :-1]
        centrings = [Centring.of(data, f) for f in range(len(data.factors))]
        z = [centring.apply(z) for centring, z in zip(centrings, data.linear.z, strict=True)]
        if penalised := len(data.design.penalised):
            x = replace(data.linear, x=x).with_penalised(penalised)
            basis = basis.after(penalised)
            fitted = np.pad(fitted, (penalised, 0))
            prior_rows = np.pad(prior_rows, [(0, 0), (penalised, 0)])
        columns = np.vstack([x, y])
        if known_errors:
            root = np.sqrt(data.size)
            columns *= root
            z = [of_factor * root for of_factor in z]
        return cls(data, basis, centrings, columns, z, prior_rows, spread).shifted(fitted)

    @property
    def penalised(self) -> int:
        return len(self.data.design.penalised)

    def shifted(self, gamma: Floats) -> "NormalData":
        """With x.gamma taken out of y, so that sums of squares don't cancel."""
        gamma = gamma.copy()
        gamma[: self.penalised] = 0  # the splines' prior must stay centred on zero
        x = self.columns[:-1]
        y = self.columns[-1]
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
        transform = self.basis.transform
        x = rows.with_penalised(self.penalised)
        loadings = transform.T @ x if len(transform) > 6 else np.einsum("pf,pm->fm", transform, x)
        return loadings, np.einsum("p,pm->m", self.basis.origin, x) + rows.offset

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
        """By factor. Each projects [x, y]; the innermost of nested factors first projects the others' z."""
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
        residuals = [(each.residual[-p - 1 :], each.rank) for each in self.projections]
        withins = []
        for residual, effects_rank in residuals or [(self.columns, 0)]:
            root = triangular_root(residual)
            left, singular_values, right = np.linalg.svd(root[:, :p] / lengths)
            rank = int((singular_values > _LEAST_SINGULAR_VALUE).sum())
            inverse = right[:rank] / singular_values[:rank, None] / lengths
            rotated_y = left.T @ root[:, p]
            within = Within(
                slopes=rotated_y[:rank] @ inverse,
                root=inverse,
                blind=right[rank:] / lengths,
                squares=float(rotated_y[rank:] @ rotated_y[rank:]),
                freedom=self.data.weight - effects_rank - rank,
            )
            withins.append(within)
        return withins

    def guess_sds(self, f: int, sigma: float) -> Guesses:
        """Each SD's guess and noise floor: by moments, from each group's own regression."""
        projection = self.projections[f]
        sample = slice(None, None, projection.r.shape[2] // _SAMPLE + 1)
        guesses = []
        for t, spread in enumerate(self.centrings[f].spreads):
            r = projection.r[t, t, sample]
            c = projection.c[t, -1, sample]
            determined = r != 0
            if not determined.any():
                guesses.append(((self.spread or sigma) / spread, sigma / spread))
                continue
            estimates = c[determined] / r[determined]
            variances = (sigma / r[determined]) ** 2
            typical_variance = typical(variances)
            weights = 1 / (variances + typical_variance) ** 2
            excess = np.average(estimates**2 - variances, weights=weights)
            least = typical_variance / math.sqrt(len(weights) + 4)  # about the error of that excess
            guesses.append((math.sqrt(max(excess, least)), math.sqrt(typical_variance)))
        return guesses


def _prior_rows(priors: list[Prior | None], basis: Basis) -> Floats:
    """(n, free + 1): each normal prior as a row of [x, y] with unit noise."""
    rows = []
    for i, prior in enumerate(priors):
        if prior and prior.kind == "normal":
            mean, sd = prior.arguments
            rows.append(np.append(basis.transform[i], mean - basis.origin[i]) / sd)
    return np.reshape(rows, (len(rows), basis.transform.shape[1] + 1))
