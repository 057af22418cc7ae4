"""Coefficients as hyperparameters, for models that can't integrate them out."""

from collections.abc import Sequence

import numpy as np

from partialpool.numerics.arrays import Floats
from partialpool.terms.coefficients.basis import Basis
from partialpool.terms.priors.space import Parameter, Space


class Coefficients:
    """Its values are gamma, the coefficients of a well-conditioned basis."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        basis: Basis,
        guess: Floats,
        centring: Floats | None = None,
    ) -> None:
        """The priors are on `centring` @ the free coefficients; it is unit upper triangular."""
        self.parameters = list(parameters)
        self.basis = basis
        self.guess = guess
        self.width = len(guess)
        self.axes = ["linear"] * self.width
        self.priors = [p.prior for p in parameters if p.prior and p.free]
        centring = np.eye(self.width) if centring is None else centring
        # Each prior is on origins + rows @ gamma.
        self.rows = centring @ basis.transform[basis.free]
        self.origins = centring @ basis.origin[basis.free]
        self.log_jacobian = float(np.linalg.slogdet(self.rows)[1])

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        log_prior = np.full(len(u), self.log_jacobian)
        for prior, origin, value in zip(self.priors, self.origins, self.rows @ u.T, strict=True):
            log_prior += prior.log_density(origin + value)
        return u, log_prior

    def decode_plugin(self, u: Floats) -> Floats:
        return u

    def start(self, stretch: float, plugin: bool) -> Floats:
        return self.guess

    def conflicting_starts(self, space: Space) -> Floats:
        """Priors may conflict with the data: so also start with small scales, and at their centre with large ones."""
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
