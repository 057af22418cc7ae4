"""A model as one linear system: eta = A v, with v the standard effects and the coefficients."""

import math
from dataclasses import replace

import numpy as np

from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.engines.latent.rows import Rows
from partialpool.engines.latent.sites import (
    NormalPrior,
    Propagation,
)
from partialpool.model.glmm import Glmm
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.solvers.iterative import IterativeSolver
from partialpool.solvers.layout import Sums, WeightedSolver
from partialpool.solvers.sparse import SparseSolver
from partialpool.spec.priors import default
from partialpool.terms.groups import factor_root
from partialpool.terms.space import Space

_TINY = 1e-100  # stands for an SD of zero, so that shrinkage has its limit there


class System:
    def __init__(self, model: Glmm, space: Space, iterate: bool) -> None:
        data, block = model.data, model.coefficients
        self.model, self.space, self.plugged = model, space, model.request.method == "ml"
        self.active = {f: data.factors[f] for f in model.varying}
        # The splines' bends come first among the coefficients. Each one's prior is one more row.
        self.bends = bends = model.smooths.count
        self.basis, self.guess = block.basis.after(bends), np.pad(block.guess, (bends, 0))
        self.printed = self.basis.transform[bends:]
        self.prior_rows = np.pad(block.rows, [(0, 0), (bends, 0)])
        x, offset, outcomes = (
            replace(data.linear, x=block.x).with_bends(bends),
            block.offset,
            data.outcomes,
        )
        kept: Ints | slice = slice(None)
        if (
            model.derived and not self.active and data.merging
        ):  # rows then differ only in their covariates
            kept, kind = distinct([*x, offset])
            x, offset = x[:, kept], offset[kept]
            outcomes = replace(outcomes, y=sum_by(kind, data.y), size=sum_by(kind, data.size))
        prior, others = self._normal_prior()
        added = np.vstack([self.prior_rows[others], np.eye(bends, len(x))])
        guessed = model.smooths.sds(space, space.values(space.start()[None]))[0]

        def padded(values: Floats | Ints) -> Floats:
            return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, len(added))])

        self.codes: list[Ints] = [padded(codes[kept]) for codes in data.linear.codes]  # type: ignore[misc]
        self.z = {f: padded(model.centrings[f].apply(data.linear.z[f])) for f in self.active}
        given = self.active, self.codes, np.hstack([x, added.T])
        self.solver: WeightedSolver = (
            IterativeSolver(*given, model.request.seed) if iterate else SparseSolver(*given)
        )
        rows = Rows(
            outcomes.take(np.pad(np.arange(len(offset)), (0, len(added))))
            if len(added)
            else outcomes,
            np.concatenate([offset, block.origins[others], np.zeros(bends)]),
            [*(block.priors[i] for i in others), *(default("normal", 0, sd) for sd in guessed)],
            model.own,
            None if data.linear.own is None else padded(data.linear.own),
        )
        self.near = None  # the mode's etas
        if model.rough:
            self.near = np.append(model.rough.eta - offset, added @ self.guess)
        self.propagation = Propagation(rows, prior, self.solver, self.plugged)

    def _normal_prior(self) -> tuple[NormalPrior, list[int]]:
        """And the coefficients whose priors need a site instead."""
        block = self.model.coefficients
        kinds = ["flat" if self.plugged else prior.kind for prior in block.priors]
        normal = [i for i, kind in enumerate(kinds) if kind == "normal"]
        means, sds = np.reshape([block.priors[i].arguments for i in normal], (-1, 2)).T
        rows, away = self.prior_rows[normal] / sds[:, None], (means - block.origins[normal]) / sds
        constant = block.log_jacobian * (not self.plugged) + self.model.data.log_constant
        constant -= away @ away / 2 + np.log(sds * math.sqrt(2 * math.pi)).sum()
        others = [i for i, kind in enumerate(kinds) if kind not in ("flat", "normal")]
        return NormalPrior(rows.T @ rows, away @ rows, float(constant)), others

    def roots(self, theta: Floats) -> list[Floats]:
        roots = (factor_root(blocks, self.space, theta) for blocks in self.model.blocks)
        return [root + _TINY * np.eye(root.shape[1]) for root in roots]

    def slots(self, roots: list[Floats], z: dict[int, Floats], nodes: int, count: int) -> Floats:
        """(K, count, Q): loadings on standard effects."""
        parts = [z[f].T @ roots[f] for f in self.solver.order]
        return np.concatenate([np.zeros((nodes, count, 0)), *parts], axis=2)

    def rows_at(self, theta: Floats) -> tuple[Floats, Floats]:
        """The rows' slots, and the values of the family's own parameters followed by the bends' SDs."""
        z = self.slots(self.roots(theta), self.z, len(theta), len(self.solver.pattern.x))
        own = self.space.last(theta, self.model.own.width)
        return z, np.hstack([own, self.model.smooths.sds(self.space, theta)])

    def places(self, theta: Floats) -> Floats:
        """(K, n): coordinates in which the sites change evenly."""
        blocks = zip(self.space.blocks, self.space.split(theta), strict=True)
        return np.vstack([theta.T[:0], *(b.smooth(values) for b, values in blocks if b.axes)]).T

    def sums(self, roots: list[Floats], nodes: int, linear: Linear) -> tuple[Sums, Floats]:
        """And the constant to add."""
        basis, x = self.basis, linear.with_bends(self.bends)
        z = {f: self.model.centrings[f].apply(linear.z[f]) for f in self.active}
        sums = Sums(
            self.solver.columns(linear.codes, len(linear)),
            self.slots(roots, z, nodes, len(linear)),
            np.ascontiguousarray(x.T @ basis.transform),
        )
        return sums, basis.origin @ x + linear.offset

    def total(self, values: Floats, sums: Sums) -> Floats:
        """(K, M), from values (K, unknowns)."""
        effects = values[:, sums.columns] * (sums.columns >= 0)
        return np.asarray(
            (effects * sums.z).sum(axis=2) + values[:, self.solver.effects :] @ sums.x.T
        )
