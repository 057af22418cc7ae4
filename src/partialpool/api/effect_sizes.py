"""`effect_sizes`: from what studies report to what a meta-analysis takes."""

from typing import Any

from partialpool.api.findings import Table, as_table
from partialpool.data import effect_sizes as sizes
from partialpool.data.read.columns import index_of
from partialpool.numerics.work import working
from partialpool.spec.options import Reading


def effect_sizes(
    measure: str,
    data: Any,
    *,
    sheet: str | int | None = None,
    encoding: str | None = None,
    **columns: str,
) -> Table:
    """The table with each study's estimate `yi` and its variance `vi`, as metafor's escalc gives them.

    Args:
        measure: "OR" or "RR", for the log odds or risk ratio; "MD" or "SMD", for the mean
            difference or Hedges' g. Each is of the first arm against the second.
        columns: for "OR" and "RR", the arms' events `ai` and `ci`, with their non-events `bi` and `di`
            or their sizes `n1i` and `n2i`. A table with a zero gets 0.5 added to each cell.
            For "MD" and "SMD": `m1i`, `sd1i`, `n1i`, `m2i`, `sd2i` and `n2i`.
    """
    with working("Reading"):
        table, origin = sizes.effect_sizes(measure, data, columns, Reading(sheet, encoding))
    return as_table(table, origin.pandas, index_of(data))
