"""For each term of the formula: the posterior mass that lies further out than zero.

Further out is by the Mahalanobis distance from the posterior mean. Under flat priors and normal rows
with a balanced design, that mass is the p-value of the classical F test (Box and Tiao, 1973).
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.special import chdtrc, fdtrc

from partialpool.analysis.answers.coefficients import parameter_draws
from partialpool.analysis.question.population import Population, column_moments
from partialpool.data.design import Column, Design
from partialpool.errors import InputError
from partialpool.inference.result import Result
from partialpool.numerics.arrays import Floats, consecutive, triangular_root
from partialpool.spec.expansion import factor_column
from partialpool.spec.syntax import Call, Node, show

_COUNTED = 100  # draws further out, from which their share is good to a tenth of itself


def _variable_name(variable: Node) -> str:
    """All the columns of one poly() share a name."""
    if isinstance(variable, Call):
        return factor_column(variable) or show(replace(variable, part=0))
    return show(variable)


def _term_name(design: Design, column: Column) -> str:
    variables = {variable for variable, _ in column.parts}
    for smooth in design.formula.smooths:
        for line in (smooth.x, Call("center", (smooth.x,))):
            if variables == {line, *smooth.by}:
                return smooth.name
    term = next(term for term in design.formula.terms if set(term) == variables)
    return ".".join(filter(None, [column.owner, ":".join(map(_variable_name, term))]))


def _mass_beyond_zero(draws: Floats, *, is_normal: bool) -> float:
    """From draws (K, df). Far out they are too few to count, so a multivariate t with their kurtosis goes on."""
    count, df = draws.shape
    mean = draws.mean(axis=0)
    root = triangular_root((draws - mean).T) / count**0.5
    distances = np.square(
        np.linalg.solve(root.T, np.vstack([0 * mean, draws]).T - mean[:, None])
    ).sum(axis=0)
    of_zero, of_draws = distances[0], distances[1:]
    beyond = int((of_draws > of_zero).sum())
    if beyond >= _COUNTED and not is_normal:
        return float(beyond / count)
    # A multivariate t with nu degrees of freedom has Mardia's kurtosis times (nu - 2) / (nu - 4).
    excess = np.mean(of_draws**2) / (df * (df + 2)) - 1
    if is_normal or excess <= 0:
        return float(chdtrc(df, of_zero))
    nu = 4 + 2 / excess
    return float(min(fdtrc(df, nu, of_zero / df * nu / (nu - 2)), _COUNTED / count))


def _of_smooth(result: Result, population: Population, label: str, columns: list[int]) -> Floats:
    """Draws of the curve's widest directions, as many as its effective degrees of freedom (Wood, 2013).

    The other directions are shrunk to nearly nothing, and would only dilute the test.
    """
    data = result.engine.data
    penalised = len(data.design.penalised)
    coefficients = population.coefficients[:, columns]
    curves = coefficients @ column_moments(data)[1][:, columns].T
    is_penalised = np.array(columns) < penalised
    # A penalised coefficient is free by the share of its prior variance that the data take away.
    prior_variance = np.mean(result.engine.value_of(f"sd({label})", population.theta) ** 2)
    left = coefficients[:, is_penalised].var(axis=0) / (prior_variance + 1e-300)
    freedom = max((1 - left).sum(), 0) if prior_variance else 0
    df = min((~is_penalised).sum() + round(freedom), len(columns))
    widest = np.linalg.eigh(np.atleast_2d(np.cov(curves.T)))[1][:, -df:]
    return np.asarray(curves @ widest)


def _draws_by_term(result: Result) -> dict[str, Floats]:
    design = result.engine.data.design
    penalised = len(design.penalised)
    places: dict[str, list[int]] = defaultdict(list)
    for place, column in enumerate(design.fixed, penalised):
        if column.parts:
            places[_term_name(design, column)].append(place)
    spans = consecutive(map(len, design.smooths.values()))
    for label, span in zip(design.smooths, spans, strict=True):
        places[label] += range(span.start, span.stop)
    population = Population.to_summarise(result, 1 + penalised + len(design.fixed))
    count = len(population.theta)
    draws = {
        name: _of_smooth(result, population, name, columns)
        if name in design.smooths
        else population.coefficients[:, columns]
        for name, columns in places.items()
    }
    own_names: dict[str, list[str]] = defaultdict(list)
    for parameter, own_columns in design.own.items():
        for column in (column for column in own_columns if column.parts):
            own_names[f"{parameter}.{_term_name(design, column)}"].append(
                f"{parameter}.{column.name}"
            )
    return draws | {
        term: parameter_draws(result, names, count) for term, names in own_names.items()
    }


def term_tests(result: Result) -> pl.DataFrame:
    if not (by_term := _draws_by_term(result)):
        raise InputError("The formula has no predictor to test. Its intercept is in population().")
    is_normal = bool(result.posterior.plugin)
    rows = []
    for name, draws in by_term.items():
        free = draws[
            :, np.ptp(draws, axis=0) > 1e-9 * np.abs(draws).max(axis=0)
        ]  # not given as known
        p_value = _mass_beyond_zero(free, is_normal=is_normal) if free.size else None
        rows.append((name, free.shape[1], p_value))
    return pl.DataFrame(
        rows, {"term": pl.String, "df": pl.Int64, "p_value": pl.Float64}, orient="row"
    )
