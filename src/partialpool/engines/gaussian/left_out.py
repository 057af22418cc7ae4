"""For normal rows, the likelihood without one group. It is exact in each of three ways:

| where | the group |
| --- | --- |
| it is of the only term | is taken back out of the sums |
| it touches few effects | is downdated from the solution for all the rows |
| else, or where that loses too many digits | is left out of a solver of its own |
"""

from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from partialpool.engines.gaussian.marginal import Marginal
from partialpool.engines.gaussian.solvers import general_solver, weighted_rows
from partialpool.engines.gaussian.state import with_response
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, membership, sum_by
from partialpool.numerics.work import chunks, each
from partialpool.solvers.base import NoEffects
from partialpool.solvers.one_group import as_lanes

if TYPE_CHECKING:
    from partialpool.solvers.sparse.left_out import LeftOut
    from partialpool.solvers.sparse.solver import SparseSolver

_SETTING_UP = 1e-7  # A new solver takes about this many seconds for each row.


class GroupsLeftOut:
    def __init__(self, marginal: Marginal) -> None:
        self.marginal = marginal
        self.model = marginal.model
        self.data = marginal.model.measured
        self.by_sums = len(self.data.factors) == 1 and not self.model.terms.processes
        self._downdates: dict[int, LeftOut] = {}

    @cached_property
    def _unmerged(self) -> "SparseSolver":
        # This import loads Numba, so it waits until it is needed.
        from partialpool.solvers.sparse.solver import SparseSolver

        return SparseSolver(*weighted_rows(self.model, self.marginal.prepared))

    def _downdate(self, factor: int) -> "LeftOut":
        from partialpool.solvers.sparse.left_out import LeftOut

        if factor not in self._downdates:
            self._downdates[factor] = LeftOut(self._unmerged, self.data.linear.codes[factor])
        return self._downdates[factor]

    def _cost_of_solving(self, factor: int) -> float:
        each_group = self.marginal.solver.cost + _SETTING_UP * len(self.data.y)
        return each_group * len(self.data.factors[factor])

    def cost(self, factor: int) -> float:
        if self.by_sums:
            return 10 * self.marginal.solver.cost
        if self.model.pinned:
            return self._cost_of_solving(factor)
        return min(self._downdate(factor).cost, self._cost_of_solving(factor))

    def log_likelihood(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        """(K, M): the log likelihood without each of these groups."""
        rows = sum_by(self.data.linear.codes[factor], self.data.count)[groups]
        constants = self.data.group_constants(factor, groups)
        if self.by_sums:
            return self._less_its_sums(theta, groups, self.data.weight - rows) - constants
        values = np.full((len(theta), len(groups)), np.nan)
        if len(groups) > 1 and self.cost(factor) < self._cost_of_solving(factor):
            batches = [theta[batch] for batch in chunks(len(theta), self._downdate(factor).batch)]
            given_others = np.vstack(each(partial(self._given_others, factor, groups), batches))
            values = self.marginal.log_likelihood(theta)[:, None] - given_others
        for column in np.flatnonzero(np.isnan(values).any(axis=0)):
            values[:, column] = self._without(factor, groups[column]).log_likelihood(theta)
        return np.asarray(values + rows * np.log(self.marginal.sigma(theta))[:, None] - constants)

    def _less_its_sums(self, theta: Floats, groups: Ints, rows_left: Floats) -> Floats:
        """Subtracts each group's terms from G and log det V. See "Normal data" in docs/method.md."""
        state = self.marginal.state(theta)
        (term,) = self.model.terms.groups
        projection = self.marginal.prepared.projections[0]
        sigma = state.sigma[:, None]
        root = term.root(self.model.terms.values(term, theta)) / sigma[..., None]
        r = projection.r[:, :, None, groups]
        c = projection.c[:, :, None, groups]
        r_lambda = lanes.product(r, as_lanes(root))
        identity = np.eye(len(r))[..., None, None]
        lower = lanes.cholesky(lanes.product(r_lambda, r_lambda.swapaxes(0, 1)) + identity)
        c = lanes.product(lanes.inverse_triangular(lower), c)
        group_gram = lanes.product(c.swapaxes(0, 1), c) + projection.within[:, :, None, groups]
        group_log_determinant = 2 * np.log(np.einsum("aa...->a...", lower)).sum(axis=0)

        prior = state.prior[..., None]
        gram = (state.solution.gram.transpose(1, 2, 0)[..., None] - group_gram) / sigma**2 + prior
        log_determinant = state.solution.log_determinant[:, None] - group_log_determinant
        return self.marginal.log_density(
            lanes.cholesky(gram), prior, log_determinant, rows_left, sigma
        )

    def _given_others(self, factor: int, groups: Ints, theta: Floats) -> Floats:
        """(K, M): each group's log density given the other groups, but for its constant and sigma's power."""
        from partialpool.solvers.sparse.solver import SparseSolution
        from partialpool.solvers.weighted import net_of

        state = Marginal(self.model, self.marginal.prepared, self._unmerged).state(theta)
        solution = state.solution
        assert isinstance(solution, SparseSolution)
        columns = net_of(solution.rows, solution.shifts) / state.sigma[:, None, None]
        residuals = -np.einsum("krm,mk->kr", columns, with_response(state.gamma))
        loadings = columns[..., :-1] @ state.spread.transpose(2, 1, 0)
        logs = self._downdate(factor)(
            solution, loadings, np.ones(residuals.shape), residuals, groups
        )
        members = membership(self.data.linear.codes[factor])[groups]
        return np.asarray(logs - (members @ residuals.T**2).T / 2)

    def _without(self, factor: int, group: int) -> Marginal:
        """A marginal in which the group's rows are all zero."""
        prepared = self.marginal.prepared
        kept = self.data.linear.codes[factor] != group
        effects, columns = weighted_rows(self.model, prepared)
        effects = [term._replace(rows=term.rows._replace(z=term.rows.z * kept)) for term in effects]
        solver = general_solver(effects, columns * kept) if effects else NoEffects(columns * kept)
        return Marginal(self.model, prepared, solver)
