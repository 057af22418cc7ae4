"""A slow, obvious reference: full covariance matrices and brute-force grids.

It imports nothing from partialpool. Values are named as the columns of `Fit.draws`.
"""

from dataclasses import dataclass, field
from itertools import combinations
from types import SimpleNamespace

import numpy as np
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq
from scipy.special import betainc, betaln, expit, gammainc, gammaln, logsumexp, ndtr

LEVELS = np.array([0.025, 0.05, 0.5, 0.95, 0.975])
SIZES = {0: 0, 1: 161, 2: 55, 3: 29, 4: 19}  # nodes on each axis, by dimension


def _density(logpdf, low):
    return SimpleNamespace(logpdf=logpdf, support=lambda: (low, np.inf))


_PRIORS = {
    "normal": stats.norm,
    "logistic": stats.logistic,
    "student_t": stats.t,
    "uniform": lambda a, b: stats.uniform(a, b - a),
    "half_normal": lambda s: stats.halfnorm(0, s),
    "half_cauchy": lambda s: stats.halfcauchy(0, s),
    "half_t": lambda df, s: _density(lambda x: np.log(2) + stats.t.logpdf(x, df, 0, s), 0),
    "exponential": lambda rate: stats.expon(0, 1 / rate),
    "log_normal": lambda m, s: stats.lognorm(s, 0, np.exp(m)),
    "inv_gamma_variance": lambda a, b: _density(
        lambda x: stats.invgamma.logpdf(x * x, a, 0, b) + np.log(2 * x), 0
    ),
    "lkj": lambda eta: stats.beta(eta, eta, -1, 2),  # of a 2 x 2 matrix
}


def distribution(name, prior):
    if not isinstance(prior, str):
        return prior
    if prior == "flat":
        scale = name.startswith(("sd(", "sigma", "dispersion"))
        return _density(np.zeros_like, 0 if scale else -np.inf)
    kind, arguments = prior.rstrip(")").split("(")
    return _PRIORS[kind](*map(float, arguments.split(",")))


def _constrain(prior, u):
    """The value at u, and the log prior density of u."""
    low, high = prior.support()
    if low == -np.inf:
        return u, prior.logpdf(u)
    if high == np.inf:
        return low + np.exp(u), prior.logpdf(low + np.exp(u)) + u
    x = low + (high - low) * expit(u)
    return x, prior.logpdf(x) + np.log((high - low) * expit(u) * expit(-u))


@dataclass
class Factor:
    name: str
    labels: np.ndarray
    z: dict  # term -> column
    inside: tuple = ()  # the factors that enclose it


@dataclass
class Gaussian:
    """y (n,), or (copies, n) for independent copies of one design; the first copy is reported."""

    y: np.ndarray
    x: dict  # coefficient -> column
    factors: list
    coefficients: dict = field(default_factory=dict)  # name -> (mean, sd); flat if absent
    se: np.ndarray = None
    own: dict = field(default_factory=dict)  # term -> {coefficient: column} in its own value
    paths: object = None  # from the hyperparameters, each (K, 1, 1), to a further covariance

    def __post_init__(self):
        self.y = np.atleast_2d(self.y)
        ones = np.ones(self.y.shape[1])
        self.X = np.column_stack([column * ones for column in self.x.values()])
        self.effects = [(f, g, t) for f in self.factors for g in np.unique(f.labels) for t in f.z]
        self.Z = np.reshape(
            [(f.labels == g) * f.z[t] for f, g, t in self.effects], (-1, len(ones))
        ).T
        self.names = [*self.x, *(f"{f.name}/{g}/{t}" for f, g, t in self.effects)]
        self.sums = np.eye(len(self.names))  # own values, from coefficients and effects
        for i, (f, g, t) in enumerate(self.effects, len(self.x)):
            row = np.flatnonzero(f.labels == g)[0]
            parts = {t: 1} if t in self.x else {}
            parts |= {name: column[row] for name, column in self.own.get(t, {}).items()}
            parts |= {f"{o.name}/{o.labels[row]}/{t}": 1 for o in f.inside if t in o.z}
            for name, weight in parts.items():
                self.sums[i, self.names.index(name)] = weight
        self.centre = self.y.mean(axis=0)
        self.scatter = (self.y - self.centre).T @ (self.y - self.centre)

    def _solve(self, h):
        count = len(next(iter(h.values()))) if h else 1
        G = np.zeros((count, len(self.effects), len(self.effects)))
        for i, (f, _, t) in enumerate(self.effects):
            G[:, i, i] = h[f"sd({t}|{f.name})"] ** 2
        for (i, (f, g, s)), (j, (other, k, t)) in combinations(enumerate(self.effects), 2):
            if f is other and g == k:
                cor = h.get(f"cor({s},{t}|{f.name})", 0)
                G[:, i, j] = G[:, j, i] = cor * np.sqrt(G[:, i, i] * G[:, j, j])
        noise = self.se**2 if self.se is not None else h["sigma"][:, None, None] ** 2
        V = self.Z @ G @ self.Z.T + noise * np.eye(len(self.Z))
        if self.paths:
            V = V + self.paths({name: values[:, None, None] for name, values in h.items()})
        inverse = np.linalg.inv(V)
        mean, sd = np.array([self.coefficients.get(c, (0, np.inf)) for c in self.x], float).T
        weighted = len(self.y) * self.X.T @ inverse
        covariance = np.linalg.inv(weighted @ self.X + np.diag(sd**-2))
        beta = np.einsum("kab,kb->ka", covariance, weighted @ self.centre + mean / sd**2)
        return G, V, inverse, beta, covariance, mean, sd

    def log_likelihood(self, h, integrated=True):
        _, V, inverse, beta, covariance, mean, sd = self._solve(h)
        r = self.centre - beta @ self.X.T
        value = np.linalg.slogdet(2 * np.pi * V)[1] + np.einsum("ka,kab,kb->k", r, inverse, r)
        value = len(self.y) * value + np.einsum("kab,ab->k", inverse, self.scatter)
        value += (((beta - mean) / sd) ** 2).sum(1) + np.log(2 * np.pi * sd[sd < np.inf] ** 2).sum()
        return -(value - integrated * np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    def joint(self, h, integrated=True):
        """Means (K, M) and covariances (K, M, M) of all the values, and shrinkage (K, M)."""
        G, _, inverse, beta, covariance, _, _ = self._solve(h)
        p, gain = len(self.x), G @ self.Z.T @ inverse
        effects = np.einsum("kan,kn->ka", gain, self.y[0] - beta @ self.X.T)
        left = G - gain @ self.Z @ G
        loadings = np.concatenate([np.broadcast_to(np.eye(p), covariance.shape), -gain @ self.X], 1)
        joint = integrated * loadings @ covariance @ loadings.swapaxes(1, 2)
        joint[:, p:, p:] += left
        shrinkage = np.einsum("kaa->ka", left) / (np.einsum("kaa->ka", G) + 1e-300)
        shrinkage = np.hstack(
            [np.nan * beta, shrinkage if len(self.factors) == 1 else np.nan * effects]
        )
        return np.hstack([beta, effects]) @ self.sums.T, self.sums @ joint @ self.sums.T, shrinkage

    def conditionals(self, h):
        """(4, K, M): mean, variance, shrinkage and SD."""
        mean, covariance, shrinkage = self.joint(h)
        variance = np.maximum(np.einsum("kaa->ka", covariance), 1e-300)
        return np.array([mean, variance, shrinkage, np.sqrt(variance)])

    def cdf(self, x, c):
        return ndtr((x - c[0]) / c[3])


@dataclass
class Counts:
    """One row for each group of g, labelled from 0."""

    family: str
    k: np.ndarray
    size: np.ndarray
    x: dict = field(default_factory=lambda: {"Intercept": 1})

    @property
    def names(self):
        term = "proportion" if self.family == "beta-binomial" else "rate"
        return [f"g/{j}/{term}" for j in range(len(self.k))]

    def _shapes(self, h):
        linear = sum(h[name][:, None] * x * np.ones(len(self.k)) for name, x in self.x.items())
        total = h["dispersion"][:, None] ** -2.0
        if self.family == "beta-binomial":
            return total * expit(linear), total * expit(-linear)
        return total + 0 * linear, total * np.exp(-linear)

    def log_likelihood(self, h):
        (a, b), k, n = self._shapes(h), self.k, self.size

        def rising(a, k):  # from betaln, which does not cancel when one argument is huge
            return np.where(k > 0, gammaln(k + (k == 0)) - betaln(a, k + (k == 0)), 0)

        if self.family == "beta-binomial":
            ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
            return (ways + rising(a, k) + rising(b, n - k) - rising(a + b, n)).sum(1)
        return (rising(a, k) - gammaln(k + 1) - a * np.log1p(n / b) - k * np.log1p(b / n)).sum(1)

    def conditionals(self, h):
        """(5, K, M): mean, variance, shrinkage and the two shapes."""
        a, b = self._shapes(h)
        if self.family == "beta-binomial":
            a, b, total = a + self.k, b + (self.size - self.k), a + b + self.size
            return np.array(
                [a / total, a * b / total**2 / (total + 1), 1 - self.size / total, a, b]
            )
        a, b = a + self.k, b + self.size
        return np.array([a / b, a / b**2, 1 - self.size / b, a, b])

    def cdf(self, x, c):
        if self.family == "beta-binomial":
            return betainc(c[3], c[4], np.clip(x, 0, 1))
        return gammainc(c[3], c[4] * max(x, 0))


def _batched(function, h, count, axis):
    parts = [{n: v[i : i + 2000] for n, v in h.items()} for i in range(0, count, 2000)]
    return np.concatenate([function(part) for part in parts], axis=axis)


def _first_box(name, prior):
    """Wide, but short of where a dense covariance matrix is singular in float64."""
    low, high = {"sigma": (-4, 5), "dispersion": (-12, 4)}.get(name, (-12, 9))
    return low, (12 if prior.support()[1] < np.inf else high)


class Truth:
    """The posterior on a product grid. `priors` holds every hyperparameter's prior or value.

    `box` bounds the unconstrained axes, and `change` maps the values on the axes to the model's,
    with a correction to the log prior.
    """

    def __init__(self, model, priors, box=None, sizes=None, change=lambda h: (h, 0)):
        self.model, self.change = model, change
        self.known = {n: p for n, p in priors.items() if isinstance(p, int | float)}
        self.free = {n: distribution(n, p) for n, p in priors.items() if n not in self.known}
        d = len(self.free)
        limits = [(box or {}).get(n) or _first_box(n, p) for n, p in self.free.items()]
        shapes = [(sum(ends) / 2, ends[1] - ends[0], *ends) for ends in limits]
        sizes = np.array(sizes or [SIZES[d]] * d, int)
        for _ in range(12):  # zoom in on the mass, on coarse grids
            self._evaluate(shapes, np.maximum(sizes // 2, 11))
            before, shapes = shapes, [self._zoom(a, ends) for a, ends in enumerate(limits)]
            if all(new[1] > 0.7 * old[1] for new, old in zip(shapes, before, strict=True)):
                break
        self._evaluate(shapes, sizes)
        kept = self.mass.ravel() > 1e-7 / self.mass.size**1.25
        self.weights = self.mass.ravel()[kept]
        self.h = {name: values[kept] for name, values in self.h.items()}

    def _evaluate(self, shapes, sizes):
        self.shapes, self.t, self.u, values, log_mass = shapes, [], [], [], np.zeros(())
        for prior, (centre, scale, *ends), size in zip(
            self.free.values(), shapes, sizes, strict=True
        ):
            t = np.linspace(*np.arcsinh((np.array(ends) - centre) / scale), size)
            self.t.append(t)
            self.u.append(centre + scale * np.sinh(t))
            x, log_prior = _constrain(prior, self.u[-1])
            values.append(x)
            log_mass = np.add.outer(
                log_mass, log_prior + np.log(scale * np.cosh(t) * (t[1] - t[0]))
            )
        mesh = np.meshgrid(*values, indexing="ij")
        h = {name: grid.ravel() for name, grid in zip(self.free, mesh, strict=True)}
        h |= {name: np.full(log_mass.size, float(v)) for name, v in self.known.items()}
        self.on_axes = h
        self.h, correction = self.change(h)
        log_likelihood = _batched(self.model.log_likelihood, self.h, log_mass.size, 0)
        log_mass = log_mass + (log_likelihood + correction).reshape(log_mass.shape)
        self.log_evidence = logsumexp(log_mass)
        self.mass = np.exp(log_mass - self.log_evidence)
        self.axis_names = [name for name in self.free if self.h[name] is h[name]]

    def _marginal(self, a):
        return np.moveaxis(self.mass, a, 0).reshape(len(self.u[a]), -1).sum(1)

    def _zoom(self, a, ends):
        u, mass = self.u[a], self._marginal(a)
        centre = mass @ u
        sd = max(np.sqrt(mass @ (u - centre) ** 2), np.gradient(u)[mass.argmax()] / 3)
        inside = np.flatnonzero(mass * np.exp(2 * np.maximum(u - centre, 0)) > 1e-7)
        padded = np.r_[ends[0], u, ends[1]]
        return centre, min(1.5 * sd, 1.5), padded[inside[0]], padded[inside[-1] + 2]

    def hyperparameter(self, name):
        """Mean, SD and the quantiles at LEVELS, which are NaN for one that has no axis."""
        mean = self.weights @ self.h[name]
        quantiles = np.full(len(LEVELS), np.nan)
        if name in self.axis_names:
            a = list(self.free).index(name)
            t = np.linspace(*self.t[a][[0, -1]], 4001)
            root = CubicSpline(self.t[a], self._marginal(a) ** 0.1)((t[1:] + t[:-1]) / 2)
            cdf = np.r_[0, np.cumsum(np.maximum(root, 0) ** 10)]
            u = self.shapes[a][0] + self.shapes[a][1] * np.sinh(np.interp(LEVELS * cdf[-1], cdf, t))
            quantiles = _constrain(self.free[name], u)[0]
        return np.r_[mean, np.sqrt(self.weights @ (self.h[name] - mean) ** 2), quantiles]

    def summaries(self, most=None):
        """By name: mean, SD, the quantiles at LEVELS and shrinkage, for `most` of the values."""
        found = {name: np.r_[self.hyperparameter(name), np.nan] for name in self.free}
        w, names = self.weights, self.model.names
        conditionals = _batched(self.model.conditionals, self.h, len(w), 1)
        for m in np.unique(np.linspace(0, len(names) - 1, most or len(names)).round().astype(int)):
            c = conditionals[:, :, m].copy()
            mean = w @ c[0]
            sd = np.sqrt(w @ (c[1] + (c[0] - mean) ** 2))
            heavy = w > 1e-4 / len(w)
            c_heavy, w_heavy = c[:, heavy], w[heavy]

            def miss(x, p, c=c_heavy, w=w_heavy):
                return w @ self.model.cdf(x, c) - p

            ends = mean - 7 * sd, mean + 7 * sd
            quantiles = [brentq(miss, *ends, args=(p,), xtol=1e-6 * sd) for p in LEVELS]
            found[names[m]] = np.r_[mean, sd, quantiles, w @ c[2]]
        return found


def reported(fit, pooling="partial"):
    """A fit's tables, in the layout of `Truth.summaries`."""
    found = {}
    for table in (fit.population, fit.groups):
        rows = [table(level, pooling).to_dicts() for level in (0.95, 0.9)]
        for wide, narrow in zip(*rows, strict=True):
            name = wide.get("parameter") or "{factor}/{group}/{term}".format(**wide)
            quantiles = (
                wide["lower"],
                narrow["lower"],
                wide["median"],
                narrow["upper"],
                wide["upper"],
            )
            found[name] = np.array(
                [wide["mean"], wide["sd"], *quantiles, wide.get("shrinkage")], float
            )
    return found


def worst(found, truth):
    """The largest error in posterior SDs, and where it is. NaN in `truth` is not compared."""
    columns = ["mean", "sd", *LEVELS, "shrinkage"]
    errors = []
    for name, true in truth.items():
        unit = (true[5] - true[3]) / 3.29 if np.isfinite(true[3]) else true[1]
        for column, a, b in zip(columns, found[name], true, strict=True):
            error = abs(a - b) / (1 if column == "shrinkage" else unit)
            if not np.isnan(b):
                errors.append(
                    (float(np.nan_to_num(error, nan=np.inf)), f"{name} {column}: {a} for {b}")
                )
    return max(errors)


def true_error(fit, truth, most=None):
    """Of the tables and, where the fit has one, the log evidence."""
    errors = [worst(reported(fit), truth.summaries(most))]
    if fit.log_evidence is not None:
        errors.append((abs(fit.log_evidence - truth.log_evidence), "log evidence"))
    return max(errors)


def assert_close(fit, truth, most=None):
    error, where = true_error(fit, truth, most)
    assert error <= fit.accuracy.tolerance, f"{error:.3g} SDs off in {where}; {fit.accuracy}"


def panel(y, x=None, **options):
    """Data and model for y (groups, rows), where all groups share x and have their own slope."""
    groups, rows = y.shape
    data = {"y": y.ravel(), "g": np.repeat(np.arange(groups), rows)}
    columns = {"Intercept": 1}
    if x is not None:
        data["x"], columns["x"] = np.tile(x, groups), x
    return data, Gaussian(y, columns, [Factor("g", np.zeros(rows, int), columns)], **options)
