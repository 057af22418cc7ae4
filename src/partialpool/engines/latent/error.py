"""What the corrections leave out, in posterior SDs: it is taken to be a share of what they changed.

The shares are empirical. tests/latent_error.py measures how well they hold together, and
docs/validation.md has the figures.
"""

import math
from collections.abc import Sequence

import numpy as np

from partialpool.model.glmm import Glmm
from partialpool.numerics.arrays import Floats
from partialpool.numerics.links import LOG

# Of how far the corrected evidence moves the hyperparameters. It decides among thousands of small
# groups, where the groups' slight errors add up while the SD's posterior narrows.
_OF_EVIDENCE = 0.06

_OF_GROUPS = 0.06  # of how far the shapes move the groups' values

# That share among few groups, once divided by the root of their number in the largest factor. A
# shape takes the rows as independent given the value, and is measured near the mode. But here the
# rows share uncertain effects too, and an interval's end comes from SDs far above the mode.
_OF_FEW_GROUPS = 0.5
_FEWEST_GROUPS = 4  # for which that was measured

# That share for amounts and lives, once divided by the number of groups in the value's own factor.
# Their likelihood falls only exponentially as eta grows, and the log link stretches that long tail.
_OF_FEW_AMOUNTS = 3.0

# Of how far the shapes move the coefficients. A very skewed one has its rows integrated, so its
# error stops growing with the move.
_OF_COEFFICIENTS = 0.14
_MOST_FOR_COEFFICIENTS = 0.025

# Of what pairs of rows could do to a coefficient. That is the first term of a series, so more than
# it may be missing. Less is missing where that term was applied.
_OF_PAIRS = 2.5
_OF_APPLIED_PAIRS = 0.8

_UNSETTLED = 0.007  # the sweeps stop short of their fixed point, even where nothing is corrected


def _share_of_groups(model: Glmm, factor: int) -> float:
    counts = [max(len(groups), _FEWEST_GROUPS) for groups in model.data.factors]
    share = max(_OF_GROUPS, _OF_FEW_GROUPS / math.sqrt(max(counts)))
    if model.likelihood.link == LOG and not model.likelihood.counts:
        return max(share, _OF_FEW_AMOUNTS / counts[factor])
    return share


def error_left(
    model: Glmm,
    theta_move: float,
    value_moves: Sequence[float],
    pair_moves: Floats,
    applied: Floats,
) -> float:
    """From how far the corrections moved the hyperparameters, and each group value and then the coefficients.

    `pair_moves` has what pairs of rows could do to each coefficient, of which a share was `applied`.
    """
    by_group_value = [
        _share_of_groups(model, value.factor) * move
        for value, move in zip(model.group_values, value_moves, strict=False)
    ]
    coefficients_move = max(value_moves[len(by_group_value) :], default=0)
    return math.hypot(
        _OF_EVIDENCE * theta_move,
        max(by_group_value, default=0),
        min(_OF_COEFFICIENTS * coefficients_move, _MOST_FOR_COEFFICIENTS),
        np.max(pair_moves * (applied * _OF_APPLIED_PAIRS + (1 - applied) * _OF_PAIRS), initial=0),
        _UNSETTLED,
    )
