"""Each row, predicted from all the others without a refit.

At each node k, a row's cavity gives p_k = p(y_i | the other rows, theta_k). Without the row the
nodes' weights are proportional to w_k / p_k, so that its left-out density is 1 / sum_k (w_k / p_k).
A group's own scale, or a sampler's draw of the effects, is reweighted along with the node.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from partialpool.analysis.trust import cavity
from partialpool.analysis.trust.cavity import LEAST_KEPT, Prediction, Targets
from partialpool.data.labels import distinct
from partialpool.data.reduce.user_rows import linear_of, outcomes_of
from partialpool.data.reduced import Linear
from partialpool.data.user_rows import UserRows
from partialpool.engines.base import Engine, Etas
from partialpool.engines.by_group.engine import ByGroup
from partialpool.engines.conjugate.engine import Conjugate
from partialpool.inference.draws import draw_points, few_points
from partialpool.inference.result import Result
from partialpool.integrate.target import Nodes
from partialpool.likelihoods.outcomes import of_rows
from partialpool.model.base import Model
from partialpool.model.values import Ask
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, Index, Ints
from partialpool.numerics.distributions import Beta, Gamma
from partialpool.numerics.inner_scales import Mixed
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import Tolerance

_MOST_POINTS = 1024  # that stand for the posterior, where its own nodes won't do
_STRATIFIED = 64  # of those, from which a stratified sample does better, as it reaches the tails
_POOL = 2048  # draws, from which fewer are chosen
_EXCHANGES = 64  # of a chosen draw for a better one
_FEWEST_DRAWS = 1000
_HELD = 1 << 23  # rows times nodes, where each block of rows takes a solution of its own

# A row is unreliable if the squared coefficient of variation of its weights passes a limit. A grid
# reaches far into the tails. Points miss the tails where the weights are largest, so they bear far less.
_POINTS_PER_VARIATION = 400
_GRID_VARIATION = 20.0
_POINT_VARIATION = 1.0, 10.0
# It is also unreliable if this share of the weight is on nodes where its cavity is in doubt.
_DOUBTFUL_SHARE = 0.1
_TRUNCATED = 10.0  # the most by which a node's log density counts as below the row's average
_HOPELESS_SHARE = 0.9  # of the weight on nodes with no cavity at all, from which a row has no score

# It predicts a slice of some rows at each node, and gives the nodes' weights.
_Predictor: TypeAlias = Callable[[Targets, slice], tuple[Prediction, Floats]]


class LeftOutRows(NamedTuple):
    """Each is (N,)."""

    log_density: Floats  # of one observation, with all its constants; NaN if it can't be predicted
    reliable: Floats  # 1 or 0
    at_most: Floats | None = None  # these three are as in a `Prediction`
    fitted: Floats | None = None
    predicted: Floats | None = None


def are_set_aside(model: Model, rows: UserRows) -> Bools:
    """Those at a path's first time, if they hold by definition and so are no measurements."""
    data = model.data
    aside = np.zeros(len(rows), bool)
    if model.measured is not data:
        for time in data.design.formula.inputs:
            first = data.variables[time].min()
            if not model.measured.count[data.variables[time] == first].any():
                aside |= rows.variables[time] == first
    return aside


def _is_normal(engine: Engine) -> bool:
    return engine.likelihood.merges == "squares" and engine.data.censored is None


def _affordable_nodes(result: Result, rows: int, only_density: bool) -> int:
    """As many as take a moment, or about as long as the fit's own did."""
    engine = result.engine
    effort = engine.effort
    value = costs.CAVITY if only_density else costs.CAVITY_WITH_TAIL
    if _is_normal(engine):
        value = costs.NORMAL_CAVITY
    if engine.noisy:
        value += costs.CORRECTED_VALUE
    # A group's own scale takes about three times as many nodes as are held for its tables.
    inner_nodes = 3 * effort.inner_nodes - 2
    seconds = max(2 * costs.BRIEF, result.posterior.accuracy.evaluations * effort.node)
    seconds *= max(1, Tolerance().usual / engine.request.tolerance.usual) ** 2
    return int(seconds / (effort.node + rows * value * inner_nodes))


def _standing_in(result: Result, count: int) -> Nodes:
    """Equally weighted draws, of which a few are chosen to have nearly the posterior's mean and covariance.

    Among many rows, one moves the hyperparameters so little that these two moments are all that
    counts. Each draw is the one that leaves the least error in them, given the others.
    """
    if count >= _STRATIFIED:
        points = few_points(result, count)
        return Nodes(points, np.full(len(points), 1 / len(points)))
    pool = draw_points(result, _POOL, result.request.seed)
    smooth = result.engine.space.smooth_coordinates(result.posterior.theta(pool)).T
    standard = np.linalg.qr(smooth - smooth.mean(axis=0))[0] * len(pool) ** 0.5
    squares = (standard**2).sum(axis=1)

    def overlap(draw: int) -> Floats:
        """The product of each draw's first and second powers with this one's, less its mean."""
        products = standard @ standard[draw]
        return np.asarray(products + (products**2 - squares) / 2)

    errors = squares**2 / 4  # This is each draw's part of the squared error, if it were alone.
    chosen: list[int] = []
    for step in range(count + _EXCHANGES):
        if step >= count:
            errors -= overlap(chosen.pop(0))
        chosen.append(int(errors.argmin()))
        errors += overlap(chosen[-1])
    return Nodes(pool[chosen], np.full(count, 1 / count))


def _nodes(result: Result, count: int) -> tuple[Nodes, float]:
    """About so many; and the variation of their weights up to which a row is reliable."""
    posterior = result.posterior
    nodes = posterior.integral.nodes.with_weight()
    if posterior.accuracy.draws:
        count = min(max(count, _FEWEST_DRAWS), len(nodes))
        nodes = Nodes(nodes.points[nodes.spaced(count)], np.full(count, 1 / count))
    elif len(nodes) > max(count, 1) or nodes.weights.min() < 0:
        nodes = _standing_in(result, max(min(count, _MOST_POINTS), nodes.points.shape[1] + 2))
    elif posterior.accuracy.method.endswith("quadrature"):
        return nodes, _GRID_VARIATION
    return nodes, float(np.clip(len(nodes) / _POINTS_PER_VARIATION, *_POINT_VARIATION))


def _enough_kept(engine: Engine) -> float:
    """The error of a marginal's variance is divided by what the cavity keeps, so rougher variances need more."""
    if engine.effort.points:
        return 0.2
    if _is_normal(engine):
        return 0.0
    return 1e-4 if isinstance(engine, ByGroup) and engine.data.merging == "sums" else 0.01


def _mixed(
    engine: Engine, targets: Targets, found: Prediction, weights: Floats, limit: float
) -> Floats:
    """The fields of `LeftOutRows`, from the nodes' `weights` (K, M or 1)."""
    usable = (found.kept > LEAST_KEPT) & np.isfinite(found.log_removed)
    log_removed = np.where(usable, found.log_removed, -np.inf)
    lost = (weights * ~usable).sum(axis=0)
    in_doubt = found.kept < _enough_kept(engine)
    if not _is_normal(engine):
        # A cavity that is far from normal can give a node an absurd weight, so those are truncated.
        best = log_removed.max(axis=0)
        floor = best + np.log((weights * np.exp(log_removed - best)).sum(axis=0)) - _TRUNCATED
        in_doubt |= log_removed < floor
        log_removed = np.maximum(log_removed, floor)
    log_ratios = np.where(usable, np.log(weights) - log_removed, -np.inf)
    top = log_ratios.max(axis=0)
    shares = np.exp(log_ratios - top)
    mass = shares.sum(axis=0)
    shares /= mass

    def mean_of(values: Floats, under: Floats) -> Floats:
        return np.asarray((under * np.where(usable, values, 0)).sum(axis=0))

    log_density = np.log1p(-lost) - top - np.log(mass)
    if targets.discounted:
        log_terms = np.where(usable, np.log(shares) + found.log_density, -np.inf)
        log_density = np.logaddexp.reduce(log_terms, axis=0)
    log_density = np.where(lost < _HOPELESS_SHARE, log_density + targets.outcomes.constants, np.nan)
    variation = (shares * shares / np.maximum(weights, 1e-300)).sum(axis=0) - 1
    doubt = lost + mean_of(1.0 * in_doubt, shares)
    reliable = (variation <= limit) & (doubt < _DOUBTFUL_SHARE)
    if found.at_most is None or found.fitted is None or found.predicted is None:
        return np.array([log_density, reliable])
    at_most = mean_of(found.at_most, shares)
    known = weights * np.isfinite(found.fitted)
    fitted = np.nansum(known * found.fitted, axis=0) / known.sum(axis=0)
    return np.array([log_density, reliable, at_most, fitted, mean_of(found.predicted, shares)])


def _of_conjugate(engine: Conjugate, theta: Floats, weights: Floats, rows: Linear) -> _Predictor:
    def of_some(targets: Targets, some: slice) -> tuple[Prediction, Floats]:
        posterior = engine.given(theta)([Ask(rows.take(some), "response")])[0].conditional
        assert isinstance(posterior, Beta | Gamma)
        return cavity.of_conjugate(targets, posterior), weights[:, None]

    return of_some


def _of_etas(
    engine: Engine, theta: Floats, weights: Floats, rows: Linear, etas: Etas
) -> _Predictor:
    weights = weights[:, None]
    own = engine.own_at(theta, rows)
    if etas.weights is not None:  # Each value of a group's own scale is one more node.
        own = [np.repeat(values, etas.weights.shape[1], axis=0) for values in own]
        weights = (weights[:, None] * etas.weights).reshape(-1, len(rows))
    if engine.request.own_noise:
        own = [_own_noise(engine, theta, rows, etas.variance)]

    def of_some(targets: Targets, some: slice) -> tuple[Prediction, Floats]:
        own_of_some = [of_rows(values, some) for values in own]
        moments = etas.mean[:, some], etas.variance[:, some]
        if _is_normal(engine):
            found = cavity.of_normal(targets, *moments, own_of_some)
        else:
            found = cavity.of_any(targets, *moments, etas.third[:, some], own_of_some)
        return found, of_rows(weights, some)

    return of_some


def _own_noise(engine: Engine, theta: Floats, rows: Linear, variance: Floats) -> Floats:
    """Each row's sigma: a sampler's draw, or at each inner node what a new observation adds to the variance."""
    given = engine.given(theta)
    if not isinstance(engine, ByGroup):
        return given([Ask(rows, "sigma")])[0].conditional.moments()[0]
    observation = given([Ask(rows, "observation")])[0].conditional
    assert isinstance(observation, Mixed)
    return np.asarray(np.sqrt((observation.parts.moments()[1] - variance) * rows.size))


def _blocks(engine: Engine, rows: UserRows, nodes: int) -> Sequence[Index]:
    """The rows that are asked for together. An engine by group gets whole groups, as it solves each anew."""
    effort = engine.effort
    size = 32 * CHUNK / (max(nodes, effort.points) * engine.numbers_per_value)
    blocks = chunks(len(rows), _HELD / nodes if effort.solves_each_ask else size)
    if not isinstance(engine, ByGroup) or len(blocks) == 1 or not rows.codes:
        return blocks
    outermost = np.argmin([len(factor) for factor in engine.data.factors])
    order = np.argsort(rows.codes[outermost], kind="stable")
    return [order[block] for block in blocks]


def _kinds(engine: Engine, rows: UserRows, powers: Floats) -> tuple[Ints, Ints] | None:
    """Where the fit merged many rows: one row of each distinct kind, and each row's kind."""
    if 2 * len(engine.data.y) > engine.data.rows or _is_normal(engine):
        return None
    marks = [] if rows.censored is None else [rows.censored]
    return distinct(
        [*rows.codes, *rows.variables.values(), rows.y, rows.size, rows.offset, powers, *marks]
    )


def _left_out(result: Result, rows: UserRows, powers: Floats, only_density: bool) -> Floats:
    engine = result.engine
    nodes, limit = _nodes(result, _affordable_nodes(result, len(rows), only_density))
    theta = result.posterior.theta(nodes.points)
    etas = engine.etas(theta)

    def of_block(block: Index) -> Floats:
        block_rows = rows.take(block)
        linear = linear_of(engine.data, block_rows)
        if isinstance(engine, Conjugate) and not engine.model.pinned:
            predict = _of_conjugate(engine, theta, nodes.weights, linear)
        else:
            predict = _of_etas(engine, theta, nodes.weights, linear, etas(linear))
        targets = Targets(outcomes_of(engine.data, block_rows), powers[block], only_density)

        def of_chunk(some: slice) -> Floats:
            of_some = targets.mapped(lambda values: values[some])
            return _mixed(engine, of_some, *predict(of_some, some), limit)

        size = CHUNK / (len(nodes) * engine.effort.inner_nodes)
        return np.hstack(each(of_chunk, chunks(len(block_rows), size)))

    blocks = _blocks(engine, rows, len(nodes))
    found = np.empty((2 if only_density else 5, len(rows)))
    threads = not engine.effort.solves_each_ask and not engine.noisy
    for block, values in zip(blocks, each(of_block, blocks, threads), strict=True):
        found[:, block] = values
    return found


@np.errstate(all="ignore")
def left_out_rows(result: Result, rows: UserRows, *, only_density: bool) -> LeftOutRows:
    """Where weights count repeats, one of a row's is left out. Otherwise the whole row is."""
    powers = rows.weights / rows.repeats
    if kinds := _kinds(result.engine, rows, powers):
        examples, kind = kinds
        found = _left_out(result, rows.take(examples), powers[examples], only_density)[:, kind]
    else:
        found = _left_out(result, rows, powers, only_density)
    found[0, are_set_aside(result.engine.model, rows)] = np.nan
    return LeftOutRows(*found)
