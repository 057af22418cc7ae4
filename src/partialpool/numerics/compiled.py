"""Compiles hot loops. Importing this loads Numba, so only the models that need it do."""

import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from partialpool.numerics.collector import collector_paused
from partialpool.numerics.work import on_terminal

with collector_paused():
    import numba
    from numba.core import event
    from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, which lets loops be vectorised. Infinities and NaN keep their meaning.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}
# No kernel is called from C, so none needs a wrapper for that.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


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


class _Notice(event.Listener):  # type: ignore[misc]
    """Tells a user at a terminal why the first fit is slow. Code from the cache raises no such event."""

    given = False

    def on_start(self, compiling: event.Event) -> None:
        is_ours = _source_checksum() in compiling.data["dispatcher"].py_func.__qualname__
        if is_ours and not self.given and on_terminal():
            self.given = True
            print("Compiling for this kind of model. That is done only once.", file=sys.stderr)

    def on_end(self, compiling: event.Event) -> None:
        """There is nothing more to say."""


event.register("numba:compile", _Notice())


def kernel(function: Function) -> Function:
    """For Python to call. It is free of the GIL, so `work.each` can run it on threads.

    It can't make an array, so its caller passes in those for results and scratch. Numba then counts no
    references, and compiles no allocators, which would take longer than most kernels do.
    """
    return _compiled(function, allocates=False)


def allocating_kernel(function: Function) -> Function:
    """As `kernel`, but it may make arrays."""
    return _compiled(function, allocates=True)


def _compiled(function: Function, *, allocates: bool) -> Function:
    if numba.config.DISABLE_JIT:  # compiled code overflows and divides by zero without a word
        return np.errstate(all="ignore")(function)
    function.__qualname__ += f"_{_source_checksum()}"  # which names its file in the cache
    options = _OPTIONS | {"nogil": True, "fastmath": _FAST_MATH, "_nrt": allocates}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder for the cache is writable
        return cast(Function, numba.njit(**options)(function))
    _remove_broken(compiled.stats.cache_path)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            if compiled.overloads:
                return compiled(*arguments)
            with collector_paused():
                return compiled(*arguments)
        except OSError:  # a full disk keeps the code from being cached, but it has been compiled
            return compiled(*arguments)

    return cast(Function, call)


def helper(function: Function) -> Function:
    """For kernels to call. It is inlined into them."""
    jitable = register_jitable(forceinline=True, fastmath=_FAST_MATH, **_OPTIONS)
    return cast(Function, jitable(function))


def exact_helper(function: Function) -> Function:
    """As `helper`, for arithmetic whose order matters."""
    jitable = register_jitable(forceinline=True, fastmath={"contract"}, **_OPTIONS)
    return cast(Function, jitable(function))
