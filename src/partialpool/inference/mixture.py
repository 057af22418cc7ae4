"""The last step: a posterior is the mixture of its conditionals at the nodes."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.numerics.distributions import Closed, Conditional, Pooled

_MAX_STEPS = 200
_FARTHEST = 700.0  # on a log or logit scale, beyond which a value is 0 or 1 in float64


def mix(weights: Floats, values: Floats) -> Floats:
    """(M,), from values (K, M)."""
    return values[0] if len(values) == 1 else np.asarray(np.einsum("k,km->m", weights, values))


def mean_and_sd(conditional: Conditional, weights: Floats) -> tuple[Floats, Floats]:
    means, variances = conditional.moments()
    mean = mix(weights, means)
    if len(means) > 1:
        variances = variances + (means - mean) ** 2
    return mean, np.sqrt(np.maximum(mix(weights, variances), 0))


@np.errstate(all="ignore")
def tail_bounds(conditional: Conditional, weights: Floats) -> Floats:
    """(M,), for values on a log scale: 1 or 2 where the far tail decides the mean or the SD, as
    their excess over a lognormal's shows; else infinite."""
    logs, variances = conditional.cumulants()[:2]
    centre, (mean, sd) = mix(weights, logs), mean_and_sd(conditional, weights)
    spread = mix(weights, variances + (logs - centre) ** 2)
    first = np.log(mean) - centre - spread / 2
    second = np.log(mean**2 + sd**2) - 2 * (centre + spread)
    return np.where(first < 0.1, np.where(second < 0.4, np.inf, 2), 1)


def _expansion(
    conditional: Conditional, weights: Floats, z: Floats, mixed: bool = True
) -> tuple[Floats, Floats, Floats, Floats]:
    """Cornish-Fisher quantiles (P, M), a bound on their error in SDs, and the mean and SD.

    Unless it is `mixed` over scales, the cumulants alone give the bound.
    """
    means, variances, *higher = conditional.cumulants()
    mean = mix(weights, means)
    if len(means) == 1 and not higher:
        sd = np.sqrt(variances[0])
        return mean + z[:, None] * sd, np.zeros(len(mean)), mean, sd
    shift = means - mean
    square = shift * shift
    between = mix(weights, square)
    variance = mix(weights, variances) + between
    third = shift * (square + 3 * variances)
    fourth = square * (square + 6 * variances) + 3 * variances * variances
    if higher:
        third += higher[0]
        fourth += higher[1] + 4 * shift * higher[0]
    sd = np.sqrt(variance)
    skew, excess = (
        mix(weights, third) / (variance * sd),
        mix(weights, fourth) / (variance * variance) - 3,
    )
    terms = np.stack([z, (z * z - 1) / 6, z * (z * z - 3) / 24, z * (5 - 2 * z * z) / 36], axis=1)
    scores = np.einsum("pt,tm->pm", terms, np.array([np.ones(len(sd)), skew, excess, skew * skew]))
    # The first terms left out. Mixing adds to them even where the skew and the excess cancel.
    skew, excess = np.abs(skew), np.abs(excess)
    bound = 0.05 * skew * (skew * skew + excess) + 0.03 * excess * np.sqrt(excess)
    if not mixed:
        return mean + sd * scores, bound, mean, sd
    if len(means) > 1:
        apart = (square + np.abs(variances + (between - variance))) / variance
        bound += 0.2 * mix(np.abs(weights), apart * apart * np.sqrt(apart))
    if not conditional.smooth:
        bound += 0.02
    return mean + sd * scores, bound * max(1, np.abs(z).max() / 2) ** 5, mean, sd


def by_cumulants(conditional: Conditional, weights: Floats, z: Floats) -> tuple[Floats, Floats]:
    """Quantiles (P, M), and their error in SDs at a score of 2."""
    return _expansion(conditional, weights, z, mixed=False)[:2]


def _solve(
    conditional: Conditional,
    weights: Floats,
    columns: Ints,
    z: Floats,
    x: Floats,
    low: Floats,
    high: Floats,
    near: Floats,
) -> Floats:
    """Newton's method on the normal score of the CDF, which is nearly linear, kept in a bracket."""
    active = np.arange(len(x))
    for turn in range(_MAX_STEPS):
        at, close = x[active], near[active]
        cdfs, densities = conditional.distribution(at, columns[active])
        score = ndtri(np.clip(mix(weights, cdfs), 1e-300, 1 - 1e-16))
        miss = z[active] - score
        below = np.where(miss > 0, at, low[active])
        above = np.where(miss > 0, high[active], at)
        step = at + miss * np.exp(-0.5 * score * score) / (
            np.sqrt(2 * np.pi) * mix(weights, densities)
        )
        inside: Bools = (step >= below) & (step <= above)
        done = (np.abs(miss) < close * np.where(inside, 1, close)) | (
            above - below <= 1e-15 * np.abs(at)
        )
        newton = inside & (done | (turn < 8 or turn % 2 == 0))
        x[active] = np.where(newton, step, np.where(done, at, (below + above) / 2))
        low[active], high[active] = below, above
        active = active[~done & np.isfinite(miss)]
        if not len(active):
            break
    return x


def quantiles(
    conditional: Conditional, weights: Floats, scores: Floats, tolerance: float
) -> Floats:
    """(P, M) on the working scale, at the normal `scores` (P,) or (P, M), within `tolerance` SDs."""
    with np.errstate(all="ignore"):
        found, bound, mean, sd = _expansion(
            conditional, weights, scores.reshape(len(scores), -1)[:, 0]
        )
        hard = np.flatnonzero(~(bound <= tolerance) & (sd > 0) if scores.ndim == 1 else sd > 0)
        found[:, sd == 0] = mean[sd == 0]
        if not len(hard):
            return found
        z = np.broadcast_to(scores.reshape(len(scores), -1), found.shape)[:, hard]
        mean, sd = mean[hard], sd[hard]
        reach = sd * 3 * np.exp(z * z / 3)  # beyond Cantelli's bound
        low, high = mean - reach, mean + reach
        start = np.where(bound[hard] < 0.3, found[:, hard], mean + z * sd)
        if (
            wild := ~(bound[hard] < 1)
        ).any():  # far nodes own the moments: start from a central one
            central = [
                np.broadcast_to(c, (len(weights), found.shape[1]))[weights.argmax(), hard]
                for c in conditional.cumulants()[:2]
            ]
            start = np.where(wild, central[0] + z * np.sqrt(central[1]), start)
        if conditional.link.name != "identity":
            low, high = np.fmax(low, -_FARTHEST), np.fmin(high, _FARTHEST)
            low = np.minimum(low, high)
        start = np.clip(start, low, high)
        columns = np.tile(hard, len(z))
        # A step from this near leaves about its square, times how far the mixture is from normal.
        near = np.tile(
            np.sqrt(tolerance) * np.where(wild, 0.005, np.where(bound[hard] < 0.03, 0.3, 0.06)),
            len(z),
        )
        solved = _solve(
            conditional, weights, columns, z.ravel(), start.ravel(), low.ravel(), high.ravel(), near
        )
        found[:, hard] = solved.reshape(z.shape)
    return found


def summarise(
    conditional: Conditional, weights: Floats, probabilities: Sequence[float], tolerance: float
) -> Floats:
    """(2 + P, M): mean, SD and quantiles."""
    if isinstance(conditional, Closed):
        return np.vstack(
            [*mean_and_sd(conditional, weights), *map(conditional.quantile, probabilities)]
        )
    if isinstance(conditional, Pooled):
        found = conditional.quantiles(weights, probabilities)
        return np.vstack([*mean_and_sd(conditional, weights), found])
    working = quantiles(conditional, weights, ndtri(probabilities), tolerance)
    return np.vstack([*mean_and_sd(conditional, weights), conditional.link.value(working)])
