"""ar1(t | g): each group has a departure that fades, with the correlation rho over the median gap."""

import math

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, plain, quoted
from partialpool.numerics.arrays import Floats, Ints
from partialpool.spec.priors import Priors, default
from partialpool.spec.syntax import show
from partialpool.terms.base import Description, Scaling
from partialpool.terms.path import Path
from partialpool.terms.priors.space import Parameter, Scale

# The share of a step by which a gap may miss a whole number of steps, as calendar months do.
_OFF_LATTICE = 0.15
_TIME_UNITS = ("day", 1), ("hour", 1 / 24), ("minute", 1 / 1440), ("second", 1 / 86_400)


class Autoregression(Path):
    """Under a negative rho, it is a chain with the correlation -rho whose sign flips at every step."""

    def __init__(self, data: Reduced, place: int, given: Priors, scaling: Scaling) -> None:
        super().__init__(data, place)
        name = f"sd({self.process.label})"
        prior = given.find(name, "sd", "scale") or scaling.usual
        sd = Scale(Parameter(name, prior, "sd"), *scaling.guess(self.factor, self.row_levels))
        self.step = _lattice_step(self.gaps, self.median_gap)
        rho = Persistence(f"rho({self.process.label})", given, may_alternate=self.step is not None)
        self.scales = [sd]
        self.blocks = [sd, rho]

    def transition(self, values: Floats, gaps: Floats) -> tuple[Floats, Floats]:
        rho = np.abs(values[:, 1:]).clip(1e-300, 1 - 1e-15)
        log_carried = np.log(rho) * (gaps / self.median_gap)
        return np.exp(log_carried), -np.expm1(2 * log_carried)

    def signs(self, values: Floats, groups: Ints, times: Floats) -> Floats:
        """Each group has a lattice of its own, and a time between its points goes with the nearer."""
        alternates = values[:, 1:] < 0
        if self.step is None or not alternates.any():
            return super().signs(values, groups, times)
        # Steps are counted gap by gap, or else the gaps' small misses would add up to whole steps.
        of_levels = np.round(np.diff(self.times, prepend=0) / self.step).cumsum()
        before, after, _, _ = self._neighbours(groups, times)
        nearby = np.where(before >= 0, before, after)
        steps = of_levels[nearby] + np.round((times - self.times[nearby]) / self.step)
        return np.where(alternates & (steps % 2 == 1), -1.0, 1.0)

    def describe(self, data: Reduced) -> Description:
        label = plain(self.process.label, 44)
        time = show(self.process.time)
        gap = f"{self.median_gap:.6g}"
        if time in data.design.coding.days:
            fitting = (unit for unit in _TIME_UNITS if self.median_gap > 0.999 * unit[1])
            unit, days = next(fitting, _TIME_UNITS[-1])
            amount = f"{self.median_gap / days:.4g}"
            gap = f"1 {unit}" if amount == "1" else f"{amount} {unit}s"
        return Description(
            self.symbol,
            f"AR1(sd({label}), rho({label}))",
            f"rho(...) is the correlation of a path with itself {gap} later, the median gap in {plain(time, 40)}.",
        )


def _lattice_step(gaps: Floats, median_gap: float) -> float | None:
    """The least gap, if a path may change its sign with each step of it.

    All gaps must then be whole multiples of it, and the median an odd one, since rho would else be
    an even power.
    """
    step = float(gaps[gaps < 1.5 * gaps.min()].mean())
    on_lattice = np.abs(gaps / step - np.round(gaps / step)).max() < _OFF_LATTICE
    is_odd = round(median_gap / step) % 2 == 1
    return step if on_lattice and is_odd else None


class Persistence(Scale):
    """rho, from `least` to 1. A plug-in fit maps sin(u)^2 to that range."""

    def __init__(self, name: str, given: Priors, may_alternate: bool) -> None:
        self.least = -1.0 if may_alternate else 0.0
        prior = given.find(name, "rho", "persistence") or default("uniform", self.least, 1)
        if min(prior.support[0], prior.known or 0) < self.least:
            raise InputError(
                f"{quoted(name)} can be negative only where all gaps in time are whole multiples of the least, "
                "and the median gap an odd one. Give it a prior from 0 to 1."
            )
        super().__init__(Parameter(name, prior, "rho"), guess=0.6, noise_floor=0.5)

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
        edge = 1.0 if self.low < 0 else self.noise_floor
        return np.asarray(np.log((values.T + edge) / (1 - values.T)))


TERM = Autoregression
