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
from partialpool.numerics.work import CHUNK, chunks
from partialpool.solvers.layout import Gaussian, WeightedSolver

_SWEEPS = 60
_STRIDE = 2.0  # the most that a sweep moves any eta, in widths of its density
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


def rules(sds: Floats, light: bool = False) -> Iterator[tuple[Ints, Floats, Floats]]:
    """The places among `sds` that share a rule for a standard normal, its nodes and its weights."""
    limits = [*(_LIGHT_ORDERS if light else _ORDERS), *2 ** np.arange(1, 5.5, 0.5)]
    kinds = np.searchsorted(limits, sds)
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
def _normalise(sums: Floats, rows: Ints, hermites: Floats) -> None:
    for k in range(len(hermites)):
        for i in range(len(rows)):
            scale = 1 / sums[0, k * len(rows) + i]
            for n in range(4):
                hermites[k, n, rows[i]] = sums[n + 1, k * len(rows) + i] * scale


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

    def at(
        self, z: Floats, own: Floats, precision: Floats, shift: Floats, present: Floats | None
    ) -> Approximation:
        gaussian = self.solver.solve(z, precision, self.prior.precision, self.plugged)
        means, etas = self.solver.mean(gaussian, shift, self.prior.shift)
        sds = np.sqrt(gaussian.variances)
        log_scales, hermites = np.empty(etas.shape), np.empty((len(etas), 4, etas.shape[1]))
        linear, square = (shift - precision * etas) * sds, precision * gaussian.variances / 2
        reaches = self.rows.reaches(own, sds if present is None else sds * present)
        for places, nodes, weights in rules(np.nan_to_num(reaches.max(axis=0))):
            sums = _hermite_sums(tuple(nodes), tuple(weights))
            for part in chunks(len(places), CHUNK / (len(nodes) * len(etas))):
                rows = places[part]
                logs = self.rows.log_density(
                    _around(etas, sds, rows, nodes), rows, self.rows.at(own, rows)
                )
                logs = np.ascontiguousarray(logs if present is None else logs * present[:, rows])
                _over_sites(logs, nodes, linear, square, rows, log_scales)
                found = sums @ np.exp(logs, out=logs).reshape(len(nodes), -1)
                log_scales[:, rows] += np.log(found[0]).reshape(len(etas), -1)
                _normalise(found, rows, hermites)
        integrated = 0 if self.plugged else len(self.prior.shift)
        log_evidence = self._log_prior(means) + log_scales.sum(axis=1)
        log_evidence += (integrated * math.log(2 * math.pi) - gaussian.log_determinant) / 2
        return Approximation(
            **vars(gaussian),
            own=own,
            precision=precision,
            shift=shift,
            means=means,
            etas=etas,
            log_scales=log_scales,
            hermites=hermites,
            log_evidence=log_evidence,
        )

    def _update(self, now: Approximation) -> tuple[Floats, Floats, Floats]:
        """The changes to the sites' precisions and shifts, and how far they would move, in SDs."""
        first, second, sds = now.hermites[:, 0], now.hermites[:, 1], np.sqrt(now.variances)
        ratios, known = np.clip(1 + second - first**2, 0.1, 10), now.variances > 1e-100
        # A negative precision would break the solver, so there only the mean is matched.
        change: Floats = np.maximum((1 / ratios - 1) * known / now.variances, -now.precision)
        score = known * first * (1 / sds + change * sds)
        # Many small changes can add up in a shared effect, which takes a solve to see.
        moves = self.solver.mean(now, score, 0 * self.prior.shift)[1]
        spread = np.abs(change) * now.variances
        drift = np.einsum("kr,kr->k", np.abs(change), now.variances) / self.solver.unknowns
        missed = np.abs(np.einsum("kr,kr->k", score, moves)) + (spread * spread).sum(axis=1)
        far = np.maximum(np.abs(moves) / sds, spread).max(axis=1)
        if self.rows.own.blocks:  # such a density may level off, and a whole step would overshoot
            share = _STRIDE / self.rows.reaches(now.own, np.abs(moves)).max(axis=1).clip(_STRIDE)
            change, score = share[:, None] * change, share[:, None] * score
        return change, score + change * now.etas, np.max([far, drift, np.sqrt(missed) / 2], axis=0)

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
            change, move, far = self._update(now)
            going = far > still
            if not going.any() or sweep == _SWEEPS:
                now.log_evidence[far > 1] = np.nan  # so lost that it counts as impossible
                done.append((active, now))
                break
            damping = np.maximum(damping * np.where(far > 0.85 * last, 0.6, 1)[:, None], 0.1)
            precision, shift = (
                (precision + damping * change)[going],
                (shift + damping * move)[going],
            )
            if not going.all():
                done.append((active[~going], now.take(np.flatnonzero(~going))))
            active, damping, last = active[going], damping[going], far[going]
            del now, change, move  # a sweep over a million rows holds 200 MB
        order, parts = zip(*done, strict=True)
        whole = Approximation.joined(parts)
        return whole.take(np.argsort(np.concatenate(order))) if len(parts) > 1 else whole
