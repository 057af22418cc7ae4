"""Joint draws of weighted averages of the rows' means, at each of a predictor's levels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl
from scipy import sparse

from partialpool.analysis.question.drawing import (
    enough_draws,
    shared_points,
)
from partialpool.analysis.question.held import Level
from partialpool.analysis.question.population import (
    MOST_DRAWS,
    population_averages,
    population_for,
    sums_of_coefficients,
)
from partialpool.analysis.question.quantity import means_from
from partialpool.analysis.question.rows import QuestionRows
from partialpool.analysis.question.scale import Transform
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.errors import InputError, listing
from partialpool.inference.draws import joint_draws
from partialpool.inference.result import Result
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Index, Ints, sum_by
from partialpool.numerics.work import CHUNK, chunks, each

_FEWEST_DRAWS = 1_000
# A long table gets few draws, and a sample of its rows gets many.
_SAMPLE = 4_000  # rows
_FEWEST_FULL = 200  # draws of the whole table
_LEAST_SAMPLED = 50  # rows of each average
_WORK = 6e7  # draws times rows
_HELD = 2e7  # draws times averages that are held at once
_FEW_ROWS = 500  # up to which each row is drawn itself


@dataclass(frozen=True)
class Strata:
    """Rows, sorted into the averages that they count in."""

    rows: QuestionRows  # in the order of their averages. The weights add up to 1 in each
    stratum: Ints  # which average each row belongs to
    labels: pl.DataFrame  # the columns of `by`, with a row for each average
    totals: Floats  # each average's weight

    @classmethod
    def of(cls, rows: QuestionRows, by: Sequence[str]) -> "Strata":
        columns = {name: rows.column(name) for name in by}
        first, stratum = distinct([codes for _, codes in columns.values()] or [np.zeros(len(rows))])
        labels = pl.DataFrame(
            {n: levels.gather(codes[first]) for n, (levels, codes) in columns.items()}
        )
        totals = sum_by(stratum, rows.weights)
        for empty in np.flatnonzero(totals <= 0)[:1]:
            where = f" of {listing(labels.row(int(empty)))}" if by else ""
            raise InputError(f"The weights{where} are all zero, so there is no average.")
        shares = replace(rows, weights=rows.weights / totals[stratum], labels={})
        return cls(*shares.merged(stratum), labels, totals)

    @property
    def unseen_shares(self) -> Floats:
        """Of each average's weight, in rows with a group that the fit never saw."""
        return sum_by(self.stratum, self.rows.weights * self.rows.in_unseen_group).clip(0, 1)


def _at_levels(rows: QuestionRows, levels: Sequence[Level]) -> Linear:
    """L * M rows, level by level."""
    return Linear.concatenate([level(rows).linear() for level in levels])


def _unknowns(rows: QuestionRows) -> tuple[Linear, list[Ints]]:
    """Each coefficient, and each effect that the rows use.

    For each varying term, it also gives the place among those of each row's own effect.
    """
    data = rows.data
    count = len(data.design.penalised) + len(data.linear.x)

    def empty(examples: Ints) -> Linear:
        codes = tuple(factor_codes[examples] for factor_codes in rows.codes)
        return replace(sums_of_coefficients(data, np.zeros((count, len(examples)))), codes=codes)

    places: list[Ints] = []
    asked = [sums_of_coefficients(data, np.eye(count))]
    for f, (z, codes) in enumerate(zip(data.linear.z, rows.codes, strict=True)):
        examples, groups = distinct([codes])
        for t in range(len(z)):
            places.append((groups + sum(map(len, asked))).astype(np.int32))
            asked.append(empty(examples))
            asked[-1].z[f][t] = 1
    return Linear.concatenate(asked), places


def _loadings(rows: Linear, places: Sequence[Ints], unknowns: int) -> sparse.csr_array:
    """(M, unknowns): what sums them up to eta."""
    x = rows.with_penalised(0 if rows.penalised is None else len(rows.penalised))
    values = np.vstack([x, *rows.z]).T
    columns = np.vstack([np.indices(x.shape, np.int32)[0], *places]).T
    starts = np.arange(len(rows) + 1, dtype=np.int32) * values.shape[1]
    matrix = sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(rows), unknowns))
    matrix.eliminate_zeros()
    return matrix


def _gathered(result: Result, asked: Linear, points: Floats) -> Iterator[tuple[Ints, Floats]]:
    """Which of the points, and draws (M, K) at them: as many at a time as can be held."""
    every = np.arange(len(points))
    held = []
    done = 0
    for batch, (values,) in joint_draws(result, points, [Ask(asked)], result.engine.request.seed):
        held.append((every[batch], values))
        done += len(values)
        if done == len(points) or len(held) * values.size > _HELD:
            which, drawn = (np.concatenate(pieces) for pieces in zip(*held, strict=True))
            held.clear()
            yield which, np.ascontiguousarray(drawn.T)


def _summed(values: Floats, shares: sparse.csc_array) -> Floats:
    """(K, levels, averages), from each row's values (K, levels * M)."""
    sums = values.reshape(-1, shares.shape[1]) @ shares.T
    return np.asarray(sums.reshape(len(values), -1, shares.shape[0]))


def _row_by_row(
    result: Result, rows: Linear, points: Floats, transform: Transform | None
) -> Iterator[tuple[Index, Floats]]:
    """Which of the points, and draws (K, M) of each row's mean."""
    engine = result.engine
    theta = result.posterior.theta(points)
    noises = [Ask(rows, "sigma")] if transform and engine.request.own_noise else []
    asks = [Ask(rows), *noises] if not engine.model.conjugate else [Ask(rows, "response")]
    for batch, (values, *sigma) in joint_draws(result, points, asks, engine.request.seed):
        if not engine.model.conjugate:
            values = means_from(engine, rows, theta[batch], values, transform, sigma)
        yield batch, values


def _reach(shares: sparse.csc_array) -> slice:
    """The averages that these rows count in."""
    return slice(shares.indices.min(), shares.indices.max() + 1)


def _sums(
    result: Result,
    rows: QuestionRows,
    levels: Sequence[Level],
    shares: sparse.csc_array,
    points: Floats,
    transform: Transform | None,
) -> Floats:
    """(points, levels, averages), under the `shares` (averages, M)."""
    engine = result.engine
    formula = result.request.formula
    averages = np.zeros((len(points), len(levels), shares.shape[0]))
    plain_sums = not engine.model.conjugate and not (formula.processes or formula.curve)
    noisy = transform and engine.request.own_noise
    if not plain_sums or noisy or len(rows) * len(levels) <= _FEW_ROWS:
        for batch, values in _row_by_row(result, _at_levels(rows, levels), points, transform):
            averages[batch] = _summed(values, shares)
        return averages
    theta = result.posterior.theta(points)
    asked, places = _unknowns(rows)

    def add_up(drawn_theta: Floats, drawn: Floats, block: slice) -> tuple[slice, Floats]:
        block_rows = rows.take(block)
        weights = shares[:, block]
        reach = _reach(weights)
        weights = weights[reach]
        offset = block_rows.offset
        totals = np.zeros((len(levels), weights.shape[0], len(drawn_theta)))
        for total, level in zip(totals, levels, strict=True):
            linear = level(block_rows).linear()
            matrix = _loadings(linear, [term[block] for term in places], len(asked))
            if not transform and not engine.likelihood.scale:  # the mean is eta itself
                total += (weights @ matrix) @ drawn + (weights @ offset)[:, None]
                continue
            for chunk in chunks(len(linear), 8 * CHUNK / len(drawn_theta)):
                eta = matrix[chunk] @ drawn
                counted = weights[:, chunk]
                if offset.any():
                    eta += offset[chunk, None]
                means = means_from(engine, linear.take(chunk), drawn_theta, eta.T, transform)
                reached = _reach(counted)
                total[reached] += counted[reached] @ means.T
        return reach, totals.transpose(2, 0, 1)

    blocks = chunks(len(rows), min(16 * CHUNK / (len(engine.data.columns) + 16), len(rows) / 4 + 1))
    for which, drawn in _gathered(result, asked, points):
        for reach, sums in each(partial(add_up, theta[which], drawn), blocks):
            averages[which, :, reach] += sums
    return averages


def _extended(full: Floats, few: Floats, many: Floats, rng: np.random.Generator) -> Floats:
    """More draws of the `full` sums (draws, levels, averages), from `many` of the sums over a sample.

    The full sums are regressed on those of the sample at the same `few` draws. What that leaves is
    a sum over very many rows, so it is drawn as normal, with the residuals' covariance.
    """
    x, y = ((sums - sums.mean(axis=0)).transpose(2, 0, 1) for sums in (few, full))
    slopes = np.linalg.pinv(x, 1e-9) @ y
    root = np.linalg.qr(y - x @ slopes)[1] / max(len(full) - 1 - x.shape[2], 1) ** 0.5
    predicted = (many - few.mean(axis=0)).transpose(2, 0, 1) @ slopes
    predicted += rng.standard_normal((len(many), root.shape[1])) @ root
    return np.asarray(predicted.transpose(1, 2, 0) + full.mean(axis=0))


def _shares(weights: Floats, places: Ints) -> sparse.csc_array:
    """(averages * S, M), from each row's `weights` (M, S) in the S sums of its own average."""
    sums = weights.shape[1]
    rows = (sums * places[:, None] + np.arange(sums)).ravel()
    return sparse.csc_array((weights.ravel(), rows, sums * np.arange(len(places) + 1)))


def _with_sample(
    weights: Floats, places: Ints, step: int, rng: np.random.Generator
) -> tuple[sparse.csc_array, Ints]:
    """Shares that give each average and then its estimate from a sample; and the sampled rows.

    The rows of a small average, and any that weigh much, are always in the sample.
    """
    share_of_average = weights / (sum_by(places, weights)[places] + 1e-300)
    chances = np.clip(_LEAST_SAMPLED * share_of_average, 1 / step, 1)
    sampled = rng.random(len(weights)) < chances
    sampled[0] = True  # so that it is never empty
    both = np.column_stack([weights, weights * sampled / chances])
    return _shares(both, places), np.flatnonzero(sampled)


def draw_averages(
    result: Result, strata: Strata, levels: Sequence[Level], transform: Transform | None
) -> Iterator[Floats]:
    """(draws, levels, averages), for some of the averages at a time."""
    if strata.rows.groups != "own":
        population = population_for(result, strata.stratum, len(levels), transform)
        yield from population_averages(population, strata.rows, strata.stratum, levels, transform)
        return
    engine = result.engine
    size = len(levels) * len(strata.rows)
    # One row in `step` is sampled.
    step = len(strata.rows) // max(_SAMPLE, _LEAST_SAMPLED * len(strata.totals))
    step = step if step >= 8 else 1
    count = min(
        enough_draws(engine, size // 20 + 1), max(_WORK * step / size, _FEWEST_DRAWS), MOST_DRAWS
    )
    points = shared_points(result, int(count))
    rng = np.random.default_rng(engine.request.seed)
    for chunk in chunks(len(strata.totals), _HELD / (len(points) * len(levels))):
        span = slice(*np.searchsorted(strata.stratum, [chunk.start, chunk.stop]))
        rows = strata.rows.take(span)
        places = strata.stratum[span] - chunk.start
        if step > 1:
            twice, sampled = _with_sample(rows.weights, places, step, rng)
            first = shared_points(result, int(np.clip(_WORK / size, _FEWEST_FULL, count)))
            both = _sums(result, rows, levels, twice, first, transform)
            sample = rows.take(sampled)
            shares = twice[:, sampled][1::2]
            many = _sums(result, sample, levels, shares, points, transform)
            yield _extended(both[..., ::2], both[..., 1::2], many, rng)
            continue
        shares = _shares(rows.weights[:, None], places)
        yield _sums(result, rows, levels, shares, points, transform)
