"""Posteriors on which simpler schemes go wrong without a sign."""

import dense
import numpy as np
import pytest
from dense import Factor, Gaussian, Truth, assert_close
from scipy import linalg, stats

import partialpool as pp
from partialpool.data.reduce.fitted_rows import reduce
from partialpool.engines.choose import first_engine
from partialpool.integrate.modes import climb
from partialpool.integrate.target import finite
from partialpool.model.build import build_model
from partialpool.request import make_request

SD, SLOPE, COR = "sd(Intercept|g)", "sd(x|g)", "cor(Intercept,x|g)"
X = np.array([-1.5, -0.5, 0.5, 1.5])


def lines(groups, level=1.0, slope=0.5, noise=0.5, x=X):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=(2, groups, 1))
    return level * effects[0] + slope * effects[1] * x + noise * rng.normal(size=(groups, len(x)))


@pytest.mark.parametrize("d", [1, 2, 4])
@pytest.mark.parametrize("distance", [6.6, 7.0])
def test_two_modes(d, distance):
    """Either the tight prior on the mean is far off, or all groups are far from the mean."""
    slopes = d == 4
    y = distance + lines(8, 0.3, 0.5 * slopes)
    data, model = dense.panel(y, X if slopes else None, coefficients={"Intercept": (0, 1)})
    priors = {SD: "half_cauchy(1)", "sigma": 0.5 if d == 1 else "half_normal(1)"}
    priors |= {SLOPE: "half_normal(1)", COR: "lkj(2)"} if slopes else {}
    formula = "y ~ x + (x | g)" if slopes else "y ~ (1 | g)"
    truth = Truth(model, priors, {SD: (-9, 6)}, [51, 17, 25, 13] if slopes else [301, 41][:d])
    assert 0.02 < truth.weights @ (truth.h[SD] > 2) < 0.98
    assert_close(pp.fit(formula, data, priors=priors | {"Intercept": "normal(0, 1)"}), truth, 3)


@pytest.mark.parametrize("origin", [0, 1e6])
@pytest.mark.parametrize("terms", ["(1 | g)", "(x | g)", "(1 | g) + (1 | c)", "(x | b/g)"])
def test_zero_noise_is_refused(terms, origin):
    data = dense.panel(lines(12, slope=0.5 * ("x" in terms), noise=0) + 2 * X + origin, X)[0]
    data |= {"c": np.arange(48) % 5, "b": data["g"] // 3}
    data["y"] = data["y"] + np.sin(data["c"]) * ("c" in terms)
    with pytest.raises(pp.InputError, match="exactly"):
        pp.fit(f"y ~ x + {terms}", data)


def test_a_true_sd_of_zero_among_100_000_groups():
    data, model = dense.panel(lines(100_000, slope=0), X)
    priors = dict.fromkeys([SD, SLOPE, "sigma"], "half_normal(2)") | {COR: "lkj(2)"}
    fit = pp.fit("y ~ x + (x | g)", data, priors=priors)
    assert_close(fit, Truth(model, priors, sizes=[11, 35, 13, 121]))


@pytest.mark.parametrize("method", ["bayes", "reml"])
def test_timestamps_as_x(method):
    data = dense.panel(lines(15), X)[0]
    plain = dense.reported(pp.fit("y ~ x + (x | g)", data, method=method))
    data["x"] = 1.7e9 + 2 * data["x"]
    stamped = dense.reported(pp.fit("y ~ x + (x | g)", data, method=method))
    for name in ("sigma", SLOPE, "x", *(f"g/{j}/x" for j in range(15))):
        expected, found = plain[name][:7], stamped[name][:7] * (1 if name == "sigma" else 2)
        allowed = 0.02 * expected[1] if expected[1] > 0 else 1e-5  # two fits, each within 0.01
        assert found == pytest.approx(expected, abs=allowed, nan_ok=True), name


@pytest.mark.parametrize("slopes", [False, True])
def test_groups_a_million_times_wider_than_the_noise(slopes):
    """In that limit sigma is learnt within groups, and each SD from the groups' own estimates."""
    y = lines(10, 1e6, 1e6 * slopes, 1)
    design = np.array([np.ones(4), X][: 1 + slopes]).T
    estimates, squares = np.linalg.lstsq(design, y.T)[:2]
    formula = "y ~ x + (x || g)" if slopes else "y ~ (1 | g)"
    fit = pp.fit(
        formula, dense.panel(y, X)[0], priors={"sd": "flat", "sigma": "flat"}, tolerance=0.01
    )

    def scale(squares, freedom):
        root = stats.gengamma((freedom - 1) / 2, -2, scale=np.sqrt(squares / 2))
        return np.r_[root.mean(), root.std(), root.ppf(dense.LEVELS), np.nan]

    freedom = 10 * (3 - slopes)
    true = {"sigma": scale(squares.sum(), freedom)}
    for term, own, column in zip(["Intercept", "x"], estimates, design.T, strict=False):
        true[f"sd({term}|g)"] = scale(10 * own.var(), 9)
        t = stats.t(freedom - 1, own[0], np.sqrt(squares.sum() / (freedom - 1) / (column @ column)))
        true[f"g/0/{term}"] = np.r_[t.mean(), t.std(), t.ppf(dense.LEVELS), 0]
    error, where = dense.worst(dense.reported(fit), true)
    assert error < 0.01, where


def test_sixteen_sds():
    """On orthogonal columns with sigma known, each term is a meta-analysis of its own."""
    rng, z, groups = np.random.default_rng(0), linalg.hadamard(16), np.arange(8)
    estimates = rng.normal(0, np.hypot(np.linspace(0, 1, 16), 0.25), (8, 16))
    terms = ["Intercept", *(f"x{i}" for i in range(1, 16))]
    data = {"y": (estimates @ z.T).ravel(), "g": np.repeat(groups, 16)}
    data |= {term: np.tile(column, 8) for term, column in zip(terms[1:], z.T[1:], strict=True)}
    xs = " + ".join(terms[1:])
    priors, tolerance = {"sd": "half_normal(1)", "sigma": 1}, 0.1  # the default takes a minute
    fit = pp.fit(f"y ~ {xs} + ({xs} || g)", data, priors=priors, tolerance=tolerance)
    true = {}
    for term, y in zip(terms, estimates.T, strict=True):
        model = Gaussian(y, {term: 1}, [Factor("g", groups, {term: 1})], se=np.full(8, 0.25))
        true |= Truth(model, {f"sd({term}|g)": "half_normal(1)"}).summaries(most=2)
    error, where = dense.worst(dense.reported(fit), true)
    assert error < fit.accuracy.error <= tolerance, where


def test_five_correlated_terms_keep_their_prior_when_the_data_say_nothing():
    """Under lkj(eta) on q terms, each correlation is a stretched Beta(eta - 1 + q/2, the same)."""
    data = dict(zip("yabcd", np.random.default_rng(0).normal(size=(5, 30)), strict=True))
    priors = {"sd": "half_normal(1)", "cor": "lkj(2)", "sigma": 1e4}
    fit = pp.fit(
        "y ~ (a + b + c + d | g)", data | {"g": np.arange(30) % 3}, priors=priors, tolerance=0.01
    )
    found, true = dense.reported(fit), {}
    for name in (name for name in found if name.endswith("|g)")):
        prior = stats.halfnorm() if name.startswith("sd") else stats.beta(3.5, 3.5, -1, 2)
        true[name] = np.r_[prior.mean(), prior.std(), prior.ppf(dense.LEVELS), np.nan]
    error, where = dense.worst(found, true)
    assert len(true) == 15 and error < 0.01, where


def test_a_fit_that_misses_its_tolerance_says_so():
    """The prior is a comb, too fine for any grid."""

    class Comb(stats.rv_continuous):
        def _pdf(self, x):
            return np.exp(-x) * (1 + np.sign(np.sin(1e7 * x)))

        def _cdf(self, x):
            return -np.expm1(-x)

    data = dense.panel(lines(5))[0]
    with pytest.warns(pp.AccuracyWarning, match="NOT ACCURATE"):
        fit = pp.fit("y ~ (1 | g)", data, priors={"sd": Comb(a=0)()}, tolerance=1e-4)
    assert fit.accuracy.error > fit.accuracy.tolerance
    assert "NOT ACCURATE" in fit.notes[0] and "NOT ACCURATE" in fit.summary()


def test_rounding_far_out_makes_no_second_mode():
    """Where one SD is a million times the noise, the density must stay low, not turn to garbage."""
    rng = np.random.default_rng(0)
    a, b, x = rng.integers(4, size=900), rng.integers(3, size=900), rng.normal(0, 4, 900)
    y = rng.normal(rng.normal(0, 0.2, 12)[3 * a + b] + 0.02 * x)
    request = make_request("y ~ x + (x | a) + (x | b) + (x | a:b)")
    model = first_engine(build_model(request, reduce(request, {"y": y, "x": x, "a": a, "b": b})))
    start = model.space.start()
    far = start + np.concatenate(
        [step * np.eye(10) for step in np.arange(-14.0, 15) if abs(step) > 8]
    )
    found = finite(lambda u: model.log_likelihood(model.space.values(u)), np.vstack([start, far]))
    assert found[1:].max() < found[0] + 10


def test_a_sharp_mode_is_found_though_the_first_differences_span_hundreds_of_its_sds():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        axes = rng.normal(size=(12, 6)) * np.geomspace(30, 0.1, 6)

        def density(points, axes=axes):
            return -1e4 * np.log1p((points @ axes.T) ** 2).sum(axis=1)

        mode = climb(density, 0.02 * rng.normal(size=6), np.ones(6, bool), gain=2, spacing=0.6)
        assert density(mode.point[None])[0] > -3
