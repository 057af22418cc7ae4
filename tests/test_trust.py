"""loo, compare, sensitivity and check."""

import check_power
import numpy as np
import polars as pl
import pytest
from helpers import assert_same, by, example, grouped, noted
from scipy import stats
from scipy.special import logsumexp

import partialpool as pp

SCHOOLS = "effect | se(se) ~ (1 | school)"
TAU = "sd(Intercept|school)"


def test_one_wild_group_equals_four_refits():
    y, tau = np.array([0.1, 0.2, 0, 3]), np.arange(0.0005, 100, 0.001)
    prior = stats.t(3, 0, 2.5 * np.sqrt(y.var(ddof=1) + 0.01)).logpdf(
        tau
    )  # the default, of all four
    variance = tau**2 + 0.01

    def evidence(y):
        rest = (len(y) - 1) * np.log(2 * np.pi * variance) + len(y) * y.var() / variance
        return logsumexp(prior - (rest + np.log(len(y))) / 2)

    found = pp.fit("y | se(s) ~ (1 | g)", {"g": list("abcd"), "y": y, "s": [0.1] * 4}).loo()
    expected = [evidence(y) - evidence(np.delete(y, j)) for j in range(4)]
    assert found.table["elpd"].to_list() == pytest.approx(expected, abs=0.02)
    assert found.flagged == ["d"]


def small_table():
    rng = np.random.default_rng(0)
    a, b, x = np.repeat(np.arange(5), 6), np.tile(np.arange(6) // 2, 5), rng.normal(size=30)
    y = rng.normal(rng.normal(size=5)[a] + rng.normal(1, 0.5, 5)[a] * x + 0.5 * b, 0.7)
    k = rng.binomial(12, np.array([0.1, 0.2, 0.15, 0.3, 0.6])[a])
    return pl.DataFrame({"a": a, "b": b, "x": x, "y": y, "k": k, "n": 12})


NORMAL = {"coef": "normal(0, 3)", "sd": "half_normal(1)"}
CONJUGATE = {"coef": "normal(0, 2)", "dispersion": "half_normal(0.5)"}


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (x || a)", {"priors": NORMAL | {"sigma": 0.7}}),
        ("y ~ x + (x | a)", {"priors": NORMAL | {"sigma": 0.7, "cor": 0.3}}),
        ("y ~ x + (x | a)", {"priors": NORMAL | {"sigma": "half_normal(2)"}}),
        ("y ~ x + (1 | a)", {"priors": NORMAL | {"sigma": "half_normal(2)"}}),
        ("y ~ x + (1 | a/b)", {"priors": NORMAL | {"sigma": 0.7}}),
        ("y ~ x + (1 | a) + (1 | b)", {"priors": NORMAL | {"sigma": 0.7}}),
        ("y ~ (1 | a)", {"priors": NORMAL | {"sigma": 1}, "effects": "student_t(4)"}),
        ("k | trials(n) ~ (1 | a)", {"priors": NORMAL}),
        ("k | exposure(n) ~ (1 | a)", {"priors": NORMAL}),
        ("k | trials(n) ~ (1 | a)", {"priors": CONJUGATE, "family": "beta-binomial"}),
        ("k | exposure(n) ~ (1 | a)", {"priors": CONJUGATE, "family": "gamma-poisson"}),
    ],
)
def test_loo_equals_real_refits(formula, options):
    data = small_table()
    fit = pp.fit(formula, data, **options)
    rest = [pp.fit(formula, data.filter(pl.col("a") != j), **options) for j in (0, 2, 4)]
    expected = [fit.log_evidence - other.log_evidence for other in rest]
    assert fit.loo("a").table["elpd"][::2].to_list() == pytest.approx(expected, abs=0.02)


def test_compare_against_closed_forms():
    data = example("eight_schools")
    fits = {str(sd): pp.fit(SCHOOLS, data, priors={"Intercept": 8, "sd": sd}) for sd in (60, 3)}
    scores = {sd: stats.norm.logpdf(data["effect"], 8, np.hypot(data["se"], sd)) for sd in (60, 3)}
    found, behind = pp.compare(fits), scores[60] - scores[3]
    best, worst = found.table.to_dicts()
    assert (best["model"], found.flagged) == ("3", ["60"])
    assert [best["elpd"], best["log_evidence"]] == pytest.approx([scores[3].sum()] * 2)
    assert [worst["difference"], worst["log_bayes_factor"]] == pytest.approx([behind.sum()] * 2)
    assert worst["difference_error"] == pytest.approx(8 * stats.sem(behind))


def test_compare_prefers_the_true_model_and_withholds_evidence_under_flat_priors():
    fits = [pp.fit(f, small_table(), tolerance=0.05) for f in ("y ~ (1 | a)", "y ~ x + (1 | a)")]
    found = pp.compare(*fits)
    assert found.table["model"][0] == "2: y ~ x + (1 | a)"
    assert found.table["log_evidence"].null_count() == 2
    assert "proper prior" in found.notes[-1]


def test_compare_refuses_different_data():
    data = example("eight_schools")
    fit = pp.fit(SCHOOLS, data)
    pp.compare(fit, pp.fit(SCHOOLS, data.reverse()))
    changes = (pl.col("effect") + 1, pl.col("effect").reverse(), -pl.col("effect"))
    for other in (data.head(7), *map(data.with_columns, changes)):
        with pytest.raises(pp.InputError, match="different data"):
            pp.compare(fit, pp.fit(SCHOOLS, other))


def test_compare_refuses_different_trials():
    data = {"k": [3, 9, 4, 12], "n": [20] * 4, "g": range(4)}
    fits = [
        pp.fit(f"k | trials({n}) ~ (1 | g)", data, family="beta-binomial") for n in ("n", "3 * n")
    ]
    with pytest.raises(pp.InputError, match="different data"):
        pp.compare(*fits)


def test_result_5_the_hyperprior_matters():
    data, tau = example("eight_schools"), np.geomspace(1e-4, 1e4, 20_001)
    y, w = data["effect"].to_numpy(), 1 / (data["se"].to_numpy() ** 2 + tau[:, None] ** 2)
    squares = (w * (y - (w @ y / w.sum(axis=1))[:, None]) ** 2).sum(axis=1)
    likelihood = np.sqrt(w.prod(axis=1) / w.sum(axis=1) * np.exp(-squares))
    densities = {  # of log tau
        **{
            f"inv_gamma_variance({e}, {e})": tau ** (-2 * e) * np.exp(-e / tau**2)
            for e in (1, 0.1, 0.001)
        },
        "flat": tau,
        "half_t(3, 25)": tau * stats.t.pdf(tau / 25, 3),
    }
    found = pp.fit(SCHOOLS, data).sensitivity({prior: {"sd": prior} for prior in densities})
    rows = by(found.table.filter(quantity=TAU), "prior")
    for prior, density in densities.items():
        below = np.cumsum(likelihood * density)
        ends = np.interp([0.05, 0.5, 0.95], below / below[-1], tau)
        assert rows[prior]["median"] == pytest.approx(ends[1], abs=0.01 * np.ptp(ends) / 3.29)
    assert rows["inv_gamma_variance(0.001, 0.001)"]["median"] == pytest.approx(0.58, abs=0.02)
    assert rows["flat"]["median"] == pytest.approx(rows["half_t(3, 25)"]["median"], rel=0.1)
    assert TAU in found.flagged


@pytest.mark.parametrize(
    ("formula", "name", "options", "priors"),
    [
        (SCHOOLS, "eight_schools", {}, {"sd": "half_cauchy(20)"}),
        (SCHOOLS, "eight_schools", {}, {"sd": "half_normal(10)"}),
        (SCHOOLS, "eight_schools", {}, {"sd": "log_normal(3, 0.1)"}),
        (SCHOOLS, "eight_schools", {}, {"Intercept": "normal(0, 5)"}),
        ("fade ~ (1 | cell)", "eight_cells", {}, {"sd": "half_normal(1)"}),
        (
            "tumours | trials(rats) ~ (1 | experiment)",
            "rat_tumours",
            {"family": "beta-binomial"},
            {"dispersion": "half_normal(0.3)"},
        ),
    ],
)
def test_reweighting_agrees_with_refitting(formula, name, options, priors):
    table = pp.fit(formula, example(name), **options).sensitivity({"other": priors}).table
    table, refit = (
        table.filter(prior="other"),
        pp.fit(formula, example(name), priors=priors, **options),
    )
    assert_same(table.filter(kind="group"), refit.groups())
    table = table.filter(pl.col("kind") != "group")
    assert_same(table, refit.population().head(len(table)))


def test_the_note_on_priors_appears_only_where_they_matter():
    two = pp.fit("y | se(s) ~ (1 | g)", {"g": ["a", "b"], "y": [0.1, 0.7], "s": [0.2, 0.25]})
    assert noted(two, "hang on the prior")
    assert "hang on the prior" in two.sensitivity().notes[0]
    formula, data, _ = check_power.estimates(np.random.default_rng(0), 50)
    many = pp.fit(formula, data)
    assert not noted(many, "prior")
    assert not many.sensitivity().flagged


def test_a_straight_line_through_a_knee_is_flagged():
    rng = np.random.default_rng(0)
    cell, cycle = np.repeat(np.arange(10), 12), np.tile(np.arange(12) * 100, 10)
    knee = np.maximum(cycle - rng.normal(800, 80, 10)[cell], 0)
    capacity = rng.normal(1.85 - 2e-4 * cycle - 1e-3 * knee, 0.01)
    data = {"cell": cell, "cycle": cycle, "capacity": capacity}
    fit = pp.fit("capacity ~ cycle + (cycle | cell)", data, tolerance=0.1)
    assert "curvature in cycle" in fit.check().flagged
    squared = pp.fit("capacity ~ cycle + I(cycle^2) + (cycle | cell)", data, tolerance=0.1)
    for tried in fit, squared:
        assert noted(tried, "curve", "s(cycle)", "knee(cycle | cell)") and not noted(tried, "^")


@pytest.mark.parametrize(
    "options",
    [
        {"family": "beta-binomial"},
        {"effects": "student_t(4)"},
        pytest.param({"method": "nuts"}, marks=pytest.mark.filterwarnings("ignore:DIVERGENCES")),
    ],
)
def test_a_small_group_without_events_is_no_outlier(options):
    """At the common rate of 7%, no event in 3 or 20 trials has a chance of 80 or 23%."""
    data = {"k": [0, 0, 14, 8, 46, 9, 31, 24], "n": [3, 20, 150, 120, 800, 200, 215, 360]}
    fit = pp.fit("k | trials(n) ~ (1 | g)", data | {"g": range(8)}, tolerance=0.2, **options)
    assert not noted(fit, "exchangeable")
    assert fit.loo().table["p_value"][:2].min() > 0.1


@pytest.mark.filterwarnings("ignore:DIVERGENCES")
def test_sensitivity_reweights_the_draws_of_nuts(monkeypatch):
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=40), "s": [0.7] * 40, "g": range(40)}
    sampled = pp.fit("y | se(s) ~ (1 | g)", data, method="nuts", tolerance=0.2)
    priors = {"sd": "log_normal(-0.6, 0.5)"}
    exact = pp.fit("y | se(s) ~ (1 | g)", data, priors=priors).population()
    monkeypatch.delattr("partialpool.analysis.trust.sensitivity.fit_reduced")
    table = sampled.sensitivity({"other": priors}).table.filter(prior="other").head(2)
    assert_same(table, exact, 3 * sampled.accuracy.error)


def test_extra_variation_is_in_the_notes():
    data = grouped(a=[0, 40, 1, 35], b=[2, 50, 0, 44], c=[1, 0, 60, 3])
    assert noted(pp.fit("y ~ (1 | g)", data, family="poisson"), "too narrow", "negative-binomial")


@pytest.mark.parametrize("name", check_power.FAULTS)
def test_a_planted_fault_is_found(name):
    """A check with the promised power passes 99 times in 100; one with 40% fails 9 times in 10."""
    assert check_power.found(name, 20) >= stats.binom.ppf(0.01, 20, check_power.LEAST_POWER)


def test_sound_data_rarely_raise_an_alarm():
    raised = sum(check_power.alarms(name, 4) for name in check_power.SOUND)
    assert raised <= stats.binom.isf(0.01, 4 * len(check_power.SOUND), check_power.MOST_ALARMS)


@pytest.mark.parametrize("groups", ["(x | a) + (1 | b)", "(1 | c/a)", "(1 | a) + (x | b)"])
def test_one_solve_leaves_out_every_group_as_a_solver_for_each_does(groups):
    rng = np.random.default_rng(2)
    a, b, x = rng.integers(40, size=300), rng.integers(25, size=300), rng.normal(size=300)
    y = rng.normal(rng.normal(size=40)[a] + rng.normal(size=25)[b] + x)
    data = {"y": y, "x": x, "a": a, "b": b, "c": a // 4}
    result = pp.fit(f"y ~ x + {groups}", data, priors={"x": "normal(2, 0.1)"})._result
    model, theta = result.engine, result.posterior.theta(result.posterior.integral.nodes.points[:3])
    factor, some = [len(own) for own in model.data.factors].index(40), np.array([0, 17, 39])
    fast = model.without(theta, factor, some)
    assert model._left_out.cost(factor) < model._left_out._cost_of_solving(factor)
    one_by_one = np.hstack([model.without(theta, factor, group[None]) for group in some])
    assert fast == pytest.approx(one_by_one, abs=1e-7)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("k | trials(n) ~ x + (1 | g) + (1 | h)", {}),
        ("k | trials(n) ~ x + (x || g)", {}),
        ("k ~ x + (x || g)", {"family": "negative-binomial"}),
        ("k ~ a * exp(x / 4); a ~ (1 | g)", {}),
    ],
)
def test_loo_where_the_groups_are_held_alike(formula, options):
    """A group's score is the evidence of all the data less that of the rest."""
    rng, g = np.random.default_rng(0), np.arange(40) % 4
    data = pl.DataFrame(
        {
            "g": g,
            "h": np.arange(40) % 5,
            "x": rng.normal(size=40),
            "n": 9,
            "k": rng.binomial(9, 0.4, 40),
        }
    )
    priors = {"sd": 0, "coef": "normal(1, 3)"}
    priors |= {"dispersion": "half_normal(1)"} if options else {}
    priors |= {"sigma": "half_normal(3)"} if "exp" in formula else {}
    # Three integrals are compared, so each gets a part of the slack.
    options = options | {"priors": priors, "tolerance": 0.02}
    fit, rest = (pp.fit(formula, d, **options) for d in (data, data.filter(g != 0)))
    score = fit.loo("g").table["elpd"][0]
    assert score == pytest.approx(fit.log_evidence - rest.log_evidence, abs=0.05)


def test_an_answer_that_needs_another_fit_warns_if_that_misses(monkeypatch):
    fit = pp.fit("effect | se(se) ~ (1 | school)", example("eight_schools"), method="reml")
    monkeypatch.setattr("partialpool.mcmc.samplers.has_nuts", lambda: False)
    monkeypatch.setattr(
        "partialpool.inference.posterior.Integration._table_nodes", lambda *a: (a[1].nodes, 0.7)
    )
    with pytest.warns(pp.AccuracyWarning, match="another fit.* 0.7"):
        fit.probability(above=0, term="Intercept", factor="population")


def test_a_fit_without_a_score_leaves_no_winner():
    rows = example("eight_schools")
    fits = {right: pp.fit(f"effect | se(se) ~ {right}", rows) for right in ("1", "(1 | school)")}
    found = pp.compare(fits)
    assert not noted(found, "best") and noted(found, "'1' can't be scored")
    assert found.table["difference"].is_null().all()


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("y", {"family": "lognormal"}),
        ("y", {"family": "lognormal", "method": "ml"}),
        ("log(y)", {}),
        ("y", {}),
    ],
)
def test_a_lift_that_unequal_noise_would_falsify_gets_a_note_with_the_fit(response, options):
    """The two arms have the same mean."""
    rng, arm = np.random.default_rng(0), np.arange(4000) % 2
    sigma = 0.7 + 0.3 * arm
    data = {
        "y": rng.lognormal(-(sigma**2) / 2, sigma),
        "arm": arm,
        "g": rng.integers(10, size=4000),
    }
    assert noted(pp.fit(f"{response} ~ arm + (1 | g)", data, **options), "'; sigma ~ arm'")
