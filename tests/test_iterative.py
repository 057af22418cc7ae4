"""The iterative solver for crossed factors, against the exact ones where both run."""

import numpy as np
import pytest
from helpers import SUMMARY
from scipy.special import expit

import partialpool as pp
from partialpool.numerics import costs
from partialpool.numerics.krylov import conjugate_gradients, log_forms


def ratings(users=420, items=300, rows=7000, seed=0):
    """Items of uneven popularity, in six genres, on 250 days."""
    rng = np.random.default_rng(seed)
    popularity = 1 / np.arange(3, items + 3)
    user, item = (
        rng.integers(users, size=rows),
        rng.choice(items, rows, p=popularity / sum(popularity)),
    )
    day, x = rng.integers(250, size=rows), rng.normal(1, size=rows)
    eta = rng.normal(0, 0.5, users)[user] + rng.normal(0, 0.6, items)[item] + 0.3 * x
    eta += rng.normal(0, 0.2, users)[user] * x + rng.normal(0, 0.2, 6)[item % 6]
    eta += rng.normal(0, 0.3, 250)[day]
    y, k = rng.normal(eta), rng.binomial(3, expit(eta))
    factors = {"user": user, "item": item, "genre": item % 6, "day": day}
    return {"y": y, "k": k, "n": 0 * k + 3, "x": x, **factors}


def both(monkeypatch, formula, data, **options):
    exact = pp.fit(formula, data, **options)
    monkeypatch.setattr(costs, "ITERATED", 0)
    monkeypatch.setattr(costs, "MOST_DENSE", 0)
    iterated = pp.fit(formula, data, **options)
    assert iterated._result.engine.simulates and not exact._result.engine.simulates
    return exact, iterated


def distance(found, expected):
    a, b = found.select(SUMMARY).to_numpy(), expected.select(SUMMARY).to_numpy()
    assert (np.isfinite(a) == np.isfinite(b)).all()
    return np.nanmax(np.abs(a - b) / np.where(b[:, 1:2] > 0, b[:, 1:2], np.inf))


def test_the_steps_give_the_solution_and_the_log_determinant():
    rng = np.random.default_rng(0)
    axes, values = np.linalg.qr(rng.normal(size=(40, 40)))[0], rng.uniform(0.01, 1, 40)
    matrix = axes * values @ axes.T
    found, _, steps = conjugate_gradients(matrix.__matmul__, np.eye(40), 1e-16)
    assert found == pytest.approx(np.linalg.inv(matrix), abs=1e-5)
    assert log_forms(steps).sum() == pytest.approx(np.log(values).sum(), abs=1e-8)


@pytest.mark.parametrize(
    "formula, method",
    [
        ("y ~ x + (1 | user) + (1 | item)", "bayes"),
        ("y ~ x + (x | user) + (1 | item) + (1 | genre) + (1 | day)", "reml"),
        ("k | trials(n) ~ x + (1 | user) + (1 | item) + (1 | genre)", "bayes"),
        ("k | trials(n) ~ x + (x || user) + (1 | item)", "ml"),
    ],
)
def test_it_agrees_with_the_exact_solver_within_its_stated_error(monkeypatch, formula, method):
    data = ratings()
    exact, iterated = both(monkeypatch, formula, data, method=method)
    allowed = np.hypot(iterated.accuracy.error, exact.accuracy.error)
    assert 0.01 < iterated.accuracy.error < 0.05
    assert distance(iterated.groups(), exact.groups()) < allowed
    assert distance(iterated.population(), exact.population()) < allowed
    new = {name: np.append(values[:200], values[:200]) for name, values in data.items()}
    new["user"][200:] = np.arange(300, 500)  # pairs without a row, and new users
    assert distance(iterated.predict(new), exact.predict(new)) < allowed
    assert iterated.log_evidence is None


@pytest.mark.parametrize("response", ["y", "k | trials(n)"])
def test_its_draws_have_the_spread_of_its_tables(monkeypatch, response):
    monkeypatch.setattr(costs, "ITERATED", 0)
    fit = pp.fit(f"{response} ~ x + (1 | user) + (1 | item) + (1 | genre)", ratings(300, 250, 4000))
    assert fit._result.engine.simulates
    groups = fit.groups()
    draws = fit.draws(2000, seed=0).to_numpy()[:, -len(groups) :]
    assert np.abs((draws.mean(axis=0) - groups["mean"].to_numpy()) / groups["sd"]).max() < 0.11
    assert draws.std(axis=0) == pytest.approx(groups["sd"].to_numpy(), rel=0.09)


def test_factors_that_barely_cross_are_factored_exactly(monkeypatch):
    """Each worker has two neighbouring firms, so simulation would carry most of each variance."""
    rng, worker = np.random.default_rng(0), np.arange(3000) // 10
    firm = worker + np.arange(3000) % 2
    y = rng.normal(size=300)[worker] + rng.normal(size=301)[firm] + rng.normal(0, 0.3, 3000)
    monkeypatch.setattr(costs, "ITERATED", 0)
    fit = pp.fit("y ~ (1 | worker) + (1 | firm)", {"y": y, "worker": worker, "firm": firm})
    assert not fit._result.engine.simulates and fit.accuracy.met


def test_too_many_crossed_effects_are_refused(monkeypatch):
    monkeypatch.setattr(costs, "ITERATED", 0)
    monkeypatch.setattr(costs, "MOST_CROSSED", 500)
    with pytest.raises(pp.InputError, match="effects, past the limit of 500"):
        pp.fit("y ~ (1 | user) + (1 | item)", ratings())


@pytest.mark.parametrize("response", ["y", "k | trials(n)"])
def test_the_evidence_has_none_of_its_noise(monkeypatch, response):
    formula, data = f"{response} ~ (1 | user) + (1 | item)", ratings(300, 250, 4000)
    exact = pp.fit(formula, data, priors={"coef": "normal(0, 1)"})
    monkeypatch.setattr(costs, "ITERATED", 0)
    fit = pp.fit(formula, data, priors={"coef": "normal(0, 1)"})
    assert fit._result.engine.simulates
    assert fit.log_evidence == pytest.approx(exact.log_evidence, abs=0.02)


@pytest.mark.parametrize(("response", "family"), [("y", "normal"), ("k", "poisson")])
def test_nested_factors_are_solved_exactly_whichever_has_more_effects(
    response, family, monkeypatch
):
    monkeypatch.setattr(costs, "ITERATED", 100)
    rng, room = np.random.default_rng(0), np.arange(1300) // 10
    data = {"school": room * 70 // 130, "room": room, "x": rng.normal(size=1300)}
    data |= {"y": rng.normal(size=1300), "k": rng.poisson(3, 1300)}
    formula, known = f"{response} ~ x + (x | school) + (1 | room)", {"sd": 0.2, "cor": 0}
    fit = pp.fit(formula, data, family=family, priors=known)
    assert not fit._result.engine.simulates
    if family == "normal":
        monkeypatch.setattr(costs, "ITERATED", 1000)
        assert fit.groups().equals(pp.fit(formula, data, priors=known).groups())
