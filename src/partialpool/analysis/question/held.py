"""Where the covariates that a question is not about are held.

| the question is about | a covariate that `at` does not set is |
| --- | --- |
| a group's curve | at the group's own mean, or its base level |
| a population | as in the fitted rows: each combination apart if they are few, and else mixed |
| a study of a meta-analysis | as in its own rows |
| a predictor's effect or marginal means | as in each row; or `balanced` |
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TypeAlias

import numpy as np

from partialpool.analysis.question.rows import QuestionRows, Settings, settable_offset
from partialpool.data.columns.table import prepare
from partialpool.data.design import INTERCEPT
from partialpool.data.labels import distinct, find_labels
from partialpool.data.read.source import collect, open_source
from partialpool.data.reduce.compress import as_rows
from partialpool.data.reduced import Reduced
from partialpool.engines.base import Collapsed, Engine
from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.model.values import Ask, GroupValue, taken_at
from partialpool.numerics.arrays import Floats, Index, Ints, sum_by
from partialpool.spec.options import Reading, choice
from partialpool.spec.syntax import Name, Node, columns_of

MOST_KINDS = 12  # combinations of covariates that each get an answer of their own
_MOST_BALANCED = 1_000_000  # rows

Level: TypeAlias = Callable[[QuestionRows], QuestionRows]  # sets a predictor in every row


def numeric_columns(data: Reduced) -> list[str]:
    """Those that a curve can run along."""
    numeric = [v for v in data.design.formula.variables if v not in data.design.coding.categorical]
    return list(dict.fromkeys(name for variable in numeric for name in columns_of(variable)))


def _source(data: Reduced, name: str) -> str:
    """The user's column, from which a comparison such as arm == "b" was made."""
    return data.design.formula.matches.get(name, (name,))[0]


def is_several(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def read_settings(data: Reduced, at: Mapping[str, object] | None, but: str = "") -> Settings:
    """A user's `at`, read as the cells of a row to predict would be. It may not set the column `but`."""
    if not at:
        return {}
    formula = data.design.formula
    coding = data.design.coding
    offset = settable_offset(data)
    if not isinstance(at, Mapping) or any(map(is_several, at.values())):
        raise InputError("at takes one value for each of the covariates, as in at={'temp': 45}.")
    numeric = [*numeric_columns(data), *(columns_of(offset) if offset else ())]
    column_of: dict[Node, str] = {Name(n): _source(data, n) for n in numeric}
    column_of |= coding.categorical
    for name in at:
        choice("a key of at", name, [c for c in dict.fromkeys(column_of.values()) if c != but])
    variables = [v for v, name in column_of.items() if name in at]
    categorical = {v: name for v, name in coding.categorical.items() if name in at}
    source = open_source({name: [value] for name, value in at.items()}, list(at), Reading())
    try:
        table = prepare(
            source,
            formula.of_only(variables),
            data.likelihood,
            replace(coding, categorical=categorical),
        )
    except InputError as error:
        raise InputError(f"In at: {error}") from None
    row = as_rows(collect(table.frame), table, [])
    settings: dict[Node, Floats | float] = {v: values[0] for v, values in row.variables.items()}
    for variable, name in categorical.items():
        levels = data.design.levels[name]
        label, code = find_labels(name, row.labels[table.labels[name]], levels)
        choice(name, label[0], levels.to_list())
        settings[variable] = float(code[0])
    return settings


def outside(data: Reduced, settings: Settings) -> bool:
    """Whether a covariate is set beyond all its values in the data."""
    ranges = ((value, data.range_of(v)) for v, value in settings.items() if v in data.variables)
    return any(not low.min() <= value <= high.max() for value, (low, _, high) in ranges)


def is_set(variable: Node, settings: Settings) -> bool:
    return variable in settings or all(Name(name) in settings for name in columns_of(variable))


def group_rows(data: Reduced, factor: int, examples: Ints, new: int) -> QuestionRows:
    """A row for the group of each of these reduced rows. The last few stand for `new` groups like them.

    Numbers that differ within groups are at the group's own mean, and for a new group at that of all
    the rows. Such categories are at their base level, and other factors at a typical group.
    """
    grouping = data.factors[factor]
    codes = data.linear.codes[factor]
    is_new = np.arange(len(examples)) >= len(examples) - new
    zeros = np.zeros(len(examples))

    def mean(variable: Node) -> Floats:
        if variable in grouping.constant:
            return data.variables[variable][examples]
        sums = sum_by(codes, data.range_of(variable)[1] * data.count)
        return np.where(is_new, sums.sum() / data.weight, (sums / grouping.weight)[codes[examples]])

    variables: dict[Node, Floats] = {Name(n): mean(Name(n)) for n in numeric_columns(data)}
    for variable, held in data.held_at(mean).items():
        variables[variable] = mean(variable) if variable in grouping.constant else held + zeros
    fitted = data.linear.codes[: len(data.design.effects)]  # a model without groups has a stand-in
    groups = tuple(np.where(is_new, -1 - np.arange(len(examples)), c[examples]) for c in fitted)
    others = frozenset(range(len(fitted))) - {factor, *grouping.enclosing}
    return QuestionRows(data, variables, groups, zeros, zeros + data.usual_size, zeros + 1, others)


def populations(data: Reduced, settings: Settings) -> list[tuple[str | None, QuestionRows]]:
    """The fitted rows without their groups: by each combination of covariates if those are few."""
    formula = data.design.formula
    offset = settable_offset(data)
    free = [v for v in formula.variables if not is_set(v, settings)]
    free_offset = offset is not None and not is_set(offset, settings)
    if free or free_offset:
        rows = QuestionRows.fitted(data, [v for v in data.variables if is_set(v, settings)])
    else:
        kept = data.observed
        codes = kept.linear.take(slice(1)).codes
        one = np.ones(1)
        rows = QuestionRows(
            data, {v: x[:1] for v, x in kept.variables.items()}, codes, 0 * one, one, one
        )
    if rows is None:
        raise InputError(
            f"The fit did not keep its {data.rows:,} rows, so say which covariates are meant, with at={{...}}."
        )
    rows = rows.at(settings).in_new_groups(np.zeros(len(rows), np.int64)).merged()[0]
    examples, kinds = distinct([*(rows.variables[v] for v in free), rows.offset])
    if len(examples) > MOST_KINDS:
        return [("covariates as in the data", rows)]

    def label(row: int) -> str | None:
        held = {v: rows.variables[v][row] for v in free}
        if offset and free_offset:
            held[offset] = rows.offset[row]
        return ", ".join(data.design.settings(held)) or None

    return [(label(row), rows.take(np.flatnonzero(kinds == k))) for k, row in enumerate(examples)]


def is_meta_analysis(engine: Collapsed) -> bool:
    """Estimates with known errors, whose groups differ in level alone, with a finite variance."""
    known = engine.request.formula.size_kind in ("se", "var") and not engine.likelihood.scale
    plain = engine.data.linear.inputs is None and all(
        term.name == INTERCEPT for term in engine.group_values
    )
    return known and plain and bool(engine.group_values) and (engine.request.effects_df or 3) > 2


def at_own_moderators(engine: Collapsed, term: GroupValue) -> bool:
    """Whether pictures show a study as its rows are, where the group table holds a moderator at zero."""
    data = engine.data
    return is_meta_analysis(engine) and bool(
        data.held_variables(term.factor, 0) or data.offset.any()
    )


def study_means(data: Reduced, factor: int, columns: Floats) -> Floats:
    """(p, J): each study's mean of the columns (p, R), by the precision of its rows."""
    codes = data.linear.codes[factor]
    weights = data.precisions * data.one
    sums = [sum_by(codes, weights * column) for column in columns]
    return np.reshape(
        sums, (len(columns), -1 if len(columns) else len(data.factors[factor]))
    ) / sum_by(codes, weights * data.one)


def shown_value(engine: Engine, term: GroupValue, groups: Index = slice(None)) -> Ask:
    """For each group's value, as the pictures and the report's words have it."""
    ask = engine.model.ask(term, groups)
    data = engine.data
    if not at_own_moderators(engine, term):
        return ask
    columns = {"x": data.linear.x, **data.linear.extras(), "offset": data.offset[None]}
    means = {
        name: study_means(data, term.factor, values)[:, groups] for name, values in columns.items()
    }
    linear = replace(
        ask.linear, x=means["x"], penalised=means.get("penalised"), offset=means["offset"][0]
    )
    return replace(ask, linear=linear)


def shown_at(engine: Engine, term: GroupValue) -> str:
    """Where `shown_value` holds the predictors that differ within groups."""
    return (
        "the studies' own moderators"
        if at_own_moderators(engine, term)
        else taken_at(engine.data, term)
    )


def refuse_column(data: Reduced, column: str, groups: str = "own") -> None:
    """Raises unless the column is a predictor that can change on its own."""
    formula = data.design.formula
    categorical = data.design.coding.categorical
    numeric = numeric_columns(data)
    known = [*categorical.values(), *sorted(numeric)]
    names_groups = any(column in keys for keys in formula.factors)
    if names_groups and (groups == "own" or column not in known):
        raise InputError(
            f"{quoted(column)} names groups. Compare two of them with contrast(), or make it a predictor alone, "
            f"as in '{column} + ({column} | segment)'."
        )
    if column not in known:
        raise InputError(
            f"The formula has no predictor {quoted(column)}.{suggestion(str(column), known)} It has {listing(known) or 'none'}."
        )
    others = [name for node in (formula.size, formula.offset) if node for name in columns_of(node)]
    if column in others:
        raise InputError(
            f"{quoted(column)} has two roles in this formula. Compare two calls of predict() instead."
        )


def seen_values(data: Reduced, column: str) -> Floats:
    """Of a column of numbers, in order. Where the fit kept only some rows, they include the extremes."""
    low, _, high = data.range_of(Name(column))
    return np.unique(np.concatenate([low, high, data.observed.variables[Name(column)]]))


def level_settings(data: Reduced, column: str) -> list[Settings]:
    """For each level of a category; none if the column is no category.

    A formula may use the column as a number too, as in factor(week) + (week | patient), or compare
    it with a label, as in I(arm == "b"). Those follow the level.
    """
    variables = [v for v, name in data.design.coding.categorical.items() if name == column]
    if not variables:
        return []
    levels = np.arange(float(len(data.design.levels[column])))
    settings: list[dict[Node, Floats | float]] = [
        dict.fromkeys(variables, float(level)) for level in levels
    ]
    real = data.count > 0
    for name in numeric_columns(data):
        if _source(data, name) == column:
            numbers = dict(
                zip(
                    data.variables[variables[0]][real],
                    data.range_of(Name(name))[0][real],
                    strict=True,
                )
            )
            for level, of_level in zip(levels, settings, strict=True):
                of_level[Name(name)] = numbers[level]
    return list(settings)


def levels_of(data: Reduced, column: str) -> dict[str, Level]:
    """Those that an effect compares, with the base first.

    A flag goes from 0 to 1, and any other number one up from where it is.
    """

    def set_to(settings: Settings) -> Level:
        return partial(QuestionRows.at, settings=settings)

    def one_more(rows: QuestionRows) -> QuestionRows:
        return rows.at({Name(column): rows.variables[Name(column)] + 1})

    if by_level := level_settings(data, column):
        return dict(zip(data.design.levels[column], map(set_to, by_level), strict=True))
    if np.isin(seen_values(data, column), (0, 1)).all():
        return {str(value): set_to({Name(column): value}) for value in (0, 1)}
    return {column: as_they_are, f"{column} + 1": one_more}


def as_they_are(rows: QuestionRows) -> QuestionRows:
    return rows


def balanced(rows: QuestionRows, settled: Settings) -> QuestionRows:
    """With equal weight on each combination of the categories, and numbers at their means; but for the `settled` ones.

    As in emmeans, a number that has only two values counts as a category.
    """
    data = rows.data
    choices: list[list[Settings]] = []
    categories = dict.fromkeys(data.design.coding.categorical.values())
    for name in categories:
        by_level = level_settings(data, name)
        if not settled.keys() & by_level[0].keys():
            choices.append(by_level)
    for name in numeric_columns(data):
        if Name(name) not in settled and _source(data, name) not in categories:
            values = seen_values(data, name)
            values = values if len(values) == 2 else data.mean_of(Name(name))
            choices.append([{Name(name): value} for value in values])
    count = math.prod(map(len, choices))
    if count * len(rows) > _MOST_BALANCED:
        raise InputError(
            f"Equal weights need {count * len(rows):,} combinations of categories and groups, past the "
            f"limit of {_MOST_BALANCED:,}. Use weights='rows', or set some categories with at={{...}}."
        )
    cells = [ChainMap(*map(dict, (*cell, settled))) for cell in product(*choices)]
    settings = {v: np.tile([cell[v] for cell in cells], len(rows)) for v in cells[0]}
    return rows.take(np.arange(len(rows)).repeat(count)).at(settings)
