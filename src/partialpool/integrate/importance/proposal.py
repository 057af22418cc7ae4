"""The proposal of importance sampling, and its adaptation."""

from dataclasses import dataclass, replace

import numpy as np

from partialpool.integrate.importance.base_points import Base, sobol_base
from partialpool.integrate.importance.flow import Flow, Probit
from partialpool.integrate.modes import Mode
from partialpool.integrate.target import (
    Function,
    Target,
)
from partialpool.numerics.arrays import Floats, normalised

_REACH = 14.0  # from the modes, on a logarithmic axis


@dataclass(frozen=True)
class Proposal:
    """One flow for each mode. Each gets as many points, and the weights put that right."""

    probit: Probit
    flows: tuple[Flow, ...]
    box: tuple[Floats, Floats]  # outside it the density is negligible, and rounding may be wild

    def weigh(self, log_density: Function, base: Base) -> tuple[Floats, Floats, Floats, Floats]:
        """For every flow's image of `base`: v (d, M K), points, log weights, each flow's share of q."""
        with np.errstate(all="ignore"):
            images = [flow.forward(base) for flow in self.flows]
            v = np.hstack([image for image, _ in images])
            single = len(images) == 1
            log_q = np.array([images[0][1] if single else f.log_density(v) for f in self.flows])
            log_mixture = log_q[0] if single else np.logaddexp.reduce(log_q, axis=0)
            points, log_jacobian = self.probit.points(v)
            inside = np.clip(points, *self.box)
            log_weights = log_density(inside) + log_jacobian - log_mixture
            log_weights[(inside != points).any(axis=1)] = -np.inf
            shares = np.exp(log_q - log_mixture)
        return v, inside, np.where(np.isfinite(log_weights), log_weights, -np.inf), shares


def effective_size(weights: Floats) -> float:
    return float(weights.sum() ** 2 / np.einsum("k,k->", weights, weights))


def first_proposal(target: Target, modes: list[Mode]) -> Proposal:
    probit = Probit.around(target, modes[0])
    points, reach = np.array([mode.point for mode in modes]), np.where(probit.bent, _REACH, 1e6)
    flows = tuple(Flow.linear(*probit.approximate(mode)) for mode in modes)
    return Proposal(probit, flows, (points.min(axis=0) - reach, points.max(axis=0) + reach))


def adapt(
    target: Target, proposal: Proposal, seed: int, rounds: int = 12, size: int = 0
) -> tuple[Proposal, int]:
    """Refits the flows to their own weighted points. Also gives the number of evaluations."""
    d, flows = target.dimension, list(proposal.flows)
    size = size or (1024 if d < 8 else 2048 if d < 20 else 4096)
    seen: list[list[tuple[Floats, Floats]]] = [[] for _ in flows]
    previous = 0.0
    for turn in range(rounds):
        proposal = replace(proposal, flows=tuple(flows))
        v, _, log_weights, shares = proposal.weigh(
            target.evaluate, sobol_base(d, seed, turn + 1, 0, size)
        )
        alive = np.isfinite(log_weights)
        if not alive.any():  # a stand-in has failed, which its own error will show
            break
        quality = 1.0
        for m, history in enumerate(seen):
            weights = normalised(log_weights[alive] + np.log(shares[m, alive] + 1e-300))[0]
            quality = min(quality, effective_size(weights) / size)
            while effective_size(weights) < 12 * d and weights.max() > 2 * np.median(
                weights[weights > 0]
            ):
                weights = weights**0.7 / (weights**0.7).sum()  # a few points must not decide
            history.append((v[:, alive], weights * effective_size(weights)))
            pooled = np.concatenate([w for _, w in history[-4:]])
            points = np.hstack([x for x, _ in history[-4:]])
            # On a noisy density, paired flows make the polynomial rule need more points.
            paired = not target.noisy and (turn > 1 or size > 4096)
            paired &= quality < 0.7 and effective_size(pooled) > 3 * d * d
            flows[m] = Flow.fit(points, pooled / pooled.sum(), target.logarithmic, paired)
        if turn >= 1 and (quality > 0.85 or (turn >= 3 and quality < 1.1 * previous)):
            break
        previous = quality
    return replace(proposal, flows=tuple(flows)), (turn + 1) * size * len(flows)
