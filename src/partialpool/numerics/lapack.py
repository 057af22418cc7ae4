"""LAPACK in place and without the GIL, which neither NumPy's nor SciPy's wrappers offer.

Matrices are C-ordered, and only one triangle counts: the lower, unless told.
"""

import ctypes
from collections.abc import Callable

from numba.extending import get_cython_function_address

from partialpool.numerics.arrays import Floats


def _routine(name: str) -> Callable[..., bool]:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(address)

    def call(matrix: Floats, n: int, upper: bool = False) -> bool:
        """On the leading n rows and columns. Says whether it succeeded."""
        assert matrix.flags.c_contiguous
        size, stride, status = ctypes.c_int(n), ctypes.c_int(max(len(matrix), 1)), ctypes.c_int()
        function(
            b"L" if upper else b"U",
            ctypes.byref(size),
            matrix.ctypes.data,
            ctypes.byref(stride),
            ctypes.byref(status),
        )
        return status.value == 0

    return call


cholesky = _routine("dpotrf")
inverse_from_cholesky = _routine("dpotri")
