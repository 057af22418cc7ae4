"""Rows that would prove that there is no noise, to a term that can pass through every row."""

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, counted, quoted
from partialpool.numerics.arrays import Bools, Floats, Ints

_USUAL_BASELINES = (0, 1, 100)  # of a change, a share and a percentage
_BY_CHANCE = 1e-3  # ties that are less likely than this are taken to hold by definition


def baseline_rows(data: Reduced, codes: Ints, times: Floats) -> Bools:
    """Those at the first time, if they hold by definition, as a change of 0 or a share of 100% does.

    Most groups must start at that one value, and unless it is a usual one, too many of them for
    rounded readings to tie by chance.
    """
    y = _responses(data)
    first: Bools = times == times.min()
    baseline = y[first][0]
    at_baseline = np.isclose(y, baseline, rtol=1e-12, atol=0)
    order = np.lexsort((times, codes))
    starts_there = at_baseline[order[np.diff(codes[order], prepend=-1) > 0]]
    if first.sum() < 2 or first.all() or not at_baseline[first].all() or starts_there.mean() <= 0.5:
        return np.zeros(len(y), bool)
    counts = np.unique(y[~first], return_counts=True)[1]
    chance_of_tie = counts @ (counts - 1) / max(counts.sum() * (counts.sum() - 1), 1)
    is_usual = np.isclose(baseline, _USUAL_BASELINES).any()
    by_definition = is_usual or chance_of_tie ** (starts_there.sum() - 1) < _BY_CHANCE
    return first if by_definition else np.zeros(len(y), bool)


def refuse_repeats(data: Reduced, factor: int, levels: Ints, measured: Bools, term: str) -> None:
    """If the `measured` rows that share a level always agree, sigma falls to zero."""
    y = _responses(data)
    if data.censored is not None:  # rows that end at one limit may well agree
        measured = measured & (data.censored == 0)
    order = np.flatnonzero(measured)
    order = order[np.argsort(levels[order], kind="stable")]
    shares_level = np.diff(levels[order]) == 0
    repeats = order[1:][shares_level]
    originals = order[:-1][shares_level]
    if not np.allclose(y[repeats], y[originals], rtol=1e-14, atol=0):
        return
    proof = f"To {term}() that would prove that there is no noise."
    if not data.design.formula.weights:  # equal rows may have been merged into one
        repeats = np.append(repeats, np.repeat(order, data.count[order].astype(np.int64) - 1))
    if len(repeats):
        label = quoted(data.factors[factor].labels[int(data.linear.codes[factor][repeats[0]])])
        raise InputError(
            f"{counted(len(repeats), 'row')} repeat{'s' * (len(repeats) == 1)} another's group, time and value, "
            f"first in {label}. {proof} Remove the duplicates."
        )
    if data.count[order].sum() > len(order) + 0.5:
        raise InputError(
            f"Weights that average more than 1 stand for repeated rows. {proof} For sampling weights, "
            "write survey(); for rows of unequal precision, use se()."
        )


def _responses(data: Reduced) -> Floats:
    """Normal rows carry the root of their weight, as the intercept's column does."""
    return data.y / data.one
