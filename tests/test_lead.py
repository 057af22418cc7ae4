"""What the summary says first, against numbers that were worked out without it."""

import re

import numpy as np
import polars as pl
import pytest
from helpers import example
from scipy import stats

import partialpool as pp
from partialpool.analysis.headline import comparisons

NUMBER = r"(-?\d+\.?\d*)%?"


def lead(fit):
    return " ".join(fit.summary(notes=False).partition("1. Observations")[0].split())


def numbers(pattern, text):
    """A # in the pattern stands for a number."""
    return np.array(re.findall(pattern.replace("#", NUMBER), text), float)


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(60), 3)
    week = np.tile([0, 4, 8], 60)
    treated = patient % 2
    y = 20 + 0.5 * week * treated + rng.normal(0, 2, 60)[patient] + rng.normal(size=180)
    columns = {"patient": patient, "week": week, "y": y, "age": rng.uniform(20, 70, 60)[patient]}
    return pl.DataFrame(columns).with_columns(
        arm=np.where(treated, "drug", "control"),
        sex=np.where(patient % 3, "f", "m"),
        visit=pl.format("v{}", "week"),
    )


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("sex + visit * arm", [("arm", "visit"), ("sex", None)]),
        ("week * arm + age", [("arm", "week"), ("age", None)]),
        ("age + week + arm", [("arm", None), ("age", None), ("week", None)]),
        ("log(age) + week + I(week^2)", [("age", None), ("week", None)]),
        ("1", []),
    ],
)
def test_the_formula_decides_what_is_compared(right, expected, visits):
    data = pp.fit(f"y ~ {right} + (1 | patient)", visits)._result.engine.data
    assert [(found.column, found.by) for found in comparisons(data)] == expected


@pytest.mark.parametrize(
    "right", ["visit * arm + (1 | patient)", "arm * factor(week) + (week | patient)"]
)
def test_a_trial_gives_the_difference_of_the_arms_means_at_each_visit(right, visits):
    told = lead(pp.fit(f"y ~ {right}", visits))
    assert re.findall(r"At \w+ = v?(\d) it", told) == ["0", "4", "8"]
    means = visits.pivot("arm", index="visit", values="y", aggregate_function="mean")
    shown = numbers("it is # with arm = drug, against # with control", told)
    np.testing.assert_allclose(shown, means.select("drug", "control").to_numpy(), atol=0.1)
    last = visits.filter(week=8)
    test = stats.ttest_ind(*(last.filter(arm=arm)["y"] for arm in ("drug", "control")))
    ends = numbers(r"higher by # \(# to #\)", told)[-1, 1:]
    assert ends == pytest.approx(test.confidence_interval(), abs=0.2)
    assert "no clear difference" in told.partition("higher by")[0]


def test_an_ab_test_is_told_in_percent_with_its_lift():
    data = example("ab_test")
    told = lead(pp.fit("orders | trials(visits) ~ arm + (arm | country)", data, tolerance=0.1))
    rates = data.with_columns(rate=pl.col("orders") / pl.col("visits"))
    typical = rates.group_by("arm").agg(pl.col("rate").log().mean().exp()).sort("arm")["rate"]
    ((new, control),) = numbers("It is # with arm = new, against # with control", told)
    assert [control, new] == pytest.approx(100 * typical.to_numpy(), abs=0.2)
    # The arms have equal visits in each country, so their totals give the ratio and its error.
    before, after = data.group_by("arm").agg(pl.sum("orders")).sort("arm")["orders"]
    ((lift, low, high),) = numbers(r"a lift of # \(# to #\)", told)
    assert lift == pytest.approx(100 * (after / before - 1), abs=1.5)
    assert high - low == pytest.approx(
        392 * after / before * (1 / before + 1 / after) ** 0.5, rel=0.35
    )


def test_a_rating_is_told_in_points_of_its_scale():
    rng = np.random.default_rng(0)
    warm = np.arange(400) % 2
    stars = 1 + np.digitize(3 * warm + rng.logistic(size=400), [-1.5, 1.5, 4, 6])
    data = {"stars": stars, "temp": np.where(warm, "warm", "cold")}
    (gap,) = numbers("higher by #", lead(pp.fit("stars ~ temp", data, family="ordinal")))
    assert gap == pytest.approx(stars[warm == 1].mean() - stars[warm == 0].mean(), abs=0.04)


def test_a_life_test_gives_b10_and_the_median():
    lives = 1000 * np.random.default_rng(0).weibull(2, 500)
    running = lives > 1200
    data = {"hours": lives.clip(0, 1200), "running": 1 * running}
    told = lead(pp.fit("hours | cens(running) ~ 1", data, family="weibull"))
    censored = stats.CensoredData.right_censored(data["hours"], running)
    expected = stats.weibull_min(*stats.weibull_min.fit(censored, floc=0)).ppf([0.1, 0.5])
    assert numbers("by # ", told) == pytest.approx(expected, rel=0.015)


def test_a_knee_is_a_forecast_in_the_cells_that_stopped_early():
    cells = example("knee_cells")
    fit = pp.fit("capacity ~ knee(cycle | cell)", cells, tolerance=0.3)
    stopped = cells.group_by("cell").agg(pl.max("cycle")).filter(cycle=1000)["cell"]
    told = lead(fit)
    assert re.findall(r"'(c\d+)'", told.partition("a forecast")[2]) == sorted(stopped)
    # Where each cell that ran to the end bends most.
    finished = cells.filter(~pl.col("cell").is_in(stopped.to_list())).partition_by("cell")
    bends = [cell["cycle"][1 + int(np.diff(cell["capacity"], 2).argmin())] for cell in finished]
    assert numbers("at cycle #", told) == pytest.approx([np.mean(bends)], abs=60)


def test_the_table_shows_what_each_group_shrinks_toward():
    """With the SD known, a mean is exactly the blend of its own estimate and its kind's."""
    y = np.array([1.0, 3, 2.5, 9, 6, 8])
    errors = np.array([1, 2, 0.5, 1, 3, 0.7])
    data = {"y": y, "s": errors, "g": list("abcdef"), "kind": list("uuuvvv")}
    text = pp.fit("y | se(s) ~ kind + (1 | g)", data, priors={"sd": 1}).summary(notes=False)
    rows = [line.split()[2:] for line in text.splitlines() if re.match("  [a-f] ", line)]
    mean, _, _, shrinkage, unpooled, toward = np.array(rows, float).T
    weights = (1 / (1 + errors**2)).reshape(2, 3)
    expected = np.average(y.reshape(2, 3), axis=1, weights=weights).repeat(3)
    np.testing.assert_allclose(toward, expected, atol=0.006)
    np.testing.assert_allclose(mean, shrinkage * toward + (1 - shrinkage) * unpooled, atol=0.03)
    assert text.count("~ flat") == 1


def test_labels_in_a_lead_stay_text():
    names = ["<b>old", "new\x1b[31m"]
    fit = pp.fit("y ~ arm", {"y": [1, 5, 2, 6, 1.5, 5.5], "arm": names * 3})
    assert r"arm = new\x1b[31m" in lead(fit)
    assert "\x1b" not in fit.summary()
    assert "with &lt;b&gt;old" in fit._repr_html_()
