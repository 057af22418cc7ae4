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

# One of so few groups moves the others' sites, so they are settled anew if that is quick.
_FEW_GROUPS = 30


class EvidenceWithout:
    def __init__(self, nodes: SettledNodes, factor: int) -> None:
        self.nodes = nodes
        self.factor = factor
        self.data = nodes.system.model.measured
        self.codes = self.data.linear.codes[factor]
        groups = len(self.data.factors[factor])
        solver = nodes.system.solver
        self.cost = groups * nodes.cost
        self.downdate: LeftOut | None = None
        may_hold_sites = groups > _FEW_GROUPS or self.cost > costs.BRIEF
        if may_hold_sites and solver.terms and isinstance(solver, SparseSolver):
            downdate = LeftOut(solver, self.codes)
            if nodes.cost + downdate.cost < self.cost:
                self.downdate = downdate
                self.cost = nodes.cost + downdate.cost

    def __call__(self, theta: Floats, groups: Ints) -> Floats:
        """(K, M): the log evidence without each of these groups."""
        values = np.full((len(theta), len(groups)), np.nan)
        if self.downdate:
            values = np.vstack(
                self.nodes.in_batches(partial(self._with_sites_held, theta, groups), len(theta))
            )
        # The downdate gives NaN where it would lose too many digits.
        missing = np.flatnonzero(np.isnan(values).any(axis=0))
        if len(missing):
            anew = partial(self._settled_anew, theta, groups[missing])
            flat = np.concatenate(self.nodes.in_batches(anew, len(theta) * len(missing)))
            values[:, missing] = flat.reshape(len(theta), -1)
        return np.asarray(values - self.data.group_constants(self.factor, groups))

    def _with_sites_held(self, theta: Floats, groups: Ints, batch: slice) -> Floats:
        ep = self.nodes.settled(theta[batch])
        corrections = self.nodes.corrections
        solution = ep.normal.solution
        scores = ep.shift - ep.precision * ep.means.etas
        assert self.downdate and isinstance(solution, SparseSolution)
        of_groups = self.downdate(solution, ep.normal.row_loadings, ep.precision, scores, groups)
        of_groups += (membership(self.codes)[groups] @ ep.log_scales[:, : len(self.codes)].T).T
        changes = corrections.changes(ep)
        of_groups += corrections.by_group(changes, self.codes)[:, groups]
        return np.asarray((ep.log_evidence + changes.total)[:, None] - of_groups)

    def _settled_anew(self, theta: Floats, groups: Ints, batch: slice) -> Floats:
        """`batch` is a slice of all the pairs of a node and a group, flattened from (K, M)."""
        system = self.nodes.system
        node, group = np.divmod(np.arange(batch.start, batch.stop), len(groups))
        present = np.ones((len(node), len(system.solver.x)))
        present[:, : len(self.codes)] = self.codes != groups[group, None]
        starts = self.nodes.starts(theta[node[0] : node[-1] + 1])
        precision, shift = (sites[node - node[0]] * present for sites in starts)
        ep = system.propagation.settle(system.setting(theta[node]), precision, shift, present)
        ep = replace(ep, hermites=ep.hermites * present[:, None])
        return ep.log_evidence + self.nodes.corrections.changes(ep).total
