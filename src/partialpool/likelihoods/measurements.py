"""The two kinds of measurement: any number, perhaps with a known error; and positive ones."""

import narwhals as nw
import numpy as np

from partialpool.likelihoods.base import Likelihood, Own, Rule
from partialpool.likelihoods.counts import not_count
from partialpool.numerics.arrays import Floats
from partialpool.numerics.links import IDENTITY, LOG


class Located(Likelihood):
    """y is its mean plus noise. Known errors give the size, and then take the place of sigma."""

    links = (IDENTITY, LOG)
    size_terms = ("se", "var")
    size_name = "precision, 1 / error^2"

    @property
    def own(self) -> tuple[Own, ...]:
        return () if self.sized else (Own("sigma", "spread"),)

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        return [Rule(size < 1e-100, ("size",), "an error must be above zero")]

    def constant(self, y: Floats, size: Floats) -> Floats:
        return np.asarray(0.5 * np.log(size / (2 * np.pi)))

    def error(self, size: Floats, own: tuple[Floats, ...]) -> Floats:
        """The scale of a row's noise."""
        return size**-0.5 if self.sized else own[0]

    def rough(self, y: Floats, size: Floats) -> Floats:
        if self.link == IDENTITY:
            return y
        least: float = 0.03 * np.abs(y).mean() + 1e-100
        return np.log(np.maximum(y, least))

    def guess(self, y: Floats, weights: Floats, level: float, unit: float) -> list[float]:
        if self.sized:
            return []
        return [unit * float(self.link.slope(np.array(level)))]

    def width(self, size: Floats, *own: Floats) -> Floats | float:
        return self.error(size, own) if self.link == IDENTITY else 0.5

    def side(self, y: Floats, size: Floats) -> Floats:
        if self.link == LOG:  # a positive mean is closest to such a y as eta falls
            return np.where(y <= 0, -1.0, 0.0)
        return np.zeros(len(y))

    @property
    def pins(self) -> bool:
        return self.link == IDENTITY  # a mean near zero never quite rules a row out


class Positive(Likelihood):
    links = (LOG,)
    floor = 0.0

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        why = "this family is for values above zero"
        counts = "For counts with zeros, use 'negative-binomial' or 'hurdle-negative-binomial'."
        apart = (
            "If the zeros are real, fit the chance of a value above zero with family='binomial', and "
            "this family to those values. If they are below a limit, enter the limit and mark it with cens()."
        )
        return [
            Rule(y < 0, ("y",), why),
            Rule(y == 0, ("y",), why, counts, unless=not_count(y)),
            Rule(y == 0, ("y",), why, apart),
        ]

    def rough(self, y: Floats, size: Floats) -> Floats:
        return np.log(y)
