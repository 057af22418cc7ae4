"""What the library raises and warns."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The data, formula or options can't be used; the message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class DataWarning(UserWarning):
    """Rows or columns were left out, or may not mean what the call takes them for."""


class AccuracyWarning(UserWarning):
    """The numerical error is above the tolerance."""


class ExtrapolationWarning(UserWarning):
    """An answer lies beyond anything that the data cover."""


def printable(text: str) -> str:
    """With control characters spelt out, so that a terminal obeys none of them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def plain(text: object, width: int = 200) -> str:
    """Users' text on one short line."""
    shown = printable(str(text)[: width + 1])
    return shown if len(shown) <= width else shown[: width - 3] + "..."


def quoted(text: object) -> str:
    return f"'{plain(text, 80)}'"


def listing(items: Iterable[object], most: int = 12) -> str:
    names = list(items)
    shown = ", ".join(quoted(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers a known word of which this could be a typo, or nothing."""
    word = word.casefold()
    by_folded = {name.casefold(): name for name in known}
    close = [name for name in by_folded if sorted(name) == sorted(word)]
    close += get_close_matches(word, by_folded, cutoff=0.7)
    # x2 is no typo for x1.
    close = [n for n in close if n == word or re.sub(r"\d", "", n) != re.sub(r"\d", "", word)]
    return f" Did you mean {quoted(by_folded[close[0]])}?" if close else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
