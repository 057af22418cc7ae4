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
from partialpool.numerics.arrays import Bools, Floats, sum_by
from partialpool.numerics.distributions import Closed
from partialpool.spec.priors import default
from partialpool.terms.priors.space import Parameter, Space

# Rounding alone may put this share of a sum in directions about which the data say nothing.
_UNDETERMINED = 1e-7
# A group's residual SD is only rounding if it is below this share of the response's spread.
_NO_NOISE = 1e-11


def _forward_solve(r: Floats, z: Floats) -> tuple[Floats, Bools]:
    """Solves R' solved = z for each of M triangles (q, q, M); and says where a zero pivot forbids it."""
    solved = np.zeros_like(z)
    undetermined = np.zeros(z.shape[1], dtype=bool)
    for a in range(len(z)):
        remainder = z[a] - lanes.dot(r[:a, a], solved[:a]) if a else z[a]
        np.divide(remainder, r[a, a], out=solved[a], where=r[a, a] != 0)
        undetermined |= (r[a, a] == 0) & (np.abs(remainder) > _UNDETERMINED * np.abs(z[a]))
    return solved, undetermined


class NormalUnpooled(Collapsed):
    """theta has sigma or, where the errors are known, nothing. So its product is sigma or 1."""

    effort = Effort(1e-7)

    def __init__(self, model: NormalModel, factor: int, *, shared_noise: bool = True) -> None:
        super().__init__(model, Space(model.own.blocks if shared_noise else []))
        self.prepared = model.prepared
        self.factor = factor
        self.within = model.prepared.withins[factor]
        self.group_values = [value for value in model.group_values if value.factor == factor]
        self.tails = scale_tails(self.space, lambda _: self.within.freedom)
        self.integrated = [Parameter(c.name, default("flat")) for c in self.data.design.fixed]

    def estimate(self, rows: Linear) -> tuple[Floats, Floats]:
        """Least-squares values (M,) and their variances at unit noise; NaN if not determined.

        A group's effects solve R b = C_y - C_x slopes. So with R' solved = z, a sum z.b + x.slopes
        is solved.C_y + (x - C_x' solved).slopes, and those two parts are independent.
        """
        x, constant = self.prepared.whitened(rows)
        z = self.prepared.centrings[self.factor].apply(rows.z[self.factor])
        codes = rows.codes[self.factor]
        projection = self.prepared.projections[self.factor]
        within = self.within
        r = projection.r.take(codes, axis=2)
        c = projection.c[:, -len(x) - 1 :].take(codes, axis=2)
        solved, undetermined = _forward_solve(r, z)
        carried = lanes.transposed_times(c, solved)
        carried_x = carried[:-1]
        carried_y = carried[-1]
        on_slopes = x - carried_x

        # A sum is undetermined too if it needs a slope about which the groups' rows say nothing.
        size = np.abs(within.blind).sum() * (np.abs(x) + np.abs(carried_x)).sum(axis=0)
        undetermined_part = np.abs(np.einsum("bp,pm->bm", within.blind, on_slopes)).sum(axis=0)
        undetermined |= undetermined_part > _UNDETERMINED * size

        mean = constant + carried_y
        variance = lanes.dot(solved, solved)
        if len(within.root):
            spread = within.root @ on_slopes
            mean = mean + within.slopes @ on_slopes
            variance = variance + lanes.dot(spread, spread)
        return np.where(undetermined, np.nan, mean), np.where(undetermined, np.nan, variance)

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
        projection = self.prepared.projections[self.factor]
        rows = self.data.factors[self.factor].weight
        weights = np.append(-self.within.slopes, 1)
        residuals = weights @ projection.residual[-len(weights) :]
        squares = sum_by(projection.residual_codes, residuals**2, len(rows))
        freedom = rows - np.count_nonzero(np.einsum("aaj->aj", projection.r), axis=0)
        return squares, np.where(freedom > 0, freedom, np.nan)

    def raw_sigmas(self) -> Floats:
        return np.sqrt(np.divide(*self.residuals))

    def _answer(self, sigma: Floats, asks: Sequence[Ask]) -> list[Answer]:
        return [Answer(self._closed(ask), np.zeros((1, len(ask.linear)))) for ask in asks]

    def _closed(self, ask: Ask) -> Closed:
        """A group's sigma^2 is a scaled inverse chi-square, and so its sums are Student-t."""
        squares, freedom = (values[ask.linear.codes[self.factor]] for values in self.residuals)
        with np.errstate(divide="ignore", invalid="ignore"):
            mean_square = np.where(freedom <= 2, np.inf, squares / (freedom - 2))
            if ask.quantity == "sigma":
                ratio = np.exp(gammaln((freedom - 1) / 2) - gammaln(freedom / 2))
                mean = np.sqrt(squares / 2) * ratio
                variance = np.where(freedom <= 2, np.inf, mean_square - mean**2)
                return Closed(mean, variance, lambda p: np.sqrt(squares / chdtri(freedom, p)))
        centre, unit_variance = self.estimate(ask.linear)
        scale = np.sqrt(unit_variance * squares / freedom)
        mean = np.where(freedom > 1, centre, np.nan)
        return Closed(
            mean, unit_variance * mean_square, lambda p: centre + scale * stdtrit(freedom, p)
        )


def refuse_silent_groups(model: NormalModel) -> None:
    """A group whose rows agree exactly pulls its own sigma to zero, without limit if many do."""
    if not model.group_noise:
        return
    squares, freedom = OwnNoiseUnpooled(model, model.group_noise.factor).residuals
    silent = (freedom > 0) & (squares <= (_NO_NOISE * model.prepared.spread) ** 2 * freedom)
    noisy = (freedom > 0) & ~silent
    if freedom[silent].sum() > max(1, noisy.sum() / 2):
        factor = model.data.factors[model.group_noise.factor]
        raise InputError(
            f"The rows of {quoted(factor.name)} {listing(factor.labels.filter(silent), 5)} show no noise at "
            "all, so their own sigmas would be zero. Check for copied or rounded rows, or use noise='shared'."
        )
