"""The four steps of a fit, and the choice of method: reduce, collapse, integrate, mix."""

from typing import Any

from partialpool.data.reduce import reduce
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError
from partialpool.inference.plugin import only_known
from partialpool.inference.posterior import Posterior, integrate_model, plug_in
from partialpool.inference.result import Result
from partialpool.models.base import Family
from partialpool.models.families import build
from partialpool.spec.request import NUTS_TOLERANCE, PLUG_INS, Request

_POOR_ESS = 0.3


def fit_data(request: Request, data: Any) -> Result:
    return fit_reduced(request, reduce(request, data))


def fit_reduced(request: Request, data: Reduced) -> Result:
    """Mixing, the fourth step, waits until `Result` is asked for a table."""
    if request.method in PLUG_INS:
        model = build(only_known(request), data)
        if model.obstacle:
            raise InputError(
                f"{request.method} needs the groups integrated out, which can't be done when "
                f"{model.obstacle}. Use the default method, which samples such models."
            )
        return Result(model, plug_in(model), request)
    model = build(request, data)
    if request.method == "nuts" or model.obstacle:
        return _sample(model, "" if request.method == "nuts" else model.obstacle, None)
    exact = integrate_model(model)
    accuracy = exact.accuracy
    if (
        not accuracy.met
        and accuracy.ess is not None
        and (accuracy.ess < _POOR_ESS or accuracy.error > NUTS_TOLERANCE)
    ):
        return _sample(model, "importance sampling did not reach the tolerance", exact)
    return Result(model, exact, request)


def _sample(model: Family, reason: str, fallback: Posterior | None) -> Result:
    from partialpool.inference.nuts import sample_model  # compiled, so only when needed
    from partialpool.inference.samplers import INSTALL, has_nuts

    if reason and not has_nuts():
        if fallback is not None:
            return Result(model, fallback, model.request)
        raise InputError(f"This model needs NUTS, because {reason}. Install it with: {INSTALL}.")
    sampled = Result(*sample_model(model, reason), model.request)
    if fallback is not None and sampled.posterior.accuracy.error > fallback.accuracy.error / 2:
        return Result(model, fallback, model.request)
    return sampled
