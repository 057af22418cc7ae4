"""A check's verdict, and the statistics that the checks of rows and of groups share."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtr

from partialpool.arrays import Floats
from partialpool.errors import plain, quoted

ALARM = 0.01
SMALL_DEPARTURE = 0.02  # with many rows anything is significant; below this it doesn't matter


@dataclass(frozen=True)
class Check:
    name: str
    p_value: float
    failed: bool
    sentence: str  # what a failure means, and the remedy


def heaviness(values: Floats) -> tuple[Floats, Floats]:
    """Geary's ratio of RMS to mean size along the last axis, less its normal value; and its tail."""
    excess = np.sqrt((values**2).mean(axis=-1) * 2 / np.pi) / (
        np.abs(values).mean(axis=-1) + 1e-300
    )
    return excess - 1, ndtr(-np.log(excess + 1e-300) * math.sqrt(values.shape[-1]) / 0.2125)


def curvature(name: str, along: Floats, count: int) -> Check:
    """`along` holds standard normals, if the curve is right."""
    chance = float(chdtrc(1, along**2).mean())
    failed = chance < ALARM and np.abs(along).mean() > 2 * SMALL_DEPARTURE * math.sqrt(count)
    sentence = (
        f"The data curve in {quoted(name)} in a way that the formula misses, so predictions are off, above all "
        f"beyond the data. Add a term such as I({plain(name)}^2), or fit only a range that is straight."
    )
    return Check(f"curvature in {plain(name)}", chance, bool(failed), sentence)
