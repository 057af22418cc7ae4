"""Which engines a fit tries, when it stops, and what it records of that."""

import warnings

import numpy as np
import pytest
from helpers import example

import partialpool as pp
from partialpool.engines.latent.engine import Latent

SCHOOLS = "effect | se(se) ~ (1 | school)"
ONE, CROSSED = "k ~ x + (1 | a)", "k ~ x + (1 | a) + (1 | b)"


def counts():
    rng, (a, b) = np.random.default_rng(0), np.indices((12, 10)).reshape(2, -1)
    x = rng.normal(size=120)
    eta = 1 + 0.3 * x + rng.normal(0, 0.5, 12)[a] + rng.normal(0, 0.3, 10)[b]
    return {"a": a, "b": b, "x": x, "k": rng.poisson(np.exp(eta))}


def steps(fit):
    assert all(step.reason for step in fit.accuracy.route)
    return [step.name for step in fit.accuracy.route]


@pytest.fixture
def fit_with_error(monkeypatch):
    """Fits as if the latent engine's approximation had this error."""
    tune = Latent.tune

    def fit(formula, error, **options):
        monkeypatch.setattr(Latent, "tune", lambda *given: tune(*given)._replace(error=error))
        return pp.fit(formula, counts(), family="poisson", **options)

    return fit


def test_an_easy_fit_takes_one_engine_and_reaches_the_finest_aim():
    fit = pp.fit(SCHOOLS, example("eight_schools"))
    assert steps(fit) == ["gaussian engine", "quadrature"]
    assert fit.accuracy.error <= fit.accuracy.tolerance == 0.01


def test_an_error_within_the_limit_neither_warns_nor_samples(fit_with_error):
    with warnings.catch_warnings(action="error"):
        fit = fit_with_error(CROSSED, 0.08)
    assert "NUTS" not in steps(fit)
    assert 0.08 <= fit.accuracy.error <= fit.accuracy.tolerance == 0.15


@pytest.mark.parametrize("error", [0.08, np.nan])
def test_a_quick_exact_engine_follows_a_miss(fit_with_error, error):
    fit = fit_with_error(ONE, error)
    assert steps(fit)[:2] == ["latent engine", "engine by group"]
    assert fit.accuracy.error <= 0.05


@pytest.mark.parametrize(("error", "options"), [(0.2, {}), (0.12, {"tolerance": 0.1})])
def test_past_the_limit_nuts_takes_over_and_shows_its_progress(
    fit_with_error, monkeypatch, error, options
):
    shown = []
    monkeypatch.setattr("partialpool.mcmc.samplers.advance", lambda *counts: shown.append(counts))
    monkeypatch.setattr("partialpool.mcmc.samplers._BETWEEN_UPDATES", 0.005)
    fit = fit_with_error(CROSSED, error, **options)
    assert steps(fit)[0] == "latent engine" and steps(fit)[-1] == "NUTS"
    assert fit.accuracy.met
    assert len({done for done, total in shown if 0 < done < total}) > 1
