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

ALARM = 0.01  # the p-value below which a check may fail
CURVATURE = "curvature"
SERIAL = "serial correlation"
UNEQUAL = "unequal noise"
NOISE = "noise along"  # the check's name goes on with a predictor's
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
        """The predictor that the check looks along, or "" if it has none."""
        starts = f"{CURVATURE} in ", f"{SERIAL} in ", f"{NOISE} "
        return next((self.name.removeprefix(s) for s in starts if self.name.startswith(s)), "")

    @property
    def of_shape(self) -> bool:
        """Whether it is about the mean's course, and not the noise about it."""
        return self.name.startswith((CURVATURE, SERIAL))


def heaviness(values: Floats) -> tuple[Floats, Floats]:
    """Geary's ratio of RMS to mean size along the last axis, less its normal value; and its p-value."""
    rms_scaled = np.sqrt((values**2).mean(axis=-1) * 2 / np.pi)
    ratio = rms_scaled / (np.abs(values).mean(axis=-1) + 1e-300)  # 1 for normal values
    return ratio - 1, ndtr(-np.log(ratio + 1e-300) * math.sqrt(values.shape[-1]) / 0.2125)


def standard_powers(x: Floats) -> Floats:
    """(powers, n): the second and higher powers of x, once it is standardised."""
    return np.asarray(((x - x.mean()) / (x.std() + 1e-300)) ** np.array(_POWERS)[:, None])


def curve_remedy(formula: Formula, name: str, groups: str | None) -> str:
    """`groups` are those within which the predictor runs from zero or later, as an age does."""
    x = plain(name)
    if formula.curve:
        return "Fit only a range that this curve suits, or try another."
    if any(name in columns_of(smooth.x) for smooth in formula.smooths):
        return f"Give s({x}) more knots, as in s({x}, k = 20)."
    remedy = f"Within the data, s({x}) follows any curve."
    if groups:
        remedy += f" If each {plain(groups)} wears slowly and then fast, forecast with knee({x} | {plain(groups)})."
    return remedy


def curvature(
    name: str,
    remedy: str,
    residuals: Floats,
    columns: Floats,
    within: Floats,
    codes: Ints | None = None,
) -> Iterator[Check]:
    """Tests the lowest power of a predictor that the model lacks.

    `columns` holds the model's and then `standard_powers`; `within` is what the groups' own
    effects leave of them. `residuals` (draws, n) are standard normals if the curve is right.
    Groups that each wander their own way are no shared curve, so those of `codes` must agree.
    """
    lengths = np.linalg.norm(columns, axis=1)
    in_model = len(columns) - len(_POWERS)
    norms = np.maximum(
        np.linalg.norm(within[:in_model], axis=1), 1e-7 * lengths[:in_model] + 1e-300
    )
    model_columns = within[:in_model] / norms[:, None]
    for column, length in zip(within[in_model:], lengths[in_model:], strict=True):
        # Only what the model's own columns can't express of this power is tested.
        curved = column - np.linalg.lstsq(model_columns.T, column, rcond=1e-6)[0] @ model_columns
        if np.linalg.norm(curved) > 1e-6 * length:
            z_scores = residuals @ curved / np.linalg.norm(curved)
            chance = float(chdtrc(1, z_scores**2).mean())
            large = np.abs(z_scores).mean() > 2 * SMALL_DEPARTURE * math.sqrt(len(curved))
            if codes is not None:
                by_group = sum_by(codes, residuals.mean(axis=0) * curved)
                if len(by_group) >= 12:
                    large &= abs(by_group.sum()) > 2.3 * np.linalg.norm(by_group - by_group.mean())
            sentence = (
                f"The data curve in {quoted(name)} in a way that the formula misses, so predictions are off, above all "
                f"beyond the data. {remedy}"
            )
            yield Check(
                f"{CURVATURE} in {plain(name)}", chance, bool(chance < ALARM and large), sentence
            )
            return
