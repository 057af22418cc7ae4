"""The settled sites at many values of the hyperparameters, in batches, and the evidence that they give."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from partialpool.engines.latent.corrections.combined import Corrections
from partialpool.engines.latent.propagation.sites import FOR_ANSWERS, Approximation
from partialpool.engines.latent.propagation.store import Store
from partialpool.engines.latent.propagation.system import System
from partialpool.numerics.arrays import Floats
from partialpool.numerics.work import batches, chunks, each, one_blas_thread

Result = TypeVar("Result")

_SWEEPS = 3  # that a node usually takes
_BATCH_NUMBERS = 1e6


class SettledNodes:
    def __init__(self, system: System) -> None:
        self.system = system
        self.propagation = system.propagation
        self.space = system.model.space
        rows, p = system.solver.x.shape
        numbers = rows * (12 + p + len(system.solver.row_effects)) + system.solver.numbers
        self.cost = 1e-4 + _SWEEPS * (rows * (2e-7 + 3e-10 * p**2) + 2 * system.solver.cost)
        self.at_once = max(1, int(_BATCH_NUMBERS / numbers))
        self.store = Store(rows, numbers)
        self._corrected: dict[bytes, Approximation] = {}  # by batch of theta

    def _places(self, theta: Floats) -> Floats:
        """(K, n): coordinates in which the sites change evenly."""
        return self.space.smooth_coordinates(theta).T

    def starts(self, theta: Floats) -> tuple[Floats, Floats]:
        """The sites' precisions and shifts (K, R), from those of the nearest nodes."""
        precision, shift = self.store.starts(self._places(theta))
        self.system.rows.set_exact_sites(self.system.model.own_values(theta), precision, shift)
        return precision, shift

    @cached_property
    def corrections(self) -> Corrections:
        """They need a first node: at the guessed scales, from Laplace's approximation."""
        system, theta = self.system, self.space.values(self.space.start()[None])
        setting = system.setting(theta)
        precision, shift = self.propagation.laplace(setting, system.guess, system.rough_etas)
        system.solver.tune(setting.priors, precision, np.inf)  # roughly, for the search of the mode
        first = self.propagation.settle(setting, precision, shift)
        self.store.add(theta, self._places(theta), replace(first, log_evidence=np.zeros(1)))
        self.store.whole.clear()
        return Corrections(system, first)

    def in_batches(self, task: Callable[[slice], Result], count: int) -> list[Result]:
        threads = self.system.solver.threads
        with np.errstate(all="ignore"), one_blas_thread(threads):
            _ = self.corrections  # before any thread asks
            return each(task, batches(count, self.cost, self.at_once), threads)

    def settled(self, theta: Floats) -> Approximation:
        keys = [row.tobytes() for row in theta]
        if all(key in self.store.whole for key in keys):
            return Approximation.joined([self.store.whole[key] for key in keys])
        is_known = all(key in self.store.sites for key in keys)
        find = self.propagation.at if is_known else self.propagation.settle
        return find(self.system.setting(theta), *self.starts(theta))

    def plain(self, theta: Floats) -> Approximation:
        """Where the sites are known, it lacks the rows' departures, which only corrections need."""
        keys, store = [row.tobytes() for row in theta], self.store
        if all(key in store.sites for key in keys) and not all(key in store.whole for key in keys):
            return self.propagation.solved(self.system.setting(theta), *self.starts(theta))
        return self.settled(theta)

    def corrected(self, theta: Floats) -> Approximation:
        """With sites that are still enough for answers, and with corrected means."""
        if (at := self._corrected.get(theta.tobytes())) is None:
            setting = self.system.setting(theta)
            at = self.propagation.settle(setting, *self.starts(theta), still=FOR_ANSWERS)
            at = replace(at, means=self.corrections.means(at))
            held, room = sum(map(len, list(self._corrected.values()))), self.store.room
            if held + len(theta) <= max(1, min(4, room / 2), room / 8):
                self._corrected[theta.tobytes()] = at
        return at

    def log_evidence(self, theta: Floats, corrected: bool) -> Floats:
        def of_batch(nodes: Floats, part: slice) -> tuple[Floats, Approximation, Floats]:
            at = self.settled(nodes[part])
            change = self.corrections.changes(at).total if corrected else 0
            return nodes[part], at, at.log_evidence + change

        def of_round(nodes: Floats) -> Floats:
            results = self.in_batches(partial(of_batch, nodes), len(nodes))
            for some, at, _ in results:
                self.store.add(some, self._places(some), at)
            return np.concatenate([values for _, _, values in results])

        # In rounds, so that few nodes are held at once, and later ones start from earlier ones.
        rounds = chunks(len(theta), max(2, self.store.room / 4))
        return np.concatenate([of_round(theta[part]) for part in rounds])

    def tune(self, theta: Floats, aim: float) -> float:
        """For a solver that simulates."""
        priors = self.system.setting(theta).priors
        error = self.system.solver.tune(priors, self.starts(theta)[0], aim)
        self.store.unsettle()
        return error

    def close(self) -> None:
        self.store.close()
        if len(self.space.axes):  # then those so far only served to judge the error
            self._corrected.clear()
