"""exp and log for compiled loops. A loop that calls the C library's can't be vectorised, and takes four times as long."""

import math

import numpy as np

from partialpool.numerics.compiled import exact_helper

_LOG_TWO = math.log(2)
_FRACTION_BITS, _EXPONENT_BIAS = 52, 1023  # of a 64-bit float
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # adding it leaves a number's nearest integer in the low bits
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
# The highest power comes first. The second series is that of 2 artanh(r) / r, in r^2.
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(11, -1, -1))
_LOG_SERIES = tuple(2 / n for n in range(15, 0, -2))


@exact_helper
def exp(x: float) -> float:
    """As 2^n exp(rest). It saturates beyond +-700."""
    x = min(max(x, -700.0), 700.0)
    rounded = x * (1 / _LOG_TWO) + _ROUNDER
    rest = x - (rounded - _ROUNDER) * _LOG_TWO
    series = 0.0
    for coefficient in _EXP_SERIES:
        series = series * rest + coefficient
    bits = (np.float64(rounded).view(np.int64) + _EXPONENT_BIAS) << _FRACTION_BITS
    return series * np.int64(bits).view(np.float64)


@exact_helper
def log(x: float) -> float:
    """As n log 2 + log(rest), for a positive and finite x."""
    bits = np.float64(x).view(np.int64)
    power = (bits - _ROOT_HALF_BITS) >> _FRACTION_BITS
    rest = np.int64(bits - (power << _FRACTION_BITS)).view(np.float64)
    ratio = (rest - 1) / (rest + 1)
    series = 0.0
    for coefficient in _LOG_SERIES:
        series = series * (ratio * ratio) + coefficient
    return power * _LOG_TWO + ratio * series
