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
from partialpool.numerics.simd import (
    WIDTH,
    Vector,
    exp,
    full,
    lane,
    load,
    log,
    maximum,
    store,
    total,
)

SUMMARIES = 11
MODE, STEP, LOW, HIGH, LOG_MASS, MEAN, VARIANCE, THIRD, FOURTH, VALUE, VALUE_VARIANCE = range(
    SUMMARIES
)

_SDS_APART, _MOST_APART, _DROP = 0.9, 0.9, 12.0  # the second keeps clear of A's singularities
_BLOCKS = 20  # the most, at a fineness of one
_OFFSETS = np.arange(WIDTH) - (WIDTH - 1) / 2
_GAUSS = np.polynomial.legendre.leggauss(WIDTH - 1)
_GAUSS_AT, _GAUSS_WEIGHTS = np.append((_GAUSS[0] + 1) / 2, 0), np.append(_GAUSS[1] / 2, 0)


class Rows(NamedTuple):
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
def _group(rows: Rows, k: Any, j: Any, precision: Any) -> _Group:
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
def _derivatives(rows: Rows, group: _Group, u: float) -> tuple[float, float]:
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
def _mode(rows: Rows, group: _Group, within: float) -> tuple[float, float]:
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
def _f(rows: Rows, group: _Group, u: Vector) -> Vector:
    value, factor = (group.events - 0.5 * group.precision * u) * u, exp(u)
    if not group.largest * total(factor) < 1e17:
        for r in range(group.first, group.last):
            x = rows.eta[group.k, r] + rows.z[r] * u
            above = maximum(x, 0.0)
            value = value - rows.size[r] * (
                above + log(1.0 + exp(x - 2.0 * above)) if rows.logistic else exp(x)
            )
        return value
    product, waiting = full(1.0), 0
    for row in range(group.first, group.last):
        size, odds = rows.size[np.uint64(row)], rows.odds[group.k, np.uint64(row)]
        if not rows.logistic:
            value = value - size * odds * factor
        elif size != 1:
            value = value - size * log(1.0 + odds * factor)
        else:  # single trials share one logarithm, as many as can't overflow
            product, waiting = product * (1.0 + odds * factor), waiting + 1
        if waiting == 17 or (waiting and row == group.last - 1):
            value, product, waiting = value - log(product), full(1.0), 0
    return value


@helper
def _cover(
    rows: Rows, group: _Group, tilt: float, cap: float, work: Floats
) -> tuple[int, int, float, float, float]:
    """Lays blocks of nodes that cover f(u) and f(u) + min(tilt u, cap); `work` gets their weights.

    Returns the first and last block, counted from the mode's; the mode; the step; and the log of
    the integral.
    """
    mode, information = _mode(rows, group, 0.7)
    sharpest = max(group.steepest, abs(tilt) / 2) / _MOST_APART
    step = 1 / (rows.fineness * math.sqrt(information / _SDS_APART**2 + sharpest**2))
    middle, room = len(work) // (2 * WIDTH), cap - tilt * mode
    first = last = block = 0
    top = left = right = mass = 0.0
    for _ in range(10_000):
        away = (load(_OFFSETS, 0) + float(block * WIDTH)) * step
        values = _f(rows, group, mode + away)
        if block == 0:  # after a coarse step, one of the mode's neighbours may be far down a cliff
            top = max(lane(values, WIDTH // 2 - 1), lane(values, WIDTH // 2))
        weights = exp(values - top)
        store(work, (middle + block) * WIDTH, weights)
        mass += total(weights)
        edges = values + maximum(0.0 - maximum(-tilt * away, -room), 0.0)
        if block <= 0:
            first, left = block, lane(edges, 0)
        if block >= 0:
            last, right = block, lane(edges, WIDTH - 1)
        if not max(left, right) > top - _DROP * rows.fineness:
            break
        block = first - 1 if left > right else last + 1
        if abs(block) >= middle:  # an enormous SD: start again, coarser
            block, mass, step = 0, 0.0, 3 * step
    return first, last, mode, step, top + math.log(mass * step)


@kernel
def log_integrals(rows: Rows, precisions: Floats, out: Floats) -> None:
    """out (K, L, J): the log of the integral of exp f, at each of a node's L precisions."""
    work = np.empty(int(rows.fineness**2 + 0.5) * _BLOCKS * WIDTH)
    for k in range(out.shape[0]):
        for n in range(out.shape[1]):
            for j in range(out.shape[2]):
                out[k, n, j] = _cover(rows, _group(rows, k, j, precisions[k, n]), 0.0, 0.0, work)[4]


@kernel
def modes(rows: Rows, precision: float, out: Floats) -> None:
    """out (2, J): each mode and its curvature, at the first node."""
    for j in range(out.shape[1]):
        out[0, j], out[1, j] = _mode(
            rows, _group(rows, np.int64(0), j, precision), np.float64(1e-6)
        )


@kernel
def summaries(rows: Rows, precisions: Floats, shift: Floats, scale: Floats, out: Floats) -> None:
    """out (K, L, J, SUMMARIES), of u and of the value link^-1(shift + scale u); shift is (K, J)."""
    work = np.empty(int(rows.fineness**2 + 0.5) * _BLOCKS * WIDTH)
    middle = len(work) // (2 * WIDTH)
    for k, n, j in np.ndindex(out.shape[:3]):
        group = _group(rows, k, j, precisions[k, n])
        # Without events, a value's variance lies far out on the side where it grows.
        tilt = (
            2 * scale[j]
            if group.events == 0 and (group.last > group.first or rows.logistic)
            else 0.0
        )
        cap = -2 * shift[k, j] if rows.logistic else np.inf  # a proportion stops at one
        first, last, mode, step, log_mass = _cover(rows, group, float(tilt), float(cap), work)
        centre = math.exp(min(float(shift[k, j] + scale[j] * mode), 700.0))
        centre = centre / (1 + centre) if rows.logistic else centre
        mass = m1 = m2 = m3 = m4 = v1 = v2 = 0.0  # sums of powers, about the mode and its value
        for block in range(first, last + 1):
            away = (load(_OFFSETS, 0) + float(block * WIDTH)) * step
            # exp stops short of zero, and far out a rate is large enough to make that count.
            weights = maximum(load(work, (middle + block) * WIDTH) - 1e-300, 0.0)
            odds = exp(shift[k, j] + scale[j] * (mode + away))
            value, squares = (
                (odds / (1.0 + odds) if rows.logistic else odds) - centre,
                weights * away * away,
            )
            mass, m1, m2 = mass + total(weights), m1 + total(weights * away), m2 + total(squares)
            m3, m4 = m3 + total(squares * away), m4 + total(squares * away * away)
            v1, v2 = v1 + total(weights * value), v2 + total(weights * value * value)
        m1, m2, m3, m4, v1, v2 = m1 / mass, m2 / mass, m3 / mass, m4 / mass, v1 / mass, v2 / mass
        found = out[k, n, j]
        found[MODE], found[STEP], found[LOG_MASS] = mode, step, log_mass
        found[LOW], found[HIGH] = (
            mode + (first - 0.5) * WIDTH * step,
            mode + (last + 0.5) * WIDTH * step,
        )
        found[MEAN], found[VARIANCE], found[THIRD] = (
            mode + m1,
            m2 - m1**2,
            m3 - 3 * m1 * m2 + 2 * m1**3,
        )
        found[FOURTH] = m4 - 4 * m1 * m3 - 3 * m2**2 + 12 * m1**2 * m2 - 6 * m1**4
        found[VALUE], found[VALUE_VARIANCE] = centre + v1, max(v2 - v1 * v1, 0.0)


@kernel
def distributions(
    rows: Rows, precisions: Floats, known: Floats, groups: Ints, x: Floats, out: Floats
) -> None:
    """out (2, K, L, M): the CDF and density of u at x (K, M) in `groups`, given their summaries."""
    for k, n, m in np.ndindex(out.shape[1:]):
        j, at = groups[m], x[k, m]
        group, above = _group(rows, k, j, precisions[k, n]), at > known[k, n, j, MODE]
        span = known[k, n, j, HIGH if above else LOW] - at  # across the smaller tail
        tail = density = 0.0
        panels = 1 + int(abs(span) / (11 * known[k, n, j, STEP])) if (span > 0) == above else 0
        for panel in range(panels if abs(span) < np.inf else 0):
            u = at + (load(_GAUSS_AT, 0) + float(panel)) * (span / panels)
            values = exp(_f(rows, group, u) - known[k, n, j, LOG_MASS])
            tail += total(load(_GAUSS_WEIGHTS, 0) * values) * abs(span) / panels
            density = lane(values, WIDTH - 1) if panel == 0 else density
        out[0, k, n, m], out[1, k, n, m] = 1 - tail if above else tail, density


@helper
def _tangent(
    rows: Rows, group: _Group, mode: float, top: float, reach: float
) -> tuple[float, float]:
    """Where a tangent meets the top, and its score. One far down a steep side would be loose."""
    drop = 0.0
    for _ in range(60):
        drop = top - lane(_f(rows, group, full(mode + reach)), 0)
        if drop < 20:
            break
        reach /= 2
    score = _derivatives(rows, group, mode + reach)[0]
    return mode + reach + drop / score, abs(score)


@kernel
def sample(
    rows: Rows, precisions: Floats, starts: Ints, rng: np.random.Generator, out: Floats
) -> None:
    """out (draws, J), by rejection from a flat top between two tangents.

    Node k, with its `precisions` (K, J), serves the draws from starts[k] up to the next start.
    """
    for k, j in np.ndindex(precisions.shape):
        group = _group(rows, k, j, precisions[k, j])
        mode, information = _mode(rows, group, np.float64(1e-6))
        top = lane(_f(rows, group, full(mode)), 0)
        start, rise = _tangent(rows, group, mode, top, -math.sqrt(2 / information))
        end, fall = _tangent(rows, group, mode, top, math.sqrt(2 / information))
        for n in range(starts[k], starts[k + 1]):
            for _ in range(10_000):
                place, depth = rng.random() * (1 / rise + end - start + 1 / fall), 0.0
                u = start + place
                if place > end - start:
                    depth, left = rng.standard_exponential(), place < end - start + 1 / rise
                    u = start - depth / rise if left else end + depth / fall
                out[n, j] = u
                if (
                    not -rng.standard_exponential()
                    > lane(_f(rows, group, full(u)), 0) - top + depth
                ):
                    break
