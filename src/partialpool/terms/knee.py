"""The default priors and the starts of knee(t | g), in the data's own units."""

import math
from dataclasses import dataclass

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, quoted
from partialpool.numerics.arrays import Floats, sum_by
from partialpool.spec.priors import Prior, default
from partialpool.spec.syntax import show
from partialpool.terms.defaults import WIDTH, response_spread

_POWER, _WIDTH = 0.8, 0.07  # typical; the second is a share of the last time
# The drop over the mean slope: typically, and at least. A milder bend would only mend the fade's
# misfit, and hide that the real knee is yet to come.
_STEEPER, _LEAST_STEEPER = 3.5, 0.5


@dataclass(frozen=True)
class Knee:
    priors: dict[str, Prior]  # on each parameter at the mean covariates; for drop, on its excess
    spread: Prior  # on the SD of the groups' knees
    least_drop: float  # with its sign: a knee steepens the way that the curves go
    starts: list[dict[str, float]]  # the last has its knee beyond the data

    @classmethod
    def of(cls, data: Reduced) -> "Knee":
        assert data.linear.inputs is not None
        (time, share), y, name = (
            data.linear.inputs,
            data.y,
            quoted(show(data.design.formula.inputs[0])),
        )
        if time.min() < 0:
            raise InputError(f"knee() counts {name} from zero, but it is as low as {time.min():g}.")
        if len(np.unique(time)) < 4:
            raise InputError(
                f"knee() needs rows at four or more values of {name}. Fit a straight line."
            )
        last, spread = float(time.max()), response_spread(data)
        slope, late = (_slope(data, (time >= cut) * data.count) for cut in (0, np.median(time)))
        direction, size = math.copysign(1, late or slope), max(abs(slope), 0.1 * spread / last)
        typical, least = _STEEPER * size, _LEAST_STEEPER * size
        priors = {
            "level": default(
                "normal", y[time <= np.quantile(time, 0.1)].mean(), 2 * WIDTH * spread
            ),
            "fade": default("normal", 0, 2 * WIDTH * max(spread, abs(slope) * last / 2)),
            "knee": default("log_normal", math.log(last), 0.9),
            "power": default("log_normal", math.log(_POWER), 0.4),
            "drop": default("log_normal", math.log(typical), 0.9),
            "width": default("gamma", 2, 2 / (_WIDTH * last)),
        }
        starts, some = [], slice(None, None, len(y) // 2000 + 1)
        for knee in [*np.linspace(time.min(), last, 9)[1:-1], 3 * last]:
            bent = _WIDTH * last * np.logaddexp(0, (time - knee) / (_WIDTH * last)) * (knee < last)
            columns = np.column_stack([np.ones(len(y)), share**_POWER, bent / last])[some]
            level, fade, drop = np.linalg.lstsq(columns, y[some])[0]
            drop = (
                direction * max(direction * drop / last, 1.5 * least)
                if knee < last
                else direction * typical
            )
            values = level, fade, knee, _POWER, drop, _WIDTH * last
            starts.append(dict(zip(priors, map(float, values), strict=True)))
        return cls(priors, default("half_normal", 0.3 * last), direction * least, starts)


def _slope(data: Reduced, weights: Floats) -> float:
    """Of y in time, within the groups; or across them, if each has one time."""
    assert data.linear.inputs is not None
    time, (codes,) = data.linear.inputs[0], data.linear.codes
    for groups in (codes, 0 * codes):
        away = time - (sum_by(groups, weights * time) / (sum_by(groups, weights) + 1e-300))[groups]
        if (squares := weights @ away**2) > 1e-20 * (weights @ time**2):
            return float(weights @ (away * data.y) / squares)
    return 0.0
