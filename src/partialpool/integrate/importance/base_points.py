"""The points that a proposal maps: scrambled Sobol points, mostly normal and partly very wide.

The wide ones keep the weights bounded where the map has missed a tail.
"""

import math
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from scipy.special import gammaincinv, ndtri

from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.special import LOG_ROOT_TWO_PI

Base: TypeAlias = tuple[Floats, Floats]  # points (d, K), and their log density (K,)

NORMAL_PER_WIDE = 4
_WIDTH = 1.1  # of the wide points, which are Student-t with four degrees of freedom
_BITS = 30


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


def _mixed(normal: Floats, wide: Floats, chi_squares: Floats) -> Base:
    """From standard normals (d, copies, n) and (d, copies, n / 4), and chi-square(4) values."""
    d = len(normal)
    thickened = _onset(d) * np.sinh(normal / _onset(d))
    student = wide * (2 * _WIDTH / np.sqrt(chi_squares))
    x = np.concatenate([thickened, student], axis=2).reshape(d, -1)
    return x, log_base(x)


@lru_cache(maxsize=8)
def _sobol(d: int, seed: int, power: int) -> Ints:
    from scipy.stats import qmc  # slow to import, and small fits never get here

    points = qmc.Sobol(d, bits=_BITS, rng=seed).random_base2(power)
    return np.ascontiguousarray((points.T * 2**_BITS).astype(np.uint32))


def _uniform(d: int, seed: int, stream: int, start: int, stop: int, copies: int) -> Floats:
    """(d, copies, n): part of a Sobol sequence under independent digital shifts."""
    sequence = _sobol(d, seed, max(12, (stop - 1).bit_length()))[:, None, start:stop]
    shifts = np.random.default_rng([seed, stream]).integers(2**_BITS, size=(d, copies, 1))
    return np.asarray(((sequence ^ shifts) + 0.5) / 2**_BITS)


def even_normals(d: int, start: int, stop: int) -> Floats:
    """(d, n): a Kronecker sequence, which stays even however it is cut."""
    primes = [n for n in range(2, 12 * d + 20) if all(n % k for k in range(2, n))]
    # The first step is the golden ratio, on which the root of 5 would depend.
    steps = np.append((math.sqrt(5) - 1) / 2, np.sqrt([n for n in primes if n != 5]))[:d]
    uniform = (0.5 + np.outer(steps, range(start, stop))) % 1
    return np.asarray(ndtri(uniform.clip(1e-4, 0.9999)))


@lru_cache(maxsize=32)
def sobol_base(d: int, seed: int, stream: int, start: int, stop: int, copies: int = 1) -> Base:
    """For each copy, the normal points from `start` to `stop`, then their share of wide ones."""
    normal = _uniform(d, seed, 2 * stream, start, stop, copies)
    wide = _uniform(
        d + 1, seed, 2 * stream + 1, start // NORMAL_PER_WIDE, stop // NORMAL_PER_WIDE, copies
    )
    return _mixed(ndtri(normal), ndtri(wide[1:]), chi_squares=2 * gammaincinv(2, wide[0]))


def random_base(d: int, count: int, rng: np.random.Generator) -> Base:
    wide_count = rng.binomial(count, 1 / (NORMAL_PER_WIDE + 1))
    normals = rng.standard_normal((d, 1, count))
    chi_squares = rng.chisquare(4, wide_count)
    return _mixed(normals[..., wide_count:], normals[..., :wide_count], chi_squares)
