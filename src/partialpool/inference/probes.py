"""A few groups, the probes, stand in for all when the nodes are judged and thinned.

Each probe's mean, SD, shrinkage and quantiles are integrals over the nodes. Their integrands are
scaled by a rough posterior of the probe, so that an integral's error is in posterior SDs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.base import Answer, Collapsed
from partialpool.inference import mixture
from partialpool.integrate.target import CHECKED, NORMAL_WIDTH, Nodes
from partialpool.integrate.thin import thin
from partialpool.model.values import Ask
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.numerics.distributions import Exact
from partialpool.numerics.work import chunks, each, one_blas_thread

MARGIN = 0.2  # a moment nearer to its bound than this is finite only in name

_SPACED = 8  # ordinary probes, beside the extreme ones
_CANDIDATES = 2_000  # values among which the most sensitive are sought
_SENSITIVE = np.array([0, 1, 2, 3, 4, 5, 7, 9, 12, 16, 22, 30])  # the ranks of those that are taken
_ROUGH_NODES = 24  # from which the rough posteriors come, where the nodes are many
_MOST_AT_ONCE = 2048  # nodes in one batch, unless each batch repeats the work on all the data

# The normal scores of the quantiles that are checked, and how far each differs between probes.
_SCORES = np.array([-2.0, -1.45, 0.0, 1.45, 2.0])
_JITTER = np.array([-0.2, -0.25, 1.0, 0.25, 0.2])
_INTEGRANDS = 3 + len(_SCORES)  # of one probe: its mean, SD, shrinkage and quantiles
_TAIL_SCORES = 0.315  # between the normal's 95% and 97.5% points: 1.96 less 1.645
_LONG_TAIL = 6.5  # a tail's SD over the interval's, beyond which the mean and SD are not checked
_SHARP_SHARE = 0.03  # of the posterior's variance, below which a conditional is a step in the CDF
_LARGEST_INTEGRAND = 30  # of a mean or SD, where a far node's tail must not decide

# Sizes of a table, in nodes times values.
_WORTH_THINNING = 1e5  # a smaller one keeps all its nodes
_AFFORDABLE = 1e8  # a smaller one keeps them if thinning misses the tolerance
_CHEAP = 1e4  # so much may be spent on a margin for the groups that are no probes
_SHARP_FROM = 400  # values; with fewer, a harder look costs more than the table


def pick(total: int, traits: Sequence[Floats]) -> tuple[Ints, Bools]:
    """Probes among `total` values, and which of them to hold out when thinning.

    They are the lowest and highest in each trait, and some that are evenly spaced.
    """
    extreme = {int(find(trait)) for trait in traits for find in (np.argmin, np.argmax)}
    ordinary = np.linspace(0, total - 0.01, _SPACED).astype(np.int64).tolist()
    extreme -= set(ordinary[::2])
    held_out = [False] * len(extreme) + [i % 2 == 1 for i in range(len(ordinary))]
    return np.array([*sorted(extreme), *ordinary]), np.array(held_out)


def unpicked(total: int, picked: Ints) -> Ints:
    """Evenly spaced values that are no probes yet, as candidates."""
    return np.setdiff1d(np.arange(0, total, total // _CANDIDATES + 1), picked)


def moment_bounds(
    engine: Collapsed, theta: Callable[[Floats], Floats], point: Floats, asks: Sequence[Ask]
) -> list[Floats]:
    """For each value, the order below which its moments exist: a scale's, if it grows with it."""
    bounds = [np.full(len(ask.linear), np.inf) for ask in asks]
    for tail in engine.tails:
        if not tail.axes or tail.bound >= 2 + MARGIN:
            continue
        # Two points far out in the tail, whose log scales differ by 1. A variance that grows
        # with the scale is e^2 times as large at the second.
        far = np.tile(point, (2, 1))
        far[:, list(tail.axes)] += np.array([[7], [8]])
        for bound, answer in zip(bounds, engine.roughly_given(theta(far))(asks), strict=True):
            near, farther = np.broadcast_to(answer.conditional.moments()[1], (2, len(bound)))
            grows = farther > 3 * near
            bound[grows] = np.minimum(bound[grows], tail.bound)
    return bounds


def existing(bounds: Floats) -> Floats:
    """How many of the first two moments exist."""
    return np.asarray((bounds >= 1 + MARGIN).astype(float) + (bounds >= 2 + MARGIN))


def bounds_of(answer: Answer, weights: Floats) -> Floats:
    """The orders below which its moments exist: as foreseen, or as its mixture's tail shows."""
    seen = mixture.tail_bounds(answer.conditional, weights) if answer.wild else np.inf
    return np.asarray(np.minimum(answer.bounds, seen))


def unit_of(width: Floats, stretch: Floats, size: Floats) -> tuple[Floats, Bools]:
    """The unit of errors; and whether the value is tame: no far tail decides its mean and SD.

    `width` is the SD that the interval implies, and `stretch` the one that its longer tail does.
    They differ for a proportion or rate that is known only to within a large factor.
    The value's `size` keeps the unit above its rounding error.
    """
    unit = np.maximum(np.maximum(width, stretch / 4), 1e-12 * np.abs(size))
    return unit, stretch <= _LONG_TAIL * width


@dataclass(frozen=True)
class _Reference:
    """Rough posteriors of one ask's values, which turn integrands into units of SDs."""

    x: Floats  # (P, M) quantiles on the working scale
    per_probability: Floats  # (P, M) how far each moves, in SDs, for a change in the CDF
    mean: Floats  # (M,), as are the rest
    sd: Floats
    unit: Floats  # of errors
    tame: Bools  # whether the mean and SD are checked

    @classmethod
    def of(cls, answer: Answer, weights: Floats, *, by_tails: bool) -> "_Reference":
        """With `by_tails`, each quantile is judged by the SD that its own tail implies."""
        conditional = answer.conditional
        mean, sd = mixture.mean_and_sd(conditional, weights)
        # Each probe has its own scores, so that between them all levels are checked.
        scores = _SCORES[:, None] + _JITTER[:, None] * np.sin(2.4 * np.arange(len(mean)))
        if isinstance(conditional, Exact):  # its quantiles come from the density, not the nodes
            return cls(0 * scores, 0 * scores, mean, sd, unit=sd, tame=sd >= 0)
        x = mixture.quantiles(conditional, weights, scores, tolerance=1.0)
        values = conditional.link.value(x)
        # The slope of the value in its score is the SD that is implied near each quantile.
        upper = [1, 2, 3, 4, 4]
        lower = [0, 0, 1, 2, 3]
        stretch = (values[upper] - values[lower]) / (scores[upper] - scores[lower])
        width = (values[3] - values[1]) / (scores[3] - scores[1])
        unit, tame = unit_of(width, stretch.max(axis=0), mean)
        tame &= bounds_of(answer, weights) > (2 if answer.wild else -1)
        # A quantile moves by the change in the CDF over the density there.
        per_probability = stretch * np.sqrt(2 * np.pi) * np.exp(scores**2 / 2) / unit
        if by_tails:
            per_probability /= np.maximum(stretch / unit, 1)
            tame &= stretch.max(axis=0) < 2 * width
        return cls(x, per_probability, mean, sd, unit, tame)

    def is_sharp(self, answer: Answer) -> Bools:
        """(K,): whether any conditional at a node is far narrower than its posterior."""
        narrow = answer.conditional.moments()[1] < _SHARP_SHARE * self.unit**2
        return np.asarray((narrow & self.per_probability.any(axis=0)).any(axis=1))

    def integrands(self, answer: Answer, moments: Floats, nodes: int) -> Floats:
        """(_INTEGRANDS, K, M). Each value has so many `moments`, of the first two."""
        mean, variance = answer.conditional.moments()
        shift = mean - self.mean
        probes = len(self.mean)
        columns = np.tile(np.arange(probes), len(self.x))
        cdfs = answer.conditional.distribution(self.x.ravel(), columns)[0]
        cdfs = cdfs.reshape(len(cdfs), -1, probes).swapaxes(0, 1)
        unit = np.maximum(self.unit, self.sd / 3)
        checked_moments = np.where(self.tame, moments, 0)

        rows = np.zeros((_INTEGRANDS, nodes, probes))
        rows[0] = np.where(checked_moments > 0, shift / unit, 0)
        # An SD changes by the change in the variance over twice the SD.
        square = variance + shift * shift
        rows[1] = np.where(checked_moments > 1, square / (2 * self.sd * unit), 0)
        if answer.shrinkage is not None:
            rows[2] = answer.shrinkage
        rows[3:] = cdfs * self.per_probability[:, None]
        return np.where(np.isfinite(rows) & (self.unit > 0), rows, 0)


def _widener(rough: list[Answer], weights: Floats) -> Callable[[list[Answer]], list[Answer]]:
    """A function that widens the conditionals which are sharp in these answers.

    A table does not mix those over the nodes (see `sharp`), so their steps are no error.
    """
    if not any(answer.moved for answer in rough):
        return list
    from partialpool.inference.sharp import widened, widening  # compiled, so only when needed

    factors = {i: widening(answer, weights) for i, answer in enumerate(rough) if answer.moved}
    return lambda answers: [widened(a, factors[i]) if a.moved else a for i, a in enumerate(answers)]


def misses(found: Floats, expected: Floats, moments: Floats | int = 2) -> Floats:
    """In SDs, between two sets (7, M) of means, SDs and CHECKED quantiles."""
    with np.errstate(all="ignore"):
        mean, sd, lowest, low, _, high, highest = expected
        stretch = np.maximum(low - lowest, highest - high) / _TAIL_SCORES
        unit, tame = unit_of((high - low) / NORMAL_WIDTH, stretch, mean)
        errors = np.abs(found - expected) / unit
        checked = np.where(tame, moments, 0) > np.array([[0], [1]])
        errors[:2] = np.where(checked, errors[:2] * unit / np.fmax(unit, sd / 3), 0)
    return np.nan_to_num(errors)


def _repeated(ask: Ask, repeats: int) -> Ask:
    """Each copy of a probe is checked at other quantiles."""
    return replace(ask, linear=ask.linear.take(np.arange(len(ask.linear)).repeat(repeats)))


class Probes:
    """`asks` are for the probes, and `held_out` says which of those only check a thinning.

    `candidates` has an ask for each of the first `asks`: values that may join it, once there are nodes.
    """

    def __init__(
        self,
        engine: Collapsed,
        theta: Callable[[Floats], Floats],
        asks: list[Ask],
        held_out: list[Bools],
        candidates: list[Ask],
    ) -> None:
        self.engine = engine
        self.theta = theta
        self.asks = asks
        self.held_out = held_out
        self.candidates = candidates
        self.given = engine.roughly_given
        self.sharp_mass = 0.0  # the weight of the latest nodes at which some conditional is sharp
        self.last: tuple[Nodes, Floats] | None = None  # the latest nodes, and their influence

    @classmethod
    def of_tables(cls, engine: Collapsed) -> "Probes":
        """The same groups for all of a factor's values, and every coefficient."""
        asks = []
        held_out = []
        candidates = []
        for _, same_factor in groupby(engine.group_values, lambda value: value.factor):
            values = list(same_factor)
            traits = [trait for value in values[:2] for trait in engine.model.traits(value)]
            groups, held = pick(engine.groups(values[0]), traits)
            others = unpicked(engine.groups(values[0]), groups)
            asks += [engine.model.ask(value, groups) for value in values]
            candidates += [engine.model.ask(value, others) for value in values]
            held_out += [held] * len(values)
        if engine.integrated:
            asks.append(engine.model.ask_coefficients())
            held_out.append(np.zeros(len(engine.integrated), dtype=bool))
        return cls(engine, engine.space.values, asks, held_out, candidates)

    def _add_sensitive(self, nodes: Nodes) -> None:
        """Once only. The values that depend most on the hyperparameters are those that few nodes get wrong."""
        candidates = {i: ask for i, ask in enumerate(self.candidates) if len(ask.linear)}
        self.candidates = []
        if not candidates:
            return
        points = nodes.points[nodes.spaced(6 if self.engine.effort.node_values else 16)]
        answers = self.given(self.theta(points))(list(candidates.values()))
        for (i, ask), answer in zip(candidates.items(), answers, strict=True):
            mean, variance = np.broadcast_arrays(*answer.conditional.cumulants()[:2])
            between_nodes = mean.var(axis=0) + 4 * np.sqrt(variance).var(axis=0)
            order = np.argsort(-np.nan_to_num(between_nodes / (variance.mean(axis=0) + 1e-300)))
            chosen = order[_SENSITIVE[: np.searchsorted(_SENSITIVE, len(order))]]
            both = Linear.concatenate([self.asks[i].linear, ask.linear.take(chosen)])
            self.asks[i] = replace(ask, linear=both)
            self.held_out[i] = np.append(self.held_out[i], np.arange(len(chosen)) % 2 == 1)

    def influence(self, nodes: Nodes) -> Floats:
        """(F, K): integrands whose errors are those of means, SDs, shrinkage and quantiles."""
        if self.last is None or self.last[0].points is not nodes.points:
            with np.errstate(all="ignore"):
                self._add_sensitive(nodes)
            rows = self._influence(nodes, self.asks) if self.asks else np.zeros((0, len(nodes)))
            self.last = nodes, rows
        return self.last[1]

    def _influence(self, nodes: Nodes, asks: list[Ask]) -> Floats:
        """It also sets `sharp_mass`."""
        engine = self.engine
        theta = self.theta(nodes.points)
        bounds = moment_bounds(engine, self.theta, nodes.points[nodes.weights.argmax()], asks)
        # Few nodes are one batch, whose answers serve for the rough posteriors as well.
        are_few = len(nodes) <= np.clip(engine.effort.batch, _ROUGH_NODES, 6 * _ROUGH_NODES)
        if are_few:
            rough_theta = theta
            weights = nodes.weights
        else:
            rough_theta = theta[nodes.spaced(_ROUGH_NODES)]
            weights = np.full(_ROUGH_NODES, 1 / _ROUGH_NODES)
        with np.errstate(all="ignore"):
            rough = self.given(rough_theta)(asks)
            widen = _widener(rough, weights)
            rough = widen(rough)
            by_tails = engine.effort.points > 0
            references = [_Reference.of(answer, weights, by_tails=by_tails) for answer in rough]
        sharp = np.zeros(len(nodes), dtype=bool)

        def of_batch(batch: slice) -> Floats:
            answers = rough if are_few else widen(self.given(theta[batch])(asks))
            count = batch.stop - batch.start
            by_ask = []
            for reference, answer, bound in zip(references, answers, bounds, strict=True):
                sharp[batch] |= reference.is_sharp(answer)
                moments = existing(np.minimum(bound, answer.bounds))
                rows = reference.integrands(answer, moments, count)
                if engine.noisy or answer.wild:
                    rows[:2] = rows[:2].clip(-_LARGEST_INTEGRAND, _LARGEST_INTEGRAND)
                by_ask.append(rows.swapaxes(1, 2).reshape(-1, count))
            return np.vstack(by_ask)

        with np.errstate(all="ignore"):
            if are_few:
                influence = of_batch(slice(0, len(nodes)))
            else:
                influence = np.hstack(self._in_batches(of_batch, len(nodes)))
        self.sharp_mass = float(np.abs(nodes.weights[sharp]).sum())
        return influence

    def _in_batches(self, task: Callable[[slice], Floats], nodes: int) -> list[Floats]:
        effort = self.engine.effort
        size = effort.batch if effort.solves_each_ask else min(effort.batch, _MOST_AT_ONCE)
        batches = chunks(nodes, size)
        suits_threads = effort.node < costs.THREADED or effort.inner_nodes > 1
        return each(task, batches, threads=suits_threads and len(batches) > 3)

    def differences(self, other: Collapsed, points: Floats) -> list[float]:
        """For each ask, the most that another rule for the model moves it at these points, in SDs."""
        theta = self.theta(points)
        weights = np.full(len(points), 1 / len(points))
        by_engine = [engine.given(theta)(self.asks) for engine in (self.engine, other)]
        worst = []
        for pair in zip(*by_engine, strict=True):
            ours, theirs = (
                mixture.summarise(answer.conditional, weights, list(CHECKED), tolerance=1e-4)
                for answer in pair
            )
            bounds = np.minimum(*(bounds_of(answer, weights) for answer in pair))
            moments = existing(bounds + np.zeros(ours.shape[1]))
            worst.append(float(misses(ours, theirs, moments).max()))
        return worst

    def _is_worth_thinning(self, nodes: Nodes, values: int, work: int) -> bool:
        effort = self.engine.effort
        # An inner rule's tails are the hardest to thin, and a small table costs no more than probes.
        if effort.inner_nodes > 1 and values <= 2 * sum(len(ask.linear) for ask in self.asks):
            return False
        # Few groups with a nonlinear mean depend so much on the nodes that few nodes won't do.
        if effort.points > 0:
            seconds = work * effort.node / len(self.engine.data.factors[0])
            if seconds < 6 * costs.DRAWS:
                return False
        return len(nodes) != 1 and work >= _WORTH_THINNING / (10 if effort.costly_values else 1)

    def thinned(self, nodes: Nodes, values: int, tolerance: float) -> tuple[Nodes, float]:
        """Few nodes for a table of so many `values`, and the error that this adds."""
        work = len(nodes) * values * self.engine.effort.inner_nodes
        if not self._is_worth_thinning(nodes, values, work):
            return nodes, 0.0
        rows = self.influence(nodes)
        by_ask = (np.tile(held, _INTEGRANDS) for held in self.held_out)
        is_held_out = np.concatenate([np.zeros(0, bool), *by_ask])
        held_out = rows[is_held_out]
        # Few nodes with sharp conditionals make a CDF with steps, so more quantiles are checked.
        if self.sharp_mass > tolerance / 10:
            if values < _SHARP_FROM:
                return nodes, 0.0
            asks = [_repeated(ask, 4) for ask in self.asks]
            held_out = np.vstack([held_out, self._influence(nodes, asks)])
        with one_blas_thread(wanted=True):
            few, error = thin(nodes, rows[~is_held_out], held_out, tolerance, _CHEAP / values)
        if error > tolerance and work < _AFFORDABLE:
            return nodes, 0.0
        return few, error
