"""Inputs that break other tools."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_same, by, grouped, noted

import partialpool as pp

META = "y | se(se) ~ (1 | g)"
RAW = "y ~ (1 | g)"
COUNTS = {
    "binomial": "k | trials(n) ~ (1 | g)",
    "poisson": "k ~ offset(log(n)) + (1 | g)",
    "beta-binomial": "k | trials(n) ~ (1 | g)",
    "gamma-poisson": "k | exposure(n) ~ (1 | g)",
}
count_families = pytest.mark.parametrize("family", COUNTS)


def meta(y, se, **options):
    return pp.fit(META, {"y": y, "se": se, "g": list(range(len(y)))}, **options)


def counts(k, n, family, **options):
    data = {"k": k, "n": n, "g": list(range(len(k)))}
    return pp.fit(COUNTS[family], data, family=family, **options)


def refused(cause):
    return pytest.raises(pp.InputError, match=cause)


def test_groups_that_do_not_differ():
    table = pp.fit(RAW, grouped(a=[1, 2, 3], b=[3, 1, 2], c=[2, 3, 1])).groups()
    np.testing.assert_allclose(table["mean"], 2)
    assert (table["upper"] - table["lower"] > 1).all()


def test_equal_estimates():
    table = meta([7, 7, 7], [1, 1, 1]).groups()
    np.testing.assert_allclose(table["mean"], 7)
    assert table["sd"].is_between(3**-0.5, 1).all()


def test_one_group():
    with refused("nothing to pool"):
        meta([0.4], [0.2])


def test_two_groups():
    assert noted(meta([0.1, 0.7], [0.2, 0.25]), "prior drives")
    with refused("improper"):
        meta([0.1, 0.7], [0.2, 0.25], priors={"sd": "flat"})


def test_one_row_a_group():
    with refused(r"can't be told apart.*se\("):
        pp.fit(RAW, grouped(a=[3], b=[5], c=[4], d=[8]))


@pytest.mark.parametrize("values", [(2, 5, 9), (0.1, 0.7, 1e9 / 3), (4, 4, 4)])
def test_no_noise(values):
    with refused("no noise"):
        pp.fit(RAW, grouped(**{f"g{i}": [value] * 3 for i, value in enumerate(values)}))


@count_families
def test_groups_without_events(family):
    table = counts([0, 0, 3, 5], [10, 200, 40, 50], family).groups()
    assert table["mean"][1] < table["mean"][0]
    assert table["unpooled"].to_list() == pytest.approx([0, 0, 3 / 40, 5 / 50], rel=1e-15)


@count_families
def test_no_events_at_all(family):
    fit = counts([0, 0, 0], [20, 35, 50], family)
    assert (fit.groups()["upper"] > 0.02).all()
    assert noted(fit, "no events")


@pytest.mark.parametrize("family", [f for f in COUNTS if "binomial" in f])
def test_all_successes_mirror_no_events(family):
    none, every = (counts(k, [20, 35, 50], family) for k in ([0, 0, 0], [20, 35, 50]))
    np.testing.assert_allclose(1 - every.groups()["lower"], none.groups()["upper"], rtol=0.01)
    assert noted(every, "only successes")


@pytest.mark.parametrize(
    ("k", "n", "family", "cause"),
    [
        (5, 3, "beta-binomial", "more successes than trials"),
        (-1, 3, "beta-binomial", "whole number"),
        (2.5, 3, "gamma-poisson", "whole number"),
        (1, 3.5, "beta-binomial", "trials must be a whole number"),
        (1, 0, "gamma-poisson", "zero exposure"),
        (0, -1, "gamma-poisson", "negative"),
    ],
)
def test_impossible_counts(k, n, family, cause):
    with refused(f"row 2, .*{cause}"):
        counts([1, k, 2], [10, n, 10], family)


@count_families
def test_none_of_none_is_a_group_without_data(family):
    table = counts([3, 9, 5, 0], [20, 30, 25, 0], family).groups()
    assert_same(table[:3], counts([3, 9, 5], [20, 30, 25], family).groups())
    assert table["unpooled"][3] is None
    assert table["shrinkage"][3] == pytest.approx(1)


@count_families
def test_huge_counts(family):
    k = [3_000_000_000, 3_000_020_000, 2_999_990_000]
    table = counts(k, [10**10] * 3, family).groups()
    alone = np.sqrt((0.21 if "binomial" in family else 0.3) / 1e10)
    assert table["mean"].is_between(0.299999, 0.300002).all()
    assert table["sd"].is_between(alone / np.sqrt(3), alone).all()


@pytest.mark.parametrize("error", [0, -1])
def test_an_error_of_zero_or_less(error):
    with refused("row 1, 'se' is .*above zero"):
        meta([1, 2, 3], [error, 1, 1])


def test_a_tiny_error():
    tiny, small = meta([1, 5, 3], [3e-14, 4, 6]), meta([1, 5, 3], [1e-4, 4, 6])
    assert_same(tiny.groups()[1:], small.groups()[1:])
    assert tiny.groups()["sd"][0] == pytest.approx(3e-14, rel=0.01, abs=0)
    assert noted(tiny, "3e-14")


@pytest.mark.parametrize(("name", "suspect"), [("vi", True), ("variance", True), ("sei", False)])
def test_a_variance_given_as_an_error(name, suspect):
    fit = pp.fit(f"y | se({name}) ~ (1 | g)", {"y": [1, 2, 4], name: [1, 1, 2], "g": [1, 2, 3]})
    assert noted(fit, f"var({name})") == suspect


def test_labels_that_look_like_numbers(tmp_path):
    labels = ["01", "1", "001", "NA", "1e3"]
    path = tmp_path / "labels.csv"
    path.write_text("g,y,se\n" + "".join(f"{g},{i},1\n" for i, g in enumerate(labels)))
    fit = pp.fit(META, path)
    assert {g: row["unpooled"] for g, row in by(fit.groups(), "group").items()} == pytest.approx(
        {g: i for i, g in enumerate(labels)}
    )
    assert noted(fit, "'NA'", "label")


def test_labels_that_nearly_match():
    fit = pp.fit(RAW, {"g": ["A1", "a1", "A1 ", "b", "b"], "y": [1, 2, 3, 4, 6]})
    assert fit.groups().select("group", "n").rows() == [("A1", 2), ("a1", 1), ("b", 2)]
    assert noted(fit, "only in case")


def test_reused_inner_labels():
    rng = np.random.default_rng(0)
    sites = ["north", "north", "south", "south", "a:b", "a"] * 3
    wards = ["1", "2", "1", "2", "c", "b:c"] * 3
    data = {"y": rng.normal(size=18), "site": sites, "ward": wards}
    table = pp.fit("y ~ (1 | site/ward)", data, method="reml").groups()
    inner = table.filter(factor="site:ward")["group"].to_list()
    assert len(set(inner)) == 6
    assert {"north:1", "north:2", "south:1", "south:2"} < set(inner)


@pytest.mark.parametrize("form", ["file", "dict", "pandas", "lazy"])
def test_missing_values(form, tmp_path):
    clean = grouped(a=[1.0, 2.5], b=[4.0, 3.0], c=[7.0, 5.5])
    data = {"g": [*clean["g"], "a", "lost", None], "y": [*clean["y"], None, np.nan, 1.0]}
    if form == "file":
        data = tmp_path / "gaps.csv"
        data.write_text(pl.DataFrame(clean).write_csv() + "a,\nlost,NA\n,1\n")
    convert = {"pandas": pd.DataFrame, "lazy": pl.LazyFrame}.get(form, lambda same: same)
    with pytest.warns(pp.DataWarning, match="3 rows.*'lost'"):
        fit = pp.fit(RAW, convert(data))
    np.testing.assert_allclose(
        fit.groups()["upper"], pp.fit(RAW, clean).groups()["upper"], rtol=1e-6
    )
    assert noted(fit, "3 rows")


@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("read", [str, pd.read_csv])
def test_text_among_numbers(column, read, tmp_path):
    frame = pl.DataFrame({"g": np.arange(50) % 5, "x": np.arange(50), "y": np.arange(50) % 7})
    frame = frame.cast(pl.String)
    frame[39, column] = "12..5"
    frame.write_csv(tmp_path / "typo.csv")
    with refused(rf"'{column}' has '12..5' in row 40"):
        pp.fit("y ~ x + (1 | g)", read(tmp_path / "typo.csv"))


@pytest.mark.parametrize(("term", "value"), [("x", np.inf), ("log(x)", 0), ("sqrt(x)", -1)])
def test_values_that_are_not_finite(term, value):
    with refused("row 3, 'x' is"):
        pp.fit(f"y ~ {term}", {"y": [1, 2, 4, 3], "x": [1, 2, value, 4]})


def test_a_misspelt_column():
    with refused("Did you mean 'capacity'"):
        pp.fit("capcity ~ (1 | g)", {"capacity": [1], "g": [1]})


@pytest.mark.parametrize("family", ["normal", "gamma"])
@pytest.mark.parametrize("lazy", [False, True])
def test_collinear_columns_are_left_out_and_rows_that_need_them_refused(family, lazy):
    rng = np.random.default_rng(0)
    p = rng.uniform(size=30)
    columns = {"y": rng.gamma(5, size=30), "w": rng.normal(size=30), "p": p, "q": 1 - p}
    data = pl.DataFrame(columns).with_columns(
        g=pl.int_range(30) % 5, day=1.7e9 + 86_400 * pl.col("w")
    )
    with pytest.warns(
        pp.DataWarning, match="Left out 'q', 'day'.*'q' is collinear with 'Intercept', 'p'"
    ):
        fit = pp.fit("y ~ p + q + w + day + (1 | g)", data.lazy() if lazy else data, family=family)
    without = pp.fit("y ~ p + w + (1 | g)", data, family=family)
    assert_same(fit.population(), without.population())
    assert_same(fit.predict(data), without.predict(data))
    with refused("row 1, 'q' is collinear"):
        fit.predict(data.with_columns(q=0.5))
    with refused("'q' is collinear"):
        fit.effect("q", rows=data)


@pytest.mark.parametrize("family", [f for f in COUNTS if "poisson" in f])
def test_extra_variation_in_counts(family):
    wild = grouped(a=[0, 40, 1, 35], b=[2, 50, 0, 44], c=[1, 0, 60, 3])
    assert noted(pp.fit(RAW, wild, family=family), "too narrow", "negative-binomial")
    rng = np.random.default_rng(0)
    calm = grouped(
        **{name: rng.poisson(rate, 8) for name, rate in zip("abc", [5, 20, 40], strict=True)}
    )
    assert not noted(pp.fit(RAW, calm, family=family), "too narrow")


def test_integers_of_32_bits_do_not_wrap():
    rng = np.random.default_rng(0)
    x = rng.integers(50_000, 90_000, 40)
    data = pl.DataFrame({"x": x, "y": rng.normal(x**2 / 1e9), "g": np.arange(40) % 5})
    formula = "y ~ I(x * x) + (1 | g)"
    assert_same(
        pp.fit(formula, data.cast({"x": pl.Int32})).groups(), pp.fit(formula, data).groups()
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"priors": {"tau": "flat"}}, r"model has 'Intercept', 'sd\(Intercept\|g\)'"),
        ({"priors": {"sigma": 1}}, "No parameter is called 'sigma'"),
        ({"priors": {"sd": "normal(0, 1)"}}, "half_normal"),
        ({"priors": {"sd": "halfnormal(1)"}}, "Did you mean 'half_normal'"),
        ({"priors": {"sd": "half_normal(-1)"}}, "above zero"),
        ({"priors": {"sd": "half_t(3)"}}, r"half_t\(df, scale\)"),
        ({"priors": {"sd": -1}}, "scale"),
        ({"priors": {"coef": "student_t(3, 0, 1)"}}, "can't go on"),
        ({"method": "REML"}, "Did you mean 'reml'"),
        ({"family": "beta-binomial"}, "does not go with"),
        ({"tolerance": 0}, "tolerance"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options(options, cause):
    with refused(cause):
        meta([1, 2, 4], [1, 1, 1], **options)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"y": [], "g": []}, "no rows"),
        ({"y": [None, None], "g": [1, 2]}, "Every row"),
        ({"y": [1, 2], "g": [1]}, "differ in length"),
        ({"y": 1, "g": [1]}, "list or an array"),
        ([1, 2, 3], "not list"),
        ("nowhere.csv", "nowhere.csv"),
    ],
)
def test_bad_data(data, cause):
    with refused(cause):
        pp.fit(RAW, data)
