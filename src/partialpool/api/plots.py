"""`fit.plot`. Each picture returns a matplotlib figure, and draws into `ax` if it is given one."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partialpool.analysis.answers import decide
from partialpool.analysis.answers.averages import column_names
from partialpool.analysis.answers.estimates import is_common_effect
from partialpool.analysis.answers.means import Marginal
from partialpool.analysis.lives.passage import Threshold
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.held import is_meta_analysis, numeric_columns
from partialpool.analysis.question.named import curve_factor, find_term, main_term
from partialpool.analysis.trust.checks import check
from partialpool.analysis.trust.sensitivity import Alternatives, sensitivity
from partialpool.api.base import HoldsResult
from partialpool.errors import InputError
from partialpool.model.values import GroupValue
from partialpool.present.plots import curves as of_curves
from partialpool.present.plots import findings, population, studies
from partialpool.present.plots import groups as of_groups
from partialpool.present.plots import residuals as of_rows
from partialpool.present.plots.effect import effect
from partialpool.present.plots.life import life
from partialpool.present.plots.means_by_sd import means_by_sd
from partialpool.present.plots.precision import precision
from partialpool.present.story import value_name
from partialpool.spec.options import choice, whole


class Plots(HoldsResult):
    def _term(self, term: str | None, factor: str | None) -> GroupValue:
        engine = self._result.engine
        return main_term(engine, factor) if term is None else find_term(engine, term, factor)

    def _term_unless_common(self, term: str | None, factor: str | None) -> GroupValue | None:
        """None for a common-effect meta-analysis, whose rows are its studies."""
        if term is None and factor is None and is_common_effect(self._result.engine):
            return None
        return self._term(term, factor)

    def forest(
        self,
        term: str | None = None,
        factor: str | None = None,
        *,
        level: float = 0.95,
        most: int = 50,
        by: str | None = None,
        order: str | None = None,
        transform: str | None = None,
        null: float | None = None,
        ax: Axes | None = None,
    ) -> Figure:
        """Unpooled beside pooled intervals, with the population and a new group.

        Of more than `most` groups it shows some evenly spaced in rank, both ends among them.
        Estimates with known errors get a journal's forest, with numbers and weights, which takes:

        Args:
            by: a category or an enclosing factor of the formula, for subgroups.
            order: "estimate", the default; "data", as the rows came; or "label".
            transform: "exp" shows log ratios as ratios.
            null: where no effect lies; by default 0, or a ratio of 1.
        """
        result = self._result
        value = self._term_unless_common(term, factor)
        most = whole("most", most, 2)
        if value is None and (rows := result.engine.data.rows) > most:
            raise InputError(
                f"A forest has a line for each of these {rows:,} studies. Raise most={most}, or draw precision()."
            )
        if value is None or (
            is_meta_analysis(result.engine) and result.engine.groups(value) <= most
        ):
            order = choice("order", order or "estimate", ("estimate", "data", "label"))
            ratios = bool(transform and choice("transform", transform, ["exp"]))
            if null is not None and not (
                isinstance(null, Real) and (0 if ratios else -math.inf) < null < math.inf
            ):
                raise InputError("null must be a number, and on a ratio axis a positive one.")
            return studies.forest(result, value, level, by, order, ratios, null, ax)
        if any(option is not None for option in (by, order, transform, null)):
            raise InputError(
                f"by, order, transform and null are for estimates with known errors, in up to most={most} groups."
            )
        return of_groups.forest(result, value, level, most, ax)

    def precision(
        self, term: str | None = None, factor: str | None = None, *, ax: Axes | None = None
    ) -> Figure:
        """A funnel plot of studies or hospitals: raw estimates by their precision, with control limits."""
        return precision(self._result, self._term_unless_common(term, factor), ax)

    def shrinkage(
        self, term: str | None = None, factor: str | None = None, *, ax: Axes | None = None
    ) -> Figure:
        """From each raw value to the pooled one, by the amount of data."""
        return of_groups.shrinkage(self._result, self._term(term, factor), ax)

    def intervals(
        self,
        term: str | None = None,
        factor: str | None = None,
        *,
        level: float = 0.95,
        ax: Axes | None = None,
    ) -> Figure:
        """Intervals against the observed value, unpooled beside pooled."""
        return of_groups.intervals(self._result, self._term(term, factor), level, ax)

    def ranks(
        self,
        term: str | None = None,
        factor: str | None = None,
        *,
        best: str = "high",
        level: float = 0.95,
        most: int = 40,
        ax: Axes | None = None,
    ) -> Figure:
        """Expected ranks with their intervals, beside the raw ranks; of many groups, both ends."""
        value = self._term(term, factor)
        table = decide.rank(self._result, value, best, 1, level)
        return of_groups.ranks(
            table,
            f"Ranks by {value_name(self._result, value)}; 1 is the {best}est",
            whole("most", most, 2),
            ax,
        )

    def hyperparameters(
        self, names: Sequence[str] | None = None, *, ax: Axes | None = None
    ) -> Figure:
        """Prior against posterior."""
        return population.hyperparameters(
            self._result,
            [names] if isinstance(names, str) else names,
            ax,
        )

    def joint(
        self, first: str | None = None, second: str | None = None, *, ax: Axes | None = None
    ) -> Figure:
        """The joint density of two parameters, such as "alpha" and "beta", with their marginals."""
        return population.joint(self._result.bayesian, first, second, ax)

    def means_by_sd(
        self, term: str | None = None, factor: str | None = None, *, ax: Axes | None = None
    ) -> Figure:
        """Each group's conditional mean as a function of the SD, over that SD's posterior."""
        return means_by_sd(self._result, self._term(term, factor), ax)

    def curves(
        self,
        x: str | None = None,
        threshold: float | None = None,
        *,
        relative: bool = False,
        scale: str | None = None,
        direction: str | None = None,
        groups: Sequence[object] | None = None,
        at: Mapping[str, object] | None = None,
        factor: str | None = None,
        level: float = 0.95,
        ax: Axes | None = None,
    ) -> Figure:
        """Each group's curve with its data and band, and its crossing of a `threshold`."""
        engine = self._result.engine
        if engine.model.conjugate:
            raise InputError("In this family a group has no curve. Use binomial or poisson.")
        x = x or next(iter(numeric_columns(engine.data)), "")
        family = Curves.of(engine.data, curve_factor(engine, factor), x, at)
        limit = None if threshold is None else Threshold.of(engine, threshold, relative, scale)
        return of_curves.curves(self._result, family, limit, direction, groups, level, ax)

    def effect(
        self,
        x: str,
        by: str | None = None,
        *,
        at: Mapping[str, object] | None = None,
        weights: str = "rows",
        groups: str = "average",
        scale: str = "data",
        level: float = 0.95,
        ax: Axes | None = None,
    ) -> Figure:
        """`means` along a predictor, with their bands, over the data. `by` gives a series for each value of another."""
        columns = column_names("x", [x])
        series = column_names("by", None if by is None else [by])
        return effect(
            self._result, Marginal(columns, series, at, weights, groups, scale), level, ax
        )

    def life(
        self, *, at: Mapping[str, object] | None = None, level: float = 0.95, ax: Axes | None = None
    ) -> Figure:
        """The probability plot of recorded lives, with a line and band for each population of `life()`."""
        return life(self._result, level, at, ax)

    def residuals(
        self, x: str | None = None, *, rows: Any = None, ax: Axes | None = None
    ) -> Figure:
        """The rows' scores against a normal's quantiles, and against their predictions or the column `x`."""
        return of_rows.residuals(self._result, x, ax, rows)

    def predictive(self, *, rows: Any = None, ax: Axes | None = None) -> Figure:
        """Data sets that the fit simulates, against the real one."""
        return of_rows.predictive(self._result, ax, rows)

    def checks(self, *, ax: Axes | None = None) -> Figure:
        """The residuals and the groups' scores behind `check()`."""
        return findings.checks(check(self._result), ax)

    def sensitivity(
        self, priors: Alternatives | None = None, *, level: float = 0.95, ax: Axes | None = None
    ) -> Figure:
        """What moves most under other priors."""
        return findings.sensitivity(sensitivity(self._result, priors, level), ax)

    def funnel(self, *, sampler: str = "nuts", ax: Axes | None = None) -> Figure:
        """A sampler's draws and divergences in each parameterization, over the exact density.

        This is the funnel of MCMC. For a funnel plot of studies or hospitals, call `precision()`.
        """
        from partialpool.analysis.trust.funnel import funnel  # compiled, so only when needed

        engine = self._result.bayesian.engine
        return findings.funnel(
            funnel(
                engine.request,
                engine.data,
                sampler,
                prior_only=False,
                draws=None,
                step=0.5,
                neck=None,
                parameter=None,
            ),
            ax,
        )
