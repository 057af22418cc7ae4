"""The answers of `Fit` that sum over a table."""

from collections.abc import Sequence
from typing import Any

from partialpool.analysis.question.scale import Transform, transform_for
from partialpool.api.base import Fitted
from partialpool.api.findings import Table
from partialpool.data.averaged import Cells, fitted_cells, given_cells, refuse_column
from partialpool.errors import InputError
from partialpool.numerics.work import working

By = str | Sequence[str] | None


class Averages(Fitted):
    def _cells(
        self, rows: Any, weights: str | None, by: By, scale: str, column: str | None
    ) -> tuple[Cells, Transform | None]:
        model, names = self._result.model, [by] if isinstance(by, str) else by or []
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise InputError("by is the name of a column, or a list of names.")
        transform = transform_for(model, scale)
        if rows is not None:
            return given_cells(model.data, model.request, rows, weights, names), transform
        if weights is not None:
            raise InputError("weights names a column of the rows, so give those too: rows=data.")
        return fitted_cells(
            model.data, names, not (transform or model.likelihood.scale), column
        ), transform

    def average(
        self,
        rows: Any = None,
        *,
        weights: str | None = None,
        by: By = None,
        scale: str = "data",
        level: float = 0.95,
    ) -> Table:
        """The weighted mean prediction over a table: a poststratified estimate, or a standardised rate.

        Args:
            rows: by default the fitted ones, each by its trials or exposure. New groups are allowed.
            weights: the column that says how much each row counts, such as a census count.
            by: a column, or several: one average for each of its values.
            scale: with a response such as log(y): "data" for the mean of y itself, or "model".
        """
        from partialpool.analysis.answers import averages  # loads scipy.sparse

        with working("Averaging"):
            return self._table(
                averages.average(
                    self._result.bayesian, *self._cells(rows, weights, by, scale, None), level
                )
            )

    def effect(
        self,
        column: str,
        *,
        rows: Any = None,
        weights: str | None = None,
        by: By = None,
        kind: str = "difference",
        scale: str = "data",
        level: float = 0.95,
    ) -> Table:
        """What a predictor does to `average`: each level against the base, or one unit more.

        `kind` is "difference", in the response's unit, or "ratio". `p_greater` is the chance of a rise.
        """
        from partialpool.analysis.answers import averages

        refuse_column(self._result.model.data, column)
        with working("Averaging"):
            cells, transform = self._cells(rows, weights, by, scale, column)
            return self._table(
                averages.effect(self._result.bayesian, cells, column, kind, transform, level)
            )
