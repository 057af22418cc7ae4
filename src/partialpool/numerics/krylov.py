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

    `times` multiplies by A, and `right` (n, S) holds the b's. Gives the solutions (n, S), their
    residuals, and each step's length and turn (2, steps, S), which are usually called alpha and beta.
    """
    solution = np.zeros_like(right)
    residual = right.copy()
    direction = right.copy()
    squares = np.einsum("ns,ns->s", residual, residual)
    first_squares = squares
    remainder = totals + 0 * squares  # the totals less b' A^-1 b so far, one for each column
    steps = []
    for _ in range(_MOST_STEPS):
        image = times(direction)
        curvature = np.einsum("ns,ns->s", direction, image)
        length = np.divide(squares, curvature, out=np.ones(len(squares)), where=squares > 0)
        solution += length * direction
        remainder -= length * squares
        residual -= length * image
        previous_squares = squares
        squares = np.einsum("ns,ns->s", residual, residual)
        turn = squares / (previous_squares + 1e-300)
        steps.append((length, turn))
        allowed = share * np.clip(remainder, 1e-12 * first_squares, first_squares)
        if not (squares > allowed).any():
            break
        direction *= turn
        direction += residual
    else:
        solution[:] = np.nan
    return solution, residual, np.swapaxes(steps, 0, 1)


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
