"""Nonlinear means against brute-force grids, and against the linear model where they are one."""

import dense
import numpy as np
import polars as pl
import pytest
from helpers import assert_same, example
from scipy import stats

import partialpool as pp


class Bend:
    """y = a - softplus(t - k) with known noise, and each group's k on a grid. Given k, all is normal.

    The first three groups stop before they bend, so their k has a one-sided posterior.
    """

    sigma, correlation = 0.15, 0.5
    k = np.linspace(-2, 26, 2801)

    def __init__(self):
        rng = np.random.default_rng(0)
        g = np.repeat(np.arange(8), [4, 5, 6] + [14] * 5)
        t = np.concatenate([np.arange(n) for n in np.bincount(g)]).astype(float)
        y = rng.normal(0, 0.5, 8)[g] - np.logaddexp(0, t - rng.normal(9, 1.5, 8)[g])
        self.data = pl.DataFrame({"g": g, "t": t, "y": rng.normal(y, self.sigma)})
        left, self.n = (
            self.data["y"].to_numpy() + np.logaddexp(0, t - self.k[:, None]),
            np.bincount(g),
        )
        member = g[:, None] == np.arange(8)
        self.level = left @ member / self.n  # (k, groups): what the rows say of a
        within = stats.norm.logpdf(left, self.level[:, g], self.sigma) @ member
        self.within = within + np.log(2 * np.pi * self.sigma**2 / self.n) / 2
        self.names = [f"g/{j}/k.Intercept" for j in range(8)]

    def _densities(self, h):
        """(K, k, groups)"""
        mean, sd = (h[name][:, None, None] for name in ("k.Intercept", "sd(k.Intercept|g)"))
        z = (self.k[:, None] - mean) / sd
        variance = 0.25 * (1 - self.correlation**2) + self.sigma**2 / self.n
        squares = (self.level - 0.5 * self.correlation * z) ** 2 / variance + z**2
        density = np.exp(self.within - squares / 2) / (2 * np.pi * sd * np.sqrt(variance))
        return density * (self.k[1] - self.k[0]) + 1e-300

    def log_likelihood(self, h):
        return np.log(self._densities(h).sum(1)).sum(1)

    def conditionals(self, h):
        mass = self._densities(h).swapaxes(0, 1)
        mass /= mass.sum(0)
        mean = np.tensordot(self.k, mass, 1)
        variance = np.tensordot(self.k**2, mass, 1) - mean**2
        return np.array([mean, variance, np.nan * mean, *(mass.cumsum(0) - mass / 2)])

    def cdf(self, x, c):
        below, share = divmod(np.interp(x, self.k[:-1], range(len(self.k) - 1)), 1)
        return (1 - share) * c[3 + int(below)] + share * c[4 + int(below)]


@pytest.fixture(scope="module")
def bend():
    model = Bend()
    free = {"k.Intercept": "normal(9, 3)", "sd(k.Intercept|g)": "log_normal(0.4, 0.4)"}
    known = {"a.Intercept": 0.0, "sd(a.Intercept|g)": 0.5, "sigma": model.sigma}
    formula = "y ~ a - softplus(t - k); a + k ~ 1 + (1 | p | g)"
    fit = pp.fit(formula, model.data, priors=free | known | {"cor": model.correlation})
    box = {"k.Intercept": (4, 14), "sd(k.Intercept|g)": (-1.5, 2)}
    return fit, dense.Truth(model, free, box, sizes=[23, 23])


def test_a_one_sided_posterior(bend):
    dense.assert_close(*bend)


def test_its_draws(bend):
    fit, truth = bend
    _, sd, *quantiles, _ = truth.summaries()["g/2/k.Intercept"]
    found = np.quantile(fit.draws(20_000, seed=0)["g/2/k.Intercept"], dense.LEVELS)
    assert found == pytest.approx(quantiles, abs=0.1 * sd)


def test_a_linear_mean_gives_the_linear_fit():
    data = example("twelve_cells").with_columns(pl.col("cycle") / 100, pl.col("capacity") / 1000)
    shared = {"sd": "half_normal(0.1)", "sigma": "half_normal(0.1)"}
    a, b = "normal(1, 5)", "normal(0, 1)"
    line = pp.fit(
        "capacity ~ cycle + (cycle | cell)", data, priors=shared | {"Intercept": a, "cycle": b}
    )
    curve = pp.fit(
        "capacity ~ a + b * cycle; a + b ~ 1 + (1 | p | cell)",
        data,
        priors=shared | {"a.Intercept": a, "b.Intercept": b},
    )
    assert curve.log_evidence == pytest.approx(line.log_evidence, abs=0.06)
    assert_same(curve.groups(), line.groups(), within=0.06)
    new = {"cell": ["c01", "c07", "unseen"], "cycle": [0.0, 9.0, 5.0]}
    for target in ("mean", "observation"):
        assert_same(curve.predict(new, target=target), line.predict(new, target=target), within=0.1)


def test_a_start_that_leads_nowhere():
    with pytest.raises(pp.InputError, match=r"not finite|not a number|undefined"):
        pp.fit(
            "y ~ a * log(k - t); a + k ~ 1",
            Bend().data,
            priors={"a.Intercept": "normal(1, 1)", "k.Intercept": "normal(-50, 1)"},
        )


@pytest.mark.parametrize("unit", [1, 1e-9])
@pytest.mark.parametrize(
    "mean", ["top / (1 + (ed / dose)^h)", "top / (1 + exp(h * (log(ed) - log(dose))))"]
)
def test_a_mean_takes_its_limit_at_a_dose_of_zero(mean, unit):
    rng, dose = np.random.default_rng(0), np.tile([0, 1, 3, 10, 30, 100], 6)
    g = np.arange(36) // 6
    y = rng.normal(rng.normal(10, 1, 6)[g] * dose**1.5 / (10**1.5 + dose**1.5), 0.3)
    priors = {"top.Intercept": "normal(10, 5)", "h.Intercept": "log_normal(0, 0.5)"}
    priors["ed.Intercept"] = f"log_normal({np.log(10 * unit)}, 1)"

    def fit(mean):
        rows = {"g": g, "dose": dose * unit, "y": y}
        return pp.fit(f"y ~ {mean}; top ~ (1 | g); ed + h ~ 1", rows, priors=priors)

    assert_same(fit(mean).population(), fit("top * dose^h / (ed^h + dose^h)").population())
    with pytest.raises(pp.InputError, match="division by zero"):
        fit("top + h * ed / dose")
