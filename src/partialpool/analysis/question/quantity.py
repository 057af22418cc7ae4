"""What is measured in a row: its mean for each trial or unit of exposure, and that unit's name."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from partialpool.analysis.question.rows import QuestionRows
from partialpool.analysis.question.scale import Transform
from partialpool.data.reduced import Linear, Observed, Reduced
from partialpool.engines.base import Engine
from partialpool.errors import InputError, listing, plain, quoted
from partialpool.likelihoods.base import Likelihood
from partialpool.model.count_data import success_notes
from partialpool.numerics.arrays import Floats
from partialpool.numerics.links import Link
from partialpool.spec.syntax import Call, columns_of, show

_NOISE = hermegauss(15)


def response_name(data: Reduced) -> str:
    """With the outcome that counts, where that needs saying."""
    outcome = f" = {quoted(data.design.coding.success)}" if success_notes(data) else ""
    return plain(show(data.design.formula.response)) + outcome


def unit_name(data: Reduced, transform: Transform | None = None, in_offset: bool = False) -> str:
    """Of a row's mean, such as "caught per unit of nights". A prediction is a count `in_offset`."""
    formula = data.design.formula
    likelihood = data.likelihood
    name = response_name(data)
    if transform:
        return plain(" and ".join(columns_of(formula.response)))
    if likelihood.bounded and not likelihood.ordered:
        return f"{name} per trial" if formula.size else f"chance of {name}"
    if not likelihood.offset_in_size:
        return name
    exposures = [formula.size]
    match None if in_offset else formula.offset:
        case Call("log", (exposure,)):
            exposures.append(exposure)
        case offset if offset:
            exposures.append(Call("exp", (offset,)))
    exposure_name = " * ".join(plain(show(node)) for node in exposures if node)
    return f"{name} per unit of {exposure_name}" if exposure_name else name


def offset_factor(rows: QuestionRows) -> Floats | float:
    """From a rate to a prediction. As in R, that of a count with an offset is the count in its own row."""
    offset = rows.data.design.formula.offset
    return np.exp(rows.variables[offset]) if offset and rows.data.likelihood.offset_in_size else 1.0


def in_unit(likelihood: Likelihood, rows: Observed, offset: Floats | None = None) -> Floats:
    """The responses in the unit of their means, and as they would be at another `offset`."""
    y = likelihood.scores(rows.y)
    size = np.asarray(rows.linear.size)
    if likelihood.counts:
        return y / np.where(size > 0, size, np.nan)
    if offset is None:
        return y
    return likelihood.link.value(likelihood.link.working(y) + offset - rows.linear.offset)


def means_from(
    engine: Engine,
    rows: Linear,
    theta: Floats,
    eta: Floats,
    transform: Transform | None,
    sigma: Sequence[Floats] = (),
) -> Floats:
    """(K, M). Through a transform it is y's mean over normal noise, and under any other noise its centre."""
    likelihood = engine.likelihood
    noisy = transform and engine.request.family == "normal" and not engine.request.formula.size
    own = sigma or (engine.own_at(theta, rows) if noisy or not likelihood.plain_mean else [])
    means = likelihood.mean(np.asarray(rows.size), eta, *own)
    if not transform:
        return means
    if not noisy:
        return transform.value(means)
    values = (
        weight * transform.value(transform.short_of_pole(means + node * own[0], means))
        for node, weight in zip(*_NOISE, strict=True)
    )
    return np.asarray(sum(values) / _NOISE[1].sum())


@dataclass(frozen=True)
class Mean(Link):
    """From eta (..., draws) to the mean, at draws of the family's `own` parameters."""

    likelihood: Likelihood
    size: Floats
    own: Sequence[Floats]

    @classmethod
    def of(cls, engine: Engine, theta: Floats) -> Link:
        data = engine.data
        if data.likelihood.plain_mean:
            return data.likelihood.link
        if data.design.own:
            raise InputError(
                f"With a formula for {listing(data.design.own)}, the mean has no simple curve. Use predict()."
            )
        own = [values[:, 0] for values in engine.own_at(theta, data.linear)]
        return cls(data.likelihood, np.array(data.usual_size), own)

    def value(self, x: Floats) -> Floats:
        return self.likelihood.mean(self.size, x, *self.own)

    @np.errstate(all="ignore")
    def working(self, value: Floats) -> Floats:
        """By halving, since the mean rises with eta."""
        wanted = self.likelihood.mean_link.working(value)
        step = 512.0
        eta: Floats = np.zeros(np.broadcast_shapes(np.shape(value), self.own[0].shape))
        while (step := step / 2) > 1e-9:
            eta += np.where(
                self.likelihood.working_mean(self.size, eta, *self.own) < wanted, step, -step
            )
        return np.where(np.abs(eta) > 500, np.copysign(np.inf, eta), eta)
