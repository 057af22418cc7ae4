"""All the random terms of a model. theta (K, D) starts with the values of their hyperparameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import NamedTuple

import numpy as np

from partialpool.data.labels import rank_integers
from partialpool.data.reduced import Linear, Reduced
from partialpool.numerics import lanes
from partialpool.numerics.arrays import Floats, Ints, consecutive
from partialpool.solvers.base import Design, EffectPrior, EffectPriors
from partialpool.solvers.nesting import crossed_effects, enclosing_terms
from partialpool.solvers.shrinkage import Shrinkage
from partialpool.spec.priors import Priors
from partialpool.terms.base import Scaling, Term
from partialpool.terms.by_rows import ByRows
from partialpool.terms.groups import Groups
from partialpool.terms.priors.space import Block
from partialpool.terms.smooth import Smooth


def processes(data: Reduced, given: Priors, scaling: Scaling) -> list[Term]:
    """Such as rw() and ar1(). The module that has a process's name offers its class as TERM."""
    return [
        import_module(f"partialpool.terms.{process.kind}").TERM(data, place, given, scaling)
        for place, process in enumerate(data.design.formula.processes)
    ]


class AskedLevels(NamedTuple):
    """The fitted levels of one term that have a part in some queries."""

    levels: Ints  # in order
    places: list[dict[int, Ints]]  # by query and by slot in use: each row's place among them

    @classmethod
    def of(cls, designs: Sequence[Design]) -> "AskedLevels":
        used = [(design.levels >= 0) & design.z.any(axis=0) for design in designs]
        levels = np.concatenate([d.levels[mask] for d, mask in zip(designs, used, strict=True)])
        if len(levels):
            levels = rank_integers(levels)[0]
        places = [
            {
                int(slot): np.minimum(np.searchsorted(levels, design.levels[slot]), len(levels) - 1)
                for slot in np.flatnonzero(mask.any(axis=1))
            }
            for design, mask in zip(designs, used, strict=True)
        ]
        return cls(levels, places)

    def add(
        self,
        sums: Sequence[Floats],
        designs: Sequence[Design],
        effects: Floats,
        unseen: list[Floats],
    ) -> None:
        """Adds to each query's (n, M) the term's part: that of its `effects` (q, n, levels), and the rest."""
        effects = np.ascontiguousarray(effects)
        for total, design, slots, new in zip(sums, designs, self.places, unseen, strict=True):
            total += new
            for slot, places in slots.items():
                z = design.z * (design.levels[slot] >= 0)
                loadings = z[:, None] * design.shares[:, slot]
                total += lanes.dot(effects.take(places, axis=2), loadings)


@dataclass(frozen=True, eq=False)
class Terms:
    groups: list[Groups]
    smooths: list[Smooth] = field(default_factory=list)
    processes: list[Term] = field(default_factory=list)

    @cached_property
    def all(self) -> list[Term]:
        return [*self.groups, *self.smooths, *self.processes]

    @cached_property
    def varying(self) -> list[Term]:
        """Those that a solver integrates out. The others are zero, or go with the coefficients."""
        return [term for term in (*self.groups, *self.processes) if term.varies]

    @cached_property
    def enclosing(self) -> list[tuple[int, ...]]:
        """For each of `varying`, the places of those in whose levels its own lie."""
        return enclosing_terms([term.effects for term in self.varying])

    @cached_property
    def crossed_effects(self) -> int:
        """How many an exact solver must factor densely, where iteration could do without that."""
        if any(term.links is not None for term in self.varying):
            return 0
        return crossed_effects([term.effects.size for term in self.varying], self.enclosing)

    @property
    def blocks(self) -> list[Block]:
        return [block for term in self.all for block in term.blocks]

    @cached_property
    def _places(self) -> dict[Term, slice]:
        widths = (sum(block.width for block in term.blocks) for term in self.all)
        return dict(zip(self.all, consecutive(widths), strict=True))

    def values(self, term: Term, theta: Floats) -> Floats:
        return theta[:, self._places[term]]

    @property
    def between_groups(self) -> list[str]:
        """The names of the hyperparameters that say how groups differ."""
        terms = *self.groups, *self.processes
        return [parameter.name for term in terms for parameter in term.space.parameters]

    def of_factor(self, factor: int) -> Groups:
        return next(term for term in self.groups if term.factor == factor)

    def priors(self, theta: Floats, sigma: Floats | None = None) -> EffectPriors:
        """Perhaps in units of the noise `sigma` (K,)."""
        priors = (term.prior(self.values(term, theta)) for term in self.varying)
        if sigma is None:
            return tuple(priors)
        return tuple(EffectPrior(p.root / sigma[:, None, None], p.precision) for p in priors)

    def designs(self, rows: Linear, theta: Floats) -> list[Design]:
        return [term.design(rows, self.values(term, theta)) for term in self.varying]

    @cached_property
    def _shrinkage(self) -> Shrinkage:
        return Shrinkage([term.effects for term in self.varying], self.enclosing)

    def shrinkage(self, priors: EffectPriors, weights: Floats) -> Callable[[int, Linear], Floats]:
        """From a factor and some of its groups' values, their shrinkage (K, M).

        The rows have the precisions `weights` (K or 1, R).
        """
        of_term = self._shrinkage.at(priors, weights)

        def of_groups(factor: int, rows: Linear) -> Floats:
            term = self.of_factor(factor)
            if not term.varies:
                return np.ones((1, len(rows)))
            return of_term(self.varying.index(term), term.design(rows))

        return of_groups

    def spline_sds(self, theta: Floats) -> Floats:
        """(K, penalised columns)"""
        by_term = (
            np.repeat(term.root(self.values(term, theta))[:, 0], term.count, axis=1)
            for term in self.smooths
        )
        return np.hstack([theta[:, :0], *by_term])

    def draw(
        self,
        queries: Sequence[Linear],
        theta: Floats,
        count: int,
        draw_fitted: Callable[[list[Ints]], list[Floats]],
        rng: np.random.Generator,
    ) -> list[Floats]:
        """For each query (count, M): joint draws of its effects, one at each node or all at one.

        `draw_fitted` gives each varying term's effects (q, count, levels) at some of its levels.
        """
        designs = list(zip(*(self.designs(rows, theta) for rows in queries), strict=True))
        asked = self._asked.get(queries, lambda: list(map(AskedLevels.of, designs)))
        drawn = draw_fitted([of_term.levels for of_term in asked])
        sums: list[Floats] = [np.zeros((count, len(rows))) for rows in queries]
        for term, of_term, levels, effects in zip(self.varying, designs, asked, drawn, strict=True):
            unseen = term.unseen(queries, self.values(term, theta), count, rng)
            levels.add(sums, of_term, effects, unseen)
        return sums

    @cached_property
    def _asked(self) -> ByRows[list[AskedLevels]]:
        return ByRows()
