"""Conjugate gradients for many right-hand sides, and the log determinant that their steps give."""

from collections.abc import Callable

import numpy as np

from partialpool.numerics.arrays import Floats

_MOST_STEPS = 2_000


def conjugate_gradients(
    times: Callable[[Floats], Floats], right: Floats, share: float, totals: Floats | float = np.inf
) -> tuple[Floats, Floats, Floats]:
    """Until each column's squared residual is that `share` of its first; NaN if it never is.

    Where b' A^-1 b is to be taken from some `totals`, it must also be that share of what is left.

    Gives the solutions (n, S), their residuals, and the steps' lengths and turns (2, steps, S).
    """
    found, residual, direction = np.zeros_like(right), right.copy(), right.copy()
    squares = np.einsum("ns,ns->s", residual, residual)
    first, left, steps = squares, totals + 0 * squares, []
    for _ in range(_MOST_STEPS):
        image = times(direction)
        curvature = np.einsum("ns,ns->s", direction, image)
        length = np.divide(squares, curvature, out=np.ones(len(first)), where=squares > 0)
        found += length * direction
        left -= length * squares
        residual -= length * image
        before, squares = squares, np.einsum("ns,ns->s", residual, residual)
        steps.append((length, squares / (before + 1e-300)))
        if not (squares > share * np.clip(left, 1e-12 * first, first)).any():
            break
        direction *= steps[-1][1]
        direction += residual
    else:
        found[:] = np.nan
    return found, residual, np.swapaxes(steps, 0, 1)


def log_forms(steps: Floats) -> Floats:
    """(S,): b' log(A) b / b' b, by Lanczos quadrature (Ubaru, Chen and Saad, 2017)."""
    from scipy.linalg import eigh_tridiagonal

    if not np.isfinite(steps).all():
        return np.full(steps.shape[2], np.nan)
    forms = []
    for length, turn in steps.transpose(2, 0, 1):
        diagonal = 1 / length + np.append(0, (turn / length)[:-1])
        values, vectors = eigh_tridiagonal(diagonal, (np.sqrt(turn) / length)[:-1])
        forms.append(vectors[0] ** 2 @ np.log(values))
    return np.array(forms)
