"""y = x.beta + z.u + noise, with normal effects u. Both u and beta are integrated out exactly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.base import SIMULATION_SHARE, Answer, Engine, Given, checked_tails
from partialpool.engines.effort import Effort
from partialpool.engines.gaussian.left_out import GroupsLeftOut
from partialpool.engines.gaussian.marginal import Marginal
from partialpool.engines.gaussian.refusals import refuse_without_noise
from partialpool.engines.gaussian.response import on_response
from partialpool.engines.gaussian.solvers import solver_for
from partialpool.engines.gaussian.state import State, with_response
from partialpool.model.normal import NormalModel
from partialpool.model.values import Ask
from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Floats, Ints, run_starts
from partialpool.numerics.distributions import Exact
from partialpool.numerics.work import each
from partialpool.solvers.base import Sums
from partialpool.solvers.one_group import as_lanes
from partialpool.terms.coefficients.basis import Basis
from partialpool.terms.coefficients.fixed import Coefficients
from partialpool.terms.priors.space import Space

# Where a row's error is below this share of the response's spread, least squares has left too much
# in y for the sums of squares to keep their digits.
_VERY_PRECISE = 1e-3


class _Moments(NamedTuple):
    """Of some sums, given theta. Each broadcasts to (K, M)."""

    mean: Floats
    variance: Floats
    shrinkage: Floats


class GaussianEngine(Engine):
    model: NormalModel

    def __init__(self, model: NormalModel, may_iterate: bool = True) -> None:
        super().__init__(model, Space(model.blocks))
        self.integrated = model.printed.parameters
        self.tails = checked_tails(model, self.space)
        self.space.warp = None if self.tails else model.ridge()
        self.simulates = may_iterate and model.terms.crossed_effects > costs.ITERATED
        prepared = model.prepared
        noise = model.own.noise
        self.marginal = Marginal(model, prepared, solver_for(model, prepared, self.simulates))
        if noise and noise.axes and not model.derived:
            refuse_without_noise(model, self.marginal.solver)
        least_error = (noise.guess if noise else 1.0) / math.sqrt(self.data.size.max())
        if least_error < _VERY_PRECISE * prepared.spread and model.terms.varying:
            prepared = prepared.shifted(self.guessed_state().gamma[:, 0])
            self.marginal = Marginal(model, prepared, solver_for(model, prepared, self.simulates))
        self.effort = self._effort()

    def _effort(self) -> Effort:
        solver = self.marginal.solver
        columns = len(self.marginal.prepared.columns)
        node = solver.cost + 1e-11 * columns**3 + 5e-9 * columns**2 * (columns > 6)
        keeps = solver.keeps_solutions
        draw_nodes = int(np.clip(costs.DRAWS / node, *costs.DRAW_NODES))
        return Effort(
            node,
            batch=solver.batch if keeps else 1024,
            solves_each_ask=not keeps,
            node_values=0 if keeps and columns < 50 else int(2 * node / costs.VALUE),
            draw_nodes=draw_nodes if self.simulates or node > costs.COSTLY else 0,
        )

    @cached_property
    def factored(self) -> Self | None:
        if not self.simulates:
            return self
        fits = self.model.terms.crossed_effects <= costs.MOST_DENSE
        return type(self)(self.model, may_iterate=False) if fits else None

    def calibrate(self, theta: Floats) -> float:
        return self.marginal.tune(theta, SIMULATION_SHARE * self.request.tolerance.usual)

    def guessed_state(self) -> State:
        return self.marginal.without_effects(self.space.values(self.space.start()[None]))

    def coefficient_block(self) -> Coefficients:
        """For engines that keep the coefficients: on axes that are standard normal at the guessed scales."""
        state = self.guessed_state()
        basis = self.marginal.prepared.basis
        fixed = self._fixed
        origin = basis.origin + basis.transform @ state.gamma[:, 0]
        transform = basis.transform @ state.spread[..., 0].T
        standard = Basis(origin[fixed], transform[fixed, fixed], basis.free[fixed])
        return Coefficients(self.integrated, standard, np.zeros(standard.free.sum()))

    @property
    def _fixed(self) -> slice:
        """The coefficients that follow the splines' penalised ones."""
        return slice(self.marginal.prepared.penalised, None)

    def coefficients_at(self, theta: Floats) -> Floats:
        basis = self.marginal.prepared.basis
        gamma = self.marginal.without_effects(theta).gamma
        return np.asarray(basis.origin + basis.transform @ gamma[:, 0])

    def starts(self) -> Floats:
        """A prior that conflicts with the data makes a second mode, with a large SD or a small one."""
        free = any(scale.axes for term in self.model.terms.groups for scale in term.scales)
        if len(self.space.axes) < 2 or not free or not self.request.priors.given:
            return super().starts()
        rows = self.marginal.prepared.prior_rows
        conflict = np.abs(rows[:, -1]) / np.linalg.norm(rows[:, :-1], axis=1)
        stretches = 1.0, 0.02, 5.0 + conflict.max(initial=0)
        return np.array([self.space.start(stretch) for stretch in stretches])

    def log_likelihood(self, theta: Floats) -> Floats:
        return self.marginal.log_likelihood(theta)

    @cached_property
    def _left_out(self) -> GroupsLeftOut:
        return GroupsLeftOut(self.marginal)

    def without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        return self._left_out.log_likelihood(theta, factor, groups)

    def cost_without(self, factor: int) -> float:
        return self._left_out.cost(factor)

    def given(self, theta: Floats) -> Given:
        if self.marginal.solver.keeps_solutions:
            return partial(self._answers, theta, self.marginal.state(theta))
        return partial(self._answers, theta, None)

    def _answers(self, theta: Floats, state: State | None, asks: Sequence[Ask]) -> list[Answer]:
        if not state and all(ask.quantity == "printed" for ask in asks):
            state = self.marginal.without_effects(theta)
        by_ask = self._moments(state, asks) if state else self._moments_in_parts(theta, asks)
        sigma = self.marginal.sigma(theta)[:, None]
        answers = []
        for ask, (mean, variance, shrinkage) in zip(asks, by_ask, strict=True):
            if ask.quantity == "sigma":
                answers.append(Answer(Exact(sigma + np.zeros(len(ask.linear)))))
                continue
            answer = on_response(self.model, ask, mean, variance, sigma)
            answers.append(answer if ask.factor is None else replace(answer, shrinkage=shrinkage))
        return answers

    def _moments_in_parts(self, theta: Floats, asks: Sequence[Ask]) -> list[_Moments]:
        def of_part(nodes: slice) -> list[Sequence[Floats]]:
            moments = self._moments(self.marginal.state(theta[nodes]), asks)
            return [np.broadcast_arrays(*of_ask) for of_ask in moments]

        solver = self.marginal.solver
        parts = each(of_part, solver.parts(len(theta)), solver.threads)
        by_ask = zip(*parts, strict=True)
        return [_Moments(*map(np.vstack, zip(*of_ask, strict=True))) for of_ask in by_ask]

    def _sums(self, theta: Floats, rows: Linear) -> tuple[Sums, Floats]:
        """In the solver's terms; and the constant to add."""
        x, constant = self.marginal.prepared.whitened(rows)
        on_columns = np.vstack([x, np.zeros(len(rows))])
        return Sums(self.model.terms.designs(rows, theta), on_columns), constant

    def _moments(self, state: State, asks: Sequence[Ask]) -> list[_Moments]:
        terms = self.model.terms
        weights = with_response(state.gamma)[:, :, None]
        queries, constants = zip(*(self._sums(state.theta, a.linear) for a in asks), strict=True)
        conditionals = state.solution.conditionals(queries)
        needs_priors = any(ask.factor is not None for ask in asks)
        priors = terms.priors(state.theta, state.sigma) if needs_priors else ()
        shrinkage_of = terms.shrinkage(priors, self.model.measured.size[None])
        moments = []
        for ask, query, constant, given in zip(asks, queries, constants, conditionals, strict=True):
            new_noise = (ask.quantity == "observation") / ask.linear.size
            variance = state.sigma[:, None] ** 2 * (given.variances + new_noise)
            variance = variance + state.variances(given.loadings[:-1], self._uncertain([ask]))
            shrinkage: Floats = np.ones((1, len(ask.linear)))
            if ask.factor in given.by_term:  # the tree has found it on the way
                z = query.designs[ask.factor].z[:, None]
                loading = lanes.transposed_times(as_lanes(priors[ask.factor].root), z)
                shrinkage = np.minimum(given.by_term[ask.factor] / lanes.dot(loading, loading), 1)
            elif ask.factor is not None and ask.quantity != "sigma":
                shrinkage = shrinkage_of(ask.factor, ask.linear)
            mean = lanes.dot(given.loadings, weights) + constant
            moments.append(_Moments(mean, variance, shrinkage))
        return moments

    def _uncertain(self, asks: Sequence[Ask]) -> int:
        """How many coefficients have an error. Only groups' own values take plugged-in ones as known."""
        of_groups = all(ask.factor is not None for ask in asks)
        return self.marginal.integrated if of_groups else len(self.marginal.prepared.columns) - 1

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        solver = self.marginal.solver
        if self.effort.draw_nodes:  # draws at one node follow each other, and share its solution
            tasks = [(theta[a : a + 1], b - a) for a, b in pairwise(run_starts(theta).tolist())]
        elif solver.keeps_solutions:
            return self._draw(asks, theta, len(theta), rng)
        else:
            tasks = [(theta[part], part.stop - part.start) for part in solver.parts(len(theta))]
        seeded = list(zip(tasks, rng.spawn(len(tasks)), strict=True))
        parts = each(lambda task: self._draw(asks, *task[0], task[1]), seeded, solver.threads)
        return [np.vstack(of_ask) for of_ask in zip(*parts, strict=True)]

    def _draw(
        self, asks: Sequence[Ask], theta: Floats, count: int, rng: np.random.Generator
    ) -> list[Floats]:
        """One at each node, or all at one."""
        state = self.marginal.state(theta)
        gamma = state.draw(count, self._uncertain(asks), rng)
        sigma = state.sigma + np.zeros(count)
        draw_fitted = partial(state.solution.draw, with_response(gamma), sigma, rng=rng)
        values = self.model.terms.draw([ask.linear for ask in asks], theta, count, draw_fitted, rng)
        for value, ask in zip(values, asks, strict=True):
            x, constant = self.marginal.prepared.whitened(ask.linear)
            value += gamma.T @ x + constant
            if ask.quantity == "sigma":
                value[:] = sigma[:, None]
            elif ask.quantity == "response" and self.likelihood.scale:
                value[:] = self.likelihood.mean(np.ones(1), value, sigma[:, None])
        return values
