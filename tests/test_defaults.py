"""Default priors, and the point at which values are taken."""

import json

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, by, noted
from scipy import optimize
from scipy.special import expit, logit

import partialpool as pp
from partialpool.cli.main import main
from partialpool.data.reduce.fitted_rows import reduce
from partialpool.model.build import build_model
from partialpool.request import make_request

G = np.repeat(np.arange(10), 40)


def outcomes(rng, eta, family="binomial"):
    eta = eta + rng.normal(0, 0.5, 10)[G]
    return rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, expit(eta))


DETERMINED = {  # x, the intercept, the slope and the family
    "skewed": (lambda r: r.lognormal(0, 2, 400), -2, 1, "binomial"),
    "one far value": (lambda r: np.append(1e5, r.normal(size=399)), 0, 1, "binomial"),
    "a far value, no effect": (lambda r: np.append(999, r.normal(size=399)), 0, 0, "binomial"),
    "strong dose": (lambda r: r.uniform(0, 100, 400), -25, 0.5, "binomial"),
    "each group's own doses": (lambda r: r.uniform(-2, 2, 400), 0, 2, "binomial"),
    "rare flag, large effect": (lambda r: 1.0 * (np.arange(400) % 50 == 0), -4, 7, "poisson"),
    "steep rate": (lambda r: r.normal(size=400), -8, 5, "poisson"),
}


@pytest.mark.parametrize("name", DETERMINED)
def test_a_slope_that_the_data_determine_is_left_alone(name):
    make, intercept, slope, family = DETERMINED[name]
    x = make(rng := np.random.default_rng(1))
    data = {"g": G, "x": x, "y": outcomes(rng, intercept + slope * x, family)}
    sd = {"sd": 20} if name == "each group's own doses" else {}
    data["x"] = x + 4 * G * bool(sd)
    usual, flat = (
        pp.fit("y ~ x + (1 | g)", data, family=family, priors=sd | p, tolerance=0.05).population()[
            1
        ]
        for p in ({}, {"x": "flat"})
    )
    assert_same(usual, flat, within=0.25)


def test_a_rare_dose_without_events_gets_no_sign():
    data = {"g": [*range(10), *range(5)], "x": [0] * 10 + [*range(100, 105)]}
    data |= {"k": [10] * 10 + [0] * 5, "n": [500] * 10 + [1] * 5}
    row = by(pp.fit("k | trials(n) ~ x + (1 | g)", data).population(), "parameter")["x"]
    assert -0.08 < row["lower"] < 0 < row["upper"]


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("flagged", [1, 5, 40])
def test_a_rare_flag_without_events_gets_no_sign(family, flagged):
    """At 2%, even 40 rows have no event nearly half the time."""
    data = {
        "g": [*range(10), 0],
        "x": [0] * 10 + [1],
        "k": [10] * 10 + [0],
        "n": [500] * 10 + [flagged],
    }
    term = "trials" if family == "binomial" else "exposure"
    row = by(pp.fit(f"k | {term}(n) ~ x + (1 | g)", data, tolerance=0.05).population(), "parameter")
    assert -8 < row["x"]["lower"] < 0 < row["x"]["upper"]


def test_a_separating_dose_is_as_steep_as_the_data_demand():
    """A slope of 0.5 would misplace three of these rows, on average."""
    x = np.arange(100.0)
    fit = pp.fit("y ~ x", {"x": x, "y": x > 49.5}, family="binomial", tolerance=0.05)
    assert by(fit.population(), "parameter")["x"]["lower"] > 0.5
    assert noted(fit, "Separation")


def test_a_polynomial_and_an_interaction_ignore_their_origins():
    rng = np.random.default_rng(2)
    x, flag = rng.integers(-5, 6, 400) * 1.0, rng.random(400) < 0.3
    y = outcomes(rng, 1 - 0.1 * x**2 + 0.2 * x * flag)
    near, far = (
        pp.fit("y ~ x * f + I(x^2)", d, family="binomial", tolerance=0.05).predict(d).head(5)
        for d in ({"x": x, "f": 1 * flag, "y": y}, {"x": 2017 + 3 * x, "f": 1 + flag, "y": y})
    )
    assert_same(near, far, within=0.1)


def scale_of_prior(fit):
    return fit._result.engine.parameters[-1].prior.arguments[-1]


def test_equal_errors_give_the_plain_spread():
    y = np.array([0.2, 0.5, 0.1, 0.9])
    fit = pp.fit("y | se(s) ~ (1 | g)", {"y": y, "s": [0.3] * 4, "g": range(4)})
    assert scale_of_prior(fit) == pytest.approx(2.5 * np.sqrt(y.var(ddof=1) + 0.09))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("useless", [[(18, 3000)], [(3000, 3000)], [(18, 3000), (-20, 900)]])
def test_useless_studies_change_nothing(useless, lazy):
    def mean(rows):
        table = pl.DataFrame(rows, ["y", "s"], orient="row").with_row_index("g")
        return pp.fit("y | se(s) ~ (1 | g)", table.lazy() if lazy else table).population()[0]

    studies = [(0.2, 0.2), (0.5, 0.2), (0.1, 0.25)]
    assert_same(mean(studies + useless), mean(studies), within=0.1)


@pytest.mark.parametrize("family", ["beta-binomial", "binomial", "gamma-poisson", "poisson"])
def test_one_huge_group_does_not_set_the_level(family):
    data = {"g": range(9), "k": [100, 2, 5, 3, 6, 1, 4, 3, 5], "n": [10**7] + [20] * 8}
    term = "trials" if "binomial" in family else "exposure"
    row = pp.fit(f"k | {term}(n) ~ (1 | g)", data, family=family).groups().row(4, named=True)
    assert row["lower"] < 6 / 20 < row["upper"]


def test_sensitivity_varies_the_coefficients():
    data = {"g": [*range(10), 0], "x": [0] * 10 + [1], "k": [10] * 10 + [0], "n": [500] * 10 + [5]}
    assert "x" in pp.fit("k | trials(n) ~ x + (1 | g)", data, tolerance=0.05).sensitivity().flagged
    rng = np.random.default_rng(0)
    data = {"g": G, "x": (x := rng.normal(size=400)), "y": rng.normal(x)}
    for priors, hangs in ({"x": "normal(0, 0.05)"}, True), (None, False):
        found = pp.fit("y ~ x + (1 | g)", data, priors=priors).sensitivity()
        assert ("x" in found.flagged) == hangs
        assert "narrower coefficients" in found.table["prior"]


def years():
    rng = np.random.default_rng(3)
    year, arm = rng.integers(2010, 2025, 400), rng.choice(["a", "b"], 400)
    return pl.DataFrame({"g": G, "year": year, "arm": arm, "y": outcomes(rng, 0.1 * (year - 2020))})


@pytest.mark.parametrize("right", ["year", "year + I(year^2)", "0 + arm + year"])
def test_a_proportion_is_the_prediction_at_the_mean_year(right):
    data = years()
    fit = pp.fit(f"y ~ {right} + (1 | g)", data, family="binomial", tolerance=0.1)
    there = {"g": range(10), "year": [data["year"].mean()] * 10, "arm": ["a"] * 10}
    assert_same(fit.groups(), fit.predict(there), within=0.2)
    place = f"year = {data['year'].mean():.6g}"
    assert place in str(fit)
    assert place in fit._repr_html_()
    for table in fit.groups(), fit.rank(), fit.probability(0.5), fit.contrast(0, 1):
        assert table["at"].str.contains(place, literal=True).all()


def test_zero_serves_where_it_is_within_the_data():
    fit = pp.fit("y ~ I(year - 2020) + (1 | g)", years(), family="binomial", tolerance=0.1)
    assert_same(fit.groups(), fit.predict({"g": range(10), "year": [2020] * 10}), within=0.2)


def test_the_command_says_where_and_of_what(tmp_path, capsys):
    years().with_columns(y=pl.col("y").replace_strict({0: "cured", 1: "ill"})).write_csv(
        path := tmp_path / "data.csv"
    )
    options = ["--family", "binomial", "--format", "json", "--tolerance", "0.2"]
    main(["fit", str(path), "y ~ arm + (1 | g)", *options])
    notes = " ".join(json.loads(capsys.readouterr().out)["notes"])
    assert "arm = a" in notes
    assert "y = 'ill'" in notes


def test_alpha_and_beta_are_taken_within_the_data():
    data = {
        "g": range(8),
        "year": range(2010, 2018),
        "k": [3, 9, 4, 12, 8, 17, 11, 20],
        "n": [40] * 8,
    }
    fit = pp.fit("k | trials(n) ~ year + (1 | g)", data, family="beta-binomial", tolerance=0.05)
    alpha, beta = fit.population()["median"][-2:]
    assert alpha / (alpha + beta) == pytest.approx(84 / 320, abs=0.03)


@pytest.mark.parametrize("bars", ["|", "||"])
def test_unpooled_values_are_each_groups_own_regression(bars):
    rng, g, x = np.random.default_rng(4), np.repeat(np.arange(5), 4), np.tile([0.0, 1, 2, 3], 5)
    k = rng.binomial(400, expit(rng.normal(-2, 1.5, 5)[g] + rng.normal(0.2, 0.3, 5)[g] * x))
    data = {"g": g, "x": x, "k": k, "n": [400] * 20}
    fit = pp.fit(f"k | trials(n) ~ x + (x {bars} g)", data, tolerance=0.3)

    def own(j):
        columns = np.array([np.ones(4), x[:4]])
        return optimize.root(lambda b: columns @ (k[g == j] - 400 * expit(b @ columns)), [0, 0]).x

    a, b = np.transpose([own(j) for j in range(5)])
    np.testing.assert_allclose(fit.groups()["unpooled"], [*expit(a), *b], atol=1e-5)
    assert fit.rank("x").sort("group")["raw_rank"].to_list() == list(5 - b.argsort().argsort())
    alone = fit.groups(pooling="none").filter(term="x")
    assert (np.abs(alone["median"] - b) < 0.4 * alone["sd"]).all()


def test_an_own_slope_is_empty_where_the_group_does_not_determine_it():
    data = {
        "g": list("aabbccd"),
        "x": [0, 1, 0, 1, 0, 1, 1],
        "k": [3, 6, 0, 4, 0, 0, 5],
        "n": [10] * 7,
    }
    table = pp.fit("k | trials(n) ~ x + (x | g)", data, priors={"sd": 0.5, "cor": 0}).groups()
    slope = logit(0.6) - logit(0.3)
    expected = [0.3, 0, 0, None, slope, None, None, None]
    assert table["unpooled"].to_list() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("groups", [5, 30, 3000])
def test_a_new_poisson_groups_mean_exists_only_under_a_light_tail(groups):
    data = {"g": np.arange(groups), "k": np.random.default_rng(0).poisson(5, groups)}
    for prior, exists in (None, False), ("half_normal(2)", False), ("half_normal(0.3)", True):
        fit = pp.fit("k ~ (1 | g)", data, family="poisson", priors=prior and {"sd": prior})
        row = fit.predict({"g": [-1]}).row(0, named=True)
        assert np.isfinite(row["mean"]) == exists
        assert 3 < row["median"] < 8


def test_a_coefficient_for_every_row_is_refused_unless_the_rows_are_totals():
    data = {
        "g": G[::10],
        "x": list(map(str, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN")),
        "y": np.arange(40) % 2,
    }
    for family in "normal", "binomial":
        with pytest.raises(pp.InputError, match="40 coefficients for 40 rows"):
            pp.fit("y ~ x + (1 | g)", data, family=family)
    arms = pp.fit("k | trials(n) ~ arm", {"arm": ["a", "b"], "k": [100, 200], "n": [1000] * 2})
    assert arms.population()["median"][1] == pytest.approx(logit(0.2) - logit(0.1), abs=0.01)


@pytest.mark.parametrize("fixed", ["scale(x)", "poly(x, 2)"])
def test_a_slopes_sd_has_one_default_however_the_fixed_slope_is_written(fixed):
    rng, g = np.random.default_rng(0), np.arange(200) % 10
    data = {"g": g, "x": rng.normal(size=200), "k": rng.poisson(3, 200)}

    def width(fixed):
        request = make_request(f"k ~ {fixed} + (x | g)", family="poisson")
        model = build_model(request, reduce(request, data))
        return next(p.prior.arguments[0] for p in model.hyperparameters if p.name == "sd(x|g)")

    assert width(fixed) == pytest.approx(width("x"), rel=0.01)


def test_a_known_intercept_stays_known_beside_unpooled_slopes():
    rng, g = np.random.default_rng(0), np.arange(600) % 3
    x = rng.normal(size=600)
    data = {"g": g, "x": x, "k": rng.poisson(np.exp(2 + 0.2 * g * x))}
    fit = pp.fit("k ~ x + (0 + x | g)", data, family="poisson", priors={"Intercept": 2})
    alone = fit.groups(pooling="none")
    assert alone["mean"].to_numpy() == pytest.approx(alone["unpooled"].to_numpy(), abs=0.002)
    assert alone["mean"].to_numpy() == pytest.approx([0, 0.2, 0.4], abs=0.08)
