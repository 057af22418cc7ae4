"""LAPACK on stacks of matrices, in place and without the GIL, which SciPy's wrappers don't offer.

Matrices are C-ordered, and only one triangle counts: the lower, unless told.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.numerics.compiled import kernel
from partialpool.numerics.work import one_blas_thread

# On smaller matrices, BLAS's threads gain nothing, and wait long for each other on a busy machine.
_THREADED_FROM = 500


@kernel
def _on_each(routine: Any, stack: Floats, letter: Ints, numbers: Ints, statuses: Ints) -> None:
    """Fortran takes every argument by reference. `numbers` has the size, and then the rows' stride."""
    for k in range(len(stack)):
        routine(
            letter.ctypes, numbers.ctypes, stack[k].ctypes, numbers[1:].ctypes, statuses[k:].ctypes
        )


def _routine(name: str) -> Callable[..., Bools]:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(address)

    def call(stack: Floats, n: int, upper: bool = False) -> Bools:
        """On the leading n rows and columns of each. Says where it succeeded."""
        assert stack[0].flags.c_contiguous
        # LAPACK reads a C-ordered matrix as its transpose, so the triangles swap.
        letter = np.array([ord("L" if upper else "U")], np.uint8)
        numbers = np.array([n, max(stack.shape[1], 1)], np.int32)
        statuses = np.empty(len(stack), np.int32)
        with one_blas_thread(n < _THREADED_FROM):
            _on_each(function, stack, letter, numbers, statuses)
        return np.asarray(statuses == 0)

    return call


cholesky = _routine("dpotrf")
inverse_from_cholesky = _routine("dpotri")
