"""exp and log in plain arithmetic, which the compiler can vectorise where a library call can't be."""

import math

import numpy as np

from partialpool.models.compiled import kernel

_LOG_TWO = math.log(2)
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(12, -1, -1))
_LOG_SERIES = tuple(2 / n for n in range(19, 0, -2))


@kernel
def exp(x: float) -> float:
    """Saturates beyond +-700."""
    x = x if x > -700.0 else -700.0
    x = x if x < 700.0 else 700.0
    power = np.floor(x / _LOG_TWO + 0.5)
    rest, total = x - power * _LOG_TWO, 0.0
    for coefficient in _EXP_SERIES:
        total = total * rest + coefficient
    return total * np.int64((np.int64(np.int32(power)) + 1023) << 52).view(np.float64)  # type: ignore[no-any-return]


@kernel
def log(x: float) -> float:
    """For a positive, finite x."""
    bits = np.float64(x).view(np.int64)
    power = (bits - _ROOT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (power << 52)).view(np.float64)
    ratio, total = (mantissa - 1) / (mantissa + 1), 0.0
    for coefficient in _LOG_SERIES:
        total = total * (ratio * ratio) + coefficient
    return np.int32(power) * _LOG_TWO + ratio * total  # type: ignore[return-value]
