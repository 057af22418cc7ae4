"""What each group's own rows say, beside what all groups share."""

import numpy as np

from partialpool.engines.base import Collapsed, Engine
from partialpool.engines.unpooled.counts import CountsUnpooled
from partialpool.engines.unpooled.curves import CurvesUnpooled
from partialpool.engines.unpooled.normal import NormalUnpooled, OwnNoiseUnpooled
from partialpool.model.count_data import ratio
from partialpool.model.curve import CurveModel
from partialpool.model.glmm import Glmm
from partialpool.model.normal import NormalModel
from partialpool.model.pooling import sums_suffice, with_one_factor
from partialpool.model.values import GroupValue
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.terms.priors.covariance import Centring
from partialpool.terms.priors.rough_fit import own_estimates

# A group whose rows push eta without limit, as one with no events does, takes its response at this eta.
_INFINITE_ETA = 1e3


def closed_form(engine: Engine, factor: int) -> Collapsed | None:
    """No pooling for one factor, unless that takes a fit of `model.pooling.unpooled`."""
    model = engine.model
    if isinstance(model, NormalModel):
        if model.group_noise and model.group_noise.factor == factor:
            return OwnNoiseUnpooled(model, factor)
        return NormalUnpooled(model, factor)
    if isinstance(model, CurveModel):
        # This import loads Numba, so it waits until it is needed.
        from partialpool.engines.by_group.nonlinear import Nonlinear

        assert isinstance(engine, Nonlinear)
        return engine.unpooled
    return CountsUnpooled(model, factor) if sums_suffice(model, factor) else None


def unpooled_estimates(engine: Engine, value: GroupValue, theta: Floats) -> Floats:
    """(J,), with all that is shared at one node; NaN where a group's rows don't determine it."""
    model = engine.model
    unpooled = closed_form(engine, value.factor)
    if isinstance(unpooled, CountsUnpooled):
        return ratio(unpooled.y, unpooled.size)
    if isinstance(unpooled, CurvesUnpooled):
        return unpooled.estimate(model.ask(value))[0]
    if isinstance(unpooled, OwnNoiseUnpooled) and value.quantity == "sigma":
        return unpooled.raw_sigmas()
    if isinstance(unpooled, NormalUnpooled):
        group_chunks = chunks(engine.groups(value), CHUNK)
        eta = np.concatenate(
            each(lambda chunk: unpooled.estimate(model.ask(value, chunk).linear)[0], group_chunks)
        )
        if value.quantity == "response":
            return model.likelihood.mean(np.ones(1), eta, engine.value_of("sigma", theta))
        return eta
    assert isinstance(model, Glmm)
    return _most_likely(model, value, engine.coefficients_at(theta), engine.of_model(theta))


def _most_likely(model: Glmm, value: GroupValue, beta: Floats, theta: Floats) -> Floats:
    """(J,): the values at each group's maximum-likelihood effects, given the coefficients `beta`."""
    data = model.data
    unit = model.level.unit
    penalised = len(data.design.penalised)
    codes = data.linear.codes[value.factor]
    asked = model.ask(value).linear
    centring = Centring.of(with_one_factor(data, value.factor), 0)
    z = centring.apply(data.linear.z[value.factor]) / centring.spreads[:, None]
    asked_z = centring.apply(asked.z[value.factor]) / centring.spreads[:, None]
    offset = data.offset + beta @ data.linear.with_penalised(penalised)
    own = [values[0] for values in model.own_at(theta, data.linear)]
    effects = own_estimates(unit * z, offset, data.outcomes, own, codes, asked_z)
    estimates = beta @ asked.with_penalised(penalised) + unit * effects
    if value.quantity == "response":
        sides = data.outcomes.sides_by(codes)
        eta = np.where(sides == 0, estimates, _INFINITE_ETA * sides)
        own = [values[0] for values in model.own_at(theta, asked)]
        estimates = model.likelihood.mean(np.asarray(asked.size), eta, *own)
    return np.where(np.isfinite(estimates), estimates, np.nan)
