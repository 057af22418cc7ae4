"""The joint log density of hyperparameters and effects, and its gradient. Compiled.

`forward` goes from a point to each row's eta. The likelihood then gives each row's log density and
score, and `backward` carries the scores back to the point by the chain rule.

Within a group, effect t has the prior mean a_t given the effects before it, and the prior scale
L_tt. With the degree of centering c and a typical scale L0, its coordinate x gives the standard

    e_t = (x_t - c a_t / L0) (L_tt / L0)^-c

so c = 0 samples e itself, and c = 1 the group's own value.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel
from partialpool.numerics.special import LOG_ROOT_TWO_PI

NORMAL, STUDENT, BETA, GAMMA = range(4)  # populations
PRIOR_STEP, PRIOR_REACH = 0.01, 20.0  # of the priors' tables, in asinh units


class Layout(NamedTuple):
    """Of a model with d hyperparameters, p coefficients, E effects and R rows."""

    priors: Floats  # (d, n, 2): a table for each prior
    prior_rows: Floats  # (d, d + 1): the affine map to each one's argument
    scales: Floats  # for each scale and partial correlation: its axis, low, span and typical value
    blocks: Ints  # for each block: its population, q, groups, first scale and first effect
    by_effect: Floats  # (E, 3): its centering, and its mean's typical value and constant
    loadings: Floats  # (E, p) of its mean
    offsets: Floats  # (R,)
    x: Floats  # (R, p)
    z: Floats  # (R, Q)
    places: Ints  # (R, Q) of each row's effects, and then perhaps that of its log precision
    df: float  # of Student-t effects
    noise: int  # sigma's place among the scales, or -1


class State(NamedTuple):
    """What `forward` fills in."""

    effects: Floats  # (E,)
    standard: Floats  # (E,): e
    weights: Floats  # (E,): the derivative of e in x
    means: Floats  # (E,)
    pulls: Floats  # (E,): the prior precision less the identity, times e. `links` fills it in
    scales: Floats  # (2, scales): values, and derivatives in their coordinates
    roots: Floats  # (2, blocks, q, q): L, and the correlation left for each of its entries
    rows: Floats  # (2, R): eta, and the log of the factor on the row's size

    @classmethod
    def of(cls, layout: Layout) -> "State":
        q = layout.blocks[:, 1].max(initial=0)
        roots, rows = np.zeros((2, len(layout.blocks), q, q)), np.zeros((2, len(layout.x)))
        scales = np.zeros((2, len(layout.scales)))
        by_effect = (np.zeros(len(layout.by_effect)) for _ in range(5))
        return cls(*by_effect, scales, roots, rows)  # type: ignore[call-arg]


@helper
def _prior(table: Floats, value: float) -> tuple[float, float]:
    """Cubic Hermite interpolation in asinh(value); `table` holds values and derivatives."""
    place = (math.asinh(value) + PRIOR_REACH) / PRIOR_STEP
    if not 0 <= place < len(table) - 1:
        return -np.inf, 0.0
    i = int(place)
    f, rise = place - i, table[i + 1, 0] - table[i, 0]
    square, cube = (
        3 * rise - 2 * table[i, 1] - table[i + 1, 1],
        table[i, 1] + table[i + 1, 1] - 2 * rise,
    )
    derivative = (table[i, 1] + f * (2 * square + 3 * f * cube)) / (
        PRIOR_STEP * math.hypot(1, value)
    )
    return table[i, 0] + f * (table[i, 1] + f * (square + f * cube)), derivative


@helper
def _gamma_constant(a: float) -> tuple[float, float]:
    """a log a - a - log Gamma(a) and its derivative, without cancellation."""
    shifted, derivative = a, 0.0
    while shifted < 15:
        derivative += 1 / shifted
        shifted += 1
    r = 1 / shifted
    derivative += math.log(a * r) + r / 2 + r * r * (1 / 12 - r * r * (1 / 120 - r * r / 252))
    if a < 15:
        return a * math.log(a) - a - math.lgamma(a), derivative
    return 0.5 * math.log(a) - LOG_ROOT_TWO_PI - r * (
        1 / 12 - r * r * (1 / 360 - r * r / 1260)
    ), derivative


@helper
def _conjugate(
    kind: int, effect: float, mean: float, scale: float
) -> tuple[float, float, float, float]:
    """The log density of effect / scale, and its derivatives in the effect, the mean and the scale."""
    size = 1 / (scale * scale)
    constant, derivative = _gamma_constant(size)
    if kind == GAMMA:
        shape, by_effect, by_mean = effect - math.expm1(effect), -math.expm1(effect), 0.0
    else:
        p, rest = 1 / (1 + math.exp(-mean)), 1 / (1 + math.exp(mean))
        (first, by_first), (second, by_second) = (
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
        by_effect, by_mean = -gap, p * rest * (by_first - by_second + effect) - gap
        constant, derivative = (
            first + second - constant,
            p * by_first + rest * by_second - derivative,
        )
    by_scale = (1 - 2 * size * (derivative + shape)) / scale
    return constant + size * shape + math.log(scale), size * by_effect, size * by_mean, by_scale


@helper
def _fill_scales(layout: Layout, point: Floats, out: Floats) -> None:
    """Each is low + span g(u), where g is exp or the logistic function."""
    for i in range(len(layout.scales)):
        axis, out[0, i], span, _ = layout.scales[i]
        if axis >= 0:
            u = point[int(axis)]
            grown = math.exp(u) if span == 0 else span / (1 + math.exp(-u))
            out[0, i] += grown
            out[1, i] = grown if span == 0 else grown / (1 + math.exp(u))


@helper
def _fill_root(values: Floats, q: int, root: Floats, left: Floats) -> None:
    """From a block's SDs, and then its partial correlations."""
    pair = q
    for j in range(q):
        for i in range(j, q):
            left[i, 0] = 1.0
            root[i, j] = values[i] * left[i, j] * (values[pair] if i > j else 1.0)
            if i > j:
                left[i, j + 1] = left[i, j] * math.sqrt(1 - values[pair] ** 2)
                pair += 1


@helper
def _root_gradient(
    values: Floats, q: int, root: Floats, left: Floats, by_root: Floats, out: Floats
) -> None:
    pair = q
    for j in range(q):
        for i in range(j, q):
            out[i] += by_root[i, j] * left[i, j] * (values[pair] if i > j else 1.0)
            if i > j:
                out[pair] += by_root[i, j] * values[i] * left[i, j]
                for k in range(j + 1, i + 1):
                    out[pair] -= by_root[i, k] * root[i, k] * values[pair] / (1 - values[pair] ** 2)
                pair += 1


@helper
def _fill_effects(layout: Layout, state: State, point: Floats, n: Any) -> float:
    """Of one block. Gives the log Jacobian."""
    _, q, groups, first, at = layout.blocks[n]
    root, d, total = state.roots[0, n], len(layout.priors), 0.0
    for t in range(q):
        typical = layout.scales[first + t, 3]
        stretch = math.log(max(root[t, t], 1e-300) / typical)
        for e in range(at + t, at + groups * q, q):
            mean, earlier, centering = 0.0, 0.0, layout.by_effect[e, 0]
            for i in range(layout.x.shape[1]):
                mean += layout.loadings[e, i] * point[i]
            for s in range(t):
                earlier += root[t, s] * state.standard[e - t + s]
            weight = math.exp(-centering * stretch) if centering else 1.0
            centre = centering * (mean - layout.by_effect[e, 1] + earlier) / typical
            state.means[e], state.weights[e] = mean, weight
            state.standard[e] = (point[d + e] - centre) * weight
            state.effects[e] = earlier + root[t, t] * state.standard[e]
            total -= centering * stretch
    return total


@helper
def _forward(layout: Layout, state: State, point: Floats) -> float:
    """Gives the log Jacobian of the effects."""
    total, x, z, places = 0.0, layout.x, layout.z, layout.places
    _fill_scales(layout, point, state.scales)
    for n in range(len(layout.blocks)):
        q, first = layout.blocks[n, 1], layout.blocks[n, 3]
        _fill_root(state.scales[0, first:], q, state.roots[0, n], state.roots[1, n])
        total += _fill_effects(layout, state, point, n)
    shared = -2 * math.log(state.scales[0, layout.noise]) if layout.noise >= 0 else 0.0
    for r in range(len(x)):
        eta = layout.offsets[r]
        for i in range(x.shape[1]):
            eta += x[r, i] * point[i]
        for i in range(z.shape[1]):
            eta += z[r, i] * state.effects[places[r, i]]
        own = state.effects[places[r, -1]] if places.shape[1] > z.shape[1] else 0.0
        state.rows[0, r], state.rows[1, r] = eta, shared + own
    return total


@helper
def _hyperpriors(layout: Layout, point: Floats, gradient: Floats) -> float:
    d, total = len(layout.priors), 0.0
    for i in range(d):
        argument = layout.prior_rows[i, d]
        for j in range(d):
            argument += layout.prior_rows[i, j] * point[j]
        value, derivative = _prior(layout.priors[i], argument)
        total += value
        for j in range(d):
            gradient[j] += derivative * layout.prior_rows[i, j]
    return total


@helper
def _population(
    layout: Layout, state: State, n: Any, by_effect: Floats, by_root: Floats, gradient: Floats
) -> float:
    """The log density of one block's effects. Carries `by_effect` on to the root and the point."""
    kind, q, groups, first, at = layout.blocks[n]
    root, standard, df, d = state.roots[0, n], state.standard, layout.df, len(layout.priors)
    total = -groups * q * LOG_ROOT_TWO_PI * (kind == NORMAL)
    if kind == STUDENT:
        total = math.lgamma((df + q) / 2) - math.lgamma(df / 2) - q / 2 * math.log(df * math.pi)
        total *= groups
    for start in range(at, at + groups * q, q):
        squares = precision = by_mean = 0.0
        for t in range(q):
            squares += standard[start + t] ** 2
        if kind == NORMAL:
            total, precision = total - squares / 2, 1.0
        elif kind == STUDENT:
            total -= (df + q) / 2 * math.log1p(squares / df)
            precision = (df + q) / (df + squares)
        else:
            mean = state.means[start] + layout.by_effect[start, 2]
            value, score, by_mean, by_scale = _conjugate(
                kind, state.effects[start], mean, root[0, 0]
            )
            total += value
            by_effect[start] += score
            by_root[0, 0] += by_scale
        by_standard = gradient[d + start :]  # until each is scaled to its coordinate
        for t in range(q):
            by_standard[t] = by_effect[start + t] * root[t, t] - precision * standard[start + t]
            by_standard[t] -= state.pulls[start + t]
        for t in range(q - 1, -1, -1):
            e, centering = start + t, layout.by_effect[start + t, 0]
            by_root[t, t] += by_effect[e] * standard[e]
            if centering:
                by_root[t, t] -= centering * (by_standard[t] * standard[e] + 1) / root[t, t]
            by_standard[t] *= state.weights[e]
            by_prior_mean = -centering * by_standard[t] / layout.scales[first + t, 3]
            for s in range(t):
                by_root[t, s] += (by_effect[e] + by_prior_mean) * standard[start + s]
                by_standard[s] += (by_effect[e] + by_prior_mean) * root[t, s]
            for i in range(layout.x.shape[1]):
                gradient[i] += (by_prior_mean + by_mean) * layout.loadings[e, i]
    return float(total)


@helper
def _backward(
    layout: Layout, state: State, point: Floats, scores: Floats, by_precision: Floats
) -> tuple[float, Floats]:
    """The log prior and the whole gradient, from the rows' in eta and in their log precision."""
    x, z, places, values = layout.x, layout.z, layout.places, state.scales[0]
    gradient, by_effect = np.zeros(len(point)), np.zeros(len(state.effects))
    total, by_value = _hyperpriors(layout, point, gradient), np.zeros(len(values))
    for r in range(len(scores)):
        for i in range(x.shape[1]):
            gradient[i] += scores[r] * x[r, i]
        for i in range(z.shape[1]):
            by_effect[places[r, i]] += scores[r] * z[r, i]
        if places.shape[1] > z.shape[1]:
            by_effect[places[r, -1]] += by_precision[r]
    if layout.noise >= 0:
        by_value[layout.noise] = -2 * by_precision.sum() / values[layout.noise]
    for n in range(len(layout.blocks)):
        q, first = layout.blocks[n, 1], layout.blocks[n, 3]
        root, left, by_root = state.roots[0, n], state.roots[1, n], np.zeros((q, q))
        total += _population(layout, state, n, by_effect, by_root, gradient)
        _root_gradient(values[first:], q, root, left, by_root, by_value[first:])
    for i in range(len(values)):
        if layout.scales[i, 0] >= 0:
            gradient[int(layout.scales[i, 0])] += by_value[i] * state.scales[1, i]
    return total if math.isfinite(gradient.sum()) else -np.inf, gradient


@kernel
def forward(layout: Layout, state: State, point: Floats) -> float:
    return _forward(layout, state, point)


@kernel
def backward(layout: Layout, state: State, point: Floats, scores: Floats) -> tuple[float, Floats]:
    return _backward(layout, state, point, scores, scores[:0])


@kernel
def with_normal_rows(
    layout: Layout, state: State, rows: Floats, constant: float, point: Floats
) -> tuple[float, Floats]:
    """A fast path, for small models: `rows` (3, R) holds y, its precision and its count."""
    total = constant + _forward(layout, state, point)
    scores, by_precision = state.rows[0], state.rows[1]
    for r in range(rows.shape[1]):  # each row's derivatives take the places of its arguments
        residual, log_precision = rows[0, r] - scores[r], by_precision[r]
        scores[r] = rows[1, r] * residual * (math.exp(log_precision) if log_precision else 1.0)
        by_precision[r] = (rows[2, r] - scores[r] * residual) / 2
        total += (rows[2, r] * log_precision - scores[r] * residual) / 2
    prior, gradient = _backward(layout, state, point, scores, by_precision)
    return total + prior if math.isfinite(total + prior) else -np.inf, gradient
