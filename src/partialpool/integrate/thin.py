"""Picks a few of many nodes, with new weights, that give the same integrals.

Each integrand is centred on its integral over all nodes. The new weights w > 0 then minimise

    sum over integrands f of (sum_k w_k f_k)² + _SUM² (sum_k w_k - 1)²
"""

import numpy as np

from partialpool.integrate.target import Nodes
from partialpool.numerics.arrays import Floats, Ints

_MOST_NODES = 300
_MOST_STEPS = 150
_MARGIN = 8  # by which an integrand that was not measured may be further off than those that were
_CANDIDATES = 3000  # the most nodes to choose from
_SUM = 3.0  # weight of the row that asks the weights to sum to one


def _refit(gram: Floats) -> tuple[Ints, Floats]:
    """The nodes that keep a positive weight, and those weights, from the nodes' Gram matrix."""
    kept = np.arange(len(gram))
    while True:
        ridge = np.diag(1e-11 + 1e-14 * gram[kept, kept])
        system = gram[kept[:, None], kept] + _SUM**2 + ridge
        weights = np.linalg.solve(system, np.full(len(kept), _SUM**2))
        if weights.min() > 0:
            return kept, weights
        # Only the most negative are dropped, as the others may turn positive without them.
        threshold = weights.min() / 2 if weights.min() < 0 else 0
        kept = kept[weights > threshold]


def thin(
    nodes: Nodes, fitted: Floats, held_out: Floats, tolerance: float, cheap: float
) -> tuple[Nodes, float]:
    """Greedy non-negative least squares on the integrands `fitted` (F, K). Also gives the error.

    That is measured on `held_out` too. If only those are missed, the worst of them are fitted as
    well; half of them never are, so that the measure stays honest. If the tolerance is out of
    reach, the best nodes found come back.

    An integrand that is in neither set can be several times further off, so up to `cheap` nodes
    are spent on a margin for that.
    """
    candidates = np.flatnonzero(nodes.weights)[:: len(nodes) // _CANDIDATES + 1]
    # These have a row for each candidate, and a column for each centred integrand.
    rows = fitted[:, candidates].T - fitted @ nodes.weights
    checks = held_out[:, candidates].T - held_out @ nodes.weights
    joinable = np.arange(checks.shape[1]) % 2 == 0
    squares = np.einsum("kf,kf->k", rows, rows) + _SUM**2
    chosen: Ints = np.zeros(0, dtype=np.int64)
    weights: Floats = np.zeros(0)
    best_nodes = nodes
    best_error = np.inf
    for _ in range(min(_MOST_STEPS, len(candidates))):
        # The candidates that correlate most with what is still missed join the chosen ones.
        descent = _SUM**2 * (1 - weights.sum()) - rows @ (weights @ rows[chosen])
        scores = descent / np.sqrt(squares)
        scores[chosen] = -np.inf
        joining = 1 + min(len(chosen) // 8, len(candidates) // 32)
        chosen = np.append(chosen, np.argsort(scores)[-joining:])
        kept, weights = _refit(rows[chosen] @ rows[chosen].T)
        chosen = chosen[kept]

        shares = weights / weights.sum()
        fitted_error = np.abs(shares @ rows[chosen]).max(initial=0)
        misses = np.abs(shares @ checks[chosen])
        error = float(max(fitted_error, 1.3 * misses.max(initial=0)))
        if error < best_error:
            best_nodes = Nodes(nodes.points[candidates[chosen]], shares)
            best_error = error
        aim = tolerance / _MARGIN if len(chosen) < cheap else tolerance
        if error <= aim or len(chosen) >= _MOST_NODES:
            break
        if fitted_error < error / 3 and joinable.any():
            worst = np.argsort(misses * joinable)[-min(16, joinable.sum()) :]
            joinable[worst] = False
            rows = np.hstack([rows, checks[:, worst]])
            squares += np.einsum("kf,kf->k", checks[:, worst], checks[:, worst])
    # The stated error includes the margin, as far as the tolerance has room for it.
    return best_nodes, max(best_error, min(_MARGIN * best_error, tolerance))
