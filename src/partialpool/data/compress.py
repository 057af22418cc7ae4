"""Runs inside the engine: turns many rows into few that have the same likelihood.

A cell is the rows that share all their labels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.design import Monomial
from partialpool.data.memory import bytes_needed, check_memory, usable_bytes
from partialpool.data.read.source import Frame, collect
from partialpool.data.reduced import Factor
from partialpool.data.table import Table
from partialpool.likelihoods.base import Likelihood
from partialpool.numerics.arrays import Floats, Ints
from partialpool.spec.syntax import Node

SAMPLE_ROWS = 20_000
_OF_RESPONSE = "raw", "square", "logs"  # columns that are summed where y itself is not
_MIXER = 1e5 * math.pi
_SAFE_SHARE = 1e-7  # of a sum of squares left after centring, for nine good digits


@dataclass(frozen=True)
class Rows:
    """R rows, each standing for some of the user's. A variable is NaN where those differ."""

    labels: pl.DataFrame
    y: Floats
    size: Floats
    offset: Floats
    number: Floats  # of the user's rows
    count: Floats  # the same, with each counted by its weight
    variables: dict[Node, Floats]
    monomials: dict[Monomial, Floats]
    censored: Floats | None = None
    ranges: dict[Node, Floats] = field(default_factory=dict)  # (3, R): least, mean and greatest
    sums: Floats | None = None  # (3, R) of the user's y, y² and constant, where `y` is not it

    def take(self, kept: Ints) -> "Rows":
        """Of rows as the user gave them."""
        return Rows(
            self.labels[kept] if self.labels.width else self.labels,
            self.y[kept],
            self.size[kept],
            self.offset[kept],
            self.number[kept],
            self.count[kept],
            {v: values[kept] for v, values in self.variables.items()},
            {m: values[kept] for m, values in self.monomials.items()},
            None if self.censored is None else self.censored[kept],
        )


def as_rows(frame: pl.DataFrame, table: Table, monomials: list[Monomial]) -> Rows:
    def copied(name: str) -> Floats:  # a view could be of the user's own array
        return frame[name].cast(pl.Float64).to_numpy(writable=True)

    ones = np.ones(len(frame))
    variables = {v: copied(alias) for v, alias in table.values.items()}
    number = copied("number") if "number" in frame.columns else ones
    return Rows(
        frame.select(*table.labels.values()),
        copied("y"),
        copied("size"),
        copied("offset"),
        number,
        copied("weight") if "weight" in frame.columns else number,
        variables,
        {
            m: math.prod((variables[v] for v in table.values if v in m), start=ones) if m else ones
            for m in monomials
        },
        copied("censored") if table.censored else None,
    )


def as_normal(rows: Rows, likelihood: Likelihood, weighted: bool) -> Rows:
    """In the form that `compress_measurements` gives: on the link's scale, times the weight's root."""
    root = np.sqrt(rows.count) if weighted else 1.0
    return replace(
        rows,
        y=likelihood.link.working(rows.y) * root,
        offset=rows.offset * root,
        monomials={m: values * root for m, values in rows.monomials.items()},
        sums=rows.count * np.array([rows.y, rows.y**2, likelihood.constant(rows.y, rows.size)]),
    )


def _check_cells(table: Table, keys: list[str], rows_each: int, width: int) -> None:
    """If the rows would not fit in memory, counts the cells before any is collected."""
    if bytes_needed(table.rows, width) > usable_bytes():
        frame = table.frame
        if frame.implementation.is_polars():  # its exact count would itself hold them all
            hashes = frame.to_native().lazy().select(pl.struct(keys).hash().approx_n_unique())
            cells = collect(nw.from_native(hashes)).item()
        else:
            cells = collect(frame.select(keys).unique().select(nw.len())).item()
        check_memory(min(cells * rows_each, table.rows), width)


def distinct_rows(table: Table, width: int) -> pl.DataFrame:
    """Equal rows merged and counted, in an order that does not depend on the engine."""
    names = table.frame.collect_schema().names()
    keys, weight = (
        [n for n in names if n != "weight"],
        [nw.col("weight").sum()] * ("weight" in names),
    )
    _check_cells(table, keys, 1, width)
    return collect(table.frame.group_by(*keys).agg(*weight, number=nw.len())).sort(keys)


def _scattered(first: pl.DataFrame, names: list[str], share: float) -> nw.Expr:
    """Keeps a share of the rows by their late digits: no way to sample is common to all engines."""
    parts = [
        (nw.col(name) - first[name][0])
        * (_MIXER * math.sqrt(i + 2) / (np.ptp(first[name].to_numpy()) or 1))
        for i, name in enumerate(names)
    ]
    mixed: nw.Expr = sum(parts[1:], start=parts[0])
    return mixed - mixed.floor() < share


def sample_rows(table: Table, cells: Rows, factors: Sequence[Factor]) -> pl.DataFrame:
    """A second pass, for whole groups as far as a few of them are not too many rows."""
    frame, rows, most = table.frame, float(table.rows), 5 * SAMPLE_ROWS
    if factors and table.rows > SAMPLE_ROWS:
        keys = (table.labels[key] for factor in factors for key in factor.effects.keys)
        key = max(keys, key=lambda name: cells.labels[name].n_unique())
        labels = cells.labels[key].unique().sort()
        # Neighbours, because sorted files then let the engine skip most of their parts.
        last = labels.head(max(30, len(labels) * SAMPLE_ROWS // table.rows))[-1]
        frame = frame.filter(nw.col(key) <= last)
        rows = float(cells.number[(cells.labels[key] <= last).to_numpy()].sum())
    sample, names = collect(frame.head(most)), ["y", *table.values.values()]
    # The first rows may be the earliest. But where few rows are distinct, digits are no lottery.
    if rows > most and sample.n_unique(names) > most / 10:
        sample = collect(frame.filter(_scattered(sample, names, 0.8 * most / rows)).head(2 * most))
    return sample.sort(sample.columns)


def _cell_sums(frame: Frame, keys: list[str], width: int, extremes: list[str]) -> pl.DataFrame:
    u, weighted = [nw.col(f"u{a}") for a in range(width)], "weight" in frame.collect_schema()
    added = {f"u{a}": u[a] for a in range(width)} | {f"mean{v}": nw.col(v) for v in extremes}
    added |= {f"p{a}_{b}": u[a] * u[b] for a, b in combinations_with_replacement(range(width), 2)}
    added |= {name: nw.col(name) for name in _OF_RESPONSE if name in frame.collect_schema()}
    # Products become columns first, since Dask refuses them inside an aggregation.
    frame = frame.with_columns(
        **{n: e * nw.col("weight") if weighted else e for n, e in added.items()}
    )
    sums = [nw.col(name).sum() for name in (*added, *["weight"] * weighted)]
    sums += [nw.col(v).min().alias(f"low{v}") for v in extremes]
    sums += [nw.col(v).max().alias(f"high{v}") for v in extremes]
    cells = collect(frame.group_by(*keys).agg(*sums, number=nw.len())).sort(keys)
    count = pl.col("weight" if weighted else "number").cast(pl.Float64)
    return cells.with_columns(pl.col(f"mean{v}") / count for v in extremes).with_columns(
        count=count
    )


def _roots(cells: pl.DataFrame, width: int) -> tuple[Floats, Floats, Floats]:
    """Cell means (m, C), Cholesky roots of centred products (m, m, C), and raw squares (m, C)."""
    count = cells["count"].to_numpy()
    means = np.array([cells[f"u{a}"].to_numpy() / count for a in range(width)])
    raw = np.array([cells[f"p{a}_{a}"].to_numpy() for a in range(width)])
    root = np.zeros((width, width, len(cells)))
    for a, b in combinations_with_replacement(range(width), 2):
        left = cells[f"p{a}_{b}"].to_numpy() - count * means[a] * means[b]
        left -= (root[:a, a] * root[:a, b]).sum(axis=0)
        if a == b:
            root[a, a] = np.sqrt(np.where(left > 1e-13 * raw[a], left, 0))
        else:
            np.divide(left, root[a, a], out=root[a, b], where=root[a, a] > 0)
    return means, root, raw


def compress_measurements(
    table: Table, monomials: list[Monomial], sized: bool, shifted: bool
) -> Rows:
    """For each cell, its mean and the root of its centred cross-products, as rows.

    Sums of squares and products over these rows equal those over the user's. The formula is
    `sized` if it has known errors, and `shifted` if it has an offset.
    """
    # Engines group by one key much faster than by two, so a constant size is left out.
    keys = [*table.labels.values(), *["size"] * (sized or not table.labels)]
    columns = [
        math.prod((nw.col(a) for v, a in table.values.items() if v in m), start=nw.lit(1.0))
        for m in monomials[1:]
    ]
    y, likelihood = nw.col("y"), table.likelihood
    logs = likelihood.link.name == "log"
    columns.append((y.log() if logs else y) - nw.col("offset"))
    names = [f"u{a}" for a in range(len(columns))]
    width, extremes = len(names), list(table.values.values())
    _check_cells(table, keys, width + 1, width + len(keys))
    frame: Frame = table.frame.with_columns(**dict(zip(names, columns, strict=True)))
    if altered := logs or shifted:
        frame = frame.with_columns(raw=y, square=y * y, logs=y.log() if logs else y * 0.0)
    origin = collect(frame.select(*names).head(1)).row(0)
    frame = frame.with_columns(nw.col(u) - at for u, at in zip(names, origin, strict=True))
    cells = _cell_sums(frame, keys, width, extremes)
    means, root, raw = _roots(cells, width)

    varies = {v: (cells[f"low{a}"] < cells[f"high{a}"]).to_numpy() for v, a in table.values.items()}
    open_columns = [any(varies[v].any() for v in m) for m in monomials[1:]]
    open_columns.append(table.rows > len(cells))
    left = np.einsum("aac,aac->a", root, root)
    if (open_columns & (left < _SAFE_SHARE * raw.sum(axis=1))).any():
        root = _recentred_root(frame, keys, names, root)

    count = cells["count"].to_numpy()
    means += np.array(origin)[:, None]
    for a, monomial in enumerate(monomials[1:]):
        root[:, a] *= np.any([varies[v] for v in monomial], axis=0)
    stacked = np.concatenate([(np.sqrt(count) * means)[None], root])
    which, cell = np.nonzero(stacked.any(axis=1) | (np.arange(width + 1) == 0)[:, None])
    values, stands_for = stacked[which, :, cell].T, np.where(which == 0, count[cell], 0)
    size, sums = cells["size"].to_numpy()[cell] if sized else np.ones(len(cell)), None
    if altered:  # the density of y is that of its log, over y
        sums = cells.select(_OF_RESPONSE).to_numpy()[cell].T * (which == 0)
        sums[2] = stands_for * likelihood.constant(np.ones(len(cell)), size) - sums[2]
    return Rows(
        cells.select(*table.labels.values())[cell] if table.labels else pl.DataFrame(),
        values[-1],
        size,
        np.zeros(len(cell)),
        np.where(which == 0, cells["number"].to_numpy()[cell], 0.0),
        stands_for,
        {
            v: np.where(varies[v], np.nan, cells[f"low{a}"].to_numpy())[cell]
            for v, a in table.values.items()
        },
        dict(zip(monomials, [np.sqrt(stands_for), *values[:-1]], strict=True)),
        None,
        {
            v: cells[f"low{a}", f"mean{a}", f"high{a}"].to_numpy()[cell].T
            for v, a in table.values.items()
        },
        sums,
    )


def _recentred_root(frame: Frame, keys: list[str], names: list[str], rough: Floats) -> Floats:
    """A second pass for data that cancel: cell means and the common slopes are taken out first."""
    stacked = rough.transpose(0, 2, 1).reshape(-1, len(names))
    slopes = np.linalg.lstsq(stacked[:, :-1], stacked[:, -1])[0]
    means = frame.group_by(*keys).agg(nw.col(u).mean().alias(f"mean{u}") for u in names)
    frame = frame.join(means, on=keys)  # type: ignore[arg-type]
    frame = frame.with_columns(nw.col(u) - nw.col(f"mean{u}") for u in names)
    fitted = [nw.col(u) * -float(slope) for u, slope in zip(names, slopes, strict=False)]
    frame = frame.with_columns(sum(fitted, start=nw.col(names[-1])).alias(names[-1]))
    _, root, _ = _roots(_cell_sums(frame, keys, len(names), []), len(names))
    root[:, -1] += np.einsum("abc,b->ac", root[:, :-1], slopes)
    return root
