"""Checks of the rows given their groups: curvature, serial correlation, skew, heavy tails, unequal noise, extra
variation and zeros.

Under the model, the standardised residuals of one posterior draw are independent standard
normals. Each check averages a statistic's tail chance over draws.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc, ndtr, ndtri

from partialpool.analysis.question.drawing import shared_points
from partialpool.analysis.question.each_row import draw_arguments
from partialpool.analysis.question.held import numeric_columns
from partialpool.analysis.trust.faults import (
    ALARM,
    SERIAL,
    SMALL_DEPARTURE,
    UNEQUAL,
    Check,
    curvature,
    curve_remedy,
    heaviness,
    standard_powers,
)
from partialpool.data.reduced import Observed, Reduced
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import RIGHT, Outcomes
from partialpool.model.count_data import counts_of, repeat_statistic
from partialpool.numerics.arrays import Floats
from partialpool.solvers.tree.projection import project
from partialpool.spec.syntax import Name

RESIDUAL_DRAWS = 40
_FEW_DRAWS = 12  # where each takes a CDF of every row
_SKEWED = 0.5  # the least skewness that matters
_ALIKE = 0.1  # the least correlation between neighbours that matters
_FEWEST_PAIRS = 20  # of neighbours, to judge that correlation
_WIDER = "Add the covariates or groups that explain it."


def _quantile_residuals(outcomes: Outcomes, eta: Floats, own: list[Floats]) -> Floats:
    """Each row's normal score; at random within a count's step or a limit's tail (Dunn and Smyth, 1996)."""
    likelihood = outcomes.likelihood
    y = outcomes.y
    size = outcomes.size
    high = low = likelihood.tail(y, size, eta, *own, above=False)
    if likelihood.counts:
        low = high - np.exp(
            likelihood.log_density(y, size, eta, *own) + likelihood.constant(y, size)
        )
    if (marks := outcomes.censored) is not None:
        low = np.where(marks == RIGHT, high, low * (marks == 0))
        high = np.where(marks == RIGHT, 1, high)
    shares = low + (high - low) * np.random.default_rng(0).random(eta.shape)
    return ndtri(np.clip(shares, 1e-15, 1 - 1e-15))


@np.errstate(all="ignore")
def draw_residuals(
    result: Result, rows: Observed, most: int = RESIDUAL_DRAWS
) -> tuple[Floats, Floats, Floats]:
    """Fitted values and standardised residuals (draws, rows), and each row's weight in the fit."""
    likelihood = result.engine.likelihood
    merging = result.engine.data.merging
    points = shared_points(result, most if merging else min(most, _FEW_DRAWS))
    eta, own = draw_arguments(result, rows.linear, points)
    size = rows.linear.size + 0 * rows.y
    mean = likelihood.mean(size, eta, *own)
    if not merging:
        outcomes = Outcomes(likelihood, rows.y, size, rows.censored)
        return mean, _quantile_residuals(outcomes, eta, own), np.sqrt(size)
    if merging == "squares":
        precision = np.sqrt(size) / (own[0] if own else 1) + 0 * eta
        return mean, (likelihood.link.working(rows.y) - eta) * precision, precision.mean(axis=0)
    spread = np.sqrt(likelihood.variance(size, eta))
    return mean, (rows.y - size * mean) / np.maximum(spread, 1e-150), spread.mean(axis=0)


@np.errstate(all="ignore")
def normal_scores(result: Result, rows: Observed) -> Floats:
    """The counts' normal scores at one draw. Unlike their residuals, these are normal however few the events."""
    eta, own = draw_arguments(result, rows.linear, shared_points(result, 1))
    outcomes = Outcomes(result.engine.likelihood, rows.y, rows.linear.size + 0 * rows.y)
    return np.asarray(_quantile_residuals(outcomes, eta, own)[0])


@np.errstate(all="ignore")
def scores_above_zero(result: Result, rows: Observed) -> tuple[Observed, Floats]:
    """The counts above zero, and their normal scores given that. Extra zeros would hide their noise."""
    rows = rows.take(np.flatnonzero(rows.y > 0))
    likelihood = result.engine.likelihood
    eta, own = draw_arguments(result, rows.linear, shared_points(result, _FEW_DRAWS))
    outcomes = Outcomes(likelihood, rows.y, rows.linear.size + 0 * rows.y, rows.censored)
    beyond = ndtr(-_quantile_residuals(outcomes, eta, own))
    positive = likelihood.tail(0 * rows.y, outcomes.size, eta, *own, above=True)
    return rows, -ndtri(np.clip(beyond / positive, 1e-15, 1 - 1e-15))


def _skew(residuals: Floats) -> Check:
    centred = residuals - residuals.mean(axis=1, keepdims=True)
    # The mean less the median, since one wild row would decide a third moment.
    gap = -np.median(centred, axis=1) / (np.abs(centred).mean(axis=1) * (np.pi / 2) ** 0.5 + 1e-300)
    chance = float((2 * ndtr(-np.abs(gap) * (residuals.shape[1] / 0.571) ** 0.5)).mean())
    sentence = (
        f"The rows lie further {'above' if gap.mean() > 0 else 'below'} their group than on the other side, "
        "more than this family allows, so the intervals of new rows are off. Try another family, or a transformed response."
    )
    return Check(
        "skew in the rows", chance, chance < ALARM / 2 and 6 * abs(gap.mean()) > _SKEWED, sentence
    )


def _serial_checks(data: Reduced, rows: Observed, residuals: Floats) -> Iterator[Check]:
    """For each numeric column: do a group's neighbours along it have like residuals, or opposite ones?"""
    for name in numeric_columns(data):
        x = rows.variables[Name(name)]
        by_factor = []
        for factor, codes in zip(data.factors, rows.linear.codes, strict=True):
            order = np.lexsort((x, codes))
            pairs = np.flatnonzero((np.diff(codes[order]) == 0) & (np.diff(x[order]) > 0))
            if len(pairs) >= _FEWEST_PAIRS:
                products = residuals[:, order[pairs]] * residuals[:, order[pairs + 1]]
                correlations = products.mean(axis=1) / (residuals**2).mean(axis=1)
                # Scaled by their own size, so that wild rows or noisy groups raise no alarm.
                scores = products.sum(axis=1) / (np.linalg.norm(products, axis=1) + 1e-300)
                below = float(ndtr(scores).mean())
                by_factor.append((2 * min(below, 1 - below), correlations.mean(), factor.name))
        if by_factor:
            chance, correlation, groups = min(by_factor)
            chance = min(1, chance * len(by_factor))
            term = f"({plain(name)} | {plain(groups)})"
            fault = (
                "miss their curve alike, so intervals are too narrow, above all for forecasts. "
                f"Add rw{term} if such departures last, or ar1{term} if they fade."
                if correlation > 0
                else f"alternate about their curve, so forecasts and intervals are off. Add ar1{term}, whose rho may be negative."
            )
            sentence = (
                f"Within each {quoted(groups)}, rows that are neighbours in {quoted(name)} {fault}"
            )
            failed = bool(chance < ALARM and abs(correlation) > _ALIKE)
            yield Check(f"{SERIAL} in {plain(name)}", chance, failed, sentence)


def _spread(residuals: Floats) -> Check:
    squares = (residuals**2).sum(axis=1)
    rows = residuals.shape[1]
    chance = float(chdtrc(rows, squares).mean())
    sentence = f"Rows of one group vary more than this family allows, so the intervals are too narrow. {_WIDER}"
    return Check(
        "extra variation", chance, chance < ALARM and squares.mean() > 1.2 * rows, sentence
    )


@np.errstate(all="ignore")
def zeros(result: Result, rows: Observed) -> Check:
    """`rows` are counts of events, as the user gave them."""
    eta, own = draw_arguments(result, rows.linear, shared_points(result, _FEW_DRAWS))
    all_zero = Outcomes(result.engine.likelihood, 0 * rows.y, rows.linear.size + 0 * rows.y)
    chances = np.exp(all_zero.log_density(eta, own))
    seen = int((rows.y == 0).sum())
    excess = seen - chances.sum(axis=1)
    spread = np.sqrt((chances * (1 - chances)).sum(axis=1) + 0.25)
    chance = float((2 * ndtr(-np.abs(excess) / spread)).mean())
    failed = chance < ALARM and abs(excess.mean()) > max(4, SMALL_DEPARTURE * len(rows.y))
    finding = f"{seen / len(rows.y):.0%} of the rows are zero, where the model expects {chances.mean():.0%}, so the intervals are off."
    return Check(
        "zeros",
        chance,
        bool(failed),
        f"{finding} Add the covariates that explain the zeros.",
        finding,
    )


def row_checks(
    result: Result, rows: Observed, residuals: Floats, weights: Floats
) -> Iterator[Check]:
    engine = result.engine
    linear = rows.linear
    factors = engine.data.factors
    request = engine.request
    finest = max(range(len(factors)), key=lambda f: len(factors[f]), default=None)
    codes = (
        np.zeros(len(rows.y), dtype=np.int64)
        if finest is None
        else np.unique(linear.codes[finest], return_inverse=True)[1]
    )
    group_rows = np.bincount(codes)
    fixed = linear.with_penalised(len(engine.data.design.penalised))
    for name in map(Name, numeric_columns(engine.data)):
        x = rows.variables[name]
        factor = None if finest is None else factors[finest]
        columns = np.vstack([fixed, standard_powers(x)]) * weights
        if factor is None or finest is None:
            remedy = curve_remedy(request.formula, name.text, groups=None)
            yield from curvature(name.text, remedy, residuals, columns, columns)
        elif name not in factor.constant:  # what the groups' own effects could absorb says little
            aging = request.family == "normal" and x.min() >= 0 and len(factors) == 1
            remedy = curve_remedy(request.formula, name.text, factor.name if aging else None)
            projection = project(linear.z[finest] * weights, columns, codes, len(group_rows))
            kept = residuals[:, np.isin(codes, projection.residual_codes)]
            yield from curvature(
                name.text, remedy, kept, columns, projection.residual, projection.residual_codes
            )
    if engine.data.merging == "squares" and not request.formula.processes:
        yield from _serial_checks(engine.data, rows, residuals)
    likelihood = engine.likelihood
    normal = engine.data.merging == "squares" and not likelihood.scale
    if likelihood.counts and not engine.data.merging and not likelihood.ordered:
        yield _spread(residuals)
    if likelihood.counts or group_rows.max() < 2:
        return
    if len(rows.y) >= 20:
        yield _skew(residuals)
        excess, chances = heaviness(residuals)
        sentence = (
            f"Some rows lie much further from their group than {'normal noise' if normal else 'this family'} allows. "
            "Check them for errors"
        )
        if normal and engine.model.can_sample:
            sentence += "; if they belong to a few noisy groups, try noise='per-group', and else family='student-t'"
        sentence += "."
        failed = chances.mean() < ALARM and excess.mean() > SMALL_DEPARTURE
        yield Check("heavy tails in the rows", float(chances.mean()), bool(failed), sentence)
    if not request.own_noise and (several := group_rows >= 2).sum() >= 2:
        n = group_rows[several]
        variances = (
            np.array([np.bincount(codes, draw**2)[several] for draw in residuals]) / n + 1e-300
        )
        if request.formula.size is None:
            variances /= (variances @ n / n.sum())[:, None]
        bartlett = (variances - 1 - np.log(variances)) @ (n / (1 + 1 / (3 * n)))
        chance = float(chdtrc(len(n) - (request.formula.size is None), bartlett).mean())
        failed = chance < ALARM and (bartlett.mean() - len(n)) / n.sum() > SMALL_DEPARTURE / 2
        remedy = "Use noise='per-group'."
        if request.formula.size:
            remedy = "Check the errors that you gave."
        elif not engine.model.can_sample:
            remedy = "If the noise grows with the mean, fit its log."
        elif not normal:
            remedy = f"Give the noise a formula, as in '...; {likelihood.own[0].name} ~ x'."
        sentence = f"Some groups are noisier than the model says, so their intervals are too narrow, and others' too wide. {remedy}"
        yield Check(UNEQUAL, chance, bool(failed), sentence)


def _pearson(result: Result) -> tuple[float, float]:
    """For counts that add up: the statistic about the fitted means, and its degrees of freedom.

    An engine without fitted means gives it only among rows that were merged.
    """
    data = result.engine.data
    if data.merging != "sums":
        return 0.0, 0.0
    if not (fitted := result.engine.fitted(result.posterior.centre)):
        return repeat_statistic(data)
    likelihood = counts_of(data)
    mean = likelihood.link.value(fitted.eta)
    unit = likelihood.unit_variance(mean)
    # Rows that expect almost nothing, and single trials, make the statistic unreliable.
    used = (data.size * unit > 0.5 * data.count) & (data.size > likelihood.bounded * data.count)
    excess = data.squares - 2 * mean * data.y + mean**2 * data.size
    rows = float(data.count[used].sum())
    return float((excess[used] / unit[used]).sum()), rows - fitted.parameters * rows / data.weight


def extra_variation(result: Result) -> Iterator[Check]:
    """The excess must be both certain and large enough to matter."""
    statistic, freedom = _pearson(result)
    if freedom >= 1:
        chance = float(chdtrc(freedom, statistic))
        finding = (
            f"Rows of one group vary {statistic / freedom:.2g} times as much as counts alone would, "
            "so the intervals are too narrow."
        )
        failed = chance < ALARM / 4 and statistic > 1.25 * freedom
        yield Check("extra variation", chance, failed, f"{finding} {_WIDER}", finding)
