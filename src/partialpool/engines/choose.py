"""Which engines take a model, and in what order they are tried. docs/method.md has the table.

Those that are compiled are imported only when a model needs them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from partialpool.engines.base import Engine
from partialpool.engines.by_group.engine import ByGroup
from partialpool.engines.by_group.scales import ScaleRule
from partialpool.engines.conjugate.beta_binomial import BetaBinomial
from partialpool.engines.conjugate.gamma_poisson import GammaPoisson
from partialpool.engines.gaussian.engine import GaussianEngine
from partialpool.engines.joint_parts import JointParts
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.engines.unpooled.normal import refuse_silent_groups
from partialpool.errors import InputError
from partialpool.model.base import Model
from partialpool.model.conjugate import ConjugateModel
from partialpool.model.curve import CurveModel
from partialpool.model.glmm import Glmm
from partialpool.model.normal import NormalModel
from partialpool.numerics import costs
from partialpool.spec.options import Tolerance


class Choice(NamedTuple):
    engine: Engine
    name: str
    reason: str  # why it suits the model


def choices(model: Model) -> Iterator[Choice]:
    """The quickest comes first. Each later one is slower and more exact, and is built only if asked for."""
    if model.obstacle:
        yield Choice(_uncollapsed(model), "no engine", model.obstacle)
    elif isinstance(model, ConjugateModel):
        yield Choice(_uncollapsed(model), "conjugate engine", "the groups have a closed form")
    elif isinstance(model, CurveModel):
        from partialpool.engines.by_group.nonlinear import Nonlinear

        yield Choice(Nonlinear(model), "engine by group", "the mean is nonlinear")
    elif isinstance(model, NormalModel) and model.has_group_scales:
        rule = ScaleRule(model, GaussianEngine(model))
        yield Choice(ByGroup(model, rule), "engine by group", "each group has a scale of its own")
    elif isinstance(model, NormalModel):
        yield from _by_solver(
            GaussianEngine(model), "gaussian engine", "rows and effects are normal"
        )
    else:
        assert isinstance(model, Glmm)
        yield from _for_glmm(model)


def first_engine(model: Model) -> Engine:
    return next(choices(model)).engine


def _by_solver(engine: Engine, name: str, reason: str) -> Iterator[Choice]:
    if not engine.simulates:
        yield Choice(engine, name, reason)
        return
    yield Choice(engine, f"{name}, by iteration", f"{reason}, and many effects are crossed")
    if engine.factored:
        yield Choice(engine.factored, name, "the crossed effects are few enough to factor")


def _for_glmm(model: Glmm) -> Iterator[Choice]:
    from partialpool.engines.by_group.linear import linear_rule
    from partialpool.engines.latent.engine import Latent

    exact_first = _is_quickest_by_group(model)
    if not exact_first:
        yield from _by_solver(Latent(model), "latent engine", "the rows are not normal")
    if exact_first or _is_affordable_by_group(model):
        reason = (
            "the intercepts are nested"
            if model.nested_intercepts
            else "a group has at most one effect"
        )
        yield Choice(ByGroup(model, linear_rule(model)), "engine by group", reason)


def _is_affordable_by_group(model: Glmm) -> bool:
    if model.coefficients.width > costs.MOST_HYPERPARAMETERS:
        return False
    if model.nested_intercepts:
        information = model.most_information(model.nested_intercepts[1])
        return information <= costs.MOST_NESTED_INFORMATION
    on_grid = len(model.data.y) <= costs.MOST_GRID_ROWS and not model.derived
    return model.has_one_effect and (model.canonical or on_grid)


def _is_quickest_by_group(model: Glmm) -> bool:
    """That engine has the coefficients as hyperparameters, so it pays only where they are few.

    Many groups make the coefficients' posterior nearly normal, unless a coefficient is separated. A fine
    tolerance is beyond the latent engine, and so are skewed groups.
    """
    request = model.request
    if request.effects_df:
        return True
    if not (model.canonical or model.nested_intercepts) or not _is_affordable_by_group(model):
        return False
    coefficients = model.coefficients.width
    if coefficients + len(model.space.axes) <= 2 or model.many_groups_are_skewed:
        return True
    if coefficients > costs.MOST_EXACT_COEFFICIENTS:
        return False
    if request.tolerance.limit < Tolerance().usual / 2 or request.method == "ml":
        return True
    is_regular = model.many_groups_differ and not model.nested_intercepts
    return is_regular and not model.separated_names


def _uncollapsed(model: Model) -> Uncollapsed:
    if isinstance(model, ConjugateModel):
        return (BetaBinomial if model.likelihood.bounded else GammaPoisson)(model)
    if isinstance(model, NormalModel):
        refuse_silent_groups(model)
        return Uncollapsed(model, GaussianEngine(model).coefficient_block())
    assert isinstance(model, Glmm)
    return Uncollapsed(model, model.coefficients)


def joint_parts(model: Model) -> JointParts:
    """The model with nothing integrated out."""
    if not model.can_sample:
        raise InputError("knee() and nonlinear means have no sampler: they are only integrated.")
    # The sampler changes the covariances' axes, so it gets blocks of its own.
    return JointParts.of(_uncollapsed(model.under(model.request)))
