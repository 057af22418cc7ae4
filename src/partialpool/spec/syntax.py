"""Formula text to a syntax tree. The text is parsed, never evaluated."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeAlias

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
class Text:
    """In quotation marks."""

    text: str


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Node", ...]
    keywords: tuple[tuple[str, "Node"], ...] = ()
    part: int = 0  # which of the columns of poly() or s(), from 1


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


Node: TypeAlias = Name | Number | Text | Call | Chain | Negative

COMPARISONS = ("==", "!=", "<=", ">=", "<", ">")
# The binary operators, from the loosest to the tightest. Only a sign and ^ bind more tightly.
_LEVELS = (("~",), ("|", "||"), ("&",), COMPARISONS, ("+", "-"), ("*", "/"), (":",))
_WORD = r"""[^\s~|+\-*/:^(),`'"=<>!&%$@#;?\[\]{}\\]"""
_TOKEN = re.compile(
    rf"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!{_WORD}))
    |(?P<name>{_WORD}+|`[^`]+`)|(?P<text>"[^"]*"|'[^']*')
    |(?P<symbol>\|\||\*\*|[=!<>]=|[~|+\-*/:^(),=<>&;])|(?P<other>\S))""",
    re.VERBOSE,
)


class _Token(NamedTuple):
    kind: str  # the name of a group of _TOKEN, or "end"
    text: str
    end: int  # its place in the formula


class _Parser:
    """By recursive descent."""

    def __init__(self, text: str) -> None:
        self.tokens = [
            _Token(str(m.lastgroup), m[str(m.lastgroup)], m.end()) for m in _TOKEN.finditer(text)
        ]
        self.tokens.append(_Token("end", "", len(text)))
        self.position = 0
        self.depth = 0

    def fail(self, expected: str) -> NoReturn:
        kind, text, end = self.tokens[self.position]
        culprit = (
            "its end" if kind == "end" else f"{quoted(text)} at character {end - len(text) + 1}"
        )
        # A name with a space or a sign in it breaks off right after one of its words.
        before = self.tokens[self.position - 1].kind if self.position else ""
        hint = ""
        if before in ("name", "number") and kind in ("name", "number", "other") and text != "!":
            hint = " Put a name with spaces or symbols in backticks: `my column`."
        raise InputError(f"The formula has {culprit} where {expected} should be.{hint}")

    def accept(self, *symbols: str) -> str | None:
        kind, text, _ = self.tokens[self.position]
        if kind != "symbol" or text not in symbols:
            return None
        self.position += 1
        return text

    def chain(self, level: int = 0) -> Node:
        """Operands joined by the operators of this level or tighter ones. From level 1 on, without ~."""
        if level == len(_LEVELS):
            return self.signed()
        first = self.chain(level + 1)
        rest = []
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
        if kind not in ("number", "name", "text"):
            self.fail("a column or a number")
        self.position += 1
        if kind != "name":
            return Number(float(text)) if kind == "number" else Text(text[1:-1])
        if not self.accept("("):
            return Name(text.strip("`"))
        arguments: list[Node] = []
        keywords: list[tuple[str, Node]] = []
        while not (arguments or keywords) or self.accept(","):
            kind, name, _ = self.tokens[self.position]
            if kind == "name" and self.tokens[self.position + 1].text == "=":
                self.position += 2
                keywords.append((name, self.chain(1)))
            else:
                arguments.append(self.chain(1))
        return self.closed(Call(text, tuple(arguments), tuple(keywords)))

    def closed(self, node: Node) -> Node:
        if not self.accept(")"):
            self.fail("an operator or ')'")
        return node


def parse(text: str) -> list[Node]:
    """The parts between semicolons."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"The formula is longer than the limit of {MAX_LENGTH:,} characters.")
    parser = _Parser(text)
    nodes = [parser.chain()]
    while parser.accept(";") and parser.tokens[parser.position].kind != "end":
        nodes.append(parser.chain())
    if parser.tokens[parser.position].kind != "end":
        parser.fail("an operator")
    return nodes


def has_bare_bar(text: str) -> bool:
    """Whether a | after the ~ stands outside all parentheses."""
    depth = 0
    symbols = [m["symbol"] for m in _TOKEN.finditer(text)]
    for symbol in symbols[symbols.index("~") :]:
        depth += (symbol == "(") - (symbol == ")")
        if symbol in ("|", "||") and not depth:
            return True
    return False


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
    return list(dict.fromkeys(inner.text for inner in walk(node) if isinstance(inner, Name)))


def _precedence(node: Node) -> int:
    if isinstance(node, Negative):
        return _LEVELS.index(("+", "-"))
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
            return "pi" if node.value == math.pi else f"{node.value:.15g}"
        case Text():
            return f'"{node.text}"'
        case Call():
            inside = [*map(show, node.arguments), *(f"{k} = {show(v)}" for k, v in node.keywords)]
            return f"{node.function}({', '.join(inside)}){node.part or ''}"
        case Negative():
            return f"-{within(node.operand)}"
    return within(node.first) + "".join(
        (operator if operator in "^:/" else f" {operator} ") + within(operand)
        for operator, operand in node.rest
    )


def addends(node: Node) -> Sequence[Node]:
    """The parts of a + b + c; of anything else, itself."""
    added = isinstance(node, Chain) and all(sign == "+" for sign, _ in node.rest)
    return children(node) if added else (node,)
