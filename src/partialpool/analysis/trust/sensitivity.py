"""How the results move under other priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import polars as pl

from partialpool.analysis.findings import Diagnosis
from partialpool.analysis.question.drawing import summary_columns
from partialpool.data.design import INTERCEPT
from partialpool.engines.base import Engine
from partialpool.engines.choose import choices, joint_parts
from partialpool.errors import InputError, listing, plain, quoted
from partialpool.inference.draws import draw_names
from partialpool.inference.methods import fit_reduced
from partialpool.inference.posterior import Posterior
from partialpool.inference.result import Result
from partialpool.inference.tables import population_summary, term_summaries
from partialpool.integrate.grid import Grid
from partialpool.integrate.target import (
    NORMAL_WIDTH,
    Density,
    Function,
    Nodes,
    finite,
    mean_and_sd,
    weighted_quantiles,
)
from partialpool.model.base import Model
from partialpool.numerics.arrays import Floats, normalised
from partialpool.spec.options import probabilities
from partialpool.spec.priors import Prior, Priors, default
from partialpool.terms.priors.defaults import WIDTH, response_spread
from partialpool.terms.priors.level import Level
from partialpool.terms.priors.space import Parameter

Alternatives: TypeAlias = Mapping[str, Mapping[str, object]] | Sequence[Mapping[str, object]]

# A result hangs on the prior if its median or an end of its interval moves by this many posterior SDs.
HANGS = 0.5
AS_FITTED = "as fitted"
# The usual alternatives multiply a prior's width by these factors.
_NARROWER = 0.4
_WIDER = 3
_MOST_GROUPS = 2_000  # The table shows only the groups that move most, but the notes look at all.
# If every factor has more groups than this, they outweigh the scales' priors, so no note is sought.
_MANY_GROUPS = 100
# Reweighting keeps all the nodes unthinned, so beyond this many nodes times groups the model is refitted.
_MOST_REWEIGHTED = 1e6

# Shifts are measured on intervals of this level, whatever level the table shows. These are the
# rows of a summary that hold the interval's ends and the median.
_SHIFT_LEVEL = 0.9
_LOW = 2
_MEDIAN = 3
_HIGH = 4


@dataclass(frozen=True)
class _Reweighted:
    original: Density
    log_ratio: Function

    def cloud(self) -> Nodes:
        cloud = self.original.cloud()
        return Nodes(
            cloud.points, normalised(np.log(cloud.weights) + self.log_ratio(cloud.points))[0]
        )

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        cloud = self.cloud()
        values = function(cloud.points)
        quantiles = [
            weighted_quantiles(row, cloud.weights, np.array(probabilities)) for row in values
        ]
        return np.hstack([mean_and_sd(values, cloud.weights), quantiles])

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        cloud = self.cloud()
        return rng.choice(cloud.points, count, p=cloud.weights)


def _tilted(density: Density, log_ratio: Function) -> Density:
    """A grid stays one: as a cloud, its rows of equal values would give quantiles in steps."""
    if not isinstance(density, Grid):
        return _Reweighted(density, log_ratio)
    change = finite(log_ratio, density.points).reshape(density.values.shape)
    return replace(density, values=density.values + change)


def usual_alternatives(result: Result) -> dict[str, Priors]:
    engine = result.engine
    return (
        _scale_alternatives(engine) | _coefficient_alternatives(result) | _own_alternatives(engine)
    )


def _own_alternatives(engine: Engine) -> dict[str, Priors]:
    """For a family's shape, or its chance of a zero."""
    free = {p.name for p in engine.parameters if p.free}
    wider = {}
    for own in engine.likelihood.own:
        if own.name in free and own.kind == "probability":
            wider[own.name] = default("beta", 0.5, 0.5)
        elif own.name in free and own.kind == "shape":
            wider[own.name] = default("log_normal", 1, WIDTH)
    if not wider:
        return {}
    return {f"wider {' and '.join(wider)}": engine.request.priors.replacing(wider)}


def _coefficient_alternatives(result: Result) -> dict[str, Priors]:
    """Each prior is widened and narrowed; a flat one gives way to one of the usual width.

    The default prior on a count's intercept is off centre by design, so it is only widened.
    """
    engine = result.engine
    data = result.engine.data
    given = result.engine.request.priors
    medians = population_summary(result.posterior, (0.5,))[2]
    unit = response_spread(data) if data.merging == "squares" else Level.of(data).unit
    usual: dict[str, Prior | None] = {}
    narrower: dict[str, Prior | None] = {}
    wider: dict[str, Prior | None] = {}
    curve = engine.request.formula.curve
    columns = {column.name: x for column, x in zip(data.design.fixed, data.linear.x, strict=True)}
    for parameter, median in zip(engine.parameters, medians, strict=True):
        name = parameter.name
        prior = parameter.prior
        if prior is None or not parameter.free or parameter.group not in ("coef", "threshold"):
            continue
        if curve and prior.kind not in ("normal", "logistic", "student_t", "log_normal"):
            continue  # The last argument of such a prior is not its width.
        if not prior.default and (not curve or curve.knee):
            usual[name] = None
        if not parameter.flat:
            wider[name] = prior.times(_WIDER)
            if name != INTERCEPT or not prior.default:
                narrower[name] = prior.times(_NARROWER)
        elif (x := columns.get(name)) is not None and (name != INTERCEPT or len(columns) == 1):
            centred = x - (name != INTERCEPT) * data.one * ((x * data.one) @ data.row_weights)
            spread = float(centred**2 @ data.row_weights) ** 0.5 or 1.0
            narrower[name] = Prior("normal", (0, WIDTH * max(unit / spread, abs(median))))
    alternatives = {"default": usual, "narrower": narrower, "wider": wider}
    return {
        f"{label} coefficients": given.replacing(changes)
        for label, changes in alternatives.items()
        if changes
    }


def _scale_alternatives(engine: Engine) -> dict[str, Priors]:
    """For the groups' scales, in units of their default priors. Like those, they apply centred."""
    own_names = [p.name for p in engine.likelihood.own if p.kind != "excess"]
    names = [
        p.name
        for p in engine.parameters
        if p.free and p.group in ("sd", None) and p.name not in own_names
    ]
    given = engine.request.priors
    bare = given.replacing(dict.fromkeys(names))
    usual = {
        p.name: p.prior
        for p in engine.model.under(replace(engine.request, priors=bare)).hyperparameters
        if p.prior and p.name in names
    }
    units = {name: prior.arguments[-1] for name, prior in usual.items()}
    any_stated = any(not p.prior.default for p in engine.parameters if p.prior and p.name in names)
    alternatives = {
        "default": usual if any_stated else {},
        "narrower": {
            name: default("half_normal", _NARROWER * unit) for name, unit in units.items()
        },
        "wider": {name: prior.times(_WIDER) for name, prior in usual.items()},
        "heavy-tailed": {name: default("half_cauchy", unit) for name, unit in units.items()},
    }
    return {label: given.replacing(changes) for label, changes in alternatives.items() if changes}


def _counterpart(result: Result, model: Model) -> Engine | None:
    """An engine for `model` in which the fit's nodes mean the same and have the same likelihood, if there is one."""
    posterior = result.posterior
    engine = result.engine
    engines = (choice.engine for choice in choices(model))
    alike = (e for e in engines if type(e) is type(engine) and e.simulates == engine.simulates)
    other = joint_parts(model).engine if posterior.accuracy.draws else next(alike, None)
    if not other:
        return None
    same_priors = [p.prior for p in other.integrated] == [p.prior for p in engine.integrated]
    if not same_priors or list(other.space.axes) != list(engine.space.axes):
        return None
    u = posterior.coordinates(posterior.integral.nodes.points)
    ours = engine.report(engine.space.values(u))
    theirs = other.report(other.space.values(u))
    return other if np.allclose(ours, theirs, rtol=1e-9, atol=0) else None


def _reweighted(result: Result, model: Model) -> tuple[Posterior, float] | None:
    """The posterior under `model`'s priors, and the factor by which its error may grow. None if it takes a refit."""
    other = _counterpart(result, model)
    if other is None:
        return None
    posterior = result.posterior
    engine = result.engine
    sampled = posterior.accuracy.draws
    nodes = posterior.integral.nodes

    def log_ratio(points: Floats) -> Floats:
        u = posterior.coordinates(points)
        return other.space.log_prior(u) - engine.space.log_prior(u)

    with np.errstate(all="ignore"):
        log_ratios = log_ratio(nodes.points)
        ratios = np.exp(log_ratios - log_ratios.max())
    mean = nodes.weights @ ratios
    if not mean > 0:
        return None
    nodes = Nodes(nodes.points, nodes.weights * ratios / mean)
    density = _tilted(posterior.integral.density, log_ratio)
    integral = replace(posterior.integral, nodes=nodes, density=density)
    reweighted = replace(
        posterior, engine=engine if sampled else other, integral=integral, table_nodes=nodes
    )
    return reweighted, float(1 / mean)


def _under(result: Result, priors: Priors, slack: float) -> Posterior:
    """The posterior under other priors: by reweighting if that is accurate enough, else by a refit."""
    request = result.engine.request
    accuracy = result.posterior.accuracy
    request = replace(request, priors=priors, tolerance=request.tolerance.times(slack))
    groups = sum(map(len, result.engine.data.factors))
    affordable = accuracy.draws or len(result.posterior.integral.nodes) * groups < _MOST_REWEIGHTED
    if affordable and (reweighted := _reweighted(result, result.engine.model.under(request))):
        posterior, error_growth = reweighted
        if accuracy.error * error_growth <= slack * accuracy.tolerance:
            return posterior
    return fit_reduced(request, result.engine.data).posterior


def _shifts(summary: Floats, base: Floats, *, median_only: bool = False) -> Floats:
    """The most that the median and the interval's ends move, in SDs of the wider of the two posteriors."""
    rows = [_MEDIAN] if median_only else [_LOW, _MEDIAN, _HIGH]
    width = np.maximum(summary[_HIGH] - summary[_LOW], base[_HIGH] - base[_LOW])
    with np.errstate(all="ignore"):
        moves = np.abs(summary[rows] - base[rows]).max(axis=0)
        return np.asarray(np.nan_to_num(moves / width * NORMAL_WIDTH))


def _sentence(label: str, name: str, shift: float) -> str:
    return (
        f"The results hang on the prior: under the prior {quoted(label)}, {plain(name)} moves by {shift:.1f} "
        "posterior SDs. Choose the prior from what you know."
    )


def prior_notes(result: Result) -> list[str]:
    """A quick look, by reweighting. A scale's own upper end always follows its prior, so it is left out."""
    engine = result.engine
    wanted = probabilities(_SHIFT_LEVEL)
    judged = np.array([p.free and p.name != "sigma" for p in engine.parameters], dtype=bool)
    if not judged.any() or all(len(factor) > _MANY_GROUPS for factor in engine.data.factors):
        return []
    base = population_summary(result.posterior, wanted)
    worst = (0.0, "", "")
    is_scale = np.array([p.group not in ("coef", "threshold") for p in engine.parameters])
    for label, priors in _scale_alternatives(engine).items():
        model = engine.model.under(replace(engine.request, priors=priors))
        if reweighted := _reweighted(result, model):
            summary = population_summary(reweighted[0], wanted)
            median_shifts = _shifts(summary, base, median_only=True)
            shifts = np.where(judged, np.where(is_scale, median_shifts, _shifts(summary, base)), 0)
            most_moved = engine.parameters[int(shifts.argmax())]
            worst = max(worst, (float(shifts.max()), label, most_moved.name))
    shift, label, name = worst
    return [f"{_sentence(label, name, shift)} See sensitivity()."] if shift > HANGS else []


def _parse_alternatives(engine: Engine, alternatives: Alternatives) -> dict[str, Priors]:
    """By label, from one set of priors, a list of sets, or a mapping from labels to sets."""
    if isinstance(alternatives, Mapping):
        is_one_set = not all(isinstance(value, Mapping) for value in alternatives.values())
        if is_one_set:
            alternatives = [alternatives]
    if not isinstance(alternatives, Mapping):
        alternatives = {", ".join(f"{k}={v}" for k, v in dict(a).items()): a for a in alternatives}
    return {
        label: engine.request.priors.overridden(Priors.parse(priors), engine.classes)
        for label, priors in alternatives.items()
    }


def _kind(parameter: Parameter) -> str:
    if parameter.group in ("coef", "threshold"):
        return "coefficient"
    return "scale" if parameter.prior else "derived"


def _summary(posterior: Posterior, wanted: Sequence[float]) -> Floats:
    """The summaries of the parameters and then of the groups' values, without the groups' shrinkage."""
    population = population_summary(posterior, wanted)
    return np.hstack([population, *(rows[:-1] for rows in term_summaries(posterior, wanted))])


def _notes(table: pl.DataFrame, moved: pl.DataFrame) -> list[str]:
    """`moved` has the rows of `table` that hang on the prior, the largest shift first."""
    decisive = moved.filter(pl.col("kind") != "scale")
    if len(decisive):
        notes = [_sentence(*decisive.select("prior", "quantity", "shift").row(0))]
    else:
        largest = table.filter(pl.col("kind") != "scale")["shift"].to_numpy().max(initial=0.01)
        notes = [
            f"The coefficients and the groups hardly depend on the prior: none moves by more than {largest:.2f} posterior SDs."
        ]
    if scales := moved.filter(kind="scale")["quantity"].unique(maintain_order=True).to_list():
        notes.append(f"What the data say of {listing(scales)} does depend on its prior.")
    return notes


def _with_fewer_groups(table: pl.DataFrame) -> pl.DataFrame:
    largest_shifts = table.group_by("quantity").agg(pl.max("shift"))
    most_moved = largest_shifts.top_k(_MOST_GROUPS, by="shift")["quantity"]
    return table.filter(
        (pl.col("kind") != "group") | pl.col("quantity").is_in(most_moved.implode())
    )


def sensitivity(
    result: Result, alternatives: Alternatives | None, level: float, slack: float = 1.0
) -> Diagnosis:
    """`slack` multiplies the tolerance."""
    result = result.bayesian
    wanted = probabilities(level)
    engine = result.engine
    if alternatives is None:
        by_label = usual_alternatives(result)
    else:
        by_label = _parse_alternatives(engine, alternatives)
    if not by_label:
        raise InputError("This fit has nothing unknown whose prior could be changed.")
    names = draw_names(engine, engine.group_values)
    kinds = [_kind(parameter) for parameter in engine.parameters]
    kinds += ["group"] * (len(names) - len(kinds))
    for_shifts = probabilities(_SHIFT_LEVEL)
    tables = []
    base = None
    for label, priors in {AS_FITTED: None, **by_label}.items():
        posterior = result.posterior if priors is None else _under(result, priors, slack)
        shown = _summary(posterior, wanted)
        measured = shown if wanted == for_shifts else _summary(posterior, for_shifts)
        if base is None:
            base = measured
        columns = {
            "quantity": names,
            "kind": kinds,
            **summary_columns(shown),
            "shift": _shifts(measured, base),
        }
        tables.append(
            pl.DataFrame(columns)
            .select(pl.lit(label).alias("prior"), pl.all())
            .filter(pl.col("kind") != "derived")
        )
    table = pl.concat(tables)
    moved = table.filter(pl.col("shift") > HANGS).sort("shift", descending=True)
    notes = _notes(table, moved)
    if len(names) > _MOST_GROUPS:
        table = _with_fewer_groups(table)
    return Diagnosis(table, notes, moved["quantity"].unique(maintain_order=True).to_list())
