"""A slow, obvious reference for models whose groups have no closed form.

It imports nothing from partialpool. `dense.Truth` lays the grid over the hyperparameters, and each
group gets one more grid, the same whatever its data. Groups are labelled from 0, in a factor g.
"""

from dataclasses import dataclass

import dense
import numpy as np
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq
from scipy.special import expit, gammaln, log_expit, logsumexp, ndtr

LINKS = {"proportion": expit, "rate": lambda v: np.exp(np.minimum(v, 300))}


def normalised(log_mass):
    return np.exp(log_mass - logsumexp(log_mass, axis=-1, keepdims=True))


def summary(w, mass, values, cdf, ends, link=lambda v: v, spread=0):
    """Mean, SD and quantiles. `mass` and `values` are (K, L); `cdf` is on the link's scale."""
    mean = w @ (mass * link(values)).sum(1)
    sd = np.sqrt(w @ (mass * (spread + (link(values) - mean) ** 2)).sum(1))
    quantiles = [brentq(lambda v, p=p: w @ cdf(v) - p, *ends, xtol=1e-12) for p in dense.LEVELS]
    return np.r_[mean, sd, link(np.array(quantiles))]


def spline_cdf(axis, mass):
    """A function from one place for each of the K rows to their CDFs."""
    pieces = CubicSpline(axis, mass / (axis[1] - axis[0]), axis=1).antiderivative().c

    def cdf(at):
        at = np.clip(at + np.zeros(len(mass)), axis[0], axis[-1])
        cell = np.clip(np.searchsorted(axis, at) - 1, 0, len(axis) - 2)
        return np.polyval(pieces[:, cell, np.arange(len(mass))], at - axis[cell])

    return cdf


def multipliers(df):
    """A fine grid over a Student-t's Gamma variable, and its log masses."""
    t = np.arange(-22, 4, 0.15)
    return np.exp(t), stats.gamma.logpdf(np.exp(t), df / 2, scale=2 / df) + t + np.log(0.15)


def log_pmf(family, y, size, eta):
    """`size` is the trials, the exposure, or the known error."""
    if family == "binomial":
        ways = gammaln(size + 1) - gammaln(y + 1) - gammaln(size - y + 1)
        return ways + size * log_expit(eta) - (size - y) * eta
    if family == "poisson":
        return y * (eta + np.log(size)) - size * np.exp(np.minimum(eta, 300)) - gammaln(y + 1)
    return -(((y - eta) / size) ** 2) / 2 - np.log(size * np.sqrt(2 * np.pi))


@dataclass
class OneEffect:
    """Sums over the effect itself, under its own density: a Student-t is not made a mixture."""

    family: str
    y: np.ndarray
    size: np.ndarray
    g: np.ndarray
    x: dict  # coefficient -> column
    term: str = "Intercept"  # the one that varies; None for no group term
    offset: np.ndarray = 0.0
    df: float = None
    own: tuple = ()  # group-level columns
    log_prior: object = None  # of a group's own value, in place of a population

    def __post_init__(self):
        self.x = {name: column * np.ones(len(self.y)) for name, column in self.x.items()}
        reach = 3e3 if self.df else 100 if self.log_prior else 12
        self.s = np.linspace(-1, 1, 1201 if self.df else 601) * np.arcsinh(reach / 0.05)
        self.t = 0.05 * np.sinh(self.s)
        self.log_step = np.log(0.05 * np.cosh(self.s) * (self.s[1] - self.s[0]))
        density = self.log_prior or (stats.t(self.df) if self.df else stats.norm).logpdf
        self.log_mass = density(self.t) + self.log_step
        self.label = self.term
        if self.term == "Intercept" and self.family != "normal":
            self.label = "proportion" if self.family == "binomial" else "rate"

    def _eta(self, h):
        return sum(h[name][:, None] * column for name, column in self.x.items()) + self.offset

    def _rows(self, h, j):
        """(K, L): the log likelihood of group j."""
        eta, u = self._eta(h), h[f"sd({self.term}|g)"][:, None] * self.t
        return sum(
            log_pmf(self.family, self.y[r], self.size[r], eta[:, [r]] + self.x[self.term][r] * u)
            for r in np.flatnonzero(self.g == j)
        )

    def log_likelihood(self, h):
        if self.term is None:
            return log_pmf(self.family, self.y, self.size, self._eta(h)).sum(1)
        return sum(logsumexp(self._rows(h, j) + self.log_mass, axis=1) for j in np.unique(self.g))

    def _shrinkage(self, rows):
        """The conditional variance over the population's, given a Student-t's multiplier."""
        precision, log_mass = multipliers(self.df) if self.df else (np.ones(1), np.zeros(1))
        kernel = stats.norm.pdf(self.t, 0, precision[:, None] ** -0.5) * np.exp(self.log_step)
        likelihood = np.exp(rows - rows.max(1, keepdims=True))
        m0, m1, m2 = (likelihood @ (kernel * self.t**n).T for n in range(3))
        m0 = m0 + 1e-300
        variance = m2 / m0 - (m1 / m0) ** 2
        return (normalised(np.log(m0) + log_mass) * variance * precision).sum(1)

    def groups(self, h, w):
        """Yields each value's name, its summaries, and its conditional means."""
        for j in np.unique(self.g) if self.term else ():
            rows, tau = self._rows(h, j), h[f"sd({self.term}|g)"]
            mass, link = normalised(rows + self.log_mass), LINKS.get(self.label, lambda v: v)
            centre = h[self.term] + sum(h[n] * self.x[n][self.g == j][0] for n in self.own)
            values, spline = centre[:, None] + tau[:, None] * self.t, spline_cdf(self.s, mass)

            def cdf(v, spline=spline, centre=centre, tau=tau):
                return spline(np.arcsinh((v - centre) / tau / 0.05))

            found = summary(w, mass, values, cdf, (values.min(), values.max()), link)
            shrinkage = 0 if self.log_prior else w @ self._shrinkage(rows)
            yield f"g/{j}/{self.label}", np.r_[found, shrinkage], (mass * link(values)).sum(1)


@dataclass
class OwnScale:
    """Normal rows with full covariance matrices, summed over each group's noise or multiplier."""

    y: np.ndarray
    g: np.ndarray
    x: dict
    terms: tuple
    df: float = None  # None for per-group noise

    def __post_init__(self):
        self.x = {name: column * np.ones(len(self.y)) for name, column in self.x.items()}
        self.logs = np.arange(-5, 11, 0.08)  # of a group's sigma

    def _group(self, h, j):
        """(K, L) log masses; (K, L, q) the effects' means, variances and prior variances."""
        rows, sigma = self.g == j, h["sigma"][:, None]
        if self.df:
            precision, log_mass = multipliers(self.df)
            noise = sigma**2
        else:
            k, noise, precision = h["sigma_spread"][:, None] ** -2, np.exp(2 * self.logs), 1
            log_mass = stats.invgamma.logpdf(noise, k, scale=k * sigma**2) + np.log(0.16 * noise)
        sd = np.column_stack([h[f"sd({term}|g)"] for term in self.terms])
        cor = np.reshape(h.get("cor(Intercept,x|g)", 0), (-1, 1, 1))
        G = sd[:, :, None] * sd[:, None] * np.where(np.eye(len(self.terms)), 1, cor)
        G = G[:, None] / np.reshape(precision, (-1, 1, 1))
        Z = np.column_stack([self.x[term][rows] for term in self.terms])
        V = Z @ G @ Z.T + noise[..., None, None] * np.eye(len(Z))
        r = self.y[rows] - sum(h[name][:, None] * column[rows] for name, column in self.x.items())
        whole = np.linalg.solve(V, np.broadcast_to(r[:, None, :, None], (*V.shape[:-1], 1)))
        squares = (whole[..., 0] * r[:, None]).sum(-1)
        log_mass = log_mass - (np.linalg.slogdet(2 * np.pi * V)[1] + squares) / 2
        return log_mass, G, Z, noise, whole

    def log_likelihood(self, h):
        return sum(logsumexp(self._group(h, j)[0], axis=1) for j in np.unique(self.g))

    def groups(self, h, w):
        for j in np.unique(self.g):
            log_mass, G, Z, noise, whole = self._group(h, j)
            mass, means = normalised(log_mass), (G @ Z.T @ whole)[..., 0]
            left = np.linalg.inv(np.linalg.inv(G) + Z.T @ Z / noise[..., None, None])
            for a, term in enumerate(self.terms):
                mean, variance = h[term][:, None] + means[..., a], left[..., a, a]

                def cdf(v, mass=mass, mean=mean, sd=variance**0.5):
                    return (mass * ndtr((v - mean) / sd)).sum(1)

                found = summary(w, mass, mean, cdf, (-1e3, 1e3), spread=variance)
                shrinkage = w @ (mass * variance / G[..., a, a]).sum(1)
                yield f"g/{j}/{term}", np.r_[found, shrinkage], (mass * mean).sum(1)
            if not self.df:
                found = summary(w, mass, self.logs, spline_cdf(self.logs, mass), (-5, 10), np.exp)
                k = h["sigma_spread"] ** -2  # the prior counts as 2 k rows
                shrinkage = w @ (2 * k / (2 * k + len(Z)))
                yield f"g/{j}/sigma", np.r_[found, shrinkage], mass @ np.exp(self.logs)


@dataclass
class ManyGroups:
    """One row a group, all with large counts: Gauss-Hermite around each group's own mode."""

    family: str
    y: np.ndarray
    size: np.ndarray

    def _at(self, mu, tau):
        bounded = self.family == "binomial"
        v = np.log((self.y + 0.5) / (self.size + bounded * (0.5 - self.y)))
        for _ in range(5):
            mean = expit(v) if bounded else np.exp(v)
            bend = self.size * mean * (1 - bounded * mean) + tau**-2
            v = v + (self.y - self.size * mean - (v - mu) / tau**2) / bend
        nodes, weights = np.polynomial.hermite_e.hermegauss(11)
        v = v + nodes[:, None] / np.sqrt(bend)
        terms = log_pmf(self.family, self.y, self.size, v) + log_pmf("normal", v, tau, mu)
        terms += (np.log(weights) + nodes**2 / 2)[:, None] - np.log(bend) / 2
        return logsumexp(terms, axis=0).sum()

    def log_likelihood(self, h):
        return np.array(list(map(self._at, h["Intercept"], h["sd(Intercept|g)"])))

    def groups(self, h, w):
        return ()


class Truth(dense.Truth):
    def __init__(self, model, priors, box=None, size=41):
        free = [name for name, prior in priors.items() if isinstance(prior, str)]
        box = dict.fromkeys(free, (-8, 5)) | {"Intercept": (-14, 5), "sigma": (-3, 4)} | (box or {})
        super().__init__(model, priors, box, [size] * len(free))
        self.values = list(model.groups(self.h, self.weights))

    def summaries(self, most=None):
        found = {name: np.r_[self.hyperparameter(name), np.nan] for name in self.free}
        return found | {name: row for name, row, _ in self.values}
