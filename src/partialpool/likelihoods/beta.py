"""y ~ Beta(alpha, beta), with alpha + beta = dispersion^-2 and the mean alpha / (alpha + beta)."""

import narwhals as nw
import numpy as np
from scipy.special import betainc, gammaln

from partialpool.likelihoods.base import Likelihood, Own, Rule
from partialpool.numerics.arrays import Floats
from partialpool.numerics.links import CDF_LINKS, Logit

MEANING = "dispersion is (alpha + beta)^(-1/2) of the Beta distribution: the larger, the wider."


def shapes(link: Logit, eta: Floats, dispersion: Floats) -> tuple[Floats, Floats]:
    total = dispersion**-2
    return total * link.value(eta) + 1e-300, total * link.rest(eta) + 1e-300


class Beta(Likelihood):
    link: Logit
    links = CDF_LINKS
    suits = "a share between 0 and 1"
    value = "proportion"
    own = (Own("dispersion", "spread", MEANING),)

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        why = "this family is for shares strictly between 0 and 1"
        ends = (
            "If the shares come from counts, fit those: 'k | trials(n) ~ ...'. If they were rounded, "
            "enter the limit, such as 0.005, and mark it with cens()."
        )
        return [
            Rule((y < 0) | (y > 1), ("y",), why, "For percentages, write I(y / 100) ~ ..."),
            Rule((y == 0) | (y == 1), ("y",), why, ends),
        ]

    def rough(self, y: Floats, size: Floats) -> Floats:
        return self.link.working(y)

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        eta = np.array(level)
        variance = self.link.value(eta) * self.link.rest(eta)
        return [float(min(unit, unit**0.5) * self.link.slope(eta) / variance**0.5)]

    def constant(self, y: Floats, size: Floats) -> Floats:
        return -np.log(y) - np.log1p(-y)

    def log_density(self, y: Floats, size: Floats, eta: Floats, *own: Floats) -> Floats:
        a, b = shapes(self.link, eta, *own)
        return a * np.log(y) + b * np.log1p(-y) + gammaln(own[0] ** -2) - gammaln(a) - gammaln(b)

    def tail(self, y: Floats, size: Floats, eta: Floats, *own: Floats, above: bool) -> Floats:
        a, b = shapes(self.link, eta, *own)
        return betainc(b, a, 1 - y) if above else betainc(a, b, y)

    def variance(self, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return self.link.value(eta) * self.link.rest(eta) / (1 + own[0] ** -2)

    def sample(self, rng: np.random.Generator, size: Floats, eta: Floats, *own: Floats) -> Floats:
        return np.clip(rng.beta(*shapes(self.link, eta, *own)), 1e-300, 1 - 2e-16)

    def describe(self, y: str, size: str, centre: str) -> tuple[str, str]:
        return f"Each {y} is a share.", f"{y} ~ Beta({centre}, dispersion)"
