"""The posterior of each group's one effect in a logistic or Poisson model, around `inner`."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from partialpool.data.labels import distinct
from partialpool.engines.one_effect import inner
from partialpool.numerics.arrays import Bools, Floats, Index, Ints, sum_by
from partialpool.numerics.cubics import cubic_weights
from partialpool.numerics.distributions import Link

_MANY_KINDS = 20_000
_EXACT_BELOW, _LOG_STEP = 20, 0.06


def _stencils(values: Floats, whole: bool = True) -> tuple[Floats, sparse.csr_array]:
    """Grid values, and each value's weights on them. Small whole numbers stand for themselves."""
    exact = whole & (values < _EXACT_BELOW)
    position = np.log(np.where(exact, _EXACT_BELOW, values)) / _LOG_STEP
    cell = np.floor(position)
    lowest = cell.min() - 1
    weights = np.where(exact, [[1], [0], [0], [0]], cubic_weights(position - cell))
    places = np.where(exact, values, cell - 1 - lowest + _EXACT_BELOW).astype(np.int64)
    grid = np.append(
        np.arange(float(_EXACT_BELOW)), np.exp(_LOG_STEP * np.arange(lowest, cell.max() + 3))
    )
    entries = (
        weights.T.ravel(),
        (places[:, None] + np.arange(4)).ravel(),
        4 * np.arange(len(values) + 1),
    )
    return grid, sparse.csr_array(entries, shape=(len(values), len(grid)))


@dataclass(frozen=True)
class Grouped:
    """Rows in the order of their groups; see `inner.Rows`. x is (p, R)."""

    x: Floats
    offset: Floats
    size: Floats
    z: Floats
    starts: Ints
    events: Floats
    guess: Floats
    weight: Floats
    logistic: bool
    intercept: bool

    @classmethod
    def of(
        cls,
        x: Floats,
        offset: Floats,
        y: Floats,
        size: Floats,
        z: Floats,
        codes: Ints,
        groups: int,
        logistic: bool,
    ) -> "Grouped":
        kept = np.flatnonzero(size > 0)
        order = (
            kept if (np.diff(codes) >= 0).all() else kept[np.argsort(codes[kept], kind="stable")]
        )
        starts = np.append(0, np.cumsum(np.bincount(codes[kept], minlength=groups)))
        events, total = sum_by(codes, y, groups) + 0.5, sum_by(codes, size, groups)
        rest = total - events + 1 if logistic else np.maximum(total, 1e-300)
        weight = events * rest / (total + 1) if logistic else events
        intercept = bool((z == 1).all())
        return cls(
            x.take(order, axis=1),
            offset[order],
            size[order],
            z[order],
            starts,
            sum_by(codes, y * z, groups),
            np.log(events / rest),
            weight,
            logistic,
            intercept,
        )

    def __len__(self) -> int:
        return len(self.events)

    def take(self, groups: Index) -> "Grouped":
        """A negative group has no rows."""
        rows: Index
        seen: Bools
        if isinstance(groups, slice):
            starts = self.starts[groups.start : groups.stop + 1]
            rows, starts, seen = (
                slice(starts[0], starts[-1]),
                starts - starts[0],
                np.ones(1, dtype=bool),
            )
        else:
            seen, groups = groups >= 0, np.maximum(groups, 0)
            lengths = (self.starts[groups + 1] - self.starts[groups]) * seen
            starts = np.append(0, np.cumsum(lengths))
            rows = np.arange(starts[-1]) + np.repeat(self.starts[groups] - starts[:-1], lengths)
        by_row = (
            self.x[:, rows] if isinstance(rows, slice) else self.x.take(rows, axis=1),
            self.offset[rows],
            self.size[rows],
            self.z[rows],
        )
        by_group = self.events[groups] * seen, self.guess[groups], self.weight[groups]
        return Grouped(*by_row, starts, *by_group, self.logistic, self.intercept)

    def kinds(self) -> tuple[Ints, Ints] | None:
        """Where no group has two rows: one group of each kind, and each group's kind."""
        if np.diff(self.starts).max() > 1 or not len(self.size):
            return None
        row = np.minimum(self.starts[:-1], len(self.size) - 1)
        keys = [key[row] for key in (*self.x, self.offset, self.z) if np.ptp(key) > 0]
        return distinct([*keys, self.size[row] * np.diff(self.starts), self.events])

    def interpolated(self, repeats: Floats) -> tuple["Grouped", Floats] | None:
        """Where groups differ only in their counts: few made-up ones, weighted to stand for all.

        The log marginal is smooth in the logs of large counts, so cubics on a grid there serve.
        """
        constant = all(np.ptp(column) == 0 for column in (*self.x, self.offset))
        if len(self) < _MANY_KINDS or not (self.intercept and constant):
            return None
        seen = np.diff(self.starts) > 0
        y = self.events[seen]
        (first, a), (second, b) = (
            _stencils(y),
            _stencils(self.size - y if self.logistic else self.size, self.logistic),
        )
        weights = (a.T @ b.multiply(repeats[seen, None])).tocoo()
        y, size = first[weights.row], second[weights.col] + self.logistic * first[weights.row]
        ones = np.ones(len(y))
        x, offset = self.x[:, :1] * ones, self.offset[0] * ones
        return Grouped.of(
            x, offset, y, size, ones, np.arange(len(y)), len(y), self.logistic
        ), weights.data

    def at(self, gamma: Floats, fineness: float) -> inner.Rows:
        eta = np.ascontiguousarray(
            (gamma * self.x if len(self.x) == 1 else gamma @ self.x) + self.offset
        )
        by_group = self.starts, self.events, self.guess, self.weight
        odds = np.exp(np.minimum(eta, 700))
        return inner.Rows(
            eta, odds, self.size, self.z, *by_group, self.logistic, self.intercept, fineness
        )


@dataclass(frozen=True)
class Effect:
    """link^-1(shift + scale u), with K L rows: a node's precisions follow each other."""

    rows: inner.Rows
    precisions: Floats  # (K, L)
    shift: Floats  # (K, M)
    scale: Floats  # (M,)
    known: Floats  # (SUMMARIES, K, L, M)
    link: Link
    smooth: bool = True

    @classmethod
    def of(
        cls, rows: inner.Rows, precisions: Floats, shift: Floats, scale: Floats, link: Link
    ) -> "Effect":
        scale = np.where(scale == 0, 1e-100, scale)
        found = np.empty((*precisions.shape, len(scale), inner.SUMMARIES))
        inner.summaries(rows, precisions, np.ascontiguousarray(shift), scale, found)
        known = np.moveaxis(found, -1, 0)
        if link.name == "log" and (empty := np.diff(rows.starts) == 0).any():  # log-normal
            variance = np.minimum(scale[empty] ** 2 / precisions[..., None], 300)
            mean = np.exp(np.minimum(shift[:, None, empty] + variance / 2, 200))
            known[inner.VALUE][..., empty], known[inner.VALUE_VARIANCE][..., empty] = (
                mean,
                mean**2 * np.expm1(variance),
            )
        return cls(rows, precisions, shift, scale, known, link)

    def _flat(self, *arrays: Floats) -> tuple[Floats, ...]:
        return tuple(array.reshape(self.precisions.size, -1) for array in arrays)

    def moments(self) -> tuple[Floats, Floats]:
        if self.link.name == "identity":
            mean, variance, *_ = self.cumulants()
        else:
            mean, variance = self._flat(self.known[inner.VALUE], self.known[inner.VALUE_VARIANCE])
        return mean, variance

    def cumulants(self) -> tuple[Floats, ...]:
        higher = [self.known[inner.MEAN + n - 1] * self.scale**n for n in (2, 3, 4)]
        return self._flat(self.shift[:, None] + self.scale * self.known[inner.MEAN], *higher)

    def distribution(self, x: Floats, columns: Index) -> tuple[Floats, Floats]:
        groups = np.arange(len(self.scale))[columns]
        scale, out = self.scale[groups], np.empty((2, *self.precisions.shape, len(groups)))
        x = x if x.ndim == 1 else x[:: self.precisions.shape[1]]
        u = np.ascontiguousarray((x - self.shift[:, groups]) / scale)
        inner.distributions(
            self.rows, self.precisions, np.moveaxis(self.known, 0, -1), groups, u, out
        )
        cdf, density = self._flat(np.where(scale > 0, out[0], 1 - out[0]), out[1] / np.abs(scale))
        return cdf, density
