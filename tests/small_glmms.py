"""Random small GLMMs with free SDs, each written twice: for partialpool, and as plain densities."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import stats
from scipy.special import expit, gammaln, log_ndtr, ndtr
from weighted_draws import SmallGlmm

_COEFFICIENT_SD = 2.0


class Family(NamedTuple):
    """The functions take the family's own parameters last."""

    response: str
    options: dict
    sample: Callable  # rng, eta, n -> y
    log_density: Callable  # y, n, eta; n is the trials, the exposure, or whether y is censored
    mean: Callable  # eta
    own: dict  # name -> the prior as it is written, and as a distribution

    @property
    def unbounded(self):
        return self.options["family"] not in ("binomial", "ordinal")


def _log_normal(median):
    return f"log_normal({np.log(median)}, 0.5)", stats.lognorm(0.5, scale=median)


def _negative_binomial(y, n, eta, dispersion):
    k, mean = dispersion**-2, n * np.exp(eta)
    constant = gammaln(y + k) - gammaln(k) + k * np.log(k)
    return constant + y * eta - (y + k) * np.log(k + mean)


def _gamma(y, n, eta, dispersion):
    k = dispersion**-2
    return k * np.log(k * y) - gammaln(k) - k * (eta + y * np.exp(-eta))


def _weibull(y, censored, eta, shape):
    log_hazard = shape * (np.log(y) - eta)
    return (1 - censored) * (log_hazard + np.log(shape)) - np.exp(log_hazard)


def _ordinal(y, n, eta, first, second):
    """Thresholds out of order give the middle level no density."""
    upper = np.where(y == 1, first, np.where(y == 2, second, np.inf))
    lower = np.where(y == 1, -np.inf, np.where(y == 2, first, second))
    return np.log(1 / (1 + np.exp(eta - upper)) - 1 / (1 + np.exp(eta - lower)))


FAMILIES = {
    "logit": Family(
        "y | trials(n)",
        {"family": "binomial"},
        lambda rng, eta, n: rng.binomial(n, expit(eta)),
        lambda y, n, eta: y * eta - n * np.log1p(np.exp(eta)),
        expit,
        {},
    ),
    "probit": Family(
        "y | trials(n)",
        {"family": "binomial", "link": "probit"},
        lambda rng, eta, n: rng.binomial(n, ndtr(eta)),
        lambda y, n, eta: y * log_ndtr(eta) + (n - y) * log_ndtr(-eta),
        ndtr,
        {},
    ),
    "poisson": Family(
        "y | exposure(n)",
        {"family": "poisson"},
        lambda rng, eta, n: rng.poisson(n * np.exp(eta)),
        lambda y, n, eta: y * eta - n * np.exp(eta),
        np.exp,
        {},
    ),
    "negative binomial": Family(
        "y | exposure(n)",
        {"family": "negative-binomial"},
        lambda rng, eta, n: rng.poisson(n * np.exp(eta) * rng.gamma(3, 1 / 3, len(eta))),
        _negative_binomial,
        lambda eta, dispersion: np.exp(eta),
        {"dispersion": _log_normal(0.6)},
    ),
    "gamma": Family(
        "y",
        {"family": "gamma"},
        lambda rng, eta, n: np.exp(eta) * rng.gamma(2, 1 / 2, len(eta)),
        _gamma,
        lambda eta, dispersion: np.exp(eta),
        {"dispersion": _log_normal(0.6)},
    ),
    "censored weibull": Family(
        "y | cens(n)",
        {"family": "weibull"},
        lambda rng, eta, n: np.exp(eta) * rng.weibull(1.5, len(eta)),
        _weibull,
        lambda eta, shape: np.exp(eta + gammaln(1 + 1 / shape)),
        {"shape": _log_normal(1.5)},
    ),
    "ordinal": Family(
        "y",
        {"family": "ordinal"},
        lambda rng, eta, n: 1 + np.digitize(eta + rng.logistic(size=len(eta)), [-1.2, 0.4]),
        _ordinal,
        lambda eta, first, second: 1 + expit(eta - first) + expit(eta - second),
        dict.fromkeys(["threshold[1|2]", "threshold[2|3]"], ("normal(0, 2)", stats.norm(0, 2))),
    ),
}
LAYOUTS = {"one factor": "(1 | a)", "nested": "(1 | a/b)", "crossed": "(1 | a) + (1 | b)"}


class Problem(NamedTuple):
    family: str
    layout: str
    formula: str
    data: pl.DataFrame
    options: dict
    model: SmallGlmm
    parameters: list  # the names of the model's theta, and then of its coefficients


def _factors(layout, rng):
    """Each factor's codes, in order of first appearance. Groups differ in size, and cells may be empty."""
    if layout == "one factor":
        groups = rng.integers(4, 15)
        return [np.arange(groups).repeat(rng.integers(2, rng.choice([4, 8]), groups))]
    if layout == "nested":
        outer = np.arange(rng.integers(3, 6))
        outer = outer.repeat(rng.integers(2, 4, len(outer)))
        inner = np.arange(len(outer)).repeat(rng.integers(2, rng.choice([4, 7]), len(outer)))
        return [outer[inner], inner]
    a, b = np.indices((rng.integers(4, 10), rng.integers(3, 7))).reshape(2, -1)
    kept = (rng.random(len(a)) < rng.uniform(0.5, 1)) | (a == 0) | (b == a % (b.max() + 1))
    return [a[kept], b[kept]]


def _rows(name, factors, rng):
    rows = len(factors[0])
    x = rng.normal(size=rows) if rng.random() < 0.5 else rng.permutation(rows) < 0.25 * rows
    x = x - x.mean()  # so that a group's value is the same at its mean and at zero
    eta = rng.uniform(-2, 1) + rng.normal(0, 0.7) * x
    for codes in factors:
        eta += rng.normal(0, rng.uniform(0.1, 1.6), codes.max() + 1)[codes]
    n = rng.integers(1, rng.choice([2, 4, 12]), rows)
    y = FAMILIES[name].sample(rng, eta, n)
    if name == "censored weibull":
        end = np.quantile(y, rng.uniform(0.3, 0.9))
        y, n = np.minimum(y, end), 1 * (y > end)
    return {"y": y, "n": n, "x": x}


def problem(seed):
    """Any 21 seeds in a row have each family in each layout."""
    rng = np.random.default_rng([2, seed])
    name, layout = list(FAMILIES)[seed % len(FAMILIES)], list(LAYOUTS)[seed % len(LAYOUTS)]
    family, factors = FAMILIES[name], _factors(layout, rng)
    rows = _rows(name, factors, rng)
    while len(np.unique(rows["y"])) < (3 if name == "ordinal" else 2):
        rows = _rows(name, factors, rng)
    sd_scale = rng.choice([1.0, 2.5])
    priors = {"coef": f"normal(0, {_COEFFICIENT_SD})", "sd": f"half_normal({sd_scale})"}
    priors |= {parameter: written for parameter, (written, _) in family.own.items()}
    sds = [f"sd(Intercept|{factor})" for factor in ("a", "a:b" if layout == "nested" else "b")]
    coefficients = ["x"] if name == "ordinal" else ["Intercept", "x"]
    return Problem(
        name,
        layout,
        f"{family.response} ~ x + {LAYOUTS[layout]}",
        pl.DataFrame(rows | dict(zip("ab", factors, strict=False))),
        family.options | {"priors": priors},
        _densities(name, layout, rows, factors, sd_scale),
        [*sds[: len(factors)], *family.own, *coefficients],
    )


def _densities(name, layout, rows, factors, sd_scale):
    """The values are the coefficients and then the groups' means. theta is the SDs, then the family's own."""
    family, y, n, x = FAMILIES[name], rows["y"], rows["n"], rows["x"]
    fixed = np.column_stack([x] if name == "ordinal" else [np.ones(len(x)), x])
    blocks = [fixed, *(np.eye(codes.max() + 1)[codes] for codes in factors)]
    design = np.hstack(blocks)
    block_of = np.arange(len(blocks)).repeat([block.shape[1] for block in blocks])
    intercept = (np.arange(len(block_of)) == 0) & (name != "ordinal")
    sums = []
    for block, codes in enumerate(factors, 1):
        effects = (block_of == block) | ((block_of == 1) & (layout == "nested"))
        sums.append(design[np.unique(codes, return_index=True)[1]] * (intercept | effects))

    def scales(theta):
        return np.column_stack([np.full(len(theta), _COEFFICIENT_SD), theta])[:, block_of]

    def log_density(eta, theta):
        return family.log_density(y, n, eta, *theta.T[len(factors) :, :, None])

    def values(latent, theta):
        means = family.mean(np.tensordot(np.vstack(sums), latent, (1, 2)), *theta.T[len(factors) :])
        return [*np.moveaxis(latent, 2, 0)[block_of == 0], *means]

    priors = [stats.halfnorm(scale=sd_scale)] * len(factors) + [p for _, p in family.own.values()]
    return SmallGlmm(design, priors, scales, log_density, values)
