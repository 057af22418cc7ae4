"""Labels to sorted levels and integer codes."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import polars as pl

from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.spec.functions import Category

MISSING_WORDS = ["NA", "NaN", "nan", "N/A", "n/a", "#N/A", "NULL", "null"]
_MOMENT = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d(:?\d\d)?)?"
_RESPELT = rf"(?i)[^\x00-\x7f]|^(-?\d+\.0+|true|false|{_MOMENT})$"  # text whose key may differ
_JOIN_FROM = 2000  # values and levels together; for fewer, a join's fixed cost is not repaid


def as_text(values: pl.Series) -> pl.Series:
    """The label of each value. Text stays as it was typed."""
    if values.dtype == pl.Datetime:
        if getattr(values.dtype, "time_zone", None):
            values = values.dt.convert_time_zone("UTC")
        return values.dt.to_string("%Y-%m-%d %H:%M:%S%.f").str.strip_suffix(" 00:00:00")
    if values.dtype == pl.Duration:
        return values.dt.to_string("polars")
    text = values.cast(pl.String)
    if values.dtype.is_float():  # pandas turns whole numbers into floats when one is missing
        return text.str.strip_suffix(".0").str.replace("^-0$", "0")
    return text.str.to_titlecase() if values.dtype == pl.Boolean else text


def _key(label: str) -> str:
    if re.fullmatch(_MOMENT, label):
        with suppress(ValueError):
            moment = datetime.fromisoformat(label)
            if moment.tzinfo:
                moment = moment.astimezone(UTC).replace(tzinfo=None)
            return str(moment).removesuffix(" 00:00:00")
    if label.lower() in ("true", "false"):
        return label.title()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", label))


def keys_of(labels: pl.Series) -> pl.Series:
    """The one rule: labels with one key are one group, in a fit and in the rows to predict.

    So are 1 and 1.0, TRUE and True, a day and its midnight, and a letter however it is composed.
    01 and 1 are not.
    """
    places = labels.str.contains(_RESPELT).arg_true()
    if not len(places):
        return labels
    return labels.clone().scatter(places, pl.Series(list(map(_key, labels.gather(places)))))


def rank_integers(values: Ints) -> tuple[Ints, Ints]:
    """The distinct values in order, and each value's place among them."""
    # Where their range is not much wider than their number, counting them takes no sort.
    if len(values) and (low := int(values.min())) + 4 * len(values) + 1000 > int(values.max()):
        offsets = values - low
        if (offsets[1:] > offsets[:-1]).all():
            return values, np.arange(len(values))
        seen = np.bincount(offsets) > 0
        return np.flatnonzero(seen) + low, (np.cumsum(seen) - 1)[offsets]
    return np.unique(values, return_inverse=True)


def distinct(keys: Sequence[Floats | Ints]) -> tuple[Ints, Ints]:
    """Among rows with these keys: one row of each distinct kind, in the keys' order; and each row's kind."""
    kind: Ints = np.zeros(len(keys[0]), dtype=np.int64)
    kinds = 1
    for key in keys:
        if key.min() == key.max():
            continue
        if key.dtype.kind == "f":
            whole = np.clip(key, -1e18, 1e18).astype(np.int64)
            is_whole = bool((whole == key).all())
        else:
            whole = key.astype(np.int64, copy=False)
            is_whole = True
        values, codes = rank_integers(whole) if is_whole else np.unique(key, return_inverse=True)
        if kinds > 1:
            values, codes = rank_integers(kind * len(values) + codes)
        kind = codes
        kinds = len(values)
    example = np.empty(kinds, dtype=np.int64)
    example[kind] = np.arange(len(kind))
    return example, kind


def look_up(values: pl.Series, levels: pl.Series) -> Ints:
    """Each value's place among the levels, or -1."""
    if len(values) + len(levels) < _JOIN_FROM and not levels.dtype.is_temporal():
        place = {level: i for i, level in enumerate(levels.to_list())}
        return np.array([place.get(value, -1) for value in values.to_list()], dtype=np.int64)
    places = levels.to_frame("label").with_row_index("place")
    matched = values.to_frame("label").join(places, on="label", how="left", maintain_order="left")
    return matched["place"].cast(pl.Int64).fill_null(-1).to_numpy()


def among(labels: pl.Series, wanted: Sequence[str]) -> list[str]:
    """Those of the labels that are wanted, in their own order."""
    if len(labels) < _JOIN_FROM:
        return [label for label in labels.to_list() if label in wanted]
    return labels.filter(labels.is_in(wanted)).to_list()


def _as_numbers(keys: pl.Series) -> pl.Series:
    """Text that is equal for equal numbers, however many digits they have; else null."""
    keys = keys.replace({"True": "1", "False": "0"})
    whole, number = (keys.cast(kind, strict=False) for kind in (pl.Int128, pl.Float64))
    return whole.cast(pl.String).fill_null(as_text(number.fill_nan(None)))


def _refuse_respelt_numbers(
    name: str, labels: pl.Series, keys: pl.Series, unknown: Bools, levels: pl.Series
) -> None:
    """An `unknown` label such as 1, beside a level 01, may be that group or a new one."""
    numbers = _as_numbers(keys)
    doubted = np.flatnonzero(unknown & numbers.is_not_null().to_numpy())
    if not len(doubted):
        return
    level_numbers = _as_numbers(keys_of(levels))
    equal = numbers.gather(doubted).is_in(level_numbers.drop_nulls().implode()).to_numpy()
    if equal.any():
        i = int(doubted[equal][0])
        raise InputError(
            f"{quoted(name)} has no label {quoted(labels[i])}, but has "
            f"{listing(levels.filter(level_numbers == numbers[i]))}. Write it so, as text; or give a new group another label."
        )


def find_labels(name: str, values: pl.Series, levels: pl.Series) -> tuple[pl.Series, Ints]:
    """Values as labels, in the spelling of the `levels`; and each one's place among those, or -1."""
    text = as_text(values).str.strip_chars()
    codes = look_up(text, levels)
    if (codes >= 0).all():
        return text, codes
    # The others may be levels in another spelling, so they are looked up again by their keys.
    missed = np.flatnonzero(codes < 0)
    others, which = encode(text.filter(codes < 0))
    keys = keys_of(others)
    by_key = look_up(keys, keys_of(levels))
    _refuse_respelt_numbers(name, others, keys, by_key < 0, levels)
    spelt = levels.gather(np.maximum(by_key, 0)).zip_with(pl.Series(by_key >= 0), others)
    codes = codes.copy()
    codes[missed] = by_key[which]
    return text.scatter(missed, spelt.gather(which)), codes


def _in_order(levels: pl.Series) -> pl.Series:
    """Sorted text: as numbers if it all is, and else without regard to case or accents."""
    if levels.head(9).cast(pl.Float64, strict=False).count() > 0:
        numbers = levels.cast(pl.Float64, strict=False)
        if not numbers.has_nulls():
            return levels.gather(np.argsort(numbers.to_numpy(), kind="stable"))
    folded = levels.str.to_lowercase()
    if (folded.str.len_bytes() > folded.str.len_chars()).any():
        folded = folded.str.normalize("NFD")
    if folded.is_sorted():
        return levels
    return pl.DataFrame({"a": levels, "b": folded}).sort("b", maintain_order=True)["a"]


def encode(values: pl.Series, first: Sequence[str] = ()) -> tuple[pl.Series, Ints]:
    """Levels as text, and codes. Those among `first` lead, in its order, and the rest are sorted."""
    if values.dtype.is_signed_integer() and values.dtype != pl.Int128:
        integers, codes = rank_integers(values.cast(pl.Int64).to_numpy())
        levels = pl.Series(integers).cast(pl.String)
    else:
        levels = values.unique().sort()
        levels = _in_order(levels) if levels.dtype == pl.String else levels
        codes = look_up(values, levels)
        levels = as_text(levels)
        keys = keys_of(levels) if values.dtype == pl.String else levels
        if keys is not levels and keys.n_unique() < len(keys):  # spellings of one label merge
            kept = keys.is_first_distinct()
            levels = levels.filter(kept)
            codes = look_up(keys, keys.filter(kept))[codes]
    if len(first):
        leading = keys_of(pl.Series(first, dtype=pl.String).str.strip_chars())
        places = look_up(keys_of(levels), leading.unique(maintain_order=True))
        order = np.argsort(np.where(places < 0, len(first), places), kind="stable")
        levels = levels.gather(order)
        codes = np.argsort(order)[codes]
    return levels, codes


def encode_stated(
    values: pl.Series, stated: Category, declared: Sequence[str]
) -> tuple[pl.Series, Ints]:
    """As `encode`, with the levels that the formula states first, and then those of the column's type."""
    name = stated.column
    levels, codes = encode(values, [*stated.first, *declared])
    if stated.first:
        places = find_labels(name, pl.Series(stated.first), levels)[1]
        if places[0] < 0 and not stated.complete:
            raise InputError(
                f"{quoted(name)} has no level {quoted(stated.first[0])}. It has {listing(levels)}."
            )
        if stated.complete and len(others := levels[int(places.max()) + 1 :]):
            raise InputError(f"{quoted(name)} also has {listing(others)}. Add that to its levels.")
    return levels, codes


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


def loosely(labels: pl.Series) -> pl.Series:
    """Without what one table's spelling may change in another's: case, accents, spaces, the kind of dash."""
    return (
        labels.str.normalize("NFKD")
        .str.to_lowercase()
        .str.replace_all(r"[\p{Pd}\x{2212}]+", "-")
        .str.replace_all(r"[\x{300}-\x{36f}\x{2018}\x{2019}\p{Cf}\s_']", "")
        # A dash or a dot after a letter only parts words. Elsewhere it may be a sign or a decimal mark.
        .str.replace_all(r"(\p{L})(?:[-.]\b|\.$)", "${1}")
        .str.replace_all(r"(^|[^0-9.])0+([0-9])", "${1}${2}")
    )


def label_warnings(column: str, levels: pl.Series) -> list[str]:
    if not (words := among(levels, MISSING_WORDS)):
        return []
    return [
        f"In {quoted(column)}, {listing(words)} was taken as a label. "
        "If it means a missing value, empty those cells."
    ]


def label_notes(column: str, levels: pl.Series) -> list[str]:
    notes = []
    lower = levels.str.to_lowercase()
    if lower.n_unique() < len(levels):
        alike = sorted(levels.filter(lower.is_duplicated()), key=str.lower)
        notes.append(
            f"In {quoted(column)}, some labels differ only in case and were kept apart: "
            f"{listing(alike)}. If they are the same, spell them alike."
        )
    return notes


def finest(codes: Sequence[Ints]) -> Ints | None:
    """The codes of the factor with the most groups."""
    return max(codes, key=np.max, default=None)
