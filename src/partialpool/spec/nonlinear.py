"""A nonlinear mean: arithmetic over columns and parameters, each of which has a formula."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from partialpool.errors import InputError, listing, quoted, suggestion
from partialpool.spec.expansion import Expansion, Term, Varying, along, varying_of
from partialpool.spec.syntax import (
    Call,
    Chain,
    Name,
    Negative,
    Node,
    Number,
    addends,
    children,
    columns_of,
    parse,
    show,
    walk,
)

MAX_PARAMETERS = 12
KNEE = ("level", "fade", "knee", "power", "drop", "width")  # the first three vary by group
_INTERCEPT_ONLY: tuple[Term, ...] = ((),)
_LOGS = ("log", "log10", "log2")
_KNEE_MEAN = "level + fade * input(1)^power + drop * width * softplus((input(0) - knee) / width)"


@dataclass(frozen=True)
class Curve:
    mean: Node  # in which input(i) stands for inputs[i]
    inputs: tuple[Node, ...]  # its parts that have no parameter in them
    parameters: dict[str, tuple[Term, ...]]  # each one's fixed terms
    text: str
    knee: bool = False


def _named(left: Node) -> list[str]:
    """Several parameters may share a formula: a + b ~ 1."""
    return [name.text for name in addends(left) if isinstance(name, Name)]


def _formulas(parts: Sequence[Node]) -> list[tuple[str, Node]]:
    """Each parameter with the right side of its formula, from the `parts` after a semicolon."""
    return [
        (name, part.rest[0][1])
        for part in parts
        if isinstance(part, Chain) and part.operator == "~"
        for name in _named(part.first)
    ]


def _has_knee(mean: Node) -> bool:
    return any(isinstance(node, Call) and node.function == "knee" for node in walk(mean))


def is_nonlinear(mean: Node, parts: Sequence[Node]) -> bool:
    return _has_knee(mean) or any(name in columns_of(mean) for name, _ in _formulas(parts))


def _with_inputs(
    node: Node, parameters: Collection[str], inputs: list[Node], in_exponent: bool = False
) -> Node:
    """Moves each part without a parameter to `inputs`.

    A log within an exponent stays, since the mean may have a limit where that log is of zero.
    """
    columns = columns_of(node)
    function = node.function if isinstance(node, Call) else ""
    if columns and not set(columns) & set(parameters) and not (in_exponent and function in _LOGS):
        if node not in inputs:
            inputs.append(node)
        return Call("input", (Number(inputs.index(node)),))
    is_power = isinstance(node, Chain) and node.operator == "^"
    in_exponent |= is_power or function in ("exp", "inv_logit")
    inner = [_with_inputs(child, parameters, inputs, in_exponent) for child in children(node)]
    match node:
        case Call("center" | "scale"):
            raise InputError(f"{node.function}() is for columns, not for {quoted(show(node))}.")
        case Call():
            return replace(node, arguments=tuple(inner))
        case Negative():
            return Negative(*inner)
        case Chain() if node.operator not in ("+", "-", "*", "/", "^"):
            raise InputError(
                f"{quoted(show(node))} compares a parameter, so the mean would jump as it moves. "
                "Use pmax(), softplus() or inv_logit()."
            )
        case Chain():
            signs = (sign for sign, _ in node.rest)
            return Chain(inner[0], tuple(zip(signs, inner[1:], strict=True)))
    return node


class _Effects:
    """The parameters' group terms. Those that share a tag, as in (1 | p | g), form one block."""

    def __init__(self) -> None:
        self.blocks: dict[tuple[object, frozenset[str]], Varying] = {}

    def add(self, owner: str, varying: Varying, tag: object) -> None:
        key = tag or len(self.blocks), frozenset(varying.keys)  # without a tag, a block of its own
        block = self.blocks.get(key, Varying((), varying.keys))
        owners = (*block.owners, *[owner] * len(varying.terms))
        self.blocks[key] = Varying((*block.terms, *varying.terms), block.keys, owners)

    def add_bar(self, owner: str, bar: Chain, outer: Expansion) -> None:
        tag = None
        if [sign for sign, _ in bar.rest] == ["|", "|"]:
            _, tag = bar.rest[0]
            bar = Chain(bar.first, bar.rest[1:])
        for varying in varying_of(bar, outer):
            self.add(owner, varying, tag)


def _knee(mean: Node, outer: Expansion, effects: _Effects) -> Curve:
    if not isinstance(mean, Call) or mean.function != "knee":
        raise InputError(
            "knee(t | g) is the whole curve, so it stands alone after the ~. Give covariates to its "
            "parameters, as in 'y ~ knee(cycle | cell); knee ~ temp; fade ~ temp'."
        )
    time, keys = along(mean, outer)
    # The least informed comes last, which keeps the correlations' axes apart.
    for name in reversed(KNEE[:3]):
        effects.add(name, Varying(_INTERCEPT_ONLY, keys), tag=KNEE)
    inputs = time, Call("share", (time,))  # the time, and the same over its largest value
    parameters = dict.fromkeys(KNEE, _INTERCEPT_ONLY)
    return Curve(parse(_KNEE_MEAN)[0], inputs, parameters, show(mean), knee=True)


def _general(mean: Node, names: list[str], outer: Expansion) -> Curve:
    if any(isinstance(node, Chain) and node.operator in ("|", "||") for node in walk(mean)):
        raise InputError(
            "In a nonlinear mean, group terms go into the parameters' formulas: 'y ~ a * exp(b * x); "
            "a ~ (1 | g); b ~ 1'."
        )
    inputs: list[Node] = []
    names = [name for name in names if name in columns_of(mean)]
    plain = _with_inputs(outer.arithmetic(mean), names, inputs)
    if len(names) > MAX_PARAMETERS:
        raise InputError(f"A nonlinear mean may have up to {MAX_PARAMETERS} parameters.")
    return Curve(plain, tuple(inputs), dict.fromkeys(names, _INTERCEPT_ONLY), show(mean))


def parse_curve(
    mean: Node, parts: Sequence[Node], outer: Expansion
) -> tuple[Curve, tuple[Varying, ...]]:
    formulas = _formulas(parts)
    effects = _Effects()
    names = [name for name, _ in formulas]
    if len(set(names)) < len(names) or not all(_formulas([part]) for part in parts):
        raise InputError("After a semicolon, give each parameter one formula, as in '; a ~ 1'.")
    curve = _knee(mean, outer, effects) if _has_knee(mean) else _general(mean, names, outer)
    fixed = dict(curve.parameters)
    for name, terms in formulas:
        if name not in fixed:
            raise InputError(
                f"The mean has no parameter {quoted(name)}.{suggestion(name, fixed)} It has "
                f"{listing(fixed)}. In a nonlinear model, only those take a formula."
            )
        expansion = Expansion(outer.arithmetic, outer.categories)
        fixed[name] = expansion.terms(terms)
        if expansion.has_extras or not fixed[name]:
            raise InputError(
                f"The formula of {quoted(name)} needs 1 or a column, and may have group terms; but "
                "no offset(), s(), rw() or ar1()."
            )
        for bar in expansion.bars:
            effects.add_bar(name, bar, outer)
    return replace(curve, parameters=fixed), tuple(effects.blocks.values())
