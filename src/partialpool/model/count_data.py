"""What counts and other rows that are not normal share: raw estimates, no pooling, separation and notes."""

import math
from collections.abc import Sequence

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, listing, plain, quoted
from partialpool.likelihoods.base import Likelihood
from partialpool.likelihoods.counts import Counts
from partialpool.model.tails import Tail
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.request import Request
from partialpool.spec.options import PLUG_INS
from partialpool.spec.syntax import show
from partialpool.terms.glmm_coefficients import GlmmCoefficients


def totals(data: Reduced, factor: int) -> tuple[Floats, Floats]:
    codes, weighted = data.linear.codes[factor], data.outcomes.weighted
    return sum_by(codes, weighted(data.y)), sum_by(codes, weighted(data.size))


def counts_of(data: Reduced) -> Counts:
    assert isinstance(data.likelihood, Counts)
    return data.likelihood


def ratio(y: Floats, size: Floats) -> Floats:
    return np.asarray(np.divide(y, size, out=np.full(len(y), np.nan), where=size > 0))


def _escape(x: Floats, sign: Floats) -> Floats | None:
    """A direction that moves no row with sign 0, and the others only as their signs allow."""
    pinned = x[:, sign == 0]
    values, vectors = np.linalg.eigh(pinned @ pinned.T)
    loose = vectors[:, values <= 1e-12 * values.max(initial=0)]
    moves = (loose.T @ x[:, sign != 0]) * sign[sign != 0]
    if not moves.size:
        return None
    gain = moves.sum(axis=1)
    if len(moves) == 1:
        tolerance = 1e-9 * np.abs(moves).max()
        return (
            loose @ np.sign(gain)
            if (moves * np.sign(gain) >= -tolerance).all() and gain[0]
            else None
        )
    from scipy.optimize import linprog

    active = np.arange(0, moves.shape[1], moves.shape[1] // 200 + 1)
    while True:  # add the rows that object, as most data settle the matter in a few
        best = linprog(-gain, -moves[:, active].T, np.zeros(len(active)), bounds=(-1, 1))
        if best.x is None or gain @ best.x < 1e-6:
            return None
        margins = best.x @ moves
        if margins.min() > -1e-6:
            return np.asarray(loose @ best.x)
        active = np.append(active, np.argsort(margins)[:100])


def separated(
    data: Reduced,
    block: GlmmCoefficients,
    kinds: Sequence[str] | None = None,
) -> list[str]:
    """The coefficients, among those with these kinds of prior, that the data push without end."""
    names = [p.name for p, free in zip(block.parameters, block.basis.free, strict=True) if free]
    chosen = [i for i, prior in enumerate(block.priors) if kinds is None or prior.kind in kinds]
    if not chosen or data.two_sided:
        return []
    directions = np.linalg.inv(block.rows)[:, chosen]
    directions = np.linalg.qr(directions)[0]
    rows = np.isfinite(sign := data.outcomes.sides)
    escape = _escape(directions.T @ block.x[:, rows], sign[rows])
    if escape is None:
        return []
    x = data.linear.x[block.basis.free]
    spreads = np.where(np.ptp(x, axis=1) > 0, x.std(axis=1), 1)
    moved = np.abs(block.basis.transform[block.basis.free] @ directions @ escape) * spreads
    return [name for name, size in zip(names, moved, strict=True) if size > 1e-5 * moved.max()]


def separation_tails(request: Request, data: Reduced, block: GlmmCoefficients) -> list[Tail]:
    """A separated coefficient keeps its prior's tail."""
    levels = data.design.coding.levels
    empty = [level for k, level in enumerate(levels) if not (data.y == k).any()]
    if request.method in PLUG_INS and empty:
        raise InputError(
            f"The likelihood has no maximum: no row has the level {listing(empty)}. "
            "Leave it out of the levels, or use method='bayes'."
        )
    if request.method in PLUG_INS and (names := separated(data, block)):
        raise InputError(
            f"The likelihood has no maximum: the data push {listing(names)} without end "
            "(separation, no events, or only censored rows). Use method='bayes', whose priors keep it finite."
        )
    if names := separated(data, block, ["flat"]):
        return [Tail((), tuple(names), -1)]
    names = separated(data, block, ["flat", "student_t"])
    bound = min((p.moments for p in block.priors if p.kind == "student_t"), default=math.inf)
    return [Tail((), tuple(names), bound)] if names else []


def rate_tails(likelihood: Likelihood, block: GlmmCoefficients, pinned: bool) -> list[Tail]:
    """A rate that no data bound is exp of its coefficients, whose priors may be too heavy for it."""
    return [
        Tail((axis,), (), 1 / prior.arguments[1] if prior.kind == "logistic" else 0.5)
        for axis, prior in enumerate(block.priors[:1])
        if prior.kind != "normal" and not likelihood.bounded and not pinned
    ]


def success_notes(data: Reduced) -> list[str]:
    """1 and true need no saying."""
    name, success = plain(show(data.design.formula.response)), data.design.coding.success
    if success is None or success.lower() in ("1", "true"):
        return []
    return [f"A success is {name} = {quoted(success)}: every proportion is that of this outcome."]


def count_notes(data: Reduced, block: GlmmCoefficients) -> list[str]:
    likelihood, (side,) = data.likelihood, data.outcomes.sides_by(np.zeros(len(data.y), np.int64))
    if side != 0 and likelihood.counts and not likelihood.ordered:
        what = (
            "only successes"
            if side > 0
            else "no counts above 1"
            if data.y.any()
            else "no events at all"
        )
        return [
            f"There are {what}, so the data give a limit on one side only. The other end of each "
            "interval, and the estimate, come from the prior."
        ]
    if names := separated(data, block):
        outcome = "one outcome" if data.censored is None else "censored rows"
        return [
            f"Separation: some values of {listing(names)} go with {outcome} only, so the data limit "
            "the effect on one side. The other end of its interval comes from the prior; state your own."
        ]
    return []


def repeat_statistic(data: Reduced) -> tuple[float, float]:
    """Pearson's statistic and its degrees of freedom, among rows that were merged."""
    share, likelihood = ratio(data.y, data.size), counts_of(data)
    rarer = np.minimum(data.y, data.size - data.y) if likelihood.bounded else data.y
    usable: Ints = np.flatnonzero((data.count > 1) & (rarer >= data.count / 2) & (rarer > 1))
    if likelihood.bounded:  # single trials can't vary more than they must
        usable = usable[data.size[usable] > data.count[usable]]
    share = share[usable]
    excess = (data.squares[usable] - share * data.y[usable]) / likelihood.unit_variance(share)
    return float(excess.sum()), float((data.count[usable] - 1).sum())
