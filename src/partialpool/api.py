"""`fit` and `Fit`: what users call."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import polars as pl

from partialpool.data.output import to_pandas
from partialpool.errors import AccuracyWarning, DataWarning
from partialpool.inference.draws import draw_table
from partialpool.inference.posterior import Accuracy, fit_model
from partialpool.inference.result import Result
from partialpool.present.summary import summary
from partialpool.spec.request import make_request, whole
from partialpool.work import progress

Table: TypeAlias = Any  # pandas if pandas came in, else Polars


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted model. Print it for a summary."""

    _result: Result

    def _table(self, table: pl.DataFrame) -> Table:
        return to_pandas(table) if self._result.model.data.origin.pandas else table

    def population(self, level: float = 0.95, pooling: str = "partial") -> Table:
        """Coefficients and scales: parameter, mean, sd, lower, median, upper."""
        with progress("Summarising"):
            return self._table(self._result.population(level, pooling))

    def groups(self, level: float = 0.95, pooling: str = "partial") -> Table:
        """Each group's own value with its interval. `pooling` may also be "none" or "complete"."""
        with progress("Summarising groups"):
            return self._table(self._result.groups(level, pooling))

    def draws(self, n: int = 4000, *, groups: bool = True, seed: int | None = None) -> Table:
        """Independent joint draws, with a column for each parameter and each factor/group/term."""
        model, posterior = self._result.model, self._result.posterior
        seed = model.request.seed if seed is None else whole("seed", seed, 0)
        with progress("Drawing"):
            return self._table(draw_table(model, posterior, whole("n", n, 1), seed, groups))

    @property
    def accuracy(self) -> Accuracy:
        """How the integral was done, and its estimated error."""
        return self._result.posterior.accuracy

    @property
    def log_evidence(self) -> float | None:
        """The log marginal likelihood; None under a flat prior or a plug-in method."""
        return self._result.posterior.log_evidence

    @property
    def notes(self) -> list[str]:
        """What you should know before you use the results."""
        return list(self._result.notes)

    def summary(self, level: float = 0.95, rows: int | None = 12, notes: bool = True) -> str:
        """The printed summary, with at most `rows` groups for each term."""
        return summary(self._result, level, rows, notes)

    def __repr__(self) -> str:
        return self.summary()


def fit(
    formula: str,
    data: Any,
    *,
    family: str | None = None,
    priors: Mapping[str, object] | None = None,
    method: str = "bayes",
    noise: str = "shared",
    effects: str = "normal",
    tolerance: float | None = None,
    seed: int = 0,
) -> Fit:
    """Fit a hierarchical model, such as `fit("y ~ x + (1 | group)", "data.csv")`.

    Args:
        formula: lme4's notation, with `| se(s)`, `| var(v)`, `| trials(n)` or `| exposure(t)`
            after the response.
        data: a path, a dict of columns, or a data frame.
        family: "normal", "binomial", "poisson", "beta-binomial" or "gamma-poisson". By default
            `trials` and `cbind` mean binomial, `exposure` Poisson, and all else normal.
        priors: by parameter, or by the class "coef", "sd" or "cor". A number is a known value.
        method: "bayes", or a plug-in method: "ml", "reml" or "james-stein".
        noise: "shared", or "per-group" for a partially pooled sigma in each group.
        effects: "normal", or "student_t(4)" so that a group that really differs can.
        tolerance: the numerical error allowed, in posterior SDs; 0.01 by default.
        seed: the same seed gives the same numbers.

    Raises:
        InputError: with the cause and the remedy, for anything that can't be fitted.
    """
    request = make_request(
        formula,
        family=family,
        priors=priors,
        method=method,
        noise=noise,
        effects=effects,
        tolerance=tolerance,
        seed=seed,
    )
    with progress("Fitting"):
        result = Result(*fit_model(request, data))
    for message in result.model.data.warnings:
        warnings.warn(message, DataWarning, stacklevel=2)
    for message in result.accuracy_notes:
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    return Fit(result)
