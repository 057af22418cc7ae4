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
_OF_FEW_STRETCHED = (
    0.9  # where several factors add up in that upper end, and a log link stretches it
)
_FEWEST_GROUPS = 4  # for which these were measured

# Of how far the shapes move the coefficients. A very skewed one has its rows integrated, so its
# error stops growing with the move.
_OF_COEFFICIENTS = 0.14
_MOST_FOR_COEFFICIENTS = 0.025

# Of what pairs of rows could do to a coefficient. That is the first term of a series, so more than
# it may be missing. Applying it helps only while the evidence's correction moves the SDs slightly.
_OF_PAIRS = 2.5
_OF_APPLIED_PAIRS = 0.8
_SLIGHT_MOVE = 0.1

_UNSETTLED = 0.007  # the sweeps stop short of their fixed point, even where nothing is corrected


def error_left(
    model: Glmm, moved: float, shaped: Sequence[float], pairs: Floats, applied: Floats
) -> float:
    """The corrections `moved` the hyperparameters so far, and `shaped` each group value and then the coefficients.

    `pairs` has what pairs of rows could do to each coefficient, of which a share was `applied`.
    """
    values = len(model.group_values)
    groups_move = max(shaped[:values], default=0)
    coefficients_move = max(shaped[values:], default=0)
    groups = max([_FEWEST_GROUPS, *map(len, model.data.factors)])
    is_stretched = model.likelihood.link == LOG and len(model.data.factors) > 1
    of_few_groups = _OF_FEW_STRETCHED if is_stretched else _OF_FEW_GROUPS
    trusted = applied if moved < _SLIGHT_MOVE else 0
    return math.hypot(
        _OF_EVIDENCE * moved,
        max(_OF_GROUPS, of_few_groups / math.sqrt(groups)) * groups_move,
        min(_OF_COEFFICIENTS * coefficients_move, _MOST_FOR_COEFFICIENTS),
        np.max(pairs * (_OF_PAIRS + (_OF_APPLIED_PAIRS - _OF_PAIRS) * trusted), initial=0),
        _UNSETTLED,
    )
