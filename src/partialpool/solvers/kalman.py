"""The compiled loops of `chains.Chains`: a Kalman filter along each group, on all its columns at once.

The noise has unit variance. The filter turns the columns into innovations, whose products are their
Gram matrix under the inverse covariance of the path plus the noise (de Jong, 1991).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel


class Steps(NamedTuple):
    """N steps, by group and time. A group's columns are its own effects, the shared effects that it
    touches, and then the m of [x, y]."""

    starts: Ints  # (J + 1,) of each group's steps
    gaps: Floats  # (N,) in time; a group's first is from the start of a walk, or infinite
    loads: Floats  # (N,) of the path in each
    asked: Ints  # (N,) which sum a step is, or -1 for a row of data
    dense: Floats  # (N, m)
    z: Floats  # (N, Q)
    places: Ints  # (N, Q) among the group's columns
    own: Ints  # (J,) how many effects are the group's own
    firsts: Ints  # (J + 1,) of each group's part of `shared`
    shared: Ints  # for each column after a group's own effects, its place among the dense unknowns


class Work(NamedTuple):
    means: Floats  # (steps, columns): the path's filtered mean, were each column the response
    moments: Floats  # (steps, 3): its variance; and the step's correlation and added variance
    gram: Floats  # its first columns become those of a Cholesky root
    row: Floats
    values: Floats


@kernel
def work_for(steps: Steps, keep: bool) -> Work:
    length = np.diff(steps.starts).max() if keep else 1
    width = (steps.own + np.diff(steps.firsts)).max()
    gram, rows = np.empty((width, width)), np.empty((2, width))
    return Work(np.empty((length, width)), np.empty((length, 3)), gram, rows[0], rows[1])


@helper
def _load(steps: Steps, i: Any, root: Floats, row: Floats, width: Any) -> None:
    """A step's columns, on standard effects."""
    m = steps.dense.shape[1]
    for c in range(width - m):
        row[c] = 0.0
    for c in range(m):
        row[width - m + c] = steps.dense[i, c]
    for s in range(len(root)):
        for t in range(s, len(root)):
            row[steps.places[i, s]] += steps.z[i, t] * root[t, s]


@helper
def _filter(steps: Steps, j: Any, root: Floats, sd: Any, rate: Any, work: Work) -> float:
    """Also eliminates the group's own effects. Gives the log determinant."""
    own, gram, row, mean = steps.own[j], work.gram, work.row, work.values
    width = own + steps.firsts[j + 1] - steps.firsts[j]
    for a in range(width):
        mean[a] = 0.0
        for b in range(a + 1):
            gram[a, b] = a == b and a < own
    variance, gap, kept, added, product, logs = 0.0, -1.0, 1.0, 0.0, 1.0, 0.0
    for i in range(steps.starts[j], steps.starts[j + 1]):
        if steps.gaps[i] != gap:
            gap = steps.gaps[i]
            fall = math.expm1(-rate * gap) if rate else 0.0
            kept, added = 1 + fall, sd * sd * (-fall * (2 + fall) if rate else gap)
        variance, load = kept * kept * variance + added, steps.loads[i]
        if steps.asked[i] < 0:
            _load(steps, i, root, row, width)
            total = 1 + load * load * variance
            weight, product = 1 / total, product * total
            variance *= weight
            for a in range(width):
                row[a] -= load * kept * mean[a]
                mean[a] = kept * mean[a] + variance * load * row[a]
                for b in range(a + 1):
                    gram[a, b] += weight * row[a] * row[b]
            if product > 1e100:
                logs, product = logs + math.log(product), 1.0
        else:
            for a in range(width):
                mean[a] *= kept
        if len(work.means) > 1 or steps.starts[j + 1] - steps.starts[j] == 1:
            at = i - steps.starts[j]
            work.moments[at, 0], work.moments[at, 1], work.moments[at, 2] = variance, kept, added
            for a in range(width):
                work.means[at, a] = mean[a]
    for c in range(own):
        pivot = gram[c, c] = math.sqrt(max(gram[c, c], 1.0))  # as it is without rounding
        logs += 2 * math.log(pivot)
        for a in range(c + 1, width):
            gram[a, c] /= pivot
            for b in range(c + 1, a + 1):
                gram[a, b] -= gram[a, c] * gram[b, c]
    return logs + math.log(product)


@kernel
def collapse(steps: Steps, roots: Floats, sds: Floats, rates: Floats, dense: Floats) -> Floats:
    """Adds what is left of each group to the lower triangles `dense`. Gives log determinants."""
    work, logs = work_for(steps, False), np.zeros(len(dense))
    for k, j in np.ndindex(len(dense), len(steps.own)):
        logs[k] += _filter(steps, j, roots[k], sds[k], rates[k], work)
        own, first = steps.own[j], steps.firsts[j]
        for a in range(steps.firsts[j + 1] - first):
            for b in range(a + 1):
                dense[k, steps.shared[first + a], steps.shared[first + b]] += work.gram[
                    own + a, own + b
                ]
    return logs


@helper
def _backward(work: Work, at: Any, last: bool) -> tuple[float, float, float]:
    """Given the next step's value v, this one's has the mean pull v + stay (filtered mean), and this variance."""
    variance = work.moments[at, 0]
    if last:
        return 0.0, 1.0, variance
    kept, added = work.moments[at + 1, 1], work.moments[at + 1, 2]
    ahead = kept * kept * variance + added
    if not ahead > 0:
        return 0.0, 1.0, variance
    return variance * kept / ahead, added / ahead, variance * added / ahead


@helper
def _remove_own(gram: Floats, own: Any, width: Any, row: Floats) -> float:
    """Replaces a group's own effects by their means given the rest. Gives the variance so removed."""
    variance = 0.0
    for c in range(own):
        row[c] /= gram[c, c]
        variance += row[c] * row[c]
        for a in range(c + 1, width):
            row[a] -= gram[a, c] * row[c]
    return variance


@kernel
def reply(
    steps: Steps,
    roots: Floats,
    sds: Floats,
    rates: Floats,
    covariance: Floats,
    shifts: Floats,
    count: int,
) -> tuple[Floats, Floats]:
    """Loadings on [x, y] (K, M, m); and variances (3, K, M): of the path, own and shared effects.

    Given beta, the n shared effects have the mean -shifts [beta, -1]. The paths are smoothed as by
    Rauch, Tung and Striebel (1965).
    """
    (nodes, _, m), work = shifts.shape, work_for(steps, True)
    loadings, variances = np.zeros((nodes, count, m)), np.zeros((3, nodes, count))
    row, mean = work.row, work.values
    for k, j in np.ndindex(nodes, len(steps.own)):
        _filter(steps, j, roots[k], sds[k], rates[k], work)
        own, first, start, variance = steps.own[j], steps.firsts[j], steps.starts[j], 0.0
        width = own + steps.firsts[j + 1] - first
        for i in range(steps.starts[j + 1] - 1, start - 1, -1):
            pull, stay, left = _backward(work, i - start, i == steps.starts[j + 1] - 1)
            variance, load, out = left + pull * pull * variance, steps.loads[i], steps.asked[i]
            for a in range(width):
                mean[a] = stay * work.means[i - start, a] + pull * mean[a]
            if out < 0:
                continue
            _load(steps, i, roots[k], row, width)
            for a in range(width):
                row[a] -= load * mean[a]
            variances[0, k, out] = load * load * variance
            variances[1, k, out] = _remove_own(work.gram, own, width, row)
            for c in range(m):
                loadings[k, out, c] = row[width - m + c]
            for a in range(own, width - m):
                e = steps.shared[first + a - own]
                for c in range(m):
                    loadings[k, out, c] -= row[a] * shifts[k, e, c]
                for b in range(own, width - m):
                    variances[2, k, out] += (
                        row[a] * row[b] * covariance[k, e, steps.shared[first + b - own]]
                    )
    return loadings, variances


@kernel
def draw(
    steps: Steps, roots: Floats, sds: Floats, rates: Floats, unknowns: Floats, count: int, rng: Any
) -> Floats:
    """(K, S, M): the sums' effects and paths, from draws (K, S, n + m) of the shared effects and of
    [beta, -1], all over sigma. A path is drawn backwards (Carter and Kohn, 1994)."""
    work, m = work_for(steps, True), steps.dense.shape[1]
    found = np.zeros((*unknowns.shape[:2], count))
    row, values = work.row, work.values
    for k, j in np.ndindex(len(unknowns), len(steps.own)):
        _filter(steps, j, roots[k], sds[k], rates[k], work)
        own, first, start = steps.own[j], steps.firsts[j], steps.starts[j]
        width = own + steps.firsts[j + 1] - first
        for s in range(unknowns.shape[1]):
            for a in range(own, width):
                values[a] = unknowns[k, s, steps.shared[first + a - own]]
            for c in range(own - 1, -1, -1):
                total = rng.standard_normal()
                for a in range(c + 1, width):
                    total -= work.gram[a, c] * values[a]
                values[c] = total / work.gram[c, c]
            path = 0.0
            for i in range(steps.starts[j + 1] - 1, start - 1, -1):
                pull, stay, left = _backward(work, i - start, i == steps.starts[j + 1] - 1)
                path = pull * path + math.sqrt(left) * rng.standard_normal()
                for a in range(width):
                    path -= stay * work.means[i - start, a] * values[a]
                if steps.asked[i] >= 0:
                    _load(steps, i, roots[k], row, width)
                    total = steps.loads[i] * path
                    for a in range(width - m):
                        total += row[a] * values[a]
                    found[k, s, steps.asked[i]] = total
    return found
