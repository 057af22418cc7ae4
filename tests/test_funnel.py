"""What samplers miss, and whether we notice."""

import warnings

import numba
import numpy as np
import polars as pl
import pytest
from helpers import EXAMPLES, by, example, noted

import partialpool as pp
from partialpool.cli.main import main
from partialpool.mcmc import chains

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

SCHOOLS = example("eight_schools")
FORMULA, PRIORS = "effect | se(se) ~ (1 | school)", {"coef": "normal(0, 5)", "sd": "half_cauchy(5)"}
NAMES = {"mu": "Intercept", "tau": "sd(Intercept|school)", "theta": "Intercept|school"}
Y, PRECISION = SCHOOLS["effect"].to_numpy(), SCHOOLS["se"].to_numpy() ** -2.0


@pytest.fixture(scope="module")
def exact():
    return pp.fit(FORMULA, SCHOOLS, priors=PRIORS)


@numba.njit(error_model="numpy")
def eight_schools(v, centered):
    """As a user would write it, sharing nothing with the product."""
    mu, tau = v[0], np.exp(v[1])
    theta = v[2:].copy() if centered else mu + tau * v[2:]
    eta, pull = (theta - mu) / tau, (Y - theta) * PRECISION
    value = v[1] - mu**2 / 50 - np.log1p(tau * tau / 25) - (eta**2 + pull * (Y - theta)).sum() / 2
    gradient = np.empty(10)
    gradient[0] = -mu / 25 + (eta.sum() / tau if centered else pull.sum())
    gradient[1] = (25 - tau * tau) / (25 + tau * tau)
    gradient[1] += (eta**2).sum() - 8 if centered else tau * (pull * eta).sum()
    gradient[2:] = pull - eta / tau if centered else tau * pull - eta
    return value - 8 * v[1] * centered, gradient


def someones_draws(centered, seed):
    def expand(v):
        mu, tau = np.array(v[0]), np.array(np.exp(v[1]))
        return {"mu": mu, "tau": tau, "theta": v[2:].copy() if centered else mu + tau * v[2:]}

    shapes, types = [(), (), (8,)], [np.dtype("float64")] * 3
    model = from_pyfunc(
        10,
        lambda: lambda v: eight_schools(v, centered),
        lambda *_: expand,
        types,
        shapes,
        list(NAMES),
    )
    return nutpie.sample(model, chains=4, draws=1000, seed=seed, cores=1, progress_bar=False)


@pytest.mark.parametrize("centered", [True, False])
def test_the_audit_catches_centered_runs_and_passes_good_ones(exact, centered):
    flagged = sum(
        bool(exact.audit(someones_draws(centered, s), NAMES).flagged) for s in range(1, 21)
    )
    assert flagged >= 18 if centered else flagged <= 2


def test_the_audit_of_arrays_names_what_differs(exact):
    draws = exact.draws(4000, seed=1)
    assert exact.audit(draws).flagged == []
    shifted = {"mu": draws["Intercept"].to_numpy() + 0.7, "tau": draws[NAMES["tau"]].to_numpy()}
    found = exact.audit(shifted, {"mu": "Intercept", "tau": NAMES["tau"]})
    assert found.flagged == ["Intercept"]
    assert noted(found, "Intercept differs")
    with pytest.raises(pp.InputError, match="names="):
        exact.audit(shifted)


def test_arviz_data_carry_labels(exact):
    data = exact.to_arviz(seed=0)
    means = arviz.summary(data, round_to="none")["mean"]
    for school, row in by(exact.groups(), "group").items():
        assert means[f"Intercept|school[{school}]"] == pytest.approx(
            row["mean"], abs=row["sd"] / 15
        )
    backwards = data.isel(school=slice(None, None, -1))
    assert exact.audit(backwards).flagged == []


def test_diagnostics_are_those_of_arviz():
    noise = np.random.default_rng(0).normal(size=(4, 1000))
    draws = np.array([np.convolve(chain, 0.8 ** np.arange(30), "same") for chain in noise])
    draws[0] += 0.3
    assert chains.bulk_ess(draws) == pytest.approx(arviz.ess(draws), rel=0.05)
    assert chains.rhat(draws) == pytest.approx(arviz.rhat(draws), abs=0.001)


def test_the_textbook_funnel():
    runs = [pp.funnel(sampler="metropolis", neck=np.exp(-2), seed=seed).table for seed in range(20)]
    medians = by(pl.concat(runs).group_by("parameterization").median(), "parameterization")
    assert medians["centered"]["exact_share"] == pytest.approx(0.091, abs=0.0005)
    assert medians["centered"]["neck_share"] < 0.02
    assert 0.07 < medians["noncentered"]["neck_share"] < 0.11
    assert medians["noncentered"]["acceptance"] == pytest.approx(0.49, abs=0.02)


def test_advice_follows_the_amount_of_data():
    se = [0.05] * 6 + [10] * 6
    data = {
        "y": np.random.default_rng(0).normal(0, np.hypot(1, se)),
        "se": se,
        "g": list("abcdefghijkl"),
    }
    found = pp.funnel("y | se(se) ~ (1 | g)", data, draws=400, priors=PRIORS)
    assert noted(found, "much data, 'a', 'b', 'c', 'd', 'e', 'f';")


def test_the_command(capsys):
    main(["funnel", str(EXAMPLES / "eight_schools.csv"), FORMULA, "--prior", "sd=half_cauchy(5)"])
    out = capsys.readouterr().out
    assert "The centered form is wrong" in out
    assert "Use the non-centered form for every group" in out


def test_a_bad_run_is_loud(monkeypatch):
    monkeypatch.setattr("partialpool.inference.nuts.MAX_DRAWS", 4000)
    with pytest.warns(pp.AccuracyWarning) as caught:
        fit = pp.fit(
            FORMULA,
            SCHOOLS,
            priors=PRIORS,
            method="nuts",
            parameterization="centered",
            tolerance=0.05,
        )
    assert any("DIVERGENCES" in str(warning.message) for warning in caught)
    assert noted(fit, "NOT ACCURATE")
    assert fit.to_arviz(seed=0)["sample_stats"]["diverging"].sum() == fit.accuracy.divergences
