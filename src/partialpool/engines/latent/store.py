"""The nodes that have been settled: each is a start for its neighbours, and some are kept whole."""

from typing import NamedTuple

import numpy as np

from partialpool.engines.latent.sites import Approximation
from partialpool.numerics.arrays import Floats, Ints

_MOST_NUMBERS = 2.5e7  # in sites, and again in whole approximations
_MOST_SITES = 1_500  # more would cost more to search than they save


class _Sites(NamedTuple):
    place: Floats  # in coordinates along which the sites change evenly
    precision: Floats
    shift: Floats


class Store:
    """By the bytes of theta. It is closed once a fit is done, so that no answer moves another."""

    def __init__(self, rows: int, numbers: int) -> None:
        """`numbers` are in one approximation."""
        self.sites: dict[bytes, _Sites] = {}
        self.whole: dict[bytes, Approximation] = {}
        self.room_for_sites, self.room = (
            min(_MOST_NUMBERS / rows / 4, _MOST_SITES),
            _MOST_NUMBERS / numbers,
        )

    def add(self, theta: Floats, places: Floats, at: Approximation) -> None:
        for k in np.flatnonzero(np.isfinite(at.log_evidence)):
            if self.room_for_sites:
                if len(self.sites) > max(self.room_for_sites, 5):
                    del self.sites[next(iter(self.sites))]
                key = theta[k].tobytes()
                self.sites[key] = _Sites(places[k], at.precision[k], at.shift[k])
                self.whole[key] = at.take(slice(k, k + 1))
                if len(self.whole) > self.room:
                    del self.whole[next(iter(self.whole))]

    def unsettle(self) -> None:
        """Keeps the sites as starts only, and only the latest."""
        latest = list(self.sites.items())[-12:]
        self.sites, self.whole = {b"start" + key: sites for key, sites in latest}, {}

    def close(self) -> None:
        self.whole, self.room_for_sites = {}, 0

    def starts(self, places: Floats) -> tuple[Floats, Floats]:
        """Precisions and shifts (K, R), from a weighted line through those of the nearest nodes."""
        known = list(self.sites.values())
        near, weights = _neighbours(np.array([sites.place for sites in known]), places)
        precision, shift = np.empty((2, len(places), len(known[0].shift)))
        for k, (own, shares) in enumerate(zip(near.tolist(), weights, strict=True)):
            nearest = known[own[0]]
            precision[k], shift[k] = nearest.precision, nearest.shift
            if shares.any():
                line = shares @ [known[i].precision for i in own]
                sound = line > 0.2 * nearest.precision
                np.copyto(precision[k], line, where=sound)
                np.copyto(shift[k], shares @ [known[i].shift for i in own], where=sound)
        return precision, shift


def _neighbours(known: Floats, places: Floats) -> tuple[Ints, Floats]:
    """Each place's nearest known ones, in order, and their weights in a line through them.

    The weights are zero where the nearest is the place itself, or is far away.
    """
    d, distances = places.shape[1], np.full((len(places), len(known)), 1e-24)
    for theirs, own in zip(known.T, places.T, strict=True):
        distances += np.square(theirs - own[:, None])
    count = min(2 * d + 2, len(known))
    near = np.argpartition(distances, count - 1)[:, :count]
    near = np.take_along_axis(near, np.take_along_axis(distances, near, 1).argsort(), 1)
    distances = np.take_along_axis(distances, near, 1)
    useful = (distances[:, 0] > 1e-20) & (distances[:, 0] < 2)
    least, weights = distances[useful, :1], np.zeros(near.shape)
    columns = np.insert(known[near[useful]] - places[useful, None], 0, 1, axis=2)
    weighted = columns * (least / distances[useful])[..., None]
    gram = weighted.swapaxes(1, 2) @ columns + least[..., None] * np.diag([0, *[0.02] * d])
    weights[useful] = (weighted @ np.linalg.inv(gram)[..., :1])[..., 0]
    return near, weights
