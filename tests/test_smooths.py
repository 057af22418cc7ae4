"""s(x) against a dense spline, against mgcv, and by the coverage of simulated curves."""

import numpy as np
import polars as pl
import pytest
from dense import Truth
from helpers import assert_same, holds
from kriging import Kriging, prediction_error, same, spline_covariance

import partialpool as pp


def test_against_a_dense_spline():
    rng = np.random.default_rng(0)
    x, g = np.r_[rng.gamma(3, size=30), -1, 1, 3, 5, 12], np.arange(35) % 4
    y = np.sin(x) + rng.normal(size=4)[g] + 0.3 * rng.normal(size=35)
    data, bends = pl.DataFrame({"x": x, "g": g, "y": y}), spline_covariance(x, 30, 7)

    def kernel(h):
        line = 9 + np.outer(x, x)
        return line + h["sd(s(x))"] ** 2 * bends + h["sd(Intercept|g)"] ** 2 * same(g)

    priors = dict.fromkeys(["sd(s(x))", "sd(Intercept|g)", "sigma"], "half_normal(2)")
    line = {"Intercept": "normal(0, 3)", "x": "normal(0, 1)"}
    fit = pp.fit("y ~ x + s(x, k = 7) + (1 | g)", data[:30], priors=priors | line)
    truth = Truth(Kriging(y[:30], kernel, 5), priors)
    assert fit.log_evidence == pytest.approx(truth.log_evidence, abs=fit.accuracy.tolerance)
    error, where = prediction_error(fit, data[30:], truth)
    assert error <= fit.accuracy.tolerance, where


def wave():
    rng = np.random.default_rng(0)
    x, g = rng.uniform(0, 1, 400), np.arange(400) % 20
    eta = np.sin(7 * x) + x + 0.4 * rng.normal(size=20)[g]
    normal, poisson = eta + 0.5 * rng.normal(size=400), rng.poisson(np.exp(1 + eta))
    binomial = rng.binomial(10, 1 / (1 + np.exp(-eta)))
    return pl.DataFrame(
        {"x": x, "g": g, "normal": normal, "poisson": poisson, "binomial": binomial}
    )


# mgcv 1.9-4: gam(y ~ s(x, bs = "cr") + s(g, bs = "re"), method = "REML"), and then
# predict(type = "response", se.fit = TRUE, unconditional = TRUE) for the first group.
MGCV = {
    "normal": ([0.447, 1.1199, 0.116, -0.3096, 1.2857], [0.1266, 0.1332, 0.1259, 0.1286, 0.1276]),
    "poisson": ([4.2039, 8.4889, 2.6041, 1.9729, 9.3875], [0.5134, 1.0103, 0.3467, 0.2698, 1.0753]),
    "binomial": ([0.5965, 0.7488, 0.5143, 0.4145, 0.7433], [0.0386, 0.0325, 0.039, 0.0387, 0.032]),
}
AT = pl.DataFrame({"x": [0.05, 0.25, 0.5, 0.7, 0.95], "g": 0, "n": 10})


@pytest.mark.parametrize("family", MGCV)
def test_against_mgcv(family):
    response = "binomial | trials(n)" if family == "binomial" else family
    fit = pp.fit(f"{response} ~ s(x) + (1 | g)", wave().with_columns(n=10), family=family)
    found, (mean, se) = fit.predict(AT), np.array(MGCV[family])
    assert np.abs((found["mean"].to_numpy() - mean) / se).max() < 0.15
    assert found["sd"].to_numpy() == pytest.approx(se, rel=0.05)


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_intervals_hold_simulated_curves(family):
    """Across the curve, as Nychka (1988) defines it, from straight to three bends."""
    rng, held = np.random.default_rng(0), []
    x = np.linspace(0, 1, 120)
    for _ in range(30):
        truth = 1.5 + rng.uniform(0, 1) * np.sin(rng.uniform(0, 10) * x + rng.uniform(0, 6))
        truth = np.exp(truth) if family == "poisson" else truth
        y = rng.poisson(truth) if family == "poisson" else rng.normal(truth, 0.4)
        found = pp.fit("y ~ s(x)", {"x": x, "y": y}, family=family).predict({"x": x}, level=0.9)
        held.append(holds(found, truth).mean())
    assert 0.86 <= np.mean(held) <= 0.98


def test_the_unit_and_origin_of_x_do_not_matter():
    moved, formula = pl.col("x") * -1e5 + 1e7, "normal ~ s(x) + (1 | g)"
    there = pp.fit(formula, wave().with_columns(moved)).predict(AT.with_columns(moved))
    assert_same(there, pp.fit(formula, wave()).predict(AT))


def test_each_level_has_its_own_curve():
    odd = pl.col("g") % 2 == 1
    data = wave().with_columns(
        f=odd, normal=pl.when(odd).then(-pl.col("normal")).otherwise("normal")
    )
    fit = pp.fit("normal ~ s(x, by = f) + (1 | g)", data)
    for level, sign in ((False, 1), (True, -1)):
        found = fit.predict(AT.with_columns(f=level, g=99))["mean"].to_numpy()
        truth = sign * (np.sin(7 * AT["x"]) + AT["x"]).to_numpy()
        assert found - found.mean() == pytest.approx(truth - truth.mean(), abs=0.2)


def test_a_bent_line_is_told_to_take_a_smooth():
    notes = pp.fit("normal ~ x + (1 | g)", wave()).check().notes
    assert any("s(x)" in note for note in notes) and not any("^2" in note for note in notes)


@pytest.mark.parametrize(
    ("term", "words"),
    [("s(x, g)", "several columns"), ("s(x, k = 2)", "k"), ("s(two)", "three or more")],
)
def test_refusals(term, words):
    with pytest.raises(pp.InputError, match=words):
        pp.fit(f"normal ~ {term}", wave().with_columns(two=pl.col("g") % 2))


def test_a_heavy_tailed_prior_beside_a_smooth():
    """Without groups the smooth keeps that prior, and gives the pooled values."""
    rng, x = np.random.default_rng(0), np.linspace(0, 6, 90)
    data, priors = (
        {"x": x, "g": np.arange(90) % 6, "y": rng.normal(np.sin(x), 0.3)},
        {"sd": "half_cauchy(5)"},
    )
    pooled = pp.fit("y ~ s(x) + (1 | g)", data, priors=priors).population(pooling="complete")
    assert_same(pooled, pp.fit("y ~ s(x)", data, priors=priors).population(), within=0.1)
    with pytest.raises(pp.InputError, match="no curve"):
        pp.fit("y | se(1 + 0 * x) ~ s(x) + (1 | g)", data, method="james-stein")
