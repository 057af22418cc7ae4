"""Many groups at many nodes, side by side, so that the likelihood is called on long arrays.

A unit is one group at one node. Arrays end in (n, U): the units' rows, padded to one length with
rows of no weight. What is the same in all of a unit's rows has one row, and is worked out once.
The *standard* effects e (q, P, U), at P points, have a standard normal prior. The root of the
population's covariance turns them into the groups' effects.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from partialpool.engines.by_group.rule import Population
from partialpool.likelihoods.outcomes import Outcomes
from partialpool.model.base import Model
from partialpool.model.mean import Mean
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.work import CHUNK, chunks, each

IMPOSSIBLE = -1e300  # This log density stands for minus infinity, whose differences would be NaN.
# One call of the likelihood takes this many points times rows, to stay in the cache.
_IN_CACHE = 2 * CHUNK
# A panel has at most so many points, and so many rows, over all its units.
_PANEL_POINTS = 2 * CHUNK
_PANEL_ROWS = 16 * CHUNK
# Padding wastes work, so a panel's groups have at least this share of the rows of its longest.
_SHORTEST = 0.6
# Shorter groups do join if that takes fewer points times rows than this, as another panel would cost more.
_CHEAP_PADDING = 4 * _IN_CACHE


def take_units(values: Floats, units: Index) -> Floats:
    """Indexing by an array would put the units first in memory, which makes all later steps far slower."""
    return values[..., units] if isinstance(units, slice) else values.take(units, axis=-1)


class Curvature(NamedTuple):
    """Of the log posterior, in the standard effects besides the first."""

    logs: Floats  # (P, U)
    gradient: Floats  # (q - 1, P, U)
    precision: Floats  # (q - 1, q - 1, P or 1, U), by Gauss and Newton


@dataclass(frozen=True)
class Panel:
    mean: Mean
    order: list[int]  # of the model's effects: the lead, and then the others
    nodes: Ints  # (U,)
    groups: Ints
    root: Floats  # (q, q, 1, U): lower triangular in that order, so that e[0] alone moves the lead
    inputs: Floats | None  # (c, n, U)
    fixed: list[Floats]  # each of the mean's parameters, without its effects
    z: list[Floats]  # in that order
    outcomes: Outcomes
    own: list[Floats]

    @property
    def units(self) -> int:
        return len(self.groups)

    def take(self, units: Index) -> "Panel":
        of_units = partial(take_units, units=units)
        return replace(
            self,
            nodes=self.nodes[units],
            groups=self.groups[units],
            root=of_units(self.root),
            inputs=None if self.inputs is None else of_units(self.inputs),
            fixed=list(map(of_units, self.fixed)),
            z=list(map(of_units, self.z)),
            outcomes=self.outcomes.mapped(of_units),
            own=list(map(of_units, self.own)),
        )

    def _in_chunks(self, standard: Floats) -> Iterator[tuple["Panel", Floats]]:
        """Panels small enough for the cache, each with its units' effects."""
        effects = lanes.times(self.root, standard)
        slices = chunks(self.units, _IN_CACHE / (effects.shape[1] * len(self.outcomes.y) + 1))
        for units in slices:
            panel = self.take(units) if len(slices) > 1 else self
            yield panel, effects[..., units]

    def _eta(self, effects: Floats, slopes: Sequence[int] = ()) -> list[Floats]:
        """eta (P, n, U), followed by its derivatives in those of the mean's parameters that `slopes` lists."""
        parameters = list(self.fixed)
        for t, effect, z in zip(self.order, effects, self.z, strict=True):
            parameter = self.mean.z_owners[t]
            parameters[parameter] = parameters[parameter] + effect[:, None] * z
        eta, *rest = self.mean.eta(self.inputs, parameters, slopes)
        return [np.broadcast_to(eta, (effects.shape[1], *self.outcomes.y.shape)), *rest]

    def _with_prior(self, standard: Floats, log_likelihoods: Iterable[Floats]) -> Floats:
        logs = np.hstack(list(log_likelihoods)) - lanes.dot(standard, standard) / 2
        return np.fmax(logs, IMPOSSIBLE)  # This makes a NaN impossible too.

    def log_density(self, standard: Floats) -> Floats:
        """(P, U): the log posterior of the standard effects, without its constant."""
        log_likelihoods = (
            panel.outcomes.log_density(panel._eta(effects)[0], panel.own).sum(axis=1)
            for panel, effects in self._in_chunks(standard)
        )
        return self._with_prior(standard, log_likelihoods)

    def curvature(self, standard: Floats) -> Curvature:
        sums = (panel._sums(effects) for panel, effects in self._in_chunks(standard))
        logs, scores, informations = zip(*sums, strict=True)
        root = self.root[1:, 1:]
        gradient = lanes.transposed_times(root, np.concatenate(scores, axis=-1)) - standard[1:]
        information = np.concatenate(informations, axis=-1)
        precision = lanes.product(root.swapaxes(0, 1), lanes.product(information, root))
        precision += np.eye(len(root))[..., None, None]
        return Curvature(self._with_prior(standard, logs), gradient, precision)

    def _sums(self, effects: Floats) -> tuple[Floats, Floats, Floats]:
        """Over the rows: their log density, and its score and information in the effects besides the lead."""
        eta, *slopes = self._eta(effects, self.mean.z_owners[self.order[1:]].tolist())
        score, information = self.outcomes.derivatives(eta, self.own)
        columns = [
            slope if (z == 1).all() else slope * z
            for slope, z in zip(slopes, self.z[1:], strict=True)
        ]
        weighted = [information * column for column in columns]
        pairs = list(combinations_with_replacement(range(len(columns)), 2))
        entries = np.broadcast_arrays(*(_over_rows(weighted[a], columns[b]) for a, b in pairs))
        gram = np.empty((len(columns), len(columns), *entries[0].shape))
        for (a, b), entry in zip(pairs, entries, strict=True):
            gram[a, b] = gram[b, a] = entry
        scores = np.array([_over_rows(score, column) for column in columns])
        return self.outcomes.log_density(eta, self.own).sum(axis=1), scores, gram


def _over_rows(first: Floats, second: Floats) -> Floats:
    """(P or 1, U): the sum of their products. The first has all rows, and may lack the points' axis."""
    first, second = (a.reshape((1,) * (3 - a.ndim) + a.shape) for a in (first, second))
    return np.asarray(np.einsum("pnu,pnu->pu", first, second))


class SortedRows:
    """A model's rows by group, from which panels are cut."""

    def __init__(self, model: Model, mean: Mean, lead: int = 0) -> None:
        data = model.measured
        (codes,) = model.data.linear.codes
        self.model = model
        self.mean = mean
        self.order = [lead, *(t for t in range(len(mean.z_owners)) if t != lead)]
        by_group = np.argsort(codes, kind="stable")
        self.rows = replace(data.linear, offset=data.offset).take(by_group)
        self.outcomes = data.outcomes.take(by_group)
        self.sizes = np.append(np.bincount(codes), 0)  # the last is that of a new group
        self.starts = np.cumsum(self.sizes) - self.sizes

    def over_panels(
        self,
        population: Population,
        groups: Ints,
        summarise: Callable[[Panel], Floats],
        points: int,
    ) -> Floats:
        """(..., K, M), from what `summarise` gives for each panel's units (..., U) with so many points."""
        sizes = self.sizes[np.maximum(groups, -1)]
        tasks = []
        for similar in _of_similar_size(sizes, population.nodes * points):
            units = min(_PANEL_POINTS / points, _PANEL_ROWS / (sizes[similar[0]] + 1))
            for chunk in chunks(len(similar), units):
                batches = chunks(population.nodes, units / (chunk.stop - chunk.start))
                tasks += [(np.arange(population.nodes)[batch], similar[chunk]) for batch in batches]
        root = self._lead_first(population.root)

        def of_task(task: tuple[Ints, Ints]) -> Floats:
            with np.errstate(all="ignore"):
                return summarise(self._panel(population, root, task[0], groups[task[1]]))

        units_of = ((nodes[:, None] * len(groups) + places).ravel() for nodes, places in tasks)
        flat = in_order(zip(units_of, each(of_task, tasks), strict=True))
        return flat.reshape(*flat.shape[:-1], population.nodes, len(groups))

    def _lead_first(self, root: Floats) -> Floats:
        """(q, q, K): the lower triangular root of the same covariance, with the effects in `order`."""
        reordered = np.ascontiguousarray(root[:, self.order].transpose(1, 2, 0))
        return lanes.cholesky(lanes.product(reordered, reordered.swapaxes(0, 1)))

    def _panel(self, population: Population, root: Floats, nodes: Ints, groups: Ints) -> Panel:
        sizes, starts = (values[np.maximum(groups, -1)] for values in (self.sizes, self.starts))
        # A short group is padded with copies of its last row. A panel of new groups gets one row,
        # from which to read what is the same in all rows, and then keeps none.
        row_numbers = np.arange(max(sizes.max(), 1))[:, None]
        index = starts + np.minimum(row_numbers, sizes - 1)  # (n, groups)
        rows = self.rows.take(index.ravel())
        kept = slice(sizes.max())

        def by_unit(values: Floats) -> Floats:
            """(n or 1, U), from (K or 1, rows or 1)."""
            shaped = np.broadcast_to(values, (len(values), index.size)).reshape(-1, *index.shape)
            same_in_all_rows = (shaped == shaped[:, :1]).all()
            shaped = shaped[:, :1] if same_in_all_rows else shaped[:, kept]
            shaped = np.broadcast_to(shaped, (len(nodes), *shaped.shape[1:]))
            by_row = np.ascontiguousarray(shaped.swapaxes(0, 1))
            return by_row.reshape(len(by_row), len(nodes) * len(groups))

        outcomes = self.outcomes.take(np.tile(index[kept], len(nodes)))
        if (sizes < sizes.max()).any():
            is_real = np.tile(row_numbers < sizes, len(nodes)).astype(float)
            outcomes = replace(outcomes, weights=outcomes.weighted(is_real))
        inputs = self.rows.inputs
        if inputs is not None:
            inputs = np.tile(inputs.take(index[kept], axis=1), len(nodes))
        return Panel(
            mean=self.mean,
            order=self.order,
            nodes=np.repeat(nodes, len(groups)),
            groups=np.tile(groups, len(nodes)),
            root=take_units(root[:, :, None], np.repeat(nodes, len(groups))),
            inputs=inputs,
            fixed=list(map(by_unit, self.mean.fixed(population.gamma[nodes], rows))),
            z=[by_unit(z[None]) for z in self.mean.loadings(rows)[self.order]],
            outcomes=outcomes,
            own=list(map(by_unit, self.model.own_at(population.theta[nodes], rows))),
        )


def _of_similar_size(sizes: Ints, points: int) -> Iterator[Ints]:
    """The places of groups that can share a panel, the largest first. New groups have one of their own."""
    remaining = np.argsort(-sizes, kind="stable")
    while len(remaining):
        longest = sizes[remaining[0]]
        with_rows = np.count_nonzero(sizes[remaining])
        count = np.count_nonzero(sizes[remaining] >= _SHORTEST * longest)
        if (with_rows - count) * longest * points < _CHEAP_PADDING:
            count = max(count, with_rows)
        yield remaining[:count]
        remaining = remaining[count:]


def in_order(parts: Iterable[tuple[Ints, Floats]]) -> Floats:
    """(..., U), from some units' places and values at a time."""
    places, values = zip(*parts, strict=True)
    joined = np.concatenate(values, axis=-1)
    ordered = np.empty(joined.shape)
    ordered[..., np.concatenate(places)] = joined
    return ordered
