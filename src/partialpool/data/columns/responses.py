"""Responses that are categories, and the marks of censoring, as numbers."""

from collections.abc import Sequence

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.labels import as_text, encode_stated, find_labels
from partialpool.data.read.source import Frame, collect
from partialpool.errors import InputError, listing, plain, quoted
from partialpool.likelihoods.outcomes import LEFT, OBSERVED, RIGHT
from partialpool.spec.functions import Category

MAX_LEVELS = 21
_MISSING_CODE = "^(?:-[0-9]+|9*[789]|9+[0-9]|6{2,}|7{2,}|8{2,})$"
_MARKS = {
    RIGHT: ["right", "true", "1", "1.0"],
    LEFT: ["left", "-1", "-1.0"],
    OBSERVED: ["none", "false", "0", "0.0"],
}
_NO_MARK = 9.0  # any number but those three


def _distinct(
    frame: Frame, response: nw.Expr, stated: Category, declared: Sequence[str]
) -> tuple[pl.Series, pl.Series, pl.Series]:
    """The distinct values, up to one past the limit; their levels in order; and each value's level."""
    values = collect(frame.select(y=response).unique().head(MAX_LEVELS + 1))["y"]
    levels, codes = encode_stated(values, stated, declared)
    return values, levels, levels.gather(codes)


def two_valued(
    frame: Frame, response: nw.Expr, stated: Category, declared: Sequence[str]
) -> tuple[nw.Expr, str]:
    """1 for the second level, and that level."""
    name = stated.column
    values, levels, level_of = _distinct(frame, response, stated, declared)
    if values.dtype.is_numeric() and values.is_in([0.0, 1.0]).all() and not stated.first:
        return response, "1"
    if len(levels) != 2:
        raise InputError(
            f"Without trials, {quoted(name)} must have two values, but it has {listing(levels, 5)}. "
            f"For counts of successes write '{plain(name)} | trials(n) ~ ...'; for ordered levels, use family='ordinal'."
        )
    successes = values.filter(level_of == levels[1]).to_list()
    return response.is_in(successes).cast(nw.Float64), levels[1]


def ordered(
    frame: Frame, response: nw.Expr, stated: Category, declared: Sequence[str]
) -> tuple[nw.Expr, tuple[str, ...]]:
    """Each row's level, from 0, and the levels. Those that were declared count even if no row has them."""
    name = stated.column
    values, levels, level_of = _distinct(frame, response, stated, declared)
    if named := stated.first if stated.complete else declared:
        levels = find_labels(name, pl.Series(list(named)), levels)[0].unique(maintain_order=True)
    if not 2 <= len(levels) <= MAX_LEVELS:
        has = "more. Merge some, or use another family"
        if len(levels) < 2:
            has = f"only {listing(levels)}"
        raise InputError(
            f"An ordinal response has 2 to {MAX_LEVELS} levels, but {quoted(name)} has {has}."
        )
    numbers = levels.cast(pl.Float64, strict=False)
    if not named and numbers.has_nulls() and set(levels) != {"False", "True"}:
        raise InputError(
            f"{quoted(name)} is text, so its order is not known. List {listing(levels, MAX_LEVELS)} from low to "
            f'high, as in: ordered({plain(name)}, levels = c("lowest", ..., "highest")) ~ ...'
        )
    number: nw.Expr = nw.lit(0.0)
    for k in np.flatnonzero(levels.is_in(level_of.implode()).to_numpy()).tolist():
        spellings = values.filter(level_of == levels[k]).to_list()
        number += response.is_in(spellings).cast(nw.Float64) * k
    return number, tuple(levels)


def missing_codes(frame: Frame, response: nw.Expr) -> dict[object, str]:
    """Values such as 99 among ratings from 1 to 5, with their labels. Questionnaires use them for no answer.

    Such a code is a usual one, and lies more than one unused value above the ratings, or below zero.
    """
    values = collect(frame.select(y=response).drop_nulls().unique().head(2 * MAX_LEVELS))["y"]
    labels = as_text(values)
    numbers = labels.cast(pl.Float64, strict=False)
    usual = labels.str.contains(_MISSING_CODE)
    ratings = numbers.filter(~usual).to_numpy()
    if numbers.has_nulls() or len(ratings) < 3:
        return {}
    if numbers.is_in((-numbers).implode()).all():  # a scale such as -3 to 3, which may have no zero
        return {}
    # Ratings such as 7, 8 and 9 that carry on from the others belong to the scale.
    low, high = ratings.min(), ratings.max()
    for _ in numbers:
        if low - 1 in numbers:
            low -= 1
        if high + 1 in numbers:
            high += 1
    far = (numbers > high + 2) | (numbers < (low - 2 if low < 0 else 0))
    return dict(zip(values.filter(usual & far), labels.filter(usual & far), strict=True))


def code_warnings(name: str, codes: dict[object, str]) -> list[str]:
    return [
        f"In {quoted(name)}, {listing(sorted(codes.values()))} lies apart from the other ratings, so it was taken as a code "
        f"for a missing answer. If it is a rating, list all the levels: ordered({plain(name)}, levels = c(...)) ~ ..."
    ]


def censoring(words: nw.Expr) -> nw.Expr:
    """From marks such as "right". Any other gives a number that the rules refuse."""
    lower = words.str.to_lowercase()
    kind = nw.lit(_NO_MARK)
    for number, marks in _MARKS.items():
        kind = nw.when(lower.is_in(marks)).then(float(number)).otherwise(kind)
    return kind
