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

# The term for pairs of rows is costly, so it applies only if it moves an interval by this many SDs.
_WORTH_PAIRING = 0.006


class Changes(NamedTuple):
    """The corrections to the log evidence at K nodes."""

    along: list[Along]  # by direction
    of_pairs: Floats  # (K, pairs)
    scores: Floats  # (K, R): the derivative of them all in each row's eta, if that was wanted

    @property
    def total(self) -> Floats:
        of_groups = (change.sum(axis=1) for along in self.along for _, change in along.changes)
        return np.asarray(sum(of_groups, start=self.of_pairs.sum(axis=1)))


class Corrections:
    def __init__(self, system: System, first_node: Approximation) -> None:
        """The rows and directions are chosen at one node, so that the corrections are smooth in theta."""
        self.system = system
        self.of_data = sample_of_data(first_node)
        self.samples = LevelSamples.of(first_node, self.of_data)
        weights = row_weights(system, first_node)
        sums = (weights @ system.solver.x / weights.sum())[None]
        if not first_node.normal.prior.plugged:
            sums = skewed_sums(self.of_data, first_node, sums, system.basis.transform)
        self.directions = directions_of(system, first_node, sums)
        self.pairs = NearPairs.of(first_node, self.directions)
        pair_sizes, _ = self.of_coefficient_pairs(first_node)
        self.pairs_coefficients = bool((pair_sizes > _WORTH_PAIRING).any())

    def of_coefficient_pairs(self, ep: Approximation) -> tuple[Floats, Floats]:
        """At one node: how far pairs of rows could move each coefficient's interval, and the share that is applied."""
        if ep.normal.prior.plugged:
            return np.zeros(0), np.zeros(0)
        _, sizes, applied = pair_shifts(self.of_data, ep, self.system.printed)
        return sizes, applied

    def changes(self, ep: Approximation, with_scores: bool = False) -> Changes:
        along = [
            integrate_along(self.system, ep, direction, with_scores=with_scores)
            for direction in self.directions
        ]
        of_pairs: Floats = np.zeros((len(ep), 0))
        scores: Floats = np.zeros((len(ep), 1))
        if self.pairs:
            of_pairs, scores = self.pairs.changes(ep, np.array([each.rho for each in along]))
        if with_scores:
            # The sweeps stop short of matching each row's mean, and this score makes up the rest.
            unsettled = ep.hermites[:, 0] / np.sqrt(ep.variances) * (ep.variances > 1e-100)
            scores = scores + unsettled + sum(each.scores for each in along)
        return Changes(along, of_pairs, scores)

    def by_group(self, changes: Changes, codes: Ints) -> Floats:
        """(K, groups): the part of the changes that is lost with each of a factor's groups."""
        rows = len(codes)
        lost = np.zeros((len(changes.of_pairs), codes.max() + 1))
        for (grouping, _), along in zip(self.directions, changes.along, strict=True):
            if _owners(grouping.codes[:rows], codes) is None:
                continue
            for summed, change in along.changes:
                np.add.at(lost.T, np.asarray(_owners(summed.codes[:rows], codes)), change.T)
        if self.pairs:
            first = codes[np.minimum(self.pairs.first, rows - 1)]
            second = codes[np.minimum(self.pairs.second, rows - 1)]
            np.add.at(lost.T, first, changes.of_pairs.T)
            np.add.at(lost.T, second, (changes.of_pairs * (first != second)).T)
        return lost

    def means(self, ep: Approximation) -> Means:
        """The corrected means. By Stein's lemma, they move by the covariance times the changes' derivatives."""
        moves = ep.normal.means(self.changes(ep, with_scores=True).scores)
        return Means(ep.means.effects + moves.effects, ep.means.gamma + moves.gamma, ep.means.etas)

    def knots(
        self, ep: Approximation, sums: Sums, slots: Slots, spread: Spread, of_coefficients: bool
    ) -> Floats:
        """(K, M, SCORES): the sums' quantiles about their means, in the normal approximation's SDs."""
        tilts = tilts_of(self.system.rows, self.samples, ep, sums, slots, spread)
        knots = standard_knots(tilts).reshape(*spread.variances.shape, -1)
        if of_coefficients and self.pairs_coefficients:
            for k in range(len(ep)):
                knots[k] += pair_shifts(self.of_data, ep.take(slice(k, k + 1)), slots.x).shifts
        return knots


def _owners(inner: Ints, outer: Ints) -> Ints | None:
    """Each inner group's outer one, or None unless the inner groups are nested in the outer."""
    owners = np.zeros(inner.max() + 1, np.int64)
    owners[inner] = outer
    return owners if (owners[inner] == outer).all() else None
