"""One set of checks on every registered likelihood."""

import numpy as np
import pytest
from scipy import stats

from partialpool.likelihoods import CONJUGATE, FAMILIES

REFERENCES = {
    "normal": lambda size, mean: stats.norm(mean, size**-0.5),
    "binomial": lambda size, mean: stats.binom(size, mean),
    "poisson": lambda size, mean: stats.poisson(size * mean),
}
Y, SIZE = np.array([0.0, 1, 7, 20]), np.full(4, 20.0)
every = pytest.mark.parametrize("name", [name for name in FAMILIES if name not in CONJUGATE])


@every
@pytest.mark.parametrize("eta", [-30.0, -1.0, 0.4, 6.0])
def test_the_density_and_its_derivatives(name, eta):
    likelihood, eta = FAMILIES[name], np.full(4, eta)
    reference = REFERENCES[name](SIZE, likelihood.link.value(eta))
    expected = reference.logpmf(Y) if likelihood.counts else reference.logpdf(Y)
    below, at, above = (likelihood.log_density(Y, SIZE, eta + h) for h in (-1e-3, 0, 1e-3))
    assert at + likelihood.constant(Y, SIZE) == pytest.approx(expected, rel=1e-9, abs=1e-9)
    assert likelihood.cdf(Y, SIZE, eta) == pytest.approx(reference.cdf(Y), rel=1e-9, abs=1e-14)
    score, information = likelihood.derivatives(Y, SIZE, eta)
    assert score == pytest.approx((above - below) / 2e-3, rel=1e-5, abs=1e-6)
    assert information == pytest.approx((2 * at - above - below) / 1e-6, rel=1e-4, abs=1e-5)


@every
def test_samples_follow_the_density(name):
    likelihood, count = FAMILIES[name], 40_000
    y = likelihood.sample(np.full(count, 0.3), np.full(count, 20.0), np.random.default_rng(0))
    points = np.quantile(y, [0.05, 0.3, 0.7, 0.95])
    shares = (y[:, None] <= points).mean(axis=0)
    assert shares == pytest.approx(REFERENCES[name](20, 0.3).cdf(points), abs=2 / count**0.5)
