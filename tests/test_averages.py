"""Averages and effects against sums of predict()'s draws, and against closed forms."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_same, by, example, of_draws

import partialpool as pp
from partialpool.analysis.question import sums
from partialpool.analysis.question.rows import QuestionRows


def poll(rows, states=8):
    rng = np.random.default_rng(rows)
    state, age, arm = rng.integers([states, 4, 3], size=(rows, 3)).T
    x = rng.uniform(1, 3, rows)
    eta = 0.3 * np.sin(state) + 0.2 * age + 0.3 * (arm == 1) + 0.2 * x - 0.5
    return pl.DataFrame(
        {"state": state, "age": age, "arm": np.array(list("abc"))[arm], "x": x}
    ).with_columns(
        y=np.exp(rng.normal(eta, 0.5)),
        yes=rng.random(rows) < 1 / (1 + np.exp(-eta)),
        k=rng.poisson(np.exp(eta)) * (rng.random(rows) < 0.8),
        stars=np.digitize(rng.logistic(eta), [-1, 0, 1]),
        people=rng.integers(1, 50, rows),
    )


RIGHT = " ~ arm + log(x) + (1 | state) + (1 | age)"
MODELS = {
    "normal": "y ~ arm + s(x) + (x | state)",
    "lognormal": "y" + RIGHT,
    "gamma": "y" + RIGHT,
    "binomial": "yes" + RIGHT,
    "poisson": "k ~ arm + x + offset(log(people)) + (1 | state)",
    "zero-inflated-poisson": "k ~ arm + x + (1 | state); zero_inflation ~ arm",
    "ordinal": "stars ~ arm + x + (1 | state)",
}


@pytest.mark.parametrize("size", [40, 600])  # drawn row by row, and from the effects
@pytest.mark.parametrize("family", MODELS)
def test_against_the_draws_of_each_row(family, size):
    fit = pp.fit(MODELS[family], poll(500), family=family, priors={"sd": "half_normal(0.4)"})
    census = poll(size, states=10)  # two are new
    shares = (census["state"].to_numpy()[:, None] == np.arange(10)) * census["people"].to_numpy()[
        :, None
    ]
    shares = shares[:, shares.any(axis=0)] / shares.sum(axis=0)[shares.any(axis=0)]
    both = pl.concat([census, *(census.with_columns(arm=pl.lit(arm)) for arm in "ab")])
    # A prediction with an offset is a count, and an average is a rate.
    exposures = both["people"].to_numpy() if "offset" in MODELS[family] else 1
    # Draws of one seed may share a few hundred values of the hyperparameters, so several are pooled.
    draws = np.vstack([fit.predict(both, draws=4000, seed=seed).to_numpy() for seed in range(4)])
    own, a, b = np.split(draws / exposures, 3, axis=1)
    options = {"rows": census, "weights": "people", "by": "state"}
    assert_same(fit.average(**options), of_draws(own @ shares), within=0.2)
    ratios = fit.effect("arm", kind="ratio", **options).filter(level="b", base="a")
    assert_same(
        fit.effect("arm", **options).filter(level="b"), of_draws((b - a) @ shares), within=0.2
    )
    assert ratios["median"].to_numpy() == pytest.approx(
        np.median((b @ shares) / (a @ shares), 0), rel=0.015
    )
    assert ratios["p_greater"].to_numpy() == pytest.approx(
        (b @ shares > a @ shares).mean(0), abs=0.03
    )


def test_one_unit_more_of_a_line_is_its_slope():
    fit = pp.fit("capacity ~ cycle + (cycle | cell)", example("twelve_cells"))
    assert_same(fit.effect("cycle", by="cell"), fit.groups().filter(term="cycle"), within=0.1)


def test_a_flag_goes_from_0_to_1_however_the_trials_are_written():
    rows = poll(3000).with_columns(treated=(pl.col("arm") == "b").cast(pl.Int8))
    tallies = rows.group_by("state", "treated").agg(pl.sum("yes"), n=pl.len())
    lift = pp.fit("yes | trials(n) ~ treated + (1 | state)", tallies).effect("treated")
    words = pp.fit("yes ~ factor(treated) + (1 | state)", rows, family="binomial")
    assert_same(lift, words.effect("treated", rows=rows), within=0.15)
    raw = rows.group_by("treated").agg(pl.mean("yes")).sort("treated")["yes"].diff()[1]
    assert lift["mean"][0] == pytest.approx(raw, abs=0.3 * lift["sd"][0])


def test_a_logged_response_gives_the_mean_of_y():
    data, priors = poll(500), {"sd": "half_normal(0.4)"}
    logged = pp.fit("log(y)" + RIGHT, data, priors=priors)
    assert_same(
        logged.average(),
        pp.fit("y" + RIGHT, data, family="lognormal", priors=priors).average(),
        within=0.15,
    )
    assert logged.average(scale="model")["mean"][0] == pytest.approx(
        data["y"].log().mean(), abs=0.002
    )


def test_rows_that_were_merged_while_reading():
    data, formula = poll(60_000, states=300), "y ~ arm + x + (1 | state)"
    lazy, whole = pp.fit(formula, data.lazy()), pp.fit(formula, data)
    assert_same(lazy.average(by="arm"), whole.average(by="arm"), within=0.15)
    assert_same(lazy.effect("x"), whole.effect("x"), within=0.15)
    with pytest.raises(pp.InputError, match="rows=data"):
        pp.fit(formula, data.lazy(), family="lognormal").effect("x")


def test_a_conjugate_family():
    rng = np.random.default_rng(0)
    arm = np.arange(60) % 2
    data = {
        "g": range(60),
        "arm": arm,
        "n": [50] * 60,
        "k": rng.binomial(50, rng.beta(6 + 4 * arm, 20)),
    }
    fit = pp.fit("k | trials(n) ~ arm + (1 | g)", data, family="beta-binomial")
    assert fit.average()["mean"][0] == pytest.approx(fit.groups()["mean"].mean(), abs=5e-4)
    a, b = fit.draws(20_000, groups=False, seed=0).select("Intercept", "arm").to_numpy().T
    assert_same(
        fit.effect("arm"), of_draws(1 / (1 + np.exp(-a - b)) - 1 / (1 + np.exp(-a))), within=0.1
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda fit: fit.effect("state"), "names groups"),
        (lambda fit: fit.effect("arms"), "Did you mean 'arm'"),
        (lambda fit: fit.average(weights="people"), "rows=data"),
        (lambda fit: fit.average(by="people"), "rows=data"),
        (lambda fit: fit.average(poll(9).with_columns(w=-1), weights="w"), "negative"),
        (lambda fit: fit.average(poll(9).with_columns(w=0), weights="w"), "all zero"),
        (lambda fit: fit.average(poll(9).with_columns(w=None), weights="w"), "'w'"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(pp.InputError, match=words):
        call(pp.fit("y ~ arm + (1 | state)", poll(100)))


@pytest.mark.parametrize("method", ["bayes", "ml"])
def test_coefficients_as_contrasts_chances_and_ratios(method):
    fit = pp.fit("yes ~ arm + (1 | state)", poll(2000), family="binomial", method=method)
    moved = pp.fit("yes ~ factor(arm, ref = 'c') + (1 | state)", poll(2000), family="binomial")
    assert_same(
        fit.contrast("arm[b]", "arm[c]"), moved.population().filter(parameter="arm[b]"), within=0.1
    )
    own = by(fit.population(), "parameter")["arm[b]"]
    assert fit.probability(above=own["lower"], term="arm[b]")["probability"][0] == pytest.approx(
        0.975, abs=0.006
    )
    ratios = by(fit.population(transform="exp"), "parameter")
    assert (ratios["arm[b]"]["scale"], ratios["Intercept"]["scale"]) == ("odds ratio", "odds")
    assert ratios["arm[b]"]["upper"] == pytest.approx(np.exp(own["upper"]))
    assert ratios["arm[b]"]["mean"] == pytest.approx(
        np.exp(own["mean"] + (method == "bayes") * own["sd"] ** 2 / 2), rel=1e-3
    )
    assert ratios["sd(Intercept|state)"]["median"] == fit.population()["median"][-1]


def test_a_long_table_gives_what_all_draws_of_all_its_rows_would(monkeypatch):
    fit, table = pp.fit(MODELS["binomial"], poll(500), family="binomial"), poll(40_000)
    monkeypatch.setattr(sums, "_WORK", 2e7)
    found = fit.effect("arm", rows=table, weights="people", by="age")
    monkeypatch.setattr(sums, "_SAMPLE", 10**9)
    monkeypatch.setattr(sums, "_WORK", 1e9)
    assert_same(found, fit.effect("arm", rows=table, weights="people", by="age"), within=0.25)


@pytest.mark.parametrize("lazy", [False, True])
def test_fitted_rows_count_by_their_weights(lazy):
    data = (
        poll(400)
        .with_columns(w=pl.col("people") / 30)
        .unique(["state", "arm"], maintain_order=True)
    )
    fit = pp.fit("y | weights(w) ~ arm + (1 | state)", data.lazy() if lazy else data)
    assert_same(fit.average(by="state"), fit.average(data, weights="w", by="state"), within=0.1)


def test_the_columns_of_a_long_table_are_never_all_made_at_once(monkeypatch):
    fit, table = pp.fit(MODELS["binomial"], poll(500), family="binomial"), poll(60_000)
    lengths, make = [], QuestionRows.linear
    monkeypatch.setattr(
        QuestionRows, "linear", lambda rows: lengths.append(len(rows)) or make(rows)
    )
    fit.effect("arm", rows=table)
    assert sum(lengths) > 3 * len(table) > 9 * max(lengths)


def test_a_small_average_in_a_long_table_keeps_its_skew():
    fit = pp.fit("y ~ x + (1 | state)", poll(60, states=6), family="lognormal", priors={"sd": 1})
    small = poll(3).with_columns(state=99, part=pl.lit("small"))
    table = pl.concat(
        [poll(40_000).with_columns(part=pl.lit("large")), small], how="vertical_relaxed"
    )
    found = fit.average(table, by="part")[1]
    with pytest.warns(pp.DataWarning, match="one new group"):
        alone = fit.average(small)
    for end in ("lower", "median", "upper"):
        assert found[end][0] == pytest.approx(alone[end][0], rel=0.25)
