"""The nonlinear engine: each group's effects by its own rule, at each value of all else."""

import math
import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from partialpool.data.labels import distinct, rank_integers
from partialpool.data.reduced import Linear
from partialpool.engines.latent.skewed import Skewed
from partialpool.engines.nonlinear.alone import Alone
from partialpool.engines.nonlinear.groups import GroupRule, Values
from partialpool.engines.nonlinear.points import knots_of, resampled
from partialpool.errors import InputError, quoted
from partialpool.model.base import Answer, Ask, Family, Given, Model, Term, terms_of
from partialpool.model.curve import CurveModel
from partialpool.model.effects import few_groups_notes, scale_tails
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.numerics.distributions import Exact
from partialpool.numerics.links import IDENTITY
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.syntax import show
from partialpool.terms.groups import Centring, factor_root
from partialpool.terms.space import Space

_POINTS = 24_000  # for each group, over all the nodes of a table
_WIDEN = 1.25  # those points, so that they reach the tails


class Nonlinear(Family):
    has_joint = False

    def __init__(self, model: CurveModel, whole: bool = True) -> None:
        """Unless it is the `whole` model, its groups do not differ."""
        self.model, self.request, self.data = model, model.request, model.data
        self.blocks, self.terms = model.blocks * whole, terms_of(model.data)
        self.space = Space([*model.coefficients.blocks, *self.blocks, *filter(None, [model.noise])])
        self.scales = [scale for block in self.blocks for scale in block.scales]
        self.pinned, q = all(scale.prior.known == 0 for scale in self.scales), len(self.terms)
        self.centrings = [Centring(np.eye(q), np.ones(q), np.eye(q))] * bool(q)
        groups = len(self.data.factors[0]) if q else 0
        self.tails = scale_tails(
            self.space, lambda grown: self.data.weight if model.noise in grown else groups
        )
        if whole:
            self.check([[scale.parameters[0] for scale in self.scales]] * bool(q))
        self.cost, self.centre = (
            1e-6 + 1e-8 * len(self.data.y),
            self.space.values(self.starts()[:1]),
        )
        self.simulates = self.noisy = not self.pinned
        self._alone: Alone | None = None
        if not self.pinned:
            self.rule = GroupRule.of(model, self.values(self.centre))
            self.cost, self.inner_nodes, self.batch = self.rule.cost, 2, 4096
            self.draw_nodes = int(np.clip(2 * costs.MOMENT / self.cost, 128, 4096))

    def starts(self) -> Floats:
        rest = self.space.start()[self.model.points.shape[1] :]
        return np.array([np.append(point, rest) for point in self.model.points])

    def values(self, theta: Floats) -> Values:
        noise, q = self.model.noise, len(self.terms)
        own = [self.space.of(block, theta) for block in self.blocks]
        return Values(
            self.model.coefficients.beta(theta),
            factor_root(self.blocks, own) if own else np.zeros((len(theta), q, q)),
            self.space.of(noise, theta)[:, 0] if noise else np.ones(len(theta)),
        )

    def report(self, theta: Floats) -> Floats:
        found, turn = self.space.report(theta), self.model.coefficients.turn
        found[: len(turn)] = turn @ found[: len(turn)]
        return found

    def anchor(self, theta: Floats, aim: float) -> float:
        self.centre, self._alone, values = theta[:1], None, self.values(theta)
        if self.model.noise and values.sigma[0] < 1e-7 * self.model.noise.guess:
            name = quoted(show(self.request.formula.response))
            raise InputError(
                f"The groups' curves fit {name} exactly: no noise is left to learn from."
            )
        self.rule, error = GroupRule.of(self.model, values.take(slice(1))).settled(values, aim)
        self.cost = self.rule.cost
        return error

    def group_marginals(self, theta: Floats, groups: Ints) -> Floats:
        data, values = self.data, self.values(theta)
        constants = sum_by(data.linear.codes[0], data.constants)[groups]
        powers = np.outer(np.log(values.sigma), data.factors[0].weight[groups])
        return np.asarray(self.rule.log_marginals(values, groups) - powers + constants)

    def log_likelihood(self, theta: Floats) -> Floats:
        data, values = self.data, self.values(theta)

        def squares(part: slice) -> Floats:
            residuals = data.y - self.model.mean.at(data.linear, values.beta[part])[0][..., 0]
            return np.asarray(np.einsum("kr,kr,r->k", residuals, residuals, data.count * data.size))

        if self.pinned:
            found = np.concatenate(each(squares, chunks(len(theta), CHUNK / len(data.y))))
            found = -found / (2 * values.sigma**2)
        else:
            found = self.rule.log_marginals(values, np.arange(len(data.factors[0]))).sum(axis=1)
        return np.asarray(found - data.weight * np.log(values.sigma) + data.log_constant)

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta)

    def _answer(self, theta: Floats, asks: Sequence[Ask]) -> list[Answer]:
        values, mean = self.values(theta), self.model.mean
        if self.pinned or not any(ask.linear.z[0].any() for ask in asks):
            return [Answer(Exact(mean.at(ask.linear, values.beta)[0][..., 0])) for ask in asks]
        rows = [ask.linear for ask in asks]
        named = rank_integers(np.concatenate([own.codes[0] for own in rows]).clip(-1))[0]
        places = [np.searchsorted(named, own.codes[0].clip(-1)) for own in rows]
        count = 16 * int(np.clip(_POINTS / len(theta) / 16, 8, 1024))
        seed = zlib.crc32(theta.tobytes(), zlib.crc32(named.tobytes()))

        def batch(part: slice) -> list[Floats]:
            own, rng = values.take(part), np.random.default_rng([seed, part.start])
            effects, weights = self.rule.points(own, named, count, _WIDEN, rng)
            found = []
            for linear, place in zip(rows, places, strict=True):
                pieces = [
                    knots_of(
                        self._at(linear.take(some), own.beta, effects, place[some]),
                        weights,
                        place[some],
                    )
                    for some in chunks(len(place), 8 * CHUNK / (count * len(own.beta)))
                ]
                found.append(np.concatenate(pieces, axis=1))
            return found

        with np.errstate(all="ignore"):
            batches = each(batch, chunks(len(theta), 2 * CHUNK / (count * len(named))))
        answers = []
        for ask, parts in zip(asks, zip(*batches, strict=True), strict=True):
            conditional, shrinkage = Skewed(np.concatenate(parts), IDENTITY), None
            if ask.factor is not None:
                prior = np.square(ask.linear.z[0].T @ values.root).sum(axis=2)
                shrinkage = np.minimum(conditional.cumulants()[1] / (prior + 1e-300), 1)
            answers.append(Answer(conditional, shrinkage, moved=True))
        return answers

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
        example, kind = distinct(list(theta.T) or [np.zeros(len(theta))])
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
        named = rank_integers(np.concatenate([ask.linear.codes[0] for ask in asks]))[0]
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

    def alike(self, term: Term) -> tuple[Ints, Ints] | None:
        return self.data.same_covariates(0) if self.pinned else None

    def _centre_effects(self) -> Floats:
        """(q, J): their means at the central node."""
        groups, rng = np.arange(len(self.data.factors[0])), np.random.default_rng(0)
        effects, weights = self.rule.points(self.values(self.centre), groups, 64, 1.0, rng)
        return np.asarray(((effects * weights).sum(axis=3) / weights.sum(axis=2))[:, 0])

    def unpooled(self, factor: int) -> Alone:
        if self._alone is None:
            beta, _, (sigma,) = self.values(self.centre)
            sds = np.array([scale.guess for scale in self.scales])
            start: Floats = np.zeros((len(sds), len(self.data.factors[0])))
            if not self.pinned:
                start = self._centre_effects()
                sds = np.maximum(np.linalg.norm(self.values(self.centre).root[0], axis=1), sds / 10)
            self._alone = Alone(self.model, self.terms, beta, sigma, sds, start)
        return self._alone

    def raw(self, term: Term, theta: Floats) -> Floats:
        return self.unpooled(0).estimate(self.ask(term))[0]

    def complete(self) -> Model:
        return Nonlinear(self.model, whole=False)

    def notes(self, theta: Floats) -> list[str]:
        notes = few_groups_notes(self.data, [self.scales] * bool(self.terms), self.request.method)
        curve = self.request.formula.curve
        return [*notes, *(self._knee_notes(theta) if curve and curve.knee else ())]

    def _knee_notes(self, theta: Floats) -> list[str]:
        (term,) = (term for term in self.terms if term.name == "knee.Intercept")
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
