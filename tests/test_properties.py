"""What must not change a fit: units, origins, order, threads, the kind of frame, a pickle."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import SUMMARY, assert_same, example

import partialpool as pp


def simulated(seed, groups=9):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), rng.integers(1, 9, groups))
    x, u, n = rng.normal(size=len(g)), rng.normal(size=groups)[g], rng.integers(5, 40, len(g))
    effect = rng.normal(size=groups)[g]
    columns = {"g": g, "x": x, "u": u, "n": n, "se": rng.uniform(0.5, 2, len(g))}
    columns["y"] = 1 + x + u + effect + rng.normal(size=len(g))
    return pl.DataFrame(columns | {"k": rng.binomial(n, 1 / (1 + np.exp(1 - effect / 2)))})


MODELS = [
    ("y | se(se) ~ u + (1 | g)", "normal"),
    ("y ~ x + u + (1 | g)", "normal"),
    ("y ~ x * u + (x | g)", "normal"),
    ("k | trials(n) ~ u + (1 | g)", "beta-binomial"),
    ("k | exposure(n) ~ u + (1 | g)", "gamma-poisson"),
    ("k | trials(n) ~ u + (1 | g)", "binomial"),
    ("k | exposure(n) ~ u + (1 | g)", "poisson"),
]
models = pytest.mark.parametrize(("formula", "family"), MODELS)


def rescaled(table, unit, origin=0.0):
    table = table.with_columns(pl.col(SUMMARY) * unit)
    return table.with_columns(pl.col("mean", "lower", "median", "upper") + origin)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("formula", [formula for formula, _ in MODELS[:2]])
def test_the_unit_and_origin_of_the_response(formula, seed):
    data = simulated(seed)
    moved = data.with_columns(y=pl.col("y") * 1e-6 + 5, se=pl.col("se") * 1e-6)
    assert_same(pp.fit(formula, moved).groups(), rescaled(pp.fit(formula, data).groups(), 1e-6, 5))


@models
def test_the_unit_and_origin_of_a_covariate(formula, family):
    data = simulated(3)
    moved = data.with_columns(u=1.7e9 + 86400 * pl.col("u"))
    fits = [pp.fit(formula, d, family=family) for d in (moved, data)]
    assert_same(*(fit.groups() for fit in fits))
    assert fits[0].accuracy.method != "nuts"


def test_the_unit_of_exposure():
    formula, family = MODELS[4]
    data = simulated(4)
    years = pp.fit(formula, data.with_columns(n=pl.col("n") / 8766), family=family)
    assert_same(years.groups(), rescaled(pp.fit(formula, data, family=family).groups(), 8766))


def test_successes_and_failures_are_symmetric():
    data = simulated(5)
    hits = pp.fit("k | trials(n) ~ u + (1 | g)", data, family="beta-binomial").groups()
    misses = pp.fit("cbind(n - k, k) ~ u + (1 | g)", data, family="beta-binomial").groups()
    mirrored = {"mean": "mean", "median": "median", "lower": "upper", "upper": "lower"}
    assert_same(misses.with_columns(**{a: 1 - pl.col(b) for a, b in mirrored.items()}), hits)


@models
def test_order_and_laziness(formula, family):
    data = simulated(6)
    fit = pp.fit(formula, data, family=family, priors={"coef": "normal(0, 5)"})
    shuffled = data.sample(fraction=1, shuffle=True, seed=0)
    for other in (shuffled, shuffled.lazy()):
        again = pp.fit(formula, other, family=family, priors={"coef": "normal(0, 5)"})
        assert_same(again.groups(), fit.groups())
        assert again.groups()["n"].equals(fit.groups()["n"])
        assert again.log_evidence == pytest.approx(fit.log_evidence, abs=0.005)


def test_threads_change_nothing(monkeypatch):
    data, tables = simulated(7, groups=20_000), []
    for threads in ("1", "2"):
        monkeypatch.setenv("PARTIALPOOL_THREADS", threads)
        tables.append(pp.fit(MODELS[2][0], data).groups())
    assert tables[0].equals(tables[1])


@models
def test_the_same_call_and_its_pickle_give_the_same_numbers(formula, family):
    fit, again = (pp.fit(formula, simulated(8), family=family) for _ in range(2))
    str(again)  # so that all that is cached is pickled too
    again = pickle.loads(pickle.dumps(again))
    assert again.groups(0.8).equals(fit.groups(0.8))
    assert again.draws(20, seed=0).equals(fit.draws(20, seed=0))


def test_a_fit_is_immutable():
    columns = {name: column.to_numpy().copy() for name, column in simulated(9).to_dict().items()}
    fit, twin = (pp.fit(MODELS[0][0], data) for data in (columns, simulated(9)))
    for column in columns.values():
        column[:] = 1
    table = fit.groups()
    table[0, "mean"] = 1e9
    fit.notes.append("changed")
    assert fit.groups().equals(twin.groups())
    assert fit.notes == twin.notes
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.accuracy = None


def test_pandas_in_gives_pandas_out():
    data = example("eight_schools")
    fit = pp.fit("effect | se(se) ~ (1 | school)", pd.DataFrame(data.to_dict(as_series=False)))
    assert all(
        isinstance(t, pd.DataFrame) for t in (fit.groups(), fit.population(), fit.draws(3, seed=0))
    )
    assert_same(
        pl.from_pandas(fit.groups()), pp.fit("effect | se(se) ~ (1 | school)", data).groups()
    )
