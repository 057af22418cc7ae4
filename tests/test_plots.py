"""Pictures show the numbers of the tables, and users' text as it was typed."""

import io
import os
import subprocess
import sys
import warnings

import numpy as np
import polars as pl
import pytest
from helpers import EXAMPLES, by, example
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.text import Text
from scipy import stats

import partialpool as pp
from partialpool.cli.main import main

SCHOOLS = "effect | se(se) ~ (1 | school)"
SD = "sd(Intercept|school)"
PICTURES = "forest shrinkage intervals ranks hyperparameters joint means_by_sd checks sensitivity"


@pytest.fixture(scope="module")
def schools():
    priors = {"Intercept": "normal(0, 5)", "sd": "half_cauchy(5)"}
    return pp.fit(SCHOOLS, example("eight_schools"), priors=priors)


@pytest.fixture(scope="module")
def cells():
    return pp.fit("capacity ~ cycle + (cycle | cell)", example("twelve_cells"), tolerance=0.05)


def drawn(figure):
    """Its texts. Any warning is an error, as is a letter that no font has."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if not os.environ.get("CI"):  # where the font is sure to be
            warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(io.BytesIO(), format="png", dpi=40)
    return [text.get_text() for text in figure.findobj(Text) if text.get_visible()]


def line(ax, name):
    return next(line for line in ax.lines if line.get_label() == name).get_data()


def test_a_forest_puts_each_interval_beside_its_label():
    fit = pp.fit("fade ~ (1 | cell)", example("eight_cells"))
    (ax,) = fit.plot.forest(level=0.8).axes
    *labels, population, new = [label.get_text() for label in ax.get_yticklabels()]
    assert (population, new) == ("population", "a new group")
    for bars, pooling in zip(ax.collections, ("none", "partial"), strict=False):
        table = by(fit.groups(0.8, pooling), "group")
        for (low, y), (high, _) in bars.get_segments():
            row = table[labels[round(y)]]
            assert (low, high) == (row["lower"], row["upper"])
    expected = [fit.population(0.8)[0], fit.predict({"cell": ["new"]}, 0.8)]
    for segment, row in zip(ax.collections[2].get_segments(), expected, strict=True):
        assert segment[:, 0] == pytest.approx(row.select("lower", "upper").row(0), abs=0.005)


def test_shrinkage_runs_from_the_raw_value_to_the_pooled_one(schools):
    (ax,) = schools.plot.shrinkage().axes
    table = example("eight_schools").with_columns(schools.groups()["mean"])
    expected = {(row["effect"], row["mean"]) for row in table.to_dicts()}
    found = zip(line(ax, "unpooled")[1], line(ax, "partially pooled")[1], strict=True)
    np.testing.assert_allclose(sorted(found), sorted(expected))


def test_the_densities_are_those_of_a_direct_integral(schools):
    ax = schools.plot.hyperparameters(SD).axes[0]
    y, se = example("eight_schools").select("effect", "se").to_numpy().T

    def density(taus):
        covariances = (25 + np.diag(se**2 + tau**2) for tau in taus)
        likelihood = [stats.multivariate_normal(cov=cov).pdf(y) for cov in covariances]
        return likelihood * stats.halfcauchy(0, 5).pdf(taus)

    tau, shown = line(ax, "posterior")
    grid = np.linspace(0, 60, 601)
    np.testing.assert_allclose(shown, density(tau) / np.trapezoid(density(grid), grid), atol=0.004)
    tau, shown = line(ax, "prior")
    np.testing.assert_allclose(shown, stats.halfcauchy(0, 5).pdf(tau))


def test_contours_hold_their_share_of_the_draws():
    formula, rats = "tumours | trials(rats) ~ (1 | experiment)", example("rat_tumours")
    fit = pp.fit(formula, rats, family="beta-binomial")
    outlines = fit.plot.joint("alpha", "beta").findobj(ContourSet)[-1].get_paths()
    draws = fit.draws(10_000, groups=False, seed=0).select("alpha", "beta").to_numpy()
    shares = [Path(outline.vertices).contains_points(draws).mean() for outline in outlines]
    assert shares == pytest.approx([0.95, 0.8, 0.6, 0.4, 0.2], abs=0.02)


def test_means_by_sd_follow_the_textbook_formula(schools):
    y, se = example("eight_schools").select("effect", "se").to_numpy().T
    lines = schools.plot.means_by_sd().axes[0].lines
    for i, tau in enumerate(lines[0].get_xdata()):
        weights = 1 / (se**2 + tau**2)
        mean = weights @ y / (weights.sum() + 1 / 25)
        shown = sorted(line.get_ydata()[i] for line in lines)
        assert shown == pytest.approx(sorted(mean + tau**2 * weights * (y - mean)))


def test_curves_show_the_data_and_the_crossing_of_the_chosen_groups(cells):
    figure = cells.plot.curves(threshold=0.8, relative=True, groups=["c09", "c02"])
    lives = by(cells.crossing("cycle", 0.8, relative=True), "group")
    for ax, cell in zip(figure.axes, ["c09", "c02"], strict=True):
        own, life = example("twelve_cells").filter(cell=cell), lives[cell]
        assert ax.get_title("left") == cell
        np.testing.assert_allclose(line(ax, "data"), own.select("cycle", "capacity").to_numpy().T)
        assert line(ax, "crossing")[0] == pytest.approx([life["lower"], life["upper"]], rel=0.03)


@pytest.mark.parametrize("picture", PICTURES.split())
def test_a_picture_keeps_to_the_axes_that_it_is_given(picture, schools):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert getattr(schools.plot, picture)(ax=right) is figure
    assert right.has_data() or any(child.has_data() for child in right.child_axes)
    assert not left.has_data()
    assert figure.axes == [left, right]


@pytest.mark.parametrize("picture", ["forest", "shrinkage", "ranks", "means_by_sd"])
@pytest.mark.desktop
def test_labels_stay_text(picture):
    labels = ["서울", "$x^$", "a" * 300 + "z", "<b>", "d"]
    fit = pp.fit("값 | se(s) ~ (1 | 공장)", {"값": range(5), "s": [1, 2, 3, 4, 5], "공장": labels})
    texts = drawn(getattr(fit.plot, picture)())
    assert {"서울", r"\$x^\$", "<b>"} <= set(texts)
    assert any(text.endswith("az") and len(text) <= 31 for text in texts)


def test_many_groups_are_thinned_and_the_picture_says_so():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(0, 2, 100_000), "s": rng.uniform(1, 2, 100_000), "g": range(100_000)}
    fit = pp.fit("y | se(s) ~ (1 | g)", data)
    for picture in (fit.plot.forest, fit.plot.shrinkage, fit.plot.intervals, fit.plot.means_by_sd):
        texts = drawn(picture())
        assert any("of 100,000 groups" in text for text in texts)
        assert len(texts) < 200


def test_the_funnel_marks_each_form():
    findings = pp.funnel(sampler="metropolis", draws=2000)
    figure = findings.plot()
    for ax, row in zip(figure.axes, findings.table.to_dicts(), strict=True):
        assert ax.get_title("left").startswith(row["parameterization"])
        below = (line(ax, "draws")[1] < ax.lines[-1].get_ydata()[0]).mean()
        assert below == pytest.approx(row["neck_share"], abs=0.01)


def test_a_study_shows_each_method_s_coverage(schools):
    study = pp.study(SCHOOLS, example("eight_schools").drop("effect"), schools, replicates=6)
    shown = {c.get_label(): c.lines[0].get_ydata()[0] for c in study.plot().axes[0].containers}
    assert shown == {
        row["method"]: 100 * row["coverage"]
        for row in study.table.filter(factor="school").to_dicts()
    }


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_the_command_writes_by_the_ending(name, start, tmp_path):
    main(["plot", str(EXAMPLES / "eight_schools.csv"), SCHOOLS, "--out", str(tmp_path / name)])
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_fit_alone_does_not_load_matplotlib():
    code = (
        f"import sys, partialpool.cli.main as m; m.main(['fit', {str(EXAMPLES / 'eight_schools.csv')!r}, {SCHOOLS!r}]);"
        "sys.exit('matplotlib' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_an_axis_of_dates_says_where_its_days_start():
    cells = example("twelve_cells")
    dated = cells.with_columns(day=pl.date(2024, 3, 1) + pl.duration(days=pl.col("cycle")))
    fit = pp.fit("capacity ~ day + (1 | cell)", dated)
    assert "days from 2024-03-01" in drawn(fit.plot.curves("day"))
    assert "days from 2024-03-01" in drawn(fit.backtest("day").plot())
