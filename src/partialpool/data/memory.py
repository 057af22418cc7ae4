"""Refuses work that would not fit in memory, before it starts."""

import os

from partialpool.errors import InputError

_ASSUMED = 16e9  # where the system won't say


def usable_bytes() -> float:
    if setting := os.environ.get("PARTIALPOOL_MEMORY_GB"):
        return float(setting) * 1e9
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", {}):
        return 0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _ASSUMED


def bytes_needed(rows: float, columns: int) -> float:
    """A model holds a few copies of each column, and some arrays of its own."""
    return 8.0 * rows * (4 * columns + 24)


def check_memory(rows: float, columns: int) -> None:
    if (needed := bytes_needed(rows, columns)) > usable_bytes():
        raise InputError(
            f"This model needs about {rows:,.0f} distinct rows in memory, some {needed / 1e9:,.3g} GB, and "
            f"{usable_bytes() / 1e9:,.3g} GB can be used. Round the continuous predictors so that rows merge, or fit a "
            "sample of the groups. PARTIALPOOL_MEMORY_GB sets the limit."
        )
