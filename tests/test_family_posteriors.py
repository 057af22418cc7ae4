"""Each family's posterior against a dense grid over SciPy's densities, and its ML fit against R's."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, by
from references import (
    NEWER,
    REFERENCES,
    distribution,
    formula_of,
    likelihood_of,
    log_density,
    planted,
)
from scipy import stats
from scipy.interpolate import CubicSpline

import partialpool as pp

SHARES = [0.025, 0.5, 0.975]
THRESHOLDS = -0.8, 0.6


def middles(low, high, count):
    return low + (high - low) * (np.arange(count) + 0.5) / count


def axes_of(name):
    """For each own parameter: its name, its prior, a grid, and the prior's mass there."""
    if name == "ordinal":
        grid = middles(-3.6, 3.6, 44)
        names = "threshold[1|2]", "threshold[2|3]"
        return [(n, "normal(0, 1)", grid, stats.norm.pdf(grid) * 7.2 / 44) for n in names]
    found, count = [], 20 if len(REFERENCES[name].own) > 1 else 60
    for own, usual in zip(likelihood_of(name).own, REFERENCES[name].own, strict=True):
        if own.kind == "probability":
            grid = middles(0, 0.7, 2 * count)
            found.append((own.name, "beta(3, 7)", grid, stats.beta(3, 7).pdf(grid) * 0.35 / count))
        else:
            z, prior = middles(-4.5, 4.5, count), f"log_normal({np.log(usual)}, 0.2)"
            found.append((own.name, prior, usual * np.exp(0.2 * z), stats.norm.pdf(z) * 9 / count))
    return found


def quantiles(values, density):
    """From a smooth density at evenly numbered points of a grid."""
    steps, fine = np.arange(len(values)), np.linspace(-0.5, len(values) - 0.5, 4000)
    cdf = CubicSpline(steps, density).antiderivative()(fine)
    return CubicSpline(steps, values)(np.interp(SHARES, (cdf - cdf[0]) / (cdf[-1] - cdf[0]), fine))


def dense(name, data, link):
    """Of y ~ (1 | g): each parameter's quantiles, the first group's, and the log evidence."""
    axes, ordered = axes_of(name), name == "ordinal"
    own = np.array(list(product(*(axis[2] for axis in axes))))
    prior = np.prod(list(product(*(axis[3] for axis in axes))), axis=1)
    if ordered:
        prior = 2 * prior * (own[:, 0] < own[:, 1])
        own[prior == 0] = THRESHOLDS
    eta, sd = np.linspace(-6, 6, 201), middles(0, 2.4, 48)
    centre = np.zeros(1) if ordered else eta[::2]
    y, n, c, w = (data[column].to_numpy() for column in "yncw")
    y, given = y - ordered, tuple(own.T[:, :, None, None])
    with np.errstate(all="ignore"):
        rows = distribution(name, n, eta[:, None], given, link)
        logs = log_density(rows, y)
        if c.any():
            logs = np.choose(c + 1, [np.log(rows.cdf(y)), logs, np.log(rows.sf(y))])
    logs = np.nan_to_num(logs, nan=-1e4, neginf=-1e4).reshape(-1, len(eta), len(y))
    groups = np.exp(logs * w @ np.eye(10)[data["g"]])
    kernel = stats.norm.pdf(eta, centre[:, None, None], sd[:, None])
    kernel = (kernel / kernel.sum(axis=2, keepdims=True)).reshape(-1, len(eta))
    level = np.ones(1) if ordered else stats.norm.pdf(centre) * 0.12
    population = np.outer(level, stats.halfnorm(0, 0.6).pdf(sd) * 0.05).ravel()
    each = kernel @ groups
    others = prior[:, None] * population * each[..., 1:].prod(axis=2)
    joint = (others * each[..., 0]).reshape(*(len(axis[2]) for axis in axes), len(centre), len(sd))
    grids = {axis[0]: axis[2] for axis in axes} | {"Intercept": centre, "sd(Intercept|g)": sd}
    found = {
        parameter: quantiles(grid, np.einsum(joint, range(joint.ndim), [i]))
        for i, (parameter, grid) in enumerate(grids.items())
        if len(grid) > 1
    }
    mass = (others @ kernel * groups[..., 0]).ravel().repeat(5)
    between = eta[:, None] + middles(-0.03, 0.03, 5)
    means = np.broadcast_to(
        distribution(name, 1, between, given, link).mean(), (len(own), *between.shape)
    )
    first = np.quantile(means.ravel(), SHARES, weights=mass, method="inverted_cdf")
    return found, first, np.log(joint.sum())


CASES = [(name, None, "") for name in NEWER] + [
    ("binomial", "cloglog", "weights(w)"),
    ("ordinal", "probit", "weights(w)"),
    ("ordinal", "cloglog", ""),
    ("normal", "log", ""),
    ("normal", None, "cens(c)"),
    ("lognormal", None, "cens(c)"),
    ("lognormal", None, "weights(w)"),
    ("weibull", None, "cens(c) + weights(w)"),
    ("negative-binomial", None, "cens(c)"),
]


@pytest.mark.parametrize(("name", "link", "terms"), CASES)
def test_the_posterior_is_the_dense_one(name, link, terms, monkeypatch):
    ordered, rng = name == "ordinal", np.random.default_rng(1)
    data = planted(name, 10, 4, own=THRESHOLDS if ordered else None, intercept=0.8 * (not ordered))
    data = data.with_columns(
        c=rng.choice([-1, 0, 0, 0, 1], 40) * ("cens" in terms),
        w=rng.uniform(0.3, 1.6, 40) ** ("weights" in terms),
    )
    axes = axes_of(name)
    priors = {axis[0]: axis[1] for axis in axes} | {"sd": "half_normal(0.6)"}
    priors |= {} if ordered else {"Intercept": "normal(0, 1)"}
    formula = formula_of(name, *filter(None, [terms]), right="(1 | g)")
    expected, first, log_evidence = dense(name, data, link)
    for on_grid in False, True:
        if on_grid:
            monkeypatch.setattr("partialpool.engines.latent.engine.error_left", lambda *_: np.inf)
        fit = pp.fit(formula, data, family=name, link=link, priors=priors)
        assert fit.accuracy.met and fit.accuracy.method != "nuts"
        population = by(fit.population(), "parameter")
        pairs = [(population[key], value) for key, value in expected.items()]
        for row, value in [*pairs, (fit.groups().row(0, named=True), first)]:
            allowed = 0.05 * (value[2] - value[0]) / 3.92 + 0.02 * np.diff(value).max()
            assert [row["lower"], row["median"], row["upper"]] == pytest.approx(value, abs=allowed)
        assert fit.log_evidence == pytest.approx(log_evidence, abs=0.05)


@pytest.mark.parametrize("right", ["x + (1 | g); hurdle ~ x", "x + (0 + x | g)", "x"])
def test_the_grid_gives_the_answers_of_the_latent_engine(right, monkeypatch):
    data, new = planted("hurdle-poisson", 10, 12), {"g": [0, 1, 99], "x": [0.5, -1.0, 1.0]}
    latent = pp.fit(f"y ~ {right}", data, family="hurdle-poisson")
    monkeypatch.setattr("partialpool.engines.latent.engine.error_left", lambda *_: np.inf)
    grid = pp.fit(f"y ~ {right}", data, family="hurdle-poisson")
    assert latent.accuracy.method.startswith("expectation")
    assert not grid.accuracy.method.startswith(("expectation", "nuts"))
    assert_same(grid.population(), latent.population(), 0.1)
    assert_same(grid.groups(), latent.groups(), 0.1)
    assert_same(grid.predict(new, 0.8)[:2], latent.predict(new, 0.8)[:2], 0.1)
    drawn = grid.predict(new, draws=2000, seed=0).median().row(0)
    assert drawn == pytest.approx(latent.predict(new)["median"].to_list(), rel=0.05)
    assert grid.check().flagged == latent.check().flagged
    if "|" in right:
        assert grid.loo().table["elpd"].to_numpy() == pytest.approx(
            latent.loo().table["elpd"].to_numpy(), abs=0.1
        )


@pytest.mark.parametrize(
    ("name", "terms", "right"),
    [
        ("ordinal", (), "(1 | g)"),
        ("weibull", ("cens(n)", "weights(w)"), "x + (1 | g)"),
        ("zero-inflated-poisson", (), "x + (1 | g); zero_inflation ~ x"),
    ],
)
def test_nuts_agrees(name, terms, right):
    data = planted(name, 8, 8).with_columns(n=pl.col("x") > 1, w=1 + pl.col("g") % 2)
    sampled, exact = (
        pp.fit(formula_of(name, *terms, right=right), data, family=name, **options)
        for options in ({"method": "nuts", "tolerance": 0.15}, {})
    )
    assert sampled.accuracy.method == "nuts" != exact.accuracy.method
    for table in pp.Fit.population, pp.Fit.groups:
        found, expected = table(sampled), table(exact)
        assert ((found["median"] - expected["median"]).abs() < 0.15 * expected["sd"]).all()
        assert_same(found, expected, 0.5)  # the ends of an interval are noisier


# glmmTMB 1.1.14, clmm of ordinal 2025.12.29 and survreg of survival 3.8, in our parameters and order.
# With 40 rows in a group, Laplace's approximation is close.
FROM_R = [
    ("student-t", None, "", [1.5029, 0.4199, 0.4772, 0.6269, 3.8432]),
    ("gamma", None, "", [1.4777, 0.4073, 0.4723, 0.5831]),
    ("beta", None, "", [-0.5173, 0.4012, 0.4806, 0.2907]),
    ("overdispersed-binomial", None, "", [-0.4391, 0.4101, 0.5186, 0.3343]),
    ("negative-binomial", None, "", [1.4694, 0.4119, 0.4669, 0.6468]),
    ("zero-inflated-poisson", None, "", [1.4738, 0.3924, 0.5057, 0.2882]),
    ("zero-inflated-negative-binomial", None, "", [1.4817, 0.3687, 0.4882, 0.3027, 0.4178]),
    ("hurdle-poisson", None, "", [1.4791, 0.3955, 0.5013, 0.2917]),
    ("hurdle-negative-binomial", None, "", [1.4726, 0.3939, 0.4802, 0.2917, 0.4300]),
    ("binomial", "cloglog", "", [-0.7197, 0.3041, 0.4252]),
    ("normal", None, "; sigma ~ x", [1.4862, 0.4037, 0.4723, -0.3898, 0.0293]),
    (
        "zero-inflated-poisson",
        None,
        "; zero_inflation ~ x",
        [1.4754, 0.3910, 0.5050, -0.8989, -0.0522],
    ),
    ("ordinal", None, "", [0.5185, -1.3283, 0.0267, 1.0346, 0.4757]),
    ("ordinal", "probit", "", [0.3102, -0.8013, 0.0140, 0.6241, 0.2862]),
]


@pytest.mark.parametrize(("name", "link", "more", "expected"), FROM_R)
def test_maximum_likelihood_is_that_of_r(name, link, more, expected):
    fit = pp.fit(
        formula_of(name) + more, planted(name, 12, 40), family=name, link=link, method="ml"
    )
    assert fit.population()["median"].to_list() == pytest.approx(expected, rel=2e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("weibull", [1.5303, 0.4030, 1.5529]), ("lognormal", [1.4748, 0.4244, 0.7382])],
)
def test_censored_lives_are_those_of_survreg(name, expected):
    data = planted(name, 12, 40).with_columns(c=pl.col("y") > 7, y=pl.col("y").clip(None, 7))
    fit = pp.fit("y | cens(c) ~ x", data, family=name, method="ml")
    assert fit.population()["median"].to_list() == pytest.approx(expected, abs=1e-3)


def test_thresholds_have_the_standard_errors_of_clm():
    fit = pp.fit("y ~ x", planted("ordinal", 12, 40), family="ordinal", link="cloglog", method="ml")
    table = fit.population()
    assert table["mean"].to_list() == pytest.approx([0.3212, -1.3684, -0.3553, 0.2525], abs=1e-4)
    assert table["sd"].to_list() == pytest.approx([0.0543, 0.0963, 0.0667, 0.0586], rel=0.02)


def test_crossed_lognormal_rows_beside_a_few_wide_groups():
    """Their SD's long tail is in the other factor's means, and must not upset the quantiles."""
    rng, g = np.random.default_rng(0), np.arange(500) // 25
    h = rng.integers(7, size=500)
    data = {"g": g, "h": h, "y": np.exp(rng.normal(rng.normal(0, 1.5, 7)[h], 0.1))}
    priors = {"sigma": 0.1}
    found = pp.fit("y ~ (1 | g) + (1 | h)", data, family="lognormal", priors=priors).groups()
    logs = pp.fit("log(y) ~ (1 | g) + (1 | h)", data, priors=priors).groups()
    for end in ("lower", "median", "upper"):
        away = found[end].log()[:20] - 0.1**2 / 2 - logs[end][:20]
        assert (away.abs() < 0.1 * logs["sd"][:20]).all()
