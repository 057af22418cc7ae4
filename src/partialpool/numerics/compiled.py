"""Compiles hot loops. Importing this loads Numba, so only the models that need it do."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import overload, register_jitable

from partialpool.numerics.arrays import Floats

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, which lets loops be vectorised. Infinities and NaN keep their meaning.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}


@cache
def _source_checksum() -> str:
    """Numba watches a kernel's own file, but not those of its helpers and constants."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return f"{zlib.crc32(b''.join(sources)):08x}"


@cache
def _remove_broken(folder: str) -> None:
    """A crash can leave a cache file cut short, and Numba would then fail on it in every later run."""
    for path in Path(folder).glob(f"*_{_source_checksum()}-*.nb[ic]"):
        with suppress(OSError):
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - 1, 0))
                is_whole = file.read() == pickle.STOP
            if not is_whole:
                path.unlink()


def kernel(function: Function) -> Function:
    """For Python to call. It is free of the GIL, so `work.each` can run it on threads."""
    if numba.config.DISABLE_JIT:  # compiled code overflows and divides by zero without a word
        return np.errstate(all="ignore")(function)
    function.__qualname__ += f"_{_source_checksum()}"  # which names its file in the cache
    options = {"nogil": True, "fastmath": _FAST_MATH, "error_model": "numpy"}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder for the cache is writable
        return cast(Function, numba.njit(**options)(function))
    _remove_broken(compiled.stats.cache_path)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except OSError:  # a full disk keeps the code from being cached, but it has been compiled
            return compiled(*arguments)

    return cast(Function, call)


def helper(function: Function) -> Function:
    """For kernels to call. It is inlined into them."""
    jitable = register_jitable(forceinline=True, fastmath=_FAST_MATH, error_model="numpy")
    return cast(Function, jitable(function))


def exact_helper(function: Function) -> Function:
    """As `helper`, for arithmetic whose order matters."""
    jitable = register_jitable(forceinline=True, fastmath={"contract"}, error_model="numpy")
    return cast(Function, jitable(function))


def borrowed(array: Floats) -> Floats:
    """The same contiguous memory without a count of references, for an array that Python gave the kernel.

    Numba counts them by atomic operations at each call of a helper, which can cost more than a
    short helper's own work. An array that the kernel made itself would be freed too early.
    """
    return array


@overload(borrowed, inline="always", strict=False)  # type: ignore[untyped-decorator]
def _compile_borrowed(array: Any) -> Callable[[Any], Any] | None:
    if array.layout != "C":
        return None
    pointer = numba.types.CPointer(array.dtype)
    as_pointer = numba.njit(pointer(pointer))(lambda address: address)
    return lambda array: numba.carray(as_pointer(array.ctypes), array.shape)
