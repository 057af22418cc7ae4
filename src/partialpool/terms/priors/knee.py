"""The default priors and the starts of knee(t | g), in the data's own units.

    mean = level + fade (t / T)^power + drop width softplus((t - knee) / width)

where T is the last time in the data.
"""

import math
from dataclasses import dataclass

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import sum_by
from partialpool.spec.priors import Prior, default
from partialpool.spec.syntax import show
from partialpool.terms.priors.defaults import WIDTH, response_spread

_TYPICAL_POWER = 0.8
_TYPICAL_WIDTH = 0.07  # as a share of the last time
_TYPICAL_DROP = 3.5  # as a multiple of the overall slope, as is the next
# A milder drop would only mend the fade's misfit, and hide that the real knee is yet to come.
_LEAST_DROP = 0.5
_START_ROWS = 2_000  # at most, in the least squares that give the starts


@dataclass(frozen=True)
class Knee:
    priors: dict[str, Prior]  # on each parameter at the mean covariates; for drop, on its excess
    spread: Prior  # on the SD of the groups' knees
    least_drop: float  # with its sign: a knee steepens the way that the curves go
    starts: list[dict[str, float]]  # the last has its knee beyond the data

    @classmethod
    def of(cls, data: Reduced) -> "Knee":
        assert data.linear.inputs is not None
        time = data.linear.inputs[0]
        name = quoted(show(data.design.formula.inputs[0]))
        if time.min() < 0:
            raise InputError(f"knee() counts {name} from zero, but it is as low as {time.min():g}.")
        if len(np.unique(time)) < 4:
            raise InputError(
                f"knee() needs rows at four or more values of {name}. Fit a straight line."
            )
        last = float(time.max())
        spread = response_spread(data)
        slope = _slope(data, since=0)
        direction = math.copysign(1, _slope(data, since=float(np.median(time))) or slope)
        steepness = max(abs(slope), 0.1 * spread / last)
        typical_drop = _TYPICAL_DROP * steepness
        least_drop = _LEAST_DROP * steepness
        first_level = data.y[time <= np.quantile(time, 0.1)].mean()
        priors = {
            "level": default("normal", first_level, 2 * WIDTH * spread),
            "fade": default("normal", 0, 2 * WIDTH * max(spread, abs(slope) * last / 2)),
            "knee": default("log_normal", math.log(last), 0.9),
            "power": default("log_normal", math.log(_TYPICAL_POWER), 0.4),
            "drop": default("log_normal", math.log(typical_drop), 0.9),
            "width": default("gamma", 2, 2 / (_TYPICAL_WIDTH * last)),
        }
        starts = _starts(data, direction, typical_drop, least_drop)
        return cls(priors, default("half_normal", 0.3 * last), direction * least_drop, starts)


def _starts(
    data: Reduced, direction: float, typical_drop: float, least_drop: float
) -> list[dict[str, float]]:
    """One for each of several knees. At a typical power and width, the rest is least squares."""
    assert data.linear.inputs is not None
    time, share_of_last = data.linear.inputs
    last = float(time.max())
    width = _TYPICAL_WIDTH * last
    sample = slice(None, None, len(time) // _START_ROWS + 1)
    starts = []
    for knee in [*np.linspace(time.min(), last, 9)[1:-1], 3 * last]:
        reached = knee < last
        past_knee = width * np.logaddexp(0, (time - knee) / width) if reached else 0 * time
        columns = [np.ones(len(time)), share_of_last**_TYPICAL_POWER, past_knee / last]
        level, fade, drop = np.linalg.lstsq(np.column_stack(columns)[sample], data.y[sample])[0]
        drop_size = max(direction * drop / last, 1.5 * least_drop) if reached else typical_drop
        starts.append(
            {
                "level": float(level),
                "fade": float(fade),
                "knee": float(knee),
                "power": _TYPICAL_POWER,
                "drop": float(direction * drop_size),
                "width": width,
            }
        )
    return starts


def _slope(data: Reduced, since: float) -> float:
    """Of y from this time on, within the groups; or across them, if each has one time."""
    assert data.linear.inputs is not None
    time = data.linear.inputs[0]
    (codes,) = data.linear.codes
    weights = np.where(time >= since, data.count, 0)
    for groups in (codes, np.zeros_like(codes)):
        mean_times = sum_by(groups, weights * time) / (sum_by(groups, weights) + 1e-300)
        centred_time = time - mean_times[groups]
        squares = weights @ centred_time**2
        if squares > 1e-20 * (weights @ time**2):
            return float(weights @ (centred_time * data.y) / squares)
    return 0.0
