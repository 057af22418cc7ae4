"""The joint log density of hyperparameters and effects, and its gradient. Compiled.

`forward` goes from a point to each row's eta. The likelihood then gives each row's log density and
score, and `backward` carries the scores back to the point by the chain rule.

Within a group, effect t has the prior mean a_t given the effects before it, and the prior scale
L_tt. With the degree of centering c and a typical scale L0, its coordinate x gives the standard

    e_t = (x_t - c a_t / L0) (L_tt / L0)^-c

so c = 0 samples e itself, and c = 1 the group's own value.

A name such as `by_root` holds the derivative of the log density with respect to the root.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import allocating_kernel, helper
from partialpool.numerics.special import LOG_ROOT_TWO_PI

NORMAL, STUDENT, BETA, GAMMA = range(4)  # populations
PRIOR_STEP = 0.01  # of the priors' tables, in asinh units
PRIOR_REACH = 20.0  # to either side of zero, in the same units
_STIRLING = 15  # from here on, Stirling's series stands for log Gamma

# The columns of the layout's tables, and the rows of the state's.
AXIS, LOW, SPAN, TYPICAL = range(4)  # Layout.scales
POPULATION, WIDTH, GROUPS, FIRST_SCALE, FIRST_EFFECT = range(5)  # Layout.blocks
CENTERING, TYPICAL_MEAN, MEAN_CONSTANT = range(3)  # Layout.by_effect
VALUE, SLOPE = range(2)  # Layout.priors and State.scales
ROOT, REMAINING = range(2)  # State.roots
ETA, LOG_PRECISION = range(2)  # State.rows
Y, PRECISION, COUNT = range(3)  # normal rows


class Layout(NamedTuple):
    """Of a model with d hyperparameters, p coefficients, E effects and R rows."""

    priors: Floats  # (d, n, 2): a table for each prior
    prior_rows: Floats  # (d, d + 1): the affine map to each one's argument
    scales: Floats  # (., 4): a row for each scale and partial correlation; a known one's axis is -1
    blocks: Ints  # (., 5): a row for each block of correlated effects
    by_effect: Floats  # (E, 3)
    loadings: Floats  # (E, p): of each effect's population mean, on the coefficients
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
    means: Floats  # (E,): of the population, without their constants
    pulls: Floats  # (E,): the prior precision less the identity, times e. `links` fills it in
    scales: Floats  # (2, scales): values, and derivatives in their coordinates
    # (2, blocks, q, q): L; and the length of row i of the correlations' root from column j on
    roots: Floats
    rows: Floats  # (2, R): eta, and the log of the factor on the row's precision

    @classmethod
    def of(cls, layout: Layout) -> "State":
        effects = len(layout.by_effect)
        q = layout.blocks[:, WIDTH].max(initial=0)
        return cls(
            effects=np.zeros(effects),
            standard=np.zeros(effects),
            weights=np.zeros(effects),
            means=np.zeros(effects),
            pulls=np.zeros(effects),
            scales=np.zeros((2, len(layout.scales))),
            roots=np.zeros((2, len(layout.blocks), q, q)),
            rows=np.zeros((2, len(layout.x))),
        )


@helper
def _prior(table: Floats, value: float) -> tuple[float, float]:
    """A log prior and its derivative, by cubic Hermite interpolation in asinh(value)."""
    place = (math.asinh(value) + PRIOR_REACH) / PRIOR_STEP
    if not 0 <= place < len(table) - 1:
        return -np.inf, 0.0
    i = int(place)
    f = place - i
    rise = table[i + 1, VALUE] - table[i, VALUE]
    linear = table[i, SLOPE]
    square = 3 * rise - 2 * linear - table[i + 1, SLOPE]
    cube = linear + table[i + 1, SLOPE] - 2 * rise
    by_place = linear + f * (2 * square + 3 * f * cube)
    derivative = by_place / (PRIOR_STEP * math.hypot(1, value))
    return table[i, VALUE] + f * (linear + f * (square + f * cube)), derivative


@helper
def _gamma_constant(a: float) -> tuple[float, float]:
    """a log a - a - log Gamma(a) and its derivative, without cancellation."""
    # The derivative is log a - digamma(a). Digamma's recurrence carries a to where its series holds.
    shifted = a
    derivative = 0.0
    while shifted < _STIRLING:
        derivative += 1 / shifted
        shifted += 1
    r = 1 / shifted
    derivative += math.log(a * r) + r / 2 + r * r * (1 / 12 - r * r * (1 / 120 - r * r / 252))
    if a < _STIRLING:
        return a * math.log(a) - a - math.lgamma(a), derivative
    series = r * (1 / 12 - r * r * (1 / 360 - r * r / 1260))
    return 0.5 * math.log(a) - LOG_ROOT_TWO_PI - series, derivative


@helper
def _conjugate(
    population: int, effect: float, mean: float, scale: float
) -> tuple[float, float, float, float]:
    """The log density of effect / scale, and its derivatives in the effect, the mean and the scale.

    With c = scale^-2, either exp(effect) is Gamma(c, c), or expit(mean + effect) is
    Beta(c p, c (1 - p)) with p = expit(mean). The effect's log density is constant + c exponent.
    """
    concentration = 1 / (scale * scale)
    constant, by_concentration = _gamma_constant(concentration)
    if population == GAMMA:
        exponent = effect - math.expm1(effect)
        by_effect = -math.expm1(effect)
        by_mean = 0.0
    else:
        p = 1 / (1 + math.exp(-mean))
        rest = 1 / (1 + math.exp(mean))
        of_alpha, by_alpha = _gamma_constant(concentration * p)
        of_beta, by_beta = _gamma_constant(concentration * rest)
        # A positive effect is mirrored, so that nothing overflows however far out it is.
        mirrored_p = rest if effect > 0 else p
        mirrored_effect = -effect if effect > 0 else effect
        growth = mirrored_p * math.expm1(mirrored_effect)
        exponent = mirrored_p * mirrored_effect - math.log1p(growth)
        above_p = math.copysign(
            growth * (1 - mirrored_p) / (1 + growth), effect
        )  # the proportion less p
        by_effect = -above_p
        by_mean = p * rest * (by_alpha - by_beta + effect) - above_p
        constant = of_alpha + of_beta - constant
        by_concentration = p * by_alpha + rest * by_beta - by_concentration
    by_scale = (1 - 2 * concentration * (by_concentration + exponent)) / scale
    log_density = constant + concentration * exponent + math.log(scale)
    return log_density, concentration * by_effect, concentration * by_mean, by_scale


@helper
def _fill_scales(layout: Layout, point: Floats, out: Floats) -> None:
    """Each is low + span expit(u). A span of zero marks an unbounded one, which is low + exp(u)."""
    for i in range(len(layout.scales)):
        axis, low, span, _ = layout.scales[i]
        out[VALUE, i] = low
        if axis >= 0:
            u = point[int(axis)]
            above_low = math.exp(u) if span == 0 else span / (1 + math.exp(-u))
            out[VALUE, i] += above_low
            out[SLOPE, i] = above_low if span == 0 else above_low / (1 + math.exp(u))


@helper
def _fill_root(values: Floats, q: int, root: Floats, remaining: Floats) -> None:
    """`values` has a block's q SDs, and then its partial correlations, column by column."""
    pair = q
    for j in range(q):
        for i in range(j, q):
            remaining[i, 0] = 1.0
            root[i, j] = values[i] * remaining[i, j] * (values[pair] if i > j else 1.0)
            if i > j:
                remaining[i, j + 1] = remaining[i, j] * math.sqrt(1 - values[pair] ** 2)
                pair += 1


@helper
def _root_gradient(
    values: Floats, q: int, root: Floats, remaining: Floats, by_root: Floats, by_value: Floats
) -> None:
    """Carries `by_root` back through `_fill_root`, and adds it to `by_value`."""
    pair = q
    for j in range(q):
        for i in range(j, q):
            by_value[i] += by_root[i, j] * remaining[i, j] * (values[pair] if i > j else 1.0)
            if i > j:
                by_value[pair] += by_root[i, j] * values[i] * remaining[i, j]
                for k in range(j + 1, i + 1):
                    by_value[pair] -= (
                        by_root[i, k] * root[i, k] * values[pair] / (1 - values[pair] ** 2)
                    )
                pair += 1


@helper
def _fill_effects(layout: Layout, state: State, point: Floats, block: Any) -> float:
    """Gives the log Jacobian of this block's standard effects in their coordinates."""
    _, q, groups, first_scale, first_effect = layout.blocks[block]
    root = state.roots[ROOT, block]
    d = len(layout.priors)
    log_jacobian = 0.0
    for t in range(q):
        typical = layout.scales[first_scale + t, TYPICAL]
        log_ratio = math.log(max(root[t, t], 1e-300) / typical)
        for e in range(first_effect + t, first_effect + groups * q, q):
            centering = layout.by_effect[e, CENTERING]
            mean = 0.0
            for i in range(layout.x.shape[1]):
                mean += layout.loadings[e, i] * point[i]
            from_earlier = 0.0
            for s in range(t):
                from_earlier += root[t, s] * state.standard[e - t + s]
            weight = math.exp(-centering * log_ratio) if centering else 1.0
            centre = centering * (mean - layout.by_effect[e, TYPICAL_MEAN] + from_earlier) / typical
            state.means[e] = mean
            state.weights[e] = weight
            state.standard[e] = (point[d + e] - centre) * weight
            state.effects[e] = from_earlier + root[t, t] * state.standard[e]
            log_jacobian -= centering * log_ratio
    return log_jacobian


@helper
def _forward(layout: Layout, state: State, point: Floats) -> float:
    """Gives the log Jacobian of the effects."""
    x = layout.x
    z = layout.z
    places = layout.places
    log_jacobian = 0.0
    _fill_scales(layout, point, state.scales)
    for block in range(len(layout.blocks)):
        q = layout.blocks[block, WIDTH]
        first_scale = layout.blocks[block, FIRST_SCALE]
        values = state.scales[VALUE, first_scale:]
        _fill_root(values, q, state.roots[ROOT, block], state.roots[REMAINING, block])
        log_jacobian += _fill_effects(layout, state, point, block)
    of_sigma = -2 * math.log(state.scales[VALUE, layout.noise]) if layout.noise >= 0 else 0.0
    for r in range(len(x)):
        eta = layout.offsets[r]
        for i in range(x.shape[1]):
            eta += x[r, i] * point[i]
        for i in range(z.shape[1]):
            eta += z[r, i] * state.effects[places[r, i]]
        of_group = state.effects[places[r, -1]] if places.shape[1] > z.shape[1] else 0.0
        state.rows[ETA, r] = eta
        state.rows[LOG_PRECISION, r] = of_sigma + of_group
    return log_jacobian


@helper
def _hyperpriors(layout: Layout, point: Floats, gradient: Floats) -> float:
    d = len(layout.priors)
    total = 0.0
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
    layout: Layout, state: State, block: Any, by_effect: Floats, by_root: Floats, gradient: Floats
) -> float:
    """The log density of one block's effects. Carries `by_effect` on to the root and the point."""
    population, q, groups, first_scale, first_effect = layout.blocks[block]
    root = state.roots[ROOT, block]
    standard = state.standard
    df = layout.df
    d = len(layout.priors)
    total = -groups * q * LOG_ROOT_TWO_PI * (population == NORMAL)
    if population == STUDENT:
        total = math.lgamma((df + q) / 2) - math.lgamma(df / 2) - q / 2 * math.log(df * math.pi)
        total *= groups
    for start in range(first_effect, first_effect + groups * q, q):
        squares = precision = by_mean = 0.0
        for t in range(q):
            squares += standard[start + t] ** 2
        if population == NORMAL:
            total -= squares / 2
            precision = 1.0
        elif population == STUDENT:
            total -= (df + q) / 2 * math.log1p(squares / df)
            precision = (df + q) / (df + squares)
        else:
            mean = state.means[start] + layout.by_effect[start, MEAN_CONSTANT]
            value, score, by_mean, by_scale = _conjugate(
                population, state.effects[start], mean, root[0, 0]
            )
            total += value
            by_effect[start] += score
            by_root[0, 0] += by_scale

        # The gradient's entries hold the derivatives in e, until the weights turn them into those in x.
        by_standard = gradient[d + start :]
        for t in range(q):
            by_standard[t] = by_effect[start + t] * root[t, t] - precision * standard[start + t]
            by_standard[t] -= state.pulls[start + t]
        # This is `_fill_effects` in reverse, since each effect depends on those before it.
        for t in range(q - 1, -1, -1):
            e = start + t
            centering = layout.by_effect[e, CENTERING]
            by_root[t, t] += by_effect[e] * standard[e]
            if centering:
                by_root[t, t] -= centering * (by_standard[t] * standard[e] + 1) / root[t, t]
            by_standard[t] *= state.weights[e]
            by_prior_mean = -centering * by_standard[t] / layout.scales[first_scale + t, TYPICAL]
            for s in range(t):
                by_root[t, s] += (by_effect[e] + by_prior_mean) * standard[start + s]
                by_standard[s] += (by_effect[e] + by_prior_mean) * root[t, s]
            for i in range(layout.x.shape[1]):
                gradient[i] += (by_prior_mean + by_mean) * layout.loadings[e, i]
    return float(total)


@helper
def _backward(
    layout: Layout, state: State, point: Floats, scores: Floats, by_log_precision: Floats
) -> tuple[float, Floats]:
    """The log prior and the whole gradient, from the rows' in eta and in their log precision."""
    x = layout.x
    z = layout.z
    places = layout.places
    values = state.scales[VALUE]
    gradient = np.zeros(len(point))
    by_effect = np.zeros(len(state.effects))
    by_value = np.zeros(len(values))
    total = _hyperpriors(layout, point, gradient)
    for r in range(len(scores)):
        for i in range(x.shape[1]):
            gradient[i] += scores[r] * x[r, i]
        for i in range(z.shape[1]):
            by_effect[places[r, i]] += scores[r] * z[r, i]
        if places.shape[1] > z.shape[1]:
            by_effect[places[r, -1]] += by_log_precision[r]
    if layout.noise >= 0:
        by_value[layout.noise] = -2 * by_log_precision.sum() / values[layout.noise]
    for block in range(len(layout.blocks)):
        q = layout.blocks[block, WIDTH]
        first_scale = layout.blocks[block, FIRST_SCALE]
        root = state.roots[ROOT, block]
        remaining = state.roots[REMAINING, block]
        by_root = np.zeros((q, q))
        total += _population(layout, state, block, by_effect, by_root, gradient)
        _root_gradient(values[first_scale:], q, root, remaining, by_root, by_value[first_scale:])
    for i in range(len(values)):
        if layout.scales[i, AXIS] >= 0:
            gradient[int(layout.scales[i, AXIS])] += by_value[i] * state.scales[SLOPE, i]
    return total if math.isfinite(gradient.sum()) else -np.inf, gradient


@allocating_kernel
def forward(layout: Layout, state: State, point: Floats) -> float:
    return _forward(layout, state, point)


@allocating_kernel
def backward(layout: Layout, state: State, point: Floats, scores: Floats) -> tuple[float, Floats]:
    """For rows that are not normal, and so have no precision."""
    return _backward(layout, state, point, scores, scores[:0])


@allocating_kernel
def with_normal_rows(
    layout: Layout, state: State, rows: Floats, constant: float, point: Floats
) -> tuple[float, Floats]:
    """A fast path, for small models: `rows` (3, R) holds y, its precision and its count."""
    total = constant + _forward(layout, state, point)
    # Each row's derivatives overwrite the eta and the log precision that they are taken in.
    scores = state.rows[ETA]
    by_log_precision = state.rows[LOG_PRECISION]
    for r in range(rows.shape[1]):
        residual = rows[Y, r] - scores[r]
        log_precision = by_log_precision[r]
        scores[r] = (
            rows[PRECISION, r] * residual * (math.exp(log_precision) if log_precision else 1.0)
        )
        by_log_precision[r] = (rows[COUNT, r] - scores[r] * residual) / 2
        total += (rows[COUNT, r] * log_precision - scores[r] * residual) / 2
    prior, gradient = _backward(layout, state, point, scores, by_log_precision)
    return total + prior if math.isfinite(total + prior) else -np.inf, gradient
