"""y ~ Normal(eta, size^(-1/2)). Where sigma is unknown, the size is over its square."""

import narwhals as nw
import numpy as np
from scipy.special import ndtr

from partialpool.likelihoods.base import Likelihood, Rule
from partialpool.numerics.arrays import Floats
from partialpool.numerics.distributions import IDENTITY


class Normal(Likelihood):
    link, value, counts = IDENTITY, "mean", False
    size_terms, size_name = ("se", "var"), "precision, 1 / error²"

    def support(self, y: nw.Expr, size: nw.Expr) -> list[Rule]:
        return [Rule(size < 1e-100, ("size",), "an error must be above zero")]

    def constant(self, y: Floats, size: Floats) -> Floats:
        return np.asarray(0.5 * np.log(size / (2 * np.pi)))

    def log_density(self, y: Floats, size: Floats, eta: Floats) -> Floats:
        return -0.5 * size * (y - eta) ** 2

    def derivatives(self, y: Floats, size: Floats, eta: Floats) -> tuple[Floats, Floats]:
        return size * (y - eta), size

    def cdf(self, y: Floats, size: Floats, eta: Floats) -> Floats:
        return ndtr((y - eta) * np.sqrt(size))

    def variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def sample(self, mean: Floats, size: Floats, rng: np.random.Generator) -> Floats:
        return np.asarray(mean + rng.standard_normal(mean.shape) / np.sqrt(size))

    def describe(self, y: str, size: str, mean: str) -> tuple[str, str]:
        noise = "its own known error" if size else "the same noise, sigma, in every row"
        return f"Each {y} is measured with {noise}.", f"{y} ~ Normal({mean}, {size or 'sigma'})"
