"""For normal data, the likelihood without one group."""

import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from partialpool.numerics import costs, lanes
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.work import chunks, each
from partialpool.solvers.base import as_lanes
from partialpool.solvers.layout import crossed_effects
from partialpool.solvers.leaves import membership
from partialpool.solvers.projection import Projection

if TYPE_CHECKING:
    from partialpool.solvers.left_out import LeftOut


def _group_shares(part: Projection, root: Floats, groups: Ints) -> tuple[Floats, Floats]:
    """With one factor: what each group adds to the Gram matrix (m, m, K, M) and to log det V."""
    r, c = part.r[:, :, None, groups], part.c[:, :, None, groups]
    turned = lanes.product(r, as_lanes(root))
    lower = lanes.cholesky(
        lanes.product(turned, turned.swapaxes(0, 1)) + np.eye(len(r))[..., None, None]
    )
    c = lanes.product(lanes.inverse_triangular(lower), c)
    logs = 2 * np.log(np.einsum("aa...->a...", lower)).sum(axis=0)
    return lanes.product(c.swapaxes(0, 1), c) + part.within[:, :, None, groups], logs


class Leaving:
    def __init__(self, engine: Any) -> None:
        """`model` is the engine that this serves."""
        self.engine = engine
        self.by_factor: dict[int, LeftOut | None] = {}

    def together(self, factor: int) -> "LeftOut | None":
        """With several factors: one solve for all groups, where that beats a solver for each."""
        engine, data, factors = (
            self.engine,
            self.engine.data,
            dict(enumerate(self.engine.data.factors)),
        )
        if len(factors) > 1 and factor not in self.by_factor:
            from partialpool.solvers.left_out import LeftOut  # compiled, so only when needed

            found, each_alone = None, (engine.cost + 1e-7 * len(data.y)) * len(factors[factor])
            if crossed_effects(factors, factor) <= costs.MOST_LEFT_DENSE and not data.design.bends:
                x = engine.prepared.columns[:-1]
                found = LeftOut(factors, data.linear.codes, x, factor, len(data.y))
            self.by_factor[factor] = found if found and found.cost < each_alone else None
        return self.by_factor.get(factor)

    def log_likelihood(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        """(K, M)"""
        engine, data = self.engine, self.engine.data
        rows = data.factors[factor].weight[groups]
        constants = data.group_constants(factor, groups)
        if len(data.factors) == 1:
            return np.asarray(self._less_shares(theta, groups, data.weight - rows) - constants)
        if len(groups) > 1 and (together := self.together(factor)):
            parts = [theta[part] for part in chunks(len(theta), together.at_once)]
            own = np.vstack(each(partial(self._given_others, together, factor, groups), parts))
            found = engine.log_likelihood(theta)[:, None] - own
        else:
            found = np.transpose([self._without(factor, j).log_likelihood(theta) for j in groups])
        return np.asarray(found + rows * np.log(engine.roots(theta)[0])[:, None] - constants)

    def _less_shares(self, theta: Floats, groups: Ints, rows: Floats) -> Floats:
        state, prepared = self.engine.state(theta), self.engine.prepared
        shares, logs = _group_shares(prepared.projections[0], state.roots[0], groups)
        sigma, prior = state.sigma[:, None], state.prior[..., None]
        gram = (state.solution.gram[..., None] - shares) / sigma**2 + prior
        logs = state.solution.log_determinant[:, None] - logs
        return np.asarray(self.engine.value(lanes.cholesky(gram), prior, logs, rows, sigma))

    def _given_others(
        self, together: "LeftOut", factor: int, groups: Ints, theta: Floats
    ) -> Floats:
        """(K, M): each group's log density given the other groups, but for its constant and sigma's power."""
        (sigma, roots), prepared = self.engine.roots(theta), self.engine.prepared
        sigma, y, priors = sigma[:, None], prepared.columns[-1], prepared.prior_rows
        z = {f: prepared.z[f].T @ (root * sigma[..., None]) for f, root in enumerate(roots)}
        weights = np.ones(len(y)) / sigma**2
        prior = priors[:, :-1].T @ priors[:, :-1], priors[:, -1] @ priors[:, :-1]
        logs, etas = together(z, weights, weights * y, prior, groups)
        members = membership(prepared.data.linear.codes[factor])[groups]
        return np.asarray(logs - (members @ (weights * (y - etas) ** 2).T).T / 2)

    def _without(self, factor: int, group: int) -> Any:
        others, prepared = copy.copy(self.engine), self.engine.prepared
        kept = prepared.data.linear.codes[factor] != group
        others.prepared = replace(
            prepared, columns=prepared.columns * kept, z=[z * kept for z in prepared.z]
        )
        others.choose_solver()
        return others
