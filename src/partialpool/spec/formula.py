"""Formula text to a response, and the terms of its mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from partialpool.errors import InputError, listing, quoted
from partialpool.spec.expansion import Expansion, Smooth, Term, Varying, along, varying_of
from partialpool.spec.functions import RESPONSE_TERMS, SIZE_TERMS, Arithmetic, Category, category
from partialpool.spec.nonlinear import Curve, is_nonlinear, parse_curve
from partialpool.spec.syntax import (
    Call,
    Chain,
    Name,
    Node,
    Number,
    addends,
    has_bare_bar,
    parse,
    show,
    walk,
)

EXAMPLE = "'y ~ x + (1 | group)'"


@dataclass(frozen=True)
class Process:
    """A term that is written kind(time | keys), such as rw(cycle | cell)."""

    kind: str  # one of PROCESSES
    time: Node
    keys: tuple[str, ...]

    @property
    def label(self) -> str:
        """As in the names of its parameters."""
        return f"{self.kind}|{':'.join(self.keys)}"


@dataclass(frozen=True)
class Formula:
    """A parsed formula: response | size + censored + weights ~ the mean; and any further formulas."""

    text: str
    response: Node
    size_kind: str | None  # one of SIZE_TERMS
    size: Node | None
    categories: dict[str, Category]  # by column, those that are in factor()
    matches: dict[str, tuple[str, str]]  # a name such as arm == "b", with its column and label
    censored: Node | None
    weights: Node | None
    ordered: bool  # whether the response is in ordered()
    survey: bool = False  # whether the weights are sampling weights, in any unit
    rate: bool = False  # whether the exposure was written as brms's rate()
    logical: frozenset[Node] = frozenset()  # the variables that are comparisons
    offset: Node | None = None
    fixed: tuple[Term, ...] = ()
    varying: tuple[Varying, ...] = ()
    own: dict[str, tuple[Term, ...]] = field(default_factory=dict)  # of the family's parameters
    smooths: tuple[Smooth, ...] = ()
    processes: tuple[Process, ...] = ()
    curve: Curve | None = None  # a nonlinear mean, which has the fixed terms

    @property
    def terms(self) -> list[Term]:
        """Of every part of the formula, with repeats."""
        sums = [self.fixed]
        if self.curve:
            sums += self.curve.parameters.values()
        sums += [varying.terms for varying in self.varying]
        sums += self.own.values()
        sums += [smooth.terms for smooth in self.smooths]
        return [term for terms in sums for term in terms]

    @property
    def inputs(self) -> tuple[Node, ...]:
        """What a nonlinear mean needs of each row; or else one for each process."""
        return (
            self.curve.inputs if self.curve else tuple(process.time for process in self.processes)
        )

    @property
    def variables(self) -> list[Node]:
        return list(dict.fromkeys(v for term in (self.inputs, *self.terms) for v in term))

    @property
    def uses_pi(self) -> bool:
        nodes = [self.response, self.size, self.offset, self.weights, *self.variables]
        if self.curve:
            nodes.append(self.curve.mean)
        return any(Number(math.pi) in walk(node) for node in nodes if node)

    def of_only(self, variables: Sequence[Node]) -> "Formula":
        """For reading these variables and nothing else."""
        fixed = tuple((variable,) for variable in variables)
        return Formula(
            text=self.text,
            response=self.response,
            size_kind=None,
            size=None,
            categories={},
            matches=self.matches,
            censored=None,
            weights=None,
            ordered=False,
            fixed=fixed,
        )

    def without_groups(self) -> "Formula":
        """For reading the same variables, but no grouping columns."""
        fixed = (*self.fixed, *((variable,) for variable in self.variables))
        return replace(self, fixed=fixed, varying=(), processes=())

    @property
    def factors(self) -> list[tuple[str, ...]]:
        """The columns that make up each grouping factor, such as ("a", "b") for a:b."""
        keys = [varying.keys for varying in self.varying]
        return list(dict.fromkeys(keys + [process.keys for process in self.processes]))


def _response_terms(node: Node) -> tuple[Node, dict[str, Node]]:
    """The response, and the arguments of the terms after its bar."""
    given: list[tuple[str, Node]] = []
    if isinstance(node, Chain) and node.operator in ("|", "||"):
        (bar, after), *more = node.rest
        node = node.first
        if more:
            raise InputError(
                "The response has one bar, and + joins its terms: 'y | cens(c) + weights(w) ~ ...'."
            )
        for term in addends(after):
            match term:
                case Call(kind, (argument,), ()) if kind in RESPONSE_TERMS and bar == "|":
                    given.append((kind, argument))
                case _:
                    raise InputError(
                        "After its bar the response takes se(column), var(column), trials(column) or "
                        "exposure(column), cens(column), and weights(column) or survey(column), "
                        f"joined by +; not {quoted(show(term))}."
                    )
    match node:
        case Call("cbind", (node, failures)):
            given.append(("trials", Chain(node, (("+", failures),))))
        case Call("Surv"):
            raise InputError("For Surv(time, failed), write 'time | cens(1 - failed) ~ ...'.")
    # Terms that fill the same field of the formula exclude each other.
    slot_of = dict.fromkeys(SIZE_TERMS, "size") | {"survey": "weights"}
    slots = [slot_of.get(kind, kind) for kind, _ in given]
    twice = [kind for (kind, _), slot in zip(given, slots, strict=True) if slots.count(slot) > 1]
    if twice:
        raise InputError(
            f"The response takes only one of {' and '.join(f'{kind}()' for kind in twice)}."
        )
    return node, dict(given)


def _own_formulas(parts: Sequence[Node], right: Expansion) -> dict[str, tuple[Term, ...]]:
    own: dict[str, tuple[Term, ...]] = {}
    for part in parts:
        expansion = Expansion(right.arithmetic, right.categories)
        match part:
            case Chain(Name(name), (("~", terms),)) if name not in own:
                own[name] = expansion.terms(terms)
            case _:
                raise InputError(
                    "After a semicolon, give each of the family's own parameters at most one "
                    f"formula, as in '; sigma ~ diet'; not {quoted(show(part))}."
                )
        if expansion.bars or expansion.has_extras or not own[name]:
            hint = " For each group's own noise, use noise='per-group'." if name == "sigma" else ""
            raise InputError(
                f"The formula of {quoted(name)} takes one or more fixed terms, and no group term, s() or offset."
                + hint
            )
    return own


def _with_lines(formula: Formula) -> Formula:
    """Adds each spline's straight line, centred unless the formula has its column as a term."""
    fixed = list(formula.fixed)
    used = {v for term in formula.terms for v in term}
    for smooth in formula.smooths:
        line = smooth.x if smooth.x in used else Call("center", (smooth.x,))
        for term in filter(None, [smooth.by, (line, *smooth.by)]):
            if set(term) not in map(set, fixed):
                fixed.append(term)
    names = [smooth.name for smooth in formula.smooths]
    if twice := {name for name in names if names.count(name) > 1}:
        raise InputError(f"The formula has {listing(twice)} twice. Remove one.")
    return replace(formula, fixed=tuple(sorted(fixed, key=len)))


def _linear(formula: Formula, mean: Node, others: Sequence[Node], right: Expansion) -> Formula:
    """Adds a linear mean, and the `others` after a semicolon. `right` gathers the mean's group terms."""
    fixed = right.terms(mean)
    # a:b and b:a are one factor, which keeps the order that it was first written in.
    keys: dict[frozenset[str], tuple[str, ...]] = {}
    varying = tuple(
        Varying(v.terms, keys.setdefault(frozenset(v.keys), v.keys))
        for bar in right.bars
        for v in varying_of(bar, right)
    )
    offset = right.offsets[0] if right.offsets else None
    if offset is not None and len(right.offsets) > 1:
        offset = Chain(offset, tuple(("+", more) for more in right.offsets[1:]))
    processes: dict[str, Process] = {}
    for call in right.processes:
        time, groups = along(call, right)
        process = Process(call.function, time, keys.setdefault(frozenset(groups), groups))
        if processes.setdefault(process.label, process) is not process:
            raise InputError(
                f"The formula has {call.function}() twice for {quoted(':'.join(groups))}. Remove one."
            )
    formula = replace(
        formula,
        offset=offset,
        fixed=fixed,
        varying=varying,
        processes=tuple(processes.values()),
        own=_own_formulas(others, right),
        smooths=tuple(right.smooths),
    )
    return _with_lines(formula)


def parse_formula(text: str) -> Formula:
    if not isinstance(text, str):
        raise InputError(f"The formula comes first, as text such as {EXAMPLE}; then the data.")
    tree, *others = parse(text) if "~" in text else [Name(text)]
    if not isinstance(tree, Chain) or tree.operator != "~" or len(tree.rest) != 1:
        raise InputError(f"A formula has one ~, as in {EXAMPLE}; got {quoted(text)}.")
    right = Expansion(Arithmetic(), {})
    response, given = _response_terms(tree.first)
    ordered = isinstance(response, Call) and response.function == "ordered"
    if isinstance(response, Call) and ordered:
        response = replace(response, function="factor")
    if isinstance(response, Call) and (levels := category(response)):
        response = Name(levels.column)
        right.categories[levels.column] = levels
    response = right.arithmetic(response)
    given = {kind: right.arithmetic(argument) for kind, argument in given.items()}
    size_kind = next((kind for kind in given if kind in SIZE_TERMS), None)
    if isinstance(response, Number):
        raise InputError(f"The response must be a column, as in {EXAMPLE}.")
    if has_bare_bar(text):
        raise InputError(f"Put the group term in parentheses, as in {EXAMPLE}.")
    formula = Formula(
        text=text.strip(),
        response=response,
        size_kind="exposure" if size_kind == "rate" else size_kind,
        size=given.get(size_kind or ""),
        categories=right.categories,
        matches=right.arithmetic.matches,
        censored=given.get("cens"),
        weights=given.get("weights") or given.get("survey"),
        ordered=ordered,
        survey="survey" in given,
        rate=size_kind == "rate",
    )
    _, mean = tree.rest[0]
    if is_nonlinear(mean, others):
        curve, varying = parse_curve(mean, others, right)
        formula = replace(formula, curve=curve, varying=varying)
    else:
        formula = _linear(formula, mean, others, right)
    if response in formula.variables:
        raise InputError(f"The response {quoted(show(response))} is also a predictor. Remove one.")
    return replace(formula, logical=frozenset(right.arithmetic.logical))
