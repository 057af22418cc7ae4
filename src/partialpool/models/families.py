"""The families, by name."""

from partialpool.data.reduced import Reduced
from partialpool.models.base import Family
from partialpool.models.beta_binomial import BetaBinomial
from partialpool.models.gamma_poisson import GammaPoisson
from partialpool.models.normal import NormalModel
from partialpool.spec.request import Request

_FAMILIES: dict[str, type[Family]] = {
    "normal": NormalModel,
    "beta-binomial": BetaBinomial,
    "gamma-poisson": GammaPoisson,
}


def build(request: Request, data: Reduced) -> Family:
    return _FAMILIES[request.family](request, data)
