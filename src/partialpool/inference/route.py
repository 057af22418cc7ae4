"""The one route from a model to its posterior: each engine that suits it in turn, and last NUTS."""

import math
import sys
from contextlib import suppress
from dataclasses import replace

from partialpool.engines.base import Engine
from partialpool.engines.choose import Choice, choices, first_engine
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
    """The usual tolerance is worth another quick engine, but only the limit is worth a slow one."""
    tolerance = model.request.tolerance
    attempts = _Attempts()
    for choice in choices(model):
        if attempts.started and _is_slow(choice.engine) and attempts.succeed(tolerance.limit):
            break
        attempts.start(choice)
        if attempts.succeed(tolerance.usual):
            break
    else:
        attempts.succeed(math.inf)
    best = min(attempts.finished, key=lambda posterior: posterior.accuracy.error)
    return with_route(best, attempts.route)


class _Attempts:
    """An engine's own error is known before its integral, which is the slow part and may be spared."""

    def __init__(self) -> None:
        self.route: list[Step] = []
        self.started: list[Integration] = []
        self.finished: list[Posterior] = []

    def start(self, choice: Choice) -> None:
        errors = [integration.engine_error for integration in self.started]
        errors += [posterior.accuracy.error for posterior in self.finished]
        so_far = f"the error so far is {min(errors):.2g}, and " if errors else ""
        self.route.append(Step(choice.name, so_far + choice.reason))
        self.started.append(Integration(choice.engine))

    def succeed(self, aim: float) -> bool:
        """Integrates with each engine whose own error is within the aim, until one meets the tolerance."""
        for integration in sorted(self.started, key=lambda started: started.engine_error):
            error = integration.engine_error
            if error > _ROOM * aim or any(done.accuracy.error <= error for done in self.finished):
                break
            self.started.remove(integration)
            self.finished.append(integration.finish())
            accuracy = self.finished[-1].accuracy
            count = counted(accuracy.hyperparameters, "hyperparameter")
            reason = f"it suits the cost of {count}, and leaves an error of {accuracy.error:.2g}"
            self.route.append(Step(accuracy.method, reason))
            if accuracy.met:
                return True
        return False


def _is_slow(engine: Engine) -> bool:
    points = costs.POINTS_BY_SQUARE * len(engine.space.axes) ** 2
    effort = engine.effort
    of_tables = costs.TABLES * effort.node if effort.costly_values else 0
    return points * (effort.node + costs.FITTED_POINT) + of_tables > costs.SECOND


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
