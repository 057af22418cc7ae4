"""Leave one group out: how well do the other groups predict it, and does it look like them?"""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy.special import ndtr

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.trust.scores import effect_scores
from partialpool.engines.base import Collapsed, Engine, Given
from partialpool.engines.effort import Effort
from partialpool.errors import InputError, listing, quoted
from partialpool.inference.posterior import Posterior, integrate_engine
from partialpool.inference.result import Result
from partialpool.integrate.target import Nodes
from partialpool.likelihoods import CONJUGATE
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, Ints, sum_by
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.spec.options import choice
from partialpool.terms.priors.space import Parameter

FALSE_ALARM = 0.05  # of flagging any group, where all are exchangeable
_FARTHEST_GROUPS = 3  # that a check refits in any case, since reweighting may understate them


class _LeftOut(Collapsed):
    """The hyperparameters given all groups but one, under the very same priors."""

    def __init__(self, full: Engine, factor: int, group: int, centre: Floats) -> None:
        super().__init__(full.model, full.space)
        self.full = full
        self.factor = factor
        self.group = np.array([group])
        self.centre = centre
        self.group_values = []
        self.effort = Effort(2 * full.effort.node)
        self.noisy = full.noisy

    def log_likelihood(self, theta: Floats) -> Floats:
        return self.full.without(theta, self.factor, self.group)[:, 0]

    def given(self, theta: Floats) -> Given:
        return self.full.given(theta)

    def starts(self) -> Floats:
        """An iteration is too costly to search for a second mode with."""
        return (
            self.centre if self.noisy else np.vstack([self.full.starts(), self.space.start(0.05)])
        )

    @property
    def reported(self) -> list[Parameter]:
        """Only the evidence is wanted; a grid is cheap, and takes its range from these."""
        return [] if self.noisy or len(self.space.axes) > 2 else self.full.reported

    def report(self, theta: Floats) -> Floats:
        return self.full.report(theta)[: len(self.reported)]

    def moment_bounds(self) -> Floats:
        """None is needed, and with a group fewer some may not exist."""
        return np.zeros(len(self.reported))


def needs_group(engine: Engine, factor: int) -> Bools:
    """(J,): whether a group alone informs some coefficient that has a flat prior."""
    data = engine.data
    flat = {p.name for p in engine.parameters if p.flat}
    x = data.linear.x[[column.name in flat for column in data.design.fixed]]
    codes = data.linear.codes[factor]
    basis = np.linalg.qr(x.T)[0]
    needed = sum_by(codes, (basis**2).sum(axis=1)) > 1 - 1e-9
    for group in np.flatnonzero(needed):
        needed[group] = np.linalg.norm(basis[codes == group], 2) > 1 - 1e-9
    return needed


def other_family(engine: Engine) -> str:
    """The words for the change of family that Student-t effects would need, if any."""
    return f" with family='{CONJUGATE[engine.request.family]}'" if engine.model.conjugate else ""


def surprise(engine: Engine, factor: int, theta: Floats, weights: Floats, groups: Ints) -> Floats:
    """(M,): the chance of a group as far out on any of its terms, under `weights` (K, M)."""
    terms = [t for t in engine.group_values if t.factor == factor and t.quantity != "sigma"]
    if not terms:  # the groups have only paths
        return np.ones(len(groups))
    below = (weights * ndtr(effect_scores(engine, theta, terms, groups))).sum(axis=1)
    return np.asarray(np.clip(2 * len(terms) * np.minimum(below, 1 - below).min(axis=0), 0, 1))


def _nodes(posterior: Posterior) -> Nodes:
    """The posterior's nodes, or only a few if each group at each node takes an iteration over all the data.

    The table's nodes would not do: they may ignore a hyperparameter that no group's value depends on.
    The few are weighted to keep every hyperparameter's mean and variance.
    """
    engine = posterior.engine
    nodes = posterior.integral.nodes
    count = 12 + 6 * len(engine.space.axes)
    if not engine.noisy or len(nodes) <= count:
        return nodes
    centred = engine.space.smooth(nodes.points)
    centred = centred - (centred @ nodes.weights)[:, None]
    moments = np.vstack([np.ones(len(nodes)), centred, centred**2])
    chosen = nodes.spaced(count)
    shortfall = moments @ nodes.weights - moments[:, chosen].mean(axis=1)
    return Nodes(
        nodes.points[chosen], 1 / count + np.linalg.lstsq(moments[:, chosen], shortfall)[0]
    )


def _reweighted(
    engine: Engine, posterior: Posterior, factor: int, groups: Ints, full_log_likelihood: Floats
) -> Floats:
    """(3, M): the score, the surprise, and the weights' squared coefficient of variation."""
    nodes = _nodes(posterior)
    theta = posterior.theta(nodes.points)
    with np.errstate(all="ignore"):
        ratios = engine.without(theta, factor, groups) - full_log_likelihood[:, None]
        top = ratios.max(axis=0)
        ratios = np.exp(ratios - top)
        mean = nodes.weights @ ratios
        weights = nodes.weights[:, None] * ratios / mean
        weight_variation = np.abs(nodes.weights) @ (ratios / mean - 1) ** 2
        return np.array(
            [
                -top - np.log(mean),
                surprise(engine, factor, theta, weights, groups),
                weight_variation,
            ]
        )


def _refitted(engine: Engine, posterior: Posterior, factor: int, group: int) -> tuple[float, float]:
    """NaN where the other groups alone leave the posterior improper."""
    if any(tail.bound <= 1 for tail in engine.tails) or needs_group(engine, factor)[group]:
        return math.nan, math.nan
    centre = posterior.integral.nodes.weights @ posterior.integral.nodes.points
    without_group = integrate_engine(_LeftOut(engine, factor, group, centre[None]))
    nodes: Nodes = without_group.integral.nodes
    count = 16 if engine.noisy else 200
    if engine.noisy or without_group.accuracy.ess:
        nodes = Nodes(nodes.points[nodes.spaced(count)], np.full(count, 1 / count))
    chance = surprise(
        engine, factor, without_group.theta(nodes.points), nodes.weights[:, None], np.array([group])
    )
    return posterior.log_value - without_group.integral.log_value, float(chance[0])


def loo_cost(result: Result, factor: int) -> float:
    """Rough seconds, without refits."""
    if not (engine := result.engine.factored):
        return math.inf
    per_node = engine.cost_without(factor)
    per_node += 1e-6 * engine.effort.inner_nodes * len(engine.data.factors[factor])
    return per_node * len(_nodes(result.posterior))


def _suspects(p_values: Floats) -> Bools:
    """The groups that a refit might show to be wild, from their reweighted p-values."""
    p_values = np.nan_to_num(p_values)
    farthest = np.sort(p_values)[:_FARTHEST_GROUPS].max()
    return np.asarray(p_values <= max(farthest, FALSE_ALARM))


def loo_table(result: Result, factor: int, *, only_suspects: bool = False) -> pl.DataFrame:
    """With `only_suspects` it serves to flag groups, and spares the refits of those that are plainly ordinary."""
    if result.engine.model.obstacle:
        raise InputError(
            f"loo needs the groups integrated out, which can't be done when {result.engine.model.obstacle}. Use check()."
        )
    result = result.exact
    engine = result.engine.factored or result.engine
    posterior = result.posterior
    grouping = engine.data.factors[factor]
    nodes = _nodes(posterior)
    if len(grouping) < 2 or loo_cost(result, factor) > costs.LEAVING_OUT:
        raise InputError(
            f"{quoted(grouping.name)} has too {'few' if len(grouping) < 2 else 'many'} groups to leave out each in turn. Use check()."
        )
    full_log_likelihood = engine.log_likelihood(posterior.theta(nodes.points))
    room = 64 if len(engine.data.factors) > 1 or engine.noisy else 2  # each batch solves anew
    size = room * CHUNK / (len(nodes) * engine.numbers_per_value)
    batches = [np.arange(chunk.start, chunk.stop) for chunk in chunks(len(grouping), size)]
    elpd, p_values, weight_variation = np.hstack(
        each(
            lambda groups: _reweighted(engine, posterior, factor, groups, full_log_likelihood),
            batches,
        )
    )
    # A rule is accurate for any smooth ratio that stays on its nodes; sampled nodes ask for more.
    limit = 1.0 if posterior.accuracy.method == "quadrature" else 0.3
    if posterior.accuracy.ess:
        limit = (
            len(nodes) * 4 * min(posterior.accuracy.tolerance, engine.request.tolerance.usual) ** 2
        )
    refit = (
        ~(weight_variation <= min(limit, 1))
        | needs_group(engine, factor)
        | any(tail.bound <= 2 for tail in engine.tails)
    )
    if only_suspects:
        refit &= _suspects(p_values) | needs_group(engine, factor)
    to_refit = np.flatnonzero(refit)
    refits: Sequence[tuple[float, float]] = each(
        lambda j: _refitted(engine, posterior, factor, j), to_refit.tolist(), threads=False
    )
    elpd[to_refit], p_values[to_refit] = np.reshape(refits, (-1, 2)).T
    columns = {"group": grouping.labels, "n": grouping.rows, "elpd": elpd, "p_value": p_values}
    return pl.DataFrame(
        columns | {"flagged": p_values < threshold(len(grouping)), "refitted": refit},
        nan_to_null=True,
    )


def threshold(groups: int) -> float:
    """The p-value below which a group is flagged: Bonferroni's, over the groups' independent differences."""
    return FALSE_ALARM / (groups - 1)


def outlier_note(engine: Engine, factor: str, labels: list[str]) -> str:
    heavy = f", or allow for it with effects='student_t(4)'{other_family(engine)}"
    return (
        f"{listing(labels, 6)} {'does' if len(labels) == 1 else 'do'} not look exchangeable with the other groups of "
        f"{quoted(factor)}. Check the data. If they are right, add a covariate that explains the difference"
        f"{'' if engine.request.effects_df or not engine.model.can_sample else heavy}."
    )


def total(scores: pl.Series, repeats: Floats | None = None) -> tuple[float, float]:
    """A sum over groups or rows, and its standard error. Each score may be the sum of some `repeats`."""
    scored = scores.is_not_null().to_numpy()
    values = scores.to_numpy()[scored]
    repeats = np.ones(len(values)) if repeats is None else repeats[scored]
    count = repeats.sum()
    if count <= 1:
        return float(values.sum()), math.nan
    squares = repeats @ (values / repeats - values.sum() / count) ** 2
    return float(values.sum()), math.sqrt(squares * count / (count - 1))


def leaves_out_rows(by: str, factor: str | None, rows: object) -> bool:
    """It refuses an option that belongs to the other choice."""
    by_row = choice("by", by, ("group", "row")) == "row"
    if by_row and factor is not None:
        raise InputError("factor says which groups to leave out, so it does not go with by='row'.")
    if not by_row and rows is not None:
        raise InputError("rows is for by='row'. Leaving out groups needs only what the fit kept.")
    return by_row


def loo(result: Result, factor: int) -> Diagnosis:
    table = loo_table(result, factor)
    name = result.engine.data.factors[factor].name
    score, error = total(table["elpd"])
    flagged = table.filter("flagged").sort("p_value")["group"].to_list()
    notes = [
        f"The log score of each group given the others sums to {score:.1f} +/- {error:.1f}; higher is better."
    ]
    if lost := table.filter(pl.col("elpd").is_null())["group"].to_list():
        notes.append(
            f"{listing(lost)} can't be predicted from the rest under a flat prior, and is not counted."
        )
    notes.append(
        outlier_note(result.engine, name, flagged)
        if flagged
        else "No group stands apart from the rest."
    )
    return Diagnosis(table, notes, flagged)
