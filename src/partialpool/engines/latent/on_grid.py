"""Any family with one varying term, each group's effect summed over a grid. It is exact but slow, so
it takes only the sparse data on which expectation propagation misses the tolerance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.special import logsumexp, ndtri

from partialpool.data.labels import rank_integers
from partialpool.engines.base import Answer, Ask, Given
from partialpool.engines.glmm_engine import Maker
from partialpool.engines.latent.skewed import SCORES, Skewed, mapped
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.model.effects import distinct_nodes, named_groups
from partialpool.model.glmm import Glmm
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.distributions import Exact
from partialpool.numerics.links import LOG
from partialpool.numerics.work import CHUNK, chunks, each

_DROP = 14.0  # of the log density, at which a grid ends
_SEARCH, _SUM, _QUANTILES = 11, 24, 128  # points of a grid, by its use
_PASSES = 12
_LEAST_SD = 1e-9


@dataclass(frozen=True)
class _Groups:
    """Some groups at some nodes. An effect is in SDs of its population: (points, K, J)."""

    engine: "OnGrid"
    theta: Floats
    groups: Ints  # a new group has no rows

    @cached_property
    def _rows(self) -> tuple[Ints, Ints, sparse.csr_array]:
        """Their rows, each one's group, and the matrix that adds a group's up."""
        members = self.engine.members[np.where(self.groups < 0, -1, self.groups)]
        owners = np.repeat(np.arange(len(self.groups)), np.diff(members.indptr))
        sums = members.data, np.arange(len(owners)), members.indptr
        return members.indices, owners, sparse.csr_array(sums, (len(self.groups), len(owners)))

    def log_density(self, effects: Floats) -> Floats:
        engine, (rows, owners, sums) = self.engine, self._rows
        eta, own = engine.rows_at(self.theta, rows)
        loadings = engine.sds(self.theta) * engine.data.linear.z[0][0, rows]
        logs = engine.data.outcomes.take(rows).log_density(
            eta + loadings * effects[..., owners], own
        )
        logs = (sums @ logs.reshape(effects[..., 0].size, len(rows)).T).T.reshape(effects.shape)
        return np.asarray(np.nan_to_num(logs, nan=-1e300, neginf=-1e300) - effects**2 / 2)

    @np.errstate(all="ignore")
    def grid(self, points: int) -> tuple[Floats, Floats]:
        """Equal steps across each effect's mass, which coarse grids close in on; and the log density."""
        low, high = np.full((2, len(self.theta), len(self.groups)), [[[-7.0]], [[7.0]]])
        for _ in range(_PASSES):
            logs, step = (
                self.log_density(np.linspace(low, high, _SEARCH)),
                (high - low) / (_SEARCH - 1),
            )
            inside = logs >= logs.max(axis=0) - _DROP
            spare = (
                inside.argmax(axis=0),
                inside[::-1].argmax(axis=0),
            )  # points outside, at each end
            left, right = (np.where(count, count - 1, -_SEARCH // 2) for count in spare)
            low, high = low + step * left, high - step * right
            if ((left >= 0) & (right >= 0) & (left + right < _SEARCH / 2)).all():
                break
        effects = np.linspace(low, high, points)
        return effects, self.log_density(effects)

    def log_marginals(self) -> Floats:
        effects, logs = self.grid(round(_SUM * self.engine.fineness))
        return np.asarray(
            logsumexp(logs, axis=0) + np.log((effects[1] - effects[0]) / (2 * np.pi) ** 0.5)
        )

    @np.errstate(all="ignore")
    def knots(self) -> Floats:
        """(SCORES, K, J): the effects' quantiles."""
        effects, logs = self.grid(_QUANTILES)
        masses = np.exp(logs - logs.max(axis=0)) + 1e-30
        below = masses.cumsum(axis=0) - masses / 2
        scores = ndtri(np.clip(below / masses.sum(axis=0), 1e-12, 1 - 1e-12))
        after = np.clip([(scores < score).sum(axis=0) for score in SCORES], 1, len(scores) - 1)
        low, high = (np.take_along_axis(scores, after - i, 0) for i in (1, 0))
        share = np.clip((SCORES[:, None, None] - low) / (high - low + 1e-300), 0, 1)
        return np.asarray(effects[0] + (after - 1 + share) * (effects[1] - effects[0]))


class OnGrid(Uncollapsed):
    obstacle = ""

    def __init__(self, model: Glmm, make: Maker) -> None:
        super().__init__(model, make)
        points = 1 if self.pinned else 2 * _SEARCH + _SUM
        self.cost = 1e-6 + 2e-8 * points * len(self.data.y)

    @cached_property
    def members(self) -> sparse.csr_array:
        """Each group's rows, and then none for a new group."""
        (codes,), rows = self.data.linear.codes, np.arange(len(self.data.y))
        return sparse.csr_array((np.ones(len(rows)), (codes, rows)), (codes.max() + 2, len(rows)))

    def sds(self, theta: Floats) -> Floats:
        return np.maximum(self.unpack(theta)[1][0][:, 0], _LEAST_SD)

    def _parts(self, theta: Floats, groups: Ints) -> list[_Groups]:
        rows = len(groups) * (len(self.data.y) / len(self.data.factors[0])) + 1
        return [
            _Groups(self, theta[p], groups) for p in chunks(len(theta), 2 * CHUNK / (_SUM * rows))
        ]

    def group_marginals(self, theta: Floats, groups: Ints) -> Floats:
        found = np.concatenate(each(_Groups.log_marginals, self._parts(theta, groups)))
        return np.asarray(found + self.data.group_constants(0, groups))

    def log_likelihood(self, theta: Floats) -> Floats:
        if not self.pinned:
            return np.asarray(
                self.group_marginals(theta, np.arange(len(self.data.factors[0]))).sum(axis=1)
            )
        logs = (
            self.data.outcomes.log_density(*self.rows_at(theta[part], slice(None))).sum(axis=1)
            for part in chunks(len(theta), CHUNK / len(self.data.y))
        )
        return np.asarray(np.concatenate(list(logs)) + self.data.log_constant)

    def _knots(self, theta: Floats, groups: Ints) -> Floats:
        """(K, J, SCORES), of the standard effects."""
        named, kind = rank_integers(np.maximum(groups, -1))
        found = np.concatenate(each(_Groups.knots, self._parts(theta, named)), axis=1)
        return found.transpose(1, 2, 0)[:, kind]

    def given(self, theta: Floats) -> Given:
        return lambda asks: list(map(partial(self._answer, theta), asks))

    @np.errstate(all="ignore")
    def _answer(self, theta: Floats, ask: Ask) -> Answer:
        shift, link = self.shift(self.unpack(theta)[0], ask), self.link(ask)
        if self.pinned:
            bounds = self.unseen_bounds(ask, np.zeros(len(ask.linear), bool))
            return Answer(Exact(self.from_eta(ask, theta, shift), link), None, bounds)
        codes, z = ask.linear.codes[0], ask.linear.z[0][0]
        standard = self._knots(theta, codes)
        etas = np.sort(standard.transpose(2, 0, 1) * (self.sds(theta) * z + 1e-12) + shift, axis=0)
        knots = np.ascontiguousarray(self.from_eta(ask, theta, etas).transpose(1, 2, 0))
        shrinkage = np.minimum(Skewed(standard, link).cumulants()[1], 1)
        bounds = self.unseen_bounds(ask, (codes < 0) & (z != 0))
        return Answer(Skewed(knots, link), shrinkage, bounds, wild=link == LOG)

    def draw(self, theta: Floats, asks: Sequence[Ask], rng: np.random.Generator) -> list[Floats]:
        etas = [self.shift(self.unpack(theta)[0], ask) for ask in asks]
        if not self.pinned:
            named = named_groups(ask.linear for ask in asks)
            example, kind = distinct_nodes(theta)
            knots = self._knots(theta[example], named)[kind].reshape(-1, len(SCORES))
            effects = mapped(knots, rng.standard_normal((1, len(knots)))).reshape(len(theta), -1)
            for eta, linear in zip(etas, (ask.linear for ask in asks), strict=True):
                eta += (
                    self.sds(theta)
                    * effects[:, np.searchsorted(named, linear.codes[0])]
                    * linear.z[0]
                )
        return [
            self.link(ask).value(self.from_eta(ask, theta, eta))
            for ask, eta in zip(asks, etas, strict=True)
        ]

    def fitted(self, theta: Floats, without: int | None = None) -> tuple[Floats, float]:
        eta, width = self.rows_at(theta, slice(None))[0][0], self.coefficients.width
        if self.pinned or without is not None:
            return eta, width
        knots = self._knots(theta, np.arange(len(self.data.factors[0])))
        means, variances = Skewed(knots, self.likelihood.link).cumulants()[:2]
        effects = (self.sds(theta) * means)[0, self.data.linear.codes[0]]
        return eta + effects * self.data.linear.z[0][0], width + float((1 - variances).sum())
