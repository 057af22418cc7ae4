"""The last step: a posterior is the mixture of its conditionals at the nodes."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.numerics.distributions import Closed, Conditional, Pooled

_MAX_STEPS = 200
_FARTHEST = 700.0  # on a log or logit scale, beyond which a value is 0 or 1 in float64
_NEWTON_STEPS = 8  # after so many, every other step is a bisection, so that the bracket must close

# How far the logs of the first two moments may exceed a lognormal's, before the far tail decides them.
_MEAN_EXCESS = 0.1
_SQUARE_EXCESS = 0.4

# Bounds on the Cornish-Fisher expansion's error, in SDs.
_NEARLY_NORMAL = 0.03  # below this, Newton's method may stop early
_GOOD_START = 0.3  # below this, it starts from the expansion
_WILD = 1  # above this, far nodes decide the moments, and even those are no start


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
    """(M,), for values on a log scale: the order below which the moments count as existing.

    It is 1 or 2 where the far tail decides the mean or the SD, and else infinite. That shows as a
    moment well above that of the lognormal whose log has the same mean and variance.
    """
    logs, variances = conditional.cumulants()[:2]
    centre = mix(weights, logs)
    mean, sd = mean_and_sd(conditional, weights)
    spread = mix(weights, variances + (logs - centre) ** 2)
    mean_excess = np.log(mean) - centre - spread / 2
    square_excess = np.log(mean**2 + sd**2) - 2 * (centre + spread)
    return np.where(
        mean_excess < _MEAN_EXCESS, np.where(square_excess < _SQUARE_EXCESS, np.inf, 2), 1
    )


def _expansion(
    conditional: Conditional, weights: Floats, z: Floats, *, mixed: bool = True
) -> tuple[Floats, Floats, Floats, Floats]:
    """Cornish-Fisher quantiles (P, M), a bound on their error in SDs, and the mean and SD.

    With `mixed`, the bound also allows for how much the conditionals differ between nodes.
    Without, it comes from the skew and the excess kurtosis alone.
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
    skew = mix(weights, third) / (variance * sd)
    excess = mix(weights, fourth) / (variance * variance) - 3
    terms = np.stack([z, (z * z - 1) / 6, z * (z * z - 3) / 24, z * (5 - 2 * z * z) / 36], axis=1)
    scores = np.einsum("pt,tm->pm", terms, np.array([np.ones(len(sd)), skew, excess, skew * skew]))
    # The first terms left out. Mixing adds to them even where the skew and the excess cancel.
    skew = np.abs(skew)
    excess = np.abs(excess)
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
    """Newton's method on the normal score of the CDF, which is nearly linear, kept in a bracket.

    Quantile i is that of the value columns[i] at the score z[i]. It starts from x[i], between
    low[i] and high[i], and takes its last step once its score is within near[i].
    """
    active = np.arange(len(x))
    for turn in range(_MAX_STEPS):
        current = x[active]
        cdfs, densities = conditional.distribution(current, columns[active])
        score = ndtri(np.clip(mix(weights, cdfs), 1e-300, 1 - 1e-16))
        miss = z[active] - score
        below = np.where(miss > 0, current, low[active])
        above = np.where(miss > 0, high[active], current)
        density = mix(weights, densities)
        stepped = current + miss * np.exp(-0.5 * score * score) / (np.sqrt(2 * np.pi) * density)
        inside: Bools = (stepped >= below) & (stepped <= above)
        # A last step would square the miss. Where none can be taken, it must be that small already.
        allowed = near[active] * np.where(inside, 1, near[active])
        bracket_is_closed = above - below <= 1e-15 * np.abs(current)
        done = (np.abs(miss) < allowed) | bracket_is_closed
        is_newton_turn = turn < _NEWTON_STEPS or turn % 2 == 0
        newton = inside & (done | is_newton_turn)
        x[active] = np.where(newton, stepped, np.where(done, current, (below + above) / 2))
        low[active] = below
        high[active] = above
        active = active[~done & np.isfinite(miss)]
        if not len(active):
            break
    return x


def _bracket(
    conditional: Conditional, mean: Floats, sd: Floats, z: Floats
) -> tuple[Floats, Floats]:
    reach = sd * 3 * np.exp(z * z / 3)  # beyond Cantelli's bound
    low = mean - reach
    high = mean + reach
    if conditional.link.name != "identity":
        high = np.fmin(high, _FARTHEST)
        low = np.minimum(np.fmax(low, -_FARTHEST), high)
    return low, high


def _at_heaviest_node(conditional: Conditional, weights: Floats, values: int) -> list[Floats]:
    """(M,): the conditional means and variances there."""
    return [
        np.broadcast_to(cumulant, (len(weights), values))[weights.argmax()]
        for cumulant in conditional.cumulants()[:2]
    ]


def quantiles(
    conditional: Conditional, weights: Floats, scores: Floats, tolerance: float
) -> Floats:
    """(P, M) on the working scale, at the normal `scores` (P,) or (P, M), within `tolerance` SDs."""
    by_value = scores.reshape(len(scores), -1)
    with np.errstate(all="ignore"):
        x, bound, mean, sd = _expansion(conditional, weights, by_value[:, 0])
        x[:, sd == 0] = mean[sd == 0]
        is_hard = sd > 0
        if scores.ndim == 1:  # otherwise the expansion had only the first value's scores
            is_hard &= ~(bound <= tolerance)
        hard = np.flatnonzero(is_hard)
        if not len(hard):
            return x

        z = np.broadcast_to(by_value, x.shape)[:, hard]
        bound = bound[hard]
        mean = mean[hard]
        sd = sd[hard]
        low, high = _bracket(conditional, mean, sd, z)
        start = np.where(bound < _GOOD_START, x[:, hard], mean + z * sd)
        wild = ~(bound < _WILD)
        if wild.any():
            means, variances = _at_heaviest_node(conditional, weights, x.shape[1])
            start = np.where(wild, means[hard] + z * np.sqrt(variances[hard]), start)
        # A step from this near leaves about its square, times how far the mixture is from normal.
        near = np.sqrt(tolerance) * np.where(
            wild, 0.005, np.where(bound < _NEARLY_NORMAL, 0.3, 0.06)
        )
        solved = _solve(
            conditional,
            weights,
            columns=np.tile(hard, len(z)),
            z=z.ravel(),
            x=np.clip(start, low, high).ravel(),
            low=low.ravel(),
            high=high.ravel(),
            near=np.tile(near, len(z)),
        )
        x[:, hard] = solved.reshape(z.shape)
    return x


def summarise(
    conditional: Conditional, weights: Floats, probabilities: Sequence[float], tolerance: float
) -> Floats:
    """(2 + P, M): mean, SD and quantiles."""
    if isinstance(conditional, Closed):
        return np.vstack(
            [*mean_and_sd(conditional, weights), *map(conditional.quantile, probabilities)]
        )
    if isinstance(conditional, Pooled):
        pooled_quantiles = conditional.quantiles(weights, probabilities)
        return np.vstack([*mean_and_sd(conditional, weights), pooled_quantiles])
    working = quantiles(conditional, weights, ndtri(probabilities), tolerance)
    return np.vstack([*mean_and_sd(conditional, weights), conditional.link.value(working)])
