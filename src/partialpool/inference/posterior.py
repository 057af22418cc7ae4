"""A model's posterior as weighted nodes: integrated, or at a plug-in estimate."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from partialpool.engines.base import POINT_ERROR, Around, Collapsed, Engine
from partialpool.errors import InputError
from partialpool.inference.plugin import Estimate, estimate
from partialpool.inference.probes import Probes
from partialpool.inference.target import log_posterior, target_of
from partialpool.integrate.choose import at_point, integrate
from partialpool.integrate.modes import Mode, find_modes
from partialpool.integrate.normal import NormalDensity
from partialpool.integrate.target import (
    Function,
    Integral,
    Leeway,
    Nodes,
    Point,
    Target,
    largest_error,
)
from partialpool.numerics.arrays import Floats, triangular_root

THINNING_SHARE = 0.25  # of the tolerance, that is kept for thinning the nodes
_MOST_THINNING_SHARE = 0.4  # since that error is measured on only a few groups
QUANTILE_SHARE = 0.08  # of the finest tolerance, within which a quantile is found
MAX_RHAT = 1.01
_MARGIN = 0.96  # of the tolerance, so that the errors that are added later still fit within it


class Step(NamedTuple):
    """One thing that a fit tried."""

    name: str
    reason: str


@dataclass(frozen=True)
class Accuracy:
    """How the integral was done.

    `error` estimates the largest numerical error of a reported number, in posterior SDs; for NUTS it is
    a Monte Carlo standard error. `tolerance` is the finest aim that was met, and else the limit.
    """

    method: str
    hyperparameters: int
    evaluations: int
    error: float
    tolerance: float
    ess: float | None = None  # importance sampling: a share of its points; NUTS: the least bulk ESS
    draws: int | None = None  # this and the rest are for NUTS
    rhat: float | None = None
    divergences: int | None = None
    reason: str = ""  # why the default method handed over to NUTS
    route: tuple[Step, ...] = ()

    @property
    def met(self) -> bool:
        return self.error <= self.tolerance and (self.rhat or 1) <= MAX_RHAT


@dataclass(frozen=True)
class Posterior:
    engine: Collapsed
    integral: Integral
    table_nodes: Nodes  # few, and good for every group's own values
    accuracy: Accuracy
    theta: Function  # from the integral's points
    centre: Floats  # a central theta (1, D)
    plugin: Estimate | None = None
    coordinates: Function = np.asarray  # in the model's space, from the integral's points

    @cached_property
    def log_value(self) -> float:
        """The log of the integral. One exact node removes a simulating solver's offset; NaN if too large for that."""
        engine = self.engine
        value = float(self.integral.log_value)
        if not engine.simulates or math.isnan(value):
            return value
        if not (exact := engine.factored):
            return math.nan
        return value + float(
            (exact.log_likelihood(self.centre) - engine.log_likelihood(self.centre))[0]
        )

    @property
    def log_evidence(self) -> float | None:
        flat = any(p.flat for p in self.engine.parameters)
        return None if flat or math.isnan(self.log_value) else self.log_value


def plug_in(engine: Engine) -> Posterior:
    request = engine.request
    tolerance = engine.request.tolerance
    best = estimate(engine)
    simulated = 0.0
    if engine.simulates:
        simulated = engine.calibrate(best.around)
        best = estimate(engine)
    integral = at_point(f"plug-in ({request.method})", Point(best.theta[0]), np.nan)
    error = math.hypot(QUANTILE_SHARE * tolerance.finest if best.converged else np.inf, simulated)
    accuracy = Accuracy(integral.method, len(engine.space.axes), 1, error, tolerance.reached(error))
    return Posterior(engine, integral, integral.nodes, accuracy, np.asarray, best.theta, best)


def with_coefficient_errors(posterior: Posterior) -> Posterior:
    """A plug-in posterior in which the coefficients among theta have Wald's normal distribution."""
    assert posterior.plugin is not None
    space = posterior.engine.space
    (estimate, *others) = posterior.plugin.around
    is_coefficient = [all(p.group == "coef" for p in block.parameters) for block in space.blocks]
    moving = np.repeat(is_coefficient, [block.width for block in space.blocks]).astype(bool)
    if not moving.any():
        return posterior
    steps = np.array(others) - estimate
    root = np.zeros((moving.sum(), len(estimate)))
    root[:, moving] = triangular_root(steps[:, moving].T)
    density = NormalDensity(estimate, root)
    integral = replace(posterior.integral, nodes=density.cloud(), density=density)
    return replace(posterior, integral=integral)


def _modes(target: Target) -> list[Mode]:
    if (modes := find_modes(target)) or not target.dimension:
        return modes
    raise InputError(
        "The posterior can't be computed: the priors or known values are too far from the data. "
        "Check their units."
    )


class Integration:
    """It shares the tolerance among four errors, which are added in squares.

    1. The engine's own comes first, at the mode. The others get what that leaves.
    2. The outer rule's takes most of the rest.
    3. Thinning the nodes for the tables may use what the outer rule has not.
    4. The search for each quantile has a small, fixed share.
    """

    def __init__(self, engine: Collapsed) -> None:
        self.engine = engine
        self.probes = Probes.of_tables(engine.uncorrected())
        self.target = target_of(self.probes.engine, self.probes)
        self.modes = _modes(self.target)
        mode = self.modes[0] if self.modes else Mode(np.zeros(0), 0, np.zeros((0, 0)))
        self.tuning = engine.tune(Around(mode.point, mode.root, self.probes.differences))
        self.engine_error = largest_error(self.tuning.error)
        self.quantile_error = QUANTILE_SHARE * engine.request.tolerance.finest

    def finish(self) -> Posterior:
        engine = self.engine
        left = engine.request.tolerance.left_beside(self.engine_error).times(_MARGIN)
        aim = left.usual if engine.noisy else left.finest  # Sweeps always take more than a moment.
        integral = self._integrate(aim, Leeway(left.usual / aim, left.limit / aim))
        reached = left.limit if integral.worst > left.usual else max(aim, integral.worst)
        nodes, error = self._table_nodes(integral, min(reached, _MARGIN * left.limit))
        engine.close()
        return _posterior(engine, integral, nodes, math.hypot(error, self.engine_error))

    def _integrate(self, aim: float, leeway: Leeway) -> Integral:
        engine = self.engine
        target = replace(
            self.target,
            log_density=partial(log_posterior, engine.space, self.tuning.log_likelihood),
            cost=engine.effort.node,
            leeway=leeway,
        )
        # In a sum of squares, a share s for thinning takes about s² from the outer rule.
        for_tables = THINNING_SHARE**2 * aim + self.quantile_error
        integral = integrate(target, self.modes, aim, for_tables, engine.request.seed)
        if not engine.method:
            return integral
        if not self.modes:
            return replace(integral, method=engine.method)
        rule = integral.method if integral.ess else f"a {integral.method}"
        return replace(integral, method=f"{engine.method} and {rule}")

    def _table_nodes(self, integral: Integral, tolerance: float) -> tuple[Nodes, float]:
        """Few nodes, and the error of the integral with them."""
        engine = self.engine
        table_error = integral.node_error + self.quantile_error
        if engine.effort.points:
            table_error = math.hypot(table_error, POINT_ERROR / engine.effort.points**0.5)
        share_left = math.sqrt(max(0.99 - (table_error / tolerance) ** 2, 0))
        share = float(np.clip(share_left, THINNING_SHARE, _MOST_THINNING_SHARE))
        values = _table_size(engine)
        nodes, thinning_error = self.probes.thinned(integral.nodes, values, share * tolerance)
        table_error = math.hypot(table_error, thinning_error)
        return nodes.with_weight(), largest_error(integral.error, table_error)


def _table_size(engine: Collapsed) -> int:
    """The work of the groups' table at one node, counted in values."""
    return sum(map(engine.groups, engine.group_values)) + engine.effort.node_values


def integrate_engine(engine: Collapsed) -> Posterior:
    return Integration(engine).finish()


def _posterior(engine: Collapsed, integral: Integral, nodes: Nodes, error: float) -> Posterior:
    theta = engine.space.values
    reached = engine.request.tolerance.reached(error)
    d = len(engine.space.axes)
    count = integral.evaluations
    accuracy = Accuracy(integral.method, d, count, float(error), reached, integral.ess)
    centre = theta((integral.nodes.weights @ integral.nodes.points)[None])
    return Posterior(engine, integral, nodes, accuracy, theta, centre)


def for_means(engine: Collapsed, *, at_mode: bool) -> Posterior:
    """Nodes that serve for means alone, and so need no judging by any group. No error is estimated.

    The one node `at_mode` will do where the data all but fix the hyperparameters.
    """
    plain = engine.uncorrected()
    target = target_of(plain, Probes(plain, engine.space.values, [], [], []))
    modes = _modes(target)
    if at_mode or not modes:
        integral = at_point("mode", Point(modes[0].point if modes else np.zeros(0)), math.nan)
        return _posterior(plain if at_mode else engine, integral, integral.nodes, math.inf)
    tolerance = engine.request.tolerance
    aim = tolerance.usual if engine.noisy else tolerance.finest
    integral = integrate(target, modes, aim, spare=0, seed=engine.request.seed)
    probes = Probes.of_tables(plain)
    nodes, _ = probes.thinned(integral.nodes, _table_size(engine), THINNING_SHARE * aim)
    return _posterior(engine, integral, nodes.with_weight(), math.inf)
