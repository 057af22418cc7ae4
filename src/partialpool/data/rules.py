"""What each value must satisfy, and the message that names the first row that does not."""

import narwhals as nw

from partialpool.data.cells import first_row, totals
from partialpool.data.expressions import LARGEST
from partialpool.data.read.source import Frame, place_of
from partialpool.errors import InputError, quoted
from partialpool.likelihoods.base import Likelihood
from partialpool.spec.formula import Formula
from partialpool.spec.syntax import Node, columns_of, show

Rule = tuple[nw.Expr, list[Node | None], str]  # what is wrong, the nodes to quote, and why


def rules_for(
    formula: Formula, likelihood: Likelihood, values: dict[Node, str], response: bool
) -> list[Rule]:
    said = [formula.size, formula.offset] if likelihood.offset_in_size else [formula.size]
    checked: list[tuple[str, list[Node | None]]] = [("y", [formula.response])] * response
    checked += [("size", said), ("offset", [formula.offset])]
    checked += [(alias, [variable]) for variable, alias in values.items()]
    rules = [
        (
            (~(nw.col(alias).abs() <= LARGEST)).fill_null(True),
            nodes,
            f"{quoted(show(node))} is infinite, undefined or beyond {LARGEST:g} there",
        )
        for alias, nodes in checked
        if (node := next(filter(None, nodes), None))
    ]

    quoted_for: dict[str, list[Node | None]] = {"y": [formula.response], "size": said}
    own = [
        (wrong, [node for part in about for node in quoted_for[part]], why)
        for wrong, about, why in likelihood.support(nw.col("y"), nw.col("size"))
        if response or "y" not in about
    ]
    return [*rules, *own]


def enforce(frame: Frame, rules: list[Rule], numbers: dict[str, str]) -> None:
    for (wrong, nodes, why), found in zip(rules, totals(frame, [r[0] for r in rules]), strict=True):
        if found:
            row = first_row(frame, wrong)
            names = dict.fromkeys(name for n in nodes if n is not None for name in columns_of(n))
            cells = " and ".join(f"{quoted(n)} is {row[numbers[n]]:.15g}" for n in names)
            others = f" and {found - 1:,} more like it" if found > 1 else ""
            raise InputError(
                f"In {place_of(row)}, {cells}: {why}. Correct or remove that row{others}."
            )


def as_count(x: nw.Expr) -> nw.Expr:
    """0.29 * 100 is 29, even in 32 bits."""
    whole = (x + 0.5).floor()
    return nw.when((x - whole).abs() <= (2e-7 * whole).clip(1e-9, 1e-3)).then(whole).otherwise(x)
