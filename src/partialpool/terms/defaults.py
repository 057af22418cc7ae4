"""The one rule for default priors: each is WIDTH units wide. docs/priors.md states it for users.

On a logit or log scale the prior is normal, and its unit is 1 or, if that is larger, a rough
estimate of the parameter itself. For measurements the unit is the response's spread.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from partialpool.data.design import INTERCEPT, Column
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError
from partialpool.likelihoods.base import Likelihood
from partialpool.numerics.arrays import Bools, Floats, sum_by, triangular_root
from partialpool.spec.priors import Prior, default
from partialpool.spec.syntax import Node, columns_of
from partialpool.terms.basis import Basis
from partialpool.terms.rough_fit import rough_fit

WIDTH = 2.5
_MORE = 15  # chosen by tests/default_coverage.py
_ROUNDS = 50  # of reweighting, at most


def scale_prior(unit: float, on_link: bool = False) -> Prior:
    """Groups that are all or nothing push an SD of logits without end, so its tail must be light."""
    return default("half_normal", WIDTH * unit) if on_link else default("half_t", 3, WIDTH * unit)


def response_spread(data: Reduced) -> float:
    """The SD of y, with a typical known error added. An error far beyond it has no say."""
    y, squared_one = data.y - data.offset, data.one**2
    errors = 1 / data.size if data.design.formula.size is not None else np.zeros(1)
    weights, variance = np.ones(len(y)), math.inf
    for _ in range(_ROUNDS):
        each = weights * squared_one
        total, last = each.sum(), variance
        deviations = y - data.one * (np.einsum("r,r,r->", weights, y, data.one) / total)
        freedom = max(total - np.einsum("r,r->", each, weights) / total, 1e-9 * total)
        variance = np.einsum("r,r,r->", weights, deviations, deviations) / freedom
        variance += (each * errors).sum() / total
        if not errors.any() or variance > 0.95 * last:
            break
        weights = (variance / (variance + errors)) ** 2  # the efficient ones, for a variance
    return math.sqrt(variance)


@dataclass(frozen=True)
class Level:
    """The overall logit or log of some counts, and the SD of the groups' own about it.

    `centre`, that of the intercept's prior, is the level with _MORE events. Where events are
    few the prior then adds about half of one, as Jeffreys's does, and keeps upper limits honest.
    """

    value: float
    centre: float
    spread: float
    likelihood: Likelihood

    @classmethod
    def of(cls, data: Reduced, likelihood: Likelihood) -> "Level":
        """By the factor whose groups differ most."""
        if not data.size.any():
            raise InputError(f"No row has any {likelihood.size_name}. Check the data.")
        levels = [
            cls._of_groups(sum_by(codes, data.y), sum_by(codes, data.size), likelihood)
            for codes in data.linear.codes or [np.zeros(len(data.y), dtype=np.int64)]
        ]
        return max(levels, key=lambda level: level.spread)

    @classmethod
    def _of_groups(cls, y: Floats, size: Floats, likelihood: Likelihood) -> "Level":
        """No group weighs more than the median one, unless it takes more to expect one event."""
        y, size, bounded = y[size > 0], size[size > 0], likelihood.bounded
        median, most = np.partition(size, (len(size) - 1) // 2)[(len(size) - 1) // 2], math.inf
        for _ in range(_ROUNDS):
            weights, last = np.minimum(most / size, 1), most
            events = np.einsum("j,j->", weights, y) + 0.5
            total = np.einsum("j,j->", weights, size) + bounded
            mean, rest = events / total, (total - events) / total if bounded else 1.0
            most = max(median, 1 / (mean * rest))
            if most > 0.95 * min(last, size.max()):
                break
        own = (y + 0.5) / (size * mean + 0.5)
        if bounded:
            own *= (size * rest + 0.5) / (size - y + 0.5)
        spread = float(np.log(own).std(ddof=1)) if len(own) > 1 else 0.0
        centre = math.log((events + _MORE) / (total * rest + _MORE * bounded))
        return cls(math.log(mean / rest), centre, spread, likelihood)


def _net_of_lower(columns: Floats, made_of: list[set[str]], level: list[bool]) -> Floats:
    """Unit upper triangular U, such that `columns` = U' (what each adds to its lower ones).

    A lower one comes earlier and uses no other data: 1 and x for I(x^2), but not z. Levels of a
    category, which are marked in `level`, are not lower than each other.
    """
    net, turn = columns.copy(), np.eye(len(columns))
    for k, uses in enumerate(made_of):
        lower = [j for j in range(k) if made_of[j] < uses or (made_of[j] == uses and not level[k])]
        if lower:
            lengths = np.linalg.norm(net[lower], axis=1) + 1e-300
            turn[lower, k] = np.linalg.lstsq(net[lower].T / lengths, net[k])[0] / lengths
            net[k] -= turn[lower, k] @ net[lower]
    return turn


def _uses(column: Column) -> set[str]:
    return {name for variable, _ in column.parts for name in columns_of(variable)}


def _step(data: Reduced, variable: Node) -> float:
    """Twice the median absolute deviation of a numeric variable's distinct values.

    That is 1 for a flag, however rare, and neither a far value nor a long tail moves it. Where
    most rows share one value far from the rest, the step is that gap, as for a flag.
    """
    variables, values = data.design.formula.variables, data.variables[variable]
    lower = [
        data.variables[other] - data.variables[other].mean()
        for other in variables[: variables.index(variable)]
        if set(columns_of(other)) <= set(columns_of(variable))
    ]
    if lower:  # the step of I(x^2) is that of its curvature, wherever x has its origin
        slopes = np.linalg.lstsq(np.transpose(lower), values - values.mean())[0]
        values = values - sum(map(np.multiply, slopes, lower))
    values, kinds = np.unique(values, return_inverse=True)
    rows, middle = sum_by(kinds, data.row_weights), np.median(values)
    gap = abs(values[rows.argmax()] - middle) * (2 * rows.max() > rows.sum())
    return float(max(2 * np.median(np.abs(values - middle)), gap) or abs(values[0]) or 1)


def column_steps(data: Reduced, columns: Sequence[Column]) -> Floats:
    steps = {v: _step(data, v) for v in {v for column in columns for v in column.monomial}}
    return np.array([math.prod(sorted(steps[v] for v in c.monomial)) for c in columns], float)


@dataclass(frozen=True)
class CountDefaults:
    """For the free coefficients of a count model. Prior i is on centring[i] @ beta."""

    priors: list[Prior]
    centring: Floats
    guess: Floats  # of beta
    unit: float  # of the groups' SDs

    @classmethod
    def of(
        cls, data: Reduced, level: Level, basis: Basis, x: Floats, offset: Floats
    ) -> "CountDefaults":
        """`x` (free, R) are the basis's columns, and `offset` has the known coefficients in it."""
        columns = [c for c, free in zip(data.design.fixed, basis.free, strict=True) if free]
        to_beta = basis.transform[basis.free]
        steps = column_steps(data, columns)
        intercept: Bools = np.array([c.name == INTERCEPT for c in columns], dtype=bool)
        made_of = [_uses(column) for column in columns]
        levels = [any(part is not None for _, part in column.parts) for column in columns]

        def centred(weights: Floats) -> tuple[Floats, Floats, Floats]:
            """The centring; and the gamma that best gives 1, and the offset, in every row."""
            root = triangular_root(np.vstack([x, data.one, offset]) * np.sqrt(weights))[: len(x)]
            own = root[:, : len(x)]
            one, known = np.linalg.solve(own, root[:, len(x) :]).T
            return _net_of_lower((own @ np.linalg.inv(to_beta)).T, made_of, levels), one, known

        centring, one, known = centred(data.row_weights)
        gamma, sizes, sd = level.value * one - known, np.zeros(len(columns)), 1.0
        if not intercept.all():
            # In the rough fit the priors are Cauchy, and the intercept's is all but flat.
            rows = (centring @ to_beta) * np.where(intercept, 0.1, steps)[:, None] / WIDTH
            gamma, information, sd = rough_fit(data, level.likelihood, x, offset, rows, gamma)
            centring, one, known = centred(information + 1e-20 * information.max())
            sizes = np.abs(centring @ to_beta @ (gamma - level.value * one + known))
        centres = np.round(centring @ to_beta @ (level.centre * one - known) * steps, 6) / steps
        units = np.maximum(1 / steps, np.where(intercept, level.spread, sizes))
        priors = [
            default("normal", c + 0.0, WIDTH * unit) for c, unit in zip(centres, units, strict=True)
        ]
        return cls(priors, centring, to_beta @ gamma, max(1.0, level.spread, sd))

    def take(self, kept: Bools) -> "CountDefaults":
        priors = [prior for prior, keep in zip(self.priors, kept, strict=True) if keep]
        return CountDefaults(priors, self.centring[np.ix_(kept, kept)], self.guess[kept], self.unit)
