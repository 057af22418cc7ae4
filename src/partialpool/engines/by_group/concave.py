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

_SDS_APART = 0.9  # the step between nodes, where f is a parabola
_MOST_APART = 0.9  # on the link's scale, which keeps clear of A's singularities
_DROP = 12.0  # of f from its top, at which the nodes may end
_BLOCK = 32  # nodes that are laid at once. Shorter loops are not vectorised
_BLOCKS = 11  # the most, at a fineness of one
_ROUGH_MODE = 0.7  # in SDs: the nodes need no better centre
_EXACT_MODE = 1e-6
_STRAIGHT = 0.7  # a step on the link's scale over which the curvature changes little
_LARGEST_ODDS = 1e16
_SHARED_LOGS = 17  # single trials whose odds can be multiplied without overflow
_STEEP_DROP = 20.0  # of f, beyond which a tangent bounds it too loosely

# A Gauss-Legendre rule on (0, 1) sums a tail. Its last point is 0, which gives the density there.
_GAUSS = np.polynomial.legendre.leggauss(_BLOCK - 1)
_GAUSS_POINTS = np.append((_GAUSS[0] + 1) / 2, 0)
_GAUSS_WEIGHTS = np.append(_GAUSS[1] / 2, 0)
_PANEL = 22  # steps of the trapezoid rule that one such rule can span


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


class Summaries(NamedTuple):
    """Of each group's posterior. Each is (K, L, J): at each of a node's L precisions."""

    mode: Floats
    step: Floats  # between the rule's nodes
    low: Floats  # where those end
    high: Floats
    log_mass: Floats
    mean: Floats
    variance: Floats
    third_cumulant: Floats
    fourth_cumulant: Floats
    value_mean: Floats  # of the proportion or rate
    value_variance: Floats


class Workspace(NamedTuple):
    """For one block of nodes. Each call of a kernel needs its own."""

    u: Floats
    f: Floats
    exp_u: Floats
    product: Floats  # of the single trials that await their shared logarithm
    weights: Floats  # (blocks, nodes), of every block so far. The mode's is in the middle

    @classmethod
    def of(cls, rows: GroupedRows) -> "Workspace":
        blocks = round(rows.fineness**2) * _BLOCKS | 1
        u, f, exp_u, product = np.empty((4, _BLOCK))
        return cls(u, f, exp_u, product, np.empty((blocks, _BLOCK)))


class _Group(NamedTuple):
    """One group's rows at one node, under one precision."""

    eta: Floats
    odds: Floats
    size: Floats
    z: Floats
    logistic: bool
    events: float
    precision: float
    start: float  # of the search for the mode
    steepest: float  # the largest |z|
    largest_odds: float  # infinite, unless exp(eta + z u) can be found as odds times exp(u)


class _Cover(NamedTuple):
    """The nodes that were laid. Blocks are counted from the mode's."""

    first_block: int
    last_block: int
    mode: float
    step: float
    log_mass: float


@helper
def _group(rows: GroupedRows, k: Any, j: Any, precision: Any) -> _Group:
    its_rows = slice(rows.starts[j], rows.starts[j + 1])
    eta = rows.eta[k, its_rows]
    odds = rows.odds[k, its_rows]
    size = rows.size[its_rows]
    z = rows.z[its_rows]
    total_eta = steepest = largest_odds = start = 0.0
    for r in range(len(z)):
        total_eta += eta[r]
        steepest = max(steepest, abs(z[r]))
        largest_odds = max(largest_odds, odds[r])
    if rows.intercept and len(z):
        start = (rows.guess[j] - total_eta / len(z)) * rows.weight[j] / (rows.weight[j] + precision)
    if not (rows.intercept and 1e-100 < largest_odds < 1e100):
        largest_odds = np.inf
    return _Group(
        eta, odds, size, z, rows.logistic, rows.events[j], precision, start, steepest, largest_odds
    )


@helper
def _derivatives(group: _Group, u: float) -> tuple[float, float]:
    """f'(u) and -f''(u)."""
    score = group.events - group.precision * u
    information = group.precision
    exp_u = math.exp(min(u, 300.0))
    for r in range(len(group.z)):
        z = group.z[r]
        if group.largest_odds < np.inf:
            odds = group.odds[r] * exp_u
        else:
            odds = exp(min(group.eta[r] + z * u, 600.0))
        failure = 1 / (1 + odds) if group.logistic else 1.0
        expected = group.size[r] * z * (odds * failure)
        score -= expected
        information += expected * z * failure
    return score, information


@helper
def _mode(group: _Group, within: float) -> tuple[float, float]:
    """The mode, from a Newton step of at most `within` SDs; and the curvature near it."""
    u = group.start
    low, high = -np.inf, np.inf
    longest_step = 2 / (group.steepest + 1e-300)
    information = 1.0
    for _ in range(200):
        score, information = _derivatives(group, u)
        step = score / information
        if not (step * score > within * within or abs(step) * group.steepest > _STRAIGHT):
            return u + step, information
        if score > 0:
            low = u
        else:
            high = u
        if abs(step) > longest_step:
            step = math.copysign(longest_step, step)
            longest_step *= 2
        u = u + step if low < u + step < high else (low + high) / 2
    return u, information


@helper
def _evaluate(group: _Group, work: Workspace, count: int) -> None:
    """f at the first `count` values of u, of which the first or the last but one is about the largest."""
    u, f, exp_u, product, _ = work
    for i in range(count):
        f[i] = (group.events - 0.5 * group.precision * u[i]) * u[i]
        exp_u[i] = exp(u[i])
        product[i] = 1.0
    by_odds = group.largest_odds * max(exp_u[0], exp_u[max(count - 2, 0)]) < _LARGEST_ODDS
    waiting = 0
    for r in range(len(group.z)):
        size = group.size[r]
        odds = group.odds[r]
        eta = group.eta[r]
        z = group.z[r]
        if not by_odds and group.logistic:
            for i in range(count):
                x = eta + z * u[i]
                f[i] -= size * (max(x, 0.0) + log(1 + exp(-abs(x))))
        elif not by_odds:
            for i in range(count):
                f[i] -= size * exp(eta + z * u[i])
        elif not group.logistic:
            for i in range(count):
                f[i] -= size * odds * exp_u[i]
        elif size != 1:
            for i in range(count):
                f[i] -= size * log(1 + odds * exp_u[i])
        else:  # Single trials share one logarithm.
            for i in range(count):
                product[i] *= 1 + odds * exp_u[i]
            waiting += 1
        if waiting == _SHARED_LOGS or (waiting and r == len(group.z) - 1):
            for i in range(count):
                f[i] -= log(product[i])
                product[i] = 1.0
            waiting = 0


@helper
def _f(group: _Group, work: Workspace, u: float) -> Any:
    work.u[0] = u
    _evaluate(group, work, 1)
    return work.f[0]


@helper
def _cover(group: _Group, work: Workspace, fineness: float, tilt: float, cap: float) -> _Cover:
    """Lays blocks of nodes until they cover both f(u) and f(u) + min(tilt u, cap)."""
    mode, information = _mode(group, _ROUGH_MODE)
    sharpest = max(group.steepest, abs(tilt) / 2) / _MOST_APART
    step = 1 / (fineness * math.sqrt(information / _SDS_APART**2 + sharpest**2))
    count = len(work.u)
    middle = len(work.weights) // 2
    most_lift = cap - tilt * mode
    block = first_block = last_block = 0
    top = left_end = right_end = mass = 0.0
    for _ in range(10_000):
        start = (block * count - (count - 1) / 2) * step
        for i in range(count):
            work.u[i] = mode + start + i * step
        _evaluate(group, work, count)
        if block == 0:  # After a coarse step, one of the mode's neighbours may be far down a cliff.
            top = max(work.f[count // 2 - 1], work.f[count // 2])
        for i in range(count):
            weight = exp(work.f[i] - top)
            work.weights[np.uint64(middle + block), i] = weight
            mass += weight
        if block <= 0:
            first_block = block
            left_end = work.f[0] + max(min(tilt * start, most_lift), 0.0)
        if block >= 0:
            last_block = block
            end = start + (count - 1) * step
            right_end = work.f[count - 1] + max(min(tilt * end, most_lift), 0.0)
        if not max(left_end, right_end) > top - _DROP * fineness:
            break
        block = first_block - 1 if left_end > right_end else last_block + 1
        if abs(block) > middle:  # The SD is enormous, so start again with coarser steps.
            block = 0
            mass = 0.0
            step *= 3
    return _Cover(first_block, last_block, mode, step, top + math.log(mass * step))


@kernel
def log_integrals(rows: GroupedRows, precisions: Floats, work: Workspace, logs: Floats) -> None:
    """Fills `logs` (K, L, J) with the log of the integral of exp f, at each of a node's L precisions."""
    for k, n, j in np.ndindex(logs.shape):
        group = _group(rows, k, j, precisions[k, n])
        logs[k, n, j] = _cover(group, work, rows.fineness, 0.0, 0.0).log_mass


@kernel
def find_modes(rows: GroupedRows, precision: float, modes: Floats, curvatures: Floats) -> None:
    """Fills each group's mode and its curvature, at the first node."""
    for j in range(len(modes)):
        modes[j], curvatures[j] = _mode(_group(rows, np.int64(0), j, precision), _EXACT_MODE)


@kernel
def summarise(
    rows: GroupedRows,
    precisions: Floats,
    shift: Floats,
    scale: Floats,
    work: Workspace,
    out: Summaries,
) -> None:
    """Of u, and of the value link^-1(shift + scale u). `shift` is (K, J)."""
    count = len(work.u)
    middle = len(work.weights) // 2
    bounded = 1.0 * rows.logistic
    for place in np.ndindex(out.mode.shape):
        k, n, j = place
        group = _group(rows, k, j, precisions[k, n])
        # Without events, a value's variance lies far out on the side where it grows.
        one_sided = group.events == 0 and (len(group.z) > 0 or rows.logistic)
        tilt = float(2 * scale[j]) if one_sided else 0.0
        cap = float(-2 * shift[k, j]) if rows.logistic else np.inf  # A proportion stops at one.
        cover = _cover(group, work, rows.fineness, tilt, cap)
        slope = float(scale[j])
        eta = float(shift[k, j] + slope * cover.mode)
        value_at_mode = exp(eta) / (1 + bounded * exp(eta))

        # These sum the powers of u about the mode (m), and of the value about that at the mode (v).
        mass = m1 = m2 = m3 = m4 = v1 = v2 = 0.0
        for block in range(cover.first_block, cover.last_block + 1):
            start = (block * count - (count - 1) / 2) * cover.step
            for i in range(count):
                away = start + i * cover.step
                # exp stops short of zero, and far out a rate is large enough to make that count.
                weight = max(work.weights[np.uint64(middle + block), i] - 1e-300, 0.0)
                odds = exp(eta + slope * away)
                value = odds / (1 + bounded * odds) - value_at_mode
                mass += weight
                m1 += weight * away
                m2 += weight * away**2
                m3 += weight * away**3
                m4 += weight * away**4
                v1 += weight * value
                v2 += weight * value * value if weight else 0.0
        m1, m2, m3, m4, v1, v2 = m1 / mass, m2 / mass, m3 / mass, m4 / mass, v1 / mass, v2 / mass

        out.mode[place] = cover.mode
        out.step[place] = cover.step
        out.low[place] = cover.mode + (cover.first_block - 0.5) * count * cover.step
        out.high[place] = cover.mode + (cover.last_block + 0.5) * count * cover.step
        out.log_mass[place] = cover.log_mass
        out.mean[place] = cover.mode + m1
        out.variance[place] = m2 - m1**2
        out.third_cumulant[place] = m3 - 3 * m1 * m2 + 2 * m1**3
        out.fourth_cumulant[place] = m4 - 4 * m1 * m3 - 3 * m2**2 + 12 * m1**2 * m2 - 6 * m1**4
        out.value_mean[place] = value_at_mode + v1
        out.value_variance[place] = max(v2 - v1 * v1, 0.0)


@kernel
def distributions(
    rows: GroupedRows,
    precisions: Floats,
    known: Summaries,
    groups: Ints,
    x: Floats,
    work: Workspace,
    cdf: Floats,
    density: Floats,
) -> None:
    """Fills the CDF and density (K, L, M) of u at x (K, M) in `groups`, from the tail beyond x."""
    count = len(work.u)
    for k, n, m in np.ndindex(cdf.shape):
        j = groups[m]
        group = _group(rows, k, j, precisions[k, n])
        log_mass = known.log_mass[k, n, j]
        above = x[k, m] > known.mode[k, n, j]
        span = (known.high[k, n, j] if above else known.low[k, n, j]) - x[k, m]
        tail = 0.0
        density[k, n, m] = 0.0
        if (span > 0) == above and abs(span) < np.inf:
            panels = 1 + int(abs(span) / (_PANEL * known.step[k, n, j]))
            start = float(x[k, m])
            for panel in range(panels):
                for i in range(count):
                    work.u[i] = start + (_GAUSS_POINTS[i] + panel) * (span / panels)
                _evaluate(group, work, count)
                for i in range(count):
                    tail += _GAUSS_WEIGHTS[i] * exp(work.f[i] - log_mass)
                if panel == 0:
                    density[k, n, m] = exp(work.f[count - 1] - log_mass)
            tail *= float(abs(span)) / panels
        cdf[k, n, m] = 1 - tail if above else tail


@helper
def _tangent(
    group: _Group, work: Workspace, mode: float, top: float, reach: float
) -> tuple[float, float]:
    """Where a tangent to f, at most `reach` from the mode, meets the top; and its steepness."""
    drop = 0.0
    for _ in range(60):
        drop = top - _f(group, work, mode + reach)
        if drop < _STEEP_DROP:
            break
        reach /= 2
    score = _derivatives(group, mode + reach)[0]
    return mode + reach + drop / score, abs(score)


@kernel
def sample(
    rows: GroupedRows,
    precisions: Floats,
    starts: Ints,
    rng: np.random.Generator,
    work: Workspace,
    draws: Floats,
) -> None:
    """Fills `draws` (draws, J), by rejection from a flat top between two tangents.

    Node k, with its `precisions` (K, J), serves the draws from starts[k] up to the next start.
    """
    for k, j in np.ndindex(precisions.shape):
        group = _group(rows, k, j, precisions[k, j])
        mode, information = _mode(group, _EXACT_MODE)
        top = _f(group, work, mode)
        reach = math.sqrt(2 / information)
        start, rise = _tangent(group, work, mode, top, -reach)
        end, fall = _tangent(group, work, mode, top, reach)
        flat = end - start
        for n in range(starts[k], starts[k + 1]):
            for _ in range(10_000):
                # The flat top and the two exponential tails are chosen by their areas.
                place = rng.random() * (flat + 1 / rise + 1 / fall)
                u = start + place
                depth = 0.0
                if place > flat:
                    depth = rng.standard_exponential()
                    u = start - depth / rise if place < flat + 1 / rise else end + depth / fall
                draws[n, j] = u
                if not -rng.standard_exponential() > _f(group, work, u) - top + depth:
                    break
