"""`fit.accuracy.error` is honest: the true error is rarely above it."""

from dataclasses import replace

import dense
import dense_effects
import latent_error
import numpy as np
import pytest
from dense import Counts, Truth
from scipy import stats
from scipy.special import expit

import partialpool as pp
from partialpool.inference.tables import term_summaries

SD = "sd(Intercept|g)"


def scale_prior(rng, typical):
    s = typical * np.exp(rng.normal(0, 0.7))
    priors = [
        f"half_normal({s})",
        f"half_t(4, {s})",
        f"exponential({1 / s})",
        f"uniform(0, {3 * s})",
    ]
    priors += [f"log_normal({np.log(s)}, 0.7)", f"inv_gamma_variance(2, {s * s})"]
    return str(rng.choice(priors))


def normal_problem(rng):
    groups, tau = rng.choice([3, 5, 8, 20]), rng.choice([0, 0.3, 1, 5])
    priors, given = {SD: scale_prior(rng, 1 + tau)}, {"Intercept": (0, 4)}
    if rng.random() < 0.5:
        se, g = np.exp(rng.normal(0, 0.7, groups)), np.arange(groups)
        formula, data = (
            "y | se(s) ~ (1 | g)",
            {"y": rng.normal(1, np.hypot(se, tau)), "s": se, "g": g},
        )
        one = {"Intercept": 1}
        model = dense.Gaussian(data["y"], one, [dense.Factor("g", g, one)], given, se)
    else:
        y = rng.normal(rng.normal(1, tau, (groups**2, 1)), 1, (groups**2, rng.integers(2, 6)))
        formula, (data, model) = "y ~ (1 | g)", dense.panel(y, coefficients=given)
        priors["sigma"] = scale_prior(rng, 1.5)
    return pp.fit(formula, data, priors=priors | {"coef": "normal(0, 4)"}), Truth(model, priors)


def count_problem(rng, family):
    groups, dispersion = rng.choice([3, 6, 12, 30]), rng.choice([0.02, 0.2, 0.6])
    n, mean = rng.integers(2, rng.choice([10, 50, 1000]), groups), rng.uniform(0.05, 0.6)
    total = dispersion**-2
    if family == "beta-binomial":
        size, k = "trials", rng.binomial(n, rng.beta(total * mean, total * (1 - mean), groups))
    else:
        size, k = "exposure", rng.poisson(n * rng.gamma(total, mean / total, groups))
    intercept = str(rng.choice(["normal(-1, 1.5)", "logistic(0, 0.5)", "normal(0, 0.5)"]))
    priors = {"Intercept": intercept, "dispersion": scale_prior(rng, 0.4)}
    data = {"k": k, "n": n, "g": np.arange(groups)}
    fit = pp.fit(f"k | {size}(n) ~ (1 | g)", data, family=family, priors=priors)
    return fit, Truth(Counts(family, k, n), priors, sizes=[91, 41])


def grid_problem(seed):
    rng, family = (
        np.random.default_rng(seed),
        ["normal", "beta-binomial", "gamma-poisson"][seed % 3],
    )
    return normal_problem(rng) if family == "normal" else count_problem(rng, family)


def slope_problem(seed, groups):
    rng, x = np.random.default_rng(seed), np.linspace(-1, 1, 4)
    sds = rng.uniform(0.5, 2, 2)
    y = rng.normal(rng.normal(0, sds, (groups, 2)) @ [np.ones(4), x], 0.7)
    data, model = dense.panel(y, x, coefficients=dict.fromkeys(["Intercept", "x"], (0, 4)))
    priors = {SD: scale_prior(rng, 3), "sd(x|g)": scale_prior(rng, 3), "sigma": 0.7}
    priors["cor(Intercept,x|g)"] = f"lkj({rng.uniform(1, 3)})"
    fit = pp.fit("y ~ x + (x | g)", data, priors=priors | {"coef": "normal(0, 4)"}, seed=seed)
    return fit, Truth(model, priors)


def misses(problems, method):
    found = []
    for number, (fit, truth) in enumerate(problems):
        assert fit.accuracy.method.startswith(method)
        error, where = dense.true_error(fit, truth, most=2)
        assert error < 2 * fit.accuracy.tolerance, (number, where)
        if error > fit.accuracy.error:
            found.append((number, error, fit.accuracy.error, where))
    return found


def test_quadrature():
    assert len(found := misses(map(grid_problem, range(200)), "quadrature")) <= 10, found


FEW = 12
ALLOWED = stats.binom.isf(0.025, FEW, 0.05)  # more misses than this would refute a rate of 5%


def test_importance_sampling():
    problems = (slope_problem(seed, 5 + 3 * seed) for seed in range(FEW))
    assert len(found := misses(problems, "importance")) <= ALLOWED, found


def test_polynomial_rule():
    problems = (slope_problem(seed, 500 * (1 + seed)) for seed in range(FEW))
    assert len(found := misses(problems, "polynomial")) <= ALLOWED, found


def test_polynomial_rule_at_a_boundary():
    """Many groups whose slopes do not differ: the density is costly, and far from normal."""

    def problem(seed):
        rng, x = np.random.default_rng(seed), np.linspace(-1, 1, 4)
        y = rng.normal(rng.normal(0, 1, (300 + 50 * seed, 1)), 0.7, (300 + 50 * seed, 4))
        data, model = dense.panel(y, x, coefficients=dict.fromkeys(["Intercept", "x"], (0, 4)))
        priors = {SD: scale_prior(rng, 3), "sd(x|g)": "half_normal(1)", "sigma": 0.7}
        priors["cor(Intercept,x|g)"] = "lkj(2)"
        fit = pp.fit("y ~ x + (x | g)", data, priors=priors | {"coef": "normal(0, 4)"}, seed=seed)
        return fit, Truth(model, priors)

    assert len(found := misses(map(problem, range(FEW)), "polynomial")) <= ALLOWED, found


def inner_problem(seed, family, df):
    """Groups of very unequal size, under an SD that they hardly settle."""
    rng, groups = np.random.default_rng(seed), 6
    n, eta = np.ceil(rng.lognormal(2, 1, groups)), rng.normal(-1, rng.choice([0.2, 1]), groups)
    k = {
        "binomial": rng.binomial(n.astype(int), expit(eta)),
        "poisson": rng.poisson(n * np.exp(eta)),
        "normal": rng.normal(eta, n / 8),
    }[family]
    term, n = {"binomial": ("trials", n), "poisson": ("exposure", n), "normal": ("se", n / 8)}[
        family
    ]
    priors = {"Intercept": -1, SD: f"half_normal({rng.uniform(0.5, 1.5)})"}
    data, effects = {"k": k, "n": n, "g": np.arange(groups)}, f"student_t({df})" if df else "normal"
    fit = pp.fit(f"k | {term}(n) ~ (1 | g)", data, priors=priors, effects=effects)
    model = dense_effects.OneEffect(family, k, n, data["g"], {"Intercept": 1}, df=df)
    return fit, dense_effects.Truth(model, priors, size=61)


@pytest.mark.parametrize(
    ("family", "df"), [("binomial", None), ("poisson", None), ("poisson", 4), ("normal", 4)]
)
def test_inner_rules(family, df):
    problems = (inner_problem(seed, family, df) for seed in range(FEW))
    assert len(found := misses(problems, "quadrature")) <= ALLOWED, found


@pytest.mark.parametrize("kind", ["student_t(4)", "binomial", "beta-binomial"])
def test_the_estimate_holds_for_groups_that_were_not_probed(kind):
    """Against the same table on all the nodes. A few large groups among small ones are hardest."""
    over = 0
    for seed in range(FEW):
        rng, g = np.random.default_rng(seed), np.arange(40 if kind == "student_t(4)" else 200)
        n, u = np.ceil(rng.lognormal(2, 2, len(g))), rng.normal(-2, 0.3, len(g))
        if kind == "student_t(4)":
            data = {"y": rng.normal(u, 3 / n**0.5), "s": 3 / n**0.5, "g": g}
            fit = pp.fit("y | se(s) ~ (1 | g)", data, effects=kind)
        else:
            data = {"k": rng.binomial(n.astype(int), expit(u)), "n": n, "g": g}
            fit = pp.fit("k | trials(n) ~ (1 | g)", data, family=kind)
        thinned, levels = fit._result.posterior, (0.025, 0.975, 0.05, 0.95)
        whole = replace(thinned, table_nodes=thinned.integral.nodes)
        found, expected = (term_summaries(p, levels)[0][:-1] for p in (thinned, whole))
        over += (
            np.abs(found - expected) / (expected[5] - expected[4]) * 3.29
        ).max() > fit.accuracy.error
    assert over <= ALLOWED


def test_a_narrow_ridge_along_the_grids_diagonal_is_not_missed():
    """A separated coefficient makes one. Its nodes may all lie on the crest, on any axis's coarser grid too."""
    formula, data, sd = latent_error.problem_and_sd(3)
    rough, fine = (
        latent_error.result(latent_error.by_group, formula, data, priors={"sd": sd}, tolerance=aim)
        for aim in (0.01, 0.001)
    )
    assert latent_error.misses(latent_error.numbers(rough), latent_error.numbers(fine)).max() < 0.01
