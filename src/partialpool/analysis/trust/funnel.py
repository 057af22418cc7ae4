"""Runs a sampler in each parameterization, and holds it against the exact share of the neck."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.question.drawing import all_draws
from partialpool.data.reduced import Factor, Reduced
from partialpool.engines.choose import first_engine, joint_parts
from partialpool.errors import InputError, listing, plain
from partialpool.inference.draws import draw_points
from partialpool.inference.result import Result
from partialpool.inference.route import without_sampling
from partialpool.integrate.target import Nodes, weighted_quantiles
from partialpool.mcmc import chains
from partialpool.mcmc.joint import Joint
from partialpool.mcmc.sampled import Sampled
from partialpool.mcmc.samplers import Run, has_nuts, metropolis, nuts, tune
from partialpool.model.base import Model
from partialpool.model.build import build_model
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Bools, Floats, normalised
from partialpool.request import Request
from partialpool.spec.options import PARAMETERIZATIONS, choice, whole
from partialpool.spec.priors import known
from partialpool.terms.group_noise import GroupNoise
from partialpool.terms.groups import Groups

_NECK_SHARE = 0.1  # By default the neck is this lowest share of the SD's exact distribution.
# There are as many exact draws as take about a second, within these bounds.
_FEWEST_EXACT_DRAWS = 500
_EXACT_DRAWS = 100_000
_CHAINS = 4
_NUTS_DRAWS = 4_000
_METROPOLIS_DRAWS = 20_000  # Its draws are far more correlated, so it needs more.
_WATCHED_GROUPS = 200  # To save time, the ESS looks at only this many of each term's groups.


@dataclass(frozen=True)
class Trace:
    scales: Floats
    values: Floats  # the first group's own value; under the prior alone, its deviation
    diverging: Bools


@dataclass(frozen=True)
class FunnelDetail:
    parameter: str
    group: str
    neck: float
    exact: Trace
    traces: dict[str, Trace]


@dataclass(frozen=True)
class _Subject:
    """The SD whose funnel is examined."""

    name: str
    block: int  # among the joint density's blocks of effects
    column: int  # within that block
    value: GroupValue  # the groups' value that it spreads


def _subject(model: Model, joint: Joint, parameter: str | None) -> _Subject:
    """The SD named `parameter`, or the first unknown one of a group term."""
    places = {
        scale.parameters[0].name: (b, column)
        for b, block in enumerate(joint.parts.blocks)
        for column, scale in enumerate(block.scales)
        if scale.axes and isinstance(block.term, Groups | GroupNoise)
    }
    if not places:
        raise InputError("A funnel needs a group term whose SD is not known.")
    name = choice("parameter", parameter or next(iter(places)), places)
    b, column = places[name]
    block = joint.parts.blocks[b]
    values = [
        value
        for value in model.group_values
        if value.factor == block.term.factor and (value.quantity == "sigma") == block.in_noise
    ]
    return _Subject(name, b, column, values[column + block.columns.start])


def _prior_model(request: Request, data: Reduced) -> Model:
    """Coefficients can't be drawn from a flat prior, and play no part in the funnel."""
    engine = first_engine(build_model(request, data))
    fixed = {p.name: known(0) for p in engine.parameters if p.group == "coef" and p.flat}
    if flat := [p.name for p in engine.parameters if p.group != "coef" and p.flat]:
        raise InputError(f"The prior alone can't be sampled while it is flat on {listing(flat)}.")
    return build_model(replace(request, priors=request.priors.replacing(fixed)), data)


def _exact_prior(model: Model, joint: Joint, subject: _Subject) -> tuple[Nodes, Trace]:
    """The SD's prior on a fine grid, and exact draws of it with one group's effect."""
    block = joint.parts.blocks[subject.block]
    scale = block.scales[subject.column]
    rng = np.random.default_rng(model.request.seed)
    coordinates = scale.start(1, False) + np.linspace(-40, 40, 80_001)[:, None]
    values, log_prior = scale.decode(coordinates)
    nodes = Nodes(values, normalised(np.nan_to_num(log_prior, nan=-np.inf))[0])
    scales = rng.choice(values, _EXACT_DRAWS, p=nodes.weights)
    effects = block.draw(scales[..., None], 0 * scales, model.request.effects_df, rng)
    return nodes, Trace(scales[:, 0], effects[:, 0, 0], diverging=np.zeros(0, dtype=bool))


def _exact_posterior(model: Model, subject: _Subject) -> tuple[Nodes, Trace]:
    """The SD's exact posterior, and exact draws of it with the first group's value."""
    if model.obstacle:
        raise InputError(
            f"The funnel is judged against the exact answer, and there is none when {model.obstacle}."
        )
    result = Result.of(without_sampling(model), model.request)
    engine = result.engine
    posterior = result.posterior
    cloud = posterior.integral.density.cloud()
    count = int(np.clip(1 / engine.effort.node, _FEWEST_EXACT_DRAWS, _EXACT_DRAWS))
    points = draw_points(result, count, engine.request.seed)
    (values,) = all_draws(result, points, [engine.model.ask(subject.value, slice(0, 1))])
    at_nodes = engine.value_of(subject.name, posterior.theta(cloud.points))
    scales = engine.value_of(subject.name, posterior.theta(points))
    trace = Trace(scales, values[:, 0], diverging=np.zeros(0, dtype=bool))
    return Nodes(at_nodes[:, None], cloud.weights), trace


def _trace(joint: Joint, run: Run, subject: _Subject) -> tuple[Trace, float]:
    """A run's trace, and the ESS of the slowest among the hyperparameters and the groups' own values."""
    sampled = Sampled(joint, run.points.reshape(-1, joint.dimension))
    asks = [sampled.model.ask(value, slice(0, _WATCHED_GROUPS)) for value in sampled.group_values]
    groups = sampled.draw(sampled.thetas, asks, np.random.default_rng(0))
    watched = np.hstack([sampled.coordinates, *groups]).T.reshape(-1, *run.diverging.shape)
    if joint.prior_only:
        first_group = sampled.effects[:, joint.spans[subject.block].start + subject.column]
    else:
        first_group = groups[sampled.group_values.index(subject.value)][:, 0]
    trace = Trace(
        sampled.value_of(subject.name, sampled.thetas), first_group, run.diverging.ravel()
    )
    return trace, float(chains.bulk_ess(watched).min())


def _verdicts(table: pl.DataFrame, name: str) -> tuple[list[str], list[str]]:
    """The notes, and the parameterizations that got the neck's share wrong."""
    notes = []
    flagged = []
    for row in table.to_dicts():
        share = row["neck_share"]
        exact = row["exact_share"]
        error = (exact * (1 - exact) / max(row["ess"], 1)) ** 0.5
        # A chain that misses the neck overstates its own ESS, so half the share is wrong regardless.
        misses_neck = share < exact / 2
        clearly_differs = abs(share - exact) > max(4 * error, exact / 4)
        if misses_neck or clearly_differs:
            flagged.append(row["parameterization"])
            notes.append(
                f"The {row['parameterization']} form is wrong here: {share:.1%} of its draws have {plain(name)} in the "
                f"neck, where {exact:.1%} belong, although it accepts {row['acceptance']:.0%} of its moves."
            )
        elif row["divergences"]:
            notes.append(
                f"The {row['parameterization']} form diverged {row['divergences']:,} times."
            )
    return notes, flagged


def _advice(joint: Joint, block: int, factor: Factor) -> str:
    """Which groups to center, going by the `joint` density's present centering."""
    centered = joint.centering[joint.spans[block]].reshape(len(factor), -1).mean(axis=1) > 0.5
    if not centered.any():
        return "Use the non-centered form for every group: each has little data beside the prior."
    if centered.all():
        return "Use the centered form for every group: each has data enough to pin its own value."
    return (
        f"Mix the forms, as auto does. Center the groups with much data, {listing(factor.labels.filter(centered), 8)}; "
        f"leave the others non-centered, {listing(factor.labels.filter(~centered), 8)}."
    )


def funnel(
    request: Request,
    data: Reduced,
    sampler: str,
    prior_only: bool,
    draws: int | None,
    step: float,
    neck: float | None,
    parameter: str | None,
) -> Diagnosis:
    use_nuts = choice("sampler", sampler, ("nuts", "metropolis")) == "nuts"
    if draws is None:
        draws = _NUTS_DRAWS if use_nuts else _METROPOLIS_DRAWS
    draws = whole("draws", draws, 100)
    if not step > 0 or not (neck is None or neck > 0):
        raise InputError("step and neck must be above zero.")
    model = _prior_model(request, data) if prior_only else build_model(request, data)
    joint = Joint(joint_parts(model), prior_only)
    subject = _subject(model, joint, parameter)
    if prior_only:
        exact, exact_draws = _exact_prior(model, joint, subject)
    else:
        exact, exact_draws = _exact_posterior(model, subject)
    lowest_tenth, median = weighted_quantiles(
        exact.points[:, 0], exact.weights, np.array([_NECK_SHARE, 0.5])
    )
    neck = neck or float(lowest_tenth)

    has_pilot = not prior_only and has_nuts()
    if not has_pilot:
        # Without a pilot run, the automatic centering goes by the SD's exact median.
        joint.parts.blocks[subject.block].scales[subject.column].guess = float(median)
        joint = Joint(joint.parts, prior_only)
    tune(joint, "auto", request.seed, pilot=has_pilot)
    auto_centering = joint.centering.copy()
    rows = []
    traces = {}
    for form in (*PARAMETERIZATIONS[1:], "auto"):
        joint.set_centering(auto_centering if form == "auto" else float(form == "centered"))
        if use_nuts:
            run = nuts(joint, _CHAINS, draws // _CHAINS, request.seed)
        else:
            run = metropolis(joint, draws, request.seed, step)
        traces[form], ess = _trace(joint, run, subject)
        values = traces[form].scales
        rows.append(
            {
                "parameterization": form,
                "acceptance": run.acceptance,
                "divergences": int(run.diverging.sum()),
                "ess": ess,
                "ess_per_gradient": ess / run.evaluations,
                "smallest_sd": float(values.min()),
                "neck_share": float((values < neck).mean()),
                "exact_share": float(exact.weights[exact.points[:, 0] < neck].sum()),
            }
        )
    table = pl.DataFrame(rows)
    factor = data.factors[subject.value.factor]
    verdicts, flagged = _verdicts(table, subject.name)
    advice = _advice(joint, subject.block, factor)
    notes = [f"The neck is {plain(subject.name)} below {neck:.3g}.", *verdicts, advice]
    detail = FunnelDetail(subject.name, factor.labels[0], neck, exact_draws, traces)
    return Diagnosis(table, notes, flagged, detail)
