"""Complete pooling and no pooling, each as another model of the same data."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from itertools import compress

import numpy as np

from partialpool.data.design import INTERCEPT, Column
from partialpool.data.reduced import Linear, Reduced
from partialpool.model.base import Model
from partialpool.model.count_data import counts_of
from partialpool.model.glmm import Glmm
from partialpool.model.values import Ask, GroupValue
from partialpool.numerics.arrays import Bools, Floats, Index
from partialpool.request import Request
from partialpool.spec.priors import Prior, default, known
from partialpool.terms.priors.covariance import Centring, block_names
from partialpool.terms.priors.space import Parameter

FLAT = 100.0  # an SD that stands for a flat prior, in units over the term's spread
_FAR = 30.0  # units from its rough eta, at which a row says nothing of the coefficients


def complete(model: Model) -> Model:
    """The model in which groups do not differ."""
    varying = [column for groups in model.data.factors for column in groups.effects.columns]
    zeros = dict.fromkeys(model.terms.between_groups, known(0))
    pooled = model.under(_derived_request(model, zeros, varying))
    return replace(pooled, group_values=model.group_values, derived=True)


def _derived_request(model: Model, changes: dict[str, Prior], varying: Iterable[Column]) -> Request:
    """Where groups have intercepts, another pooling estimates their mean even if the user gave it."""
    priors = model.request.priors.replacing(changes)
    if any(column.name == INTERCEPT for column in varying) and priors.is_known(INTERCEPT, "coef"):
        priors = priors.replacing({INTERCEPT: None})
    return replace(model.request, priors=priors, method="bayes", effects_df=None, own_noise=False)


def shared_columns(data: Reduced, factor: int) -> Bools:
    """The fixed columns that are no part of the groups' own values."""
    groups = data.factors[factor]
    effects = range(len(groups.effects.columns))
    return np.array(
        [not any(groups.includes(t, c) for t in effects) for c in data.design.fixed], bool
    )


def sums_suffice(model: Model, factor: int) -> bool:
    """Whether a group's own rows say no more than their total count and size do."""
    data = model.data
    quantities = [value.quantity for value in model.group_values if value.factor == factor]
    shares_slopes = shared_columns(data, factor).any() or model.terms.smooths
    plain = data.merging == "sums" and not shares_slopes and not data.offset.any()
    return model.conjugate or (quantities == ["response"] and bool(plain))


def with_one_factor(data: Reduced, factor: int) -> Reduced:
    """Without the other factors or any path. The effects form one block, so that all slopes are centred."""
    groups = data.factors[factor]
    linear = data.linear
    effects = replace(groups.effects, blocks=(slice(0, len(groups.effects.columns)),))
    return replace(
        data,
        design=replace(data.design, formula=replace(data.design.formula, processes=())),
        linear=replace(linear, z=(linear.z[factor],), codes=(linear.codes[factor],), inputs=None),
        factors=(replace(groups, effects=effects, enclosing=()),),
    )


@dataclass(frozen=True)
class _Reduction:
    """From the sums of a full model to those of one factor's groups, each on its own."""

    factor: int
    shared: Bools  # as `shared_columns` gives them
    # Each shared column's regression on the other columns, which the groups' effects take over.
    overlap: Floats
    centres: Floats  # (q,) of the effects' wide priors

    def __call__(self, rows: Linear) -> Linear:
        x = rows.x[self.shared] - self.overlap @ rows.x[~self.shared]
        z = rows.z[self.factor]
        codes = rows.codes[self.factor]
        offset = rows.offset + self.centres @ z
        return replace(rows, x=x, z=(z,), codes=(codes,), offset=offset, inputs=None)


@dataclass(frozen=True, eq=False, kw_only=True)
class UnpooledGlmm(Glmm):
    """One factor's effects have independent, all but flat priors, beside the slopes that all groups share."""

    full: Glmm  # the model that this is the no-pooling version of
    reduction: _Reduction

    @property
    def hyperparameters(self) -> list[Parameter]:
        """The effects' wide SDs are no part of the model."""
        return self.space.parameters[len(self.terms.groups[0].space.parameters) :]

    def ask(self, value: GroupValue, groups: Index = slice(None)) -> Ask:
        in_full = self.full.ask(replace(value, factor=self.reduction.factor), groups)
        return Ask(self.reduction(in_full.linear), value.quantity, value.factor)


def unpooled(model: Glmm, factor: int) -> UnpooledGlmm:
    data = with_one_factor(model.data, factor)
    (groups,) = data.factors
    level = model.level
    shared = shared_columns(model.data, factor)
    overlap = np.linalg.lstsq(data.linear.x[~shared].T, data.linear.x[shared].T)[0].T
    centres = np.zeros(len(groups.effects.columns))
    if not data.merging:  # counts that add up get their intercepts' prior from added rows instead
        centres[[column.name == INTERCEPT for column in groups.effects.columns]] = level.value
    reduction = _Reduction(factor, shared, overlap, centres)

    sd_names, correlation_names = block_names(groups, groups.effects.blocks[0])
    sds = FLAT * level.unit / Centring.of(data, 0).spreads
    priors = {name: default("known", sd) for name, sd in zip(sd_names, sds, strict=True)}
    priors |= dict.fromkeys(correlation_names, default("known", 0))
    request = _derived_request(model, priors, groups.effects.columns)
    if model.own.thresholds:
        # The groups' intercepts take over their centre, so the user's priors on them are dropped.
        thresholds = dict.fromkeys(p.name for p in model.own.thresholds.printed)
        request = replace(request, priors=request.priors.replacing(thresholds))

    if data.merging:
        data = _with_prior_rows(model, data, reduction)
    else:
        data = _with_bounded_groups(data, reduction(model.data.linear), level.unit)
    design = replace(data.design, fixed=tuple(compress(data.design.fixed, shared)))
    defaults = model.coefficients.defaults.take(shared[model.coefficients.basis.free])
    glmm = Glmm.of(request, replace(data, design=design), defaults, level)
    attributes = {field.name: getattr(glmm, field.name) for field in fields(glmm)}
    return replace(UnpooledGlmm(**attributes, full=model, reduction=reduction), derived=True)


def _with_prior_rows(model: Glmm, data: Reduced, reduction: _Reduction) -> Reduced:
    """For counts that add up, one more row in each group carries the intercept's prior."""
    intercepts = [
        model.ask(value).linear
        for value in model.group_values
        if value.factor == reduction.factor and value.quantity == "response"
    ]
    linear = Linear.concatenate([reduction(rows) for rows in (model.data.linear, *intercepts)])
    events, size = counts_of(data).prior_row

    def padded(values: Floats, value: float) -> Floats:
        return np.append(values, np.full(len(linear) - len(values), value))

    return replace(
        data,
        linear=linear,
        y=padded(data.y, events),
        size=padded(data.size, size or 1e-12 * data.size.mean()),
        variables={v: padded(values, values[0]) for v, values in data.variables.items()},
        offset=padded(data.offset, 0),
        count=padded(data.count, 0),
        one=padded(data.one, 1),
    )


def _with_bounded_groups(data: Reduced, linear: Linear, unit: float) -> Reduced:
    """A group whose rows bound it on one side only has no estimate of its own.

    Its rows' etas are held far out on the open side, where the rows speak only of the family's own
    parameters.
    """
    (codes,) = linear.codes
    (z,) = linear.z
    sides = np.nan_to_num(data.outcomes.sides_by(codes))[codes]
    held = sides != 0
    far_eta = data.likelihood.rough(data.y, data.size) + _FAR * unit * sides
    x = linear.x * ~held
    z = z * np.where(held, 1e-4, 1)
    penalised = None if linear.penalised is None else linear.penalised * ~held
    return replace(
        data,
        linear=replace(linear, x=x, z=(z,), offset=0.0, penalised=penalised),
        offset=np.where(held, far_eta, data.offset + linear.offset),
    )
