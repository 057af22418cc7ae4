"""A start for the search of the mode, from a few of MacKay's (1992) updates of the SDs.

Each costs one node, where a step of Newton's method costs many.
"""

import numpy as np

from partialpool.engines.latent.nodes import SettledNodes
from partialpool.numerics.arrays import Floats, Ints, consecutive
from partialpool.terms.priors.space import Space

_UPDATES = 4
_NEAR = 0.3  # a squared step, in the SDs that the informed effects give


def _effects_by_axis(nodes: SettledNodes, space: Space) -> dict[int, tuple[int, Ints]]:
    """For each axis that is a plain log SD: its slot in the rows, and its standard effects."""
    terms, solver = nodes.system.model.terms, nodes.system.solver
    by_axis = {}
    for t, term in enumerate(group for group in terms.groups if group.varies):
        first_slot = int(np.argmax(solver.slot_terms == t))
        spans = consecutive(block.q for block in term.covariances)
        for block, span in zip(term.covariances, spans, strict=True):
            if block.all_free and not block.axes_at_zero:
                for axis, column in enumerate(
                    range(span.start, span.stop), space.axes_of([block]).start
                ):
                    by_axis[axis] = first_slot + column, solver.firsts[t] + column
    return {axis: effects for axis, effects in by_axis.items() if space.axes[axis] == "log"}


def improved_start(nodes: SettledNodes, space: Space) -> Floats:
    point, by_axis = space.start(), _effects_by_axis(nodes, space)
    for _ in range(_UPDATES if by_axis else 0):
        theta = space.values(point[None])
        nodes.log_evidence(theta, corrected=False)
        at, farthest = nodes.settled(theta), 0.0
        solution = at.normal.solution
        for axis, (slot, effects) in by_axis.items():
            # The rows inform so many effects, but the coefficients take over a few of those.
            informed = at.precision[0] @ (solution.z[0, slot] * solution.own_covariances[0, slot])
            taken_over = at.normal.uncertain(solution.shifts[:1, effects] @ at.normal.axes[:1])
            informed += 1 - np.square(taken_over).sum()
            squares = 1 + np.square(at.means.effects[0, effects]).sum()
            step = np.nan_to_num(np.log(squares / informed) / 2).clip(-1, 1)
            point[axis] += step
            farthest = max(farthest, step * step * informed)
        if farthest < _NEAR:
            break
    return point
