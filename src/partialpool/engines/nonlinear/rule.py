"""The integral over one group's effects, which are standard normals e times the population's root.

The first, the lead, is summed over a grid that closes in on its mass, so its posterior may be
one-sided. At each grid point the others get a normal at their mode, by Gauss-Newton steps. That is
exact if the mean is linear in them; else weighted points about the mode make up the difference.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from partialpool.engines.nonlinear.machine import BLOCK, SPAN, Machine, fill, read, run
from partialpool.numerics import simd
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.compiled import helper, kernel, routine
from partialpool.numerics.simd import WIDTH, full, load, store

MOST = 256  # points of a grid
_DROP = 12.0  # of the log density, at which a grid may end
_SHARP = 2.5  # a second difference of the log density, beyond which a step is too long
NOTHING = -1e300


class Groups(NamedTuple):
    """R rows, by group."""

    starts: Ints  # of each group's rows; the last group has none, and stands for new ones
    y: Floats
    weights: Floats  # precisions at a sigma of 1
    inputs: Floats  # (R, c)
    x: Floats  # (R, p)
    z: Floats  # (R, q)
    x_owners: Ints  # each column's parameter
    z_owners: Ints
    linear: bool  # whether the mean is, in the effects besides the lead
    least: int  # points of a grid
    gain: float = 0.05  # of the log density, below which a step to the mode is the last


class Nodes(NamedTuple):
    """K values of all but the effects, for J groups."""

    betas: Floats
    roots: Floats
    precisions: Floats  # 1 / sigma^2
    groups: Ints
    ends: Floats  # (K, J, 2, q): guesses of e at both ends of each grid


class Work(NamedTuple):
    """Flat arrays hold rows of WIDTH lanes, or of MOST grid points."""

    beta: Floats
    root: Floats  # (q, q), over which e[0] alone moves the lead
    state: Floats  # 1 / sigma^2; the grid's first point, its step and its length; the loaded row
    registers: Floats
    fixed: Floats  # (parameters, BLOCK)
    e: Floats
    u: Floats
    slopes: Floats
    sums: Floats  # of squares; the gradient; the precision, by rows
    trial: Floats  # the best log density so far, and its e
    logs: Floats  # on the grid, as are the next three
    modes: Floats
    factors: Floats  # (q, q): L and D of the precision's L D L'
    spare: Floats


@kernel
def workspace(machine: Machine, groups: Groups) -> Work:
    q, registers = groups.z.shape[1], np.zeros(len(machine.strides) * SPAN)
    for i, value in enumerate(machine.constants):
        fill(registers, i, 0, value)
    lanes, grids = np.zeros((5, (1 + q + q * q) * WIDTH)), np.zeros((4, q * q * MOST))
    fixed, beta = np.zeros((groups.x_owners.max() + 1, BLOCK)), np.zeros(groups.x.shape[1])
    return Work(
        beta, np.zeros((q, q)), np.zeros(5), registers, fixed,
        lanes[0], lanes[1], lanes[2], lanes[3], lanes[4], grids[0], grids[1], grids[2], grids[3],
    )  # fmt: skip


@helper
def _load(machine: Machine, groups: Groups, work: Work, first: Any, rows: Any) -> None:
    """Runs the steps that no effect moves."""
    work.state[4] = first
    for i in range(rows):
        for k in range(len(work.fixed)):
            work.fixed[k, i] = 0.0
        for c in range(len(work.beta)):
            work.fixed[groups.x_owners[c], i] += groups.x[first + i, c] * work.beta[c]
        for c in range(machine.inputs):
            fill(work.registers, c, i, groups.inputs[first + i, c])
        for k in range(len(work.fixed)):
            fill(work.registers, machine.inputs + k, i, work.fixed[k, i])
    run(machine, 0, machine.stops[0], work.registers, rows)


@routine
def squares_at(machine: Machine, groups: Groups, work: Work, j: Any, derivatives: bool) -> None:
    """At `work.e`, fills `work.sums`: with minus twice the log density, and perhaps the rest."""
    q, sums, registers, total = len(work.root), work.sums, work.registers, full(0.0)
    for t in range(q):
        own, effect = load(work.e, t * WIDTH), full(0.0)
        for s in range(q):
            effect = effect + load(work.e, s * WIDTH) * work.root[t, s]
            store(sums, (q + t * q + s) * WIDTH, full(1.0 if s == t else 0.0))
        store(work.u, t * WIDTH, effect)
        store(sums, t * WIDTH, 0.0 - own)
        total = total + own * own
    for first in range(groups.starts[j], groups.starts[j + 1], BLOCK):
        rows = min(BLOCK, groups.starts[j + 1] - first)
        if work.state[4] != first:
            _load(machine, groups, work, first, rows)
        for t in range(2 * q):  # each parameter is reset, and then gets its effects
            k = groups.z_owners[t % q]
            at, effect = (machine.inputs + k) * SPAN, load(work.u, t % q * WIDTH)
            for i in range(rows if machine.strides[machine.inputs + k] else 1):
                moved = load(registers, at + i * WIDTH) + effect * groups.z[first + i, t % q]
                store(registers, at + i * WIDTH, full(work.fixed[k, i]) if t < q else moved)
        run(machine, machine.stops[0], machine.stops[1 + derivatives], registers, rows)
        for i in range(rows):
            weight = groups.weights[first + i] * work.state[0]
            residual = groups.y[first + i] - read(machine, registers, machine.mean, i)
            total = total + residual * residual * weight
            for a in range(1, q * derivatives):
                slope = full(0.0)
                for t in range(q):
                    slope = slope + read(machine, registers, machine.slopes[t], i) * (
                        groups.z[first + i, t] * work.root[t, a]
                    )
                store(work.slopes, a * WIDTH, slope)
                store(sums, a * WIDTH, load(sums, a * WIDTH) + slope * weight * residual)
                for b in range(1, a + 1):
                    at = (q + a * q + b) * WIDTH
                    store(sums, at, load(sums, at) + slope * weight * load(work.slopes, b * WIDTH))
    store(sums, 0, total)


@helper
def _newton(work: Work, at: Any) -> None:
    """Factors the precision at 16 grid points. The step replaces the gradient; u gets the gain and log det."""
    q, sums, factors, gain, determinant = (
        len(work.root),
        work.sums,
        work.factors,
        full(0.0),
        full(1.0),
    )
    for a in range(1, q):
        solved = load(sums, a * WIDTH)
        for b in range(1, a + 1):
            entry = load(sums, (q + a * q + b) * WIDTH)
            for c in range(1, b):
                shared = load(factors, (a * q + c) * MOST + at) * load(
                    factors, (b * q + c) * MOST + at
                )
                entry = entry - shared * load(factors, (c * q + c) * MOST + at)
            if b < a:
                entry = entry / load(factors, (b * q + b) * MOST + at)
                solved = solved - entry * load(work.slopes, b * WIDTH)
            else:
                entry = simd.maximum(entry, 1.0)
                store(work.slopes, a * WIDTH, solved)
                store(sums, a * WIDTH, solved / entry)
                gain, determinant = gain + solved * load(sums, a * WIDTH) * 0.5, determinant * entry
            store(factors, (a * q + b) * MOST + at, entry)
    for a in range(q - 2, 0, -1):
        for b in range(a + 1, q):
            store(
                sums,
                a * WIDTH,
                load(sums, a * WIDTH)
                - load(factors, (b * q + a) * MOST + at) * load(sums, b * WIDTH),
            )
    store(work.u, 0, gain)
    store(work.u, WIDTH, simd.log(determinant))


@routine
def _profile(machine: Machine, groups: Groups, work: Work, j: Any, at: Any) -> None:
    """At 16 grid points: from starts in `modes`, the other effects' modes and the log density."""
    q, e, trial = len(work.root), work.e, work.trial
    for lane in range(WIDTH):
        e[lane], trial[lane] = work.state[1] + (at + lane) * work.state[2], NOTHING
    for a in range(1, q):
        store(e, a * WIDTH, load(work.modes, a * MOST + at))
        store(trial, a * WIDTH, full(0.0))
    for _ in range(25):
        squares_at(machine, groups, work, j, q > 1)
        _newton(work, at)
        top, unsettled = NOTHING, NOTHING
        for lane in range(WIDTH):
            value, gain, longest = -work.sums[lane] / 2, work.u[lane], 0.0
            better = value + gain > NOTHING and value >= trial[lane] - 0.01
            for a in range(1, q):
                longest = max(longest, abs(work.sums[a * WIDTH + lane]))
            share = 1.0 if groups.linear or longest < 2 else 2 / longest
            for a in range(WIDTH + lane, q * WIDTH, WIDTH):
                if better:
                    trial[a], e[a] = e[a], e[a] + share * work.sums[a]
                else:
                    e[a] = 0.7 * trial[a] + 0.3 * e[a]
            if better:
                trial[lane] = value
                work.logs[at + lane] = (
                    value + (gain if groups.linear else min(gain, 1.0)) - work.u[WIDTH + lane] / 2
                )
            elif trial[lane] == NOTHING:
                work.logs[at + lane] = NOTHING
            top = max(top, trial[lane])
            if not better or gain > groups.gain:
                unsettled = max(unsettled, value + 1.5 * gain if better else trial[lane])
        if groups.linear or unsettled < top - _DROP:
            break
    for a in range(1, q):
        store(work.modes, a * MOST + at, load(e, a * WIDTH))


@helper
def between(values: Floats, first: Any, length: Any, place: Any) -> Any:
    i = min(max(int(place), 0), length - 2)
    return values[first + i] + min(max(place - i, 0.0), 1.0) * (
        values[first + i + 1] - values[first + i]
    )


@routine
def _regrid(
    machine: Machine, groups: Groups, work: Work, j: Any, low: Any, high: Any, count: Any
) -> None:
    """The new grid's ends are given in steps of the old one."""
    state = work.state
    for a in range(1, len(work.root)):
        for i in range(count):
            work.spare[i] = between(
                work.modes, a * MOST, int(state[3]), low + (high - low) * i / (count - 1)
            )
        for i in range(count):
            work.modes[a * MOST + i] = work.spare[i] if abs(work.spare[i]) < 1e6 else 0.0
    state[1], state[2], state[3] = (
        state[1] + low * state[2],
        state[2] * (high - low) / (count - 1),
        count,
    )
    for at in range(0, count, WIDTH):
        _profile(machine, groups, work, j, at)


@routine
def search(machine: Machine, groups: Groups, work: Work, j: Any, ends: Floats) -> float:
    """Leaves the group's grid in `work`, from a guess of its `ends` (2, q). Gives its highest log density."""
    logs, low, high, count, top = work.logs, 0.0, 1.0, groups.least, NOTHING
    work.state[1], work.state[2], work.state[3], work.state[4] = (
        ends[0, 0],
        ends[1, 0] - ends[0, 0],
        2,
        -1,
    )
    for a in range(len(work.root)):
        work.modes[a * MOST], work.modes[a * MOST + 1] = ends[0, a], ends[1, a]
    for _ in range(30):
        _regrid(machine, groups, work, j, low, high, count)
        best, first, last = 0, count, 0
        for i in range(count):
            best = i if logs[i] > logs[best] else best
        top = logs[best]
        for i in range(count):
            if logs[i] > top - _DROP:
                first, last = min(first, i), i
        low, high = first - 1.0, last + 1.0
        if top <= NOTHING:
            break
        if max(logs[0], logs[count - 1]) > top - 0.75 * _DROP:  # the mass goes on beyond an end
            low -= count / 2 * (first == 0)
            high += count / 2 * (last == count - 1)
        elif last - first < 2 and logs[best - 1] > NOTHING and logs[best + 1] > NOTHING:
            bend = 2 * top - logs[best - 1] - logs[best + 1]  # a parabola saves a pass
            centre, reach = (
                best + (logs[best + 1] - logs[best - 1]) / (2 * bend),
                max(6.5 / bend**0.5, 0.2),
            )
            low, high = max(low, centre - reach), min(high, centre + reach)
        elif 2 * (high - low) > count:
            rough = 0.0
            for i in range(max(first, 1), min(last + 1, count - 1)):
                if 2 * logs[i] - logs[i - 1] - logs[i + 1] > _SHARP:
                    rough = max(rough, math.exp(logs[i] - top))
            if rough < 0.002 * count or count >= MOST:
                break
            count *= 2 if high - low > 0.8 * count else 1
    return float(top)
