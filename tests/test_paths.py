"""rw() and ar1() against dense covariance matrices."""

import numpy as np
import polars as pl
import pytest
from dense import Factor, Gaussian, Truth, assert_close
from helpers import assert_same, holds, noted
from kriging import Kriging, prediction_error, same
from scipy import signal

import partialpool as pp

COEFFICIENTS = {"Intercept": "normal(0, 4)", "t": "normal(0, 1)"}
# Between two rows, at one, far ahead, and in a new group.
NEW = {"g": [0, 1, 2, 2, 4, 9], "t": [3.3, 2.0, 10.0, 25.0, 12.0, 6.0]}


def labelled(rows):
    c = pl.int_range(pl.len()) % 3
    return pl.DataFrame(rows).with_columns(b=pl.col("g") // 2, c=c)


def uneven():
    """Shuffled rows with a tie in time and a group of one. g lies in b, and c crosses them."""
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(5), [6, 3, 7, 1, 5])
    t = rng.uniform(2, 9, len(g)).round(1)
    t[1], t[6] = t[0], 2.0
    y = (
        1
        + 0.3 * t
        + np.sin(t / 1.5 + 2 * g)
        + rng.normal(size=5)[g]
        + 0.3 * rng.normal(size=len(g))
    )
    return labelled({"g": g, "t": t, "y": y})[rng.permutation(len(g))]


def paths(kind, rows):
    g, t = rows["g"].to_numpy(), rows["t"].to_numpy()
    if kind == "rw":
        return lambda h: h["sd(rw|g)"] ** 2 * same(g) * (np.minimum.outer(t, t) - 2)
    gaps = uneven().sort("t").select(pl.col("t").diff().over("g")).filter(pl.col("t") > 0)["t"]
    apart = np.abs(np.subtract.outer(t, t)) / gaps.quantile(0.5, "lower")
    return lambda h: h["sd(ar1|g)"] ** 2 * same(g) * h["rho(ar1|g)"] ** apart


def priors_of(kind, factors):
    priors = {f"sd({term}|{name})": 0.8 if term == "Intercept" else 0.2 for name, term in factors}
    priors |= {f"sd({kind}|g)": "half_normal(1)", "sigma": "log_normal(-1, 0.6)"}
    return priors | ({"rho(ar1|g)": "uniform(0, 1)"} if kind == "ar1" else {})


def fitted(kind, factors):
    terms = "".join(f" + ({'1' if term == 'Intercept' else '0 + t'} | {g})" for g, term in factors)
    priors = priors_of(kind, factors) | COEFFICIENTS
    return pp.fit(f"y ~ t{terms} + {kind}(t | g)", uneven(), priors=priors)


def kriging(kind, factors):
    rows = pl.concat([uneven().drop("y"), labelled(NEW)])
    z = {"Intercept": np.ones(len(rows)), "t": rows["t"].to_numpy()}
    path = paths(kind, rows)

    def kernel(h):
        effects = (
            h[f"sd({term}|{g})"] ** 2 * same(rows[g].to_numpy()) * np.outer(z[term], z[term])
            for g, term in factors
        )
        return 16 + np.outer(z["t"], z["t"]) + path(h) + sum(effects)

    return Truth(Kriging(uneven()["y"].to_numpy(), kernel, len(NEW["t"])), priors_of(kind, factors))


LAYOUTS = {
    "alone": [],
    "intercepts": [("g", "Intercept")],
    "slopes": [("g", "t")],
    "nested": [("b", "Intercept"), ("g", "Intercept")],
    "crossed": [("g", "Intercept"), ("c", "Intercept")],
    "another factor only": [("c", "Intercept")],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["rw", "ar1"])
def test_forecasts(kind, layout):
    fit, truth = fitted(kind, LAYOUTS[layout]), kriging(kind, LAYOUTS[layout])
    assert fit.log_evidence == pytest.approx(truth.log_evidence, abs=fit.accuracy.tolerance)
    error, where = prediction_error(fit, labelled(NEW), truth)
    assert error <= fit.accuracy.tolerance, where


@pytest.mark.parametrize("layout", ["slopes", "nested", "crossed"])
@pytest.mark.parametrize("kind", ["rw", "ar1"])
def test_tables(kind, layout):
    d, factors = uneven(), LAYOUTS[layout]
    x = {"Intercept": 1, "t": d["t"].to_numpy()}
    own = [Factor(g, d[g].to_numpy(), {term: x[term]}) for g, term in factors]
    own[-1].inside = tuple(own[:1]) if layout == "nested" else ()
    given = {"Intercept": (0, 4), "t": (0, 1)}
    model = Gaussian(d["y"].to_numpy(), x, own, given, paths=paths(kind, d))
    assert_close(fitted(kind, factors), Truth(model, priors_of(kind, factors)))


@pytest.mark.parametrize("kind", ["rw", "ar1"])
def test_draws_of_a_path_hang_together(kind):
    truth, count = kriging(kind, LAYOUTS["crossed"]), 20_000
    means, covariances = truth.model.joint(truth.h)
    away = means - truth.weights @ means
    expected = np.tensordot(truth.weights, covariances + away[:, :, None] * away[:, None], 1)
    draws = fitted(kind, LAYOUTS["crossed"]).predict(labelled(NEW), draws=count, seed=0)
    sds = np.sqrt(expected.diagonal())
    assert np.abs((np.cov(np.asarray(draws).T) - expected) / np.outer(sds, sds)).max() < 0.06


@pytest.mark.parametrize("kind", ["rw", "ar1"])
def test_the_unit_and_origin_of_time_do_not_matter(kind):
    formula, moved = f"y ~ t + (1 | g) + {kind}(t | g)", pl.col("t") * 3600 + 1e6
    hours, seconds = pp.fit(formula, uneven()), pp.fit(formula, uneven().with_columns(moved))
    new = labelled(NEW)
    assert_same(seconds.predict(new.with_columns(moved)), hours.predict(new), within=0.1)


def walks(groups=15, times=16, seed=0):
    rng = np.random.default_rng(seed)
    steps = rng.normal(0.5 + 0.1 * rng.normal(size=(groups, 1)), 0.4, (groups, times))
    y = steps.cumsum(1) + 0.05 * rng.normal(size=steps.shape)
    g, t = np.indices(y.shape).reshape(2, -1)
    return pl.DataFrame({"g": g, "t": t, "y": y.ravel()})


def test_a_line_is_told_to_wander_and_then_its_forecasts_hold():
    data = walks(groups=100)
    line, walk = (pp.fit(f"y ~ t + (t | g){path}", data) for path in ("", " + rw(t | g)"))
    assert any("rw(t | g)" in note for note in line.check().notes)
    assert not any("rw(" in note for note in walk.check().notes)
    early, last = data.filter(pl.col("t") < 8), data.filter(t=15)

    def held(formula):
        found = pp.fit(formula, early).predict(last, target="observation", level=0.9)
        return ((found["lower"] < last["y"]) & (last["y"] < found["upper"])).mean()

    assert held("y ~ t + (t | g)") < 0.7
    assert 0.82 <= held("y ~ t + (t | g) + rw(t | g)") <= 0.98


def test_a_baseline_that_holds_by_definition_is_no_measurement():
    data = walks().with_columns(pl.col("y") - pl.col("y").first().over("g"))
    fit = pp.fit("y ~ t + (0 + t | g) + rw(t | g)", data)
    assert noted(fit, "first")
    assert fit.population().filter(parameter="sigma")["upper"][0] > 0.05


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("y ~ rw(t | g) + rw(c | g)", {}, "twice"),
        ("c ~ rw(t | g)", {"family": "gamma-poisson"}, "family=.poisson"),
        ("y ~ rw(g | g)", {}, "several values"),
    ],
)
def test_refusals(formula, options, words):
    with pytest.raises(pp.InputError, match=words):
        pp.fit(formula, uneven(), **options)


def test_duplicates_would_prove_that_there_is_no_noise():
    with pytest.raises(pp.InputError, match="duplicates"):
        pp.fit("y ~ t + ar1(t | g)", pl.concat([walks(), walks()[3:6]]))


def test_weights_that_repeat_rows_are_refused_as_the_rows_would_be():
    rng = np.random.default_rng(0)
    data = {
        "g": np.arange(40) // 10,
        "t": np.arange(40) % 10,
        "y": rng.normal(size=40),
        "w": [1, 3] * 20,
    }
    with pytest.raises(pp.InputError, match="write survey"):
        pp.fit("y | weights(w) ~ t + rw(t | g)", data)
    assert pp.fit("y | weights(w / 2) ~ t + rw(t | g)", data).population()["lower"][-1] > 0.1


@pytest.mark.parametrize("noise", [1, 0.01])
def test_a_walk_that_takes_all_the_noise(noise):
    """A drift that the formula lacks makes every step about 20, and leaves sigma nothing to explain."""
    rng, g, t = np.random.default_rng(0), np.arange(120) // 15, np.arange(120) % 15
    y = 400 + 20 * t + noise * rng.normal(rng.normal(size=8)[g], 0.5)
    fit = pp.fit("y ~ (1 | g) + rw(t | g)", {"g": g, "t": t, "y": y})
    _, _, step, sigma = fit.population().rows(named=True)
    assert step["lower"] < 20 < step["upper"] < 24
    assert 1e-3 * noise < sigma["median"] < 2 * noise


@pytest.mark.parametrize("terms", ["(1 | g)", "t + (t | g)"])
def test_levels_far_apart_leave_a_pure_walk_as_it_is(terms):
    """Its first rows then have next to no noise, beside a huge SD."""
    rng, g, t = np.random.default_rng(0), np.arange(120) // 15, np.arange(120) % 15
    levels, walks = rng.normal(size=8)[g], rng.normal(size=(8, 15)).cumsum(axis=1).ravel()
    near, far = (
        pp.fit(f"y ~ {terms} + rw(t | g)", {"g": g, "t": t, "y": apart * levels + walks})
        for apart in (1e2, 1e6)
    )
    assert_same(far.population()[-2:], near.population()[-2:], within=0.15)
    assert holds(far.population()[-2], 1)


def alternating(gaps=(1,), rho=-0.7, groups=6, times=12):
    rng = np.random.default_rng(0)
    t = rng.choice(gaps, (groups, times)).cumsum(axis=1)
    paths = [
        rng.multivariate_normal(0 * own, rho ** np.abs(np.subtract.outer(own, own))) for own in t
    ]
    y = np.ravel(paths) + 0.3 * rng.normal(size=t.size)
    return pl.DataFrame({"g": np.arange(t.size) // times, "t": t.ravel(), "y": y})


def test_a_negative_rho_over_gaps_of_one_step_and_two():
    data, new = alternating((1, 1, 1, 2)), pl.DataFrame({"g": [0, 0, 3, 9], "t": [16, 17, 4, 2]})
    g, t = pl.concat([data.drop("y"), new]).to_numpy().T
    priors = {"sd(ar1|g)": "half_normal(1)", "sigma": 0.3, "rho(ar1|g)": "uniform(-1, 1)"}

    def kernel(h):
        correlations = h["rho(ar1|g)"] ** np.abs(np.subtract.outer(t, t))
        return 16 + h["sd(ar1|g)"] ** 2 * same(g) * correlations

    truth = Truth(Kriging(data["y"].to_numpy(), kernel, len(new)), priors)
    fit = pp.fit("y ~ ar1(t | g)", data, priors=priors | {"Intercept": "normal(0, 4)"})
    assert fit.log_evidence == pytest.approx(truth.log_evidence, abs=fit.accuracy.tolerance)
    error, where = prediction_error(fit, new, truth)
    assert error <= fit.accuracy.tolerance, where


@pytest.mark.parametrize("method", ["bayes", "reml"])
@pytest.mark.parametrize("rho", [-0.7, 0.7])
def test_rho_is_for_the_median_gap_in_any_unit_of_time(rho, method):
    data = alternating(rho=rho, groups=15, times=20)
    minutes = data.with_columns(t=pl.datetime(2024, 1, 1) + pl.duration(minutes=pl.col("t")))
    counted, timed = (pp.fit("y ~ ar1(t | g)", rows, method=method) for rows in (data, minutes))
    found = timed.population().filter(parameter="rho(ar1|g)")["median"][0]
    assert found == pytest.approx(rho, abs=0.15)
    assert found == pytest.approx(counted.population()["median"][2], abs=0.005)
    assert "itself 1 minute later" in " ".join(timed.summary().split())


def test_a_negative_rho_needs_a_lattice_of_times():
    with pytest.raises(pp.InputError, match="whole multiples"):
        pp.fit("y ~ ar1(t | g)", uneven().with_columns(pl.col("t").sqrt()), priors={"rho": -0.5})


@pytest.mark.parametrize("late", [0, 10])
def test_first_readings_that_tie_by_chance_are_measurements(late):
    """Of two groups, or of twelve of which ten start later."""
    g, t = np.indices((2 + late, 15)).reshape(2, -1)
    y = np.where((g < 2) & (t == 0), 21, np.random.default_rng(0).normal(20, 2, len(g)).round())
    fit = pp.fit("y ~ ar1(t | g)", {"g": g, "t": t + (g >= 2), "y": y}, method="reml")
    assert not noted(fit, "by definition")


def test_calendar_months_are_a_lattice():
    data = alternating(groups=6, times=48)
    month = pl.col("t") - 1
    dated = data.with_columns(t=pl.date(2020 + month // 12, month % 12 + 1, 1))
    counted, found = (pp.fit("y ~ ar1(t | g)", rows).population() for rows in (data, dated))
    assert_same(found, counted, within=0.4)


def test_a_negative_rho_alternates_though_the_gaps_differ_a_little():
    rng, (g, step) = np.random.default_rng(0), np.indices((12, 30)).reshape(2, -1)
    y = signal.lfilter([1], [1, 0.8], rng.normal(size=(12, 30))).ravel() + rng.normal(0, 0.3, 360)
    even, uneven = (
        pp.fit("y ~ ar1(t | g)", {"g": g, "t": step * gap, "y": y}).population()
        for gap in (1.0, np.where(g % 2, 0.95, 1.05))
    )
    assert_same(uneven, even, within=0.6)
