"""The rule for a nonlinear mean: which effect leads, how fine the grids are, and weighted points for the answers."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Self

import numpy as np

from partialpool.engines.base import POINT_ERROR, Answer
from partialpool.engines.by_group.grid import EXACT, Grid, search
from partialpool.engines.by_group.linearised import Linearised
from partialpool.engines.by_group.panel import Panel, SortedRows, in_order
from partialpool.engines.by_group.rule import Drawn, Population, Rule
from partialpool.engines.effort import Effort
from partialpool.integrate.importance.base_points import even_normals
from partialpool.model.curve import CurveModel
from partialpool.model.values import Ask
from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Floats, Ints, normalised
from partialpool.numerics.distributions import Conditional
from partialpool.numerics.points import Points, resampled
from partialpool.numerics.work import CHUNK, chunks

_POINTS = 16  # of a grid, at first
_REACH = 6.0  # of a first grid, in SDs
_MOST_REFINEMENTS = 4
# Of the log density: a gain that ends the search for a mode. Weighted points make up for a rough one.
_GAIN = 0.05
_ROUGH_GAIN = 1.0
_POINT_SHARE = 0.45  # of the usual tolerance, that an answer's weighted points may use
_WIDEN = 1.25  # those points are spread wider than the posterior, so that they reach its tails
_SHIFTS = 4096
_MOST_POINTS = 1 << 16
_GROUPS_TO_CHOOSE_BY = 50
_LARGEST = 1e75  # of a value, so that its fourth power is finite: a new group's rate may overflow


@cache
def _even_scores(dimensions: int) -> Floats:
    return np.ascontiguousarray(even_normals(dimensions, 0, _SHIFTS + _MOST_POINTS))


@cache
def _symmetric_scores(dimensions: int, refinements: int) -> Floats:
    """(n, dimensions), with a standard normal's moments up to the third."""
    half = (
        even_normals(dimensions, 1, 1 + dimensions * 4**refinements)
        if refinements
        else np.eye(dimensions)
    )
    half = np.linalg.solve(np.linalg.cholesky(half @ half.T / half.shape[1]), half)
    return np.hstack([half, -half]).T


class CurveRule(Rule):
    model: CurveModel

    def __init__(self, model: CurveModel, lead: int) -> None:
        super().__init__(model, model.mean)
        self.rows = SortedRows(model, model.mean, lead)
        others = set(model.mean.z_owners[self.rows.order[1:]].tolist())
        # Whether the other effects are normal given the lead.
        self.exact = not others or (model.normal_rows and model.mean.is_linear_in(others))
        self.refinements = 0
        self.linearised: Linearised | None = None  # from which each search starts
        self.effort = self._effort()

    @classmethod
    def best(cls, model: CurveModel, population: Population) -> "CurveRule":
        """It leads with the effect that leaves the others closest to normal, at one node."""
        rules = [cls(model, lead) for lead in range(len(model.mean.z_owners))]
        count = len(model.data.factors[0])
        groups = np.arange(0, count, count // _GROUPS_TO_CHOOSE_BY + 1)

        def doubt(rule: CurveRule) -> float:
            change = (rule.finer() or rule).log_marginals(population, groups) - rule.log_marginals(
                population, groups
            )
            return float(np.nan_to_num(np.abs(change), nan=1e9).sum())

        return next((rule for rule in rules if rule.exact), None) or min(rules, key=doubt)

    @property
    def _grid_points(self) -> int:
        return _POINTS << (self.refinements if self.exact else self.refinements // 2)

    @property
    def _scores(self) -> Floats | None:
        return None if self.exact else _symmetric_scores(len(self.rows.order) - 1, self.refinements)

    def _effort(self) -> Effort:
        passes = 3 if self._scores is None else 10 + len(self._scores)
        each_row = 2e-10 * len(self.model.mean.tape.steps) + 5e-9 * (not self.model.normal_rows)
        each_point = 1.2e-8 * len(self.data.factors[0]) + each_row * len(self.data.y)
        node = passes * self._grid_points * each_point
        points = (POINT_ERROR / (_POINT_SHARE * self.model.request.tolerance.usual)) ** 2
        draw_nodes = int(np.clip(2 * costs.BRIEF / node, 128, 4096))
        return Effort(node, batch=4096, draw_nodes=draw_nodes, points=min(int(points), 1 << 20))

    def finer(self) -> Self | None:
        if self.refinements >= _MOST_REFINEMENTS:
            return None
        finer = copy.copy(self)
        finer.refinements += 1
        finer.effort = finer._effort()
        return finer

    def _ends(self, population: Population, panel: Panel) -> Floats:
        """(q, 2, U): a guess of the standard effects at both ends of each grid."""
        q = len(panel.order)
        centre: Floats = np.zeros((q, panel.units))
        along: Floats = np.eye(q, 1)
        if self.linearised:
            centre, along = self.linearised.standard_effects(population, panel)
        return np.stack([centre - _REACH * along, centre + _REACH * along], axis=1)

    def _on_grids(
        self, population: Population, gain: float, summarise: Callable[[Grid], Floats], panel: Panel
    ) -> Floats:
        grids = search(
            panel, self._ends(population, panel), self._grid_points, EXACT if self.exact else gain
        )
        return in_order((units, summarise(grid)) for units, grid in grids)

    def log_marginals(self, population: Population, groups: Ints) -> Floats:
        of_panel = partial(
            self._on_grids, population, _GAIN, lambda grid: grid.log_integral(self._scores)
        )
        return self.rows.over_panels(population, groups, of_panel, self._grid_points)

    def points(
        self,
        population: Population,
        groups: Ints,
        count: int,
        widen: float,
        rng: np.random.Generator,
    ) -> tuple[Floats, Floats]:
        """Effects (q, K, J, count), and their weights (K, J, count). The `groups` are in order."""
        shifts = _SHIFTS * rng.random((population.nodes, len(groups)))

        def of_grid(grid: Grid) -> Floats:
            of_units = shifts[grid.panel.nodes, np.searchsorted(groups, grid.panel.groups)]
            return _weighted_points(grid, of_units, count, widen)

        of_panel = partial(self._on_grids, population, _ROUGH_GAIN, of_grid)
        both = self.rows.over_panels(
            population, groups, of_panel, max(count // 4, self._grid_points)
        )
        both = np.ascontiguousarray(both.transpose(0, 2, 3, 1))
        return both[:-1], both[-1]

    def answers(self, population: Population, asks: Sequence[Ask]) -> list[Answer]:
        model = self.model
        named = np.unique(self.named_groups(asks).clip(-1))
        count = 16 * int(np.clip(self.effort.points / population.nodes / 16, 1, _MOST_POINTS / 16))
        rng = np.random.default_rng([model.request.seed, int(named[0]) + 1])
        effects, weights = self.points(population, named, count, _WIDEN, rng)
        answers = []
        for ask in asks:
            places = np.searchsorted(named, ask.linear.codes[0].clip(-1))
            values = self.mean.at(ask.linear, population.gamma, effects[:, :, places])[0]
            values = np.ascontiguousarray(point_values(model, ask, population, values, rng))
            # Where the mean is undefined, a known group has no weight.
            if not np.isfinite(values).all():
                values = np.where(weights[:, places] > 1e-100, values, 0.0)
            answers.append(with_shrinkage(model, ask, population, Points(values, weights, places)))
        return answers

    def draw(self, population: Population, groups: Ints, rng: np.random.Generator) -> Drawn:
        new = int((groups < 0).sum())
        standard = rng.standard_normal((population.nodes, population.root.shape[1], new))
        effects: list[Floats] = [(population.root @ standard).swapaxes(0, 1)]
        examples, kinds = population.distinct()
        count = 16 * min(1 + math.ceil(np.bincount(kinds).max() / 4), 512)
        for part in chunks(len(groups) - new, 32 * CHUNK / (count * len(examples))):
            if len(known := groups[new:][part]):
                points = self.points(population.take(examples), known, count, 1.0, rng)
                effects.append(
                    resampled(*points, kinds, rng.random((population.nodes, len(known))))
                )
        return Drawn(np.concatenate(effects, axis=2))


def point_values(
    model: CurveModel, ask: Ask, population: Population, eta: Floats, rng: np.random.Generator
) -> Floats:
    """What is asked for, from eta (K, M, n)."""
    eta = eta.transpose(2, 0, 1)
    if ask.quantity == "observation":
        own = model.own_at(population.theta, ask.linear)
        values = model.likelihood.sample(rng, np.asarray(ask.linear.size), eta, *own)
    else:
        values = model.link(ask).value(model.from_eta(ask, population.theta, eta))
        values = np.minimum(values, _LARGEST)
    return values.transpose(1, 2, 0)


def with_shrinkage(
    model: CurveModel, ask: Ask, population: Population, conditional: Conditional
) -> Answer:
    prior = np.square(ask.linear.z[0].T @ population.root).sum(axis=2)
    shrinkage = np.minimum(conditional.moments()[1] / (prior + 1e-300), 1)
    return Answer(conditional, shrinkage, model.moment_bounds(ask))


def _weighted_points(grid: Grid, shifts: Floats, count: int, widen: float) -> Floats:
    """(q + 1, count, U): the groups' effects in the model's order, and then their weights.

    The lead is spread evenly over the root of its density, so that the tails get points too. `shifts`
    say where each unit starts in an even sequence of normal scores for the others.
    """
    panel = grid.panel
    (points, units) = grid.logs.shape
    heights = np.maximum(grid.logs[1:], grid.logs[:-1]) - grid.logs.max(axis=0)
    masses = normalised(np.maximum(heights, -100) / 2, axis=0)[0]
    # Each unit's cumulative masses follow the last one's, so that one interpolation serves them all.
    passed = np.pad(masses.cumsum(axis=0), [(1, 0), (0, 0)]) + 2 * np.arange(units)
    fractions, firsts = np.modf(shifts)
    wanted = (np.arange(count)[:, None] + fractions) / count + 2 * np.arange(units)
    places = np.interp(wanted.T, passed.T.ravel(), np.tile(np.arange(points, dtype=float), units)).T
    cells = np.minimum(places.astype(np.int64), points - 2)
    nearest = (places + 0.5).astype(np.int64) * units + np.arange(units)
    others = len(grid.spread)
    spread = grid.spread.reshape(others, others, points * units).take(nearest, axis=2)
    scores = _even_scores(others).take(np.arange(count)[:, None] + firsts.astype(np.int64), axis=1)
    logs, standard = grid.log_weights(grid.between(places), spread, scores, widen)
    weights = normalised(logs - np.take_along_axis(np.log(masses), cells, 0), axis=0)[0]
    return np.concatenate(
        [lanes.times(panel.root, standard)[np.argsort(panel.order)], weights[None]]
    )
