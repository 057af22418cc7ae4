"""A sum of terms to its products of variables, by the rules of R and lme4."""

from dataclasses import dataclass, field
from typing import TypeAlias

from partialpool.errors import InputError, plain, quoted
from partialpool.spec.functions import Arithmetic, Category, category, polynomial, spline
from partialpool.spec.syntax import Call, Chain, Name, Negative, Node, Number, show

MAX_TERMS = 1_000
PROCESSES = ("rw", "ar1")  # each has a file of its name in terms/

Term: TypeAlias = tuple[Node, ...]  # a product of variables; () is the intercept


@dataclass(frozen=True)
class Varying:
    """Terms whose effects differ, with correlation, between the groups that `keys` name."""

    terms: tuple[Term, ...]
    keys: tuple[str, ...]
    owners: tuple[str, ...] = ()  # in a nonlinear mean: each term's parameter


@dataclass(frozen=True)
class Smooth:
    """A penalised spline: a straight line in `x` plus the penalised `terms`, each multiplied by `by`."""

    name: str
    x: Node
    by: Term
    terms: tuple[Term, ...]


def factor_column(variable: Node) -> str | None:
    """The column x of `factor(x)`."""
    match variable:
        case Call("factor", (Name(column),)):
            return column
    return None


@dataclass
class Expansion:
    """Expands one sum of terms, and gathers what stands beside them."""

    arithmetic: Arithmetic
    categories: dict[str, Category]
    intercept: bool = True
    # Variables by their first mention. Products are sorted so, which makes a:b and b:a one term.
    order: dict[Node, int] = field(default_factory=dict)
    offsets: list[Node] = field(default_factory=list)
    bars: list[Chain] = field(default_factory=list)  # group terms, such as (x | g)
    smooths: list[Smooth] = field(default_factory=list)
    processes: list[Call] = field(default_factory=list)

    @property
    def has_extras(self) -> bool:
        return bool(self.offsets or self.smooths or self.processes)

    def terms(self, node: Node) -> tuple[Term, ...]:
        """The intercept, if there is one; then main effects, products of two, and so on."""
        terms = tuple(sorted(self.sum(node, [], "+"), key=len))
        return ((), *terms) if self.intercept else terms

    def sum(self, node: Node, terms: list[Term], sign: str) -> list[Term]:
        """`terms`, with those of the node added or removed, as the `sign` says."""
        match node:
            case Negative(operand):
                return self.sum(operand, terms, "-" if sign == "+" else "+")
            case Number(0 | 1):
                self.intercept = (node.value == 1) == (sign == "+")
            case Call("offset", (argument,)) if sign == "+":
                self.offsets.append(self.arithmetic(argument))
            case Call("s") if sign == "+":
                self.smooths.append(self.smooth(node))
            case Call(function) if function in PROCESSES and sign == "+":
                self.processes.append(node)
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
        """The terms that one addend stands for: a * b gives a, b and a:b."""
        match node:
            case Call() if stated := category(node):
                earlier = self.categories.get(stated.column)
                if earlier and earlier.first and stated.first and earlier.first != stated.first:
                    raise InputError(f"{quoted(stated.column)} is given two orders. Keep one.")
                if stated.first or not earlier:
                    self.categories[stated.column] = stated
                return self.variable(Call("factor", (Name(stated.column),)))
            case Call("poly"):
                return [self.variable(column)[0] for column in polynomial(node, self.arithmetic)]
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
                if not inner.bars and not inner.has_extras:
                    return terms
        raise InputError(
            f"{quoted(show(node))} can't stand there as a term. Put arithmetic inside I(), "
            "and add each (terms | group) and offset() to the rest with +."
        )

    def smooth(self, call: Call) -> Smooth:
        x, by, penalised = spline(call, self.arithmetic)
        within = self.inner().product(by) if by else [()]
        if len(within) != 1:
            raise InputError(f"In {quoted(show(call))}, by= takes one column.")
        self.arithmetic.logical.difference_update(within[0])  # by= multiplies the curve
        name = show(Call("s", (x,), (("by", by),) if by else ()))
        return Smooth(name, x, within[0], tuple((column, *within[0]) for column in penalised))

    def inner(self) -> "Expansion":
        return Expansion(self.arithmetic, self.categories, self.intercept, self.order)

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


def varying_of(bar: Chain, outer: Expansion) -> list[Varying]:
    """The blocks of (terms | groups): one for each factor, or with || one for each factor and term."""
    effects = Expansion(outer.arithmetic, outer.categories)
    groups = Expansion(outer.arithmetic, outer.categories)
    terms = effects.terms(bar.first)
    factors = [term for term in groups.terms(bar.rest[0][1]) if term]  # the intercept is empty
    names = [[v.text if isinstance(v, Name) else factor_column(v) for v in f] for f in factors]
    stray = effects.bars or groups.bars or effects.has_extras or groups.has_extras
    if len(bar.rest) > 1 or stray or not terms or not names or any(None in keys for keys in names):
        raise InputError(
            f"({quoted(show(bar))[1:-1]}) is not a group term. Write effects before the bar and "
            "columns of labels after it, such as (1 | g), (x | g) or (1 | a/b)."
        )
    blocks = [(term,) for term in terms] if bar.operator == "||" else [terms]
    return [Varying(block, tuple(map(str, keys))) for keys in names for block in blocks]


def along(call: Call, outer: Expansion) -> tuple[Node, tuple[str, ...]]:
    """The time and the groups' keys, of rw(t | g) and the like."""
    match call:
        case Call(_, (Chain(time, (("|", groups),)),), ()):
            factors = varying_of(Chain(Number(1), (("|", groups),)), outer)
            if len(factors) == 1 and not isinstance(time := outer.arithmetic(time), Number):
                return time, factors[0].keys
    raise InputError(
        f"{call.function}() takes a time and its groups, as in {call.function}(cycle | cell); not "
        f"{quoted(show(call))}. For a curve that all rows share, use s(cycle)."
    )
