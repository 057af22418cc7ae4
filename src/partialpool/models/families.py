"""The families, by name."""

from collections.abc import Callable

from partialpool.data.reduced import Reduced
from partialpool.models.base import Family
from partialpool.models.beta_binomial import BetaBinomial
from partialpool.models.gamma_poisson import GammaPoisson
from partialpool.models.normal import NormalModel
from partialpool.models.scaled_normal import ScaledNormal
from partialpool.spec.request import Request


def _normal(request: Request, data: Reduced) -> Family:
    return (ScaledNormal if request.own_noise or request.effects_df else NormalModel)(request, data)


def _regression(request: Request, data: Reduced) -> Family:
    from partialpool.models.glm_families import Binomial, Poisson  # compiled, so only when needed

    return (Binomial if request.family == "binomial" else Poisson)(request, data)


_FAMILIES: dict[str, Callable[[Request, Reduced], Family]] = {
    "normal": _normal,
    "beta-binomial": BetaBinomial,
    "gamma-poisson": GammaPoisson,
    "binomial": _regression,
    "poisson": _regression,
}


def build(request: Request, data: Reduced) -> Family:
    return _FAMILIES[request.family](request, data)
