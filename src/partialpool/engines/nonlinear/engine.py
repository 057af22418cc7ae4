"""The nonlinear engine: each group's effects by its own rule, at each value of all else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.base import POINT_ERROR, Answer, Ask, Collapsed, Engine, Given
from partialpool.engines.nonlinear.alone import Alone
from partialpool.engines.nonlinear.groups import MOST_POINTS, GroupRule
from partialpool.engines.nonlinear.points import Points, resampled
from partialpool.engines.nonlinear.sketch import Sketch
from partialpool.errors import InputError, quoted
from partialpool.integrate.modes import climb
from partialpool.integrate.target import finite
from partialpool.model.curve import CurveModel, Values, without_knee
from partialpool.model.effects import distinct_nodes, few_groups_notes, named_groups, scale_tails
from partialpool.model.values import GroupValue, group_values_of
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.distributions import Conditional, Exact, Normal
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.leaves import membership
from partialpool.spec.syntax import show
from partialpool.terms.groups import Centring, factor_root
from partialpool.terms.space import Space

_POINT_SHARE = 0.45  # of the error limit, that an answer's weighted points may use
_WIDEN = 1.25  # those points are spread wider than the posterior, so that they reach its tails


class Nonlinear(Engine):
    has_joint = False

    def __init__(self, model: CurveModel, whole: bool = True) -> None:
        """Unless it is the `whole` model, its groups do not differ."""
        self.model, self.request, self.data = model, model.request, model.data
        self.blocks, self.group_values = model.blocks * whole, group_values_of(model.data)
        self.space = Space([*model.coefficients.blocks, *self.blocks, *filter(None, [model.noise])])
        self.scales = [scale for block in self.blocks for scale in block.scales]
        self.pinned, q = (
            all(scale.prior.known == 0 for scale in self.scales),
            len(self.group_values),
        )
        self.centrings = [Centring(np.eye(q), np.ones(q), np.eye(q))] * bool(q)
        groups = len(self.data.factors[0]) if q else 0
        self.tails = scale_tails(
            self.space, lambda grown: self.data.weight if model.noise in grown else groups
        )
        if whole:
            self.check([self.scales] * bool(q))
        self._start = np.append(model.start, self.space.start()[len(model.start) :])
        self.shelf = without_knee(model, self.space)
        self.cost, self.centre = (
            1e-6 + 1e-8 * len(self.data.y),
            self.space.values(self._start[None]),
        )
        self.simulates = not self.pinned
        # With very many groups the posterior is nearly normal, and a sketch costs more than it saves.
        self.sketched = not self.pinned and groups < costs.MANY_GROUPS
        self._alone: Alone | None = None
        if not self.pinned:
            self.rule = GroupRule.of(model, self.values(self.centre))
            self.cost, self.batch = self.rule.cost, 4096
            self.points = min(
                int((POINT_ERROR / (_POINT_SHARE * self.request.limit)) ** 2), 1 << 20
            )
            self.draw_nodes = int(np.clip(2 * costs.MOMENT / self.cost, 128, 4096))

    def starts(self) -> Floats:
        """Climbs a sketch, and draws it anew there, for as long as that helps (Lindstrom and Bates, 1990)."""
        if self.pinned or not len(point := self._start):
            return self._start[None]

        def height(sketch: Sketch | None, points: Floats) -> Floats:
            theta, log_prior = self.space.decode(points)
            found = (
                sketch.log_likelihood(self.values(theta)) if sketch else self.log_likelihood(theta)
            )
            return np.asarray(found + log_prior)

        exact = partial(finite, partial(height, None))
        best = exact(point[None])[0]
        for _ in range(6):
            rough = partial(
                finite, partial(height, self._sketch_at(self.space.values(point[None])))
            )
            if not (mode := climb(rough, point, self.space.axes != "linear", gain=1)):
                break
            tried = point + np.outer([1, 0.5], mode.point - point)
            gain = (found := exact(tried)).max() - best
            point, best = (tried[found.argmax()], found.max()) if gain > 0 else (point, best)
            if not gain > len(point):
                break
        return point[None]

    def values(self, theta: Floats) -> Values:
        noise, q = self.model.noise, len(self.group_values)
        return Values(
            self.model.coefficients.beta(theta),
            factor_root(self.blocks, self.space, theta)
            if self.blocks
            else np.zeros((len(theta), q, q)),
            self.space.of(noise, theta)[:, 0] if noise else np.ones(len(theta)),
        )

    def report(self, theta: Floats) -> Floats:
        found, beta = self.space.report(theta), self.model.coefficients.beta(theta)
        found[: beta.shape[1]] = beta.T
        return found

    def anchor(self, theta: Floats, aim: float) -> float:
        self.centre, self._alone, values = theta[:1], None, self.values(theta)
        if self.model.noise and values.sigma[0] < 1e-7 * self.model.noise.guess:
            name = quoted(show(self.request.formula.response))
            raise InputError(
                f"The groups' curves fit {name} exactly: no noise is left to learn from."
            )
        vars(self).pop("_sketch", None)
        self.rule = GroupRule.of(self.model, values.take(slice(1)))
        self.rule, error = replace(self.rule, sketch=self._sketch).settled(values, aim / 2)
        self.cost = self.rule.cost
        return error

    def _sketch_at(self, theta: Floats) -> Sketch:
        values, groups = self.values(theta), np.arange(len(self.data.factors[0]))
        points = self.rule.points(values, groups, 32, 1.0, np.random.default_rng(0))
        return Sketch(self.model, values.beta, *points)

    @cached_property
    def _sketch(self) -> Sketch:
        return self._sketch_at(self.centre)

    def rough_log_likelihood(self, theta: Floats) -> Floats | float:
        return self._sketch.log_likelihood(self.values(theta)) if self.sketched else 0.0

    def roughly_given(self, theta: Floats) -> Given:
        values = self.values(theta)

        def answer(ask: Ask) -> Answer:
            mean, variance = self._sketch.moments(values, ask.linear)
            noise = (ask.quantity == "observation") * values.sigma[:, None] ** 2 / ask.linear.size
            return self._shrunk(values, ask, Normal(mean, variance + noise))

        return self.given(theta) if self.pinned else lambda asks: list(map(answer, asks))

    @staticmethod
    def _shrunk(values: Values, ask: Ask, conditional: Conditional) -> Answer:
        prior = np.square(ask.linear.z[0].T @ values.root).sum(axis=2)
        return Answer(conditional, np.minimum(conditional.moments()[1] / (prior + 1e-300), 1))

    def _without_effects(self, values: Values, add_up: Callable[[Floats], Floats]) -> Floats:
        """Sums of the rows' exponents (K, R)."""
        data = self.data

        def some(part: slice) -> Floats:
            residuals = data.y - self.model.mean.at(data.linear, values.beta[part])[0][..., 0]
            squares = np.square(residuals / values.sigma[part, None])
            return add_up(squares * (data.count * data.size / -2))

        return np.concatenate(each(some, chunks(len(values.sigma), CHUNK / len(data.y))))

    def group_marginals(self, theta: Floats, groups: Ints) -> Floats:
        data, values = self.data, self.values(theta)
        if self.pinned:
            members = membership(data.linear.codes[0])[groups]
            found = self._without_effects(values, lambda rows: rows @ members.T)
        else:
            found = self.rule.log_marginals(values, groups)
        powers = np.outer(np.log(values.sigma), data.factors[0].weight[groups])
        return np.asarray(found - powers + data.group_constants(0, groups))

    def log_likelihood(self, theta: Floats) -> Floats:
        data, values = self.data, self.values(theta)
        if self.pinned:
            found = self._without_effects(values, lambda rows: rows.sum(axis=1))
        else:
            found = self.rule.log_marginals(values, np.arange(len(data.factors[0]))).sum(axis=1)
        return np.asarray(found - data.weight * np.log(values.sigma) + data.log_constant)

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        values = self.values(theta)
        if self.pinned or not any(ask.linear.z[0].any() for ask in asks):
            return [self._certain(values, ask) for ask in asks]
        named = np.unique(named_groups(ask.linear for ask in asks).clip(-1))
        count = 16 * int(np.clip(self.points / len(theta) / 16, 1, MOST_POINTS / 16))
        rng = np.random.default_rng([self.request.seed, int(named[0]) + 1])
        effects, weights = self.rule.points(values, named, count, _WIDEN, rng)
        answers = []
        for ask in asks:
            places = np.searchsorted(named, ask.linear.codes[0].clip(-1))
            found = self._at(ask.linear, values.beta, effects, places)
            if ask.quantity == "observation":
                errors = values.sigma[:, None] / np.sqrt(ask.linear.size)
                found = found + errors[..., None] * rng.standard_normal((len(theta), 1, count))
            if not np.isfinite(
                found
            ).all():  # where the mean is undefined, a known group has no weight
                found = np.where(weights[:, places] > 1e-100, found, 0.0)
            answers.append(self._shrunk(values, ask, Points(found, weights, places)))
        return answers

    def _certain(self, values: Values, ask: Ask) -> Answer:
        mean = self.model.mean.at(ask.linear, values.beta)[0][..., 0]
        if ask.quantity == "observation":
            return Answer(Normal(mean, values.sigma[:, None] ** 2 / ask.linear.size + 0 * mean))
        return Answer(Exact(mean))

    def _at(self, rows: Linear, beta: Floats, effects: Floats, places: Ints) -> Floats:
        """(K, M, n), from the named groups' effects (q, K, J, n)."""
        if rows.inputs is not None:
            return np.ascontiguousarray(self.model.mean.at(rows, beta, effects[:, :, places])[0])
        found = (beta @ rows.x)[..., None] + np.zeros(effects.shape[-1])
        for own, z in zip(effects, rows.z[0], strict=True):
            if z.any():
                found += own[:, places] * z[:, None]
        return np.asarray(found)

    def _draw_effects(self, theta: Floats, named: Ints, rng: np.random.Generator) -> Floats:
        """(q, K, J)"""
        new, values = int((named < 0).sum()), self.values(theta)
        standard = rng.standard_normal((len(theta), values.root.shape[1], new))
        found: list[Floats] = [(values.root @ standard).swapaxes(0, 1)]
        example, kind = distinct_nodes(theta)
        count = 16 * min(1 + math.ceil(np.bincount(kind).max() / 4), 512)

        def some(task: tuple[slice, np.random.Generator]) -> Floats:
            groups, own = named[new:][task[0]], task[1]
            points = self.rule.points(values.take(example), groups, count, 1.0, own)
            return resampled(*points, kind, own.random((len(theta), len(groups))))

        if new < len(named):
            parts = chunks(len(named) - new, 4 * CHUNK / (count * len(example)))
            found += each(some, list(zip(parts, rng.spawn(len(parts)), strict=True)))
        return np.concatenate(found, axis=2)

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        beta = self.values(theta).beta
        if self.pinned:
            return [self.model.mean.at(ask.linear, beta)[0][..., 0].copy() for ask in asks]
        named = named_groups(ask.linear for ask in asks)
        effects = self._draw_effects(theta, named, rng)[..., None]

        def values(rows: Linear) -> Floats:
            places, parts = (
                np.searchsorted(named, rows.codes[0]),
                chunks(len(theta), CHUNK / len(rows)),
            )
            return np.vstack(
                each(lambda k: self._at(rows, beta[k], effects[:, k], places)[..., 0], parts)
            )

        return [values(ask.linear) for ask in asks]

    def alike(self, term: GroupValue) -> tuple[Ints, Ints] | None:
        return self.data.same_covariates(0) if self.pinned else None

    def unpooled(self, factor: int) -> Alone:
        if self._alone is None:
            beta, _, (sigma,) = self.values(self.centre)
            sds = np.array([scale.guess for scale in self.scales])
            start: Floats = np.zeros((len(sds), len(self.data.factors[0])))
            if not self.pinned:
                start = self._sketch.effects
                sds = np.maximum(np.linalg.norm(self.values(self.centre).root[0], axis=1), sds / 10)
            self._alone = Alone(self.model, self.group_values, beta, sigma, sds, start)
        return self._alone

    def raw(self, term: GroupValue, theta: Floats) -> Floats:
        return self.unpooled(0).estimate(self.ask(term))[0]

    def complete(self) -> Collapsed:
        return Nonlinear(self.model, whole=False)

    def notes(self, theta: Floats) -> list[str]:
        notes = few_groups_notes(
            self.data, [self.scales] * bool(self.group_values), self.request.method
        )
        curve = self.request.formula.curve
        return (
            [*notes, *self._knee_notes(theta), *self._clock_notes()]
            if curve and curve.knee
            else notes
        )

    def _clock_notes(self) -> list[str]:
        data, first = self.data, np.full(len(self.data.factors[0]), np.inf)
        assert data.linear.inputs is not None
        np.minimum.at(first, data.linear.codes[0], times := data.linear.inputs[0])
        name = show(data.design.formula.inputs[0])
        return [
            f"The groups start on different dates, but knee() counts {quoted(name)} from the first of all. "
            "If each one's life begins with its own test, give it a column of its own age instead."
        ] * bool(
            data.design.coding.days.get(name) is not None and np.ptp(first) > 0.02 * times.max()
        )

    def _knee_notes(self, theta: Floats) -> list[str]:
        (term,) = (term for term in self.group_values if term.name == "knee.Intercept")
        data, last = self.data, np.zeros(self.groups(term))
        assert data.linear.inputs is not None
        np.maximum.at(last, data.linear.codes[0], data.linear.inputs[0])
        (knees,) = self.draw(
            np.repeat(theta, 40, axis=0), [self.ask(term)], np.random.default_rng(0)
        )
        if ((knees < last).mean(axis=0) > 0.9).any():
            return []
        return [
            f"No group of {quoted(data.factors[0].name)} has clearly reached its knee, so the data say only that it "
            "comes late. When it comes and how steep it is rest on the priors, and so does every forecast: "
            "expect wide intervals. Run a few groups on to the end, or give knee.Intercept a prior from earlier tests."
        ]
