"""A spreadsheet runs a cell that starts with =, +, - or @, so in CSV such text gets an apostrophe first."""

import polars as pl

# Text that has apostrophes there already gets one more, so that reading undoes writing exactly.
_LIVE = r"'*[=+\-@\t\r]"
_PLAIN_NUMBER = r"^[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$"


def inert(text: pl.Series) -> pl.Series:
    live = text.str.contains(f"^{_LIVE}") & ~text.str.contains(_PLAIN_NUMBER)
    return ("'" + text).zip_with(live.fill_null(False), text).alias(text.name)


def as_typed(text: pl.Series) -> pl.Series:
    return text.str.replace(f"^'({_LIVE})", "${1}")
