"""What a group's grid gives: its marginal likelihood, and weighted points of its effects."""

import math
from typing import Any

import numpy as np

from partialpool.engines.nonlinear.machine import Machine
from partialpool.engines.nonlinear.rule import (
    MOST,
    NOTHING,
    Groups,
    Nodes,
    Work,
    between,
    search,
    squares_at,
    workspace,
)
from partialpool.numerics import simd
from partialpool.numerics.arrays import Floats
from partialpool.numerics.compiled import kernel, routine
from partialpool.numerics.simd import WIDTH, full, load, store


@routine
def _weigh(machine: Machine, groups: Groups, work: Work, j: Any, widen: float) -> None:
    """`trial` has places on the grid, and the others' normal scores. Leaves log weights in its place."""
    q, count, e = len(work.root), int(work.state[3]), work.e
    for lane in range(WIDTH):
        place, squares, determinant = work.trial[lane], 0.0, 1.0
        e[lane], near = work.state[1] + place * work.state[2], min(int(place + 0.5), count - 1)
        for a in range(q - 1, 0, -1):
            score, pivot = work.trial[a * WIDTH + lane], work.factors[(a * q + a) * MOST + near]
            away = widen * score / math.sqrt(pivot)
            for b in range(a + 1, q):
                away -= work.factors[(b * q + a) * MOST + near] * work.spare[b]
            work.spare[a], squares, determinant = away, squares + score * score, determinant * pivot
            e[a * WIDTH + lane] = between(work.modes, a * MOST, count, place) + away
        work.trial[lane], work.trial[WIDTH + lane] = squares, determinant
    squares_at(machine, groups, work, j, False)
    twice = load(work.trial, 0) - load(work.sums, 0) - simd.log(load(work.trial, WIDTH))
    store(work.trial, 0, simd.maximum(twice * 0.5, NOTHING))


@kernel
def _move_to(work: Work, nodes: Nodes, k: int) -> None:
    work.beta[:], work.root[:], work.state[0] = nodes.betas[k], nodes.roots[k], nodes.precisions[k]


@kernel
def log_marginals(machine: Machine, groups: Groups, nodes: Nodes, scores: Floats) -> Floats:
    """(K, J), but for sigma's power. `scores` (n, q - 1) are a rule for standard normals, or none."""
    work, found = workspace(machine, groups), np.empty((len(nodes.betas), len(nodes.groups)))
    for k in range(len(nodes.betas)):
        _move_to(work, nodes, k)
        for n, j in enumerate(nodes.groups):
            top, total = search(machine, groups, work, j, nodes.ends[k, n]), 0.0
            for at in range(0, int(work.state[3]), WIDTH):
                if not len(scores):
                    total += simd.total(simd.exp(load(work.logs, at) - top))
                for point in scores:
                    for lane in range(WIDTH):
                        work.trial[lane] = at + lane
                    for a in range(len(point)):
                        store(work.trial, (1 + a) * WIDTH, full(point[a]))
                    _weigh(machine, groups, work, j, 1.0)
                    total += simd.total(simd.exp(load(work.trial, 0) - top)) / len(scores)
            found[k, n] = top + math.log(total * work.state[2] / math.sqrt(2 * math.pi))
    return found


@kernel
def weighted_points(
    machine: Machine,
    groups: Groups,
    nodes: Nodes,
    scores: Floats,
    shifts: Floats,
    count: int,
    widen: float,
) -> tuple[Floats, Floats]:
    """Effects (q, K, J, count) and their weights (K, J, count), which add up to 1.

    `scores` (q - 1, n) are an even sequence, and `shifts` (K, J) say where in it each group starts.
    """
    work, q, masses = workspace(machine, groups), nodes.roots.shape[1], np.empty(MOST)
    effects, weights = np.empty((q, *shifts.shape, count)), np.empty((*shifts.shape, count))
    for k in range(len(nodes.betas)):
        _move_to(work, nodes, k)
        for n, j in enumerate(nodes.groups):
            top, first = search(machine, groups, work, j, nodes.ends[k, n]), int(shifts[k, n])
            cells, cell, passed, total = int(work.state[3]) - 1, 0, 0.0, 0.0
            for i in range(cells):  # the root of the density, so that the tails get points too
                masses[i] = math.exp(max(max(work.logs[i], work.logs[i + 1]) - top, -100.0) / 2)
                total += masses[i]
            for at in range(0, count, WIDTH):
                for lane in range(WIDTH):
                    wanted = (at + lane + shifts[k, n] - first) * total / count
                    while passed + masses[cell] < wanted and cell + 1 < cells:
                        passed, cell = passed + masses[cell], cell + 1
                    work.trial[lane] = cell + min((wanted - passed) / masses[cell], 1.0)
                    weights[k, n, at + lane] = 1 / masses[cell]
                for a in range(1, q):
                    store(work.trial, a * WIDTH, load(scores[a - 1], first + at))
                _weigh(machine, groups, work, j, widen)
                store(
                    weights[k, n], at, load(weights[k, n], at) * simd.exp(load(work.trial, 0) - top)
                )
                for t in range(q):
                    store(effects[t, k, n], at, load(work.u, t * WIDTH))
            weights[k, n] /= weights[k, n].sum()
    return effects, weights
