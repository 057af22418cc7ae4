"""Each row's log likelihood at joint draws, for tools that score a model from its draws."""

import numpy as np

from partialpool.analysis.trust.left_out_rows import are_set_aside
from partialpool.data.reduce.user_rows import linear_of, outcomes_of
from partialpool.data.user_rows import UserRows
from partialpool.inference.draws import check_size, draw_matrix
from partialpool.inference.result import Result
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import CHUNK, chunks


def draws_with_likelihood(
    result: Result, points: Floats, rows: UserRows, seed: int
) -> tuple[Floats, Floats]:
    """The `draw_matrix`, and the log likelihoods (points, N) at its draws, each times its row's weight."""
    engine = result.engine
    check_size(len(points), len(rows))
    linear = linear_of(engine.data, rows)
    asks = [Ask(linear), Ask(linear, "sigma")] if engine.request.own_noise else [Ask(linear)]
    if engine.model.conjugate:  # A row's mean is its group's own value, which is drawn anyway.
        asks = []
    drawn = draw_matrix(result, points, engine.group_values, seed, asks)
    table, of_rows = np.split(drawn, [len(drawn) - len(asks) * len(rows)])
    theta = result.posterior.theta(points)
    outcomes = outcomes_of(engine.data, rows)
    constants = outcomes.constants
    logs = np.empty((len(points), len(rows)))
    for draws in chunks(len(points), 4 * CHUNK / len(rows)):
        if engine.model.conjugate:
            # A draw may round to the end of its range, where the link is infinite.
            means = table[len(engine.parameters) + linear.codes[0], draws].T
            highest = 1 - 1e-16 if engine.likelihood.bounded else np.inf
            eta = engine.likelihood.link.working(means.clip(1e-300, highest))
            own = []
        else:
            eta, *own = np.split(of_rows[:, draws].T, len(asks), axis=1)
            own = own or engine.own_at(theta[draws], linear)
        logs[draws] = outcomes.log_density(eta, own) + constants
    logs *= rows.weights * ~are_set_aside(engine.model, rows)
    return table.copy(), logs
