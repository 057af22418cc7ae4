"""s(x): the coefficients of a spline's penalised columns are independent normals with one SD.

Every row loads on all of them, so the engines integrate them out beside the fixed coefficients.
"""

import math

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.numerics.arrays import Floats, consecutive
from partialpool.solvers.base import Design
from partialpool.spec.priors import Prior, Priors
from partialpool.terms.base import Term
from partialpool.terms.priors.space import Parameter, Scale

_WIGGLY = 4.0  # a curve with several turns needs an SD so many times its own size
_LEAST = 1e-7  # of the noise floor: an SD that stands for zero


class Smooth(Term):
    factor = None

    def __init__(self, rows: Linear, columns: slice, sd: Scale) -> None:
        """`columns` are its own, among the penalised columns of all the smooths."""
        self.columns = columns
        self.count = columns.stop - columns.start
        self.scales = [sd]
        self.blocks = [sd]
        self._rows = rows

    @property
    def fitted(self) -> Design:
        return self.design(self._rows)

    def design(self, rows: Linear, values: Floats | None = None) -> Design:
        shape = self.count, len(rows)
        levels = np.broadcast_to(np.arange(self.count)[:, None], shape)
        shares = np.zeros(shape) if rows.penalised is None else rows.penalised[self.columns]
        return Design(levels, shares[None], np.ones((1, len(rows))))

    def root(self, values: Floats) -> Floats:
        return np.asarray(np.maximum(values, _LEAST * self.scales[0].noise_floor)[..., None])


def smooths(
    data: Reduced, given: Priors, usual: Prior, error: float, estimates: Floats | None = None
) -> list[Smooth]:
    """`usual` is the default prior on a group SD, and `error` the standard error of the overall mean.

    There may be rough `estimates` of the penalised coefficients.
    """
    count = len(data.design.penalised)
    mean_squares = data.linear.with_penalised(count)[:count] ** 2 @ data.row_weights
    spans = consecutive(map(len, data.design.smooths.values()))
    terms = []
    for label, span in zip(data.design.smooths, spans, strict=True):
        name = f"sd({label})"
        size = math.sqrt(mean_squares[span].sum()) or 1.0
        wide = usual.times(_WIGGLY / size)
        width = wide.arguments[-1]
        noise_floor = error / (math.sqrt(mean_squares[span].max()) or 1.0)
        guess = width / 20
        if estimates is not None:
            guess = min(math.sqrt(estimates[span] ** 2 @ mean_squares[span]) / size**2, width)
        parameter = Parameter(name, given.find(name, "sd", "scale") or wide, "sd")
        sd = Scale(parameter, max(guess, noise_floor), noise_floor)
        terms.append(Smooth(data.linear, span, sd))
    return terms
