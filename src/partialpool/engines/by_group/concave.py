"""Integrates each group's one effect u out of a logistic or Poisson likelihood. Compiled.

    f(u) = events u - sum_r size_r A(eta_r + z_r u) - precision u^2 / 2

A is log(1 + exp) or exp, and events = sum_r y_r z_r. f is concave. The rule is the trapezoid rule
on equally spaced nodes, laid in blocks outwards from the mode until f has dropped far enough.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel
from partialpool.numerics.elementary import exp, log

SUMMARIES = 11
MODE, STEP, LOW, HIGH, LOG_MASS, MEAN, VARIANCE, THIRD, FOURTH, VALUE, VALUE_VARIANCE = range(
    SUMMARIES
)

_SDS_APART, _MOST_APART, _DROP = 0.9, 0.9, 12.0  # the second keeps clear of A's singularities
_BLOCK = 32  # nodes that are laid at once. Shorter loops are not vectorised
_BLOCKS = 11  # the most, at a fineness of one
_GAUSS = np.polynomial.legendre.leggauss(_BLOCK - 1)
_GAUSS_AT, _GAUSS_WEIGHTS = np.append((_GAUSS[0] + 1) / 2, 0), np.append(_GAUSS[1] / 2, 0)
_PANEL = 22  # steps of the trapezoid rule that one such Gauss-Legendre rule can span
_SHARED_LOGS = 17  # single trials whose odds, each below 1e17, can be multiplied without overflow
_U, _F, _FACTOR, _PRODUCT = range(4)  # the rows of a block: u, f(u), exp(u), and a running product


class GroupedRows(NamedTuple):
    """J groups' rows at K nodes. Group j has the rows from starts[j] to starts[j + 1]."""

    eta: Floats  # (K, R)
    odds: Floats  # (K, R): exp(eta)
    size: Floats
    z: Floats
    starts: Ints
    events: Floats  # (J,)
    guess: Floats  # (J,) of eta + u, from the group's own counts
    weight: Floats  # (J,) that guess's precision
    logistic: bool
    intercept: bool  # whether z is 1 throughout
    fineness: float  # 1, or more for a finer and wider rule


class _Group(NamedTuple):
    k: int
    first: int
    last: int
    events: float
    precision: float
    start: float  # of the search for the mode
    steepest: float  # the largest |z|
    largest: float  # of the odds, where exp(eta + u) can be the product of two known numbers


@helper
def _group(rows: GroupedRows, k: Any, j: Any, precision: Any) -> _Group:
    first, last = rows.starts[j], rows.starts[j + 1]
    level = steepest = largest = start = 0.0
    for r in range(first, last):
        level += rows.eta[k, np.uint64(r)]
        steepest, largest = (
            max(steepest, abs(rows.z[np.uint64(r)])),
            max(largest, rows.odds[k, np.uint64(r)]),
        )
    if rows.intercept and last > first:
        start = (
            (rows.guess[j] - level / (last - first)) * rows.weight[j] / (rows.weight[j] + precision)
        )
    largest = largest if rows.intercept and 1e-100 < largest < 1e100 else np.inf
    return _Group(k, first, last, rows.events[j], precision, start, steepest, largest)


@helper
def _derivatives(rows: GroupedRows, group: _Group, u: float) -> tuple[float, float]:
    """f'(u) and -f''(u)."""
    score, information = group.events - group.precision * u, group.precision
    factored, factor = group.largest < np.inf, math.exp(min(u, 300.0))
    for row in range(group.first, group.last):
        r = np.uint64(row)
        z = rows.z[r]
        mean = (
            rows.odds[group.k, r] * factor
            if factored
            else math.exp(min(rows.eta[group.k, r] + z * u, 600.0))
        )
        rest = 1 / (1 + mean) if rows.logistic else 1.0
        expected = rows.size[r] * z * (mean * rest)
        score -= expected
        information += expected * z * rest
    return score, information


@helper
def _mode(rows: GroupedRows, group: _Group, within: float) -> tuple[float, float]:
    """The mode, from a step of at most `within` SDs; and the curvature near it."""
    u, low, high, reach, information = (
        group.start,
        -np.inf,
        np.inf,
        2 / (group.steepest + 1e-300),
        1.0,
    )
    for _ in range(200):
        score, information = _derivatives(rows, group, u)
        step = score / information
        if not (step * score > within * within or abs(step) * group.steepest > 0.7):
            return u + step, information
        low, high = (u, high) if score > 0 else (low, u)
        if abs(step) > reach:
            step, reach = math.copysign(reach, step), 2 * reach
        u = u + step if low < u + step < high else (low + high) / 2
    return u, information


@helper
def _evaluate(rows: GroupedRows, group: _Group, block: Floats, count: int) -> None:
    """f at the first `count` values of u in the block."""
    for i in range(count):
        block[_F, i] = (group.events - 0.5 * group.precision * block[_U, i]) * block[_U, i]
        block[_FACTOR, i] = exp(block[_U, i])
        block[_PRODUCT, i] = 1.0
    factored = group.largest * max(block[_FACTOR, 0], block[_FACTOR, max(count - 2, 0)]) < 1e16
    waiting = 0
    for row in range(group.first, group.last):
        r = np.uint64(row)
        size, odds, eta, z = rows.size[r], rows.odds[group.k, r], rows.eta[group.k, r], rows.z[r]
        if not factored and rows.logistic:
            for i in range(count):
                x = eta + z * block[_U, i]
                block[_F, i] -= size * (max(x, 0.0) + log(1 + exp(-abs(x))))
        elif not factored:
            for i in range(count):
                block[_F, i] -= size * exp(eta + z * block[_U, i])
        elif not rows.logistic:
            for i in range(count):
                block[_F, i] -= size * odds * block[_FACTOR, i]
        elif size != 1:
            for i in range(count):
                block[_F, i] -= size * log(1 + odds * block[_FACTOR, i])
        else:  # single trials share one logarithm
            for i in range(count):
                block[_PRODUCT, i] *= 1 + odds * block[_FACTOR, i]
            waiting += 1
        if waiting == _SHARED_LOGS or (waiting and row == group.last - 1):
            for i in range(count):
                block[_F, i] -= log(block[_PRODUCT, i])
                block[_PRODUCT, i] = 1.0
            waiting = 0


@helper
def _f(rows: GroupedRows, group: _Group, block: Floats, u: float) -> Any:
    block[_U, 0] = u
    _evaluate(rows, group, block, 1)
    return block[_F, 0]


@helper
def _cover(
    rows: GroupedRows, group: _Group, tilt: float, cap: float, block: Floats, weights: Floats
) -> tuple[int, int, float, float, float]:
    """Lays blocks of nodes that cover f(u) and f(u) + min(tilt u, cap). Each fills a row of `weights`.

    Returns the first and last block, counted from the mode's; the mode; the step; and the log of
    the integral.
    """
    mode, information = _mode(rows, group, 0.7)
    sharpest = max(group.steepest, abs(tilt) / 2) / _MOST_APART
    step = 1 / (rows.fineness * math.sqrt(information / _SDS_APART**2 + sharpest**2))
    count, middle, room = block.shape[1], len(weights) // 2, cap - tilt * mode
    first = last = place = 0
    top = left = right = mass = 0.0
    for _ in range(10_000):
        start = (place * count - (count - 1) / 2) * step
        for i in range(count):
            block[_U, i] = mode + start + i * step
        _evaluate(rows, group, block, count)
        if place == 0:  # after a coarse step, one of the mode's neighbours may be far down a cliff
            top = max(block[_F, count // 2 - 1], block[_F, count // 2])
        for i in range(count):
            weight = weights[np.uint64(middle + place), i] = exp(block[_F, i] - top)
            mass += weight
        if place <= 0:
            first, left = place, block[_F, 0] + max(min(tilt * start, room), 0.0)
        if place >= 0:
            end = start + (count - 1) * step
            last, right = place, block[_F, count - 1] + max(min(tilt * end, room), 0.0)
        if not max(left, right) > top - _DROP * rows.fineness:
            break
        place = first - 1 if left > right else last + 1
        if abs(place) > middle:  # an enormous SD: start again, coarser
            place, mass, step = 0, 0.0, 3 * step
    return first, last, mode, step, top + math.log(mass * step)


@helper
def _workspace(rows: GroupedRows) -> tuple[Floats, Floats]:
    """A block, and room for the weights of all blocks.

    The compiler unrolls a loop of a known length in place of vectorising it, so the length is hidden.
    """
    count = _BLOCK + (rows.fineness < 0)
    return np.empty((4, count)), np.empty((int(rows.fineness**2 + 0.5) * _BLOCKS | 1, count))


@kernel
def log_integrals(rows: GroupedRows, precisions: Floats, out: Floats) -> None:
    """out (K, L, J): the log of the integral of exp f, at each of a node's L precisions."""
    block, weights = _workspace(rows)
    for k, n, j in np.ndindex(out.shape):
        out[k, n, j] = _cover(rows, _group(rows, k, j, precisions[k, n]), 0.0, 0.0, block, weights)[
            4
        ]


@kernel
def modes(rows: GroupedRows, precision: float) -> Floats:
    """(2, J): each mode and its curvature, at the first node."""
    out = np.empty((2, len(rows.events)))
    for j in range(out.shape[1]):
        group = _group(rows, np.int64(0), j, precision)
        out[0, j], out[1, j] = _mode(rows, group, np.float64(1e-6))
    return out


@kernel
def summaries(
    rows: GroupedRows, precisions: Floats, shift: Floats, scale: Floats, out: Floats
) -> None:
    """out (K, L, J, SUMMARIES), of u and of the value link^-1(shift + scale u); shift is (K, J)."""
    block, weights = _workspace(rows)
    count, middle, bounded = block.shape[1], len(weights) // 2, 1.0 * rows.logistic
    for k, n, j in np.ndindex(out.shape[:3]):
        group = _group(rows, k, j, precisions[k, n])
        # Without events, a value's variance lies far out on the side where it grows.
        one_sided = group.events == 0 and (group.last > group.first or rows.logistic)
        tilt = float(2 * scale[j]) if one_sided else 0.0
        cap = float(-2 * shift[k, j]) if rows.logistic else np.inf  # a proportion stops at one
        first, last, mode, step, log_mass = _cover(rows, group, tilt, cap, block, weights)
        eta, slope = float(shift[k, j] + scale[j] * mode), float(scale[j])
        centre = exp(eta) / (1 + bounded * exp(eta))
        mass = m1 = m2 = m3 = m4 = v1 = v2 = 0.0  # sums of powers, about the mode and its value
        for place in range(first, last + 1):
            start = (place * count - (count - 1) / 2) * step
            for i in range(count):
                away = start + i * step
                # exp stops short of zero, and far out a rate is large enough to make that count.
                weight = max(weights[np.uint64(middle + place), i] - 1e-300, 0.0)
                odds = exp(eta + slope * away)
                value, square = odds / (1 + bounded * odds) - centre, weight * away * away
                mass, m1, m2 = mass + weight, m1 + weight * away, m2 + square
                m3, m4 = m3 + square * away, m4 + square * away * away
                v1, v2 = v1 + weight * value, v2 + (weight * value * value if weight else 0.0)
        m1, m2, m3, m4, v1, v2 = m1 / mass, m2 / mass, m3 / mass, m4 / mass, v1 / mass, v2 / mass
        summary = out[k, n, j]
        summary[MODE], summary[STEP], summary[LOG_MASS] = mode, step, log_mass
        summary[LOW] = mode + (first - 0.5) * count * step
        summary[HIGH] = mode + (last + 0.5) * count * step
        summary[MEAN] = mode + m1
        summary[VARIANCE] = m2 - m1**2
        summary[THIRD] = m3 - 3 * m1 * m2 + 2 * m1**3
        summary[FOURTH] = m4 - 4 * m1 * m3 - 3 * m2**2 + 12 * m1**2 * m2 - 6 * m1**4
        summary[VALUE] = centre + v1
        summary[VALUE_VARIANCE] = max(v2 - v1 * v1, 0.0)


@kernel
def distributions(
    rows: GroupedRows, precisions: Floats, known: Floats, groups: Ints, x: Floats, out: Floats
) -> None:
    """out (2, K, L, M): the CDF and density of u at x (K, M) in `groups`, given their summaries."""
    block = _workspace(rows)[0]
    count = block.shape[1]
    for k, n, m in np.ndindex(out.shape[1:]):
        j, at = groups[m], x[k, m]
        group, above = _group(rows, k, j, precisions[k, n]), at > known[k, n, j, MODE]
        span = known[k, n, j, HIGH if above else LOW] - at  # across the smaller tail
        log_mass, tail, density, panels = known[k, n, j, LOG_MASS], 0.0, 0.0, 0
        if (span > 0) == above and abs(span) < np.inf:
            panels = 1 + int(abs(span) / (_PANEL * known[k, n, j, STEP]))
        for panel in range(panels):
            for i in range(count):
                block[_U, i] = at + (_GAUSS_AT[i] + panel) * (span / panels)
            _evaluate(rows, group, block, count)
            for i in range(count):
                tail += _GAUSS_WEIGHTS[i] * exp(block[_F, i] - log_mass)
            if panel == 0:  # whose last point is x itself
                density = exp(block[_F, count - 1] - log_mass)
        tail *= abs(span) / panels if panels else 0.0
        out[0, k, n, m], out[1, k, n, m] = 1 - tail if above else tail, density


@helper
def _tangent(
    rows: GroupedRows, group: _Group, block: Floats, mode: float, top: float, reach: float
) -> tuple[float, float]:
    """Where a tangent meets the top, and its score. One far down a steep side would be loose."""
    drop = 0.0
    for _ in range(60):
        drop = top - _f(rows, group, block, mode + reach)
        if drop < 20:
            break
        reach /= 2
    score = _derivatives(rows, group, mode + reach)[0]
    return mode + reach + drop / score, abs(score)


@kernel
def sample(
    rows: GroupedRows, precisions: Floats, starts: Ints, rng: np.random.Generator, out: Floats
) -> None:
    """out (draws, J), by rejection from a flat top between two tangents.

    Node k, with its `precisions` (K, J), serves the draws from starts[k] up to the next start.
    """
    block = _workspace(rows)[0]
    for k, j in np.ndindex(precisions.shape):
        group = _group(rows, k, j, precisions[k, j])
        mode, information = _mode(rows, group, np.float64(1e-6))
        top, reach = _f(rows, group, block, mode), math.sqrt(2 / information)
        start, rise = _tangent(rows, group, block, mode, top, -reach)
        end, fall = _tangent(rows, group, block, mode, top, reach)
        for n in range(starts[k], starts[k + 1]):
            for _ in range(10_000):
                place, depth = rng.random() * (1 / rise + end - start + 1 / fall), 0.0
                u = start + place
                if place > end - start:
                    depth, left = rng.standard_exponential(), place < end - start + 1 / rise
                    u = start - depth / rise if left else end + depth / fall
                out[n, j] = u
                if not -rng.standard_exponential() > _f(rows, group, block, u) - top + depth:
                    break
