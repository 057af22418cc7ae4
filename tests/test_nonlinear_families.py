"""Nonlinear means beyond normal rows, against brute-force quadrature."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from dense import LEVELS
from helpers import example
from scipy import stats
from scipy.special import expit

import partialpool as pp

GROUPS, TIMES = 4, 6
CURVE = "a - exp(-k * t); a ~ (1 | g); k ~ 1"
PRIORS = {"a.Intercept": "normal(1, 0.5)", "k.Intercept": "log_normal(-1, 0.5)", "sd": 0.4}
NEW = {"g": [0, 1, 2, 3, 9], "t": [0.0, 2.5, 5.0, 12.0, 3.0], "n": [10] * 5, "hours": [1.0] * 5}
LIMIT = 1.2


def growth():
    rng = np.random.default_rng(0)
    g, t = np.indices((GROUPS, TIMES)).reshape(2, -1)
    eta = 1 + 0.4 * rng.normal(size=GROUPS)[g] - np.exp(-0.4 * t)
    hours, y = rng.uniform(1, 4, len(g)), eta + 0.3 * rng.normal(size=len(g))
    columns = {
        "count": rng.poisson(hours * np.exp(eta)),
        "hits": rng.binomial(10, expit(eta)),
        "size": rng.gamma(4, np.exp(eta) / 4),
        "capped": np.minimum(y, LIMIT),
        "above": y > LIMIT,
    }
    return pl.DataFrame({"g": g, "t": t, "hours": hours, "y": y, **columns}).with_columns(n=10)


# The response, the family's known parameters, the mean from eta, and a row's density.
FAMILIES = {
    "poisson": (
        "count | exposure(hours)",
        {},
        np.exp,
        lambda row, eta: stats.poisson.pmf(row["count"], row["hours"] * np.exp(eta)),
    ),
    "binomial": (
        "hits | trials(n)",
        {},
        expit,
        lambda row, eta: stats.binom.pmf(row["hits"], 10, expit(eta)),
    ),
    "gamma": (
        "size",
        {"dispersion": 0.5},
        np.exp,
        lambda row, eta: stats.gamma.pdf(row["size"], 4, scale=np.exp(eta) / 4),
    ),
    "student-t": (
        "y",
        {"sigma": 0.3, "df": 4},
        lambda eta: eta,
        lambda row, eta: stats.t.pdf(row["y"], 4, eta, 0.3),
    ),
    "normal": (
        "capped | cens(above)",
        {"sigma": 0.3},
        lambda eta: eta,
        lambda row, eta: (stats.norm.sf if row["above"] else stats.norm.pdf)(
            row["capped"], eta, 0.3
        ),
    ),
}


@cache
def quadrature(family):
    """The log evidence, and for each NEW row the values of eta with their masses."""
    density, step = FAMILIES[family][-1], 0.01
    own, centres = np.arange(-2, 4, step), np.arange(-1, 3, 4 * step)
    scores = np.linspace(-5, 5, 101)
    k = np.exp(-1 + 0.5 * scores)[:, None]
    likelihoods = {g: np.ones((len(k), len(own))) for g in NEW["g"]}
    for row in growth().to_dicts():
        likelihoods[row["g"]] *= density(row, own - np.exp(-k * row["t"]))
    population = step * stats.norm.pdf(own[:, None], centres, 0.4)
    marginals = {g: likelihood @ population for g, likelihood in likelihoods.items()}
    weights = np.outer(0.1 * stats.norm.pdf(scores), 4 * step * stats.norm.pdf(centres, 1, 0.5))
    weights = weights * np.prod(list(marginals.values()), axis=0)
    rows = []
    for g, t in zip(NEW["g"], NEW["t"], strict=True):
        masses = (weights / marginals[g]) @ population.T * likelihoods[g] / weights.sum()
        rows.append(((own - np.exp(-k * t)).ravel(), masses.ravel()))
    return np.log(weights.sum()), rows


def quantiles_of(values, masses):
    distinct, places = np.unique(values, return_inverse=True)
    masses = np.bincount(places, masses)
    return np.interp(LEVELS[::2], masses.cumsum() - masses / 2, distinct)


@cache
def fitted(family):
    response, known, _, _ = FAMILIES[family]
    return pp.fit(f"{response} ~ {CURVE}", growth(), family=family, priors=PRIORS | known)


@pytest.mark.parametrize("family", FAMILIES)
def test_against_quadrature(family):
    fit, mean = fitted(family), FAMILIES[family][2]
    log_evidence, rows = quadrature(family)
    tolerance = fit.accuracy.tolerance
    assert fit.log_evidence == pytest.approx(log_evidence, abs=tolerance)
    quantiles = np.array([quantiles_of(*row) for row in rows])
    slack = tolerance * (quantiles[:, 2:] - quantiles[:, :1]) / 3.92
    found = fit.predict(NEW).select("lower", "median", "upper").to_numpy()
    assert (mean(quantiles - slack) <= found).all()
    assert (found <= mean(quantiles + slack)).all()


def test_new_counts():
    hours = 3.0
    found = fitted("poisson").predict(NEW | {"hours": [hours] * 5}, target="observation")
    for row, (eta, masses) in zip(found.to_dicts(), quadrature("poisson")[1], strict=True):
        rates = hours * np.exp(eta)
        mean = masses @ rates
        sd = np.sqrt(mean + masses @ (rates - mean) ** 2)
        assert row["median"] == pytest.approx(np.round(row["median"]))
        below, upto = (masses @ stats.poisson.cdf(row["median"] - less, rates) for less in (1, 0))
        assert below - 0.02 < 0.5 < upto + 0.02
        assert [row["mean"], row["sd"]] == pytest.approx([mean, sd], abs=0.05 * sd)


def test_a_new_groups_rate_under_a_heavy_tailed_sd():
    """Some nodes then have rates beyond 1e100, which must not blur the bulk."""
    priors = PRIORS | {"sd": "half_cauchy(1)"}
    data = growth().filter(pl.col("g") < 3)
    fit = pp.fit(f"count | exposure(hours) ~ {CURVE}", data, family="poisson", priors=priors)
    new, count = {"g": [9], "t": [3.0], "hours": [1.0]}, 10_000
    found, draws = fit.predict(new, level=0.8), np.asarray(fit.predict(new, draws=count, seed=0))
    assert found["mean"][0] == np.inf
    below = (draws < found.select("lower", "median", "upper").to_numpy()).mean(axis=0)
    # An error of one SD moves a CDF by 0.4 at the most.
    bound = 0.4 * fit.accuracy.tolerance + 4 * 0.5 / count**0.5
    assert below == pytest.approx([0.1, 0.5, 0.9], abs=bound)


def test_student_t_saves_a_knee_from_one_spoilt_reading():
    formula, clean = "capacity ~ knee(cycle | cell)", example("knee_cells")
    slipped_point = 1 + 9 * (pl.int_range(pl.len()) == 200)
    spoilt = clean.with_columns(pl.col("capacity") * slipped_point)
    expected, fit = pp.fit(formula, clean), pp.fit(formula, spoilt, family="student-t")
    assert fit.accuracy.met
    found, truth = (
        own.population().filter(~pl.col("parameter").is_in(["sigma", "df"]))
        for own in (fit, expected)
    )
    # The two likelihoods weigh the sound rows differently, which may move an estimate by half an SD.
    assert ((found["median"] - truth["median"]).abs() / truth["sd"]).max() < 0.5
    assert (found["sd"] / truth["sd"]).max() < 1.2


@pytest.mark.parametrize("family", ["ordinal", "gamma-poisson"])
def test_refused_families(family):
    with pytest.raises(pp.InputError, match="nonlinear mean"):
        pp.fit(f"hits ~ {CURVE}", growth(), family=family, priors=PRIORS)
