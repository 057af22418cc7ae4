"""predict, rank, contrast, probability and crossing, against closed forms and plain simulation."""

import json

import numpy as np
import polars as pl
import pytest
from helpers import EXAMPLES, SUMMARY, assert_same, by, example, grouped, of_draws
from scipy import stats
from scipy.special import expit, logit

import partialpool as pp
from partialpool.analysis.question import new_counts
from partialpool.cli.main import main
from partialpool.likelihoods import FAMILIES

ENDS = np.array([0.025, 0.5, 0.975])
SCHOOLS = "effect | se(se) ~ (1 | school)"
LINES = "capacity ~ cycle + (cycle || cell)"
LINES_TRUTH = {
    "Intercept": 1000,
    "cycle": -0.4,
    "sd(Intercept|cell)": 10,
    "sd(cycle|cell)": 0.05,
    "sigma": 3,
}


def of_distribution(d):
    return pl.DataFrame(dict(zip(SUMMARY, [d.mean(), d.std(), *map(d.ppf, ENDS)], strict=True)))


def of_grid(x, density):
    p = density / density.sum()
    ends = np.interp(ENDS, np.cumsum(p) - p / 2, x)
    return pl.DataFrame([[p @ x, np.sqrt(p @ (x - p @ x) ** 2), *ends]], SUMMARY, orient="row")


def assert_share(found, expected, draws):
    """Within four standard errors, and one draw."""
    expected = np.asarray(expected)
    error = np.sqrt(expected * (1 - expected) / draws)
    assert np.all(np.abs(np.asarray(found) - expected) <= 4 * error + 1 / draws)


def regression(design, y, noise, mean, sd):
    """The posterior mean and covariance of coefficients with independent normal priors."""
    covariance = np.linalg.inv(design.T @ design / noise**2 + np.diag(1 / np.square(sd)))
    return covariance @ (design.T @ y / noise**2 + mean / np.square(sd)), covariance


@pytest.fixture(scope="module")
def three():
    return pp.fit("y ~ (1 | g)", grouped(a=[10, 11, 12], b=[20, 21, 22], c=[30, 31, 32]))


@pytest.fixture(scope="module")
def schools():
    """A fit, and draws from Gelman's recipe: the eight schools, and then a new one."""
    data, rng, count = example("eight_schools"), np.random.default_rng(0), 400_000
    y, v, tau = data["effect"].to_numpy(), data["se"].to_numpy() ** 2, np.arange(0.005, 70, 0.01)
    w = 1 / (v + tau[:, None] ** 2)
    precision = w.sum(axis=1)
    mean = w @ y / precision
    log = (np.log(w) - w * (y - mean[:, None]) ** 2).sum(axis=1) - np.log(precision) - tau**2 / 100
    k = rng.choice(len(tau), count, p=np.exp(log / 2) / np.exp(log / 2).sum())
    mu, t = rng.normal(mean[k], precision[k] ** -0.5)[:, None], tau[k, None]
    b = np.column_stack([v * w[k], np.ones(count)])
    theta = rng.normal(b * mu + (1 - b) * np.append(y, 0), t * np.sqrt(b))
    return pp.fit(SCHOOLS, data, priors={"sd": "half_normal(10)"}), theta


def test_a_known_group_is_predicted_near_its_rows(three):
    (row,) = three.predict({"g": ["a"]}).to_dicts()
    assert row["mean"] == pytest.approx(11, abs=0.2)
    assert not row["new_group"]


def test_new_groups_are_flagged_and_share_one_effect(three):
    new = {"g": ["a", "z", "z", "w"]}
    table, draws = three.predict(new), three.predict(new, draws=4000, seed=0).to_numpy()
    assert table["new_group"].to_list() == [False, True, True, True]
    assert table["median"][1:].to_list() == pytest.approx([21] * 3, abs=0.2)
    assert np.allclose(draws[:, 1], draws[:, 2])
    assert np.median(np.abs(draws[:, 1] - draws[:, 3])) > 5
    assert_share((draws < table["upper"].to_numpy()).mean(axis=0), 0.975, 4000)
    noisy = three.predict(new, target="observation", draws=100, seed=0).to_numpy()
    assert not np.isclose(noisy[:, 1], noisy[:, 2]).any()


def test_one_row_or_another_order_gives_the_same():
    fit = pp.fit("capacity ~ cycle + test + (1 | cell)", example("twelve_cells"))
    new = pl.DataFrame(
        {
            "cell": ["c12", "c01", "other", "c06"],
            "test": ["long", "short", "short", "medium"],
            "cycle": [300, 0, 50, 10],
        }
    )
    batch = fit.predict(new)
    assert batch["mean"][0] < 920 < 980 < batch["mean"][1]
    assert_same(fit.predict(new.reverse()), batch.reverse())
    assert_same(pl.concat(fit.predict(new[i]) for i in range(4)), batch)
    with pytest.raises(pp.InputError, match="endless"):
        fit.predict({"cell": ["c01"], "test": ["endless"], "cycle": [0]})


def test_predictions_include_the_hyperparameters(schools):
    fit, theta = schools
    new = {"school": [*"ABCDEFGH", "new"], "se": [4] * 9}
    noise = np.random.default_rng(1).normal(0, 4, theta.shape)
    assert_same(fit.predict(new), of_draws(theta), within=0.04)
    assert_same(fit.predict(new, target="observation"), of_draws(theta + noise), within=0.04)


@pytest.mark.parametrize("nested", [True, False], ids=["nested", "crossed"])
def test_two_factors_against_dense_algebra(nested):
    rng = np.random.default_rng(0)
    a, b, y = np.arange(30) % 3, rng.integers(4, size=30), rng.normal(0, 2, 30)
    new_a, new_b = np.array([a[0], 1, 3, 3]), np.array([b[0], 4, 1, 4])

    def design(a, b):
        return np.hstack([np.ones((len(a), 1)), np.eye(4)[a], np.eye(20)[5 * a * nested + b]])

    mean, covariance = regression(design(a, b), y, 0.8, 0, [3] + [1.5] * 4 + [0.7] * 20)
    x = design(new_a, new_b)
    covariance = x @ covariance @ x.T
    fit = pp.fit(
        "y ~ (1 | a/b)" if nested else "y ~ (1 | a) + (1 | b)",
        {"a": a, "b": b, "y": y},
        priors={"Intercept": "normal(0, 3)", "sd(Intercept|a)": 1.5, "sd": 0.7, "sigma": 0.8},
    )
    new, variance = {"a": new_a, "b": new_b}, np.diag(covariance)
    for target, noise in (("mean", 0), ("observation", 0.64)):
        expected = of_distribution(stats.norm(x @ mean, np.sqrt(variance + noise)))
        assert_same(fit.predict(new, target=target), expected)
    error = np.sqrt((np.outer(variance, variance) + covariance**2) / 4000)
    assert np.all(
        np.abs(np.cov(fit.predict(new, draws=4000, seed=0).to_numpy().T) - covariance) < 4 * error
    )


COUNTS = {"g": ["a", "b", "c"], "k": [2, 9, 0], "n": [20, 25, 10]}
GRID = np.linspace(-9, 7, 3201)
POPULATIONS = {  # the known scale, and the density of the link's value
    "binomial": ({"sd": 0.7}, stats.norm(-1, 0.7).pdf(GRID)),
    "poisson": ({"sd": 0.7}, stats.norm(-1, 0.7).pdf(GRID)),
    "beta-binomial": (
        {"dispersion": 0.25},
        expit(GRID) ** (16 * expit(-1)) * expit(-GRID) ** (16 * expit(1)),
    ),
    "gamma-poisson": ({"dispersion": 0.5}, np.exp(4 * GRID - 4 * np.e * np.exp(GRID))),
}


@pytest.mark.parametrize("family", POPULATIONS)
def test_counts_against_a_grid(family):
    (scale, prior), bounded = POPULATIONS[family], "binomial" in family
    value = expit(GRID) if bounded else np.exp(GRID)

    def chance(k, n):
        return stats.binom.pmf(k, n, value) if bounded else stats.poisson.pmf(k, n * value)

    formula = f"k | {'trials' if bounded else 'exposure'}(n) ~ (1 | g)"
    fit = pp.fit(formula, COUNTS, family=family, priors={"Intercept": -1, **scale})
    densities, new = [prior * chance(9, 25), prior], {"g": ["b", "z"], "n": [40, 40]}
    assert_same(fit.predict(new), pl.concat(of_grid(value, d) for d in densities))
    assert_share(
        fit.probability(above=0.3)["probability"][1],
        np.interp(-0.3, -value[::-1], np.cumsum(densities[0][::-1]) - densities[0][::-1] / 2)
        / densities[0].sum(),
        1e6,
    )
    k = np.arange(400)
    for row, density in zip(
        fit.predict(new, target="observation").to_dicts(), densities, strict=True
    ):
        p = chance(k[:, None], 40) @ density / density.sum()
        assert row["mean"] == pytest.approx(p @ k, abs=4 * row["sd"] / 20_000**0.5)
        ends = [row["lower"], row["median"], row["upper"]]
        assert ends == pytest.approx(np.searchsorted(np.cumsum(p), ENDS), abs=1)


def test_student_t_effects_against_a_grid():
    data = {"g": ["a", "b", "c"], "y": [0.2, 4, -0.5], "s": [1, 1, 1]}
    priors = {"Intercept": 0, "sd": 0.8}
    fit = pp.fit("y | se(s) ~ (1 | g)", data, effects="student_t(4)", priors=priors)
    prior = stats.t(4, 0, np.array([0.8]))
    known = of_grid(GRID + 2, prior.pdf(GRID + 2) * stats.norm.pdf(4, GRID + 2))
    assert_same(fit.predict({"g": ["b", "z"]}), pl.concat([known, of_distribution(prior)]))


def test_per_group_noise_against_importance_sampling():
    rng, y = np.random.default_rng(0), [-2.0, 3.0, 1.0]
    priors = {"Intercept": 0, "sd": 1, "sigma": 1, "sigma_spread": 0.5}
    data = grouped(a=y, b=[0.1, 0.3, 0.2], c=[1, 2, 1.5])
    fit = pp.fit("y ~ (1 | g)", data, noise="per-group", priors=priors)
    theta, sigma = rng.normal(size=2_000_000), rng.gamma(4, 1 / 4, 2_000_000) ** -0.5
    weights = np.exp(-sum((value - theta) ** 2 for value in y) / (2 * sigma**2)) / sigma**3
    kept = rng.choice(len(theta), len(theta), p=weights / weights.sum())
    draws = np.column_stack([rng.normal(theta[kept], sigma[kept]), rng.normal(theta, sigma)])
    assert_same(fit.predict({"g": ["a", "z"]}, target="observation"), of_draws(draws), within=0.04)


@pytest.mark.parametrize(("method", "tolerance"), [("bayes", 0.05), ("nuts", 0.15)])
def test_crossed_counts_against_importance_sampling(method, tolerance):
    rng = np.random.default_rng(0)
    a, b, k = np.repeat([0, 1], 3), np.tile([0, 1, 2], 2), np.array([1, 3, 2, 5, 7, 4])
    fit = pp.fit(
        "k | trials(n) ~ (1 | a) + (1 | b)",
        {"a": a, "b": b, "k": k, "n": [10] * 6},
        priors={"Intercept": "normal(0, 1)", "sd": 0.6},
        method=method,
        tolerance=tolerance,
    )
    assert bool(fit.accuracy.draws) == (method == "nuts")
    u, v = rng.normal(0, 0.6, (200_000, 3)), rng.normal(0, 0.6, (200_000, 4))
    u += rng.normal(size=(200_000, 1))
    weights = stats.binom.pmf(k, 10, expit(u[:, a] + v[:, b])).prod(axis=1)
    kept = rng.choice(len(u), len(u), p=weights / weights.sum())
    new = {"a": [0, 2, 1], "b": [1, 1, 3], "n": [10] * 3}
    expected = expit(u[kept][:, new["a"]] + v[kept][:, new["b"]])
    assert_same(fit.predict(new), of_draws(expected), within=3 * tolerance)
    counts = fit.predict(new, target="observation")
    assert np.all(
        np.abs(counts["mean"] - 10 * expected.mean(axis=0)).to_numpy()
        < 0.45 * counts["sd"].to_numpy()
    )
    assert fit.rank(factor="a")["group"].to_list() == ["1", "0"]


@pytest.mark.parametrize("best", ["high", "low"])
def test_ranks_come_from_the_joint_posterior(schools, best):
    fit, theta = schools
    sign = -1 if best == "high" else 1
    ranks = (sign * theta[:, :8]).argsort(axis=1).argsort(axis=1) + 1
    table = fit.rank(best=best, top=2, level=0.5)
    assert table["rank"].is_sorted()
    table = table.sort("group")
    assert table["rank"].to_numpy() == pytest.approx(ranks.mean(axis=0), abs=4 * 2.4 / 20_000**0.5)
    for name, event in {"p_best": ranks == 1, "p_worst": ranks == 8, "p_top": ranks <= 2}.items():
        assert_share(table[name], event.mean(axis=0), 20_000)
    for name, p in (("lower", 0.25), ("upper", 0.75)):
        assert np.all((ranks <= table[name].to_numpy()).mean(axis=0) > p - 0.012)
        assert np.all((ranks < table[name].to_numpy()).mean(axis=0) < p + 0.012)
    raw = stats.rankdata(sign * example("eight_schools")["effect"].to_numpy())
    assert table["raw_rank"].to_list() == raw.tolist()


def test_contrast_and_probability(schools):
    fit, theta = schools
    difference, found = theta[:, :1] - theta[:, 2:3], fit.contrast("A", "C")
    assert_same(
        found, of_draws(difference), within=0.07
    )  # four errors of 100,000 draws' 97.5% point
    assert_share(found["p_greater"], (difference > 0).mean(), 80_000)
    for limits in ({"above": 10}, {"below": 0}, {"above": 0, "below": 10}):
        inside = (theta > limits.get("above", -np.inf)) & (theta < limits.get("below", np.inf))
        found = fit.probability(**limits)["probability"].to_numpy()
        assert found == pytest.approx(inside.mean(axis=0)[:8], abs=0.004)


def test_unclear_questions_are_refused(schools):
    fit, lines = schools[0], pp.fit(LINES, example("twelve_cells"), priors=LINES_TRUTH)
    for ask, words in [
        (lines.rank, "term="),
        (fit.probability, "above="),
        (lambda: fit.contrast("A", "Q"), "no group"),
        (lambda: fit.contrast("A", "A"), "two groups"),
        (lambda: fit.crossing("se", 1), "numeric predictor"),
        (lambda: lines.crossing("cycle", 800, horizon=-1), "horizon"),
        (lambda: lines.crossing("cycle", 800, start="0"), "start"),
    ]:
        with pytest.raises(pp.InputError, match=words):
            ask()


def assert_crossings(table, crossed_by):
    """`crossed_by(x)` is each curve's true chance of having crossed by its x."""
    never = 1 - crossed_by(table["horizon"].to_numpy())
    assert_share(table["p_not_crossed"], never, 10_000)
    for name, p in zip(("lower", "median", "upper"), ENDS, strict=True):
        x = table[name].to_numpy()
        finite = np.isfinite(x)
        assert_share(crossed_by(np.where(finite, x, 0))[finite], p, 10_000)
        assert np.all(1 - never[~finite] < p + 0.02)


@pytest.mark.parametrize(
    ("threshold", "options"),
    [
        (800, {}),
        (0.8, {"relative": True}),
        (0.9, {"relative": True, "start": 100}),
        (800, {"horizon": 520}),
    ],
)
def test_straight_crossings_in_closed_form(threshold, options):
    cells = example("twelve_cells")
    parts = [
        regression(
            np.vander(own["cycle"], 2, True),
            own["capacity"].to_numpy(),
            3,
            np.array([1000, -0.4]),
            [10, 0.05],
        )
        for own in (*cells.partition_by("cell"), cells.clear())
    ]
    mean, covariance = map(np.array, zip(*parts, strict=True))
    start = options.get("start", 0)

    def crossed_by(x):
        c, level = np.vander(x, 2, True), threshold
        if options.get("relative"):
            c, level = c - threshold * np.array([1, start]), 0
        sd = np.sqrt(np.einsum("ja,jab,jb->j", c, covariance, c))
        return stats.norm.cdf(level, (c * mean).sum(axis=1), sd)

    table = pp.fit(LINES, cells, priors=LINES_TRUTH).crossing("cycle", threshold, **options)
    assert_crossings(table, crossed_by)
    assert table["new_group"].to_list() == [False] * 12 + [True]
    last = np.repeat([40, 100, 280], [4, 4, 5])
    assert np.allclose(table["extrapolation"], table["median"].to_numpy() / last)


@pytest.mark.parametrize(
    ("term", "function"), [("I(x^2)", np.square), ("sqrt(x)", np.sqrt), ("log1p(x)", np.log1p)]
)
def test_curved_crossings_with_a_covariate_of_the_group(term, function):
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(4), 5), np.tile(np.arange(5.0), 4)
    hot, f = g >= 2, function(x)
    y = rng.normal(10 + (1 + hot) * f, 0.3)
    fit = pp.fit(
        f"y ~ {term} + {term}:temp + (0 + {term} | g)",
        {"g": g, "x": x, "y": y, "temp": np.where(hot, "hot", "cold")},
        priors={"Intercept": 10, term: 1, f"{term}:temp[hot]": 1, "sd": 0.15, "sigma": 0.3},
    )
    precision = np.append(np.bincount(g, f * f), [0, 0]) / 0.09 + 1 / 0.15**2
    prior = np.array([1, 1, 2, 2, 1, 2])
    mean = (np.append(np.bincount(g, f * (y - 10)), [0, 0]) / 0.09 + prior / 0.15**2) / precision

    def crossed_by(x):
        return stats.norm.sf(3 / np.maximum(function(x), 1e-9), mean, precision**-0.5)

    table = fit.crossing("x", 13)
    assert table["group"][4:].to_list() == ["(new: temp=cold)", "(new: temp=hot)"]
    assert_crossings(table, crossed_by)
    chosen = by(fit.crossing("x", 13, at={"temp": "hot"}), "group")["(new)"]
    assert_share(crossed_by(np.full(6, chosen["median"]))[5], 0.5, 10_000)


def test_a_proportion_crosses_on_the_response_scale():
    data = {"g": ["a", "a", "b", "b"], "x": [0, 4, 0, 4], "k": [1, 6, 0, 4], "n": [20] * 4}
    priors = {"Intercept": -4, "x": 0.5, "sd": 0.6}
    table = pp.fit("k | trials(n) ~ x + (1 | g)", data, priors=priors).crossing("x", 0.7)
    assert_crossings(table[2:], lambda x: stats.norm.sf(logit(0.7), -4 + 0.5 * x, 0.6))


def test_prediction_rank_and_crossing_intervals_cover():
    """The truth is drawn from the priors, so 80% intervals cover 80%; whole ranks a little more."""
    rng, groups, replicates = np.random.default_rng(0), 8, 100
    g, x = np.repeat(np.arange(groups), 3), np.tile([0.0, 1, 2], groups)
    priors = {"Intercept": 100, "x": "normal(-10, 1)", "sd": "half_normal(1.5)", "sigma": 2}
    held = []
    for _ in range(replicates):
        slope = rng.normal(rng.normal(-10, 1), abs(rng.normal(0, 1.5)), groups + 1)
        data = {"g": g, "x": x, "y": rng.normal(100 + slope[g] * x, 2)}
        fit = pp.fit("y ~ x + (0 + x | g)", data, priors=priors, tolerance=0.05)
        later = fit.predict(
            {"g": np.arange(groups + 1), "x": [6] * (groups + 1)}, 0.8, "observation"
        )
        pairs = [
            (later, rng.normal(100 + 6 * slope, 2)),
            (fit.crossing("x", 0.5, relative=True, level=0.8), -50 / slope),
            (fit.rank(level=0.8).sort("group"), stats.rankdata(-slope[:-1])),
        ]
        inside = [(t["lower"].to_numpy() <= v) & (v <= t["upper"].to_numpy()) for t, v in pairs]
        held.append([inside[0][-1], inside[1][-1], *(each[:groups].mean() for each in inside)])
    share, error = np.mean(held, axis=0), stats.sem(np.array(held, dtype=float))
    assert np.all(share > 0.8 - 3 * error)
    assert np.all(share[:4] < 0.8 + 3 * error[:4])
    assert share[4] < 0.95


TRIALS = [EXAMPLES / "eight_schools.csv", SCHOOLS]
TRUTH = ["--truth", "Intercept=8", "--truth", "sd=5"]


@pytest.mark.parametrize(
    ("arguments", "column", "rows"),
    [
        (["predict", *TRIALS, TRIALS[0], "--target", "observation"], "new_group", 8),
        (["predict", *TRIALS, TRIALS[0], "--draws", 5], "row 8", 5),
        (["rank", *TRIALS, "--best", "low"], "p_worst", 8),
        (["contrast", *TRIALS, "A", "C"], "p_greater", 1),
        (["probability", *TRIALS, "--above", -3], "probability", 8),
        (
            [
                "crossing",
                EXAMPLES / "twelve_cells.csv",
                "capacity ~ cycle + (1 | cell)",
                "cycle",
                0.8,
                "--relative",
            ],
            "p_not_crossed",
            13,
        ),
        (["check", *TRIALS], "p_value", 1),
        (["loo", *TRIALS], "elpd", 8),
        (["compare", *TRIALS, "effect | se(se) ~ 0 + (1 | school)"], "difference", 2),
        (["sensitivity", *TRIALS, "--instead", "sd=half_normal(5)"], "shift", 20),
        (["simulate", *TRIALS, *TRUTH], "effect", 8),
        (["study", *TRIALS, "--pilot", TRIALS[0], "--replicates", 3], "coverage", 5),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_subcommand(capsys, arguments, column, rows):
    main(list(map(str, arguments)))
    assert capsys.readouterr().out
    main([*map(str, arguments), "--format", "json"])
    table = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["table"]
    assert len(table) == rows
    assert column in table[0]


def test_a_crossing_includes_the_offset():
    """An offset of 0.2 x only moves the slope's estimate, and one of w is a shift by w."""
    data = example("twelve_cells").with_columns(w=7.0)

    def lives(offset, **options):
        fit = pp.fit(f"capacity ~ cycle {offset} + (1 | cell)", data)
        return fit.crossing("cycle", 800, **options).select("lower", "median", "upper").to_numpy()

    np.testing.assert_allclose(lives("+ offset(0.2 * cycle)"), lives(""), rtol=0.005)
    np.testing.assert_allclose(lives("+ offset(w)", at={"w": 7}), lives(""), rtol=0.005)
    with pytest.raises(pp.InputError, match="needs a number for 'w'"):
        lives("+ offset(w)")


def test_a_conjugate_group_keeps_its_covariates():
    data = {"k": [3, 9, 4, 12, 7], "t": [5] * 5, "w": [0, 1, 2, 3, 4], "g": list("abcde")}
    fit = pp.fit("k | exposure(t) ~ w + (1 | g)", data, family="gamma-poisson", tolerance=0.1)
    assert len(fit.predict({"g": ["b", "new"], "w": [1, 9]})) == 2
    with pytest.raises(pp.InputError, match="row 2, 'b' has other covariates"):
        fit.predict({"g": ["b", "b"], "w": [1, 9]})


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_new_counts_against_a_fine_sum(family):
    """The log or logit of the mean is skewed, and from far narrower than the noise to far wider."""
    likelihood, rng = FAMILIES[family], np.random.default_rng(0)
    size, centre = np.round(10 ** rng.uniform(0, 4, 60)), rng.uniform(-5, 2, 60)
    sd, wanted = 10 ** rng.uniform(-2.5, 0.3, 60), np.array([0.025, 0.5, 0.975])

    def means(z):
        return likelihood.link.value(centre + sd * (1 - np.exp(-0.1 * z[:, None])) / 0.1)

    fine = means(stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000))
    summary = np.vstack([fine.mean(axis=0), fine.std(axis=0), means(new_counts.SCORES)])
    found = new_counts.summarise_counts(likelihood, size, summary, wanted)
    law = stats.binom(size, fine) if family == "binomial" else stats.poisson(size * fine)
    assert found[1] ** 2 == pytest.approx(law.var().mean(axis=0) + law.mean().var(axis=0))
    for count, probability in zip(found[2:], wanted, strict=True):
        below, at = (stats.norm.ppf(law.cdf(count - i).mean(axis=0).clip(0, 1)) for i in (1, 0))
        assert np.all(below - 0.01 < stats.norm.ppf(probability))
        assert np.all(at + 0.01 > stats.norm.ppf(probability))
