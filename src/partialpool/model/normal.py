"""y = x.beta + z.u + normal noise; or the same for the logs of lognormal rows."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.errors import InputError, quoted
from partialpool.model.base import Model, Printed, as_printed
from partialpool.model.normal_data import NormalData, typical
from partialpool.model.tails import effects_decay
from partialpool.model.values import GroupValue, group_values_of
from partialpool.numerics.arrays import Floats, Ints
from partialpool.request import Request
from partialpool.spec.priors import Prior, default
from partialpool.spec.syntax import Name
from partialpool.terms.base import Scaling
from partialpool.terms.coefficients.own import OwnParameters
from partialpool.terms.collection import Terms, processes
from partialpool.terms.group_noise import GroupNoise
from partialpool.terms.groups import Groups
from partialpool.terms.priors.covariance import covariances, link_noise
from partialpool.terms.priors.defaults import scale_prior
from partialpool.terms.priors.space import Parameter, Scale
from partialpool.terms.smooth import smooths

_VARIANCE_NAME = re.compile(
    r"v|vi|v_i|(.*[_. ])?(var|vars|variance|variances)([_. ].*)?", re.IGNORECASE
)
_ERROR_NAME = re.compile(r"sei|stderr|(.*[_. ])?(se|sd|std_?err(or)?)", re.IGNORECASE)


@dataclass(frozen=True, eq=False, kw_only=True)
class NormalModel(Model):
    prepared: NormalData
    coefficient_priors: list[Prior | None]

    @classmethod
    def of(
        cls, request: Request, data: Reduced, prepared: NormalData | None = None
    ) -> "NormalModel":
        priors = _coefficient_priors(request, data)
        prepared = prepared or NormalData.of(data, priors)
        noise = None if request.formula.size else _noise(request, prepared)
        terms = _terms(request, prepared, noise.guess if noise else 1.0)
        if noise and not terms.varying and data.factors:
            residual_sd = float(np.linalg.norm(prepared.columns[-1])) / math.sqrt(data.weight)
            noise = Scale(noise.parameters[0], noise.prior.known or residual_sd or 1.0)
        own = OwnParameters(data.likelihood.own, [noise] if noise else [])
        has_path = any(term.varies for term in terms.processes)
        if has_path:
            own = own.with_vanishing_noise()
        blocks = {term.factor: term.covariances for term in terms.groups}
        link_noise(data, blocks, sigma=None if has_path else noise)
        group_values = group_values_of(data)
        group_noise = GroupNoise(data, request.priors) if request.own_noise else None
        if group_noise:
            group_values.append(GroupValue(group_noise.factor, 0, "sigma", "sigma"))
        return cls(
            request=request,
            data=data,
            terms=terms,
            own=own,
            group_values=sorted(group_values, key=lambda value: value.factor),
            group_noise=group_noise,
            prepared=prepared,
            coefficient_priors=priors,
        )

    def under(self, request: Request) -> "NormalModel":
        same_coefficients = _coefficient_priors(request, self.data) == self.coefficient_priors
        return self.of(request, self.data, self.prepared if same_coefficients else None)

    @cached_property
    def printed(self) -> Printed:
        pairs = zip(self.data.design.fixed, self.coefficient_priors, strict=True)
        parameters = [Parameter(c.name, prior or default("flat"), "coef") for c, prior in pairs]
        return as_printed(parameters, self.own)

    @property
    def has_group_scales(self) -> bool:
        """Whether each group has a scale of its own: its noise, or that of a Student-t effect."""
        return bool(self.group_noise or self.request.effects_df)

    @property
    def obstacle(self) -> str:
        if not self.has_group_scales:
            return ""
        if len(self.data.factors) > 1:
            return "several factors come with Student-t effects or per-group noise"
        others = ["s" for _ in self.terms.smooths]
        others += [process.kind for process in self.request.formula.processes]
        if others:
            return f"{others[0]}() comes with Student-t effects or per-group noise"
        if self.request.effects_df and (self.group_noise or len(self.terms.blocks) > 1):
            return "each group has more than one scale of its own"
        return ""

    def decay(self, grown: tuple[Scale, ...]) -> float:
        if self.group_noise and grown == tuple(self.group_noise.scales):
            return self.group_noise.dimensions(self.data)
        flat = [parameter.flat for parameter in self.printed.parameters]
        if self.own.noise in grown:
            return self.data.weight - sum(flat)
        whitened = self.prepared.columns[:-1]
        all_flat = sum(flat) == len(whitened)
        x = whitened / np.sqrt(self.data.size) if all_flat else self.data.linear.x[flat]
        return effects_decay(self.data, self.terms, grown, x)

    def traits(self, value: GroupValue) -> list[Floats]:
        """How much a group's rows say of its effect, what they say, and perhaps how noisy they are."""
        if self.pinned:
            return []
        projection = self.prepared.projections[value.factor]
        traits = []
        if len(projection.r):
            weight = projection.r[value.column, value.column]
            score = projection.c[value.column, -1]
            traits = [weight, score, score / (np.abs(weight) + 1e-100)]
        if self.has_group_scales:
            traits.append(projection.within[-1, -1] / self.data.factors[value.factor].weight)
        return traits

    def notes(self) -> list[str]:
        return [*super().notes(), *_error_notes(self.data)]


def _coefficient_priors(request: Request, data: Reduced) -> list[Prior | None]:
    return [request.priors.find(c.name, "coef", "normal coefficient") for c in data.design.fixed]


def _noise(request: Request, prepared: NormalData) -> Scale:
    prior = request.priors.find("sigma", None, "scale") or scale_prior(prepared.spread)
    if prior.known == 0:
        raise InputError("sigma can't be zero: without noise there is nothing to pool.")
    variances = [fit.squares / fit.freedom for fit in prepared.withins if fit.freedom > 0]
    guess = prior.known or math.sqrt(min(variances, default=prepared.spread**2 / 2))
    return Scale(Parameter("sigma", prior), guess or 1.0)


def _terms(request: Request, prepared: NormalData, sigma: float) -> Terms:
    """`sigma` is a guess."""
    data = prepared.data
    given = request.priors
    usual = scale_prior(prepared.spread or sigma)  # every response may be the same
    guesses = [prepared.guess_sds(f, sigma) for f in range(len(data.factors))]
    groups = []
    for f, centring in enumerate(prepared.centrings):
        if len(centring.spreads):
            blocks = covariances(data, f, centring, given, usual, centring.spreads, guesses[f])
            groups.append(Groups(data, f, centring, blocks))
    error_of_mean = sigma / math.sqrt(data.size @ data.one**2)
    estimates = prepared.withins[0].slopes if prepared.penalised else None

    def guess_within(factor: int, levels: Ints) -> tuple[float, float]:
        fit = prepared.withins[factor]
        spread = math.sqrt(fit.squares / max(fit.freedom, 1) / data.size.mean()) or prepared.spread
        return spread, spread / 2

    return Terms(
        groups,
        smooths(data, given, usual, error_of_mean, estimates),
        processes(data, given, Scaling(usual, guess_within)),
    )


def _error_notes(data: Reduced) -> list[str]:
    formula = data.design.formula
    notes = []
    if isinstance(formula.size, Name):
        name = formula.size.text
        if formula.size_kind == "se" and _VARIANCE_NAME.fullmatch(name):
            notes.append(
                f"{quoted(name)} was read as a standard error, but its name suggests a variance. "
                f"If it is one, write var({name})."
            )
        if formula.size_kind == "var" and _ERROR_NAME.fullmatch(name):
            notes.append(
                f"{quoted(name)} was read as a variance, but its name suggests a standard error. "
                f"If it is one, write se({name})."
            )
    if formula.size is not None and data.size.max() > 1e12 * typical(data.size):
        notes.append(
            f"The smallest error, {data.size.max() ** -0.5:.3g}, is over a million times below the "
            "typical one, so its row counts as exact. Check that it is not a rounded zero."
        )
    return notes
