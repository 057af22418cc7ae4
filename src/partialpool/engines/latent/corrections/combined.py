"""The corrections to the evidence, the means and the marginals' shapes. docs/method.md derives them."""

from typing import NamedTuple

import numpy as np

from partialpool.engines.latent.corrections.coefficients import pair_shifts, skewed_sums
from partialpool.engines.latent.corrections.directions import (
    Along,
    directions_of,
    integrate_along,
    row_weights,
)
from partialpool.engines.latent.corrections.knots import standard_knots
from partialpool.engines.latent.corrections.pairs import NearPairs
from partialpool.engines.latent.corrections.samples import LevelSamples, sample_of_data
from partialpool.engines.latent.corrections.shapes import tilts_of
from partialpool.engines.latent.propagation.normal import Means, Spread
from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.engines.latent.propagation.system import System
from partialpool.numerics.arrays import Floats, Ints
from partialpool.solvers.base import Sums
from partialpool.solvers.weighted import Slots

_WORTH_PAIRING = 0.006  # SDs by which pairs of rows move some coefficient's interval


class Changes(NamedTuple):
    """To the log evidence."""

    along: list[Along]  # by direction
    of_pairs: Floats  # (K, pairs)
    scores: Floats  # (K, R): the derivative of them all in each row's eta, if that was wanted

    @property
    def total(self) -> Floats:
        of_groups = (change.sum(axis=1) for along in self.along for _, change in along.changes)
        return np.asarray(sum(of_groups, start=self.of_pairs.sum(axis=1)))


class Corrections:
    def __init__(self, system: System, first: Approximation) -> None:
        """The rows and directions are chosen at one node, so that the corrections are smooth in theta."""
        self.system = system
        self.of_data = sample_of_data(first)
        self.samples = LevelSamples.of(first, self.of_data)
        weights, plugged = row_weights(system, first), first.normal.prior.plugged
        sums = (weights @ system.solver.x / weights.sum())[None]
        if not plugged:
            sums = skewed_sums(self.of_data, first, sums, system.basis.transform)
        self.directions = directions_of(system, first, sums)
        self.pairs = NearPairs.of(first, self.directions)
        self.pairs_coefficients = bool((self.of_coefficient_pairs(first)[0] > _WORTH_PAIRING).any())

    def of_coefficient_pairs(self, at: Approximation) -> tuple[Floats, Floats]:
        """At one node: how far pairs of rows could move each coefficient's interval, and the share that is applied."""
        if at.normal.prior.plugged:
            return np.zeros(0), np.zeros(0)
        return pair_shifts(self.of_data, at, self.system.printed)[1:]

    def changes(self, at: Approximation, with_scores: bool = False) -> Changes:
        along = [integrate_along(self.system, at, each, with_scores) for each in self.directions]
        of_pairs: Floats = np.zeros((len(at), 0))
        scores: Floats = np.zeros((len(at), 1))
        if self.pairs:
            of_pairs, scores = self.pairs.changes(at, np.array([each.rho for each in along]))
        if with_scores:
            unsettled = at.hermites[:, 0] / np.sqrt(at.variances) * (at.variances > 1e-100)
            scores = scores + unsettled + sum(each.scores for each in along)
        return Changes(along, of_pairs, scores)

    def by_group(self, changes: Changes, codes: Ints) -> Floats:
        """(K, groups): the part of the changes that is lost with each of a factor's groups."""
        rows, lost = len(codes), np.zeros((len(changes.of_pairs), codes.max() + 1))
        for (grouping, _), along in zip(self.directions, changes.along, strict=True):
            if _owners(grouping.codes[:rows], codes) is None:
                continue
            for part, change in along.changes:
                np.add.at(lost.T, np.asarray(_owners(part.codes[:rows], codes)), change.T)
        if self.pairs:
            first, second = (codes[np.minimum(own, rows - 1)] for own in self.pairs[:2])
            np.add.at(lost.T, first, changes.of_pairs.T)
            np.add.at(lost.T, second, (changes.of_pairs * (first != second)).T)
        return lost

    def means(self, at: Approximation) -> Means:
        """By Stein's lemma, they move by the covariance times the changes' derivatives."""
        moves = at.normal.means(self.changes(at, with_scores=True).scores)
        return Means(at.means.effects + moves.effects, at.means.gamma + moves.gamma, at.means.etas)

    def knots(
        self, at: Approximation, sums: Sums, slots: Slots, spread: Spread, of_coefficients: bool
    ) -> Floats:
        """(K, M, SCORES): the sums' quantiles about their means, in the normal approximation's SDs."""
        tilts = tilts_of(self.system.rows, self.samples, at, sums, slots, spread)
        knots = standard_knots(tilts).reshape(*spread.variances.shape, -1)
        for k in range(len(at) if of_coefficients and self.pairs_coefficients else 0):
            knots[k] += pair_shifts(self.of_data, at.take(slice(k, k + 1)), slots.x)[0]
        return knots


def _owners(inner: Ints, outer: Ints) -> Ints | None:
    """Each inner group's outer one, if it lies within one."""
    owners = np.zeros(inner.max() + 1, np.int64)
    owners[inner] = outer
    return owners if (owners[inner] == outer).all() else None
