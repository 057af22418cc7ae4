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

_NECK_SHARE = 0.1
_EXACT_DRAWS = 100_000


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


def _prior_model(request: Request, data: Reduced) -> Model:
    """Coefficients can't be drawn from a flat prior, and play no part in the funnel."""
    engine = first_engine(build_model(request, data))
    fixed = {p.name: known(0) for p in engine.parameters if p.group == "coef" and p.flat}
    if flat := [p.name for p in engine.parameters if p.group != "coef" and p.flat]:
        raise InputError(f"The prior alone can't be sampled while it is flat on {listing(flat)}.")
    return build_model(replace(request, priors=request.priors.replacing(fixed)), data)


def _exact(
    model: Model, joint: Joint, block: int, column: int, term: GroupValue
) -> tuple[Nodes, Trace]:
    """The scale's exact distribution, and exact draws of it with the first group."""
    effect_block = joint.parts.blocks[block]
    rng = np.random.default_rng(model.request.seed)
    scale = effect_block.scales[column]
    no_divergences = np.zeros(0, dtype=bool)
    if joint.prior_only:
        values, log_prior = scale.decode(
            scale.start(1, False) + np.linspace(-40, 40, 80_001)[:, None]
        )
        nodes = Nodes(values, normalised(np.nan_to_num(log_prior, nan=-np.inf))[0])
        scales = rng.choice(values, _EXACT_DRAWS, p=nodes.weights)
        effects = effect_block.draw(scales[..., None], 0 * scales, model.request.effects_df, rng)
        return nodes, Trace(scales[:, 0], effects[:, 0, 0], no_divergences)
    if model.obstacle:
        raise InputError(
            f"The funnel is judged against the exact answer, and there is none when {model.obstacle}."
        )
    result = Result.of(without_sampling(model), model.request)
    engine = result.engine
    posterior = result.posterior
    cloud = posterior.integral.density.cloud()
    name = scale.parameters[0].name
    points = draw_points(
        result, int(np.clip(1 / engine.effort.node, 500, _EXACT_DRAWS)), engine.request.seed
    )
    (values,) = all_draws(result, points, [engine.model.ask(term, slice(0, 1))])
    nodes = Nodes(engine.value_of(name, posterior.theta(cloud.points))[:, None], cloud.weights)
    return nodes, Trace(
        engine.value_of(name, posterior.theta(points)), values[:, 0], no_divergences
    )


def _trace(joint: Joint, run: Run, name: str, term: GroupValue, effect: int) -> tuple[Trace, float]:
    """A run's trace, and the ESS of the slowest among the hyperparameters and the groups' own values."""
    sampled = Sampled(joint, run.points.reshape(-1, joint.dimension))
    asks = [sampled.model.ask(value, slice(0, 200)) for value in sampled.group_values]
    groups = sampled.draw(sampled.thetas, asks, np.random.default_rng(0))
    watched = np.hstack([sampled.coordinates, *groups]).T.reshape(-1, *run.diverging.shape)
    first_group = (
        sampled.effects[:, effect]
        if joint.prior_only
        else groups[sampled.group_values.index(term)][:, 0]
    )
    trace = Trace(sampled.value_of(name, sampled.thetas), first_group, run.diverging.ravel())
    return trace, float(chains.bulk_ess(watched).min())


def _advice(
    table: pl.DataFrame, joint: Joint, block: int, name: str, factor: Factor
) -> tuple[list[str], list[str]]:
    """The notes, and the parameterizations that got the neck's share wrong."""
    notes = []
    flagged = []
    for row in table.to_dicts():
        share = row["neck_share"]
        exact = row["exact_share"]
        error = (exact * (1 - exact) / max(row["ess"], 1)) ** 0.5
        if share < exact / 2 or abs(share - exact) > max(4 * error, exact / 4):
            flagged.append(row["parameterization"])
            notes.append(
                f"The {row['parameterization']} form is wrong here: {share:.1%} of its draws have {plain(name)} in the "
                f"neck, where {exact:.1%} belong, although it accepts {row['acceptance']:.0%} of its moves."
            )
        elif row["divergences"]:
            notes.append(
                f"The {row['parameterization']} form diverged {row['divergences']:,} times."
            )
    centered = joint.centering[joint.spans[block]].reshape(len(factor), -1).mean(axis=1) > 0.5
    if not centered.any():
        notes.append(
            "Use the non-centered form for every group: each has little data beside the prior."
        )
    elif centered.all():
        notes.append(
            "Use the centered form for every group: each has data enough to pin its own value."
        )
    else:
        notes.append(
            f"Mix the forms, as auto does. Center the groups with much data, {listing(factor.labels.filter(centered), 8)}; "
            f"leave the others non-centered, {listing(factor.labels.filter(~centered), 8)}."
        )
    return notes, flagged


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
    draws = whole("draws", (4_000 if use_nuts else 20_000) if draws is None else draws, 100)
    if not step > 0 or not (neck is None or neck > 0):
        raise InputError("step and neck must be above zero.")
    model = _prior_model(request, data) if prior_only else build_model(request, data)
    joint = Joint(joint_parts(model), prior_only)
    scales = {
        s.parameters[0].name: (b, t)
        for b, block in enumerate(joint.parts.blocks)
        for t, s in enumerate(block.scales)
        if s.axes and isinstance(block.term, Groups | GroupNoise)
    }
    if not scales:
        raise InputError("A funnel needs a group term whose SD is not known.")
    name = choice("parameter", parameter or next(iter(scales)), scales)
    block, column = scales[name]
    effect_block = joint.parts.blocks[block]
    terms = [
        t
        for t in model.group_values
        if t.factor == effect_block.term.factor and (t.quantity == "sigma") == effect_block.in_noise
    ]
    term = terms[column + effect_block.columns.start]
    exact, exact_draws = _exact(model, joint, block, column, term)
    lowest_tenth, median = weighted_quantiles(
        exact.points[:, 0], exact.weights, np.array([_NECK_SHARE, 0.5])
    )
    neck = neck or float(lowest_tenth)

    scale = effect_block.scales[column]
    if prior_only or not has_nuts():  # no pilot: the exact median serves
        scale.guess = float(median)
        joint = Joint(joint.parts, prior_only)
    tune(joint, "auto", request.seed, pilot=has_nuts() and not prior_only)
    auto_centering = joint.centering.copy()
    rows = []
    traces = {}
    for form in (*PARAMETERIZATIONS[1:], "auto"):
        joint.set_centering(auto_centering if form == "auto" else float(form == "centered"))
        run: Run = (
            nuts(joint, 4, draws // 4, request.seed)
            if use_nuts
            else metropolis(joint, draws, request.seed, step)
        )
        traces[form], ess = _trace(joint, run, name, term, joint.spans[block].start + column)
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
    notes, flagged = _advice(table, joint, block, name, data.factors[term.factor])
    label = data.factors[term.factor].labels[0]
    detail = FunnelDetail(name, label, neck, exact_draws, traces)
    return Diagnosis(
        table, [f"The neck is {plain(name)} below {neck:.3g}.", *notes], flagged, detail
    )
