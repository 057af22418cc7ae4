"""The questions that `Fit` answers about curves and lives."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from partialpool.analysis.lives import life
from partialpool.analysis.lives.crossing import beyond_notes, crossing
from partialpool.analysis.lives.passage import Passage, Threshold
from partialpool.analysis.question.curves import Curves
from partialpool.analysis.question.named import curve_factor, find_factor
from partialpool.analysis.trust.backtest import backtest
from partialpool.api.base import Fitted
from partialpool.api.findings import Findings, Table
from partialpool.errors import ExtrapolationWarning, InputError
from partialpool.numerics.work import working


class OverTime(Fitted):
    def crossing(
        self,
        x: str,
        threshold: float,
        *,
        relative: bool = False,
        scale: str | None = None,
        direction: str | None = None,
        start: float | None = None,
        horizon: float | None = None,
        at: Mapping[str, object] | None = None,
        factor: str | None = None,
        level: float = 0.95,
    ) -> Table:
        """The `x` at which each group's curve, and a new group's, first reaches `threshold`.

        Args:
            relative: the threshold is a share of the group's own value at the start, such as 0.8.
            scale: with a response such as log(y): "data" for y itself, or "model". A relative
                threshold is a share of y unless told; an absolute one must say.
            direction: "up" or "down"; by default as the curves go. One that starts past the
                threshold crosses at the start.
            start: where the curves start; by default the smallest x observed.
            horizon: how far to look; by default ten observed spans. Beyond it, a quantile is inf.
            at: values of other covariates. Else they are at the group's own mean, or base level.
        """
        with working("Drawing curves"):
            result = self._result.predictive
            engine = result.engine
            curves = Curves.of(
                engine.data, find_factor(engine, factor) if engine.data.factors else 0, x, at
            )
            limit = Threshold.of(engine, threshold, relative, scale)
            passage = Passage.of(result, curves, limit, direction, start, horizon)
            table = crossing(passage, curves, level)
        return self._warned(table, beyond_notes(table, x), ExtrapolationWarning)

    def life(
        self,
        x: str | None = None,
        threshold: float | None = None,
        *,
        shares: Sequence[float] = (0.1, 0.5),
        ages: Sequence[float] = (),
        relative: bool = False,
        scale: str | None = None,
        direction: str | None = None,
        start: float | None = None,
        horizon: float | None = None,
        at: Mapping[str, object] | None = None,
        factor: str | None = None,
        level: float = 0.95,
    ) -> Table:
        """The age by which each of `shares` of the population has failed, and the share by each of `ages`.

        With `x` and `threshold`, a group fails where its curve crosses, and the options are those of
        `crossing`; the default horizon reaches the last of `ages`. Without them the response is the
        life itself, as in a Weibull or lognormal fit.
        """
        result = self._result.bayesian
        wanted = life.Wanted.of(shares, ages, level)
        engine = result.engine
        along = (scale, direction, start, horizon, factor)
        if x is None and (relative or any(option is not None for option in along)):
            raise InputError(
                "Without x and threshold, life() takes only shares, ages, at and level."
            )
        if (x is None) != (threshold is None):
            raise InputError(
                "Give both x and threshold, as in life('cycle', 0.8, relative=True); or neither."
            )
        with working("Drawing lives"):
            if x is None or threshold is None:
                table = life.from_lives(result, wanted, at)
            else:
                curves = Curves.of(engine.data, curve_factor(engine, factor), x, at)
                limit = Threshold.of(engine, threshold, relative, scale)
                passage = Passage.of(result, curves, limit, direction, start, horizon)
                if horizon is None:
                    passage = replace(passage, horizon=wanted.ages.max(initial=passage.horizon))
                table = life.from_curves(passage, curves, wanted)
        return self._warned(table, life.life_notes(result, table, x), ExtrapolationWarning)

    def backtest(
        self, x: str, *, keep: float = 0.6, factor: str | None = None, level: float = 0.95
    ) -> Findings:
        """Refit to the first `keep` of each group's range of `x`, and score the forecasts of the rest."""
        with working("Backtesting"):
            diagnosis = backtest(
                self._result, curve_factor(self._result.engine, factor), x, keep, level
            )
        return Findings(diagnosis, self._result.engine.data.origin.pandas, "backtest")
