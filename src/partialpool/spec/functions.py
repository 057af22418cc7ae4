"""The functions that a formula may call, and their arguments."""

import math
from dataclasses import dataclass, field, replace

from partialpool.errors import InputError, listing, plain, quoted, suggestion
from partialpool.spec.syntax import (
    COMPARISONS,
    Call,
    Chain,
    Name,
    Negative,
    Node,
    Number,
    Text,
    columns_of,
    show,
)

SIZE_TERMS = ("se", "var", "trials", "exposure", "rate")
RESPONSE_TERMS = (*SIZE_TERMS, "cens", "weights", "survey")
MAX_DEGREE = 10
USUAL_KNOTS, MAX_KNOTS = 10, 50
_OF_ONE = (
    "I",
    "log",
    "log10",
    "log2",
    "log1p",
    "exp",
    "sqrt",
    "abs",
    "sin",
    "cos",
    "inv_logit",
    "softplus",
    "center",
    "scale",
)
FUNCTIONS = (*_OF_ONE, "pmin", "pmax")
_CATEGORIES = ("factor", "as.factor", "C", "relevel")
# Not typos, so no near name is offered for them.
_OF_R = {
    "tan",
    "sign",
    "min",
    "max",
    "sum",
    "mean",
    "logit",
    "expm1",
    "cosh",
    "sinh",
    "asin",
    "acos",
    "lag",
    "cut",
    "ns",
    "bs",
    "ifelse",
    "round",
    "floor",
    "ordered",
}


def _bound(call: Call, *names: str) -> dict[str, Node]:
    """The arguments by name, matched as in R."""
    given = dict(call.keywords)
    free = [name for name in names if name not in given]
    if (
        len(call.arguments) > len(free)
        or set(given) - set(names)
        or len(given) < len(call.keywords)
    ):
        raise InputError(f"{call.function}() takes {listing(names)}, not {quoted(show(call))}.")
    given |= zip(free, call.arguments, strict=False)
    if names[0] not in given:
        raise InputError(f"{quoted(show(call))} names no column.")
    return given


def _flag(given: dict[str, Node], name: str, usual: bool) -> bool:
    word = show(given[name]).upper() if name in given else "FT"[usual]
    if word not in ("T", "TRUE", "F", "FALSE"):
        raise InputError(f"{name}= takes TRUE or FALSE, not {quoted(show(given[name]))}.")
    return word[0] == "T"


def _label(node: Node) -> str:
    if isinstance(node, Text | Number | Negative) or show(node) in ("TRUE", "FALSE"):
        return node.text if isinstance(node, Text) else show(node)
    raise InputError(f'Put the level in quotation marks: "{plain(show(node))}".')


@dataclass(frozen=True)
class Category:
    column: str
    first: tuple[str, ...] = ()  # the levels that lead, in order
    complete: bool = False  # whether there may be no others


def category(call: Call) -> Category | None:
    """Of factor(x, levels = c("a", "b")), relevel(x, ref = "b") and the like."""
    if call.function not in _CATEGORIES:
        return None
    given = _bound(call, "x", *(["ref"] if call.function == "relevel" else ["levels", "ref"]))
    inner = given["x"]
    found = (
        Category(inner.text)
        if isinstance(inner, Name)
        else isinstance(inner, Call) and category(inner)
    )
    if not found:
        raise InputError(f"{call.function}() takes a column, not {quoted(show(inner))}.")
    if levels := given.get("levels"):
        if not isinstance(levels, Call) or levels.function != "c":
            raise InputError(f'Write levels = c("low", "high"), not {quoted(show(levels))}.')
        found = Category(found.column, tuple(map(_label, levels.arguments)), True)
    return replace(found, first=(_label(given["ref"]), *found.first)) if "ref" in given else found


@dataclass
class Arithmetic:
    """Checks an expression, and brings its calls to one form."""

    matches: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The terms that are TRUE or FALSE in R, which codes them as two categories.
    logical: set[Node] = field(default_factory=set)

    def __call__(self, node: Node) -> Node:
        found = self._plain(node, len(columns_of(node)) > 1)
        match node:
            case Call("I", (Chain() as inner,)) if inner.operator in ("&", "|", *COMPARISONS):
                self.logical.add(found)
        if not columns_of(found) and not isinstance(found, Number):
            raise InputError(f"{quoted(show(node))} names no column. Write a plain number instead.")
        return found

    def _plain(self, node: Node, pi: bool) -> Node:
        """With `pi`, that name is the number: it is a column only where it stands alone."""
        match node:
            case Name("pi") if pi:
                return Number(math.pi)
            case Text():
                raise InputError(
                    f"{show(node)} is text, which can only be compared with a column. "
                    f"For a column's name, use backticks: `{plain(node.text)}`."
                )
            case Chain(Name(column), (("==" | "!=" as symbol, label),)) if isinstance(
                label, Text
            ) or show(label) in ("TRUE", "FALSE"):
                name = f"{column} {symbol} {show(label)}"
                self.matches[name] = column, _label(label)
                return Name(name)
            case Chain() if node.operator in ("+", "-", "*", "/", "^", "&", "|", *COMPARISONS):
                if node.operator in COMPARISONS and len(node.rest) > 1:
                    raise InputError(f"Join the comparisons in {quoted(show(node))} with &.")
                rest = tuple((symbol, self._plain(operand, pi)) for symbol, operand in node.rest)
                return Chain(self._plain(node.first, pi), rest)
            case Chain():
                raise InputError(
                    f"{quoted(show(node))} is not arithmetic: use + - * / and ^ there."
                )
            case Negative(operand):
                return Negative(self._plain(operand, pi))
            case Call():
                call = _plain_call(node)
                return replace(call, arguments=tuple(self._plain(a, pi) for a in call.arguments))
        return node


def _plain_call(call: Call) -> Call:
    """Without keywords."""
    name = {"as.numeric": "I", "plogis": "inv_logit", "log1p_exp": "softplus"}.get(
        call.function, call.function
    )
    if name in RESPONSE_TERMS:
        raise InputError(f"{name}() belongs before the ~: 'y | {show(call)} ~ ...'.")
    if name in ("s", "rw", "ar1", "knee"):
        raise InputError(
            f"{quoted(show(call))} must be a term of its own in the main formula, added with +."
            + " For a curve in each level of f, write s(x, by = f)." * (name == "s")
        )
    if name in ("te", "ti", "t2"):
        raise InputError(f"Tensor smooths, such as {name}(), are not supported. Add s(x) + s(z).")
    if name in ("pmin", "pmax") and not call.keywords and len(call.arguments) <= 4:
        return call
    if name in ("pmin", "pmax"):
        raise InputError(f"{name}() takes up to four values, and no keywords.")
    if name == "log":
        given = _bound(call, "x", "base")
        return Call(name, tuple(given[key] for key in ("x", "base") if key in given))
    if name == "scale":
        given = _bound(call, "x", "center", "scale")
        if not _flag(given, "center", True):
            raise InputError("scale() always centres. To change a unit, write I(x / 10).")
        return Call("scale" if _flag(given, "scale", True) else "center", (given["x"],))
    if name in FUNCTIONS:
        return Call(name, (_bound(call, "x")["x"],))
    known = (*FUNCTIONS, "poly", "factor", "relevel", "offset")
    advice = "" if name in (*_OF_R, *known) else suggestion(name, known)
    if (
        not advice
        and name not in (*_OF_R, *known)
        and isinstance(call.arguments[-1:] and call.arguments[0], Name)
    ):
        advice = f" If it is a column's name, put it in backticks: `{plain(name)} ({plain(show(call.arguments[0]))})`."
    raise InputError(
        f"The function {quoted(name)} can't be used there.{advice} A term may use "
        f"{listing(FUNCTIONS, 20)}; factor(), poly(), s() and offset() stand on their own."
    )


def polynomial(call: Call, arithmetic: Arithmetic) -> list[Node]:
    """The columns of poly(x, degree)."""
    given = _bound(call, "x", "degree", "raw")
    x, degree = arithmetic(given["x"]), given.get("degree", Number(1))
    if not isinstance(degree, Number) or degree.value not in range(1, MAX_DEGREE + 1):
        raise InputError(
            f"The degree in {quoted(show(call))} must be a whole number from 1 to {MAX_DEGREE}."
        )
    raw = (("raw", Name("TRUE")),) * _flag(given, "raw", False)
    return [Call("poly", (x, degree), raw, part) for part in range(1, int(degree.value) + 1)]


def spline(call: Call, arithmetic: Arithmetic) -> tuple[Node, Node | None, list[Node]]:
    """Of s(x, k = 10, by = f): x, f, and the columns that bend the curve."""
    if len(call.arguments) > 1:
        raise InputError(
            f"Smooths of several columns, such as {quoted(show(call))}, are not supported. Add "
            "s(x) + s(z), or write s(x, by = f) or s(x, k = 20)."
        )
    given = _bound(call, "x", "k", "by", "bs")
    if show(given.get("bs", Text("cr"))) != '"cr"':
        raise InputError(
            f"s() is always a cubic regression spline, so leave bs= out of {quoted(show(call))}. "
            "For group effects, write (1 | group)."
        )
    x, k, by = arithmetic(given["x"]), given.get("k", Number(USUAL_KNOTS)), given.get("by")
    if not columns_of(x) or not isinstance(k, Number) or k.value not in range(3, MAX_KNOTS + 1):
        raise InputError(
            f"{quoted(show(call))} needs a column, and k must be a whole number from 3 to {MAX_KNOTS}."
        )
    keywords = (("by", by),) if by else ()
    return x, by, [Call("s", (x, k), keywords, part) for part in range(1, int(k.value) - 1)]


def is_penalised(variable: Node) -> bool:
    """Whether it is one of a spline's columns."""
    return isinstance(variable, Call) and variable.function == "s"
