"""Predictions for known groups, new groups and new observations."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr

from partialpool.analysis.question.drawing import all_draws, summary_columns
from partialpool.analysis.question.new_counts import SCORES, summarise_counts
from partialpool.analysis.question.scale import transform_for
from partialpool.data.new_rows import new_rows
from partialpool.data.reduced import Linear
from partialpool.errors import InputError, quoted
from partialpool.inference.draws import check_size, draw_points
from partialpool.inference.posterior import THINNING_SHARE
from partialpool.inference.probes import Probes, pick, unpicked
from partialpool.inference.result import Result
from partialpool.inference.tables import asker_for, summarise_asks
from partialpool.model.base import Ask
from partialpool.model.count_data import counts_of
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import choice, probabilities


def _rows(result: Result, new: Any, target: str) -> tuple[Linear, bool]:
    model, data = result.model, result.model.data
    if target == "probability" and not data.likelihood.ordered:
        raise InputError(
            "target='probability' is for the levels of an ordinal response. Use 'mean' or 'observation'."
        )
    targets = ["mean", "observation", *["probability"] * data.likelihood.ordered]
    observed = choice("target", target, targets) == "observation"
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


def _ask_mean(result: Result, new: Any, rows: Linear) -> tuple[Ask, Floats | float]:
    """And its factor, which is the offset of a count of events."""
    data = result.model.data
    factor = rows.size if data.likelihood.offset_in_size else 1.0
    if data.design.formula.size and data.likelihood.size_matters:
        rows = new_rows(data, new, result.model.request, sized=True)
    return Ask(rows, "response"), factor


def draw_arguments(result: Result, rows: Linear, points: Floats) -> tuple[Floats, list[Floats]]:
    """Each row's eta (points, M), and the family's own parameters."""
    model = result.model
    if not model.has_curves:
        return model.likelihood.link.working(
            *all_draws(result, points, [Ask(rows, "response")])
        ), []
    if model.request.own_noise:
        eta, sigma = all_draws(result, points, [Ask(rows), Ask(rows, "sigma")])
        return eta, [sigma]
    (eta,) = all_draws(result, points, [Ask(rows)])
    return eta, model.own_at(result.posterior.theta(points), rows)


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
        if posterior.accuracy.ess:  # then a model's sketch was too poor to integrate by
            probes.given = posterior.model.given
        nodes = probes.thinned(
            nodes, len(rows), THINNING_SHARE * posterior.model.request.tolerance
        )[0]
    return summarise_asks(posterior, nodes, [asker_for(ask)], wanted)[0][:-1]


def _new_counts(result: Result, rows: Linear, wanted: tuple[float, ...]) -> Floats:
    mean = summarise_rows(result, Ask(rows, "response"), tuple(ndtr(SCORES)))
    likelihood, size = counts_of(result.model.data), rows.size + np.zeros(len(rows))
    parts = chunks(len(rows), CHUNK / 32)
    return np.hstack(
        each(lambda i: summarise_counts(likelihood, size[i], mean[:, i], wanted), parts)
    )


def new_observations(result: Result, rows: Linear, wanted: tuple[float, ...]) -> Floats:
    ask, likelihood = Ask(rows, "response"), result.model.likelihood
    if result.model.data.merging == "squares" or result.request.formula.curve:
        return summarise_rows(result, Ask(rows, "observation"), wanted)
    if likelihood.counts and not likelihood.own:
        return _new_counts(result, rows, wanted)
    from partialpool.analysis.question.new_values import new_values  # compiled, so only when needed

    return new_values(result, rows, summarise_rows(result, ask, (0.5,))[:2], wanted)


def predict(result: Result, new: Any, level: float, target: str, scale: str) -> pl.DataFrame:
    wanted, (rows, observed) = probabilities(level), _rows(result, new, target)
    unseen = np.any([np.zeros(len(rows), dtype=bool), *(codes < 0 for codes in rows.codes)], axis=0)
    transform = transform_for(result.model, scale, "model")
    if target == "probability":
        from partialpool.analysis.question.new_values import level_chances

        levels = result.model.data.design.coding.levels
        row, number = np.divmod(np.arange(len(rows) * len(levels)), len(levels))
        names = {"row": row + 1, "level": pl.Series(levels).gather(number)}
        chances = summary_columns(level_chances(result, rows, wanted))
        return pl.DataFrame({**names, **chances, "new_group": unseen[row]})

    def summarise(shares: tuple[float, ...]) -> Floats:
        if observed:
            return new_observations(result, rows, shares)
        ask, factor = _ask_mean(result, new, rows)
        return summarise_rows(result, ask, shares) * factor

    summary = (
        transform.summarise(lambda p: summarise(p)[2:], wanted) if transform else summarise(wanted)
    )
    return pl.DataFrame({**summary_columns(summary), "new_group": unseen})


def predictive_draws(result: Result, new: Any, count: int, target: str, scale: str) -> pl.DataFrame:
    (rows, observed), seed = _rows(result, new, target), result.model.request.seed
    if target == "probability":
        raise InputError(
            "Draws are of target='mean' or 'observation'. Count the levels among the second."
        )
    check_size(count, len(rows))
    points, likelihood = draw_points(result, count, seed), result.model.likelihood
    if observed:
        eta, own = draw_arguments(result, rows, points)
        drawn = likelihood.sample(np.random.default_rng(seed), np.asarray(rows.size), eta, *own)
        values = likelihood.scores(drawn)
    else:
        ask, factor = _ask_mean(result, new, rows)
        values = all_draws(result, points, [ask])[0] * factor
    if transform := transform_for(result.model, scale, "model"):
        values = transform.value(values)
    return pl.DataFrame(values, schema=[f"row {i + 1}" for i in range(len(rows))], orient="row")
