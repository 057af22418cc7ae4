"""Picks a few of many nodes, with new weights, that give the same integrals."""

import numpy as np

from partialpool.integrate.target import Nodes
from partialpool.numerics.arrays import Floats, Ints

_MOST, _STEPS = 300, 150
_MARGIN = 8
_CANDIDATES = 3000
_SUM = 3.0  # weight of the row that asks the weights to sum to one


def _refit(gram: Floats) -> tuple[Ints, Floats]:
    """Least squares for weights that make the rows vanish, dropping nodes that would go negative."""
    kept = np.arange(len(gram))
    while True:
        own = gram[kept[:, None], kept] + _SUM**2 + np.diag(1e-11 + 1e-14 * gram[kept, kept])
        weights = np.linalg.solve(own, np.full(len(kept), _SUM**2))
        if weights.min() > 0:
            return kept, weights
        kept = kept[weights > weights.min() / 2] if weights.min() < 0 else kept[weights > 0]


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
    pool = np.arange(0, len(nodes), len(nodes) // _CANDIDATES + 1)
    rows, checks = (f[:, pool].T - f @ nodes.weights for f in (fitted, held_out))
    joinable = np.arange(checks.shape[1]) % 2 == 0
    squares = np.einsum("kf,kf->k", rows, rows) + _SUM**2
    chosen: Ints = np.zeros(0, dtype=np.int64)
    weights: Floats = np.zeros(0)
    best: tuple[Nodes, float] = nodes, np.inf
    for _ in range(min(_STEPS, len(pool))):
        scores = (_SUM**2 * (1 - weights.sum()) - rows @ (weights @ rows[chosen])) / np.sqrt(
            squares
        )
        scores[chosen] = -np.inf
        chosen = np.append(
            chosen, np.argsort(scores)[-1 - min(len(chosen) // 8, len(pool) // 32) :]
        )
        kept, weights = _refit(rows[chosen] @ rows[chosen].T)
        chosen = chosen[kept]
        shares = weights / weights.sum()
        own, misses = np.abs(shares @ rows[chosen]).max(initial=0), np.abs(shares @ checks[chosen])
        error = float(max(own, 1.3 * misses.max(initial=0)))
        if error < best[1]:
            best = Nodes(nodes.points[pool[chosen]], shares), error
        if error <= tolerance / (_MARGIN if len(chosen) < cheap else 1) or len(chosen) >= _MOST:
            break
        if own < error / 3 and joinable.any():
            worst = np.argsort(misses * joinable)[-min(16, joinable.sum()) :]
            joinable[worst] = False
            rows = np.hstack([rows, checks[:, worst]])
            squares += np.einsum("kf,kf->k", checks[:, worst], checks[:, worst])
    return best[0], max(best[1], min(_MARGIN * best[1], tolerance))
