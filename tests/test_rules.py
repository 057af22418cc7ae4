"""The parts that make integration cheap, each against a closed form or a dense product."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from scipy import stats

import partialpool as pp
from partialpool.integrate.importance.base_points import lattice_base
from partialpool.integrate.importance.flow import Flow
from partialpool.numerics.columns import Columns


@pytest.mark.parametrize("d", [3, 8])
def test_weighted_lattice_points_integrate_a_density_far_better_than_random_ones(d):
    """Independent points would miss the mass by the weights' SD over the root of their number."""
    shifted = stats.multivariate_normal(np.full(d, 0.3))
    misses = []
    for seed in range(10):
        points, log_density = lattice_base(d, seed, 0, 0, 4096)
        weights = np.exp(shifted.logpdf(points.T) - log_density)
        misses.append((weights.mean() - 1) / stats.sem(weights))
    assert np.sqrt(np.mean(np.square(misses))) < 0.5


def test_a_lattice_grows_without_moving_its_earlier_points():
    whole, _ = lattice_base(5, 0, 0, 0, 1024)
    parts = [lattice_base(5, 0, 0, *span)[0] for span in [(0, 64), (64, 256), (256, 1024)]]
    np.testing.assert_array_equal(np.hstack(parts), whole)


def test_the_columns_of_a_large_factor_give_the_dense_products():
    rng = np.random.default_rng(0)
    level, group = rng.integers(40, size=400), rng.integers(7, size=400)
    # Level 0 is the base, so some rows have no column of their own.
    slopes = (level == np.arange(1, 40)[:, None]) * rng.normal(size=400)
    x = rng.permutation(np.vstack([np.ones(400), rng.normal(size=(2, 400)), slopes]))
    weights = rng.random((3, 400))
    columns = Columns.of(x)
    assert len(columns.levels) == 39
    np.testing.assert_allclose(columns.grams(weights), (x * weights[:, None]) @ x.T, atol=1e-12)
    by_group = (x * weights[0]) @ (group[:, None] == np.arange(7))
    np.testing.assert_allclose(columns.sums_by(group, weights[0], 7), by_group, atol=1e-12)


def test_a_balanced_design_is_interpolated_in_its_expected_mean_squares():
    """Those of the analysis of variance, with three samples in each cask and four casks in each batch."""
    rng = np.random.default_rng(0)
    cask = np.arange(20).repeat(3)
    y = rng.normal(size=60) + rng.normal(size=20)[cask] + rng.normal(size=5)[cask // 4]
    data = pl.DataFrame({"y": y, "cask": cask, "batch": cask // 4})
    engine = pp.fit("y ~ (1 | batch) + (1 | cask)", data)._result.posterior.engine
    points = rng.normal(size=(6, 3))
    names = [parameter.name for parameter in engine.reported]
    variances = dict(zip(names, engine.report(engine.space.values(points)) ** 2, strict=True))
    within = variances["sigma"]
    casks = within + 3 * variances["sd(Intercept|cask)"]
    batches = casks + 12 * variances["sd(Intercept|batch)"]
    expected = np.log([within, casks, batches])
    # Each coordinate is one of them, but for an origin and a unit.
    correlations = np.corrcoef(engine.space.smooth(points)[:3], expected)[:3, 3:]
    np.testing.assert_allclose(correlations.max(axis=0), 1, atol=1e-12)


def test_a_flow_with_reordered_axes_keeps_each_axis_and_its_own_density():
    rng = np.random.default_rng(0)
    means = np.array([-3.0, 0.0, 5.0])
    x = means[:, None] + rng.normal(size=(3, 4000))
    target = SimpleNamespace(order=np.array([2, 0, 1]), logarithmic=np.zeros(3, bool))
    flow = Flow.fit(x, np.full(4000, 1 / 4000), target)
    points, log_density = flow.forward(lattice_base(3, 0, 0, 0, 1024))
    np.testing.assert_allclose(np.median(points, axis=1), means, atol=0.1)
    np.testing.assert_allclose(flow.log_density(points), log_density, atol=1e-8)


def test_many_coefficients_beside_nested_slopes_are_those_of_generalised_least_squares():
    rng = np.random.default_rng(0)
    inner, level, x = rng.integers(30, size=500), np.arange(500) % 60, rng.normal(size=500)
    y = rng.normal(size=500)
    data = pl.DataFrame({"y": y, "x": x, "level": level, "inner": inner, "outer": inner // 6})
    priors = {"coef": "flat", "sd": 0.7, "cor": 0.4, "sigma": 1.0}
    formula = "y ~ 0 + factor(level) + (x | inner) + (1 | outer)"
    found = pp.fit(formula, data, priors=priors).population()[:60]
    of_inner = (inner[:, None] == inner) * (1 + 0.4 * np.add.outer(x, x) + np.outer(x, x))
    covariance = np.eye(500) + 0.7**2 * (of_inner + (inner[:, None] // 6 == inner // 6))
    design = np.eye(60)[level]
    weighted = np.linalg.solve(covariance, design).T
    posterior = np.linalg.inv(weighted @ design)
    np.testing.assert_allclose(found["mean"], posterior @ weighted @ y, atol=1e-8)
    np.testing.assert_allclose(found["sd"], np.sqrt(posterior.diagonal()), rtol=1e-8)
