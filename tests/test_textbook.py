"""Published and textbook figures, through the public API."""

import numpy as np
import pytest
from helpers import by, example, noted

import partialpool as pp

CELLS = "fade ~ (1 | cell)"
RAT_PRIORS = {"Intercept": "logistic(0, 1)", "dispersion": "flat"}
RATS = "tumours | trials(rats) ~ (1 | experiment)"


def close(found, printed, digits):
    """Within the rounding of the printed figures, and of the example's data."""
    np.testing.assert_allclose(found, printed, atol=0.6 * 10.0**-digits, rtol=0)


def test_eight_cells_with_a_known_population():
    data = example("eight_cells")
    fit = pp.fit(CELLS, data, priors={"Intercept": 2, "sd": 0.3, "sigma": 0.6})
    table = fit.groups()
    close(table["unpooled"], [1.615, 1.394, 1.692, 1.740, 2.006, 2.037, 2.668, 2.347], 3)
    close(table["shrinkage"], [0.80, 0.67, 0.57, 0.44, 0.33, 0.25, 0.17, 0.09], 2)
    close(table["mean"], [1.923, 1.798, 1.868, 1.856, 2.004, 2.028, 2.556, 2.316], 3)
    truth = data.unique("cell", maintain_order=True)["true_fade"]
    errors = [fit.groups(pooling=p)["mean"] - truth for p in ("none", "complete", "partial")]
    close([np.sqrt((error**2).mean()) for error in errors], [0.344, 0.229, 0.172], 3)


def test_eight_cells_with_an_unknown_population():
    priors = {"sd": "half_normal(1)", "sigma": 0.6}
    fit = pp.fit(CELLS, example("eight_cells"), priors=priors, tolerance=0.001)
    tau = by(fit.population(0.9), "parameter")["sd(Intercept|cell)"]
    close([tau["mean"], tau["lower"], tau["upper"]], [0.419, 0.189, 0.759], 3)
    close(fit.groups()["mean"][[0, 3, 7]], [1.919, 1.856, 2.328], 3)
    close(fit.groups()["sd"][[0, 3, 7]], [0.370, 0.236, 0.093], 3)


def test_complete_pooling_is_too_sure_of_the_mean():
    fit = pp.fit(CELLS, example("eight_cells"), priors={"sigma": 0.6})
    complete = by(fit.population(pooling="complete"), "parameter")["Intercept"]
    assert complete["sd"] == pytest.approx(0.6 / np.sqrt(91))
    assert complete["sd"] < by(fit.population(), "parameter")["Intercept"]["sd"] / 2


def test_rat_tumours():
    data = example("rat_tumours")
    fit = pp.fit(RATS, data, family="beta-binomial", priors=RAT_PRIORS, tolerance=0.001)
    close(fit.groups()["mean"][[0, 70]], [0.0636, 0.2109], 4)
    unpooled = fit.groups(pooling="none")["mean"]
    np.testing.assert_allclose(unpooled, (data["tumours"] + 1) / (data["rats"] + 2))
    assert by(fit.population(), "parameter")["alpha"]["mean"] == np.inf


def test_the_peak_of_the_rats_density():
    fit = pp.fit(RATS, example("rat_tumours"), family="beta-binomial", priors=RAT_PRIORS)
    draws = fit.draws(400_000, groups=False, seed=0)
    # A polynomial through the log histogram of the logs, over the Jacobian alpha * beta.
    a, b = np.log(draws["alpha"].to_numpy()), np.log(draws["beta"].to_numpy())
    counts, u, v = np.histogram2d(a, b - a, 30, [[0.1, 1.3], [1.55, 2.05]])
    u, v = np.meshgrid((u[1:] + u[:-1]) / 2, (v[1:] + v[:-1]) / 2, indexing="ij")
    basis = np.polynomial.polynomial.polyvander2d(u.ravel(), v.ravel() - 1.8, [3, 3])
    weights = np.sqrt(counts.ravel())
    heights = np.log(counts.ravel() + 0.5) - (2 * u + v).ravel()
    fitted = np.linalg.lstsq(basis * weights[:, None], heights * weights)[0].reshape(4, 4)
    u, v = np.meshgrid(np.linspace(0.3, 1, 500), np.linspace(1.65, 1.95, 500))
    peak = np.polynomial.polynomial.polyval2d(u, v - 1.8, fitted).argmax()
    np.testing.assert_allclose(
        np.exp([u.flat[peak], u.flat[peak] + v.flat[peak]]), [1.82, 10.84], 0.02
    )


def test_james_stein():
    data = example("batting")
    average = data["hits"] / data["at_bats"]
    data = data.with_columns(average=average, v=average.mean() * (1 - average.mean()) / 45)
    fit = pp.fit("average | var(v) ~ (1 | player)", data, method="james-stein")
    close(1 - fit.groups()["shrinkage"], 0.212, 3)
    raw, shrunk = (
        ((x - data["rest_of_season"]) ** 2).sum() for x in (average, fit.groups()["mean"])
    )
    close(raw / shrunk, 3.5, 1)
    assert noted(fit, "too narrow")


def test_james_stein_needs_equal_errors():
    with pytest.raises(pp.InputError, match="same error"):
        pp.fit("effect | se(se) ~ (1 | school)", example("eight_schools"), method="james-stein")


@pytest.mark.parametrize("method", ["ml", "reml"])
def test_the_schools_sd_collapses(method):
    fit = pp.fit("effect | se(se) ~ (1 | school)", example("eight_schools"), method=method)
    assert fit.population()["median"][1] == 0
    assert noted(fit, "collapsed to zero")
    assert fit.log_evidence is None
