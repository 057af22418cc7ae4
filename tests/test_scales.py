"""Thresholds: the scale that they are on, the way they are crossed, and where covariates are held."""

import duckdb
import numpy as np
import polars as pl
import pytest
from scipy import stats

import partialpool as pp

G, CYCLE = np.repeat(np.arange(8), 12), np.tile(np.arange(12.0) * 20, 8)
TRANSFORMS = {
    "log(y)": np.log,
    "sqrt(y)": np.sqrt,
    "log1p(y / 1000)": lambda y: np.log1p(y / 1000),
    "1000 / y": lambda y: 1000 / y,
    "-log(2000 - y)": lambda y: -np.log(2000 - y),
    "I(y^-0.5)": lambda y: y**-0.5,
}


def fading(forward, start=1000.0):
    """On the transformed scale a straight line, which reaches 80% of `start` at cycle 500."""
    first, last = forward(start), forward(0.8 * start)
    value = first + (last - first) * (CYCLE / 500 + np.random.default_rng(0).normal(0, 1e-3, 96))
    grid = np.linspace(0.7, 1.1, 100_001) * start
    order = np.argsort(forward(grid))
    return {"g": G, "cycle": CYCLE, "y": np.interp(value, forward(grid)[order], grid[order])}


@pytest.mark.parametrize("response", TRANSFORMS)
def test_thresholds_are_in_the_responses_own_unit(response):
    forward = TRANSFORMS[response]
    fit = pp.fit(f"{response} ~ cycle + (1 | g)", fading(forward))
    for threshold, options in [
        (0.8, {"relative": True}),
        (800, {"scale": "data"}),
        (800, {"scale": "data", "direction": "down"}),
        (forward(800), {"scale": "model"}),
    ]:
        np.testing.assert_allclose(fit.crossing("cycle", threshold, **options)["median"], 500, 0.01)
    row = fit.predict({"g": [0], "cycle": [500]}, scale="data").row(0, named=True)
    assert row["lower"] < row["mean"] < row["upper"]
    assert row["median"] == pytest.approx(800, rel=0.002)
    assert (fit.probability(above=990, scale="data")["probability"] > 0.99).all()
    assert (fit.probability(above=500, below=990, scale="data")["probability"] < 0.01).all()
    with pytest.raises(pp.InputError, match="scale='data'"):
        fit.crossing("cycle", 800)


def test_a_share_of_a_standardised_response_is_a_share_of_the_response():
    fit = pp.fit("scale(y) ~ cycle + (1 | g)", fading(lambda y: y))
    np.testing.assert_allclose(fit.crossing("cycle", 0.8, relative=True)["median"], 500, 0.01)


def test_a_new_observation_of_a_logged_response_is_lognormal():
    priors = {"Intercept": 1, "sd": 0, "sigma": 0.7}
    fit = pp.fit("log(y) ~ (1 | g)", {"g": [0, 1], "y": [2.0, 3.0]}, priors=priors)
    row = fit.predict({"g": [0]}, target="observation", scale="data").row(0)
    exact = stats.lognorm(0.7, scale=np.e)
    expected = [exact.mean(), exact.std(), *exact.ppf([0.025, 0.5, 0.975])]
    np.testing.assert_allclose(row[:5], expected, rtol=1e-3)
    draws = fit.predict({"g": [0]}, target="observation", scale="data", draws=2000, seed=0)["row 1"]
    assert stats.kstest(draws, exact.cdf).pvalue > 0.001


def test_a_mean_that_the_far_tail_decides_is_infinite():
    fit = pp.fit("log(y) ~ (1 | g)", {"g": [0, 0, 1, 1], "y": [2.0, 3.0, 40.0, 30.0]})
    row = fit.predict({"g": ["new"]}, scale="data").row(0, named=True)
    assert row["mean"] == np.inf
    assert 3 < row["median"] < 30


def test_a_transform_without_a_way_back_is_refused():
    fit = pp.fit("log(y / (2000 - y)) ~ cycle + (1 | g)", fading(np.log))
    with pytest.raises(pp.InputError, match="can't be turned back"):
        fit.crossing("cycle", 0.8, relative=True)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("limit", [43, 50, 61])
def test_groups_on_both_sides_cross_the_way_they_move(sign, limit):
    start = np.array([40, 42, 44, 46, 52, 54, 60, 62.0])
    weight = start[G] + 0.1 * CYCLE + np.random.default_rng(1).normal(0, 0.05, 96)
    fit = pp.fit("y ~ cycle + (1 | g)", {"g": G, "cycle": CYCLE, "y": sign * weight})
    found = fit.crossing("cycle", sign * limit)["median"][:8]
    np.testing.assert_allclose(found, np.maximum(limit - start, 0) / 0.1, atol=0.5)
    against = fit.crossing("cycle", sign * limit, direction="down" if sign > 0 else "up")
    np.testing.assert_array_equal(against["median"][:8], np.where(start < limit, 0, np.inf))


@pytest.mark.parametrize(
    "engine", [pl.DataFrame, lambda d: duckdb.from_arrow(pl.DataFrame(d).to_arrow())]
)
def test_other_covariates_are_at_each_groups_own_mean(engine):
    rng = np.random.default_rng(2)
    kelvin = 290 + 2 * G + np.tile([-1.0, 1.0], 48)
    y = 1000 - 0.4 * CYCLE + 2 * (kelvin - 298) + rng.normal(0, 0.05, 96)
    fit = pp.fit("y ~ cycle + T + (1 | g)", engine({"g": G, "cycle": CYCLE, "T": kelvin, "y": y}))
    table, own = fit.crossing("cycle", 800), np.append(290 + 2 * np.arange(8), 297)
    np.testing.assert_allclose(table["median"], 500 + 5 * (own - 298), atol=1)
    assert table["at"].to_list() == [f"T = {t}" for t in own]
