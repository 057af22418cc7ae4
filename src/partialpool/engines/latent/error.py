"""What the corrections leave out, in posterior SDs: it is taken to be a share of what they changed.

tests/latent_error.py measures how well these shares hold, and docs/validation.md has the figures.
"""

import math
from collections.abc import Sequence

import numpy as np

from partialpool.model.glmm import Glmm
from partialpool.numerics.arrays import Floats

_OF_EVIDENCE = 0.04  # of how far the corrected evidence moves the hyperparameters
_OF_GROUPS = 0.06  # of how far the shapes move the groups' values
# Of how far they move the coefficients. A very skewed one has its rows integrated, so it gets the least.
_OF_COEFFICIENTS, _USUAL_FOR_COEFFICIENTS = (0.02, 0.14), 0.025
_OF_PAIRS, _OF_APPLIED_PAIRS = 2.5, 0.8  # of what pairs of rows could do to a coefficient
_UNSETTLED = 0.007  # what the last sweep leaves
_LARGE_SKEW = 0.6  # a move of a group's value, beyond which skew alone is corrected better
_SLIGHT_MOVE = 0.1  # of the hyperparameters


def error_left(
    model: Glmm, moved: float, shaped: Sequence[float], pairs: Floats, applied: Floats
) -> float:
    """The corrections `moved` the hyperparameters so far, and `shaped` each group value and then the coefficients.

    `pairs` has what pairs of rows could do to each coefficient, of which a share was `applied`.
    """
    values = len(model.group_values)
    of_groups, of_coefficients = max(shaped[:values], default=0), max(shaped[values:], default=0)
    # With a logit or log link, a group that is only skewed is corrected more accurately than its
    # move suggests. The evidence then changes little, which shows only where the SDs are free.
    if model.canonical and all(scale.axes for term in model.terms.groups for scale in term.scales):
        share = min(2 / 3 + moved / (3 * _SLIGHT_MOVE), 1)
        of_groups = max(min(of_groups, _LARGE_SKEW), share * of_groups)
    trusted = applied if moved < _SLIGHT_MOVE else 0  # beside the groups' own corrections
    return math.hypot(
        _OF_EVIDENCE * moved,
        _OF_GROUPS * of_groups,
        np.clip(_USUAL_FOR_COEFFICIENTS, *np.multiply(_OF_COEFFICIENTS, of_coefficients)),
        np.max(pairs * (_OF_PAIRS + (_OF_APPLIED_PAIRS - _OF_PAIRS) * trusted), initial=0),
        _UNSETTLED,
    )
