"""rw(t | g) and ar1(t | g): each group has a path in time of its own."""

import math
from dataclasses import dataclass

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, counted, quoted
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.spec.priors import Prior, Priors, default
from partialpool.spec.syntax import show
from partialpool.terms.own import Probability
from partialpool.terms.space import Block, Parameter, Scale, Space


class Persistence(Probability):
    """rho, the correlation over one unit of time.

    The default prior is uniform on rho^gap, the correlation between typical neighbouring rows, so
    that the unit of time does not matter. The block's value is then rho^gap.
    """

    def __init__(self, name: str, given: Prior | None, gap: float) -> None:
        self.gap = 1.0 if given else gap
        usual = default("uniform", 0, 1)
        super().__init__(Parameter(name, given or usual), 0.6 ** (self.gap / gap), 0.5)
        self.parameters = [Parameter(name, given or default("beta", gap, 1), "rho")]

    def report(self, values: Floats) -> Floats:
        return np.asarray(values.T ** (1 / self.gap))


@dataclass(frozen=True)
class Jitter:
    """The data tell well how much neighbouring rows differ, but not whether the path or the noise
    does it. So the last axes are the log of that total, perhaps rho's, and the log of their ratio."""

    paths: "Paths"

    def _log_step(self, points: Floats) -> Floats | float:
        """Of what the path adds to that, for an SD of 1."""
        rho, gap = self.paths.rho, self.paths.gap
        if rho is None:
            return math.log(gap / 2) / 2
        left = rho.transform(points[:, -2:-1])[0].clip(1e-300, 1 - 1e-15) ** (gap / rho.gap)
        return np.asarray(np.log1p(-left) / 2)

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
    gap: float  # the typical time from one row to the next
    sd: Scale
    rho: Persistence | None  # None for a walk

    @classmethod
    def of(cls, data: Reduced, given: Priors, usual: Prior, noise: float) -> "Paths":
        """`usual` is the default prior on a group SD, and `noise` the rows' spread within groups."""
        process, factor = data.design.formula.process, process_factor(data)
        assert process is not None and data.linear.inputs is not None
        (times,), codes = data.linear.inputs, data.linear.codes[factor]
        order = np.lexsort((times, codes))
        gaps = np.diff(times[order])[np.diff(codes[order]) == 0]
        if not data.design.formula.size and not getattr(
            given.find("sigma", None, "scale"), "known", None
        ):
            _refuse_repeats(data, order, process.kind)
        if not (gaps := gaps[gaps > 0]).size:
            raise InputError(
                f"{process.kind}() needs groups with rows at several values of {quoted(show(process.time))}."
            )
        gap, rho, label = (
            float(np.median(gaps)),
            None,
            f"{process.kind}|{data.factors[factor].name}",
        )
        if process.kind == "rw":  # its SD is for one unit of time
            usual = usual.times(1 / math.sqrt(np.ptp(times)))
            noise /= math.sqrt(gap * (1 + len(gaps) / len(data.factors[factor])) ** 0.5)
        else:
            rho = Persistence(
                f"rho({label})", given.find(f"rho({label})", "rho", "probability"), gap
            )
        prior = given.find(f"sd({label})", "sd", "scale") or usual
        sd = Scale(Parameter(f"sd({label})", prior, "sd"), noise, 0.5 * noise)
        return cls(factor, float(times.min()), gap, sd, rho)

    @property
    def blocks(self) -> list[Block]:
        return [self.sd, *filter(None, [self.rho])]

    def values(self, space: Space, theta: Floats) -> tuple[Floats, Floats]:
        """(K,): the SD, and the rate at which the correlation falls with time; zero for a walk."""
        sd = space.of(self.sd, theta)[:, 0]
        if not self.rho:
            return sd, 0 * sd
        return sd, -np.log(space.of(self.rho, theta)[:, 0].clip(1e-300, 1 - 1e-15)) / self.rho.gap

    def step_sds(self, space: Space, theta: Floats, steps: Floats) -> Floats:
        """(K, ...): of the change in a path over these steps of time."""
        sd, rate = (v.reshape(-1, *[1] * steps.ndim) for v in self.values(space, theta))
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
            f"Weights that average more than 1 stand for repeated rows. {proof} Divide the weights by "
            "their mean; or, for rows of unequal precision, use se()."
        )


def process_factor(data: Reduced) -> int:
    process = data.design.formula.process
    assert process is not None
    return [factor.effects.keys for factor in data.factors].index(process.keys)


def baseline_rows(data: Reduced) -> Bools:
    """Those at the first time, if they are all the same, as a change of 0 or a share of 100% is.

    They hold by definition. Taken for measurements, they would prove that there is no noise.
    """
    assert data.linear.inputs is not None
    first = data.linear.inputs[0] == data.linear.inputs[0].min()
    values = (data.y / data.one)[first]
    same = len(values) > 1 and np.ptp(values) <= 1e-12 * np.abs(values).max()
    return np.asarray(first & same)
