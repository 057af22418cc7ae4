"""The coefficients of a model whose rows are not normal, with default priors from a rough fit."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from partialpool.data.columns.weights import REVERSED_MARKS
from partialpool.data.design import INTERCEPT
from partialpool.data.labels import finest
from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, quoted
from partialpool.likelihoods.counts import Counts
from partialpool.likelihoods.outcomes import OBSERVED
from partialpool.numerics.arrays import Bools, Floats, Ints, sum_by, triangular_root
from partialpool.spec.priors import Prior, Priors, default
from partialpool.spec.syntax import show
from partialpool.terms.coefficients.basis import Basis, whiten
from partialpool.terms.coefficients.fixed import Coefficients
from partialpool.terms.coefficients.own import Estimates, OwnParameters
from partialpool.terms.priors.covariance import CENTRED
from partialpool.terms.priors.defaults import WIDTH, centred, column_steps
from partialpool.terms.priors.level import Level
from partialpool.terms.priors.rough_fit import Rough, RoughModel
from partialpool.terms.priors.space import Parameter, Space

_INTERCEPT_STEP = 0.1  # so small that the intercept's prior in the rough fit is all but flat
_ROUNDING = 1e-13  # a residual below this share of the response's length is no noise


@dataclass(frozen=True)
class GlmmDefaults:
    """For the free coefficients. Prior i is on centring[i] @ beta."""

    priors: list[Prior]
    centring: Floats
    guess: Floats  # of beta
    unit: float  # of the default priors on the groups' SDs
    own: Estimates  # of the family's own parameters
    rough: Rough | None  # none is needed for counts that add up, without covariates

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls, data: Reduced, given: Priors, level: Level, basis: Basis, x: Floats, offset: Floats
    ) -> "GlmmDefaults":
        """`x` (free, R) are the basis's columns, and `offset` has the known coefficients in it."""
        columns = list(compress(data.design.fixed, basis.free))
        to_beta = basis.transform[basis.free]
        steps = column_steps(data, columns)
        is_intercept: Bools = np.array([c.name == INTERCEPT for c in columns], dtype=bool)

        def centre_by(weights: Floats) -> tuple[Floats, Floats]:
            """The centring, and the gammas that best reproduce a constant 1 and the offset."""
            return centred(columns, to_beta, x, [data.one, offset], weights)

        # Without a rough fit, the guess is that every row has the overall level.
        centring, (for_one, for_offset) = centre_by(data.row_weights)
        gamma = level.value * for_one - for_offset
        alone = data.likelihood.guess(data.y, data.count, level.value, level.unit)
        own = Estimates(alone, alone, level=level.centre, spread=level.spread)
        unit = level.unit
        sizes = np.zeros(len(columns))  # how far each centred coefficient lies from that guess
        group_sd = 0.0
        rough = None

        if not is_intercept.all() or not data.merging:
            rough_steps = np.where(is_intercept, _INTERCEPT_STEP, steps)
            prior_rows = (centring @ to_beta) * rough_steps[:, None] / (WIDTH * unit)
            groups = finest(data.linear.codes)
            if _noise_may_vanish(data, given):
                _refuse_exact(data, x, offset, groups)
            model = RoughModel(data.outcomes, x, offset, groups, prior_rows, gamma, unit)
            rough = model.fit(_rough_space(data, given, own))
            gamma = rough.gamma
            group_sd = rough.variance**0.5
            own = replace(own, fitted=rough.own.tolist(), information=_information(data, rough))
            # The predictors are centred anew, where the rows are most informative.
            weights = rough.information + 1e-20 * (rough.information.max() or 1)
            centring, (for_one, for_offset) = centre_by(weights)
            sizes = np.abs(centring @ to_beta @ (gamma - level.value * for_one + for_offset))
            if not data.likelihood.counts and not data.two_sided:  # limits hide some of the spread
                unit = max(unit, float(np.median(data.likelihood.width(data.size, *rough.own))))

        centres = centring @ to_beta @ (level.centre * for_one - for_offset)
        centres = np.round(centres * steps / unit, 6) * unit / steps
        least_intercept_unit = max(level.spread, level.reach)
        if data.merging:
            sizes[is_intercept] = least_intercept_unit
        else:
            sizes[is_intercept] = np.maximum(least_intercept_unit, sizes[is_intercept])
        widths = WIDTH * np.maximum(unit / steps, sizes)
        priors = [
            # Adding zero turns -0.0 into 0.0.
            default("flat") if data.two_sided else default("normal", centre + 0.0, width)
            for centre, width in zip(centres, widths, strict=True)
        ]
        if is_intercept.any():
            own = replace(own, level=float(centres[is_intercept].sum()))
        return cls(priors, centring, to_beta @ gamma, max(unit, level.spread, group_sd), own, rough)

    def take(self, kept: Bools) -> "GlmmDefaults":
        priors = list(compress(self.priors, kept))
        centring = self.centring[np.ix_(kept, kept)]
        return replace(self, priors=priors, centring=centring, guess=self.guess[kept])


def _rough_space(data: Reduced, given: Priors, estimates: Estimates) -> Space:
    """The family's own parameters for the rough fit, where each is one number for all rows.

    A prior that the user gave has no say in the defaults, but a known value has.
    """
    without_formulas = replace(data, linear=replace(data.linear, own=None))
    known = {key: prior for key, prior in given.given.items() if prior and prior.known is not None}
    return OwnParameters.of(without_formulas, Priors(known), estimates).space


def _information(data: Reduced, rough: Rough) -> float:
    """About eta in a typical count, without overdispersion. Rows with more of it weigh more."""
    likelihood = data.likelihood
    if not isinstance(likelihood, Counts):
        return 1.0
    by_row = data.size * likelihood.unit_variance(likelihood.link.value(rough.eta))
    return float(by_row**2 @ data.count / (by_row @ data.count + 1e-300))


def _noise_may_vanish(data: Reduced, given: Priors) -> bool:
    """Whether rows are measurements whose noise has no prior from the user."""
    noise = [own.name for own in data.likelihood.own if not own.levels_off]
    return bool(data.likelihood.pins and noise and given.find(noise[0], None, "scale") is None)


def _refuse_exact(data: Reduced, x: Floats, offset: Floats, codes: Ints | None) -> None:
    """Observed rows must differ from what the coefficients and their own group's level can match.

    If they don't, only a censored row whose limit rules that match out can show that there is noise.
    """
    censoring = np.zeros(len(data.y)) if data.censored is None else data.censored
    observed = censoring == OBSERVED
    columns = np.vstack([x, data.likelihood.rough(data.y, data.size) - offset])
    columns /= np.linalg.norm(columns, axis=1, keepdims=True) + 1e-300
    groups = 0
    if codes is not None:
        counts = sum_by(codes, 1.0 * observed)
        columns -= [(sum_by(codes, c * observed) / np.maximum(counts, 1))[codes] for c in columns]
        groups = int(np.count_nonzero(counts))
        # A group without an observed row can take any level, so its limits rule nothing out.
        censoring = np.where(counts[codes] > 0, censoring, 0)
    root = triangular_root(columns[:, observed])
    slopes = np.linalg.lstsq(root[:, :-1], root[:, -1], rcond=1e-9)[0]
    residuals = columns[-1] - slopes @ columns[:-1]
    misses_observed = np.linalg.norm(residuals[observed]) > _ROUNDING
    breaks_limit = (censoring * residuals > _ROUNDING).any()
    no_spare_rows = data.count @ observed <= groups + len(x)
    if misses_observed or breaks_limit or no_spare_rows:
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
        for_basis = given
        if data.likelihood.ordered:  # known thresholds make the intercept known
            alone = data.likelihood.guess(data.y, data.count, 0, 1)
            for_basis = OwnParameters.of(data, given, Estimates(alone, alone)).with_intercept(given)
        weights = data.row_weights / level.unit**2
        basis, self.x = whiten(data, _given_priors(data, for_basis), weights)
        self.offset = data.offset + np.einsum("p,pr->r", basis.origin, data.linear.x)
        self.defaults = defaults or GlmmDefaults.of(data, given, level, basis, self.x, self.offset)
        self.own = OwnParameters.of(data, given, self.defaults.own)

        priors = _given_priors(data, self.own.with_intercept(given))
        parameters = [
            Parameter(column.name, prior, "coef")
            for column, prior in zip(data.design.fixed, priors, strict=True)
        ]
        centring = np.eye(len(self.x))  # the user's priors are on the coefficients as printed
        for i, place in enumerate(np.flatnonzero(basis.free)):
            prior = priors[place] or self.defaults.priors[i]
            if prior.default and prior.kind != "flat":
                centring[i] = self.defaults.centring[i]
            remark = CENTRED if centring[i, i + 1 :].any() else ""
            parameters[place] = replace(parameters[place], prior=prior, remark=remark)
        guess = np.linalg.solve(basis.transform[basis.free], self.defaults.guess)
        super().__init__(parameters, basis, guess, centring)


def _given_priors(data: Reduced, given: Priors) -> list[Prior | None]:
    return [given.find(column.name, "coef", "coefficient") for column in data.design.fixed]
