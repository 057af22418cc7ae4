"""The coefficients of a nonlinear mean's parameters, as hyperparameters."""

import math
from collections.abc import Sequence

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.numerics.arrays import Floats
from partialpool.spec.priors import Prior, Priors, default
from partialpool.terms.coefficients.basis import Basis
from partialpool.terms.coefficients.fixed import Coefficients
from partialpool.terms.priors.covariance import CENTRED
from partialpool.terms.priors.defaults import WIDTH, column_steps
from partialpool.terms.priors.knee import Knee
from partialpool.terms.priors.space import Block, Parameter, Scale, Space

_ON_THE_LINE = ("normal", "logistic", "student_t", "known")  # other priors are those of a scale


def width_of(prior: Prior) -> float:
    """Roughly its SD."""
    if prior.kind in _ON_THE_LINE:
        return prior.arguments[-1] if prior.known is None else 0.0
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


def _default_for_covariate(first: Parameter, step: float) -> Prior:
    """Its unit comes from the prior on the `first` coefficient of the same parameter."""
    assert first.prior is not None
    unit = width_of(first.prior) or abs(centre_of(first.prior)) or 1
    return default("normal", 0, WIDTH * unit / step)


class CurveCoefficients:
    """A block made of one for each coefficient. A column's `owner` is its parameter of the mean.

    The priors are on the blocks' values, and the printed coefficients are `origin` plus `to_printed`
    times those. The two differ only under a knee's default priors.
    """

    def __init__(self, data: Reduced, given: Priors, knee: Knee | None) -> None:
        self.columns = columns = data.design.fixed
        priors = [given.find(column.name, "coef", "parameter") for column in columns]
        firsts: dict[str, int] = {}  # the place of each parameter's first column
        for i, column in enumerate(columns):
            firsts.setdefault(column.owner, i)
        # A parameter's baseline is set by its intercept or, if it has none, by all its coefficients.
        no_intercept = {owner for owner, i in firsts.items() if columns[i].parts}
        self.baselines = [
            i for i, c in enumerate(columns) if i == firsts[c.owner] or c.owner in no_intercept
        ]
        missing = [columns[i].name for i in self.baselines if not priors[i]]
        if missing and not knee:
            raise InputError(
                f"Each parameter of a nonlinear mean needs a prior, which is also where the search starts. "
                f"Give one for {listing(missing)}, as in priors={{{quoted(missing[0])}: 'normal(200, 100)'}}."
            )
        self.origin = np.zeros(len(columns))
        self.to_printed = np.eye(len(columns))
        steps = column_steps(data, columns)
        means = data.linear.x @ data.row_weights
        parameters: list[Parameter] = []
        for i, (column, prior) in enumerate(zip(columns, priors, strict=True)):
            remark = ""
            if knee and i in self.baselines and (not prior or prior.default):
                prior = prior or knee.priors[column.owner]
                remark = self._place_knee_prior(i, knee, means)
            prior = prior or _default_for_covariate(parameters[firsts[column.owner]], steps[i])
            is_centred = self.to_printed[i, i + 1 :].any()
            by_log = prior.kind in ("log_normal", "gamma") and not is_centred
            parameters.append(Parameter(column.name, prior, "coef", remark, by_log))
        self.parameters = parameters
        self.blocks = list(map(_block, parameters))
        self.space = Space(self.blocks)
        self.axes = list(self.space.axes)
        self.width = sum(block.width for block in self.blocks)

    def _place_knee_prior(self, i: int, knee: Knee, means: Floats) -> str:
        """Makes value i what the default prior is on, and returns a remark that says so.

        That is the parameter at the covariates' `means`; for the drop, its size beyond the least.
        """
        owner = self.columns[i].owner
        covariates = [
            n for n, c in enumerate(self.columns) if c.owner == owner and n not in self.baselines
        ]
        self.to_printed[i, covariates] -= means[covariates]
        remarks = [CENTRED] if covariates else []
        if owner == "drop":
            self.to_printed[i, i] = math.copysign(1, knee.least_drop)
            self.origin[i] = knee.least_drop
            remarks.append(f"of its size beyond {abs(knee.least_drop):.3g}")
        return ", ".join(remarks)

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        return self.space.decode(u)

    def decode_plugin(self, u: Floats) -> Floats:
        return self.space.decode_plugin(u)

    def start(self, stretch: float, plugin: bool) -> Floats:
        return self.space.start(stretch, plugin)

    def report(self, values: Floats) -> Floats:
        return np.asarray(self.origin[:, None] + self.to_printed @ self.space.report(values))

    def smooth(self, values: Floats) -> Floats:
        return self.space.smooth_coordinates(values)

    def point(self, values: dict[str, float]) -> Floats:
        """The point where the mean's parameters have these values, as far as their priors allow."""
        coordinates: list[Sequence[float] | Floats] = [[]]
        for i, (column, block) in enumerate(zip(self.columns, self.blocks, strict=True)):
            if i not in self.baselines or not block.axes:
                coordinates.append(block.start(1, plugin=False))
                continue
            sign = self.to_printed[i, i]
            value = (values[column.owner] - self.origin[i]) * sign
            if isinstance(block, Coefficients):
                coordinates.append((value - block.basis.origin) / block.basis.transform[0])
            else:
                scale = Scale(block.parameters[0], guess=value) if 0 < value < math.inf else block
                coordinates.append(scale.start(1, plugin=False))
        return np.concatenate(coordinates)
