"""What a formula asks, read from the formula alone, and the answers that a summary leads with.

Each predictor is one comparison of marginal means. Of two that interact, one is compared at each
value of the other: a category sooner than a number, and one that whole groups share, such as a
patient's arm, sooner than one that changes within them, such as the visit.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from partialpool.analysis.answers.averages import Over, effect
from partialpool.analysis.answers.means import Marginal
from partialpool.analysis.lives.life import Wanted
from partialpool.analysis.lives.recorded import Lives, are_lives
from partialpool.analysis.question.drawing import shared_points
from partialpool.analysis.question.held import populations
from partialpool.analysis.question.population import Population
from partialpool.analysis.question.rows import as_given
from partialpool.data.reduced import Reduced
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import RIGHT
from partialpool.numerics import costs
from partialpool.spec.syntax import Name, Node, columns_of

_MOST_LEVELS = 6  # of a predictor, that are told
_USUAL = (0.05, 0.95)  # the quantiles of a number between which it is compared
_MOST_GROUPS = 2_000  # for which an effect is found one by one
_DRAWS = 2_000  # enough for the two digits that a sentence gives
ENDS = ("lower", "median", "upper")


@dataclass(frozen=True)
class Comparison:
    column: str
    by: str | None
    at: dict[str, list[object]]  # the values of each, with the base first
    factor: int | None  # in whose groups a category's effect differs


def columns_in(data: Reduced, variable: Node) -> list[str]:
    category = data.design.coding.categorical.get(variable)
    return [category] if category else list(columns_of(variable))


def is_category(data: Reduced, column: str) -> bool:
    return column in data.design.coding.categorical.values()


def _variables(data: Reduced, column: str) -> list[Node]:
    return [v for v in data.design.formula.variables if column in columns_in(data, v)]


def _values(data: Reduced, column: str, *, compared: bool) -> list[object]:
    """A number that is `compared` goes from low to high, by way of its middle if its curve may bend."""
    if is_category(data, column):
        return list(data.design.levels[column].head(_MOST_LEVELS))
    seen = data.observed.variables[Name(column)]
    values = np.unique(seen)
    if compared or len(values) > _MOST_LEVELS:
        straight = len(_variables(data, column)) == 1 and not data.design.formula.curve
        if len(values) > 2 * _MOST_LEVELS and np.ptp(np.quantile(seen, _USUAL)):
            values = np.quantile(seen, [_USUAL[0], 0.5, _USUAL[1]], method="nearest")
            # Round numbers read better, but must stay where the formula is known to be defined.
            digits = 1 - int(np.floor(np.log10(np.ptp(values))))
            values = values.round(digits).clip(seen.min(), seen.max())
        values = np.unique(values[[0, -1] if compared and straight else [0, len(values) // 2, -1]])
    return list(as_given(data.design, column, values))


def _varying_factor(data: Reduced, column: str) -> int | None:
    for f, factor in enumerate(data.factors):
        varying = {v for c in factor.effects.columns for v, _ in c.parts}
        if varying.intersection(_variables(data, column)):
            return f
    return None


def comparisons(data: Reduced) -> list[Comparison]:
    """The one that the formula says most about comes first."""
    formula = data.design.formula
    terms = [*formula.fixed, *(term for smooth in formula.smooths for term in smooth.terms)]
    if formula.curve:
        terms += [term for terms in formula.curve.parameters.values() for term in terms]
        terms += [] if formula.curve.knee else [(v,) for v in formula.curve.inputs]
    products = [[name for v in term for name in columns_in(data, v)] for term in terms]
    partners = {
        name: [other for p in products if name in p for other in p if other != name]
        for product in products
        for name in product
    }

    def precedence(column: str) -> tuple[bool, ...]:
        interacts = bool(partners[column])
        variables = set(_variables(data, column))
        shared = any(variables <= factor.constant for factor in data.factors)
        binary = len(_values(data, column, compared=False)) == 2
        varies = _varying_factor(data, column) is not None
        return (
            interacts,
            binary or is_category(data, column),
            interacts and shared,
            varies,
            interacts and binary,
        )

    found: list[Comparison] = []
    for column in sorted(partners, key=precedence, reverse=True):
        if any(column == earlier.by for earlier in found):
            continue
        by = next(iter(partners[column]), None)
        at = {column: _values(data, column, compared=True)}
        if by:
            at[by] = _values(data, by, compared=False)
        levels = is_category(data, column) or at[column] == [0, 1]
        found.append(Comparison(column, by, at, _varying_factor(data, column) if levels else None))
    return found


def marginal_for(comparison: Comparison) -> Marginal:
    """In a typical group, as the text about the groups has it. That mean always exists."""
    by = [comparison.by] if comparison.by else []
    return Marginal([comparison.column], by, comparison.at, groups="typical")


def drawn_population(result: Result) -> Population:
    """Drawing is most of the work, so all the comparisons share this."""
    return Population.of(result.predictive, shared_points(result.predictive, _DRAWS))


def is_slow(result: Result) -> bool:
    """Whether drawing the population would keep a reader waiting for a printed summary."""
    effort = result.engine.effort
    return (effort.draw_nodes or _DRAWS) * effort.node > costs.SECOND


def compared(
    result: Result, comparison: Comparison, population: Population, level: float
) -> pl.DataFrame:
    """A row for each level but the base, within each `by`: the two means, and their difference.

    Where the model is one of ratios or odds, it has the ratio too.
    """
    likelihood = result.engine.likelihood
    averaged, (*by, axis) = marginal_for(comparison).averaged(result.predictive)
    averaged = averaged.drawn_once(population)
    size = len(axis.texts)
    others = [i for i in range(len(averaged.levels)) if i % size]
    bases = [i - i % size for i in others]
    means = averaged.summaries(level)
    difference = averaged.contrasts(bases, others, "difference", level)
    table = {
        "by": [by[0].texts[i // size] if by else None for i in others],
        "level": [axis.texts[i % size] for i in others],
        "base": axis.texts[0],
        "level_mean": means["median"][others],
        "base_mean": means["median"][bases],
        "spread": means["upper"][others] - means["lower"][others],
        "unit": averaged.unit(),
        **{end: difference[end] for end in ENDS},
    }
    if (
        (likelihood.scale or averaged.transform)
        and not likelihood.ordered
        and (means["lower"] > 0).all()
    ):
        ratio = averaged.contrasts(bases, others, "ratio", level)
        table |= {f"ratio_{end}": ratio[end] for end in ENDS}
    return pl.DataFrame(table)


def compared_by_group(result: Result, comparison: Comparison, level: float) -> pl.DataFrame | None:
    """Each group's own difference between two levels. None unless the formula lets it differ."""
    if comparison.factor is None or len(comparison.at[comparison.column]) != 2:
        return None
    factor = result.engine.data.factors[comparison.factor]
    if len(factor) > _MOST_GROUPS:
        return None
    over = Over(rows=None, weights=None, by=factor.name)
    table, _ = effect(result.predictive, comparison.column, over, "difference", "data", level)
    return table.select(pl.first().alias("group"), "level", "base", *ENDS)


def is_life_test(result: Result) -> bool:
    """A lognormal or gamma response may as well be money, unless some rows are still running."""
    censored = result.engine.data.censored
    running = censored is not None and (censored == RIGHT).any()
    weibull = result.request.family == "weibull"
    return are_lives(result.engine.likelihood) and bool(weibull or running)


def first_lives(result: Result, level: float, most: int) -> tuple[list[pl.DataFrame], int]:
    """B10 and the median life, as `life()` gives them, of at most so many populations; and how many there are."""
    data = result.engine.data
    wanted = Wanted.of((0.1, 0.5), (), level)
    longest = float(data.observed.y.max())
    kinds = populations(data, {})
    tables = [
        wanted.table(Lives.of(result.predictive, rows).age_at(wanted.shares), longest, label)
        for label, rows in kinds[:most]
    ]
    return tables, len(kinds)
