"""Special functions that stay accurate where their textbook forms cancel."""

import math

import numpy as np
from scipy.special import gammaln

from partialpool.numerics.arrays import Floats

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)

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


def log_gamma_constant(a: Floats) -> Floats:
    """a log a - a - log Gamma(a)"""
    series = 0.5 * np.log(a / (2 * np.pi)) - stirling_remainder(np.maximum(a, _STIRLING_FROM))
    return np.where(a < _STIRLING_FROM, a * np.log(a) - a - gammaln(a), series)


def log1p(x: Floats) -> Floats:
    """For x >= 0. NumPy vectorises its log on more processors than its own log1p."""
    rounded = 1 + x
    return np.log(rounded) + (x - (rounded - 1)) / rounded


def softplus(x: Floats) -> Floats:
    """log(1 + exp(x))"""
    return np.maximum(log1p(np.exp(np.minimum(x, 40))), x)


def log1m_exp(x: Floats) -> Floats:
    """log(1 - exp(x)), to an absolute error of one rounding."""
    return np.log(np.maximum(-np.expm1(x), 1e-308))
