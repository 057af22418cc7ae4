"""Checks of the groups given the population: wild groups, heavy tails, curvature."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from partialpool.analysis.asking import all_draws, shared_points
from partialpool.analysis.curves import numeric_columns
from partialpool.analysis.faults import ALARM, SMALL_DEPARTURE, Check, curvature, heaviness
from partialpool.analysis.loo import (
    effect_scores,
    loo_cost,
    loo_table,
    outlier_note,
    threshold,
)
from partialpool.arrays import Floats
from partialpool.errors import plain, quoted
from partialpool.inference.result import Result
from partialpool.models.base import Term
from partialpool.spec.syntax import Name
from partialpool.work import CHUNK, chunks


def _bend(x: Floats, weights: Floats, rest: Floats) -> Floats | None:
    """The unit vector along x squared that the columns `rest` (p, n) leave over."""
    square = (x - x.mean()) ** 2 * weights
    left = square - np.linalg.lstsq(rest.T, square)[0] @ rest
    return (
        left / np.linalg.norm(left)
        if np.linalg.norm(left) > 1e-6 * np.linalg.norm(square)
        else None
    )


def _scores(result: Result, term: Term) -> tuple[Floats, Floats]:
    """Each group's standard score, averaged over the posterior, and its two-sided chance."""
    model, posterior = result.model, result.posterior
    groups = np.arange(model.groups(term))
    if posterior.accuracy.draws:
        points = shared_points(result, 400)
        own, new = all_draws(
            result,
            points,
            [model.ask_effect(term, groups), model.ask_effect(term, groups, new=True)],
        )
        standard = (own - new.mean(axis=0)) / (
            np.sqrt(((new - new.mean(axis=0)) ** 2).mean(axis=1, keepdims=True)) + 1e-300
        )
        scores = standard.mean(axis=0) / np.sqrt(np.maximum(1 - standard.var(axis=0), 0.1))
        return scores, 2 * ndtr(-np.abs(scores))
    nodes = posterior.table_nodes
    theta, weights = (
        posterior.theta(nodes.points[nodes.spaced(min(len(nodes), 16))]),
        1 / min(len(nodes), 16),
    )
    size = len(groups) if model.costly_asks else 2 * CHUNK / (len(theta) * model.ask_size)
    each = [effect_scores(model, theta, term, groups[part]) for part in chunks(len(groups), size)]
    below = np.concatenate([weights * ndtr(part).sum(axis=0) for part in each])
    return np.concatenate([part.mean(axis=0) for part in each]), 2 * np.minimum(below, 1 - below)


def group_checks(
    result: Result, f: int, seconds: float, shown: dict[str, Floats]
) -> Iterator[Check]:
    model, factor = result.model, result.model.data.factors[f]
    terms = [t for t in model.terms if t.factor == f and t.quantity != "sigma"]
    if (
        len(factor) < 3
        or not terms
        or model.pinned
        or (model.request.effects_df and model.obstacle)
    ):
        return
    scores, each = zip(*(_scores(result, term) for term in terms), strict=True)
    shown |= {
        f"{term.name}|{factor.name}": values for term, values in zip(terms, scores, strict=True)
    }
    chances = len(terms) * np.min(each, axis=0)
    # Among few groups a wild one hides by widening the SD, so there it must be left out.
    if (
        len(factor) <= 30
        and not result.posterior.accuracy.draws
        and 30 * loo_cost(result, f) < seconds
    ):
        chances = loo_table(result, f)["p_value"].fill_null(1).to_numpy()
    wild = np.flatnonzero(chances < threshold(len(factor)))
    labels = factor.labels.gather(wild[np.argsort(chances[wild])]).to_list()
    family_wise = float(min(1, (len(factor) - 1) * chances.min()))
    yield Check(
        f"exchangeable groups of {plain(factor.name)}",
        family_wise,
        bool(labels),
        outlier_note(factor.name, labels),
    )
    if len(factor) >= 15 and not model.request.effects_df:
        excess, tails = heaviness(np.array(scores))
        sentence = (
            f"The groups of {quoted(factor.name)} have heavier tails than the population assumed, so those that really "
            f"differ are pulled too far in. Try effects='student_t(4)'{model.heavier_family}."
        )
        chance = float(min(1, len(terms) * tails.min()))
        yield Check(
            f"heavy tails among {plain(factor.name)}",
            chance,
            chance < ALARM and excess.max() > SMALL_DEPARTURE,
            sentence,
        )
    for name in (
        name for name in map(Name, numeric_columns(model.data)) if name in factor.constant
    ):
        x = model.data.variables[name][factor.example]
        own = model.ask(terms[0]).linear.x
        bend = _bend(
            x, np.ones(len(x)), own / (np.linalg.norm(own, axis=1, keepdims=True) + 1e-300)
        )
        if bend is not None and not any(
            name in model.data.factors[outer].constant for outer in factor.enclosing
        ):
            yield curvature(name.text, np.array([scores[0] @ bend]), len(x))
