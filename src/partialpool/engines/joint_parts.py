"""A model with nothing integrated out, as each family describes it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit

from partialpool.data.reduced import Linear, Reduced
from partialpool.engines.base import Ask, Engine
from partialpool.numerics.arrays import Floats
from partialpool.terms.fixed import Coefficients
from partialpool.terms.groups import Covariance
from partialpool.terms.own import OwnParameters
from partialpool.terms.space import Scale

NO_FACTOR = -1


@dataclass(frozen=True)
class EffectBlock:
    """Some correlated effects of a factor's groups, each group's log precision, or a spline's bends."""

    factor: int  # NO_FACTOR for bends
    columns: slice | None  # among the factor's or the bends; None for the log precision
    scale: Covariance | Scale
    population: Literal["normal", "student", "beta", "gamma"]

    @property
    def scales(self) -> list[Scale]:
        return self.scale.scales if isinstance(self.scale, Covariance) else [self.scale]

    @property
    def turn(self) -> Floats:
        """(q, q): from the effects on the block's own axes to the printed ones."""
        if isinstance(self.scale, Covariance) and not self.scale.axes_at_zero:
            return self.scale.uncentre
        return np.eye(len(self.scales))

    def z(self, linear: Linear) -> Floats:
        """The rows' loadings: on their own group's effects (q, M), or on all the bends."""
        assert self.columns is not None
        if self.factor != NO_FACTOR:
            return np.asarray(self.turn.T @ linear.z[self.factor][self.columns])
        if linear.bends is None:
            return np.zeros((self.columns.stop - self.columns.start, len(linear)))
        return linear.bends[self.columns]

    def groups(self, data: Reduced) -> int:
        """Each bend counts as one."""
        if self.factor != NO_FACTOR:
            return len(data.factors[self.factor])
        return len(self.z(data.linear))

    def in_rows(self, effects: Floats, linear: Linear) -> Floats:
        """From (K, groups, q), what `z` multiplies: (K, M or 1, .)."""
        if self.factor == NO_FACTOR:
            return effects.swapaxes(1, 2)
        return effects[:, linear.codes[self.factor]]

    def root(self, values: Floats) -> Floats:
        """(K, q, q), lower triangular, on the block's own axes."""
        root = values.reshape(len(values), len(self.scales), -1)
        if isinstance(self.scale, Covariance) and self.scale.axes_at_zero:
            return np.asarray(self.scale.uncentre @ root)
        return root

    def draw(
        self, root: Floats, mean: Floats, df: float | None, rng: np.random.Generator
    ) -> Floats:
        """(K, M, q): effects from the population, for groups whose linear predictor is `mean`."""
        if self.population in ("normal", "student"):
            standard = rng.standard_normal((*mean.shape, root.shape[1]))
            standard /= np.sqrt(rng.chisquare(df, (*mean.shape, 1)) / df) if df else 1
            return standard @ root.swapaxes(1, 2)
        size = np.maximum(root[:, 0], 1e-14) ** -2 + 0 * mean

        def log_gamma(shape: Floats) -> Floats:
            return np.log(rng.standard_gamma(shape) + 1e-300)

        if self.population == "gamma":
            return np.asarray((log_gamma(size) - np.log(size))[..., None])
        return (log_gamma(size * expit(mean)) - log_gamma(size * expit(-mean)) - mean)[..., None]


@dataclass(frozen=True)
class JointParts:
    """`model` has the coefficients first among its hyperparameters, and independent priors."""

    engine: Engine
    coefficients: Coefficients
    blocks: list[EffectBlock]
    noise: Scale | None = None  # of normal rows
    own: OwnParameters | None = None  # of other rows
    information: Floats | None = None  # in each of those, where they do not add up

    def roots(self, theta: Floats) -> list[Floats]:
        return [block.root(self.engine.space.of(block.scale, theta)) for block in self.blocks]

    def sigma(self, theta: Floats) -> Floats:
        return self.engine.space.of(self.noise, theta)[:, 0] if self.noise else np.ones(len(theta))

    def fixed(self, theta: Floats, linear: Linear) -> Floats:
        return (
            self.coefficients.predict(self.engine.space.of(self.coefficients, theta), linear.x)
            + linear.offset
        )

    def value(
        self, theta: Floats, ask: Ask, effects: Sequence[Floats], rng: np.random.Generator
    ) -> Floats:
        """(K, M), given each block's effects (K, M, q) in the groups that are asked for."""
        linear = ask.linear
        value = self.fixed(theta, linear)
        sigma = self.sigma(theta)[:, None] + 0 * value
        for block, drawn in zip(self.blocks, effects, strict=True):
            if block.columns is None:
                sigma *= np.exp(-drawn[..., 0] / 2)
            else:
                value += np.einsum("kmq,qm->km", drawn, block.z(linear))
        likelihood, own = (
            self.engine.likelihood,
            self.engine.own_at(theta, linear) if self.own else [sigma],
        )
        if ask.quantity == "observation":
            return likelihood.sample(rng, np.asarray(linear.size), value, *own)
        if ask.quantity == "sigma":
            return sigma
        if ask.quantity == "response":
            return likelihood.mean(np.asarray(linear.size), value, *own)
        return value


class HasJoint(Engine):
    @abstractmethod
    def joint_parts(self) -> JointParts:
        """The same model with nothing integrated out."""
