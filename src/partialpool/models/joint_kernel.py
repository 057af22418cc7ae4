"""The joint log density of hyperparameters and effects, and its gradient. Compiled.

Within a group, effect t has the prior mean a_t given the effects before it, and the prior scale
L_tt. With the degree of centering c and a typical scale L0, its coordinate x gives the standard

    e_t = (x_t - c a_t / L0) (L_tt / L0)^-c

so c = 0 samples e itself, and c = 1 the group's own value.
"""

import math

import numpy as np

from partialpool.arrays import Floats, Ints
from partialpool.models.compiled import helper, kernel

NORMAL, STUDENT, BETA, GAMMA = range(4)  # populations
GAUSSIAN, LOGISTIC, POISSON, NOTHING = range(4)  # likelihoods
PRIOR_STEP, PRIOR_REACH = 0.01, 10.0  # of the priors' tables, in asinh units
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@helper
def _prior(table: Floats, value: float) -> tuple[float, float]:
    """Cubic Hermite interpolation in asinh(value); `table` holds values and slopes."""
    place = (math.asinh(value) + PRIOR_REACH) / PRIOR_STEP
    if not 0 <= place < len(table) - 1:
        return -np.inf, 0.0
    i = int(place)
    f, rise = place - i, table[i + 1, 0] - table[i, 0]
    square, cube = (
        3 * rise - 2 * table[i, 1] - table[i + 1, 1],
        table[i, 1] + table[i + 1, 1] - 2 * rise,
    )
    slope = (table[i, 1] + f * (2 * square + 3 * f * cube)) / (PRIOR_STEP * math.hypot(1, value))
    return table[i, 0] + f * (table[i, 1] + f * (square + f * cube)), slope


@helper
def _gamma_constant(a: float) -> tuple[float, float]:
    """a log a - a - log Gamma(a) and its derivative, without cancellation."""
    shifted, slope = a, 0.0
    while shifted < 15:
        slope += 1 / shifted
        shifted += 1
    r = 1 / shifted
    slope += math.log(a * r) + r / 2 + r * r * (1 / 12 - r * r * (1 / 120 - r * r / 252))
    if a < 15:
        return a * math.log(a) - a - math.lgamma(a), slope
    return 0.5 * math.log(a) - _LOG_ROOT_TWO_PI - r * (
        1 / 12 - r * r * (1 / 360 - r * r / 1260)
    ), slope


@helper
def _conjugate(
    kind: int, effect: float, mean: float, scale: float
) -> tuple[float, float, float, float]:
    """The log density of effect / scale, and its slopes in the effect, the mean and the scale."""
    size = 1 / (scale * scale)
    constant, slope = _gamma_constant(size)
    if kind == GAMMA:
        shape, by_effect, by_mean = effect - math.expm1(effect), -math.expm1(effect), 0.0
    else:
        p, rest = 1 / (1 + math.exp(-mean)), 1 / (1 + math.exp(mean))
        (first, first_slope), (second, second_slope) = (
            _gamma_constant(size * p),
            _gamma_constant(size * rest),
        )
        # Mirrored so that nothing overflows, however far out the effect is.
        side, far = (rest, -effect) if effect > 0 else (p, effect)
        grown = side * math.expm1(far)
        shape, gap = (
            side * far - math.log1p(grown),
            math.copysign(grown * (1 - side) / (1 + grown), effect),
        )
        by_effect, by_mean = -gap, p * rest * (first_slope - second_slope + effect) - gap
        constant, slope = first + second - constant, p * first_slope + rest * second_slope - slope
    by_scale = (1 - 2 * size * (slope + shape)) / scale
    return constant + size * shape + math.log(scale), size * by_effect, size * by_mean, by_scale


@kernel
def _rows(
    likelihood: int,
    gamma: Floats,
    sigma: float,
    effects: Floats,
    rows: Floats,
    x: Floats,
    z: Floats,
    places: Ints,
    by_gamma: Floats,
    by_effect: Floats,
) -> tuple[float, float]:
    """The log likelihood and its slope in sigma. A place beyond z's is that of the log precision."""
    total = by_sigma = 0.0
    for r in range(len(rows) if likelihood != NOTHING else 0):
        y, size, eta, count = rows[r, 0], rows[r, 1], rows[r, 2], rows[r, 3]
        for i in range(len(gamma)):
            eta += x[r, i] * gamma[i]
        for i in range(z.shape[1]):
            eta += z[r, i] * effects[places[r, i]]
        if likelihood == GAUSSIAN:
            own = effects[places[r, -1]] if places.shape[1] > z.shape[1] else 0.0
            slope = size * (y - eta) / sigma**2 * (math.exp(own) if own else 1.0)
            total += (count * own - slope * (y - eta)) / 2
            by_sigma += slope * (y - eta) - count
            if places.shape[1] > z.shape[1]:
                by_effect[places[r, -1]] += (count - slope * (y - eta)) / 2
        elif likelihood == LOGISTIC:
            small = math.exp(-abs(eta))
            total += y * eta - size * (max(eta, 0.0) + math.log1p(small))
            slope = y - size * (1.0 if eta > 0 else small) / (1 + small)
        else:
            slope = y - size * math.exp(eta)
            total += y * eta + slope - y
        for i in range(len(gamma)):
            by_gamma[i] += slope * x[r, i]
        for i in range(z.shape[1]):
            by_effect[places[r, i]] += slope * z[r, i]
    if likelihood == GAUSSIAN:
        total -= rows[:, 3].sum() * math.log(sigma)
    return total, by_sigma / sigma


@kernel
def log_density(
    effects: Floats,
    settings: Floats,
    priors: Floats,
    prior_rows: Floats,
    hyper: Floats,
    blocks: Ints,
    by_group: Floats,
    loadings: Floats,
    rows: Floats,
    x: Floats,
    z: Floats,
    places: Ints,
    point: Floats,
) -> tuple[float, Floats]:
    """With its gradient; it also fills `effects`. `models.joint.Joint` describes the other arguments."""
    likelihood, df, noise, total = int(settings[0]), settings[1], int(settings[2]), settings[3]
    d, p = len(priors), x.shape[1]
    gradient = np.zeros(len(point))
    for i in range(d):
        value = prior_rows[i, d]
        for j in range(d):
            value += prior_rows[i, j] * point[j]
        value, slope = _prior(priors[i], value)
        total += value
        for j in range(d):
            gradient[j] += slope * prior_rows[i, j]

    # Scales and partial correlations: low + span g(u), where g is exp or the logistic function.
    values, slopes, by_value = hyper[:, 1].copy(), np.zeros(len(hyper)), np.zeros(len(hyper))
    for i in range(len(hyper)):
        if hyper[i, 0] >= 0:
            u, span = point[int(hyper[i, 0])], hyper[i, 2]
            grown = math.exp(u) if span == 0 else span / (1 + math.exp(-u))
            values[i], slopes[i] = (
                values[i] + grown,
                grown if span == 0 else grown / (1 + math.exp(u)),
            )

    most = blocks[:, 1].max() if len(blocks) else 0
    roots, lefts = np.zeros((len(blocks), most, most)), np.ones((len(blocks), most, most))
    standard, weights, means = (
        np.empty(len(effects)),
        np.empty(len(effects)),
        np.zeros(len(effects)),
    )
    for n in range(len(blocks)):
        kind, q, groups, first, at = blocks[n]
        pair = first + q
        for j in range(q):
            for i in range(j, q):
                partial = values[pair] if i > j else 1.0
                roots[n, i, j] = values[first + i] * lefts[n, i, j] * partial
                if i > j:
                    lefts[n, i, j + 1] = lefts[n, i, j] * math.sqrt(1 - partial**2)
                    pair += 1
        for t in range(q):
            typical = hyper[first + t, 3]
            stretch = math.log(max(roots[n, t, t], 1e-300) / typical)
            for e in range(at + t, at + groups * q, q):
                for i in range(p):
                    means[e] += loadings[e, i] * point[i]
                earlier, centering = 0.0, by_group[e, 0]
                for s in range(t):
                    earlier += roots[n, t, s] * standard[e - t + s]
                weights[e] = math.exp(-centering * stretch) if centering else 1.0
                standard[e] = (
                    point[d + e] - centering * (means[e] - by_group[e, 1] + earlier) / typical
                ) * weights[e]
                effects[e] = earlier + roots[n, t, t] * standard[e]
                total -= centering * stretch

    by_effect = np.zeros(len(effects))
    sigma = values[noise] if noise >= 0 else 1.0
    fit, by_sigma = _rows(
        likelihood, point[:p], sigma, effects, rows, x, z, places, gradient, by_effect
    )
    total += fit
    if noise >= 0:
        by_value[noise] += by_sigma

    by_root, by_standard = np.empty((most, most)), np.empty(most)
    for n in range(len(blocks)):
        kind, q, groups, first, at = blocks[n]
        root, by_root[:] = roots[n], 0.0
        student = (
            math.lgamma((df + q) / 2) - math.lgamma(df / 2) - q / 2 * math.log(df * math.pi)
            if kind == STUDENT
            else 0.0
        )
        for start in range(at, at + groups * q, q):
            squares = pull = by_mean = 0.0
            for t in range(q):
                squares += standard[start + t] ** 2
            if kind == NORMAL:
                total, pull = total - squares / 2 - q * _LOG_ROOT_TWO_PI, 1.0
            elif kind == STUDENT:
                total, pull = (
                    total + student - (df + q) / 2 * math.log1p(squares / df),
                    (df + q) / (df + squares),
                )
            else:
                value, slope, by_mean, by_scale = _conjugate(
                    kind, effects[start], means[start] + by_group[start, 2], root[0, 0]
                )
                total += value
                by_effect[start] += slope
                by_root[0, 0] += by_scale
            for t in range(q):
                by_standard[t] = by_effect[start + t] * root[t, t] - pull * standard[start + t]
            for t in range(q - 1, -1, -1):
                e, centering = start + t, by_group[start + t, 0]
                gradient[d + e] = by_standard[t] * weights[e]
                by_prior_mean = -centering * gradient[d + e] / hyper[first + t, 3]
                by_root[t, t] += by_effect[e] * standard[e]
                if centering:
                    by_root[t, t] -= centering * (by_standard[t] * standard[e] + 1) / root[t, t]
                for s in range(t):
                    by_root[t, s] += (by_effect[e] + by_prior_mean) * standard[start + s]
                    by_standard[s] += (by_effect[e] + by_prior_mean) * root[t, s]
                for i in range(p):
                    gradient[i] += (by_prior_mean + by_mean) * loadings[e, i]
        pair = first + q
        for j in range(q):
            for i in range(j, q):
                by_value[first + i] += (
                    by_root[i, j] * lefts[n, i, j] * (values[pair] if i > j else 1.0)
                )
                if i > j:
                    by_value[pair] += by_root[i, j] * values[first + i] * lefts[n, i, j]
                    for k in range(j + 1, i + 1):
                        by_value[pair] -= (
                            by_root[i, k] * root[i, k] * values[pair] / (1 - values[pair] ** 2)
                        )
                    pair += 1
    for i in range(len(hyper)):
        if hyper[i, 0] >= 0:
            gradient[int(hyper[i, 0])] += by_value[i] * slopes[i]
    return total if math.isfinite(total + gradient.sum()) else -np.inf, gradient
