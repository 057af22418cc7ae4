"""The latent engine's stated error against its true one. latent_error.py measures it at length."""

from functools import partial
from itertools import product

import latent_error
import numpy as np
import polars as pl
import pytest
from scipy import optimize, stats
from scipy.interpolate import CubicSpline
from scipy.special import expit, softmax

from partialpool.engines.latent import error
from partialpool.engines.latent.engine import Latent
from partialpool.inference.probes import misses
from partialpool.inference.tables import population_summary
from partialpool.integrate.target import CHECKED

QUICK = (4, 4)  # replicates of the reference


def assert_holds(errors):
    """In 19 of 20; and it is no empty bound, for in half of the problems it is within a factor of 3."""
    true, stated, certain = np.transpose(errors)
    assert (certain > stated).sum() <= stats.binom.isf(0.025, len(true), 0.05)
    assert (stated > 3 * true).sum() <= stats.binom.isf(0.025, len(true), 0.5)


def test_the_stated_error_holds_with_free_sds_in_all_families_and_layouts():
    assert_holds([latent_error.small_errors(seed, QUICK) for seed in range(2000, 2014)])


def test_the_stated_error_holds_on_hard_problems():
    """The SD is known here, which keeps the exact rule quick."""
    errors = [latent_error.hard_errors(seed, known=True) for seed in range(18)]
    assert_holds(errors)
    assert np.median([each.stated / each.true for each in errors]) < 3


def small(seed):
    return partial(latent_error.small_errors, seed, QUICK)


def hard(seed):
    return partial(latent_error.hard_errors, seed, known=True, tolerance=0.003)


@pytest.mark.parametrize(
    ("constant", "without", "errors_of"),
    [
        ("_OF_GROUPS", 0, hard(2)),  # 200 groups with a large SD
        ("_OF_FEW_GROUPS", 0, small(29)),  # eleven probit rows, with crossed factors
        (
            "_OF_FEW_AMOUNTS",
            0,
            partial(latent_error.small_errors, 1083),
        ),  # censored lives in 7 groups
        ("_OF_COEFFICIENTS", 0, hard(33)),  # separation
        ("_OF_PAIRS", error._OF_APPLIED_PAIRS, hard(109)),  # rare events
        ("_OF_APPLIED_PAIRS", 0, hard(1)),
        ("_UNSETTLED", 0, hard(108)),
    ],
)
def test_each_share_is_needed(constant, without, errors_of, monkeypatch):
    """On a problem that the share was tuned on."""
    errors = errors_of()
    assert errors.certain < errors.stated
    monkeypatch.setattr(error, constant, without)
    errors = errors_of()
    assert errors.certain > errors.stated


def test_a_separated_coefficient_does_not_inflate_the_stated_error(monkeypatch):
    errors = hard(3)()
    assert errors.true < errors.stated < 3 * errors.true
    monkeypatch.setattr(error, "_MOST_FOR_COEFFICIENTS", np.inf)
    assert hard(3)().stated > 10 * errors.true


@pytest.mark.parametrize("seed", [3024, 3066])
def test_the_upper_end_of_an_sd_near_zero_lies_beyond_the_first_fitted_points(seed):
    errors = small(seed)()
    assert errors.certain < errors.stated < 0.05


def test_a_point_that_the_posterior_rules_out_does_not_decide_a_rates_mean():
    errors = small(3019)()
    assert errors.certain < errors.stated


def triples_by_quadrature(y, x):
    """(7, 3): the intercept, slope and SD of groups of binary rows y (groups, 3), under flat priors."""
    patterns = np.array(list(product([0, 1], repeat=3)))
    counts = np.bincount(y @ [4, 2, 1], minlength=8)
    z, weights = np.polynomial.hermite_e.hermegauss(30)

    def log_posterior(theta):
        intercept, slope, sd = np.asarray(theta)[..., None, None]
        eta = intercept + slope * x + sd * z[:, None]
        chances = np.exp(eta @ patterns.T) / (1 + np.exp(eta)).prod(axis=-1, keepdims=True)
        return np.log(weights @ chances / weights.sum()) @ counts

    mode = optimize.minimize(lambda theta: -log_posterior(theta), [0, 0, 1], method="Nelder-Mead").x
    axes = mode[:, None] + np.outer([0.25, 0.16, 0.28], np.linspace(-1, 1, 31))
    masses = softmax(log_posterior(np.meshgrid(*axes, indexing="ij")))
    summaries = []
    for a, axis in enumerate(axes):
        marginal = np.moveaxis(masses, a, 0).sum(axis=(1, 2))
        assert marginal[[0, -1]].max() < 1e-5  # the grid is wide enough
        fine = np.linspace(axis[0], axis[-1], 4001)
        shares = softmax(CubicSpline(axis, np.log(marginal))(fine))
        mean = shares @ fine
        quantiles = np.interp(CHECKED, shares.cumsum() - shares / 2, fine)
        summaries.append([mean, np.sqrt(shares @ (fine - mean) ** 2), *quantiles])
    return np.transpose(summaries)


def test_thousands_of_small_groups_need_the_share_of_the_evidence(monkeypatch):
    rng, groups, x = np.random.default_rng(0), 5000, np.arange(3.0)
    y = rng.binomial(1, expit(rng.normal(-1, 1.5, (groups, 1)) + 0.3 * x))
    data = pl.DataFrame({"y": y.ravel(), "x": np.tile(x, groups), "g": np.arange(groups).repeat(3)})
    expected = triples_by_quadrature(y, x)

    def true_over_stated():
        options = {"family": "binomial", "priors": {"coef": "flat", "sd": "flat"}}
        posterior = latent_error.result(Latent, "y ~ x + (1 | g)", data, **options).posterior
        true = misses(population_summary(posterior, CHECKED), expected).max()
        return true / posterior.accuracy.error

    assert 1 / 3 < true_over_stated() < 1
    monkeypatch.setattr(error, "_OF_EVIDENCE", 0)
    assert true_over_stated() > 1
