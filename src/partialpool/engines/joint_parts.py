"""A model with nothing integrated out, as the sampler and the simulator take it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from scipy.special import expit

from partialpool.data.reduced import Linear
from partialpool.engines.uncollapsed import Uncollapsed
from partialpool.model.base import Model
from partialpool.model.values import Ask
from partialpool.numerics.arrays import Floats, Ints, consecutive, split_like
from partialpool.solvers.base import Design
from partialpool.terms.base import Term
from partialpool.terms.coefficients.fixed import Coefficients
from partialpool.terms.collection import AskedLevels
from partialpool.terms.groups import new_groups
from partialpool.terms.priors.covariance import Covariance
from partialpool.terms.priors.space import Scale

Population: TypeAlias = Literal["normal", "student", "beta", "gamma"]
# It takes a block's index and some of its levels, and returns their effects (q, K, levels).
FittedEffects: TypeAlias = Callable[[int, Ints], Floats]


@dataclass(frozen=True)
class EffectBlock:
    """Those of a term's effects that are correlated with each other, on the axes that their priors are on."""

    term: Term
    scale: Covariance | Scale
    columns: slice  # among the term's q effects
    population: Population
    in_noise: bool = False  # whether they are log precisions, and no part of eta

    @property
    def scales(self) -> list[Scale]:
        return self.term.scales[self.columns]

    @property
    def to_printed(self) -> Floats:
        """(q, q): from the effects on the block's own axes to the printed ones."""
        if isinstance(self.scale, Covariance) and not self.scale.axes_at_zero:
            return self.scale.uncentre
        return np.eye(len(self.scales))

    def on_own_axes(self, design: Design) -> Design:
        z = design.z[self.columns] * self.term.unit
        if isinstance(self.scale, Covariance) and self.scale.axes_at_zero:
            z = np.linalg.inv(self.scale.uncentre).T @ z
        return design._replace(z=z)

    def root(self, values: Floats) -> Floats:
        """(K, q, q), lower triangular, from the values of `scale`."""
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
            if self.population == "student" and df:
                standard /= np.sqrt(rng.chisquare(df, (*mean.shape, 1)) / df)
            return standard @ root.swapaxes(1, 2)
        # A conjugate population's root is its dispersion. An effect is the group's rate or
        # proportion on the link's scale, less `mean`; a beta's logit is the log ratio of two gammas.
        concentration = np.maximum(root[:, 0], 1e-14) ** -2 + 0 * mean

        def log_gamma(shape: Floats) -> Floats:
            return np.log(rng.standard_gamma(shape) + 1e-300)

        if self.population == "gamma":
            return np.asarray((log_gamma(concentration) - np.log(concentration))[..., None])
        return (
            log_gamma(concentration * expit(mean)) - log_gamma(concentration * expit(-mean)) - mean
        )[..., None]


def _blocks(model: Model) -> list[EffectBlock]:
    population: Population = "student" if model.request.effects_df else "normal"
    if model.conjugate:
        population = "beta" if model.likelihood.bounded else "gamma"
    blocks = []
    for groups in model.terms.groups:
        spans = consecutive(covariance.q for covariance in groups.covariances)
        for covariance, columns in zip(groups.covariances, spans, strict=True):
            # Each prior needs an axis of its own.
            covariance.axes_at_zero = covariance.priors_at_zero
            blocks.append(EffectBlock(groups, covariance, columns, population))
    for term in (*model.terms.smooths, *model.terms.processes):
        blocks.append(EffectBlock(term, term.scales[0], slice(0, 1), "normal"))
    if noise := model.group_noise:
        blocks.append(EffectBlock(noise, noise.scales[0], slice(0, 1), "gamma", in_noise=True))
    return blocks


@dataclass(frozen=True)
class JointParts:
    engine: Uncollapsed  # whose space has independent priors on its axes
    coefficients: Coefficients
    blocks: list[EffectBlock]

    @classmethod
    def of(cls, engine: Uncollapsed) -> "JointParts":
        assert isinstance(engine.coefficients, Coefficients)
        return cls(engine, engine.coefficients, _blocks(engine.model))

    @property
    def noise(self) -> Scale | None:
        """The residual SD, if the rows are normal and it is a parameter."""
        model = self.engine.model
        return model.own.noise if model.data.merging == "squares" else None

    def roots(self, theta: Floats) -> list[Floats]:
        return [block.root(self.engine.space.of(block.scale, theta)) for block in self.blocks]

    def sigma(self, theta: Floats) -> Floats:
        return self.engine.space.of(self.noise, theta)[:, 0] if self.noise else np.ones(len(theta))

    def fixed(self, theta: Floats, rows: Linear) -> Floats:
        return self.coefficients.predict(self.engine.gamma(theta), rows.x) + rows.offset

    def draw(
        self,
        theta: Floats,
        asks: Sequence[Ask],
        rng: np.random.Generator,
        fitted: FittedEffects,
    ) -> list[Floats]:
        """One joint draw (K, M) of all the asks at each node, given the `fitted` levels' effects there."""
        if not asks:
            return []
        queries = [ask.linear for ask in asks]
        means = [self.fixed(theta, rows) for rows in queries]
        etas = [mean.copy() for mean in means]
        log_precisions = [np.zeros(mean.shape) for mean in means]
        for place, block in enumerate(self.blocks):
            values = theta[:, self.engine.space.places_of(block.term.blocks)]
            designs = [block.on_own_axes(block.term.design(rows, values)) for rows in queries]
            if block.term.links is None:
                unseen = self._new_groups(place, theta, designs, means, rng)
            else:
                unseen = block.term.unseen(queries, values, len(theta), rng)
            asked = AskedLevels.of(designs)
            totals = log_precisions if block.in_noise else etas
            asked.add(totals, designs, fitted(place, asked.levels), unseen)
        sigmas = (self.sigma(theta)[:, None] * np.exp(-logs / 2) for logs in log_precisions)
        return [
            self._value(theta, ask, eta, sigma, rng)
            for ask, eta, sigma in zip(asks, etas, sigmas, strict=True)
        ]

    def _new_groups(
        self,
        place: int,
        theta: Floats,
        designs: list[Design],
        means: list[Floats],
        rng: np.random.Generator,
    ) -> list[Floats]:
        """What new groups add to each design's sums (K, M). A group is drawn once for all of them."""
        codes = np.concatenate([design.levels[0] for design in designs])
        drawn = np.zeros((len(theta), len(codes)))
        new, groups = new_groups(codes)
        if len(new):
            examples = new[np.unique(groups, return_index=True)[1]]
            root = self.roots(theta)[place]
            df = self.engine.request.effects_df
            effects = self.blocks[place].draw(root, np.hstack(means)[:, examples], df, rng)
            z = np.hstack([design.z for design in designs])
            drawn[:, new] = np.einsum("kmq,qm->km", effects[:, groups], z[:, new])
        return split_like(drawn, (design.z.shape[1] for design in designs))

    def _value(
        self, theta: Floats, ask: Ask, eta: Floats, sigma: Floats, rng: np.random.Generator
    ) -> Floats:
        if ask.quantity == "sigma":
            return sigma
        likelihood = self.engine.likelihood
        size = np.asarray(ask.linear.size)
        own = [sigma] if self.noise else self.engine.own_at(theta, ask.linear)
        if ask.quantity == "observation":
            return likelihood.sample(rng, size, eta, *own)
        return likelihood.mean(size, eta, *own) if ask.quantity == "response" else eta
