"""The proposal of importance sampling, and its adaptation."""

from dataclasses import dataclass, replace

import numpy as np

from partialpool.integrate.importance.base_points import Base, lattice_base
from partialpool.integrate.importance.flow import Flow, Probit
from partialpool.integrate.modes import Mode
from partialpool.integrate.target import Function, Target
from partialpool.numerics.arrays import Floats, normalised

_REACH = 14.0  # from the modes, on a log or logit axis
_MEMORY = 4  # the latest rounds, to whose points a flow is fitted
_GOOD = 0.85  # effective points for each normal base point, at which adaptation stops


@dataclass(frozen=True)
class Proposal:
    """One flow for each mode. Each gets as many points, and the weights put that right."""

    probit: Probit
    flows: tuple[Flow, ...]
    box: tuple[Floats, Floats]  # outside it the density is negligible, and rounding may be wild

    def weigh(self, log_density: Function, base: Base) -> tuple[Floats, Floats, Floats, Floats]:
        """Maps `base` through every flow, and weighs the n points against the flows' summed density.

        Gives the points on the probit scale (d, n), the points themselves (n, d), their log weights,
        and each flow's share of that density (flows, n).
        """
        with np.errstate(all="ignore"):
            images = [flow.forward(base) for flow in self.flows]
            v = np.hstack([image for image, _ in images])
            if len(images) == 1:  # the map has already given its own density
                log_q = np.array([images[0][1]])
                log_mixture = log_q[0]
            else:
                log_q = np.array([flow.log_density(v) for flow in self.flows])
                log_mixture = np.logaddexp.reduce(log_q, axis=0)
            points, log_jacobian = self.probit.points(v)
            clipped = np.clip(points, *self.box)
            log_weights = log_density(clipped) + log_jacobian - log_mixture
            log_weights[(clipped != points).any(axis=1)] = -np.inf
            shares = np.exp(log_q - log_mixture)
        return v, clipped, np.where(np.isfinite(log_weights), log_weights, -np.inf), shares


def effective_size(weights: Floats) -> float:
    return float(weights.sum() ** 2 / np.einsum("k,k->", weights, weights))


def first_proposal(target: Target, modes: list[Mode]) -> Proposal:
    probit = Probit.around(target, modes[0])
    flows = tuple(Flow.linear(*probit.approximate(mode)) for mode in modes)
    points = np.array([mode.point for mode in modes])
    reach = np.where(probit.bent, _REACH, 1e6)
    return Proposal(probit, flows, box=(points.min(axis=0) - reach, points.max(axis=0) + reach))


def _tempered(weights: Floats, least_size: float) -> Floats:
    """Flattened until their effective size is this large, so that a few points do not decide a fit."""
    while effective_size(weights) < least_size:
        if not weights.max() > 2 * np.median(weights[weights > 0]):  # they are flat already
            break
        weights = weights**0.7 / (weights**0.7).sum()
    return weights


def adapt(
    target: Target, proposal: Proposal, seed: int, rounds: int = 12, size: int = 0
) -> tuple[Proposal, int]:
    """Refits the flows to their own weighted points. Also gives the number of evaluations.

    Each round takes `size` normal base points, or a number that suits the dimension.
    """
    d = target.dimension
    size = size or (512 if d < 5 else 1024 if d < 8 else 2048 if d < 20 else 4096)
    flows = list(proposal.flows)
    histories: list[list[tuple[Floats, Floats]]] = [[] for _ in flows]
    previous_efficiency = 0.0
    for turn in range(rounds):
        proposal = replace(proposal, flows=tuple(flows))
        base = lattice_base(d, seed, stream=turn + 1, start=0, stop=size)
        v, _, log_weights, shares = proposal.weigh(target.evaluate, base)
        alive = np.isfinite(log_weights)
        if not alive.any():  # a stand-in has failed, which its own error will show
            break
        efficiency = 1.0  # of the worst flow so far
        for m, history in enumerate(histories):
            weights = normalised(log_weights[alive] + np.log(shares[m, alive] + 1e-300))[0]
            efficiency = min(efficiency, effective_size(weights) / size)
            weights = _tempered(weights, least_size=12 * d)
            history.append((v[:, alive], weights * effective_size(weights)))
            points = np.hstack([x for x, _ in history[-_MEMORY:]])
            pooled = np.concatenate([w for _, w in history[-_MEMORY:]])
            if effective_size(pooled) < d + 1:  # So few have no spread in some direction.
                continue
            enough_points = (turn > 1 or size > 4096) and effective_size(pooled) > 3 * d * d
            # On a noisy density, paired flows make the polynomial rule need more points.
            paired = efficiency < 0.7 and enough_points and not target.noisy
            flows[m] = Flow.fit(points, pooled / pooled.sum(), target, paired=paired)
        good = turn >= 1 and efficiency > _GOOD
        stalled = turn >= 3 and efficiency < 1.1 * previous_efficiency
        if good or stalled:
            break
        previous_efficiency = efficiency
    return replace(proposal, flows=tuple(flows)), (turn + 1) * size * len(flows)
