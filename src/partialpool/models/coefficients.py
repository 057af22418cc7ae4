"""Coefficients as hyperparameters, for models that can't integrate them out."""

from collections.abc import Sequence

import numpy as np

from partialpool.arrays import Floats
from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Reduced
from partialpool.models.basis import Basis, whiten
from partialpool.models.covariance import CENTRED
from partialpool.models.space import Parameter, Space
from partialpool.spec.priors import Prior, Priors, default


class Coefficients:
    """Its values are gamma, the coefficients of a well-conditioned basis."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        basis: Basis,
        guess: Floats,
        defaults_on_gamma: bool = False,
    ) -> None:
        self.parameters, self.basis, self.guess = list(parameters), basis, guess
        self.width = len(guess)
        self.axes = ["linear"] * self.width
        self.priors = [p.prior for p in parameters if p.prior and p.free]
        # Each prior is on origins + rows @ gamma.
        on_gamma = np.array(
            [defaults_on_gamma and prior.default for prior in self.priors], dtype=bool
        )
        self.rows = np.where(on_gamma[:, None], np.eye(self.width), basis.transform[basis.free])
        self.origins = np.where(on_gamma, 0, basis.origin[basis.free])
        self.log_slope = float(np.log(np.abs(np.diag(self.rows))).sum())

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        log_prior = np.full(len(u), self.log_slope)
        for prior, origin, value in zip(self.priors, self.origins, self.rows @ u.T, strict=True):
            log_prior += prior.log_density(origin + value)
        return u, log_prior

    def decode_plugin(self, u: Floats) -> Floats:
        return u

    def start(self, stretch: float, plugin: bool) -> Floats:
        return self.guess

    def starts(self, space: Space, conflict: bool) -> Floats:
        """Where priors may `conflict` with the data, also at their centre with large scales."""
        if not conflict:
            return space.start()[None]
        guessed = self.origins + self.rows @ self.guess
        centres = [
            g if p.kind == "flat" else p.typical for p, g in zip(self.priors, guessed, strict=True)
        ]
        starts = np.array([space.start(stretch) for stretch in (1, 0.05, 10)])
        starts[-1, : self.width] = np.linalg.solve(self.rows, np.array(centres) - self.origins)
        return starts

    def report(self, values: Floats) -> Floats:
        return self.basis.origin[:, None] + self.basis.transform @ values.T

    def smooth(self, values: Floats) -> Floats:
        return values.T

    def predict(self, gamma: Floats, x: Floats) -> Floats:
        """(K, M), from printed columns x (p, M)."""
        columns = np.einsum("pf,pm->fm", self.basis.transform, x)
        linear = gamma * columns if self.width == 1 else gamma @ columns
        return np.asarray(linear + np.einsum("p,pm->m", self.basis.origin, x))

    def given_priors(self) -> dict[str, Prior]:
        """The user's, for another pooling. That always estimates the mean afresh."""
        return {
            p.name: p.prior
            for p in self.parameters
            if p.prior and not p.prior.default and (p.free or p.name != INTERCEPT)
        }


class CountCoefficients(Coefficients):
    """With orthonormal columns `x` (free, R). A default prior is on gamma, so that neither a unit
    nor an origin can change the fit."""

    def __init__(
        self, data: Reduced, given: Priors, intercept: Prior, slope: Prior, level: float
    ) -> None:
        """`level` is a guess at the linear predictor; `intercept` is the default prior on its mean."""
        priors = [given.find(column.name, "coef", "coefficient") for column in data.design.fixed]
        basis, self.x = whiten(data, priors, data.row_weights)
        self.offset = data.offset + np.einsum("p,pr->r", basis.origin, data.linear.x)
        one, offset = (
            np.einsum("pr,r,r->p", self.x, a, data.row_weights) for a in (data.one, self.offset)
        )
        centres = np.zeros(len(priors))
        centres[basis.free] = np.round(intercept.typical * one - offset, 9) + 0.0
        parameters = []
        for column, prior, centre in zip(data.design.fixed, priors, centres, strict=True):
            usual, remark = slope, "per SD of its centred column"
            if column.name == INTERCEPT:
                usual, remark = intercept, CENTRED * (len(self.x) > 1)
            usual = default(usual.kind, centre, usual.arguments[1])
            parameters.append(
                Parameter(column.name, prior or usual, "coef", "" if prior else remark)
            )
        super().__init__(parameters, basis, level * one - offset, defaults_on_gamma=True)
