"""Draws of rows' means in a typical group, or averaged over the population of groups.

No group's own effect enters them, so they need only draws of the coefficients and hyperparameters.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from partialpool.analysis.question.drawing import all_draws, draws_for_tolerance
from partialpool.analysis.question.held import Level
from partialpool.analysis.question.quantity import means_from
from partialpool.analysis.question.rows import QuestionRows
from partialpool.analysis.question.scale import Transform
from partialpool.analysis.question.spread import rules_for, spreading_terms, term_variances
from partialpool.data.reduced import Linear, Reduced
from partialpool.engines.base import Engine
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.errors import InputError
from partialpool.inference.draws import draw_points
from partialpool.inference.result import Result
from partialpool.integrate.importance.base_points import even_normals
from partialpool.model.curve import CurveModel
from partialpool.model.values import Ask
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Index, Ints, sum_by, triangular_root
from partialpool.numerics.links import LOG
from partialpool.numerics.work import CHUNK, chunks, each

# From rows, draws of theta (K, D) and of the rows' etas (K, M), to the values (K, M) that are wanted.
Quantity: TypeAlias = Callable[[Linear, Floats, Floats], Floats]

MOST_DRAWS = 20_000
_MOST_NEEDED = 100_000  # under a fine tolerance
_WORK = 1e6  # draws times rows times levels, beyond which the draws are only as many as are needed
_SAMPLE = 200  # rows of each average at every draw, at first
_SAMPLE_ERROR = 0.04  # in posterior SDs, of a draw that is made from a sample
_FULL_DRAWS = 8  # of all the rows
_HELD = 2e7  # draws times averages that are held at once
_PAIRS_OF_GROUPS = 16  # over which a nonlinear mean is averaged at each draw


def sums_of_coefficients(data: Reduced, loadings: Floats) -> Linear:
    """With these loadings (b + p, M), and no effects."""
    penalised = len(data.design.penalised)
    count = loadings.shape[1]
    return Linear(
        x=loadings[penalised:],
        z=tuple(np.zeros((len(z), count)) for z in data.linear.z),
        codes=(np.zeros(count, np.int64),) * len(data.linear.z),
        penalised=loadings[:penalised] if penalised else None,
    )


def column_moments(data: Reduced) -> tuple[Floats, Floats]:
    """Of the penalised and fixed columns over the user's rows: their means, and an upper root of their covariance."""
    x = data.linear.with_penalised(len(data.design.penalised))
    means = x @ (data.one * data.row_weights)
    return means, triangular_root((x - np.outer(means, data.one)) * np.sqrt(data.row_weights))


def _coefficients(result: Result, points: Floats, seed: int | None) -> Floats:
    engine = result.engine
    data = engine.data
    if not (count := len(data.design.penalised) + len(data.linear.x)):
        return np.zeros((len(points), 0))
    if isinstance(engine, Uncollapsed):
        return engine.coefficients.report(engine.gamma(result.posterior.theta(points))).T
    if engine.model.conjugate:  # by NUTS
        return engine.report(result.posterior.theta(points))[:count].T
    ask = Ask(sums_of_coefficients(data, np.eye(count)))
    (coefficients,) = all_draws(result, points, [ask], seed)
    if result.posterior.plugin and seed is None:  # A summary then has the estimates themselves.
        coefficients += engine.coefficients_at(result.posterior.centre) - coefficients.mean(axis=0)
    return coefficients


def summary_points(result: Result, values: int) -> Floats:
    """Enough draws of the hyperparameters, or more where so few `values` make that quick."""
    effort = result.engine.effort
    quick = min(_WORK / values, MOST_DRAWS)
    if not effort.draw_nodes and not result.posterior.plugin:
        quick = min(quick, costs.BRIEF / effort.node)
    count = max(quick, min(draws_for_tolerance(result.engine), _MOST_NEEDED))
    return draw_points(result, int(count), result.request.seed)


def is_straight(engine: Engine, transform: Transform | None) -> bool:
    """Whether a row's mean is a plain sum, so that a typical group has the average of all."""
    return not (transform or engine.likelihood.scale or engine.request.formula.curve)


def is_wild(engine: Engine, groups: str, transform: Transform | None) -> bool:
    """Whether a mean may grow as exp(sd^2 / 2), so that a far tail can decide its moments."""
    unbounded = bool(transform) or engine.likelihood.mean_link == LOG
    return groups == "average" and unbounded and bool(spreading_terms(engine))


def refuse_groups(engine: Engine, groups: str, transform: Transform | None, noisy: bool) -> None:
    """Where the population has no such mean. A `noisy` question is about new observations."""
    if groups == "own":
        return
    straight = is_straight(engine, transform)
    if engine.request.own_noise and (not straight or (noisy and groups == "typical")):
        raise InputError(
            f"With noise='per-group' this depends on each group's sigma, so groups={groups!r} can't be "
            "had. Use groups='own', with a new label for a new group."
        )
    integrates_t = groups == "average" and engine.request.effects_df and not (straight or noisy)
    if integrates_t and (is_wild(engine, groups, transform) or len(spreading_terms(engine)) > 1):
        raise InputError(
            "Student-t effects can be averaged over only in a proportion or rating with one group "
            "term; on a log scale their average is infinite. Use groups='typical'."
        )


@dataclass(frozen=True)
class Population:
    """K joint draws of all but the groups' effects."""

    engine: Engine
    theta: Floats
    coefficients: Floats  # (K, b + p): the splines' penalised ones, and then the fixed ones

    @classmethod
    def of(cls, result: Result, points: Floats, seed: int | None = None) -> "Population":
        theta = result.posterior.theta(points)
        return cls(result.engine, theta, _coefficients(result, points, seed))

    @classmethod
    def to_summarise(cls, result: Result, values: int) -> "Population":
        return cls.of(result, summary_points(result, values))

    def take(self, draws: Index) -> "Population":
        return Population(self.engine, self.theta[draws], self.coefficients[draws])

    def etas(self, typical: Linear, effects: Floats | None = None) -> Floats:
        """(K, M). A nonlinear mean may get `effects` (q, K) that all the rows share."""
        model = self.engine.model
        if isinstance(model, CurveModel):
            assert isinstance(self.engine, Uncollapsed)
            shared = None if effects is None else effects[:, :, None, None]
            return model.mean.at(typical, self.engine.gamma(self.theta), shared)[0][..., 0]
        x = typical.with_penalised(len(model.data.design.penalised))
        return np.asarray(self.coefficients @ x + typical.offset)

    def values(self, rows: QuestionRows, quantity: Quantity) -> Floats:
        """(K, M): in a typical group or averaged over the groups, as the rows say."""
        typical = rows.linear()
        new_rows = None
        if rows.groups == "average" and spreading_terms(self.engine):
            new_rows = rows.in_new_groups(np.zeros(len(rows), np.int64)).linear()

        def of_draws(draws: slice) -> Floats:
            some = self.take(draws)
            if new_rows is None:
                return quantity(typical, some.theta, some.etas(typical))
            if isinstance(self.engine.model, CurveModel):
                return some._over_curves(new_rows, quantity, draws.start)
            return some._over_normals(typical, new_rows, quantity)

        return np.vstack(each(of_draws, chunks(len(self.theta), 2 * CHUNK / len(rows))))

    def _over_normals(self, typical: Linear, new_rows: Linear, quantity: Quantity) -> Floats:
        """All the terms together add one normal to each row's eta."""
        engine = self.engine
        by_term = (
            term_variances(engine, t, self.theta, new_rows) for t in engine.model.terms.varying
        )
        sds = np.sqrt(sum(by_term))
        etas = self.etas(typical)
        averages: Floats = np.empty(etas.shape)
        for draws, scores, weights in rules_for(engine, sds):
            at_eta = partial(quantity, typical, self.theta[draws])
            centres = etas[draws]
            spreads = sds[draws]
            averages[draws] = sum(
                weight * at_eta(centres + score * spreads)
                for score, weight in zip(scores, weights, strict=True)
            )
        return averages

    def _over_curves(self, new_rows: Linear, quantity: Quantity, first_draw: int) -> Floats:
        """Each draw has mirrored pairs of groups of its own, so their slight error is noise and no bias."""
        terms = self.engine.model.terms
        (term,) = terms.varying
        root = term.root(terms.values(term, self.engine.of_model(self.theta)))
        start, stop = _PAIRS_OF_GROUPS * np.array([first_draw, first_draw + len(root)])
        scores = even_normals(root.shape[1], start, stop).reshape(-1, len(root), _PAIRS_OF_GROUPS)
        effects = np.einsum("kab,bkn->nak", root, scores)
        values = (
            quantity(new_rows, self.theta, self.etas(new_rows, u)) for u in (*effects, *-effects)
        )
        return np.asarray(sum(values) / (2 * _PAIRS_OF_GROUPS))

    def averages(
        self, rows: QuestionRows, places: Ints, levels: Sequence[Level], transform: Transform | None
    ) -> Floats:
        """(K, levels, averages) of the rows' means, by their weights. `places` has each row's average, in order."""
        engine = self.engine
        totals: Floats = np.zeros((len(self.theta), len(levels), places[-1] + 1))
        straight = is_straight(engine, transform)
        mean = partial(means_from, engine, transform=transform)
        for block in chunks(len(rows), 4 * CHUNK if straight else 64 * CHUNK / len(self.theta)):
            block_rows = rows.take(block)
            reached, starts = np.unique(places[block], return_index=True)

            def summed(
                values: Floats, weights: Floats = block_rows.weights, starts: Ints = starts
            ) -> Floats:
                return np.asarray(np.add.reduceat(values * weights, starts, axis=-1))

            for number, level in enumerate(levels):
                if straight:
                    linear = level(block_rows).linear()
                    x = linear.with_penalised(len(engine.data.design.penalised))
                    sums: Floats = self.coefficients @ summed(x) + summed(np.asarray(linear.offset))
                else:
                    sums = summed(self.values(level(block_rows), mean))
                totals[:, number, reached] += sums
        return totals


def _sample(rows: QuestionRows, places: Ints, size: int) -> tuple[QuestionRows, Ints]:
    """Each longer average gives way to `size` of its rows: one at random from each equal share of its weight."""
    is_long = np.bincount(places) > size
    # Each average's weights add up to 1, so average a lies between a and a + 1 in their running sum.
    offsets = np.random.default_rng(size).uniform(0.001, 0.999, (is_long.sum(), size))
    marks = np.flatnonzero(is_long)[:, None] + (np.arange(size) + offsets) / size
    chosen = np.searchsorted(rows.weights.cumsum(), marks.ravel())
    of_sample = sum_by(chosen, np.full(len(chosen), 1 / size), len(rows))
    weights = np.where(is_long[places], of_sample, rows.weights)
    kept = np.flatnonzero(weights)
    return replace(rows, weights=weights).take(kept), places[kept]


def _spreads(averages: Floats) -> Floats:
    """Over the draws: of each average, and of its difference from that at the first level."""
    return np.vstack([averages.std(axis=0), (averages - averages[:, :1]).std(axis=0)])


@np.errstate(all="ignore")
def _from_a_sample(
    population: Population,
    rows: QuestionRows,
    places: Ints,
    levels: Sequence[Level],
    transform: Transform | None,
) -> Floats:
    """As `population.averages`. A few draws take all the rows, and the others a sample of them.

    The sample's error is nearly the same at all draws, on a scale without bounds, and is taken out.
    The sample grows until what is left of it is slight.
    """
    link = transform or population.engine.likelihood.mean_link
    few = population.take(slice(_FULL_DRAWS))
    in_full = link.working(few.averages(rows, places, levels, transform))
    size = _SAMPLE
    while True:
        sample = _sample(rows, places, size)
        error = in_full - link.working(few.averages(*sample, levels, transform))
        error = np.nan_to_num(error, posinf=0, neginf=0)
        if not (_spreads(error) > _SAMPLE_ERROR * _spreads(in_full) + 1e-9).any():
            averages = population.averages(*sample, levels, transform)
            return link.value(link.working(averages) + error.mean(axis=0))
        size *= 3


def population_for(
    result: Result, places: Ints, levels: int, transform: Transform | None
) -> Population:
    """With as many draws as suit the averages that `places` sorts some rows into."""
    lengths = np.bincount(places)
    straight = is_straight(result.engine, transform)
    evaluated = len(lengths) if straight else int(lengths.clip(0, _SAMPLE).sum())
    return Population.to_summarise(result, levels * evaluated)


def population_averages(
    population: Population,
    rows: QuestionRows,
    places: Ints,
    levels: Sequence[Level],
    transform: Transform | None,
) -> Iterator[Floats]:
    """(draws, levels, averages), for some of the averages at a time."""
    straight = is_straight(population.engine, transform)
    lengths = np.bincount(places)
    count = len(population.theta)
    for chunk in chunks(len(lengths), _HELD / (count * len(levels))):
        span = slice(*np.searchsorted(places, [chunk.start, chunk.stop]))
        whole = rows.take(span), places[span] - chunk.start
        if straight or lengths[chunk].max() <= _SAMPLE:
            yield population.averages(*whole, levels, transform)
        else:
            yield _from_a_sample(population, *whole, levels, transform)
