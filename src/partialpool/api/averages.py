"""The answers of `Fit` that sum over a table."""

from collections.abc import Mapping, Sequence
from typing import Any

from partialpool.api.base import Fitted
from partialpool.api.findings import Table
from partialpool.numerics.work import working
from partialpool.spec.options import choice

By = str | Sequence[str] | None


class Averages(Fitted):
    def average(
        self,
        rows: Any = None,
        *,
        weights: str | None = None,
        by: By = None,
        groups: str = "own",
        scale: str = "data",
        level: float = 0.95,
    ) -> Table:
        """The weighted mean prediction over a table: a poststratified estimate, or a standardised rate.

        Args:
            rows: by default the fitted ones. Some of their groups may be new.
            weights: the column that says how much each row counts, such as a census count. Without
                it, a row counts by its trials, exposure or weight, as in the fit.
            by: a column, or several: one average for each of its values, over that value's own rows.
            groups: "own", "typical" or "average", as in `means`.
            scale: with a response such as log(y): "data" for the mean of y itself, or "model".
        """
        from partialpool.analysis.answers import averages  # loads scipy.sparse

        with working("Averaging"):
            over = averages.Over(rows, weights, by, groups)
            return self._warned(*averages.average(self._result.bayesian, over, scale, level))

    def effect(
        self,
        column: str,
        *,
        rows: Any = None,
        weights: str | None = None,
        by: By = None,
        groups: str = "own",
        kind: str = "difference",
        scale: str = "data",
        level: float = 0.95,
    ) -> Table:
        """What a predictor does to `average`: each level against the base, or one unit more.

        `kind` is "difference", in the response's unit, or "ratio". `p_greater` is the chance of a rise.
        """
        from partialpool.analysis.answers import averages

        with working("Averaging"):
            over = averages.Over(rows, weights, by, groups)
            result = self._result.bayesian
            return self._warned(*averages.effect(result, column, over, kind, scale, level))

    def means(
        self,
        *columns: str,
        by: By = None,
        at: Mapping[str, object] | None = None,
        weights: str = "rows",
        groups: str = "average",
        contrast: str | None = None,
        kind: str = "difference",
        rows: Any = None,
        scale: str = "data",
        level: float = 0.95,
    ) -> Table:
        """Marginal means: every fitted row is set to each combination of `columns` and `by`, and averaged.

        Args:
            at: the values of a predictor, as in {"week": [0, 4, 8]}; or one at which to hold another.
            weights: "rows"; or "equal" to balance the other categories, with numbers at their means.
            groups: each group effect is integrated over the population ("average"), zero ("typical"),
                or that of the row's label ("own").
            contrast: compare the levels of `columns` within each `by`: with the first ("base"), all
                "pairs", or each with the one before ("next").
            kind: of a contrast: "difference" or "ratio".
            rows: to average over in the place of the fitted ones.
        """
        from partialpool.analysis.answers import averages, means

        with working("Averaging"):
            names = averages.column_names("each of the columns", columns)
            by = averages.column_names("by", by)
            marginal = means.Marginal(names, by, at, weights, groups, scale, rows)
            result = self._result.predictive
            if contrast is None:
                choice("without a contrast, kind", kind, ["difference"])
                return self._table(means.means(result, marginal, level))
            return self._table(means.contrasts(result, marginal, contrast, kind, level))
