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


def closed_form(engine: Engine, factor: int) -> Collapsed | None:
    """No pooling for one factor, unless that takes a fit of `model.pooling.unpooled`."""
    model = engine.model
    if isinstance(model, NormalModel):
        has_own_noise = model.group_noise and model.group_noise.factor == factor
        return OwnNoiseUnpooled(model, factor) if has_own_noise else NormalUnpooled(model, factor)
    if isinstance(model, CurveModel):
        from partialpool.engines.by_group.nonlinear import (
            Nonlinear,  # compiled, so only when needed
        )

        assert isinstance(engine, Nonlinear)
        return engine.unpooled
    return CountsUnpooled(model, factor) if sums_suffice(model, factor) else None


def unpooled_estimates(engine: Engine, value: GroupValue, theta: Floats) -> Floats:
    """(J,), with all that is shared at one node; NaN where a group's rows don't determine it."""
    model, alone = engine.model, closed_form(engine, value.factor)
    if isinstance(alone, CountsUnpooled):
        return ratio(alone.y, alone.size)
    if isinstance(alone, CurvesUnpooled):
        return alone.estimate(model.ask(value))[0]
    if isinstance(alone, OwnNoiseUnpooled) and value.quantity == "sigma":
        return alone.raw_sigmas()
    if isinstance(alone, NormalUnpooled):
        parts = chunks(engine.groups(value), CHUNK)
        eta = np.concatenate(
            each(lambda part: alone.estimate(model.ask(value, part).linear)[0], parts)
        )
        if value.quantity == "response":
            return model.likelihood.mean(np.ones(1), eta, engine.value_of("sigma", theta))
        return eta
    assert isinstance(model, Glmm)
    return _most_likely(model, value, engine.coefficients_at(theta), engine.of_model(theta))


def _most_likely(model: Glmm, value: GroupValue, beta: Floats, theta: Floats) -> Floats:
    """From the maximum likelihood of all the group's own effects, beside the coefficients `beta`."""
    data, f, unit = model.data, value.factor, model.level.unit
    penalised, codes = len(data.design.penalised), data.linear.codes[f]
    centring, asked = Centring.of(with_one_factor(data, f), 0), model.ask(value).linear
    z, wanted = (centring.apply(r.z[f]) / centring.spreads[:, None] for r in (data.linear, asked))
    offset = data.offset + beta @ data.linear.with_penalised(penalised)
    own = [values[0] for values in model.own_at(theta, data.linear)]
    effects = own_estimates(unit * z, offset, data.outcomes, own, codes, wanted)
    estimates = beta @ asked.with_penalised(penalised) + unit * effects
    if value.quantity == "response":
        sides = data.outcomes.sides_by(codes)
        eta = np.where(sides == 0, estimates, 1e3 * sides)
        own = [values[0] for values in model.own_at(theta, asked)]
        estimates = model.likelihood.mean(np.asarray(asked.size), eta, *own)
    return np.where(np.isfinite(estimates), estimates, np.nan)
