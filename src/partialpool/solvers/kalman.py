"""The compiled loops of `chains.Chains`: a Kalman filter along each group, on all its columns at once.

The noise has unit variance. The filter turns the columns into innovations, whose products are their
Gram matrix under the inverse covariance of the path plus the noise (de Jong, 1991).

Nodes come in B batches of WIDTH, which are an array's last axis.
"""

from typing import Any, NamedTuple

import numpy as np

from partialpool.numerics import simd
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel, routine
from partialpool.numerics.simd import WIDTH, Vector, full, load, store


class Steps(NamedTuple):
    """N steps, by group and time. A group's columns are its own effects, the shared effects that it
    touches, and then the m of [x, y]."""

    starts: Ints  # (J + 1,) of each group's steps
    gaps: Floats  # (N,) in time; a group's first is from the start of a walk, or infinite
    flips: Floats  # (N,) 1 where a path that alternates changes its sign, and else 0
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


@helper
def _get(array: Floats, a: Any, b: Any) -> Vector:
    return load(array, (a * array.shape[1] + b) * WIDTH)


@helper
def _set(array: Floats, a: Any, b: Any, value: Vector) -> None:
    store(array, (a * array.shape[1] + b) * WIDTH, value)


@helper
def _add(array: Floats, a: Any, b: Any, value: Vector) -> None:
    _set(array, a, b, _get(array, a, b) + value)


@kernel
def _work(steps: Steps, keep: bool) -> Work:
    length, width = np.diff(steps.starts).max() * keep, (steps.own + np.diff(steps.firsts)).max()
    means, moments, rows = (
        np.empty((length, width, WIDTH)),
        np.empty((length, 3, WIDTH)),
        np.empty((2, 1, width, WIDTH)),
    )
    return Work(means, moments, np.empty((width, width, WIDTH)), rows[0], rows[1])


@helper
def _load(steps: Steps, i: Any, root: Floats, row: Floats, width: Any) -> None:
    """A step's columns, on standard effects."""
    effects = width - steps.dense.shape[1]
    for c in range(width):
        _set(row, 0, c, full(0.0 if c < effects else steps.dense[i, c - effects]))
    for s in range(len(root)):
        for t in range(s, len(root)):
            _add(row, 0, steps.places[i, s], _get(root, t, s) * steps.z[i, t])


@helper
def _absorb(gram: Floats, row: Floats, weight: Vector, own: Any, width: Any) -> None:
    """Rotates a row into the own effects' triangle, and adds what is left to the rest's Gram matrix.

    Subtracting sums of products instead would cancel once the noise is far below those effects.
    The rotations take no roots (Gentleman, 1973): the diagonal holds squares, and the rest ratios.
    """
    for c in range(own):
        lead, before = _get(row, 0, c), _get(gram, c, c)
        _set(gram, c, c, before + weight * lead * lead)
        inverse = 1.0 / _get(gram, c, c)
        cosine, sine = before * inverse, weight * lead * inverse
        weight = weight * cosine
        for a in range(c + 1, width):
            value, ratio = _get(row, 0, a), _get(gram, a, c)
            _set(row, 0, a, value - lead * ratio)
            _set(gram, a, c, cosine * ratio + sine * value)
    for a in range(own, width):
        for b in range(own, a + 1):
            _add(gram, a, b, _get(row, 0, a) * weight * _get(row, 0, b))


@routine
def _filter(steps: Steps, j: Any, root: Floats, path: Floats, work: Work, logs: Floats) -> None:
    """Also eliminates the group's own effects, and adds the log determinant to `logs`.

    `path` has the SD, the rate at which the path forgets (zero for a walk), and the sign of a flip.
    """
    own, gram, row, mean = steps.own[j], work.gram, work.row, work.values
    width, square, rate = (
        own + steps.firsts[j + 1] - steps.firsts[j],
        load(path, 0) * load(path, 0),
        load(path, WIDTH),
    )
    for a in range(width):
        _set(mean, 0, a, full(0.0))
        for b in range(a + 1):
            _set(gram, a, b, full(1.0 if a == b and a < own else 0.0))
    variance, decay, added, product, gap = full(0.0), full(1.0), full(0.0), full(1.0), -1.0
    for i in range(steps.starts[j], steps.starts[j + 1]):
        if steps.gaps[i] != gap:
            gap = steps.gaps[i]
            decay = simd.exp(rate * -gap) if path[1, 0] else full(1.0)
            added = square * (1.0 - decay * decay) if path[1, 0] else square * gap
        kept = decay * load(path, 2 * WIDTH) if steps.flips[i] else decay
        variance, size = kept * kept * variance + added, steps.loads[i]
        for a in range(width):
            _set(mean, 0, a, _get(mean, 0, a) * kept)
        if steps.asked[i] < 0:
            _load(steps, i, root, row, width)
            total = variance * (size * size) + 1.0
            weight, product = 1.0 / total, product * total
            variance = variance * weight
            for a in range(width):
                innovation = _get(row, 0, a) - _get(mean, 0, a) * size
                _set(row, 0, a, innovation)
                _add(mean, 0, a, innovation * variance * size)
            _absorb(gram, row, weight, own, width)
        if i % 8 == 0 or i + 1 == steps.starts[j + 1]:
            store(logs, 0, load(logs, 0) + simd.log(product) + product * 0.0)
            product = full(1.0)
        if len(work.means):
            for n, moment in enumerate((variance, kept, added)):
                _set(work.moments, i - steps.starts[j], n, moment)
            for a in range(width):
                _set(work.means, i - steps.starts[j], a, _get(mean, 0, a))
    for c in range(own):
        store(logs, 0, load(logs, 0) + simd.log(_get(gram, c, c)))
        _set(gram, c, c, simd.sqrt(_get(gram, c, c)))
        for a in range(c + 1, width):
            _set(gram, a, c, _get(gram, a, c) * _get(gram, c, c))


@kernel
def collapse(steps: Steps, roots: Floats, paths: Floats, size: int) -> tuple[Floats, Floats]:
    """The lower triangles of what the groups leave of the dense unknowns; and the log determinants."""
    work, logs = _work(steps, False), np.zeros((len(roots), WIDTH))
    dense = np.zeros((len(roots), size, size, WIDTH))
    for k, j in np.ndindex(len(roots), len(steps.own)):
        _filter(steps, j, roots[k], paths[k], work, logs[k])
        own, shared, found = (
            steps.own[j],
            steps.shared[steps.firsts[j] : steps.firsts[j + 1]],
            dense[k],
        )
        for a in range(len(shared)):
            for b in range(a + 1):
                _add(found, shared[a], shared[b], _get(work.gram, own + a, own + b))
    return dense, logs


@helper
def _backward(work: Work, at: Any, last: bool) -> tuple[Vector, Vector, Vector]:
    """Given the next step's value v, this one's has the mean pull v + stay (filtered mean), and this variance."""
    variance = _get(work.moments, at, 0)
    if last:
        return full(0.0), full(1.0), variance
    kept, added = _get(work.moments, at + 1, 1), _get(work.moments, at + 1, 2) + 1e-300
    ahead = 1.0 / (kept * kept * variance + added)
    return variance * kept * ahead, added * ahead, variance * (added * ahead)


@kernel
def reply(
    steps: Steps, roots: Floats, paths: Floats, covariances: Floats, shifts: Floats, count: int
) -> tuple[Floats, Floats]:
    """Loadings on [x, y] (B, M, m); and variances (B, M, 3): of the path, own and shared effects.

    Given gamma, the n shared effects have the mean -shifts [gamma, -1]. The paths are smoothed as by
    Rauch, Tung and Striebel (1965).
    """
    work, m, logs = _work(steps, True), steps.dense.shape[1], np.zeros(WIDTH)
    loadings, variances = (
        np.zeros((len(roots), count, m, WIDTH)),
        np.zeros((len(roots), count, 3, WIDTH)),
    )
    row, mean, gram = work.row, work.values, work.gram
    for k, j in np.ndindex(len(roots), len(steps.own)):
        root, found, spread, shift, covariance = (
            roots[k],
            loadings[k],
            variances[k],
            shifts[k],
            covariances[k],
        )
        _filter(steps, j, root, paths[k], work, logs)
        own, start, shared = (
            steps.own[j],
            steps.starts[j],
            steps.shared[steps.firsts[j] : steps.firsts[j + 1]],
        )
        width, variance = own + len(shared), full(0.0)
        for i in range(steps.starts[j + 1] - 1, start - 1, -1):
            pull, stay, left = _backward(work, i - start, i == steps.starts[j + 1] - 1)
            variance, size, out = left + pull * pull * variance, steps.loads[i], steps.asked[i]
            for a in range(width):
                _set(mean, 0, a, stay * _get(work.means, i - start, a) + pull * _get(mean, 0, a))
            if out < 0:
                continue
            _load(steps, i, root, row, width)
            for a in range(width):
                _add(row, 0, a, _get(mean, 0, a) * -size)
            _set(spread, out, 0, variance * (size * size))
            for c in range(own):  # each gives way to its mean given the rest
                part = _get(row, 0, c) / _get(gram, c, c)
                _add(spread, out, 1, part * part)
                for a in range(c + 1, width):
                    _add(row, 0, a, 0.0 - _get(gram, a, c) * part)
            for c in range(m):
                _set(found, out, c, _get(row, 0, width - m + c))
            for a in range(len(shared) - m):
                part = _get(row, 0, own + a)
                for c in range(m):
                    _add(found, out, c, 0.0 - part * _get(shift, shared[a], c))
                for b in range(len(shared) - m):
                    _add(
                        spread,
                        out,
                        2,
                        part * _get(row, 0, own + b) * _get(covariance, shared[a], shared[b]),
                    )
    return loadings, variances


@kernel
def draw(
    steps: Steps, roots: Floats, paths: Floats, unknowns: Floats, count: int, rng: Any
) -> Floats:
    """(B, M): the sums' effects and paths, from draws (B, n + m) of the shared effects and of
    [gamma, -1], all over sigma. A path is drawn backwards (Carter and Kohn, 1994)."""
    work, m, logs = _work(steps, True), steps.dense.shape[1], np.zeros(WIDTH)
    found, row, values = np.zeros((len(roots), count, WIDTH)), work.row, work.values
    for k, j in np.ndindex(len(roots), len(steps.own)):
        root, own, start = roots[k], steps.own[j], steps.starts[j]
        _filter(steps, j, root, paths[k], work, logs)
        width, path = own + steps.firsts[j + 1] - steps.firsts[j], full(0.0)
        noise = rng.standard_normal((own + steps.starts[j + 1] - start) * WIDTH)
        for a in range(own, width):
            _set(values, 0, a, _get(unknowns, k, steps.shared[steps.firsts[j] + a - own]))
        for c in range(own - 1, -1, -1):
            total = load(noise, c * WIDTH)
            for a in range(c + 1, width):
                total = total - _get(work.gram, a, c) * _get(values, 0, a)
            _set(values, 0, c, total / _get(work.gram, c, c))
        for i in range(steps.starts[j + 1] - 1, start - 1, -1):
            pull, stay, left = _backward(work, i - start, i == steps.starts[j + 1] - 1)
            path = pull * path + simd.sqrt(left) * load(noise, (own + i - start) * WIDTH)
            for a in range(width):
                path = path - stay * _get(work.means, i - start, a) * _get(values, 0, a)
            if steps.asked[i] >= 0:
                _load(steps, i, root, row, width)
                total = path * steps.loads[i]
                for a in range(width - m):
                    total = total + _get(row, 0, a) * _get(values, 0, a)
                _set(found, k, steps.asked[i], total)
    return found
