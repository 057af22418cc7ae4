"""Questions about the population's parameters: contrasts, chances, and ratios."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from partialpool.analysis.question.drawing import (
    all_draws,
    shared_points,
    summarise_draws,
    summary_columns,
)
from partialpool.engines.base import Collapsed
from partialpool.errors import InputError, quoted
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import choice, probabilities
from partialpool.spec.syntax import show

_DRAWS = 25_000  # which give a probability a standard error of at most 0.003
_WIDEST = 2.0  # SD of a log, beyond which the far tail decides the mean of its exponential
_RATIOS = {"logit": ("odds", "odds ratio"), "cloglog": ("cumulative hazard", "hazard ratio")}


def base_levels(engine: Collapsed) -> list[str]:
    """Such as "arm[a]": the levels from which the others' coefficients are differences, and so zero."""
    design = engine.data.design
    return [
        f"{name}[{design.levels[name][0]}]"
        for variable, name in design.coding.categorical.items()
        if any(column.parts == {(variable, 1)} and not column.owner for column in design.fixed)
        and not design.has_base(variable, design.fixed)
    ]


def names_of(engine: Collapsed) -> list[str]:
    return [*(parameter.name for parameter in engine.parameters), *base_levels(engine)]


def are_named(engine: Collapsed, *given: object) -> bool:
    """Whether some of these is a parameter's name, and none of those also a group's label."""
    named = [name for name in given if isinstance(name, str) and name in names_of(engine)]
    return bool(named) and not any(
        n in factor.labels for n in named for factor in engine.data.factors
    )


def is_meant(engine: Collapsed, term: str | None, factor: str | None) -> bool:
    """Whether a question is about a parameter of the population, and not about groups."""
    if factor is None:
        return term in names_of(engine) and all(value.name != term for value in engine.group_values)
    return factor == "population" and all(f.name != factor for f in engine.data.factors)


def parameter_draws(result: Result, names: Sequence[str], count: int = _DRAWS) -> Floats:
    """(draws, names)"""
    engine = result.engine
    all_names = names_of(result.engine)
    places = np.array([all_names.index(choice("parameter", name, all_names)) for name in names])
    points = shared_points(result, count)
    integrated = len(engine.integrated)
    draws = np.zeros((len(points), len(places)))
    is_integrated = places < integrated
    is_reported = ~is_integrated & (places < len(engine.parameters))
    reported = engine.report(result.posterior.theta(points))
    draws[:, is_reported] = reported[places[is_reported] - integrated].T
    if is_integrated.any():
        ask = engine.model.ask_coefficients()
        (draws[:, is_integrated],) = all_draws(
            result, points, [replace(ask, linear=ask.linear.take(places[is_integrated]))]
        )
    return draws


def contrast(result: Result, a: str, b: str, level: float) -> pl.DataFrame:
    if a == b:
        raise InputError(f"A contrast needs two parameters, but both are {quoted(a)}.")
    difference = np.diff(parameter_draws(result, [b, a]))
    summary = summary_columns(summarise_draws(difference, probabilities(level)))
    return pl.DataFrame(
        {"a": a, "b": b, **summary, "p_greater": (np.sign(difference).mean() + 1) / 2}
    )


def probability(result: Result, name: str, low: float, high: float) -> pl.DataFrame:
    values = parameter_draws(result, [name])
    return pl.DataFrame(
        {"parameter": [name], "probability": ((values > low) & (values < high)).mean()}
    )


def exponentiated(result: Result, table: pl.DataFrame) -> pl.DataFrame:
    """The population table with each coefficient as a ratio, and a column that names the scales."""
    engine = result.engine
    design = result.engine.data.design
    link = engine.likelihood.link.name
    value = engine.likelihood.centre if engine.likelihood.scale else "value"
    # Estimates with known errors may be logs already.
    logged = design.formula.size or show(design.formula.response).startswith("log(")
    if link == "probit" or design.formula.curve or (link == "identity" and not logged):
        raise InputError(
            "These coefficients are no logs, so exp() gives no ratios. Use effect(column, kind='ratio')."
        )
    base, ratio = _RATIOS.get(
        link, (value, f"{value} ratio" if engine.likelihood.scale else "ratio")
    )
    scales = {
        c.name: base
        if len(c.parts) < 2 and all(design.has_base(v, design.fixed) for v, _ in c.parts)
        else ratio
        for c in design.fixed
    }
    is_coefficient = table["parameter"].is_in(list(scales))
    numbers = table.drop("parameter").to_numpy().astype(float)
    if is_coefficient.any():
        logs = numbers[is_coefficient.to_numpy()]
        drawn = parameter_draws(result, table["parameter"].filter(is_coefficient).to_list())
        if engine.likelihood.ordered and link == "cloglog":
            # A positive coefficient goes with later levels, and so with a lower hazard.
            logs = logs[:, [0, 1, 4, 3, 2]] * [-1, 1, -1, -1, -1]
            drawn = -drawn
        with np.errstate(all="ignore"):
            scores = (drawn - drawn.mean(axis=0)) / drawn.std(axis=0)
            if result.posterior.plugin:  # a point estimate and Wald's interval
                moments = np.exp(logs[:, 0]) * np.array([np.ones(len(logs)), logs[:, 1]])
            else:
                values = np.exp(logs[:, 0] + logs[:, 1] * np.nan_to_num(scores))
                moments = np.where(
                    logs[:, 1] < _WIDEST, [values.mean(axis=0), values.std(axis=0)], np.inf
                )
            numbers[is_coefficient.to_numpy()] = np.hstack([moments.T, np.exp(logs[:, 2:])])
    transformed = pl.DataFrame(numbers, table.columns[1:], orient="row").fill_nan(None)
    scale = table["parameter"].replace_strict(
        scales, default="not transformed", return_dtype=pl.String
    )
    return table.select("parameter").hstack(transformed).with_columns(scale=scale)
