"""One set of checks on every registered likelihood, with each of its links."""

from itertools import pairwise

import mpmath as mp
import numpy as np
import pytest
from references import LEVELS, NAMES, REFERENCES, distribution, likelihood_of, log_density
from scipy.integrate import quad

from partialpool.likelihoods import FAMILIES
from partialpool.likelihoods.outcomes import Outcomes

PAIRS = [(name, link.name) for name in NAMES for link in FAMILIES[name].links]


class Row:
    """A row at one eta, as we and as SciPy have it."""

    def __init__(self, name, link, eta):
        self.likelihood = ours = likelihood_of(name, link)
        self.size = 20.0 if ours.counts and ours.size_terms else 1.0
        self.eta, self.own = np.array([eta]), [np.array([v]) for v in REFERENCES[name].own]
        self.reference = distribution(name, self.size, eta, link=link)
        self.top = len(LEVELS) - 1 if ours.ordered else self.size if ours.bounded else 5000

    def outcomes(self, y, **more):
        y = np.atleast_1d(y).astype(float)
        return Outcomes(self.likelihood, y, np.full(len(y), self.size), **more)

    def log_density(self, y, **more):
        rows = self.outcomes(y, **more)
        return rows.log_density(self.eta, self.own) + rows.constants

    def ask(self, method, *first, **more):
        return getattr(self.likelihood, method)(
            *first, np.array([self.size]), self.eta, *self.own, **more
        )

    def values(self, *shares):
        return np.asarray(self.reference.ppf(np.array(shares)), float)

    def expectation(self, function, until=np.inf):
        if self.likelihood.counts:
            y = np.arange(min(self.top, until) + 1.0)
            return function(self.likelihood.scores(y)) @ np.exp(self.log_density(y))
        ends = np.minimum(self.values(0, 0.01, 0.5, 0.99, 1), until)
        return sum(
            quad(lambda y: function(y) * np.exp(self.log_density(y)[0]), a, b)[0]
            for a, b in pairwise(ends)
            if a < b
        )


@pytest.fixture(
    params=[(*pair, eta) for pair in PAIRS for eta in (-1.3, 0.5)], ids=lambda case: str(case)
)
def row(request):
    return Row(*request.param)


def test_it_sums_to_one_and_to_its_tails_and_moments(row):
    assert row.expectation(np.ones_like) == pytest.approx(1, abs=1e-6)
    mean = row.expectation(lambda y: y)
    assert row.size * row.ask("mean") == pytest.approx(mean, rel=1e-6)
    assert row.ask("variance") == pytest.approx(row.expectation(lambda y: (y - mean) ** 2), 1e-6)
    for y in row.values(0.1, 0.7):
        below = row.expectation(np.ones_like, until=y)
        assert row.ask("tail", np.array([y]), above=False) == pytest.approx(below, abs=1e-5)


def test_it_matches_scipy_into_both_tails(row):
    y = row.values(1e-9, 1e-3, 0.3, 0.8, 0.999, 1 - 1e-9)
    assert row.log_density(y) == pytest.approx(log_density(row.reference, y), rel=1e-8, abs=1e-9)
    for above, expected in (False, row.reference.cdf(y)), (True, row.reference.sf(y)):
        assert row.ask("tail", y, above=above) == pytest.approx(expected, rel=1e-4, abs=1e-13)


def test_its_samples_follow_its_density(row):
    count, points = 40_000, row.values(0.05, 0.3, 0.7, 0.95)
    size, eta = np.full(count, row.size), row.eta.repeat(count)
    y = row.likelihood.sample(np.random.default_rng(0), size, eta, *row.own)
    shares = (y[:, None] <= points).mean(axis=0)
    assert shares == pytest.approx(row.reference.cdf(points), abs=2 / count**0.5)


def test_its_derivatives(row):
    rows, step = row.outcomes(row.values(0.3, 0.5, 0.7)), 1e-3
    down, at, up = (rows.log_density(row.eta + h, row.own) for h in (-step, 0, step))
    score, information = rows.derivatives(row.eta, row.own)
    assert score == pytest.approx((up - down) / (2 * step), rel=1e-4, abs=1e-5)
    concave = (curvature := (2 * at - up - down) / step**2) > 0.3
    assert information[concave] == pytest.approx(curvature[concave], rel=1e-3)
    assert (information >= 0).all()


def test_censoring_and_weights_wrap_it(row):
    y, weights = row.values(0.4, 0.5, 0.1), np.array([2, 0.5, 3])
    reference = row.reference
    parts = np.log(reference.cdf(y[0])), log_density(reference, y[1]), np.log(reference.sf(y[2]))
    found = row.log_density(y, censored=np.array([-1.0, 0, 1]), weights=weights)
    assert found == pytest.approx(weights * parts, rel=1e-4)


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if likelihood_of(*pair).merges], ids=str)
def test_merged_rows_give_the_same_sum(pair):
    """Up to a term without eta."""
    row, eta = Row(*pair, 0.5), np.array([[-1.0], [0.2], [1.5]])
    ours, y = row.likelihood, row.values(0.1, 0.5, 0.95)
    if ours.merges == "sums":
        merged = Outcomes(ours, y.sum(keepdims=True), np.array([3 * row.size]))
    else:
        merged = row.outcomes(ours.link.value(ours.link.working(y).mean()), weights=np.array([3.0]))
    apart = row.outcomes(y).log_density(eta, row.own).sum(axis=1)
    assert np.diff(merged.log_density(eta, row.own)[:, 0]) == pytest.approx(np.diff(apart))


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_a_far_eta_gives_numbers(pair):
    row = Row(*pair, 0.5)
    rows = row.outcomes(row.values(0.1, 0.5, 0.6), censored=np.array([-1.0, 0, 1]))
    found = rows.log_density(np.array([[-250.0], [-40], [40], [250]]), row.own)
    assert np.isfinite(found).all()
    assert (found[:, [0, 2]] < 1e-12).all()  # those are chances


def exact_negative_binomial(y, n, eta, d):
    shape, mean = d**-2, n * mp.exp(eta)
    ways = mp.loggamma(y + shape) - mp.loggamma(shape) - mp.loggamma(y + 1)
    return ways + y * mp.log(mean / (mean + shape)) + shape * mp.log(shape / (mean + shape))


def exact_overdispersed_binomial(y, n, eta, d):
    a, b = d**-2 / (1 + mp.exp(-eta)), d**-2 / (1 + mp.exp(eta))
    return mp.log(mp.binomial(n, y) * mp.beta(a + y, b + n - y) / mp.beta(a, b))


def exact_gamma(y, n, eta, d):
    rate = d**-2 / mp.exp(eta)
    return d**-2 * mp.log(rate * y) - rate * y - mp.log(y) - mp.loggamma(d**-2)


def exact_hurdle(y, n, eta, hurdle):
    mean = n * mp.exp(eta)
    return mp.log((1 - hurdle) * mean**y / mp.factorial(y) / mp.expm1(mean))


def exact_ordinal(y, n, eta, *thresholds):
    low, high = (1 / (1 + mp.exp(eta - thresholds[int(y) + i])) for i in (-1, 0))
    return mp.log(high - low)


@pytest.mark.parametrize(
    ("name", "exact", "arguments"),
    [
        ("negative-binomial", exact_negative_binomial, (7, 1, 2, 1e-7)),
        ("negative-binomial", exact_negative_binomial, (1e12, 1e3, 20, 0.3)),
        ("negative-binomial", exact_negative_binomial, (3, 1, -60, 30)),
        ("overdispersed-binomial", exact_overdispersed_binomial, (7, 20, 0.3, 1e-7)),
        ("overdispersed-binomial", exact_overdispersed_binomial, (3e8, 1e9, -1, 0.2)),
        ("overdispersed-binomial", exact_overdispersed_binomial, (2, 20, 45, 0.3)),
        ("gamma", exact_gamma, (1.00001, 1, 0, 1e-5)),
        ("gamma", exact_gamma, (1e-200, 1, 3, 8)),
        ("hurdle-poisson", exact_hurdle, (2, 1, -50, 0.3)),
        ("ordinal", exact_ordinal, (1, 1, -80, -1, -1 + 1e-7, 2)),
        ("ordinal", exact_ordinal, (2, 1, 80, -1, 0, 2)),
    ],
)
def test_where_plain_formulas_cancel(name, exact, arguments):
    y, size, eta, *own = (np.array([float(value)]) for value in arguments)
    rows = Outcomes(likelihood_of(name), y, size)
    with mp.workdps(80):
        expected = float(exact(*map(mp.mpf, arguments)))
    assert rows.log_density(eta, own) + rows.constants == pytest.approx(expected, abs=1e-5)
