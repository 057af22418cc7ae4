"""The nodes that have been settled: each is a start for its neighbours, and some are kept whole."""

from typing import NamedTuple

import numpy as np

from partialpool.engines.latent.sites import Approximation
from partialpool.numerics.arrays import Floats

_MOST_NUMBERS = 2.5e7  # in sites, and again in whole approximations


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
        self.room_for_sites, self.room = _MOST_NUMBERS / rows / 4, _MOST_NUMBERS / numbers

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
        theirs = np.array([sites.place for sites in known])
        precision, shift = np.empty((2, len(places), len(known[0].shift)))
        for k, place in enumerate(places):
            distances = ((theirs - place) ** 2).sum(axis=1) + 1e-24
            near = np.argsort(distances)[: 2 * len(place) + 2]
            nearest, closeness = known[near[0]], distances[near[0]] / distances[near]
            precision[k], shift[k] = nearest.precision, nearest.shift
            if 1e-20 < distances[near[0]] < 2:
                columns = np.column_stack([np.ones(len(near)), theirs[near] - place])
                ridge = np.diag([0, *[0.02 * distances[near[0]]] * len(place)])
                gram = columns.T * closeness @ columns + ridge
                weights = closeness * (columns @ np.linalg.inv(gram)[0])
                line = weights @ [known[i].precision for i in near]
                sound = line > 0.2 * nearest.precision
                np.copyto(precision[k], line, where=sound)
                np.copyto(shift[k], weights @ [known[i].shift for i in near], where=sound)
        return precision, shift
