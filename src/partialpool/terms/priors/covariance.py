"""The covariance of a block of group effects: SDs, then partial correlations under an LKJ prior.

Its value is a root L of the covariance of the effects on centred predictors.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, compress
from typing import TypeAlias

import numpy as np
from scipy.special import betaln

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Factor, Reduced
from partialpool.errors import InputError, listing
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, consecutive
from partialpool.spec.priors import Prior, Priors, default
from partialpool.terms.priors.space import Guided, Parameter, Scale, ValuesOf

# For each SD of a factor: its guess and its noise floor.
Guesses: TypeAlias = list[tuple[float, float]]

CENTRED = "with predictors centred"
_DEFAULT_LKJ = 2.0
_NOISE_LEVELS = (0.6, 2.5)  # of groups with more and with fewer rows than the typical one
_RIDGE_RATIO = 4  # of the intercept's SD at x = 0 to that at the centre, which makes a ridge
_RULED_OUT = 20  # a fall in the log prior density that rules a value out


class Covariance(Guided):
    """The effects are described either at the predictors' centre or, as printed, at x = 0.

    The values are always at the centre. `priors_at_zero` and `axes_at_zero` say where the priors
    and the coordinates u are.
    """

    def __init__(
        self,
        scales: list[Scale],
        correlations: list[Parameter],
        uncentre: Floats,
        priors_at_zero: bool,
        groups: int,
        noise: Floats,
    ) -> None:
        """`uncentre` (q, q) turns effects on centred predictors into the printed ones.

        `noise` (q, q) is the covariance of the errors of a typical group's own estimates.
        """
        self.scales = scales
        self.uncentre = uncentre
        self.priors_at_zero = priors_at_zero
        self.groups = groups
        self.noise = noise
        self.sigma: Scale | None = None  # with whose square that noise grows
        # The blocks of the groups within these, with their loadings on a group's own estimates.
        self.inner: list[tuple[Covariance, Floats]] = []
        self.q = q = len(scales)
        self.width = q * q
        self.pairs = [(i, j) for j in range(q) for i in range(j + 1, q)]
        self.parameters = [*(scale.parameters[0] for scale in scales), *correlations]
        priors = [c.prior for c in correlations if c.prior is not None]
        self.known_root = self._known_root(correlations, priors)  # of the correlation matrix
        self.eta = priors[0].arguments[0] if priors else 1.0  # of the LKJ prior
        self.axes = [axis for scale in scales for axis in scale.axes]
        if self.known_root is None:
            self.axes += ["logit"] * len(self.pairs)
        self.guides = len(_NOISE_LEVELS) * (1 + q + len(self.pairs)) if self.axes else 0
        self.all_free = len(self.axes) == len(self.parameters)
        self.axes_at_zero = priors_at_zero and not self._ridge_at_zero()

    def _ridge_at_zero(self) -> bool:
        """Whether the slopes decide the intercepts at x = 0, so that centred axes serve better."""
        intercept = self.scales[0]
        if not self.all_free or intercept.low > 0:
            return False
        sd_at_centre = intercept.guess
        sd_at_zero = float(np.linalg.norm(self.uncentre[0] * [s.guess for s in self.scales]))
        with np.errstate(all="ignore"):
            log_priors = intercept.prior.log_density(np.array([sd_at_centre, sd_at_zero]))
        prior_allows = log_priors[1] > log_priors[0] - _RULED_OUT
        return bool(sd_at_zero > _RIDGE_RATIO * sd_at_centre and prior_allows)

    def _known_root(self, correlations: list[Parameter], priors: list[Prior]) -> Floats | None:
        names = listing(c.name for c in correlations)
        if all(prior.known is not None for prior in priors):
            matrix = np.eye(self.q)
            for (i, j), prior in zip(self.pairs, priors, strict=True):
                matrix[i, j] = matrix[j, i] = prior.known
            if np.linalg.eigvalsh(matrix).min() <= 0:
                raise InputError(f"No correlation matrix has the values given to {names}.")
            return np.linalg.cholesky(matrix)
        if len({(prior.kind, prior.arguments) for prior in priors}) > 1:
            raise InputError(f"{names} form one matrix: give them one lkj(eta), or a number each.")
        return None

    def _correlation_root(self, partial: Floats, complements: Floats) -> Floats:
        """(K, q, q), from partial correlations (K, pairs) and the roots of one minus their squares."""
        return lanes.correlation_root(partial.T, complements.T, self.q).transpose(2, 0, 1)

    def _split(self, u: Floats) -> tuple[list[Floats], Floats]:
        """The coordinates of each SD, and those of the partial correlations."""
        *of_sds, of_pairs = np.split(u, np.cumsum([len(s.axes) for s in self.scales]), axis=1)
        return of_sds, of_pairs

    @property
    def order(self) -> list[int]:
        """Each SD follows its correlations with the earlier effects.

        The data fix an effect's regression on those, and the stronger a correlation is, the more
        narrowly that fixes the SD.
        """
        of_sds = consecutive([len(scale.axes) for scale in self.scales])
        of_pairs = range(of_sds[-1].stop, len(self.axes))
        order = []
        for row, of_sd in enumerate(of_sds):
            in_row = [axis for axis, (i, _) in zip(of_pairs, self.pairs, strict=False) if i == row]
            order += [*reversed(in_row), *range(of_sd.start, of_sd.stop)]
        return order

    def _printed(self, root: Floats) -> Floats:
        """(K, q, q): the root at x = 0, from that at the centre. Only the intercept's row differs."""
        printed = root.copy(order="K")
        printed[:, 0] = np.einsum("a,kab->kb", self.uncentre[0], root)
        return printed

    def _values(self, root: Floats, at_zero: bool) -> Floats:
        """(K, q * q): the root at the centre, from one that may be at x = 0."""
        if at_zero:
            root = np.linalg.inv(self.uncentre) @ root
        return root.transpose(1, 2, 0).reshape(self.width, -1).T  # each entry stays contiguous

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        if self.q == 1:
            return self.scales[0].decode(u)
        u_sds, u_pairs = self._split(u)
        transformed = [s.transform(u_sd) for s, u_sd in zip(self.scales, u_sds, strict=True)]
        sds, log_jacobians = zip(*transformed, strict=True)
        log_prior = np.sum(log_jacobians, axis=0)
        correlation_root = self.known_root
        if correlation_root is None:
            # A partial correlation is r = tanh(u / 2). Under LKJ, (1 + r) / 2 is Beta(shape, shape).
            inverse_cosh = 1 / np.cosh(u_pairs / 2)
            shapes = np.array([self.eta + (self.q - 2 - j) / 2 for _, j in self.pairs])
            log_prior += np.einsum("kn,n->k", np.log(inverse_cosh / 2), 2 * shapes)
            log_prior -= betaln(shapes, shapes).sum()
            correlation_root = self._correlation_root(np.tanh(u_pairs / 2), inverse_cosh)
        root = np.array(sds).T[:, :, None] * correlation_root
        sds_with_priors = list(sds)
        if self.priors_at_zero and not self.axes_at_zero:
            # Centring keeps the covariance's determinant, and every SD but the intercept's.
            intercept_row = self._printed(root)[:, 0]
            sds_with_priors[0] = np.sqrt(np.einsum("ka,ka->k", intercept_row, intercept_row))
            log_prior += (self.q + 2 * self.eta - 2) * np.log(sds[0] / sds_with_priors[0])
        for scale, sd in zip(self.scales, sds_with_priors, strict=True):
            if scale.axes:
                log_prior += scale.prior.log_density(sd)
        return self._values(root, at_zero=self.axes_at_zero), log_prior

    def decode_plugin(self, u: Floats) -> Floats:
        u_sds, u_pairs = self._split(u)
        if self.all_free and self.q > 1:  # each coordinate gives one entry of the root itself
            root = np.sinh(u[:, : self.q, None]) * np.eye(self.q)
            root[:, *np.transpose(self.pairs)] = np.sinh(u_pairs)
            return self._values(np.array([[s.guess] for s in self.scales]) * root, at_zero=False)
        sds = np.hstack([s.decode_plugin(u_sd) for s, u_sd in zip(self.scales, u_sds, strict=True)])
        correlation_root = self.known_root
        if correlation_root is None:
            correlation_root = self._correlation_root(np.sin(u_pairs), np.cos(u_pairs))
        return self._values(sds[:, :, None] * correlation_root, at_zero=self.axes_at_zero)

    def start(self, stretch: float, plugin: bool) -> Floats:
        sds = np.concatenate([scale.start(stretch, plugin) for scale in self.scales])
        return np.append(sds, np.zeros(len(self.axes) - len(sds)))

    def _covariance(self, values: Floats) -> Floats:
        """(q, q, K)"""
        root = np.ascontiguousarray(values.T).reshape(self.q, self.q, -1)
        return lanes.product(root, root.swapaxes(0, 1))

    def _noise_at(self, values_of: ValuesOf) -> Floats:
        """(q, q, K or 1). The effects of the groups within a group are noise to its own estimates."""
        noise = self.noise[..., None]
        if self.sigma:
            noise = noise * (values_of(self.sigma)[:, 0] / self.sigma.guess) ** 2
        for block, loadings in self.inner:
            covariance = block._covariance(values_of(block))
            noise = noise + np.einsum("ac,bd,cdk->abk", loadings, loadings, covariance)
        return noise

    def _coordinates(self, values: Floats, noise: Floats) -> Floats:
        """From the lower root of the covariance of a group's own estimates.

        In a balanced design those are the strata's variances, in which the likelihood is a sum.
        """
        lower = lanes.cholesky(self._covariance(values) + noise)
        slopes = [lower[i, j] / lower[j, j] for i, j in self.pairs]
        return np.array([*np.log(np.einsum("aak->ak", lower)), *slopes])

    def smooth(self, values: Floats) -> Floats:
        return self._coordinates(values, self.noise[..., None])

    def smooth_beside(self, values_of: ValuesOf) -> Floats:
        return self._coordinates(values_of(self), self._noise_at(values_of))

    def guide(self, values_of: ValuesOf) -> Floats:
        """Groups that are alike give a Wishart likelihood: a log determinant and an inverse."""
        guesses = np.array([scale.guess for scale in self.scales])
        covariance = self._covariance(values_of(self))
        noise = self._noise_at(values_of)
        rows = []
        for noise_level in _NOISE_LEVELS:
            lower = lanes.cholesky(covariance + noise_level * noise)
            guessed_root = np.linalg.cholesky(np.diag(guesses**2) + noise_level * self.noise)
            inverse = guessed_root.T @ lanes.inverse_triangular(lower)
            precision = lanes.product(inverse.swapaxes(0, 1), inverse)
            rows += [
                np.log(np.einsum("aak->ak", lower)).sum(axis=0),
                *precision[np.tril_indices(self.q)],
            ]
        return np.asarray(self.groups / 2 * np.array(rows))

    def report(self, values: Floats) -> Floats:
        if self.q == 1:
            return values.T
        printed = self._printed(values.reshape(-1, self.q, self.q))
        root = np.ascontiguousarray(printed.transpose(1, 2, 0))
        sds = np.sqrt(np.einsum("abk,abk->ak", root, root))
        with np.errstate(invalid="ignore"):
            cors = [
                np.einsum("bk,bk->k", root[i], root[j]) / (sds[i] * sds[j]) for i, j in self.pairs
            ]
        return np.vstack([sds, np.clip(cors, -1, 1)])


@dataclass(frozen=True)
class Centring:
    """Of one factor's varying columns."""

    uncentre: Floats  # (q, q): turns effects on the centred columns into the printed ones
    spreads: Floats  # (q,): each centred column's root mean square
    overlap: Floats  # (q, q), unit lower triangular: each one's regression on the earlier ones

    @classmethod
    def of(cls, data: Reduced, f: int) -> "Centring":
        effects = data.factors[f].effects
        z = data.linear.z[f]
        weights = data.row_weights
        uncentre = np.eye(len(z))
        for block in effects.blocks:
            if effects.columns[block.start].name == INTERCEPT:
                slopes = slice(block.start + 1, block.stop)
                means = np.einsum("qr,r,r->q", z[slopes], data.one, weights)
                uncentre[block.start, slopes] = -means
        centred = cls(uncentre, np.ones(len(z)), uncentre).apply(z)
        gram = np.einsum("ar,br,r->ab", centred, centred, weights)
        spreads = np.sqrt(gram.diagonal())
        constant = spreads <= 1e-14 * np.abs(uncentre - np.eye(len(z))).max(axis=0, initial=0)
        if constant.any():
            names = listing(column.name for column in compress(effects.columns, constant))
            raise InputError(f"{names} never varies, so it can't have a slope in each group.")
        lower = lanes.cholesky(gram + 1e-6 * np.diag(spreads**2))
        return cls(uncentre, spreads, lower / lower.diagonal())

    def apply(self, z: Floats) -> Floats:
        return z if len(z) == 1 else np.einsum("ab,ar->br", self.uncentre, z)


def block_names(factor: Factor, block: slice) -> tuple[list[str], list[str]]:
    """Of its SDs, and of its correlations."""
    names = [column.name for column in factor.effects.columns[block]]
    sd_names = [f"sd({name}|{factor.name})" for name in names]
    cor_names = [f"cor({a},{b}|{factor.name})" for a, b in combinations(names, 2)]
    return sd_names, cor_names


def link_noise(
    data: Reduced, blocks: Mapping[int, Sequence[Covariance]], sigma: Scale | None
) -> None:
    """Tells the `blocks` of each factor what else makes noise in its groups' own estimates."""
    columns = {}
    for f, of_factor in blocks.items():
        effects = data.factors[f].effects
        for block, span in zip(of_factor, effects.blocks, strict=True):
            columns[block] = f, np.array([column.name for column in effects.columns[span]])
    for block, (f, names) in columns.items():
        block.sigma = sigma
        for inner, (inner_factor, inner_names) in columns.items():
            if f in data.factors[inner_factor].enclosing:
                is_same = names[:, None] == inner_names
                block.inner.append((inner, is_same * math.sqrt(block.groups / inner.groups)))


def covariances(
    data: Reduced,
    f: int,
    centring: Centring,
    priors: Priors,
    usual: Prior,
    steps: Floats,
    guesses: Guesses,
) -> list[Covariance]:
    """The blocks of factor `f`.

    `usual` is the default prior on an intercept's SD. A slope's is that over its column's step.
    """
    factor = data.factors[f]
    blocks = []
    for block in factor.effects.blocks:
        names = [column.name for column in factor.effects.columns[block]]
        sd_names, cor_names = block_names(factor, block)
        sd_priors = [priors.find(name, "sd", "scale") for name in sd_names]
        cor_priors = [priors.find(name, "cor", "correlation") for name in cor_names]
        uncentre = centring.uncentre[block, block]

        # A user's prior on anything that centring changes moves all the block's priors to x = 0.
        centred = len(names) > 1 and names[0] == INTERCEPT
        at_zero = centred and any(p and not p.default for p in [sd_priors[0], *cor_priors])
        remark = CENTRED if centred and not at_zero else ""
        units = np.linalg.norm(uncentre / steps[block], axis=1) if at_zero else 1 / steps[block]
        scales = []
        for i, (name, prior, unit) in enumerate(zip(sd_names, sd_priors, units, strict=True)):
            parameter = Parameter(name, prior or usual.times(unit), "sd", remark if i == 0 else "")
            scales.append(Scale(parameter, *guesses[block.start + i]))
        lkj = next((p for p in cor_priors if p and p.kind == "lkj"), default("lkj", _DEFAULT_LKJ))
        correlations = [
            Parameter(name, prior or lkj, "cor", remark)
            for name, prior in zip(cor_names, cor_priors, strict=True)
        ]
        noise_floors = [scale.noise_floor for scale in scales]
        noise_root = np.linalg.inv(centring.overlap[block, block]).T * noise_floors
        noise = noise_root @ noise_root.T
        blocks.append(Covariance(scales, correlations, uncentre, at_zero, len(factor), noise))
    return blocks
