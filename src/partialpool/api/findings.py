"""A diagnosis as users get it."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.data.output import to_pandas
from partialpool.present.summary import diagnosis_text

Table: TypeAlias = Any  # pandas if pandas came in, else Polars


def as_table(table: pl.DataFrame, pandas: bool) -> Table:
    return to_pandas(table) if pandas else table


@dataclass(frozen=True, eq=False)
class Findings:
    """A table, and what it means in words. Print it for both."""

    _diagnosis: Diagnosis
    _pandas: bool = False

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

    def __repr__(self) -> str:
        return diagnosis_text(self._diagnosis)
