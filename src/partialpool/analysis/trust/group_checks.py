"""Checks of the groups given the population: wild groups, heavy tails, curvature."""

import math
from collections.abc import Iterator

import numpy as np

from partialpool.analysis.question.held import numeric_columns
from partialpool.analysis.trust.faults import (
    ALARM,
    SMALL_DEPARTURE,
    Check,
    curvature,
    curve_remedy,
    heaviness,
    standard_powers,
)
from partialpool.analysis.trust.loo import (
    loo_cost,
    loo_table,
    other_family,
    outlier_note,
    threshold,
)
from partialpool.analysis.trust.scores import group_scores
from partialpool.engines.base import Engine
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.likelihoods.counts import Counts
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, sum_by
from partialpool.spec.syntax import Name

_FEWEST_GROUPS = 15  # to judge the tails
_FEWEST_EVENTS = 5  # expected in a group, for its score to count as normal


def _nearly_normal(engine: Engine, f: int) -> Bools:
    """Which groups' scores can be taken as normal. The scores of a few counts come in lumps."""
    data = engine.data
    if not isinstance(likelihood := data.likelihood, Counts):
        return np.ones(len(data.factors[f]), dtype=bool)
    y, size = data.outcomes.weighted(np.array(likelihood.tally(data.y, data.size)))
    share = y.sum() / size.sum()
    rarer = min(share, 1 - share) if likelihood.bounded else share
    return np.asarray(sum_by(data.linear.codes[f], size) * rarer >= _FEWEST_EVENTS)


def group_checks(
    result: Result, f: int, seconds: float, scores_by_term: dict[str, Floats]
) -> Iterator[Check]:
    """Checks the groups of one factor, and adds their scores to `scores_by_term`."""
    engine = result.engine
    factor = result.engine.data.factors[f]
    terms = [t for t in engine.group_values if t.factor == f and t.quantity != "sigma"]
    if len(factor) < 3 or not terms or engine.model.pinned:
        return
    if math.isinf(seconds) and result.request.method == "nuts" and not engine.model.obstacle:
        result = result.exact
    if result.posterior.accuracy.draws and (engine.request.effects_df or engine.model.conjugate):
        return  # draws are scored only against a normal population
    scores, term_chances = group_scores(result, terms)
    scores_by_term |= {
        f"{term.name}|{factor.name}": values for term, values in zip(terms, scores, strict=True)
    }
    chances = len(terms) * np.min(term_chances, axis=0)
    # Among few groups a wild one hides by widening the SD, so there it must be left out.
    if (
        len(factor) <= 30
        and not (result.posterior.accuracy.draws or engine.simulates)
        and 30 * loo_cost(result, f) < min(seconds, costs.LEAVING_OUT)
    ):
        chances = loo_table(result, f, only_suspects=True)["p_value"].fill_null(1).to_numpy()
    wild = np.flatnonzero(chances < threshold(len(factor)))
    labels = factor.labels.gather(wild[np.argsort(chances[wild])]).to_list()
    family_wise = float(min(1, (len(factor) - 1) * chances.min()))
    yield Check(
        f"exchangeable groups of {plain(factor.name)}",
        family_wise,
        bool(labels),
        outlier_note(engine, factor.name, labels),
    )
    usable = _nearly_normal(engine, f)
    if usable.sum() >= _FEWEST_GROUPS and not engine.request.effects_df and engine.model.can_sample:
        excess, tail_chances = heaviness(scores[:, usable])
        sentence = (
            f"The groups of {quoted(factor.name)} have heavier tails than the population assumed, so those that really "
            f"differ are pulled too far in. Try effects='student_t(4)'{other_family(engine)}."
        )
        chance = float(min(1, len(terms) * tail_chances.min()))
        yield Check(
            f"heavy tails among {plain(factor.name)}",
            chance,
            chance < ALARM and excess.max() > SMALL_DEPARTURE,
            sentence,
        )
    for name in map(Name, numeric_columns(engine.data)):
        if name not in factor.constant:
            continue
        if any(name in engine.data.factors[outer].constant for outer in factor.enclosing):
            continue
        x = engine.data.variables[name][factor.example]
        linear = engine.model.ask(terms[0]).linear
        columns = linear.with_penalised(len(engine.data.design.penalised))
        remedy = curve_remedy(engine.request.formula, name.text, groups=None)
        columns = np.vstack([columns, standard_powers(x)])
        yield from curvature(name.text, remedy, scores[0][None], columns, columns)
