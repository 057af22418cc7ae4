"""The one rule for default priors: each is WIDTH units wide. docs/priors.md states it for users.

For measurements the unit is the response's spread, on the link's scale. For counts it is 1. Where
rows may bound a value on one side only, the prior is normal, and a rough estimate of the parameter
itself is the unit if that is larger.
"""

import math
from collections.abc import Sequence

import numpy as np

from partialpool.data.design import Column
from partialpool.data.reduced import Reduced
from partialpool.numerics.arrays import Floats, sum_by, triangular_root
from partialpool.spec.priors import Prior, default
from partialpool.spec.syntax import Node, columns_of

WIDTH = 2.5
ROUNDS = 50  # of reweighting, at most


def scale_prior(unit: float, on_link: bool = False) -> Prior:
    """Groups that are all or nothing push an SD of logits without end, so its tail must be light."""
    return default("half_normal", WIDTH * unit) if on_link else default("half_t", 3, WIDTH * unit)


def response_spread(data: Reduced) -> float:
    """The SD of y, with a typical known error added. An error far beyond it has no say."""
    y = data.y - data.offset
    squared_one = data.one**2
    errors = 1 / data.size if data.design.formula.size is not None else np.zeros(1)  # as variances
    weights = np.ones(len(y))
    variance = math.inf
    for _ in range(ROUNDS):
        last = variance
        row_weights = weights * squared_one
        total = row_weights.sum()
        deviations = y - data.one * (np.einsum("r,r,r->", weights, y, data.one) / total)
        freedom = max(total - np.einsum("r,r->", row_weights, weights) / total, 1e-9 * total)
        variance = np.einsum("r,r,r->", weights, deviations, deviations) / freedom
        variance += (row_weights * errors).sum() / total
        if not errors.any() or variance > 0.95 * last:
            break
        weights = (variance / (variance + errors)) ** 2  # the efficient ones, for a variance
    return math.sqrt(variance)


def _net_of_lower(columns: Floats, made_of: list[set[str]], is_level: list[bool]) -> Floats:
    """Unit upper triangular U, such that `columns` = U' (what each adds to its lower ones).

    A lower one comes earlier and uses no other data: 1 and x for I(x^2), but not z. Levels of a
    category, which are marked in `is_level`, are not lower than each other.
    """
    net = columns.copy()
    upper = np.eye(len(columns))
    for k, uses in enumerate(made_of):
        lower = [
            j for j in range(k) if made_of[j] < uses or (made_of[j] == uses and not is_level[k])
        ]
        if lower:
            lengths = np.linalg.norm(net[lower], axis=1) + 1e-300
            upper[lower, k] = np.linalg.lstsq(net[lower].T / lengths, net[k])[0] / lengths
            net[k] -= upper[lower, k] @ net[lower]
    return upper


def _uses(column: Column) -> set[str]:
    return {name for variable, _ in column.parts for name in columns_of(variable)}


def _step(data: Reduced, variable: Node, earlier: Sequence[Node]) -> float:
    """Twice the median absolute deviation of a numeric variable's distinct values.

    That is 1 for a flag, however rare, and neither a far value nor a long tail moves it. Where
    most rows share one value far from the rest, the step is that gap, as for a flag.
    """
    values = data.variables[variable]
    lower = [
        data.variables[other] - data.variables[other].mean()
        for other in earlier
        if set(columns_of(other)) <= set(columns_of(variable))
    ]
    if lower:  # the step of I(x^2) is that of its curvature, wherever x has its origin
        slopes = np.linalg.lstsq(np.transpose(lower), values - values.mean())[0]
        values = values - sum(map(np.multiply, slopes, lower))
    values, kinds = np.unique(values, return_inverse=True)
    shares = sum_by(kinds, data.row_weights)
    median = np.median(values)
    step = 2 * np.median(np.abs(values - median))
    if 2 * shares.max() > shares.sum():
        step = max(step, abs(values[shares.argmax()] - median))
    return float(step or abs(values[0]) or 1)


def column_steps(data: Reduced, columns: Sequence[Column]) -> Floats:
    """A variable's step is net only of those that stand beside it in these columns."""
    used = {(column.owner, v) for column in columns for v in column.monomial}
    variables = data.design.formula.variables
    steps = {}
    for owner, v in used:
        earlier = [other for other in variables[: variables.index(v)] if (owner, other) in used]
        steps[owner, v] = _step(data, v, earlier)
    return np.array(
        [math.prod(sorted(steps[c.owner, v] for v in c.monomial)) for c in columns], float
    )


def centred(
    columns: Sequence[Column], to_beta: Floats, x: Floats, others: Sequence[Floats], weights: Floats
) -> tuple[Floats, Floats]:
    """The centring (p, p), and for each of `others` (R,) the gamma that best reproduces it.

    Default prior i is on centring[i] @ beta: the coefficient of column i net of its lower terms.
    `x` (p, R) are the columns in a basis whose coefficients gamma give beta = to_beta @ gamma.
    """
    root = triangular_root(np.vstack([x, *others]) * np.sqrt(weights))[: len(x)]
    x_root = root[:, : len(x)]
    made_of = [_uses(column) for column in columns]
    is_level = [any(level is not None for _, level in column.parts) for column in columns]
    centring = _net_of_lower((x_root @ np.linalg.inv(to_beta)).T, made_of, is_level)
    return centring, np.linalg.solve(x_root, root[:, len(x) :]).T
