"""The coefficients of a model whose rows are not normal, with default priors from a rough fit."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from partialpool.data.design import INTERCEPT
from partialpool.data.labels import finest
from partialpool.data.reduced import Reduced
from partialpool.data.weights import REVERSED_MARKS
from partialpool.errors import InputError, quoted
from partialpool.likelihoods.counts import Counts
from partialpool.likelihoods.outcomes import OBSERVED
from partialpool.numerics.arrays import Bools, Floats, Ints, sum_by, triangular_root
from partialpool.spec.priors import Prior, Priors, default
from partialpool.spec.syntax import show
from partialpool.terms.basis import Basis, whiten
from partialpool.terms.covariance import CENTRED
from partialpool.terms.defaults import WIDTH, centred, column_steps
from partialpool.terms.fixed import Coefficients
from partialpool.terms.level import Level
from partialpool.terms.own import Estimates, OwnParameters
from partialpool.terms.rough_fit import Rough, RoughModel
from partialpool.terms.space import Parameter


@dataclass(frozen=True)
class GlmmDefaults:
    """For the free coefficients. Prior i is on centring[i] @ beta."""

    priors: list[Prior]
    centring: Floats
    guess: Floats  # of beta
    unit: float  # of the groups' SDs
    own: Estimates
    rough: Rough | None  # none is needed for counts that add up, without covariates

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls, data: Reduced, given: Priors, level: Level, basis: Basis, x: Floats, offset: Floats
    ) -> "GlmmDefaults":
        """`x` (free, R) are the basis's columns, and `offset` has the known coefficients in it."""
        columns, to_beta = (
            list(compress(data.design.fixed, basis.free)),
            basis.transform[basis.free],
        )
        steps, others = column_steps(data, columns), [data.one, offset]
        intercept: Bools = np.array([c.name == INTERCEPT for c in columns], dtype=bool)
        centring, (one, known) = centred(columns, to_beta, x, others, data.row_weights)
        gamma, sizes, sd, rough = level.value * one - known, np.zeros(len(columns)), 0.0, None
        alone = data.likelihood.guess(data.y, data.count, level.value, level.unit)
        own, unit = Estimates(alone, alone, 1, level.centre, level.spread), level.unit
        if not intercept.all() or not data.merging:
            # In the rough fit the priors are Cauchy, and the intercept's is all but flat.
            rows = (centring @ to_beta) * np.where(intercept, 0.1, steps)[:, None] / (WIDTH * unit)
            groups = finest(data.linear.codes)
            noise = [p.name for p in data.likelihood.own if not p.levels_off]
            if data.likelihood.pins and noise and given.find(noise[0], None, "scale") is None:
                _refuse_exact(data, x, offset, groups)
            plain = replace(data, linear=replace(data.linear, own=None))
            # A prior that the user gave has no say in the defaults, but a known value has.
            fixed = {key: p for key, p in given.given.items() if p and p.known is not None}
            space = OwnParameters.of(plain, Priors(fixed), own).space
            rough = RoughModel(data.outcomes, x, offset, groups, rows, gamma, unit).fit(space)
            gamma, sd, weights = rough.gamma, rough.variance**0.5, rough.information
            own = replace(own, fitted=rough.own.tolist(), information=_information(data, rough))
            weights = weights + 1e-20 * (weights.max() or 1)
            centring, (one, known) = centred(columns, to_beta, x, others, weights)
            sizes = np.abs(centring @ to_beta @ (gamma - level.value * one + known))
            if not data.likelihood.counts and not data.two_sided:  # limits hide some of the spread
                unit = max(unit, float(np.median(data.likelihood.width(data.size, *rough.own))))
        centres = centring @ to_beta @ (level.centre * one - known) * steps / unit
        centres = np.round(centres, 6) * unit / steps
        sizes = np.where(
            intercept, np.maximum(max(level.spread, level.reach), sizes * (not data.merging)), sizes
        )
        priors = [
            default("flat") if data.two_sided else default("normal", centre + 0.0, WIDTH * own_unit)
            for centre, own_unit in zip(centres, np.maximum(unit / steps, sizes), strict=True)
        ]
        own = replace(own, level=float(centres[intercept].sum()) if intercept.any() else own.level)
        return cls(priors, centring, to_beta @ gamma, max(unit, level.spread, sd), own, rough)

    def take(self, kept: Bools) -> "GlmmDefaults":
        priors, centring = list(compress(self.priors, kept)), self.centring[np.ix_(kept, kept)]
        return replace(self, priors=priors, centring=centring, guess=self.guess[kept])


def _information(data: Reduced, rough: Rough) -> float:
    """Of a typical count, were it as precise as a count can be. Those with more weigh more."""
    if not isinstance(likelihood := data.likelihood, Counts):
        return 1.0
    each = data.size * likelihood.unit_variance(likelihood.link.value(rough.eta))
    return float(each**2 @ data.count / (each @ data.count + 1e-300))


def _refuse_exact(data: Reduced, x: Floats, offset: Floats, codes: Ints | None) -> None:
    """Observed rows must differ from what the coefficients and their own group's level can match.

    If they don't, only a censored row whose limit rules that match out can show that there is noise.
    """
    marks = np.zeros(len(data.y)) if data.censored is None else data.censored
    observed, groups = marks == OBSERVED, 0
    columns = np.vstack([x, data.likelihood.rough(data.y, data.size) - offset])
    columns /= np.linalg.norm(columns, axis=1, keepdims=True) + 1e-300
    if codes is not None:
        rows = sum_by(codes, 1.0 * observed)
        columns -= [(sum_by(codes, c * observed) / np.maximum(rows, 1))[codes] for c in columns]
        groups, marks = int(np.count_nonzero(rows)), marks * (rows[codes] > 0)
    root = triangular_root(columns[:, observed])
    residuals = columns[-1] - np.linalg.lstsq(root[:, :-1], root[:, -1], 1e-9)[0] @ columns[:-1]
    noisy = np.linalg.norm(residuals[observed]) > 1e-13 or (marks * residuals > 1e-13).any()
    if noisy or data.count @ observed <= groups + len(x):
        return
    name = quoted(show(data.design.formula.response))
    if data.censored is None:
        raise InputError(
            f"The model fits {name} exactly: no noise is left to learn from. Check for copied or averaged rows."
        )
    raise InputError(
        f"The rows of {name} that are marked as observed show no noise at all, as if they were the end of "
        f"the test. {REVERSED_MARKS}"
    )


class GlmmCoefficients(Coefficients):
    """With orthogonal columns `x` (free, R), the `offset` that the known ones add, and the
    family's `own` parameters, since thresholds set the intercept's prior."""

    def __init__(
        self, data: Reduced, given: Priors, level: Level, defaults: GlmmDefaults | None = None
    ) -> None:
        def found(given: Priors) -> list[Prior | None]:
            return [given.find(column.name, "coef", "coefficient") for column in data.design.fixed]

        first = given
        if data.likelihood.ordered:
            alone = data.likelihood.guess(data.y, data.count, 0, 1)
            first = OwnParameters.of(data, given, Estimates(alone, alone)).with_intercept(given)
        basis, self.x = whiten(data, found(first), data.row_weights / level.unit**2)
        self.offset = data.offset + np.einsum("p,pr->r", basis.origin, data.linear.x)
        self.defaults = defaults or GlmmDefaults.of(data, given, level, basis, self.x, self.offset)
        self.own = OwnParameters.of(data, given, self.defaults.own)
        priors, centring = found(self.own.with_intercept(given)), np.eye(len(self.x))
        parameters = [
            Parameter(column.name, prior, "coef")
            for column, prior in zip(data.design.fixed, priors, strict=True)
        ]
        for i, place in enumerate(np.flatnonzero(basis.free)):
            prior = priors[place] or self.defaults.priors[i]
            if prior.default and prior.kind != "flat":
                centring[i] = self.defaults.centring[i]
            remark = CENTRED * bool(centring[i, i + 1 :].any())
            parameters[place] = replace(parameters[place], prior=prior, remark=remark)
        guess = np.linalg.solve(basis.transform[basis.free], self.defaults.guess)
        super().__init__(parameters, basis, guess, centring)
