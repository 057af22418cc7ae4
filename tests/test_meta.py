"""Meta-analysis. The figures are those of metafor 4.8: escalc(), rma() and weights()."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import by, example
from matplotlib.text import Text
from scipy import stats

import partialpool as pp
from partialpool.cli.main import main

TABLES = {
    "ai": [4, 0, 0, 10],
    "n1i": [123, 20, 15, 10],
    "ci": [11, 3, 0, 7],
    "n2i": [139, 22, 16, 12],
}
MEANS = {
    "m1i": [55, 3.1],
    "sd1i": [47, 1],
    "n1i": [155, 3],
    "m2i": [75, 1],
    "sd2i": [64, 2],
    "n2i": [156, 4],
}
ESCALC = {
    "OR": (
        [-0.9386941409, -1.99592057, 0.06252035698, 2.734367509],
        [0.3571249523, 2.385776825, 4.12512219, 2.41038961],
    ),
    "RR": (
        [-0.8893113339, -1.854938371, 0.06062462182, 0.5035263213],
        [0.325584765, 2.194616977, 3.878676471, 0.06073926074],
    ),
    "MD": ([-20, 2.1], [40.50802316, 1.333333333]),
    "SMD": ([-0.3551696409, 1.055131222], [0.01306467554, 0.6628548974]),
}


@pytest.mark.parametrize("measure", ESCALC)
def test_effect_sizes(measure):
    found = pp.effect_sizes(measure, MEANS if "MD" in measure else TABLES)
    assert (
        pytest.approx(np.array(ESCALC[measure]), rel=1e-8) == found.select("yi", "vi").to_numpy().T
    )


def test_effect_sizes_from_a_file_with_a_gap(tmp_path):
    (path := tmp_path / "t.csv").write_text("study;a;b;c;d\nx;4;119;11;128\ny;;5;3;9\n")
    found = pp.effect_sizes("or", path, ai="a", bi="b", ci="c", di="d")
    assert found.select("study", "yi").rows() == [
        ("x", pytest.approx(ESCALC["OR"][0][0])),
        ("y", None),
    ]


@pytest.mark.parametrize(
    ("change", "columns", "words"),
    [
        ({"ai": [4, 21, 0, 10]}, {}, "In row 2"),
        ({}, {"events": "ai"}, "takes the columns"),
        ({"yi": [0] * 4}, {}, "already"),
    ],
)
def test_bad_tables(change, columns, words):
    with pytest.raises(pp.InputError, match=words):
        pp.effect_sizes("OR", TABLES | change, **columns)


def bcg(terms="", **options):
    names = {"ai": "ill", "n1i": "vaccinated", "ci": "ill_controls", "n2i": "controls"}
    return pp.fit(
        f"yi | var(vi) ~ {terms}(1 | trial)",
        pp.effect_sizes("RR", pp.example("bcg_trials"), **names),
        **options,
    )


@pytest.mark.parametrize(
    ("terms", "tau", "share"), [("", 0.5596815, 0.9222139), ("latitude + ", 0.2763235, 0.6839313)]
)
def test_heterogeneity(terms, tau, share):
    found = bcg(terms, method="reml").heterogeneity()
    assert found["median"][:2].to_list() == pytest.approx([tau, share], abs=5e-5)
    if not terms:
        assert found.row(2)[-3::2] == pytest.approx((-1.8667, 0.4376), abs=1e-3)


def test_the_interval_of_i_squared_follows_that_of_tau():
    fit, within = bcg(), 0.5596815**2 * (1 / 0.9222139 - 1)
    tau, share = (np.array(row[-3:]) for row in fit.heterogeneity().rows()[:2])
    assert tau == pytest.approx(fit.population().row(-1)[-3:], rel=0.005)
    assert share == pytest.approx(tau**2 / (tau**2 + within), abs=1e-3)


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def test_a_journals_forest():
    figure = bcg(method="reml").plot.forest(transform="exp", order="data")
    (ax,) = figure.axes
    assert [tick.get_text() for tick in ax.get_yticklabels()][:13] == pp.example("bcg_trials")[
        "trial"
    ].to_list()
    assert {"0.41 [0.13, 1.26]", "5.1%", "0.49 [0.34, 0.70]", "0.49 [0.15, 1.55]"} <= set(
        texts(figure)
    )
    assert ax.get_xscale() == "log" and any(list(line.get_xdata()) == [1, 1] for line in ax.lines)


def test_a_subgroups_mean_is_its_prediction():
    fit = bcg("allocation + ", method="reml")
    own = by(fit.population(), "parameter")["Intercept"]
    shown = texts(fit.plot.forest(by="allocation", transform="exp"))
    assert (
        "{:.2f} [{:.2f}, {:.2f}]".format(*np.exp([own["mean"], own["lower"], own["upper"]]))
        in shown
    )
    with pytest.raises(pp.InputError, match="in the formula"):
        bcg().plot.forest(by="allocation")


def test_control_limits_hold_their_share_and_name_who_is_beyond():
    rng = np.random.default_rng(0)
    n = rng.integers(100, 2000, 400)
    deaths = rng.binomial(n, np.where(np.arange(400) == 7, 0.2, 0.05))
    data = pl.DataFrame({"h": [f"h{j}" for j in range(400)], "deaths": deaths, "n": n})
    figure = pp.fit("deaths | trials(n) ~ (1 | h)", data).plot.precision()
    for line, chance in zip(figure.axes[0].lines[1:], (0.025, 0.975, 0.001, 0.999), strict=True):
        size, limit = line.get_data()
        assert (
            np.abs(
                limit * size - stats.binom.ppf(chance, size.round(), deaths.sum() / n.sum())
            ).max()
            < 0.7
        )
    assert "h7" in texts(figure)


def test_control_limits_allow_for_each_groups_mix_of_rows():
    rng, late = np.random.default_rng(0), np.arange(1200) % 2
    n = np.where(late, 950, rng.integers(20, 200, 1200))
    data = {
        "g": np.arange(1200) // 2,
        "late": late,
        "n": n,
        "k": rng.binomial(n, np.where(late, 0.02, 0.3)),
    }
    (ax,) = pp.fit("k | trials(n) ~ late + (1 | g)", data).plot.precision().axes
    x, y = ax.collections[-1].get_offsets().T
    low, high = (np.interp(x, *line.get_data()) for line in ax.lines[1:3])
    assert ((y < low) | (y > high)).mean() == pytest.approx(0.05, abs=0.025)


def test_weights_of_nested_studies_give_the_mean():
    rng = np.random.default_rng(0)
    lab = np.repeat(range(4), [1, 2, 3, 9])
    data = {"lab": lab, "id": range(15), "y": rng.normal(lab), "v": rng.uniform(0.1, 1, 15)}
    fit = pp.fit("y | var(v) ~ (1 | lab) + (1 | id)", data, priors={"sd": 0.7})
    shown = texts(fit.plot.forest(factor="id", order="data"))
    weights = [float(text[:-1]) / 100 for text in shown if re.fullmatch(r"[\d.]+%", text)][:15]
    assert weights @ data["y"] == pytest.approx(fit.population()["mean"][0], abs=0.005)


def test_effects_without_a_variance_get_the_plain_forest():
    fit = bcg(effects="student_t(2)")
    assert "a new group" in texts(fit.plot.forest())
    with pytest.raises(pp.InputError, match="have a variance"):
        fit.heterogeneity()


BCG = {"ai": "ill", "n1i": "vaccinated", "ci": "ill_controls", "n2i": "controls"}


def trials():
    return pp.effect_sizes("RR", pp.example("bcg_trials"), **BCG)


def test_a_common_effects_forest_weighs_by_precision():
    y, v = trials().select("yi", "vi").to_numpy().T
    mean = np.average(y, weights=1 / v)
    ends = np.exp(mean + np.array([0, -1.96, 1.96]) / np.sqrt(np.sum(1 / v)))
    q = np.sum((y - mean) ** 2 / v)
    fit = pp.fit("yi | var(vi) ~ 1", trials())
    shown = texts(fit.plot.forest(transform="exp", order="data"))
    weights = [text for text in shown if re.fullmatch(r"[\d.]+%", text)]
    assert weights == [f"{w:.1%}" for w in (*(1 / v / np.sum(1 / v)), 1)]
    assert "{:.2f} [{:.2f}, {:.2f}]".format(*ends) in shown
    assert f"Common effect. Q = {q:.2f}, df = 12, p < 0.001, I² = {1 - 12 / q:.0%}" in shown
    dots = fit.plot.precision().axes[0].collections[-1].get_offsets()
    np.testing.assert_allclose(dots, np.transpose([y, v**0.5]))
    with pytest.raises(pp.InputError, match="Raise most"):
        fit.plot.forest(most=12)


def test_a_common_effect_within_each_subgroup():
    fit = pp.fit("yi | var(vi) ~ allocation", trials(), priors={"coef": "flat"})
    shown = texts(fit.plot.forest(by="allocation", transform="exp"))
    for rows in trials().partition_by("allocation"):
        weights = 1 / rows["vi"].to_numpy()
        mean = np.average(rows["yi"], weights=weights)
        ends = np.exp(mean + np.array([0, -1.96, 1.96]) / weights.sum() ** 0.5)
        assert "{:.2f} [{:.2f}, {:.2f}]".format(*ends) in shown


@pytest.mark.parametrize("terms", ["1", "(1 | trial)", "latitude", "latitude + (1 | trial)"])
def test_eggers_test_is_the_intercept_of_scores_on_precisions(terms):
    y, v, latitude = trials().select("yi", "vi", "latitude").to_numpy().T
    x = np.array([v**0, v**-0.5, *([latitude / v**0.5] if "latitude" in terms else [])]).T
    coefficients, (squares,), *_ = np.linalg.lstsq(x, y / v**0.5)
    df = 13 - x.shape[1]
    t = coefficients[0] / np.sqrt(squares / df * np.linalg.inv(x.T @ x)[0, 0])
    (ax,) = pp.fit(f"yi | var(vi) ~ {terms}", trials()).plot.precision().axes
    expected = f"t = {t:.2f}, df = {df}, p = {2 * stats.t.sf(abs(t), df):.2g}"
    assert ax.get_title("left").endswith(expected)


def test_equal_errors_have_no_test_of_asymmetry():
    (ax,) = pp.fit("y | se(1) ~ 1", {"y": [1, 2, 4, 3]}).plot.precision().axes
    assert "Egger" not in ax.get_title("left")


def test_a_clipped_interval_ends_in_arrows_and_keeps_its_numbers():
    data = {"g": list("abcd"), "y": [0.1, 0.3, 0.2, 0.4], "se": [0.1, 0.1, 0.1, 50]}
    figure = pp.fit("y | se(se) ~ (1 | g)", data, priors={"sd": 0.1}).plot.forest(order="data")
    (ax,) = figure.axes
    low, high = ax.get_xlim()
    arrows = {m: line.get_xydata()[0] for line in ax.lines if (m := line.get_marker()) in "<>"}
    assert -2 < low < arrows["<"][0] < 0 and 0.5 < arrows[">"][0] < high < 2
    assert arrows["<"][1] == arrows[">"][1] == 3
    assert "0.400 [-97.598, 98.398]" in texts(figure)


def test_a_files_whole_numbers_stay_numbers_and_its_labels_as_typed(tmp_path):
    trials = example("bcg_trials").with_columns(
        code=pl.int_range(13).cast(pl.String).str.zfill(2),
        section=pl.format("2.{}0", pl.int_range(13)),
        notes=pl.format("3,{}", pl.int_range(13)),
    )
    trials.write_csv(path := tmp_path / "trials.csv")
    assert pp.effect_sizes("RR", path, **BCG).equals(pp.effect_sizes("RR", trials, **BCG))


def test_equal_arms_that_happen_to_add_up_are_no_total(tmp_path):
    rows = (f"{name},5,1,{n},4,1,{n}\n" for name, n in zip("ABC", (12, 13, 25), strict=True))
    (path := tmp_path / "trials.csv").write_text(
        "study,m1i,sd1i,n1i,m2i,sd2i,n2i\n" + "".join(rows)
    )
    assert pp.effect_sizes("MD", path)["yi"].to_list() == [1, 1, 1]


def test_a_row_of_totals_is_no_study(tmp_path):
    trials = example("bcg_trials").select("trial", *BCG.values())
    total = trials.sum().with_columns(trial=pl.lit("All"))
    pl.concat([trials, total]).write_csv(path := tmp_path / "trials.csv")
    with pytest.raises(pp.InputError, match=r"Line 15 .* totals"):
        pp.effect_sizes("RR", path, **BCG)
    with pytest.raises(pp.InputError, match="No encoding"):
        pp.effect_sizes("RR", path, encoding="klingon", **BCG)


def test_a_table_keeps_its_categories_and_dates(tmp_path):
    risk = pd.Categorical(["low", "high", "mid", "low"], ["low", "mid", "high"], ordered=True)
    table = pd.DataFrame(TABLES | {"risk": risk, "day": pd.date_range("2024-01-01", periods=4)})
    assert pp.effect_sizes("OR", table)["risk"].equals(table["risk"])
    table.to_parquet(path := tmp_path / "trials.parquet")
    main(["effect-sizes", str(path), "OR", "--out", str(out := tmp_path / "sizes.json")])
    assert "2024-01-02" in out.read_text()
