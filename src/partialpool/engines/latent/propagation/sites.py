"""Expectation propagation (Minka, 2001): a normal site exp(shift eta - precision eta^2 / 2) stands
in for each row, set so that swapping it for the row's true density changes no mean or variance.

The ratio of the two, scaled to a mean of 1 under the row's normal marginal, is the row's excess.
"""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np

from partialpool.engines.latent.propagation.normal import CoefficientPrior, Means, NormalPosterior
from partialpool.engines.latent.propagation.rows import SiteRows
from partialpool.engines.latent.propagation.rules import hermite_sums, rules
from partialpool.numerics.arrays import Floats, Ints
from partialpool.numerics.by_node import ByNode
from partialpool.numerics.compiled import kernel
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.base import EffectPriors
from partialpool.solvers.weighted import WeightedSolver

_MOST_SWEEPS = 60
# A node that would still move by this many SDs after all its sweeps counts as impossible.
_UNSETTLED = 1
# A density with own parameters may level off, so that a whole step would overshoot. A sweep then
# moves no eta by more than this many widths of its density.
_LONGEST_STRIDE = 2.0
# One sweep changes a row's variance by at most these factors, as quadrature far from the fixed point is rough.
_LEAST_VARIANCE_RATIO = 0.1
_MOST_VARIANCE_RATIO = 10.0
# Parallel updates can oscillate. So a sweep that leaves this share of the last one's move shortens
# all later steps by the factor `_DAMPING`.
_STALLED = 0.85
_DAMPING = 0.6
_LEAST_DAMPING = 0.1
# An SD of this many widths of a row's density is too small to change any result.
_NEGLIGIBLE_SD = 1e-3
# Threads repay their overhead only beyond this many chunks of rows.
_MOST_SERIAL_TASKS = 20

# Newton's first step has no earlier density to be checked against, so it moves no eta by more than this.
_LONGEST_FIRST_STEP = 4.0
_HALVINGS = 30
# The mode is only a start, so the search ends once a whole step gains less than this in log density.
_NEWTON_GAIN = 0.5

# Moves of so few SDs are not worth another sweep. The evidence is stationary in the sites, so it
# allows more than the answers do.
FOR_EVIDENCE = 0.03
FOR_ANSWERS = 0.003


@kernel
def _rule_points(means: Floats, sds: Floats, rows: Ints, nodes: Floats, out: Floats) -> None:
    """Fills `out` (nodes, K, rows) with the points of each row's rule."""
    for k in range(len(means)):
        for i in range(len(rows)):
            mean = means[k, np.uint64(rows[i])]
            sd = sds[k, np.uint64(rows[i])]
            for n in range(len(nodes)):
                out[n, k, i] = mean + nodes[n] * sd


@kernel
def _subtract_log_sites(
    logs: Floats,
    nodes: Floats,
    precision: Floats,
    shift: Floats,
    etas: Floats,
    sds: Floats,
    rows: Ints,
    maxima: Floats,
) -> None:
    """In place: takes each row's log site from its log density, and then the largest that is left.

    That largest goes to `maxima`. At the standard score t, the log site is slope t - curvature t^2.
    """
    for k in range(len(etas)):
        for i in range(len(rows)):
            r = np.uint64(rows[i])
            slope = (shift[k, r] - precision[k, r] * etas[k, r]) * sds[k, r]
            curvature = precision[k, r] * sds[k, r] * sds[k, r] / 2
            largest = -np.inf
            for n in range(len(nodes)):
                logs[n, k, i] -= (slope - curvature * nodes[n]) * nodes[n]
                largest = max(largest, logs[n, k, i])
            maxima[k, r] = largest
            for n in range(len(nodes)):
                logs[n, k, i] -= largest


@kernel
def _normalise(
    sums: Floats, logs: Floats, rows: Ints, hermites: Floats, log_scales: Floats
) -> None:
    """Writes these rows' `hermites` from `sums` (5, K, rows), and adds the `logs` of sums[0] to their scales."""
    for k in range(len(hermites)):
        for i in range(len(rows)):
            log_scales[k, np.uint64(rows[i])] += logs[k, i]
        for n in range(4):
            for i in range(len(rows)):
                hermites[k, n, np.uint64(rows[i])] = sums[n + 1, k, i] / sums[0, k, i]


@kernel
def _site_changes(
    hermites: Floats, variances: Floats, precision: Floats, changes: Floats, scores: Floats
) -> None:
    """Writes the changes to each site's precision, and to its score at eta, that match the row's mean and variance."""
    for k in range(len(variances)):
        for r in range(variances.shape[1]):
            variance = variances[k, r]
            mean_shift = hermites[k, 0, r]
            variance_ratio = 1 + hermites[k, 1, r] - mean_shift * mean_shift
            variance_ratio = min(max(variance_ratio, _LEAST_VARIANCE_RATIO), _MOST_VARIANCE_RATIO)
            # A negative precision would break the solver, so there only the mean is matched.
            change = max((1 / variance_ratio - 1) / variance, -precision[k, r])
            score = mean_shift * (1 + change * variance) / math.sqrt(variance)
            changes[k, r] = change if variance > 1e-100 else 0.0
            scores[k, r] = score if variance > 1e-100 else 0.0


@kernel
def _distances(
    change: Floats,
    score: Floats,
    moves: Floats,
    variances: Floats,
    unknowns: int,
    distances: Floats,
) -> None:
    """Fills `distances` (K,), in SDs: the most that any row would move or narrow, or all of them together."""
    for k in range(len(change)):
        largest_square_move = 0.0
        joint_square_move = 0.0
        largest_narrowing = 0.0
        narrowings = 0.0
        square_narrowings = 0.0
        for r in range(change.shape[1]):
            narrowing = abs(change[k, r]) * variances[k, r]
            square_move = moves[k, r] ** 2 / (variances[k, r] + 1e-300)
            largest_square_move = max(largest_square_move, square_move)
            largest_narrowing = max(largest_narrowing, narrowing)
            narrowings += narrowing
            joint_square_move += score[k, r] * moves[k, r]
            square_narrowings += narrowing * narrowing
        together = math.sqrt(abs(joint_square_move) + square_narrowings) / 2
        largest = max(math.sqrt(largest_square_move), largest_narrowing)
        distances[k] = max(largest, narrowings / unknowns)
        if not together <= distances[k]:  # Unlike `max`, this keeps a NaN.
            distances[k] = together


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
        self, setting: Setting, gamma: Floats, rough_etas: Floats | None
    ) -> tuple[Floats, Floats]:
        """The sites' precisions and shifts (1, R) under Laplace's approximation.

        Newton's method starts from `rough_etas` if there are any, and otherwise from `gamma`.
        """
        etas = self.solver.x @ gamma if rough_etas is None else rough_etas
        means = Means(np.zeros((1, self.solver.count)), gamma[None], etas[None])
        all_rows = slice(None)
        own = self.rows.own_at(setting.own, all_rows)
        log_density = -math.inf
        for _ in range(_MOST_SWEEPS):
            score, precision = self.rows.derivatives(means.etas, all_rows, own)
            normal = NormalPosterior.of(self.solver, setting.priors, precision, self.prior)
            target = normal.means(score + precision * means.etas, self.prior.shift)
            previous = log_density
            longest = 1.0
            if rough_etas is None and not math.isfinite(previous):
                largest_move = np.abs(target.etas - means.etas).max()
                longest = min(1, _LONGEST_FIRST_STEP / (largest_move + 1e-300))
            for step in longest * 0.5 ** np.arange(_HALVINGS):
                trial = means.toward(target, step)
                log_likelihood = self.rows.log_density(trial.etas, all_rows, own).sum()
                log_density = normal.log_prior(trial)[0] + log_likelihood
                if log_density >= previous - 1e-9 * abs(previous):
                    break
            means = trial
            if step == 1 and log_density - previous < _NEWTON_GAIN:
                break
        score, precision = self.rows.derivatives(means.etas, all_rows, own)
        return precision, score + precision * means.etas

    def solved(self, setting: Setting, precision: Floats, shift: Floats) -> Approximation:
        """The approximation at these sites, with `log_scales`, `hermites` and `log_evidence` unset.

        It overwrites the splines' sites in `precision` and `shift`.
        """
        spline_rows, penalties = self.rows.penalties(setting.own)
        precision[:, spline_rows] = penalties
        shift[:, spline_rows] = 0
        normal = NormalPosterior.of(self.solver, setting.priors, precision, self.prior)
        variances = normal.row_variances()
        if self.prior.plugged:
            # An eta without effects is certain, but its site can follow it only if it has some variance.
            variances += (
                _NEGLIGIBLE_SD / self.rows.reaches(setting.own, np.ones(shift.shape))
            ) ** 2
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

    def at_sites(
        self, setting: Setting, precision: Floats, shift: Floats, present: Floats | None = None
    ) -> Approximation:
        """The whole approximation at these sites. `present` (K, R) is zero in rows that are left out."""
        ep = self.solved(setting, precision, shift)
        own = setting.own
        etas = ep.means.etas
        sds = np.sqrt(ep.variances)
        log_scales = ep.log_scales
        reaches = self.rows.reaches(own, sds if present is None else sds * present)
        spline_rows, penalties = self.rows.penalties(own)

        def integrate(task: tuple[Ints, Floats, Floats]) -> None:
            rows, nodes, sums = task
            points = np.empty((len(nodes), len(etas), len(rows)))
            _rule_points(etas, sds, rows, nodes, points)
            logs = self.rows.log_density(points, rows, self.rows.own_at(own, rows))
            logs = np.ascontiguousarray(logs if present is None else logs * present[:, rows])
            _subtract_log_sites(logs, nodes, precision, shift, etas, sds, rows, log_scales)
            totals = sums @ np.exp(logs, out=logs).reshape(len(nodes), -1)
            totals = totals.reshape(len(sums), len(etas), -1)
            _normalise(totals, np.log(totals[0]), rows, ep.hermites, log_scales)

        tasks = [
            (rows[chunk], nodes, hermite_sums(tuple(nodes), tuple(weights)))
            for rows, nodes, weights in rules(reaches[:, : spline_rows.start].max(axis=0))
            for chunk in chunks(len(rows), 2 * CHUNK / (len(nodes) * len(etas)))
        ]
        each(integrate, tasks, threads=len(tasks) > _MOST_SERIAL_TASKS)
        # A spline's row is normal, so its site is exact and its scale is its density at eta.
        ep.hermites[:, :, spline_rows] = 0
        squares = penalties * etas[:, spline_rows] ** 2
        log_scales[:, spline_rows] = (np.log(penalties / (2 * math.pi)) - squares) / 2
        ep.log_evidence[:] = ep.normal.log_prior(ep.means) + ep.normal.log_volume
        ep.log_evidence[:] += log_scales.sum(axis=1)
        return ep

    def _update(self, ep: Approximation) -> tuple[Floats, Floats, Floats]:
        """The changes to the sites' precisions and scores, and how far they would move, in SDs."""
        change = np.empty(ep.variances.shape)
        score = np.empty(ep.variances.shape)
        _site_changes(ep.hermites, ep.variances, ep.precision, change, score)
        # Many small changes can add up in a shared effect, which takes a solve to see.
        moves = ep.normal.means(score).etas
        unknowns = max(self.solver.count + len(self.prior.shift), 1)
        distance = np.empty(len(ep))
        _distances(change, score, moves, ep.variances, unknowns, distance)
        if self.rows.own.blocks:
            strides = self.rows.reaches(ep.own, np.abs(moves, out=moves))
            # Beside a path, eta's SD may be far more than its row's width. The SD is then the unit.
            strides = np.fmin(strides, moves / np.sqrt(ep.variances)).max(axis=1, keepdims=True)
            if (strides > _LONGEST_STRIDE).any():
                share = _LONGEST_STRIDE / strides.clip(_LONGEST_STRIDE)
                change = share * change
                score = share * score
        return change, score, distance

    def settle(
        self,
        setting: Setting,
        precision: Floats,
        shift: Floats,
        present: Floats | None = None,
        tolerance: float = FOR_EVIDENCE,
    ) -> Approximation:
        """Updates all sites at once, until a sweep would move them by at most `tolerance` SDs.

        Each node drops out as soon as it has settled.
        """
        settled: list[tuple[Ints, Approximation]] = []
        active = np.arange(len(shift))
        damping = np.ones((len(shift), 1))
        last_distance = np.full(len(shift), np.inf)
        for sweep in count(1):
            ep = self.at_sites(
                setting, precision, shift, None if present is None else present[active]
            )
            change, score, distance = self._update(ep)
            moving = distance > tolerance
            if not moving.any() or sweep == _MOST_SWEEPS:
                ep.log_evidence[distance > _UNSETTLED] = np.nan
                settled.append((active, ep))
                break
            stalled = distance > _STALLED * last_distance
            damping[stalled] = np.maximum(_DAMPING * damping[stalled], _LEAST_DAMPING)
            precision = precision + damping * change
            shift = shift + damping * (score + change * ep.means.etas)
            last_distance = distance
            if not moving.all():
                settled.append((active[~moving], ep.take(np.flatnonzero(~moving))))
                setting = setting.take(np.flatnonzero(moving))
                active = active[moving]
                damping = damping[moving]
                last_distance = distance[moving]
                precision = precision[moving]
                shift = shift[moving]
            del ep, change, score  # A sweep over a million rows holds 200 MB.
        order, approximations = zip(*settled, strict=True)
        joined = Approximation.joined(approximations)
        return joined.take(np.argsort(np.concatenate(order))) if len(approximations) > 1 else joined
