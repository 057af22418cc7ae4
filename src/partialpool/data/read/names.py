"""Finds a formula's columns among a table's."""

import re
import unicodedata
from collections.abc import Sequence

from partialpool.errors import InputError, listing, plain, quoted, suggestion


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def match_columns(wanted: Sequence[str], available: Sequence[str]) -> list[str]:
    """The table's name for each wanted one: the same, or else alike but for case and spaces."""
    table_names = []
    for name in wanted:
        matches = [c for c in available if c.strip() == name]
        matches = matches or [c for c in available if folded(c) == folded(name)]
        if not matches:
            unused = [c for c in available if folded(c) not in map(folded, wanted)]
            # Without backticks, a-b is read as two names.
            whole = [c for c in unused if name in re.split(r"[-+*/:^|()\s]+", c.strip())]
            advice = (
                f" Write `{plain(whole[0])}` in backticks." if whole else suggestion(name, unused)
            )
            raise InputError(
                f"The data have no column {quoted(name)}.{advice} "
                f"Their columns are {listing(available, 30) or 'none'}."
            )
        if len(matches) > 1:
            raise InputError(
                f"{quoted(name)} could be any of {listing(matches)}. Rename all but one."
            )
        table_names.append(matches[0])
    return table_names
