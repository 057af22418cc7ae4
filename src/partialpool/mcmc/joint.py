"""The joint density of any model, laid out for `joint_kernel`."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from partialpool.engines.joint_parts import EffectBlock, JointParts
from partialpool.mcmc import joint_kernel as kernel
from partialpool.mcmc.links import Links
from partialpool.mcmc.rows import OwnDifferences, plain_rows
from partialpool.model.count_data import counts_of
from partialpool.model.glmm import Glmm
from partialpool.numerics.arrays import Floats, consecutive, sum_by
from partialpool.terms.coefficients.own import OwnParameters
from partialpool.terms.groups import Groups
from partialpool.terms.priors.covariance import Covariance
from partialpool.terms.priors.space import Block, Scale

Density: TypeAlias = Callable[[Floats], tuple[float, Floats]]

_POPULATIONS = {
    "normal": kernel.NORMAL,
    "student": kernel.STUDENT,
    "beta": kernel.BETA,
    "gamma": kernel.GAMMA,
}
_NUDGE = 1e-3  # of a table's step, for its slopes
_FLAT_UNIT = 1e9  # in the coordinates, so that a flat prior's table has no end within reach
_KNOWN = -1  # the axis of a scale that is not sampled


class _ScaleRow(NamedTuple):
    """A row of `Layout.scales`. A known scale's value is its `low`."""

    axis: int
    low: float
    span: float  # zero if there is no upper bound
    typical: float


class _BlockRow(NamedTuple):
    """A row of `Layout.blocks`."""

    population: int
    width: int
    groups: int
    first_scale: int
    first_effect: int


def _tabulate(
    log_density: Callable[[Floats], Floats], centre: float = 0, scale: float = 1
) -> Floats:
    """(n, 2): values, and slopes for one step, at equal steps in asinh((argument - centre) / scale)."""
    count = round(2 * kernel.PRIOR_REACH / kernel.PRIOR_STEP) + 1
    t = np.linspace(-kernel.PRIOR_REACH, kernel.PRIOR_REACH, count)
    nudge = _NUDGE * kernel.PRIOR_STEP
    with np.errstate(all="ignore"):
        below, values, above = (
            log_density(centre + scale * np.sinh(t + shift)) for shift in (-nudge, 0, nudge)
        )
        return np.column_stack([values, (above - below) * (0.5 / _NUDGE)])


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
        # By block, the L0 of `joint_kernel` for each of its q effects.
        self.typical = [np.array([scale.guess for scale in block.scales]) for block in parts.blocks]

    @property
    def own(self) -> OwnParameters | None:
        """The family's own parameters, unless that is only normal rows' sigma, which the kernel takes."""
        return self.model.own if self.model.own.blocks and not self.parts.noise else None

    def row_information(self, block: EffectBlock) -> Floats:
        """(R,): what each row says of its eta, at unit noise."""
        data = self.data
        likelihood = self.model.likelihood
        if isinstance(self.model, Glmm) and self.model.rough:
            return self.model.rough.information
        if data.merging != "sums" or block.population == "beta":
            return data.size
        mean = (data.y.sum() + 0.5) / (data.size.sum() + likelihood.bounded)
        if block.population != "gamma":
            # Each level gets half an event's worth of the overall mean, to keep its own off the edges.
            levels = block.term.fitted.levels[0]
            added_size = 0.5 / counts_of(data).unit_variance(mean)
            totals = sum_by(levels, data.y) + added_size * mean
            sizes = sum_by(levels, data.size) + added_size
            mean = (totals / sizes)[levels]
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
        """Sets the start, the typical scales and the centering, from rough draws of the hyperparameters.

        "auto" centres each effect by one less its shrinkage, taken at the `neck` quantile of the SD.
        """
        theta = self.space.values(points)
        self.start = np.median(points, axis=0)
        roots = self.parts.roots(theta)
        for i, (block, root) in enumerate(zip(self.parts.blocks, roots, strict=True)):
            scales = np.einsum("kqq->kq", root)
            self.typical[i] = np.where(scales.any(axis=0), np.median(scales, axis=0), 1)
            noise = 1 if block.in_noise else self.parts.sigma(theta)[:, None]
            # This is the precision that an effect's rows give it, over that which its prior gives it.
            ratio = self.information[i] * np.quantile(scales / noise, neck, axis=0) ** 2
            if prior := block.term.precision(theta[:, self.space.places_of(block.term.blocks)][:1]):
                ratio /= prior.diagonal.T
            if self.prior_only:
                ratio *= 0
            degrees = {"auto": ratio / (1 + ratio), "centered": 1, "noncentered": 0}
            degree = degrees[parameterization]
            self.centering[self.spans[i]] = (np.ones(self.shapes[i]) * degree).ravel()
        self.set_centering(self.centering)

    def set_centering(self, degrees: Floats | float) -> None:
        self.centering = np.zeros(len(self.centering)) + degrees
        for block, span, shape in zip(self.parts.blocks, self.spans, self.shapes, strict=True):
            # An effect that is known to be zero has no value of its own to sample.
            known_zero = [scale.prior.known == 0 for scale in block.scales]
            self.centering[span].reshape(shape)[:, known_zero] = 0
        vars(self).pop("layout", None)  # the cached layout holds the old centering

    def _log_prior_along(self, direction: Floats, steps: Floats) -> Floats:
        return self.space.log_prior(self.start + steps[:, None] * direction)

    def _priors(self) -> tuple[Floats, Floats, float]:
        """Each prior's table, the affine map from a point to its argument, and the log prior's constant."""
        d = self.hyperparameters
        coefficients = self.parts.coefficients
        p = coefficients.width
        tables = []
        maps = np.hstack([np.eye(d), -self.start[:, None]])
        for i, prior in enumerate(coefficients.priors):
            if prior.kind == "flat":
                centre = 0.0
                scale = _FLAT_UNIT * np.abs(coefficients.rows[i]).max()
            else:
                centre, scale = prior.arguments[-2:]
            maps[i, :p] = coefficients.rows[i] / scale
            maps[i, d] = (coefficients.origins[i] - centre) / scale
            tables.append(_tabulate(prior.log_density, centre, scale))

        # The other axes have independent priors, so each one's table is the change from the start.
        at_start = float(self.space.log_prior(self.start[None])[0])
        for direction in np.eye(d)[p:]:
            tables.append(_tabulate(partial(self._log_prior_along, direction)) - [at_start, 0])
        # The constant is the log prior at the start, less the parts that are counted in full elsewhere.
        counted = float(coefficients.decode(self.start[None, :p])[1][0])
        if self.own and not self.prior_only:  # their priors are added with the rows
            first = d - len(self.own.space.axes)
            tables[first:] = [np.zeros(table.shape) for table in tables[first:]]
            counted += float(self.own.space.log_prior(self.start[None, first:])[0])
        constant = at_start - counted + coefficients.log_jacobian
        return np.reshape(tables, (d, -1 if d else 0, 2)), maps, constant

    def _scale_rows(self, block: Block, typical: Floats) -> list[_ScaleRow]:
        """For each of its scales, and then each partial correlation."""
        axis = self.space.coordinates[self.space.blocks.index(block)].start
        scales = block.scales if isinstance(block, Covariance) else [block]
        rows = []
        for scale, usual in zip(scales, typical, strict=True):
            assert isinstance(scale, Scale)
            if scale.axes:
                span = scale.high - scale.low if math.isfinite(scale.high) else 0
                rows.append(_ScaleRow(axis, low=scale.low, span=span, typical=usual))
            else:
                rows.append(_ScaleRow(_KNOWN, low=scale.prior.known or 0, span=0, typical=usual))
            axis += len(scale.axes)
        if isinstance(block, Covariance):
            root = block.known_root
            for n, (i, j) in enumerate(block.pairs):
                if root is None:
                    rows.append(_ScaleRow(axis + n, low=-1, span=2, typical=0))
                else:
                    correlation = root[i, j] / np.linalg.norm(root[i, j:])
                    rows.append(_ScaleRow(_KNOWN, low=correlation, span=0, typical=0))
        return rows

    def _centred_term(self) -> Groups | None:
        """The one factor that is centred on the population's mean, as several would fight over it.

        It is the one whose average effect has the largest prior variance.
        """
        variances = {
            block.term: typical[0] ** 2 / block.term.count
            for block, typical in zip(self.parts.blocks[::-1], self.typical[::-1], strict=True)
            if isinstance(block.term, Groups)
        }
        return max(variances, key=variances.__getitem__, default=None)

    def _means(self, block: EffectBlock, groups: int, q: int) -> tuple[Floats, Floats]:
        """The population's mean for each effect, as loadings on gamma (J q, p) and a constant."""
        basis = self.parts.coefficients.basis
        data = self.engine.data
        term = self._centred_term()
        if not term or block.term is not term:
            return np.zeros((groups * q, basis.transform.shape[1])), np.zeros(groups * q)
        # At their means, other predictors leave the groups' values independent of their slopes.
        varying = {v for c in data.factors[term.factor].effects.columns for v, _ in c.parts}
        means = data.held_at(data.mean_of)
        held = {name: float(mean[0]) for name, mean in means.items() if name not in varying}
        printed = np.array(
            [
                data.own_values(term.factor, column, slice(None), held).x
                for column in range(block.columns.start, block.columns.stop)
            ]
        )
        on_block_axes = np.einsum("ab,bpj->jap", np.linalg.inv(block.to_printed), printed)
        on_beta = on_block_axes.reshape(groups * q, -1)
        return on_beta @ basis.transform, on_beta @ basis.origin

    def _block_tables(self) -> tuple[list[_BlockRow], list[_ScaleRow]]:
        blocks = []
        scales: list[_ScaleRow] = []
        for block, (groups, q), span, typical in zip(
            self.parts.blocks, self.shapes, self.spans, self.typical, strict=True
        ):
            known_zero = block.scales[0].prior.known == 0 and q == 1
            population = kernel.NORMAL if known_zero else _POPULATIONS[block.population]
            blocks.append(_BlockRow(population, q, groups, len(scales), span.start))
            scales += self._scale_rows(block.scale, typical)
        return blocks, scales

    def _effect_tables(self) -> tuple[Floats, Floats]:
        """The layout's `by_effect` and `loadings`."""
        p = self.parts.coefficients.width
        means = [
            self._means(block, groups, q)
            for block, (groups, q) in zip(self.parts.blocks, self.shapes, strict=True)
        ]
        loadings = np.vstack([np.zeros((0, p)), *(loading for loading, _ in means)])
        constants = np.concatenate([np.zeros(0), *(constant for _, constant in means)])
        return np.column_stack([self.centering, loadings @ self.start[:p], constants]), loadings

    def _row_tables(self) -> tuple[Floats, Floats]:
        """The layout's `z` and `places`."""
        z = [self.data.linear.x[:0]]
        places = [np.zeros((0, len(self.data.y)))]
        for block, design, (_, q), span in zip(
            self.parts.blocks, self.designs, self.shapes, self.spans, strict=True
        ):
            for levels, shares in zip(design.levels, design.shares[0], strict=True):
                places.append(span.start + q * levels + np.arange(q)[:, None])
                if not block.in_noise:
                    z.append(shares * design.z)
        return np.vstack(z).T, np.vstack(places).T

    @cached_property
    def layout(self) -> tuple[kernel.Layout, float]:
        """The kernel's arrays, and the log density's constant."""
        data = self.data
        basis = self.parts.coefficients.basis
        blocks, scales = self._block_tables()
        noise = -1
        if self.parts.noise:
            noise = len(scales)
            scales += self._scale_rows(self.parts.noise, np.ones(1))
        by_effect, loadings = self._effect_tables()
        z, places = self._row_tables()
        priors, prior_rows, constant = self._priors()
        if not self.prior_only:
            constant += data.log_constant
        floats = partial(np.ascontiguousarray, dtype=np.float64)
        layout = kernel.Layout(
            priors=floats(priors),
            prior_rows=floats(prior_rows),
            scales=floats(np.reshape(scales, (-1, len(_ScaleRow._fields)))),
            blocks=np.reshape(blocks, (-1, len(_BlockRow._fields))).astype(np.int64),
            by_effect=floats(by_effect),
            loadings=floats(loadings),
            offsets=floats(data.offset + basis.origin @ data.linear.x),
            x=floats(data.linear.x.T @ basis.transform),
            z=floats(z),
            places=np.ascontiguousarray(places, dtype=np.int64),
            df=float(self.engine.request.effects_df or 0),
            noise=noise,
        )
        return layout, constant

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
            # The links need the standard effects, and the kernel's gradient then needs their pulls.
            kernel.forward(self.layout[0], state, point)
            of_links = np.zeros(len(point))
            added = sum(each.add(point, state.standard, state.pulls, of_links) for each in links)
            value, gradient = independent(point)
            finite = math.isfinite(value + added + of_links.sum())
            return value + added if finite else -math.inf, gradient + of_links

        return linked if links else independent

    def _with_independent_levels(self, state: kernel.State) -> Density:
        """The density without what `Links` adds for a prior that joins a term's levels."""
        layout, constant = self.layout
        data = self.data
        if self.prior_only or data.merging == "squares":
            rows = np.array([data.y, data.size, data.count])
            if self.prior_only:  # normal rows with no precision and no count add nothing
                rows *= 0
            return partial(kernel.with_normal_rows, layout, state, rows, constant)
        eta = state.rows[kernel.ETA]
        own_axes = self.space.axes_of(self.model.own.blocks)
        of_rows = OwnDifferences(data, self.own) if self.own else partial(plain_rows, data.outcomes)

        @np.errstate(all="ignore")
        def density(point: Floats) -> tuple[float, Floats]:
            total = constant + kernel.forward(layout, state, point)
            value, scores, by_own = of_rows(eta, point[own_axes])
            prior, gradient = kernel.backward(layout, state, point, scores)
            gradient[own_axes] += by_own
            total += prior + value
            return total if math.isfinite(total + by_own.sum()) else -math.inf, gradient

        return density

    def effects(self, points: Floats) -> Floats:
        """(K, effects), on their blocks' own axes."""
        effects = np.empty((len(points), len(self.centering)))
        state = kernel.State.of(self.layout[0])
        for point, out in zip(np.ascontiguousarray(points), effects, strict=True):
            kernel.forward(self.layout[0], state, point)
            out[:] = state.effects
        return effects

    def initial_point(self, seed: int) -> Floats:
        centre = np.append(self.start, np.zeros(len(self.centering)))
        return centre + np.random.default_rng(seed).uniform(-0.5, 0.5, self.dimension)
