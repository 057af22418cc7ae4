"""Keeps Python's garbage collector from slowing a start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports and compiles make a great many objects that last, which it would scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if (
                not gc.get_freeze_count()
            ):  # This moves them to the oldest generation without a scan.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
