"""Seeds, the errors that a plug-in fit keeps, and shrinkage beside other factors."""

import numpy as np
import polars as pl
import pytest
from references import formula_of, planted

import partialpool as pp

NEW = {"g": [0, 1, 99], "x": [0.0, 1.0, 8.0]}
CALLS = {
    "draws": lambda fit, **seed: fit.draws(500, **seed)["Intercept"].to_numpy(),
    "predict": lambda fit, **seed: fit.predict(NEW, draws=500, **seed)["row 3"].to_numpy(),
    "observations": lambda fit, **seed: fit.predict(NEW, 0.9, "observation", draws=500, **seed)[
        "row 1"
    ].to_numpy(),
    "arviz": lambda fit, **seed: np.ravel(fit.to_arviz(500, **seed)["posterior"]["Intercept"]),
}


def fit_to(seed, **options):
    return pp.fit("y ~ x + (1 | g)", planted("normal", seed=seed), **options)


def unrelated(a, b):
    return abs(np.corrcoef(a, b)[0, 1]) < 5 / len(a) ** 0.5


@pytest.mark.parametrize("name", CALLS)
def test_draws_are_fresh_unless_seeded_and_never_shared_between_fits(name):
    draw, fit = CALLS[name], fit_to(0)
    assert not np.array_equal(draw(fit), draw(fit))
    assert np.array_equal(draw(fit, seed=3), draw(fit_to(0), seed=3))
    assert unrelated(draw(fit, seed=3), draw(fit_to(1), seed=3))
    assert unrelated(draw(fit, seed=3), draw(fit_to(0, priors={"sd": "half_normal(3)"}), seed=3))
    generator = np.random.default_rng(5)
    first, second = draw(fit, seed=generator), draw(fit, seed=generator)
    assert unrelated(first, second) and np.array_equal(
        first, draw(fit, seed=np.random.default_rng(5))
    )


def test_the_chains_of_two_fits_do_not_run_side_by_side():
    a, b = (
        pp.fit(
            "y ~ x + (1 | g)",
            planted("normal").with_columns(pl.col("y") + shift),
            method="nuts",
            tolerance=0.3,
        )
        for shift in (0, 1)
    )
    assert abs(np.corrcoef(CALLS["arviz"](a), CALLS["arviz"](b))[0, 1]) < 0.2


def test_simulated_data_are_fresh_unless_seeded():
    arguments = "y ~ (1 | g)", {"g": [0, 0, 1, 1]}, {"Intercept": 0, "sd": 1, "sigma": 1}
    assert not pp.simulate(*arguments).equals(pp.simulate(*arguments))
    assert pp.simulate(*arguments, seed=1).equals(pp.simulate(*arguments, seed=1))


@pytest.mark.parametrize("name", ["normal", "poisson", "binomial", "gamma"])
@pytest.mark.parametrize("sd", [0, 0.6])
def test_a_plug_in_prediction_keeps_the_coefficients_errors(name, sd):
    """With the SD known and much data, Wald's distribution is the posterior."""
    data, new = planted(name, 20, 30, sd), NEW | {"x": [0.0, 4.0, -6.0]}
    ml, bayes = (
        pp.fit(formula_of(name), data, family=name, method=method, priors={"sd": sd})
        for method in ("ml", "bayes")
    )
    expected = bayes.predict(new).select(pl.col("upper") - pl.col("lower")).to_series().to_numpy()
    found, drawn = ml.predict(new), ml.predict(new, draws=8000, seed=0).to_numpy()
    assert (found["upper"] - found["lower"]).to_numpy() == pytest.approx(expected, rel=0.05)
    assert np.ptp(np.quantile(drawn, [0.025, 0.975], axis=0), axis=0) == pytest.approx(
        expected, rel=0.08
    )


def gauges():
    """Unbalanced: each part is read on two to four gauges, one to three times."""
    rng = np.random.default_rng(0)
    cells = [(part, gauge) for part in range(7) for gauge in range(2 + part % 3)]
    part, gauge = np.repeat(cells, rng.integers(1, 4, len(cells)), axis=0).T
    return pl.DataFrame({"part": part, "gauge": gauge, "y": rng.normal(size=len(part)), "c": 0})


@pytest.mark.parametrize(
    "options", [{}, {"method": "nuts", "tolerance": 0.5}, {"family": "student-t"}], ids=str
)
def test_shrinkage_integrates_out_the_factors_within_a_group(options):
    priors = {
        "sd(Intercept|part)": 0.8,
        "sd(Intercept|gauge)": 0.5,
        "sd(Intercept|part:gauge)": 1.1,
        "sigma": 0.4,
    }
    priors |= {"df": 1e4} if "family" in options else {}
    data, expected = gauges(), []
    fit = pp.fit("y ~ (1 | part) + (1 | gauge) + (1 | part:gauge)", data, priors=priors, **options)
    for rows in data.partition_by("part"):
        gauge = rows["gauge"].to_numpy()
        covariance = 0.4**2 * np.eye(len(rows)) + 1.1**2 * np.equal.outer(gauge, gauge)
        expected.append(1 / (1 + 0.8**2 * np.linalg.inv(covariance).sum()))
    assert fit.groups().filter(factor="part")["shrinkage"].to_list() == pytest.approx(
        expected, abs=0.005
    )
