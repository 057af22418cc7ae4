"""Which moments a mean such as exp(eta + sigma^2 / 2) has, in practice.

Strictly it has none, since it outgrows the tail of any usual prior on a scale. But with enough data
a deep valley parts the bulk from that tail, and the bulk's moments are then reported.
"""

import math
from collections.abc import Sequence

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.numerics.arrays import Floats, sum_by

STRETCHES = np.geomspace(1, 1e3, 80)  # of a scale
_VALLEY = 8.0  # the fall in the log posterior that parts the bulk from the tail


def order_in_bulk(logs: Floats, freedom: float) -> float:
    """The highest order r for which value^r times the posterior still has such a valley.

    The value has these `logs` at the STRETCHES of a scale that has so many degrees of freedom.
    """
    spare_depth = freedom * (np.log(STRETCHES) + (STRETCHES**-2 - 1) / 2) - _VALLEY
    return max(0.0, float((spare_depth[1:] / np.maximum(logs[1:] - logs[0], 1e-9)).max()))


def mean_bound(
    data: Reduced, values: Sequence[float], known: Sequence[bool], varying: Sequence[int]
) -> float:
    """The order below which any mean has moments, at these values of the family's own parameters."""
    likelihood = data.likelihood
    observed = data.count if data.censored is None else data.count * (data.censored == 0)
    groups = (np.count_nonzero(sum_by(data.linear.codes[f], observed)) for f in varying)
    freedom = float(observed.sum() - 1 - max(groups, default=0) / 2)
    bound = math.inf
    for i, own in enumerate(likelihood.own):
        if own.kind in ("spread", "shape") and not known[i]:
            moved = np.outer(values, np.ones(len(STRETCHES)))
            moved[i] *= STRETCHES if own.kind == "spread" else 1 / STRETCHES
            logs = likelihood.working_mean(np.ones(1), 0 * STRETCHES, *moved)
            if logs[-1] > logs[0]:
                bound = min(bound, order_in_bulk(logs, freedom))
    return bound


@np.errstate(all="ignore")
def group_bounds(
    data: Reduced, factor: int, eta: Floats, own: Sequence[float], sd: float
) -> Floats:
    """(J,): the same for each group's mean, whose rows may hardly bound it from above.

    All of them may be zeros that say nothing of the rate, or lives that have not ended.
    """
    codes = data.linear.codes[factor]
    own_values = list(np.reshape(own, (-1, 1)))
    # Where a group's likelihood falls as exp(-order * eta), its mean has moments below that order.
    near = sum_by(codes, data.outcomes.log_density(eta + 15, own_values))
    far = sum_by(codes, data.outcomes.log_density(eta + 30, own_values))
    by_rows = np.where(far < -600, np.inf, (near - far) / 15)
    # The population gives the moment of order r the factor exp(r^2 sd^2 / 2), hence the root.
    freedom = (by_rows > 1).sum() - 1
    by_population = order_in_bulk((sd * STRETCHES) ** 2 / 2, freedom) ** 0.5
    return np.asarray(np.maximum(by_rows, by_population))
