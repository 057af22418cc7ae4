"""The nodes that have been settled: each is a start for its neighbours, and some are kept whole."""

from typing import NamedTuple

import numpy as np

from partialpool.engines.latent.propagation.sites import Approximation
from partialpool.numerics.arrays import Floats, Ints

_MOST_NUMBERS = 2.5e7  # in sites, and again in whole approximations
_MOST_SITES = 1_500  # more would cost more to search than they save
_FEWEST_SITES = 5  # that are kept, however many rows there are
_KEPT_AS_STARTS = 12
# Where the line gives less than this share of the nearest node's precision, that node's site is used.
_LEAST_PRECISION = 0.2
# Squared distances to the nearest node, between which a line through the neighbours is of use.
_SAME = 1e-20
_FAR = 2
_RIDGE = 0.02  # on that line's slopes, times the squared distance to the nearest


class _Sites(NamedTuple):
    place: Floats  # in coordinates along which the sites change evenly
    precision: Floats
    shift: Floats


class Store:
    """Nodes are found by the bytes of theta. Where room runs out, the oldest are dropped.

    It is closed once a fit is done, so that no answer moves another.
    """

    def __init__(self, rows: int, numbers: int) -> None:
        """One approximation holds so many `numbers`."""
        self.sites: dict[bytes, _Sites] = {}
        self.whole: dict[bytes, Approximation] = {}
        self.room_for_sites = min(_MOST_NUMBERS / rows / 4, _MOST_SITES)
        self.room = _MOST_NUMBERS / numbers  # for whole approximations

    def add(self, theta: Floats, places: Floats, at: Approximation) -> None:
        if not self.room_for_sites:  # it is closed
            return
        for k in np.flatnonzero(np.isfinite(at.log_evidence)):
            if len(self.sites) > max(self.room_for_sites, _FEWEST_SITES):
                del self.sites[next(iter(self.sites))]
            key = theta[k].tobytes()
            self.sites[key] = _Sites(places[k], at.precision[k], at.shift[k])
            self.whole[key] = at.take(slice(k, k + 1))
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
                sound = line > _LEAST_PRECISION * nearest.precision
                np.copyto(precision[k], line, where=sound)
                np.copyto(shift[k], shares @ [known[i].shift for i in neighbours], where=sound)
        return precision, shift


def _neighbours(known: Floats, places: Floats) -> tuple[Ints, Floats]:
    """Each place's nearest known ones, in order, and their weights in a line through them.

    The weights are zero where the nearest is the place itself, or is far away.
    """
    d = places.shape[1]
    squares = np.full((len(places), len(known)), 1e-24)  # of the distances
    for known_axis, axis in zip(known.T, places.T, strict=True):
        squares += np.square(known_axis - axis[:, None])
    count = min(2 * d + 2, len(known))
    near = np.argpartition(squares, count - 1)[:, :count]
    near = np.take_along_axis(near, np.take_along_axis(squares, near, 1).argsort(), 1)
    squares = np.take_along_axis(squares, near, 1)
    useful = (squares[:, 0] > _SAME) & (squares[:, 0] < _FAR)
    least = squares[useful, :1]
    weights = np.zeros(near.shape)
    # A regression about the place, weighted by inverse squared distance. Its intercept is wanted.
    columns = np.insert(known[near[useful]] - places[useful, None], 0, 1, axis=2)
    weighted = columns * (least / squares[useful])[..., None]
    gram = weighted.swapaxes(1, 2) @ columns + least[..., None] * np.diag([0, *[_RIDGE] * d])
    weights[useful] = (weighted @ np.linalg.inv(gram)[..., :1])[..., 0]
    return near, weights
