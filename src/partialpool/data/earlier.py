"""A fit's rows in two parts, as if the later ones had not been measured yet."""

from dataclasses import replace

import narwhals as nw
import numpy as np
import polars as pl

from partialpool.data.expressions import evaluate, learn_constants
from partialpool.data.labels import rank_integers
from partialpool.data.new_rows import observed, rows_with
from partialpool.data.reduce import from_rows
from partialpool.data.reduced import Observed, Reduced
from partialpool.errors import InputError
from partialpool.likelihoods.outcomes import OBSERVED
from partialpool.numerics.arrays import Bools, Ints
from partialpool.spec.syntax import Name, Node


def split(data: Reduced, kept: Bools) -> tuple[Reduced, Observed]:
    """Of `data.observed`: the `kept` rows to fit, and the others. Knots and centres are learnt anew."""
    old, design = data.observed, data.design
    numeric = [v for v in old.variables if v not in design.coding.categorical]
    columns = {v.text: old.variables[v] for v in numeric if isinstance(v, Name)}
    aliases = {name: f"c{i}" for i, name in enumerate(columns)}
    frame = nw.from_native(
        pl.DataFrame({aliases[name]: values[kept] for name, values in columns.items()})
    )
    coding = replace(design.coding, constants=learn_constants(frame, numeric, aliases, {}))
    smooths = {
        name: tuple(c for c in own if all(coding.constants.get(v) != () for v in c.monomial))
        for name, own in design.smooths.items()
    }
    design = replace(design, coding=coding, smooths=smooths)
    variables = {v: evaluate(v, columns, coding.constants) for v in numeric}
    rows, categories = rows_with(design, old, old.variables | variables)
    first, later, groups, codes = np.flatnonzero(kept), np.flatnonzero(~kept), [], []
    for factor, own in zip(data.factors, old.linear.codes, strict=True):
        present, places = rank_integers(own[first])
        groups.append((factor.labels.gather(present), places))
        codes.append(
            np.where(
                np.isin(own[later], present), np.searchsorted(present, own[later]), -1 - own[later]
            )
        )
    if rows.censored is not None and (rows.censored[first] != OBSERVED).all():
        raise InputError("All of them are censored.")
    early: dict[Node, Ints] = {v: own[first] for v, own in categories.items()}
    return (
        from_rows(
            design, data.origin, data.likelihood, data.merging, rows.take(first), groups, early
        ),
        observed(design, rows.take(later), codes, {v: own[later] for v, own in categories.items()}),
    )
