"""The joint density of any model, laid out for `joint_kernel`."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from partialpool.engines.joint_parts import EffectBlock, JointParts
from partialpool.mcmc import joint_kernel as kernel
from partialpool.mcmc.links import Links
from partialpool.mcmc.rows import OwnDifferences, plain_rows
from partialpool.model.count_data import counts_of
from partialpool.model.glmm import Glmm
from partialpool.numerics.arrays import Floats, consecutive, sum_by
from partialpool.terms.covariance import Covariance
from partialpool.terms.groups import Groups
from partialpool.terms.own import OwnParameters
from partialpool.terms.space import Block, Scale

Density: TypeAlias = Callable[[Floats], tuple[float, Floats]]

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
        self.parts = parts
        self.prior_only = prior_only
        self.engine = parts.engine
        self.model = parts.engine.model
        self.space = parts.engine.space
        self.data = self.model.measured
        self.hyperparameters = len(self.space.axes)
        self.designs = [block.on_own_axes(block.term.fitted) for block in parts.blocks]
        self.shapes = [(block.term.count, len(block.scales)) for block in parts.blocks]
        self.spans = consecutive(levels * q for levels, q in self.shapes)
        self.centering: Floats = np.zeros(sum(levels * q for levels, q in self.shapes))
        self.dimension = self.hyperparameters + len(self.centering)
        self.start = self.space.start()
        self.typical = [np.array([scale.guess for scale in block.scales]) for block in parts.blocks]

    @property
    def own(self) -> OwnParameters | None:
        """Of rows that are not normal, whose density is not compiled."""
        return self.model.own if self.model.own.blocks and not self.parts.noise else None

    def row_information(self, block: EffectBlock) -> Floats:
        """(R,): what each row says of its eta, at unit noise."""
        data, likelihood = self.data, self.model.likelihood
        if isinstance(self.model, Glmm) and self.model.rough:
            return self.model.rough.information
        if data.merging != "sums" or block.population == "beta":
            return data.size
        mean = (data.y.sum() + 0.5) / (data.size.sum() + likelihood.bounded)
        if block.population != "gamma":  # half an event keeps a level's mean off the edges
            levels, more = block.term.fitted.levels[0], 0.5 / counts_of(data).unit_variance(mean)
            mean = ((sum_by(levels, data.y) + more * mean) / (sum_by(levels, data.size) + more))[
                levels
            ]
        return data.outcomes.derivatives(likelihood.link.working(mean + 0 * data.size))[1]

    @cached_property
    def information(self) -> list[Floats]:
        """(J, q) for each block: what the rows say of each effect, at unit noise."""
        by_block = []
        for block, (levels, shares, z) in zip(self.parts.blocks, self.designs, strict=True):
            weights = self.data.count / 2 if block.in_noise else self.row_information(block)
            squares = (weights * (shares[0] * column) ** 2 for column in z)
            sums = [
                sum_by(levels.ravel(), of_column.ravel(), block.term.count) for of_column in squares
            ]
            by_block.append(np.transpose(sums))
        return by_block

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
            noise = 1 if block.in_noise else self.parts.sigma(theta)[:, None]
            ratio = self.information[i] * np.quantile(scales / noise, neck, axis=0) ** 2
            if prior := block.term.precision(theta[:, self.space.places_of(block.term.blocks)][:1]):
                ratio /= prior.diagonal.T
            ratio *= not self.prior_only
            degrees = {"auto": ratio / (1 + ratio), "centered": 1, "noncentered": 0}
            degree = degrees[parameterization]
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
        if self.own and not self.prior_only:  # their priors are added with the rows
            first = d - len(self.own.space.axes)
            tables[first:] = [np.zeros(table.shape) for table in tables[first:]]
            own += float(self.own.space.log_prior(self.start[None, first:])[0])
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
            other.term: typical[0] ** 2 / other.term.count
            for other, typical in zip(self.parts.blocks[::-1], self.typical[::-1], strict=True)
            if isinstance(other.term, Groups)
        }
        term = max(spreads, key=spreads.__getitem__, default=None)
        if not term or block.term is not term:
            return np.zeros((groups * q, basis.transform.shape[1])), np.zeros(groups * q)
        # At their means, other predictors leave the groups' values independent of their slopes.
        varying = {v for c in data.factors[term.factor].effects.columns for v, _ in c.parts}
        means = data.held_at(data.mean_of)
        at = {v: float(mean[0]) for v, mean in means.items() if v not in varying}
        printed = np.array(
            [
                data.own_values(term.factor, t, slice(None), at).x
                for t in range(block.columns.start, block.columns.stop)
            ]
        )
        own = np.einsum("ab,bpj->jap", np.linalg.inv(block.to_printed), printed).reshape(
            groups * q, -1
        )
        return own @ basis.transform, own @ basis.origin

    @cached_property
    def layout(self) -> tuple[kernel.Layout, float]:
        """And the log density's constant."""
        parts, data = self.parts, self.data
        basis, p = parts.coefficients.basis, parts.coefficients.width
        hyper: list[list[float]] = []
        loadings: list[Floats] = [np.zeros((0, p))]
        constants: list[Floats] = [np.zeros(0)]
        blocks, z, places = [], [data.linear.x[:0]], [np.zeros((0, len(data.y)))]
        for block, design, (groups, q), span, typical in zip(
            parts.blocks, self.designs, self.shapes, self.spans, self.typical, strict=True
        ):
            population = (
                "normal" if block.scales[0].prior.known == 0 and q == 1 else block.population
            )
            blocks.append([_POPULATIONS[population], q, groups, len(hyper), span.start])
            hyper += self._hyper(block.scale, typical)
            loading, constant = self._means(block, groups, q)
            loadings.append(loading)
            constants.append(constant)
            for levels, shares in zip(design.levels, design.shares[0], strict=True):
                places.append(span.start + q * levels + np.arange(q)[:, None])
                z += [] if block.in_noise else [shares * design.z]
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

    def density(self) -> Density:
        """The log density and its gradient, for one thread."""
        state = kernel.State.of(self.layout[0])
        independent = self._with_independent_levels(state)
        links = [
            Links(block.term, self.space.axes_of(block.term.blocks), span)
            for block, span in zip(self.parts.blocks, self.spans, strict=True)
            if block.term.links is not None
        ]

        @np.errstate(all="ignore")
        def linked(point: Floats) -> tuple[float, Floats]:
            kernel.forward(self.layout[0], state, point)
            of_links = np.zeros(len(point))
            added = sum(each.add(point, state.standard, state.pulls, of_links) for each in links)
            value, gradient = independent(point)
            finite = math.isfinite(value + added + of_links.sum())
            return value + added if finite else -math.inf, gradient + of_links

        return linked if links else independent

    def _with_independent_levels(self, state: kernel.State) -> Density:
        (layout, constant), data, own = self.layout, self.data, self.own
        if self.prior_only or data.merging == "squares":
            rows = np.array([data.y, data.size, data.count]) * (not self.prior_only)
            return partial(kernel.with_normal_rows, layout, state, rows, constant)
        eta, axes = state.rows[0], self.space.axes_of(self.model.own.blocks)
        rows_at = OwnDifferences(data, own) if own else partial(plain_rows, data.outcomes)

        @np.errstate(all="ignore")
        def at(point: Floats) -> tuple[float, Floats]:
            total = constant + kernel.forward(layout, state, point)
            value, scores, by_own = rows_at(eta, point[axes])
            prior, gradient = kernel.backward(layout, state, point, scores)
            gradient[axes] += by_own
            total += prior + value
            return total if math.isfinite(total + by_own.sum()) else -math.inf, gradient

        return at

    def effects(self, points: Floats) -> Floats:
        """(K, effects), on their blocks' own axes."""
        effects = np.empty((len(points), len(self.centering)))
        state = kernel.State.of(self.layout[0])
        for point, out in zip(np.ascontiguousarray(points), effects, strict=True):
            kernel.forward(self.layout[0], state, point)
            out[:] = state.effects
        return effects

    def initial_point(self, seed: int) -> Floats:
        rng = np.random.default_rng(seed)
        return np.append(self.start, np.zeros(len(self.centering))) + rng.uniform(
            -0.5, 0.5, self.dimension
        )
