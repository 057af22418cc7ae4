"""What the other rows say of a row, given the hyperparameters.

The marginal of a row's eta is its cavity, which the other rows determine, times its own likelihood f.
The cavity is taken to be normal: the one for which that product has the marginal's mean and variance.
This is exact for normal rows and for a row that is alone in its group, and it is the cavity of
expectation propagation (Vehtari and others, 2016). A marginal's skew, where known, then corrects it.

In the marginal's standard score z, the cavity is proportional to exp(-kept z² / 2 - pull z). So `kept`
is the share of the precision that is left without the row: 1 less its leverage.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from partialpool.likelihoods import FAMILIES
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import Beta, Gamma
from partialpool.numerics.special import log_multichoose
from partialpool.numerics.work import CHUNK, chunks

LEAST_KEPT = 1e-9  # Below this, rounding decides the cavity.
# Three points serve a row whose leverage, and whose variance in squared widths of its likelihood, are below these.
_LOW_LEVERAGE = 0.15
_NARROW = 0.3
_KEPT_FOR_SKEW = 0.25
_MOST_GAIN = 0.5  # Beyond this, a first-order term is no guide.
_MOST_STEPS = 12
_SETTLED = 3e-3  # of the product's mean and variance, before a last step that squares this error


class _Rule(NamedTuple):
    """For a standard normal."""

    scores: Floats  # (L, 1)
    weights: Floats  # (L,)


_POINT = _Rule(np.zeros((1, 1)), np.ones(1))
_HERMITE = _Rule(math.sqrt(3) * np.array([[-1.0], [0], [1]]), np.array([1, 4, 1]) / 6)
_STEPS = np.linspace(-7.2, 7.2, 25)
_TRAPEZOID = _Rule(_STEPS[:, None], np.exp(-(_STEPS**2) / 2) / np.exp(-(_STEPS**2) / 2).sum())


class Prediction(NamedTuple):
    """Of rows from the others. Each array has a value for each row at each node."""

    log_density: Floats  # without its constant
    # The row's part in the log evidence, but for a constant. At a power of 1 it is the log density.
    log_removed: Floats
    kept: Floats
    at_most: Floats | None = None  # the chance of a value up to the row's own
    fitted: Floats | None = None  # the mean for each unit of size, given all the rows
    predicted: Floats | None = None  # the same at the cavity's centre, which the row has no part in


class Targets(NamedTuple):
    """The rows to predict."""

    outcomes: Outcomes
    powers: Floats  # to which the fit raised the likelihood that is to be left out
    only_density: bool  # whether to spare the work of a `Prediction`'s optional parts

    def mapped(self, change: Callable[[Floats], Floats]) -> "Targets":
        return Targets(self.outcomes.mapped(change), change(self.powers), self.only_density)

    @property
    def discounted(self) -> bool:
        return bool((self.powers != 1).any())


def _at_most(outcomes: Outcomes, eta: Floats, own: Sequence[Floats]) -> Floats:
    return outcomes.likelihood.tail(outcomes.y, outcomes.size, eta, *own, above=False)


def of_normal(
    targets: Targets, mean: Floats, variance: Floats, own: Sequence[Floats]
) -> Prediction:
    """In closed form, for rows that are normal on the link's scale."""
    outcomes = targets.outcomes
    likelihood = outcomes.likelihood
    powers = targets.powers
    noise = likelihood.width(outcomes.size, *own) ** 2
    kept = 1 - powers * variance / noise
    cavity_variance = variance / kept
    y = likelihood.link.working(outcomes.y)
    miss = (y - mean) / kept
    total = noise + cavity_variance
    log_density = -0.5 * (miss**2 / total + np.log(total * outcomes.size))
    log_removed = log_density
    if targets.discounted:
        log_removed = powers * (miss**2 * kept / noise + np.log(noise)) - np.log(kept)
        log_removed /= -2
    if targets.only_density:
        return Prediction(log_density, log_removed, kept)
    fitted = mean
    if likelihood.scale:
        fitted = likelihood.mean(outcomes.size, mean + variance / 2, *own)
    predicted = likelihood.mean(outcomes.size, y - miss, *own)
    return Prediction(
        log_density, log_removed, kept, ndtr(miss / np.sqrt(total)), fitted, predicted
    )


def of_conjugate(targets: Targets, posterior: Beta | Gamma) -> Prediction:
    """In closed form: the row's counts come off its group's, which leaves an overdispersed count."""
    outcomes = targets.outcomes
    y = targets.powers * outcomes.y
    size = targets.powers * outcomes.size
    if isinstance(posterior, Beta):
        a = posterior.a - y
        b = posterior.b - (size - y)
        log_removed = (
            log_multichoose(a, y) + log_multichoose(b, size - y) - log_multichoose(a + b, size)
        )
        predictive = replace(outcomes, likelihood=FAMILIES["overdispersed-binomial"])
        dispersion = (a + b) ** -0.5
    else:
        a = posterior.shape - y
        b = posterior.rate - size
        log_removed = log_multichoose(a, y) - y * np.log(b) - (a + y) * np.log1p(size / b)
        predictive = replace(outcomes, likelihood=FAMILIES["negative-binomial"])
        dispersion = a**-0.5
    eta = np.log(a / b)
    whole = predictive.log_density(eta, [dispersion])
    log_density = whole + predictive.constants - outcomes.constants
    if not targets.discounted:
        log_removed = log_density
    kept = np.ones(eta.shape)  # Nothing is lost by subtraction, however much the row says.
    if targets.only_density:
        return Prediction(log_density, log_removed, kept)
    at_most = _at_most(predictive, eta, [dispersion])
    return Prediction(
        log_density,
        log_removed,
        kept,
        at_most,
        posterior.moments()[0],
        outcomes.likelihood.link.value(eta),
    )


def _log_sum(rule: _Rule, logs: Floats) -> Floats:
    top = logs.max(axis=0)
    return np.asarray(top + np.log(rule.weights @ np.exp(logs - top)))


def _site(rule: _Rule, logs: Floats) -> tuple[Floats, Floats]:
    """The leverage and the pull, from the row's log likelihood (L, n) at the rule's scores.

    The parabola that fits it best is the answer where it is nearly one. On the fine rule, Newton's
    method then matches the moments.
    """
    z = rule.scores
    if rule is _POINT:
        return np.zeros(logs.shape[1]), np.zeros(logs.shape[1])
    if rule is _HERMITE:
        return -rule.weights @ ((z * z - 1) * logs), rule.weights @ (z * logs)
    # The start is local, because far out a count's log likelihood falls much faster than a parabola.
    middle = len(z) // 2
    step = float(z[1, 0] - z[0, 0])
    below, centre, above = logs[middle - 1 : middle + 2]
    leverage = np.minimum((2 * centre - below - above) / step**2, 1)
    pull = (above - below) / (2 * step)
    powers = rule.weights * z.T ** np.arange(5)[:, None]
    active = np.arange(len(pull))
    for _ in range(_MOST_STEPS):
        excess = logs[:, active] + leverage[active] * (z * z / 2) - pull[active] * z
        mass, *sums = powers @ np.exp(excess - excess.max(axis=0))
        first, second, third, fourth = sums / mass
        variance = second - first**2
        covariance = third - first * second
        of_square = fourth - second**2
        determinant = variance * of_square - covariance**2
        pull_step = (of_square * first - covariance * (second - 1)) / determinant
        leverage_step = 2 * (covariance * first - variance * (second - 1)) / determinant
        damping = np.maximum(1, np.maximum(np.abs(pull_step), 2 * np.abs(leverage_step)))
        pull[active] += pull_step / damping
        leverage[active] += leverage_step / damping
        active = active[np.abs(first) + np.abs(second - 1) > _SETTLED]
        if not len(active):
            break
    leverage[active] = np.nan
    return leverage, pull


def _gain_from_skew(skew: Floats, centre: Floats, kept: Floats) -> Floats:
    """In the log density, to first order, where the marginal has this much more skew than the row gives it.

    The cavity then has the factor 1 + skew He_3(z) / 6, and the density is divided by that factor's mean.
    A cavity far wider than the marginal would only magnify the error of the skew, which may be NaN.
    """
    gain = -skew / 6 * centre * (centre**2 + 3 / kept - 3)
    return np.where(
        np.isfinite(gain) & (kept > _KEPT_FOR_SKEW), gain.clip(-_MOST_GAIN, _MOST_GAIN), 0
    )


def _by_rule(
    rule: _Rule, targets: Targets, mean: Floats, sd: Floats, skew: Floats, own: Sequence[Floats]
) -> Prediction:
    outcomes = targets.outcomes
    z = rule.scores
    eta = mean + sd * z
    logs = np.maximum(outcomes.log_density(eta, own), -1e100)
    leverage, pull = _site(rule, targets.powers * logs)
    kept = 1 - leverage
    # This is the log of the cavity's density over a standard normal one.
    log_cavity = leverage * (z * z / 2) - pull * z + (np.log(kept) - pull**2 / kept) / 2
    log_density = _log_sum(rule, logs + log_cavity)
    log_removed = log_density
    if targets.discounted:
        log_removed = _log_sum(rule, targets.powers * logs + log_cavity)
    centre = -pull / kept
    marginal = np.exp(targets.powers * logs + log_cavity - log_removed)
    gain = _gain_from_skew(skew - rule.weights @ (z**3 * marginal), centre, kept)
    if targets.only_density:
        return Prediction(log_density + gain, log_removed + gain, kept)
    if rule is _TRAPEZOID:
        # The cavity may reach far beyond the rule. So a smooth step between the chances at the
        # rule's ends is integrated in closed form, which leaves only what vanishes at those ends.
        chances = _at_most(outcomes, eta, own)
        rise = chances[-1] - chances[0]
        rest = chances - chances[0] - rise * ndtr(z)
        at_most = chances[0] + rise * ndtr(centre / np.sqrt(1 + 1 / kept))
        at_most += rule.weights @ (rest * np.exp(log_cavity))
    else:
        at_most = rule.weights @ _at_most(outcomes, mean + sd * (centre + z / np.sqrt(kept)), own)
    # The nearer tail, with the row's own value, gains as the density does.
    tie = np.exp(log_density + outcomes.constants) if outcomes.likelihood.counts else 0.0
    lower = at_most * np.exp(gain)
    upper = (1 - at_most) * np.exp(gain)
    at_most = np.where(at_most - tie / 2 < 0.5, lower, 1 - upper)
    fitted = rule.weights @ (marginal * outcomes.likelihood.mean(outcomes.size, eta, *own))
    predicted = outcomes.likelihood.mean(outcomes.size, mean + sd * centre, *own)
    return Prediction(log_density + gain, log_removed + gain, kept, at_most, fitted, predicted)


def _stacked(prediction: Prediction) -> Floats:
    return np.array([values for values in prediction if values is not None])


def of_any(
    targets: Targets, mean: Floats, variance: Floats, third: Floats, own: Sequence[Floats]
) -> Prediction:
    """By quadrature, with as few points as each row needs at each node. `third` is NaN if that cumulant is unknown."""
    shape = mean.shape

    def flat(values: Floats) -> Floats:
        return np.broadcast_to(values, shape).ravel()

    targets = targets.mapped(flat)
    own = [flat(values) for values in own]
    mean = flat(mean)
    sd = flat(np.sqrt(variance))
    skew = flat(third) / sd**3
    rough = _by_rule(_HERMITE if sd.any() else _POINT, targets, mean, sd, skew, own)
    found = _stacked(rough)
    width = targets.outcomes.likelihood.width(targets.outcomes.size, *own)
    is_easy = (np.abs(1 - rough.kept) < _LOW_LEVERAGE) & (sd**2 < _NARROW * width**2)
    hard = np.flatnonzero(~is_easy)
    for chunk in chunks(len(hard), 2 * CHUNK / len(_STEPS)) if len(hard) else ():
        some = hard[chunk]
        of_some = targets.mapped(partial(np.take, indices=some))
        own_of_some = [values[some] for values in own]
        found[:, some] = _stacked(
            _by_rule(_TRAPEZOID, of_some, mean[some], sd[some], skew[some], own_of_some)
        )
    return Prediction(*found.reshape(-1, *shape))
