"""How far real curves stray from a nonlinear formula near a threshold.

A few shared parameters can't follow every group's shape, as past a knee. One sigma spreads that
misfit over all rows, and a crossing that left it out would be too sure just where it is large.
"""

import math

import numpy as np
from scipy.special import fdtrc

from partialpool.analysis.question.drawing import all_draws
from partialpool.analysis.trust.faults import ALARM
from partialpool.inference.result import Result
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats

_ROWS = 4_000
_NEAR = 0.08  # rows within this share of the curves' range are near the threshold
_FEWEST = 12  # rows that are taken as near, if that share has too few


def misfit_near(result: Result, points: Floats, height: float) -> float:
    """The SD by which the rows near this height miss their curves more than the others do; 0 unless that is clear."""
    rows = result.engine.data.observed.sample(_ROWS)
    (fitted,) = all_draws(result, points, [Ask(rows.linear)])
    squares = ((rows.y - fitted) ** 2).mean(axis=0) * rows.linear.size
    heights = fitted.mean(axis=0)
    distances = np.abs(heights - height)
    order = np.argsort(distances)
    count = min(max(int((distances < _NEAR * np.ptp(heights)).sum()), _FEWEST), len(order) // 4)
    near, others = np.split(order, [count])
    if count < 5:
        return 0.0
    # Some of the others may stray too, so their median stands for the noise.
    near_variance = squares[near].mean()
    noise_variance = min(squares[others].mean(), np.median(squares[others]) / 0.6)
    if fdtrc(count, len(others) / 2, near_variance / noise_variance) > ALARM:
        return 0.0
    return math.sqrt(
        (near_variance - noise_variance)
        / np.median(np.broadcast_to(rows.linear.size, len(order))[near])
    )
