"""A fit as ArviZ data. A term's own values are one variable, such as cycle|cell."""

from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from partialpool.analysis.trust.pointwise import draws_with_likelihood
from partialpool.data.user_rows import UserRows
from partialpool.errors import InputError
from partialpool.inference.draws import check_size, draw_matrix, draw_points
from partialpool.inference.result import Result
from partialpool.spec.syntax import show

_CHAINS = 4


def _safe(name: str) -> str:
    return name.replace("/", "\N{DIVISION SLASH}")  # xarray reads a slash as a path


def to_arviz(result: Result, count: int, seed: int, rows: UserRows | None) -> Any:
    """With `rows`, it has their log likelihoods too."""
    try:
        from arviz_base import from_dict
    except ImportError:
        raise InputError(
            "to_arviz needs the extra 'arviz'. Install it with: pip install \".[arviz]\" in the partialpool folder."
        ) from None

    engine = result.engine
    posterior = result.posterior
    groups = {}
    diverging = getattr(posterior.integral.density, "diverging", None)
    if diverging is None:
        check_size(count, len(engine.parameters) + sum(map(engine.groups, engine.group_values)))
        # The count is rounded up, so that the chains are of one length.
        points = draw_points(result, _CHAINS * -(-count // _CHAINS), seed)
    else:  # the chains as they ran
        points = posterior.integral.nodes.points
        groups["sample_stats"] = {"diverging": diverging}
    by_chain = _CHAINS, len(points) // _CHAINS, -1
    coords: dict[str, Any] = {}
    dims = {}
    if rows is None:
        values = draw_matrix(result, points, engine.group_values, seed)
    else:
        values, logs = draws_with_likelihood(result, points, rows, seed)
        # The group's variable and dimension must not take the names of the posterior's.
        taken = {"chain", "draw", "sample", *(f.name for f in engine.data.factors)}
        dimension = "row number" if "row" in taken else "row"
        response = _safe(show(result.request.formula.response))
        if response in (*taken, dimension, *(p.name for p in engine.parameters)):
            response += " response"
        groups["log_likelihood"] = {response: logs.reshape(by_chain)}
        coords[dimension] = rows.places + 1
        dims[response] = [dimension]
    values = values.T.reshape(by_chain)
    variables = {
        _safe(p.name): values[..., i] for i, p in enumerate(engine.parameters) if p.known is None
    }
    start = len(engine.parameters)
    for term in engine.group_values:
        factor = engine.data.factors[term.factor]
        name = _safe(f"{term.name}|{factor.name}")
        dimension = _safe(factor.name)
        if dimension in ("chain", "draw", "sample", *variables):
            dimension += " group"
        variables[name] = values[..., start : start + len(factor)]
        start += len(factor)
        coords[dimension] = factor.labels.to_list()
        dims[name] = [dimension]
    tree = from_dict({"posterior": variables, **groups}, coords=coords, dims=dims)
    if find_spec("arviz") and version("arviz").startswith("0."):  # all that Python 3.11 can get
        return import_module("arviz").InferenceData.from_datatree(tree)
    return tree
