"""The one route from a model to its posterior: each engine that suits it in turn, and last NUTS."""

import sys
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from partialpool.engines.base import Engine
from partialpool.engines.choose import choices, first_engine
from partialpool.errors import InputError, counted
from partialpool.inference.posterior import Integration, Posterior, Step
from partialpool.model.base import Model
from partialpool.numerics import costs

# An engine whose own error takes more than this share of a tolerance leaves too little for the integral.
_ROOM = 0.9
_DRAW_ERROR = 5.0  # in SDs, of a tail quantile from one independent draw


def posterior_of(model: Model) -> Posterior:
    if model.request.method == "nuts":
        return _sample(model, [Step("NUTS", "it was asked for")], reason="")
    if model.obstacle:
        return _sample(model, [Step("NUTS", model.obstacle)], model.obstacle)
    integrated = without_sampling(model)
    accuracy = integrated.accuracy
    if accuracy.met or not model.can_sample or accuracy.error < _error_of_nuts(model):
        return integrated
    reason = f"{integrated.engine.method or accuracy.method} did not reach the tolerance"
    return _sample(model, [*accuracy.route, Step("NUTS", reason)], reason, integrated)


def without_sampling(model: Model) -> Posterior:
    """A slower engine is tried where the last one's error is too large for what that one would cost."""
    tolerance, route = model.request.tolerance, list[Step]()
    pending: list[Integration] = []  # whose own error is known, but not yet their integral
    done: list[Posterior] = []
    error, later = 0.0, choices(model)
    while not done or not done[-1].accuracy.met:
        is_good = pending and error <= _ROOM * tolerance.usual
        choice = None if is_good else next(later, None)
        if choice and pending and error <= _ROOM * tolerance.limit and _is_slow(choice.engine):
            later, choice = chain([choice], later), None
        if choice:
            missed = f"the error so far is {error:.2g}, and " if route else ""
            route.append(Step(choice.name, missed + choice.reason))
            pending.append(Integration(choice.engine))
            error = pending[-1].tuning.error
            continue
        best = min(pending, key=lambda integration: integration.tuning.error, default=None)
        if not best or any(posterior.accuracy.error <= best.tuning.error for posterior in done):
            break
        pending.remove(best)
        done.append(best.finish())
        error = done[-1].accuracy.error
        route.append(Step(done[-1].accuracy.method, _over(done[-1])))
    return with_route(min(done, key=lambda posterior: posterior.accuracy.error), route)


def _over(posterior: Posterior) -> str:
    count = counted(posterior.accuracy.hyperparameters, "hyperparameter")
    return f"it suits the cost of {count}, and leaves an error of {posterior.accuracy.error:.2g}"


def _is_slow(engine: Engine) -> bool:
    points = costs.POINTS_BY_SQUARE * len(engine.space.axes) ** 2
    return points * (engine.effort.node + costs.FITTED_POINT) > costs.SECOND


def _error_of_nuts(model: Model) -> float:
    """Within its budget, which many rows use up."""
    gradients = costs.SAMPLING / (costs.GRADIENT * (len(model.data.y) + costs.GRADIENT_ROWS))
    return float(_DRAW_ERROR / (gradients / costs.GRADIENTS_PER_DRAW) ** 0.5)


def with_route(posterior: Posterior, route: list[Step]) -> Posterior:
    return replace(posterior, accuracy=replace(posterior.accuracy, route=tuple(route)))


def _sample(
    model: Model, route: list[Step], reason: str, integrated: Posterior | None = None
) -> Posterior:
    from partialpool.inference.nuts import sample_model  # compiled, so only when needed
    from partialpool.mcmc.samplers import INSTALL, has_nuts

    if reason and not has_nuts():
        if integrated:
            return integrated
        first_engine(model)  # which may have a better reason to refuse
        raise InputError(f"This model needs NUTS, because {reason}. Install it with: {INSTALL}.")
    if reason:
        print(f"partialpool: sampling by NUTS, because {reason}.", file=sys.stderr)
    if not integrated:
        return with_route(sample_model(model, reason), route)
    with suppress(InputError):  # NUTS may refuse a model for which there already is an answer
        sampled = sample_model(model, reason)
        if sampled.accuracy.met or sampled.accuracy.error <= integrated.accuracy.error / 2:
            return with_route(sampled, route)
    return with_route(integrated, [*route, Step(integrated.accuracy.method, "NUTS did no better")])
