"""Weighted averages of predictions over a table, and what a predictor does to them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.polynomial.hermite_e import hermegauss
from scipy import sparse

from partialpool.analysis.asking import (
    enough_draws,
    shared_points,
    summarise_draws,
    summary_columns,
)
from partialpool.analysis.response import Transform
from partialpool.data.averaged import Cells, at_each_level
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.errors import InputError
from partialpool.inference.draws import joint_draws
from partialpool.inference.result import Result
from partialpool.model.base import Ask
from partialpool.numerics.arrays import Floats, Index
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import choice, probabilities

_MOST_DRAWS, _FEWEST_DRAWS = 20_000, 1_000
_SAMPLE, _FEWEST_FULL = 4_000, 200  # a long table gets few draws, and a sample of its rows many
_WORK, _HELD = 6e7, 2e7  # draws times rows; and draws times averages that are held at once
_FEW_ROWS = 500  # up to which each row is drawn itself
_NOISE = hermegauss(15)


def _unknowns(rows: Linear) -> tuple[Linear, sparse.csr_array]:
    """Each coefficient and each effect that the rows use; and the matrix that sums those up to eta."""
    bends = 0 if rows.bends is None else len(rows.bends)
    x = rows.with_bends(bends)
    used = np.flatnonzero(x.any(axis=1))

    def empty(examples: Index) -> Linear:
        some = rows.take(examples)
        return Linear(
            0 * some.x,
            tuple(0 * z for z in some.z),
            some.codes,
            bends=None if some.bends is None else 0 * some.bends,
        )

    unit = np.eye(len(x))[:, used]
    asked = [replace(empty(0 * used), x=unit[bends:], bends=unit[:bends] if bends else None)]
    blocks = [sparse.csr_array(x[used].T)]
    for f, (z, codes) in enumerate(zip(rows.z, rows.codes, strict=True)):
        examples, groups = distinct([codes])
        for t, column in enumerate(z):
            asked.append(empty(examples))
            asked[-1].z[f][t] = 1
            blocks.append(
                sparse.csr_array(
                    (column, groups, np.arange(len(groups) + 1)), (len(groups), len(examples))
                )
            )
    return Linear.concatenate(asked), sparse.hstack(blocks, format="csr")


def _means(
    result: Result,
    rows: Linear,
    theta: Floats,
    eta: Floats,
    transform: Transform | None,
    sigma: Sequence[Floats] = (),
) -> Floats:
    """(K, M). Through a transform it is y's mean over normal noise, and under any other its centre."""
    model, likelihood = result.model, result.model.likelihood
    noisy = transform and model.request.family == "normal" and not model.request.formula.size
    own = sigma or (model.own_at(theta, rows) if noisy or not likelihood.plain_mean else [])
    means = likelihood.mean(np.asarray(rows.size), eta, *own)
    if not transform or not noisy:
        return transform.value(means) if transform else means
    values = (w * transform.value(means + node * own[0]) for node, w in zip(*_NOISE, strict=True))
    return np.asarray(sum(values) / _NOISE[1].sum())


def _sums(
    result: Result,
    rows: Linear,
    shares: sparse.csc_array,
    points: Floats,
    transform: Transform | None,
) -> Floats:
    """(points, averages)"""
    model, found = result.model, np.empty((len(points), shares.shape[0]))
    if not model.has_curves:
        for some, (values,) in joint_draws(
            result, points, [Ask(rows, "response")], model.request.seed
        ):
            found[some] = values @ shares.T
        return found
    theta, offset = result.posterior.theta(points), rows.offset + np.zeros(len(rows))
    noises = [Ask(rows, "sigma")] * bool(transform and model.request.own_noise)
    if len(rows) <= _FEW_ROWS or rows.inputs is not None or noises:
        for some, (eta, *sigma) in joint_draws(
            result, points, [Ask(rows), *noises], model.request.seed
        ):
            found[some] = _means(result, rows, theta[some], eta, transform, sigma) @ shares.T
        return found
    asked, matrix = _unknowns(rows)
    straight = not transform and not model.likelihood.scale
    summed = shares @ matrix if straight else None
    for some, (values,) in joint_draws(result, points, [Ask(asked)], model.request.seed):
        if summed is not None:
            found[some] = values @ summed.T + shares @ offset
            continue
        drawn, own = np.ascontiguousarray(values.T), theta[some]

        def add_up(half: slice, drawn: Floats = drawn, own: Floats = own) -> Floats:
            total = np.zeros((shares.shape[0], len(own)))
            for part in chunks(half.stop - half.start, 8 * CHUNK / len(own)):
                part = slice(part.start + half.start, part.stop + half.start)
                eta = (matrix[part] @ drawn).T + offset[part]
                total += shares[:, part] @ _means(result, rows.take(part), own, eta, transform).T
            return total

        found[some] = np.transpose(sum(each(add_up, chunks(len(rows), len(rows) / 4 + 1))))
    return found


def _population_sums(
    result: Result, rows: Linear, shares: sparse.csc_array, points: Floats
) -> Floats:
    """In a conjugate family a group keeps its covariates, so a change moves the population's mean."""
    model, (examples, kinds) = result.model, distinct(list(rows.x))
    merged = shares @ sparse.csr_array((np.ones(len(kinds)), kinds, np.arange(len(kinds) + 1)))
    beta = model.report(result.posterior.theta(points))[: len(rows.x)].T
    parts = chunks(len(beta), 8 * CHUNK / len(examples))
    return np.vstack(
        each(lambda k: model.likelihood.link.value(beta[k] @ rows.x[:, examples]) @ merged.T, parts)
    )


def _extended(full: Floats, few: Floats, many: Floats) -> Floats:
    """More draws of the `full` sums (draws, levels, averages), from `many` of the sums over a sample.

    The full sums are regressed on those of the sample at the same `few` draws, and keep their residuals.
    """
    x, y = ((own - own.mean(axis=0)).transpose(2, 0, 1) for own in (few, full))
    slopes = np.linalg.pinv(x, 1e-9) @ y
    residuals = (y - x @ slopes)[:, np.arange(len(many)) % len(full)]
    found = (many - few.mean(axis=0)).transpose(2, 0, 1) @ slopes + residuals
    return np.asarray(found.transpose(1, 2, 0) + full.mean(axis=0))


def _draws(
    result: Result, cells: Cells, levels: Sequence[Linear], transform: Transform | None
) -> Iterator[Floats]:
    """(draws, levels, averages), for some of the averages at a time."""
    model, size = result.model, len(levels) * len(cells.shares)
    step = len(cells.shares) // max(_SAMPLE, 50 * len(cells.totals))
    step = step if step >= 8 and (model.has_curves or len(levels) == 1) else 1
    count = min(
        enough_draws(model, size // 20 + 1), max(_WORK * step / size, _FEWEST_DRAWS), _MOST_DRAWS
    )
    points = shared_points(result, int(count))
    for part in chunks(len(cells.totals), _HELD / (len(points) * len(levels))):
        own = slice(*np.searchsorted(cells.parts, [part.start, part.stop]))
        places = cells.parts[own] - part.start
        shares = sparse.csc_array((cells.shares[own], places, np.arange(len(places) + 1)))
        shares = sparse.block_diag([shares] * len(levels), format="csc")
        rows, shape = (
            Linear.concatenate([level.take(own) for level in levels]),
            (len(levels), places[-1] + 1),
        )
        if len(levels) > 1 and not model.has_curves:
            yield _population_sums(result, rows, shares, points).reshape(-1, *shape)
        elif step == 1:
            yield _sums(result, rows, shares, points, transform).reshape(-1, *shape)
        else:
            sampled = np.tile(np.random.default_rng(0).random(len(places)) < 1 / step, len(levels))
            both = sparse.vstack([shares, shares * sampled], format="csc")
            first = shared_points(result, int(np.clip(_WORK / size, _FEWEST_FULL, count)))
            full, few = (
                _sums(result, rows, both, first, transform).reshape(-1, 2, *shape).swapaxes(0, 1)
            )
            many = _sums(
                result, rows.take(np.flatnonzero(sampled)), shares[:, sampled], points, transform
            )
            yield _extended(
                full, few, np.random.default_rng(0).permutation(many).reshape(-1, *shape)
            )


def _labelled(labels: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    named = labels.rename(
        {name: f"{name} (by)" for name in labels.columns if name in table.columns}
    )
    return named.hstack(table) if named.width else table


def average(
    result: Result, cells: Cells, transform: Transform | None, level: float
) -> pl.DataFrame:
    wanted, draws = probabilities(level), _draws(result, cells, [cells.rows.linear], transform)
    summary = np.hstack([summarise_draws(some[:, 0], wanted) for some in draws])
    return _labelled(
        cells.labels, pl.DataFrame({**summary_columns(summary), "weight": cells.totals})
    )


def effect(
    result: Result, cells: Cells, column: str, kind: str, transform: Transform | None, level: float
) -> pl.DataFrame:
    compare = np.divide if choice("kind", kind, ("difference", "ratio")) == "ratio" else np.subtract
    wanted, levels, parts = (
        probabilities(level),
        at_each_level(result.model.data, cells.rows, column),
        [],
    )
    for some in _draws(result, cells, list(levels.values()), transform):
        base, others = some[:, :1].swapaxes(1, 2), some[:, 1:].swapaxes(1, 2)
        if kind == "ratio" and (base <= 0).mean(axis=0).max() > 0.01:
            raise InputError(
                "A ratio needs a base that is clearly above zero. Use kind='difference'."
            )
        greater = (np.sign(others - base).mean(axis=0).ravel() + 1) / 2
        parts.append(
            np.vstack(
                [summarise_draws(compare(others, base).reshape(len(some), -1), wanted), greater]
            )
        )
    (first, *names), summary = levels, np.hstack(parts)
    part, number = np.divmod(np.arange(summary.shape[1]), len(names))
    table = {
        "level": pl.Series(names).gather(number),
        "base": first,
        **summary_columns(summary),
        "p_greater": summary[-1],
    }
    return _labelled(
        cells.labels[part] if cells.labels.width else cells.labels, pl.DataFrame(table)
    )
