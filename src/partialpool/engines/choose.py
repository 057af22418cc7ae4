"""Which engine takes a model. docs/method.md has the table."""

from partialpool.data.reduced import Reduced
from partialpool.engines.base import Engine
from partialpool.engines.conjugate.beta_binomial import BetaBinomial
from partialpool.engines.conjugate.gamma_poisson import GammaPoisson
from partialpool.engines.gaussian.engine import GaussianEngine
from partialpool.engines.glmm_engine import GlmmEngine
from partialpool.engines.joint_parts import HasJoint, JointParts
from partialpool.engines.scale_mixture.engine import ScaledNormal
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.errors import InputError
from partialpool.model.curve import CurveModel
from partialpool.model.glmm import Glmm
from partialpool.numerics import costs
from partialpool.request import Request
from partialpool.spec.options import DEFAULT_LIMIT

_CONJUGATE = {"beta-binomial": BetaBinomial, "gamma-poisson": GammaPoisson}


def build(request: Request, data: Reduced) -> Engine:
    if request.family in _CONJUGATE:
        return _CONJUGATE[request.family](request, data)
    if request.formula.curve:
        from partialpool.engines.nonlinear.engine import Nonlinear  # compiled, so only when needed

        return Nonlinear(CurveModel.of(request, data))
    if request.formula.process:
        from partialpool.engines.gaussian.process import WithPaths  # compiled, so only when needed

        return WithPaths(request, data)
    if data.merging != "squares":
        return for_glmm(Glmm.of(request, data))
    own_scales = request.own_noise or request.effects_df
    return (ScaledNormal if own_scales else GaussianEngine)(request, data)


def for_glmm(model: Glmm) -> Engine:
    """The exact rule has the coefficients as hyperparameters, so it pays only where they are few.

    Many groups make their posterior nearly normal, and then it is the faster of the two.
    """
    from partialpool.engines.latent.engine import Latent  # compiled, so only when needed
    from partialpool.engines.one_effect.engine import OneEffect

    request, coefficients = model.request, model.coefficients.width
    scales = sum(len(block.axes) for blocks in model.blocks for block in blocks)
    fine = request.limit < DEFAULT_LIMIT / 2 or request.method == "ml"
    few = coefficients <= costs.MOST_EXACT_COEFFICIENTS
    exact = coefficients + scales <= 2 or (few and (fine or model.many_groups_differ))
    if model.canonical and model.has_one_effect and (exact or request.effects_df):
        return OneEffect(model, for_glmm)
    return (Uncollapsed if request.effects_df else Latent)(model, for_glmm)


def joint_parts(model: Engine) -> JointParts:
    """From an engine that has the coefficients among its hyperparameters."""
    if not model.has_joint:
        raise InputError(
            "rw(), ar1(), knee() and nonlinear means have no sampler: they are only integrated."
        )
    if isinstance(model, HasJoint):
        return model.joint_parts()
    if isinstance(model, GlmmEngine):
        return Uncollapsed(model.model, for_glmm).joint_parts()
    return ScaledNormal(model.request, model.data).joint_parts()
