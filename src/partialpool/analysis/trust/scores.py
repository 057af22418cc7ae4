"""How far each group lies from what the others predict, as a standard normal.

A group's effect is turned into a normal score of the population. The posterior mean of that score,
over the root of the share of its variance that the data removed, is for normal data exactly the
leave-one-out residual. Few counts may remove none by chance, so the share is at least that expected.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from partialpool.analysis.answers.overview import term_table
from partialpool.analysis.question.drawing import all_draws, shared_points
from partialpool.data.design import INTERCEPT
from partialpool.data.labels import rank_integers
from partialpool.engines.base import Answer, Engine
from partialpool.inference.result import Result
from partialpool.likelihoods.outcomes import of_rows
from partialpool.model.glmm import Glmm
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats, Ints, sum_by
from partialpool.numerics.distributions import Conditional
from partialpool.numerics.work import CHUNK, chunks
from partialpool.terms.priors.rough_fit import own_estimates

_NODES = 16  # of the hyperparameters, over which a score is averaged
_DRAWS = 400  # that take the nodes' place in a sampled fit
_NEW_GROUPS = 500  # that give the population's SD at each draw


def _as_score(value: Conditional, population: Conditional) -> tuple[Floats, Floats]:
    """The centre and variance of a value's normal score."""
    mean, variance = value.cumulants()[:2]
    low, middle, high = (
        ndtri(np.clip(population.distribution(point, slice(None))[0], 1e-15, 1 - 1e-15))
        for point in (mean - np.sqrt(variance), mean, mean + np.sqrt(variance))
    )
    return middle, (high - low) ** 2 / 4


def effect_scores(
    engine: Engine, theta: Floats, terms: Sequence[GroupValue], groups: Ints
) -> Floats:
    """(terms, K, M): the scores of M groups at each of K nodes."""
    asks = [engine.model.ask_effect(term, groups, new) for term in terms for new in (False, True)]
    answers = engine.roughly_given(theta)(asks)
    limits = [_score_limit(engine, theta, term, groups) for term in terms]
    return np.array(list(map(_scores, answers[::2], answers[1::2], limits)))


def _score_limit(engine: Engine, theta: Floats, value: GroupValue, groups: Ints) -> Floats | float:
    """(M,): how many SDs out these groups' data would be if groups did not differ.

    That is the root of each one's likelihood ratio, which allows for the skew of a few rows.
    """
    model = engine.model
    data = engine.data
    middle = theta[len(theta) // 2][None]
    is_intercept = data.factors[value.factor].effects.columns[value.column].name == INTERCEPT
    fitted = engine.fitted(middle, without=value.factor) if is_intercept else None
    if not fitted or not isinstance(model, Glmm):
        return math.inf
    rows = np.flatnonzero(np.isin(data.linear.codes[value.factor], groups))
    codes = rank_integers(data.linear.codes[value.factor][rows])[1]
    outcomes = data.outcomes.take(rows)
    eta = fitted.eta[rows]
    unit = model.level.unit
    own = [of_rows(values[0], rows) for values in engine.own_at(middle, data.linear)]
    ones = np.ones((1, len(rows)))
    with np.errstate(all="ignore"):
        shifts = own_estimates(unit * ones, eta, outcomes, own, codes, ones[:, : codes.max() + 1])
        sides = np.nan_to_num(outcomes.sides_by(codes))
        best = eta + unit * np.where(np.isfinite(shifts), shifts, 30 * sides)[codes]
        gains = sum_by(codes, outcomes.log_density(best, own) - outcomes.log_density(eta, own))
    return np.asarray(np.sqrt(2 * np.maximum(gains, 0))[rank_integers(groups)[1]])


def _scores(group: Answer, population: Answer, limit: Floats | float) -> Floats:
    with np.errstate(all="ignore"):
        centre, variance = _as_score(group.conditional, population.conditional)
        variance_left = np.minimum(
            group.conditional.cumulants()[1] / population.conditional.cumulants()[1], 1
        )
        # In a skewed or heavy-tailed population, even a group without data is not at 0 and 1.
        empty_centre, empty_variance = _as_score(population.conditional, population.conditional)
        expected = 0 if group.shrinkage is None else 1 - group.shrinkage
        removed = np.fmax(np.fmax(1 - variance / empty_variance, expected), (1 - variance_left) / 2)
        scores: Floats = (centre - variance_left * empty_centre) / np.sqrt(
            np.maximum(removed, 1e-12)
        )
    return np.asarray(np.clip(np.nan_to_num(scores), -limit, limit))


def _sampled_scores(result: Result, term: GroupValue) -> Floats:
    """For normal effects, whose SD at each draw is taken from many new groups."""
    engine = result.engine
    groups = np.arange(result.engine.groups(term))
    template = engine.model.ask_effect(term, np.zeros(_NEW_GROUPS, dtype=np.int64))
    unseen = (-1 - np.arange(_NEW_GROUPS),) * len(template.linear.codes)
    asks = [
        engine.model.ask_effect(term, groups),
        replace(template, linear=replace(template.linear, codes=unseen)),
    ]
    effects, new_effects = all_draws(result, shared_points(result, _DRAWS), asks)
    standard = effects / (np.sqrt((new_effects**2).mean(axis=1, keepdims=True)) + 1e-300)
    expected = 1 - term_table(result, term, 0.95)["shrinkage"].to_numpy()
    removed = np.maximum(np.maximum(1 - standard.var(axis=0), expected), 0.1)
    return np.asarray(standard.mean(axis=0) / np.sqrt(removed))


def group_scores(result: Result, terms: Sequence[GroupValue]) -> tuple[Floats, Floats]:
    """(terms, J): each group's score, averaged over the posterior, and its two-sided chance."""
    engine = result.engine
    posterior = result.posterior
    if posterior.accuracy.draws:
        scores = np.array([_sampled_scores(result, term) for term in terms])
        return scores, 2 * ndtr(-np.abs(scores))
    nodes = posterior.table_nodes
    groups = np.arange(engine.groups(terms[0]))
    theta = posterior.theta(nodes.points[nodes.spaced(min(len(nodes), _NODES))])
    size = (
        len(groups)
        if engine.effort.solves_each_ask
        else 2 * CHUNK / (len(theta) * engine.numbers_per_value)
    )
    batches = [
        effect_scores(engine, theta, terms, groups[chunk]) for chunk in chunks(len(groups), size)
    ]
    below = np.hstack([ndtr(batch).mean(axis=1) for batch in batches])
    return np.hstack([batch.mean(axis=1) for batch in batches]), 2 * np.minimum(below, 1 - below)


def drawn_scores(result: Result, term: GroupValue) -> Floats:
    """(J,): at one draw. In a sound model these are normal, even where few counts make `group_scores` skewed."""
    engine = result.engine
    count = engine.groups(term)
    groups = np.arange(0, count, count // 20_000 + 1)
    theta = result.posterior.theta(shared_points(result, 1))
    (effects,) = engine.draw(
        theta, [engine.model.ask_effect(term, groups)], np.random.default_rng(0)
    )
    (answer,) = engine.given(theta)([engine.model.ask_effect(term, groups, new=True)])
    population = answer.conditional
    below = population.distribution(population.link.working(effects[0]), slice(None))[0][0]
    return np.asarray(ndtri(np.clip(below, 1e-15, 1 - 1e-15)))
