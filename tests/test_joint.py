"""The joint density: its gradient, and its agreement with the exact path."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, noted
from scipy import stats

import partialpool as pp

rng = np.random.default_rng(0)
g = np.repeat(np.arange(8), [2, 3, 4, 5, 6, 7, 8, 13])
x, n = rng.normal(1, 1, 48), rng.integers(5, 30, 48)
effect = rng.normal(size=8)[g]
DATA = pl.DataFrame(
    {
        **{
            "g": g,
            "h": np.arange(48) % 5,
            "x": x,
            "v": rng.normal(size=48),
            "u": np.sin(g),
            "n": n,
        },
        "y": 2 + effect + x * (1 + rng.normal(0, 0.5, 8)[g]) + rng.normal(size=48),
        "k": rng.binomial(n, 1 / (1 + np.exp(1 - 0.7 * effect))),
    }
)
TIGHT = {"sd": "half_normal(1)"}
COLLAPSIBLE = [
    ("y | se(1 + u * u) ~ u + (1 | g)", {"priors": {"sd": stats.gamma(2), "coef": "normal(0, 3)"}}),
    ("y ~ x * u + (x | g)", {}),
    ("y ~ x + (1 | g) + (1 | h)", {"priors": {"sd": "uniform(0, 4)"}}),
    ("y ~ x + (1 | g)", {"effects": "student_t(4)", "priors": TIGHT}),
    ("y ~ (1 | g)", {"noise": "per-group", "priors": TIGHT | {"sigma_spread": "half_normal(0.5)"}}),
    ("k | trials(n) ~ u + (1 | g)", {"family": "beta-binomial"}),
    ("k | exposure(n) ~ (1 | g)", {"family": "gamma-poisson"}),
    ("k | trials(n) ~ x + (1 | g)", {"priors": {"x": "student_t(4, 0, 1)"}}),
    ("k | exposure(n) ~ (1 | g)", {}),
]
OTHERS = [
    ("y ~ x + (x + v | g)", {"priors": {"cor": "lkj(3)", "sd(v|g)": 0.3}}),
    ("y ~ x + (x + v | g)", {"priors": {"cor": 0.3, "x": 1}}),
    ("y ~ x + (x || g) + (1 | h)", {"effects": "student_t(3)", "noise": "per-group"}),
    ("k | trials(n) ~ x + offset(v) + (x | g) + (1 | h)", {"effects": "student_t(5)"}),
    ("k | exposure(n) ~ x + (1 | g/h)", {"priors": {"sd(Intercept|g)": 0}}),
    ("k | trials(n) ~ x", {}),
]


@pytest.mark.parametrize(("formula", "options"), COLLAPSIBLE + OTHERS)
def test_gradients(formula, options):
    rng = np.random.default_rng(1)
    degrees = rng.random(len(pp.joint_density(formula, DATA, **options).centering))
    density = pp.joint_density(formula, DATA, centering=degrees, **options)
    point = density.initial_point()
    steps = 1e-6 * np.eye(density.dimension)
    numerical = [(density(point + step)[0] - density(point - step)[0]) / 2e-6 for step in steps]
    np.testing.assert_allclose(density(point)[1], numerical, rtol=1e-5, atol=1e-5)


def test_the_centered_density_is_the_textbook_one():
    priors = {"Intercept": "normal(1, 3)", "sd": "half_cauchy(2)", "sigma": 1.5}
    density = pp.joint_density("y ~ (1 | g)", DATA, priors=priors, parameterization="centered")
    points = [density.initial_point(seed) for seed in range(4)]
    expected = []
    for mu, tau, _, *theta in density.table(points).rows():
        prior = stats.norm(1, 3).logpdf(mu) + stats.halfcauchy(0, 2).logpdf(tau) + np.log(tau)
        rows = stats.norm(np.array(theta)[g], 1.5).logpdf(DATA["y"]).sum()
        expected.append(prior + stats.norm(mu, tau).logpdf(theta).sum() + rows)
    differences = [density(point)[0] for point in points] - np.array(expected)
    assert np.ptp(differences) < 1e-6  # the coordinates' units add a constant


@pytest.mark.filterwarnings("ignore:DIVERGENCES")
@pytest.mark.parametrize(("formula", "options"), COLLAPSIBLE)
def test_nuts_agrees_with_the_exact_path(formula, options):
    sampled = pp.fit(formula, DATA, method="nuts", tolerance=0.12, **options)
    exact = pp.fit(formula, DATA, tolerance=0.05, **options)
    within = 4 * sampled.accuracy.error + exact.accuracy.error
    assert sampled.accuracy.rhat < 1.01
    assert_same(sampled.groups(), exact.groups(), within)
    rows = ~pl.col("parameter").is_in(["alpha", "beta"])
    assert_same(sampled.population().filter(rows), exact.population().filter(rows), within)
    assert sampled.draws(5, seed=0).columns == exact.draws(5, seed=0).columns


@pytest.mark.filterwarnings("ignore:DIVERGENCES")  # five groups make a hard funnel
def test_the_default_method_hands_over_and_says_so(capsys):
    formula, options = (
        "k | trials(n) ~ x + (1 | g) + (1 | h)",
        {"tolerance": 0.3, "effects": "student_t(5)", "priors": {"sd": "half_normal(0.5)"}},
    )
    fit = pp.fit(formula, DATA, **options)
    assert fit.accuracy.method == "nuts"
    assert noted(fit, "NUTS", "Student-t effects come in several terms")
    assert "sampling by NUTS" in capsys.readouterr().err
    assert "R-hat" in str(fit)
    assert fit.draws(9, seed=0).equals(pp.fit(formula, DATA, **options).draws(9, seed=0))
    assert fit.groups(pooling="none")["factor"].equals(fit.groups(pooling="complete")["factor"])
    with pytest.raises(pp.InputError, match="default method"):
        pp.fit(formula, DATA, method="ml", **options)


@pytest.mark.filterwarnings("ignore:DIVERGENCES")
def test_a_new_group_keeps_its_correlation_under_nuts():
    """Far from x = 0, a line's intercept and slope nearly cancel."""
    formula, far = "y ~ x + (x | g)", DATA.with_columns(pl.col("x") + 10)
    sampled, exact = (
        pp.fit(formula, far, method=method, tolerance=0.3).crossing("x", 5, level=0.5).row(-1)[1:4]
        for method in ("nuts", "bayes")
    )
    assert sampled == pytest.approx(exact, abs=0.15 * (exact[2] - exact[0]))


def test_failed_importance_sampling_hands_over(monkeypatch):
    monkeypatch.setattr(
        "partialpool.integrate.importance.sampling._cloud_error", lambda *_: (0.9, 0.3)
    )
    monkeypatch.setattr("partialpool.integrate.importance.sampling._MAX_POINTS", 20_000)
    fit = pp.fit("y ~ x + (x || g)", DATA, tolerance=0.15, priors=TIGHT)
    assert noted(fit, "NUTS", "importance sampling")


def test_without_nutpie_the_message_has_the_install_command(monkeypatch):
    monkeypatch.setattr("partialpool.mcmc.samplers.has_nuts", lambda: False)
    for formula, method in [("y ~ (1 | g)", "nuts"), ("k | trials(n) ~ (x | g)", "bayes")]:
        with pytest.raises(pp.InputError, match=r'pip install "\.\[mcmc\]"'):
            pp.fit(formula, DATA, method=method, effects="student_t(5)")


@pytest.mark.filterwarnings("ignore:DIVERGENCES")
@pytest.mark.parametrize(
    ("formula", "priors"),
    [("y ~ (1 | g)", {"sd": "half_cauchy(1)"}), ("k | exposure(n) ~ (1 | g)", {})],
)
def test_draws_do_not_lend_a_new_group_the_moments_that_it_lacks(formula, priors):
    found = (
        pp.fit(formula, DATA.filter(g >= 6), priors=priors, method=method, tolerance=0.5)
        for method in ("nuts", "bayes")
    )
    sampled, exact = (fit.predict({"g": [7, 99]})["sd"].is_finite().to_list() for fit in found)
    assert sampled == exact == [True, False]


def test_the_density_is_finite_far_out_in_a_heavy_tailed_prior():
    salaries = DATA.with_columns(y=50_000 + pl.col("y"))
    options = {"family": "student-t", "priors": {"Intercept": "student_t(3, 0, 2.5)"}}
    density = pp.joint_density("y ~ (1 | g)", salaries, **options)
    assert np.isfinite(density(density.initial_point())[0])
