"""Which factor, term or group a user means."""

from partialpool.data.design import INTERCEPT
from partialpool.data.labels import find_labels
from partialpool.data.read.columns import series_of
from partialpool.engines.base import Collapsed
from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.model.values import GroupValue
from partialpool.spec.options import choice


def find_factor(engine: Collapsed, factor: str | None, default: int | None = None) -> int:
    names = [f.name for f in engine.data.factors]
    if not names:
        raise InputError("This needs groups. Add a term such as (1 | group) to the formula.")
    if factor is None and len(names) > 1 and default is None:
        raise InputError(f"Say which groups are meant: factor= is one of {listing(names)}.")
    return (default or 0) if factor is None else names.index(choice("factor", factor, names))


def find_term(engine: Collapsed, term: str | None, factor: str | None) -> GroupValue:
    having = {t.factor for t in engine.group_values if t.name == term}
    f = find_factor(engine, factor, having.pop() if len(having) == 1 else None)
    terms = {t.name: t for t in engine.group_values if t.factor == f}
    if not terms:
        raise InputError(
            "These groups have only their paths, and no value of their own. Add (1 | group)."
        )
    term = f"{term}.{INTERCEPT}" if f"{term}.{INTERCEPT}" in terms else term
    if term is None and len(terms) > 1:
        raise InputError(f"Say which value is meant: term= is one of {listing(terms)}.")
    return terms[choice("term", term or next(iter(terms)), terms)]


def main_term(engine: Collapsed, factor: str | None) -> GroupValue:
    """What a picture shows unless told: of the factor with most groups, the knee or the last coefficient."""
    terms = [term for term in engine.group_values if term.quantity != "sigma"]
    f = find_factor(engine, factor, max(terms, key=engine.groups).factor if terms else 0)
    of_factor = [term for term in terms if term.factor == f]
    curve = engine.request.formula.curve
    if not of_factor:
        return find_term(engine, None, engine.data.factors[f].name)
    return of_factor[0 if curve and curve.knee else -1]


def curve_factor(engine: Collapsed, factor: str | None) -> int:
    """Whose curves a picture shows unless told. Without groups there is one curve."""
    sizes = [len(f) for f in engine.data.factors]
    if not sizes and not factor:
        return 0
    return find_factor(engine, factor, sizes.index(max(sizes)) if sizes else None)


def find_group(engine: Collapsed, factor: int, label: object) -> int:
    grouping = engine.data.factors[factor]
    text, (group,) = find_labels(grouping.name, series_of(grouping.name, [label]), grouping.labels)
    if group < 0:
        more = " and more" if len(grouping) > 12 else ""
        raise InputError(
            f"{quoted(grouping.name)} has no group {quoted(text[0])}.{suggestion(text[0], grouping.labels.head(5000))} "
            f"Its groups are {listing(grouping.labels.head(12))}{more}."
        )
    return int(group)
