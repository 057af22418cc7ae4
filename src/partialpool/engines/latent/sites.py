"""Expectation propagation (Minka, 2001): a normal site exp(shift eta - precision eta^2 / 2) stands
in for each row, set so that swapping it for the row's true density changes no mean or variance.

The ratio of the two, scaled to a mean of 1 under the row's normal marginal, is the row's excess.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import count
from typing import Self

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander

from partialpool.engines.latent.rows import Rows
from partialpool.numerics.arrays import Floats, Index, Ints
from partialpool.numerics.compiled import kernel
from partialpool.numerics.work import CHUNK, chunks, each
from partialpool.solvers.layout import Gaussian, WeightedSolver

_SWEEPS = 60
_STRIDE = 2.0  # the most that a sweep moves any eta, in widths of its density
_SPECK = 1e-3  # an SD in those widths that changes no result
# Moves, in SDs, that are not worth another sweep. The evidence is stationary in the sites.
FOR_EVIDENCE, FOR_ANSWERS = 0.03, 0.003
# Gauss-Hermite rules, by the largest SD of eta that each serves; beyond them, equal steps.
_ORDERS = {0.2: 5, 0.45: 6, 0.7: 9, 1.0: 14, 1.4: 22}
_LIGHT_ORDERS = {0.35: 3, 0.8: 5, 1.4: 9}  # where only the integral itself is wanted


@cache
def _rule(kind: int, light: bool) -> tuple[Floats, Floats]:
    orders = list((_LIGHT_ORDERS if light else _ORDERS).values())
    if kind < len(orders):
        nodes, weights = hermegauss(orders[kind])
    else:
        reach, step = (5, 0.75) if light else (7, 0.5)
        step /= 2 ** ((kind - len(orders)) / 2)
        nodes = np.arange(-(reach // step), reach // step + 1) * step
        weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


@kernel
def _kinds(limits: Floats, sds: Floats) -> Ints:
    kinds = np.zeros(len(sds), np.int64)
    for limit in limits:
        for i in range(len(sds)):
            kinds[i] += sds[i] > limit
    return kinds


def rules(sds: Floats, light: bool = False) -> Iterator[tuple[Ints, Floats, Floats]]:
    """The places among `sds` that share a rule for a standard normal, its nodes and its weights."""
    limits = [*(_LIGHT_ORDERS if light else _ORDERS), *2 ** np.arange(1, 5.5, 0.5)]
    kinds = _kinds(np.array(limits), sds)
    for kind in np.flatnonzero(np.bincount(kinds)):
        yield np.flatnonzero(kinds == kind), *_rule(int(kind), light)


@cache
def _hermite_sums(nodes: tuple[float, ...], weights: tuple[float, ...]) -> Floats:
    return np.asarray(hermevander(nodes, 4).T * weights)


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
class NormalPrior:
    """On the coefficients: its log density is constant + shift' gamma - gamma' precision gamma / 2."""

    precision: Floats
    shift: Floats
    constant: float


@dataclass(frozen=True)
class Approximation(Gaussian):
    """The normal posterior that some sites imply, and how each row departs from it."""

    own: Floats  # (K, W): the values of the family's own parameters
    precision: Floats  # (K, R), of the sites
    shift: Floats
    means: Floats  # (K, unknowns)
    etas: Floats  # (K, R)
    log_scales: Floats  # (K, R): the log mean of the density over the site, with the site 1 at eta
    hermites: Floats  # (K, 4, R): the means of the excess times He_1 to He_4
    log_evidence: Floats  # (K,)

    def take(self, nodes: Index) -> Self:
        return type(self)(*(getattr(self, f.name)[nodes] for f in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [f.name for f in fields(cls)]
        return (
            parts[0]
            if len(parts) == 1
            else cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))
        )


@dataclass(frozen=True)
class Propagation:
    rows: Rows
    prior: NormalPrior
    solver: WeightedSolver
    plugged: bool  # whether the coefficients are maximised over, not integrated out

    def _log_prior(self, means: Floats) -> Floats:
        effects, gamma = means[:, : self.solver.effects], means[:, self.solver.effects :]
        own = np.einsum("kp,kp->k", gamma, self.prior.shift - gamma @ self.prior.precision / 2)
        return np.asarray(own - np.einsum("ke,ke->k", effects, effects) / 2 + self.prior.constant)

    def laplace(
        self, z: Floats, own: Floats, gamma: Floats, near: Floats | None
    ) -> tuple[Floats, Floats]:
        """Sites (1, R) at the mode, by Newton's method from these coefficients, or from etas `near` it."""
        means, every = np.append(np.zeros(self.solver.effects), gamma)[None], slice(None)
        etas = (self.solver.pattern.x @ gamma if near is None else near)[None]
        given, value = self.rows.at(own, every), -math.inf
        for _ in range(_SWEEPS):
            score, precision = self.rows.derivatives(etas, every, given)
            shift, before = score + precision * etas, value
            gaussian = self.solver.solve(z, precision, self.prior.precision, self.plugged)
            target, ahead = self.solver.mean(gaussian, shift, self.prior.shift)
            bold = near is not None or math.isfinite(before)
            first = 1 if bold else min(1, 4 / (np.abs(ahead - etas).max() + 1e-300))
            for step in first * 0.5 ** np.arange(30):
                trial = means + step * (target - means), etas + step * (ahead - etas)
                value = (
                    self._log_prior(trial[0])[0]
                    + self.rows.log_density(trial[1], every, given).sum()
                )
                if value >= before - 1e-9 * abs(before):
                    break
            means, etas = trial
            if step == 1 and value - before < 0.5:
                break
        score, precision = self.rows.derivatives(etas, every, given)
        return precision, score + precision * etas

    def solved(self, z: Floats, own: Floats, precision: Floats, shift: Floats) -> Approximation:
        """With the rows' departures and the evidence still to be filled in."""
        bends, penalties = self.rows.penalties(own)
        precision[:, bends], shift[:, bends] = penalties, 0
        gaussian = self.solver.solve(z, precision, self.prior.precision, self.plugged)
        means, etas = self.solver.mean(gaussian, shift, self.prior.shift)
        if self.plugged:  # an eta without effects is certain, yet its site must follow it
            gaussian.variances[:] += (_SPECK / self.rows.reaches(own, np.ones(etas.shape))) ** 2
        return Approximation(
            **vars(gaussian),
            own=own,
            precision=precision,
            shift=shift,
            means=means,
            etas=etas,
            log_scales=np.empty(etas.shape),
            hermites=np.empty((len(etas), 4, etas.shape[1])),
            log_evidence=np.empty(len(etas)),
        )

    def at(
        self, z: Floats, own: Floats, precision: Floats, shift: Floats, present: Floats | None
    ) -> Approximation:
        found = self.solved(z, own, precision, shift)
        etas, sds, log_scales = found.etas, np.sqrt(found.variances), found.log_scales
        linear, square = (shift - precision * etas) * sds, precision * found.variances / 2
        reaches = self.rows.reaches(own, sds if present is None else sds * present)
        bends, penalties = self.rows.penalties(own)

        def integrate(task: tuple[Ints, Floats, Floats]) -> None:
            rows, nodes, sums = task
            logs = self.rows.log_density(
                _around(etas, sds, rows, nodes), rows, self.rows.at(own, rows)
            )
            logs = np.ascontiguousarray(logs if present is None else logs * present[:, rows])
            _over_sites(logs, nodes, linear, square, rows, log_scales)
            totals = sums @ np.exp(logs, out=logs).reshape(len(nodes), -1)
            _normalise(totals, np.log(totals[0]), rows, found.hermites, log_scales)

        tasks = [
            (places[part], nodes, _hermite_sums(tuple(nodes), tuple(weights)))
            for places, nodes, weights in rules(reaches[:, : bends.start].max(axis=0))
            for part in chunks(len(places), CHUNK / (len(nodes) * len(etas)))
        ]
        each(integrate, tasks, threads=len(tasks) > 40)
        found.hermites[:, :, bends] = 0
        log_scales[:, bends] = (
            np.log(penalties / (2 * math.pi)) - penalties * etas[:, bends] ** 2
        ) / 2
        integrated = 0 if self.plugged else len(self.prior.shift)
        found.log_evidence[:] = self._log_prior(found.means) + log_scales.sum(axis=1)
        found.log_evidence[:] += (integrated * math.log(2 * math.pi) - found.log_determinant) / 2
        return found

    def _update(self, now: Approximation) -> tuple[Floats, Floats, Floats]:
        """The changes to the sites' precisions and scores, and how far they would move, in SDs."""
        change, score = _changes(now.hermites, now.variances, now.precision)
        # Many small changes can add up in a shared effect, which takes a solve to see.
        moves = self.solver.mean(now, score, 0 * self.prior.shift)[1]
        far = _distances(change, score, moves, now.variances, self.solver.unknowns)
        if self.rows.own.blocks:  # such a density may level off, and a whole step would overshoot
            leaps = self.rows.reaches(now.own, np.abs(moves, out=moves)).max(axis=1, keepdims=True)
            if (leaps > _STRIDE).any():
                change, score = (a * (_STRIDE / leaps.clip(_STRIDE)) for a in (change, score))
        return change, score, far

    def settle(
        self,
        z: Floats,
        own: Floats,
        precision: Floats,
        shift: Floats,
        present: Floats | None = None,
        still: float = FOR_EVIDENCE,
    ) -> Approximation:
        """Updates all sites at once until they hold still."""
        done: list[tuple[Ints, Approximation]] = []
        active, damping, last = np.arange(len(z)), np.ones((len(z), 1)), np.full(len(z), np.inf)
        for sweep in count(1):
            some = None if present is None else present[active]
            now = self.at(z[active], own[active], precision, shift, some)
            change, score, far = self._update(now)
            going = far > still
            if not going.any() or sweep == _SWEEPS:
                now.log_evidence[far > 1] = np.nan  # so lost that it counts as impossible
                done.append((active, now))
                break
            damping = np.maximum(damping * np.where(far > 0.85 * last, 0.6, 1)[:, None], 0.1)
            precision, shift = (
                (precision + damping * change)[going],
                (shift + damping * (score + change * now.etas))[going],
            )
            if not going.all():
                done.append((active[~going], now.take(np.flatnonzero(~going))))
            active, damping, last = active[going], damping[going], far[going]
            del now, change, score  # a sweep over a million rows holds 200 MB
        order, parts = zip(*done, strict=True)
        whole = Approximation.joined(parts)
        return whole.take(np.argsort(np.concatenate(order))) if len(parts) > 1 else whole
