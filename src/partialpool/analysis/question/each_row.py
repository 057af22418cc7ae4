"""Summaries and draws of each row's mean, or of a new observation in it."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from partialpool.analysis.question.drawing import all_draws
from partialpool.analysis.question.new_counts import SCORES, summarise_counts
from partialpool.data.reduced import Linear
from partialpool.inference.posterior import THINNING_SHARE
from partialpool.inference.probes import Probes, pick, unpicked
from partialpool.inference.result import Result
from partialpool.inference.tables import asker_for, summarise_asks
from partialpool.model.count_data import counts_of
from partialpool.model.curve import has_normal_curve
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import CHUNK, chunks, each


def draw_arguments(
    result: Result, rows: Linear, points: Floats, seed: int | None = None
) -> tuple[Floats, list[Floats]]:
    """Each row's eta (points, M), and the family's own parameters."""
    engine = result.engine
    if engine.model.conjugate:
        return engine.likelihood.link.working(
            *all_draws(result, points, [Ask(rows, "response")], seed)
        ), []
    if engine.request.own_noise:
        eta, sigma = all_draws(result, points, [Ask(rows), Ask(rows, "sigma")], seed)
        return eta, [sigma]
    (eta,) = all_draws(result, points, [Ask(rows)], seed)
    return eta, engine.own_at(result.posterior.theta(points), rows)


def summarise_rows(result: Result, ask: Ask, wanted: tuple[float, ...]) -> Floats:
    """Exactly, on nodes thinned for these rows: new groups need more than the group table does."""
    posterior = result.posterior
    nodes = result.posterior.integral.nodes
    rows = ask.linear
    if not posterior.accuracy.draws:
        chosen, held_out = pick(
            len(rows), [*rows.x[:8], *(codes.astype(float) for codes in rows.codes)]
        )
        probed, others = (
            replace(ask, linear=rows.take(i)) for i in (chosen, unpicked(len(rows), chosen))
        )
        probes = Probes(posterior.engine, posterior.theta, [probed], [held_out], [others])
        if posterior.accuracy.ess:  # then the engine's rough answers were too poor to integrate by
            probes.given = posterior.engine.given
        nodes = probes.thinned(
            nodes, len(rows), THINNING_SHARE * posterior.engine.request.tolerance.finest
        )[0]
    return summarise_asks(posterior, nodes, [asker_for(ask)], wanted)[0][:-1]


def _new_counts(result: Result, rows: Linear, wanted: tuple[float, ...]) -> Floats:
    mean = summarise_rows(result, Ask(rows, "response"), tuple(ndtr(SCORES)))
    likelihood = counts_of(result.engine.data)
    size = rows.size + np.zeros(len(rows))
    batches = chunks(len(rows), CHUNK / 32)
    return np.hstack(
        each(lambda i: summarise_counts(likelihood, size[i], mean[:, i], wanted), batches)
    )


def new_observations(result: Result, rows: Linear, wanted: tuple[float, ...]) -> Floats:
    ask = Ask(rows, "response")
    likelihood = result.engine.likelihood
    if result.engine.data.merging == "squares" or has_normal_curve(result.engine.model):
        return summarise_rows(result, Ask(rows, "observation"), wanted)
    if likelihood.counts and not likelihood.own:
        return _new_counts(result, rows, wanted)
    from partialpool.analysis.question.new_values import new_values  # compiled, so only when needed

    return new_values(result, rows, summarise_rows(result, ask, (0.5,))[:2], wanted)


def draw_observations(result: Result, rows: Linear, points: Floats, seed: int) -> Floats:
    """(points, M), as users know the values."""
    likelihood = result.engine.likelihood
    eta, own = draw_arguments(result, rows, points, seed)
    drawn = likelihood.sample(np.random.default_rng(seed), np.asarray(rows.size), eta, *own)
    return likelihood.scores(drawn)
