"""A meta-analysis's own estimates with their known errors, and the classical tests on them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, stdtr

from partialpool.analysis.question.each_row import summarise_rows
from partialpool.analysis.question.held import study_means
from partialpool.data.reduced import Reduced
from partialpool.engines.base import Collapsed
from partialpool.inference.result import Result
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Ints, sum_by

_COLLINEAR = 1e-8  # of a column's length, that must be left beside the others
_EXACT = 1e-20  # of a sum of squares; below this, what a regression leaves is only rounding


class Test(NamedTuple):
    statistic: float
    df: int
    p_value: float

    def written(self, symbol: str) -> str:
        chance = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        return f"{symbol} = {self.statistic:.2f}, df = {self.df:,}, {chance}"


def is_common_effect(engine: Collapsed) -> bool:
    """Normal estimates with known errors and no groups, so that each row is a study."""
    known = engine.request.formula.size_kind in ("se", "var") and not engine.likelihood.scale
    return known and engine.data.merging == "squares" and not engine.data.factors


@dataclass(frozen=True)
class Estimates:
    """Of J studies."""

    y: Floats
    errors: Floats
    offset: Floats
    moderators: Floats  # (p, J), with the intercept

    @classmethod
    def of_rows(cls, data: Reduced) -> "Estimates":
        """Of very many rows, those that the fit kept."""
        rows = data.observed
        zeros = np.zeros(len(rows.y))
        precisions = rows.linear.size * (1.0 if rows.weights is None else rows.weights) + zeros
        return cls(rows.y, precisions**-0.5, rows.linear.offset + zeros, rows.linear.x)

    @classmethod
    def of_groups(cls, data: Reduced, factor: int) -> "Estimates":
        """A study with several rows is their mean by precision."""
        y, offset = study_means(data, factor, np.array([data.y, data.offset]))
        precisions = sum_by(data.linear.codes[factor], data.precisions * data.one**2)
        return cls(y, precisions**-0.5, offset, study_means(data, factor, data.linear.x))

    def _net_of_moderators(self, values: Floats) -> tuple[Floats, int]:
        """The residuals of a weighted regression, in standard errors, and their degrees of freedom."""
        x = (self.moderators / self.errors).T
        x = x / (np.linalg.norm(x, axis=0) + 1e-300)
        scores = values / self.errors
        coefficients, _, rank, _ = np.linalg.lstsq(x, scores, rcond=_COLLINEAR)
        return scores - x @ coefficients, len(scores) - int(rank)

    def cochran(self) -> Test | None:
        """Cochran's Q: whether the studies differ by more than their errors and moderators explain."""
        residuals, df = self._net_of_moderators(self.y - self.offset)
        q = float(residuals @ residuals)
        return Test(q, df, float(chdtrc(df, q))) if df > 0 else None

    def egger(self) -> Test | None:
        """Egger's test of a funnel's asymmetry: the t of the standard error, as one more moderator.

        The variances are taken as known up to a factor, as in metafor's regtest(model = "lm").
        None where the studies are too few, or their errors all alike.
        """
        residuals, df = self._net_of_moderators(self.y - self.offset)
        errors, _ = self._net_of_moderators(self.errors)
        spread = errors @ errors
        if df < 2 or spread < _COLLINEAR**2 * len(errors):
            return None
        slope = errors @ residuals / spread
        squares = np.sum((residuals - slope * errors) ** 2)
        if squares <= _EXACT * np.sum((self.y / self.errors) ** 2):
            return None
        t = float(slope * np.sqrt(spread * (df - 1) / squares))
        return Test(t, df - 1, float(2 * stdtr(df - 1, -abs(t))))


def common_mean(result: Result, studies: Ints, wanted: tuple[float, ...]) -> Floats:
    """The summary of some studies' common effect, at the mean of their moderators by precision."""
    data = result.engine.data
    estimates = Estimates.of_rows(data)
    rows = data.observed.linear.take(studies)
    weights = estimates.errors[studies] ** -2
    weights /= weights.sum()
    columns = {name: (x @ weights)[:, None] for name, x in {"x": rows.x, **rows.extras()}.items()}
    mean = replace(
        rows.take(slice(1)),
        x=columns["x"],
        penalised=columns.get("penalised"),
        offset=float(estimates.offset[studies] @ weights),
    )
    return summarise_rows(result.predictive, Ask(mean), wanted)[:, 0]
