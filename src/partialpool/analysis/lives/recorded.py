"""A population's lives, where the response is the life itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from partialpool.analysis.question.drawing import all_draws, shared_points
from partialpool.analysis.question.rows import QuestionRows
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear
from partialpool.inference.result import Result
from partialpool.likelihoods.base import Likelihood
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.work import CHUNK, chunks, each

_MOST_ROWS = 2_000  # of distinct covariates, that stand for a population
_SEARCH = 20  # values at each unit, about, to find the ages by which some shares have failed
_WORK = 1e7  # draws times new groups times values of each
_PRECISION = 1e-4  # of the log of an age
_REACH = 64.0  # of the search, in the log of the age, to either side of the typical life
_MOST_STEPS = 60


def are_lives(likelihood: Likelihood) -> bool:
    """Whether the family's response may be a life, as in a Weibull, lognormal or gamma fit."""
    return not likelihood.counts and likelihood.link.name == "log" and likelihood.pins


def new_groups(result: Result) -> int:
    """How many stand for the population: so many that their own noise hardly shows."""
    groups = max(map(len, result.engine.data.factors), default=0)
    return int(np.clip(12 * groups, 400, 6000)) if groups else 1


def population_points(result: Result, values: int) -> Floats:
    """Draws of the hyperparameters, at each of which so many values are worked out."""
    most = 4000 if result.engine.data.factors else 20_000
    return shared_points(result, int(np.clip(_WORK / values, 600, most)))


def _units(rows: QuestionRows, groups: int) -> tuple[QuestionRows, Ints]:
    """The population as units, each in new groups of its own and with its share as its weight.

    There are at least so many `groups`. The rows come in the order of their values, so an even
    sample of very many stands for them all. The second result numbers the units' distinct rows.
    """
    shares = rows.weights / rows.weights.sum()
    if len(rows) > _MOST_ROWS:
        steps = (np.arange(_MOST_ROWS) + 0.5) / _MOST_ROWS
        rows = rows.take(np.searchsorted(shares.cumsum(), steps))
        shares = np.full(_MOST_ROWS, 1 / _MOST_ROWS)
    copies = np.ceil(groups * shares).astype(np.int64)
    units = rows.take(kinds := np.repeat(np.arange(len(rows)), copies))
    units = replace(units, weights=np.repeat(shares / copies, copies))
    return units.in_new_groups(np.arange(len(units))), kinds


@dataclass(frozen=True)
class Lives:
    """n posterior draws of a population of U units."""

    likelihood: Likelihood
    etas: Floats  # (n, U)
    own: tuple[Floats, ...]  # the family's own parameters, which broadcast with the etas
    weights: Floats  # (U,), which add up to 1

    @classmethod
    def of(cls, result: Result, population: QuestionRows) -> "Lives":
        engine = result.engine
        units, kinds = _units(population, new_groups(result))
        points = population_points(result, len(units) * _SEARCH)
        rows = units.linear()
        # The two parts are drawn apart, since the first may be skewed and the new groups' effects are not.
        typical = replace(units, typical=frozenset(range(len(rows.z)))).take(distinct([kinds])[0])
        effects = Linear(0 * rows.x, rows.z, rows.codes)
        centres, departures = all_draws(result, points, [Ask(typical.linear()), Ask(effects)])
        own = engine.own_at(result.posterior.theta(points), rows)
        return cls(engine.likelihood, centres[:, kinds] + departures, tuple(own), units.weights)

    def failed_by(self, ages: Floats) -> Floats:
        """(ages, n): the share that has failed."""
        return self._for_each(ages.clip(1e-300), lambda lives, age: lives._failed(np.array([age])))

    def age_at(self, shares: Floats) -> Floats:
        """(shares, n): the age by which that share has failed."""
        return self._for_each(shares, Lives._age_at)

    def _take(self, draws: Index) -> "Lives":
        return replace(self, etas=self.etas[draws], own=tuple(own[draws] for own in self.own))

    def _for_each(self, values: Floats, answer: Callable[["Lives", float], Floats]) -> Floats:
        @np.errstate(all="ignore")
        def at_draws(draws: slice) -> Floats:
            lives = self._take(draws)
            answers = [answer(lives, value) for value in values]
            return np.reshape(answers, (len(values), len(lives.etas)))

        return np.hstack(each(at_draws, chunks(len(self.etas), CHUNK / len(self.weights))))

    def _failed(self, ages: Floats) -> Floats:
        """(n,), each draw at its own age."""
        tails = self.likelihood.tail(ages[:, None], np.ones(1), self.etas, *self.own, above=False)
        return tails @ self.weights

    def _age_at(self, share: float) -> Floats:
        """On lognormal paper the share failed is nearly a straight line, so a few secants find it.

        Where a secant would leave the bracket that the earlier ages make, that is halved instead.
        """

        def gap(draws: Ints, log_ages: Floats) -> Floats:
            failed = self._take(draws)._failed(np.exp(log_ages))
            return np.asarray(ndtri(failed.clip(0, 1)) - ndtri(share))

        log_ages = self.etas @ self.weights
        low = log_ages - _REACH
        high = log_ages + _REACH
        draws: Ints = np.arange(len(log_ages))  # those still searching
        last = log_ages - 0.1
        last_gap = gap(draws, last)
        for _ in range(_MOST_STEPS):
            here = log_ages[draws]
            here_gap = gap(draws, here)
            low = np.where(here_gap < 0, here, low)
            high = np.where(here_gap < 0, high, here)
            secant = here - here_gap * (here - last) / (here_gap - last_gap)
            usable = np.isfinite(last_gap) & (low <= secant) & (secant <= high)
            log_ages[draws] = np.where(usable, secant, (low + high) / 2)
            searching = np.abs(log_ages[draws] - here) > _PRECISION
            if not searching.any():
                break
            draws = draws[searching]
            last, last_gap, low, high = np.array([here, here_gap, low, high])[:, searching]
        return np.exp(log_ages)
