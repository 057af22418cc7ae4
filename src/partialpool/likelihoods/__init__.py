"""The families, by name. A new one is a file here and a line below."""

from partialpool.likelihoods.base import Likelihood
from partialpool.likelihoods.binomial import Binomial
from partialpool.likelihoods.normal import Normal
from partialpool.likelihoods.poisson import Poisson

FAMILIES: dict[str, Likelihood] = {
    "normal": Normal(),
    "binomial": Binomial(),
    "poisson": Poisson(),
    "beta-binomial": Binomial(),
    "gamma-poisson": Poisson(),
}
# In these the groups' own values have the conjugate population. Each names its general sibling.
CONJUGATE = {"beta-binomial": "binomial", "gamma-poisson": "poisson"}
