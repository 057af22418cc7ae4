"""Special functions and mixture quantiles, against mpmath and brute force."""

import mpmath
import numpy as np
import pytest
from scipy import special, stats

from partialpool.inference import mixture
from partialpool.numerics.distributions import Beta, Gamma, Normal
from partialpool.numerics.special import log_multichoose, log_rising

SHAPES = [1e-20, 1e-3, 0.5, 1, 7.3, 29.99, 30, 1e3, 1e8, 1e13, 1e15, 1e28]
LEVELS = np.array([0.025, 0.05, 0.5, 0.95, 0.975])
TOLERANCE = 8e-4  # what a fit asks of its quantiles by default


@pytest.mark.parametrize("k", [1, 2, 29, 30, 1000, 10**9, 10**13])
def test_log_rising_and_multichoose(k):
    with mpmath.workdps(80):
        rising = [mpmath.loggamma(mpmath.mpf(a) + k) - mpmath.loggamma(a) for a in SHAPES]
        ways = [float(value - mpmath.loggamma(k + 1)) for value in rising]
    a, counts = np.array(SHAPES), np.full(len(SHAPES), float(k))
    assert log_rising(a, counts) == pytest.approx(list(map(float, rising)), rel=1e-12, abs=1e-12)
    assert log_multichoose(a, counts) == pytest.approx(ways, rel=1e-12, abs=1e-12)


def brute_force(cdf, weights, low, high):
    """(P, M) by bisection; `cdf` maps (M,) to (K, M)."""
    found = []
    for p in LEVELS:
        below, above = low, high
        for _ in range(55):
            middle = (below + above) / 2
            short = weights @ cdf(middle) < p
            below, above = np.where(short, middle, below), np.where(short, above, middle)
        found.append(middle)
    return np.array(found)


def mixtures(kind, spread, sizes=(-1, 5), count=150):
    """Random mixtures whose components differ by about `spread`, and their true quantiles."""
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.full(6, 0.7))
    moves = spread * rng.normal(size=(2, 6, count)) * rng.random((2, 1, count))
    a, b = 10 ** rng.uniform(*sizes, (2, count))
    ends = np.full(count, -1e4), np.full(count, 1e4)
    if kind == "normal":
        mean, sd = moves[0], np.exp(moves[1] / 2)
        true = brute_force(lambda x: special.ndtr((x - mean) / sd), weights, *ends)
        return Normal(mean, sd**2), weights, true
    shift = np.exp(moves[0] / np.sqrt(1 + (a if kind == "gamma" else np.minimum(a, b))))
    a, b, ends = a * np.exp(moves[1]), b * np.exp(moves[1]) * shift, np.clip(ends, -600, 600)
    if kind == "gamma":
        true = brute_force(lambda x: special.gammainc(a, b * np.exp(x)), weights, *ends)
        return Gamma(a, b), weights, np.exp(true)
    true = brute_force(lambda x: special.betainc(a, b, special.expit(x)), weights, *ends)
    return Beta(a, b), weights, special.expit(true)


def error_in_sds(found, true):
    return (np.abs(found - true) / ((true[3] - true[1]) / 3.29)).max()


@pytest.mark.parametrize("spread", [0, 0.03, 0.1, 0.3, 1, 3])
@pytest.mark.parametrize("kind", ["normal", "beta", "gamma"])
def test_quantiles_of_mixtures(kind, spread):
    """Small spreads take the Cornish-Fisher shortcut, so they test its bound at each tolerance."""
    conditional, weights, true = mixtures(kind, spread)
    for tolerance in (1e-5, TOLERANCE, 0.008):
        found = mixture.summarise(conditional, weights, LEVELS, tolerance)[2:]
        assert error_in_sds(found, true) <= tolerance


@pytest.mark.parametrize("shape", [0.003, 0.05, 1, 1e4, 9e6, 2e7, 1e12])
def test_extreme_shapes(shape):
    one, other = np.ones((1, 1)), 40 * shape + 1
    for conditional, true in [
        (Gamma(shape * one, 1e-9 * one), stats.gamma(shape, scale=1e9)),
        (Beta(shape * one, other * one), stats.beta(shape, other)),
        (Beta(shape * one, shape * one), stats.beta(shape, shape)),
    ]:
        found = mixture.summarise(conditional, np.ones(1), LEVELS, TOLERANCE)[:, 0]
        assert found[:2] == pytest.approx([true.mean(), true.std()], rel=1e-9)
        assert error_in_sds(found[2:], true.ppf(LEVELS)) <= TOLERANCE


@pytest.mark.parametrize(
    ("weights", "mean", "sd"),
    [
        ([0.3, 0.7], [0, 1000], [1, 1]),
        ([0.96, 0.04], [0, 50], [1e-3, 5]),
        ([0.6, 0.4], [0, 0], [1e-9, 1]),
        ([1 - 1e-9, 1e-9], [0, 1e12], [1, 1e15]),
        ([0.7, 0.3], [1e9, 1e9 + 3], [1, 2]),
        ([1 / 6, 2 / 3, 1 / 6], [-(3**0.5), 0, 3**0.5], [0.1] * 3),  # a normal's first five moments
        ([-0.05, 0.55, 0.5], [0, -0.3, 0.4], [1, 1.1, 1.2]),
    ],
)
def test_awkward_normal_mixtures(weights, mean, sd):
    weights, mean, sd = np.array(weights), np.c_[mean].astype(float), np.c_[sd].astype(float)
    true = brute_force(
        lambda x: special.ndtr((x - mean) / sd), weights, mean[0] - 2e3, mean[0] + 2e3
    )
    found = mixture.summarise(Normal(mean, sd**2), weights, LEVELS, TOLERANCE)[2:]
    assert error_in_sds(found, true) <= TOLERANCE
