"""A nonlinear mean, whose parameters vary between the groups of one factor."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, listing, quoted
from partialpool.integrate.importance.base_points import even_normals
from partialpool.integrate.modes import climb
from partialpool.integrate.target import finite
from partialpool.model.base import Model, Printed, as_printed
from partialpool.model.mean import CurveMean
from partialpool.model.tails import grown_columns
from partialpool.model.values import GroupValue, group_values_of
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats
from partialpool.request import Request
from partialpool.spec.options import PLUG_INS
from partialpool.spec.priors import default
from partialpool.spec.syntax import show
from partialpool.terms.coefficients.nonlinear import CurveCoefficients, centre_of, width_of
from partialpool.terms.coefficients.own import Estimates, OwnParameters
from partialpool.terms.coefficients.tape import Tape
from partialpool.terms.collection import Terms
from partialpool.terms.groups import Groups
from partialpool.terms.priors.covariance import Centring, covariances
from partialpool.terms.priors.defaults import WIDTH, response_spread
from partialpool.terms.priors.knee import Knee
from partialpool.terms.priors.space import Scale

_ROUGH_ROWS = 2_000  # at most, in the pooled curve
_TRIED = 200  # points about the priors' centre, from the best of which the search also starts
_STEEPEST = 1e30  # of the mean in a parameter. Only a division by zero with no limit gives more
_UNDEFINED = (
    "The mean is undefined or infinite in some rows, at the priors' centres and near them. "
    "Look for a log or a root of a negative number, or a division by zero; and check the priors."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class CurveModel(Model):
    """Its starts and default priors come from least squares on the link's scale."""

    mean: CurveMean
    coefficients: CurveCoefficients
    knee: Knee | None
    pooled: "_PooledCurve"

    can_sample = False

    @classmethod
    def of(cls, request: Request, data: Reduced) -> "CurveModel":
        curve = request.formula.curve
        assert curve is not None
        if request.method in PLUG_INS:
            raise InputError(
                "A nonlinear mean starts from its priors, so it needs the default method."
            )
        on_link = replace(data, y=_rough_etas(data))
        tape = Tape(curve)
        knee = Knee.of(on_link) if curve.knee else None
        effects = [column for factor in data.factors for column in factor.effects.columns]
        x_owners = np.array([tape.names.index(c.owner) for c in data.design.fixed], np.int64)
        z_owners = np.array([tape.names.index(c.owner) for c in effects], np.int64)
        coefficients = CurveCoefficients(data, request.priors, knee)
        mean = CurveMean(tape, coefficients, x_owners, z_owners)
        pooled = _PooledCurve(on_link, mean, knee)
        return cls(
            request=request,
            data=data,
            terms=_terms(request, data, pooled, knee),
            own=_own_parameters(request, data, pooled),
            group_values=group_values_of(data),
            mean=mean,
            coefficients=coefficients,
            knee=knee,
            pooled=pooled,
        )

    def under(self, request: Request) -> "CurveModel":
        priors = CurveCoefficients(self.data, request.priors, self.knee).parameters
        if priors != self.coefficients.parameters:
            return self.of(request, self.data)
        terms = _terms(request, self.data, self.pooled, self.knee)
        own = _own_parameters(request, self.data, self.pooled)
        return replace(self, request=request, terms=terms, own=own)

    @cached_property
    def printed(self) -> Printed:
        return as_printed(self.coefficients.parameters, self.own)

    @property
    def normal_rows(self) -> bool:
        """Whether the rows' log density is a parabola in eta."""
        return self.likelihood.merges == "squares" and self.data.censored is None

    def decay(self, grown: tuple[Scale, ...]) -> float:
        if self.own.noise in grown:
            return self.data.weight
        return self.terms.groups[0].count if grown_columns(self.terms, grown) else 0

    def traits(self, value: GroupValue) -> list[Floats]:
        return [self.data.factors[value.factor].rows.astype(float)]


def _rough_etas(data: Reduced) -> Floats:
    """Under heavy tails a wild row must not decide the starts and the default priors, so it is drawn in."""
    etas = data.likelihood.rough(data.y, data.size)
    low, high = np.quantile(etas, [0.02, 0.98])
    if high == low or not any(own.levels_off for own in data.likelihood.own):
        return etas
    return np.asarray(etas.clip(low - (high - low) / 4, high + (high - low) / 4))


def _own_parameters(request: Request, data: Reduced, pooled: "_PooledCurve") -> OwnParameters:
    level = float(np.average(pooled.y, weights=pooled.weights))
    noise = pooled.misfit / 2 if data.factors else pooled.misfit  # the effects take the rest
    alone = data.likelihood.guess(data.y, data.count, level, pooled.spread)
    fitted = data.likelihood.guess(data.y, data.count, level, noise)
    sigma = request.priors.find("sigma", None, "scale")
    known = sigma.known if sigma else None
    fits_exactly = known is None and pooled.misfit < 1e-9 * pooled.spread + 1e-300
    if (known == 0 or fits_exactly) and data.likelihood.own and not data.likelihood.counts:
        raise InputError(
            f"The model fits {quoted(show(request.formula.response))} exactly, or sigma is zero: "
            "no noise is left to learn from."
        )
    return OwnParameters.of(data, request.priors, Estimates(alone, fitted))


def _terms(request: Request, data: Reduced, pooled: "_PooledCurve", knee: Knee | None) -> Terms:
    """An SD's unit moves the curve by the response's spread, unless its parameter's prior is narrower."""
    if not data.factors:
        return Terms([])
    mean = pooled.mean
    (factor,) = data.factors
    z = pooled.slopes[mean.z_owners] * pooled.rows.z[0]  # how far each effect moves each row
    q = len(z)
    gram = z @ z.T / z.shape[1]
    sizes = np.sqrt(gram.diagonal()) + 1e-100
    priors = {parameter.name: parameter.prior for parameter in mean.coefficients.parameters}
    units = pooled.spread / sizes
    for t, column in enumerate(factor.effects.columns):
        if prior := priors.get(column.name):
            prior_size = max(abs(centre_of(prior)), WIDTH * width_of(prior))
            units[t] = min(units[t], prior_size or math.inf)
        if knee and column.name == "knee.Intercept":
            units[t] = knee.spread.arguments[0] / WIDTH
    guesses = np.minimum(pooled.misfit / sizes / math.sqrt(q), units)
    rows_per_group = data.weight / len(factor)
    noise_floors = np.minimum(pooled.misfit / 2 / sizes / math.sqrt(rows_per_group), units)
    lower = lanes.cholesky(gram + 1e-3 * np.diag(sizes**2))
    centring = Centring(np.eye(q), sizes, lower / lower.diagonal())
    usual = default("half_normal", WIDTH)
    pairs = list(zip(guesses, noise_floors, strict=True))
    blocks = covariances(data, 0, centring, request.priors, usual, 1 / units, pairs)
    return Terms([Groups(data, 0, centring, blocks)])


class _PooledCurve:
    """One curve through some rows of all the groups, from which the search starts."""

    def __init__(self, data: Reduced, mean: CurveMean, knee: Knee | None) -> None:
        sample = slice(None, None, len(data.y) // _ROUGH_ROWS + 1)
        self.rows = data.linear.take(sample)
        self.y = data.y[sample]
        self.weights = data.count[sample]
        self.mean = mean
        self.space = mean.coefficients.space
        self.spread = response_spread(data)
        self.start = self._search(knee)  # on the coefficients' axes
        gamma = self.space.values(self.start[None])
        with np.errstate(all="ignore"):
            self.misfit = math.sqrt(self._mean_squares(self.start[None])[0])
        slopes = mean.at(self.rows, gamma, slopes=mean.all_slopes)[1:]
        self.slopes = np.nan_to_num([slope[0, :, 0] for slope in slopes])  # (parameters, rows)
        if not knee and len(self.start):
            self._refuse_poor_fit(mean.coefficients.report(gamma)[:, 0])

    def _mean_squares(self, points: Floats) -> Floats:
        (fitted,) = self.mean.at(self.rows, self.space.values(points))
        return np.asarray((self.y - fitted[..., 0]) ** 2 @ self.weights / self.weights.sum())

    def _log_posterior(self, points: Floats) -> Floats:
        logs = np.log(self._mean_squares(points) + 1e-300)
        return np.asarray(self.space.log_prior(points) - len(self.y) / 2 * logs)

    def _search(self, knee: Knee | None) -> Floats:
        centre = self.space.start()
        log_density = partial(finite, self._log_posterior)
        if knee:
            tried = np.array([self.mean.coefficients.point(start) for start in knee.starts])
        else:
            tried = centre + np.pad(even_normals(len(centre), 0, _TRIED).T, [(1, 0), (0, 0)])
        values = log_density(tried)
        if not np.isfinite(values).any():
            raise InputError(_UNDEFINED)
        if not len(centre):
            return centre
        best = int(values.argmax())
        starts = tried[[best] if knee else sorted({0, best})]  # point 0 is the priors' centre
        cautious = self.space.axes != "linear"
        modes = (climb(log_density, start, cautious, gain=0.1) for start in starts)
        return max(filter(None, modes), key=lambda mode: mode.value).point

    def _refuse_poor_fit(self, beta: Floats) -> None:
        spread = self.spread
        parameters = self.space.parameters
        steepest = np.abs(self.slopes).max(axis=1)
        if steepest.max() > _STEEPEST * (spread or 1):
            raise InputError(_UNDEFINED)
        idle = [
            p.name
            for p, owner in zip(parameters, self.mean.x_owners, strict=True)
            if p.prior and p.free and steepest[owner] * width_of(p.prior) < 1e-4 * spread
        ]
        if spread and (self.misfit > 5 * spread or (idle and self.misfit > 0.95 * spread)):
            end = ", ".join(f"{p.name} = {v:.3g}" for p, v in zip(parameters, beta, strict=True))
            if idle:
                verb = "moves" if len(idle) == 1 else "move"
                end += f", where {listing(idle)} no longer {verb} the mean"
            raise InputError(
                f"From the priors, the search found no curve that follows the data. It ended at {end}. "
                "Centre each prior near a plausible value, in the data's units."
            )


def has_normal_curve(model: Model) -> bool:
    return isinstance(model, CurveModel) and model.normal_rows
