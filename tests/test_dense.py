"""The public API against the dense reference."""

import dense
import numpy as np
import pytest
from dense import Counts, Factor, Gaussian, Truth, assert_close
from scipy import optimize, stats

import partialpool as pp

SD, SLOPE, COR = "sd(Intercept|g)", "sd(x|g)", "cor(Intercept,x|g)"
ONE = {"Intercept": 1}
SCHOOLS = {
    "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "s": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
    "g": np.arange(8),
}
META = "y | se(s) ~ (1 | g)"
COUNTS = {
    "g": np.arange(7),
    "k": np.array([0, 3, 9, 2, 14, 5, 1]),
    "n": np.array([12, 20, 25, 30, 31, 18, 3]),
    "w": np.array([1.0, 2, 4, 1.5, 5, 3, 2.5]),
}
SIZE = {"beta-binomial": "trials", "gamma-poisson": "exposure"}


def rows(sizes=(1, 2, 5, 3, 4, 5), origin=0.0):
    """g lies in b, which lies in a; c and e cross them; temp belongs to g."""
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, v, noise = rng.normal(size=(3, len(g)))
    level, slope, temp = rng.normal(size=(3, len(sizes)))[:, g]
    data = {"y": 3 + 1.5 * level + (1 + slope) * x + 0.7 * noise, "x": x + origin, "v": v + 2}
    labels = {"g": g, "b": g // 2, "a": g // 4, "c": np.arange(len(g)) % 3}
    labels["e"] = rng.integers(2, size=len(g))
    return data | labels | {"temp": temp + 1, "s": rng.uniform(0.5, 1.5, len(g))}


def schools(count=8, **options):
    data = {name: column[:count] for name, column in SCHOOLS.items()}
    return data, Gaussian(data["y"], ONE, [Factor("g", data["g"], ONE)], se=data["s"], **options)


def columns(data, *names):
    return {
        n: 1 if n == "Intercept" else np.prod([data[v] for v in n.split(":")], 0) for n in names
    }


def normal_priors(coefficients):
    return {name: f"normal({mean}, {sd})" for name, (mean, sd) in coefficients.items()}


@pytest.mark.parametrize(
    "prior",
    [
        "flat",
        "uniform(0, 20)",
        "uniform(2, 9)",
        "half_normal(5)",
        "half_cauchy(5)",
        "half_t(4, 10)",
        "exponential(0.2)",
        "log_normal(1, 0.8)",
        "inv_gamma_variance(0.001, 0.001)",
        "inv_gamma_variance(3, 50)",
        stats.gamma(2, scale=3),
        stats.pareto(2.5, scale=2),
        stats.beta(2, 3, scale=25),
        4.0,
    ],
    ids=lambda prior: prior.dist.name if hasattr(prior, "dist") else str(prior),
)
def test_every_prior_on_a_scale(prior):
    data, model = schools(coefficients={"Intercept": (2, 5)})
    fit = pp.fit(META, data, priors={"sd": prior, "Intercept": "normal(2, 5)"})
    assert (fit.log_evidence is None) == (prior == "flat")
    assert_close(fit, Truth(model, {SD: prior}))


@pytest.mark.parametrize("tolerance", [0.01, 0.0003])
def test_default_prior_with_known_errors(tolerance):
    data, model = schools()
    fit = pp.fit(META, data, tolerance=tolerance)
    scale = fit._result.engine.parameters[-1].prior.arguments[-1]
    assert_close(fit, Truth(model, {SD: f"half_t(3, {scale})"}))


@pytest.mark.parametrize("sigma", [0.8, "flat", "half_normal(2)", "inv_gamma_variance(2, 1)"])
def test_row_and_group_covariates(sigma):
    d, priors = rows(), {SD: "half_cauchy(2)", "sigma": sigma}
    x, given = (
        columns(d, "Intercept", "v", "temp"),
        {"Intercept": (1, 4), "v": (0, 0.3), "temp": (1, 2)},
    )
    model = Gaussian(
        d["y"], x, [Factor("g", d["g"], ONE)], given, own={"Intercept": columns(d, "temp")}
    )
    fit = pp.fit("y ~ v + temp + (1 | g)", d, priors=priors | normal_priors(given))
    assert_close(fit, Truth(model, priors))


def test_known_coefficient():
    d, priors = rows(), {SD: "half_normal(2)", "sigma": "exponential(1)"}
    model = Gaussian(d["y"] - 0.8 * d["x"], ONE, [Factor("g", d["g"], ONE)], {"Intercept": (0, 5)})
    fit = pp.fit("y ~ x + (1 | g)", d, priors=priors | {"x": 0.8, "Intercept": "normal(0, 5)"})
    assert_close(fit, Truth(model, priors))


def test_no_pooling_and_complete_pooling_of_rows():
    d, sigma = rows(), {"sigma": "half_normal(3)"}
    fit = pp.fit("y ~ x + (1 | g)", d, priors=sigma)
    groups = {f"g/{j}/Intercept": d["g"] == j for j in range(6)}
    apart = Truth(Gaussian(d["y"], groups | columns(d, "x"), []), sigma).summaries()
    assert dense.worst(dense.reported(fit, "none"), apart)[0] < 0.01
    alike = Truth(Gaussian(d["y"], columns(d, "Intercept", "x"), []), sigma).summaries()
    alike |= dict.fromkeys(groups, alike["Intercept"])
    assert dense.worst(dense.reported(fit, "complete"), alike)[0] < 0.01
    assert fit.groups()["unpooled"].to_numpy() == pytest.approx([apart[g][0] for g in groups])
    assert fit.groups()["pooled"].to_numpy() == pytest.approx([alike[g][0] for g in groups])


@pytest.mark.parametrize("family", SIZE)
@pytest.mark.parametrize(
    "priors",
    [
        {"Intercept": "logistic(0, 1)", "dispersion": "half_normal(0.5)"},
        {"Intercept": "flat", "dispersion": "half_cauchy(1)"},
        {"Intercept": "student_t(4, -1, 2)", "dispersion": "uniform(0.1, 2)"},
        {"Intercept": -1.0, "dispersion": stats.gamma(2, scale=0.3)},
        {"Intercept": "normal(0, 2)", "w": "normal(0, 1)", "dispersion": 0.4},
        {"Intercept": "normal(0, 2)", "w": "student_t(5, 0, 1)", "dispersion": "exponential(2)"},
    ],
)
def test_conjugate_families(family, priors):
    x = columns(COUNTS, *(name for name in priors if name != "dispersion"))
    formula = f"k | {SIZE[family]}(n) ~ {'w + ' * ('w' in x)}(1 | g)"
    fit = pp.fit(formula, COUNTS, family=family, priors=priors)
    # Near a dispersion of zero the conditionals are narrow, so coefficients need a fine grid.
    sizes = [61, 41, 35] if fit.accuracy.hyperparameters == 3 else None
    truth = Truth(Counts(family, COUNTS["k"], COUNTS["n"], x), priors, sizes=sizes)
    assert_close(fit, truth, most=3)


@pytest.mark.parametrize("family", SIZE)
def test_no_pooling_and_complete_pooling_of_counts(family):
    k, n = COUNTS["k"], COUNTS["n"]
    fit = pp.fit(f"k | {SIZE[family]}(n) ~ (1 | g)", COUNTS, family=family, priors={"coef": "flat"})
    if family == "beta-binomial":
        apart, alike = stats.beta(k + 1, n - k + 1), stats.beta(k.sum(), (n - k).sum())
    else:
        apart, alike = stats.gamma(k + 0.5, scale=1 / n), stats.gamma(k.sum(), scale=1 / n.sum())
    for pooling, true in [("none", apart), ("complete", alike)]:
        table = fit.groups(pooling=pooling).select("mean", "sd", "lower", "median", "upper")
        expected = np.array([true.mean(), true.std(), *map(true.ppf, (0.025, 0.5, 0.975))])
        assert np.abs((table.to_numpy() - expected.T).T / true.std()).max() < 0.01


# The formula's group terms, and each factor's name, varying terms and enclosing factors.
STRUCTURES = {
    "(x | g)": [("g", "Intercept x", "")],
    "(x || g)": [("g", "Intercept x", "")],
    "(0 + x | g)": [("g", "x", "")],
    "(x + v | g)": [("g", "Intercept x v", "")],
    "(1 | a/b/g)": [
        ("a", "Intercept", ""),
        ("a:b", "Intercept", "a"),
        ("a:b:g", "Intercept", "a a:b"),
    ],
    "(x | a/b/g)": [
        ("a", "Intercept x", ""),
        ("a:b", "Intercept x", "a"),
        ("a:b:g", "Intercept x", "a a:b"),
    ],
    "(x | b) + (1 | g)": [("b", "Intercept x", ""), ("g", "Intercept", "b")],
    "(1 | b) + (x + v | g)": [("b", "Intercept", ""), ("g", "Intercept x v", "b")],
    "(1 | g) + (1 | c)": [("g", "Intercept", ""), ("c", "Intercept", "")],
    "(x | g) + (v | c) + (1 | e)": [
        ("g", "Intercept x", ""),
        ("c", "Intercept v", ""),
        ("e", "Intercept", ""),
    ],
    "(1 | b/g) + (x | c)": [
        ("b", "Intercept", ""),
        ("b:g", "Intercept", "b"),
        ("c", "Intercept x", ""),
    ],
}


def structured(terms, known_errors=False):
    """A formula, its data and reference, values for the hyperparameters and coefficients' priors."""
    d, factors, values, rng = rows(origin=2), {}, {}, np.random.default_rng(1)
    for name, varying, inside in STRUCTURES[terms]:
        parts, varying = [d[part].astype(str) for part in name.split(":")], varying.split()
        labels = np.array([":".join(row) for row in zip(*parts, strict=True)])
        factors[name] = Factor(
            name, labels, columns(d, *varying), [factors[o] for o in inside.split()]
        )
        for i, s in enumerate(varying):
            values[f"sd({s}|{name})"] = rng.uniform(0.4, 1.5)
            for t in varying[i + 1 :] * ("||" not in terms):
                values[f"cor({s},{t}|{name})"] = rng.uniform(-0.45, 0.45)
    x = columns(d, "Intercept", "x", "v")
    given = dict.fromkeys(x, (0.5, 3))
    model = Gaussian(d["y"], x, list(factors.values()), given, d["s"] if known_errors else None)
    formula = f"y {'| se(s)' * known_errors} ~ x + v + {terms}"
    return (
        formula,
        d,
        model,
        values | ({} if known_errors else {"sigma": 0.7}),
        normal_priors(given),
    )


@pytest.mark.parametrize("known_errors", [False, True])
@pytest.mark.parametrize("terms", STRUCTURES)
def test_known_hyperparameters_are_exact(terms, known_errors):
    formula, data, model, values, given = structured(terms, known_errors)
    fit, truth = pp.fit(formula, data, priors=values | given), Truth(model, values)
    assert fit.log_evidence == pytest.approx(truth.log_evidence, abs=1e-8)
    found, true = dense.reported(fit), truth.summaries()
    assert set(found) == {*true, *values}
    error, where = dense.worst(found, true)
    assert error < 1e-5, where


@pytest.mark.parametrize("terms", ["(1 | a/b/g)", "(1 | g) + (1 | c)", "(x || g)"])
def test_multilevel_meta_analysis(terms):
    formula, data, model, values, given = structured(terms, known_errors=True)
    priors = dict.fromkeys(values, "half_normal(1.5)")
    assert_close(pp.fit(formula, data, priors=priors | given), Truth(model, priors), most=8)


def test_group_covariate_on_a_slope():
    d, priors = rows(), {SD: 1.2, SLOPE: "half_normal(1)", COR: "lkj(1.5)", "sigma": 0.7}
    own = {"Intercept": {"temp": d["temp"]}, "x": {"x:temp": d["temp"]}}
    x = columns(d, "Intercept", "x", "temp", "x:temp")
    model = Gaussian(d["y"], x, [Factor("g", d["g"], columns(d, "Intercept", "x"))], own=own)
    assert_close(pp.fit("y ~ x * temp + (x | g)", d, priors=priors), Truth(model, priors))


def lines(groups, x):
    rng = np.random.default_rng(2)
    level, slope = rng.normal(size=(2, groups, 1))
    return (
        level + (0.3 * level + 0.5 * slope) * (x - x.mean()) + rng.normal(0, 0.5, (groups, len(x)))
    )


def at_zero(h, origin):
    """From the SDs and correlation at x = origin to those at x = 0."""
    s, t, cross = h[SD], h[SLOPE], h[COR] * h[SD] * h[SLOPE]
    moved = np.sqrt(s * s - 2 * origin * cross + (origin * t) ** 2)
    return h | {SD: moved, COR: np.clip((cross - origin * t * t) / (moved * t), -1, 1)}


@pytest.mark.parametrize(("groups", "method"), [(10, "importance"), (3000, "polynomial")])
def test_default_priors_on_slopes_are_centred(groups, method):
    x = np.arange(1.0, 5)
    data, model = dense.panel(lines(groups, x), x)
    scale = 2.5 * data["y"].std(ddof=1)
    priors = dict.fromkeys([SD, "sigma"], f"half_t(3, {scale})")
    priors |= {SLOPE: f"half_t(3, {scale / x.std()})", COR: "lkj(2)"}
    fit = pp.fit("y ~ x + (x | g)", data)
    assert fit.accuracy.method.startswith(method)
    box = {SD: (-10, 4), SLOPE: (-10, 4)}
    assert_close(fit, Truth(model, priors, box, change=lambda h: (at_zero(h, x.mean()), 0)))


@pytest.mark.parametrize("prior", ["half_normal(20)", "uniform(0, 200)"])
def test_user_priors_apply_at_zero_far_from_the_data(prior):
    x = np.arange(40.0, 44)
    data, model = dense.panel(lines(12, x), x, coefficients={"Intercept": (0, 30), "x": (0, 30)})
    priors = {SD: prior, SLOPE: "half_normal(1)", COR: "lkj(1.5)", "sigma": 0.5}

    def change(h):
        """Centring maps the covariance's entries with determinant one, and (s, t, cor) maps to
        those entries with the Jacobian 4 s^2 t^2."""
        moved = at_zero(h, x.mean())
        correction = 2 * np.log(h[SD] / moved[SD])
        for name in (SD, COR):
            density = dense.distribution(name, priors[name]).logpdf
            correction += density(moved[name]) - density(h[name])
        return moved, correction

    fit = pp.fit("y ~ x + (x | g)", data, priors=priors | {"coef": "normal(0, 30)"})
    assert_close(fit, Truth(model, priors, {SLOPE: (-8, 3)}, [101, 121, 61], change=change))


@pytest.mark.parametrize("method", ["ml", "reml"])
@pytest.mark.parametrize(
    "terms", ["(0 + x | g)", "(x | g)", "(x || g)", "(1 | g) + (1 | c)", "(1 | a/b/g)"]
)
def test_plug_in_fits_maximise_the_likelihood(terms, method):
    formula, data, model, values, _ = structured(terms)
    model.coefficients = {}
    fit = pp.fit(formula, data, method=method)
    found = dense.reported(fit)

    def named(point):
        return {n: np.nan_to_num([v]) for n, v in zip(values, point, strict=True)}

    def loss(point):
        return -model.log_likelihood(named(point), method == "reml")[0]

    bounds = [
        (-1, 1) if name.startswith("cor") else (0.05 * (name == "sigma"), 30) for name in values
    ]
    estimate = [found[name][0] for name in values]
    assert (
        loss(estimate) <= optimize.minimize(loss, list(values.values()), bounds=bounds).fun + 1e-6
    )
    mean, covariance, _ = model.joint(named(estimate), method == "reml")
    own = np.array([found[name] for name in model.names])
    assert own[:, 0] == pytest.approx(mean[0], abs=1e-6)
    assert own[3:, 1] ** 2 == pytest.approx(np.diag(covariance[0])[3:], abs=1e-6)


@pytest.mark.parametrize("family", SIZE)
def test_ml_for_glmm(family):
    model = Counts(family, COUNTS["k"], COUNTS["n"])
    best = optimize.minimize(
        lambda p: -model.log_likelihood({"Intercept": p[:1], "dispersion": np.exp(p[1:])})[0],
        [0, 0],
    ).x
    fit = pp.fit(f"k | {SIZE[family]}(n) ~ (1 | g)", COUNTS, family=family, method="ml")
    assert fit.population()["mean"][:2].to_list() == pytest.approx(
        [best[0], np.exp(best[1])], abs=1e-4
    )


def assert_moments(draws, mean, second):
    """Within five Monte Carlo errors, for the values and for each product of two."""
    centred = draws - mean
    assert (np.abs(centred.mean(0)) < 5 * centred.std(0) / np.sqrt(len(draws))).all()
    products = centred.T @ centred / len(draws)
    error = np.sqrt(((centred**2).T @ centred**2 / len(draws) - products**2) / len(draws))
    assert (np.abs(products - (second - np.outer(mean, mean))) < 5 * error).all()


@pytest.mark.parametrize("terms", STRUCTURES)
def test_joint_draws(terms):
    formula, data, model, values, given = structured(terms)
    free = next(iter(values))
    priors = values | {free: "half_normal(2)"}
    truth = Truth(model, priors)
    means, covariances, _ = model.joint(truth.h)
    means, w = np.column_stack([means, truth.h[free]]), truth.weights
    second = np.pad(np.tensordot(w, covariances, 1), (0, 1)) + (w * means.T) @ means
    draws = pp.fit(formula, data, priors=priors | given).draws(10_000, seed=0)
    assert_moments(draws.select(*model.names, free).to_numpy(), w @ means, second)


@pytest.mark.parametrize("family", SIZE)
@pytest.mark.parametrize("slope", [0.3, "normal(0, 1)"])
def test_joint_draws_of_counts(family, slope):
    priors = {"Intercept": "normal(0, 2)", "w": slope, "dispersion": "half_normal(0.5)"}
    model = Counts(family, COUNTS["k"], COUNTS["n"], columns(COUNTS, "Intercept", "w"))
    truth = Truth(model, priors)
    (means, variances, *_), w = model.conditionals(truth.h), truth.weights
    means = np.column_stack([means, *(truth.h[name] for name in truth.free)])
    second = np.diag(np.pad(w @ variances, (0, len(truth.free)))) + (w * means.T) @ means
    fit = pp.fit(f"k | {SIZE[family]}(n) ~ w + (1 | g)", COUNTS, family=family, priors=priors)
    assert_moments(
        fit.draws(20_000, seed=0).select(*model.names, *truth.free).to_numpy(), w @ means, second
    )


@pytest.mark.parametrize(
    ("groups", "prior", "moments"),
    [
        (3, "flat", 0),
        (4, "flat", 1),
        (5, "flat", 2),
        (2, "half_cauchy(5)", 1),
        (3, "half_cauchy(5)", 2),
    ],
)
def test_moments_that_do_not_exist(groups, prior, moments):
    """tau's density falls as the prior's times tau^(1 - J), and the mean's spread grows with tau."""
    data, model = schools(groups)
    found = dense.reported(pp.fit(META, data, priors={"sd": prior}))
    true = Truth(model, {SD: prior}, {SD: (-10, 16)}).summaries()
    for name in (SD, "Intercept"):
        assert not np.isfinite(found[name][moments:2]).any()
        true[name][moments:2] = np.nan
    error, where = dense.worst(found, true)
    assert error < 0.01, where


def test_alpha_and_beta_have_no_mean_when_the_dispersion_may_be_zero():
    found = dense.reported(pp.fit("k | trials(n) ~ (1 | g)", COUNTS, family="beta-binomial"))
    for name in ("alpha", "beta"):
        assert np.isinf(found[name][:2]).all() and np.isfinite(found[name][2:7]).all()


@pytest.mark.parametrize(
    ("formula", "data", "family", "flat"),
    [
        (META, schools(2)[0], None, "sd"),
        ("y | se(s) ~ x + (1 | g)", schools(3)[0] | {"x": [1, 2, 4]}, None, "sd"),
        ("y ~ x + (x | g)", rows((6, 6)), None, "sd"),
        ("y ~ (1 | a/g)", rows(), None, "sd"),
        ("k | trials(n) ~ (1 | g)", COUNTS | {"k": [0] * 7}, "beta-binomial", "dispersion"),
        ("k | trials(n) ~ (1 | g)", COUNTS | {"k": [0] * 7}, "beta-binomial", "coef"),
        ("k | exposure(n) ~ (1 | g)", COUNTS | {"k": [0] * 7}, "gamma-poisson", "dispersion"),
        ("k | exposure(n) ~ (1 | g)", COUNTS | {"k": [0] * 7}, "gamma-poisson", "coef"),
    ],
)
def test_improper_posteriors_are_refused(formula, data, family, flat):
    with pytest.raises(pp.InputError, match="improper"):
        pp.fit(formula, data, family=family, priors={flat: "flat"})
