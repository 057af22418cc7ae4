"""No pooling for normal data: one factor's effects have flat priors, and sigma is shared."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy.special import chdtri, gammaln, stdtrit

from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer, Collapsed, Given
from partialpool.engines.effort import Effort
from partialpool.engines.gaussian.response import on_response
from partialpool.errors import InputError, listing, quoted
from partialpool.model.normal import NormalModel
from partialpool.model.tails import scale_tails
from partialpool.model.values import Ask
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, sum_by
from partialpool.numerics.distributions import Closed
from partialpool.spec.priors import default
from partialpool.terms.space import Parameter, Space

_UNDETERMINED = 1e-7


class NormalUnpooled(Collapsed):
    effort = Effort(1e-7)

    def __init__(self, model: NormalModel, factor: int, shared_noise: bool = True) -> None:
        super().__init__(model, Space(model.own.blocks if shared_noise else []))
        self.prepared = model.prepared
        self.factor = factor
        self.within = model.prepared.withins[factor]
        self.group_values = [value for value in model.group_values if value.factor == factor]
        self.tails = scale_tails(self.space, lambda _: self.within.freedom)
        self.integrated = [Parameter(c.name, default("flat")) for c in self.data.design.fixed]

    def estimate(self, rows: Linear) -> tuple[Floats, Floats]:
        """Least-squares values (M,) and their variances at unit noise; NaN if not determined."""
        x, constant = self.prepared.whitened(rows)
        z = self.prepared.centrings[self.factor].apply(rows.z[self.factor])
        codes, part = rows.codes[self.factor], self.prepared.projections[self.factor]
        r, c = part.r.take(codes, axis=2), part.c[:, -len(x) - 1 :].take(codes, axis=2)
        solved, unknown = np.zeros_like(z), np.zeros(len(rows), dtype=bool)
        for a in range(len(z)):  # R' solved = z
            left = z[a] - lanes.dot(r[:a, a], solved[:a]) if a else z[a]
            np.divide(left, r[a, a], out=solved[a], where=r[a, a] != 0)
            unknown |= (r[a, a] == 0) & (np.abs(left) > _UNDETERMINED * np.abs(z[a]))
        carried = lanes.transposed_times(c, solved)
        rest, within = x - carried[:-1], self.within
        size = np.abs(within.blind).sum() * (np.abs(x) + np.abs(carried[:-1])).sum(axis=0)
        blind = np.abs(np.einsum("bp,pm->bm", within.blind, rest)).sum(axis=0)
        unknown |= blind > _UNDETERMINED * size
        mean, variance = constant + carried[-1], lanes.dot(solved, solved)
        if len(within.root):
            spread = within.root @ rest
            mean, variance = mean + within.slopes @ rest, variance + lanes.dot(spread, spread)
        return np.where(unknown, np.nan, mean), np.where(unknown, np.nan, variance)

    def log_likelihood(self, theta: Floats) -> Floats:
        if any(tail.bound <= 0 for tail in self.tails):
            raise InputError(
                "Without pooling these data can't bound sigma. Give it a proper prior."
            )
        sigma = theta.prod(axis=1)
        return np.asarray(
            -self.within.freedom * np.log(sigma) - self.within.squares / (2 * sigma**2)
        )

    def given(self, theta: Floats) -> Given:
        return partial(self._answer, theta.prod(axis=1, keepdims=True))

    def _answer(self, sigma: Floats, asks: Sequence[Ask]) -> list[Answer]:
        answers = []
        for ask in asks:
            mean, variance = self.estimate(ask.linear)
            variance = sigma**2 * variance
            answer = on_response(self.model, ask, mean, variance, sigma)
            answers.append(replace(answer, shrinkage=np.zeros(variance.shape)))
        return answers


class OwnNoiseUnpooled(NormalUnpooled):
    """Each group also has its own sigma, with a flat prior on its log."""

    def __init__(self, model: NormalModel, factor: int) -> None:
        super().__init__(model, factor, shared_noise=False)
        self.integrated = []

    @cached_property
    def residuals(self) -> tuple[Floats, Floats]:
        """Each group's sum of squares and degrees of freedom; NaN where it has none."""
        part, rows = self.prepared.projections[self.factor], self.data.factors[self.factor].weight
        weights = np.append(-self.within.slopes, 1)
        squares = sum_by(
            part.residual_codes, (weights @ part.residual[-len(weights) :]) ** 2, len(rows)
        )
        freedom = rows - np.count_nonzero(np.einsum("aaj->aj", part.r), axis=0)
        return squares, np.where(freedom > 0, freedom, np.nan)

    def raw_sigmas(self) -> Floats:
        return np.sqrt(np.divide(*self.residuals))

    def _answer(self, sigma: Floats, asks: Sequence[Ask]) -> list[Answer]:
        return [Answer(self._closed(ask), np.zeros((1, len(ask.linear)))) for ask in asks]

    def _closed(self, ask: Ask) -> Closed:
        squares, freedom = (values[ask.linear.codes[self.factor]] for values in self.residuals)
        with np.errstate(divide="ignore", invalid="ignore"):
            second = np.where(freedom <= 2, np.inf, squares / (freedom - 2))
            if ask.quantity == "sigma":
                ratio = np.exp(gammaln((freedom - 1) / 2) - gammaln(freedom / 2))
                mean = np.sqrt(squares / 2) * ratio
                variance = np.where(freedom <= 2, np.inf, second - mean**2)
                return Closed(mean, variance, lambda p: np.sqrt(squares / chdtri(freedom, p)))
        centre, unit = self.estimate(ask.linear)
        scale = np.sqrt(unit * squares / freedom)
        mean = np.where(freedom > 1, centre, np.nan)
        return Closed(mean, unit * second, lambda p: centre + scale * stdtrit(freedom, p))


def refuse_silent_groups(model: NormalModel) -> None:
    """A group whose rows agree exactly pulls its own sigma to zero, without limit if many do."""
    if not model.group_noise:
        return
    squares, freedom = OwnNoiseUnpooled(model, model.group_noise.factor).residuals
    silent = (freedom > 0) & (squares <= (1e-11 * model.prepared.spread) ** 2 * freedom)
    if freedom[silent].sum() > max(1, ((freedom > 0) & ~silent).sum() / 2):
        factor = model.data.factors[model.group_noise.factor]
        raise InputError(
            f"The rows of {quoted(factor.name)} {listing(factor.labels.filter(silent), 5)} show no noise at "
            "all, so their own sigmas would be zero. Check for copied or rounded rows, or use noise='shared'."
        )
