"""Compiles hot loops. Importing this loads Numba, so only the models that need it do."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, for SIMD; infinities and NaN keep their meaning.
_FAST = {"reassoc", "contract", "arcp", "nsz"}


def kernel(function: Function) -> Function:
    """Cached on disk, and free of the GIL so that `work.each` can run it on threads."""
    options = {"cache": True, "nogil": True, "fastmath": _FAST, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))


def helper(function: Function) -> Function:
    """Inlined into kernels. It can't allocate, which spares it all reference counting."""
    options = {
        "forceinline": True,
        "_nrt": False,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    return cast(Function, numba.njit(error_model="numpy", **options)(function))
