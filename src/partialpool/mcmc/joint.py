"""The joint density of any model, laid out for `joint_kernel`."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from partialpool.engines.joint_parts import NO_FACTOR, EffectBlock, JointParts
from partialpool.mcmc import joint_kernel as kernel
from partialpool.mcmc.rows import OwnDifferences, plain_rows
from partialpool.model.count_data import counts_of
from partialpool.numerics.arrays import Floats, Ints, group_grams, sum_by
from partialpool.terms.groups import Covariance
from partialpool.terms.space import Block, Scale

_POPULATIONS = {
    "normal": kernel.NORMAL,
    "student": kernel.STUDENT,
    "beta": kernel.BETA,
    "gamma": kernel.GAMMA,
}


def _tabulate(
    log_density: Callable[[Floats], Floats], centre: float = 0, scale: float = 1
) -> Floats:
    """(n, 2): values, and derivatives for one step, at equal steps in asinh of the argument."""
    count = round(2 * kernel.PRIOR_REACH / kernel.PRIOR_STEP) + 1
    t, nudge = np.linspace(-kernel.PRIOR_REACH, kernel.PRIOR_REACH, count), 1e-3 * kernel.PRIOR_STEP
    with np.errstate(all="ignore"):
        below, at, above = (
            log_density(centre + scale * np.sinh(t + shift)) for shift in (-nudge, 0, nudge)
        )
        return np.column_stack([at, (above - below) * 500])


class Joint:
    """A point is the hyperparameters' coordinates, then one for each effect, group by group.

    `centering` holds each effect's degree, from 0 to 1. The density is that of the exact path:
    its priors are tabulated from the same objects, and its rows are the same reduced ones.
    """

    def __init__(self, parts: JointParts, prior_only: bool = False) -> None:
        self.parts, self.engine, self.prior_only = parts, parts.engine, prior_only
        self.space, data = parts.engine.space, parts.engine.data
        self.hyperparameters = len(self.space.axes)
        self.shapes = [(block.groups(data), len(block.scales)) for block in parts.blocks]
        ends = np.cumsum([0, *(groups * q for groups, q in self.shapes)])
        self.spans = [slice(a, b) for a, b in pairwise(ends)]
        self.dimension = self.hyperparameters + int(ends[-1])
        self.centering: Floats = np.zeros(ends[-1])
        self.start = self.space.start()
        self.typical = [np.array([scale.guess for scale in block.scales]) for block in parts.blocks]

    def row_information(self, block: EffectBlock) -> Floats:
        """(R,): what each row says of its eta, at unit noise."""
        data, likelihood = self.engine.data, self.engine.likelihood
        if data.merging != "sums" or block.population == "beta":
            return data.size if self.parts.information is None else self.parts.information
        mean = (data.y.sum() + 0.5) / (data.size.sum() + likelihood.bounded)
        if block.population != "gamma":  # half an event keeps a group's mean off the edges
            codes, more = self._codes(block), 0.5 / counts_of(data).unit_variance(mean)
            mean = ((sum_by(codes, data.y) + more * mean) / (sum_by(codes, data.size) + more))[
                codes
            ]
        return data.outcomes.derivatives(likelihood.link.working(mean + 0 * data.size))[1]

    def _codes(self, block: EffectBlock) -> Ints:
        data = self.engine.data
        bends = block.factor == NO_FACTOR
        return np.zeros(len(data.y), np.int64) if bends else data.linear.codes[block.factor]

    @cached_property
    def information(self) -> list[Floats]:
        """(q, q, J) for each block: what a group's rows say of its effects, at unit noise."""
        data, found = self.engine.data, list[Floats]()
        for block, (groups, _) in zip(self.parts.blocks, self.shapes, strict=True):
            if block.columns is None:
                found.append(data.factors[block.factor].weight[None, None] / 2)
                continue
            z, weights = block.z(data.linear), self.row_information(block)
            if block.factor == NO_FACTOR:
                found.append((z**2 @ weights)[None, None])
            else:
                found.append(group_grams(z, self._codes(block), groups, weights))
        return found

    def tune(self, points: Floats, parameterization: str, neck: float = 0.1) -> None:
        """From rough draws of the hyperparameters. Auto centres each effect by one less its shrinkage.

        The shrinkage is taken at the `neck` quantile of the SD.
        """
        theta, self.start = self.space.values(points), np.median(points, axis=0)
        for i, (block, root) in enumerate(
            zip(self.parts.blocks, self.parts.roots(theta), strict=True)
        ):
            scales = np.einsum("kqq->kq", root)
            self.typical[i] = np.where(scales.any(axis=0), np.median(scales, axis=0), 1)
            low = np.quantile(
                scales / (1 if block.columns is None else self.parts.sigma(theta)[:, None]),
                neck,
                axis=0,
            )
            ratio = np.einsum("qqj->jq", self.information[i]) * low**2 * (not self.prior_only)
            degree = {"auto": ratio / (1 + ratio), "centered": 1, "noncentered": 0}[
                parameterization
            ]
            self.centering[self.spans[i]] = (np.ones(self.shapes[i]) * degree).ravel()
        self.set_centering(self.centering)

    def set_centering(self, degrees: Floats | float) -> None:
        self.centering = np.zeros(len(self.centering)) + degrees
        for block, span, shape in zip(self.parts.blocks, self.spans, self.shapes, strict=True):
            # An effect that is known to be zero has no value of its own to sample.
            self.centering[span].reshape(shape)[:, [s.prior.known == 0 for s in block.scales]] = 0
        vars(self).pop("layout", None)

    def _along(self, direction: Floats, steps: Floats) -> Floats:
        return self.space.log_prior(self.start + steps[:, None] * direction)

    def _priors(self) -> tuple[Floats, Floats, float]:
        """Each prior's table, the affine map to its argument, and a constant."""
        d, coefficients = self.hyperparameters, self.parts.coefficients
        tables, rows = [], np.hstack([np.eye(d), -self.start[:, None]])
        for i, prior in enumerate(coefficients.priors):
            centre, scale = (
                (0, 1e9 * np.abs(coefficients.rows[i]).max())
                if prior.kind == "flat"
                else prior.arguments[-2:]
            )
            rows[i, : coefficients.width], rows[i, d] = (
                coefficients.rows[i] / scale,
                (coefficients.origins[i] - centre) / scale,
            )
            tables.append(_tabulate(prior.log_density, centre, scale))
        at_start = float(self.space.log_prior(self.start[None])[0])
        for unit in np.eye(d)[coefficients.width :]:
            tables.append(_tabulate(partial(self._along, unit)) - [at_start, 0])
        own = float(coefficients.decode(self.start[None, : coefficients.width])[1][0])
        if self.parts.own and not self.prior_only:  # their priors are added with the rows
            first = d - len(self.parts.own.space.axes)
            tables[first:] = [np.zeros(table.shape) for table in tables[first:]]
            own += float(self.parts.own.space.log_prior(self.start[None, first:])[0])
        return (
            np.reshape(tables, (d, -1 if d else 0, 2)),
            rows,
            at_start - own + coefficients.log_jacobian,
        )

    def _hyper(self, block: Block, typical: Floats) -> list[list[float]]:
        """For each scale, then each partial correlation: its axis, low, span and typical value."""
        axis, entries = self.space.coordinates[self.space.blocks.index(block)].start, []
        scales = block.scales if isinstance(block, Covariance) else [block]
        for scale, usual in zip(scales, typical, strict=True):
            assert isinstance(scale, Scale)
            span = scale.high - scale.low if math.isfinite(scale.high) else 0
            entries.append(
                [axis, scale.low, span, usual]
                if scale.axes
                else [-1, scale.prior.known or 0, 0, usual]
            )
            axis += len(scale.axes)
        if isinstance(block, Covariance):
            root = block.known_root
            for n, (i, j) in enumerate(block.pairs):
                entries.append(
                    [axis + n, -1, 2, 0]
                    if root is None
                    else [-1, root[i, j] / np.linalg.norm(root[i, j:]), 0, 0]
                )
        return entries

    def _means(self, block: EffectBlock, groups: int, q: int) -> tuple[Floats, Floats]:
        """The population's mean for each effect, as loadings on gamma (J q, p) and a constant."""
        basis, data = self.parts.coefficients.basis, self.engine.data
        # If every factor were centred on the mean, they would fight over it.
        spreads = {
            b.factor: t[0] ** 2 / shape[0]
            for b, t, shape in zip(
                self.parts.blocks[::-1], self.typical[::-1], self.shapes[::-1], strict=True
            )
            if b.columns and b.factor != NO_FACTOR
        }
        if block.columns is None or block.factor != max(
            spreads, key=spreads.__getitem__, default=None
        ):
            return np.zeros((groups * q, basis.transform.shape[1])), np.zeros(groups * q)
        # At their means, other predictors leave the groups' values independent of their slopes.
        varying = {v for c in data.factors[block.factor].effects.columns for v, _ in c.parts}
        means = data.held_at(data.mean_of)
        at = {v: float(mean[0]) for v, mean in means.items() if v not in varying}
        printed = np.array(
            [
                data.own_values(block.factor, t, slice(None), at).x
                for t in range(block.columns.start, block.columns.stop)
            ]
        )
        own = np.einsum("ab,bpj->jap", np.linalg.inv(block.turn), printed).reshape(groups * q, -1)
        return own @ basis.transform, own @ basis.origin

    @cached_property
    def layout(self) -> tuple[kernel.Layout, float]:
        """And the log density's constant."""
        parts, data = self.parts, self.engine.data
        basis, p = parts.coefficients.basis, parts.coefficients.width
        hyper: list[list[float]] = []
        loadings: list[Floats] = [np.zeros((0, p))]
        constants: list[Floats] = [np.zeros(0)]
        blocks, z, places = [], [data.linear.x[:0]], [np.zeros((0, len(data.y)))]
        for block, (groups, q), span, typical in zip(
            parts.blocks, self.shapes, self.spans, self.typical, strict=True
        ):
            population = (
                "normal" if block.scales[0].prior.known == 0 and q == 1 else block.population
            )
            blocks.append([_POPULATIONS[population], q, groups, len(hyper), span.start])
            hyper += self._hyper(block.scale, typical)
            loading, constant = self._means(block, groups, q)
            loadings.append(loading)
            constants.append(constant)
            z += [block.z(data.linear)] if block.columns else []
            own = block.in_rows(np.arange(span.start, span.stop).reshape(1, groups, q), data.linear)
            places.append(own[0].T + np.zeros(len(data.y)))
        noise = len(hyper) if parts.noise else -1
        hyper += self._hyper(parts.noise, np.ones(1)) if parts.noise else []
        priors, prior_rows, constant_term = self._priors()
        by_effect = [
            self.centering,
            np.vstack(loadings) @ self.start[:p],
            np.concatenate(constants),
        ]
        floats = partial(np.ascontiguousarray, dtype=np.float64)
        layout = kernel.Layout(
            priors=floats(priors),
            prior_rows=floats(prior_rows),
            scales=floats(np.reshape(hyper, (-1, 4))),
            blocks=np.reshape(blocks, (-1, 5)).astype(np.int64),
            by_effect=floats(np.column_stack(by_effect)),
            loadings=floats(np.vstack(loadings)),
            offsets=floats(data.offset + basis.origin @ data.linear.x),
            x=floats(data.linear.x.T @ basis.transform),
            z=floats(np.vstack(z).T),
            places=np.ascontiguousarray(np.vstack(places).T, dtype=np.int64),
            df=float(self.engine.request.effects_df or 0),
            noise=noise,
        )
        return layout, constant_term + data.log_constant * (not self.prior_only)

    def density(self) -> Callable[[Floats], tuple[float, Floats]]:
        """The log density and its gradient, for one thread."""
        (layout, constant), data = self.layout, self.engine.data
        state = kernel.State.of(layout, np.empty(len(self.centering)))
        eta, own = state.rows[0], self.parts.own
        if self.prior_only or data.merging == "squares":
            rows = np.array([data.y, data.size, data.count]) * (not self.prior_only)
            return partial(kernel.with_normal_rows, layout, state, rows, constant)
        axes = slice(
            self.hyperparameters - len(own.space.axes if own else ()), self.hyperparameters
        )
        rows_at = (
            OwnDifferences(data, own) if own and own.blocks else partial(plain_rows, data.outcomes)
        )

        @np.errstate(all="ignore")
        def at(point: Floats) -> tuple[float, Floats]:
            total = constant + kernel.forward(layout, state, point)
            value, scores, by_own = rows_at(eta, point[axes])
            prior, gradient = kernel.backward(layout, state, point, scores, scores[:0])
            gradient[axes] += by_own
            total += prior + value
            return total if math.isfinite(total + by_own.sum()) else -math.inf, gradient

        return at

    def effects(self, points: Floats) -> Floats:
        """(K, effects): each group's deviations, on its block's own axes."""
        effects = np.empty((len(points), len(self.centering)))
        state = kernel.State.of(self.layout[0], np.empty(len(self.centering)))
        for point, out in zip(np.ascontiguousarray(points), effects, strict=True):
            kernel.forward(self.layout[0], state, point)
            out[:] = state.effects
        return effects

    def initial_point(self, seed: int) -> Floats:
        rng = np.random.default_rng(seed)
        return np.append(self.start, np.zeros(len(self.centering))) + rng.uniform(
            -0.5, 0.5, self.dimension
        )
