"""Picks a few of many nodes, with new weights, that give the same integrals."""

import numpy as np

from partialpool.arrays import Floats
from partialpool.integrate.target import Nodes

_MOST = 160
_CANDIDATES = 4096


def thin(nodes: Nodes, fitted: Floats, held_out: Floats, tolerance: float) -> tuple[Nodes, float]:
    """Greedy non-negative least squares on the integrands `fitted` (F, K).

    The error is measured on `held_out` as well. The nodes come back whole if too many are needed.
    """
    goal, check = fitted @ nodes.weights, held_out @ nodes.weights
    pool = np.arange(0, len(nodes), len(nodes) // _CANDIDATES + 1)
    deviations = fitted[:, pool].T - goal
    # The last column asks that the weights sum to one.
    rows = np.hstack([deviations, np.full((len(pool), 1), 3.0)])
    wanted = np.append(np.zeros(len(goal)), 3.0)
    lengths = np.sqrt(np.einsum("kf,kf->k", rows, rows))
    chosen, residual = np.zeros(0, dtype=np.int64), wanted
    for _ in range(min(2 * _MOST, len(nodes))):
        scores = rows @ residual / lengths
        scores[chosen] = -np.inf
        chosen = np.append(chosen, scores.argmax())
        while True:
            gram = rows[chosen] @ rows[chosen].T
            gram[np.diag_indices_from(gram)] *= 1 + 1e-12
            weights = np.linalg.solve(gram, rows[chosen] @ wanted)
            if weights.min() > 0:
                break
            chosen = np.delete(chosen, weights.argmin())
        residual = wanted - weights @ rows[chosen]
        weights /= weights.sum()
        error = max(
            np.abs(weights @ deviations[chosen]).max(initial=0),
            1.5 * np.abs(held_out[:, pool[chosen]] @ weights - check).max(initial=0),
        )
        if error <= tolerance:
            return Nodes(nodes.points[pool[chosen]], weights), float(error)
        if len(chosen) >= min(_MOST, 0.7 * len(nodes)):
            break
    return nodes, 0.0
