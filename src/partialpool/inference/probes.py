"""A few groups stand in for all when the nodes are judged and thinned."""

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

_SPACED = 8  # ordinary probes, beside the extreme ones
_ROUGH_NODES = 24
_CANDIDATES = 2_000  # values among which the most sensitive are sought
_SENSITIVE = np.array([0, 1, 2, 3, 4, 5, 7, 9, 12, 16, 22, 30])  # their places, from the top
_WORTH_THINNING, _AFFORDABLE = 1e5, 1e8  # nodes times values
_CHEAP = 1e4  # likewise
_SHARP_FROM = 400  # values; with fewer, a harder look costs more than the table
_SCORES = np.array([-2.0, -1.45, 0.0, 1.45, 2.0])
_JITTER = np.array([-0.2, -0.25, 1.0, 0.25, 0.2])


def pick(total: int, traits: Sequence[Floats]) -> tuple[Ints, Bools]:
    """Probes among `total` values, and which of them to hold out when thinning."""
    extreme = {int(find(trait)) for trait in traits for find in (np.argmin, np.argmax)}
    ordinary = np.linspace(0, total - 0.01, _SPACED).astype(np.int64).tolist()
    extreme -= set(ordinary[::2])
    held_out = [False] * len(extreme) + [i % 2 == 1 for i in range(len(ordinary))]
    return np.array([*sorted(extreme), *ordinary]), np.array(held_out)


def unpicked(total: int, picked: Ints) -> Ints:
    return np.setdiff1d(np.arange(0, total, total // _CANDIDATES + 1), picked)


def moment_bounds(
    engine: Collapsed, theta: Callable[[Floats], Floats], point: Floats, asks: Sequence[Ask]
) -> list[Floats]:
    """For each value, the order below which its moments exist: a scale's, if it grows with it."""
    bounds = [np.full(len(ask.linear), np.inf) for ask in asks]
    for tail in engine.tails:
        if not tail.axes or tail.bound >= 2 + MARGIN:
            continue
        far = np.tile(point, (2, 1))
        far[:, list(tail.axes)] += np.array([[7], [8]])
        for bound, answer in zip(bounds, engine.roughly_given(theta(far))(asks), strict=True):
            near, farther = np.broadcast_to(answer.conditional.moments()[1], (2, len(bound)))
            bound[farther > 3 * near] = np.minimum(bound[farther > 3 * near], tail.bound)
    return bounds


MARGIN = 0.2  # a moment nearer to its bound than this is finite only in name


def existing(bounds: Floats) -> Floats:
    """How many of the first two moments exist."""
    return np.asarray((bounds >= 1 + MARGIN).astype(float) + (bounds >= 2 + MARGIN))


def bounds_of(answer: Answer, weights: Floats) -> Floats:
    """The orders below which its moments exist."""
    seen = mixture.tail_bounds(answer.conditional, weights) if answer.wild else np.inf
    return np.asarray(np.minimum(answer.bounds, seen))


def unit_of(width: Floats, stretch: Floats, size: Floats) -> tuple[Floats, Bools]:
    """The unit of errors; and whether the mean and SD are more than the work of a far tail.

    `width` is the SD that the interval implies, and `stretch` the one that its longer tail does.
    They differ for a proportion or rate that is known only to within a factor of many.
    """
    unit = np.maximum(np.maximum(width, stretch / 4), 1e-12 * np.abs(size))
    return unit, stretch <= 6.5 * width


@dataclass(frozen=True)
class _Reference:
    """Rough posteriors of one ask's values, which turn integrands into units of SDs."""

    x: Floats  # (P, M) quantiles on the working scale
    per_probability: Floats  # (P, M) how far each moves, in SDs, for a change in the CDF
    mean: Floats
    sd: Floats
    unit: Floats
    tame: Bools

    @classmethod
    def of(cls, answer: Answer, weights: Floats, by_tails: bool) -> "_Reference":
        """`by_tails`, each quantile is judged by the SD that its own tail implies."""
        conditional = answer.conditional
        mean, sd = mixture.mean_and_sd(conditional, weights)
        # Each probe has its own scores, so that between them all levels are checked.
        scores = _SCORES[:, None] + _JITTER[:, None] * np.sin(2.4 * np.arange(len(mean)))
        if isinstance(conditional, Exact):  # its quantiles come from the density, not the nodes
            return cls(0 * scores, 0 * scores, mean, sd, sd, sd >= 0)
        x = mixture.quantiles(conditional, weights, scores, 1.0)
        values = conditional.link.value(x)
        outer, inner = [1, 2, 3, 4, 4], [0, 0, 1, 2, 3]
        stretch = (values[outer] - values[inner]) / (scores[outer] - scores[inner])
        width = (values[3] - values[1]) / (scores[3] - scores[1])
        unit, tame = unit_of(width, stretch.max(axis=0), mean)
        tame &= bounds_of(answer, weights) > (2 if answer.wild else -1)
        per_probability = stretch * np.sqrt(2 * np.pi) * np.exp(scores**2 / 2) / unit
        if by_tails:
            per_probability /= np.maximum(stretch / unit, 1)
            tame &= stretch.max(axis=0) < 2 * width
        return cls(x, per_probability, mean, sd, unit, tame)

    def is_sharp(self, answer: Answer) -> Bools:
        """(K,): whether any conditional at a node is far narrower than its posterior."""
        narrow = answer.conditional.moments()[1] < 0.03 * self.unit**2
        return np.asarray((narrow & self.per_probability.any(axis=0)).any(axis=1))

    def integrands(self, answer: Answer, moments: Floats, nodes: int) -> Floats:
        """(8, K, M)"""
        mean, variance = answer.conditional.moments()
        shift, m = mean - self.mean, len(self.mean)
        cdfs = answer.conditional.distribution(self.x.ravel(), np.tile(np.arange(m), len(self.x)))[
            0
        ]
        rows = np.zeros((3 + len(self.x), nodes, m))
        unit, moments = np.maximum(self.unit, self.sd / 3), moments * self.tame
        rows[0] = np.where(moments > 0, shift / unit, 0)
        rows[1] = np.where(moments > 1, (variance + shift * shift) / (2 * self.sd * unit), 0)
        if answer.shrinkage is not None:
            rows[2] = answer.shrinkage
        rows[3:] = cdfs.reshape(len(cdfs), -1, m).swapaxes(0, 1) * self.per_probability[:, None]
        return np.where(np.isfinite(rows) & (self.unit > 0), rows, 0)


def _blunting(first: list[Answer], weights: Floats) -> Callable[[list[Answer]], list[Answer]]:
    """Sharp conditionals are not mixed over the nodes, so their steps are no error."""
    if not any(answer.moved for answer in first):
        return list
    from partialpool.inference.sharp import widened, widening  # compiled, so only when needed

    factors = {i: widening(answer, weights) for i, answer in enumerate(first) if answer.moved}
    return lambda answers: [widened(a, factors[i]) if a.moved else a for i, a in enumerate(answers)]


def misses(found: Floats, expected: Floats, moments: Floats | int = 2) -> Floats:
    """In SDs, between two sets (7, M) of means, SDs and CHECKED quantiles."""
    with np.errstate(all="ignore"):
        mean, sd, *q = expected
        tails = np.maximum(q[1] - q[0], q[4] - q[3]) / 0.315  # the scores 1.96 less 1.645
        unit, tame = unit_of((q[3] - q[1]) / NORMAL_WIDTH, tails, mean)
        errors = np.abs(found - expected) / unit
        checked = moments * tame > np.array([[0], [1]])
        errors[:2] = np.where(checked, errors[:2] * unit / np.fmax(unit, sd / 3), 0)
    return np.nan_to_num(errors)


class Probes:
    """`candidates` has one ask for each of `asks`: values that may join it, once there are nodes."""

    def __init__(
        self,
        engine: Collapsed,
        theta: Callable[[Floats], Floats],
        asks: list[Ask],
        held_out: list[Bools],
        candidates: list[Ask],
    ) -> None:
        self.engine, self.theta, self.asks = engine, theta, asks
        self.held_out, self.candidates = held_out, candidates
        self.sharp_mass, self.given = 0.0, engine.roughly_given
        self.last: tuple[Nodes, Floats] | None = None

    @classmethod
    def of_tables(cls, engine: Collapsed) -> "Probes":
        asks, held_out, candidates = [], [], []
        for _, same_factor in groupby(engine.group_values, lambda t: t.factor):
            terms = list(same_factor)
            traits = [trait for term in terms[:2] for trait in engine.model.traits(term)]
            groups, held = pick(engine.groups(terms[0]), traits)
            others = unpicked(engine.groups(terms[0]), groups)
            asks += [engine.model.ask(term, groups) for term in terms]
            candidates += [engine.model.ask(term, others) for term in terms]
            held_out += [held] * len(terms)
        if engine.integrated:
            asks.append(engine.model.ask_coefficients())
            held_out.append(np.zeros(len(engine.integrated), dtype=bool))
        return cls(engine, engine.space.values, asks, held_out, candidates)

    def _add_sensitive(self, nodes: Nodes) -> None:
        """The values that hang most on the hyperparameters are those that few nodes get wrong."""
        some = [i for i, ask in enumerate(self.candidates) if len(ask.linear)]
        asks, self.candidates = [self.candidates[i] for i in some], []
        points = nodes.points[nodes.spaced(6 if self.engine.effort.node_values else 16)]
        given = self.given(self.theta(points)) if asks else None
        for i, ask, answer in zip(some, asks, given(asks) if given else (), strict=True):
            mean, variance = np.broadcast_arrays(*answer.conditional.cumulants()[:2])
            moved = mean.var(axis=0) + 4 * np.sqrt(variance).var(axis=0)
            order = np.argsort(-np.nan_to_num(moved / (variance.mean(axis=0) + 1e-300)))
            chosen = order[_SENSITIVE[: np.searchsorted(_SENSITIVE, len(order))]]
            both = Linear.concatenate([self.asks[i].linear, ask.linear.take(chosen)])
            self.asks[i] = replace(ask, linear=both)
            self.held_out[i] = np.append(self.held_out[i], np.arange(len(chosen)) % 2 == 1)

    def influence(self, nodes: Nodes) -> Floats:
        """(F, K): integrands whose errors are those of means, SDs, shrinkage and quantiles."""
        if self.last is None or self.last[0].points is not nodes.points:
            with np.errstate(all="ignore"):
                self._add_sensitive(nodes)
            self.last = nodes, self._influence(nodes) if self.asks else np.zeros((0, len(nodes)))
        return self.last[1]

    def _influence(self, nodes: Nodes, repeats: int = 1) -> Floats:
        engine, theta, asks = self.engine, self.theta(nodes.points), self.asks
        if repeats > 1:
            asks = [
                replace(a, linear=a.linear.take(np.arange(len(a.linear)).repeat(repeats)))
                for a in asks
            ]
        bounds = moment_bounds(engine, self.theta, nodes.points[nodes.weights.argmax()], asks)
        whole = len(nodes) <= min(6 * _ROUGH_NODES, engine.effort.batch)
        sharp = np.zeros(len(nodes), dtype=bool)
        rough = nodes.spaced(_ROUGH_NODES)
        weights = nodes.weights if whole else np.full(_ROUGH_NODES, 1 / _ROUGH_NODES)

        def batch(part: slice) -> Floats:
            answers = first if whole else blunt(self.given(theta[part])(asks))
            sharp[part] = np.any(
                [r.is_sharp(a) for r, a in zip(references, answers, strict=True)], axis=0
            )
            pieces = zip(references, answers, bounds, strict=True)
            count = part.stop - part.start
            rows = [
                r.integrands(answer, existing(np.minimum(bound, answer.bounds)), count)
                for r, answer, bound in pieces
            ]
            for row, answer in zip(rows, answers, strict=True):
                if engine.noisy or answer.wild:  # a far node's tail must not decide
                    row[:2] = row[:2].clip(-30, 30)
            return np.vstack([row.swapaxes(1, 2).reshape(-1, count) for row in rows])

        with np.errstate(all="ignore"):
            first = self.given(theta if whole else theta[rough])(asks)
            first = (blunt := _blunting(first, weights))(first)
            references = [
                _Reference.of(answer, weights, engine.effort.points > 0) for answer in first
            ]
            parts = chunks(
                len(nodes),
                engine.effort.batch
                if engine.effort.solves_each_ask
                else min(engine.effort.batch, 2048),
            )
            rows = np.hstack(
                each(
                    batch,
                    parts,
                    threads=(engine.effort.node < costs.THREADED or engine.effort.inner_nodes > 1)
                    and len(parts) > 3,
                )
            )
        self.sharp_mass = float(np.abs(nodes.weights[sharp]).sum())
        return rows

    def differences(self, other: Collapsed, points: Floats) -> list[float]:
        """For each ask, the most that another rule for the model moves it at these points, in SDs."""
        worst, theta, weights = [], self.theta(points), np.full(len(points), 1 / len(points))
        for pair in zip(*(m.given(theta)(self.asks) for m in (self.engine, other)), strict=True):
            a, b = (mixture.summarise(x.conditional, weights, list(CHECKED), 1e-4) for x in pair)
            bounds = np.minimum(*(bounds_of(answer, weights) for answer in pair))
            worst.append(float(misses(a, b, existing(bounds + np.zeros(a.shape[1]))).max()))
        return worst

    def thinned(self, nodes: Nodes, values: int, tolerance: float) -> tuple[Nodes, float]:
        """Few nodes for a table of so many `values`, and the error that this adds."""
        work = len(nodes) * values * self.engine.effort.inner_nodes
        # An inner rule's tails are the hardest to thin, and a small table costs no more than probes.
        small = self.engine.effort.inner_nodes > 1 and values <= 2 * sum(
            len(a.linear) for a in self.asks
        )
        # Few groups with a nonlinear mean hang so much on the nodes that few nodes won't do.
        small |= (
            self.engine.effort.points > 0
            and work * self.engine.effort.node / len(self.engine.data.factors[0]) < 6 * costs.DRAWS
        )
        if (
            len(nodes) == 1
            or work < _WORTH_THINNING / (10 if self.engine.effort.costly_values else 1)
            or small
        ):
            return nodes, 0.0
        rows = self.influence(nodes)
        kept_back = np.concatenate([np.zeros(0, bool), *(np.tile(h, 8) for h in self.held_out)])
        held_out = rows[kept_back]
        if self.sharp_mass > tolerance / 10:  # few sharp nodes make a CDF with steps: look harder
            if values < _SHARP_FROM:
                return nodes, 0.0
            held_out = np.vstack([held_out, self._influence(nodes, repeats=4)])
        with one_blas_thread(True):
            few, error = thin(nodes, rows[~kept_back], held_out, tolerance, _CHEAP / values)
        return (nodes, 0.0) if error > tolerance and work < _AFFORDABLE else (few, error)
