"""Compiles hot loops. Importing this loads Numba, so only the models that need it do."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, for SIMD; infinities and NaN keep their meaning.
_FAST = {"reassoc", "contract", "arcp", "nsz"}


@cache
def _stamp() -> str:
    """Of all the source: Numba watches a kernel's own file, but not those of its helpers and constants."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    checksum = zlib.crc32(b"".join(sources))
    return f"{checksum:08x}"


@cache
def _remove_broken(folder: str) -> None:
    """A crash can leave a cache file cut short, and Numba would then fail on it in every later run."""
    for path in Path(folder).glob(f"*_{_stamp()}-*.nb[ic]"):
        with suppress(OSError):
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - 1, 0))
                whole = file.read() == pickle.STOP
            if not whole:
                path.unlink()


def kernel(function: Function) -> Function:
    """Free of the GIL, so that `work.each` can run it on threads. Cached where a disk allows."""
    if numba.config.DISABLE_JIT:  # compiled code overflows and divides by zero without a word
        return np.errstate(all="ignore")(function)
    function.__qualname__ += f"_{_stamp()}"  # which names its file in the cache
    compiled = numba.njit(nogil=True, fastmath=_FAST, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
        compiled._cache.save_overload = _unless_full(compiled._cache.save_overload)
        _remove_broken(compiled.stats.cache_path)
    return cast(Function, compiled)


def _unless_full(save: Callable[..., None]) -> Callable[..., None]:
    def saved(*arguments: Any) -> None:
        with suppress(OSError):
            save(*arguments)

    return saved


def helper(function: Function) -> Function:
    """Inlined into kernels. It can't allocate, which spares it all reference counting."""
    options = {
        "forceinline": True,
        "_nrt": False,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def routine(function: Function) -> Function:
    """As `helper`, but called and not inlined: for long ones that several kernels use."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))
