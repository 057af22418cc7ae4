"""A syntax tree to a response, fixed terms and varying terms, by the rules of R and lme4."""

from dataclasses import dataclass, field
from typing import TypeAlias

from partialpool.errors import InputError, listing, plain, quoted, suggestion
from partialpool.spec.syntax import Call, Chain, Name, Negative, Node, Number, parse, show, walk

MAX_TERMS = 1_000
FUNCTIONS = ("I", "log", "log1p", "exp", "sqrt", "center", "scale")
RESPONSE_TERMS = ("se", "var", "trials", "exposure")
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
    size_kind: str | None  # one of RESPONSE_TERMS
    size: Node | None
    offset: Node | None
    fixed: tuple[Term, ...]
    varying: tuple[Varying, ...]

    @property
    def variables(self) -> list[Node]:
        terms = [*self.fixed, *(term for varying in self.varying for term in varying.terms)]
        return list(dict.fromkeys(variable for term in terms for variable in term))

    @property
    def factors(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(varying.keys for varying in self.varying))


def factor_column(variable: Node) -> str | None:
    """The column x of `factor(x)`."""
    match variable:
        case Call("factor", (Name(column),)):
            return column
    return None


def _arithmetic(node: Node) -> Node:
    for part in walk(node):
        if isinstance(part, Chain) and part.operator not in "+-*/^":
            raise InputError(f"{quoted(show(part))} is not arithmetic: use + - * / and ^ there.")
        if isinstance(part, Call) and part.function not in FUNCTIONS:
            if part.function in RESPONSE_TERMS:
                raise InputError(
                    f"{part.function}() belongs before the ~: 'y | {show(part)} ~ ...'."
                )
            raise InputError(
                f"The function {quoted(part.function)} can't be used there."
                f"{suggestion(part.function, FUNCTIONS)} A term may use {listing(FUNCTIONS)}; "
                "factor(column) and offset(...) stand on their own."
            )
        if isinstance(part, Call) and len(part.arguments) != 1:
            raise InputError(f"{part.function}() takes one argument, in {quoted(show(part))}.")
    if not any(isinstance(part, Name) for part in walk(node)) and not isinstance(node, Number):
        raise InputError(f"{quoted(show(node))} names no column. Write a plain number instead.")
    return node


@dataclass
class _Expansion:
    """Expands one sum of terms, and gathers what stands beside them."""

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
                self.offsets.append(_arithmetic(argument))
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
                removed = self.product(node)
                return [term for term in terms if term not in removed]
        return terms

    def product(self, node: Node) -> list[Term]:
        match node:
            case Call("factor" | "C", (Name() as column,)):
                return self.variable(Call("factor", (column,)))
            case Name("."):
                raise InputError(
                    "Name the columns in the formula: '.' does not stand for the rest."
                )
            case Name() | Call():
                return self.variable(_arithmetic(node))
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
                inner = _Expansion(order=self.order)
                terms = inner.sum(node, [], "+")
                if not inner.bars and not inner.offsets:
                    return terms
        raise InputError(
            f"{quoted(show(node))} can't stand there as a term. Put arithmetic inside I(), "
            "and add each (terms | group) and offset() to the rest with +."
        )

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


def _varying(bar: Chain) -> list[Varying]:
    effects, groups = _Expansion(), _Expansion()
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


def _response(node: Node) -> tuple[Node, str | None, Node | None]:
    match node:
        case Call("cbind", (successes, failures)):
            trials = Chain(successes, (("+", failures),))
            return _arithmetic(successes), "trials", _arithmetic(trials)
        case Chain(response, (("|", Call(kind, (size,))),)) if kind in RESPONSE_TERMS:
            return _arithmetic(response), kind, _arithmetic(size)
        case Chain() if node.operator in ("|", "||"):
            raise InputError(
                "The response takes one of se(column), var(column), trials(column) and "
                f"exposure(column) after its bar, not {quoted(show(node.rest[-1][1]))}."
            )
    return _arithmetic(node), None, None


def parse_formula(text: str) -> Formula:
    if not isinstance(text, str):
        raise InputError(f"The formula comes first, as text such as {EXAMPLE}; then the data.")
    tree = parse(text) if "~" in text else None
    if not isinstance(tree, Chain) or tree.operator != "~" or len(tree.rest) != 1:
        raise InputError(f"A formula has one ~, as in {EXAMPLE}; got {quoted(text)}.")
    response, size_kind, size = _response(tree.first)
    if isinstance(response, Number):
        raise InputError(f"The response must be a column, as in {EXAMPLE}.")
    right = _Expansion()
    fixed = right.terms(tree.rest[0][1])
    if any(bar is tree.rest[0][1] for bar in right.bars) and "(" not in text.split("~")[-1]:
        raise InputError(f"Put the group term in parentheses, as in {EXAMPLE}.")
    # a:b and b:a are one factor.
    keys: dict[frozenset[str], tuple[str, ...]] = {}
    varying = tuple(
        Varying(v.terms, keys.setdefault(frozenset(v.keys), v.keys))
        for bar in right.bars
        for v in _varying(bar)
    )
    offset = right.offsets[0] if right.offsets else None
    if offset is not None and len(right.offsets) > 1:
        offset = Chain(offset, tuple(("+", more) for more in right.offsets[1:]))
    formula = Formula(text.strip(), response, size_kind, size, offset, fixed, varying)
    if response in formula.variables:
        raise InputError(f"The response {quoted(show(response))} is also a predictor. Remove one.")
    return formula
