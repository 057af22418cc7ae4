"""Hypotheses about the population's parameters, such as "a + 2 * b > 0"."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from partialpool.analysis.answers.coefficients import names_of, parameter_draws
from partialpool.analysis.question.drawing import summarise_draws, summary_columns
from partialpool.data.columns.expressions import evaluate
from partialpool.errors import InputError, quoted
from partialpool.inference.result import Result
from partialpool.spec.functions import Arithmetic
from partialpool.spec.options import choice, probabilities
from partialpool.spec.syntax import Call, Chain, Node, columns_of, parse, walk

_EXAMPLE = "'a + 2 * b > 0'"
_SIGNS = {">": (1,), ">=": (0, 1), "<": (-1,), "<=": (-1, 0)}
_OF_DATA = ("center", "scale")  # the functions of a formula that need a column of data


class _Hypothesis(NamedTuple):
    difference: Node  # the left side less the right
    signs: tuple[int, ...]  # that the difference may have where the hypothesis holds


def _with_backticks(text: str, names: Sequence[str]) -> str:
    """Around each name that stands whole in the text, since `arm[b]` or `sd(x|g)` would not parse without."""
    longest_first = sorted((name for name in names if "`" not in name), key=len, reverse=True)
    pattern = rf"`[^`]*`|(?<![\w.])(?:{'|'.join(map(re.escape, longest_first))})(?![\w.(\[])"
    return re.sub(pattern, lambda match: f"`{match[0].strip('`')}`" if match[0] else "", text)


def _parsed(text: str, names: Sequence[str]) -> _Hypothesis:
    if not isinstance(text, str):
        raise InputError(f"A hypothesis is text, such as {_EXAMPLE}.")
    if re.search(r"(?<![<>])=", re.sub(r"`[^`]*`", "", marked := _with_backticks(text, names))):
        raise InputError(
            f"An exact equality has no posterior probability. In {quoted(text)} write > or <, and read the interval."
        )
    try:
        nodes = parse(marked)
    except InputError as error:
        raise InputError(
            str(error).replace("The formula", f"The hypothesis {quoted(marked)}")
        ) from None
    match nodes:
        case [Chain(left, ((symbol, right),))] if symbol in _SIGNS:
            difference = Chain(left, (("-", right),))
        case _:
            raise InputError(f"A hypothesis has one > or <, as in {_EXAMPLE}; got {quoted(text)}.")
    of_data = any(isinstance(n, Call) and n.function in _OF_DATA for n in walk(difference))
    if of_data or not columns_of(difference):
        raise InputError(f"{quoted(text)} must be arithmetic on the names in population().")
    checked = Arithmetic()(difference)
    for name in columns_of(checked):
        choice("a name in a hypothesis", name, names)
    return _Hypothesis(checked, _SIGNS[symbol])


def hypotheses(result: Result, texts: Sequence[str], level: float) -> pl.DataFrame:
    wanted = probabilities(level)
    if not texts:
        raise InputError(f"Give at least one hypothesis, such as {_EXAMPLE}.")
    parsed = [_parsed(text, names_of(result.engine)) for text in texts]
    names = list(dict.fromkeys(name for each in parsed for name in columns_of(each.difference)))
    draws = dict(zip(names, parameter_draws(result, names).T, strict=True))
    differences = np.column_stack([evaluate(each.difference, draws, {}) for each in parsed])
    for undefined in np.flatnonzero(np.isnan(differences).any(axis=0))[:1]:
        raise InputError(
            f"{quoted(texts[undefined])} is not defined for some values that the parameters may have."
        )
    # A ratio has no mean if what it is divided by may be zero.
    summary = summarise_draws(differences, wanted, wild=True)
    holds = [np.isin(np.sign(d), each.signs) for d, each in zip(differences.T, parsed, strict=True)]
    return pl.DataFrame(
        {
            "hypothesis": list(texts),
            **summary_columns(summary),
            "probability": np.mean(holds, axis=1),
        }
    )
