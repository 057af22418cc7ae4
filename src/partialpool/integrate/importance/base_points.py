"""The points that a proposal maps: those of a shifted lattice, mostly normal and partly very wide.

The wide ones keep the weights bounded where the map has missed a tail.
"""

import math
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from scipy.special import gammaincinv, ndtri

from partialpool.numerics.arrays import Floats
from partialpool.numerics.special import LOG_ROOT_TWO_PI

Base: TypeAlias = tuple[Floats, Floats]  # points (d, K), and their log density (K,)

NORMAL_PER_WIDE = 4
_WIDTH = 1.1  # of the wide points, which are Student-t with four degrees of freedom

# The generating vector of a lattice sequence, from bench/lattice.py. Its first 2^m points are a
# lattice for every m, and each later run of 2^m points is that lattice, shifted.
_BITS = 21
_GENERATOR = np.array([
    1, 1482037, 1157353, 1081873, 1245809, 68809, 485929, 2087053,
    423825, 522089, 1684857, 1040765, 156509, 1656389, 2051569, 2072765,
    1481457, 17417, 659945, 1392865, 434181, 1707517, 1894881, 1315905,
    1782669, 1634257, 491125, 1401765, 1992173, 563349, 1862081, 235909,
])  # fmt: skip


def log_normal(z: Floats) -> Floats:
    return np.asarray(-0.5 * np.einsum("dk,dk->k", z, z) - len(z) * LOG_ROOT_TWO_PI)


def _onset(d: int) -> float:
    """Where the normal points' tails thicken. Each axis costs a little of the ESS."""
    return max(2.2, 1.1 * math.sqrt(d))


def log_base(x: Floats) -> Floats:
    """The log density of the mixture that `_mixed` draws from."""
    d = len(x)
    scaled = x / _onset(d)
    log_jacobian = 0.5 * np.log1p(scaled * scaled).sum(axis=0)
    normal = log_normal(_onset(d) * np.arcsinh(scaled)) - log_jacobian
    wide_constant = math.lgamma(2 + d / 2) - d * math.log(2 * _WIDTH * math.sqrt(math.pi))
    wide = wide_constant - (2 + d / 2) * np.log1p(np.einsum("dk,dk->k", x, x) / (4 * _WIDTH**2))
    return np.asarray(
        np.logaddexp(normal + math.log(NORMAL_PER_WIDE), wide) - math.log(NORMAL_PER_WIDE + 1)
    )


def _mixed(normal: Floats, wide: Floats, chi_squares: Floats) -> tuple[Floats, Floats]:
    """The two kinds of point, from standard normals (d, n) and (d, m), and m chi-square(4) values."""
    onset = _onset(len(normal))
    return onset * np.sinh(normal / onset), wide * (2 * _WIDTH / np.sqrt(chi_squares))


def _uniform(d: int, seed: int, stream: int, start: int, stop: int) -> Floats:
    """(d, n): part of the lattice sequence, under a random shift."""
    rng = np.random.default_rng([seed, stream])
    shift = rng.random((d, 1))
    # Past the generator's axes, a random lattice is nearly as good as a chosen one.
    further = 2 * rng.integers(1 << (_BITS - 1), size=d) + 1
    generator = np.append(_GENERATOR, further)[:d]
    places = np.arange(start, stop)
    reversed_bits = np.zeros_like(places)
    for bit in range(stop.bit_length()):
        reversed_bits |= (places >> bit & 1) << _BITS >> (bit + 1)
    lattice = np.outer(generator, reversed_bits) % (1 << _BITS) / (1 << _BITS)
    return np.asarray((lattice + shift) % 1)


def even_normals(d: int, start: int, stop: int) -> Floats:
    """(d, n): a Kronecker sequence, which stays even however it is cut."""
    primes = [n for n in range(2, 12 * d + 20) if all(n % k for k in range(2, n))]
    # The first step is the golden ratio, on which the root of 5 would depend.
    steps = np.append((math.sqrt(5) - 1) / 2, np.sqrt([n for n in primes if n != 5]))[:d]
    uniform = (0.5 + np.outer(steps, range(start, stop))) % 1
    return np.asarray(ndtri(uniform.clip(1e-4, 0.9999)))


@lru_cache(maxsize=32)
def lattice_base(d: int, seed: int, stream: int, start: int, stop: int) -> Base:
    """The normal points from `start` to `stop`. Each few are followed by their wide one."""
    uniform = _uniform(d, seed, 2 * stream, start, stop)
    for_wide = _uniform(
        d + 1, seed, 2 * stream + 1, start // NORMAL_PER_WIDE, stop // NORMAL_PER_WIDE
    )
    normal, wide = _mixed(ndtri(uniform), ndtri(for_wide[1:]), 2 * gammaincinv(2, for_wide[0]))
    by_wide_point = np.dstack([normal.reshape(d, -1, NORMAL_PER_WIDE), wide])
    x = by_wide_point.reshape(d, -1)
    return x, log_base(x)


def random_base(d: int, count: int, rng: np.random.Generator) -> Base:
    wide_count = rng.binomial(count, 1 / (NORMAL_PER_WIDE + 1))
    normals = rng.standard_normal((d, count))
    chi_squares = rng.chisquare(4, wide_count)
    x = np.hstack(_mixed(normals[:, wide_count:], normals[:, :wide_count], chi_squares))
    return x, log_base(x)
