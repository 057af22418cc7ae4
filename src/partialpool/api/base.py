"""What the parts of `Fit` share."""

import warnings
from dataclasses import dataclass, replace

import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.question.named import find_term
from partialpool.api.findings import Findings, Table, as_table
from partialpool.errors import DataWarning
from partialpool.inference.result import Result
from partialpool.inference.seeds import Seed, fit_seed
from partialpool.model.values import GroupValue
from partialpool.numerics.work import refuse_fork


@dataclass(frozen=True, eq=False)
class HoldsResult:
    _fitted: Result

    @property
    def _result(self) -> Result:
        """Every answer and picture starts here, so none can hang in a forked process."""
        refuse_fork()
        return self._fitted


class Fitted(HoldsResult):
    def _table(self, table: pl.DataFrame) -> Table:
        return as_table(table, self._result.engine.data.origin.pandas)

    def _warned(
        self, table: pl.DataFrame, messages: list[str], kind: type[Warning] = DataWarning
    ) -> Table:
        for message in messages:
            warnings.warn(message, kind, stacklevel=3)
        return self._table(table)

    def _findings(self, diagnosis: Diagnosis, picture: str = "") -> Findings:
        if self._result.posterior.plugin:
            note = f"This is of the full Bayesian fit, not of the {self._result.request.method} estimates."
            diagnosis = replace(diagnosis, notes=[*diagnosis.notes, note])
        return Findings(diagnosis, self._result.engine.data.origin.pandas, picture)

    def _seed(self, seed: Seed) -> int:
        return fit_seed(self._result.request, self._result.engine.data, seed)

    def _term(self, term: str | None, factor: str | None) -> GroupValue:
        return find_term(self._result.engine, term, factor)
