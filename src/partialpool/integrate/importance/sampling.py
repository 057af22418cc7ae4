"""Three or more dimensions: adaptive importance sampling on scrambled Sobol points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from partialpool.integrate.importance.base_points import NORMAL_PER_WIDE, random_base, sobol_base
from partialpool.integrate.importance.proposal import Proposal, adapt, effective_size
from partialpool.integrate.importance.smoothing import WIDTHS, smooth_summaries
from partialpool.integrate.regression import Regression
from partialpool.integrate.target import (
    CHECKED,
    Function,
    Integral,
    Nodes,
    Target,
    finite,
    in_sds,
    mean_and_sd,
)
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, normalised
from partialpool.numerics.work import each

REPLICATES = 8
_COVER = 2.3 / math.sqrt(REPLICATES)  # from the SD between replicates to a bound on the error
_NODE_COVER = 0.65 * _COVER  # the largest of hundreds of noisy estimates is already high
_MAX_POINTS, _MAX_NUMBERS = 1 << 21, 6e7
_GROWTH = 1.8  # the points grow as this power of the factor by which the error falls
_SHORT = (32, 128, 256, 512)
_BLOCK = 1024  # points of each replicate that are generated and evaluated together


@dataclass(frozen=True)
class Sample:
    """Weighted points, (REPLICATES, n, ...), and the means to draw more."""

    log_density: Function
    proposal: Proposal
    points: Floats
    log_weights: Floats
    width: float

    @property
    def log_value(self) -> float:
        return float(normalised(self.log_weights)[1]) - math.log(
            self.log_weights.size / len(self.proposal.flows)
        )

    def cloud(self) -> Nodes:
        weights = normalised(self.log_weights.ravel())[0]
        return Nodes(self.points.reshape(len(weights), -1)[weights > 0], weights[weights > 0])

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        cloud = self.cloud()
        return np.asarray(
            smooth_summaries(function(cloud.points), cloud.weights, probabilities, [self.width])[0]
        )

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """By rejection, under a ceiling that leaves out at most 0.1% of the mass."""
        weights = np.sort(np.exp(self.log_weights.ravel() - self.log_weights.max()))[::-1]
        excess = np.cumsum(weights) - weights * np.arange(1, len(weights) + 1)
        ceiling = weights[np.searchsorted(excess, 1e-3 * weights.sum()) - 1]
        rate = np.minimum(weights / ceiling, 1).mean()
        found: list[Floats] = []
        while (missing := count - sum(map(len, found))) > 0:
            base = random_base(
                self.points.shape[2], min(int(1.1 * missing / rate) + 8, 1 << 16), rng
            )
            _, points, log_weights, _ = self.proposal.weigh(self.log_density, base)
            chance = np.exp(np.minimum(log_weights - self.log_weights.max(), 50)) / ceiling
            found.append(rng.permutation(points[rng.random(len(points)) < chance]))
        return np.concatenate(found)[:count]


def _cloud_error(target: Target, values: Floats, log_weights: Floats) -> tuple[float, float]:
    """The error of the reported quantities, and the smoothing that makes it least."""
    weights = np.exp(log_weights - log_weights.max())
    if not weights.sum(axis=1).all():
        return math.inf, WIDTHS[-1]

    def replicate(r: int) -> Floats:
        alive = weights[r] > 0
        return smooth_summaries(
            values[:, r].compress(alive, axis=1), weights[r, alive], list(CHECKED), WIDTHS
        )

    with np.errstate(all="ignore"):
        results = np.array(each(replicate, range(REPLICATES), threads=weights.size > 100_000))
        results[..., :2] = np.where(target.moments[:, None] > [0, 1], results[..., :2], 0)
        centre, noise = results.mean(axis=0), _COVER * results.std(axis=0, ddof=1)
        # The smoothing's bias grows as the fourth power of its width.
        bias = np.abs([*1.25 * (centre[:-1] - centre[1:]), 0 * centre[-1]])
        # Not so across a gap between modes, where it shows plainly against the least smoothing.
        shifts = results - results[:, -1:]
        bias = np.fmax(bias, np.abs(shifts.mean(axis=0)) - _COVER * shifts.std(axis=0, ddof=1))
    errors = [
        in_sds(b + n, centre[-1][:, 2:], target.floors).max(initial=0)
        for b, n in zip(bias, noise, strict=True)
    ]
    totals = weights.sum(axis=1)
    evidence = 2 * _COVER * totals.std(ddof=1) / totals.mean()
    best = int(np.argmin(errors))
    return float(np.nan_to_num(max(errors[best], evidence), nan=np.inf)), WIDTHS[best]


class Sampler:
    """The replicates' points so far. A length counts a replicate's normal points for one flow."""

    def __init__(self, target: Target, proposal: Proposal, seed: int) -> None:
        self.target, self.seed = target, seed
        self.d = target.dimension
        self.restart(proposal)

    def restart(self, proposal: Proposal) -> None:
        self.proposal, self.flows = proposal, len(proposal.flows)
        self.points = np.empty((REPLICATES, 0, self.d))
        self.log_weights = np.empty((REPLICATES, 0))
        self.length = 0

    def size(self, length: int) -> int:
        return self.flows * (length + length // NORMAL_PER_WIDE)

    def affords(self, length: int, cost: float) -> bool:
        target = self.target
        brief = target.noisy or (target.approximation and target.leeway.after_a_moment > 1)
        seconds = costs.SAMPLING / (8 if brief else 1)
        return REPLICATES * self.size(length) <= min(
            _MAX_POINTS, _MAX_NUMBERS / self.d, seconds / cost
        )

    def _work(self, length: int, cost: float, power: float) -> Callable[[float], float]:
        """The seconds that it takes to divide the error by some factor, if the points grow as that `power` of it."""
        return lambda factor: REPLICATES * self.size(length) * cost * max(factor, 0) ** power

    def first(self, length: int) -> tuple[Floats, Floats]:
        if length > self.length:
            # Short blocks at first, so that every shorter length that is used is a whole prefix.
            edges = sorted({self.length, length, *_SHORT, *range(_BLOCK, length, _BLOCK)})
            parts = [(a, b) for a, b in pairwise(edges) if self.length <= a and b <= length]
            threads = self.target.cost < costs.THREADED and length - self.length > 4 * _BLOCK
            points, log_weights = zip(*each(self._block, parts, threads), strict=True)
            self.points = np.concatenate([self.points, *points], axis=1)
            self.log_weights = np.concatenate([self.log_weights, *log_weights], axis=1)
            self.length = length
        return self.points[:, : self.size(length)], self.log_weights[:, : self.size(length)]

    def _block(self, part: tuple[int, int]) -> tuple[Floats, Floats]:
        base = sobol_base(self.d, self.seed, 0, *part, REPLICATES)
        _, points, log_weights, _ = self.proposal.weigh(self.target.evaluate, base)
        points = points.reshape(self.flows, REPLICATES, -1, self.d).transpose(1, 2, 0, 3)
        log_weights = log_weights.reshape(self.flows, REPLICATES, -1).transpose(1, 2, 0)
        return points.reshape(REPLICATES, -1, self.d), log_weights.reshape(REPLICATES, -1)

    def cloud(self, length: int = _SHORT[-1]) -> Nodes:
        """A first look, with no error."""
        points, log_weights = self.first(length)
        return Sample(self.target.evaluate, self.proposal, points, log_weights, 0).cloud()

    def sample(self, tolerance: float, length: int = _BLOCK) -> tuple[Sample, float]:
        expected, values = 0.0, np.empty((len(self.target.moments), REPLICATES, 0))
        refitted = False
        while True:
            points, log_weights = self.first(length)
            with np.errstate(all="ignore"):
                fresh = [
                    self.target.report(np.asfortranarray(p)) for p in points[:, values.shape[2] :]
                ]
            values = np.concatenate([values, np.stack(fresh, axis=1)], axis=2)
            error, width = _cloud_error(self.target, values, log_weights)
            error = max(error, expected)  # an estimate from eight replicates can be low by luck
            work, leeway = (
                self._work(length, self.target.cost + costs.POINT, _GROWTH),
                self.target.leeway,
            )
            settled = leeway.settles(error, tolerance, work)
            if settled or not self.affords(2 * length, self.target.cost):
                log_density = partial(finite, self.target.log_density)
                return Sample(log_density, self.proposal, points, log_weights, width), error
            short = error / (tolerance * leeway.factor(work(2)))
            if short > 2.5 and not refitted:  # a better proposal saves more than it costs
                better = adapt(self.target, self.proposal, self.seed + 1, 1, 8 * _BLOCK)[0]
                self.restart(better)
                values, refitted, length = values[..., :0], True, 2 * length
                continue
            longer = length * 2 ** math.ceil(math.log2(np.clip(short, 2, 4)))
            if length >= 4 * _BLOCK:
                longer = _BLOCK * math.ceil(length / _BLOCK * np.clip(short**_GROWTH, 1.25, 2.5))
            longer = longer if self.affords(longer, self.target.cost) else 2 * length
            length, expected = longer, min(error, 1) * length / longer

    def nodes(self, target: Target, cloud: Nodes, tolerance: float) -> tuple[Nodes, float]:
        """The first few points, reweighted to have the whole cloud's low moments.

        They are judged by the `target`, for which this sampler's own may stand in.
        """
        cost = target.cost
        centre, spread = np.split(mean_and_sd(cloud.points.T.copy(), cloud.weights), 2, axis=1)

        def bounded(points: Floats) -> Floats:
            return np.asarray(np.tanh((points.T.copy() - centre) / (2.5 * spread)))

        length = _SHORT[cost < costs.COSTLY]
        while True:
            points, log_weights = self.first(length)
            weights = normalised(log_weights)[0]
            alive = weights > 1e-14
            weights, z = weights[alive], bounded(points[alive])
            terms = 1 + int(min(effective_size(weights) / 12, 120 if length < _SHORT[-1] else 250))
            regression = Regression(z, weights, terms, floor=0)
            more = cloud if self.length <= 16 * length else self.cloud(16 * length)
            rule = regression.rule(bounded(more.points), more.weights)
            nodes = Nodes(points[alive], rule)
            member = np.nonzero(alive)[0] == np.arange(REPLICATES)[:, None]
            influence = target.influence(nodes)
            left = influence @ regression.on_residuals(member * rule).T
            with np.errstate(over="ignore"):  # a far tail's is infinite
                error = float(_NODE_COVER * REPLICATES * left.std(axis=1, ddof=1).max(initial=0))
            work = self._work(length, cost + 20 * costs.POINT, _GROWTH)
            settled = self.target.leeway.settles(error, tolerance, work)
            if settled or not self.affords(16 * length, cost):
                return nodes, error if math.isfinite(error) else math.inf
            length = next((n for n in _SHORT if n > length), 2 * length)


def integrate_by_sampling(
    target: Target, proposal: Proposal, tolerance: float, spare: float, seed: int
) -> Integral:
    growing = Sampler(target, proposal, seed)
    short = target.cost > costs.COSTLY or not len(target.moments)  # the evidence alone needs few
    sample, error = growing.sample(tolerance, _SHORT[1] if short else _BLOCK)
    cloud = sample.cloud()
    # The nodes inherit the error of the cloud's low moments, which is well below that of its tails.
    inherited = min(error, tolerance) / 3
    nodes, node_error = growing.nodes(
        target, cloud, math.sqrt((tolerance - spare) ** 2 - inherited**2)
    )
    node_error = math.hypot(node_error, error / 3)
    ess, size = effective_size(cloud.weights) / sample.log_weights.size, growing.log_weights.size
    return Integral(
        "importance sampling", nodes, sample, sample.log_value, error, node_error, size, ess
    )
