"""knee(), and the lives and backtests that curves give."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, holds, noted
from scipy import stats

import partialpool as pp

KNEE = "capacity ~ knee(cycle | cell)"
pytestmark = pytest.mark.filterwarnings("ignore::partialpool.ExtrapolationWarning")


def cells(count, seed=0):
    """Readings, of which half of the cells' stop before the knee; and the true lives."""
    rng = np.random.default_rng(seed)
    level, fade, knee = rng.normal([2, -0.2, 1200], [0.01, 0.02, 150], (count, 3)).T[..., None]
    t = np.arange(4000)
    curves = level + fade * (t / 2000) ** 0.7 - 8e-4 * 60 * np.logaddexp(0, (t - knee) / 60)
    read = rng.normal(curves[:, :2001:100], 0.004)
    cell, step = np.indices(read.shape).reshape(2, -1)
    data = pl.DataFrame({"cell": cell, "cycle": 100 * step, "capacity": read.ravel()})
    young = (pl.col("cell") < count / 2) & (pl.col("cycle") > 1000)
    return data.filter(~young), (curves < 0.8 * level).argmax(1)


@pytest.fixture(scope="module")
def fit():
    return pp.fit(KNEE, cells(60)[0])


def test_lives_beyond_a_knee_not_yet_seen(fit):
    found, truth = fit.crossing("cycle", 0.8, relative=True, level=0.9)[:-1], cells(60)[1]
    held, width = holds(found, truth), found["upper"] - found["lower"]
    assert held[:30].sum() >= 23 and held[30:].sum() >= 23  # 27 expected, give or take 1.6
    assert width[:30].median() > 10 * width[30:].median()
    assert not found["beyond_data"][30:].any()


def test_the_population_of_lives(fit):
    found, truth = fit.life("cycle", 0.8, relative=True, ages=[1400]), cells(60)[1]
    expected = [*np.quantile(truth, [0.1, 0.5]), np.mean(truth <= 1400)]
    assert holds(found, expected).all()
    assert found["upper"][1] - found["lower"][1] < 0.15 * expected[1]


def test_any_unit_and_either_direction(fit):
    data = cells(60)[0].with_columns(pl.col("cycle") * 3600, 5000 - 1000 * pl.col("capacity"))
    data = data.with_columns(capacity=data["literal"])
    new = pl.DataFrame({"cell": [0, 40, 99], "cycle": 1500})
    rising = pp.fit(KNEE, data).predict(new.with_columns(pl.col("cycle") * 3600))
    back = {"mean": "mean", "median": "median", "lower": "upper", "upper": "lower"}
    rising = rising.with_columns(
        pl.col("sd") / 1000, **{a: (5000 - pl.col(b)) / 1000 for a, b in back.items()}
    )
    assert_same(rising, fit.predict(new), within=0.15)


def test_without_a_knee_in_sight_the_interval_is_wide():
    data, truth = cells(8)
    fit = pp.fit(KNEE, data.filter(pl.col("cycle") <= 600), tolerance=0.2)
    assert noted(fit, "knee")
    with pytest.warns(pp.ExtrapolationWarning):
        found = fit.crossing("cycle", 0.8, relative=True)[:-1]
    assert all(found["beyond_data"]) and all(found["upper"] > 2 * found["lower"])
    assert holds(found, truth).all()


def test_lives_of_straight_lines_in_closed_form():
    """With known hyperparameters, a life is 10 / slope, and slopes are normal."""
    rng = np.random.default_rng(0)
    g, t = np.indices((10, 5)).reshape(2, -1)
    data = {"g": g, "t": t, "y": rng.normal(2, 0.3, 10)[g] * t + rng.normal(size=50)}
    priors = {"t": "normal(2, 0.2)", "sd": 0.3, "sigma": 1.0}
    fit = pp.fit("y ~ 0 + t + (0 + t | g)", data, priors=priors)
    slope = fit.population().row(0, named=True)
    ends = np.array([slope["upper"], slope["median"], slope["lower"]])
    found = (
        fit.life("t", 10, shares=[0.1], ages=[4.5]).select("lower", "median", "upper").to_numpy()
    )
    assert found[0] == pytest.approx(10 / (ends + 0.3 * stats.norm.ppf(0.9)), rel=0.01)
    assert found[1] == pytest.approx(stats.norm.cdf(ends[::-1], 10 / 4.5, 0.3), abs=0.02)


def test_an_age_far_beyond_the_data_needs_no_horizon():
    rng = np.random.default_rng(0)
    g, t = np.indices((10, 5)).reshape(2, -1)
    data = {"g": g, "t": t, "y": rng.normal(2, 0.3, 10)[g] * t + rng.normal(size=50)}
    fit = pp.fit("y ~ 0 + t + (0 + t | g)", data, priors={"t": 2, "sd": 0.3, "sigma": 1.0})
    found = fit.life("t", 200, shares=[], ages=[110])
    assert found["median"][0] == pytest.approx(stats.norm.sf(200 / 110, 2, 0.3), abs=0.01)
    with pytest.raises(pp.InputError, match="beyond the horizon"):
        fit.life("t", 200, ages=[110], horizon=100)


@pytest.mark.parametrize("family", ["weibull", "lognormal"])
def test_censored_lives(family):
    rng = np.random.default_rng(0)
    true = (
        stats.weibull_min(2.5, scale=900) if family == "weibull" else stats.lognorm(0.5, scale=900)
    )
    life = true.rvs(2000, rng)
    data = {"life": life.clip(max=800), "running": life > 800}
    found = pp.fit("life | cens(running) ~ 1", data, family=family).life(ages=[500])
    seen = stats.CensoredData.right_censored(data["life"], data["running"])
    best = true.dist(*true.dist.fit(seen, floc=0))
    expected = np.array([*best.ppf([0.1, 0.5]), best.cdf(500)])
    width = (found["upper"] - found["lower"]).to_numpy()
    assert np.all(np.abs(found["median"].to_numpy() - expected) < 0.05 * width)
    assert np.all(width < 0.3 * expected)


def test_batches_widen_the_population_of_lives():
    rng = np.random.default_rng(0)
    g = np.arange(600) % 30
    data = {"g": g, "life": np.exp(rng.normal(6, 0.4, 30)[g] + 0.3 * rng.normal(size=600))}
    fit = pp.fit("life ~ (1 | g)", data, family="lognormal", priors={"sd": 0.4, "sigma": 0.3})
    centre = fit.population().select("lower", "median", "upper").to_numpy()[0]
    found = fit.life(shares=[0.1]).select("lower", "median", "upper").to_numpy()[0]
    assert found == pytest.approx(np.exp(centre + 0.5 * stats.norm.ppf(0.1)), rel=0.02)


def test_a_backtest_scores_the_forecasts_of_a_refit():
    data, formula = cells(12)[0], "capacity ~ cycle + (cycle | cell)"
    early = pl.col("cycle") <= 0.6 * pl.col("cycle").max().over("cell")
    later = data.filter(~early)
    forecast = pp.fit(formula, data.filter(early)).predict(later, target="observation")
    later = later.with_columns(
        held=holds(forecast, later["capacity"].to_numpy()),
        miss=forecast["median"] - later["capacity"],
    )
    expected = later.group_by("cell", maintain_order=True).agg(pl.mean("held", "miss"))
    found = pp.fit(formula, data).backtest("cycle")
    assert found.table["covered"].to_list() == pytest.approx(expected["held"].to_list(), abs=0.01)
    assert found.table["bias"].to_list() == pytest.approx(expected["miss"].to_list(), abs=0.002)
    assert found.flagged and noted(found, "too high", "knee()")
    assert found.plot().axes


def test_a_sound_model_passes_its_backtest():
    fit = pp.fit("capacity ~ cycle + (cycle | cell)", pp.example("twelve_cells"))
    assert not fit.backtest("cycle").flagged


def test_a_plug_in_fit_has_the_bayesian_lives_and_flags_far_covariates():
    rng = np.random.default_rng(0)
    data = {"volts": np.arange(60) % 3, "life": rng.weibull(2, 60)}
    ml, bayes = (pp.fit("life ~ volts", data, family="weibull", method=m) for m in ("ml", "bayes"))
    assert ml.life().equals(bayes.life()) and not bayes.life()["beyond_data"].any()
    assert bayes.life(at={"volts": -1})["beyond_data"].all()
    with pytest.raises(pp.InputError, match="a key of at can't be 'batch'"):
        bayes.life(at={"volts": 1, "batch": 2})


def test_a_share_of_a_start_at_zero_is_refused():
    data = pp.example("twelve_cells").with_columns(pl.col("capacity") - 1001.7)
    with pytest.raises(pp.InputError, match="absolute threshold"):
        pp.fit("capacity ~ cycle + (cycle | cell)", data).crossing("cycle", 0.8, relative=True)


@pytest.mark.parametrize("family", ["weibull", "lognormal"])
@pytest.mark.parametrize("side", [1, -1])
def test_few_observed_values_leave_the_spread_as_the_likelihood_has_it(family, side):
    """Ten of 2,000, beyond a limit on either side. The reference is the profile likelihood's interval."""
    true = stats.weibull_min(1) if family == "weibull" else stats.lognorm(1)
    shares = (np.arange(10) + 0.5) / 2000
    seen, limit = (
        (true.ppf if side > 0 else true.isf)(shares),
        (true.ppf if side > 0 else true.isf)(0.005),
    )
    data = {"y": [*seen, limit], "c": [0] * 10 + [side], "w": [1] * 10 + [1990]}
    found = (
        pp.fit("y | cens(c) + weights(w) ~ 1", data, family=family)
        .population(0.9)
        .row(-1, named=True)
    )
    spreads, scales = np.geomspace(0.2, 5, 300)[:, None], np.geomspace(1e-6, 1e8, 4000)
    tried = true.dist(spreads[..., None], scale=scales[:, None])
    logs = (
        tried.logpdf(seen).sum(axis=2)
        + 1990 * (tried.logsf if side > 0 else tried.logcdf)(limit)[..., 0]
    )
    inside = spreads[logs.max(axis=1) > logs.max() - stats.chi2.ppf(0.9, 1) / 2]
    assert [found["lower"], found["upper"]] == pytest.approx([inside.min(), inside.max()], rel=0.15)


@pytest.mark.parametrize("family", ["weibull", "lognormal", "normal"])
@pytest.mark.parametrize("right", ["1", "(1 | batch)"])
def test_a_flag_for_failures_is_refused_with_the_remedy(family, right):
    batch = np.arange(60) % 4
    hours, end = 1000 * np.random.default_rng(0).weibull(2, 60), 700 + 100 * batch * (right != "1")
    data = {"hours": np.minimum(hours, end), "failed": hours <= end, "batch": batch}
    with pytest.raises(pp.InputError, match=r"cens\(1 - failed\)"):
        pp.fit(f"hours | cens(failed) ~ {right}", data, family=family)


def test_failures_found_at_one_inspection_are_no_reversed_flag():
    data = {"hours": [500] * 4 + [1000] * 16, "running": [0] * 4 + [1] * 16}
    assert pp.fit("hours | cens(running) ~ 1", data, family="weibull").accuracy.met


def test_a_unit_that_has_only_just_started_says_nothing():
    data = pl.DataFrame({"hours": [3.0, 5, 8, 9, 4, 9, 0], "running": [0, 0, 0, 1, 0, 1, 1]})
    with pytest.warns(pp.DataWarning, match="1 row censored at 0"):
        fit = pp.fit("hours | cens(running) ~ 1", data, family="weibull")
    assert fit.life().equals(
        pp.fit("hours | cens(running) ~ 1", data[:-1], family="weibull").life()
    )


@pytest.mark.parametrize("rise", [0, 10])
def test_a_backtest_scores_censored_rows_by_their_tails(rise):
    rng, (g, t) = np.random.default_rng(0), np.indices((25, 20)).reshape(2, -1)
    y = rng.normal(5 + rise * (t > 12))
    fit = pp.fit(
        "y | cens(over) ~ t + (1 | g)",
        {"g": g, "t": t, "y": y.clip(max=7.5 if rise else 5.5), "over": y > (7.5 if rise else 5.5)},
    )
    found = fit.backtest("t")
    assert bool(found.flagged) == bool(rise)
    assert found.table["covered"].mean() == pytest.approx(0.12 if rise else 0.95, abs=0.06)


@pytest.mark.parametrize("later", [0.2, 0.6])
def test_a_backtest_scores_binary_rows_by_their_chances(later):
    rng, (g, t) = np.random.default_rng(0), np.indices((40, 20)).reshape(2, -1)
    y = rng.random(800) < np.where(t > 11, later, 0.2)
    found = pp.fit("y ~ t + (1 | g)", {"g": g, "t": t, "y": y}, family="binomial").backtest("t")
    assert noted(found, "too low") == (later > 0.2)
    assert found.table["covered"].mean() < 0.97
