"""The probability plot of a life test."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import partialpool as pp
from partialpool.analysis.lives.positions import plotting_positions
from partialpool.cli.main import main

FORMULA = "hours | cens(running) ~ volts"
SHARE_AT = {"weibull": lambda height: -np.expm1(-np.exp(height)), "lognormal": stats.norm.cdf}
SHARE_AT["gamma"] = SHARE_AT["weibull"]


def life_test():
    rng = np.random.default_rng(0)
    volts = np.repeat([1, 2], 30)
    life = 2000 / volts * rng.weibull(2, 60)
    stop = rng.uniform(500, 3000, 60)
    return pl.DataFrame({"volts": volts, "hours": life.clip(max=stop), "running": life > stop})


@pytest.mark.parametrize("family", SHARE_AT)
def test_the_dots_are_kaplan_and_meiers_and_the_band_holds_the_intervals_of_life(family):
    data = life_test()
    fit = pp.fit(FORMULA, data, family=family)
    (ax,) = fit.plot.life(level=0.9).axes
    table = fit.life(shares=[0.1], level=0.9)
    assert [key.get_text() for key in ax.figure.legends[0].get_texts()] == table["group"].to_list()
    for i, (rows, b10) in enumerate(zip(data.partition_by("volts"), table.to_dicts(), strict=True)):
        line, dots, _ = ax.lines[3 * i : 3 * i + 3]
        failures = rows.filter(~pl.col("running"))["hours"].sort().to_numpy()
        seen = stats.CensoredData.right_censored(rows["hours"], rows["running"])
        steps = np.append(0, stats.ecdf(seen).cdf.evaluate(failures))
        assert dots.get_xdata() == pytest.approx(failures)
        assert SHARE_AT[family](dots.get_ydata()) == pytest.approx((steps[1:] + steps[:-1]) / 2)
        ages, heights = line.get_data()
        outline = ax.collections[i].get_paths()[0].vertices
        edges = [[end(outline[outline[:, 0] == age, 1]) for age in ages] for end in (max, min)]
        for edge, end in zip((*edges, heights), ("lower", "upper", "median"), strict=True):
            height = np.interp(np.log(b10[end]), np.log(ages), edge)
            assert SHARE_AT[family](height) == pytest.approx(0.1, rel=0.02)


def test_units_found_failed_are_placed_by_turnbulls_estimate():
    """The likelihood is p1 (p1 + p2) p2 p3^2 with its maximum at (0.3, 0.3, 0.4), by hand."""
    y = np.array([1, 2, 2.5, 3, 4])
    ages, shares = plotting_positions(y, np.array([0, 0, -1, 1, 0]), np.ones(5))
    assert ages.tolist() == [1, 2, 4]
    assert shares == pytest.approx([0.15, 0.45, 0.8], abs=1e-4)


@pytest.mark.parametrize("family", ["weibull", "lognormal"])
def test_a_weight_is_so_many_units(family):
    tally = pl.DataFrame({"hours": [10.0, 20, 30, 50], "units": [1, 3, 2, 4]})
    (ax,) = pp.fit("hours | weights(units) ~ 1", tally, family=family).plot.life().axes
    assert SHARE_AT[family](ax.lines[1].get_ydata()) == pytest.approx([0.05, 0.25, 0.5, 0.8])


def test_a_use_condition_has_a_line_and_no_dots(tmp_path):
    fit = pp.fit(FORMULA, life_test(), family="weibull")
    line, dots, _ = fit.plot.life(at={"volts": 0.5}).axes[0].lines
    assert len(line.get_xdata()) and not len(dots.get_xdata())
    life_test().write_csv(path := tmp_path / "test.csv")
    out = tmp_path / "life.svg"
    options = ["--family", "weibull", "--at", "volts=0.5", "--out", str(out)]
    main(["plot", str(path), FORMULA, "life", *options])
    assert "Weibull paper" in out.read_text()
    with pytest.raises(pp.InputError, match="needs lives"):
        pp.fit("hours ~ volts", life_test()).plot.life()
