"""Labels to sorted levels and integer codes."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from partialpool.arrays import Floats, Ints
from partialpool.data.cells import MISSING_WORDS
from partialpool.errors import listing, quoted


def as_text(values: pl.Series) -> pl.Series:
    text = values.cast(pl.String)
    if values.dtype.is_float():  # pandas turns whole numbers into floats when one is missing
        return text.str.strip_suffix(".0")
    return text.str.to_titlecase() if values.dtype == pl.Boolean else text


def rank_integers(values: Ints) -> tuple[Ints, Ints]:
    """The distinct values in order, and each value's place among them."""
    if len(values) and (low := int(values.min())) + 4 * len(values) + 1000 > int(values.max()):
        offsets = values - low
        if (offsets[1:] > offsets[:-1]).all():
            return values, np.arange(len(values))
        seen = np.bincount(offsets) > 0
        return np.flatnonzero(seen) + low, (np.cumsum(seen) - 1)[offsets]
    return np.unique(values, return_inverse=True)


def distinct(keys: Sequence[Floats | Ints]) -> tuple[Ints, Ints]:
    """Among rows with these keys: one row of each distinct kind, and each row's kind."""
    kind: Ints = np.zeros(len(keys[0]), dtype=np.int64)
    kinds = 1
    for key in keys:
        if key.min() == key.max():
            continue
        whole = (
            np.clip(key, -1e18, 1e18).astype(np.int64)
            if key.dtype.kind == "f"
            else key.astype(np.int64, copy=False)
        )
        exact = key.dtype.kind != "f" or (whole == key).all()
        values, codes = rank_integers(whole) if exact else np.unique(key, return_inverse=True)
        if kinds > 1:
            values, codes = rank_integers(kind * len(values) + codes)
        kind, kinds = codes, len(values)
    example = np.empty(kinds, dtype=np.int64)
    example[kind] = np.arange(len(kind))
    return example, kind


def look_up(values: pl.Series, levels: pl.Series) -> Ints:
    """Each value's place among the levels, or -1."""
    if len(values) + len(levels) < 2000:  # a join has a fixed cost
        place = {level: i for i, level in enumerate(levels.to_list())}
        return np.array([place.get(value, -1) for value in values.to_list()], dtype=np.int64)
    places = levels.to_frame("label").with_row_index("place")
    found = values.to_frame("label").join(places, on="label", how="left", maintain_order="left")
    return found["place"].cast(pl.Int64).fill_null(-1).to_numpy()


def encode(values: pl.Series) -> tuple[pl.Series, Ints]:
    """Sorted levels as text, and codes. Text that is all numbers sorts as numbers."""
    if values.dtype.is_signed_integer():
        integers, codes = rank_integers(values.cast(pl.Int64).to_numpy())
        return pl.Series(integers).cast(pl.String), codes
    levels = values.unique().sort()
    if levels.dtype == pl.String and levels.head(9).cast(pl.Float64, strict=False).count() > 0:
        numbers = levels.cast(pl.Float64, strict=False)
        if not numbers.has_nulls():
            levels = levels.gather(np.argsort(numbers.to_numpy(), kind="stable"))
    return as_text(levels), look_up(values, levels)


def joined(parts: Sequence[pl.Series]) -> pl.Series:
    """Labels such as north:2. A part with a colon is quoted, so no two groups share a label."""
    if len(parts) == 1:
        return parts[0]
    frame = pl.DataFrame({str(i): part for i, part in enumerate(parts)})
    escaped = '"' + pl.all().str.replace_all('"', '""', literal=True) + '"'
    safe = frame.select(
        pl.when(pl.all().str.contains('[:"]')).then(escaped).otherwise(pl.all()).name.keep()
    )
    return safe.select(pl.concat_str(pl.all(), separator=":")).to_series()


def encode_keys(keys: Sequence[tuple[pl.Series, Ints]]) -> tuple[pl.Series, Ints]:
    """Levels and codes of the combinations that occur, from those of each key."""
    if len(keys) == 1:
        return keys[0]
    example, codes = distinct([inner for _, inner in keys])
    return joined([levels.gather(inner[example]) for levels, inner in keys]), codes


def label_notes(column: str, levels: pl.Series) -> list[str]:
    notes = []
    if words := levels.filter(levels.is_in(MISSING_WORDS)).to_list():
        notes.append(
            f"In {quoted(column)}, {listing(words)} was taken as a label. "
            "If it means a missing value, empty those cells."
        )
    lower = levels.str.to_lowercase()
    if lower.n_unique() < len(levels):
        alike = sorted(levels.filter(lower.is_duplicated()), key=str.lower)
        notes.append(
            f"In {quoted(column)}, some labels differ only in case and were kept apart: "
            f"{listing(alike)}. If they are the same, spell them alike."
        )
    return notes
