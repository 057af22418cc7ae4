"""Links: from a linear predictor, or another working scale, to a value's own."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_ndtr, ndtr, ndtri

from partialpool.numerics.arrays import Floats
from partialpool.numerics.special import log1m_exp, softplus


@dataclass(frozen=True)
class Link:
    name = "identity"

    def value(self, x: Floats) -> Floats:
        return x

    def working(self, value: Floats) -> Floats:
        return value

    def slope(self, x: Floats) -> Floats:
        return np.ones_like(x)


class Log(Link):
    name = "log"

    @np.errstate(over="ignore")
    def value(self, x: Floats) -> Floats:
        return np.exp(x)

    @np.errstate(divide="ignore")
    def working(self, value: Floats) -> Floats:
        return np.log(np.maximum(value, 0))

    def slope(self, x: Floats) -> Floats:
        return self.value(x)


class Logit(Link):
    """Its value is a CDF, as are those of the links that derive from it."""

    name = "logit"
    width = 1.0  # the width over which it bends, beside the logit's
    latent_variance = math.pi**2 / 3  # of the distribution whose CDF it is

    def value(self, x: Floats) -> Floats:
        return expit(x)

    def rest(self, x: Floats) -> Floats:
        """One less the value, with all its digits."""
        return self.value(-x)

    @np.errstate(divide="ignore")
    def working(self, value: Floats) -> Floats:
        return np.log(np.maximum(value, 0)) - np.log1p(-np.minimum(value, 1))

    def slope(self, x: Floats) -> Floats:
        return expit(x) * expit(-x)

    def log_value(self, x: Floats) -> Floats:
        return -softplus(-x)

    def log_rest(self, x: Floats) -> Floats:
        return self.log_value(-x)

    def log_between(self, low: Floats, high: Floats, x: Floats) -> Floats:
        """The log of value(high - x) less value(low - x). One of the ends may be infinite."""
        return self.log_value(high - x) + self.log_rest(low - x) + log1m_exp(low - high)


class Probit(Logit):
    name = "probit"
    width = 0.6
    latent_variance = 1.0

    def value(self, x: Floats) -> Floats:
        return ndtr(x)

    def working(self, value: Floats) -> Floats:
        return ndtri(np.clip(value, 0, 1))

    def slope(self, x: Floats) -> Floats:
        return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)

    def log_value(self, x: Floats) -> Floats:
        return log_ndtr(x)

    def log_between(self, low: Floats, high: Floats, x: Floats) -> Floats:
        """Mirrored into the lower half, where the logs keep their digits."""
        upper = log_ndtr(np.minimum(high - x, x - low))
        return upper + log1m_exp(log_ndtr(np.minimum(low - x, x - high)) - upper)


class Cloglog(Logit):
    name = "cloglog"
    width = 0.6
    latent_variance = math.pi**2 / 6

    def value(self, x: Floats) -> Floats:
        return -np.expm1(self.log_rest(x))

    def rest(self, x: Floats) -> Floats:
        return np.exp(self.log_rest(x))

    @np.errstate(divide="ignore")
    def working(self, value: Floats) -> Floats:
        return np.log(-np.log1p(-np.clip(value, 0, 1)))

    def slope(self, x: Floats) -> Floats:
        return np.exp(x + self.log_rest(x))

    def log_value(self, x: Floats) -> Floats:
        return np.where(x < -40, x, log1m_exp(self.log_rest(np.maximum(x, -40))))

    def log_rest(self, x: Floats) -> Floats:
        return -np.exp(np.minimum(x, 300))

    def log_between(self, low: Floats, high: Floats, x: Floats) -> Floats:
        return self.log_rest(low - x) + self.log_value(high - x + log1m_exp(low - high))


@dataclass(frozen=True)
class Range(Link):
    """The logit of a value's place between two ends."""

    low: float
    high: float
    name = "range"

    def value(self, x: Floats) -> Floats:
        return self.low + (self.high - self.low) * expit(x)

    def working(self, value: Floats) -> Floats:
        return LOGIT.working((value - self.low) / (self.high - self.low))

    def slope(self, x: Floats) -> Floats:
        return (self.high - self.low) * LOGIT.slope(x)


IDENTITY = Link()
LOG = Log()
LOGIT = Logit()
CDF_LINKS = LOGIT, Probit(), Cloglog()
