"""The four steps of a fit, and the choice of method: reduce, collapse, integrate, mix."""

from typing import Any

from partialpool.data.reduce import reduce
from partialpool.data.reduced import Reduced
from partialpool.engines.base import Engine
from partialpool.engines.choose import build
from partialpool.errors import InputError
from partialpool.inference.plugin import only_known
from partialpool.inference.posterior import plug_in
from partialpool.inference.result import Result
from partialpool.inference.route import posterior_of
from partialpool.request import Request
from partialpool.spec.options import PLUG_INS


def fit_data(request: Request, data: Any) -> Result:
    return fit_reduced(request, reduce(request, data))


def fit_reduced(request: Request, data: Reduced) -> Result:
    """Mixing, the fourth step, waits until `Result` is asked for a table."""
    if request.method in PLUG_INS:
        engine = build(only_known(request), data)
        if engine.obstacle:
            raise InputError(
                f"{request.method} needs the groups integrated out, which can't be done when "
                f"{engine.obstacle}. Use the default method, which samples such models."
            )
        return Result(engine, plug_in(engine), request)
    posterior = posterior_of(build(request, data))
    assert isinstance(posterior.engine, Engine)
    return Result(posterior.engine, posterior, request)
