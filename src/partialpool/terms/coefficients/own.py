"""A family's own parameters, such as sigma or a chance of zero, as hyperparameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np
from scipy.special import logit

from partialpool.data.design import INTERCEPT
from partialpool.data.labels import distinct
from partialpool.data.reduced import Linear, Reduced
from partialpool.likelihoods.base import Own
from partialpool.numerics.arrays import Bools, Floats, Ints, consecutive, sum_by
from partialpool.numerics.links import LOG, LOGIT, Link
from partialpool.spec.priors import Prior, Priors, default
from partialpool.terms.coefficients.basis import Basis, whiten
from partialpool.terms.coefficients.fixed import Coefficients
from partialpool.terms.priors.covariance import CENTRED
from partialpool.terms.priors.defaults import WIDTH, centred, column_steps, scale_prior
from partialpool.terms.priors.space import Block, Parameter, Scale, Space
from partialpool.terms.priors.thresholds import Thresholds

THRESHOLD = "threshold"
LEANING = "leaning to offset censoring"
_CENSORED_WIDTH = 2.0  # of the prior on the log of a spread or shape
_LARGEST_LOG = 300  # keeps the exp of a linear predictor finite and above zero
_LARGEST_LOGIT = 30  # keeps a chance from rounding to 1


@dataclass(frozen=True)
class Estimates:
    """Rough values of a family's own parameters, from which the default priors and the search start."""

    alone: Sequence[float]  # were all the response's spread noise
    fitted: Sequence[float]  # beside the coefficients and the groups' effects
    information: float = 1.0  # in a typical row, were there no overdispersion
    level: float = 0.0  # the centre of the intercept's prior
    spread: float = 0.0  # the SD of the groups' raw levels


class Probability(Scale):
    """A plug-in fit takes it as sin(u)^2, where 0 and 1 are ordinary points."""

    def decode_plugin(self, u: Floats) -> Floats:
        return np.sin(u) ** 2 * (1 - 1e-12) if self.axes else super().decode_plugin(u)

    def start(self, stretch: float, plugin: bool) -> Floats:
        if plugin and self.axes:
            return np.array([math.asin(self.guess**0.5)])
        return super().start(1, plugin)

    def smooth(self, values: Floats) -> Floats:
        return np.asarray(np.log((values.T + self.noise_floor) / (1 - values.T)))


class Chances(Coefficients):
    """The coefficients of the logit of a chance.

    The likelihood levels off as that logit falls, so it is no polynomial in the coefficients. It is
    close to one in the chances themselves of some `spanning_rows` (p, n).
    """

    def __init__(
        self,
        parameters: list[Parameter],
        basis: Basis,
        guess: Floats,
        centring: Floats,
        spanning_rows: Floats,
    ) -> None:
        super().__init__(parameters, basis, guess, centring)
        self.spanning_rows = spanning_rows

    def smooth(self, values: Floats) -> Floats:
        chances = LOGIT.value(self.predict(values, self.spanning_rows)).T
        return np.asarray(np.log((chances + 0.3) / (1.03 - chances)))


def _spanning_rows(x: Floats, is_zero: Bools, weights: Floats) -> Ints:
    """At most 2 p distinct rows of x (p, R).

    The first p span all rows, and favour those whose response is often zero. Each later one is the
    farthest from those before it.
    """
    examples, kinds = distinct(list(x.round(9)))
    zero_shares = (sum_by(kinds, weights * is_zero) + 1) / (sum_by(kinds, weights) + 2)
    x = x[:, examples]
    unspanned = x.copy()  # what the chosen rows leave of each, by Gram-Schmidt
    distances = np.full(len(examples), np.inf)  # squared, to the nearest chosen row
    chosen: list[int] = []
    for _ in range(min(len(examples), 2 * len(x))):
        if len(chosen) < len(x):
            squares = (unspanned * unspanned).sum(axis=0)
            # Among rows that add enough of a new direction, the share of zeros alone decides.
            best = int(np.argmax(np.minimum(squares / squares.max(), 0.1) * zero_shares))
            direction = unspanned[:, best] / (squares[best] ** 0.5 + 1e-300)
            unspanned -= np.outer(direction, direction @ unspanned)
        else:
            best = int(np.argmax(distances))
        chosen.append(best)
        distances = np.minimum(distances, ((x - x[:, [best]]) ** 2).sum(axis=0))
    return examples[chosen]


def _censored_prior(data: Reduced, own: Own, fitted: float) -> Prior:
    """On the spread or shape of censored measurements. It leans toward a smaller spread.

    Where few values are observed, the rows fix the level only in units of the spread. The level's wide
    prior would then favour a large spread by one power of it, and the lean takes that power back.
    tests/default_coverage.py measures the result.
    """
    censored_share = float(data.row_weights @ (data.censored != 0))
    lean = censored_share * _CENSORED_WIDTH**2 * (1 if own.kind == "shape" else -1)
    return default("log_normal", round(math.log(fitted) + lean, 2), _CENSORED_WIDTH)


def _scale(
    data: Reduced, own: Own, given: Priors, alone: float, fitted: float, noise: float
) -> Scale:
    """A parameter that is one number for all rows.

    `noise` is the overdispersion that would double a typical row's variance, in units of `alone`.
    """
    if own.kind == "probability":
        prior = given.find(own.name, None, "probability") or default("uniform", 0, 1)
        return Probability(
            Parameter(own.name, prior), fitted, noise_floor=1 / (data.weight + 1) ** 0.5
        )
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
    remark = LEANING if prior is leaning else ""
    noise_floor = alone * noise if own.kind == "excess" else 0.0
    return Scale(Parameter(own.name, prior, remark=remark), fitted, noise_floor)


def _coefficients(
    data: Reduced, own: Own, printed_x: Floats, given: Priors, fitted: float
) -> Coefficients:
    """A parameter that has a formula, whose columns `printed_x` (p, R) predict its log or logit."""
    columns = data.design.own[own.name]
    names = [f"{own.name}.{column.name}" for column in columns]
    priors = [given.find(name, "coef", "coefficient") for name in names]
    regression = replace(
        data, design=replace(data.design, fixed=columns), linear=Linear(printed_x, (), ())
    )
    basis, x = whiten(regression, priors, data.row_weights)
    free_columns = list(compress(columns, basis.free))

    spanning = None
    if own.kind == "probability" and len(x):
        # The axes are the logits of those rows, whose one-sided posteriors the integrators then follow.
        spanning = _spanning_rows(x, data.y == 0, data.count)
        from_logits = np.linalg.inv(x[:, spanning[: len(x)]].T)
        basis = replace(basis, transform=basis.transform @ from_logits)
        x = from_logits.T @ x

    if own.kind == "probability":
        start_level = float(logit(np.clip(fitted, 0.05, 0.95)))
        prior_level = 0.0
    else:
        start_level = prior_level = math.log(fitted)
    to_beta = basis.transform[basis.free]
    offset = basis.origin @ printed_x  # from the known coefficients
    centring, (for_one, for_offset) = centred(
        free_columns, to_beta, x, [data.one, offset], data.row_weights
    )
    steps = column_steps(data, free_columns)
    centres = centring @ to_beta @ (prior_level * for_one - for_offset)
    centres = np.round(centres * steps, 6) / steps + 0.0  # adding zero turns -0.0 into 0.0

    parameters = [Parameter(name, prior, "coef") for name, prior in zip(names, priors, strict=True)]
    for i, place in enumerate(np.flatnonzero(basis.free)):
        prior = priors[place] or default("normal", centres[i], WIDTH / steps[i])
        if not prior.default:  # the user's prior is on the coefficient as printed
            centring[i] = np.eye(len(free_columns))[i]
        remark = CENTRED if centring[i, i + 1 :].any() else ""
        parameters[place] = Parameter(names[place], prior, "coef", remark)
    guess = start_level * for_one - for_offset
    if spanning is None:
        return Coefficients(parameters, basis, guess, centring)
    return Chances(parameters, basis, guess, centring, printed_x[:, spanning])


def _thresholds(data: Reduced, given: Priors, rough: Estimates) -> Thresholds:
    guess = np.array(rough.fitted) - np.mean(rough.fitted)
    centre = 0 - round(rough.level, 6)  # minus the intercept's, and never -0.0
    usual = default("normal", centre, WIDTH * max(1, rough.spread, *abs(guess)))
    printed = []
    for own in data.likelihood.own:
        prior = given.find(own.name, THRESHOLD, "normal coefficient") or usual
        remark = CENTRED if prior.default and len(data.design.fixed) > 1 else ""
        printed.append(Parameter(own.name, prior, THRESHOLD, remark))
    return Thresholds(printed, guess)


@dataclass(frozen=True, eq=False)
class OwnParameters:
    """All of a family's own parameters. Its values (K, W) are those of its blocks, side by side."""

    specs: tuple[Own, ...]
    blocks: list[Block]  # one for each of `specs`, or one for all thresholds
    thresholds: Thresholds | None = None
    columns: dict[str, slice] = field(default_factory=dict)  # in Linear.own, of each formula

    @classmethod
    def of(cls, data: Reduced, given: Priors, rough: Estimates) -> "OwnParameters":
        specs = data.likelihood.own
        formulas = data.design.own
        if data.likelihood.ordered:
            thresholds = _thresholds(data, given, rough)
            return cls(specs, [thresholds], thresholds)
        columns = dict(zip(formulas, consecutive(map(len, formulas.values())), strict=True))
        noise = max(rough.information, 1e-12) ** -0.5
        blocks: list[Block] = []
        for own, alone, fitted in zip(specs, rough.alone, rough.fitted, strict=True):
            if data.linear.own is not None and own.name in columns:
                start = fitted
                if own.kind == "excess":  # its log must not start far below what noise hides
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
        """Lets sigma go to zero, since a term that can pass through every row may take all the noise."""
        if not (noise := self.noise):
            return self
        smaller = Scale(noise.parameters[0], guess=0.5 * noise.guess, noise_floor=0.3 * noise.guess)
        return replace(self, blocks=[smaller if block is noise else block for block in self.blocks])

    def at(self, values: Floats, columns: Floats | None, paired: bool = False) -> list[Floats]:
        """Each parameter (K, M or 1), in rows with these columns; or (K,), if node k goes with row k."""
        if self.thresholds:
            return list(values.T if paired else values.T[..., None])
        parameters = []
        by_block = zip(self.specs, self.blocks, self.space.split(values), strict=True)
        for own, block, block_values in by_block:
            if isinstance(block, Coefficients):
                assert columns is not None
                x = columns[self.columns[own.name]]
                beta = block.report(block_values)
                linear = np.einsum("pk,pk->k", beta, x) if paired else beta.T @ x
                link = link_of(own)
                highest = _LARGEST_LOG if link == LOG else _LARGEST_LOGIT
                parameters.append(link.value(np.clip(linear, -_LARGEST_LOG, highest)))
            else:
                parameters.append(block_values[:, 0] if paired else block_values)
        return parameters

    def with_intercept(self, given: Priors) -> Priors:
        """Where there are thresholds, the intercept's prior follows from theirs."""
        return given.replacing({INTERCEPT: self.thresholds.intercept}) if self.thresholds else given


def link_of(own: Own) -> Link:
    return LOGIT if own.kind == "probability" else LOG
