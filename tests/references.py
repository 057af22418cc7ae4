"""Each family as SciPy has it, and small data sets drawn from those distributions."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import stats
from scipy.special import expit, ndtr

from partialpool.likelihoods import CONJUGATE, FAMILIES

INVERSE = {
    "identity": lambda eta: eta,
    "log": np.exp,
    "logit": expit,
    "probit": ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
}
LEVELS = ("1", "2", "3", "4")


class Zeros:
    """Zero with the chance `extra`, and else `base`, perhaps without its own zeros."""

    def __init__(self, base, extra, cut):
        self.base, self.factor = base, (1 - extra) / (base.sf(0) if cut else 1)
        self.zero = extra + (0 if cut else (1 - extra) * base.pmf(0))

    def logpmf(self, y):
        return np.where(y == 0, np.log(self.zero), np.log(self.factor) + self.base.logpmf(y))

    def sf(self, y):
        return self.factor * self.base.sf(y)

    def cdf(self, y):
        return self.zero + self.factor * (self.base.cdf(y) - self.base.cdf(0))

    def ppf(self, p):
        return np.maximum(self.base.isf(np.minimum((1 - p) / self.factor, 1)), 0)

    def mean(self):
        return self.factor * self.base.mean()


class Levels:
    """Numbered from 0, with these chances of each but the last, or a lower one."""

    def __init__(self, *below):
        self.below = np.broadcast_arrays(0, *below, 1)

    def cdf(self, y):
        return np.choose(np.asarray(y, int) + 1, self.below)

    def sf(self, y):
        return 1 - self.cdf(y)

    def logpmf(self, y):
        return np.log(self.cdf(y) - self.cdf(y - 1))

    def ppf(self, p):
        return sum(p > below for below in self.below[1:-1])

    def mean(self):
        return sum(1 - below for below in self.below[:-1])  # they count from 1


def poisson(f, n, eta):
    return stats.poisson(n * f(eta))


def negative_binomial(f, n, eta, d):
    return stats.nbinom(d**-2, 1 / (1 + d**2 * n * f(eta)))


def with_zeros(base, cut):
    return lambda f, n, eta, extra, *own: Zeros(base(f, n, eta, *own), extra, cut)


class Reference(NamedTuple):
    make: object  # of the inverse link, the size, eta and the own parameters
    own: tuple = ()  # ordinary values


REFERENCES = {
    "normal": Reference(lambda f, n, eta, s: stats.norm(f(eta), s), (0.7,)),
    "student-t": Reference(lambda f, n, eta, s, df: stats.t(df, f(eta), s), (0.7, 5.0)),
    "lognormal": Reference(lambda f, n, eta, s: stats.lognorm(s, scale=f(eta)), (0.6,)),
    "gamma": Reference(lambda f, n, eta, d: stats.gamma(d**-2, scale=f(eta) * d**2), (0.6,)),
    "weibull": Reference(lambda f, n, eta, k: stats.weibull_min(k, scale=f(eta)), (2.0,)),
    "beta": Reference(lambda f, n, eta, d: stats.beta(f(eta) / d**2, (1 - f(eta)) / d**2), (0.3,)),
    "binomial": Reference(lambda f, n, eta: stats.binom(n, f(eta))),
    "overdispersed-binomial": Reference(
        lambda f, n, eta, d: stats.betabinom(n, f(eta) / d**2, (1 - f(eta)) / d**2), (0.35,)
    ),
    "poisson": Reference(poisson),
    "negative-binomial": Reference(negative_binomial, (0.7,)),
    "zero-inflated-poisson": Reference(with_zeros(poisson, False), (0.3,)),
    "zero-inflated-negative-binomial": Reference(with_zeros(negative_binomial, False), (0.3, 0.5)),
    "hurdle-poisson": Reference(with_zeros(poisson, True), (0.3,)),
    "hurdle-negative-binomial": Reference(with_zeros(negative_binomial, True), (0.3, 0.5)),
    "ordinal": Reference(
        lambda f, n, eta, *thresholds: Levels(*(f(t - eta) for t in thresholds)), (-1.2, 0.0, 1.0)
    ),
}
NAMES = [name for name in FAMILIES if name not in CONJUGATE]
NEWER = [name for name in NAMES if name not in ("normal", "binomial", "poisson")]


def likelihood_of(name, link=None):
    found = FAMILIES[name]
    found = replace(found, link=next(one for one in found.links if link in (None, one.name)))
    return found.with_levels(LEVELS) if found.ordered else found


def distribution(name, size, eta, own=None, link=None):
    make, usual = REFERENCES[name]
    return make(INVERSE[link or FAMILIES[name].link.name], size, eta, *(own or usual))


def log_density(reference, y):
    return reference.logpmf(y) if hasattr(reference, "logpmf") else reference.logpdf(y)


def formula_of(name, *terms, right="x + (1 | g)"):
    terms = ("trials(n)",) * ("trials" in FAMILIES[name].size_terms) + terms
    return f"y {'|' * bool(terms)} {' + '.join(terms)} ~ {right}"


def truth_of(name, sd=0.6):
    likelihood = likelihood_of(name)
    own = zip(likelihood.own, REFERENCES[name].own, strict=True)
    level = (
        {} if likelihood.ordered else {"Intercept": 1.5 - 2 * (likelihood.value == "proportion")}
    )
    return {**level, "x": 0.4, "sd": sd} | {parameter.name: value for parameter, value in own}


def planted(name, groups=12, rows=6, sd=0.6, seed=0, own=None, intercept=None):
    """Columns g, x, n and y. The column `mean` has each group's true value at x = 0."""
    rng, likelihood, truth = np.random.default_rng(seed), FAMILIES[name], truth_of(name)
    g, x = np.repeat(np.arange(groups), rows), rng.normal(size=groups * rows).round(2)
    n = rng.integers(5, 30, len(g)) if "trials" in likelihood.size_terms else np.ones(len(g), int)
    level = rng.normal(truth.get("Intercept", 0) if intercept is None else intercept, sd, groups)[g]
    y = distribution(name, n, level + truth["x"] * x, own).ppf(rng.random(len(g)))
    mean = distribution(name, n, level, own).mean() / n
    return pl.DataFrame({"g": g, "x": x, "n": n, "y": y + likelihood.ordered, "mean": mean})
