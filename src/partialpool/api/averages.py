"""The answers of `Fit` that sum over a table."""

from collections.abc import Sequence
from typing import Any

from partialpool.api.base import Fitted
from partialpool.api.findings import Table
from partialpool.numerics.work import working

By = str | Sequence[str] | None


class Averages(Fitted):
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
            rows: by default the fitted ones. Some of their groups may be new.
            weights: the column that says how much each row counts, such as a census count. Without
                it, a row counts by its trials, exposure or weight, as in the fit.
            by: a column, or several: one average for each of its values, over that value's own rows.
            scale: with a response such as log(y): "data" for the mean of y itself, or "model".
        """
        from partialpool.analysis.answers import averages  # loads scipy.sparse

        with working("Averaging"):
            over = averages.Over(rows, weights, by)
            return self._warned(*averages.average(self._result.bayesian, over, scale, level))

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

        with working("Averaging"):
            over = averages.Over(rows, weights, by)
            result = self._result.bayesian
            return self._warned(*averages.effect(result, column, over, kind, scale, level))
