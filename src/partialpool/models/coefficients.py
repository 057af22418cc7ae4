"""Coefficients as hyperparameters, for models that can't integrate them out."""

import numpy as np

from partialpool.arrays import Floats
from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Reduced
from partialpool.models.basis import whiten
from partialpool.models.covariance import CENTRED
from partialpool.models.space import Parameter
from partialpool.spec.priors import Prior, Priors, default


class Coefficients:
    """Its values are gamma, the coefficients of orthonormal columns `x` (free, R).

    A default prior is on gamma, so neither a unit nor an origin can change the fit.
    """

    def __init__(
        self, data: Reduced, given: Priors, intercept: Prior, slope: Prior, level: float
    ) -> None:
        """`level` is a guess at the linear predictor. `intercept` is the default prior on its mean."""
        priors = [given.find(column.name, "coef", "coefficient") for column in data.design.fixed]
        self.basis, self.x = whiten(data, priors, data.row_weights)
        self.offset = data.offset + np.einsum("p,pr->r", self.basis.origin, data.linear.x)
        self.width = len(self.x)
        self.axes = ["linear"] * self.width

        def nearest(value: float) -> Floats:
            return np.asarray(
                np.einsum("pr,r->p", self.x, (value * data.one - self.offset) * data.row_weights)
            )

        self.guess = nearest(level)
        centres = nearest(intercept.typical) if intercept.kind != "flat" else self.guess
        self.priors: list[Prior] = []
        self.rows = np.eye(self.width)  # each prior is on this combination of gamma
        self.parameters = []
        for i, (column, prior) in enumerate(zip(data.design.fixed, priors, strict=True)):
            remark, g = "", len(self.priors)
            if prior is None:
                usual = intercept if column.name == INTERCEPT else slope
                if usual.kind != "flat":
                    centre = float(centres[g])
                    usual = default(
                        usual.kind, 0.0 if abs(centre) < 1e-9 else centre, usual.arguments[1]
                    )
                    remark = (
                        CENTRED * (self.width > 1)
                        if column.name == INTERCEPT
                        else "per SD of its centred column"
                    )
                self.priors.append(usual)
                prior = usual
            elif prior.known is None:
                self.priors.append(prior)
                self.rows[g] = self.basis.transform[i]
            self.parameters.append(Parameter(column.name, prior, "coef", remark))
        self.log_slope = float(np.log(np.abs(np.diag(self.rows))).sum())

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        log_prior = np.full(len(u), self.log_slope)
        for prior, value in zip(self.priors, self.rows @ u.T, strict=True):
            log_prior += prior.log_density(value)
        return u, log_prior

    def decode_plugin(self, u: Floats) -> Floats:
        return u

    def start(self, stretch: float, plugin: bool) -> Floats:
        return self.guess

    def prior_centre(self) -> Floats:
        """gamma where the priors would have it."""
        guessed = self.rows @ self.guess
        values = [
            g if p.kind == "flat" else p.typical for p, g in zip(self.priors, guessed, strict=True)
        ]
        return np.linalg.solve(self.rows, np.array(values))

    def report(self, values: Floats) -> Floats:
        return self.basis.origin[:, None] + self.basis.transform @ values.T

    def smooth(self, values: Floats) -> Floats:
        return values.T

    def predict(self, gamma: Floats, x: Floats) -> Floats:
        """(K, M), from printed columns x (p, M)."""
        columns = np.einsum("pf,pm->fm", self.basis.transform, x)
        linear = gamma * columns if self.width == 1 else gamma @ columns
        return np.asarray(linear + np.einsum("p,pm->m", self.basis.origin, x))
