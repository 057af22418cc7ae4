"""Which rows an answer is about, how much each counts, and in what unit."""

import numpy as np
import polars as pl
import pytest
from helpers import EXAMPLES, assert_same, by, example
from scipy import stats

import partialpool as pp
from partialpool.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::partialpool.ExtrapolationWarning")
POLL = "agree | trials(asked) ~ degree + (1 | age) + (1 | region)"


@pytest.fixture(scope="module")
def poll():
    return pp.fit(POLL, example("poll"))


def catches():
    rng, site = np.random.default_rng(0), np.arange(60) % 6
    nights = rng.integers(1, 40, 60) * (1 + 5 * (site == 0))
    caught = rng.poisson(nights * np.where(site == 0, 0.2, 2))
    return pl.DataFrame(
        {"site": site, "year": np.arange(60) // 6, "nights": nights, "caught": caught}
    )


@pytest.mark.parametrize(
    "formula",
    [
        "caught | exposure(nights) ~ year + (1 | site)",
        "caught ~ year + offset(log(nights)) + (1 | site)",
    ],
)
def test_an_average_of_counts_is_their_rate_however_the_rows_come(formula):
    data = catches()
    fit, rate = pp.fit(formula, data, family="poisson"), data["caught"].sum() / data["nights"].sum()
    for table in fit.average(), fit.average(data), fit.average(data, weights="nights"):
        assert table["mean"][0] == pytest.approx(rate, rel=0.005)
        assert table["unit"][0] == "caught per unit of nights"
    alike = fit.average(data.drop("nights"))["mean"][0]
    assert alike == pytest.approx((data["caught"] / data["nights"]).mean(), rel=0.1)
    assert "caught per unit of nights" in {ax.get_ylabel() for ax in fit.plot.curves("year").axes}


def test_the_share_of_a_census_in_regions_that_were_never_polled(poll):
    census = example("census")
    unseen = census.filter(~pl.col("region").is_in(example("poll")["region"].implode()))
    share = unseen["people"].sum() / census["people"].sum()
    assert poll.average(census, weights="people")["new_group_share"][0] == pytest.approx(share)
    assert poll.effect("degree", rows=census, weights="people")["new_group_share"][
        0
    ] == pytest.approx(share)
    assert poll.average()["new_group_share"][0] == 0


LABELS = ["r03", "18-29", "St. Louis", "Zürich", "-20C", "A+", "1.5 mg"]


def labelled_fit(labels):
    rng = np.random.default_rng(0)
    return pp.fit("y ~ (1 | g)", {"g": labels * 3, "y": rng.normal(size=3 * len(labels))})


@pytest.mark.parametrize(
    "label", ["R03", "r3", "r_03", "18\N{EN DASH}29", "18 - 29", "st louis", "Zurich"]
)
def test_a_label_that_is_spelt_otherwise_is_refused(label):
    fit = labelled_fit(LABELS)
    for call in fit.predict, fit.average:
        with pytest.raises(pp.InputError, match="Spell the labels"):
            call({"g": [LABELS[0], label]})


def test_labels_whose_marks_have_a_meaning_are_new_groups():
    new = ["20C", "A-", "A", "1.05 mg", "182-9", "r30"]
    assert labelled_fit(LABELS).predict({"g": new})["new_group"].all()
    assert labelled_fit(["aB3", "Ab3", "xY7"]).predict({"g": ["XY7"]})["new_group"].all()


def test_a_factor_of_which_no_label_matches_is_refused(poll):
    with pytest.raises(pp.InputError, match="No label of 'region'"):
        poll.average(example("census").with_columns(region="zone " + pl.col("region")))


@pytest.mark.parametrize(("separator", "mark"), [(",", ","), (";", "."), (";", " ")])
def test_a_census_is_read_with_its_marks_for_thousands(poll, separator, mark, tmp_path):
    census = example("census").with_columns(pl.col("people") % 9000 + 1)
    people = [f"{count:,}".replace(",", mark) for count in census["people"]]
    census.with_columns(people=pl.Series(people)).write_csv(
        path := tmp_path / "c.csv", separator=separator
    )
    assert poll.average(path, weights="people").equals(poll.average(census, weights="people"))


def test_a_census_with_a_row_of_totals_is_refused(poll, tmp_path):
    census = example("census")
    total = census[:1].with_columns(
        region=pl.lit("Country"), people=pl.lit(census["people"].sum(), pl.Int64)
    )
    pl.concat([census, total]).write_csv(path := tmp_path / "census.csv")
    with pytest.raises(pp.InputError, match=r"Line 162 .*totals"):
        poll.average(path, weights="people")


def test_an_average_by_a_predictor_points_to_effect(poll, capsys, recwarn):
    poll.average(by="region")
    assert not recwarn
    with pytest.warns(pp.DataWarning, match=r"over its own rows.*effect\('degree'\)"):
        poll.average(by="degree")
    main(["average", str(EXAMPLES / "poll.csv"), POLL, "--by", "degree"])
    assert "Note: Each value of 'degree'" in capsys.readouterr().err


def lives(batches=15, each=18):
    rng, batch = np.random.default_rng(0), np.repeat(np.arange(batches), each)
    heat, load = 3 * batch / batches, 1 + 3 * (np.arange(len(batch)) % 2)
    hours = rng.weibull(4, len(batch)) * np.exp(7 - heat) / load
    return pl.DataFrame({"batch": batch, "heat": heat, "load": load, "hours": hours})


@pytest.mark.parametrize("batches", [15, 300])
def test_the_lives_of_a_population_are_those_of_all_its_rows(batches):
    data = lives(batches).filter(load=1)
    for labels in pl.col("batch"), -pl.col("batch"):
        fit = pp.fit("hours ~ heat + (1 | batch)", data.with_columns(labels), family="weibull")
        found = fit.life()["median"].to_numpy()
        assert found == pytest.approx(np.quantile(data["hours"], [0.1, 0.5]), rel=0.1)


def test_each_value_of_an_offset_has_its_own_lives():
    fit = pp.fit("hours ~ heat + offset(-log(load))", lives(), family="weibull")
    light, heavy = (
        fit.life(shares=[0.5], at={"heat": 1, "load": load})["median"][0] for load in (1, 4)
    )
    assert (
        light == pytest.approx(4 * heavy) == pytest.approx(np.exp(6) * np.log(2) ** 0.25, rel=0.05)
    )
    both = fit.life(shares=[0.5], at={"heat": 1})
    assert both["median"].to_list() == pytest.approx([heavy, light])
    assert both["group"].str.contains("load").all()


def test_a_forest_shows_each_study_at_its_own_moderators():
    rng, study = np.random.default_rng(0), np.arange(14) // 2
    dose, variance = rng.uniform(20, 40, 14), rng.uniform(0.01, 0.04, 14)
    y = rng.normal(0.02 * dose, variance**0.5)
    data = {"study": study, "dose": dose, "y": y, "v": variance}
    fit = pp.fit("y | var(v) ~ dose + (1 | study)", data)
    (ax,) = fit.plot.forest(order="label").axes
    squares = [
        line.get_xdata()[0]
        for line in ax.lines
        if line.get_marker() == "s" and len(line.get_xdata())
    ]
    assert squares == pytest.approx(
        np.bincount(study, y / variance) / np.bincount(study, 1 / variance)
    )
    doses = np.bincount(study, dose / variance) / np.bincount(study, 1 / variance)
    assert_same(fit.heterogeneity()[-1], fit.predict({"study": [99], "dose": [doses.mean()]}))
    assert "own moderators" in fit.plot.forest(most=5).axes[0].get_xlabel()


@pytest.mark.parametrize("response", ["I(1 / ms)", "I(-1000 / ms)"])
def test_the_mean_of_a_reciprocal_response_is_near_the_rows_own(response):
    rng, subject = np.random.default_rng(0), np.arange(600) % 20
    ms = 1000 / np.maximum(rng.normal(rng.normal(2, 0.2, 20)[subject], 0.45), 0.4)
    fit = pp.fit(f"{response} ~ (1 | subject)", {"subject": subject, "ms": ms})
    row = fit.average().row(0, named=True)
    assert 0.95 * ms.mean() < row["lower"] < row["upper"] < 1.05 * ms.mean()
    far = fit.predict({"subject": [99]}, 0.999999, "observation", scale="data").row(0, named=True)
    assert row["unit"] == "ms" and far["lower"] > 0 and far["upper"] == np.inf


def test_an_ordinal_hazard_ratio_is_that_of_the_hazards():
    shares = (np.arange(400) + 0.5) / 400
    times = np.concatenate([stats.expon.ppf(shares), stats.expon.ppf(shares, scale=1 / 3)])
    data = {"treated": np.arange(800) // 400, "period": np.ceil(times / 0.2).clip(1, 6)}
    fit = pp.fit("period ~ treated", data, family="ordinal", link="cloglog")
    ratio = by(fit.population(transform="exp"), "parameter")["treated"]
    assert ratio["lower"] < ratio["median"] < ratio["mean"] < ratio["upper"]
    assert ratio["median"] == pytest.approx(3, rel=0.03)


@pytest.mark.parametrize("formula", ["y ~ (1 | g)", "y | weights(w) ~ arm + (1 | g)"])
@pytest.mark.parametrize("family", ["normal", "lognormal"])
def test_rows_that_were_merged_while_reading_count_as_before(formula, family):
    y = [1.0, 1.2, 0.8, 1.1, 0.9, 1, 1.3, 0.7, 5, 5.2, 9, 9.1]
    data = pl.DataFrame(
        {"g": list("aaaaaaaabbcc"), "y": y, "arm": list("ab") * 6, "w": [0.5, 1, 1] * 4}
    )
    eager, lazy = (pp.fit(formula, rows, family=family) for rows in (data, data.lazy()))
    assert_same(lazy.average(), eager.average(), within=0.15)


@pytest.mark.parametrize(
    ("ratings", "codes"),
    [
        ([1, 2, 3, 4, 5], [8]),
        ([1, 2, 3, 4, 5], [8, 9]),
        ([1, 2, 3, 4], [-1]),
        ([-3, -2, -1, 1, 2, 3], []),
    ],
)
def test_codes_for_no_answer_are_told_from_ratings(ratings, codes, recwarn):
    y = np.random.default_rng(0).choice(ratings + codes, 200)
    fit = pp.fit("y ~ 1", {"y": y}, family="ordinal")
    assert len(fit.population()) == len(ratings) - 1
    assert any("missing answer" in str(warning.message) for warning in recwarn) == bool(codes)


def test_a_huge_rating_is_one_more_level():
    fit = pp.fit("y ~ 1", {"y": [1.0, 2, 3, 1e17] * 3}, family="ordinal")
    assert len(fit.population()) == 3
