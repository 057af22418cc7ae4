"""LAPACK in place and without the GIL, which neither NumPy's nor SciPy's wrappers offer.

Matrices are C-ordered, and only their lower triangles count.
"""

import ctypes
from collections.abc import Callable

from numba.extending import get_cython_function_address

from partialpool.arrays import Floats


def _routine(name: str) -> Callable[[Floats, int], bool]:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(address)

    def call(matrix: Floats, n: int) -> bool:
        """On the leading n rows and columns. Says whether it succeeded."""
        assert matrix.flags.c_contiguous
        size, stride, status = ctypes.c_int(n), ctypes.c_int(len(matrix)), ctypes.c_int()
        function(
            b"U", ctypes.byref(size), matrix.ctypes.data, ctypes.byref(stride), ctypes.byref(status)
        )
        return status.value == 0

    return call


cholesky = _routine("dpotrf")
inverse_from_cholesky = _routine("dpotri")
