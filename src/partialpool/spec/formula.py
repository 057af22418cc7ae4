"""A syntax tree to a response, fixed terms and varying terms, by the rules of R and lme4."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from partialpool.errors import InputError, plain, quoted
from partialpool.spec.functions import (
    RESPONSE_TERMS,
    SIZE_TERMS,
    Arithmetic,
    Category,
    category,
    polynomial,
)
from partialpool.spec.syntax import (
    Call,
    Chain,
    Name,
    Negative,
    Node,
    Number,
    children,
    has_bare_bar,
    parse,
    show,
    walk,
)

MAX_TERMS = 1_000
EXAMPLE = "'y ~ x + (1 | group)'"

Term: TypeAlias = tuple[Node, ...]  # a product of variables; () is the intercept


@dataclass(frozen=True)
class Varying:
    """Terms whose effects differ, with correlation, between the groups that `keys` name."""

    terms: tuple[Term, ...]
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    text: str
    response: Node
    size_kind: str | None  # one of SIZE_TERMS
    size: Node | None
    offset: Node | None
    fixed: tuple[Term, ...]
    varying: tuple[Varying, ...]
    categories: dict[str, Category]  # by column, those that are in factor()
    matches: dict[str, tuple[str, str]]  # a name such as arm == "b", with its column and label
    censored: Node | None = None
    weights: Node | None = None
    ordered: bool = False  # whether the response is in ordered()
    own: dict[str, tuple[Term, ...]] = field(default_factory=dict)  # of the family's parameters

    @property
    def terms(self) -> list[Term]:
        parts = [self.fixed, *(varying.terms for varying in self.varying), *self.own.values()]
        return [term for part in parts for term in part]

    @property
    def variables(self) -> list[Node]:
        return list(dict.fromkeys(variable for term in self.terms for variable in term))

    @property
    def uses_pi(self) -> bool:
        nodes = [self.response, self.size, self.offset, self.weights, *self.variables]
        return any(Number(math.pi) in walk(node) for node in nodes if node)

    @property
    def factors(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(varying.keys for varying in self.varying))


def factor_column(variable: Node) -> str | None:
    """The column x of `factor(x)`."""
    match variable:
        case Call("factor", (Name(column),)):
            return column
    return None


@dataclass
class _Expansion:
    """Expands one sum of terms, and gathers what stands beside them."""

    arithmetic: Arithmetic
    categories: dict[str, Category]
    intercept: bool = True
    order: dict[Node, int] = field(default_factory=dict)
    offsets: list[Node] = field(default_factory=list)
    bars: list[Chain] = field(default_factory=list)

    def terms(self, node: Node) -> tuple[Term, ...]:
        found = sorted(self.sum(node, [], "+"), key=len)
        return ((),) * self.intercept + tuple(found)

    def sum(self, node: Node, terms: list[Term], sign: str) -> list[Term]:
        match node:
            case Negative(operand):
                return self.sum(operand, terms, "-" if sign == "+" else "+")
            case Number(0 | 1):
                self.intercept = (node.value == 1) == (sign == "+")
            case Call("offset", (argument,)) if sign == "+":
                self.offsets.append(self.arithmetic(argument))
            case Chain() if node.operator in ("|", "||") and sign == "+":
                self.bars.append(node)
            case Chain() if node.operator in "+-" and sign == "+":
                inner: list[Term] = []
                for operator, operand in (("+", node.first), *node.rest):
                    inner = self.sum(operand, inner, operator)
                return self.union(terms, inner)
            case _ if sign == "+":
                return self.union(terms, self.product(node))
            case _:
                removed = self.inner().product(node)
                return [term for term in terms if term not in removed]
        return terms

    def product(self, node: Node) -> list[Term]:
        match node:
            case Call() if found := category(node):
                if (
                    self.categories.get(found.column, found).first not in ((), found.first)
                    and found.first
                ):
                    raise InputError(f"{quoted(found.column)} is given two orders. Keep one.")
                if found.first or found.column not in self.categories:
                    self.categories[found.column] = found
                return self.variable(Call("factor", (Name(found.column),)))
            case Call("poly"):
                return [self.variable(part)[0] for part in polynomial(node, self.arithmetic)]
            case Name("."):
                raise InputError(
                    "Name the columns in the formula: '.' does not stand for the rest."
                )
            case Name() | Call():
                return self.variable(self.arithmetic(node))
            case Chain(base, (("^", Number(power)),)) if power >= 1 and power.is_integer():
                terms = once = self.product(base)
                if len(once) == 1 and power > 1:
                    raise InputError(
                        f"In a formula, {quoted(show(node))} crosses a term with itself, which changes nothing. "
                        f"For a power, write I({plain(show(node))})."
                    )
                for _ in range(min(int(power), len(once)) - 1):
                    terms = self.cross(terms, once)
                return terms
            case Chain() if node.operator in "*/:":
                terms = self.product(node.first)
                for operator, operand in node.rest:
                    terms = self.combine(terms, operator, self.product(operand))
                return terms
            case Chain() if node.operator in "+-":
                inner = self.inner()
                terms = inner.sum(node, [], "+")
                self.intercept = inner.intercept
                if not inner.bars and not inner.offsets:
                    return terms
        raise InputError(
            f"{quoted(show(node))} can't stand there as a term. Put arithmetic inside I(), "
            "and add each (terms | group) and offset() to the rest with +."
        )

    def inner(self) -> "_Expansion":
        return _Expansion(self.arithmetic, self.categories, self.intercept, self.order)

    def variable(self, node: Node) -> list[Term]:
        self.order.setdefault(node, len(self.order))
        return [(node,)]

    def combine(self, left: list[Term], operator: str, right: list[Term]) -> list[Term]:
        if operator == "/":
            whole = tuple(variable for term in left for variable in term)
            return self.union(left, self.cross([whole], right))
        both = self.cross(left, right)
        return both if operator == ":" else self.union(self.union(left, right), both)

    def cross(self, left: list[Term], right: list[Term]) -> list[Term]:
        terms: list[Term] = []
        for a in left:
            products = [tuple(sorted({*a, *b}, key=self.order.__getitem__)) for b in right]
            terms = self.union(terms, products)
        return terms

    @staticmethod
    def union(left: list[Term], right: list[Term]) -> list[Term]:
        terms = list(dict.fromkeys([*left, *right]))
        if len(terms) > MAX_TERMS:
            raise InputError(f"The formula expands to more than the limit of {MAX_TERMS:,} terms.")
        return terms


def _varying(bar: Chain, outer: _Expansion) -> list[Varying]:
    effects, groups = (_Expansion(outer.arithmetic, outer.categories) for _ in range(2))
    terms = effects.terms(bar.first)
    factors = groups.terms(bar.rest[0][1])[1:]
    names = [[v.text if isinstance(v, Name) else factor_column(v) for v in f] for f in factors]
    stray = effects.bars + effects.offsets + groups.bars + groups.offsets
    if len(bar.rest) > 1 or stray or not terms or not names or any(None in keys for keys in names):
        raise InputError(
            f"({quoted(show(bar))[1:-1]}) is not a group term. Write effects before the bar and "
            "columns of labels after it, such as (1 | g), (x | g) or (1 | a/b)."
        )
    blocks = [(term,) for term in terms] if bar.operator == "||" else [terms]
    return [Varying(block, tuple(map(str, keys))) for keys in names for block in blocks]


def _response_terms(node: Node) -> tuple[Node, dict[str, Node]]:
    """The response, and the arguments of the terms after its bar."""
    found: list[tuple[str, Node]] = []
    if isinstance(node, Chain) and node.operator in ("|", "||"):
        (bar, after), *more = node.rest
        node = node.first
        if more:
            raise InputError(
                "The response has one bar, and + joins its terms: 'y | cens(c) + weights(w) ~ ...'."
            )
        added = isinstance(after, Chain) and all(sign == "+" for sign, _ in after.rest)
        for term in children(after) if added else [after]:
            match term:
                case Call(kind, (argument,), ()) if kind in RESPONSE_TERMS and bar == "|":
                    found.append(("exposure" if kind == "rate" else kind, argument))
                case _:
                    raise InputError(
                        "After its bar the response takes se(column), var(column), trials(column) or "
                        f"exposure(column), cens(column) and weights(column), joined by +; not {quoted(show(term))}."
                    )
    match node:
        case Call("cbind", (node, failures)):
            found.append(("trials", Chain(node, (("+", failures),))))
        case Call("Surv"):
            raise InputError("For Surv(time, failed), write 'time | cens(1 - failed) ~ ...'.")
    slots = ["size" if kind in SIZE_TERMS else kind for kind, _ in found]
    if twice := [
        kind for (kind, _), slot in zip(found, slots, strict=True) if slots.count(slot) > 1
    ]:
        raise InputError(
            f"The response takes only one of {' and '.join(f'{kind}()' for kind in twice)}."
        )
    return node, dict(found)


def _own_formulas(parts: Sequence[Node], right: _Expansion) -> dict[str, tuple[Term, ...]]:
    own: dict[str, tuple[Term, ...]] = {}
    for part in parts:
        expansion = _Expansion(right.arithmetic, right.categories)
        match part:
            case Chain(Name(name), (("~", terms),)) if name not in own:
                own[name] = expansion.terms(terms)
            case _:
                raise InputError(
                    "After a semicolon, give each of the family's own parameters at most one "
                    f"formula, as in '; sigma ~ diet'; not {quoted(show(part))}."
                )
        if expansion.bars or expansion.offsets or not own[name]:
            raise InputError(
                f"The formula of {quoted(name)} takes one or more fixed terms, and no group term or offset."
                + " For each group's own noise, use noise='per-group'." * (name == "sigma")
            )
    return own


def parse_formula(text: str) -> Formula:
    if not isinstance(text, str):
        raise InputError(f"The formula comes first, as text such as {EXAMPLE}; then the data.")
    tree, *others = parse(text) if "~" in text else [Name(text)]
    if not isinstance(tree, Chain) or tree.operator != "~" or len(tree.rest) != 1:
        raise InputError(f"A formula has one ~, as in {EXAMPLE}; got {quoted(text)}.")
    right = _Expansion(Arithmetic(), {})
    response, given = _response_terms(tree.first)
    ordered = isinstance(response, Call) and response.function == "ordered"
    if isinstance(response, Call) and ordered:
        response = replace(response, function="factor")
    if isinstance(response, Call) and (levels := category(response)):
        response, right.categories[levels.column] = Name(levels.column), levels
    response = right.arithmetic(response)
    given = {kind: right.arithmetic(argument) for kind, argument in given.items()}
    size_kind = next((kind for kind in given if kind in SIZE_TERMS), None)
    if isinstance(response, Number):
        raise InputError(f"The response must be a column, as in {EXAMPLE}.")
    if has_bare_bar(text):
        raise InputError(f"Put the group term in parentheses, as in {EXAMPLE}.")
    fixed = right.terms(tree.rest[0][1])
    # a:b and b:a are one factor.
    keys: dict[frozenset[str], tuple[str, ...]] = {}
    varying = tuple(
        Varying(v.terms, keys.setdefault(frozenset(v.keys), v.keys))
        for bar in right.bars
        for v in _varying(bar, right)
    )
    offset = right.offsets[0] if right.offsets else None
    if offset is not None and len(right.offsets) > 1:
        offset = Chain(offset, tuple(("+", more) for more in right.offsets[1:]))
    formula = Formula(
        text.strip(),
        response,
        size_kind,
        given.get(size_kind or ""),
        offset,
        fixed,
        varying,
        right.categories,
        right.arithmetic.matches,
        given.get("cens"),
        given.get("weights"),
        ordered,
        _own_formulas(others, right),
    )
    if response in formula.variables:
        raise InputError(f"The response {quoted(show(response))} is also a predictor. Remove one.")
    return formula
