"""Array types. Shapes are given in docstrings, in the symbols of docs/method.md."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Index: TypeAlias = Ints | slice


def sum_by(codes: Ints, values: Floats, groups: int = 0) -> Floats:
    """The sum of the values that have each code."""
    return np.asarray(np.bincount(codes, values, groups), dtype=np.float64)
