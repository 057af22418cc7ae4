"""Finds the modes of a density by Newton's method, each step one batch of evaluations."""

from dataclasses import dataclass

import numpy as np

from partialpool.integrate.target import Function, Target
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats

_MAX_STEPS = 200
_WIDEST = 10.0  # SD assumed along a direction with no curvature
_NEGLIGIBLE = 28.0  # log mass; so small because a far mode can still carry a variance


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
        return bool(np.linalg.norm(np.linalg.solve(self.root, point - self.point)) < 1)


def _derivatives(f: Function, at: Floats, steps: Floats) -> tuple[float, Floats, Floats]:
    """Value, gradient and negative Hessian, in the basis of the columns of `steps`."""
    d = len(at)
    pairs = [(i, j) for i in range(d) for j in range(i)]
    i, j = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    values = f(at + np.concatenate([np.zeros((1, d)), steps.T, -steps.T, steps.T[i] + steps.T[j]]))
    with np.errstate(invalid="ignore"):
        up, down, both = np.split(values[1:] - values[0], [d, 2 * d])
        hessian = np.diag(-up - down)
        hessian[i, j] = hessian[j, i] = up[i] + up[j] - both
        return float(values[0]), (up - down) / 2, hessian


def climb(
    f: Function,
    start: Floats,
    cautious: Bools,
    gain: float = 0.01,
    spacing: float = 0.1,
    known: tuple[Mode, ...] = (),
) -> Mode | None:
    """The mode above `start`, to within `gain` in value; None if it is a `known` one.

    Differences are taken `spacing` SDs apart. A step moves no `cautious` axis by more than 2.
    """
    at, root, retries = start, 0.2 * np.eye(len(start)), 2
    value, gradient, hessian = _derivatives(f, at, spacing * root)
    if not np.isfinite(value):
        return None
    for _ in range(_MAX_STEPS):
        if not np.isfinite(hessian).all():
            root = root / 10
            value, gradient, hessian = _derivatives(f, at, spacing * root)
            continue
        curvatures, directions = np.linalg.eigh(hessian / spacing**2)
        gradients, basis = directions.T @ gradient / spacing, root @ directions
        reach = np.abs(basis[cautious]).max(axis=0, initial=0) / 2
        least = np.maximum(reach, np.linalg.norm(basis, axis=0) / _WIDEST) ** 2
        size = np.maximum(np.abs(curvatures), least)
        root = basis / np.sqrt(size)
        moves = gradients / np.maximum(size, np.abs(gradients) * reach)
        saddle = curvatures < -least
        moves[saddle] += np.copysign(0.5, gradients[saddle]) / np.sqrt(size[saddle])
        step = basis @ moves
        # A rough search also trusts a step over which a sharp density can hardly leave its parabola.
        short = gain > 0.1 and (step * step < 0.1 * np.linalg.norm(root, axis=1)).all()
        near = gradients @ moves < 2 * gain or (
            short and np.abs(step).max() < 0.03 and cautious.all()
        )
        if near and not saddle.any() and (np.abs(np.log(size)) < 4).all():
            return Mode(at + step, value, root)
        step /= max(1, np.abs(step[cautious]).max(initial=0) / 2)
        after = _derivatives(f, at + step, spacing * root)
        if not after[0] >= value:
            shorter = step * 0.4 ** np.arange(1, 7)[:, None]
            values = f(at + shorter)
            if values.max() > value:
                step = shorter[values.argmax()]
            elif gradients @ moves > 2 * gain + 1 and (retries := retries - 1) >= 0:
                step = 0 * step  # the differences were too wide for these SDs, so take them anew
            else:  # only rounding is left to climb
                return Mode(at, value, root, bool(gradients @ moves < 0.1))
            after = _derivatives(f, at + step, spacing * root)
        at = at + step
        value, gradient, hessian = after
        if any(mode.holds(at) for mode in known):
            return None
    return Mode(at, value, root, converged=False)


def _other_peaks(target: Target, mode: Mode) -> list[Floats]:
    """Local maxima along each logarithmic axis: a scale can have a small and a large mode."""
    axes = np.flatnonzero(target.bent)
    side = (
        np.arange(0.5, 16, 0.5)
        if target.cost < 2.5 * costs.TRIVIAL
        else np.array([1.5, 3.5, 6.5, 10])
    )
    offsets = np.concatenate([-side[::-1], [0], side])
    d = len(mode.point)
    lines = mode.point + offsets[None, :, None] * np.eye(d)[axes][:, None, :]
    if not len(axes):
        return []
    values = np.full(lines.shape[:2], mode.value)
    values[:, offsets != 0] = target.evaluate(lines[:, offsets != 0].reshape(-1, d)).reshape(
        len(axes), -1
    )
    inner = values[:, 1:-1]
    peaks = (inner > np.maximum(values[:, :-2], values[:, 2:]) + 1e-3) & (offsets[1:-1] != 0)
    peaks &= inner > mode.value - 1e4
    return list(lines[:, 1:-1][peaks])


def find_modes(target: Target) -> list[Mode]:
    """The modes that matter, the heaviest first."""
    modes: list[Mode] = []
    starts = list(target.starts) if target.dimension else []
    costly = target.noisy or target.cost > costs.UNSAMPLED
    gain, spacing = 0.01, 0.1
    if costly:
        gain, spacing = max(0.2, target.dimension / 2 - 1), 0.6
    elif target.approximation:
        gain, spacing, costly = 0.1, 0.3, True
    while starts:
        start = starts.pop(0)
        if any(mode.holds(start) for mode in modes):
            continue
        cautious = target.bent
        mode = climb(target.evaluate, start, cautious, gain, spacing, known=tuple(modes))
        if mode is not None and not any(other.holds(mode.point) for other in modes):
            if not modes and not ((costly or target.regular) and len(target.starts) == 1):
                starts += _other_peaks(target, mode)
            modes.append(mode)
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]
