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
from partialpool.engines.base import Engine
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import RIGHT, Outcomes
from partialpool.model.count_data import counts_of, repeat_statistic
from partialpool.numerics.arrays import Floats, Ints
from partialpool.solvers.tree.projection import project
from partialpool.spec.syntax import Name

RESIDUAL_DRAWS = 40
_FEW_DRAWS = 12  # Where a draw takes a CDF of every row, only this many are affordable.

# Among many rows any flaw is detectable, so a check fails only if the flaw also has this size.
_SKEWED = 0.5  # the skewness
_ALIKE = 0.1  # the correlation between neighbours
_EXTRA_SQUARES = 1.2  # the mean square of the quantile residuals
_EXTRA_PEARSON = 1.25  # Pearson's statistic over its degrees of freedom
_EXTRA_ZEROS = 4  # the surplus or shortage of zeros, in rows

# The checks rest on normal approximations, which need this many pairs of neighbours, or rows.
_FEWEST_PAIRS = 20
_FEWEST_ROWS = 20
_LEAST_VARIANCE = 0.5  # Pearson's statistic is unreliable in rows whose count has less variance.

# Among n normal rows, the mean less the median has the variance (pi / 2 - 1) / n, in squared SDs.
# Under a mild skew, its expectation is a sixth of the skewness.
_GAP_VARIANCE = 0.571
_SKEWNESS_PER_GAP = 6

_WIDER = "Add the covariates or groups that explain it."


def _quantile_residuals(outcomes: Outcomes, eta: Floats, own: list[Floats]) -> Floats:
    """Each row's normal score; at random within a count's step or a limit's tail (Dunn and Smyth, 1996)."""
    likelihood = outcomes.likelihood
    y = outcomes.y
    size = outcomes.size
    high = likelihood.tail(y, size, eta, *own, above=False)
    low = high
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
    # One wild row would decide a third moment or a variance. So the skew is measured by the mean
    # less the median, and the SD by the mean absolute deviation.
    sds = np.abs(centred).mean(axis=1) * (np.pi / 2) ** 0.5 + 1e-300
    gap = -np.median(centred, axis=1) / sds
    scores = np.abs(gap) * (residuals.shape[1] / _GAP_VARIANCE) ** 0.5
    chance = float((2 * ndtr(-scores)).mean())
    sentence = (
        f"The rows lie further {'above' if gap.mean() > 0 else 'below'} their group than on the other side, "
        "more than this family allows, so the intervals of new rows are off. Try another family, or a transformed response."
    )
    failed = chance < ALARM / 2 and _SKEWNESS_PER_GAP * abs(gap.mean()) > _SKEWED
    return Check("skew in the rows", chance, failed, sentence)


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
                # The products are scaled by their own size, so that wild rows or noisy groups raise no alarm.
                scores = products.sum(axis=1) / (np.linalg.norm(products, axis=1) + 1e-300)
                below = float(ndtr(scores).mean())
                by_factor.append((2 * min(below, 1 - below), correlations.mean(), factor.name))
        if by_factor:
            chance, correlation, factor_name = min(by_factor)
            chance = min(1, chance * len(by_factor))
            term = f"({plain(name)} | {plain(factor_name)})"
            if correlation > 0:
                fault = (
                    "miss their curve alike, so intervals are too narrow, above all for forecasts. "
                    f"Add rw{term} if such departures last, or ar1{term} if they fade."
                )
            else:
                fault = (
                    "alternate about their curve, so forecasts and intervals are off. "
                    f"Add ar1{term}, whose rho may be negative."
                )
            sentence = f"Within each {quoted(factor_name)}, rows that are neighbours in {quoted(name)} {fault}"
            failed = bool(chance < ALARM and abs(correlation) > _ALIKE)
            yield Check(f"{SERIAL} in {plain(name)}", chance, failed, sentence)


def _spread(residuals: Floats) -> Check:
    squares = (residuals**2).sum(axis=1)
    rows = residuals.shape[1]
    chance = float(chdtrc(rows, squares).mean())
    sentence = f"Rows of one group vary more than this family allows, so the intervals are too narrow. {_WIDER}"
    failed = chance < ALARM and squares.mean() > _EXTRA_SQUARES * rows
    return Check("extra variation", chance, failed, sentence)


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
    failed = chance < ALARM and abs(excess.mean()) > max(
        _EXTRA_ZEROS, SMALL_DEPARTURE * len(rows.y)
    )
    finding = f"{seen / len(rows.y):.0%} of the rows are zero, where the model expects {chances.mean():.0%}, so the intervals are off."
    sentence = f"{finding} Add the covariates that explain the zeros."
    return Check("zeros", chance, bool(failed), sentence, finding)


def _curvature_checks(
    engine: Engine,
    rows: Observed,
    residuals: Floats,
    weights: Floats,
    finest: int | None,
    codes: Ints,
) -> Iterator[Check]:
    """For each numeric column: do the residuals curve along it? `codes` are the groups of the `finest` factor."""
    request = engine.request
    factors = engine.data.factors
    fixed = rows.linear.with_penalised(len(engine.data.design.penalised))
    for name in map(Name, numeric_columns(engine.data)):
        x = rows.variables[name]
        columns = np.vstack([fixed, standard_powers(x)]) * weights
        if finest is None:
            remedy = curve_remedy(request.formula, name.text, groups=None)
            yield from curvature(name.text, remedy, residuals, columns, columns)
        elif name not in factors[finest].constant:
            aging = request.family == "normal" and x.min() >= 0 and len(factors) == 1
            remedy = curve_remedy(
                request.formula, name.text, factors[finest].name if aging else None
            )
            # What the groups' effects could absorb says little, so it is projected out.
            projection = project(
                rows.linear.z[finest] * weights, columns, codes, int(codes.max()) + 1
            )
            kept = residuals[:, np.isin(codes, projection.residual_codes)]
            yield from curvature(
                name.text, remedy, kept, columns, projection.residual, projection.residual_codes
            )


def _is_normal(engine: Engine) -> bool:
    """Whether the rows are normal as they stand, and not only in their logs."""
    return engine.data.merging == "squares" and not engine.likelihood.scale


def _heavy_tails(engine: Engine, residuals: Floats) -> Check:
    excess, chances = heaviness(residuals)
    normal = _is_normal(engine)
    sentence = (
        f"Some rows lie much further from their group than {'normal noise' if normal else 'this family'} allows. "
        "Check them for errors"
    )
    if normal and engine.model.can_sample:
        sentence += "; if they belong to a few noisy groups, try noise='per-group', and else family='student-t'"
    sentence += "."
    failed = chances.mean() < ALARM and excess.mean() > SMALL_DEPARTURE
    return Check("heavy tails in the rows", float(chances.mean()), bool(failed), sentence)


def _unequal_noise(engine: Engine, residuals: Floats, codes: Ints, group_rows: Ints) -> Check:
    """Bartlett's test of equal variances, among the groups that have several rows."""
    formula = engine.request.formula
    several = group_rows >= 2
    n = group_rows[several]
    variances = np.array([np.bincount(codes, draw**2)[several] for draw in residuals]) / n + 1e-300
    freedom = len(n)
    if formula.size is None:
        # Without stated errors, only the variances' ratios are tested.
        variances /= (variances @ n / n.sum())[:, None]
        freedom -= 1
    bartlett = (variances - 1 - np.log(variances)) @ (n / (1 + 1 / (3 * n)))
    chance = float(chdtrc(freedom, bartlett).mean())
    failed = chance < ALARM and (bartlett.mean() - len(n)) / n.sum() > SMALL_DEPARTURE / 2
    if formula.size:
        remedy = "Check the errors that you gave."
    elif not engine.model.can_sample:
        remedy = "If the noise grows with the mean, fit its log."
    elif not _is_normal(engine):
        remedy = f"Give the noise a formula, as in '...; {engine.likelihood.own[0].name} ~ x'."
    else:
        remedy = "Use noise='per-group'."
    sentence = f"Some groups are noisier than the model says, so their intervals are too narrow, and others' too wide. {remedy}"
    return Check(UNEQUAL, chance, bool(failed), sentence)


def row_checks(
    result: Result, rows: Observed, residuals: Floats, weights: Floats
) -> Iterator[Check]:
    engine = result.engine
    data = engine.data
    likelihood = engine.likelihood
    finest = max(range(len(data.factors)), key=lambda f: len(data.factors[f]), default=None)
    if finest is None:
        codes = np.zeros(len(rows.y), dtype=np.int64)
    else:
        codes = np.unique(rows.linear.codes[finest], return_inverse=True)[1]
    group_rows = np.bincount(codes)

    yield from _curvature_checks(engine, rows, residuals, weights, finest, codes)
    if data.merging == "squares" and not engine.request.formula.processes:
        yield from _serial_checks(data, rows, residuals)
    if likelihood.counts and not data.merging and not likelihood.ordered:
        yield _spread(residuals)
    if likelihood.counts or group_rows.max() < 2:
        return
    if len(rows.y) >= _FEWEST_ROWS:
        yield _skew(residuals)
        yield _heavy_tails(engine, residuals)
    if not engine.request.own_noise and (group_rows >= 2).sum() >= 2:
        yield _unequal_noise(engine, residuals, codes, group_rows)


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
    varies_enough = data.size * unit > _LEAST_VARIANCE * data.count
    # A single trial can't vary more than the binomial allows.
    several_trials = data.size > likelihood.bounded * data.count
    used = varies_enough & several_trials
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
        failed = chance < ALARM / 4 and statistic > _EXTRA_PEARSON * freedom
        yield Check("extra variation", chance, failed, f"{finding} {_WIDER}", finding)
