"""Summaries of a posterior, computed on demand and in chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from scipy.special import ndtri

from partialpool.engines.base import Answer, Engine
from partialpool.engines.no_pooling import unpooled_estimates
from partialpool.inference import mixture
from partialpool.inference.posterior import QUANTILE_SHARE, Posterior
from partialpool.inference.probes import bounds_of, existing, moment_bounds
from partialpool.integrate.target import Nodes
from partialpool.model.base import Model
from partialpool.model.values import Ask, GroupValue, is_off_zero, taken_at
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.distributions import Exact
from partialpool.numerics.work import CHUNK, chunks, each

SUMMARY = ("mean", "sd", "lower", "median", "upper")

# How many values there are, and a function that makes the ask for a chunk of them.
Asker = tuple[int, Callable[[slice], Ask]]


def asker_for(ask: Ask) -> Asker:
    return len(ask.linear), lambda chunk: replace(ask, linear=ask.linear.take(chunk))


def mark_missing_moments(summary: Floats, bounds: Floats, positive: bool) -> None:
    """In place, on (2 + P, M). A mean that is missing is infinite for a scale, else undefined."""
    moments = existing(bounds)
    summary[0, moments < 1] = np.inf if positive else np.nan
    summary[1, moments < 2] = np.inf


def over_asks(
    posterior: Posterior,
    nodes: Nodes,
    askers: Sequence[Asker],
    finish: Callable[[Ask, Answer], Floats],
    only_moments: bool = False,
) -> list[Floats]:
    """`finish` on every value, as (rows, M) for each asker.

    Sharp conditionals are smoothed first, unless `only_moments` are wanted.
    """
    engine = posterior.engine
    given = engine.given(posterior.theta(nodes.points))

    def answers_to(asks: Sequence[Ask]) -> list[Answer]:
        answers = given(asks)
        if only_moments or len(nodes) <= 1:
            return answers
        for i, answer in enumerate(answers):
            if answer.moved:
                from partialpool.inference.sharp import smoothed  # compiled, so only when needed

                answers[i] = smoothed(engine, posterior.integral, nodes, asks[i], answer)
        return answers

    if engine.effort.solves_each_ask:
        asks = [ask_for(slice(0, total)) for total, ask_for in askers]
        return each(lambda pair: finish(*pair), list(zip(asks, answers_to(asks), strict=True)))
    # Askers of one length are a factor's values, which share work if they are asked together.
    by_length: dict[int, list[int]] = {}
    for i, (total, _) in enumerate(askers):
        by_length.setdefault(total, []).append(i)
    size = 2 * CHUNK / (len(nodes) * engine.numbers_per_value)
    # Each chunk repeats the work that a node takes first, which is worth some more memory to spare.
    size = float(np.clip(engine.effort.node_values, size, 16 * size))
    size = min(size, 8 * CHUNK / max(engine.effort.points, 1))
    tasks = [
        (together, chunk)
        for total, together in by_length.items()
        for chunk in chunks(total, size / len(together))
    ]
    results: dict[int, Floats] = {}

    def run(task: tuple[list[int], slice]) -> None:
        together, chunk = task
        asks = [askers[i][1](chunk) for i in together]
        for i, ask, answer in zip(together, asks, answers_to(asks), strict=True):
            rows = finish(ask, answer)
            results.setdefault(i, np.empty((len(rows), askers[i][0])))[:, chunk] = rows

    each(run, tasks, threads=len(tasks) > len(by_length))
    return [results[i] for i in range(len(askers))]


def summarise_asks(
    posterior: Posterior, nodes: Nodes, askers: Sequence[Asker], probabilities: Sequence[float]
) -> list[Floats]:
    """(3 + P, M) for each asker: mean, SD, quantiles and shrinkage."""
    engine = posterior.engine
    weights = nodes.weights
    tolerance = QUANTILE_SHARE * engine.request.tolerance.finest

    def finish(ask: Ask, answer: Answer) -> Floats:
        if posterior.accuracy.draws:  # each node is a draw of NUTS, which has all the values
            values = answer.conditional.moments()[0]
            summary = posterior.integral.density.summarise(lambda _: values.T, probabilities).T
        elif isinstance(answer.conditional, Exact) and len(posterior.integral.nodes) > 1:
            summary = _pinned_summary(posterior, ask, probabilities)
        else:
            summary = mixture.summarise(answer.conditional, weights, probabilities, tolerance)
        bounds = bounds_of(answer, weights) + np.zeros(len(ask.linear))
        if len(posterior.integral.nodes) > 1:
            heaviest = nodes.points[weights.argmax()]
            bounds = np.minimum(bounds, moment_bounds(engine, posterior.theta, heaviest, [ask])[0])
        links = answer.conditional.link, engine.model.link(ask)  # points come already transformed
        mark_missing_moments(
            summary, bounds, positive=any(link.name != "identity" for link in links)
        )
        shrinkage = np.ones(summary[:1].shape) if answer.shrinkage is None else answer.shrinkage
        return np.vstack([summary, mixture.mix(weights, shrinkage)])

    return over_asks(posterior, nodes, askers, finish)


def _pinned_summary(posterior: Posterior, ask: Ask, probabilities: Sequence[float]) -> Floats:
    """Values that are functions of the hyperparameters need their continuous density."""

    def summary(chunk: slice) -> Floats:
        of_chunk = replace(ask, linear=ask.linear.take(chunk))

        def values(points: Floats) -> Floats:
            (answer,) = posterior.engine.given(posterior.theta(points))([of_chunk])
            return answer.conditional.moments()[0].T

        return posterior.integral.density.summarise(values, probabilities).T

    return np.hstack([summary(chunk) for chunk in chunks(len(ask.linear), 32)])


def _ask_among(model: Model, value: GroupValue, groups: Ints, chunk: slice) -> Ask:
    return model.ask(value, groups[chunk])


def term_askers(
    posterior: Posterior, values: Sequence[GroupValue]
) -> tuple[list[Asker], list[Index]]:
    """Where groups share a posterior, only one of each kind is asked for.

    So this also gives each group's place among the answers.
    """
    engine = posterior.engine
    askers: list[Asker] = []
    places: list[Index] = []
    for value in values:
        alike = engine.alike(value)
        if alike is None:
            askers.append((engine.groups(value), partial(engine.model.ask, value)))
            places.append(slice(None))
        else:
            examples, kinds = alike
            askers.append((len(examples), partial(_ask_among, engine.model, value, examples)))
            places.append(kinds)
    return askers, places


def term_summaries(posterior: Posterior, probabilities: Sequence[float]) -> list[Floats]:
    """(3 + P, J) for each group value: mean, SD, quantiles and shrinkage."""
    askers, places = term_askers(posterior, posterior.engine.group_values)
    summaries = summarise_asks(posterior, posterior.table_nodes, askers, probabilities)
    return [
        summary if isinstance(place, slice) else summary.take(place, axis=1)
        for summary, place in zip(summaries, places, strict=True)
    ]


def term_means(posterior: Posterior, values: Sequence[GroupValue]) -> list[Floats]:
    """(J,) for each of the values; infinite where the mean does not exist."""
    askers, places = term_askers(posterior, values)
    nodes = posterior.table_nodes

    def finish(ask: Ask, answer: Answer) -> Floats:
        means = mixture.mix(nodes.weights, answer.conditional.moments()[0])
        return np.where(existing(bounds_of(answer, nodes.weights)) > 0, means, np.inf)[None]

    by_value = over_asks(posterior, nodes, askers, finish, only_moments=True)
    return [means[0][place] for means, place in zip(by_value, places, strict=True)]


def group_table(
    engine: Engine, theta: Floats, summaries: list[Floats], pooled: list[Floats]
) -> pl.DataFrame:
    if not engine.group_values:
        columns = {"factor": pl.String, "group": pl.String, "term": pl.String, "n": pl.Int64}
        floats = dict.fromkeys((*SUMMARY, "shrinkage", "unpooled", "pooled"), pl.Float64)
        return pl.DataFrame(schema=columns | floats)
    pieces = []
    for value, summary, pooled_means in zip(engine.group_values, summaries, pooled, strict=True):
        factor = engine.data.factors[value.factor]
        undetermined = np.flatnonzero(np.isnan(summary[SUMMARY.index("median")]))
        numbers = [
            pl.Series(name, row) for name, row in zip((*SUMMARY, "shrinkage"), summary, strict=True)
        ]
        if len(undetermined):
            numbers = [column.scatter(undetermined, None) for column in numbers]
        piece = pl.DataFrame(
            [
                factor.labels.alias("group"),
                pl.Series("n", factor.rows),
                *numbers,
                pl.Series("unpooled", unpooled_estimates(engine, value, theta), nan_to_null=True),
                pl.Series("pooled", pooled_means),
            ]
        )
        names = pl.lit(factor.name).alias("factor"), "group", pl.lit(value.name).alias("term")
        pieces.append(piece.select(*names, pl.exclude("group")))
    return with_places(pl.concat(pieces), engine, engine.group_values)


def with_places(table: pl.DataFrame, engine: Engine, values: Sequence[GroupValue]) -> pl.DataFrame:
    """Adds the column `at`, if a predictor is held at its mean. The values' rows come in order."""
    if not any(is_off_zero(engine.data, value) for value in values):
        return table
    counts = [engine.groups(value) for value in values] if len(values) > 1 else len(table)
    places = pl.Series([taken_at(engine.data, value) or None for value in values], dtype=pl.String)
    return table.with_columns(at=places[np.repeat(np.arange(len(values)), counts)])


def _wald(estimates: Floats, errors: Floats, probabilities: Sequence[float]) -> Floats:
    ends = [estimates + ndtri(p) * errors if p != 0.5 else estimates for p in probabilities]
    return np.array([estimates, errors, *ends])


def _reported_summary(posterior: Posterior, probabilities: Sequence[float]) -> Floats:
    """(2 + P, reported): the parameters that theta decides."""
    engine = posterior.engine
    integral = posterior.integral

    def report(points: Floats) -> Floats:
        return engine.report(posterior.theta(points))

    with np.errstate(all="ignore"):
        summary = integral.density.summarise(report, probabilities).T
        at_first_node = report(integral.nodes.points[:1])[:, 0]
    summary[:, np.isinf(at_first_node)] = np.inf  # such as alpha at a dispersion of zero
    if posterior.plugin:
        return _wald(summary[0], posterior.plugin.errors, probabilities)
    if len(engine.space.axes):
        coefficient = np.array([p.group in ("coef", "threshold") for p in engine.reported], bool)
        bounds = engine.moment_bounds()
        mark_missing_moments(summary, np.where(coefficient, np.inf, bounds), positive=True)
        mark_missing_moments(summary, np.where(coefficient, bounds, np.inf), positive=False)
    return summary


def _integrated_summary(posterior: Posterior, probabilities: Sequence[float]) -> Floats:
    """(2 + P, integrated): the coefficients that the engine integrates out."""
    engine = posterior.engine
    ask = engine.model.ask_coefficients()
    nodes_are_costly = engine.effort.solves_each_ask or engine.effort.node_values
    nodes = posterior.table_nodes if nodes_are_costly else posterior.integral.nodes
    (with_shrinkage,) = summarise_asks(posterior, nodes, [asker_for(ask)], probabilities)
    summary = with_shrinkage[:-1]
    if not posterior.plugin or engine.data.merging:
        return summary
    # The coefficients move with the family's own parameters, and glmmTMB and clmm count that too.
    (around,) = engine.given(posterior.plugin.around)([ask])
    means = around.conditional.moments()[0]
    errors = np.hypot(summary[1], np.linalg.norm(means[1:] - means[0], axis=0))
    return _wald(summary[0], errors, probabilities)


def population_summary(posterior: Posterior, probabilities: Sequence[float]) -> Floats:
    """(2 + P, parameters): mean, SD and quantiles."""
    summary = _reported_summary(posterior, probabilities)
    if posterior.engine.integrated:
        summary = np.hstack([_integrated_summary(posterior, probabilities), summary])
    for column, parameter in zip(summary.T, posterior.engine.parameters, strict=True):
        if parameter.known is not None:
            column[:] = parameter.known
            column[1] = 0
    return summary


def population_table(posterior: Posterior, probabilities: Sequence[float]) -> pl.DataFrame:
    summary = population_summary(posterior, probabilities)
    names = pl.Series("parameter", [p.name for p in posterior.engine.parameters], dtype=pl.String)
    # A mean that does not exist stays NaN. Any other NaN is a missing number, and becomes null.
    undefined_mean = pl.Series(np.isnan(summary[0]) & np.isinf(summary[1]))
    columns = [
        pl.Series(name, row, nan_to_null=True) for name, row in zip(SUMMARY, summary, strict=True)
    ]
    columns[0] = pl.Series("mean", summary[0]).zip_with(undefined_mean, columns[0])
    return pl.DataFrame([names, *columns])
