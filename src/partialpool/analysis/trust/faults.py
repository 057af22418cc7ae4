"""A check's verdict, and the statistics that the checks of rows and of groups share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtr

from partialpool.errors import plain, quoted
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.spec.formula import Formula
from partialpool.spec.syntax import columns_of

ALARM = 0.01
CURVATURE, SERIAL, UNEQUAL = "curvature", "serial correlation", "unequal noise"
NOISE = "noise along"  # a predictor
_POWERS = (2, 3, 4, 5, 6)
SMALL_DEPARTURE = 0.02  # with many rows anything is significant; below this it doesn't matter


@dataclass(frozen=True)
class Check:
    name: str
    p_value: float
    failed: bool
    sentence: str  # what a failure means, and the remedy
    finding: str = ""  # what was seen, should another check give the remedy

    @property
    def predictor(self) -> str:
        """That along which it looks, if any."""
        starts = f"{CURVATURE} in ", f"{SERIAL} in ", f"{NOISE} "
        return next((self.name.removeprefix(s) for s in starts if self.name.startswith(s)), "")

    @property
    def of_shape(self) -> bool:
        """Whether it is about the mean's course, and not the noise about it."""
        return self.name.startswith((CURVATURE, SERIAL))


def heaviness(values: Floats) -> tuple[Floats, Floats]:
    """Geary's ratio of RMS to mean size along the last axis, less its normal value; and its tail."""
    excess = np.sqrt((values**2).mean(axis=-1) * 2 / np.pi) / (
        np.abs(values).mean(axis=-1) + 1e-300
    )
    return excess - 1, ndtr(-np.log(excess + 1e-300) * math.sqrt(values.shape[-1]) / 0.2125)


def standard_powers(x: Floats) -> Floats:
    """(powers, n), of x in standard units."""
    return np.asarray(((x - x.mean()) / (x.std() + 1e-300)) ** np.array(_POWERS)[:, None])


def curve_remedy(formula: Formula, name: str, groups: str | None) -> str:
    """`groups` are those within which the predictor runs from zero or later, as an age does."""
    own = plain(name)
    if formula.curve:
        return "Fit only a range that this curve suits, or try another."
    if any(name in columns_of(smooth.x) for smooth in formula.smooths):
        return f"Give s({own}) more knots, as in s({own}, k = 20)."
    knee = f" If each {plain(groups)} wears slowly and then fast, forecast with knee({own} | {plain(groups)})."
    return f"Within the data, s({own}) follows any curve.{knee * bool(groups)}"


def curvature(
    name: str,
    remedy: str,
    residuals: Floats,
    whole: Floats,
    left: Floats,
    codes: Ints | None = None,
) -> Iterator[Check]:
    """Tests the lowest power of a predictor that the model lacks.

    `whole` holds the model's columns and then `standard_powers`; `left` is what the groups' own
    effects leave of them. `residuals` (draws, n) are standard normals if the curve is right.
    Groups that each wander their own way are no shared curve, so those of `codes` must agree.
    """
    lengths, fixed = np.linalg.norm(whole, axis=1), len(whole) - len(_POWERS)
    norms = np.maximum(np.linalg.norm(left[:fixed], axis=1), 1e-7 * lengths[:fixed] + 1e-300)
    rest = left[:fixed] / norms[:, None]
    for column, length in zip(left[fixed:], lengths[fixed:], strict=True):
        curved = column - np.linalg.lstsq(rest.T, column, rcond=1e-6)[0] @ rest
        if np.linalg.norm(curved) > 1e-6 * length:
            along = residuals @ curved / np.linalg.norm(curved)
            chance = float(chdtrc(1, along**2).mean())
            large = np.abs(along).mean() > 2 * SMALL_DEPARTURE * math.sqrt(len(curved))
            if (
                codes is not None
                and len(own := sum_by(codes, residuals.mean(axis=0) * curved)) >= 12
            ):
                large &= abs(own.sum()) > 2.3 * np.linalg.norm(own - own.mean())
            sentence = (
                f"The data curve in {quoted(name)} in a way that the formula misses, so predictions are off, above all "
                f"beyond the data. {remedy}"
            )
            yield Check(
                f"{CURVATURE} in {plain(name)}", chance, bool(chance < ALARM and large), sentence
            )
            return
