"""Answers about each row: loo and compare by row, residuals, log likelihoods, and their pictures."""

import io

import numpy as np
import polars as pl
import pytest
from helpers import EXAMPLES, example
from questions import CASES, Case
from scipy import integrate, optimize, special, stats

import partialpool as pp
from partialpool.analysis.trust.replicates import cumulative
from partialpool.cli.main import main
from partialpool.present.plots import residuals as pictures

LINE = "y ~ x + (1 | g)"
PROPER = {"coef": "normal(0, 3)", "sd": "half_normal(2)"}
WITH_SIGMA = PROPER | {"sigma": "half_normal(2)"}
# lme4's Dyestuff, from Davies and Goldsmith (1972): five yields from each of six batches.
DYESTUFF = {
    "Batch": np.repeat(list("ABCDEF"), 5),
    "Yield": np.ravel(
        [
            [1545, 1440, 1440, 1520, 1580],
            [1540, 1555, 1490, 1560, 1495],
            [1595, 1550, 1605, 1510, 1560],
            [1445, 1440, 1595, 1465, 1545],
            [1595, 1630, 1515, 1635, 1625],
            [1520, 1455, 1450, 1480, 1445],
        ]
    ),
}


def rows(groups=10, each=4):
    """In no order, with several responses to one predictor."""
    rng = np.random.default_rng(0)
    count = groups * each
    g = rng.permutation(np.arange(count) // each)
    x = rng.normal(size=count)
    eta = 0.5 * x + 0.7 * rng.normal(size=groups)[g]
    y = eta + 0.6 * rng.normal(size=count)
    columns = {"g": g, "h": rng.integers(20, size=count), "x": x, "y": y, "amount": np.exp(y)}
    columns |= {"events": rng.poisson(np.exp(1 + eta)), "n": np.full(count, 6)}
    columns |= {"hits": rng.binomial(6, special.expit(eta)), "w": rng.integers(1, 4, count)}
    return pl.DataFrame(columns | {"seen": np.minimum(y, 0.6), "c": 1 * (y > 0.6)})


def elpd(fit, **options):
    return fit.loo(by="row", **options).table["elpd"].to_numpy()


@pytest.mark.parametrize("response", ["y", "amount"])
@pytest.mark.parametrize("factors", [["g"], ["g", "h"]])
def test_normal_rows_follow_the_dense_formula(response, factors):
    """Rasmussen and Williams (2006), equation 5.12."""
    data = rows(30)
    formula = f"{response} ~ x + " + " + ".join(f"(1 | {name})" for name in factors)
    family = "normal" if response == "y" else "lognormal"
    fit = pp.fit(formula, data, family=family, priors=PROPER | {"sd": 0.7, "sigma": 0.6})
    x, y = data["x"].to_numpy(), data["y"].to_numpy()
    signal = 9 + 9 * np.outer(x, x)
    for name in factors:
        signal += 0.49 * np.equal.outer(data[name].to_numpy(), data[name].to_numpy())
    precision = np.linalg.inv(signal + 0.36 * np.eye(len(y)))
    sd = np.diag(precision) ** -0.5
    scores = precision @ y * sd
    jacobian = 0 if response == "y" else y
    assert elpd(fit) == pytest.approx(stats.norm.logpdf(scores) - np.log(sd) - jacobian, abs=1e-8)
    table = fit.residuals()
    assert table.columns == ["fitted", "residual", "score"]
    assert table["score"].to_numpy() == pytest.approx(scores, abs=1e-8)
    fitted = signal @ precision @ y
    if family == "lognormal":
        fitted = np.exp(fitted + (np.diag(signal - signal @ precision @ signal) + 0.36) / 2)
    assert table["fitted"].to_numpy() == pytest.approx(fitted)
    assert table["residual"].to_numpy() == pytest.approx(data[response].to_numpy() - fitted)


CONJUGATE = {"coef": "normal(0, 3)", "dispersion": "half_normal(1)"}
REFITS = {
    "normal": (LINE, {"priors": WITH_SIGMA}),
    "path": ("y ~ rw(x | g)", {"priors": WITH_SIGMA}),
    "heavy effects": (LINE, {"priors": WITH_SIGMA, "effects": "student_t(4)"}),
    "own noise": (LINE, {"priors": WITH_SIGMA | {"sigma_spread": 0.3}, "noise": "per-group"}),
    "censored": ("seen | cens(c) ~ x + (1 | g)", {"priors": WITH_SIGMA}),
    "latent": ("hits | trials(n) ~ x + (1 | g)", {"priors": PROPER}),
    "by group": ("events ~ (1 | g)", {"priors": PROPER, "family": "poisson"}),
    "beta": ("hits | trials(n) ~ (1 | g)", {"priors": CONJUGATE, "family": "beta-binomial"}),
    "gamma": ("events ~ (1 | g)", {"priors": CONJUGATE, "family": "gamma-poisson"}),
}


@pytest.mark.parametrize("name", REFITS)
def test_a_row_scores_as_it_does_in_a_real_refit(name):
    """Its density is a ratio of two evidences, each of which may be off by the tolerance of 0.05."""
    formula, options = REFITS[name]
    data = rows().with_row_index()
    fit = pp.fit(formula, data, **options)
    table = fit.loo(by="row").table.filter("reliable").sort("elpd")
    assert len(table) >= 0.9 * len(data)
    for row, found, _ in table[[0, len(table) // 2]].rows():
        rest = pp.fit(formula, data.filter(pl.col("index") != row - 1), **options)
        assert found == pytest.approx(fit.log_evidence - rest.log_evidence, abs=0.07)


def test_a_count_alone_in_its_group_is_predicted_by_the_population():
    """Its likelihood is far narrower than that prediction, which is the hard case for the quantile."""
    y = np.array([0, 1, 4, 20, 55, 160, 900])
    known = {"Intercept": 3, "sd": 1.5}
    fit = pp.fit("y ~ (1 | g)", {"g": range(len(y)), "y": y}, family="poisson", priors=known)
    eta = np.linspace(-12, 15, 20_001)[:, None]
    weights = stats.norm.pdf(eta, 3, 1.5) * (eta[1] - eta[0])
    density = (weights * stats.poisson.pmf(y, np.exp(eta))).sum(axis=0)
    at_most = (weights * stats.poisson.cdf(y, np.exp(eta))).sum(axis=0)
    assert elpd(fit) == pytest.approx(np.log(density), abs=0.01)
    quantiles = special.ndtr(fit.residuals()["score"].to_numpy())
    assert np.all((at_most - density - 1e-3 < quantiles) & (quantiles < at_most + 1e-3))


@pytest.mark.filterwarnings("ignore::partialpool.AccuracyWarning")
@pytest.mark.parametrize("name", CASES)
def test_in_every_family_scores_are_normal_and_the_draws_agree(name):
    case = Case(name)
    fit = pp.fit(case.formula(), case.rows(10, 30), family=case.family, tolerance=0.15)
    assert stats.kstest(fit.residuals()["score"], "norm").pvalue > 0.01 / len(CASES)
    (logs,) = fit.to_arviz(1000, seed=0)["log_likelihood"].data_vars.values()
    ratios = np.exp(-logs.values.reshape(1000, -1))
    errors = ratios.std(axis=0) / ratios.mean(axis=0) / 1000**0.5
    misses = np.abs(-np.log(ratios.mean(axis=0)) - elpd(fit))
    assert np.mean(misses < 4 * errors + 0.02) > 0.97


def test_scores_of_censored_rows_are_normal_and_repeat():
    data = rows(50, 12)
    fit = pp.fit("seen | cens(c) ~ x + (1 | g)", data)
    table = fit.residuals()
    assert stats.kstest(table["score"], "norm").pvalue > 0.001
    assert table["residual"].is_null().to_list() == (data["c"] == 1).to_list()
    assert table.equals(fit.residuals())


def test_draws_give_the_same_scores_and_say_where_they_fail():
    data = rows().with_columns(y=pl.col("y") + 5 * (pl.int_range(pl.len()) == 7))
    found = pp.fit(LINE, data, method="nuts", tolerance=0.15).loo(by="row")
    assert "8" in found.flagged
    assert "unreliable" in found.notes[-1]
    misses = np.abs(found.table["elpd"].to_numpy() - elpd(pp.fit(LINE, data)))
    # A reliable row's weights have a squared variation below 10, among 4,000 draws.
    assert misses[found.table["reliable"].to_numpy()].max() < 4 * (10 / 4000) ** 0.5


def test_arviz_likelihoods_are_of_the_very_draws():
    data = rows()
    drawn = pp.fit(LINE, data).to_arviz(40, seed=0)
    posterior = drawn["posterior"]
    mean = posterior["Intercept|g"].values[..., data["g"]]
    mean = mean + posterior["x"].values[..., None] * data["x"].to_numpy()
    expected = stats.norm.logpdf(data["y"], mean, posterior["sigma"].values[..., None])
    assert drawn["log_likelihood"]["y"].values == pytest.approx(expected)


@pytest.mark.parametrize(("response", "family"), [("y", "normal"), ("events", "poisson")])
def test_a_whole_weight_is_so_many_rows(response, family):
    data = rows()
    options = {"family": family, "priors": {"coef": "normal(0, 3)", "sd": 0.7}}
    written_out = data[np.repeat(np.arange(len(data)), data["w"])]
    weighted = pp.fit(f"{response} | weights(w) ~ x + (1 | g)", data, **options)
    plain = pp.fit(f"{response} ~ x + (1 | g)", written_out, **options)
    one_each = elpd(weighted) / data["w"].to_numpy()
    assert np.repeat(one_each, data["w"]) == pytest.approx(elpd(plain), abs=0.01)
    assert weighted.loo(by="row").notes[0] == plain.loo(by="row").notes[0]


def test_a_row_with_a_survey_weight_is_left_out_whole():
    data = rows().with_columns(w=pl.col("w") / 2.5)
    formula = "y | weights(w) ~ x + (1 | g)"
    known = {"sd": 0.7, "sigma": 0.6}
    mean, sd = pp.fit(formula, data[1:], priors=known).predict(data[:1]).row(0)[:2]
    expected = data["w"][0] * stats.norm.logpdf(data["y"][0], mean, np.hypot(sd, 0.6))
    assert elpd(pp.fit(formula, data, priors=known))[0] == pytest.approx(expected)


def test_rows_without_a_score_keep_their_places():
    number = pl.int_range(pl.len())
    data = rows().with_columns(y=pl.when(number != 2).then("y"), lone=1.0 * (number == 5))
    frame = data.to_pandas().set_axis(range(100, 140))
    with pytest.warns(pp.DataWarning):
        fit = pp.fit("y ~ x + lone + (1 | g)", frame)
    table = fit.residuals()
    assert table.index[table["score"].isna()].to_list() == [102, 105]
    assert (table["fitted"] + table["residual"] - frame["y"]).abs().max() < 1e-12
    assert "no score for 1 row (6)" in fit.loo(by="row").notes[1]


@pytest.mark.parametrize("formula", [LINE, "hits | trials(n) ~ (1 | g)"])
def test_a_lazy_fit_asks_for_its_rows(formula):
    data = rows()
    lazy = pp.fit(formula, data.lazy())
    with pytest.raises(pp.InputError, match="rows=data"):
        lazy.residuals()
    with pytest.raises(pp.InputError, match="not those that were fitted"):
        lazy.residuals(data.with_columns(pl.col("g").reverse()))
    assert "log_likelihood" not in lazy.to_arviz(40)
    expected = elpd(pp.fit(formula, data))
    assert elpd(lazy, rows=data.reverse())[::-1] == pytest.approx(expected, abs=0.01)


def test_compare_by_row_ranks_a_fit_without_groups():
    data = rows(20, 6)
    fits = {"alike": pp.fit("y ~ x", data), "groups": pp.fit(LINE, data)}
    found = pp.compare(fits, by="row")
    differences = elpd(fits["alike"]) - elpd(fits["groups"])
    expected = differences.sum(), differences.std(ddof=1) * len(data) ** 0.5
    assert found.flagged == ["alike"]
    assert found.table.select("difference", "difference_error").row(1) == pytest.approx(expected)
    with pytest.raises(pp.InputError, match="different orders"):
        pp.compare(fits["groups"], pp.fit("y ~ x", data.reverse()), by="row")
    with pytest.raises(pp.InputError, match="factor"):
        fits["groups"].loo("g", by="row")


def test_log_likelihoods_are_those_of_lme4():
    """lmer(Yield ~ 1 + (1 | Batch), Dyestuff) prints a REML criterion of 319.7, and with REML = FALSE these."""
    formula = "Yield ~ (1 | Batch)"
    fit = pp.fit(formula, DYESTUFF, method="ml")
    assert (fit.log_likelihood, fit.aic) == pytest.approx((-163.7, 333.3), abs=0.05)
    restricted = pp.fit(formula, DYESTUFF, method="reml")
    assert -2 * restricted.log_likelihood == pytest.approx(319.7, abs=0.05)
    bayesian = pp.fit(formula, DYESTUFF)
    assert (bayesian.log_likelihood, bayesian.aic) == (None, None)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_the_log_likelihood_of_counts_is_the_maximum_of_their_integral(link):
    data = rows()
    fit = pp.fit("hits | trials(n) ~ x + (1 | g)", data, link=link, method="ml")
    x, hits, g = (data[name].to_numpy() for name in ("x", "hits", "g"))
    z = np.linspace(-8, 8, 161)[:, None]

    def deviance(values):
        inverse = special.expit if link == "logit" else special.ndtr
        logs = stats.binom.logpmf(hits, 6, inverse(values[0] + values[1] * x + values[2] * z))
        by_group = np.exp(np.maximum(logs, -700) @ np.eye(10)[g]) * stats.norm.pdf(z)
        return -2 * np.log(integrate.trapezoid(by_group, z, axis=0)).sum()

    assert fit.aic == pytest.approx(optimize.minimize(deviance, [0, 0, 0.5]).fun + 6, abs=0.02)


def test_the_commands(capsys):
    arguments = [str(EXAMPLES / "eight_schools.csv"), "effect | se(se) ~ (1 | school)"]
    fit = pp.fit(arguments[1], example("eight_schools"))

    def table(*words):
        main([*words, "--format", "csv"])
        return pl.read_csv(io.StringIO(capsys.readouterr().out))

    scores = table("residuals", *arguments)["score"]
    assert scores.to_list() == pytest.approx(fit.residuals()["score"].to_list())
    by_group = fit.loo().table["elpd"].to_list()
    by_row = table("loo", *arguments, "--by", "row")["elpd"]
    assert by_row.to_list() == pytest.approx(by_group, abs=0.01)
    assert table("compare", *arguments, "effect | se(se) ~ 1", "--by", "row")["elpd"].count() == 2


def test_a_right_model_has_no_trend_in_its_picture():
    """Against the fitted values it would have one, as each leans toward its own row."""
    data = rows(400, 2)
    dots = pictures.residuals(pp.fit(LINE, data)._result, None, None).axes[1].lines[0]
    assert len(dots.get_xdata()) == len(data)
    assert abs(np.corrcoef(*dots.get_data())[0, 1]) < 3 / len(data) ** 0.5


def test_pictures_show_the_real_data():
    data = rows()
    result = pp.fit("hits | trials(n) ~ x + (1 | g)", data)._result
    heights = [bar.get_height() for bar in pictures.predictive(result, None).axes[0].patches]
    assert heights == pytest.approx(np.bincount(data["hits"]) / len(data))
    dots = pictures.residuals(result, "x", None).axes[1].lines[0]
    assert dots.get_xdata() == pytest.approx(data["x"].to_numpy())
    with pytest.raises(pp.InputError, match="Choose from"):
        pictures.residuals(result, "y", None)


@pytest.mark.parametrize("side", [1, -1])
def test_censored_data_are_drawn_as_kaplan_and_meier_would(side):
    rng = np.random.default_rng(0)
    life, limit = rng.exponential(size=(2, 60))
    y = np.minimum(life, limit)
    marks = side * (life > limit) * 1.0
    values, shares = cumulative(side * y, np.full(60, 1 / 60), marks)
    estimate = stats.ecdf(stats.CensoredData.right_censored(y, life > limit))
    expected = estimate.cdf.evaluate(values) if side > 0 else estimate.sf.evaluate(-values - 1e-9)
    assert shares == pytest.approx(expected, abs=1e-3)
