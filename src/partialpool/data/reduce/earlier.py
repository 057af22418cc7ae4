"""A fit's rows in two parts, as if the later ones had not been measured yet."""

from dataclasses import replace

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.columns.expressions import evaluate, learn_constants
from partialpool.data.design import Design
from partialpool.data.labels import rank_integers
from partialpool.data.reduce.fitted_rows import from_rows
from partialpool.data.reduce.new_rows import observed, rows_with
from partialpool.data.reduced import Observed, Reduced
from partialpool.errors import InputError
from partialpool.likelihoods.outcomes import OBSERVED
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.spec.syntax import Name, Node


def _relearnt(design: Design, old: Observed, kept: Bools) -> tuple[Design, dict[Node, Floats]]:
    """The design with the knots and centres of the `kept` rows, and all rows' variables under it."""
    numeric = [v for v in old.variables if v not in design.coding.categorical]
    columns = {v.text: old.variables[v] for v in numeric if isinstance(v, Name)}
    aliases = {name: f"c{i}" for i, name in enumerate(columns)}
    frame = nw.from_native(
        pl.DataFrame({aliases[name]: values[kept] for name, values in columns.items()})
    )
    coding = replace(design.coding, constants=learn_constants(frame, numeric, aliases, {}))
    smooths = {
        name: tuple(c for c in penalised if all(coding.constants.get(v) != () for v in c.monomial))
        for name, penalised in design.smooths.items()
    }
    variables = {v: evaluate(v, columns, coding.constants) for v in numeric}
    return replace(design, coding=coding, smooths=smooths), old.variables | variables


def split(data: Reduced, kept: Bools) -> tuple[Reduced, Observed]:
    """Of `data.observed`: the `kept` rows to fit, and the others. Knots and centres are learnt anew."""
    old = data.observed
    design, variables = _relearnt(data.design, old, kept)
    rows, categories = rows_with(design, old, variables)
    early = np.flatnonzero(kept)
    later = np.flatnonzero(~kept)
    early_groups = []
    later_codes = []
    for factor, codes in zip(data.factors, old.linear.codes, strict=True):
        present, places = rank_integers(codes[early])
        early_groups.append((factor.labels.gather(present), places))
        # A group without early rows is one that their fit never sees, so its code is negative.
        group = codes[later]
        seen = np.isin(group, present)
        later_codes.append(np.where(seen, np.searchsorted(present, group), -1 - group))
    if rows.censored is not None and (rows.censored[early] != OBSERVED).all():
        raise InputError("All of them are censored.")
    early_levels: dict[Node, Ints] = {v: levels[early] for v, levels in categories.items()}
    later_levels: dict[Node, Ints] = {v: levels[later] for v, levels in categories.items()}
    to_fit = from_rows(
        design,
        data.origin,
        data.likelihood,
        data.merging,
        rows.take(early),
        early_groups,
        early_levels,
    )
    return to_fit, observed(design, rows.take(later), later_codes, later_levels)
