"""Holds someone's own MCMC draws against the exact posterior."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl
from scipy.special import betainc

from partialpool.analysis.findings import Diagnosis
from partialpool.errors import InputError, listing, plain, quoted, suggestion
from partialpool.inference.result import Result
from partialpool.inference.tables import population_summary, term_summaries
from partialpool.mcmc import chains
from partialpool.numerics.arrays import Floats

_LEVELS = np.array([0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975])
# This is the chance that correct draws are said to differ, at any quantity or level.
_FALSE_ALARM = 0.01
# Chains count as unmixed with fewer effective draws than this, or with a larger R-hat.
_FEWEST_EFFECTIVE = 100
_LARGEST_RHAT = 1.05
_SHORTEST_CHAIN = 20
_MOST_NOTES = 10
# An error of one SD in a quantile moves its share by the density there. These bound the normal
# density at each level: 0.4 at the median, and in the tails 2.5 times the tail's mass.
_DENSITIES = np.minimum(2.5 * np.minimum(_LEVELS, 1 - _LEVELS), 0.4)


def _variables(draws: Any) -> dict[str, Any]:
    if hasattr(draws, "posterior"):
        draws = draws["posterior"]
    if hasattr(draws, "data_vars"):
        return {str(name): v.transpose("chain", "draw", ...) for name, v in draws.data_vars.items()}
    if hasattr(draws, "columns"):
        return {str(name): draws[name] for name in draws.columns}
    if not isinstance(draws, Mapping):
        raise InputError("The draws must be ArviZ data, a data frame, or a dict of arrays.")
    return dict(draws)


def _by_group(name: str, variable: Any, labels: list[str]) -> Iterator[tuple[str, Floats]]:
    """The last axis runs over the groups: by its labels if it has ours, else in our order."""
    values = np.asarray(variable, dtype=np.float64)
    if values.ndim < 2 or values.shape[-1] != len(labels):
        raise InputError(
            f"{quoted(name)} has the shape {values.shape}, but its last axis should hold the {len(labels):,} groups."
        )
    if hasattr(variable, "dims"):
        theirs = [str(label) for label in variable[variable.dims[-1]].values]
        labels = theirs if set(theirs) == set(labels) else labels
    return zip(labels, np.moveaxis(values, -1, 0), strict=True)


def _matched(
    result: Result, draws: Any, names: Mapping[str, str] | None, exact: Mapping[str, Floats]
) -> dict[str, Floats]:
    """Draws (chains, n) by our names."""
    variables = _variables(draws)
    engine = result.engine
    vectors = {}
    for value in engine.group_values:
        factor = engine.data.factors[value.factor]
        vectors[f"{value.name}|{factor.name}"] = (factor, value)
    pairs = {name: name for name in variables if name in exact or name in vectors}
    for theirs, ours in (names or {}).items():
        if theirs not in variables or (ours not in exact and ours not in vectors):
            known = [*(p.name for p in engine.parameters if p.name in exact), *vectors]
            raise InputError(
                f"Can't match {quoted(theirs)} to {quoted(ours)}.{suggestion(ours, known)} names maps your "
                f"variables, {listing(variables)}, to ours, {listing(known)}."
            )
        pairs[theirs] = ours
    matched: dict[str, Any] = {}
    for theirs, ours in pairs.items():
        if ours in vectors:
            factor, value = vectors[ours]
            columns = _by_group(theirs, variables[theirs], factor.labels.to_list())
            matched |= {f"{factor.name}/{label}/{value.name}": values for label, values in columns}
        else:
            matched[ours] = variables[theirs]
    matched = {
        name: np.atleast_2d(np.asarray(values, dtype=np.float64))
        for name, values in matched.items()
    }
    for name, values in matched.items():
        if values.ndim > 2 or values.shape[1] < _SHORTEST_CHAIN or not np.isfinite(values).all():
            raise InputError(
                f"The draws of {quoted(name)} must be finite, shaped (chains, draws), "
                f"with {_SHORTEST_CHAIN} or more in a chain."
            )
    if not matched:
        raise InputError(
            f"None of {listing(variables)} is a name of this fit. Map them with names={{yours: ours}}."
        )
    return matched


def _exact(result: Result) -> dict[str, Floats]:
    """Mean, SD and quantiles of everything that is not known."""
    engine = result.engine
    levels = list(_LEVELS)
    summary = population_summary(result.posterior, levels).T
    exact = {
        p.name: row for p, row in zip(engine.parameters, summary, strict=True) if p.known is None
    }
    for term, rows in zip(
        engine.group_values, term_summaries(result.posterior, levels), strict=True
    ):
        factor = engine.data.factors[term.factor]
        exact |= zip(f"{factor.name}/" + factor.labels + f"/{term.name}", rows[:-1].T, strict=True)
    return exact


def _judged(
    name: str, values: Floats, exact: Floats, error: float, quantities: int
) -> dict[str, Any]:
    """The table's row for one of so many `quantities`. `error` is that of its `exact` summary, in SDs.

    The share of draws below each exact quantile is binomial, in as many trials as are effective.
    """
    quantiles = exact[2:]
    below = values <= quantiles[:, None, None]
    shares = below.mean(axis=(1, 2))
    ess = float(chains.bulk_ess(values))
    # A tail that was never visited looks perfectly mixed, so the bulk sets a ceiling.
    trials = np.minimum(chains.ess(below), ess)
    hits = shares * trials
    slack = error * _DENSITIES
    too_few = betainc(trials - hits + 1e-12, hits + 1, 1 - _LEVELS + slack)
    too_many = betainc(hits + 1e-12, trials - hits + 1, _LEVELS + slack)
    chances = 2 * np.minimum(too_few, too_many)
    worst = int(chances.argmin())
    rhat = float(chains.rhat(values))
    if chances[worst] < _FALSE_ALARM / (quantities * len(_LEVELS)):
        verdict = "differs"
    elif ess < _FEWEST_EFFECTIVE or rhat > _LARGEST_RHAT:
        verdict = "unmixed"
    else:
        verdict = "agrees"
    return {
        "quantity": name,
        "verdict": verdict,
        "mean": float(values.mean()),
        "exact_mean": float(exact[0]),
        "ess": ess,
        "rhat": rhat,
        "below": float(quantiles[worst]),
        "share": float(shares[worst]),
        "exact_share": float(_LEVELS[worst]),
    }


def _notes(bad: list[dict[str, Any]]) -> list[str]:
    """`bad` has the table's rows that do not agree."""
    if not bad:
        return ["All quantities agree with the exact posterior, within Monte Carlo error."]
    notes = [
        f"{plain(row['quantity'])} differs from the exact posterior: {row['share']:.1%} of the draws lie below "
        f"{row['below']:.3g}, where {row['exact_share']:.1%} belong."
        for row in bad
        if row["verdict"] == "differs"
    ]
    if (more := len(notes) - _MOST_NOTES) > 0:
        notes[_MOST_NOTES:] = [f"The table has {more:,} more that differ."]
    if unmixed := [row["quantity"] for row in bad if row["verdict"] == "unmixed"]:
        notes.append(
            f"The chains have not mixed for {listing(unmixed)}, so they can't be trusted there."
        )
    notes.append(
        "Check that the model and the priors are the same. If they are, and a small SD is missed, "
        "try the non-centered form; pp.funnel says for which groups."
    )
    return notes


def audit(result: Result, draws: Any, names: Mapping[str, str] | None) -> Diagnosis:
    accuracy = result.posterior.accuracy
    if result.engine.request.method != "bayes" or accuracy.draws:
        raise InputError(
            "An audit needs the exact posterior, which this fit's method does not give."
        )
    exact = _exact(result)
    matched = _matched(result, draws, names, exact)
    rows = [
        _judged(name, values, exact[name], accuracy.error, quantities=len(matched))
        for name, values in matched.items()
    ]
    bad = [row for row in rows if row["verdict"] != "agrees"]
    return Diagnosis(pl.DataFrame(rows), _notes(bad), [str(row["quantity"]) for row in bad])
