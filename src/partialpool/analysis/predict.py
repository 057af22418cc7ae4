"""Predictions for known groups, new groups and new observations."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr

from partialpool.analysis.asking import all_draws, summary_columns
from partialpool.analysis.new_counts import SCORES, summarise_counts
from partialpool.analysis.response import transform_for
from partialpool.data.new_rows import new_rows
from partialpool.data.reduced import Linear
from partialpool.errors import InputError, quoted
from partialpool.inference.draws import check_size, draw_points
from partialpool.inference.posterior import THINNING_SHARE
from partialpool.inference.probes import Probes, pick, unpicked
from partialpool.inference.result import Result
from partialpool.inference.tables import asker_for, summarise_asks
from partialpool.model.base import Ask
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import choice, probabilities


def _rows(result: Result, new: Any, target: str) -> tuple[Linear, bool]:
    observed = choice("target", target, ("mean", "observation")) == "observation"
    model, data = result.model, result.model.data
    rows = new_rows(data, new, model.request, observed)
    if not model.has_curves:
        codes, factor = rows.codes[0], data.factors[0]
        own = data.linear.x[:, factor.example[np.maximum(codes, 0)]]
        for row in np.flatnonzero((codes >= 0) & ~np.isclose(rows.x, own, 1e-9, 0).all(axis=0))[:1]:
            raise InputError(
                f"In row {row + 1:,}, {quoted(factor.labels[int(codes[row])])} has other covariates than it was fitted with. "
                "In this family they belong to the group: correct them, or give the row a new label."
            )
    return rows, observed


def draw_rows(
    result: Result, rows: Linear, observed: bool, points: Floats, rng: np.random.Generator
) -> Floats:
    """(points, M)"""
    likelihood = result.model.request.likelihood
    asks = [
        Ask(rows, "response"),
        *[Ask(rows, "sigma")] * (observed and not likelihood.counts),
    ]
    mean, *sigma = all_draws(result, points, asks)
    if observed:
        return likelihood.sample(mean, np.asarray(rows.size / (sigma[0] ** 2 if sigma else 1)), rng)
    return mean * rows.size if likelihood.offset_in_size else mean


def summarise_rows(result: Result, ask: Ask, wanted: tuple[float, ...]) -> Floats:
    """Exactly, on nodes thinned for these rows: new groups need more than the group table does."""
    posterior, nodes, rows = result.posterior, result.posterior.integral.nodes, ask.linear
    if not posterior.accuracy.draws:
        chosen, held_out = pick(
            len(rows), [*rows.x[:8], *(codes.astype(float) for codes in rows.codes)]
        )
        probed, others = (
            replace(ask, linear=rows.take(i)) for i in (chosen, unpicked(len(rows), chosen))
        )
        probes = Probes(posterior.model, posterior.theta, [probed], [held_out], [others])
        nodes = probes.thinned(
            nodes, len(rows), THINNING_SHARE * posterior.model.request.tolerance
        )[0]
    return summarise_asks(posterior, nodes, [asker_for(ask)], wanted)[0][:-1]


def predict(result: Result, new: Any, level: float, target: str, scale: str) -> pl.DataFrame:
    wanted, (rows, observed) = probabilities(level), _rows(result, new, target)
    request = result.model.request
    transform = transform_for(result.model, scale, "model")
    if not request.likelihood.counts:
        ask = Ask(rows, "observation" if observed else "response")
        if transform:
            summary = transform.summarise(lambda p: summarise_rows(result, ask, p)[2:], wanted)
        else:
            summary = summarise_rows(result, ask, wanted)
    elif observed:
        mean = summarise_rows(result, Ask(rows, "response"), tuple(ndtr(SCORES)))
        size = rows.size + np.zeros(len(rows))
        summary = np.hstack(
            each(
                lambda part: summarise_counts(
                    request.likelihood, size[part], mean[:, part], wanted
                ),
                chunks(len(rows), CHUNK / 32),
            )
        )
    else:
        summary = summarise_rows(result, Ask(rows, "response"), wanted)
        if request.likelihood.offset_in_size:
            summary *= rows.size  # an offset
    unseen = np.any([np.zeros(len(rows), dtype=bool), *(codes < 0 for codes in rows.codes)], axis=0)
    return pl.DataFrame({**summary_columns(summary), "new_group": unseen})


def predictive_draws(result: Result, new: Any, count: int, target: str, scale: str) -> pl.DataFrame:
    (rows, observed), seed = _rows(result, new, target), result.model.request.seed
    check_size(count, len(rows))
    values = draw_rows(
        result, rows, observed, draw_points(result, count, seed), np.random.default_rng(seed)
    )
    if transform := transform_for(result.model, scale, "model"):
        values = transform.value(values)
    return pl.DataFrame(values, schema=[f"row {i + 1}" for i in range(len(rows))], orient="row")
