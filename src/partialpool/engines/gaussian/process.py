"""Normal rows with rw() or ar1(). The paths are integrated out exactly, with the effects."""

import copy
from collections.abc import Sequence

import numpy as np

from partialpool.data.reduced import Linear, Reduced
from partialpool.engines.gaussian.engine import GaussianEngine
from partialpool.engines.gaussian.state import State
from partialpool.errors import InputError, counted, quoted
from partialpool.numerics import costs
from partialpool.numerics.arrays import Bools, Floats, Ints
from partialpool.request import Request
from partialpool.solvers.chains import Chains, ChainSolution, inner_factors
from partialpool.solvers.layout import width_of
from partialpool.spec.priors import Prior
from partialpool.spec.syntax import show
from partialpool.terms.process import Jitter, Paths, baseline_rows, process_factor
from partialpool.terms.space import Block, Scale

MOST_SHARED = 1_000


class WithPaths(GaussianEngine):
    has_joint = False
    paths: Paths

    def __init__(self, request: Request, data: Reduced) -> None:
        inner = inner_factors(data.factors, data.linear.codes, process_factor(data))
        shared = sum(width_of(own) for f, own in enumerate(data.factors) if f not in inner)
        if shared > MOST_SHARED:
            raise InputError(
                f"Beside rw() or ar1(), the factors that are not within its groups may have {MOST_SHARED:,} "
                f"effects in all, not {shared:,}. Remove one of them."
            )
        super().__init__(request, data)
        self.costly_asks = shared > 0
        if self.noise and self.noise.axes == self.paths.sd.axes == ["log"] and not self.tails:
            self.space.warp = Jitter(self.paths)

    def last_blocks(self, usual: Prior) -> list[Block]:
        """The paths may take all the noise, so sigma can vanish."""
        data, noise = self.data, self.noise
        within = self.prepared.withins[process_factor(data)]
        spread = (within.squares / max(within.freedom, 1) / data.size.mean()) ** 0.5
        self.paths = Paths.of(data, self.request.priors, usual, spread or self.prepared.spread)
        self.counted: Bools = ~(baseline_rows(data) & bool(noise and noise.axes))
        if noise:
            self.noise = Scale(noise.parameters[0], 0.5 * noise.guess, 0.3 * noise.guess)
        return [*self.paths.blocks, *super().last_blocks(usual)]

    def choose_solver(self) -> None:
        data, prepared, kept = self.data, self.prepared, self.counted
        z, inputs = tuple(z * kept for z in prepared.z), data.linear.inputs
        rows = Linear(prepared.columns * kept, z, data.linear.codes, inputs=inputs)
        start = None if self.paths.rho else self.paths.start
        loads = data.one * np.sqrt(data.size) * kept
        self.solver = Chains(
            data.factors, self.paths.factor, rows, loads, start, self.paths.spacing.step
        )
        self.cost, self.batch, self.simulates = (
            self.solver.cost + 5e-9 * len(rows.x) ** 2,
            4096,
            False,
        )
        self.weight = float(data.count @ kept)
        self.log_constant = float(data.constants @ kept)
        if self.cost > costs.COSTLY:
            self.draw_nodes = int(np.clip(costs.DRAWS / self.cost, *costs.DRAW_NODES))

    def decay(self, grown: tuple[Scale, ...]) -> float:
        """A path spreads over nearly every row."""
        if self.paths.sd not in grown:
            return super().decay(grown)
        return len(self.data.y) - len(self.data.factors[self.paths.factor]) - len(self.integrated)

    def roots(self, theta: Floats, floor: float = 0.0) -> tuple[Floats, list[Floats]]:
        sigma, roots = super().roots(theta, floor)
        sd, rate, sign = self.paths.values(self.space, theta)
        return sigma, [*roots, np.stack([sd / sigma, rate, sign], axis=1)[:, None]]

    def draw_effects(
        self,
        state: State,
        queries: Sequence[Linear],
        weights: Floats,
        sigma: Floats,
        rng: np.random.Generator,
    ) -> list[Floats]:
        assert isinstance(state.solution, ChainSolution)
        seen = state.solution.draw_sums(weights, sigma, queries, rng)
        new = super().draw_effects(state, queries, weights, sigma, rng)
        return [a + b for a, b in zip(seen, new, strict=True)]

    def wander(self, theta: Floats, steps: Floats) -> Floats:
        return self.paths.step_sds(self.space, theta, steps)

    def log_likelihood_without(self, theta: Floats, factor: int, groups: Ints) -> Floats:
        found = []
        for group in groups:
            others = copy.copy(self)
            others.counted = self.counted & (self.data.linear.codes[factor] != group)
            others.choose_solver()
            found.append(others.log_likelihood(theta))
        return np.transpose(found)

    def leaving_cost(self, factor: int) -> float:
        return self.cost * len(self.data.factors[factor])

    def notes(self, theta: Floats) -> list[str]:
        notes, process = super().notes(theta), self.request.formula.process
        if process and (left := int((~self.counted).sum())):
            notes.append(
                f"The {counted(left, 'row')} at the first {quoted(show(process.time))} are all the same, so they "
                "were taken to hold by definition, and not as measurements."
            )
        return notes
