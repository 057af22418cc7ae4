"""Refuses work that would not fit in memory, before it starts."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from partialpool.errors import InputError
from partialpool.numerics.work import setting

_ASSUMED = 16e9  # where the system won't say
_CONTAINER = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_bytes() -> float:
    if gigabytes := setting("PARTIALPOOL_MEMORY_GB"):
        return gigabytes * 1e9
    return _machine_bytes()


@cache
def _machine_bytes() -> float:
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", {}):
        return _ASSUMED
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER:
        with suppress(OSError, ValueError):  # there is no container, or it says "max"
            limits.append(int(path.read_text()))
    return 0.8 * min(limits)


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
