"""A start for the search of the mode, from a few of MacKay's (1992) updates of the SDs.

Each costs one node, where a step of Newton's method costs many.
"""

import numpy as np

from partialpool.engines.latent.nodes import SettledNodes
from partialpool.numerics.arrays import Floats, Ints, consecutive
from partialpool.terms.priors.space import Space

_UPDATES = 4
# The updates stop once every squared step, times the number of informed effects, is below this.
# The start is then within about one posterior SD, and Newton's method does the rest.
_NEAR = 0.3


def _effects_by_axis(nodes: SettledNodes, space: Space) -> dict[int, tuple[int, Ints]]:
    """For each axis that is a plain log SD: its slot in the rows, and its standard effects."""
    terms = nodes.system.model.terms
    solver = nodes.system.solver
    by_axis = {}
    for t, term in enumerate(group for group in terms.groups if group.varies):
        first_slot = int(np.argmax(solver.slot_terms == t))
        spans = consecutive(block.q for block in term.covariances)
        for block, span in zip(term.covariances, spans, strict=True):
            if block.all_free and not block.axes_at_zero:
                first_axis = space.axes_of([block]).start
                for axis, column in enumerate(range(span.start, span.stop), first_axis):
                    by_axis[axis] = first_slot + column, solver.firsts[t] + column
    return {axis: effects for axis, effects in by_axis.items() if space.axes[axis] == "log"}


def improved_start(nodes: SettledNodes, space: Space) -> Floats:
    point = space.start()
    by_axis = _effects_by_axis(nodes, space)
    if not by_axis:
        return point
    for _ in range(_UPDATES):
        theta = space.values(point[None])
        nodes.log_evidence(theta, corrected=False)  # This settles the node and stores it.
        ep = nodes.settled(theta)
        largest_square_step = 0.0
        solution = ep.normal.solution
        for axis, (slot, effects) in by_axis.items():
            # The update multiplies the variance by the standardised effects' sum of squares, over
            # the effective number that the rows inform. The coefficients take over a few of those.
            informed = ep.precision[0] @ (solution.z[0, slot] * solution.own_covariances[0, slot])
            taken_over = ep.normal.uncertain(solution.shifts[:1, effects] @ ep.normal.axes[:1])
            informed += 1 - np.square(taken_over).sum()
            squares = 1 + np.square(ep.means.effects[0, effects]).sum()
            step = np.nan_to_num(np.log(squares / informed) / 2).clip(-1, 1)
            point[axis] += step
            largest_square_step = max(largest_square_step, step * step * informed)
        if largest_square_step < _NEAR:
            break
    return point
