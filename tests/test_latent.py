"""The latent engine, against dense algebra, the exact rule and plain importance sampling."""

import pickle

import latent_error
import numpy as np
import polars as pl
import pytest
from helpers import SUMMARY, assert_same, by, noted
from scipy import stats
from scipy.special import expit, logsumexp

import partialpool as pp
from partialpool.data.reduce.fitted_rows import reduce
from partialpool.engines.latent.engine import Latent
from partialpool.model.build import build_model
from partialpool.request import make_request

CROSSED = "k | trials(n) ~ x + (1 | a) + (1 | b)"


def counts(seed=0, rows=240):
    rng = np.random.default_rng(seed)
    a, b, x = rng.integers(12, size=rows), rng.integers(7, size=rows), rng.normal(size=rows)
    eta = -0.5 + rng.normal(0, 0.7, 12)[a] + rng.normal(0, 0.5, 7)[b] + 0.4 * x
    n = rng.integers(1, 9, rows)
    columns = {"a": a, "b": b, "c": a // 3, "row": np.arange(rows), "x": x, "n": n}
    return pl.DataFrame(columns | {"k": rng.binomial(n, expit(eta))})


@pytest.fixture(scope="module")
def crossed():
    return pp.fit(CROSSED, counts())


@pytest.mark.parametrize("name", ["small counts", "a large SD"])
def test_the_corrections_find_the_sd(name):
    """Without them it is off by a tenth of its own SD, or more."""
    problem = latent_error.problem(6 + latent_error.KINDS.index(name))
    exact, latent = (
        latent_error.result(engine, *problem, tolerance=0.03).population(0.95, "partial")[-1]
        for engine in (latent_error.by_group, latent_error.Latent)
    )
    assert_same(latent, exact, within=0.04)


def test_crossed_factors_against_weighted_draws_of_the_prior():
    rng, size = np.random.default_rng(0), 2_000_000
    a, b, k = np.repeat([0, 1], 3), np.tile([0, 1, 2], 2), np.array([0, 2, 1, 3, 4, 2])
    mean, sds = rng.normal(size=(size, 1)), np.abs(rng.normal(0, 0.6, (2, size, 1)))
    u, v = sds[0] * rng.normal(size=(size, 2)), sds[1] * rng.normal(size=(size, 3))
    eta = mean + u[:, a] + v[:, b]
    logs = eta @ k - np.exp(eta).sum(axis=1) + (stats.poisson.logpmf(k, 1) + 1).sum()
    weights = np.exp(logs - logs.max())
    values = np.hstack([mean, *sds, np.exp(mean + u), np.exp(mean + v)])
    values = values[rng.choice(size, 200_000, p=weights / weights.sum())]
    summaries = values.mean(axis=0), values.std(axis=0), *np.quantile(values, [0.05, 0.5, 0.95], 0)
    priors = {"Intercept": "normal(0, 1)", "sd": "half_normal(0.6)"}
    fit = pp.fit("k ~ (1 | a) + (1 | b)", {"a": a, "b": b, "k": k}, family="poisson", priors=priors)
    assert fit.accuracy.method.startswith("expectation propagation")
    found = pl.concat([fit.population(0.9).select(SUMMARY), fit.groups(0.9).select(SUMMARY)])
    assert_same(found, pl.DataFrame(dict(zip(SUMMARY, summaries, strict=True))), within=0.07)
    assert fit.log_evidence == pytest.approx(logsumexp(logs) - np.log(size), abs=0.03)


def test_draws_agree_with_skewed_tables():
    data = counts().with_columns(k=pl.when(pl.col("a") == 3).then(0).otherwise(pl.col("k") // 3))
    fit = pp.fit("k | exposure(n) ~ x + (x || a) + (1 | b)", data)
    table = pl.concat([fit.population().select(SUMMARY), fit.groups().select(SUMMARY)])
    values = fit.draws(40_000, seed=0).to_numpy()
    below = [(values < table[end].to_numpy()).mean(axis=0) for end in ("lower", "median", "upper")]
    assert np.all(np.abs(np.subtract(below, [[0.025], [0.5], [0.975]])).T < [0.008, 0.025, 0.008])


def test_loo_is_the_ratio_of_two_evidences():
    data, priors = counts(), {"coef": "normal(0, 1)", "sd": "half_normal(1)"}
    fit, rest = (pp.fit(CROSSED, d, priors=priors) for d in (data, data.filter(pl.col("b") != 2)))
    expected = fit.log_evidence - rest.log_evidence
    assert fit.loo("b").table["elpd"][2] == pytest.approx(expected, abs=0.06)


def test_ml_against_the_exact_rule():
    """The second factor's SD is all but zero."""
    exact = pp.fit("k | trials(n) ~ x + (1 | a)", counts(), method="ml").population()
    latent = pp.fit(CROSSED, counts(), method="ml", priors={"sd(Intercept|b)": 1e-4}).population()
    assert latent["mean"][:3].to_list() == pytest.approx(exact["mean"].to_list(), abs=0.004)
    assert latent["sd"][:2].to_list() == pytest.approx(exact["sd"][:2].to_list(), rel=0.03)


def test_the_answers_of_a_crossed_fit(crossed, tmp_path):
    groups = crossed.groups().filter(factor="a")
    best = crossed.rank(factor="a", best="high")["group"][0]
    assert best == groups.sort("mean")["group"][-1]
    draws = crossed.draws(20_000, seed=0)
    logits = sum(
        np.log(draws[f"{name}/proportion"] / (1 - draws[f"{name}/proportion"]))
        for name in ("a/1", "b/2")
    )
    expected = expit(logits - draws["Intercept"] + draws["x"]).to_numpy()
    found = crossed.predict({"a": [1], "b": [2], "x": [1.0]}).row(0, named=True)
    assert (found["mean"], found["sd"]) == pytest.approx(
        (expected.mean(), expected.std()), rel=0.03
    )
    assert not crossed.check().flagged
    assert set(crossed.sensitivity().table["prior"]) >= {"narrower", "wider"}
    without = pp.fit("k | trials(n) ~ (1 | a) + (1 | b)", counts())
    assert pp.compare({"without": without, "with": crossed}).table["model"][0] == "with"
    crossed.report(tmp_path / "report.html")
    assert "expectation propagation" in crossed.accuracy.method
    assert f"about {crossed.accuracy.error:.2g} posterior" in (tmp_path / "report.html").read_text()


def test_a_fit_with_three_sds_can_be_pickled():
    fit = pp.fit("k | trials(n) ~ x + (x || a) + (1 | b)", counts())
    assert pickle.loads(pickle.dumps(fit)).draws(9, seed=0).equals(fit.draws(9, seed=0))


def test_a_prior_that_is_not_normal_gets_a_site():
    """One success in three trials says little, so the prior's own shape shows."""
    data = {"k": [1, 0], "n": [2, 1], "a": [0, 1], "b": [0, 1]}
    priors = {"Intercept": "logistic(0, 1)", "sd": 1e-3}
    row = by(
        pp.fit("k | trials(n) ~ (1 | a) + (1 | b)", data, priors=priors).population(), "parameter"
    )
    ends = expit([row["Intercept"]["lower"], row["Intercept"]["upper"]])
    assert stats.beta(2, 3).cdf(ends) == pytest.approx([0.025, 0.975], abs=0.003)


def test_a_level_without_events_needs_no_other_engine():
    problem = latent_error.problem(3)
    exact = latent_error.result(latent_error.by_group, *problem, tolerance=0.03)
    fit = pp.fit(*problem)
    assert fit.accuracy.method.startswith("expectation")
    assert_same(fit.population(), exact.population(0.95, "partial"), within=0.04)


def test_past_the_tolerance_one_factor_gets_the_exact_rule():
    fit = pp.fit(*latent_error.problem(8))
    assert fit.accuracy.met and not fit.accuracy.method.startswith(("expectation", "nuts"))


def test_past_the_tolerance_a_plain_install_says_so(monkeypatch):
    monkeypatch.setattr("partialpool.mcmc.samplers.has_nuts", lambda: False)
    formula, data = latent_error.problem(8)
    with pytest.warns(pp.AccuracyWarning):
        fit = pp.fit(
            f"{formula} + (1 | h)", data.with_columns(h=pl.int_range(pl.len()) % 9), tolerance=0.01
        )
    assert noted(fit, "NOT ACCURATE")


@pytest.mark.parametrize("formula", ["x + (x | a)", "x + (1 | a) + (1 | b)", "(1 | c/a)"])
def test_among_many_groups_loo_holds_the_other_sites(formula, monkeypatch):
    rng = np.random.default_rng(3)
    a, b, x = np.arange(240) // 4, rng.integers(9, size=240), rng.normal(size=240)
    y = rng.binomial(1, expit(rng.normal(0, 1.5, 60)[a] + x))
    data = {"y": y, "x": x, "a": a, "b": b, "c": a // 5}
    request = make_request(f"y ~ {formula}", family="binomial")
    engine = Latent(build_model(request, reduce(request, data)))
    factor = [len(own) for own in engine.data.factors].index(60)
    theta, groups = engine.space.values(engine.starts()), np.arange(60)
    held = engine.without(theta, factor, groups)
    assert engine.evidence_without(factor).downdate
    monkeypatch.setattr(engine.evidence_without(factor), "downdate", None)
    assert held == pytest.approx(engine.without(theta, factor, groups), abs=0.02)


def test_where_the_polynomial_fails_the_density_itself_is_sampled(monkeypatch):
    """So many trials make the logits normal, with known errors."""
    monkeypatch.setattr("partialpool.integrate.polynomial.rule._COVER", 1e6)
    monkeypatch.setattr("partialpool.integrate.polynomial.stand_in._MOST_POINTS", 20)
    rng, g, x = np.random.default_rng(0), np.arange(60) // 4, np.arange(60) % 4 - 1.5
    eta = rng.normal(0, 0.03, 15)[g] + rng.normal(0, 0.02, 15)[g] * x
    k = rng.binomial(40_000, 1 / (1 + np.exp(-eta)))
    data = {
        "g": g,
        "x": x,
        "k": k,
        "n": 0 * k + 40_000,
        "y": np.log(k / (40_000 - k)),
        "s": 0 * x + 0.01,
    }
    priors = {"coef": "normal(0, 1)", "sd": "half_normal(0.05)"}
    fit = pp.fit("k | trials(n) ~ x + (x | g)", data, priors=priors)
    assert fit.accuracy.method == "expectation propagation and importance sampling"
    exact = pp.fit("y | se(s) ~ x + (x | g)", data, priors=priors, tolerance=0.01)
    assert_same(fit.population(), exact.population(), within=0.07)
