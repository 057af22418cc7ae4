"""Finds the modes of a density by Newton's method, each step one batch of evaluations."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partialpool.integrate.target import Function, Target
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats

_MAX_STEPS = 200
_WIDEST = 10.0  # SD assumed along a direction with no curvature
_LONGEST = 2  # step along a cautious axis
_NEGLIGIBLE = 28.0  # log mass below the heaviest mode's; a far mode can still carry a variance


@dataclass(frozen=True)
class Mode:
    point: Floats
    value: float
    root: Floats  # (d, d): root @ root.T is the inverse of the negative Hessian
    converged: bool = True

    @property
    def log_mass(self) -> float:
        return self.value + float(np.linalg.slogdet(self.root)[1])

    def holds(self, point: Floats) -> bool:
        """Whether the point is within one SD."""
        return bool(np.linalg.norm(np.linalg.solve(self.root, point - self.point)) < 1)


class _Derivatives(NamedTuple):
    value: float
    gradient: Floats
    curvature: Floats  # the negative Hessian


def _derivatives(f: Function, point: Floats, steps: Floats) -> _Derivatives:
    """By finite differences, in the basis of the columns of `steps`."""
    d = len(point)
    pairs = [(i, j) for i in range(d) for j in range(i)]
    i, j = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    offsets = np.concatenate([np.zeros((1, d)), steps.T, -steps.T, steps.T[i] + steps.T[j]])
    values = f(point + offsets)
    with np.errstate(invalid="ignore"):
        up, down, up_two_axes = np.split(values[1:] - values[0], [d, 2 * d])
        curvature = np.diag(-up - down)
        curvature[i, j] = curvature[j, i] = up[i] + up[j] - up_two_axes
        return _Derivatives(float(values[0]), (up - down) / 2, curvature)


class _Newton(NamedTuple):
    step: Floats
    root: Floats  # as a `Mode`'s, from the curvature here
    decrement: float  # the gradient times the step: twice the rise that a parabola predicts
    trusted: (
        bool  # whether this is no saddle, and the differences were taken at about the right scale
    )


def _newton(here: _Derivatives, root: Floats, spacing: float, cautious: Bools) -> _Newton:
    """A safeguarded Newton step, from derivatives in the basis `spacing * root`."""
    curvatures, eigenvectors = np.linalg.eigh(here.curvature / spacing**2)
    slopes = eigenvectors.T @ here.gradient / spacing
    directions = root @ eigenvectors
    # A move of 1 / stride along a direction is the longest that the cautious axes allow.
    stride = np.abs(directions[cautious]).max(axis=0, initial=0) / _LONGEST
    least_curvature = np.maximum(stride, np.linalg.norm(directions, axis=0) / _WIDEST) ** 2
    precisions = np.maximum(np.abs(curvatures), least_curvature)
    moves = slopes / np.maximum(precisions, np.abs(slopes) * stride)
    # At a saddle the slope may vanish, so move half an SD more wherever the density curves upward.
    upward = curvatures < -least_curvature
    moves[upward] += np.copysign(0.5, slopes[upward]) / np.sqrt(precisions[upward])
    # The precisions are all 1 where the former root was right.
    trusted = not upward.any() and bool((np.abs(np.log(precisions)) < 4).all())
    return _Newton(
        directions @ moves, directions / np.sqrt(precisions), float(slopes @ moves), trusted
    )


def _arrives(newton: _Newton, gain: float, cautious: Bools) -> bool:
    """Whether this step ends near enough to the mode to be the last."""
    if not newton.trusted:
        return False
    if newton.decrement < 2 * gain:
        return True
    # A rough search also trusts a step over which a sharp density can hardly leave its parabola.
    rough = gain > 0.1
    sds = np.linalg.norm(newton.root, axis=1)
    step = newton.step
    return bool(
        rough and cautious.all() and (step * step < 0.1 * sds).all() and np.abs(step).max() < 0.03
    )


def climb(
    f: Function,
    start: Floats,
    cautious: Bools,
    gain: float = 0.01,
    spacing: float = 0.1,
    known: tuple[Mode, ...] = (),
) -> Mode | None:
    """The mode above `start`, to within `gain` in value.

    None if the climb reaches a `known` mode, or if f is not finite at the start. Differences are
    taken `spacing` SDs apart. A step moves no `cautious` axis by more than `_LONGEST`.
    """
    point = start
    root: Floats = 0.2 * np.eye(len(start))
    retries = 2
    here = _derivatives(f, point, spacing * root)
    if not np.isfinite(here.value):
        return None
    for _ in range(_MAX_STEPS):
        if not np.isfinite(here.curvature).all():  # a difference reached an impossible point
            root = root / 10
            here = _derivatives(f, point, spacing * root)
            continue
        newton = _newton(here, root, spacing, cautious)
        root = newton.root
        if _arrives(newton, gain, cautious):
            return Mode(point + newton.step, here.value, root)
        step = newton.step / max(1, np.abs(newton.step[cautious]).max(initial=0) / _LONGEST)
        there = _derivatives(f, point + step, spacing * root)
        if not there.value >= here.value:  # lower, or NaN
            shorter = step * 0.4 ** np.arange(1, 7)[:, None]
            values = f(point + shorter)
            if values.max() > here.value:
                step = shorter[values.argmax()]
            elif newton.decrement > 2 * gain + 1 and retries > 0:
                retries -= 1
                step = 0 * step  # the differences were too wide for these SDs, so take them anew
            else:  # only rounding is left to climb
                return Mode(point, here.value, root, converged=newton.decrement < 0.1)
            there = _derivatives(f, point + step, spacing * root)
        point = point + step
        here = there
        if any(mode.holds(point) for mode in known):
            return None
    return Mode(point, here.value, root, converged=False)


def _other_peaks(target: Target, mode: Mode) -> list[Floats]:
    """Local maxima along each log or logit axis: a scale can have a small and a large mode."""
    axes = np.flatnonzero(target.bent)
    if not len(axes):
        return []
    cheap = target.cost < 2.5 * costs.TRIVIAL
    distances = np.arange(0.5, 16, 0.5) if cheap else np.array([1.5, 3.5, 6.5, 10])
    offsets = np.concatenate([-distances[::-1], [0], distances])
    off_mode = offsets != 0
    d = len(mode.point)
    lines = mode.point + offsets[None, :, None] * np.eye(d)[axes][:, None, :]  # (axes, offsets, d)
    values = np.full(lines.shape[:2], mode.value)
    values[:, off_mode] = target.evaluate(lines[:, off_mode].reshape(-1, d)).reshape(len(axes), -1)
    interior = values[:, 1:-1]
    above_neighbours = interior > np.maximum(values[:, :-2], values[:, 2:]) + 1e-3
    peaks = above_neighbours & off_mode[1:-1] & (interior > mode.value - 1e4)
    return list(lines[:, 1:-1][peaks])


def find_modes(target: Target) -> list[Mode]:
    """The modes that matter, the heaviest first."""
    costly = target.noisy or target.cost > costs.UNSAMPLED
    if costly:
        gain = max(0.2, target.dimension / 2 - 1)
        spacing = 0.6
    elif target.approximation:
        gain = 0.1
        spacing = 0.3
    else:
        gain = 0.01
        spacing = 0.1
    # A search along the axes is spared where points are costly or groups are many.
    sparing = costly or bool(target.approximation) or target.regular
    search_axes = not sparing or len(target.starts) != 1

    modes: list[Mode] = []
    starts = list(target.starts) if target.dimension else []
    while starts:
        start = starts.pop(0)
        if any(mode.holds(start) for mode in modes):
            continue
        mode = climb(target.evaluate, start, target.bent, gain, spacing, known=tuple(modes))
        if mode is None or any(other.holds(mode.point) for other in modes):
            continue
        if search_axes and not modes:
            starts += _other_peaks(target, mode)
        modes.append(mode)
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]
