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
USUAL_KNOTS = 10
MAX_KNOTS = 50
_OF_ONE_ARGUMENT = (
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
FUNCTIONS = (*_OF_ONE_ARGUMENT, "pmin", "pmax")
_CATEGORIES = ("factor", "as.factor", "C", "relevel")
_SYNONYMS = {"as.numeric": "I", "plogis": "inv_logit", "log1p_exp": "softplus"}
# R's functions that are not supported. They are not typos, so no near name is offered for them.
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


def _flag(given: dict[str, Node], name: str, *, default: bool) -> bool:
    if name not in given:
        return default
    word = show(given[name]).upper()
    if word not in ("T", "TRUE", "F", "FALSE"):
        raise InputError(f"{name}= takes TRUE or FALSE, not {quoted(show(given[name]))}.")
    return word[0] == "T"


def _is_word(node: Node) -> bool:
    return isinstance(node, Text) or show(node) in ("TRUE", "FALSE")


def _label(node: Node) -> str:
    if _is_word(node) or isinstance(node, Number | Negative):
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
    stated = None
    if isinstance(inner, Name):
        stated = Category(inner.text)
    elif isinstance(inner, Call):
        stated = category(inner)
    if stated is None:
        raise InputError(f"{call.function}() takes a column, not {quoted(show(inner))}.")
    if levels := given.get("levels"):
        if not isinstance(levels, Call) or levels.function != "c":
            raise InputError(f'Write levels = c("low", "high"), not {quoted(show(levels))}.')
        stated = Category(stated.column, tuple(map(_label, levels.arguments)), complete=True)
    if "ref" in given:
        return replace(stated, first=(_label(given["ref"]), *stated.first))
    return stated


@dataclass
class Arithmetic:
    """Checks an expression, and brings its calls to one form."""

    # Each comparison with a label, such as arm == "b", becomes a name. This has its column and label.
    matches: dict[str, tuple[str, str]] = field(default_factory=dict)
    # The terms that are TRUE or FALSE in R, which codes them as two categories.
    logical: set[Node] = field(default_factory=set)

    def __call__(self, node: Node) -> Node:
        checked = self._plain(node, pi=len(columns_of(node)) > 1)
        match node:
            case Call("I", (Chain() as inner,)) if inner.operator in ("&", "|", *COMPARISONS):
                self.logical.add(checked)
        if not columns_of(checked) and not isinstance(checked, Number):
            raise InputError(f"{quoted(show(node))} names no column. Write a plain number instead.")
        return checked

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
            case Chain(Name(column), (("==" | "!=" as symbol, label),)) if _is_word(label):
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
    """Under the function's usual name, and without keywords."""
    name = _SYNONYMS.get(call.function, call.function)
    if name in RESPONSE_TERMS:
        raise InputError(f"{name}() belongs before the ~: 'y | {show(call)} ~ ...'.")
    if name in ("s", "rw", "ar1", "knee"):
        hint = " For a curve in each level of f, write s(x, by = f)." if name == "s" else ""
        raise InputError(
            f"{quoted(show(call))} must be a term of its own in the main formula, added with +.{hint}"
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
        if not _flag(given, "center", default=True):
            raise InputError("scale() always centres. To change a unit, write I(x / 10).")
        return Call("scale" if _flag(given, "scale", default=True) else "center", (given["x"],))
    if name in FUNCTIONS:
        return Call(name, (_bound(call, "x")["x"],))
    raise _unknown_function(name, call)


def _unknown_function(name: str, call: Call) -> InputError:
    known = (*FUNCTIONS, "poly", "factor", "relevel", "offset")
    advice = ""
    if name not in (*_OF_R, *known):
        advice = suggestion(name, known)
        # A column such as weight (kg) reads as a call.
        if not advice and call.arguments and isinstance(call.arguments[0], Name):
            advice = f" If it is a column's name, put it in backticks: `{plain(name)} ({plain(show(call.arguments[0]))})`."
    return InputError(
        f"The function {quoted(name)} can't be used there.{advice} A term may use "
        f"{listing(FUNCTIONS, 20)}; factor(), poly(), s() and offset() stand on their own."
    )


def polynomial(call: Call, arithmetic: Arithmetic) -> list[Node]:
    """The columns of poly(x, degree)."""
    given = _bound(call, "x", "degree", "raw")
    x = arithmetic(given["x"])
    degree = given.get("degree", Number(1))
    if not isinstance(degree, Number) or degree.value not in range(1, MAX_DEGREE + 1):
        raise InputError(
            f"The degree in {quoted(show(call))} must be a whole number from 1 to {MAX_DEGREE}."
        )
    raw = (("raw", Name("TRUE")),) if _flag(given, "raw", default=False) else ()
    return [Call("poly", (x, degree), raw, part) for part in range(1, int(degree.value) + 1)]


def spline(call: Call, arithmetic: Arithmetic) -> tuple[Node, Node | None, list[Node]]:
    """Of s(x, k = 10, by = f): x, f, and the spline's penalised columns."""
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
    x = arithmetic(given["x"])
    k = given.get("k", Number(USUAL_KNOTS))
    by = given.get("by")
    if not columns_of(x) or not isinstance(k, Number) or k.value not in range(3, MAX_KNOTS + 1):
        raise InputError(
            f"{quoted(show(call))} needs a column, and k must be a whole number from 3 to {MAX_KNOTS}."
        )
    keywords = (("by", by),) if by else ()
    return x, by, [Call("s", (x, k), keywords, part) for part in range(1, int(k.value) - 1)]


def is_penalised(variable: Node) -> bool:
    """Whether it is one of a spline's columns."""
    return isinstance(variable, Call) and variable.function == "s"
