"""The families, by name. A new one is a file here and a line below; the simpler ones come first."""

from partialpool.likelihoods.base import Likelihood
from partialpool.likelihoods.beta import Beta
from partialpool.likelihoods.binomial import Binomial
from partialpool.likelihoods.gamma import Gamma
from partialpool.likelihoods.lognormal import Lognormal
from partialpool.likelihoods.negative_binomial import NegativeBinomial
from partialpool.likelihoods.normal import Normal
from partialpool.likelihoods.ordinal import Ordinal
from partialpool.likelihoods.overdispersed_binomial import OverdispersedBinomial
from partialpool.likelihoods.poisson import Poisson
from partialpool.likelihoods.student_t import StudentT
from partialpool.likelihoods.weibull import Weibull
from partialpool.likelihoods.zeros import Hurdle, ZeroInflated
from partialpool.numerics.links import IDENTITY, LOG, LOGIT

FAMILIES: dict[str, Likelihood] = {
    "normal": Normal(IDENTITY),
    "student-t": StudentT(IDENTITY),
    "lognormal": Lognormal(LOG),
    "gamma": Gamma(LOG),
    "weibull": Weibull(LOG),
    "beta": Beta(LOGIT),
    "binomial": Binomial(LOGIT),
    "overdispersed-binomial": OverdispersedBinomial(LOGIT),
    "poisson": Poisson(LOG),
    "negative-binomial": NegativeBinomial(LOG),
    "zero-inflated-poisson": ZeroInflated(LOG, base=Poisson(LOG)),
    "zero-inflated-negative-binomial": ZeroInflated(LOG, base=NegativeBinomial(LOG)),
    "hurdle-poisson": Hurdle(LOG, base=Poisson(LOG)),
    "hurdle-negative-binomial": Hurdle(LOG, base=NegativeBinomial(LOG)),
    "ordinal": Ordinal(LOGIT),
    "beta-binomial": Binomial(LOGIT),
    "gamma-poisson": Poisson(LOG),
}
# In these the groups' own values have the conjugate population. Each names its general sibling.
CONJUGATE = {"beta-binomial": "binomial", "gamma-poisson": "poisson"}
# As brms, glmmTMB and others spell them, in lower case and with hyphens.
SPELLINGS = {
    "gaussian": "normal",
    "student": "student-t",
    "t-family": "student-t",
    "beta-family": "beta",
    "bernoulli": "binomial",
    "negbinomial": "negative-binomial",
    "negbin": "negative-binomial",
    "zip": "zero-inflated-poisson",
    "zinb": "zero-inflated-negative-binomial",
    "nbinom2": "negative-binomial",
    "zero-inflated-negbinomial": "zero-inflated-negative-binomial",
    "hurdle-negbinomial": "hurdle-negative-binomial",
    "cumulative": "ordinal",
}
