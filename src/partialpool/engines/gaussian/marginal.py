"""The marginal likelihood of normal rows. With L the Cholesky root of the Gram matrix of [x, y], its log is

    constant - N log sigma - (log det V + L[y, y]^2) / 2 - sum_a log L[a, a]

over the coefficients a that are integrated out. docs/method.md derives it.
"""

import numpy as np

from partialpool.engines.gaussian.state import State
from partialpool.model.normal import NormalModel
from partialpool.model.normal_data import NormalData
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import chunks, each
from partialpool.solvers.base import OnlyColumns, Solution, Solver
from partialpool.solvers.memory import Memory

_NODES_AT_ONCE = 1024  # of which only the Gram matrices are held


class Marginal:
    def __init__(self, model: NormalModel, prepared: NormalData, solver: Solver) -> None:
        self.model = model
        self.prepared = prepared
        self.solver = solver
        self.memory = Memory(worthwhile=solver.cost > costs.COSTLY)
        # ml plugs the fixed coefficients in, but not the splines' penalised ones, which come first.
        is_ml = model.request.method == "ml"
        self.integrated = prepared.penalised if is_ml else len(prepared.columns) - 1
        priors = (prior for prior in model.coefficient_priors if prior and prior.kind == "normal")
        log_sds = np.log([prior.arguments[1] for prior in priors]).sum()
        steps = np.abs(np.diag(prepared.basis.transform[prepared.basis.free]))
        log_jacobian = np.log(steps[: self.integrated]).sum()
        # Each integral leaves a root of 2 pi, which only a normal prior's own constant cancels.
        flat = 0 if is_ml else sum(parameter.flat for parameter in model.printed.parameters)
        self.constant = model.measured.log_constant + log_jacobian - log_sds
        self.constant += flat * np.log(2 * np.pi) / 2

    def tune(self, theta: Floats, aim: float) -> float:
        self.memory = Memory(worthwhile=True)  # what it held came from fewer probes
        return self.solver.tune(self.model.terms.priors(theta, self.sigma(theta)), None, aim)

    def sigma(self, theta: Floats) -> Floats:
        """(K,); 1 where the errors are known, since the rows are divided by them."""
        return np.asarray(self.model.own_values(theta).prod(axis=1))

    def _with(self, theta: Floats, sigma: Floats, solution: Solution) -> State:
        rows = self.prepared.prior_rows
        prior = (rows.T @ rows)[:, :, None]
        if penalised := range(self.prepared.penalised):
            prior = prior + np.zeros(len(theta))
            prior[penalised, penalised] += self.model.terms.spline_sds(theta).T ** -2
        return State(theta, sigma, solution, prior)

    def state(self, theta: Floats) -> State:
        sigma = self.sigma(theta)
        return self._with(theta, sigma, self.solver.solve(self.model.terms.priors(theta, sigma)))

    def without_effects(self, theta: Floats) -> State:
        """A state that serves only for the likelihood and the coefficients, and so can be remembered."""
        if self.solver.keeps_solutions:
            return self.state(theta)

        def of_part(nodes: Floats) -> tuple[Floats, Floats]:
            solution = self.state(nodes).solution
            return solution.gram, solution.log_determinant

        def solved(nodes: Floats) -> tuple[Floats, ...]:
            parts = [nodes[part] for part in self.solver.parts(len(nodes))]
            results = each(of_part, parts, self.solver.threads)
            return tuple(map(np.concatenate, zip(*results, strict=True)))

        gram, log_determinant = self.memory.recall(theta, lambda nodes: solved(theta[nodes]))
        return self._with(theta, self.sigma(theta), OnlyColumns(gram, log_determinant))

    def log_density(
        self,
        root: Floats,
        prior: Floats,
        log_determinant: Floats,
        rows: Floats | float,
        sigma: Floats,
    ) -> Floats:
        """From the parts of a `State`, each perhaps with a last axis for the group that is left out."""
        value = -rows * np.log(sigma) - log_determinant / 2 - root[-1, -1] ** 2 / 2
        value -= np.log(np.einsum("aa...->a...", root)[: self.integrated]).sum(axis=0)
        if self.prepared.penalised:
            value += (
                np.log(np.einsum("aa...->a...", prior)[: self.prepared.penalised]).sum(axis=0) / 2
            )
        return np.asarray(value + self.constant)

    def log_likelihood(self, theta: Floats) -> Floats:
        def of_part(nodes: slice) -> Floats:
            state = self.without_effects(theta[nodes])
            rows = self.model.measured.weight
            log_determinant = state.solution.log_determinant
            return self.log_density(state.root, state.prior, log_determinant, rows, state.sigma)

        at_once = self.solver.batch if self.solver.keeps_solutions else _NODES_AT_ONCE
        return np.concatenate([of_part(nodes) for nodes in chunks(len(theta), at_once)])
