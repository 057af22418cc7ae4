"""What counts and other rows that are not normal share: totals, separation and notes."""

import math
from collections.abc import Sequence
from itertools import compress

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
from partialpool.terms.coefficients.glmm import GlmmCoefficients


def totals(data: Reduced, factor: int) -> tuple[Floats, Floats]:
    """(J,) each: the groups' sums of y and of size."""
    codes = data.linear.codes[factor]
    weighted = data.outcomes.weighted
    return sum_by(codes, weighted(data.y)), sum_by(codes, weighted(data.size))


def counts_of(data: Reduced) -> Counts:
    assert isinstance(data.likelihood, Counts)
    return data.likelihood


def ratio(y: Floats, size: Floats) -> Floats:
    return np.asarray(np.divide(y, size, out=np.full(len(y), np.nan), where=size > 0))


def _separating_direction(x: Floats, sides: Floats) -> Floats | None:
    """A direction along which the likelihood rises without end, if there is one.

    It leaves the eta of each row with the side 0 as it is, and moves the others only toward their sides.
    """
    two_sided = x[:, sides == 0]
    eigenvalues, vectors = np.linalg.eigh(two_sided @ two_sided.T)
    null_space = vectors[:, eigenvalues <= 1e-12 * eigenvalues.max(initial=0)]
    # How far each of those directions moves each one-sided row toward its side.
    moves = (null_space.T @ x[:, sides != 0]) * sides[sides != 0]
    if not moves.size:
        return None
    gain = moves.sum(axis=1)
    if len(moves) == 1:
        tolerance = 1e-9 * np.abs(moves).max()
        all_agree = (moves * np.sign(gain) >= -tolerance).all()
        return null_space @ np.sign(gain) if all_agree and gain[0] else None
    from scipy.optimize import linprog

    # A few rows settle the matter for most data, so rows join only once a solution moves them wrongly.
    active = np.arange(0, moves.shape[1], moves.shape[1] // 200 + 1)
    while True:
        best = linprog(-gain, A_ub=-moves[:, active].T, b_ub=np.zeros(len(active)), bounds=(-1, 1))
        if best.x is None or gain @ best.x < 1e-6:
            return None
        margins = best.x @ moves
        if margins.min() > -1e-6:
            return np.asarray(null_space @ best.x)
        active = np.append(active, np.argsort(margins)[:100])


def separated(
    data: Reduced, block: GlmmCoefficients, kinds: Sequence[str] | None = None
) -> list[str]:
    """The coefficients, among those with these kinds of prior, that the data push without end."""
    chosen = [i for i, prior in enumerate(block.priors) if kinds is None or prior.kind in kinds]
    if not chosen or data.two_sided:
        return []
    # The directions of gamma along which only the chosen priors change.
    directions = np.linalg.qr(np.linalg.inv(block.rows)[:, chosen])[0]
    sides = data.outcomes.sides
    informative = np.isfinite(sides)
    separating = _separating_direction(directions.T @ block.x[:, informative], sides[informative])
    if separating is None:
        return []
    free = block.basis.free
    x = data.linear.x[free]
    spreads = np.where(np.ptp(x, axis=1) > 0, x.std(axis=1), 1)
    moved = np.abs(block.basis.transform[free] @ directions @ separating) * spreads
    names = [parameter.name for parameter in compress(block.parameters, free)]
    return list(compress(names, moved > 1e-5 * moved.max()))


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
    if names := separated(data, block, kinds=["flat"]):
        return [Tail((), tuple(names), bound=-1)]  # the posterior is improper
    names = separated(data, block, kinds=["flat", "student_t"])
    bound = min((p.moments for p in block.priors if p.kind == "student_t"), default=math.inf)
    return [Tail((), tuple(names), bound)] if names else []


def rate_tails(likelihood: Likelihood, block: GlmmCoefficients, pinned: bool) -> list[Tail]:
    """A rate that no data bound is exp of its coefficients, whose priors may be too heavy for it."""
    if likelihood.bounded or pinned or not block.priors or block.priors[0].kind == "normal":
        return []
    prior = block.priors[0]
    bound = 1 / prior.arguments[1] if prior.kind == "logistic" else 0.5
    return [Tail(axes=(0,), names=(), bound=bound)]


def success_notes(data: Reduced) -> list[str]:
    """Says which outcome counts as a success, unless that is 1 or true."""
    name = plain(show(data.design.formula.response))
    success = data.design.coding.success
    if success is None or success.lower() in ("1", "true"):
        return []
    return [f"A success is {name} = {quoted(success)}: every proportion is that of this outcome."]


def count_notes(data: Reduced, separated_names: list[str]) -> list[str]:
    (side,) = data.outcomes.sides_by(np.zeros(len(data.y), np.int64))  # of all rows together
    if side != 0 and data.likelihood.counts and not data.likelihood.ordered:
        if side > 0:
            what = "only successes"
        elif data.y.any():
            what = "no counts above 1"
        else:
            what = "no events at all"
        return [
            f"There are {what}, so the data give a limit on one side only. The other end of each "
            "interval, and the estimate, come from the prior."
        ]
    if separated_names:
        names = listing(separated_names)
        outcome = "one outcome" if data.censored is None else "censored rows"
        return [
            f"Separation: some values of {names} go with {outcome} only, so the data limit "
            "the effect on one side. The other end of its interval comes from the prior; state your own."
        ]
    return []


def repeat_statistic(data: Reduced) -> tuple[float, float]:
    """Pearson's statistic and its degrees of freedom, among rows that were merged."""
    likelihood = counts_of(data)
    rarer = np.minimum(data.y, data.size - data.y) if likelihood.bounded else data.y
    usable: Ints = np.flatnonzero((data.count > 1) & (rarer >= data.count / 2) & (rarer > 1))
    if likelihood.bounded:  # single trials can't vary more than they must
        usable = usable[data.size[usable] > data.count[usable]]
    share = ratio(data.y, data.size)[usable]
    excess = (data.squares[usable] - share * data.y[usable]) / likelihood.unit_variance(share)
    return float(excess.sum()), float((data.count[usable] - 1).sum())
