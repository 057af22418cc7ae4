"""A row's eta, from the coefficients and the effects of its groups.

Each of the mean's parameters is a sum of coefficients and effects. A linear mean has one, which is eta itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.numerics.arrays import Floats, Ints
from partialpool.terms.coefficients.fixed import Coefficients
from partialpool.terms.coefficients.nonlinear import CurveCoefficients
from partialpool.terms.coefficients.tape import Tape
from partialpool.terms.groups import Groups
from partialpool.terms.priors.space import Block


class Mean(ABC):
    coefficients: Block
    z_owners: Ints  # each effect's parameter

    @abstractmethod
    def fixed(self, gamma: Floats, rows: Linear) -> list[Floats]:
        """(K, M or 1): each parameter without its effects, from the coefficients' values (K, .)."""

    @abstractmethod
    def loadings(self, rows: Linear) -> Floats:
        """(q, M)"""

    def eta(
        self, inputs: Floats | None, parameters: list[Floats], slopes: Sequence[int] = ()
    ) -> list[Floats]:
        """eta, and then its derivative in each parameter of `slopes`. Without inputs it is the parameters' sum."""
        return [sum(parameters[1:], start=parameters[0]), *(np.ones(()) for _ in slopes)]

    def is_linear_in(self, parameters: set[int]) -> bool:
        return True

    def at(
        self, rows: Linear, gamma: Floats, effects: Floats | None = None, slopes: Sequence[int] = ()
    ) -> list[Floats]:
        """(K, M, n): as `eta`, for n values of the rows' effects (q, K, M, n)."""
        parameters = [values[..., None] for values in self.fixed(gamma, rows)]
        if effects is not None:
            for owner, effect, z in zip(self.z_owners, effects, self.loadings(rows), strict=True):
                if z.any():
                    parameters[owner] = parameters[owner] + effect * z[:, None]
        inputs = None if rows.inputs is None else rows.inputs[..., None]
        shape = len(gamma), len(rows), 1 if effects is None else effects.shape[-1]
        return [np.broadcast_to(values, shape) for values in self.eta(inputs, parameters, slopes)]


class LinearMean(Mean):
    coefficients: Coefficients

    def __init__(self, coefficients: Coefficients, groups: Sequence[Groups]) -> None:
        self.coefficients = coefficients
        self.groups = groups
        self.z_owners = np.zeros(sum(len(term.scales) for term in groups), np.int64)

    def fixed(self, gamma: Floats, rows: Linear) -> list[Floats]:
        return [self.coefficients.predict(gamma, rows.x) + rows.offset]

    def loadings(self, rows: Linear) -> Floats:
        return np.vstack([term.design(rows).z for term in self.groups])


class CurveMean(Mean):
    coefficients: CurveCoefficients

    def __init__(
        self, tape: Tape, coefficients: CurveCoefficients, x_owners: Ints, z_owners: Ints
    ) -> None:
        self.tape = tape
        self.coefficients = coefficients
        self.x_owners = x_owners  # each fixed column's parameter
        self.z_owners = z_owners
        self.all_slopes = range(len(tape.names))

    def fixed(self, gamma: Floats, rows: Linear) -> list[Floats]:
        beta = self.coefficients.report(gamma).T
        parameters = []
        for parameter in self.all_slopes:
            columns = self.x_owners == parameter
            x = rows.x[columns]
            same_in_all_rows = (x == x[:, :1]).all()
            parameters.append(beta[:, columns] @ (x[:, :1] if same_in_all_rows else x))
        return parameters

    def loadings(self, rows: Linear) -> Floats:
        return rows.z[0]

    def eta(
        self, inputs: Floats | None, parameters: list[Floats], slopes: Sequence[int] = ()
    ) -> list[Floats]:
        if inputs is None:
            return super().eta(inputs, parameters, slopes)
        wanted = self.tape.mean, *(self.tape.slopes[parameter] for parameter in slopes)
        return self.tape.evaluate(wanted, [*inputs, *parameters])

    def is_linear_in(self, parameters: set[int]) -> bool:
        return not any(parameters & self.tape.uses(self.tape.slopes[k]) for k in parameters)
