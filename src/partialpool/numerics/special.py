"""Special functions that stay accurate where their textbook forms cancel."""

import numpy as np
from scipy.special import gammaln

from partialpool.numerics.arrays import Floats

_STIRLING_FROM = 30.0


def stirling_remainder(x: Floats) -> Floats:
    square = 1 / (x * x)
    return np.asarray((1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / x)


def log_rising(a: Floats, k: Floats) -> Floats:
    """log Gamma(a + k) - log Gamma(a), for arrays of one shape."""
    result = k * np.log(a) + (a + k - 0.5) * np.log1p(k / a) - k
    result += stirling_remainder(a + k) - stirling_remainder(a)
    small = a < _STIRLING_FROM
    result[small] = gammaln(a[small] + k[small]) - gammaln(a[small])
    return np.asarray(result)


def log_multichoose(a: Floats, k: Floats) -> Floats:
    """log of Gamma(a + k) / (Gamma(a) k!). Rising from the larger of a and k + 1 cancels least."""
    lesser = np.where(k > 0, np.minimum(a, k + 1), 1)
    return np.asarray(log_rising(np.maximum(a, k + 1), lesser - 1) - gammaln(lesser))
