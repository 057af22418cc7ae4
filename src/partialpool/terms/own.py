"""A family's own parameters, such as sigma or a chance of zero, as hyperparameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import logit

from partialpool.data.design import INTERCEPT
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear, Reduced
from partialpool.likelihoods.base import Own
from partialpool.numerics.arrays import Bools, Floats, Ints, consecutive, sum_by
from partialpool.numerics.links import LOG, LOGIT, Link
from partialpool.spec.priors import Prior, Priors, default
from partialpool.terms.basis import Basis, whiten
from partialpool.terms.covariance import CENTRED
from partialpool.terms.defaults import WIDTH, centred, column_steps, scale_prior
from partialpool.terms.fixed import Coefficients
from partialpool.terms.space import Block, Parameter, Scale, Space
from partialpool.terms.thresholds import Thresholds

THRESHOLD = "threshold"
LEANING = "leaning to offset censoring"
_CENSORED_WIDTH = 2.0  # of the prior on the log of a spread or shape


@dataclass(frozen=True)
class Estimates:
    """Rough values, from which the default priors and the search start."""

    alone: Sequence[float]  # were all the response's spread noise
    fitted: Sequence[float]
    information: float = 1.0  # in a typical row, were there no excess
    level: float = 0.0  # the centre of the intercept's prior
    spread: float = 0.0  # of the groups' own levels


class Probability(Scale):
    def decode_plugin(self, u: Floats) -> Floats:
        return np.sin(u) ** 2 * (1 - 1e-12) if self.axes else super().decode_plugin(u)

    def start(self, stretch: float, plugin: bool) -> Floats:
        if plugin and self.axes:
            return np.array([math.asin(self.guess**0.5)])
        return super().start(1, plugin)

    def smooth(self, values: Floats) -> Floats:
        return np.asarray(np.log((values.T + self.noise_floor) / (1 - values.T)))


class Chances(Coefficients):
    """Of the logit of a chance. The likelihood levels off as that falls, which no polynomial in the
    coefficients follows. In the chances of some rows themselves it is close to one."""

    def __init__(
        self,
        parameters: list[Parameter],
        basis: Basis,
        guess: Floats,
        centring: Floats,
        rows: Floats,
    ) -> None:
        super().__init__(parameters, basis, guess, centring)
        self.some_rows = rows

    def smooth(self, values: Floats) -> Floats:
        chances = LOGIT.value(self.predict(values, self.some_rows)).T
        return np.asarray(np.log((chances + 0.3) / (1.03 - chances)))


def _spread_rows(x: Floats, zero: Bools, weights: Floats) -> Ints:
    """Distinct rows of x (p, R), at most 2 p. The first p span all, and favour those with many zeros;
    each later one is the farthest from those before it."""
    rows, kinds = distinct(list(x.round(9)))
    shares = (sum_by(kinds, weights * zero) + 1) / (sum_by(kinds, weights) + 2)
    x, chosen = x[:, rows], list[int]()
    left, gaps = x.copy(), np.full(len(rows), np.inf)
    for turn in range(min(len(rows), 2 * len(x))):
        lengths = (left * left).sum(axis=0)
        apart = np.minimum(lengths / lengths.max(), 0.1) * shares if turn < len(x) else gaps
        chosen.append(int(np.argmax(apart)))
        gaps = np.minimum(gaps, ((x - x[:, chosen[-1:]]) ** 2).sum(axis=0))
        unit = left[:, chosen[-1]] / (lengths[chosen[-1]] ** 0.5 + 1e-300)
        left -= np.outer(unit, unit @ left) * (turn < len(x))
    return rows[chosen]


def _censored_prior(data: Reduced, own: Own, fitted: float) -> Prior:
    """On the spread or shape of censored measurements. It leans toward a smaller spread.

    Where few values are observed, the rows fix the level only in units of the spread. The level's wide
    prior would then favour a large spread by one power of it, and the lean takes that power back.
    tests/default_coverage.py measures the result.
    """
    censored = float(data.row_weights @ (data.censored != 0))
    lean = censored * _CENSORED_WIDTH**2 * (1 if own.kind == "shape" else -1)
    return default("log_normal", round(math.log(fitted) + lean, 2), _CENSORED_WIDTH)


def _scale(
    data: Reduced, own: Own, given: Priors, alone: float, fitted: float, noise: float
) -> Scale:
    """`noise` is the excess that would double a typical row's variance, in units of `alone`."""
    if own.kind == "probability":
        prior = given.find(own.name, None, "probability") or default("uniform", 0, 1)
        return Probability(Parameter(own.name, prior), fitted, 1 / (data.weight + 1) ** 0.5)
    leaning = None
    if own.levels_off:  # degrees of freedom, nine times in ten from 2 to 50
        usual = default("log_normal", 2.3, 1)
    elif data.censored is not None and own.kind != "excess":
        usual = leaning = _censored_prior(data, own, fitted)
    elif own.kind == "shape":
        usual = default("log_normal", round(math.log(fitted), 2), 1)
    elif data.two_sided:
        usual = scale_prior(alone)
    else:
        usual = scale_prior(max(alone, fitted), on_link=True)
    prior = given.find(own.name, None, "scale") or usual
    remark = LEANING * (prior is leaning)
    return Scale(
        Parameter(own.name, prior, remark=remark), fitted, alone * noise * (own.kind == "excess")
    )


def _coefficients(data: Reduced, own: Own, x: Floats, given: Priors, fitted: float) -> Coefficients:
    """Of the parameter's log or logit."""
    columns = data.design.own[own.name]
    names = [f"{own.name}.{column.name}" for column in columns]
    priors = [given.find(name, "coef", "coefficient") for name in names]
    alone = replace(data, design=replace(data.design, fixed=columns), linear=Linear(x, (), ()))
    basis, x = whiten(alone, priors, data.row_weights)
    free = [column for column, kept in zip(columns, basis.free, strict=True) if kept]
    if (chance := own.kind == "probability") and len(x):
        # The axes are the logits of those rows, whose one-sided posteriors the integrators then follow.
        some = _spread_rows(x, data.y == 0, data.count)
        turn = np.linalg.inv(x[:, some[: len(x)]].T)
        basis, x = replace(basis, transform=basis.transform @ turn), turn.T @ x
    to_beta, others = basis.transform[basis.free], [data.one, basis.origin @ alone.linear.x]
    centring, (one, known) = centred(free, to_beta, x, others, data.row_weights)
    steps = column_steps(data, free)
    level = float(logit(np.clip(fitted, 0.05, 0.95))) if chance else math.log(fitted)
    centres = np.round(centring @ to_beta @ (level * (not chance) * one - known) * steps, 6) / steps
    parameters = [Parameter(name, prior, "coef") for name, prior in zip(names, priors, strict=True)]
    for i, place in enumerate(np.flatnonzero(basis.free)):
        prior = priors[place] or default("normal", centres[i] + 0.0, WIDTH / steps[i])
        centring[i] = centring[i] if prior.default else np.arange(len(free)) == i
        remark = CENTRED * bool(centring[i, i + 1 :].any())
        parameters[place] = Parameter(names[place], prior, "coef", remark)
    block = parameters, basis, level * one - known, centring
    return Chances(*block, alone.linear.x[:, some]) if chance and len(x) else Coefficients(*block)


def _thresholds(data: Reduced, given: Priors, rough: Estimates) -> Thresholds:
    guess = np.array(rough.fitted) - np.mean(rough.fitted)
    usual = default("normal", 0 - round(rough.level, 6), WIDTH * max(1, rough.spread, *abs(guess)))
    printed = []
    for own in data.likelihood.own:
        prior = given.find(own.name, THRESHOLD, "normal coefficient") or usual
        remark = CENTRED * (prior.default and len(data.design.fixed) > 1)
        printed.append(Parameter(own.name, prior, THRESHOLD, remark))
    return Thresholds(printed, guess)


@dataclass(frozen=True, eq=False)
class OwnParameters:
    """Its values (K, W) are those of its blocks."""

    specs: tuple[Own, ...]
    blocks: list[Block]  # one for each of `specs`, or one for all thresholds
    thresholds: Thresholds | None = None
    columns: dict[str, slice] = field(default_factory=dict)  # of each that has a formula

    @classmethod
    def of(cls, data: Reduced, given: Priors, rough: Estimates) -> "OwnParameters":
        specs, formulas = data.likelihood.own, data.design.own
        if data.likelihood.ordered:
            thresholds = _thresholds(data, given, rough)
            return cls(specs, [thresholds], thresholds)
        columns = dict(zip(formulas, consecutive(map(len, formulas.values())), strict=True))
        noise = max(rough.information, 1e-12) ** -0.5
        blocks: list[Block] = []
        for own, alone, fitted in zip(specs, rough.alone, rough.fitted, strict=True):
            if data.linear.own is not None and own.name in columns:
                start = fitted
                if own.kind == "excess":  # whose log must not start far below what shows
                    start = max(fitted, alone * min(noise, 1) / 3)
                x = data.linear.own[columns[own.name]]
                blocks.append(_coefficients(data, own, x, given, start))
            else:
                blocks.append(_scale(data, own, given, alone, fitted, noise))
        return cls(specs, blocks, None, columns)

    @cached_property
    def space(self) -> Space:
        return Space(self.blocks)

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks)

    @property
    def noise(self) -> Scale | None:
        """sigma, if it is one number for all rows."""
        pairs = zip(self.specs, self.blocks, strict=False)
        return next((b for own, b in pairs if own.kind == "spread" and isinstance(b, Scale)), None)

    def with_vanishing_noise(self) -> "OwnParameters":
        """For beside a term that can pass through every row, and so may take all the noise."""
        if not (noise := self.noise):
            return self
        smaller = Scale(noise.parameters[0], guess=0.5 * noise.guess, noise_floor=0.3 * noise.guess)
        return replace(self, blocks=[smaller if block is noise else block for block in self.blocks])

    def at(self, values: Floats, columns: Floats | None, paired: bool = False) -> list[Floats]:
        """Each parameter (K, M or 1), in rows with these columns; or (K,), if node k goes with row k."""
        if self.thresholds:
            return list(values.T if paired else values.T[..., None])
        found = []
        for own, block, part in zip(self.specs, self.blocks, self.space.split(values), strict=True):
            if isinstance(block, Coefficients):
                assert columns is not None
                x, beta = columns[self.columns[own.name]], block.report(part)
                linear = np.einsum("pk,pk->k", beta, x) if paired else beta.T @ x
                found.append(
                    link_of(own).value(np.clip(linear, -300, 300 if link_of(own) == LOG else 30))
                )
            else:
                found.append(part[:, 0] if paired else part)
        return found

    def with_intercept(self, given: Priors) -> Priors:
        """Beside thresholds, its prior follows from theirs."""
        return given.replacing({INTERCEPT: self.thresholds.intercept}) if self.thresholds else given


def link_of(own: Own) -> Link:
    return LOGIT if own.kind == "probability" else LOG
