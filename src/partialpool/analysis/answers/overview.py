"""One term's groups beside their population: what pictures and the report start from."""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import ndtri

from partialpool.analysis.question.drawing import all_draws, shared_points, summary_columns
from partialpool.analysis.question.each_row import summarise_rows
from partialpool.analysis.question.held import at_own_moderators, shown_value, study_means
from partialpool.data.reduced import Linear
from partialpool.inference.draws import joint_draws
from partialpool.inference.result import Result
from partialpool.inference.tables import asker_for, summarise_asks
from partialpool.model.count_data import totals
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.spec.options import probabilities

_DRAWS = 4_000
_MOST_DRAWN = 1_000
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
    if engine.integrated or extras or not engine.likelihood.plain_mean:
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


def chances_at_ends(result: Result, term: GroupValue) -> tuple[Floats, int]:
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


def clearly_apart(result: Result, term: GroupValue, level: float) -> Floats:
    """(J,): 1 or -1 where a group's interval for its distance from the groups' average excludes zero."""
    engine = result.engine
    if engine.groups(term) > _MOST_DRAWN:  # then the average is as good as known
        table = term_table(result, term, level)
        low, high = (
            table.select("lower", "upper").to_numpy().T - table["estimate"].to_numpy().mean()
        )
    else:
        (values,) = all_draws(result, shared_points(result, _DRAWS), [shown_value(engine, term)])
        distances = values - values.mean(axis=1, keepdims=True)
        low, _, high = np.quantile(distances, probabilities(level), axis=0)
        low, high = (
            np.where(np.abs(end) > 1e-10 * np.abs(values).mean(), end, 0) for end in (low, high)
        )
    return np.asarray(1.0 * (low > 0) - (high < 0))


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
