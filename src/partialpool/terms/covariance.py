"""The covariance of a block of group effects: SDs, then partial correlations under an LKJ prior.

Its value is a root L of the covariance of the effects on centred predictors.
"""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

import numpy as np
from scipy.special import betaln

from partialpool.data.design import INTERCEPT
from partialpool.data.reduced import Factor, Reduced
from partialpool.errors import InputError, listing
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats
from partialpool.spec.priors import Prior, Priors, default
from partialpool.terms.space import Guided, Parameter, Scale

Guesses: TypeAlias = list[
    tuple[float, float]
]  # for each SD of a factor: its guess and its noise floor

CENTRED = "with predictors centred"
_ETA = 2.0
_NOISE_LEVELS = (0.6, 2.5)  # of groups with more and with fewer rows than the typical one


class Covariance(Guided):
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
        self.groups, self.noise = groups, noise
        self.scales, self.uncentre, self.priors_at_zero = scales, uncentre, priors_at_zero
        self.q = q = len(scales)
        self.width = q * q
        self.pairs = [(i, j) for j in range(q) for i in range(j + 1, q)]
        self.parameters = [*(scale.parameters[0] for scale in scales), *correlations]
        priors = [c.prior for c in correlations if c.prior is not None]
        self.known_root = self._known_root(correlations, priors)
        self.eta = priors[0].arguments[0] if priors else 1.0
        self.axes = [axis for scale in scales for axis in scale.axes]
        self.axes += ["logit"] * len(self.pairs) * (self.known_root is None)
        self.guides = len(_NOISE_LEVELS) * (1 + q + len(self.pairs)) * (q > 1 and bool(self.axes))
        self.all_free = len(self.axes) == len(self.parameters)
        self.axes_at_zero = priors_at_zero and not self._ridge_at_zero()

    def _ridge_at_zero(self) -> bool:
        """Whether the slopes decide the intercepts at x = 0, so that centred axes serve better."""
        if not self.all_free or self.scales[0].low > 0:
            return False
        centred = self.scales[0].guess
        far = float(np.linalg.norm(self.uncentre[0] * [scale.guess for scale in self.scales]))
        with np.errstate(all="ignore"):
            near, there = self.scales[0].prior.log_density(np.array([centred, far]))
        return bool(far > 4 * centred and there > near - 20)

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

    def _shares(self, u: Floats) -> tuple[list[Floats], Floats]:
        *own, rest = np.split(u, np.cumsum([len(scale.axes) for scale in self.scales]), axis=1)
        return own, rest

    def _printed(self, root: Floats) -> Floats:
        printed = root.copy(order="K")
        printed[:, 0] = np.einsum("a,kab->kb", self.uncentre[0], root)
        return printed

    def _values(self, root: Floats, at_zero: bool) -> Floats:
        if at_zero:
            root = np.linalg.inv(self.uncentre) @ root
        return root.transpose(1, 2, 0).reshape(self.width, -1).T  # each entry stays contiguous

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        if self.q == 1:
            return self.scales[0].decode(u)
        own, rest = self._shares(u)
        sds, log_jacobians = zip(
            *(s.transform(x) for s, x in zip(self.scales, own, strict=True)), strict=True
        )
        log_prior = np.sum(log_jacobians, axis=0)
        root = self.known_root
        if root is None:
            inverse_cosh = 1 / np.cosh(rest / 2)
            shapes = np.array([self.eta + (self.q - 2 - j) / 2 for _, j in self.pairs])
            log_prior += np.einsum("kn,n->k", np.log(inverse_cosh / 2), 2 * shapes)
            log_prior -= betaln(shapes, shapes).sum()
            root = self._correlation_root(np.tanh(rest / 2), inverse_cosh)
        root = np.array(sds).T[:, :, None] * root
        judged = list(sds)
        if self.priors_at_zero and not self.axes_at_zero:
            # Centring keeps the covariance's determinant, and every SD but the intercept's.
            first = self._printed(root)[:, 0]
            judged[0] = np.sqrt(np.einsum("ka,ka->k", first, first))
            log_prior += (self.q + 2 * self.eta - 2) * np.log(sds[0] / judged[0])
        for scale, sd in zip(self.scales, judged, strict=True):
            if scale.axes:
                log_prior += scale.prior.log_density(sd)
        return self._values(root, self.axes_at_zero), log_prior

    def decode_plugin(self, u: Floats) -> Floats:
        own, rest = self._shares(u)
        sds = np.hstack([s.decode_plugin(x) for s, x in zip(self.scales, own, strict=True)])
        if self.all_free and self.q > 1:  # the root's own entries
            root = np.sinh(u[:, : self.q, None]) * np.eye(self.q)
            root[:, *np.transpose(self.pairs)] = np.sinh(rest)
            return self._values(np.array([[s.guess] for s in self.scales]) * root, False)
        correlation = self.known_root
        if correlation is None:
            correlation = self._correlation_root(np.sin(rest), np.cos(rest))
        return self._values(sds[:, :, None] * correlation, self.axes_at_zero)

    def start(self, stretch: float, plugin: bool) -> Floats:
        sds = np.concatenate([scale.start(stretch, plugin) for scale in self.scales])
        return np.append(sds, np.zeros(len(self.axes) - len(sds)))

    def _total(self, values: Floats, level: float) -> Floats:
        """(q, q, K): the lower root of the covariance of a group's own estimates."""
        root = np.ascontiguousarray(values.T).reshape(self.q, self.q, -1)
        total = lanes.product(root, root.swapaxes(0, 1))
        return lanes.cholesky(total + level * self.noise[..., None])

    def smooth(self, values: Floats) -> Floats:
        lower = self._total(values, 1)
        slopes = [lower[i, j] / lower[j, j] for i, j in self.pairs]
        return np.array([*np.log(np.einsum("aak->ak", lower)), *slopes])

    def guide(self, values: Floats) -> Floats:
        """Groups that are alike give a Wishart likelihood: a log determinant and an inverse."""
        guesses, rows = np.array([scale.guess for scale in self.scales]), []
        for level in _NOISE_LEVELS:
            lower = self._total(values, level)
            usual = np.linalg.cholesky(np.diag(guesses**2) + level * self.noise)
            inverse = usual.T @ lanes.inverse_triangular(lower)
            precision = lanes.product(inverse.swapaxes(0, 1), inverse)
            rows += [
                np.log(np.einsum("aak->ak", lower)).sum(axis=0),
                *precision[np.tril_indices(self.q)],
            ]
        return np.asarray(self.groups / 2 * np.array(rows))

    def report(self, values: Floats) -> Floats:
        if self.q == 1:
            return values.T
        root = np.ascontiguousarray(
            self._printed(values.reshape(-1, self.q, self.q)).transpose(1, 2, 0)
        )
        sds = np.sqrt(np.einsum("abk,abk->ak", root, root))
        with np.errstate(invalid="ignore"):
            cors = [
                np.einsum("bk,bk->k", root[i], root[j]) / (sds[i] * sds[j]) for i, j in self.pairs
            ]
        return np.vstack([sds, np.clip(cors, -1, 1)])


@dataclass(frozen=True)
class Centring:
    """For one factor: `uncentre` (q, q), and each centred column's root mean square.

    `overlap` (q, q) is unit lower triangular: each centred column's regression on the earlier ones.
    """

    uncentre: Floats
    spreads: Floats
    overlap: Floats

    @classmethod
    def of(cls, data: Reduced, f: int) -> "Centring":
        effects, z = data.factors[f].effects, data.linear.z[f]
        uncentre, weights = np.eye(len(z)), data.row_weights
        for block in effects.blocks:
            if effects.columns[block.start].name == INTERCEPT:
                slopes = slice(block.start + 1, block.stop)
                uncentre[block.start, slopes] = -np.einsum(
                    "qr,r,r->q", z[slopes], data.one, weights
                )
        centred = cls(uncentre, np.ones(len(z)), uncentre).apply(z)
        gram = np.einsum("ar,br,r->ab", centred, centred, weights)
        spreads = np.sqrt(gram.diagonal())
        flat = spreads <= 1e-14 * np.abs(uncentre - np.eye(len(z))).max(axis=0, initial=0)
        if flat.any():
            names = listing(c.name for c, bad in zip(effects.columns, flat, strict=True) if bad)
            raise InputError(f"{names} never varies, so it can't have a slope in each group.")
        lower = lanes.cholesky(gram + 1e-6 * np.diag(spreads**2))
        return cls(uncentre, spreads, lower / lower.diagonal())

    def apply(self, z: Floats) -> Floats:
        return z if len(z) == 1 else np.einsum("ab,ar->br", self.uncentre, z)


def block_names(factor: Factor, block: slice) -> tuple[list[str], list[str]]:
    """Of its SDs, and of its correlations."""
    names = [column.name for column in factor.effects.columns[block]]
    pairs = combinations(names, 2)
    return [f"sd({a}|{factor.name})" for a in names], [
        f"cor({a},{b}|{factor.name})" for a, b in pairs
    ]


def with_inner_noise(data: Reduced, guesses: list[Guesses]) -> list[Guesses]:
    """A group's own estimate is also blurred by the effects of the groups within it."""
    found = []
    for f, (factor, own) in enumerate(zip(data.factors, guesses, strict=True)):
        noise_floors = {
            c.name: noise_floor
            for c, (_, noise_floor) in zip(factor.effects.columns, own, strict=True)
        }
        for inner, theirs in zip(data.factors, guesses, strict=True):
            for column, pair in zip(inner.effects.columns, theirs, strict=True):
                if (
                    f in inner.enclosing
                    and len(inner) > len(factor)
                    and column.name in noise_floors
                ):
                    noise_floor = math.hypot(*pair) * math.sqrt(len(factor) / len(inner))
                    noise_floors[column.name] = max(noise_floors[column.name], noise_floor)
        found.append(
            [
                (guess, noise_floor)
                for (guess, _), noise_floor in zip(own, noise_floors.values(), strict=True)
            ]
        )
    return found


def covariances(
    data: Reduced,
    f: int,
    centring: Centring,
    priors: Priors,
    usual: Prior,
    steps: Floats,
    guesses: Guesses,
) -> list[Covariance]:
    """A factor's blocks. `usual` is the default prior on an intercept's SD; its scale comes last.

    A slope's is divided by its column's step.
    """
    factor, blocks = data.factors[f], []
    for block in factor.effects.blocks:
        names = [column.name for column in factor.effects.columns[block]]
        sd_names, cor_names = block_names(factor, block)
        sds = [priors.find(name, "sd", "scale") for name in sd_names]
        cors = [priors.find(name, "cor", "correlation") for name in cor_names]
        uncentre = centring.uncentre[block, block]
        centred = len(names) > 1 and names[0] == INTERCEPT
        at_zero = centred and any(prior and not prior.default for prior in [sds[0], *cors])
        remark = CENTRED if centred and not at_zero else ""
        units = np.linalg.norm(uncentre / steps[block], axis=1) if at_zero else 1 / steps[block]
        scales = []
        for i, (name, prior, unit) in enumerate(zip(sd_names, sds, units, strict=True)):
            prior = prior or usual.times(unit)
            parameter = Parameter(name, prior, "sd", remark * (i == 0))
            scales.append(Scale(parameter, *guesses[block.start + i]))
        shared = next(
            (prior for prior in cors if prior and prior.kind == "lkj"), default("lkj", _ETA)
        )
        correlations = [
            Parameter(name, prior or shared, "cor", remark)
            for name, prior in zip(cor_names, cors, strict=True)
        ]
        errors = np.linalg.inv(centring.overlap[block, block]).T * [s.noise_floor for s in scales]
        blocks.append(
            Covariance(scales, correlations, uncentre, at_zero, len(factor), errors @ errors.T)
        )
    return blocks
