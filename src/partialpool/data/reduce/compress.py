"""Turns many rows into few that have the same likelihood, inside the library that holds the table.

A cell is the rows that share all their labels. Normal rows enter the likelihood only through the
sums of products of their columns u: the numeric terms, and then y. For a cell of n rows,

    sum u u' = n mean mean' + root' root

where root is the Cholesky root of the centred products. So the row sqrt(n) mean and the rows of
root can stand in for the cell. Symbols: m columns u, and C cells.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.columns.table import Table
from partialpool.data.design import Monomial
from partialpool.data.read.source import Frame, collect
from partialpool.data.reduce.memory import bytes_needed, check_memory, usable_bytes
from partialpool.data.reduced import FEWEST_SAMPLED_GROUPS, Factor
from partialpool.likelihoods.base import Likelihood
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.spec.syntax import Node

SAMPLE_ROWS = 20_000
_OF_RESPONSE = "raw", "square", "logs"  # columns that are summed where y itself is not
_MIXER = 1e5 * math.pi  # large, so that the fraction of a multiple comes from a value's late digits
_SAFE_SHARE = 1e-7  # of a sum of squares left after centring, for nine good digits
_ROUNDING_SHARE = 1e-13  # a pivot below this share of the raw sum of squares is taken for zero


@dataclass(frozen=True)
class Rows:
    """R rows, each standing for some of the user's. A variable is NaN where those differ."""

    labels: pl.DataFrame
    y: Floats
    size: Floats
    offset: Floats
    number: Floats  # how many of the user's rows each stands for
    count: Floats  # the same, with each counted by its weight
    variables: dict[Node, Floats]
    monomials: dict[Monomial, Floats]  # the products of variables that the terms need
    censored: Floats | None = None
    ranges: dict[Node, Floats] = field(default_factory=dict)  # (3, R): least, mean and greatest
    sums: Floats | None = None  # (3, R) of the user's y, y² and constant, where `y` is not it

    def take(self, kept: Ints) -> "Rows":
        """Only for rows as the user gave them: `ranges` and `sums` are not kept."""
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
    products = {
        m: math.prod((variables[v] for v in table.values if v in m), start=ones) for m in monomials
    }
    return Rows(
        labels=frame.select(*table.labels.values()),
        y=copied("y"),
        size=copied("size"),
        offset=copied("offset"),
        number=number,
        count=copied("weight") if "weight" in frame.columns else number,
        variables=variables,
        monomials=products,
        censored=copied("censored") if table.censored else None,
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
    """Equal rows merged and counted, in an order that does not depend on the table's library."""
    names = table.frame.collect_schema().names()
    keys = [name for name in names if name != "weight"]
    weight = [nw.col("weight").sum()] if "weight" in names else []
    _check_cells(table, keys, rows_each=1, width=width)
    return collect(table.frame.group_by(*keys).agg(*weight, number=nw.len())).sort(keys)


def _scattered(first: pl.DataFrame, names: list[str], share: float) -> nw.Expr:
    """Keeps a share of the rows by their late digits: no way to sample is common to all libraries.

    The `first` rows give each column's origin and range.
    """
    stretched = [
        (nw.col(name) - first[name][0])
        * (_MIXER * math.sqrt(i + 2) / (np.ptp(first[name].to_numpy()) or 1))
        for i, name in enumerate(names)
    ]
    mixed: nw.Expr = sum(stretched[1:], start=stretched[0])
    return mixed - mixed.floor() < share


def sample_rows(table: Table, cells: Rows, factors: Sequence[Factor]) -> pl.DataFrame:
    """A second pass, for a sample of the user's rows: whole groups, unless those are too large."""
    frame = table.frame
    rows = float(table.rows)
    most = 5 * SAMPLE_ROWS
    if factors and table.rows > SAMPLE_ROWS:
        keys = (table.labels[key] for factor in factors for key in factor.effects.keys)
        key = max(keys, key=lambda name: cells.labels[name].n_unique())
        labels = cells.labels[key].unique().sort()
        # The groups are neighbours, because most parts of a sorted file can then be skipped.
        groups = max(FEWEST_SAMPLED_GROUPS, len(labels) * SAMPLE_ROWS // table.rows)
        last = labels.head(groups)[-1]
        frame = frame.filter(nw.col(key) <= last)
        rows = float(cells.number[(cells.labels[key] <= last).to_numpy()].sum())
    sample = collect(frame.head(most))
    names = ["y", *table.values.values()]
    # The first rows may be the earliest, so a scattered sample is better. But equal rows are kept
    # or dropped together, so scattering is not random enough where few rows are distinct.
    if rows > most and sample.n_unique(names) > most / 10:
        scattered = _scattered(sample, names, share=0.8 * most / rows)
        sample = collect(frame.filter(scattered).head(2 * most))
    return sample.sort(sample.columns)


def _cell_sums(frame: Frame, keys: list[str], width: int, extremes: list[str]) -> pl.DataFrame:
    """A row for each cell, with these columns:

    u{a}, p{a}_{b}            the weighted sums of column a, and of its product with column b
    low{v}, mean{v}, high{v}  for each column v among `extremes`
    number, count             how many rows the cell has, and their total weight
    """
    u = [nw.col(f"u{a}") for a in range(width)]
    weighted = "weight" in frame.collect_schema()
    added = {f"u{a}": u[a] for a in range(width)} | {f"mean{v}": nw.col(v) for v in extremes}
    added |= {f"p{a}_{b}": u[a] * u[b] for a, b in combinations_with_replacement(range(width), 2)}
    added |= {name: nw.col(name) for name in _OF_RESPONSE if name in frame.collect_schema()}
    if weighted:
        added = {name: column * nw.col("weight") for name, column in added.items()}
    # Products become columns first, since Dask refuses them inside an aggregation.
    frame = frame.with_columns(**added)
    sums = [nw.col(name).sum() for name in added]
    if weighted:
        sums.append(nw.col("weight").sum())
    sums += [nw.col(v).min().alias(f"low{v}") for v in extremes]
    sums += [nw.col(v).max().alias(f"high{v}") for v in extremes]
    cells = collect(frame.group_by(*keys).agg(*sums, number=nw.len())).sort(keys)
    count = pl.col("weight" if weighted else "number").cast(pl.Float64)
    cells = cells.with_columns(pl.col(f"mean{v}") / count for v in extremes)
    return cells.with_columns(count=count)


def _roots(cells: pl.DataFrame, width: int) -> tuple[Floats, Floats, Floats]:
    """Cell means (m, C), Cholesky roots of centred products (m, m, C), and raw squares (m, C)."""
    count = cells["count"].to_numpy()
    means = np.array([cells[f"u{a}"].to_numpy() / count for a in range(width)])
    raw = np.array([cells[f"p{a}_{a}"].to_numpy() for a in range(width)])
    root = np.zeros((width, width, len(cells)))
    for a, b in combinations_with_replacement(range(width), 2):
        remainder = cells[f"p{a}_{b}"].to_numpy() - count * means[a] * means[b]
        remainder -= (root[:a, a] * root[:a, b]).sum(axis=0)
        if a == b:
            root[a, a] = np.sqrt(np.where(remainder > _ROUNDING_SHARE * raw[a], remainder, 0))
        else:
            np.divide(remainder, root[a, a], out=root[a, b], where=root[a, a] > 0)
    return means, root, raw


def compress_measurements(
    table: Table, monomials: list[Monomial], *, known_errors: bool, has_offset: bool
) -> Rows:
    """For each cell, its mean and the root of its centred cross-products, as rows.

    Sums of squares and products over these rows equal those over the user's. The first of the
    `monomials` is the intercept's.
    """
    keys = list(table.labels.values())
    # Grouping by one key is much faster than by two, so a constant size is left out if it can be.
    if known_errors or not keys:
        keys.append("size")
    columns = [
        math.prod((nw.col(a) for v, a in table.values.items() if v in m), start=nw.lit(1.0))
        for m in monomials[1:]
    ]
    y = nw.col("y")
    log_link = table.likelihood.link.name == "log"
    columns.append((y.log() if log_link else y) - nw.col("offset"))
    names = [f"u{a}" for a in range(len(columns))]
    width = len(names)
    _check_cells(table, keys, rows_each=width + 1, width=width + len(keys))
    frame: Frame = table.frame.with_columns(**dict(zip(names, columns, strict=True)))
    y_is_altered = log_link or has_offset
    if y_is_altered:
        frame = frame.with_columns(raw=y, square=y * y, logs=y.log() if log_link else y * 0.0)

    # Measured from the first row, a column that lies far from zero loses fewer digits in centring.
    first_row = collect(frame.select(*names).head(1)).row(0)
    frame = frame.with_columns(nw.col(u) - first for u, first in zip(names, first_row, strict=True))
    cells = _cell_sums(frame, keys, width, extremes=list(table.values.values()))
    means, root, raw = _roots(cells, width)
    means += np.array(first_row)[:, None]

    # A column that varies within cells, but keeps little of its sum of squares, has lost its digits.
    varies = {v: (cells[f"low{a}"] < cells[f"high{a}"]).to_numpy() for v, a in table.values.items()}
    column_varies = [any(varies[v].any() for v in m) for m in monomials[1:]]
    column_varies.append(table.rows > len(cells))  # y may, if any cell has two rows
    squared_pivots = np.einsum("aac,aac->a", root, root)
    if (column_varies & (squared_pivots < _SAFE_SHARE * raw.sum(axis=1))).any():
        root = _recentred_root(frame, keys, names, root)
    # Where a column is constant in a cell, all that the root has of it is rounding error.
    for a, monomial in enumerate(monomials[1:]):
        root[:, a] *= np.any([varies[v] for v in monomial], axis=0)

    count = cells["count"].to_numpy()
    stacked = np.concatenate([(np.sqrt(count) * means)[None], root])
    return _cells_as_rows(
        table, monomials, cells, stacked, varies, known_errors=known_errors, with_sums=y_is_altered
    )


def _cells_as_rows(
    table: Table,
    monomials: list[Monomial],
    cells: pl.DataFrame,
    stacked: Floats,
    varies: dict[Node, Bools],
    *,
    known_errors: bool,
    with_sums: bool,
) -> Rows:
    """`stacked` (1 + m, m, C) has each cell's row of means, and then the rows of its root.

    The row of means is always kept, and carries the cell's counts and sums. Other rows of zeros go.
    """
    kept = np.asarray(stacked.any(axis=1))
    kept[0] = True
    place, cell = np.nonzero(kept)
    is_mean = place == 0
    values = stacked[place, :, cell].T
    count = np.where(is_mean, cells["count"].to_numpy()[cell], 0)
    size = cells["size"].to_numpy()[cell] if known_errors else np.ones(len(cell))
    sums = None
    if with_sums:
        sums = cells.select(_OF_RESPONSE).to_numpy()[cell].T * is_mean
        # The density of y is that of its log, over y, so the sum of the logs comes off the constant.
        sums[2] = count * table.likelihood.constant(np.ones(len(cell)), size) - sums[2]
    return Rows(
        labels=cells.select(*table.labels.values())[cell] if table.labels else pl.DataFrame(),
        y=values[-1],
        size=size,
        offset=np.zeros(len(cell)),
        number=np.where(is_mean, cells["number"].to_numpy()[cell], 0.0),
        count=count,
        variables={
            v: np.where(varies[v], np.nan, cells[f"low{a}"].to_numpy())[cell]
            for v, a in table.values.items()
        },
        monomials=dict(zip(monomials, [np.sqrt(count), *values[:-1]], strict=True)),
        ranges={
            v: cells[f"low{a}", f"mean{a}", f"high{a}"].to_numpy()[cell].T
            for v, a in table.values.items()
        },
        sums=sums,
    )


def _recentred_root(frame: Frame, keys: list[str], names: list[str], rough: Floats) -> Floats:
    """A second pass for data that cancel: cell means and the common slopes are taken out first.

    The slopes come from the `rough` root of the first pass, and are put back into the new one.
    """
    stacked = rough.transpose(0, 2, 1).reshape(-1, len(names))
    slopes = np.linalg.lstsq(stacked[:, :-1], stacked[:, -1])[0]
    means = frame.group_by(*keys).agg(nw.col(u).mean().alias(f"mean{u}") for u in names)
    frame = frame.join(means, on=keys)  # type: ignore[arg-type]
    frame = frame.with_columns(nw.col(u) - nw.col(f"mean{u}") for u in names)
    minus_fit = [nw.col(u) * -float(slope) for u, slope in zip(names, slopes, strict=False)]
    frame = frame.with_columns(sum(minus_fit, start=nw.col(names[-1])).alias(names[-1]))
    _, root, _ = _roots(_cell_sums(frame, keys, len(names), extremes=[]), len(names))
    root[:, -1] += np.einsum("abc,b->ac", root[:, :-1], slopes)
    return root
