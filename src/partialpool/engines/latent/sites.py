"""Expectation propagation (Minka, 2001): a normal site exp(shift eta - precision eta^2 / 2) stands
in for each row, set so that swapping it for the row's true density changes no mean or variance.

The ratio of the two, scaled to a mean of 1 under the row's normal marginal, is the row's excess.
"""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from partialpool.engines.latent.normal import CoefficientPrior, Means, NormalPosterior
from partialpool.engines.latent.rows import SiteRows
from partialpool.engines.latent.rules import hermite_sums, rules
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.by_node import ByNode
from partialpool.numerics.compiled import kernel
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.base import EffectPriors
from partialpool.solvers.weighted import WeightedSolver

_SWEEPS = 60
_STRIDE = 2.0  # the most that a sweep moves any eta, in widths of its density
_FIRST_STRIDE = 4.0  # the same for Newton's first step, on the link's scale
# A sweep that leaves more than the first share of the last one's move shortens later steps by the second.
_STALLED, _DAMPING, _LEAST_DAMPING = 0.85, 0.6, 0.1
_SPECK = 1e-3  # an SD in those widths that changes no result
# Moves, in SDs, that are not worth another sweep. The evidence is stationary in the sites.
FOR_EVIDENCE, FOR_ANSWERS = 0.03, 0.003


@kernel
def _around(means: Floats, sds: Floats, rows: Ints, nodes: Floats) -> Floats:
    """(nodes, K, rows): the points of each row's rule."""
    out = np.empty((len(nodes), len(means), len(rows)))
    for k in range(len(means)):
        for i in range(len(rows)):
            mean, sd = means[k, rows[i]], sds[k, rows[i]]
            for n in range(len(nodes)):
                out[n, k, i] = mean + nodes[n] * sd
    return out


@kernel
def _over_sites(
    logs: Floats, nodes: Floats, linear: Floats, square: Floats, rows: Ints, tops: Floats
) -> None:
    """In place: takes each row's log site from its log density, and then the largest that is left."""
    for k in range(len(linear)):
        for i in range(len(rows)):
            a, b, top = linear[k, rows[i]], square[k, rows[i]], -np.inf
            for n in range(len(nodes)):
                logs[n, k, i] -= (a - b * nodes[n]) * nodes[n]
                top = max(top, logs[n, k, i])
            tops[k, rows[i]] = top
            for n in range(len(nodes)):
                logs[n, k, i] -= top


@kernel
def _normalise(
    sums: Floats, logs: Floats, rows: Ints, hermites: Floats, log_scales: Floats
) -> None:
    for k in range(len(hermites)):
        for i in range(len(rows)):
            scale = 1 / sums[0, k * len(rows) + i]
            log_scales[k, rows[i]] += logs[k * len(rows) + i]
            for n in range(4):
                hermites[k, n, rows[i]] = sums[n + 1, k * len(rows) + i] * scale


@kernel
def _changes(hermites: Floats, variances: Floats, precision: Floats) -> tuple[Floats, Floats]:
    """To each site's precision, and to its score at eta, that match the row's mean and variance."""
    change, score = np.zeros(variances.shape), np.zeros(variances.shape)
    for k, r in np.ndindex(variances.shape):
        if variances[k, r] > 1e-100:
            first, sd = hermites[k, 0, r], math.sqrt(variances[k, r])
            ratio = min(max(1 + hermites[k, 1, r] - first * first, 0.1), 10.0)
            # A negative precision would break the solver, so there only the mean is matched.
            change[k, r] = max((1 / ratio - 1) / variances[k, r], -precision[k, r])
            score[k, r] = first * (1 / sd + change[k, r] * sd)
    return change, score


@kernel
def _distances(
    change: Floats, score: Floats, moves: Floats, variances: Floats, unknowns: int
) -> Floats:
    """(K,), in SDs: the most that any row would move or narrow, or all of them together."""
    far = np.empty(len(change))
    for k in range(len(change)):
        square = widest = drift = along = squares = 0.0
        for r in range(change.shape[1]):
            spread = abs(change[k, r]) * variances[k, r]
            square = max(square, moves[k, r] ** 2 / (variances[k, r] + 1e-300))
            widest, drift = max(widest, spread), drift + spread
            along, squares = along + score[k, r] * moves[k, r], squares + spread * spread
        together = math.sqrt(abs(along) + squares) / 2
        far[k] = max(math.sqrt(square), widest, drift / max(unknowns, 1))
        far[k] = together if not together <= far[k] else far[k]
    return far


@dataclass(frozen=True)
class Setting(ByNode):
    """What the hyperparameters decide, at K nodes."""

    priors: EffectPriors
    own: Floats  # (K, .): the values of the family's own parameters, and then the splines' SDs


@dataclass(frozen=True)
class Approximation(ByNode):
    """The normal posterior that some sites imply, and how each row departs from it."""

    normal: NormalPosterior
    own: Floats  # as in a `Setting`
    precision: Floats  # (K, R), of the sites
    shift: Floats
    means: Means
    variances: Floats  # (K, R), of eta
    log_scales: Floats  # (K, R): the log mean of the density over the site, with the site 1 at eta
    hermites: Floats  # (K, 4, R): the means of the excess times He_1 to He_4
    log_evidence: Floats  # (K,)

    def __len__(self) -> int:
        return len(self.precision)


@dataclass(frozen=True)
class Propagation:
    rows: SiteRows
    prior: CoefficientPrior
    solver: WeightedSolver

    def laplace(
        self, setting: Setting, gamma: Floats, near: Floats | None
    ) -> tuple[Floats, Floats]:
        """Sites (1, R) at the mode, by Newton's method from these coefficients, or from etas `near` it."""
        etas = self.solver.x @ gamma if near is None else near
        means = Means(np.zeros((1, self.solver.count)), gamma[None], etas[None])
        every = slice(None)
        own, value = self.rows.at(setting.own, every), -math.inf
        for _ in range(_SWEEPS):
            score, precision = self.rows.derivatives(means.etas, every, own)
            normal = NormalPosterior.of(self.solver, setting.priors, precision, self.prior)
            target = normal.means(score + precision * means.etas, self.prior.shift)
            before, longest = value, 1.0
            if near is None and not math.isfinite(before):  # nothing yet says if a step is too long
                longest = min(1, _FIRST_STRIDE / (np.abs(target.etas - means.etas).max() + 1e-300))
            for step in longest * 0.5 ** np.arange(30):
                trial = means.toward(target, step)
                value = (
                    normal.log_prior(trial)[0] + self.rows.log_density(trial.etas, every, own).sum()
                )
                if value >= before - 1e-9 * abs(before):
                    break
            means = trial
            if step == 1 and value - before < 0.5:
                break
        score, precision = self.rows.derivatives(means.etas, every, own)
        return precision, score + precision * means.etas

    def solved(self, setting: Setting, precision: Floats, shift: Floats) -> Approximation:
        """With the rows' departures and the evidence still to be filled in."""
        spline_rows, penalties = self.rows.penalties(setting.own)
        precision[:, spline_rows] = penalties
        shift[:, spline_rows] = 0
        normal = NormalPosterior.of(self.solver, setting.priors, precision, self.prior)
        variances = normal.row_variances()
        if self.prior.plugged:  # an eta without effects is certain, yet its site must follow it
            variances += (_SPECK / self.rows.reaches(setting.own, np.ones(shift.shape))) ** 2
        nodes, rows = shift.shape
        return Approximation(
            normal=normal,
            own=setting.own,
            precision=precision,
            shift=shift,
            means=normal.means(shift, self.prior.shift),
            variances=variances,
            log_scales=np.empty((nodes, rows)),
            hermites=np.empty((nodes, 4, rows)),
            log_evidence=np.empty(nodes),
        )

    def at(
        self, setting: Setting, precision: Floats, shift: Floats, present: Floats | None = None
    ) -> Approximation:
        """`present` (K, R) is zero in rows that are left out."""
        now, own = self.solved(setting, precision, shift), setting.own
        etas, sds, log_scales = now.means.etas, np.sqrt(now.variances), now.log_scales
        linear, square = (shift - precision * etas) * sds, precision * now.variances / 2
        reaches = self.rows.reaches(own, sds if present is None else sds * present)
        spline_rows, penalties = self.rows.penalties(own)

        def integrate(task: tuple[Ints, Floats, Floats]) -> None:
            rows, nodes, sums = task
            points = _around(etas, sds, rows, nodes)
            logs = self.rows.log_density(points, rows, self.rows.at(own, rows))
            logs = np.ascontiguousarray(logs if present is None else logs * present[:, rows])
            _over_sites(logs, nodes, linear, square, rows, log_scales)
            totals = sums @ np.exp(logs, out=logs).reshape(len(nodes), -1)
            _normalise(totals, np.log(totals[0]), rows, now.hermites, log_scales)

        tasks = [
            (rows[part], nodes, hermite_sums(tuple(nodes), tuple(weights)))
            for rows, nodes, weights in rules(reaches[:, : spline_rows.start].max(axis=0))
            for part in chunks(len(rows), CHUNK / (len(nodes) * len(etas)))
        ]
        each(integrate, tasks, threads=len(tasks) > 40)
        now.hermites[:, :, spline_rows] = 0
        squares = penalties * etas[:, spline_rows] ** 2
        log_scales[:, spline_rows] = (np.log(penalties / (2 * math.pi)) - squares) / 2
        now.log_evidence[:] = now.normal.log_prior(now.means) + now.normal.log_volume
        now.log_evidence[:] += log_scales.sum(axis=1)
        return now

    def _update(self, now: Approximation) -> tuple[Floats, Floats, Floats]:
        """The changes to the sites' precisions and scores, and how far they would move, in SDs."""
        change, score = _changes(now.hermites, now.variances, now.precision)
        # Many small changes can add up in a shared effect, which takes a solve to see.
        moves = now.normal.means(score).etas
        unknowns = self.solver.count + len(self.prior.shift)
        distance = _distances(change, score, moves, now.variances, unknowns)
        if self.rows.own.blocks:  # such a density may level off, and a whole step would overshoot
            leaps = self.rows.reaches(now.own, np.abs(moves, out=moves))
            # A row that is far sharper than its eta is known, as beside a path, may move by SDs of that.
            leaps = np.fmin(leaps, moves / np.sqrt(now.variances)).max(axis=1, keepdims=True)
            if (leaps > _STRIDE).any():
                share = _STRIDE / leaps.clip(_STRIDE)
                change, score = share * change, share * score
        return change, score, distance

    def settle(
        self,
        setting: Setting,
        precision: Floats,
        shift: Floats,
        present: Floats | None = None,
        still: float = FOR_EVIDENCE,
    ) -> Approximation:
        """Updates all sites at once until they hold still."""
        settled: list[tuple[Ints, Approximation]] = []
        active = np.arange(len(shift))
        damping, last_distance = np.ones((len(shift), 1)), np.full(len(shift), np.inf)
        for sweep in count(1):
            now = self.at(setting, precision, shift, None if present is None else present[active])
            change, score, distance = self._update(now)
            moving = distance > still
            if not moving.any() or sweep == _SWEEPS:
                now.log_evidence[distance > 1] = np.nan  # so lost that it counts as impossible
                settled.append((active, now))
                break
            stalled = distance > _STALLED * last_distance
            damping[stalled] = np.maximum(_DAMPING * damping[stalled], _LEAST_DAMPING)
            precision = precision + damping * change
            shift = shift + damping * (score + change * now.means.etas)
            last_distance = distance
            if not moving.all():
                settled.append((active[~moving], now.take(np.flatnonzero(~moving))))
                setting = setting.take(np.flatnonzero(moving))
                active, damping, last_distance = active[moving], damping[moving], distance[moving]
                precision, shift = precision[moving], shift[moving]
            del now, change, score  # a sweep over a million rows holds 200 MB
        order, parts = zip(*settled, strict=True)
        whole = Approximation.joined(parts)
        return whole.take(np.argsort(np.concatenate(order))) if len(parts) > 1 else whole
