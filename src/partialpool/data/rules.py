"""What each value must satisfy, and the message that names the first row that does not."""

import narwhals as nw

from partialpool.data.cells import first_row, totals
from partialpool.data.expressions import LARGEST
from partialpool.data.read.source import Frame, place_of
from partialpool.errors import InputError, quoted
from partialpool.spec.formula import Formula
from partialpool.spec.syntax import Node, columns_of, show

LARGEST_COUNT = 1e15  # float64 holds whole numbers exactly up to here

Rule = tuple[nw.Expr, list[Node | None], str]  # what is wrong, the nodes to quote, and why


def rules_for(
    formula: Formula, observes: str, values: dict[Node, str], response: bool
) -> list[Rule]:
    y, size = nw.col("y"), nw.col("size")
    said = [formula.size, formula.offset] if observes == "events" else [formula.size]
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

    def not_count(x: nw.Expr) -> nw.Expr:
        return (x < 0) | (x > LARGEST_COUNT) | (x != x.floor())

    whole = f"must be a whole number from 0 to {LARGEST_COUNT:g}"
    if observes == "measurements":
        if formula.size is not None:
            rules.append((size < 1 / LARGEST, said, "an error must be above zero"))
        return rules
    if observes == "successes":
        rules.append((not_count(size), said, f"the number of trials {whole}"))
        beyond, why = y > size, "there can't be more successes than trials"
    else:
        rules.append((size < 0, said, "an exposure can't be negative"))
        beyond, why = (y > 0) & (size == 0), "there can't be events in zero exposure"
    if response:
        rules.insert(1, (not_count(y), [formula.response], f"a count {whole}"))
        rules.append((beyond, [formula.response, *said], why))
    return rules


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
