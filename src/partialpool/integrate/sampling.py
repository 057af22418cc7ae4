"""Three or more dimensions: adaptive importance sampling on scrambled Sobol points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri

from partialpool.arrays import Floats
from partialpool.integrate.flow import Flow, Probit
from partialpool.integrate.modes import Mode
from partialpool.integrate.target import (
    CHECKED,
    Function,
    Integral,
    Nodes,
    Target,
    in_sds,
    mean_and_sd,
    normalised,
    weighted_quantiles,
)
from partialpool.work import chunks, each

REPLICATES = 8
_COVER = 2.0 / math.sqrt(REPLICATES)  # from the SD between replicates to a bound on the error
_MAX_POINTS = 1 << 21
_MAX_SECONDS = 240  # by Target.cost
_BITS = 30
_BLOCK = 1024  # points of each replicate that are generated and evaluated together


@lru_cache(maxsize=8)
def _sobol(d: int, seed: int, power: int) -> "np.ndarray[tuple[int, ...], np.dtype[np.uint32]]":
    from scipy.stats import qmc  # slow to import, and small fits never get here

    points = qmc.Sobol(d, bits=_BITS, rng=seed).random_base2(power)
    return np.ascontiguousarray((points.T * 2**_BITS).astype(np.uint32))


@lru_cache(maxsize=64)
def normal_points(d: int, seed: int, stream: int, start: int, stop: int, copies: int = 1) -> Floats:
    """(d, copies * n): part of a Sobol sequence under independent digital shifts, as normals."""
    sequence = _sobol(d, seed, max(12, (stop - 1).bit_length()))[:, None, start:stop]
    shifts = np.random.default_rng([seed, stream]).integers(2**_BITS, size=(d, copies, 1))
    return ndtri(((sequence ^ shifts) + 0.5) / 2**_BITS).reshape(d, -1)


@dataclass(frozen=True)
class Proposal:
    """One flow for each mode. Each gets as many points, and the weights put that right."""

    probit: Probit
    flows: tuple[Flow, ...]

    def weigh(self, log_density: Function, z: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """For every flow's image of z: v (d, M K), points, log weights, each flow's share of q."""
        with np.errstate(all="ignore"):
            images = [flow.forward(z) for flow in self.flows]
            v = np.hstack([image for image, _ in images])
            single = len(images) == 1
            log_q = np.array([images[0][1] if single else f.log_density(v) for f in self.flows])
            log_mixture = log_q[0] if single else np.logaddexp.reduce(log_q, axis=0)
            points, log_jacobian = self.probit.points(v)
            log_weights = log_density(points) + log_jacobian - log_mixture
            shares = np.exp(log_q - log_mixture)
        return v, points, np.where(np.isfinite(log_weights), log_weights, -np.inf), shares


def _ess(weights: Floats) -> float:
    return float(weights.sum() ** 2 / np.einsum("k,k->", weights, weights))


def _adapt(target: Target, modes: list[Mode], seed: int) -> tuple[Proposal, int]:
    d = len(modes[0].point)
    probit = Probit.around(target, modes[0])
    onset = max(2.5, 1.1 * math.sqrt(d))
    flows = [Flow.normal(*probit.approximate(mode), 0.65 * onset) for mode in modes]
    size = 1024 if d < 8 else 2048 if d < 20 else 4096
    seen: list[list[tuple[Floats, Floats]]] = [[] for _ in modes]
    previous = 0.0
    for turn in range(12):
        proposal = Proposal(probit, tuple(flows))
        v, _, log_weights, shares = proposal.weigh(
            target.evaluate, normal_points(d, seed, turn + 1, 0, size)
        )
        alive = np.isfinite(log_weights)
        quality = 1.0
        for m, history in enumerate(seen):
            weights = normalised(log_weights[alive] + np.log(shares[m, alive] + 1e-300))[0]
            quality = min(quality, _ess(weights) / size)
            while _ess(weights) < 12 * d and weights.max() > 2 * np.median(weights[weights > 0]):
                weights = weights**0.7 / (weights**0.7).sum()  # a few points must not decide
            history.append((v[:, alive], weights * _ess(weights)))
            pooled = np.concatenate([w for _, w in history[-4:]])
            points = np.hstack([x for x, _ in history[-4:]])
            flows[m] = Flow.fit(points, pooled / pooled.sum(), onset)
        if turn >= 1 and (quality > 0.8 or (turn >= 3 and quality < 1.1 * previous)):
            break
        previous = quality
    return Proposal(probit, tuple(flows)), (turn + 1) * size * len(modes)


@lru_cache(maxsize=32)
def _smoother(probabilities: tuple[float, ...], width: float) -> tuple[Floats, Floats]:
    """Probabilities, and weights that average the quantiles there, exactly for cubics in z.

    A raw quantile is a step function of the points, on which Sobol points converge slowly.
    """
    offsets = np.linspace(-3.5, 3.5, 29)
    kernel = np.exp(-0.5 * offsets**2)
    second, fourth = kernel @ offsets**2, kernel @ offsets**4
    kernel *= fourth - second * offsets**2
    return ndtr(ndtri(probabilities)[:, None] + width * offsets).ravel(), kernel / kernel.sum()


def _summaries(
    values: Floats, weights: Floats, probabilities: Sequence[float], widths: Sequence[float]
) -> Floats:
    """(widths, r, 2 + P)"""
    smoothers = [_smoother(tuple(probabilities), width) for width in widths]
    wanted = np.concatenate([at for at, _ in smoothers])
    raw = np.array([weighted_quantiles(row, weights, wanted) for row in values])
    shape = (len(values), len(widths), len(probabilities), -1)
    smooth = raw.reshape(shape) @ smoothers[0][1]
    moments = mean_and_sd(values, weights / weights.sum())
    return np.array([np.hstack([moments, smooth[:, i]]) for i in range(len(widths))])


_WIDTHS = (0.3, 0.2, 0.1, 0.03)  # of the smoothing, in normal scores


@dataclass(frozen=True)
class Sample:
    """Weighted points, (REPLICATES, n, ...), and the means to draw more."""

    log_density: Function
    proposal: Proposal
    points: Floats
    log_weights: Floats
    width: float

    def cloud(self) -> Nodes:
        weights = normalised(self.log_weights.ravel())[0]
        return Nodes(self.points.reshape(len(weights), -1)[weights > 0], weights[weights > 0])

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        cloud = self.cloud()
        return _summaries(function(cloud.points), cloud.weights, probabilities, [self.width])[0]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """By rejection, under a ceiling that leaves out at most 0.1% of the mass."""
        weights = np.sort(np.exp(self.log_weights.ravel() - self.log_weights.max()))[::-1]
        excess = np.cumsum(weights) - weights * np.arange(1, len(weights) + 1)
        ceiling = weights[np.searchsorted(excess, 1e-3 * weights.sum()) - 1]
        rate = np.minimum(weights / ceiling, 1).mean()
        found: list[Floats] = []
        while (missing := count - sum(map(len, found))) > 0:
            z = rng.standard_normal(
                (self.points.shape[2], min(int(1.1 * missing / rate) + 8, 1 << 16))
            )
            _, points, log_weights, _ = self.proposal.weigh(self.log_density, z)
            chance = np.exp(np.minimum(log_weights - self.log_weights.max(), 50)) / ceiling
            found.append(rng.permutation(points[rng.random(len(points)) < chance]))
        return np.concatenate(found)[:count]


def _cloud_error(target: Target, points: Floats, log_weights: Floats) -> tuple[float, float]:
    """The error of the reported quantities, and the smoothing that makes it least."""
    weights = np.exp(log_weights - log_weights.max())
    if not weights.sum(axis=1).all():
        return math.inf, _WIDTHS[-1]

    def replicate(r: int) -> Floats:
        alive = weights[r] > 0
        values = target.report(points[r] if alive.all() else points[r, alive])
        return _summaries(values, weights[r, alive], list(CHECKED), _WIDTHS)

    with np.errstate(all="ignore"):
        results = np.array(each(replicate, range(REPLICATES), threads=weights.size > 16_000))
        results[..., :2] = np.where(target.moments[:, None] > [0, 1], results[..., :2], 0)
        centre, noise = results.mean(axis=0), _COVER * results.std(axis=0, ddof=1)
    # The smoothing's bias grows as the fourth power of its width.
    bias = [1.25 * (centre[0] - centre[1]), *(centre[1:-1] - centre[2:]), 0 * centre[-1]]
    errors = [
        in_sds(np.hypot(b, n), centre[-1][:, 2:]).max(initial=0)
        for b, n in zip(bias, noise, strict=True)
    ]
    totals = weights.sum(axis=1)
    evidence = 2 * _COVER * totals.std(ddof=1) / totals.mean()
    best = int(np.argmin(errors))
    return float(np.nan_to_num(max(errors[best], evidence), nan=np.inf)), _WIDTHS[best]


class _Growing:
    """The replicates' points so far."""

    def __init__(self, target: Target, proposal: Proposal, seed: int) -> None:
        self.target, self.proposal, self.seed = target, proposal, seed
        self.d, self.flows = len(target.logarithmic), len(proposal.flows)
        self.points = np.empty((REPLICATES, 0, self.d))
        self.log_weights = np.empty((REPLICATES, 0))
        self.most = max(4096, min(_MAX_POINTS, 2e7 / self.d, _MAX_SECONDS / target.cost))

    def can_reach(self, length: int) -> bool:
        return REPLICATES * length * self.flows <= self.most

    def first(self, length: int) -> tuple[Floats, Floats]:
        """Each replicate's points from the first `length` of the sequence."""
        have = self.points.shape[1] // self.flows
        if length > have:
            parts = [(have + s.start, have + s.stop) for s in chunks(length - have, _BLOCK)]
            points, log_weights = zip(
                *each(self._block, parts, self.target.cost < 1e-5), strict=True
            )
            self.points = np.concatenate([self.points, *points], axis=1)
            self.log_weights = np.concatenate([self.log_weights, *log_weights], axis=1)
        return self.points[:, : length * self.flows], self.log_weights[:, : length * self.flows]

    def _block(self, part: tuple[int, int]) -> tuple[Floats, Floats]:
        z = normal_points(self.d, self.seed, 0, *part, REPLICATES)
        _, points, log_weights, _ = self.proposal.weigh(self.target.evaluate, z)
        points = points.reshape(self.flows, REPLICATES, -1, self.d).transpose(1, 2, 0, 3)
        log_weights = log_weights.reshape(self.flows, REPLICATES, -1).transpose(1, 2, 0)
        return points.reshape(REPLICATES, -1, self.d), log_weights.reshape(REPLICATES, -1)

    def sample(self, tolerance: float, length: int) -> tuple[Sample, float]:
        while True:
            points, log_weights = self.first(length)
            error, width = _cloud_error(self.target, points, log_weights)
            if error <= tolerance or not self.can_reach(2 * length):
                return Sample(
                    self.target.evaluate, self.proposal, points, log_weights, width
                ), error
            length *= 4 if error > 2.5 * tolerance and self.can_reach(4 * length) else 2

    def nodes(self, tolerance: float) -> tuple[Nodes, float]:
        length = 256
        while True:
            points, log_weights = self.first(length)
            weights = normalised(log_weights)[0]
            alive = weights > 1e-14
            nodes = Nodes(points[alive], weights[alive])
            member = np.nonzero(alive)[0][:, None] == np.arange(REPLICATES)
            shares = member * nodes.weights[:, None]
            with np.errstate(all="ignore"):
                results = self.target.influence(nodes) @ (shares / shares.sum(axis=0))
                error = float(_COVER * results.std(axis=1, ddof=1).max(initial=0))
            if error <= tolerance or not self.can_reach(8 * length):
                return nodes, error if math.isfinite(error) else math.inf
            length *= 4 if error > 2.5 * tolerance else 2


def sample_from(
    target: Target, proposal: Proposal, tolerance: float, seed: int
) -> tuple[Sample, float]:
    return _Growing(target, proposal, seed).sample(tolerance, 1024)


def log_integral(sample: Sample) -> float:
    return normalised(sample.log_weights)[1] - math.log(
        sample.log_weights.size / len(sample.proposal.flows)
    )


def integrate_by_sampling(
    target: Target, modes: list[Mode], tolerance: float, spare: float, seed: int
) -> Integral:
    proposal, evaluations = _adapt(target, modes, seed)
    growing = _Growing(target, proposal, seed)
    nodes, node_error = growing.nodes(tolerance - spare)
    sample, error = growing.sample(tolerance, max(512, growing.points.shape[1] // growing.flows))
    ess = _ess(sample.cloud().weights) * growing.flows / sample.log_weights.size
    evaluations += growing.log_weights.size
    return Integral(
        "importance sampling",
        nodes,
        sample,
        log_integral(sample),
        error,
        node_error,
        evaluations,
        min(ess, 1),
    )
