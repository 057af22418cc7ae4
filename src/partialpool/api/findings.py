"""A diagnosis as users get it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.data.output import to_pandas
from partialpool.errors import InputError
from partialpool.numerics.work import refuse_fork
from partialpool.present.summary import diagnosis_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Table: TypeAlias = Any  # pandas if pandas came in, else Polars


def as_table(table: pl.DataFrame, pandas: bool, index: Any = None) -> Table:
    """`index` is that of the pandas rows which the table answers."""
    if not pandas:
        return table
    return to_pandas(table) if index is None else to_pandas(table).set_axis(index)


@dataclass(frozen=True, eq=False)
class Findings:
    """A table, and what it means in words. Print it for both."""

    _found: Diagnosis
    _pandas: bool = False
    _picture: str = ""

    @property
    def _diagnosis(self) -> Diagnosis:
        refuse_fork()
        return self._found

    @property
    def table(self) -> Table:
        return as_table(self._diagnosis.table.clone(), self._pandas)

    @property
    def notes(self) -> list[str]:
        """The conclusion, in sentences."""
        return list(self._diagnosis.notes)

    @property
    def flagged(self) -> list[str]:
        """The names of what deserves attention; empty if all is well."""
        return list(self._diagnosis.flagged)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """A picture of a check, a backtest, a sensitivity, a study or a funnel."""
        if not self._picture:
            raise InputError("These findings have no picture. Print them, or use their table.")
        from partialpool.present.plots.findings import PICTURES  # loads matplotlib

        return PICTURES[self._picture](self._diagnosis, ax)

    def _repr_html_(self) -> str:
        from partialpool.present.html import diagnosis_html

        return diagnosis_html(self._diagnosis)

    def __repr__(self) -> str:
        return diagnosis_text(self._diagnosis)
