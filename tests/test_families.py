"""Every family through every feature; censoring, weights and their refusals; the advice on a family."""

import io
import pickle
import re

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, by, noted
from references import NAMES, NEWER, distribution, formula_of, planted, truth_of
from scipy import stats

import partialpool as pp
from partialpool.cli.main import main

NEW = pl.DataFrame({"g": [0, 1, 99], "x": [0.0, 1.0, 0.0], "n": [10, 10, 10]})


def fitted(name, data, *terms, **options):
    return pp.fit(formula_of(name, *terms), data, family=name, **options)


@pytest.mark.parametrize("name", NEWER)
def test_every_feature(name, tmp_path):
    data = planted(name, 8, 60)
    fit = pickle.loads(pickle.dumps(fitted(name, data)))
    groups, truth = fit.groups(), data["mean"][::60]
    assert fit.accuracy.met and fit.accuracy.method != "nuts"
    # The misses are as large as the SDs say, neither more nor less, and far below the groups' spread.
    least, most = stats.chi2.interval(0.999, len(truth))
    assert least < (((groups["mean"] - truth) / groups["sd"]) ** 2).sum() < most
    for estimate in "mean", "unpooled":
        assert ((groups[estimate] - truth) ** 2).mean() < truth.var() / 2
    assert_same(fit.predict(NEW)[:1], groups[:1], 0.1)
    assert fit.rank()["group"][0] == groups["group"][groups["median"].arg_max()]
    difference = groups["mean"][0] - groups["mean"][1]
    assert fit.contrast(0, 1)["mean"][0] == pytest.approx(difference, abs=0.1 * groups["sd"].max())

    summary, draws = (
        fit.predict(NEW, 0.8, "observation"),
        fit.predict(NEW, 0.8, "observation", draws=4000, seed=0),
    )
    for row, drawn in zip(summary.to_dicts(), draws, strict=True):
        for key, share in ("lower", 0.1), ("median", 0.5), ("upper", 0.9):
            assert (drawn < row[key]).mean() - 0.03 < share < (drawn <= row[key]).mean() + 0.03

    assert not fit.check().flagged
    assert fit.loo().table["elpd"].is_finite().all()
    without = pp.fit(formula_of(name, right="(1 | g)"), data, family=name)
    assert "x" in pp.compare(without, fit).table["model"][0]
    fit.report(tmp_path / "report.html")
    assert name in (tmp_path / "report.html").read_text("utf-8").lower()


@pytest.mark.parametrize("name", NEWER)
def test_simulated_rows_have_the_stated_mean(name):
    truth, design = truth_of(name, sd=0), pl.DataFrame({"g": [0, 1] * 5000, "x": 1.0, "n": 10})
    y = (
        pp.simulate(formula_of(name), design, truth, family=name, seed=0)["y"]
        .cast(pl.String)
        .cast(float)
    )
    size = 10 if "trials" in formula_of(name) else 1
    mean = distribution(name, size, truth.get("Intercept", 0) + truth["x"]).mean()
    assert y.mean() == pytest.approx(mean, abs=4 * y.std() / 100)


@pytest.mark.parametrize("name", ["ordinal", "hurdle-poisson", "weibull"])
def test_a_study_scores_the_mean_of_the_response(name, monkeypatch):
    monkeypatch.setenv("PARTIALPOOL_THREADS", "1")
    design = planted(name, 12, 40).drop("y", "mean")
    table = pp.study(formula_of(name), design, truth_of(name), family=name, replicates=3).table
    assert table["coverage"][0] > 0.8


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_is_so_many_rows_and_an_observed_row_is_not_censored(name):
    data = planted(name).with_columns(w=np.random.default_rng(0).integers(1, 4, 72), c=0)
    repeated = fitted(name, data[np.repeat(np.arange(72), data["w"])])
    weighted = fitted(name, data.lazy(), "weights(w)", "cens(c)")
    assert_same(weighted.groups(), repeated.groups(), 0.01)
    assert_same(weighted.population(), repeated.population(), 0.01)
    assert weighted.log_evidence == pytest.approx(repeated.log_evidence, abs=1e-3)


@pytest.mark.parametrize("name", ["normal", "binomial"])
@pytest.mark.parametrize("lazy", [False, True])
def test_survey_weights_count_as_their_effective_size(name, lazy):
    data = planted(name).with_columns(w=np.random.default_rng(0).uniform(200, 3000, 72))
    kish = data["w"].sum() ** 2 / (data["w"] ** 2).sum()
    scaled = fitted(name, data.with_columns(pl.col("w") * kish / pl.sum("w")), "weights(w)")
    survey = fitted(name, data.lazy() if lazy else data, "survey(w)")
    assert_same(survey.population(), scaled.population(), 0.01)
    assert f"effective size, {kish:.6g} rows" in " ".join(survey.summary().split())


def test_weights_that_are_no_counts_point_to_survey():
    data = planted("normal").with_columns(w=800.5 + pl.col("g"))
    for weights in "w", "w / 1e5":
        with pytest.raises(pp.InputError, match=r"survey\(w"):
            fitted("normal", data, f"weights({weights})")
    assert noted(fitted("normal", data, "weights(2 * w)"), "survey()")
    assert not noted(fitted("normal", data, "weights(w / 806)"), "survey()")


@pytest.mark.parametrize("name", ["student-t", "lognormal", "gamma", "weibull"])
def test_units_change_no_answer(name):
    data = planted(name)
    other = data.with_columns(y=pl.col("y") * 1e9, x=pl.col("x") * 1e-6)
    expected = fitted(name, data).groups().with_columns(pl.col(pl.Float64) * 1e9)
    assert_same(fitted(name, other).groups(), expected)


def test_a_lognormal_is_the_normal_model_of_the_logs():
    data = planted("lognormal")
    fit, logs = fitted("lognormal", data), pp.fit("log(y) ~ x + (1 | g)", data)
    assert_same(fit.population(), logs.population())
    jacobians = data.group_by("g", maintain_order=True).agg(pl.col("y").log().sum())["y"]
    expected = logs.loo().table["elpd"] - jacobians
    assert fit.loo().table["elpd"].to_list() == pytest.approx(expected.to_list(), abs=0.01)


def test_the_chances_of_the_levels_give_the_expected_rating(tmp_path, capsys):
    data = planted("ordinal").with_columns(pl.col("y") ** 2)
    fit = fitted("ordinal", data)
    chances = fit.predict(NEW, target="probability")["mean"].to_numpy().reshape(3, 4)
    assert chances.sum(axis=1) == pytest.approx(1, abs=0.005)
    assert chances @ [1, 4, 9, 16] == pytest.approx(fit.predict(NEW)["mean"].to_numpy(), rel=0.01)

    data.write_csv(rows := tmp_path / "rows.csv"), NEW.write_csv(new := tmp_path / "new.csv")
    options = "--family", "ordinal", "--target", "probability", "--format", "csv"
    main(["predict", str(rows), formula_of("ordinal"), str(new), *options])
    printed = pl.read_csv(io.StringIO(capsys.readouterr().out))
    assert printed["g"].to_list() == np.repeat(NEW["g"], 4).tolist()
    assert printed["mean"].to_numpy() == pytest.approx(chances.ravel())


def test_levels_given_in_reverse_flip_the_signs():
    data = planted("ordinal").with_columns(y=pl.col("y").replace_strict([1, 2, 3, 4], [*"dbca"]))
    up, down = (
        by(pp.fit(f"ordered(y, levels = c{levels}) ~ x + (1 | g)", data).population(), "parameter")
        for levels in (tuple("dbca"), tuple("acbd"))
    )
    for a, b in ("x", "x"), ("threshold[d|b]", "threshold[b|d]"):
        assert up[a]["upper"] == pytest.approx(-down[b]["lower"], abs=0.03 * up[a]["sd"])


def test_a_value_without_its_inner_factor_is_called_a_median_one():
    data = planted("negative-binomial", 24).with_columns(shop=pl.col("g") // 4)
    table = pp.fit("y ~ (1 | shop/g)", data, family="negative-binomial").groups()
    assert table.filter(factor="shop")["at"].str.contains("median").all()
    assert table.filter(factor="shop:g")["at"].is_null().all()


POSITIVE = [1.5, 2, 3, 4, 2.5, 6, 7, 3, 9]


@pytest.mark.parametrize(
    ("left", "family", "y", "w", "message"),
    [
        ("y", "gamma", [0, *POSITIVE[1:]], 1, r"row 1, 'y' is 0(?!.*hurdle).*cens"),
        ("y", "gamma", [3, 0, 1] * 3, 1, r"row 2, 'y' is 0.*hurdle"),
        ("y", "beta", [0.1] * 8 + [1], 1, r"row 9, 'y' is 1.*trials"),
        ("y", "beta", POSITIVE, 1, r"row 1.*I\(y / 100\)"),
        ("y", "ordinal", [*"lmh"] * 3, 1, r"order is not known.*ordered\(y, levels"),
        ('ordered(y, levels = c("l", "m"))', None, [*"lmh"] * 3, 1, "also has 'h'"),
        ("y | weights(w)", None, POSITIVE, [1, 1, -1] * 3, "row 3, 'w' is -1"),
        ("y | weights(w)", None, POSITIVE, 0, "Every row has a weight of zero"),
        ("y | cens(w)", "weibull", POSITIVE, 1, r"Every row is censored.*1 - failed"),
        ("y | cens(w)", "weibull", POSITIVE, ["right", "none", "up"] * 3, "row 3, 'w' is 'up'"),
        ("y | cens(1 - w)", "weibull", POSITIVE, [1, 2, 2] * 3, r"row 2.*cens\(2 - status\)"),
        ("Surv(y, w)", "weibull", POSITIVE, 1, r"cens\(1 - failed\)"),
        ("y", None, [*"lmh"] * 3, 1, "'l' in row 1.*'ordinal'"),
        ("y", "overdispersed-binomial", [0, 1, 1] * 3, 1, "Single trials"),
    ],
)
def test_refusals_name_the_row_and_the_remedy(left, family, y, w, message):
    data = pl.DataFrame({"g": [*"aaabbbccc"], "y": y, "w": w}, strict=False)
    with pytest.raises(pp.InputError, match=message):
        pp.fit(f"{left} ~ (1 | g)", data, family=family)


@pytest.mark.parametrize(
    ("name", "tried"),
    [
        ("lognormal", "normal"),
        ("ordinal", "normal"),
        ("negative-binomial", "poisson"),
        ("overdispersed-binomial", "binomial"),
        ("zero-inflated-poisson", "poisson"),
    ],
)
def test_one_note_advises_the_family_and_following_it_clears_the_note(name, tried):
    data = planted(name, 20, 20)
    (note,) = pp.fit(formula_of(name), data, family=tried).notes
    assert re.findall("family='(.*?)'", note) == [name]
    assert not noted(fitted(name, data), "family")


@pytest.mark.parametrize("name", ["gamma", "negative-binomial", "ordinal", "hurdle-poisson"])
def test_maximum_likelihood_with_identical_groups(name):
    data = {"g": np.repeat(np.arange(6), 4), "y": [1, 2, 3, 5] * 6}
    means = pp.fit("y ~ (1 | g)", data, family=name, method="ml").groups()["mean"]
    assert means.to_list() == pytest.approx([2.75] * 6, abs=1e-3)


def test_without_pooling_groups_of_ones_still_count_towards_the_hurdle():
    data = {"g": np.repeat(np.arange(20), 4), "y": [0, 1, 2, 3] * 5 + [0, 1, 1, 1] * 15}
    fit = pp.fit("y ~ (1 | g)", data, family="hurdle-poisson", tolerance=0.3)
    assert fit.population(pooling="none")["mean"][0] == pytest.approx(21 / 82, abs=0.003)


def test_without_pooling_a_group_with_no_failure_is_as_if_absent():
    data = planted("weibull").with_columns(c=pl.col("g") < 3)
    found, expected = (
        fitted("weibull", rows, "cens(c)", priors={"shape": 2, "x": 0.4}).groups(pooling="none")
        for rows in (data, data.filter(~pl.col("c")))
    )
    assert found["median"][:3].is_null().all()
    assert_same(found[3:], expected)


def test_a_hurdle_takes_each_rows_exposure_and_offset_once():
    data = planted("hurdle-poisson", intercept=0.5).with_columns(a=10, e=1 + pl.col("g") % 3)
    idle = data.with_columns(y=0 * pl.col("y"), e=0 * pl.col("e"))
    fit, padded = (
        pp.fit("y | exposure(e) ~ offset(log(a)) + (1 | g)", rows, family="hurdle-poisson")
        for rows in (data, pl.concat([data, idle]))
    )
    assert_same(padded.groups(), fit.groups(), 0.05)
    new = {"g": [0, 0], "a": [10, 2], "e": [1, 5]}
    counts = fit.predict(new, target="observation", draws=20_000, seed=0).mean().row(0)
    assert (fit.predict(new)["mean"] * pl.Series([1, 5])).to_list() == pytest.approx(counts, 0.03)


def test_what_can_not_be_compared_or_studied():
    data = planted("weibull").with_columns(a=pl.col("x") > 0, w=3)
    data = data.with_columns(b=pl.col("a").reverse())
    with pytest.raises(pp.InputError, match="different data"):
        pp.compare(*(fitted("weibull", data, f"cens({c})") for c in "ab"))
    with pytest.raises(pp.InputError, match="Repeat each row"):
        pp.study(formula_of("normal", "weights(w)"), data.drop("y"), truth_of("normal"))
