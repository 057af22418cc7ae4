"""A nonlinear mean with normal noise, whose parameters vary between the groups of one factor."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.integrate.importance.base_points import even_normals
from partialpool.integrate.modes import climb
from partialpool.integrate.target import finite
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.request import Request
from partialpool.spec.options import PLUG_INS
from partialpool.spec.priors import default
from partialpool.spec.syntax import show
from partialpool.terms.defaults import WIDTH, response_spread, scale_prior
from partialpool.terms.groups import Centring, Covariance, covariances
from partialpool.terms.knee import Knee
from partialpool.terms.nonlinear import CurveCoefficients, centre_of, width_of
from partialpool.terms.space import Parameter, Scale, Space
from partialpool.terms.tape import Program, Tape

_ROUGH_ROWS, _TRIED = 2_000, 200
_STEEPEST = 1e30  # of the mean in a parameter. Only a division by zero with no limit gives more
_UNDEFINED = (
    "The mean is undefined or infinite in some rows, at the priors' centres and near them. "
    "Look for a log or a root of a negative number, or a division by zero; and check the priors."
)


class Values(NamedTuple):
    """At K nodes."""

    beta: Floats  # (K, p)
    root: Floats  # (K, q, q), of the effects' covariance
    sigma: Floats

    def take(self, nodes: Index) -> "Values":
        return Values(*(values[nodes] for values in self))


@dataclass(frozen=True)
class Mean:
    tape: Tape
    x_owners: Ints  # each fixed column's parameter
    z_owners: Ints

    @cached_property
    def _programs(self) -> tuple[Program, Program]:
        return self.tape.program([self.tape.mean]), self.tape.program(
            [self.tape.mean, *self.tape.slopes]
        )

    def parameters(self, rows: Linear, beta: Floats, effects: Floats | None) -> list[Floats]:
        """Each (K, M, n), or less; from beta (K, p) and the rows' own effects (q, K, M, n)."""
        found = []
        for k in range(len(self.tape.names)):
            x = rows.x[self.x_owners == k]
            same = (x == x[:, :1]).all()
            value = (beta[:, self.x_owners == k] @ (x[:, :1] if same else x))[..., None]
            for t in np.flatnonzero(self.z_owners == k) if effects is not None else ():
                assert effects is not None
                value = value + effects[t] * rows.z[0][t, :, None]
            found.append(value)
        return found

    def at(
        self, rows: Linear, beta: Floats, effects: Floats | None = None, slopes: bool = False
    ) -> list[Floats]:
        """(K, M, n): the mean, and perhaps its `slopes` in each parameter. Without inputs, the plain sums."""
        parameters = self.parameters(rows, beta, effects)
        shape = len(beta), len(rows), 1 if effects is None else effects.shape[-1]
        if rows.inputs is None:
            return [sum(parameters, start=np.zeros(shape))]
        found = self._programs[slopes](rows.inputs[..., None], parameters)
        return [np.broadcast_to(values, shape) for values in found]


@dataclass(frozen=True)
class CurveModel:
    request: Request
    data: Reduced
    mean: Mean
    coefficients: CurveCoefficients
    blocks: list[Covariance]
    noise: Scale | None
    start: Floats  # of the coefficients' axes
    knee: Knee | None

    @classmethod
    def of(cls, request: Request, data: Reduced) -> "CurveModel":
        curve = request.formula.curve
        assert curve is not None
        if request.method in PLUG_INS:
            raise InputError(
                "A nonlinear mean starts from its priors, so it needs the default method."
            )
        tape, knee = Tape(curve), Knee.of(data) if curve.knee else None
        effects = [column for factor in data.factors for column in factor.effects.columns]
        owners = (
            np.array([tape.names.index(c.owner) for c in own], np.int64)
            for own in (data.design.fixed, effects)
        )
        mean, coefficients = Mean(tape, *owners), CurveCoefficients(data, request.priors, knee)
        pooled, spread = _Pooled(data, mean, coefficients), response_spread(data)
        start = pooled.start(knee)
        left, slopes = pooled.judged(start, spread, refuse=not knee and bool(start.size))
        noise = None
        if not request.formula.size:
            prior = request.priors.find("sigma", None, "scale") or scale_prior(spread)
            if prior.known == 0 or (prior.known is None and left < 1e-9 * spread + 1e-300):
                raise InputError(
                    f"The model fits {quoted(show(request.formula.response))} exactly, or sigma is zero: "
                    "no noise is left to learn from."
                )
            noise = Scale(Parameter("sigma", prior), left * (0.5 if effects else 1))
        model = cls(request, data, mean, coefficients, [], noise, start, knee)
        if not effects:
            return model
        z = slopes[mean.z_owners] * pooled.rows.z[0]
        return replace(model, blocks=model._covariances(z, spread, left))

    def _covariances(self, z: Floats, spread: float, left: float) -> list[Covariance]:
        """An SD's unit moves the curve by the response's spread. z (q, rows) says how far each does."""
        data, gram = self.data, z @ z.T / z.shape[1]
        sizes, units = np.sqrt(gram.diagonal()) + 1e-100, []
        for column, size in zip(data.factors[0].effects.columns, sizes, strict=True):
            same = (p.prior for p in self.coefficients.space.parameters if p.name == column.name)
            prior = next(same, None)
            most = max(abs(centre_of(prior)), WIDTH * width_of(prior)) if prior else 0
            units.append(min(spread / size, most or math.inf))
            if self.knee and column.name == "knee.Intercept":
                units[-1] = self.knee.spread.arguments[0] / WIDTH
        rows = data.weight / len(data.factors[0])
        guesses = [
            (min(left / size / len(z) ** 0.5, unit), min(0.5 * left / size / rows**0.5, unit))
            for size, unit in zip(sizes, units, strict=True)
        ]
        lower = lanes.cholesky(gram + 1e-3 * np.diag(sizes**2))
        centring, usual = (
            Centring(np.eye(len(z)), sizes, lower / lower.diagonal()),
            default("half_normal", WIDTH),
        )
        return covariances(
            data, 0, centring, self.request.priors, usual, 1 / np.array(units), guesses
        )


def without_knee(model: CurveModel, space: Space) -> Floats | None:
    """Where no knee is in sight, so that the data say nothing of its axes. The others are NaN."""
    if not model.knee:
        return None
    point = np.full(len(space.axes), np.nan)
    far = model.coefficients.point(model.knee.starts[-1])
    for block, axes in zip(space.blocks, space.coordinates, strict=True):
        free = [p for p in block.parameters if p.free]
        for axis, parameter in zip(range(axes.start, axes.stop), free, strict=False):
            if parameter.name.startswith(("knee.", "drop.", "width.")):
                point[axis] = far[axis]
            elif parameter.name.startswith(("sd(knee.", "cor(knee.")):
                point[axis] = 0 if parameter.group == "cor" else space.start()[axis]
    return point


class _Pooled:
    """One curve through some rows of all the groups, from which the search starts."""

    def __init__(self, data: Reduced, mean: Mean, coefficients: CurveCoefficients) -> None:
        some = slice(None, None, len(data.y) // _ROUGH_ROWS + 1)
        self.rows, self.y, self.weights = data.linear.take(some), data.y[some], data.count[some]
        self.mean, self.coefficients, self.space = mean, coefficients, coefficients.space

    def _squares(self, points: Floats) -> Floats:
        fitted = self.mean.at(self.rows, self.coefficients.beta(self.space.values(points)))[0]
        return np.asarray((self.y - fitted[..., 0]) ** 2 @ self.weights / self.weights.sum())

    def log_density(self, points: Floats) -> Floats:
        def value(points: Floats) -> Floats:
            logs = np.log(self._squares(points) + 1e-300)
            return np.asarray(self.space.log_prior(points) - len(self.y) / 2 * logs)

        return finite(value, points)

    def start(self, knee: Knee | None) -> Floats:
        centre = self.space.start()
        if knee:
            tried = np.array([self.coefficients.point(start) for start in knee.starts])
        else:
            tried = centre + np.pad(even_normals(len(centre), 0, _TRIED).T, [(1, 0), (0, 0)])
        values = self.log_density(tried)
        if not np.isfinite(values).any():
            raise InputError(_UNDEFINED)
        if not len(centre):
            return centre
        chosen = sorted({int(values.argmax()), *([] if knee else [0])})
        modes = (
            climb(self.log_density, tried[i], self.space.axes != "linear", gain=0.1) for i in chosen
        )
        return max(filter(None, modes), key=lambda mode: mode.value).point

    @np.errstate(all="ignore")
    def judged(self, point: Floats, spread: float, refuse: bool) -> tuple[float, Floats]:
        """The residuals' size, and the mean's slopes (parameters, rows). May `refuse` a poor fit."""
        left = math.sqrt(self._squares(point[None])[0])
        beta = self.coefficients.beta(self.space.values(point[None]))
        slopes = np.nan_to_num(
            [own[0, :, 0] for own in self.mean.at(self.rows, beta, slopes=True)[1:]]
        )
        if refuse and np.abs(slopes).max(initial=0) > _STEEPEST * (spread or 1):
            raise InputError(_UNDEFINED)
        idle = [
            parameter.name
            for parameter, k in zip(self.space.parameters, self.mean.x_owners, strict=True)
            if parameter.prior
            and parameter.free
            and np.abs(slopes[k]).max() * width_of(parameter.prior) < 1e-4 * spread
        ]
        if refuse and spread and (left > 5 * spread or (idle and left > 0.95 * spread)):
            values = ", ".join(
                f"{p.name} = {v:.3g}" for p, v in zip(self.space.parameters, beta[0], strict=True)
            )
            raise InputError(
                f"From the priors, the search found no curve that follows the data. It ended at {values}"
                + f", where {listing(idle)} no longer move{'s' * (len(idle) == 1)} the mean"
                * bool(idle)
                + ". Centre each prior near a plausible value, in the data's units."
            )
        return left, slopes
