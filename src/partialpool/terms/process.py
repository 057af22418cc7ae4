"""rw(t | g) and ar1(t | g): each group has a path in time of its own."""

import math
from dataclasses import dataclass

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, counted, quoted
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.spec.priors import Prior, Priors, default
from partialpool.spec.syntax import show
from partialpool.terms.space import Block, Parameter, Scale, Space

_BASELINES, _BY_CHANCE = (0, 1, 100), 1e-3
# The share of a step by which a gap may miss a whole number of steps, as calendar months do.
_OFF_LATTICE = 0.15


class Persistence(Scale):
    """rho, the correlation between rows that lie the median gap apart."""

    def __init__(self, name: str, given: Priors, may_alternate: bool) -> None:
        prior = given.find(name, "rho", "persistence") or default("uniform", -may_alternate, 1)
        if not may_alternate and min(prior.support[0], prior.known or 0) < 0:
            raise InputError(
                f"{quoted(name)} can be negative only where all gaps in time are whole multiples of the least, "
                "and the median gap an odd one. Give it a prior from 0 to 1."
            )
        super().__init__(Parameter(name, prior, "rho"), 0.6, 0.5)
        self.least = -1.0 if may_alternate else 0.0

    def decode_plugin(self, u: Floats) -> Floats:
        if not self.axes:
            return super().decode_plugin(u)
        return np.asarray((self.least + (1 - self.least) * np.sin(u) ** 2) * (1 - 1e-12))

    def start(self, stretch: float, plugin: bool) -> Floats:
        if plugin and self.axes:
            return np.array([math.asin(((self.guess - self.least) / (1 - self.least)) ** 0.5)])
        if self.axes and self.guess <= self.low:
            return np.array([-2.0])
        return super().start(1, plugin)

    def smooth(self, values: Floats) -> Floats:
        edge = 1.0 if self.low < 0 else self.blur
        return np.asarray(np.log((values.T + edge) / (1 - values.T)))


@dataclass(frozen=True)
class Spacing:
    """Of the times of each group's rows."""

    gap: float  # the median time from one row to the next
    # The least such time, if a path may change its sign with each step of it: all gaps must then be
    # whole multiples of it, and the median one odd, since rho would else be an even power.
    step: float | None
    count: int  # of the gaps

    @classmethod
    def of(cls, data: Reduced) -> "Spacing":
        process = data.design.formula.process
        assert process is not None and data.linear.inputs is not None
        (times,), codes = data.linear.inputs, data.linear.codes[process_factor(data)]
        order = np.lexsort((times, codes))
        gaps = np.diff(times[order])[np.diff(codes[order]) == 0]
        if not (gaps := gaps[gaps > 0]).size:
            raise InputError(
                f"{process.kind}() needs groups with rows at several values of {quoted(show(process.time))}."
            )
        gap = float(np.quantile(gaps, 0.5, method="lower"))
        step = float(gaps[gaps < 1.5 * gaps.min()].mean())
        on_lattice = np.abs(gaps / step - np.round(gaps / step)).max() < _OFF_LATTICE
        odd = round(gap / step) % 2 == 1
        return cls(gap, step if on_lattice and odd else None, len(gaps))


@dataclass(frozen=True)
class Jitter:
    """The data tell well how much neighbouring rows differ, but not whether the path or the noise
    does it. So the last axes are the log of that total, perhaps rho's, and the log of their ratio."""

    paths: "Paths"

    def _log_step(self, points: Floats) -> Floats | float:
        """Of what the path adds to that, for an SD of 1."""
        if self.paths.rho is None:
            return math.log(self.paths.spacing.gap / 2) / 2
        rho = self.paths.rho.transform(points[:, -2:-1])[0]
        return np.asarray(np.log1p(-np.minimum(rho, 1 - 1e-15)) / 2)

    def to_blocks(self, points: Floats) -> Floats:
        found, sd = points.copy(order="K"), -2 - len(self.paths.rho.axes if self.paths.rho else ())
        noise = points[:, sd] - np.logaddexp(0, -2 * points[:, -1]) / 2
        found[:, sd], found[:, -1] = noise - points[:, -1] - self._log_step(points), noise
        return found

    def from_blocks(self, points: Floats) -> Floats:
        found, sd = points.copy(), -2 - len(self.paths.rho.axes if self.paths.rho else ())
        step = points[:, sd] + self._log_step(points)
        found[:, sd], found[:, -1] = (
            np.logaddexp(2 * step, 2 * points[:, -1]) / 2,
            points[:, -1] - step,
        )
        return found


@dataclass(frozen=True)
class Paths:
    factor: int
    start: float  # the first time in the data, at which a walk is zero
    spacing: Spacing
    sd: Scale
    rho: Persistence | None  # None for a walk

    @classmethod
    def of(cls, data: Reduced, given: Priors, usual: Prior, noise: float) -> "Paths":
        """`usual` is the default prior on a group SD, and `noise` the rows' spread within groups."""
        process, factor = data.design.formula.process, process_factor(data)
        assert process is not None and data.linear.inputs is not None
        (times,), codes = data.linear.inputs, data.linear.codes[factor]
        if not data.design.formula.size and not given.is_known("sigma", ""):
            _refuse_repeats(data, np.lexsort((times, codes)), process.kind)
        spacing, label, rho = Spacing.of(data), f"{process.kind}|{data.factors[factor].name}", None
        if process.kind == "rw":  # its SD is for one unit of time
            usual = usual.times(1 / math.sqrt(np.ptp(times)))
            noise /= math.sqrt(spacing.gap * (1 + spacing.count / len(data.factors[factor])) ** 0.5)
        else:
            rho = Persistence(f"rho({label})", given, spacing.step is not None)
        prior = given.find(f"sd({label})", "sd", "scale") or usual
        sd = Scale(Parameter(f"sd({label})", prior, "sd"), noise, 0.5 * noise)
        return cls(factor, float(times.min()), spacing, sd, rho)

    @property
    def blocks(self) -> list[Block]:
        return [self.sd, *filter(None, [self.rho])]

    def values(self, space: Space, theta: Floats) -> tuple[Floats, Floats, Floats]:
        """(K,): the SD, the rate at which the correlation's size falls with time, and rho's sign.

        The rate of a walk is zero.
        """
        sd = space.of(self.sd, theta)[:, 0]
        if not self.rho:
            return sd, 0 * sd, np.ones(len(sd))
        rho = space.of(self.rho, theta)[:, 0]
        rate = -np.log(np.abs(rho).clip(1e-300, 1 - 1e-15)) / self.spacing.gap
        return sd, rate, np.where(rho < 0, -1.0, 1.0)

    def step_sds(self, space: Space, theta: Floats, steps: Floats) -> Floats:
        """(K, ...): of the change in a path over these steps of time."""
        sd, rate, _ = (v.reshape(-1, *[1] * steps.ndim) for v in self.values(space, theta))
        return np.asarray(sd * np.sqrt(-2 * np.expm1(-rate * steps) if self.rho else steps))


def _refuse_repeats(data: Reduced, order: Ints, kind: str) -> None:
    """A path can pass through every row, so if the rows that share a time agree, sigma falls to zero."""
    assert data.linear.inputs is not None
    factor, (times,), y = process_factor(data), data.linear.inputs, data.y / data.one
    codes, order = data.linear.codes[factor], order[~baseline_rows(data)[order]]
    same = (np.diff(codes[order]) == 0) & (np.diff(times[order]) == 0)
    twins, proof = order[1:][same], f"To {kind}() that would prove that there is no noise."
    if not np.allclose(y[twins], y[order[:-1][same]], 1e-14, 0):
        return
    if len(twins):
        label = quoted(data.factors[factor].labels[int(codes[twins[0]])])
        raise InputError(
            f"{counted(len(twins), 'row')} repeat{'s' * (len(twins) == 1)} another's group, time and value, first in {label}. "
            f"{proof} Remove the duplicates."
        )
    if data.count[order].sum() > len(order) + 0.5:
        raise InputError(
            f"Weights that average more than 1 stand for repeated rows. {proof} For sampling weights, "
            "write survey(); for rows of unequal precision, use se()."
        )


def process_factor(data: Reduced) -> int:
    process = data.design.formula.process
    assert process is not None
    return [factor.effects.keys for factor in data.factors].index(process.keys)


def baseline_rows(data: Reduced) -> Bools:
    """Those at the first time, if they hold by definition, as a change of 0 or a share of 100% does.

    Taken for measurements, they would prove that there is no noise. Most groups must start at that
    one value, and unless it is a usual one, too many of them for rounded readings to tie by chance.
    """
    assert data.linear.inputs is not None
    (times,), codes, y = (
        data.linear.inputs,
        data.linear.codes[process_factor(data)],
        data.y / data.one,
    )
    first = times == times.min()
    same = np.isclose(y, y[first][0], rtol=1e-12, atol=0)
    order = np.lexsort((times, codes))
    starts = same[order[np.diff(codes[order], prepend=-1) > 0]]
    if first.sum() < 2 or first.all() or not same[first].all() or starts.mean() <= 0.5:
        return np.zeros(len(y), bool)
    counts = np.unique(y[~first], return_counts=True)[1]
    tie = counts @ (counts - 1) / max(counts.sum() * (counts.sum() - 1), 1)
    usual = np.isclose(y[first][0], _BASELINES).any()
    return np.asarray(first & (usual or tie ** (starts.sum() - 1) < _BY_CHANCE))
