"""The coefficients of a nonlinear mean's parameters, as hyperparameters."""

import math
from collections.abc import Sequence

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Floats
from partialpool.spec.priors import Prior, Priors, default
from partialpool.terms.basis import Basis
from partialpool.terms.covariance import CENTRED
from partialpool.terms.defaults import WIDTH, column_steps
from partialpool.terms.fixed import Coefficients
from partialpool.terms.knee import Knee
from partialpool.terms.space import Block, Parameter, Scale, Space

_ON_THE_LINE = ("normal", "logistic", "student_t", "known")


def width_of(prior: Prior) -> float:
    """Roughly its SD."""
    if prior.kind in _ON_THE_LINE:
        return prior.arguments[-1] * (prior.known is None)
    return min(prior.typical, (prior.support[1] - prior.support[0]) / 3)


def centre_of(prior: Prior) -> float:
    return prior.typical if prior.known is None else prior.known


def _block(parameter: Parameter) -> Block:
    prior = parameter.prior
    assert prior is not None
    if prior.kind not in _ON_THE_LINE:
        return Scale(parameter, prior.typical)
    free = np.array([parameter.free])
    basis = Basis(np.array([centre_of(prior)]), np.full((1, free.sum()), width_of(prior)), free)
    return Coefficients([parameter], basis, np.zeros(free.sum()))


class CurveCoefficients:
    """A block made of one for each coefficient. The printed ones are `origin` plus `turn` times their values."""

    def __init__(self, data: Reduced, given: Priors, knee: Knee | None) -> None:
        self.columns = columns = data.design.fixed
        found = [given.find(column.name, "coef", "parameter") for column in columns]
        firsts = {c.owner: i for i, c in reversed(list(enumerate(columns)))}
        bare = {owner for owner, i in firsts.items() if columns[i].parts}  # without an intercept
        needed = [i for i, c in enumerate(columns) if i in firsts.values() or c.owner in bare]
        if missing := [columns[i].name for i in needed if not found[i] and not knee]:
            raise InputError(
                f"Each parameter of a nonlinear mean needs a prior, which is also where the search starts. "
                f"Give one for {listing(missing)}, as in priors={{{quoted(missing[0])}: 'normal(200, 100)'}}."
            )
        self.origin = np.zeros(len(columns))
        steps, means = column_steps(data, columns), data.linear.x @ data.row_weights
        self.turn, parameters = np.eye(len(columns)), list[Parameter]()
        for i, (column, prior) in enumerate(zip(columns, found, strict=True)):
            remark, first = "", firsts[column.owner]
            if knee and i in needed and (not prior or prior.default):
                prior = prior or knee.priors[column.owner]
                own = [c.owner == column.owner and n not in needed for n, c in enumerate(columns)]
                self.turn[i] -= means * own
                remarks = [CENTRED] * any(own)
                if column.owner == "drop":
                    self.turn[i, i], self.origin[i] = (
                        math.copysign(1, knee.least_drop),
                        knee.least_drop,
                    )
                    remarks.append(f"of its size beyond {abs(knee.least_drop):.3g}")
                remark = ", ".join(remarks)
            if not prior:
                level = parameters[first].prior
                assert level is not None
                prior = default(
                    "normal", 0, WIDTH * (width_of(level) or abs(centre_of(level)) or 1) / steps[i]
                )
            by_log = prior.kind in ("log_normal", "gamma") and not self.turn[i, i + 1 :].any()
            parameters.append(Parameter(column.name, prior, "coef", remark, by_log))
        self.needed = needed
        self.parameters = parameters
        self.blocks = list(map(_block, parameters))
        self.space = Space(self.blocks)
        self.axes = list(self.space.axes)
        self.width = sum(block.width for block in self.blocks)

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        return self.space.decode(u)

    def decode_plugin(self, u: Floats) -> Floats:
        return self.space.decode_plugin(u)

    def start(self, stretch: float, plugin: bool) -> Floats:
        return self.space.start(stretch, plugin)

    def report(self, values: Floats) -> Floats:
        return np.asarray(self.origin[:, None] + self.turn @ self.space.report(values))

    def smooth(self, values: Floats) -> Floats:
        return self.space.smooth_coordinates(values)

    def point(self, values: dict[str, float]) -> Floats:
        """At which these parameters have these values, as far as their priors allow."""
        parts: list[Sequence[float] | Floats] = [[]]
        for i, (column, block) in enumerate(zip(self.columns, self.blocks, strict=True)):
            if i not in self.needed or not block.axes:
                parts.append(block.start(1, False))
                continue
            value = (values[column.owner] - self.origin[i]) * self.turn[i, i]
            if isinstance(block, Coefficients):
                parts.append((value - block.basis.origin) / block.basis.transform[0])
            else:
                own = Scale(block.parameters[0], value) if 0 < value < math.inf else block
                parts.append(own.start(1, False))
        return np.concatenate(parts)
