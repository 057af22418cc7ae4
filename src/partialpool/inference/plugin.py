"""Plug-in methods: one node, at an estimate of the hyperparameters."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from partialpool.engines.base import Collapsed, Engine
from partialpool.engines.gaussian.james_stein import james_stein
from partialpool.errors import InputError, listing, plain
from partialpool.integrate.modes import Mode, climb
from partialpool.integrate.target import finite
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.request import Request
from partialpool.spec.priors import Priors

_STRETCHES = (1.0, 0.05, 8.0)  # of the guessed scales, for the starts of the search
_NEAR_ZERO = 0.05  # a scale's coordinate below which zero itself is tried
_STEP = 1e-3  # in standard errors, of the differences for the delta method


@dataclass(frozen=True)
class Estimate:
    theta: Floats  # (1, D)
    errors: Floats  # for each reported parameter: a coefficient's standard error, else NaN
    around: Floats  # theta, and then one standard error from it along each axis
    converged: bool = True


def only_known(request: Request) -> Request:
    """A plug-in fit keeps the known values and has no other use for priors."""
    known = {
        name: prior if prior and prior.known is not None else None
        for name, prior in request.priors.given.items()
    }
    return replace(request, priors=Priors(known))


def _objective(engine: Engine, points: Floats) -> Floats:
    return finite(lambda u: engine.log_likelihood(engine.space.decode_plugin(u)), points)


def _maximum(engine: Engine) -> Mode:
    """The best from a few starts, or from one where each point is costly."""
    if engine.noisy or engine.simulates:  # fine differences would see only the noise
        gain = 1e-4
        spacing = 0.15
    else:
        gain = 1e-10
        spacing = 0.01
    objective = partial(_objective, engine)
    cautious = engine.space.axes != "linear"
    modes: list[Mode] = []
    for stretch in _STRETCHES if engine.effort.node < costs.COSTLY else _STRETCHES[:1]:
        start = engine.space.start(stretch, plugin=True)
        if mode := climb(objective, start, cautious, gain=gain, spacing=spacing):
            modes.append(mode)
    if not modes:
        raise InputError(
            "The likelihood can't be computed for these data. Check for extreme values."
        )
    return max(modes, key=lambda mode: mode.value)


def _with_exact_zeros(engine: Engine, point: Floats) -> Floats:
    """A search only comes near a scale of zero. Zero itself is taken if it is as likely."""
    noise = 1e-3 if engine.noisy else 1e-9
    near_zero = (engine.space.axes != "linear") & (np.abs(point) < _NEAR_ZERO)
    for axis in np.flatnonzero(near_zero):
        trial = point.copy()
        trial[axis] = 0
        here, at_zero = _objective(engine, np.array([point, trial]))
        if at_zero >= here - noise - 1e-14 * abs(here):
            point = trial
    return point


def _standard_errors(engine: Engine, point: Floats, root: Floats) -> Floats:
    """Of the reported coefficients, by the delta method. `root` is one of the point's covariance."""
    points = np.vstack([point, point + _STEP * root.T])
    values = engine.report(engine.space.decode_plugin(points))
    with np.errstate(invalid="ignore"):
        errors = (1 / _STEP) * np.linalg.norm(values[:, 1:] - values[:, :1], axis=1)
    return np.where([p.group == "coef" for p in engine.reported], errors, np.nan)


def estimate(engine: Engine) -> Estimate:
    space = engine.space
    no_errors = np.full(len(engine.reported), np.nan)
    if engine.request.method == "james-stein":
        theta = james_stein(engine.model)
        return Estimate(theta, no_errors, around=theta)
    if engine.request.method == "reml" and (
        engine.data.merging != "squares" or any(p.group == "coef" for p in engine.reported)
    ):
        raise InputError(
            "reml is for normal or lognormal data without censoring, whose coefficients integrate out. Use method='ml'."
        )
    if not len(space.axes):
        theta = space.decode_plugin(np.zeros((1, 0)))
        return Estimate(theta, no_errors, around=theta)
    best = _maximum(engine)
    point = _with_exact_zeros(engine, best.point)
    errors = _standard_errors(engine, point, best.root)
    around = space.decode_plugin(np.vstack([point, point + best.root.T]))
    return Estimate(around[:1], errors, around, best.converged)


def plugin_notes(engine: Collapsed, theta: Floats) -> list[str]:
    method = engine.request.method
    notes = [
        f"{method} plugs in estimates as if they were known, so its intervals are too narrow, "
        "above all with few groups. The default method, bayes, allows for that."
    ]
    for parameter, value in zip(engine.reported, engine.report(theta)[:, 0], strict=True):
        name = plain(parameter.name)
        is_own = parameter.name in (p.name for p in engine.likelihood.own)
        is_spread = parameter.group not in ("coef", "cor", "rho") and not is_own
        if parameter.free and is_spread and value == 0:
            notes.append(
                f"{name} has collapsed to zero, so this fit treats the groups as identical, "
                "although the data allow them to differ."
            )
        if parameter.free and parameter.group == "cor" and abs(value) > 1 - 1e-6:
            notes.append(f"{name} has collapsed to {value:+.0f}: the fit is singular.")
    if unused := [key for key, prior in engine.request.priors.given.items() if prior is None]:
        notes.append(f"{method} uses no priors, so those on {listing(unused)} had no effect.")
    return notes
