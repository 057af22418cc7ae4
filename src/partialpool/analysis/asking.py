"""What the questions share: which term is meant, and draws that stay affordable."""

from collections.abc import Sequence

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.labels import find_labels
from partialpool.data.read.columns import series_of
from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.inference.draws import draw_points, joint_draws
from partialpool.inference.result import Result
from partialpool.inference.tables import SUMMARY
from partialpool.model.base import Ask, Model, Term
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats
from partialpool.spec.options import choice

_QUICK = 2e6  # draws times values
_TAIL_ERROR = 2.7  # in SDs, of an interval's end from one draw


def find_factor(model: Model, factor: str | None, default: int | None = None) -> int:
    names = [f.name for f in model.data.factors]
    if not names:
        raise InputError("This needs groups. Add a term such as (1 | group) to the formula.")
    if factor is None and len(names) > 1 and default is None:
        raise InputError(f"Say which groups are meant: factor= is one of {listing(names)}.")
    return (default or 0) if factor is None else names.index(choice("factor", factor, names))


def find_term(model: Model, term: str | None, factor: str | None) -> Term:
    having = {t.factor for t in model.terms if t.name == term}
    f = find_factor(model, factor, having.pop() if len(having) == 1 else None)
    terms = {t.name: t for t in model.terms if t.factor == f}
    if not terms:
        raise InputError(
            "These groups have only their paths, and no value of their own. Add (1 | group)."
        )
    term = f"{term}.{INTERCEPT}" if f"{term}.{INTERCEPT}" in terms else term
    if term is None and len(terms) > 1:
        raise InputError(f"Say which value is meant: term= is one of {listing(terms)}.")
    return terms[choice("term", term or next(iter(terms)), terms)]


def main_term(model: Model, factor: str | None) -> Term:
    """What a picture shows unless told: of the factor with most groups, the knee or the last coefficient."""
    terms = [term for term in model.terms if term.quantity != "sigma"]
    f = find_factor(model, factor, max(terms, key=model.groups).factor if terms else 0)
    own, curve = [term for term in terms if term.factor == f], model.request.formula.curve
    return (
        own[0 if curve and curve.knee else -1]
        if own
        else find_term(model, None, model.data.factors[f].name)
    )


def curve_factor(model: Model, factor: str | None) -> int:
    """Whose curves a picture shows unless told. Without groups there is one curve."""
    sizes = [len(own) for own in model.data.factors]
    return (
        find_factor(model, factor, sizes.index(max(sizes)) if sizes else None)
        if sizes or factor
        else 0
    )


def find_group(model: Model, factor: int, label: object) -> int:
    own = model.data.factors[factor]
    text, (group,) = find_labels(own.name, series_of(own.name, [label]), own.labels)
    if group < 0:
        raise InputError(
            f"{quoted(own.name)} has no group {quoted(text[0])}.{suggestion(text[0], own.labels.head(5000))} "
            f"Its groups are {listing(own.labels.head(12))}{' and more' * (len(own) > 12)}."
        )
    return int(group)


def enough_draws(model: Model, values: int) -> int:
    """For an interval's ends to meet the tolerance, or more where so few values make that quick."""
    return int(max(_QUICK / values, (_TAIL_ERROR / model.request.limit) ** 2))


def shared_points(result: Result, count: int) -> Floats:
    """Where the hyperparameters are costly they are also well known, so a few hundred are reused.

    Crossed factors pay for every draw, and so get fewer.
    """
    model = result.model
    distinct = (
        count
        if result.posterior.accuracy.draws or model.draw_nodes
        else min(count, max(400, int(costs.DRAWS / model.cost)))
    )
    points = draw_points(result, distinct, model.request.seed)
    return points if model.costly_asks else points[np.arange(count) * distinct // count]


def all_draws(result: Result, points: Floats, asks: Sequence[Ask]) -> list[Floats]:
    """(points, M) for each ask."""
    found: list[Floats] = [np.empty((len(points), len(ask.linear))) for ask in asks]
    for some, values in joint_draws(result, points, asks, result.model.request.seed):
        for out, own in zip(found, values, strict=True):
            out[some] = own
    return found


def summarise_draws(values: Floats, probabilities: Sequence[float]) -> Floats:
    """(2 + P, M)"""
    quantiles = np.quantile(values, probabilities, axis=0)
    return np.vstack([values.mean(axis=0), values.std(axis=0), quantiles])


def summary_columns(summary: Floats) -> dict[str, Floats]:
    return dict(zip(SUMMARY, summary[: len(SUMMARY)], strict=True))


def order_statistics(values: Floats, probabilities: Sequence[float]) -> Floats:
    """(P, M), from draws (M, n) that may be whole numbers or infinite."""
    places = np.ceil(np.multiply(probabilities, values.shape[1])).astype(int) - 1
    return np.sort(values)[:, places].T
