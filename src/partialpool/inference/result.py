"""A fitted model, with the fits that it is compared against."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from partialpool.data.design import design_notes
from partialpool.data.labels import label_notes
from partialpool.data.reduced import Reduced
from partialpool.engines.base import Engine
from partialpool.engines.choose import first_engine
from partialpool.engines.no_pooling import closed_form
from partialpool.errors import AccuracyWarning, counted
from partialpool.inference.plugin import plugin_notes
from partialpool.inference.posterior import (
    MAX_RHAT,
    Posterior,
    for_means,
    integrate_engine,
    with_coefficient_errors,
)
from partialpool.inference.route import posterior_of, without_sampling
from partialpool.inference.tables import group_table, population_table, term_means, term_summaries
from partialpool.model.base import Model
from partialpool.model.build import build_model
from partialpool.model.count_data import success_notes
from partialpool.model.glmm import Glmm
from partialpool.model.knee_notes import knee_notes
from partialpool.model.pooling import complete, unpooled
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.request import Request
from partialpool.spec.options import POOLINGS, choice, probabilities

_KNEE_DRAWS = 40
_KEPT_TABLES = 2  # the latest group tables, which are not computed again
_LARGE_WEIGHT = 5  # a row's mean weight, from which the weights may be a survey's


@dataclass(frozen=True)
class Result:
    engine: Engine
    posterior: Posterior
    request: Request  # as it was given; a plug-in model has set its priors aside
    _last_groups: dict[tuple[float, str], pl.DataFrame] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, posterior: Posterior, request: Request) -> "Result":
        assert isinstance(posterior.engine, Engine)
        return cls(posterior.engine, posterior, request)

    def _refitted(self, find: Callable[[Model], Posterior]) -> "Result":
        request = replace(self.request, method="bayes")
        posterior = find(build_model(request, self.engine.data))
        if not posterior.accuracy.met:
            message = f"This answer needs another fit, whose numerical error may be {posterior.accuracy.error:.2g} posterior SDs."
            warnings.warn(message, AccuracyWarning, stacklevel=2)
        return Result.of(posterior, request)

    @cached_property
    def exact(self) -> "Result":
        """This fit with its groups integrated out, for what an estimate or a sample can't answer."""
        if self.bayesian.posterior.accuracy.draws:
            return self._refitted(without_sampling)
        return self.bayesian

    @cached_property
    def bayesian(self) -> "Result":
        """This fit by the default method, if it is a plug-in one."""
        return self._refitted(posterior_of) if self.posterior.plugin else self

    @cached_property
    def predictive(self) -> "Result":
        """This fit for predictions and draws, in which even plugged-in coefficients keep their errors."""
        if not self.posterior.plugin or self.engine.integrated:
            return self
        return Result(self.engine, with_coefficient_errors(self.posterior), self.request)

    @cached_property
    def complete(self) -> Posterior:
        return without_sampling(complete(self.engine.model))

    @cached_property
    def _pooled(self) -> list[Floats]:
        """Each group value's means under complete pooling.

        A looser tolerance will do, since the errors of means are a fraction of the quantiles'. The mode
        will do where an integral would take long, for these means are far better known than any group's.
        """
        model = complete(self.engine.model)
        tolerance = model.request.tolerance.times(4)
        engine = first_engine(replace(model, request=replace(model.request, tolerance=tolerance)))
        many_axes = len(model.space.axes) > 2 and model.data.merging is None
        many_rows = engine.noisy and model.data.rows > costs.MANY_ROWS
        is_nonlinear = self.engine.effort.points > 0
        at_mode = many_axes or many_rows or is_nonlinear
        return term_means(for_means(engine, at_mode=at_mode), model.group_values)

    @cached_property
    def unpooled(self) -> list[Posterior]:
        """No pooling, for each factor in turn. As a yardstick, it is not worth a sampler's minutes."""
        posteriors = []
        for factor in dict.fromkeys(value.factor for value in self.engine.group_values):
            if engine := closed_form(self.engine, factor):
                posteriors.append(integrate_engine(engine))
            else:
                assert isinstance(self.engine.model, Glmm)
                posteriors.append(without_sampling(unpooled(self.engine.model, factor)))
        return posteriors

    @cached_property
    def log_likelihood(self) -> float | None:
        """At its maximum, which only ml and reml find. That of reml is the restricted one."""
        engine = self.engine.factored
        if self.request.method not in ("ml", "reml") or not engine:
            return None
        return float(engine.log_likelihood(self.posterior.centre)[0])

    @property
    def aic(self) -> float | None:
        if self.log_likelihood is None:
            return None
        return 2 * sum(p.free for p in self.engine.parameters) - 2 * self.log_likelihood

    def _posteriors(self, pooling: str) -> list[Posterior]:
        if choice("pooling", pooling, POOLINGS) == "partial" or not self.engine.group_values:
            return [self.posterior]
        return [self.complete] if pooling == "complete" else self.unpooled

    def population(self, level: float, pooling: str) -> pl.DataFrame:
        """Without pooling, what is left: sigma and the slopes within the finest factor's groups."""
        finest = max(
            self._posteriors(pooling),
            key=lambda p: sum(map(p.engine.groups, p.engine.group_values[:1])),
        )
        table = population_table(finest, probabilities(level))
        if pooling == "complete":
            return table.filter(~pl.col("parameter").is_in(self.engine.model.terms.between_groups))
        return table.drop_nulls("median") if pooling == "none" else table

    def groups(self, level: float, pooling: str) -> pl.DataFrame:
        wanted = probabilities(level)
        posteriors = self._posteriors(pooling)
        if not self.engine.group_values:
            return group_table(self.engine, self.posterior.centre, [], [])
        if (level, pooling) not in self._last_groups:
            summaries = [s for posterior in posteriors for s in term_summaries(posterior, wanted)]
            table = group_table(self.engine, self.posterior.centre, summaries, self._pooled)
            if len(self._last_groups) >= _KEPT_TABLES:
                del self._last_groups[next(iter(self._last_groups))]
            self._last_groups[level, pooling] = table
        return self._last_groups[level, pooling].clone()

    def pooling_notes(self, pooling: str) -> list[str]:
        others = (p.accuracy for p in self._posteriors(pooling) if p is not self.posterior)
        return [
            f"With pooling={pooling!r}, the numerical error may be {accuracy.error:.2g} posterior SDs."
            for accuracy in others
            if not accuracy.met
        ]

    @property
    def accuracy_notes(self) -> list[str]:
        accuracy = self.posterior.accuracy
        notes = []
        if not accuracy.error <= accuracy.tolerance:  # NaN too
            note = (
                f"NOT ACCURATE: the numerical error may be {accuracy.error:.2g} posterior SDs, above "
                f"the tolerance of {accuracy.tolerance:g}. Simplify the model, or give it tighter priors."
            )
            if self.posterior.engine.noisy:
                note += " Or sample it, with method='nuts'."
            notes.append(note)
        if not (accuracy.rhat or 1) <= MAX_RHAT:
            notes.append(
                f"NOT CONVERGED: the chains disagree, with an R-hat of {accuracy.rhat:.3f} and an ESS "
                f"of {accuracy.ess:.0f}. Don't use these results. Simplify the model, or give it tighter priors."
            )
        if accuracy.divergences:
            remedy = (
                "Give the SDs tighter priors."
                if self.engine.request.parameterization == "auto"
                else "Try parameterization='auto'."
            )
            notes.append(
                f"DIVERGENCES: NUTS diverged {counted(accuracy.divergences, 'time')}, so it may have "
                f"missed part of the posterior, such as a small SD. {remedy}"
            )
        return notes

    def _knee_notes(self) -> list[str]:
        engine = self.engine
        curve = self.request.formula.curve
        if not curve or not curve.knee:
            return []
        (knee,) = (value for value in engine.group_values if value.name == "knee.Intercept")
        theta = np.repeat(self.posterior.centre, _KNEE_DRAWS, axis=0)
        (knees,) = engine.draw(theta, [engine.model.ask(knee)], np.random.default_rng(0))
        return knee_notes(engine.data, knees)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        data = self.engine.data
        notes = self.accuracy_notes
        if reason := self.posterior.accuracy.reason:
            notes.append(f"Sampled by NUTS, because {reason}.")
        notes += data.warnings
        notes += design_notes(data.design)
        encoding = data.origin.encoding
        if encoding and not self.request.reading.encoding:
            notes.append(
                f"The file was read as {encoding}. If its labels look wrong, give encoding=."
            )
        for name, levels in data.text_levels.items():
            notes += label_notes(name, levels)
        if self.posterior.plugin and len(self.engine.space.axes):
            notes += plugin_notes(self.engine, self.posterior.plugin.theta)
        notes += self.engine.model.notes()
        notes += self._knee_notes()
        notes += success_notes(data)
        notes += _weight_notes(data)
        return tuple(notes)


def _weight_notes(data: Reduced) -> list[str]:
    if data.weight < _LARGE_WEIGHT * data.rows:
        return []
    return [
        f"By their weights, these {data.rows:,} rows count as {data.weight:,.0f}. That is right for "
        "tallies. For sampling weights write survey() in place of weights(), or every interval is far too narrow."
    ]
