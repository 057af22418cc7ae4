"""One node's integrals for small inner groups within outer ones, such as families within villages.

A row's eta has the outer group's effect v and the inner one's u, and so depends on their total w alone. All
groups share one set of points for v, and one for w. Then the integrals over u are a product of matrices:

    likelihood[inner, v] = sum over w of  rows[inner, w] normal(w - v)

Both rules are trapezoid rules, whose error falls exponentially as the step shortens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from partialpool.likelihoods.outcomes import Outcomes
from partialpool.numerics.arrays import Floats, Ints, normalised
from partialpool.numerics.compiled import kernel
from partialpool.numerics.links import LOGIT
from partialpool.numerics.masses import places_of_scores, random_places
from partialpool.numerics.skewed import SCORES

_SDS_APART = 1.2  # the step, in SDs of the narrowest integrand
_REACH = 6.0  # of the points, in SDs of the prior
# The steps follow the inner SD, so that is taken to be at least this share of the outer one.
_LEAST_INNER_SD = 0.1
_LEAST_SD = 1e-12
_FAINTEST = 1e-300
_MOST_MULTIPLIED = 16  # trials in an inner group, whose probabilities can then hardly underflow


@dataclass(frozen=True)
class InnerRows:
    """The rows of some inner groups. Group j has those from starts[j] to starts[j + 1], which may be none."""

    x: Floats  # (p, R)
    offset: Floats
    outcomes: Outcomes
    starts: Ints

    def likelihoods(self, gamma: Floats, totals: Floats) -> tuple[Floats, Floats]:
        """(J, W) at each of the `totals`; and the logs (J,) of factors that were taken out to keep them in range."""
        eta = gamma @ self.x + self.offset
        outcomes = self.outcomes
        values = np.empty((len(self.starts) - 1, len(totals)))
        if self.are_few_logistic_trials:
            odds = np.exp(eta.clip(-300, 300))
            ratios = np.exp(totals.clip(-300, 300))
            _multiply(odds, outcomes.y, outcomes.size, self.starts, ratios, 1 / ratios, values)
            return values, np.zeros(len(values))
        logs = np.zeros((len(eta) + 1, len(totals)))
        logs[:-1] = outcomes.mapped(lambda a: a[:, None]).log_density(eta[:, None] + totals)
        values = np.add.reduceat(logs, self.starts[:-1]) * (np.diff(self.starts) > 0)[:, None]
        largest = values.max(axis=1)
        return np.exp(values - largest[:, None]), largest

    @cached_property
    def are_few_logistic_trials(self) -> bool:
        outcomes = self.outcomes
        if outcomes.likelihood.link != LOGIT or outcomes.weights is not None:
            return False
        trials = np.diff(np.append(0, outcomes.size.cumsum())[self.starts])
        are_whole = (outcomes.y == outcomes.y.round()) & (outcomes.size == outcomes.size.round())
        return bool(trials.max(initial=0) <= _MOST_MULTIPLIED and are_whole.all())


@kernel
def _multiply(
    odds: Floats,
    successes: Floats,
    trials: Floats,
    starts: Ints,
    ratios: Floats,
    inverse_ratios: Floats,
    out: Floats,
) -> None:
    """Fills `out` (J, W) with each group's probability, where its rows' odds are multiplied by each ratio.

    That takes no logarithm and no exponential, and so is ten times as fast as the log density.
    """
    for j in range(len(out)):
        row = out[j]
        for w in range(len(row)):
            row[w] = 1.0
        for r in range(starts[j], starts[j + 1]):
            for trial in range(int(trials[r])):
                is_success = trial < successes[r]
                odds_against = 1 / odds[r] if is_success else odds[r]
                factors = inverse_ratios if is_success else ratios
                for w in range(len(row)):
                    row[w] *= 1 + odds_against * factors[w]
        for w in range(len(row)):
            row[w] = 1 / row[w]


class Members(NamedTuple):
    """All the inner groups of some outer ones."""

    rows: InnerRows
    sums: sparse.csr_array  # (outer groups, inner groups)


class Sharpness(NamedTuple):
    """What the data ask of the steps."""

    information: float  # the most that an inner group's rows have on its total
    members: int  # the most inner groups in an outer one
    span: float  # of the totals, beyond which every inner group's likelihood is level or nothing


@dataclass(frozen=True)
class Line:
    """The points stretch sinh(t / stretch), for t in equal steps: even within the stretch, sparser beyond."""

    step: float
    half: int  # the number of points to either side of zero
    stretch: float

    @classmethod
    def across(cls, reach: float, step: float, stretch: float = 1e100) -> "Line":
        return cls(step, math.ceil(stretch * math.asinh(reach / stretch) / step), stretch)

    def at(self, places: Floats) -> Floats:
        """The first point has the place 0, and a place may lie between two."""
        stretched = np.sinh((places - self.half) * (self.step / self.stretch))
        return np.asarray(self.stretch * stretched)

    @cached_property
    def points(self) -> Floats:
        return self.at(np.arange(2.0 * self.half + 1))

    def normal(self, means: Floats, sd: float) -> Floats:
        """(len(means), points): the masses of these normal distributions."""
        points = self.points
        widths = self.step * np.hypot(1, points / self.stretch)
        scores = (points - means[:, None]) / sd
        # Far smaller numbers would be subnormal in a product, which is a hundred times slower.
        densities = np.exp(-np.minimum(scores * scores / 2, 200)) / (sd * math.sqrt(2 * math.pi))
        return np.asarray(densities * widths)


class Marginals(NamedTuple):
    """The distributions of J effects."""

    line: Line
    masses: Floats  # (J, points), which need not sum to one
    shrinkage: Floats

    def knots(self) -> Floats:
        """(J, SCORES)"""
        return self.line.at(places_of_scores(self.masses))

    def normal_knots(self) -> Floats:
        """Those of normal distributions with the same two moments, for which a coarser line will do."""
        total, first, second = self.line.points ** np.arange(3)[:, None] @ self.masses.T
        mean = first / total
        return np.asarray(mean[:, None] + np.sqrt(second / total - mean**2)[:, None] * SCORES)


@dataclass(frozen=True)
class Lattice:
    gamma: Floats
    outer_sd: float
    inner_sd: float
    reach: float  # in SDs of a prior
    outer: Line  # of v
    total: Line  # of w

    @classmethod
    def of(
        cls, gamma: Floats, outer_sd: float, inner_sd: float, data: Sharpness, fineness: float
    ) -> "Lattice":
        outer_sd = max(outer_sd, _LEAST_SD)
        inner_sd = max(inner_sd, _LEAST_INNER_SD * outer_sd / fineness, _LEAST_SD)
        apart = _SDS_APART / fineness
        reach = _REACH * fineness**0.25
        of_members = data.members / (inner_sd**2 + 1 / data.information)
        outer_step = apart / math.sqrt(outer_sd**-2 + inner_sd**-2 + of_members)
        total_step = apart / math.sqrt(inner_sd**-2 + data.information)
        total_reach = reach * math.hypot(outer_sd, inner_sd)
        # Even the outermost steps must follow the inner effect's normal density.
        stretch = 2 * max(data.span, total_reach * total_step / (apart * inner_sd))
        outer = Line.across(reach * outer_sd, outer_step)
        total = Line.across(total_reach, total_step, stretch)
        return cls(gamma, outer_sd, inner_sd, reach, outer, total)

    @cached_property
    def outer_prior(self) -> Floats:
        """(V,)"""
        return np.asarray(self.outer.normal(np.zeros(1), self.outer_sd)[0])

    @cached_property
    def total_prior(self) -> Floats:
        """(V, W): the masses of w, given each v."""
        return self.total.normal(self.outer.points, self.inner_sd)

    def integrated(self, rows: InnerRows) -> tuple[Floats, Floats, Floats]:
        """The likelihoods of w (J, W) and of v (J, V), and the logs (J,) of the factors that both lack."""
        of_totals, log_factors = rows.likelihoods(self.gamma, self.total.points)
        return of_totals, np.maximum(of_totals @ self.total_prior.T, _FAINTEST), log_factors

    def outer_posterior(self, blocks: Sequence[Members]) -> tuple[Floats, Floats]:
        """Each outer group's masses of v (J, V), and its log likelihood (J,)."""
        logs = []
        for rows, sums in blocks:
            _, of_outer, log_factors = self.integrated(rows)
            logs.append(sums @ np.log(of_outer, out=of_outer) + (sums @ log_factors)[:, None])
        return normalised(np.vstack(logs) + np.log(self.outer_prior), axis=1)

    def outer_marginals(self, masses: Floats) -> Marginals:
        standard = self.outer.points / self.outer_sd
        return Marginals(self.outer, masses, masses @ standard**2 - (masses @ standard) ** 2)

    def inner_marginals(self, rows: InnerRows, masses: Floats, *, with_outer: bool) -> Marginals:
        """Of w or else of u, with u's shrinkage. `masses` are of each group's v."""
        of_totals, of_outer, log_factors = self.integrated(rows)
        cavity = masses / of_outer  # what the other inner groups say of v
        standard = (self.total.points - self.outer.points[:, None]) / self.inner_sd
        first, second = (of_totals @ (self.total_prior * standard**n).T / of_outer for n in (1, 2))
        shrinkage = np.einsum("jv,jv->j", masses, second - first**2)
        if with_outer:
            return Marginals(self.total, of_totals * (cavity @ self.total_prior), shrinkage)
        line = Line.across(self.reach * self.inner_sd, self.total.step, self.total.stretch)
        of_inner = np.zeros((len(masses), len(line.points)))
        for v, of_v in zip(self.outer.points, cavity.T, strict=True):
            shifted, their_logs = rows.likelihoods(self.gamma, v + line.points)
            of_inner += shifted * (of_v * np.exp(their_logs - log_factors))[:, None]
        return Marginals(line, of_inner * line.normal(np.zeros(1), self.inner_sd), shrinkage)

    def draw(
        self, rows: InnerRows, masses: Floats, owners: Ints, count: int, rng: np.random.Generator
    ) -> Floats:
        """(count, outer + inner groups): v from its `masses`, and then u given its owner's v."""
        of_totals = rows.likelihoods(self.gamma, self.total.points)[0]
        each_own = np.arange(len(masses))
        level = np.ones((count, *masses.shape))
        v = self.outer.at(random_places(masses, level, each_own, rng))
        given_v = self.total.normal(v.ravel(), self.inner_sd).reshape(*v.shape, -1)
        totals = self.total.at(random_places(of_totals, given_v, owners, rng))
        return np.hstack([v, totals - v[:, owners]])
