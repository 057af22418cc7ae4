"""Joint draws of a path between, at and beyond its fitted times, against a dense normal."""

import pickle

import numpy as np
import pytest

import partialpool as pp
from partialpool.data.reduced import Linear
from partialpool.terms.by_rows import ByRows

FITTED = np.array([0, 1, 2, 7, 8, 9] * 2), np.repeat([0, 1], 6)
# Out of order, with a repeat, several points in one gap, a fitted time and a new group.
ASKED = np.array([5, 12, 3, 2, 6, 4, 10, 5, 4, 11, 3, 1]), np.array([0] * 8 + [1, 1, 9, 9])
DRAWS = 20_000


@pytest.mark.parametrize("rho", [0.8, -0.8, None])
def test_draws_have_the_dense_mean_and_covariance(rho):
    t, g = (np.append(*both) for both in zip(FITTED, ASKED, strict=True))
    within = rho ** np.abs(np.subtract.outer(t, t)) if rho else np.minimum.outer(t, t)
    prior = 1.5**2 * within * np.equal.outer(g, g) + 1
    y = np.random.default_rng(0).normal(size=12)
    gain = np.linalg.solve(prior[:12, :12] + 0.25 * np.eye(12), prior[:12, 12:]).T
    covariance = prior[12:, 12:] - gain @ prior[:12, 12:]

    priors = {"Intercept": "normal(0, 1)", "sd": 1.5, "sigma": 0.5} | ({"rho": rho} if rho else {})
    formula = f"y ~ {'ar1' if rho else 'rw'}(t | g)"
    fit = pp.fit(formula, {"t": FITTED[0], "g": FITTED[1], "y": y}, priors=priors)
    drawn = fit.predict({"t": ASKED[0], "g": ASKED[1]}, draws=DRAWS, seed=0).to_numpy()
    sds = np.sqrt(np.diag(covariance))
    assert np.abs((drawn.mean(axis=0) - gain @ y) / sds).max() < 4.5 / DRAWS**0.5
    errors = (np.cov(drawn.T) - covariance) / np.outer(sds, sds)
    assert np.abs(errors).max() < 4.5 * (2 / DRAWS) ** 0.5


def test_a_layout_goes_with_its_rows_and_is_not_copied():
    kept = ByRows()
    for number in range(20):  # new rows often take the address of the last
        rows = Linear(np.zeros((1, 1)), (), ())
        assert kept.get([rows], lambda number=number: number) == number
        assert kept.get([rows], lambda: None) == number
        assert pickle.loads(pickle.dumps(kept)).get([rows], lambda: None) is None
        del rows
