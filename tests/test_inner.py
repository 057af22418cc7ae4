"""Logistic, Poisson, Student-t and per-group noise against the references in dense_effects.py."""

import dense
import numba
import numpy as np
import pytest
from dense_effects import LINKS, ManyGroups, OneEffect, OwnScale, Truth
from helpers import grouped, noted
from scipy import optimize, special, stats

import partialpool as pp
from partialpool.numerics import elementary

SD, SLOPE_SD, T4 = "sd(Intercept|g)", "sd(x|g)", {"effects": "student_t(4)"}
G = np.repeat(np.arange(8), 3)
X, N = np.tile([-1, 0, 2], 8) + (G + 1) / 8, np.tile([6, 10, 8], 8)
K = np.array([0, 1, 2, 3, 6, 7, 1, 2, 5, 0, 0, 1, 4, 8, 8, 1, 4, 4, 0, 3, 6, 2, 2, 3])
ROWS = {"k": K, "n": N, "x": X, "g": G}
FAMILIES = pytest.mark.parametrize("family", ["binomial", "poisson"])
RESPONSE = {"binomial": "k | trials(n)", "poisson": "k | exposure(n)", "normal": "k | se(n)"}
CASES = {}  # name -> formula, data, reference model, priors, options


def one_effect(name, family, right, data, priors, df=None, **options):
    data = {key: np.asarray(column) for key, column in data.items()}
    data.setdefault("g", np.arange(len(data["k"])))
    x = {"Intercept": 1} | {key: data[key] for key in ("x", "w") if key in priors}
    model = OneEffect(family, data["k"], data["n"], data["g"], x, df=df, **options)
    effects = {"effects": f"student_t({df})"} if df else {}
    CASES[f"{family}, {name}"] = f"{RESPONSE[family]} ~ {right}", data, model, priors, effects


for _family in ("binomial", "poisson"):
    for _name, _priors in {
        "free SD": {SD: "half_normal(2)"},
        "free slope": {"x": "normal(0, 1)"},
        "tiny SD": {SD: 1e-4},
        "huge SD": {SD: 30},
    }.items():
        one_effect(
            _name, _family, "x + (1 | g)", ROWS, {"Intercept": -1, "x": 0.5, SD: 1} | _priors
        )
    one_effect(
        "one row a group",
        _family,
        "(1 | g)",
        {"k": [0, 3, 3, 19, 40], "n": [30, 12, 12, 20, 90]},
        {"Intercept": "normal(0, 1.5)", SD: "log_normal(0.3, 0.3)"},
    )
    for _name, _priors in {
        "no events": {"Intercept": "normal(-2, 2)", SD: 1.5},
        "no events, huge SD": {"Intercept": -2, SD: 12},
    }.items():
        one_effect(_name, _family, "(1 | g)", {"k": [0, 0, 0], "n": [1, 35, 500]}, _priors)
    one_effect(
        "varying slope",
        _family,
        "x + (0 + x | g)",
        ROWS,
        {"Intercept": -1, "x": 0.4, SLOPE_SD: "half_normal(1)"},
        term="x",
    )
    one_effect(
        "no group term",
        _family,
        "x",
        ROWS,
        {"Intercept": "normal(0, 2)", "x": "student_t(3, 0, 1)"},
        term=None,
    )
    one_effect(
        "offset and group covariate",
        _family,
        "x + w + offset(o) + (1 | g)",
        ROWS | {"w": G % 3 - 0.5, "o": np.sin(np.arange(24))},
        {"Intercept": -1, "x": 0.5, "w": "normal(0, 1)", SD: 0.8},
        offset=np.sin(np.arange(24)),
        own=("w",),
    )
    one_effect(
        "Student-t",
        _family,
        "(1 | g)",
        {"k": [0, 3, 5, 38, 4], "n": [30, 40, 50, 40, 60]},
        {"Intercept": -2.5, SD: "half_normal(0.5)"},
        df=4,
    )
    one_effect(
        "Student-t slope",
        _family,
        "x + (0 + x | g)",
        {key: column[6:15] for key, column in ROWS.items()},
        {"Intercept": -1, "x": "normal(0, 1)", SLOPE_SD: 0.3},
        df=4,
        term="x",
    )
for _family, _data, _level, _scale in [
    ("normal", {"k": [0.1, 5.0, -60], "n": [1, 1, 2]}, 0, 0.15),
    ("binomial", {"k": [1, 8, 0], "n": [20, 20, 9]}, -3, 0.1),
    ("poisson", {"k": [1, 9, 0], "n": [20, 20, 9]}, -3, 0.1),
]:
    one_effect("two modes", _family, "(1 | g)", _data, {"Intercept": _level, SD: _scale}, df=4)
for _name, _k, _priors in [
    ("no events, enormous SD", [0, 0, 0], {"Intercept": -2, SD: 25}),
    ("only successes", [1, 35, 500], {"Intercept": 7, SD: 1.5}),
]:
    one_effect(_name, "binomial", "(1 | g)", {"k": _k, "n": [1, 35, 500]}, _priors)
for _df in (1, 4, 100):
    one_effect(
        f"Student-t({_df})",
        "normal",
        "(1 | g)",
        {"k": [0.1, -0.4, 0.6, 7, 0.2], "n": [0.5, 1, 0.3, 1, 2]},
        {"Intercept": 0.2, SD: "half_normal(1)"},
        df=_df,
    )


def own_scale(name, terms, priors, df=None):
    g = np.repeat(np.arange(4), [1, 2, 4, 5])
    x = np.array([1.5, 0, 1, -1, 0, 1, 2, 0, 1, 2, 3, 4])
    y = np.array([2.9, 0.4, 1.1, 0.52, 1.01, 1.47, 2.03, 4.1, 1.9, 8.5, 6.2, 13.0])
    model = OwnScale(y, g, {"Intercept": 1, "x": x}, terms, df)
    known = {"Intercept": 1, "x": 0.6, "sigma": 0.7, SD: 0.9} | (
        {} if df else {"sigma_spread": 0.6}
    )
    if "x" in terms:
        known |= {SLOPE_SD: 0.4, "cor(Intercept,x|g)": -0.5}
    options = T4 if df else {"noise": "per-group"}
    data = {"y": y, "x": x, "g": g}
    CASES[name] = f"y ~ x + ({terms[-1].replace('Intercept', '1')} | g)", data, model
    CASES[name] += known | priors, options


own_scale("own noise, free spread", ("Intercept",), {"sigma_spread": "uniform(0.25, 0.8)"})
own_scale("own noise, free slope", ("Intercept",), {"x": "normal(0, 1)"})
own_scale("own noise, slopes", ("Intercept", "x"), {"sigma": "log_normal(0, 0.5)"})
own_scale("Student-t, raw rows", ("Intercept",), {"sigma": "log_normal(0, 0.5)"}, df=4)
own_scale("Student-t, slopes", ("Intercept", "x"), {"x": "normal(0, 1)"}, df=4)


def assert_draws(fit, truth, n=4000):
    """Each margin at five quantiles, and each value's covariance with the hyperparameters."""
    draws = fit.draws(n, seed=0)
    low, high = stats.binom.interval(1 - 1e-7, n, dense.LEVELS)
    for name, row in truth.summaries().items():
        values = draws[name].to_numpy()[:, None]
        assert ((values <= row[2:7]).sum(0) >= low).all(), name
        assert ((values < row[2:7]).sum(0) <= high).all(), name
    for free in truth.free:
        centre = truth.weights @ truth.h[free]
        for name, row, means in truth.values:
            products = (draws[free].to_numpy() - centre) * (draws[name].to_numpy() - row[0])
            expected = truth.weights @ ((truth.h[free] - centre) * (means - row[0]))
            assert abs(products.mean() - expected) < 5.5 * products.std() / n**0.5, (free, name)


@pytest.mark.parametrize("name", CASES)
def test_tables_evidence_and_draws(name):
    formula, data, model, priors, options = CASES[name]
    fit, truth = (
        pp.fit(formula, data, priors=priors, **options),
        Truth(model, priors, {"sigma_spread": (-12, 12)}),
    )
    assert fit.log_evidence is not None
    dense.assert_close(fit, truth)
    assert_draws(fit, truth)


@pytest.mark.parametrize("family", ["normal", "binomial", "poisson"])
def test_the_two_mode_cases_have_two_modes(family):
    _, _, model, priors, _ = CASES[f"{family}, two modes"]
    h = {name: np.array([value], float) for name, value in priors.items()}
    density = model._rows(h, 1)[0] + stats.t.logpdf(model.t, 4)
    peaks = (density[1:-1] > density[:-2]) & (density[1:-1] > density[2:])
    assert peaks.sum() == 2
    assert np.ptp(density[1:-1][peaks]) < 5


@pytest.mark.parametrize(
    "form", ["trials", "cbind", "text", "single trials", "exposure", "offset", "both"]
)
def test_merged_rows_keep_the_evidence_in_every_form(form):
    g, x = np.repeat(np.arange(3), 6), np.tile([0, 0, 0, 1, 1, 2], 3)
    k, n, family, left, right = K[:18], N[:18], "binomial", RESPONSE["binomial"], ""
    if form in ("text", "single trials"):  # enough distinct rows to fill the shared logarithm
        g, x = np.repeat([0, 1], [45, 6]), np.r_[np.linspace(-2, 2, 45), 0, 0, 0, 1, 1, 1]
        k, n, left = (np.arange(51) % 3 == 0) * 1, np.ones(51), "said" if form == "text" else "k"
    elif form == "cbind":
        left = "cbind(k, misses)"
    elif form != "trials":
        family, n = "poisson", n / 3
        left, right = {
            "exposure": (RESPONSE["poisson"], ""),
            "offset": ("k", "+ offset(log(n))"),
            "both": ("k | exposure(root)", "+ offset(log(root))"),
        }[form]
    data = {"k": k, "n": n, "x": x, "g": g, "misses": n - k, "root": n**0.5}
    data["said"] = np.where(k, "yes", "no").tolist()
    priors = {"Intercept": -0.5, "x": 0.3, SD: 1.2}
    fit = pp.fit(f"{left} ~ x {right} + (1 | g)", data, family=family, priors=priors)
    dense.assert_close(fit, Truth(OneEffect(family, k, n, g, {"Intercept": 1, "x": x}), priors))


def assert_tables(fit, pooling, expected):
    error, where = dense.worst(dense.reported(fit, pooling), expected)
    assert error <= fit.accuracy.tolerance, where


def row_of(distribution, shrinkage=0):
    return np.r_[distribution.mean(), distribution.std(), distribution.ppf(dense.LEVELS), shrinkage]


@FAMILIES
@pytest.mark.parametrize("options", [{}, T4])
def test_other_poolings_of_totals(family, options):
    k, n, term = np.array([0, 3, 12]), np.array([9, 20, 12]), "rate"
    data, priors = {"k": k, "n": n, "g": np.arange(3)}, {"Intercept": "normal(0, 2)"}
    fit = pp.fit(f"{RESPONSE[family]} ~ (1 | g)", data, priors=priors | {SD: 1}, **options)
    alone = [stats.gamma(a + 0.5, scale=1 / b) for a, b in zip(k, n, strict=True)]
    if family == "binomial":
        alone, term = list(map(stats.beta, k + 1, n - k + 1)), "proportion"
    assert_tables(fit, "none", {f"g/{j}/{term}": row_of(d) for j, d in enumerate(alone)})
    truth = Truth(OneEffect(family, k, n, data["g"], {"Intercept": 1}, term=None), priors)
    values, w = LINKS[term](truth.h["Intercept"]), truth.weights
    quantiles = LINKS[term](truth.hyperparameter("Intercept")[2:])
    row = np.r_[w @ values, np.sqrt(w @ (values - w @ values) ** 2), quantiles, 1]
    assert_tables(fit, "complete", truth.summaries() | {f"g/{j}/{term}": row for j in range(3)})
    np.testing.assert_allclose(fit.groups()["unpooled"], k / n)


@FAMILIES
def test_other_poolings_beside_a_shared_slope(family):
    priors = {"Intercept": "normal(0, 2)", "x": "normal(0, 1)"}
    k, x = np.where(G == 3, 0, K), {"Intercept": 1, "x": X}
    fit = pp.fit(f"{RESPONSE[family]} ~ x + (1 | g)", ROWS | {"k": k}, priors=priors | {SD: 1})
    log_prior = stats.logistic.logpdf if family == "binomial" else lambda v: v / 2
    alone = OneEffect(family, k, N, G, x, log_prior=log_prior)
    assert_tables(fit, "none", Truth(alone, priors | {"Intercept": 0, SD: 1}).summaries())
    assert_tables(fit, "complete", Truth(OneEffect(family, k, N, G, x, None), priors).summaries())


def test_other_poolings_with_own_noise():
    rows = {"a": [1.0, 1.4, 0.7, 1.1, 0.9], "b": [3.0, 9, 5, -1, 4, 6]}
    priors = {"Intercept": "flat", SD: 2, "sigma": "flat", "sigma_spread": 0.5}
    fit, expected = pp.fit("y ~ (1 | g)", grouped(**rows), noise="per-group", priors=priors), {}
    for name, y in rows.items():
        df, s = len(y) - 1, np.std(y, ddof=1)
        expected[f"g/{name}/Intercept"] = row_of(stats.t(df, np.mean(y), s / len(y) ** 0.5))
        expected[f"g/{name}/sigma"] = row_of(stats.gengamma(df / 2, -2, 0, s * (df / 2) ** 0.5))
    assert_tables(fit, "none", expected)
    y = np.concatenate(list(rows.values()))
    df, squares = len(y) - 2, len(y) * y.var()  # a flat prior on sigma costs one more
    mean = row_of(stats.t(df, y.mean(), np.sqrt(squares / df / len(y))), np.nan)
    sigma = row_of(stats.gengamma(df / 2, -2, 0, np.sqrt(squares / 2)), np.nan)
    assert_tables(fit, "complete", {"g/a/Intercept": mean, "g/b/sigma": sigma})


# lme4 1.1.31, on ROWS. Each is c(fixef(m), getME(m, "theta")), or coef(m), for m in
#   glmer(cbind(k, n - k) ~ x + (1 | g), family = binomial, nAGQ = 25)
#   glmer(k ~ x + offset(log(n)) + (1 | g), family = poisson, nAGQ = 25)
#   glmer(cbind(k, n - k) ~ x + (0 + x | g), family = binomial, nAGQ = 25)
#   glm(cbind(k, n - k) ~ x, family = binomial)
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("binomial, free SD", [-1.34376397, 0.65731711, 1.35130716]),
        ("poisson, free SD", [-1.48660633, 0.29005201, 0.61098051]),
        ("binomial, varying slope", [-1.0215091, 0.5398922, 0.5181991]),
        ("binomial, no group term", [-0.99404238, 0.47919264]),
    ],
)
def test_ml_agrees_with_lme4(case, expected):
    formula, data, model, priors, _ = CASES[case]
    fit = pp.fit(formula, data, method="ml")
    np.testing.assert_allclose(fit.population()["mean"], expected, atol=5e-4)
    if model.term:
        known = dict(zip(priors, expected, strict=True))
        assert_tables(fit, "partial", Truth(model, known).summaries())


@pytest.mark.parametrize(
    "case", ["normal, Student-t(4)", "poisson, Student-t", "own noise, free slope"]
)
def test_ml_maximises_the_reference(case):
    formula, data, model, priors, options = CASES[case]
    table = pp.fit(formula, data, method="ml", **options).population()
    names, found = table["parameter"].to_list(), table["mean"].to_numpy()

    def loss(values):
        h = {n: np.array([v]) for n, v in zip(names, values, strict=True)}
        return -model.log_likelihood(h)[0]

    start = [1.0 if isinstance(priors[n], str) else priors[n] for n in names]
    bounds = [(None, None) if n in model.x else (0.05, None) for n in names]
    assert loss(found) < optimize.minimize(loss, start, bounds=bounds).fun + 1e-4


@FAMILIES
def test_separation_is_finite_and_noted(family):
    data = ROWS | {"flag": ((K == 0) & (X < 0)) * 1}
    formula = f"{RESPONSE[family]} ~ flag + (1 | g)"
    fit = pp.fit(formula, data, tolerance=0.05)
    assert noted(fit, "Separation", "flag")
    for table in (fit.population(), fit.groups()):
        assert np.isfinite(table.select("mean", "sd", "lower", "upper").to_numpy()).all()
    for options in ({"method": "ml"}, {"priors": {"coef": "flat"}}):
        with pytest.raises(pp.InputError, match="flag"):
            pp.fit(formula, data, **options)
    assert not noted(pp.fit(formula, ROWS | {"flag": (X < 0) * 1}, tolerance=0.1), "Separation")


@FAMILIES
def test_no_events_leave_room_above(family):
    data = {"k": [0, 0, 0], "n": [20, 35, 50], "g": list("abc")}
    fit = pp.fit(f"{RESPONSE[family]} ~ (1 | g)", data)
    assert noted(fit, "no events")
    assert fit.groups()["upper"].min() > 0.02
    if family == "binomial":
        mirror = pp.fit("n | trials(n) ~ (1 | g)", data)
        assert noted(mirror, "only successes")
        np.testing.assert_allclose(1 - mirror.groups()["lower"], fit.groups()["upper"], rtol=0.01)


@FAMILIES
@pytest.mark.parametrize("repeated", [False, True])
def test_extra_variation_is_noted_only_where_it_is(family, repeated):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(10), 12)
    for extra in (0.7, 0, 0, 0, 0):
        x, n = rng.integers(0, 3, 120) if repeated else rng.normal(size=120), np.full(120, 30)
        eta = rng.normal(-1, 0.7, 10)[g] + 0.4 * x + rng.normal(0, extra, 120)
        k = rng.poisson(n * np.exp(eta))
        k = rng.binomial(n, special.expit(eta)) if family == "binomial" else k
        data = {"k": k, "n": n, "x": x, "g": g}
        fit = pp.fit(f"{RESPONSE[family]} ~ x + (1 | g)", data, tolerance=0.1)
        assert noted(fit, "vary", "too narrow") == bool(extra)


@FAMILIES
@pytest.mark.parametrize("free", ["Intercept", SD])
def test_many_groups_agree_with_a_dense_reference(family, free):
    rng = np.random.default_rng(0)
    n = np.exp(rng.uniform(3, 11, 28_000)).round()
    eta = rng.normal(-1, 0.5, len(n))
    k = rng.poisson(n * np.exp(eta))
    k = rng.binomial(n.astype(int), special.expit(eta)) if family == "binomial" else k
    priors = {"Intercept": -1, SD: 0.5} | {free: "half_normal(1)" if free == SD else "normal(0, 1)"}
    data = {"k": k, "n": n, "g": np.arange(len(n))}
    fit = pp.fit(f"{RESPONSE[family]} ~ (1 | g)", data, priors=priors)
    box = {"Intercept": (-1.03, -0.97), SD: (-0.735, -0.65)}
    truth = Truth(ManyGroups(family, k, n), priors, box, size=21)
    found = fit.population().filter(parameter=free).select("mean", "sd", "lower", "upper").row(0)
    expected = truth.hyperparameter(free)[[0, 1, 2, 6]]
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.01 * expected[1])
    assert fit.log_evidence == pytest.approx(truth.log_evidence, abs=0.01)


@numba.njit
def exp_and_log(x, y):
    return np.array([elementary.exp(v) for v in x]), np.array([elementary.log(v) for v in y])


def test_compiled_exp_and_log_agree_with_numpy():
    x = np.r_[np.linspace(-700, 700, 8000), np.linspace(-2, 2, 7994), 0, 1e-300]
    x = np.r_[x, -np.inf, -800, 800, np.inf]
    y = np.r_[np.geomspace(1e-300, 1e300, 8000), np.linspace(0.5, 2, 7996)]
    y = np.r_[y, 1, 1 + 1e-15, 1 - 1e-15, 2**0.5]
    exps, logs = exp_and_log(x, y)
    np.testing.assert_allclose(exps, np.exp(np.clip(x, -700, 700)), rtol=1e-12)
    np.testing.assert_allclose(logs, np.log(y), rtol=1e-12)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("k | trials(n) ~ (1 | g)", {"noise": "per-group"}, "per-group"),
        ("k | exposure(n) ~ (1 | g)", {"noise": "per-group"}, "per-group"),
        ("k | se(n) ~ (1 | g)", {"noise": "per-group"}, "per-group"),
        ("k ~ x", {"noise": "per-group"}, "group term"),
        ("k ~ (1 | g)", {"noise": "own"}, "per-group"),
        ("k ~ x", T4, "group term"),
        ("k | trials(n) ~ (1 | g)", T4 | {"family": "beta-binomial"}, "Student-t"),
        ("k ~ (1 | g)", {"effects": "student_t(0)"}, "degrees of freedom"),
        ("k ~ (1 | g)", {"effects": "cauchy"}, "student_t"),
        ("k | trials(n) ~ (1 | g)", {"method": "reml"}, "reml"),
        ("k | trials(n) ~ (1 | g)", {"method": "james-stein"}, "(?i)james"),
        ("k | se(n) ~ (1 | g)", T4 | {"method": "james-stein"}, "(?i)james"),
        ("k ~ (1 | g)", {"noise": "per-group", "method": "james-stein"}, "(?i)james"),
        ("k | trials(n) ~ (1 | g)", {"family": "poisson"}, "trials"),
        ("k | exposure(n) ~ (1 | g)", {"family": "binomial"}, "exposure"),
        ("k ~ (1 | g)", {"family": "binomial"}, "trials"),
        ("k ~ (1 | g)", {"priors": {"sigma_spread": 1}}, "sigma_spread"),
        ("k | trials(n) ~ (1 | g)", {"priors": {"sigma": 1}}, "sigma"),
    ],
)
def test_senseless_options_are_refused(formula, options, message):
    with pytest.raises(pp.InputError, match=message):
        pp.fit(formula, ROWS, **options)
