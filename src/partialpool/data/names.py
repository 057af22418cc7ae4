"""Finds a formula's columns among a table's."""

import unicodedata
from collections.abc import Sequence

from partialpool.errors import InputError, listing, quoted, suggestion


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def match_columns(wanted: Sequence[str], available: Sequence[str]) -> list[str]:
    """The table's name for each wanted one: the same, or else alike but for case and spaces."""
    found = []
    for name in wanted:
        matches = [c for c in available if c.strip() == name]
        matches = matches or [c for c in available if folded(c) == folded(name)]
        if not matches:
            raise InputError(
                f"The data have no column {quoted(name)}.{suggestion(name, available)} "
                f"Their columns are {listing(available, 30) or 'none'}."
            )
        if len(matches) > 1:
            raise InputError(
                f"{quoted(name)} could be any of {listing(matches)}. Rename all but one."
            )
        found.append(matches[0])
    return found
