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

_USUAL_SWEEPS = 3  # A node usually settles in this many, which serves to estimate its cost.
_BATCH_NUMBERS = 1e6  # To bound memory, a batch of nodes holds about this many numbers.


class SettledNodes:
    def __init__(self, system: System) -> None:
        self.system = system
        self.propagation = system.propagation
        self.space = system.model.space
        rows, p = system.solver.x.shape
        # These are rough estimates for one node: the numbers that it holds, and its seconds.
        numbers = rows * (12 + p + len(system.solver.row_effects)) + system.solver.numbers
        sweep_cost = rows * (2e-7 + 3e-10 * p**2) + 2 * system.solver.cost
        self.cost = 1e-4 + _USUAL_SWEEPS * sweep_cost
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
        """Building them settles the first node, at the guessed SDs and from Laplace's approximation."""
        system = self.system
        theta = self.space.values(self.space.start()[None])
        setting = system.setting(theta)
        precision, shift = self.propagation.laplace(setting, system.guess, system.rough_etas)
        # A rough solver will do for the search of the mode.
        system.solver.tune(setting.priors, precision, np.inf)
        first = self.propagation.settle(setting, precision, shift)
        self.store.add(theta, self._places(theta), replace(first, log_evidence=np.zeros(1)))
        self.store.whole.clear()
        return Corrections(system, first)

    def in_batches(self, task: Callable[[slice], Result], count: int) -> list[Result]:
        threads = self.system.solver.threads
        with np.errstate(all="ignore"), one_blas_thread(threads):
            _ = self.corrections  # They must be built before several threads ask for them.
            return each(task, batches(count, self.cost, self.at_once), threads)

    def settled(self, theta: Floats) -> Approximation:
        keys = [row.tobytes() for row in theta]
        if all(key in self.store.whole for key in keys):
            return Approximation.joined([self.store.whole[key] for key in keys])
        if all(key in self.store.sites for key in keys):
            return self.propagation.at_sites(self.system.setting(theta), *self.starts(theta))
        return self.propagation.settle(self.system.setting(theta), *self.starts(theta))

    def plain(self, theta: Floats) -> Approximation:
        """As `settled`, but it may lack the rows' excesses, which only the corrections need."""
        keys = [row.tobytes() for row in theta]
        store = self.store
        if all(key in store.sites for key in keys) and not all(key in store.whole for key in keys):
            return self.propagation.solved(self.system.setting(theta), *self.starts(theta))
        return self.settled(theta)

    def corrected(self, theta: Floats) -> Approximation:
        """The approximation for answers: its sites are settled more tightly, and its means corrected."""
        if (cached := self._corrected.get(theta.tobytes())) is not None:
            return cached
        setting = self.system.setting(theta)
        ep = self.propagation.settle(setting, *self.starts(theta), tolerance=FOR_ANSWERS)
        ep = replace(ep, means=self.corrections.means(ep))
        # The values are copied to a list because another thread may be adding to them.
        held = sum(map(len, list(self._corrected.values())))
        # These are held besides the store's own, so they get only a small share of its room.
        room = max(1, min(4, self.store.room / 2), self.store.room / 8)
        if held + len(theta) <= room:
            self._corrected[theta.tobytes()] = ep
        return ep

    def log_evidence(self, theta: Floats, corrected: bool) -> Floats:
        def of_batch(round_theta: Floats, batch: slice) -> tuple[Floats, Approximation, Floats]:
            ep = self.settled(round_theta[batch])
            change = self.corrections.changes(ep).total if corrected else 0
            return round_theta[batch], ep, ep.log_evidence + change

        def of_round(round_theta: Floats) -> Floats:
            results = self.in_batches(partial(of_batch, round_theta), len(round_theta))
            for batch_theta, ep, _ in results:
                self.store.add(batch_theta, self._places(batch_theta), ep)
            return np.concatenate([values for _, _, values in results])

        # Rounds keep few nodes in memory at once, and let later ones start from earlier ones.
        rounds = chunks(len(theta), max(2, self.store.room / 4))
        return np.concatenate([of_round(theta[batch]) for batch in rounds])

    def tune(self, theta: Floats, aim: float) -> float:
        """Has a solver that simulates aim at this error, and returns the error that it reaches."""
        priors = self.system.setting(theta).priors
        error = self.system.solver.tune(priors, self.starts(theta)[0], aim)
        self.store.unsettle()
        return error

    def close(self) -> None:
        self.store.close()
        # With unknown hyperparameters, the nodes corrected so far served only to judge the error.
        if len(self.space.axes):
            self._corrected.clear()
