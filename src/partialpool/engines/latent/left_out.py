"""The evidence without one group.

Among many groups or rows, leaving one out hardly moves the others' sites, so those are held.
Otherwise they are settled anew without it.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from partialpool.engines.latent.nodes import SettledNodes
from partialpool.numerics import costs
from partialpool.numerics.arrays import Floats, Ints, membership
from partialpool.solvers.sparse.left_out import LeftOut
from partialpool.solvers.sparse.solver import SparseSolution, SparseSolver

_FEW_GROUPS = 30  # without each of which the sites are settled anew, if that is quick


class EvidenceWithout:
    def __init__(self, nodes: SettledNodes, factor: int) -> None:
        self.nodes = nodes
        self.factor = factor
        self.data = nodes.system.model.measured
        self.codes = self.data.linear.codes[factor]
        groups, solver = len(self.data.factors[factor]), nodes.system.solver
        self.cost = groups * nodes.cost
        self.downdate: LeftOut | None = None
        many = groups > _FEW_GROUPS or self.cost > costs.MOMENT
        if many and solver.terms and isinstance(solver, SparseSolver):
            downdate = LeftOut(solver, self.codes)
            if nodes.cost + downdate.cost < self.cost:
                self.downdate, self.cost = downdate, nodes.cost + downdate.cost

    def __call__(self, theta: Floats, groups: Ints) -> Floats:
        """(K, M)"""
        values = np.full((len(theta), len(groups)), np.nan)
        if self.downdate:
            values = np.vstack(
                self.nodes.in_batches(partial(self._held, theta, groups), len(theta))
            )
        if len(lost := np.flatnonzero(np.isnan(values).any(axis=0))):
            anew = partial(self._settled_anew, theta, groups[lost])
            flat = np.concatenate(self.nodes.in_batches(anew, len(theta) * len(lost)))
            values[:, lost] = flat.reshape(len(theta), -1)
        return np.asarray(values - self.data.group_constants(self.factor, groups))

    def _held(self, theta: Floats, groups: Ints, part: slice) -> Floats:
        at, corrections = self.nodes.settled(theta[part]), self.nodes.corrections
        solution, scores = at.normal.solution, at.shift - at.precision * at.means.etas
        assert self.downdate and isinstance(solution, SparseSolution)
        of_groups = self.downdate(solution, at.normal.row_loadings, at.precision, scores, groups)
        of_groups += (membership(self.codes)[groups] @ at.log_scales[:, : len(self.codes)].T).T
        changes = corrections.changes(at)
        of_groups += corrections.by_group(changes, self.codes)[:, groups]
        return np.asarray((at.log_evidence + changes.total)[:, None] - of_groups)

    def _settled_anew(self, theta: Floats, groups: Ints, part: slice) -> Floats:
        """For some of the pairs of a node and a group."""
        system = self.nodes.system
        node, group = np.divmod(np.arange(part.start, part.stop), len(groups))
        present = np.ones((len(node), len(system.solver.x)))
        present[:, : len(self.codes)] = self.codes != groups[group, None]
        starts = self.nodes.starts(theta[node[0] : node[-1] + 1])
        precision, shift = (sites[node - node[0]] * present for sites in starts)
        at = system.propagation.settle(system.setting(theta[node]), precision, shift, present)
        at = replace(at, hermites=at.hermites * present[:, None])
        return at.log_evidence + self.nodes.corrections.changes(at).total
