"""How a table writes its numbers. Only cells that can be read one way count as evidence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import narwhals as nw

_SIGN = "[-+\N{MINUS SIGN}]?"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_SPACES = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
_MONEY = "[$€£¥₩₹₽₺₪฿¢]"
# What a person would call a number, whether or not it can be read: 1,234 or 12% or $5 or 12:30.
NUMBER_LIKE = rf"^[(<>≤≥~]?\s*{_SIGN}{_MONEY}?\s*[.,]?[0-9][0-9.,:{_SPACES}]*{_EXPONENT}\s*(?:[%)]|{_MONEY})?$"


def ambiguous(mark: str) -> str:
    """The pattern of a cell such as 1.234, whose mark could be for decimals or for thousands."""
    return f"^{_SIGN}[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$"


def _grouped(mark: str) -> str:
    """In threes or, as in India, in twos before the last three."""
    return (
        f"[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{3}})+|[1-9][0-9]?(?:{mark}[0-9]{{2}})+{mark}[0-9]{{3}}"
    )


def _number(whole: str, fraction: str) -> str:
    return f"^{_SIGN}(?:{whole}){fraction}{_EXPONENT}$"


@dataclass(frozen=True)
class Notation:
    decimal: str = "."
    thousands: str = ""  # a character class
    doubtful: str = ""  # a mark that could be either, in a cell such as 1.234

    @property
    def pattern(self) -> str:
        point = f"[{self.decimal}]"
        whole = f"[0-9]+|{_grouped(self.thousands)}" if self.thousands else "[0-9]+"
        return _number(f"(?:{whole})(?:{point}[0-9]*)?|{point}[0-9]+", "")

    def reads(self, text: nw.Expr) -> nw.Expr:
        readable = text.str.contains(self.pattern)
        if self.doubtful:
            return readable & ~text.str.contains(ambiguous(self.doubtful))
        return readable

    def value(self, text: nw.Expr) -> nw.Expr:
        """Of text that it reads."""
        text = text.str.replace_all(self.thousands, "") if self.thousands else text
        text = text.str.replace_all(",", ".", literal=True) if self.decimal == "," else text
        return text.str.replace_all("\N{MINUS SIGN}", "-", literal=True).cast(nw.Float64)

    def why_not(self, cell: str) -> str:
        if re.match(ambiguous(".,"), cell):
            return "is ambiguous: its separator could mark decimals or thousands"
        other = Notation("." if self.decimal == "," else ",")
        if re.match(other.pattern, cell):
            return (
                f"has the decimal mark '{other.decimal}', where other cells have '{self.decimal}'"
            )
        return "is not a plain number"


@dataclass(frozen=True)
class Flags:
    """True and false, as 1 and 0."""

    pattern = "^(?:[Tt]rue|TRUE|[Ff]alse|FALSE)$"

    def reads(self, text: nw.Expr) -> nw.Expr:
        return text.str.contains(self.pattern)

    def value(self, text: nw.Expr) -> nw.Expr:
        return (text.str.to_lowercase() == "true").cast(nw.Float64)

    def why_not(self, cell: str) -> str:
        return "is neither true nor false"


PLAIN = Notation()
_SIGNS = {  # that a mark is used for decimals, or for thousands
    ("decimal", "."): _number(f"[0-9{_SPACES}]*", "[.][0-9]+"),
    ("decimal", ","): _number(f"[0-9{_SPACES}]*", ",[0-9]+"),
    ("thousands", "."): _number(_grouped("[.]"), "(?:,[0-9]+)?"),
    ("thousands", ","): _number(_grouped(","), "(?:[.][0-9]+)?"),
}


def evidence(text: nw.Expr) -> list[nw.Expr]:
    """The conditions whose counts `find_notation` takes.

    In order: one for each of `_SIGNS`; cells such as 1.234; cells such as 1,234; whole numbers of up
    to three digits; and cells that end in a mark and 000.
    """
    unsure = {mark: text.str.contains(ambiguous(mark)) for mark in ".,"}
    sure = [text.str.contains(sign) & ~unsure[mark] for (_, mark), sign in _SIGNS.items()]
    small = text.str.contains(f"^{_SIGN}[0-9]{{1,3}}$")
    return [*sure, *unsure.values(), small, text.str.contains("[.,]000$")]


def find_notation(
    tallies: Sequence[Sequence[int]],
    counts: Sequence[bool],
    separator: str,
    fitted: Notation = PLAIN,
) -> Notation:
    """From the `tallies` of each column's `evidence`, and whether it must hold whole numbers.

    Rows to predict that show nothing themselves follow the `fitted` table.
    """
    shown = set()
    doubtful = ""
    for (*sure, dots, commas, small, zeros), whole in zip(tallies, counts, strict=True):
        shown |= {sign for sign, cells in zip(_SIGNS, sure, strict=True) if cells}
        for mark, cells in (".", dots), (",", commas):
            if not (whole and cells):
                continue
            # A count can't be 6.718, and nobody writes 250 beside 3.000 for three.
            plainly_thousands = small or zeros < cells
            # The likely mark for thousands is a comma in a comma-separated file, and else a dot.
            likely_mark = (mark == ",") == (separator == ",")
            marks_thousands = likely_mark if plainly_thousands else mark == separator
            if marks_thousands:
                shown.add(("thousands", mark))
        if dots and small and separator != ",":
            doubtful = "."
    if not shown and fitted.decimal == "," and separator != ",":
        return fitted
    decimal_comma = ("decimal", ",") in shown or ("thousands", ".") in shown
    decimal_point = ("decimal", ".") in shown or ("thousands", ",") in shown
    if decimal_comma and not decimal_point:
        thousands = "." if ("thousands", ".") in shown else ""
        return Notation(",", f"[{_SPACES}{thousands}]")
    thousands = "," if ("thousands", ",") in shown and not decimal_comma else ""
    return Notation(".", f"[{_SPACES}{thousands}]", "" if decimal_point else doubtful)
