"""Answers about the population, against classical results and sums by hand."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy import integrate, stats
from scipy.special import expit, ndtr

import partialpool as pp
from partialpool.cli.main import main

FLAT = {"coef": "flat"}


@cache
def trial():
    """The sickest patients on placebo drop out, and the sexes are unbalanced."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(40), 3)
    week = np.tile([0, 4, 8], 40)
    drug = patient % 2
    female = (patient % 5 == 0) * 1
    age = rng.uniform(20, 70, 40)[patient]
    level = rng.normal(0, 3, 40)[patient]
    y = 20 + level + 2 * female + 0.1 * age - week * (0.2 + 0.3 * drug) + rng.normal(size=120)
    columns = {"y": y, "patient": patient, "week": week, "age": age}
    labels = {"arm": np.array(["a", "b"])[drug], "sex": np.array(["m", "f"])[female]}
    return pl.DataFrame(columns | labels).filter(~((level > 1) & (week == 8) & (drug == 0)))


FORMULA = "y ~ arm * factor(week) + sex + age + (1 | patient)"


@cache
def reml_by_hand():
    """The fit; and the coefficients and their covariance by dense least squares, at its SDs."""
    data = trial()
    fit = pp.fit(FORMULA, data, method="reml")
    estimates = dict(fit.population().select("parameter", "mean").iter_rows())
    same = np.equal.outer(*[data["patient"].to_numpy()] * 2)
    v = estimates["sd(Intercept|patient)"] ** 2 * same + estimates["sigma"] ** 2 * np.eye(len(data))
    x = design(data)
    covariance = np.linalg.inv(x.T @ np.linalg.solve(v, x))
    return fit, covariance @ x.T @ np.linalg.solve(v, data["y"]), covariance, estimates


def design(rows):
    b, male = ((rows[name] == level).to_numpy() for name, level in [("arm", "b"), ("sex", "m")])
    weeks = [(rows["week"] == week).to_numpy() for week in (4, 8)]
    return np.column_stack(
        [np.ones(len(rows)), b, *weeks, *(b & w for w in weeks), male, rows["age"]]
    )


def loadings(weights):
    """(weeks * arms, p)"""
    rows = trial()
    if weights == "equal":
        rows = pl.DataFrame({"sex": ["f", "m"], "age": rows["age"].mean()})
    cells = (rows.with_columns(arm=pl.lit(arm), week=week) for week in (0, 4, 8) for arm in "ab")
    return np.array([design(cell).mean(axis=0) for cell in cells])


def assert_sums(table, loadings):
    _, beta, covariance, _ = reml_by_hand()
    errors = np.sqrt(np.diag(loadings @ covariance @ loadings.T))
    assert table["mean"].to_numpy() == pytest.approx(loadings @ beta, abs=1e-6)
    assert table["sd"].to_numpy() == pytest.approx(errors, rel=0.02)


@pytest.mark.parametrize("weights", ["rows", "equal"])
def test_marginal_means_are_those_of_generalised_least_squares(weights):
    table = reml_by_hand()[0].means("arm", by="week", weights=weights)
    assert table.select("week", "arm").rows() == [(w, a) for w in "048" for a in "ab"]
    assert_sums(table, loadings(weights))


@pytest.mark.parametrize(
    ("contrast", "pairs"),
    [("base", [(0, 1), (0, 2)]), ("next", [(0, 1), (1, 2)]), ("pairs", [(0, 1), (0, 2), (1, 2)])],
)
def test_contrasts_are_within_each_value_of_by(contrast, pairs):
    table = reml_by_hand()[0].means("week", by="arm", contrast=contrast)
    cells = loadings("rows").reshape(3, 2, -1)
    expected = [(arm, "048"[j], "048"[i]) for arm in "ab" for i, j in pairs]
    assert table.select("arm", "level", "base").rows() == expected
    assert_sums(
        table, np.array([cells[j, arm] - cells[i, arm] for arm in (0, 1) for i, j in pairs])
    )


def test_a_plug_in_fits_terms_are_walds_tests():
    fit, beta, covariance, _ = reml_by_hand()
    table = fit.terms()
    places = {"arm": [1], "week": [2, 3], "sex": [6], "age": [7], "arm:week": [4, 5]}
    assert table.select("term", "df").rows() == [(term, len(i)) for term, i in places.items()]
    wald = [beta[i] @ np.linalg.solve(covariance[np.ix_(i, i)], beta[i]) for i in places.values()]
    assert stats.chi2.isf(table["p_value"], table["df"]) == pytest.approx(wald, rel=0.04)


def test_variance_is_nakagawas():
    fit, beta, _, estimates = reml_by_hand()
    fixed = np.var(design(trial()) @ beta, ddof=1)
    groups, noise = estimates["sd(Intercept|patient)"] ** 2, estimates["sigma"] ** 2
    total = fixed + groups + noise
    expected = {
        "share(patient)": groups / (groups + noise),
        "share(noise)": noise / (groups + noise),
        "r2(fixed)": fixed / total,
        "r2(all)": 1 - noise / total,
    }
    assert dict(fit.variance().select("quantity", "mean").iter_rows()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("term", "priors", "variance"),
    [
        (
            "(week || patient)",
            {"sd(Intercept|patient)": 3, "sd(week|patient)": 0.2},
            lambda t: 9 + 0.04 * t**2,
        ),
        ("rw(week | patient)", {"sd": 0.5}, lambda t: 0.25 * t),
        ("ar1(week | patient)", {"sd": 2, "rho": 0.5}, lambda t: 4 + 0 * t),
    ],
)
def test_slopes_and_paths_have_their_mean_variance_over_the_rows(term, priors, variance):
    fit = pp.fit(f"y ~ week + {term}", trial(), priors=priors | {"sigma": 1.5})
    groups = variance(trial()["week"].to_numpy()).mean()
    assert fit.variance()["mean"][0] == pytest.approx(groups / (groups + 1.5**2))


@pytest.mark.parametrize(
    ("options", "noise"),
    [
        ({"family": "binomial"}, lambda y: np.pi**2 / 3),
        ({"family": "binomial", "link": "probit"}, lambda y: 1),
        ({"family": "poisson"}, lambda y: np.log1p(1 / y.mean())),
        (
            {"family": "negative-binomial", "priors": {"dispersion": 0.5}},
            lambda y: np.log1p(1 / y.mean() + 0.25),
        ),
    ],
)
def test_the_noise_on_a_links_scale_is_that_of_nakagawas_table(options, noise):
    data = trial().with_columns(y=(pl.col("y") > 23).cast(int))
    priors = {"sd": 0.8} | options.get("priors", {})
    fit = pp.fit("y ~ arm + (1 | patient)", data, **options | {"priors": priors})
    assert fit.variance()["mean"][0] == pytest.approx(0.64 / (0.64 + noise(data["y"].to_numpy())))


@pytest.mark.parametrize("shift", [0.6, 2.2])
def test_a_terms_p_value_is_the_f_tests_under_flat_priors(shift):
    """The second is beyond what draws can count, so it is only judged on a log scale."""
    rng = np.random.default_rng(1)
    arms = rng.normal(size=(3, 12)) + np.array([[0], [shift], [0]])
    data = {"y": arms.ravel(), "arm": np.repeat(list("abc"), 12)}
    # A wide lognormal stands for the prior 1 / sigma.
    fit = pp.fit("y ~ arm", data, priors=FLAT | {"sigma": "log_normal(0, 30)"})
    expected = stats.f_oneway(*arms).pvalue
    assert np.log(fit.terms()["p_value"][0]) == pytest.approx(np.log(expected), rel=0.12)


def test_a_smooth_is_one_term_and_its_draws_are_its_curve():
    rng = np.random.default_rng(2)
    x, z = rng.uniform(0, 6, (2, 400))
    data = {"y": np.cos(x) + rng.normal(0, 0.3, 400), "x": x, "z": z}
    fit = pp.fit("y ~ s(x) + s(z)", data)
    (_, wiggly, clear), (_, _, null) = fit.terms().rows()
    assert wiggly > 3
    assert clear < 1e-20 < 0.01 < null
    draws = fit.draws(2000, smooths=True, seed=0).select(r"^s\(x\)/.*$")
    truth = np.cos([float(name.split("/")[1]) for name in draws.columns]) - np.cos(x).mean()
    assert (np.abs(draws.mean().row(0) - truth) < 4 * np.array(draws.std().row(0))).all()
    assert max(draws.std().row(0)) < 0.1


@cache
def binary(rows=3000):
    rng = np.random.default_rng(3)
    g = np.arange(rows) % 30
    year = rng.uniform(2000, 2010, rows)
    x = rng.normal(size=rows)
    eta = -1.5 + 0.2 * (year - 2005) + x + rng.normal(0, 1, 30)[g]
    return pl.DataFrame({"y": rng.binomial(1, expit(eta)), "year": year, "x": x, "g": g})


def test_the_average_over_groups_of_a_probit_has_its_closed_form():
    """With slopes that vary, years far from zero, and more rows than are taken at every draw."""
    fit = pp.fit("y ~ year + x + (x | g)", binary(), family="binomial", link="probit")
    draws = {c.name: c.to_numpy()[:, None] for c in fit.draws(3000, groups=False, seed=0)}
    x = binary()["x"].to_numpy()
    first, second = draws["sd(Intercept|g)"], draws["sd(x|g)"] * x
    variance = first**2 + second**2 + 2 * draws["cor(Intercept,x|g)"] * first * second
    for year, *summary in fit.means("year", at={"year": [2000, 2010]}).drop("unit").rows():
        eta = draws["Intercept"] + draws["year"] * year + draws["x"] * x
        means = ndtr(eta / np.sqrt(1 + variance)).mean(axis=1)
        expected = [means.mean(), means.std(), *np.quantile(means, [0.025, 0.5, 0.975])]
        assert summary == pytest.approx(expected, abs=0.2 * means.std())


@pytest.mark.parametrize(("effects", "df"), [("normal", np.inf), ("student_t(4)", 4)])
@pytest.mark.parametrize("sd", [0.5, 4.0])
def test_the_average_over_groups_of_a_logit_is_its_integral(effects, df, sd):
    priors = {"sd": sd, "Intercept": -2.0}
    fit = pp.fit("y ~ 1 + (1 | g)", binary(300), family="binomial", priors=priors, effects=effects)
    expected = integrate.quad(lambda u: expit(-2 + sd * u) * stats.t.pdf(u, df), -np.inf, np.inf)[0]
    assert fit.means()["mean"][0] == pytest.approx(expected, rel=1e-3)
    assert fit.predict({"any": [1]}, groups="typical")["mean"][0] == pytest.approx(expit(-2))


def test_an_average_that_a_far_tail_decides_has_no_mean():
    counts = {"y": [0, 3, 40, 7], "g": list("abcd")}
    fit = pp.fit("y ~ 1 + (1 | g)", counts, family="poisson")
    assert fit.means().select("mean", "sd").row(0) == (np.inf, np.inf)
    assert np.isfinite(fit.means(groups="typical")["median"][0])


def test_the_average_of_a_nonlinear_mean_is_that_of_a_lognormal():
    rng = np.random.default_rng(4)
    g, t = np.repeat(np.arange(12), 5), np.tile(np.arange(5.0), 12)
    y = 10 * np.exp(-rng.normal(0.3, 0.1, 12)[g] * t) + rng.normal(0, 0.2, 60)
    priors = {"a.Intercept": "normal(10, 5)", "k.Intercept": "normal(0.3, 0.5)"}
    fit = pp.fit("y ~ a * exp(-k * t); a ~ 1; k ~ (1 | g)", {"y": y, "t": t, "g": g}, priors=priors)
    draws = fit.draws(8000, groups=False, seed=0)
    typical = draws["a.Intercept"] * (-6 * draws["k.Intercept"]).exp()
    average = typical * (18 * draws["sd(k.Intercept|g)"] ** 2).exp()
    for groups, values in [("typical", typical), ("average", average)]:
        median = fit.means("t", at={"t": 6}, groups=groups)["median"][0]
        assert median == pytest.approx(values.median(), abs=0.1 * typical.std())


def test_the_chances_of_ratings_average_to_their_mean():
    data = trial().with_columns(y=(pl.col("y") / 4).floor().clip(4, 6))
    fit = pp.fit("y ~ arm + (1 | patient)", data, family="ordinal")
    for groups in ("typical", "average"):
        chances = fit.predict({"arm": ["b"]}, target="probability", groups=groups)["mean"]
        mean, sd = fit.predict({"arm": ["b"]}, groups=groups).select("mean", "sd").row(0)
        assert chances.sum() == pytest.approx(1)
        assert chances.to_numpy() @ [4, 5, 6] == pytest.approx(mean, abs=0.05 * sd)


def test_hypotheses_and_a_base_level_are_sums_of_the_draws():
    fit = pp.fit(FORMULA, trial())
    draws = fit.draws(20_000, groups=False, seed=0)
    texts = "arm[b] + `arm[b]:week[8]` < -2", "sd(Intercept|patient) / 3 > sigma"
    at_end = draws["arm[b]"] + draws["arm[b]:week[8]"] + 2
    spreads = draws["sd(Intercept|patient)"] / 3 - draws["sigma"]
    table = fit.hypothesis(*texts)
    assert table["probability"].to_list() == pytest.approx(
        [(at_end < 0).mean(), (spreads > 0).mean()], abs=0.015
    )
    assert table["mean"][0] == pytest.approx(at_end.mean(), abs=0.03 * at_end.std())
    against_base = fit.contrast("week[0]", "week[8]")["mean"][0]
    assert against_base == pytest.approx(
        -draws["week[8]"].mean(), abs=0.03 * draws["week[8]"].std()
    )


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda fit: fit.means("patient"), "names groups"),
        (lambda fit: fit.means("dose"), "has no predictor 'dose'"),
        (lambda fit: fit.means("arm", by="arm"), "named twice"),
        (lambda fit: fit.means("arm", at={"age": [30, 40]}), "name that in by="),
        (lambda fit: fit.means("arm", at={"arm": ["c"]}), "can't be 'c'"),
        (lambda fit: fit.means("age", at={"age": range(5000)}), "past the limit"),
        (lambda fit: fit.means(contrast="base"), "at least two values"),
        (lambda fit: fit.means("arm", kind="ratio"), "without a contrast"),
        (lambda fit: fit.predict(trial(), groups="all"), "groups can't be 'all'"),
        (lambda fit: fit.hypothesis("age = 0"), "equality"),
        (lambda fit: fit.hypothesis("age"), "one > or <"),
        (lambda fit: fit.hypothesis("aeg > 0"), "Did you mean 'age'"),
        (lambda fit: fit.hypothesis("log(age - 0.1) > 0"), "not defined"),
        (lambda fit: fit.draws(smooths=True), "needs a term s"),
    ],
)
def test_a_bad_question_gets_its_cause(ask, cause):
    with pytest.raises(pp.InputError, match=cause):
        ask(reml_by_hand()[0])


@pytest.mark.parametrize(
    ("words", "ask"),
    [
        (
            "means arm --by age --at age=30,40 --at week=8 --contrast base",
            lambda fit: fit.means(
                "arm", by="age", at={"age": [30, 40], "week": 8}, contrast="base"
            ),
        ),
        ("hypothesis arm[b]>0 age<1", lambda fit: fit.hypothesis("arm[b]>0", "age<1")),
        ("terms", lambda fit: fit.terms()),
        ("variance", lambda fit: fit.variance()),
        ("effect arm --groups typical", lambda fit: fit.effect("arm", groups="typical")),
    ],
)
def test_the_command_gives_pythons_table(words, ask, tmp_path):
    trial().write_parquet(data := tmp_path / "trial.parquet")
    command, *rest = words.split()
    main([command, str(data), FORMULA, *rest, "--out", str(out := tmp_path / "out.parquet")])
    assert pl.read_parquet(out).equals(ask(pp.fit(FORMULA, data)))


def test_the_picture_of_an_effect_has_the_means_and_the_data(tmp_path):
    fit = reml_by_hand()[0]
    (panel,) = fit.plot.effect("week", by="arm").axes
    expected = (loadings("rows") @ reml_by_hand()[1]).reshape(3, 2)
    for arm, bars in enumerate(panel.containers):
        assert bars.lines[0].get_ydata() == pytest.approx(expected[:, arm], abs=0.03)
    dots = np.concatenate([line.get_ydata() for line in panel.lines if line.get_marker() == "."])
    assert np.sort(dots) == pytest.approx(trial()["y"].sort().to_numpy())
    trial().write_parquet(data := tmp_path / "trial.parquet")
    words = [
        "effect",
        "--x",
        "age",
        "--by",
        "sex",
        "--groups",
        "typical",
        "--at",
        "week=8",
        "--out",
    ]
    main(["plot", str(data), FORMULA, *words, str(picture := tmp_path / "age.svg")])
    assert "Means in a typical group" in picture.read_text()


def test_a_column_that_is_a_category_and_a_number_moves_as_both():
    fit = pp.fit("y ~ factor(week) + (week | patient)", trial())
    rows = (trial().with_columns(week=week) for week in (0, 4, 8))
    expected = pl.concat([fit.average(at_week) for at_week in rows])
    table = fit.means("week", groups="own")
    for column in ("mean", "sd"):
        assert (table[column] - expected[column]).abs().max() < 0.05 * expected["sd"].min()


def test_a_comparison_with_a_label_follows_its_column():
    fit = pp.fit(
        'y ~ arm + age + as.numeric(arm == "b"):age + (1 | patient)', trial(), method="reml"
    )
    _, arm, _, slope, *_ = fit.population()["mean"]
    for weights in ("rows", "equal"):
        difference = fit.means("arm", contrast="base", weights=weights)["mean"][0]
        assert difference == pytest.approx(arm + slope * trial()["age"].mean())


@pytest.mark.parametrize("kinds", [np.tile([0, 1, 2], 200), 1 * (np.arange(600) % 301 == 7)])
def test_a_sample_of_rows_misses_neither_a_regular_category_nor_a_rare_one(kinds):
    """Without groups, the rows' own means are those of a typical group, and come from all the rows."""
    rng = np.random.default_rng(5)
    rates = np.exp(np.array([1, -2 if kinds.max() > 1 else 5, 1])[kinds])
    data = {"k": rng.poisson(rates), "day": np.arange(600) // (kinds.max() + 1), "kind": kinds}
    data["arm"] = np.where(np.arange(600) % 2, "a", "b")
    fit = pp.fit("k ~ day + arm * factor(kind)", data, family="poisson")
    sampled, whole = (fit.means("arm", contrast="base", groups=g) for g in ("typical", "own"))
    assert sampled["sd"][0] == pytest.approx(whole["sd"][0], rel=0.08)


def test_known_errors_count_by_their_mean_square():
    errors = np.tile([0.3, 3], 400)
    data = {"y": np.random.default_rng(6).normal(0, errors), "s": errors, "g": np.arange(800) // 8}
    fit = pp.fit("y | se(s) ~ 1 + (1 | g)", data, priors={"sd": 1})
    assert fit.variance()["mean"][0] == pytest.approx(1 / (1 + np.mean(errors**2)))


def test_equal_weights_need_only_the_cells_that_are_asked_for():
    data = trial().filter((pl.col("arm") == "b") | (pl.col("sex") == "m"))
    fit = pp.fit("y ~ arm * sex", data, method="ml")
    cells = data.filter(arm="b").group_by("sex").agg(pl.mean("y"))
    table = fit.means("arm", at={"arm": ["b"]}, weights="equal")
    assert table["mean"][0] == pytest.approx(cells["y"].mean())


def test_close_values_keep_their_labels_apart_and_a_known_value_meets_its_bound():
    fit = pp.fit("y ~ age", trial(), priors={"sigma": 1})
    table = fit.means("age", at={"age": [1e6, 1e6 + 1]}, contrast="base")
    assert table.select("level", "base").row(0) == ("1000001", "1000000")
    assert fit.hypothesis("sigma >= 1", "sigma > 1")["probability"].to_list() == [1, 0]
