"""Summaries of a posterior, computed on demand and in chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import ndtri

from partialpool.engines.base import Answer, Engine
from partialpool.engines.no_pooling import unpooled_estimates
from partialpool.inference import mixture
from partialpool.inference.posterior import QUANTILE_SHARE, Posterior
from partialpool.inference.probes import bounds_of, existing, moment_bounds
from partialpool.integrate.target import Nodes
from partialpool.model.values import Ask, GroupValue, is_off_zero, taken_at
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.distributions import Exact
from partialpool.numerics.work import CHUNK, chunks, each

SUMMARY = ("mean", "sd", "lower", "median", "upper")

Asker = tuple[int, Callable[[slice], Ask]]  # how many values, and the ask for some of them


def asker_for(ask: Ask) -> Asker:
    return len(ask.linear), lambda part: replace(ask, linear=ask.linear.take(part))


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
    """`finish` on every value, as (rows, M) for each asker."""
    engine = posterior.engine
    given = engine.given(posterior.theta(nodes.points))

    def answers(asks: Sequence[Ask]) -> list[Answer]:
        found = given(asks)
        for i in (
            i
            for i, answer in enumerate(found)
            if answer.moved and len(nodes) > 1 and not only_moments
        ):
            from partialpool.inference.sharp import smoothed  # compiled, so only when needed

            found[i] = smoothed(engine, posterior.integral, nodes, asks[i], found[i])
        return found

    if engine.effort.solves_each_ask:
        asks = [ask(slice(0, total)) for total, ask in askers]
        return each(lambda pair: finish(*pair), list(zip(asks, answers(asks), strict=True)))
    # Askers of one length are a factor's terms, which share work if they are asked together.
    teams: dict[int, list[int]] = {}
    for i, (total, _) in enumerate(askers):
        teams.setdefault(total, []).append(i)
    size = 2 * CHUNK / (len(nodes) * engine.numbers_per_value)
    size = min(size, 8 * CHUNK / max(engine.effort.points, 1))
    tasks = [
        (team, part) for total, team in teams.items() for part in chunks(total, size / len(team))
    ]
    results: dict[int, Floats] = {}

    def run(task: tuple[list[int], slice]) -> None:
        team, part = task
        asks = [askers[i][1](part) for i in team]
        for i, ask, answer in zip(team, asks, answers(asks), strict=True):
            rows = finish(ask, answer)
            results.setdefault(i, np.empty((len(rows), askers[i][0])))[:, part] = rows

    each(run, tasks, threads=len(tasks) > len(teams))
    return [results[i] for i in range(len(askers))]


def summarise_asks(
    posterior: Posterior, nodes: Nodes, askers: Sequence[Asker], probabilities: Sequence[float]
) -> list[Floats]:
    """(3 + P, M) for each asker: mean, SD, quantiles and shrinkage."""
    engine, weights = posterior.engine, nodes.weights
    tolerance = QUANTILE_SHARE * engine.request.tolerance.finest

    def finish(ask: Ask, answer: Answer) -> Floats:
        if posterior.accuracy.draws:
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
        mark_missing_moments(summary, bounds, any(link.name != "identity" for link in links))
        shrinkage = np.ones(summary[:1].shape) if answer.shrinkage is None else answer.shrinkage
        return np.vstack([summary, mixture.mix(weights, shrinkage)])

    return over_asks(posterior, nodes, askers, finish)


def _pinned_summary(posterior: Posterior, ask: Ask, probabilities: Sequence[float]) -> Floats:
    """Values that are functions of the hyperparameters need their continuous density."""

    def summary(part: slice) -> Floats:
        def values(points: Floats) -> Floats:
            some = replace(ask, linear=ask.linear.take(part))
            return (
                posterior.engine.given(posterior.theta(points))([some])[0]
                .conditional.moments()[0]
                .T
            )

        return posterior.integral.density.summarise(values, probabilities).T

    return np.hstack([summary(part) for part in chunks(len(ask.linear), 32)])


def term_askers(
    posterior: Posterior, terms: Sequence[GroupValue]
) -> tuple[list[Asker], list[Index]]:
    """Asks for one group of each kind. Also gives each group's place among the answers."""
    engine = posterior.engine
    askers: list[Asker] = []
    places: list[Index] = []
    for term in terms:
        alike = engine.alike(term)

        def ask(
            part: slice, term: GroupValue = term, alike: tuple[Ints, Ints] | None = alike
        ) -> Ask:
            return engine.model.ask(term, part if alike is None else alike[0][part])

        askers.append((engine.groups(term) if alike is None else len(alike[0]), ask))
        places.append(slice(None) if alike is None else alike[1])
    return askers, places


def term_summaries(posterior: Posterior, probabilities: Sequence[float]) -> list[Floats]:
    askers, places = term_askers(posterior, posterior.engine.group_values)
    summaries = summarise_asks(posterior, posterior.table_nodes, askers, probabilities)
    return [
        s if isinstance(p, slice) else s.take(p, axis=1)
        for s, p in zip(summaries, places, strict=True)
    ]


def term_means(posterior: Posterior, terms: Sequence[GroupValue]) -> list[Floats]:
    askers, places = term_askers(posterior, terms)
    nodes = posterior.table_nodes

    def finish(ask: Ask, answer: Answer) -> Floats:
        means = mixture.mix(nodes.weights, answer.conditional.moments()[0])
        return np.where(existing(bounds_of(answer, nodes.weights)) > 0, means, np.inf)[None]

    return [
        m[0][place]
        for m, place in zip(over_asks(posterior, nodes, askers, finish, True), places, strict=True)
    ]


def group_table(
    engine: Engine, theta: Floats, summaries: list[Floats], pooled: list[Floats]
) -> pl.DataFrame:
    if not engine.group_values:
        columns = {"factor": pl.String, "group": pl.String, "term": pl.String, "n": pl.Int64}
        floats = dict.fromkeys((*SUMMARY, "shrinkage", "unpooled", "pooled"), pl.Float64)
        return pl.DataFrame(schema=columns | floats)
    pieces = []
    for term, summary, common in zip(engine.group_values, summaries, pooled, strict=True):
        factor = engine.data.factors[term.factor]
        undetermined = np.flatnonzero(np.isnan(summary[3]))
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
                pl.Series("unpooled", unpooled_estimates(engine, term, theta), nan_to_null=True),
                pl.Series("pooled", common),
            ]
        )
        names = pl.lit(factor.name).alias("factor"), "group", pl.lit(term.name).alias("term")
        pieces.append(piece.select(*names, pl.exclude("group")))
    return with_places(pl.concat(pieces), engine, engine.group_values)


def with_places(table: pl.DataFrame, engine: Engine, terms: Sequence[GroupValue]) -> pl.DataFrame:
    """Adds the column `at`, if a predictor is held at its mean. The terms' rows follow each other."""
    if not any(is_off_zero(engine.data, term) for term in terms):
        return table
    counts = [engine.groups(term) for term in terms] if len(terms) > 1 else len(table)
    places = pl.Series([taken_at(engine.data, term) or None for term in terms], dtype=pl.String)
    return table.with_columns(at=places[np.repeat(np.arange(len(terms)), counts)])


def _wald(estimates: Floats, errors: Floats, probabilities: Sequence[float]) -> Floats:
    ends = [estimates + ndtri(p) * errors if p != 0.5 else estimates for p in probabilities]
    return np.array([estimates, errors, *ends])


def population_summary(posterior: Posterior, probabilities: Sequence[float]) -> Floats:
    """(2 + P, parameters)"""
    engine, integral = posterior.engine, posterior.integral
    with np.errstate(all="ignore"):
        summary = integral.density.summarise(
            lambda u: engine.report(posterior.theta(u)), probabilities
        ).T
        centre = engine.report(posterior.theta(integral.nodes.points[:1]))[:, 0]
    summary[:, np.isinf(centre)] = np.inf  # such as alpha at a dispersion of zero
    if posterior.plugin:
        summary = _wald(summary[0], posterior.plugin.errors, probabilities)
    elif len(engine.space.axes):
        coefficient = np.array([p.group in ("coef", "threshold") for p in engine.reported], bool)
        bounds = engine.moment_bounds()
        mark_missing_moments(summary, np.where(coefficient, np.inf, bounds), positive=True)
        mark_missing_moments(summary, np.where(coefficient, bounds, np.inf), positive=False)
    if engine.integrated:
        asker = asker_for(engine.model.ask_coefficients())
        nodes = (
            posterior.table_nodes
            if engine.effort.solves_each_ask or engine.effort.node_values
            else integral.nodes
        )
        coefficients = summarise_asks(posterior, nodes, [asker], probabilities)[0][:-1]
        if posterior.plugin and not engine.data.merging:
            # They move with the family's own parameters, and glmmTMB and clmm count that too.
            around = engine.given(posterior.plugin.around)([engine.model.ask_coefficients()])
            moved = around[0].conditional.moments()[0]
            errors = np.hypot(coefficients[1], np.linalg.norm(moved[1:] - moved[0], axis=0))
            coefficients = _wald(coefficients[0], errors, probabilities)
        summary = np.hstack([coefficients, summary])
    for column, parameter in zip(summary.T, engine.parameters, strict=True):
        if parameter.known is not None:
            column[:], column[1] = parameter.known, 0
    return summary


def population_table(posterior: Posterior, probabilities: Sequence[float]) -> pl.DataFrame:
    summary = population_summary(posterior, probabilities)
    names = pl.Series("parameter", [p.name for p in posterior.engine.parameters], dtype=pl.String)
    undefined_mean = pl.Series(np.isnan(summary[0]) & np.isinf(summary[1]))
    columns = [
        pl.Series(name, row, nan_to_null=True) for name, row in zip(SUMMARY, summary, strict=True)
    ]
    columns[0] = pl.Series("mean", summary[0]).zip_with(undefined_mean, columns[0])
    return pl.DataFrame([names, *columns])
