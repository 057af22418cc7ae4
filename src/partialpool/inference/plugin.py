"""Plug-in methods: one node, at an estimate of the hyperparameters."""

from dataclasses import dataclass, replace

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

_GAIN = 1e-10


@dataclass(frozen=True)
class Estimate:
    theta: Floats  # (1, D)
    errors: Floats  # for each reported parameter: a coefficient's standard error, else NaN
    around: Floats  # theta, and then one standard error from it along each axis
    converged: bool = True


def only_known(request: Request) -> Request:
    """A plug-in fit keeps the known values and has no other use for priors."""
    given = request.priors.given
    return replace(
        request,
        priors=Priors({k: p if p and p.known is not None else None for k, p in given.items()}),
    )


def estimate(engine: Engine) -> Estimate:
    space, unknown = engine.space, np.full(len(engine.reported), np.nan)
    if engine.request.method == "james-stein":
        return Estimate(theta := james_stein(engine.model), unknown, theta)
    if engine.request.method == "reml" and (
        engine.data.merging != "squares" or any(p.group == "coef" for p in engine.reported)
    ):
        raise InputError(
            "reml is for normal or lognormal data without censoring, whose coefficients integrate out. Use method='ml'."
        )
    if not len(space.axes):
        return Estimate(theta := space.decode_plugin(np.zeros((1, 0))), unknown, theta)

    def objective(points: Floats) -> Floats:
        return finite(lambda u: engine.log_likelihood(space.decode_plugin(u)), points)

    modes: list[Mode] = []
    cautious = space.axes != "linear"
    for stretch in (1.0, 0.05, 8.0) if engine.effort.node < costs.COSTLY else (1.0,):
        found = climb(
            objective,
            space.start(stretch, plugin=True),
            cautious,
            *((1e-4, 0.15) if engine.noisy or engine.simulates else (_GAIN, 0.01)),
        )
        modes += [found] if found else []
    if not modes:
        raise InputError(
            "The likelihood can't be computed for these data. Check for extreme values."
        )
    best = max(modes, key=lambda mode: mode.value)
    point = best.point.copy()
    for axis in np.flatnonzero(cautious & (np.abs(point) < 0.05)):  # a zero should be exact
        trial = np.where(np.arange(len(point)) == axis, 0, point)
        here, there = objective(np.array([point, trial]))
        point = (
            trial if there >= here - (1e-3 if engine.noisy else 1e-9) - 1e-14 * abs(here) else point
        )
    values = engine.report(space.decode_plugin(np.vstack([point, point + 1e-3 * best.root.T])))
    with np.errstate(invalid="ignore"):
        errors = 1e3 * np.linalg.norm(values[:, 1:] - values[:, :1], axis=1)
    errors = np.where([p.group == "coef" for p in engine.reported], errors, np.nan)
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
        own = parameter.name in (p.name for p in engine.likelihood.own)
        if (
            parameter.free
            and parameter.group not in ("coef", "cor", "rho")
            and not own
            and value == 0
        ):
            notes.append(
                f"{name} has collapsed to zero, so this fit treats the groups as identical, "
                "although the data allow them to differ."
            )
        if parameter.free and parameter.group == "cor" and abs(value) > 1 - 1e-6:
            notes.append(f"{name} has collapsed to {value:+.0f}: the fit is singular.")
    if unused := [key for key, prior in engine.request.priors.given.items() if prior is None]:
        notes.append(f"{method} uses no priors, so those on {listing(unused)} had no effect.")
    return notes
