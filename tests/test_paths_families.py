"""Paths beyond plain normal rows, against a filter on a grid and against dense covariance matrices."""

import numpy as np
import polars as pl
import pytest
from dense import LEVELS, Truth
from kriging import Kriging, prediction_error, same
from scipy import stats
from scipy.special import expit

import partialpool as pp

GROUPS, TIMES = 3, 8
# At a row, between two, ahead, and in a new group.
NEW = {"g": [0, 1, 2, 9], "t": [3.0, 4.5, 10.0, 4.0], "n": [12] * 4}
RHO, SIGMA, LIMIT = 0.6, 0.3, 1.4
STEP = 0.04  # of the filter's grid


def series():
    rng = np.random.default_rng(0)
    g, t = np.indices((GROUPS, TIMES)).reshape(2, -1)
    eta = 1 + 0.35 * rng.normal(size=(GROUPS, TIMES)).cumsum(axis=1).ravel()
    y = eta + SIGMA * rng.normal(size=len(g))
    columns = {
        "count": rng.poisson(np.exp(eta)),
        "hits": rng.binomial(12, expit(eta)),
        "capped": np.minimum(y, LIMIT),
        "above": y > LIMIT,
    }
    return pl.DataFrame({"g": g, "t": 1.0 * t, "y": y, "x": t % 2, **columns}).with_columns(n=12)


def censored_density(row, eta):
    return (
        stats.norm.sf(LIMIT, eta, SIGMA) if row["above"] else stats.norm.pdf(row["y"], eta, SIGMA)
    )


# The response, the mean from eta, and a row's density.
FAMILIES = {
    "poisson": ("count", np.exp, lambda row, eta: stats.poisson.pmf(row["count"], np.exp(eta))),
    "binomial": (
        "hits | trials(n)",
        expit,
        lambda row, eta: stats.binom.pmf(row["hits"], 12, expit(eta)),
    ),
    "normal": ("capped | cens(above)", lambda eta: eta, censored_density),
}


def grid_filter(kind, density):
    """The log evidence, and the quantiles of eta in the NEW rows, by forward and backward passes.

    The intercept has the prior normal(1, 0.5), and the path's SD log_normal(-1, 0.25).
    """
    path, intercepts = STEP * np.arange(-150, 151), 1 + STEP * np.arange(-60, 61, 2)
    eta = intercepts[:, None] + path
    densities = {(row["g"], row["t"]): density(row, eta) for row in series().to_dicts()}
    places = np.round((eta - eta.min()) / STEP).astype(int).ravel()
    scores = np.linspace(-4.5, 4.5, 13)
    evidence, masses = 0.0, np.zeros((len(NEW["g"]), places.max() + 1))
    for score in scores:
        sd = np.exp(-1 + 0.25 * score)

        def moves(gap, sd=sd):
            carried = 1 if kind == "rw" else RHO**gap
            variance = sd**2 * (gap if kind == "rw" else 1 - carried**2)
            chances = np.exp(-((path - carried * path[:, None]) ** 2) / (2 * variance))
            return chances / chances.sum(axis=1, keepdims=True)

        first = 1.0 * (path == 0) if kind == "rw" else STEP * stats.norm.pdf(path, 0, sd)
        weights = stats.norm.pdf(score) * (scores[1] - scores[0])
        weights = weights * stats.norm.pdf(intercepts, 1, 0.5) * 2 * STEP
        given_intercept = []
        for g, asked in zip(NEW["g"], NEW["t"], strict=True):  # each group is asked about once
            times = np.union1d(np.arange(TIMES), [asked])
            forward, backward = first * densities.get((g, 0), 1 + 0 * eta), np.ones(eta.shape)
            for t, gap in zip(times[1:], np.diff(times), strict=True):
                if t <= asked:
                    forward = forward @ moves(gap) * densities.get((g, t), 1)
            for t, gap in zip(times[:0:-1], np.diff(times)[::-1], strict=True):
                if t > asked:
                    backward = (backward * densities.get((g, t), 1)) @ moves(gap).T
            total = (forward * backward).sum(axis=1)
            weights = weights * total
            given_intercept.append(forward * backward / total[:, None])
        evidence += weights.sum()
        masses += [np.bincount(places, (weights[:, None] * p).ravel()) for p in given_intercept]
    edges = eta.min() + STEP * (np.arange(masses.shape[1]) + 0.5)
    quantiles = [np.interp(LEVELS[::2], mass.cumsum() / evidence, edges) for mass in masses]
    return np.log(evidence), np.array(quantiles)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["rw", "ar1"])
def test_against_a_filter_on_a_grid(kind, family):
    response, mean, density = FAMILIES[family]
    priors = {"Intercept": "normal(1, 0.5)", f"sd({kind}|g)": "log_normal(-1, 0.25)"}
    priors |= {"rho": RHO} if kind == "ar1" else {}
    priors |= {"sigma": SIGMA} if family == "normal" else {}
    fit = pp.fit(f"{response} ~ 1 + {kind}(t | g)", series(), family=family, priors=priors)
    log_evidence, quantiles = grid_filter(kind, density)
    tolerance = fit.accuracy.tolerance
    assert fit.log_evidence == pytest.approx(log_evidence, abs=tolerance)
    slack = tolerance * (quantiles[:, 2:] - quantiles[:, :1]) / 3.92
    found = fit.predict(NEW).select("lower", "median", "upper").to_numpy()
    assert (mean(quantiles - slack) <= found).all()
    assert (found <= mean(quantiles + slack)).all()


class UnequalNoise(Kriging):
    def _solve(self, h):
        sigmas = np.exp(h["sigma.Intercept"][:, None] + h["sigma.x"][:, None] * self.noisy)
        K, n = self.kernel({name: v[:, None, None] for name, v in h.items()}), len(self.y)
        return K, K[:, :n, :n] + sigmas[:, None] ** 2 * np.eye(n), n


def covariance(h):
    """Of the means of all rows, old and new, with an intercept whose prior is normal(0, 2)."""
    g, t = (np.append(series()[name], NEW[name]) for name in "gt")
    walk = h["sd(rw|g)"] ** 2 * np.minimum.outer(t, t)
    fading = h.get("sd(ar1|g)", 0) ** 2 * RHO ** np.abs(np.subtract.outer(t, t))
    return 4 + same(g) * (walk + fading)


def assert_agrees(fit, truth, new=NEW):
    assert fit.accuracy.met
    assert fit.log_evidence == pytest.approx(truth.log_evidence, abs=fit.accuracy.tolerance)
    error, where = prediction_error(fit, new, truth)
    assert error <= fit.accuracy.tolerance, where


TWO_PATHS = {
    "sd(rw|g)": "half_normal(0.5)",
    "sd(ar1|g)": "half_normal(0.5)",
    "sigma": "log_normal(-1.2, 0.4)",
}


def two_paths(scales, **options):
    priors = scales | {"Intercept": "normal(0, 2)", "rho": RHO}
    fit = pp.fit("y ~ 1 + rw(t | g) + ar1(t | g)", series(), priors=priors, **options)
    return fit, Truth(Kriging(series()["y"].to_numpy(), covariance, len(NEW["t"])), scales)


def test_two_paths_in_one_formula():
    assert_agrees(*two_paths(TWO_PATHS))


def test_two_paths_by_nuts():
    # Priors that keep the scales off zero spare the sampler their funnels, and so its time.
    scales = dict.fromkeys(TWO_PATHS, "log_normal(-1.2, 0.3)")
    fit, truth = two_paths(scales, method="nuts", tolerance=0.5)
    error, where = prediction_error(fit, NEW, truth)
    # A 2.5% quantile of n independent normal draws has a standard error of 2.7 / sqrt(n) SDs.
    assert error <= 4 * 2.7 / fit.accuracy.ess**0.5, where


@pytest.mark.parametrize("level", ["normal(-1.2, 0.4)", "normal(-3, 2)"], ids=["clear", "faint"])
def test_a_path_beside_a_formula_for_sigma(level):
    priors = {"sd(rw|g)": "half_normal(0.5)", "sigma.Intercept": level, "sigma.x": "normal(0, 0.7)"}
    fit = pp.fit(
        "y ~ 1 + rw(t | g); sigma ~ x", series(), priors=priors | {"Intercept": "normal(0, 2)"}
    )
    model = UnequalNoise(series()["y"].to_numpy(), covariance, 4, series()["x"].to_numpy())
    assert_agrees(fit, Truth(model, priors), NEW | {"x": [0] * 4})


@pytest.mark.parametrize("response", ["y", "capped | cens(above)"])
def test_the_evidence_levels_off_as_sigma_vanishes(response):
    """The engine comes to a tiny sigma from the sites of a usual one."""
    priors = {"Intercept": "normal(0, 2)", "sd": 0.5, "rho": RHO, "sigma.x": 0}
    formula = f"{response} ~ 1 + ar1(t | g); sigma ~ x"
    fit = pp.fit(formula, series(), priors=priors | {"sigma.Intercept": "normal(-8, 2)"})
    level = fit.population().filter(parameter="sigma.Intercept")
    # Below exp(-4) the noise is lost beside the path, so the posterior is the prior.
    assert level["median"][0] == pytest.approx(-8, abs=2 * fit.accuracy.tolerance)
    assert level["lower"][0] == pytest.approx(-8 - 2 * 1.96, abs=2 * fit.accuracy.tolerance)
