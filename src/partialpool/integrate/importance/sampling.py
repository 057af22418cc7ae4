"""Three or more dimensions: adaptive importance sampling on the points of a shifted lattice.

Each eighth of the points, a *replicate*, is a lattice too, and their spread gives the error. A *length* is the number
of normal base points that one replicate has for one flow. Its wide points come on top of those.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from partialpool.integrate.importance.base_points import NORMAL_PER_WIDE, lattice_base, random_base
from partialpool.integrate.importance.proposal import Proposal, adapt, effective_size
from partialpool.integrate.importance.smoothing import WIDTHS, smooth_summaries
from partialpool.integrate.regression import Regression
from partialpool.integrate.target import (
    CHECKED,
    INHERITED,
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
from partialpool.numerics.work import CHUNK, chunks, each

REPLICATES = 8
# From the SD between replicates to a bound on the error. The replicates fill each other's gaps, so
# their mean is better than that of independent ones, for which this would be 2.3.
_COVER = 1.7 / math.sqrt(REPLICATES)
_NODE_COVER = 0.75 * _COVER  # the largest of hundreds of noisy estimates is already high
_MAX_POINTS = 1 << 21
_MAX_NUMBERS = 6e7  # points times their dimension
_GROWTH = 1.8  # the points grow as this power of the factor by which the error falls
_FIRST_LENGTH = 512
_SHORT_LENGTH = 128  # the first, where points are costly or only the evidence is wanted
_NODE_LENGTH = 32  # the first, of the points that become nodes
_NODES_PER_TERM = 6  # of the polynomial that they integrate exactly
_TO_JUDGE_TAILS = 256  # points
_LONG_TAIL = 2.0  # the upper half of an interval over its lower half
_BLOCK = 1024  # points of each replicate that are generated and evaluated together
_REFIT = 2.5  # error over its aim, from which a better proposal saves more than it costs
_REFIT_SIZES = (8192, 16_384, 32_768)  # the points of each new fit. More than the last gain nothing
_EVEN = 0.5  # the effective share of the points, above which one new fit is enough


@dataclass(frozen=True)
class Sample:
    """Weighted points (n, d), and the means to draw more."""

    log_density: Function
    proposal: Proposal
    points: Floats
    log_weights: Floats
    width: float  # of the quantiles' smoothing

    @property
    def log_value(self) -> float:
        # The weights are against the sum of the flows' densities, so the count is one flow's.
        count = self.log_weights.size / len(self.proposal.flows)
        return float(normalised(self.log_weights)[1]) - math.log(count)

    def cloud(self) -> Nodes:
        weights = normalised(self.log_weights)[0]
        return Nodes(self.points, weights).with_weight()

    def summarise(self, function: Function, probabilities: Sequence[float]) -> Floats:
        cloud = self.cloud()
        return np.asarray(
            smooth_summaries(function(cloud.points), cloud.weights, probabilities, [self.width])[0]
        )

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """By rejection, under a ceiling that leaves out at most 0.1% of the mass."""
        top = self.log_weights.max()
        weights = np.sort(np.exp(self.log_weights - top))[::-1]
        # With each weight in turn as the ceiling, this much mass would lie above it.
        mass_above = np.cumsum(weights) - weights * np.arange(1, len(weights) + 1)
        ceiling = weights[np.searchsorted(mass_above, 1e-3 * weights.sum()) - 1]
        acceptance = np.minimum(weights / ceiling, 1).mean()
        accepted: list[Floats] = []
        while (missing := count - sum(map(len, accepted))) > 0:
            tries = min(int(1.1 * missing / acceptance) + 8, 1 << 16)
            base = random_base(self.points.shape[1], tries, rng)
            _, points, log_weights, _ = self.proposal.weigh(self.log_density, base)
            chance = np.exp(np.minimum(log_weights - top, 50)) / ceiling
            # The points come sorted by flow and by kind, and the last ones may be cut off.
            accepted.append(rng.permutation(points[rng.random(len(points)) < chance]))
        return np.concatenate(accepted)[:count]


def _cloud_error(target: Target, values: Floats, log_weights: Floats) -> tuple[float, float]:
    """The error of the reported quantities and the evidence, and the smoothing that makes it least.

    `values` are (r, n).
    """
    log_weights = log_weights.reshape(REPLICATES, -1)
    values = values.reshape(len(values), *log_weights.shape)
    weights = np.exp(log_weights - max(log_weights.max(), -1e300))
    totals = weights.sum(axis=1)
    if not totals.all():
        return math.inf, WIDTHS[-1]

    def summarise(replicate: int) -> Floats:
        alive = weights[replicate] > 0
        alive_values = values[:, replicate].compress(alive, axis=1)
        return smooth_summaries(alive_values, weights[replicate, alive], list(CHECKED), WIDTHS)

    with np.errstate(all="ignore"):
        # These are (REPLICATES, WIDTHS, r, 2 + P), and the last width smooths least.
        summaries = np.array(each(summarise, range(REPLICATES), threads=weights.size > 100_000))
        moment_exists = target.moments[:, None] > [0, 1]
        summaries[..., :2] = np.where(moment_exists, summaries[..., :2], 0)
        mean = summaries.mean(axis=0)
        noise = _COVER * summaries.std(axis=0, ddof=1)
        # The smoothing's bias grows as the fourth power of its width, so most of it shows as the
        # change from the next narrower one.
        bias = np.abs([*1.25 * (mean[:-1] - mean[1:]), 0 * mean[-1]])
        # Not so across a gap between modes, where it shows plainly against the least smoothing.
        shifts = summaries - summaries[:, -1:]
        bias = np.fmax(bias, np.abs(shifts.mean(axis=0)) - _COVER * shifts.std(axis=0, ddof=1))
    quantiles = mean[-1][:, 2:]
    errors = [in_sds(error, quantiles, target.floors).max(initial=0) for error in bias + noise]
    evidence_error = 2 * _COVER * totals.std(ddof=1) / totals.mean()
    best = int(np.argmin(errors))
    return float(np.nan_to_num(max(errors[best], evidence_error), nan=np.inf)), WIDTHS[best]


def _effective_share(log_weights: Floats) -> float:
    return effective_size(normalised(log_weights)[0]) / log_weights.size


def _matched_quantities(target: Target, cloud: Nodes) -> tuple[Function, int]:
    """What few nodes must integrate as the cloud does, and how many of the last rows are guides.

    The coordinates are bounded, so that no point is far out. But a value's variance may grow with
    that of few groups, so the square of each quantity with a long tail is matched too.
    """
    centre, spread = np.split(mean_and_sd(cloud.points.T.copy(), cloud.weights), 2, axis=1)
    some = cloud.points[cloud.spaced(_TO_JUDGE_TAILS)]
    with np.errstate(all="ignore"):
        values = target.report(some)
        low, middle, high = np.quantile(values, [0.025, 0.5, 0.975], axis=1)
    has_long_tail = (target.moments == 2) & (high - middle > _LONG_TAIL * (middle - low))

    def matched(points: Floats) -> Floats:
        bounded = np.tanh((points.T.copy() - centre) / (2.5 * spread))
        if not has_long_tail.any():
            return np.asarray(bounded)
        scores = (target.report(points) - middle[:, None])[has_long_tail]
        return np.vstack([bounded, np.square(scores / (high - low)[has_long_tail, None])])

    return matched, int(has_long_tail.sum())


class Sampler:
    """The replicates' points so far, to which it adds as longer lengths are asked for."""

    def __init__(self, target: Target, proposal: Proposal, seed: int) -> None:
        self.target = target
        self.seed = seed
        self.d = target.dimension
        self._restart(proposal)

    def _restart(self, proposal: Proposal) -> None:
        self.proposal = proposal
        self.flows = len(proposal.flows)
        self.points = np.empty((0, self.d))
        self.log_weights = np.empty(0)
        self.length = 0

    def _size(self, length: int) -> int:
        """The number of points in all."""
        return REPLICATES * self.flows * (length + length // NORMAL_PER_WIDE)

    def _affords(self, length: int, cost: float) -> bool:
        target = self.target
        brief = target.noisy or (target.approximation and target.leeway.after_a_moment > 1)
        seconds = costs.SAMPLING / 8 if brief else costs.SAMPLING
        most_points = min(_MAX_POINTS, _MAX_NUMBERS / self.d, seconds / cost)
        return self._size(length) <= most_points

    def _seconds(self, length: int, cost: float) -> Callable[[float], float]:
        """The time that it takes to divide the error at this length by some factor."""
        return lambda factor: self._size(length) * cost * max(factor, 0) ** _GROWTH

    def _up_to(self, length: int) -> tuple[Floats, Floats]:
        """The first points (n, d), and their log weights."""
        if length > self.length:
            spans = list(pairwise([*range(self.length, length, _BLOCK), length]))
            threads = self.target.cost < costs.THREADED and length - self.length > 4 * _BLOCK
            points, log_weights = zip(*each(self._block, spans, threads=threads), strict=True)
            self.points = np.concatenate([self.points, *points])
            self.log_weights = np.concatenate([self.log_weights, *log_weights])
            self.length = length
        size = self._size(length)
        return self.points[:size], self.log_weights[:size]

    def _block(self, span: tuple[int, int]) -> tuple[Floats, Floats]:
        """The flows take turns, so that any shorter length has the first points."""
        start, stop = span
        base = lattice_base(self.d, self.seed, 0, REPLICATES * start, REPLICATES * stop)
        _, points, log_weights, _ = self.proposal.weigh(self.target.evaluate, base)
        points = points.reshape(self.flows, -1, self.d).swapaxes(0, 1)
        return points.reshape(-1, self.d), log_weights.reshape(self.flows, -1).T.ravel()

    def cloud(self, length: int) -> Nodes:
        """The weighted points up to this length, without an estimate of their error."""
        points, log_weights = self._up_to(length)
        return Sample(self.target.evaluate, self.proposal, points, log_weights, width=0).cloud()

    def _next_length(self, length: int, shortfall: float) -> int:
        """Where the error is `shortfall` times its aim. Twice the length must be affordable."""
        if length < 4 * _BLOCK:
            longer = length * 2 ** math.ceil(math.log2(np.clip(shortfall, 2, 4)))
        else:
            longer = _BLOCK * math.ceil(length / _BLOCK * np.clip(shortfall**_GROWTH, 1.25, 2.5))
        return int(longer) if self._affords(longer, self.target.cost) else 2 * length

    def sample(self, tolerance: float, length: int = _FIRST_LENGTH) -> tuple[Sample, float]:
        """Grows from `length` until the error, which it also gives, is small enough or too costly."""
        target = self.target
        values = np.empty((len(target.moments), 0))  # of the reported quantities
        least_error = 0.0
        refits = 0
        while True:
            points, log_weights = self._up_to(length)
            with np.errstate(all="ignore"):
                fresh = points[values.shape[1] :]
                parts = (np.asfortranarray(fresh[part]) for part in chunks(len(fresh), CHUNK))
                values = np.hstack([values, *map(target.report, parts)])
            error, width = _cloud_error(target, values, log_weights)
            error = max(error, least_error)
            seconds = self._seconds(length, target.cost + costs.POINT)
            settled = target.leeway.settles(error, tolerance, seconds)
            hopeless = math.isinf(error) and refits == len(_REFIT_SIZES)
            if settled or hopeless or not self._affords(2 * length, target.cost):
                log_density = partial(finite, target.log_density)
                return Sample(log_density, self.proposal, points, log_weights, width), error
            shortfall = error / target.leeway.aim(error, tolerance, seconds)
            may_gain = not refits or _effective_share(log_weights) < _EVEN
            if shortfall > _REFIT and may_gain and refits < len(_REFIT_SIZES):
                size = _REFIT_SIZES[refits]
                refits += 1
                self._restart(
                    adapt(target, self.proposal, self.seed + refits, rounds=1, size=size)[0]
                )
                values = values[..., :0]
                length *= 2
                continue
            longer = self._next_length(length, shortfall)
            # An estimate from eight replicates can be low by luck, so the next one is not believed
            # to fall faster than the points grow.
            least_error = min(error, 1) * length / longer
            length = longer

    def nodes(self, target: Target, cloud: Nodes, tolerance: float) -> tuple[Nodes, float]:
        """The first few points, reweighted to have the whole cloud's low moments; and their error.

        They are judged by the `target`, for which this sampler's own may stand in.
        """
        matched, guides = _matched_quantities(target, cloud)
        length = _NODE_LENGTH
        while True:
            points, log_weights = self._up_to(length)
            weights = normalised(log_weights)[0]
            alive = weights > 1e-14
            weights = weights[alive]
            most_terms = 120 if length < _FIRST_LENGTH else 250
            terms = 1 + int(min(effective_size(weights) / _NODES_PER_TERM, most_terms))
            regression = Regression(matched(points[alive]), weights, terms, floor=0, guides=guides)
            reference = cloud if self.length <= 16 * length else self.cloud(16 * length)
            node_weights = regression.rule(matched(reference.points), reference.weights)
            nodes = Nodes(points[alive], node_weights)

            # The polynomial part of an integrand is integrated as the reference does it. So the
            # error comes from its residuals, and shows in how their sums differ between replicates.
            replicates = np.flatnonzero(alive) * REPLICATES // len(alive)
            in_replicate = replicates == np.arange(REPLICATES)[:, None]
            influence = target.influence(nodes)
            sums = influence @ regression.on_residuals(in_replicate * node_weights).T
            with np.errstate(over="ignore"):  # a far tail's is infinite
                error = float(_NODE_COVER * REPLICATES * sums.std(axis=1, ddof=1).max(initial=0))
            seconds = self._seconds(length, target.cost + 20 * costs.POINT)
            settled = self.target.leeway.settles(error, tolerance, seconds)
            if settled or not self._affords(16 * length, target.cost):
                return nodes, error if math.isfinite(error) else math.inf
            length = self._next_length(
                length, error / self.target.leeway.aim(error, tolerance, seconds)
            )


def integrate_by_sampling(
    target: Target, proposal: Proposal, tolerance: float, spare: float, seed: int
) -> Integral:
    sampler = Sampler(target, proposal, seed)
    evidence_only = not len(target.moments)
    start_short = target.cost > costs.COSTLY or evidence_only
    sample, error = sampler.sample(tolerance, _SHORT_LENGTH if start_short else _FIRST_LENGTH)
    cloud = sample.cloud()
    inherited = INHERITED * min(error, tolerance)
    node_tolerance = math.sqrt((tolerance - spare) ** 2 - inherited**2)
    nodes, node_error = sampler.nodes(target, cloud, node_tolerance)
    return Integral(
        "importance sampling",
        nodes,
        density=sample,
        log_value=sample.log_value,
        error=error,
        node_error=math.hypot(node_error, INHERITED * error),
        evaluations=sampler.log_weights.size,
        ess=_effective_share(sample.log_weights),
    )
