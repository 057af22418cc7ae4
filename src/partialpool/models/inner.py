"""Integrates each group's one effect u out of a logistic or Poisson likelihood. Compiled.

    f(u) = pull u - sum_r size_r A(eta_r + z_r u) - precision u^2 / 2

A is log(1 + exp) or exp, and pull = sum_r y_r z_r. f is concave. The rule is the trapezoid rule
on equally spaced nodes, laid in blocks outwards from the mode until f has dropped far enough.
"""

import math
from typing import NamedTuple

import numpy as np

from partialpool.arrays import Floats, Ints
from partialpool.models import simd
from partialpool.models.compiled import kernel

BLOCK = 16
SUMMARIES = 11
MODE, STEP, LOW, HIGH, LOG_MASS, MEAN, VARIANCE, THIRD, FOURTH, VALUE, VALUE_VARIANCE = range(
    SUMMARIES
)

_SDS_APART, _MOST_APART, _DROP = 0.9, 0.9, 12.0  # the second keeps clear of A's singularities
_ROOM = 20 * BLOCK
_GAUSS = np.polynomial.legendre.leggauss(BLOCK - 1)
_GAUSS_AT, _GAUSS_WEIGHTS = np.append((_GAUSS[0] + 1) / 2, 0), _GAUSS[1] / 2


class Rows(NamedTuple):
    """J groups' rows at K nodes. Group j has the rows from starts[j] to starts[j + 1]."""

    eta: Floats  # (K, R)
    odds: Floats  # (K, R): exp(eta)
    size: Floats
    z: Floats
    starts: Ints
    pull: Floats  # (J,)
    guess: Floats  # (J,) of eta + u, from the group's own counts
    weight: Floats  # (J,) that guess's precision
    logistic: bool
    intercept: bool  # whether z is 1 throughout
    fineness: float  # 1, or more for a finer and wider rule


@kernel
def _slopes(rows: Rows, k: int, j: int, precision: float, u: float) -> tuple[float, float]:
    """f'(u) and -f''(u)."""
    slope, bend = rows.pull[j] - precision * u, precision
    for r in range(rows.starts[j], rows.starts[j + 1]):
        z = rows.z[np.uint64(r)]
        mean = simd.exp(rows.eta[k, np.uint64(r)] + z * u)
        rest = 1 / (1 + mean) if rows.logistic else 1.0
        expected = rows.size[np.uint64(r)] * z * (mean * rest)
        slope -= expected
        bend += expected * z * rest
    return slope, bend


@kernel
def _mode(rows: Rows, k: int, j: int, precision: float, within: float) -> tuple[float, float]:
    """The mode to `within` SDs, by Newton's method in a bracket; and the curvature near it."""
    first, last = rows.starts[j], rows.starts[j + 1]
    u, level, unit = 0.0, 0.0, 1e-300
    for r in range(first, last):
        level += rows.eta[k, np.uint64(r)]
        unit = max(unit, abs(rows.z[np.uint64(r)]))
    if rows.intercept and last > first:
        u = (rows.guess[j] - level / (last - first)) * rows.weight[j] / (rows.weight[j] + precision)
    low, high, reach, bend = -np.inf, np.inf, 2 / unit, precision
    for _ in range(200):
        slope, bend = _slopes(rows, k, j, precision, u)
        step = slope / bend
        if step * slope <= within * within and abs(step) * unit < 0.7:
            return u + step, bend
        low, high = (u, high) if slope > 0 else (low, u)
        if abs(step) > reach:
            step, reach = math.copysign(reach, step), 2 * reach
        u = u + step if low < u + step < high else (low + high) / 2
    return u, bend


@kernel
def _evaluate(rows: Rows, k: int, j: int, precision: float, work: Floats, at: int) -> None:
    """work[1] = f(work[0]) for the block that starts `at`. work[2:] is scratch."""
    first, last = rows.starts[j], rows.starts[j + 1]
    base = np.uint64(at)
    largest = 0.0
    for r in range(first, last):
        largest = max(largest, rows.odds[k, np.uint64(r)])
    for i in range(BLOCK):
        u = work[0, base + np.uint64(i)]
        work[2, i], work[3, i], work[4, i] = (
            simd.exp(u),
            1.0,
            (rows.pull[j] - precision * u / 2) * u,
        )
    # exp(eta + u) is a product of two known numbers, and single trials can share one logarithm.
    factored = (
        rows.intercept and largest * max(work[2, 0], work[2, BLOCK - 2]) < 1e17 and largest > 1e-200
    )
    waiting = 0
    for r in range(first, last):
        size, odds = rows.size[np.uint64(r)], rows.odds[k, np.uint64(r)]
        if not factored:
            eta, z = rows.eta[k, np.uint64(r)], rows.z[np.uint64(r)]
            for i in range(BLOCK):
                x = eta + z * work[0, base + np.uint64(i)]
                softplus = (x if x > 0 else 0.0) + simd.log(1 + simd.exp(-abs(x)))
                work[4, i] -= size * (softplus if rows.logistic else simd.exp(x))
        elif not rows.logistic:
            for i in range(BLOCK):
                work[4, i] -= size * odds * work[2, i]
        elif size != 1:
            for i in range(BLOCK):
                work[4, i] -= size * simd.log(1 + odds * work[2, i])
        else:
            for i in range(BLOCK):
                work[3, i] *= 1 + odds * work[2, i]
            waiting += 1
        if waiting == 16 or (waiting and r == last - 1):
            for i in range(BLOCK):
                work[4, i] -= simd.log(work[3, i])
                work[3, i] = 1.0
            waiting = 0
    for i in range(BLOCK):
        work[1, base + np.uint64(i)] = work[4, i]


@kernel
def _cover(
    rows: Rows, k: int, j: int, precision: float, tilt: float, work: Floats
) -> tuple[int, int, float, float, float]:
    """Leaves nodes and weights in work[:2, first:last], covering f(u) + tilt u as well.

    Returns first, last, the mode, the step and the log of the integral.
    """
    mode, bend = _mode(rows, k, j, precision, 0.4)
    steepest = 0.0
    for r in range(rows.starts[j], rows.starts[j + 1]):
        steepest = max(steepest, abs(rows.z[np.uint64(r)]))
    step = 1 / (
        rows.fineness
        * math.sqrt(bend / _SDS_APART**2 + (max(steepest, abs(tilt) / 2) / _MOST_APART) ** 2)
    )
    drop, middle = _DROP * rows.fineness, work.shape[1] // (2 * BLOCK) * BLOCK
    first = last = at = middle
    top = 0.0
    for _ in range(10_000):
        for i in range(BLOCK):
            work[0, np.uint64(at + i)] = mode + (at - middle + i - (BLOCK - 1) / 2) * step
        _evaluate(rows, k, j, precision, work, at)
        first, last = min(first, at), max(last, at + BLOCK)
        top = max(work[1, middle + BLOCK // 2], work[1, middle + BLOCK // 2 - 1])
        if work[1, first] + max(0, tilt * (work[0, first] - mode)) > top - drop:
            at = first - BLOCK
        elif work[1, last - 1] + max(0, tilt * (work[0, last - 1] - mode)) > top - drop:
            at = last
        else:
            break
        if at < 0 or at + BLOCK > work.shape[1]:  # an enormous SD: start again, coarser
            first = last = at = middle
            step *= 3
    total = 0.0
    for i in range(first, last):
        work[1, np.uint64(i)] = simd.exp(work[1, np.uint64(i)] - top)
        total += work[1, np.uint64(i)]
    return first, last, mode, step, top + simd.log(total * step)


@kernel
def _workspace(rows: Rows) -> Floats:
    return np.empty((5, int(rows.fineness**2 + 0.5) * _ROOM + BLOCK))


@kernel
def log_integrals(rows: Rows, precisions: Floats, out: Floats) -> None:
    """out (K, L, J): the log of the integral of exp f, at each of a node's L precisions."""
    work = _workspace(rows)
    for k in range(out.shape[0]):
        for n in range(out.shape[1]):
            for j in range(out.shape[2]):
                out[k, n, j] = _cover(rows, k, j, precisions[k, n], 0.0, work)[4]


@kernel
def modes(rows: Rows, precision: float, out: Floats) -> None:
    """out (2, J): each mode and its curvature, at the first node."""
    for j in range(out.shape[1]):
        out[0, j], out[1, j] = _mode(rows, np.int64(0), j, precision, 1e-6)


@kernel
def summaries(rows: Rows, precisions: Floats, shift: Floats, scale: Floats, out: Floats) -> None:
    """out (SUMMARIES, K, L, J), of u and of the value link^-1(shift + scale u); shift is (K, J)."""
    work = _workspace(rows)
    for k in range(out.shape[1]):
        for n in range(out.shape[2]):
            for j in range(out.shape[3]):
                # Without events, a value's variance lies far out on the side where it grows.
                tilt = (
                    2 * scale[j]
                    if rows.pull[j] == 0 and (rows.starts[j + 1] > rows.starts[j] or rows.logistic)
                    else 0.0
                )
                first, last, mode, step, log_mass = _cover(rows, k, j, precisions[k, n], tilt, work)
                u, weights, values = work[0, first:last], work[1, first:last], work[2, first:last]
                total = mean = value = 0.0
                for i in range(len(u)):
                    odds = simd.exp(shift[k, j] + scale[j] * u[i])
                    values[i] = odds / (1 + odds) if rows.logistic else odds
                    total += weights[i]
                    mean += weights[i] * u[i]
                    value += weights[i] * values[i]
                mean, value = mean / total, value / total
                second = third = fourth = spread = 0.0
                for i in range(len(u)):
                    square = (u[i] - mean) ** 2
                    second += weights[i] * square
                    third += weights[i] * square * (u[i] - mean)
                    fourth += weights[i] * square * square
                    spread += weights[i] * (values[i] - value) ** 2
                second /= total
                found = (
                    mode,
                    step,
                    u[0],
                    u[-1],
                    log_mass,
                    mean,
                    second,
                    third / total,
                    fourth / total - 3 * second**2,
                    value,
                    spread / total,
                )
                for i in range(SUMMARIES):
                    out[i, k, n, j] = found[i]


@kernel
def distributions(
    rows: Rows, precisions: Floats, known: Floats, groups: Ints, x: Floats, out: Floats
) -> None:
    """out (2, K, L, M): the CDF and density of u at x (K, M) in `groups`, given their summaries."""
    work = np.empty((5, BLOCK))
    for k in range(out.shape[1]):
        for n in range(out.shape[2]):
            for m, j in enumerate(groups):
                at, log_mass = x[k, m], known[LOG_MASS, k, n, j]
                above = at > known[MODE, k, n, j]
                span = known[HIGH if above else LOW, k, n, j] - at  # across the smaller tail
                tail = density = 0.0
                panels = (
                    1 + int(abs(span) / (11 * known[STEP, k, n, j])) if (span > 0) == above else 0
                )
                for panel in range(panels):
                    for i in range(BLOCK):
                        work[0, i] = at + span * (panel + _GAUSS_AT[i]) / panels
                    _evaluate(rows, k, j, precisions[k, n], work, np.int64(0))
                    for i in range(BLOCK):
                        work[1, i] = simd.exp(work[1, i] - log_mass)
                    for i in range(BLOCK - 1):
                        tail += _GAUSS_WEIGHTS[i] * work[1, i] * abs(span) / panels
                    density = work[1, BLOCK - 1] if panel == 0 else density
                out[0, k, n, m], out[1, k, n, m] = 1 - tail if above else tail, density


@kernel
def sample(rows: Rows, precisions: Floats, rng: np.random.Generator, out: Floats) -> None:
    """out (K, J), at `precisions` (K, J): by rejection from a flat top between two tangents."""
    work = np.empty((5, BLOCK))
    for k in range(out.shape[0]):
        for j in range(out.shape[1]):
            precision = precisions[k, j]
            mode, bend = _mode(rows, k, j, precision, 1e-6)
            reach = math.sqrt(2 / bend)
            left = right = reach
            for _ in range(60):  # a tangent far down a steep side would not bound it tightly
                work[0] = mode + right
                work[0, 0], work[0, 1] = mode - left, mode
                _evaluate(rows, k, j, precision, work, np.int64(0))
                top = work[1, 1]
                if min(work[1, 0], work[1, 2]) > top - 20:
                    break
                left, right = (
                    left / (2 if work[1, 0] <= top - 20 else 1),
                    right / (2 if work[1, 2] <= top - 20 else 1),
                )
            rise = _slopes(rows, k, j, precision, mode - left)[0]
            fall = -_slopes(rows, k, j, precision, mode + right)[0]
            start, end = (
                mode - left + (top - work[1, 0]) / rise,
                mode + right - (top - work[1, 2]) / fall,
            )
            for _ in range(10_000):
                place, depth = rng.random() * (1 / rise + end - start + 1 / fall), 0.0
                u = start + place
                if place > end - start:
                    depth = -math.log(1 - rng.random())
                    u = (
                        start - depth / rise
                        if place < end - start + 1 / rise
                        else end + depth / fall
                    )
                work[0] = u
                _evaluate(rows, k, j, precision, work, np.int64(0))
                out[k, j] = u
                if not math.log(1 - rng.random()) > work[1, 0] - top + depth:
                    break
