"""y = x.beta + z.b + noise, with normal effects b. Both b and beta are integrated out exactly."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Linear, Reduced
from partialpool.engines.base import Answer, Ask, Collapsed, Engine, Given
from partialpool.engines.gaussian.james_stein import james_stein
from partialpool.engines.gaussian.left_out import Leaving
from partialpool.engines.gaussian.refusals import error_notes, refuse_without_noise
from partialpool.engines.gaussian.response import on_response
from partialpool.engines.gaussian.state import State, spread
from partialpool.engines.gaussian.unpooled import NormalUnpooled
from partialpool.errors import InputError
from partialpool.model.effects import (
    effect_rank,
    few_groups_notes,
    scale_tails,
    sum_effects,
)
from partialpool.model.normal_data import NormalData
from partialpool.model.values import GroupValue, group_values_of
from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Floats, Index, Ints, run_starts
from partialpool.numerics.distributions import Exact
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.request import Request
from partialpool.solvers.base import Reply, as_lanes
from partialpool.solvers.shrinkage import GroupInformation
from partialpool.spec.priors import Prior, Priors, default
from partialpool.terms.defaults import scale_prior
from partialpool.terms.groups import covariances, factor_root, with_inner_blur
from partialpool.terms.smooth import Smooths
from partialpool.terms.space import Block, Parameter, Scale, Space

_TINY = 1e-100  # stands for an SD of zero, so that shrinkage has its limit there


class GaussianEngine(Engine):
    def __init__(self, request: Request, data: Reduced, prepared: NormalData | None = None) -> None:
        self.request, self.data = request, data
        self.weight, self.log_constant = data.weight, data.log_constant
        self.known_errors = request.formula.size is not None
        given = request.priors
        priors = [given.find(c.name, "coef", "normal coefficient") for c in data.design.fixed]
        self.integrated = [
            Parameter(column.name, prior or default("flat"), "coef")
            for column, prior in zip(data.design.fixed, priors, strict=True)
        ]
        self.prepared = prepared = prepared or NormalData.of(data, priors)
        self.centrings = prepared.centrings
        usual = scale_prior(prepared.spread)
        self.noise = (
            None if self.known_errors else self._noise(given.find("sigma", None, "scale"), usual)
        )
        sigma = self.noise.guess if self.noise else 1.0
        if not prepared.spread:  # every response is the same, and sigma is known
            usual = scale_prior(sigma)
        guesses = with_inner_blur(
            data, [prepared.guess_sds(f, sigma) for f in range(len(data.factors))]
        )
        self.blocks = [
            covariances(data, f, centring, given, usual, centring.spreads, guesses[f])
            for f, centring in enumerate(prepared.centrings)
        ]
        error = sigma / math.sqrt(data.size @ data.one**2)
        fitted = prepared.withins[0].slopes if prepared.bends else None
        self.smooths = Smooths(data, given, usual, error, fitted)
        groups = [block for blocks in self.blocks for block in blocks]
        self.space = Space([*groups, *self.smooths.scales, *self.last_blocks(usual)])
        # ml plugs the coefficients in, but not the bends.
        self.uncertain = prepared.bends if request.method == "ml" else len(prepared.columns) - 1
        self.scales = [
            [scale for block in blocks for scale in block.scales] for blocks in self.blocks
        ]
        self.group_values = group_values_of(data)
        self.tails = scale_tails(self.space, self.decay)
        self.check(self.scales)
        self.leaving = Leaving(self)
        self.simulates = prepared.crossed_effects > costs.ITERATED
        self.choose_solver()
        self.costly_asks = not prepared.nested
        if self.noise is not None and self.noise.axes:
            refuse_without_noise(prepared, self.solver, self.noise, self.scales)
        finest = sigma / math.sqrt(data.size.max())
        if (
            finest < 1e-3 * prepared.spread and self.blocks
        ):  # least squares left too much in y for such precision
            self.prepared = prepared.shifted(self.coefficient_guess()[0])
            self.choose_solver()
        self.stretches = self._stretches()

    def last_blocks(self, usual: Prior) -> list[Block]:
        return [self.noise] if self.noise else []

    def choose_solver(self) -> None:
        self.solver = self.prepared.solver(self.request.seed if self.simulates else None)
        nested, columns = self.prepared.nested, len(self.prepared.columns)
        self.cost = self.solver.cost + 1e-11 * columns**3 + 5e-9 * columns**2 * (columns > 6)
        self.batch = self.solver.batch if nested else 1024
        self.node_values = 0 if nested and columns < 50 else int(2 * self.cost / costs.VALUE)
        if self.simulates or self.prepared.chained or self.cost > costs.COSTLY:
            self.draw_nodes = int(np.clip(costs.DRAWS / self.cost, *costs.DRAW_NODES))

    @cached_property
    def factored(self) -> Self | None:
        if not self.simulates or self.prepared.crossed_effects > costs.MOST_DENSE:
            return None if self.simulates else self
        twin = copy.copy(self)
        twin.simulates, twin.leaving = False, Leaving(twin)
        twin.choose_solver()
        return twin

    def anchor(self, theta: Floats, aim: float) -> float:
        from partialpool.engines.gaussian.iterated import Iterated

        assert isinstance(self.solver, Iterated)
        error = self.solver.anchor(self.roots(theta)[1], aim)
        if error <= aim or self.prepared.crossed_effects > costs.MOST_DENSE:
            return error
        self.simulates = False
        self.choose_solver()
        return 0.0

    def _noise(self, prior: Prior | None, usual: Prior) -> Scale:
        prior = prior or usual
        if prior.known == 0:
            raise InputError("sigma can't be zero: without noise there is nothing to pool.")
        variances = [w.squares / w.freedom for w in self.prepared.withins if w.freedom > 0]
        guess = prior.known or math.sqrt(min(variances, default=self.prepared.spread**2 / 2))
        return Scale(Parameter("sigma", prior), guess or 1.0)

    def coefficient_guess(self) -> tuple[Floats, Floats]:
        """gamma's mean, and an upper triangular root of its covariance, at the guessed scales."""
        mean, root = self.state(self.space.decode(self.space.start()[None])[0]).coefficients()
        return mean[:, 0], root[:, :, 0].T

    def _stretches(self) -> list[float]:
        """A prior that conflicts with the data makes a second mode, with a large SD or a small one."""
        guesses = [scale.guess for scales in self.scales for scale in scales if scale.axes]
        if len(self.space.axes) < 2 or not guesses or not self.request.priors.given:
            return [1.0]
        rows = self.prepared.prior_rows
        conflict = np.abs(rows[:, -1]) / np.linalg.norm(rows[:, :-1], axis=1)
        return [1.0, 0.02, 5.0 + conflict.max(initial=0)]

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """Each dimension that growing scales spread over costs a power, unless a flat prior has it."""
        flat = [i for i, p in enumerate(self.integrated) if p.flat]
        if any(scale is self.noise for scale in grown):
            return self.data.weight - len(flat)
        columns = [
            (t.factor, t.column)
            for t in self.group_values
            if self.scales[t.factor][t.column] in grown
        ]
        x = self.prepared.columns[:-1]
        x = x / np.sqrt(self.data.size) if len(flat) == len(x) else self.data.linear.x[flat]
        return effect_rank(self.data, columns, x) + self.smooths.decay(grown)

    def roots(self, theta: Floats, floor: float = 0.0) -> tuple[Floats, list[Floats]]:
        """sigma, and the root of each factor's covariance over it."""
        sigma = self.space.of(self.noise, theta)[:, 0] if self.noise else np.ones(len(theta))
        roots: list[Floats] = []
        for blocks in self.blocks:
            root = factor_root(blocks, self.space, theta) / sigma[:, None, None]
            roots.append(root + floor * np.eye(root.shape[1]) if floor else root)
        return sigma, roots

    def state(self, theta: Floats, floor: float = 0.0) -> State:
        sigma, roots = self.roots(theta, floor)
        solution = self.solver.solve(roots)
        rows = self.prepared.prior_rows
        prior = (rows.T @ rows)[:, :, None]
        if bends := range(self.smooths.count):
            prior = prior + np.zeros(len(theta))
            prior[bends, bends] += self.smooths.sds(self.space, theta).T ** -2
        return State(
            sigma, roots, solution, prior, lanes.cholesky(solution.gram / sigma**2 + prior)
        )

    def value(
        self,
        root: Floats,
        prior: Floats,
        log_determinant: Floats,
        rows: Floats | float,
        sigma: Floats,
    ) -> Floats:
        """The arguments are as in a `State`, perhaps with a last axis for the group left out."""
        value = -rows * np.log(sigma) - log_determinant / 2 - root[-1, -1] ** 2 / 2
        value -= np.log(np.einsum("aa...->a...", root)[: self.uncertain]).sum(axis=0)
        value += np.log(np.einsum("aa...->a...", prior)[: self.smooths.count]).sum(axis=0) / 2
        basis = self.prepared.basis
        sds = [
            p.prior.arguments[1] for p in self.integrated if p.prior and p.prior.kind == "normal"
        ]
        units = np.log(np.abs(np.diag(basis.transform[basis.free]))).sum() - np.log(sds).sum()
        return np.asarray(value + self.log_constant + units)

    def log_likelihood(self, theta: Floats) -> Floats:
        def batch(part: slice) -> Floats:
            state = self.state(theta[part])
            logs = state.solution.log_determinant
            return self.value(state.root, state.prior, logs, self.weight, state.sigma)

        return np.concatenate(each(batch, chunks(len(theta), self.batch), threads=False))

    def log_likelihood_without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        return self.leaving.log_likelihood(theta, factor, groups)

    def leaving_cost(self, factor: int) -> float:
        together = self.leaving.together(factor)
        return together.cost if together else super().leaving_cost(factor)

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, self.state(theta, _TINY))

    def _uncertain_in(self, asks: Sequence[Ask]) -> int:
        """How many coefficients have an error. Only groups' own values take plugged-in ones as known."""
        of_groups = all(ask.factor is not None for ask in asks)
        return self.uncertain if of_groups else len(self.prepared.columns) - 1

    def _shrinkage(self, state: State, factor: int, query: Linear, reply: Reply) -> Floats:
        z, codes = query.z[factor], query.codes[factor]
        if factor not in reply.local:
            return self._information.shrinkage(
                factor, codes, z, state.roots, np.ones((1, len(self.data.y)))
            )
        prior = lanes.transposed_times(as_lanes(state.roots[factor]), z[:, None])
        return np.minimum(reply.local[factor] / lanes.dot(prior, prior), 1)

    @cached_property
    def _information(self) -> GroupInformation:
        factors = dict(enumerate(self.data.factors))
        return GroupInformation(factors, self.data.linear.codes, dict(enumerate(self.prepared.z)))

    def _answer(self, state: State, asks: Sequence[Ask]) -> list[Answer]:
        queries, constants = zip(*(self.prepared.internal(ask.linear) for ask in asks), strict=True)
        gamma, root = state.coefficients()
        weights = np.vstack([gamma, -np.ones(len(state.sigma))])[:, :, None]
        answers = []
        replies = state.solution.reply(queries)
        for ask, query, constant, reply in zip(asks, queries, constants, replies, strict=True):
            if ask.quantity == "sigma":
                answers.append(Answer(Exact(state.sigma[:, None] + np.zeros(len(query)))))
                continue
            mean = lanes.dot(reply.loadings, weights) + constant
            variance = state.sigma[:, None] ** 2 * (
                reply.variance + (ask.quantity == "observation") / ask.linear.size
            )
            variance = variance + spread(root[: self._uncertain_in([ask])], reply.loadings[:-1])
            shrinkage = (
                None if ask.factor is None else self._shrinkage(state, ask.factor, query, reply)
            )
            answer = on_response(self, ask, mean, variance, state.sigma[:, None], self.noise)
            answers.append(replace(answer, shrinkage=shrinkage))
        return answers

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        if not self.draw_nodes:
            return self._draw(asks, theta, len(theta), rng)
        starts = run_starts(theta)
        firsts, counts = starts[:-1], np.diff(starts).tolist()
        runs = list(zip(theta[firsts, None], counts, rng.spawn(len(firsts)), strict=True))
        found = each(lambda run: self._draw(asks, *run), runs, self.solver.threads)
        return [np.vstack(values) for values in zip(*found, strict=True)]

    def _draw(
        self, asks: Sequence[Ask], theta: Floats, count: int, rng: np.random.Generator
    ) -> list[Floats]:
        """One at each node, or all at one."""
        state = self.state(theta)
        gamma = state.draw(count, self._uncertain_in(asks), rng)
        weights, sigma = np.vstack([gamma, -np.ones(count)]), state.sigma + np.zeros(count)
        queries, constants = zip(*(self.prepared.internal(ask.linear) for ask in asks), strict=True)
        effects = self.draw_effects(state, queries, weights, sigma, rng)
        values = [
            gamma.T @ q.x + c + b for q, c, b in zip(queries, constants, effects, strict=True)
        ]
        for value, ask in zip(values, asks, strict=True):
            if ask.quantity == "sigma":
                value[:] = sigma[:, None]
            elif ask.quantity == "response" and self.likelihood.scale:
                value[:] = self.likelihood.mean(np.ones(1), value, sigma[:, None])
        return values

    def draw_effects(
        self,
        state: State,
        queries: Sequence[Linear],
        weights: Floats,
        sigma: Floats,
        rng: np.random.Generator,
    ) -> list[Floats]:
        return sum_effects(
            queries,
            [root * sigma[:, None, None] for root in state.roots[: len(self.blocks)]],
            lambda wanted: state.solution.draw(weights, sigma, wanted, rng),
            rng.standard_normal,
        )

    def traits(self, term: GroupValue) -> list[Floats]:
        part, t = self.prepared.projections[term.factor], term.column
        return [part.r[t, t], part.c[t, -1], part.c[t, -1] / (np.abs(part.r[t, t]) + _TINY)]

    def raw(self, term: GroupValue, theta: Floats) -> Floats:
        unpooled = NormalUnpooled(
            self.request, self.prepared, term.factor, self.noise, self.group_values
        )
        parts = chunks(len(self.data.factors[term.factor]), CHUNK)
        found = np.concatenate(
            each(lambda part: unpooled.estimate(self.ask(term, part).linear)[0], parts)
        )
        if term.quantity == "response":
            return self.likelihood.mean(np.ones(1), found, self.value_of("sigma", theta))
        return found

    def unpooled(self, factor: int) -> Collapsed:
        return NormalUnpooled(self.request, self.prepared, factor, self.noise, self.group_values)

    def complete(self) -> Collapsed:
        priors = {p.name: p.prior for p in self.integrated if p.prior}
        priors |= self.smooths.given_priors()
        prepared = None
        if INTERCEPT in priors and priors[INTERCEPT].known is not None:
            del priors[INTERCEPT]
        else:
            prepared = self.prepared.without_groups()
        if self.noise and not self.noise.prior.default:
            priors["sigma"] = self.noise.prior
        request = replace(self.request, priors=Priors().replacing(priors), method="bayes")
        return _Complete(request, self, prepared)

    def james_stein(self) -> Floats:
        scales = [scale for own in self.scales for scale in own]
        return james_stein(self.prepared, scales, self.noise)

    def notes(self, theta: Floats) -> list[str]:
        return [
            *few_groups_notes(self.data, self.scales, self.request.method),
            *error_notes(self.data),
        ]


class _Complete(GaussianEngine):
    """A plain regression that answers for the groups of the full model."""

    def __init__(self, request: Request, full: GaussianEngine, prepared: NormalData | None) -> None:
        super().__init__(
            request, prepared.data if prepared else full.data.without_groups(), prepared
        )
        self.full, self.group_values = full, full.group_values

    def groups(self, term: GroupValue) -> int:
        return self.full.groups(term)

    def ask(self, term: GroupValue, groups: Index = slice(None)) -> Ask:
        return replace(self.full.ask(term, groups), factor=None)

    def traits(self, term: GroupValue) -> list[Floats]:
        return []  # the groups' own data play no part

    def alike(self, term: GroupValue) -> tuple[Ints, Ints] | None:
        return self.full.data.same_covariates(term.factor)
