"""The nodes that have been settled: each is a start for its neighbours, and some are kept whole."""

from typing import NamedTuple

import numpy as np

from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Floats, Ints

# This bounds the memory of the sites, and again that of whole approximations.
_MOST_NUMBERS = 2.5e7
_MOST_SITES = 1_500  # More nodes would cost more to search than they save.
_FEWEST_SITES = 5  # However many rows there are, a line needs the sites of a few nodes.
_KEPT_AS_STARTS = 12
# A line can overshoot towards a negative precision. Where it gives less than this share of the
# nearest node's, that node's site is used.
_LEAST_PRECISION = 0.2
# A line through the neighbours is of use only if the squared distance to the nearest is between these.
_SAME = 1e-20
_FAR = 2
# The neighbours may not span every axis, so the line's slopes have a ridge penalty: this times the
# squared distance to the nearest.
_RIDGE = 0.02


class _Sites(NamedTuple):
    place: Floats  # in coordinates along which the sites change evenly
    precision: Floats
    shift: Floats


class Store:
    """Nodes are found by the bytes of theta. Where room runs out, the oldest are dropped.

    It is closed once a fit is done, so that no answer moves another.
    """

    def __init__(self, rows: int, numbers: int) -> None:
        """`numbers` is the size of one whole approximation."""
        self.sites: dict[bytes, _Sites] = {}
        self.whole: dict[bytes, Approximation] = {}
        self.room_for_sites = min(_MOST_NUMBERS / rows / 4, _MOST_SITES)
        self.room = _MOST_NUMBERS / numbers  # for whole approximations

    def add(self, theta: Floats, places: Floats, ep: Approximation) -> None:
        if not self.room_for_sites:  # The store is closed.
            return
        for k in np.flatnonzero(np.isfinite(ep.log_evidence)):
            if len(self.sites) > max(self.room_for_sites, _FEWEST_SITES):
                del self.sites[next(iter(self.sites))]
            key = theta[k].tobytes()
            self.sites[key] = _Sites(places[k], ep.precision[k], ep.shift[k])
            self.whole[key] = ep.take(slice(k, k + 1))
            if len(self.whole) > self.room:
                del self.whole[next(iter(self.whole))]

    def unsettle(self) -> None:
        """Keeps the sites as starts only, and only the latest."""
        latest = list(self.sites.items())[-_KEPT_AS_STARTS:]
        # No theta matches these keys, so none of the nodes counts as settled.
        self.sites = {b"start" + key: sites for key, sites in latest}
        self.whole = {}

    def close(self) -> None:
        self.whole = {}
        self.room_for_sites = 0

    def starts(self, places: Floats) -> tuple[Floats, Floats]:
        """Precisions and shifts (K, R), from a weighted line through those of the nearest nodes."""
        known = list(self.sites.values())
        near, weights = _neighbours(np.array([sites.place for sites in known]), places)
        precision, shift = np.empty((2, len(places), len(known[0].shift)))
        for k, (neighbours, shares) in enumerate(zip(near.tolist(), weights, strict=True)):
            nearest = known[neighbours[0]]
            precision[k] = nearest.precision
            shift[k] = nearest.shift
            if shares.any():
                line = shares @ [known[i].precision for i in neighbours]
                is_usable = line > _LEAST_PRECISION * nearest.precision
                np.copyto(precision[k], line, where=is_usable)
                np.copyto(shift[k], shares @ [known[i].shift for i in neighbours], where=is_usable)
        return precision, shift


def _neighbours(known: Floats, places: Floats) -> tuple[Ints, Floats]:
    """Each place's nearest known ones, in order, and their weights in a line through them.

    The weights are zero where the nearest is the place itself, or is far away.
    """
    d = places.shape[1]
    square_distances = np.full((len(places), len(known)), 1e-24)
    for known_axis, axis in zip(known.T, places.T, strict=True):
        square_distances += np.square(known_axis - axis[:, None])
    count = min(2 * d + 2, len(known))
    near = np.argpartition(square_distances, count - 1)[:, :count]
    near = np.take_along_axis(near, np.take_along_axis(square_distances, near, 1).argsort(), 1)
    square_distances = np.take_along_axis(square_distances, near, 1)
    useful = (square_distances[:, 0] > _SAME) & (square_distances[:, 0] < _FAR)
    to_nearest = square_distances[useful, :1]
    weights = np.zeros(near.shape)
    # The line's value is the intercept of a regression about the place, weighted by inverse squared distance.
    columns = np.insert(known[near[useful]] - places[useful, None], 0, 1, axis=2)
    weighted = columns * (to_nearest / square_distances[useful])[..., None]
    gram = weighted.swapaxes(1, 2) @ columns + to_nearest[..., None] * np.diag([0, *[_RIDGE] * d])
    weights[useful] = (weighted @ np.linalg.inv(gram)[..., :1])[..., 0]
    return near, weights
