"""How a file writes its numbers. Only cells that can be read one way count as evidence."""

import re
from dataclasses import dataclass

import narwhals as nw
import polars as pl

_SIGN, _EXPONENT = "[-+\N{MINUS SIGN}]?", "(?:[eE][-+]?[0-9]+)?"
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
AMBIGUOUS = rf"^{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"
# What a person would call a number, whether or not it can be read: 1,234 or 12% or $5 or 12:30.
NUMBER_LIKE = rf"^[(<>$€£¥₩]?\s*{_SIGN}[$€£¥₩]?[.,]?[0-9][0-9.,:{_SPACES}]*{_EXPONENT}\s*[%$€£)]?$"


def _grouped(mark: str) -> str:
    return f"[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{3}})+"


@dataclass(frozen=True)
class Notation:
    decimal: str = "."
    thousands: str = ""  # a character class

    @property
    def pattern(self) -> str:
        point = f"[{self.decimal}]"
        whole = f"(?:[0-9]+|{_grouped(self.thousands)})" if self.thousands else "[0-9]+"
        return f"^{_SIGN}(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+){_EXPONENT}$"

    def standard(self, text: nw.Expr) -> nw.Expr:
        """Text that matches `pattern`, as Python would write it."""
        text = text.str.replace_all(self.thousands, "") if self.thousands else text
        text = text.str.replace_all(",", ".", literal=True) if self.decimal == "," else text
        return text.str.replace_all("\N{MINUS SIGN}", "-", literal=True)


PLAIN = Notation()


def find_notation(columns: pl.DataFrame) -> Notation:
    cells = pl.concat([pl.Series(dtype=pl.String), *columns]).str.strip_chars()
    if not cells.str.contains(f"[0-9][,{_SPACES}][0-9]|[.][0-9]{{3}}[.]").any():
        return PLAIN
    cells = cells.filter(~cells.str.contains(AMBIGUOUS))

    def shows(pattern: str) -> bool:
        return bool(cells.str.contains(f"^{_SIGN}{pattern}{_EXPONENT}$").any())

    whole = f"[0-9{_SPACES}]*"
    dots_group, commas_group = (
        shows(_grouped("[.]") + "(,[0-9]+)?"),
        shows(_grouped(",") + "([.][0-9]+)?"),
    )
    comma, point = (
        dots_group or shows(whole + ",[0-9]+"),
        commas_group or shows(whole + "[.][0-9]+"),
    )
    if comma and not point:
        return Notation(",", f"[{_SPACES}{'.' * dots_group}]")
    return Notation(".", f"[{_SPACES}{',' * (commas_group and not comma)}]")


def hint(cell: str, notation: Notation) -> str:
    """Why a cell is not a number, where there is more to say."""
    if re.match(AMBIGUOUS, cell):
        return "is ambiguous: its separator could mark decimals or thousands"
    if re.fullmatch(r"[0-9]{1,4}[/.][0-9]{1,2}[/.][0-9]{1,4}( .*)?|[0-9]{1,2}-\w+-[0-9]+", cell):
        return "is a date whose order is ambiguous; write dates as 2024-12-31"
    other = Notation("." if notation.decimal == "," else ",")
    if re.match(other.pattern, cell):
        return (
            f"has the decimal mark '{other.decimal}', where other cells have '{notation.decimal}'"
        )
    return "is not a plain number"
