"""The rows that get a site.

In order: the data's, one for each coefficient whose prior is not normal, and one for each penalised
coefficient of a spline.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from partialpool.likelihoods.outcomes import OBSERVED, Outcomes
from partialpool.numerics.arrays import Floats
from partialpool.spec.priors import Prior
from partialpool.terms.coefficients.own import OwnParameters

# A prior has no formula for its score, so a central difference of this many of its scales gives it.
_DIFFERENCE = 1e-5


@dataclass(frozen=True)
class SiteRows:
    """The rows' log densities as functions of eta (..., rows), which is without the offset.

    The methods' `values` are those of `Setting.own`, and their `own` is from `own_at` for the same rows.
    """

    outcomes: Outcomes
    offset: Floats
    priors: Sequence[Prior]  # of the last rows; the last argument of each is its scale
    own: OwnParameters
    columns: Floats | None  # of the own parameters' formulas

    def own_at(self, values: Floats, rows: Any, *, paired: bool = False) -> list[Floats]:
        """The family's own parameters, from their `values` (K, W)."""
        columns = None if self.columns is None else self.columns[:, rows]
        return self.own.at(values[:, : self.own.width], columns, paired)

    def penalties(self, values: Floats) -> tuple[slice, Floats]:
        """The splines' rows, whose sites are exact; and their precisions, from the SDs that end `values`."""
        sds = values[:, self.own.width :]
        return slice(len(self.offset) - sds.shape[1], None), sds**-2

    def reaches(self, values: Floats, sds: Floats) -> Floats:
        """SDs of eta (K, R), each in widths of its row's density."""
        width = self.outcomes.likelihood.width(
            self.outcomes.size, *self.own_at(values, slice(None))
        )
        if not self.priors and np.isscalar(width) and width == 1:
            return sds
        reaches: Floats = sds / width
        for i, prior in enumerate(self.priors, -len(self.priors)):
            reaches[:, i] = 2 * sds[:, i] / prior.arguments[-1]
        return reaches

    def set_exact_sites(self, values: Floats, precision: Floats, shift: Floats) -> None:
        """In place (K, R): an observed normal row is its own site, however small sigma is."""
        if self.outcomes.likelihood.merges != "squares":
            return
        rows = np.arange(len(self.offset) - len(self.priors))
        if self.outcomes.censored is not None:
            rows = rows[self.outcomes.censored[rows] == OBSERVED]
        observed = replace(self.outcomes.take(rows), censored=None)
        shift[:, rows], precision[:, rows] = observed.derivatives(
            self.offset[rows], self.own_at(values, rows)
        )

    def _prior_rows(self, rows: Any) -> list[tuple[Any, Prior]]:
        """Each prior that has a row among `rows`, with a mask for that row."""
        if not self.priors:
            return []
        numbers = np.arange(len(self.offset))[rows] - (len(self.offset) - len(self.priors))
        return [(numbers == i, self.priors[i]) for i in np.unique(numbers[numbers >= 0])]

    def log_density(self, eta: Floats, rows: Any, own: Sequence[Floats]) -> Floats:
        eta = eta + self.offset[rows]
        logs = self.outcomes.take(rows).log_density(eta, own)
        for mask, prior in self._prior_rows(rows):
            logs[..., mask] = prior.log_density(eta[..., mask])
        return logs

    def derivatives(self, eta: Floats, rows: Any, own: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Each row's score and information. A prior's information is a rough one, from its scale."""
        eta = eta + self.offset[rows]
        score, information = self.outcomes.take(rows).derivatives(eta, own)
        if information.shape != score.shape:
            information = information + np.zeros(score.shape)
        for mask, prior in self._prior_rows(rows):
            scale = prior.arguments[-1]
            step = _DIFFERENCE * scale
            up = prior.log_density(eta[..., mask] + step)
            down = prior.log_density(eta[..., mask] - step)
            score[..., mask] = (up - down) / (2 * step)
            information[..., mask] = 1 / (scale**2 + (eta[..., mask] - prior.typical) ** 2)
        return score, information
