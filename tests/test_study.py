"""pp.study against the textbook's figures, and pp.simulate against each family's moments."""

import os

import numpy as np
import polars as pl
import pytest
from helpers import by, example
from scipy import stats
from scipy.special import expit

import partialpool as pp
from partialpool.numerics.work import in_processes

SLOPES = "slope | se(se) ~ (1 | cell)"
TRUTH = {"Intercept": -0.4, "sd": 0.05}
TESTS = {"short": (40, 3), "medium": (100, 6), "long": (280, 15)}
ERRORS = np.repeat([3 / np.linspace(0, end, n).std() / n**0.5 for end, n in TESTS.values()], 4)
TWELVE = {"cell": np.arange(12), "test": np.repeat(list(TESTS), 4), "se": ERRORS}


def assert_near(row, name, expected, theirs, ours, rounding=0.0):
    """Within 3.5 Monte Carlo errors of the difference between two runs of so many data sets."""
    error = row[f"{name}_error"] * np.sqrt(1 + ours / theirs)
    assert abs(row[name] - expected) <= 3.5 * error + rounding, (row, name, expected)


def collapse_rate(errors, tau, count=10_000):
    """The share of maximum-likelihood SDs below 0.01, by brute force."""
    y = np.random.default_rng(0).normal(0, np.hypot(tau, errors), (count, len(errors)))
    grid = np.append(np.arange(0.00025, 0.02, 0.0005), np.geomspace(0.02, 5 * tau, 100))
    w = 1 / (errors[:, None] ** 2 + grid**2)
    log = np.log(w).sum(axis=0) - y**2 @ w + (y @ w) ** 2 / w.sum(axis=0)
    return (grid[log.argmax(axis=1)] < 0.01).mean()


def test_result_1_eight_cells():
    n, count = np.array([1, 2, 3, 5, 8, 12, 20, 40]), 300
    design = {"cell": np.repeat(np.arange(8), n), "readings": np.repeat(n, n)}
    truth = {"Intercept": 2, "sd": 0.3, "sigma": 0.6}
    options = {"priors": {"sigma": 0.6}, "by": "readings", "collapse": 0.01}
    table = pp.study("fade ~ (1 | cell)", design, truth, replicates=count, **options).table
    none, plugin = (
        by(table.filter(method=m), "readings") for m in ("no pooling", "empirical Bayes")
    )
    for row, rmse in (
        (none["1"], 0.61),
        (plugin["1"], 0.30),
        (none["40"], 0.1),
        (plugin["40"], 0.1),
    ):
        assert_near(row, "rmse", rmse, 1000, count, rounding=0.005)
    assert_near(plugin["1"], "collapsed", 0.14, 1000, count, rounding=0.005)
    assert_near(plugin["1"], "collapsed", collapse_rate(0.6 / np.sqrt(n), 0.3), 10_000, count)


def test_result_2_twelve_cells():
    options = {"priors": {"sd": "half_normal(0.2)"}, "by": "test", "level": 0.9, "collapse": 0.01}
    table = pp.study(SLOPES, TWELVE, TRUTH, replicates=500, **options).table
    textbook = {  # RMSE and width from 500 data sets; coverage from 20,000
        "no pooling": ([0.1054, 0.0361, 0.0089], [0.9, 0.9, 0.9], [0.349, 0.118, 0.0295]),
        "empirical Bayes": ([0.0486, 0.0326, 0.0089], [0.776, 0.813, 0.879], [0.129, 0.086, 0.028]),
        "full Bayes": ([0.0494, 0.0314, 0.0089], [0.899, 0.892, 0.898], [0.176, 0.100, 0.029]),
    }
    for method, columns in textbook.items():
        rows = by(table.filter(method=method), "test")
        for test, rmse, coverage, width in zip(TESTS, *columns, strict=True):
            assert_near(rows[test], "rmse", rmse, 500, 500, rounding=0.00005)
            assert_near(rows[test], "coverage", coverage, 20_000, 500)
            assert_near(rows[test], "width", width, 500, 500, rounding=0.0005)
    collapsed = round(500 * table["collapsed"].drop_nulls()[0])
    assert stats.binomtest(collapsed, 500, collapse_rate(ERRORS, 0.05)).pvalue > 0.001
    # Without pooling the cells are independent, so the Monte Carlo errors have closed forms.
    short = table.filter(method="no pooling", test="short").row(0, named=True)
    assert short["coverage_error"] == pytest.approx(np.sqrt(0.09 / 2000), rel=0.15)
    assert short["rmse_error"] == pytest.approx(ERRORS[0] / np.sqrt(4000), rel=0.15)


def test_power_is_that_of_the_t_test():
    """Under priors that are flat in the coefficients and in log sigma, the interval is Student's."""
    design = {"arm": ["a", "b"] * 12}
    truth = {"Intercept": 0, "arm[b]": 0.9, "sigma": 1}
    priors = {"coef": "flat", "sigma": "log_normal(0, 10)"}
    rows = by(pp.study("y ~ arm", design, truth, replicates=200, priors=priors).table, "term")
    shifted = stats.nct(22, 0.9 / np.sqrt(2 / 12))
    limit = stats.t.isf(0.025, 22)
    for name, power in {
        "arm[b]": shifted.sf(limit) + shifted.cdf(-limit),
        "Intercept": 0.05,
    }.items():
        assert stats.binomtest(round(200 * rows[name]["power"]), 200, power).pvalue > 0.001
    assert_near(rows["arm[b]"], "rmse", np.sqrt(2 / 12), np.inf, 200)
    assert_near(rows["arm[b]"], "coverage", 0.95, np.inf, 200)


def test_power_in_a_cluster_trial_follows_the_design_effect():
    design = {"clinic": np.arange(100) // 5, "treated": np.arange(100) // 50}
    truth = {"Intercept": 1, "treated": -0.7, "sd": 0.5, "sigma": 1}
    priors = {"coef": "flat", "sd": 0.5, "sigma": 1}
    found = pp.study("y ~ treated + (1 | clinic)", design, truth, replicates=150, priors=priors)
    row = by(found.table.filter(factor="population"), "term")["treated"]
    power = stats.norm.cdf(0.7 / np.sqrt(2 * (0.5**2 + 1 / 5) / 10) - 1.96)
    assert stats.binomtest(round(150 * row["power"]), 150, power).pvalue > 0.001
    assert row["power_error"] == pytest.approx(np.sqrt(power * (1 - power) / 150), rel=0.15)


def test_a_study_is_seeded():
    def run(seed):
        return pp.study(SLOPES, TWELVE, TRUTH, replicates=2, seed=seed).table

    assert run(1).equals(run(1))
    assert not run(1).equals(run(2))


def test_a_study_ignores_the_number_of_workers(monkeypatch):
    def run(threads):
        monkeypatch.setenv("PARTIALPOOL_THREADS", threads)
        return pp.study(SLOPES, TWELVE, TRUTH, replicates=80).table

    assert run("1").equals(run("2"))


def test_workers_do_the_work_and_their_failures_are_raised(monkeypatch):
    monkeypatch.setenv("PARTIALPOOL_THREADS", "2")
    pids, squares = zip(*in_processes(lambda i: (os.getpid(), i * i), range(100)), strict=True)
    assert list(squares) == [i * i for i in range(100)]
    assert os.getpid() not in pids
    with pytest.raises(ZeroDivisionError):
        in_processes(lambda i: 1 / (i - 99), range(100))
    with pytest.raises(RuntimeError, match="terminated"):
        in_processes(os._exit, range(1, 101))


def test_the_truth_may_come_from_a_fit():
    formula, cells = "capacity ~ cycle + (cycle | cell)", example("twelve_cells")
    fit, design = pp.fit(formula, cells, tolerance=0.1), cells.drop("capacity")
    medians = dict(fit.population().select("parameter", "median").rows())
    found, expected = (
        pp.simulate(formula, design, truth, seed=0)["capacity"] for truth in (fit, medians)
    )
    assert np.allclose(found, expected, atol=0.5)
    table = pp.study(formula, design, fit, replicates=2, tolerance=0.2).table
    assert table["term"].to_list() == ["Intercept"] * 4 + ["cycle"] * 4 + ["Intercept", "cycle"]
    assert table["rmse"].null_count() == 0


def test_an_incomplete_truth_or_a_mixed_column_is_refused():
    with pytest.raises(pp.InputError, match="needs a number for"):
        pp.simulate(SLOPES, TWELVE, {"Intercept": 0})
    with pytest.raises(pp.InputError, match="varies within groups"):
        pp.study("slope | se(se) ~ (1 | test)", TWELVE, TRUTH, by="cell")


def mean_of(values):
    return pytest.approx(np.mean(values), abs=4.5 * stats.sem(values))


def pairs_by_hand(kind, rng, groups):
    """Two rows of each group."""
    shape, z = (2, groups), rng.normal(size=groups)
    return {
        "normal": lambda: rng.normal(-1 + 0.6 * z, 0.5, shape),
        "student": lambda: rng.normal(-1 + 0.6 * rng.standard_t(4, groups), 0.5, shape),
        "noise": lambda: rng.normal(-1 + 0.6 * z, 0.5 / np.sqrt(rng.gamma(1, 1, groups)), shape),
        "binomial": lambda: rng.binomial(20, expit(-1 + 0.6 * z), shape),
        "poisson": lambda: rng.poisson(20 * np.exp(-1 + 0.6 * z), shape),
        "beta": lambda: rng.binomial(20, rng.beta(4 * expit(-1), 4 * expit(1), groups), shape),
        "gamma": lambda: rng.poisson(20 * rng.gamma(4, np.exp(-1) / 4, groups), shape),
    }[kind]()


@pytest.mark.parametrize(
    ("kind", "response", "truth", "options"),
    [
        ("normal", "y", {"sd": 0.6, "sigma": 0.5}, {}),
        ("normal", "y | se(s)", {"sd": 0.6}, {}),
        ("student", "y", {"sd": 0.6, "sigma": 0.5}, {"effects": "student_t(4)"}),
        ("noise", "y", {"sd": 0.6, "sigma": 0.5, "sigma_spread": 1}, {"noise": "per-group"}),
        ("binomial", "y | trials(n)", {"sd": 0.6}, {}),
        ("poisson", "y | exposure(n)", {"sd": 0.6}, {}),
        ("beta", "y | trials(n)", {"dispersion": 0.5}, {"family": "beta-binomial"}),
        ("gamma", "y | exposure(n)", {"dispersion": 0.5}, {"family": "gamma-poisson"}),
    ],
)
def test_simulate_draws_from_the_family(kind, response, truth, options):
    groups = 10_000
    design = pl.DataFrame({"g": np.tile(np.arange(groups), 2), "n": 20, "s": 0.5})
    table = pp.simulate(
        f"{response} ~ (1 | g)", design, {"Intercept": -1, **truth}, seed=0, **options
    )
    assert table.drop("y").equals(design)
    found = table["y"].to_numpy().reshape(2, groups)
    expected = pairs_by_hand(kind, np.random.default_rng(1), 10 * groups)
    for sign in (1, -1):
        assert (
            stats.ks_2samp(found[0] + sign * found[1], expected[0] + sign * expected[1]).pvalue
            > 1e-4
        )


def test_simulated_slopes_have_the_covariance_asked_for():
    groups = 10_000
    design = {"g": np.tile(np.arange(groups), 2), "x": np.repeat([10, 11], groups)}
    truth = {
        "Intercept": 5,
        "x": -2,
        "sd(Intercept|g)": 3,
        "sd(x|g)": 0.5,
        "cor": -0.6,
        "sigma": 1e-3,
    }
    first, second = (
        pp.simulate("y ~ x + (x | g)", design, truth, seed=0)["y"].to_numpy().reshape(2, groups)
    )
    a, b = first - 10 * (second - first) - 5, second - first + 2
    for values, expected in ((a, 0), (b, 0), (a * a, 9), (b * b, 0.25), (a * b, -0.9)):
        assert expected == mean_of(values)


def test_a_pilot_s_truth_keeps_its_units():
    pilot = pp.fit("capacity ~ scale(cycle) + (1 | cell)", example("twelve_cells"))
    design = {"cycle": [0, 1000] * 200, "cell": np.arange(400) // 2}
    simulated = pp.simulate("capacity ~ scale(cycle) + (1 | cell)", design, pilot, seed=0)
    expected = pilot.predict({"cycle": [0, 1000], "cell": ["new"] * 2})["mean"]
    means = simulated["capacity"].to_numpy().reshape(200, 2).mean(axis=0)
    np.testing.assert_allclose(means, expected, atol=4 * 10 / 200**0.5)


def test_a_design_from_a_file_keeps_its_numbers(tmp_path):
    design = pl.DataFrame({"g": list("aabbcc"), "cycle": [0, 100] * 3})
    design.write_csv(path := tmp_path / "design.csv")
    truth = {"coef": 1, "sd": 1, "sigma": 1}
    from_file, from_frame = (
        pp.simulate("y ~ cycle + (1 | g)", d, truth, seed=0) for d in (path, design)
    )
    assert from_file.equals(from_frame)


def test_a_design_comes_back_as_it_was_read(tmp_path):
    (path := tmp_path / "design.csv").write_text("g;n\n1.10;1.200\n1.2;2.500\n1.3;1.000\n")
    found = pp.simulate("y | trials(n) ~ (1 | g)", path, {"coef": 0, "sd": 1}, seed=0)
    assert found.select("g", "n").rows() == [("1.10", 1200), ("1.2", 2500), ("1.3", 1000)]
