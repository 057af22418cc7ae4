"""`fit` and `Fit`: what users call."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partialpool.analysis.answers import coefficients, decide
from partialpool.analysis.answers.heterogeneity import heterogeneity
from partialpool.analysis.answers.predict import predict, predictive_draws
from partialpool.analysis.answers.smooth_curves import smooth_curves
from partialpool.analysis.trust.notes import all_notes
from partialpool.api.averages import Averages
from partialpool.api.findings import Table, as_table
from partialpool.api.over_time import OverTime
from partialpool.api.terms import Terms
from partialpool.api.trust import Trust
from partialpool.data.design import INTERCEPT
from partialpool.data.output import REPORT_ENDINGS, check_destination, write_whole
from partialpool.data.read.columns import index_of
from partialpool.data.read.files import input_paths
from partialpool.errors import AccuracyWarning, DataWarning
from partialpool.inference.draws import draw_table
from partialpool.inference.methods import fit_data
from partialpool.inference.posterior import Accuracy
from partialpool.inference.seeds import Seed
from partialpool.numerics.work import working
from partialpool.present.summary import summary
from partialpool.request import make_request
from partialpool.spec.options import choice, whole

if TYPE_CHECKING:
    from partialpool.api.plots import Plots


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Averages, OverTime, Terms, Trust):
    """A fitted model. Print it for a summary."""

    def population(
        self, level: float = 0.95, pooling: str = "partial", *, transform: str | None = None
    ) -> Table:
        """Coefficients and scales: parameter, mean, sd, lower, median, upper.

        `transform="exp"` turns the coefficients into odds, rate or other ratios.
        """
        with working("Summarising"):
            table = self._result.population(level, pooling)
            if transform is not None and choice("transform", transform, ["exp"]):
                choice("with a transform, pooling", pooling, ["partial"])
                table = coefficients.exponentiated(self._result, table)
            return self._warned(table, self._result.pooling_notes(pooling), AccuracyWarning)

    def heterogeneity(self, level: float = 0.95) -> Table:
        """For estimates with known errors: tau, I^2 as a share, and a new study's true value."""
        return self._table(heterogeneity(self._result, level))

    def groups(self, level: float = 0.95, pooling: str = "partial") -> Table:
        """Each group's own value with its interval. `pooling` may also be "none" or "complete"."""
        with working("Summarising groups"):
            table = self._result.groups(level, pooling)
            return self._warned(table, self._result.pooling_notes(pooling), AccuracyWarning)

    def draws(
        self, n: int = 4000, *, groups: bool = True, smooths: bool = False, seed: Seed = None
    ) -> Table:
        """Independent joint draws, with a column for each parameter and each factor/group/term.

        `smooths` adds columns such as "s(x)/2.5": each smooth's curve at evenly spaced points.
        They are fresh at each call. A `seed`, which is a number or a NumPy generator, makes them repeat.
        """
        with working("Drawing"):
            result = self._result.predictive
            curves = smooth_curves(result.engine.data) if smooths else None
            return self._table(
                draw_table(result, whole("n", n, 1), self._seed(seed), groups, curves)
            )

    def predict(
        self,
        new: Any,
        level: float = 0.95,
        target: str = "mean",
        *,
        groups: str = "own",
        draws: int | None = None,
        scale: str = "model",
        seed: Seed = None,
    ) -> Table:
        """For each row of `new`: mean, sd, lower, median, upper, and whether its group is new.

        Args:
            target: "mean" is the row's expected value, proportion or rate. "observation" is a new
                measurement or count, and needs the row's error, trials or exposure. For an ordinal
                response, "probability" gives a row for each level's chance.
            groups: each group effect is that of the row's label ("own"), zero ("typical"), or integrated
                over the population ("average"). With the last two, the rows need no grouping columns.
            draws: give so many joint draws instead, with a column for each row.
            scale: with a response such as log(y), "data" turns the values back into y.
            seed: a number or a NumPy generator, for draws that repeat. Without one they are fresh.
        """
        with working("Predicting"):
            result = self._result.predictive
            if draws is not None:
                count = whole("draws", draws, 1)
                return self._table(
                    predictive_draws(result, new, count, target, scale, self._seed(seed), groups)
                )
            table = predict(result, new, level, target, scale, groups)
            index = None if target == "probability" else index_of(new)
            return as_table(table, self._result.engine.data.origin.pandas, index)

    def rank(
        self,
        term: str | None = None,
        factor: str | None = None,
        *,
        best: str = "high",
        top: int = 3,
        level: float = 0.95,
    ) -> Table:
        """Expected rank with its interval, and the chance of being best, worst, or among the `top`."""
        with working("Ranking"):
            return self._table(
                decide.rank(self._result, self._term(term, factor), best, top, level)
            )

    def contrast(
        self,
        a: object,
        b: object,
        term: str | None = None,
        factor: str | None = None,
        *,
        level: float = 0.95,
    ) -> Table:
        """Group `a`'s own value less group `b`'s, and the chance that it is the greater.

        They may also be two coefficients, such as "arm[b]" and "arm[c]"; or one and its base level.
        """
        with working("Drawing"):
            if (
                term is None
                and factor is None
                and coefficients.are_named(self._result.engine, a, b)
            ):
                return self._table(
                    coefficients.contrast(self._result.bayesian, str(a), str(b), level)
                )
            return self._table(decide.contrast(self._result, self._term(term, factor), a, b, level))

    def probability(
        self,
        above: float | None = None,
        below: float | None = None,
        term: str | None = None,
        factor: str | None = None,
        *,
        scale: str | None = None,
    ) -> Table:
        """Each group's chance that its own value lies above or below a number, or between two.

        A `term` that no group has its own of is a parameter of the population, as is any with
        `factor="population"`. With a response such as log(y), `scale` says whether the numbers are
        "data" or "model".
        """
        low, high = decide.limits(above, below)
        if coefficients.is_meant(self._result.engine, term, factor):
            choice("for a parameter, scale", scale or "model", ["model"])
            return self._table(
                coefficients.probability(self._result.bayesian, term or INTERCEPT, low, high)
            )
        return self._table(
            decide.probability(self._result, self._term(term, factor), low, high, scale)
        )

    @property
    def accuracy(self) -> Accuracy:
        """How the integral was done, and its estimated error."""
        return self._result.posterior.accuracy

    @property
    def notes(self) -> list[str]:
        """What you should know before you use the results."""
        return list(self._notes)

    @cached_property
    def _notes(self) -> list[str]:
        return all_notes(self._result)

    def summary(self, level: float = 0.95, rows: int | None = 12, notes: bool = True) -> str:
        """The printed summary, with at most `rows` groups for each term."""
        return summary(self._result, level, rows, self._notes if notes else ())

    @property
    def plot(self) -> "Plots":
        """Pictures, such as `fit.plot.forest()`."""
        from partialpool.api.plots import Plots  # loads matplotlib

        return Plots(self._result)

    def report(self, path: str | os.PathLike[str], level: float = 0.95) -> None:
        """Write one self-contained HTML file, to hand to a colleague."""
        from partialpool.present.report import report  # loads matplotlib

        source = self._result.engine.data.origin.path
        path = Path(path).expanduser()
        check_destination(path, input_paths(source or ""), REPORT_ENDINGS)
        with working("Writing the report"):
            page = report(self._result, self._notes, level)
        write_whole(path, lambda draft: draft.write_text(page, "utf-8"))

    def _repr_html_(self) -> str:
        from partialpool.present.html import notebook

        return notebook(self._result, self._notes)

    def __repr__(self) -> str:
        return self.summary()


def fit(
    formula: str,
    data: Any,
    *,
    family: str | None = None,
    link: str | None = None,
    priors: Mapping[str, object] | None = None,
    method: str = "bayes",
    noise: str = "shared",
    effects: str = "normal",
    tolerance: float | None = None,
    seed: int = 0,
    parameterization: str = "auto",
    sheet: str | int | None = None,
    encoding: str | None = None,
) -> Fit:
    """Fit a hierarchical model, such as `fit("y ~ x + (1 | group)", "data.csv")`.

    Args:
        formula: lme4's notation, with `| se(s)`, `| var(v)`, `| trials(n)` or `| exposure(t)`
            after the response, and `+ cens(c)` or `+ weights(w)`. After a semicolon, one of the
            family's own parameters may get a formula: `; sigma ~ diet`. docs/curves.md has `s(x)`,
            `rw(t | g)`, `ar1(t | g)`, `knee(t | g)` and nonlinear means.
        data: a path (CSV, TSV, Excel, Parquet or a pattern of them, JSON Lines), a dict of
            columns, or a frame of Polars, pandas, PyArrow, DuckDB, Dask or Spark.
        family: such as "binomial", "negative-binomial", "lognormal" or "ordinal"; docs/models.md
            has all. By default `trials` and `cbind` mean binomial, `exposure` Poisson, and all else normal.
        link: "logit", "probit" or "cloglog" for proportions and ratings; "identity" or "log" for
            normal and Student-t rows.
        priors: by parameter, or by the class "coef", "sd" or "cor". A number is a known value.
        method: "bayes"; a plug-in method, "ml", "reml" or "james-stein"; or "nuts".
        noise: "shared", or "per-group" for a partially pooled sigma in each group.
        effects: "normal", or "student_t(4)" so that a group that really differs can.
        tolerance: the numerical error allowed, in posterior SDs. By default it is 0.01 where that is
            quick, 0.05 where that takes about a second more, and else 0.15.
        seed: the same seed gives the same summaries. Calls that return draws take their own.
        parameterization: for NUTS: "auto", "centered" or "noncentered".
        sheet: of a workbook, by name or by its number from 1.
        encoding: of a text file that is not Unicode, cp1252 or cp949, such as "shift_jis".

    Raises:
        InputError: with the cause and the remedy, for anything that can't be fitted.
    """
    request = make_request(
        formula,
        family=family,
        link=link,
        priors=priors,
        method=method,
        noise=noise,
        effects=effects,
        tolerance=tolerance,
        seed=seed,
        parameterization=parameterization,
        sheet=sheet,
        encoding=encoding,
    )
    with working("Fitting"):
        result = fit_data(request, data)
    for message in result.engine.data.warnings:
        warnings.warn(message, DataWarning, stacklevel=2)
    for message in result.accuracy_notes:
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    return Fit(result)
