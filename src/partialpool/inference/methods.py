"""The four steps of a fit, and the choice of method: reduce, collapse, integrate, mix."""

from typing import Any

from partialpool.data.reduce.fitted_rows import reduce
from partialpool.data.reduced import Reduced
from partialpool.engines.choose import choices
from partialpool.errors import InputError
from partialpool.inference.plugin import only_known
from partialpool.inference.posterior import Posterior, Step, plug_in
from partialpool.inference.result import Result
from partialpool.inference.route import posterior_of, with_route
from partialpool.model.base import Model
from partialpool.model.build import build_model
from partialpool.request import Request
from partialpool.spec.options import PLUG_INS


def fit_data(request: Request, data: Any) -> Result:
    return fit_reduced(request, reduce(request, data))


def fit_reduced(request: Request, data: Reduced) -> Result:
    """Mixing, the fourth step, waits until `Result` is asked for a table."""
    if request.method in PLUG_INS:
        return Result.of(_estimated(build_model(only_known(request), data)), request)
    return Result.of(posterior_of(build_model(request, data)), request)


def _estimated(model: Model) -> Posterior:
    engine, name, reason = next(choices(model))
    if model.obstacle:
        raise InputError(
            f"{model.request.method} needs the groups integrated out, which can't be done when "
            f"{model.obstacle}. Use the default method, which samples such models."
        )
    posterior = plug_in(engine)
    route = [Step(name, reason)]
    if not posterior.accuracy.met and engine.simulates and engine.factored:
        route.append(Step("exact factoring", "iteration did not reach the tolerance"))
        posterior = plug_in(engine.factored)
    return with_route(posterior, [*route, Step(posterior.accuracy.method, "it was asked for")])
