"""Whether the noise differs with a predictor.

Where the noise enters the mean, as in a lognormal, one sigma for two arms gives a wrong lift.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from partialpool.analysis.question.held import numeric_columns
from partialpool.analysis.trust.faults import ALARM, NOISE, Check
from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Observed
from partialpool.engines.base import Collapsed
from partialpool.errors import plain, quoted
from partialpool.likelihoods.base import Likelihood
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.spec.syntax import Name, Node, show

_FEWEST_ROWS = 20
_FEWEST_EACH = 5  # rows, on average, at each of a predictor's values
_BINS = 3  # into which a number's values are sorted
# The least variation in the noise's size that matters, as a share of it: half the gap between two arms.
_MATTERS = 0.08
_MATTERS_TO_THE_MEAN = 0.015


def noise_parameter(likelihood: Likelihood) -> str | None:
    """The name of the family's own parameter that says how far rows lie from their mean."""
    candidates = (p for p in likelihood.own if p.kind in ("spread", "excess", "shape"))
    return next((p.name for p in candidates if not p.levels_off), None)


def noise_enters_the_mean(engine: Collapsed) -> bool:
    """As it does in a lognormal, or when log(y) is turned back into y."""
    transformed = not isinstance(engine.request.formula.response, Name)
    return not engine.likelihood.counts and (transformed or not engine.likelihood.plain_mean)


def _bins(x: Floats) -> Ints:
    values, places = np.unique(x, return_inverse=True)
    if len(values) <= _BINS:
        return places
    counts = np.bincount(places)
    middle_ranks = (counts.cumsum() - counts / 2) / len(x)
    return np.asarray(_BINS * middle_ranks, np.int64)[places]


def _compare(sizes: Floats, bins: Ints) -> tuple[float, float]:
    """Levene's test on the residuals' sizes (draws, rows), which heavy tails don't mislead.

    It gives the p-value, and by what share the bins' mean sizes vary beyond chance.
    """
    rows = np.bincount(bins)
    mean = sizes.mean(axis=1)
    means = np.array([sum_by(bins, draw) for draw in sizes]) / rows
    variance = sizes.var(axis=1) + 1e-300
    statistic = (means - mean[:, None]) ** 2 @ rows / variance
    # Each bin counts alike here, since a small arm's answer matters as much as a large one's.
    spread = means.var(axis=1) - variance * np.mean(1 / rows) * (1 - 1 / len(rows))
    share = np.sqrt(max(spread.mean(), 0)) / (mean.mean() + 1e-300)
    return float(chdtrc(len(rows) - 1, statistic).mean()), float(share)


def noise_checks(engine: Collapsed, rows: Observed, residuals: Floats) -> Iterator[Check]:
    """One for each predictor. `residuals` (draws, rows) are standard normals if the model is right."""
    design = engine.data.design
    parameter = noise_parameter(engine.likelihood)
    if parameter is None or engine.request.own_noise or len(rows.y) < _FEWEST_ROWS:
        return
    predictors: dict[Node, Ints] = {
        Name(name): _bins(rows.variables[Name(name)]) for name in numeric_columns(engine.data)
    }
    predictors |= {v: rows.variables[v].astype(np.int64) for v in design.coding.categorical}
    to_mean = noise_enters_the_mean(engine)
    formula = design.formula
    for variable, bins in predictors.items():
        levels, bins = rank_integers(bins)
        if not 2 <= len(levels) <= len(bins) / _FEWEST_EACH:
            continue
        chance, share = _compare(np.abs(residuals), bins)
        chance = min(1, chance * len(predictors))
        failed = chance < ALARM and share > (_MATTERS_TO_THE_MEAN if to_mean else _MATTERS)
        name = plain(show(variable))
        term = f"I({name})" if name in formula.matches else name
        remedy = f"Add '; {parameter} ~ {term}' to the formula."
        if formula.curve:  # which has one sigma
            remedy = "If the noise grows with the mean, fit its log."
        elif parameter in formula.own:
            remedy = f"Let the formula for {parameter} follow it."
        harm = (
            "the means, which depend on the noise, are wrong"
            if to_mean
            else "some intervals are too narrow"
        )
        sentence = f"The noise differs with {quoted(name)} in a way that the model misses, so {harm}. {remedy}"
        yield Check(f"{NOISE} {term}", chance, failed, sentence)
