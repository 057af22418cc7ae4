"""One term's groups beside their population: what pictures and the report start from."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy.special import ndtri

from partialpool.analysis.question.drawing import all_draws, shared_points, summary_columns
from partialpool.analysis.question.each_row import summarise_rows
from partialpool.analysis.question.held import at_own_moderators, shown_value, study_means
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear, Reduced
from partialpool.engines.base import Engine
from partialpool.inference.draws import joint_draws
from partialpool.inference.result import Result
from partialpool.inference.tables import asker_for, summarise_asks
from partialpool.model.count_data import totals
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.spec.options import probabilities

_DRAWS = 4_000
_MOST_DRAWN = 1_000
_SHARED = 1.3  # times as wide as those of their gaps, the groups' intervals are mostly shared
_MOST_LEVELS = 4  # of a category, whose counts are given apart
ESTIMATE = pl.when(pl.col("mean").is_finite()).then("mean").otherwise("median")


def _studies(result: Result, term: GroupValue, level: float, pooling: str) -> dict[str, Floats]:
    """The columns of the group table, with each study at the moderators of its own rows."""
    data = result.engine.data
    wanted = probabilities(level)
    ask = shown_value(result.engine, term)
    codes = data.linear.codes[term.factor]
    (raw,) = study_means(data, term.factor, data.y[None])
    if pooling == "none":
        errors = sum_by(codes, data.precisions * data.one**2) ** -0.5
        summary = np.vstack([raw, errors, raw + np.outer(ndtri(wanted), errors)])
    else:
        summary = summarise_rows(result, ask, wanted)
    common = result.complete
    asker = asker_for(replace(ask, factor=None))
    pooled = summarise_asks(common, common.table_nodes, [asker], (0.5,))[0][0]
    return summary_columns(summary) | {"unpooled": raw, "pooled": pooled}


def term_table(
    result: Result, term: GroupValue, level: float, pooling: str = "partial"
) -> pl.DataFrame:
    """With an `estimate`: the mean, where there is one."""
    name = result.engine.data.factors[term.factor].name
    table = result.groups(level, pooling).filter(factor=name, term=term.name)
    if at_own_moderators(result.engine, term):
        table = table.with_columns(**_studies(result, term, level, pooling))
    return table.with_columns(estimate=ESTIMATE)


def _follows_from_theta(engine: Engine, rows: Linear) -> bool:
    """Whether a typical group's value in these rows needs nothing but the reported parameters."""
    return not (engine.integrated or rows.extras()) and engine.likelihood.plain_mean


def shrunk_toward(result: Result, term: GroupValue, groups: Ints) -> Floats:
    """The value of a typical group that has each one's covariates, and lies in the same enclosing groups."""
    engine = result.engine
    posterior = result.posterior
    rows = engine.data.without_effects(engine.model.ask(term, groups).linear, {term.factor})
    enclosing = engine.data.factors[term.factor].enclosing
    keys = [np.zeros(len(groups)), *rows.x, *(rows.codes[f] for f in enclosing)]
    examples, kinds = distinct(keys)
    rows = rows.take(examples)
    if not _follows_from_theta(engine, rows):
        asker = asker_for(Ask(rows, term.quantity))
        mean, _, median, _ = summarise_asks(posterior, posterior.table_nodes, [asker], (0.5,))[0]
        # Under a link, the mean of a typical group's value may lie far out in its tail.
        use_mean = np.isfinite(mean) & (term.quantity == "linear")
        return np.asarray(np.where(use_mean, mean, median)[kinds])
    nodes = posterior.integral.nodes
    theta = posterior.theta(nodes.points)
    if term.quantity == "sigma":
        return np.full(len(groups), engine.value_of("sigma", theta) @ nodes.weights)
    eta = rows.x.T @ (engine.report(theta)[: len(rows.x)] @ nodes.weights)
    values = engine.likelihood.link.value(eta) if term.quantity == "response" else eta
    return np.asarray(values[kinds])


def population_and_new(
    result: Result, term: GroupValue, level: float, groups: Ints | None = None
) -> tuple[Floats, Floats]:
    """Summaries (5,) of the population's centre and of a new group, at the groups' mean covariates.

    Of some `groups` that share an enclosing one, it is the population within that.
    """
    result = result.predictive
    engine = result.engine
    posterior = result.posterior
    wanted = probabilities(level)
    chosen = slice(None, None, engine.groups(term) // 10_000 + 1) if groups is None else groups
    group_rows = shown_value(engine, term, chosen).linear
    within = [
        groups is not None and f != term.factor and np.ptp(c) == 0
        for f, c in enumerate(group_rows.codes)
    ]
    z = tuple(z.mean(axis=1, keepdims=True) for z in group_rows.z)
    extras = {
        name: values.mean(axis=1, keepdims=True) for name, values in group_rows.extras().items()
    }
    codes = tuple(
        c[:1] if kept else np.full(1, -1) for c, kept in zip(group_rows.codes, within, strict=True)
    )
    linear = Linear(
        group_rows.x.mean(axis=1, keepdims=True),
        z,
        codes,
        float(np.mean(group_rows.offset)),
        group_rows.size,
        **extras,
    )
    new = summarise_rows(result, Ask(linear, term.quantity), wanted)[:, 0]
    if not _follows_from_theta(engine, linear):
        typical = Ask(
            replace(
                linear, z=tuple(kept * columns for columns, kept in zip(z, within, strict=True))
            ),
            term.quantity,
        )
        return summarise_rows(result, typical, wanted)[:, 0], new

    def centre(points: Floats) -> Floats:
        theta = posterior.theta(points)
        if term.quantity == "sigma":
            return engine.value_of("sigma", theta)[None]
        mean = linear.x.T @ engine.report(theta)[: len(linear.x)] + linear.offset
        return engine.likelihood.link.value(mean) if term.quantity == "response" else mean

    return posterior.integral.density.summarise(centre, wanted)[0], new


def _chances_at_ends(result: Result, term: GroupValue) -> tuple[Floats, int]:
    """(2, J): each group's chance of being the lowest, and the highest; and from how many draws."""
    engine = result.engine
    groups = result.engine.groups(term)
    points = shared_points(result, int(np.clip(2e7 / groups, 20, _DRAWS)))
    counts = np.zeros((2, groups))

    def ends(drawn: list[Floats], rng: np.random.Generator) -> Ints:
        extremes = np.array([drawn[0].argmin(axis=1), drawn[0].argmax(axis=1)])
        tied = extremes[0] == extremes[1]  # the lowest is the highest only if all are equal
        return np.where(tied, rng.integers(groups, size=extremes.shape), extremes)

    for _, extremes in joint_draws(
        result, points, [shown_value(engine, term)], engine.request.seed, ends
    ):
        np.add.at(counts, ([[0], [1]], extremes), 1)
    return counts / len(points), len(points)


def _clearly_apart(result: Result, term: GroupValue, table: pl.DataFrame, level: float) -> Floats:
    """A reader holds each group's own interval against the average, so that must leave it out too.

    But an uncertainty that all share, as in an intercept far from the data, hides no gap.
    """
    engine = result.engine
    lower, upper = table.select("lower", "upper").to_numpy().T - table["estimate"].to_numpy().mean()
    own_sides = np.asarray(1.0 * (lower > 0) - (upper < 0))
    if engine.groups(term) > _MOST_DRAWN:  # then the average is as good as known
        return own_sides
    (values,) = all_draws(result, shared_points(result, _DRAWS), [shown_value(engine, term)])
    distances = values - values.mean(axis=1, keepdims=True)
    low, _, high = np.quantile(distances, probabilities(level), axis=0)
    low, high = (
        np.where(np.abs(end) > 1e-10 * np.abs(values).mean(), end, 0) for end in (low, high)
    )
    sides = 1.0 * (low > 0) - (high < 0)
    shared = np.median(upper - lower) > _SHARED * np.median(high - low)
    return np.asarray(sides * (shared | (sides == own_sides)))


@dataclass(frozen=True)
class Standing:
    """How one term's J groups stand among each other."""

    average: float  # of their estimates
    sides: Floats  # 1 or -1 where a group is clearly above or below the average, and else 0
    lowest: Floats  # each one's chance of being that
    highest: Floats
    draws: int  # that the chances come from

    @classmethod
    def of(cls, result: Result, term: GroupValue, level: float) -> "Standing":
        table = term_table(result, term, level)
        average = float(table["estimate"].to_numpy().mean())
        (lowest, highest), draws = _chances_at_ends(result, term)
        return cls(average, _clearly_apart(result, term, table, level), lowest, highest, draws)


def totals_by_level(
    data: Reduced, factor: int
) -> tuple[str, dict[str, tuple[Floats, Floats]]] | None:
    """A category whose effect differs by group, and at each of its levels the groups' events and sizes."""
    grouping = data.factors[factor]
    categorical = data.design.coding.categorical
    varying = {
        v for column in grouping.effects.columns for v, _ in column.parts if v in categorical
    }
    if len(varying) != 1 or not data.likelihood.counts or data.likelihood.ordered:
        return None
    (variable,) = varying
    levels = data.design.levels[categorical[variable]]
    if len(levels) > _MOST_LEVELS:
        return None

    def at_level(values: Floats, level: int) -> Floats:
        counted = data.outcomes.weighted(values * (data.variables[variable] == level))
        return sum_by(data.linear.codes[factor], counted)

    by_level = {
        name: (at_level(data.y, i), at_level(data.size, i)) for i, name in enumerate(levels)
    }
    return categorical[variable], by_level


def amount_of_data(result: Result, term: GroupValue) -> tuple[Floats, str]:
    """How much data each group has, and the name of its unit."""
    engine = result.engine
    data = result.engine.data
    counted = data.likelihood.counts and data.likelihood.size_terms
    if not counted and engine.request.formula.size is None:
        return data.factors[term.factor].weight, "rows"
    weights = 1 if data.merging == "sums" else data.count
    amounts = np.bincount(data.linear.codes[term.factor], data.size * weights)
    return amounts.astype(float), engine.likelihood.size_name


def standardised_rates(result: Result, term: GroupValue) -> tuple[Floats, Floats, float]:
    """Each group's proportion or rate, its size, and the overall one, as if all rows had the same covariates.

    Its events differ from those expected without group effects by as many SDs as they really do.
    """
    data = result.engine.data
    rows = data.observed.linear
    weighted = data.outcomes.weighted
    events, sizes = totals(data, term.factor)
    codes = rows.codes[term.factor]
    centre = events.sum() / sizes.sum()
    if not data.variables and not data.offset.any():
        return events / np.where(sizes > 0, sizes, np.nan), sizes, centre
    pooled = result.complete
    asker = asker_for(Ask(rows, "response"))
    means = summarise_asks(pooled, pooled.table_nodes, [asker], (0.5,))[0][2]
    expected = sum_by(codes, weighted(data.size * means))
    variance = expected
    unit = centre
    if data.likelihood.bounded:
        variance = sum_by(codes, weighted(data.size * means * (1 - means)))
        unit = centre * (1 - centre)
    with np.errstate(all="ignore"):
        return centre + (events - expected) * unit / variance, variance / unit, centre
