"""Every type of column, in every role, gives the right answer or an InputError."""

import datetime as dt
import unicodedata
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import partialpool as pp
from partialpool.data.reduce.fitted_rows import reduce
from partialpool.request import make_request

V = np.tile([1, 2, 4], 4)
Y = V + np.arange(12) / 100
DAYS = np.datetime64("2024-02-27") + V  # over a leap day, from the 28th
SPANS = V.astype("timedelta64[D]")
NUMBERS = {
    **{f"numpy {t}": V.astype(t) for t in ["i1", "u8", "f2", "f4", "g", ">i4", ">f8", "O"]},
    **{
        f"pandas {t}": pd.Series(V, dtype=t)
        for t in ["Int8", "UInt64", "Float32", "int64[pyarrow]", "Sparse[float]", "Sparse[int]"]
    },
    **{
        f"polars {t}": pl.Series(V).cast(t)
        for t in [pl.Int8, pl.UInt64, pl.Int128, pl.Float32, pl.Decimal(10, 2)]
    },
    **{f"span {unit}": pd.Series(SPANS.astype(f"m8[{unit}]")) for unit in ["s", "ms", "ns"]},
    "decimals": [Decimal(int(v)) for v in V],
    "scalars": list(V),
    "masked": np.ma.array(V),
    "arrow": pa.chunked_array([V]),
    "numpy span": SPANS,
    "timedeltas": SPANS.tolist(),
    "pandas timedeltas": list(pd.Series(SPANS)),
    "polars span": pl.Series(SPANS.tolist()),
    "span as text": [f"{v} days 00:00:00" for v in V],
    "hours as text": [f"{24 * v}:00:00" for v in V],
    "decimals as text": [f"{v}.0" for v in V],
}
DATES = {
    **{f"numpy {unit}": DAYS.astype(f"M8[{unit}]") for unit in ["D", "h", "s", "ns"]},
    **{f"pandas {unit}": pd.Series(DAYS.astype(f"M8[{unit}]")) for unit in ["s", "us", "ns"]},
    "zoned": pd.Series(DAYS).dt.tz_localize("UTC").dt.tz_convert("Asia/Seoul"),
    "periods": pd.Series(DAYS).dt.to_period("D"),
    "arrow": pd.Series(DAYS.tolist(), dtype="date32[pyarrow]"),
    "dates": DAYS.tolist(),
    "timestamps": list(pd.Series(DAYS)),
    "polars": pl.Series(DAYS),
    "ISO": [str(day) for day in DAYS],
    "ISO with a zone": [f"{day}T09:00:00+09:00" for day in DAYS],
}
LABELS = {
    **{
        t: pd.Series(V).astype(str).radd("v").astype(t)
        for t in ["str", "string[python]", "object", "category"]
    },
    **{
        f"polars {t}": pl.Series([f"v{v}" for v in V], dtype=t)
        for t in [pl.String, pl.Categorical, pl.Enum(["v1", "v2", "v4"])]
    },
    "numpy": np.array([f"v{v}" for v in V]),
    "cut": pd.cut(pd.Series(V), [0, 1, 3, 10]),
    "numbers as categories": pd.Series(V * 1.0, dtype="category"),
    "dates as categories": pd.Series(DAYS).astype("category"),
    "dictionary": pd.Series(
        pa.array([f"v{v}" for v in V]).dictionary_encode(),
        dtype=pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string())),
    ),
}
ODD = {
    "complex": V * 1j,
    "bytes": V.astype("S"),
    "months": V.astype("m8[M]"),
    "lists": [[v] for v in V],
    "dicts": pd.Series([{"a": v} for v in V]),
    "objects": [object()] * 12,
    "nothing": [None] * 12,
    "intervals": pd.Series(pd.IntervalIndex.from_arrays(V, V + 1)),
    "times": [dt.time(int(v)) for v in V],
    "mixed": [1, "a", dt.date(2024, 1, 1)] * 4,
    "huge": [10**30 + int(v) for v in V],
    "booleans": pd.Series([True, False, None] * 4, dtype="boolean"),
    "struct": pl.Series([{"a": int(v)} for v in V]),
    "binary": pl.Series([b"a", b"b"] * 6),
    "null": pl.Series([None] * 12),
    "polars times": pl.Series([dt.time(int(v)) for v in V]),
}
ROLES = [
    "v ~ 1",
    "y ~ v",
    "y ~ log(v)",
    "y ~ factor(v)",
    "y ~ (1 | v)",
    "y | se(v) ~ 1",
    "y ~ offset(v)",
    "y ~ I(v == 'a')",
    "v | trials(n) ~ 1",
]
KNOWN = {"sigma": 0.1, "sd": 5}


def reduced(formula, values, **options):
    return reduce(make_request(formula, **options), {"v": values, "y": Y, "n": [9] * 12})


@pytest.mark.parametrize("kind", NUMBERS)
def test_numbers_and_durations(kind):
    np.testing.assert_allclose(reduced("y ~ v", NUMBERS[kind]).linear.x[1], V)
    np.testing.assert_allclose(reduced("v ~ 1", NUMBERS[kind]).y, V)


@pytest.mark.parametrize("kind", DATES)
def test_dates(kind):
    np.testing.assert_allclose(reduced("y ~ v", DATES[kind]).linear.x[1], V - 1, atol=1e-9)


@pytest.mark.parametrize("values", [*NUMBERS.values(), *DATES.values(), *LABELS.values()])
def test_any_column_makes_the_same_groups(values):
    fit = pp.fit("y ~ (1 | v)", {"v": values, "y": Y}, priors=KNOWN)
    np.testing.assert_allclose(sorted(fit.groups()["mean"]), [1.045, 2.055, 4.065], atol=1e-3)
    np.testing.assert_allclose(fit.predict({"v": values})["mean"], Y, atol=0.05)


@pytest.mark.filterwarnings("ignore::partialpool.DataWarning")
@pytest.mark.parametrize(
    "values", [*NUMBERS.values(), *DATES.values(), *LABELS.values(), *ODD.values()]
)
def test_no_role_ends_in_a_traceback(values):
    for formula in ROLES:
        with suppress(pp.InputError):
            assert reduced(formula, values).rows in (8, 12)


def is_known(fitted, asked):
    data = {"v": pl.Series(fitted).gather([0, 0, 1, 1]), "y": [1, 2, 4, 6]}
    return not pp.fit("y ~ (1 | v)", data, priors=KNOWN).predict({"v": [asked]})["new_group"][0]


@pytest.mark.parametrize(
    "same",
    [
        [(1, 2), (1.0, 2.0), ("1", "2"), ("1.0", "2.0"), (" 1.00 ", "2")],
        [(True, False), ("TRUE", "FALSE"), ("true", "false")],
        [
            tuple(DATES[kind][i] for i in (0, 1))
            for kind in ("dates", "timestamps", "ISO", "ISO with a zone")
        ],
        [(unicodedata.normalize(form, "Zürich"), "Bern") for form in ("NFC", "NFD")],
    ],
)
def test_one_label_however_it_is_written(same):
    assert all(is_known(list(fitted), asked[0]) for fitted in same for asked in same)


def test_labels_that_are_equal_only_as_numbers():
    for fitted, asked in (
        (["01", "02"], 1),
        ([1, 2], "01"),
        (["1.50", "2"], 1.5),
        ([True, False], 1),
    ):
        with pytest.raises(pp.InputError, match="has no label"):
            is_known(fitted, asked)
    assert not is_known([1234567890123456789, 5], 1234567890123456788)
    with pytest.raises(pp.InputError, match="lose their last digits"):
        is_known([1.234567890123456789e18, 5.0], 5)


@pytest.mark.parametrize(
    "form",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%m/%d/%y",
        "%d.%m.%Y %H:%M",
        "%Y/%m/%d %I:%M:%S %p",
        "%d-%b-%y",
        "%B %d, %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y-%m-%dT%H:%M:%S.%f%z",
    ],
)
def test_dates_as_people_write_them(form):
    rng, zone = np.random.default_rng(0), dt.timezone(-dt.timedelta(hours=3.5) * ("%z" in form))
    moments = [
        dt.datetime(1999, 12, 31, tzinfo=zone) + dt.timedelta(d) for d in rng.uniform(0, 9000, 12)
    ]
    text = [moment.strftime(form) for moment in moments]
    days = (
        np.array([dt.datetime.strptime(t, form).replace(tzinfo=zone).timestamp() for t in text])
        / 86400
    )
    np.testing.assert_allclose(
        reduced("y ~ v", text).linear.x[1], days - days.min() // 1, atol=1e-8
    )


def test_new_dates_are_read_in_the_fitted_order():
    data = {"v": ["25/01/2024", "01/02/2024", "03/02/2024"] * 4, "y": Y}
    fit = pp.fit("y ~ v", data)
    assert fit.predict({"v": ["01/02/2024"]}).equals(fit.predict({"v": [7]}))


def test_all_dates_share_an_origin():
    data = {"a": DAYS, "b": DAYS + np.arange(12) + 30, "y": Y}
    assert reduce(make_request("y ~ I(b - a)"), data).linear.x[1].tolist() == list(range(30, 42))


@pytest.mark.parametrize(
    "cells",
    [
        ["5 mg", "10 mg", "1 g"],
        ["5mg", "10mg", "20mg"],
        ["₹5", "₹6", "₹7"],
        ["1h 30m", "2h 5m", "3h 0m"],
        ["Jan 2024", "Feb 2024", "Mar 2024"],
        ["13Jan2024", "14Jan2024", "2Feb2024"],
        ["2024年1月3日", "2024年1月4日", "2024年2月1日"],
        ["2024-W07", "2024-W08", "2024-W09"],
        ["02:00 AM", "03:00 AM", "01:00 PM"],
        ["1:30", "2:45", "3:10"],
        ["1", "2", "3", "-", "-", "-"],
    ],
)
def test_amounts_are_not_silent_categories(cells):
    with pytest.raises(pp.InputError, match=r"factor\(v\)"):
        reduced("y ~ v", (cells * 4)[:12])
    assert len(reduced("y ~ factor(v)", (cells * 4)[:12]).design.fixed) == len(set(cells))


@pytest.mark.parametrize(
    "cells",
    [
        ["T1", "T2", "T3"],
        ["1st", "2nd", "3rd"],
        ["1A", "1B", "2A"],
        ["18-24", "25-34", "35+"],
        ["1", "2", "3"],
        ["Mar", "May", "Dec"],
    ],
)
def test_categories_may_have_digits(cells):
    assert len(reduced("y ~ v", cells * 4).design.fixed) == 3


@pytest.mark.parametrize(
    ("values", "base"),
    [
        (["no", "Yes"] * 6, "no"),
        (pd.Series(["no", "Yes"] * 6, dtype="category"), "no"),
        (["Zug", "Écublens"] * 6, "Écublens"),
        (pd.Categorical(["low", "high"] * 6, ["unused", "low", "high"]), "low"),
        (pl.Series(["low", "high"] * 6, dtype=pl.Enum(["low", "high"])), "low"),
    ],
)
def test_the_order_of_levels(values, base):
    assert reduced("y ~ v", values).design.levels["v"][0] == base
    assert reduced("v ~ 1", values, family="binomial").design.coding.success != base


def test_pandas_rows_keep_their_index():
    data = pd.DataFrame({"v": V, "y": Y}, index=list("lkjihgfedcba")).sort_index()
    fit = pp.fit("y ~ (1 | v)", data, priors=KNOWN)
    np.testing.assert_allclose(fit.predict(data)["mean"] - data["y"], 0, atol=0.05)
    assert pp.simulate("y ~ (1 | v)", data, KNOWN | {"Intercept": 0}).index.equals(data.index)
    with pytest.raises(pp.InputError, match="differ in their index"):
        pp.fit("y ~ (1 | v)", {"v": data["v"], "y": data["y"].sort_values()})


def test_counts_that_are_whole_but_for_rounding():
    assert reduced("v | trials(n) ~ 1", np.float32(V / 9) * np.float32(9.0) + 1e-12).y.tolist() == [
        28
    ]
