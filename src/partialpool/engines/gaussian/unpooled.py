"""No pooling for normal data: one factor's effects have flat priors, and sigma is shared."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy.special import chdtri, gammaln, stdtrit

from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer, Ask, Collapsed, Given
from partialpool.engines.gaussian.response import on_response
from partialpool.errors import InputError
from partialpool.model.effects import scale_tails
from partialpool.model.normal_data import NormalData
from partialpool.model.values import GroupValue
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, sum_by
from partialpool.numerics.distributions import Closed
from partialpool.request import Request
from partialpool.spec.priors import default
from partialpool.terms.space import Parameter, Scale, Space

_UNDETERMINED = 1e-7


class NormalUnpooled(Collapsed):
    cost = 1e-7

    def __init__(
        self,
        request: Request,
        prepared: NormalData,
        factor: int,
        noise: Scale | None,
        terms: list[GroupValue],
    ) -> None:
        self.request, self.data, self.prepared, self.factor = (
            request,
            prepared.data,
            prepared,
            factor,
        )
        self.within, self.noise = prepared.withins[factor], noise
        self.space = Space([noise] if noise else [])
        self.group_values = [term for term in terms if term.factor == factor]
        self.tails = scale_tails(self.space, lambda _: self.within.freedom)
        self.integrated = [Parameter(c.name, default("flat")) for c in self.data.design.fixed]

    def estimate(self, query: Linear) -> tuple[Floats, Floats]:
        """Least-squares values (M,) and their variances at unit noise; NaN if not determined."""
        query, constant = self.prepared.internal(query)
        z, codes, part = (
            query.z[self.factor],
            query.codes[self.factor],
            self.prepared.projections[self.factor],
        )
        r, c = part.r.take(codes, axis=2), part.c[:, -len(query.x) - 1 :].take(codes, axis=2)
        solved, unknown = np.zeros_like(z), np.zeros(len(query), dtype=bool)
        for a in range(len(z)):  # R' solved = z
            left = z[a] - lanes.dot(r[:a, a], solved[:a]) if a else z[a]
            np.divide(left, r[a, a], out=solved[a], where=r[a, a] != 0)
            unknown |= (r[a, a] == 0) & (np.abs(left) > _UNDETERMINED * np.abs(z[a]))
        carried = lanes.transposed_times(c, solved)
        rest, within = query.x - carried[:-1], self.within
        size = np.abs(within.blind).sum() * (np.abs(query.x) + np.abs(carried[:-1])).sum(axis=0)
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
            answer = on_response(
                self, ask, mean, variance := sigma**2 * variance, sigma, self.noise
            )
            answers.append(replace(answer, shrinkage=np.zeros(variance.shape)))
        return answers


class OwnNoiseUnpooled(NormalUnpooled):
    """Each group also has its own sigma, with a flat prior on its log."""

    def __init__(
        self, request: Request, prepared: NormalData, factor: int, terms: list[GroupValue]
    ) -> None:
        super().__init__(request, prepared, factor, None, terms)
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
