"""A column of NumPy, pandas or plain Python as a Polars series, with nothing lost."""

import datetime
import sys
from collections.abc import Mapping
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.labels import MISSING_WORDS, as_text
from partialpool.errors import InputError, quoted


def _unusable(name: str) -> InputError:
    return InputError(f"The column {quoted(name)} must hold numbers, dates or text, one a row.")


def _from_numpy(name: str, values: Any) -> pl.Series:
    kind = values.dtype.kind
    if values.ndim != 1 or kind in "cV":
        raise _unusable(name)
    if kind in "OST" or (kind == "U" and not len(values)):
        return _from_items(name, values.tolist())
    if isinstance(values, np.ma.MaskedArray):
        return _with_gaps(_from_numpy(name, values.data), np.ma.getmaskarray(values))
    dtype = values.dtype.newbyteorder("=")
    if kind in "Mm" and np.datetime_data(dtype)[0] != "ns":
        if kind == "m" and np.datetime_data(dtype)[0] in "YM":
            raise InputError(
                f"The column {quoted(name)} is in months or years, which vary in length."
            )
        dtype = np.dtype(f"{kind}8[us]")
    elif kind == "f" and dtype.itemsize not in (4, 8):
        dtype = np.dtype(float)
    return pl.Series(name, values.astype(dtype, copy=False))


def _with_gaps(series: pl.Series, missing: Any) -> pl.Series:
    return series.clone().scatter(np.flatnonzero(missing), None) if missing.any() else series


def _plain(item: Any) -> Any:
    """None for every kind of missing value."""
    pandas = sys.modules.get("pandas")
    if pandas and (item is pandas.NA or item is pandas.NaT):
        return None
    if pandas and isinstance(item, pandas.Interval):
        return str(item)
    if pandas and isinstance(item, pandas.Period):
        item = item.to_timestamp()
    if isinstance(item, np.datetime64 | np.timedelta64):
        item = item.astype(f"{item.dtype.kind}8[us]")
    item = item.item() if isinstance(item, np.generic) else item
    if isinstance(item, datetime.datetime) and item.tzinfo:
        return item.astimezone(datetime.UTC).replace(tzinfo=None)
    return None if isinstance(item, float | Decimal) and item != item else item


def _from_items(name: str, items: list[Any]) -> pl.Series:
    kinds = set(map(type, items)) - {type(None)}
    if kinds in ({str}, {float}, {bool}):
        return pl.Series(name, items)
    if kinds != {int}:
        items = list(map(_plain, items))
        kinds = set(map(type, items)) - {type(None)}
    if not all(
        issubclass(k, str | Real | Decimal | datetime.date | datetime.timedelta | datetime.time)
        for k in kinds
    ):
        raise _unusable(name)
    if len(kinds) > 1 and str in kinds:  # a blank, or NA, among numbers or dates
        gaps = {"", *MISSING_WORDS}
        if all(item.strip() in gaps for item in items if type(item) is str):
            return _from_items(name, [None if type(item) is str else item for item in items])
    exact = kinds & {int, Decimal}  # of any length, so they may be ids
    sizes = [abs(item) for item in items if type(item) in exact] if exact else [0]
    # Numbers that neither an integer nor a float holds exactly fall through, and become text.
    if kinds and all(issubclass(k, Real | Decimal) for k in kinds) and kinds != {bool}:
        if all(issubclass(k, Integral) for k in kinds) and max(sizes) < 2**63:
            return pl.Series(name, items, pl.Int64)
        if max(sizes) <= 2**53:
            return pl.Series(name, [None if item is None else float(item) for item in items])
    elif len(kinds) <= 1:
        return pl.Series(name, items, None if kinds else pl.Float64)
    return pl.Series(name, [None if item is None else str(item) for item in items], pl.String)


def _from_pandas(name: str, values: Any) -> pl.Series:
    """`values` is a pandas array."""
    import pandas

    dtype = values.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        levels = as_text(series_of(name, dtype.categories))
        # pandas sorts by code point unless it is told an order.
        declared = dtype.ordered or not dtype.categories.is_monotonic_increasing
        declared = declared or isinstance(dtype.categories, pandas.IntervalIndex)
        kind = (
            pl.Enum(levels.drop_nulls().unique(maintain_order=True)) if declared else pl.Categorical
        )
        return levels.cast(kind).gather(_with_gaps(pl.Series(values.codes), values.codes < 0))
    if isinstance(dtype, pandas.ArrowDtype) or getattr(dtype, "storage", "") == "pyarrow":
        return from_arrow(name, values.__arrow_array__())
    if isinstance(dtype, pandas.PeriodDtype):
        values = values.to_timestamp()
    elif isinstance(dtype, pandas.DatetimeTZDtype):
        values = values.tz_convert(None)
    elif isinstance(
        values,
        pandas.arrays.IntegerArray | pandas.arrays.FloatingArray | pandas.arrays.BooleanArray,
    ):
        return _with_gaps(
            _from_numpy(name, values.to_numpy(dtype.numpy_dtype, na_value=0)), values.isna()
        )
    return _from_numpy(name, np.asarray(values))


def is_unordered(values: Any) -> bool:
    """Whether it is a pandas category without an order. Its categories still come in a sequence."""
    return getattr(getattr(values, "dtype", None), "ordered", None) is False


def from_arrow(name: str, values: Any) -> pl.Series:
    if getattr(values.type, "ordered", False) and values.num_chunks:
        values = values.unify_dictionaries()
        levels = as_text(pl.Series(values.chunk(0).dictionary))
        return as_text(pl.Series(name, values.cast(values.type.value_type))).cast(pl.Enum(levels))
    return pl.Series(name, values)


def series_of(name: str, values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return values
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not hasattr(
        values, "__len__"
    ):
        raise InputError(f"The column {quoted(name)} must be a list or an array of values.")
    if isinstance(values, np.ndarray):
        return _from_numpy(name, values)
    if nw.dependencies.is_pyarrow_chunked_array(values):
        return from_arrow(name, values)
    if type(values).__module__.startswith("pandas"):
        if values.ndim != 1 or getattr(values, "nlevels", 1) > 1:
            raise _unusable(name)
        return _from_pandas(name, getattr(values, "array", values))
    return _from_items(name, values.tolist() if hasattr(values, "tolist") else list(values))


def frame_of(columns: Mapping[str, Any]) -> pl.DataFrame:
    """The columns as c0, c1, ... They must have one length, and pandas series one index."""
    indexed = {n: c.index for n, c in columns.items() if nw.dependencies.is_pandas_series(c)}
    series = [series_of(name, values) for name, values in columns.items()]
    if len({len(column) for column in series}) > 1:
        lengths = (
            f"{quoted(name)} has {len(s):,}" for name, s in zip(columns, series, strict=True)
        )
        raise InputError(
            f"The columns differ in length: {', '.join(lengths)}. Give each one value a row."
        )
    first = next(iter(indexed), "")
    for name in (name for name in indexed if not indexed[name].equals(indexed[first])):
        raise InputError(
            f"The series {quoted(first)} and {quoted(name)} differ in their index. Pair them by it "
            "with pandas.DataFrame(columns), or by position with .to_numpy()."
        )
    return pl.DataFrame([column.alias(f"c{i}") for i, column in enumerate(series)])


def index_of(data: Any) -> Any:
    """That of a pandas frame, or of a series in a dict; else None."""
    candidates = data.values() if isinstance(data, Mapping) else [data]
    for item in candidates:
        if nw.dependencies.is_pandas_dataframe(item) or nw.dependencies.is_pandas_series(item):
            return item.index
    return None
