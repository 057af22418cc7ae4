"""`fit.accuracy.error` is honest: the true error is rarely above it."""

import dense
import numpy as np
from dense import Counts, Truth
from scipy import stats

import partialpool as pp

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
