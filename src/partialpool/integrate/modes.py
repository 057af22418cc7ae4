"""Finds the modes of a density by Newton's method, each step one batch of evaluations."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from partialpool.integrate.target import Function, Target
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats

_MAX_STEPS = 200
# A mode is dropped only if its log mass is this far below the heaviest one's, because a light but
# distant mode can still carry a variance.
_NEGLIGIBLE = 28.0

# A direction without curvature is taken to have this SD, so that the step is finite.
_WIDEST = 10.0
# No step moves a cautious axis farther, since a log or a logit soon leaves any parabola.
_LONGEST = 2
_SADDLE_MOVE = 0.5  # The slope may vanish at a saddle, so a step adds this many SDs away from it.
# If the log of a precision changes by this much, the differences were taken at the wrong scale.
_TRUSTED_LOG_PRECISION = 4

# A search that may miss by more than this in log density is rough. It may end on a step that is
# short on every axis, because a sharp density can hardly leave its parabola over such a step.
_ROUGH_GAIN = 0.1
_SHORT_STEP = 0.03
_SHORT_SQUARE_STEP = 0.1  # The step's square must also be below this share of the axis's SD.

_FIRST_SD = 0.2  # Until a curvature is known, differences are taken as if every axis had this SD.
_NARROWING = 10  # The SDs are divided by this if a difference reaches an impossible point.
_BACKTRACKS = 0.4 ** np.arange(1, 7)  # These shares of a step that fails are tried in one batch.
_RETRIES = 2  # If they all fail too, the differences are taken anew up to this many times.
# A climb that can rise no more has converged if its Newton decrement is below this.
_CONVERGED = 0.1

# The search for other peaks along an axis looks at these distances to either side of the mode.
_DISTANCES = np.array([1.5, 3.5, 6.5, 10])
_CHEAP_DISTANCES = np.arange(0.5, 16, 0.5)
_CHEAP = 2.5 * costs.TRIVIAL
# A peak must rise this far above its neighbours, so that noise on a plateau is none.
_PROMINENCE = 1e-3
# Off the axis a peak may rise a long way, so it is ignored only this far below the mode.
_HOPELESS = 1e4


class _Precision(NamedTuple):
    """The arguments of `climb` that say how precisely a mode is found."""

    gain: float
    spacing: float


_FINE = _Precision(gain=0.01, spacing=0.1)
# A density that comes with an approximation may be a little rough, which wider differences smooth over.
_MODERATE = _Precision(gain=0.1, spacing=0.3)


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


def _derivatives(log_density: Function, point: Floats, steps: Floats) -> _Derivatives:
    """By finite differences, in the basis of the columns of `steps`."""
    d = len(point)
    pairs = [(i, j) for i in range(d) for j in range(i)]
    i, j = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    offsets = np.concatenate([np.zeros((1, d)), steps.T, -steps.T, steps.T[i] + steps.T[j]])
    values = log_density(point + offsets)
    with np.errstate(invalid="ignore"):
        up, down, up_two_axes = np.split(values[1:] - values[0], [d, 2 * d])
        curvature = np.diag(-up - down)
        curvature[i, j] = curvature[j, i] = up[i] + up[j] - up_two_axes
        return _Derivatives(float(values[0]), (up - down) / 2, curvature)


class _Newton(NamedTuple):
    step: Floats
    root: Floats  # as a `Mode`'s, from the curvature here
    decrement: float  # the gradient times the step: twice the rise that a parabola predicts
    # Whether this is no saddle, and the differences were taken at about the right scale.
    trusted: bool


def _newton(derivatives: _Derivatives, root: Floats, spacing: float, cautious: Bools) -> _Newton:
    """A safeguarded Newton step, from derivatives in the basis `spacing * root`."""
    curvatures, eigenvectors = np.linalg.eigh(derivatives.curvature / spacing**2)
    slopes = eigenvectors.T @ derivatives.gradient / spacing
    directions = root @ eigenvectors
    # A move of 1 / stride along a direction is the longest that the cautious axes allow.
    stride = np.abs(directions[cautious]).max(axis=0, initial=0) / _LONGEST
    least_curvature = np.maximum(stride, np.linalg.norm(directions, axis=0) / _WIDEST) ** 2
    precisions = np.maximum(np.abs(curvatures), least_curvature)
    moves = slopes / np.maximum(precisions, np.abs(slopes) * stride)
    upward = curvatures < -least_curvature
    moves[upward] += np.copysign(_SADDLE_MOVE, slopes[upward]) / np.sqrt(precisions[upward])
    # The precisions are all 1 where the former root was right.
    well_scaled = bool((np.abs(np.log(precisions)) < _TRUSTED_LOG_PRECISION).all())
    return _Newton(
        step=directions @ moves,
        root=directions / np.sqrt(precisions),
        decrement=float(slopes @ moves),
        trusted=well_scaled and not upward.any(),
    )


def _arrives(newton: _Newton, gain: float, cautious: Bools) -> bool:
    """Whether this step ends near enough to the mode to be the last."""
    if not newton.trusted:
        return False
    if newton.decrement < 2 * gain:
        return True
    if gain <= _ROUGH_GAIN or not cautious.all():
        return False
    sds = np.linalg.norm(newton.root, axis=1)
    step = newton.step
    return bool((step * step < _SHORT_SQUARE_STEP * sds).all() and np.abs(step).max() < _SHORT_STEP)


def climb(
    log_density: Function,
    start: Floats,
    cautious: Bools,
    *,
    gain: float = _FINE.gain,
    spacing: float = _FINE.spacing,
    known: tuple[Mode, ...] = (),
) -> Mode | None:
    """The mode above `start`, to within `gain` in value.

    None if the climb reaches a `known` mode, or if the density is not finite at the start.
    Differences are taken `spacing` SDs apart. A step moves no `cautious` axis by more than `_LONGEST`.
    """
    point = start
    root: Floats = _FIRST_SD * np.eye(len(start))
    retries = _RETRIES
    here = _derivatives(log_density, point, spacing * root)
    if not np.isfinite(here.value):
        return None
    for _ in range(_MAX_STEPS):
        if not np.isfinite(here.curvature).all():
            root = root / _NARROWING
            here = _derivatives(log_density, point, spacing * root)
            continue
        newton = _newton(here, root, spacing, cautious)
        root = newton.root
        if _arrives(newton, gain, cautious):
            return Mode(point + newton.step, here.value, root)
        step = newton.step / max(1, np.abs(newton.step[cautious]).max(initial=0) / _LONGEST)
        there = _derivatives(log_density, point + step, spacing * root)
        if not there.value >= here.value:  # This form is true of a NaN too.
            shorter = step * _BACKTRACKS[:, None]
            values = log_density(point + shorter)
            if values.max() > here.value:
                step = shorter[values.argmax()]
            elif newton.decrement > 2 * gain + 1 and retries > 0:
                # A large rise was predicted, so the differences were too wide for these SDs.
                retries -= 1
                step = 0 * step
            else:
                # Only rounding error is left to climb.
                return Mode(point, here.value, root, converged=newton.decrement < _CONVERGED)
            there = _derivatives(log_density, point + step, spacing * root)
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
    distances = _CHEAP_DISTANCES if target.cost < _CHEAP else _DISTANCES
    offsets = np.concatenate([-distances[::-1], [0], distances])
    off_mode = offsets != 0
    d = len(mode.point)
    lines = mode.point + offsets[None, :, None] * np.eye(d)[axes][:, None, :]  # (axes, offsets, d)
    values = np.full(lines.shape[:2], mode.value)
    values[:, off_mode] = target.evaluate(lines[:, off_mode].reshape(-1, d)).reshape(len(axes), -1)
    interior = values[:, 1:-1]
    above_neighbours = interior > np.maximum(values[:, :-2], values[:, 2:]) + _PROMINENCE
    peaks = above_neighbours & off_mode[1:-1] & (interior > mode.value - _HOPELESS)
    return list(lines[:, 1:-1][peaks])


def find_modes(target: Target) -> list[Mode]:
    """The modes that matter, the heaviest first."""
    costly = target.noisy or target.cost > costs.UNSAMPLED
    if costly:
        # Typical points of a normal lie d / 2 below its mode, so the search may stop a little above
        # that. Wide differences keep noise out of the curvature.
        gain, spacing = _Precision(gain=max(0.2, target.dimension / 2 - 1), spacing=0.6)
    elif target.approximation:
        gain, spacing = _MODERATE
    else:
        gain, spacing = _FINE
    # A search along the axes is spared where points are costly or groups are many.
    sparing = costly or bool(target.approximation) or target.regular
    search_axes = not sparing or len(target.starts) != 1

    modes: list[Mode] = []
    starts = list(target.starts) if target.dimension else []
    while starts:
        start = starts.pop(0)
        if any(mode.holds(start) for mode in modes):
            continue
        mode = climb(
            target.evaluate, start, target.bent, gain=gain, spacing=spacing, known=tuple(modes)
        )
        if mode is None or any(other.holds(mode.point) for other in modes):
            continue
        if search_axes and not modes:
            starts += _other_peaks(target, mode)
        modes.append(mode)
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]
