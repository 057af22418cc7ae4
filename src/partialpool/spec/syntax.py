"""Formula text to a syntax tree. The text is parsed, never evaluated."""

import re
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from partialpool.errors import InputError, quoted

MAX_LENGTH = 10_000
MAX_DEPTH = 40


@dataclass(frozen=True)
class Name:
    text: str


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Node", ...]


@dataclass(frozen=True)
class Chain:
    """Operands joined left to right by operators of one precedence. Flat, so sums can be long."""

    first: "Node"
    rest: tuple[tuple[str, "Node"], ...]

    @property
    def operator(self) -> str:
        return self.rest[0][0]


@dataclass(frozen=True)
class Negative:
    operand: "Node"


Node: TypeAlias = Name | Number | Call | Chain | Negative

_LEVELS = (("~",), ("|", "||"), ("+", "-"), ("*", "/"), (":",))
_WORD = r"""[^\s~|+\-*/:^(),`'"=<>!&%$@#;?\[\]{}\\]"""
_TOKEN = re.compile(
    rf"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!{_WORD}))
    |(?P<name>{_WORD}+|`[^`]+`)|(?P<symbol>\|\||\*\*|[~|+\-*/:^(),])|(?P<other>\S))""",
    re.VERBOSE,
)


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = [
            (str(m.lastgroup), m[str(m.lastgroup)], m.end()) for m in _TOKEN.finditer(text)
        ]
        self.tokens.append(("end", "", len(text)))
        self.position = 0
        self.depth = 0

    def fail(self, expected: str) -> NoReturn:
        kind, text, end = self.tokens[self.position]
        found = "its end" if kind == "end" else f"{quoted(text)} at character {end - len(text) + 1}"
        hint = " Put a name with spaces or symbols in backticks: `my column`." * (kind != "end")
        raise InputError(f"The formula has {found} where {expected} should be.{hint}")

    def accept(self, *symbols: str) -> str | None:
        kind, text, _ = self.tokens[self.position]
        if kind != "symbol" or text not in symbols:
            return None
        self.position += 1
        return text

    def chain(self, level: int = 0) -> Node:
        if level == len(_LEVELS):
            return self.signed()
        first, rest = self.chain(level + 1), []
        while operator := self.accept(*_LEVELS[level]):
            rest.append((operator, self.chain(level + 1)))
        return Chain(first, tuple(rest)) if rest else first

    def signed(self) -> Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise InputError(f"The formula nests more than {MAX_DEPTH} levels deep. Simplify it.")
        if sign := self.accept("-", "+"):
            node = Negative(self.signed()) if sign == "-" else self.signed()
        else:
            node = self.operand()
            if self.accept("^", "**"):
                node = Chain(node, (("^", self.signed()),))
        self.depth -= 1
        return node

    def operand(self) -> Node:
        if self.accept("("):
            return self.closed(self.chain(1))
        kind, text, _ = self.tokens[self.position]
        if kind not in ("number", "name"):
            self.fail("a column or a number")
        self.position += 1
        if kind == "number":
            return Number(float(text))
        if not self.accept("("):
            return Name(text.strip("`"))
        arguments = [self.chain(2)]
        while self.accept(","):
            arguments.append(self.chain(2))
        return self.closed(Call(text, tuple(arguments)))

    def closed(self, node: Node) -> Node:
        if not self.accept(")"):
            self.fail("an operator or ')'")
        return node


def parse(text: str) -> Node:
    if len(text) > MAX_LENGTH:
        raise InputError(f"The formula is longer than the limit of {MAX_LENGTH:,} characters.")
    parser = _Parser(text)
    node = parser.chain()
    if parser.tokens[parser.position][0] != "end":
        parser.fail("an operator")
    return node


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Call():
            return node.arguments
        case Chain():
            return (node.first, *(operand for _, operand in node.rest))
        case Negative():
            return (node.operand,)
    return ()


def walk(node: Node) -> list[Node]:
    """The node and all below it, inner ones first."""
    return [*(below for child in children(node) for below in walk(child)), node]


def columns_of(node: Node) -> list[str]:
    return list(dict.fromkeys(part.text for part in walk(node) if isinstance(part, Name)))


def _precedence(node: Node) -> int:
    if isinstance(node, Negative):
        return 2
    if isinstance(node, Chain):
        return next((i for i, level in enumerate(_LEVELS) if node.operator in level), len(_LEVELS))
    return len(_LEVELS) + 1


def show(node: Node) -> str:
    """The text of a node, as it appears in parameter names."""

    def within(operand: Node) -> str:
        return f"({show(operand)})" if _precedence(operand) <= _precedence(node) else show(operand)

    match node:
        case Name():
            return node.text
        case Number():
            return f"{node.value:.15g}"
        case Call():
            return f"{node.function}({', '.join(map(show, node.arguments))})"
        case Negative():
            return f"-{within(node.operand)}"
    return within(node.first) + "".join(
        (operator if operator in "^:/" else f" {operator} ") + within(operand)
        for operator, operand in node.rest
    )
