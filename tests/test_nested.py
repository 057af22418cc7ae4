"""The exact rule for nested intercepts, against plain sums over a dense grid of both effects."""

import numpy as np
import polars as pl
import pytest
from scipy import special, stats

import partialpool as pp
from partialpool.numerics.masses import places_of_scores, random_places
from partialpool.numerics.skewed import SCORES

OUTER, INNER = "sd(Intercept|village)", "sd(Intercept|family)"
TERMS = "x + (1 | village) + (1 | family)"
Z = np.linspace(-7, 7, 281)
MASSES = stats.norm.pdf(Z) * (Z[1] - Z[0])
FINE = {"tolerance": 0.01}  # which only the exact rule can meet
FAMILIES = {
    "logit": (lambda y, eta: stats.bernoulli.pmf(y, special.expit(eta)), special.expit),
    "probit": (lambda y, eta: stats.bernoulli.pmf(y, special.ndtr(eta)), special.ndtr),
    "log": (lambda y, eta: stats.poisson.pmf(y, np.exp(eta)), np.exp),
}


def survey(villages, families, outer_sd, inner_sd, link="logit"):
    rng = np.random.default_rng(0)
    homes = np.arange(villages).repeat(families)
    family = np.arange(len(homes)).repeat(rng.integers(1, 4, len(homes)))
    x = rng.normal(size=len(family))
    totals = rng.normal(0, outer_sd, villages)[homes] + rng.normal(0, inner_sd, len(homes))
    mean = FAMILIES[link][1](-0.5 + 0.7 * x + totals[family])
    y = rng.poisson(mean) if link == "log" else rng.binomial(1, mean)
    return pl.DataFrame({"y": y, "x": x, "village": homes[family], "family": family})


class Dense:
    """With the coefficients of `survey`. Arrays are (village's effect, family's effect)."""

    def __init__(self, rows, outer_sd, inner_sd, link="logit"):
        density, self.inverse = FAMILIES[link]
        self.v, self.u = np.meshgrid(outer_sd * Z, inner_sd * Z, indexing="ij")
        self.homes = dict(rows.select("family", "village").rows())
        self.of_family = dict.fromkeys(self.homes, 1.0)
        for y, x, _, family in rows.rows():
            self.of_family[family] *= density(y, -0.5 + 0.7 * x + self.v + self.u)
        self.of_village = dict.fromkeys(self.homes.values(), MASSES)
        for family, home in self.homes.items():
            self.of_village[home] = self.of_village[home] * (self.of_family[family] @ MASSES)
        self.log_evidence = sum(np.log(masses.sum()) for masses in self.of_village.values())

    def cavity(self, family):
        return self.of_village[self.homes[family]] / (self.of_family[family] @ MASSES + 1e-300)

    def masses(self, family):
        joint = self.cavity(family)[:, None] * self.of_family[family] * MASSES
        return joint / joint.sum()


def fitted(rows, outer_sd, inner_sd, link="logit", terms=TERMS, **options):
    priors = {"Intercept": -0.5, "x": 0.7, OUTER: outer_sd, INNER: inner_sd}
    family = {"family": "poisson"} if link == "log" else {"family": "bernoulli", "link": link}
    fit = pp.fit(f"y ~ {terms}", rows, priors=priors, **family, **FINE, **options)
    assert fit.accuracy.route[0].reason == "the intercepts are nested"
    return fit


def mean_and_sd(values, masses):
    mean = (values * masses).sum()
    return mean, np.sqrt(((values - mean) ** 2 * masses).sum())


@pytest.mark.parametrize(
    ("outer_sd", "inner_sd", "link", "terms"),
    [
        (1, 3, "logit", TERMS),
        (2, 6, "logit", "x + (1 | family) + (1 | village)"),
        (1.5, 0.4, "logit", TERMS),
        (0.05, 2, "logit", TERMS),
        (0.7, 1.5, "probit", TERMS),
        (0.5, 0.8, "log", TERMS),
    ],
)
def test_known_sds_give_the_dense_evidence_and_predictions(outer_sd, inner_sd, link, terms):
    rows = survey(3, 4, outer_sd, inner_sd, link)
    dense = Dense(rows, outer_sd, inner_sd, link)
    fit = fitted(rows, outer_sd, inner_sd, link, terms)
    assert fit.log_evidence == pytest.approx(dense.log_evidence, abs=1e-4)

    families = rows.unique("family", maintain_order=True).with_columns(x=0.0)
    table = fit.predict(families.drop("y"))
    values = dense.inverse(-0.5 + dense.v + dense.u)
    for family, found in zip(families["family"], table.iter_rows(named=True), strict=True):
        masses = dense.masses(family)
        mean, sd = mean_and_sd(values, masses)
        assert [found["mean"], found["sd"]] == pytest.approx([mean, sd], abs=0.01 * sd)
        below = [masses[values < found[end]].sum() for end in ("lower", "upper")]
        assert below == pytest.approx([0.025, 0.975], abs=0.003)


def test_a_new_family_has_its_villages_posterior_and_its_own_prior():
    rows = survey(3, 4, 1, 3)
    dense = Dense(rows, 1, 3)
    new = {"x": [0.0], "village": [1], "family": [99]}
    found = fitted(rows, 1, 3).predict(new).row(0, named=True)
    masses = np.outer(dense.of_village[1], MASSES) / dense.of_village[1].sum()
    expected = mean_and_sd(special.expit(-0.5 + dense.v + dense.u), masses)
    assert [found["mean"], found["sd"]] == pytest.approx(expected, abs=0.003)


def test_draws_of_two_families_depend_on_each_other_through_their_village():
    rows = survey(3, 4, 3, 2)
    dense = Dense(rows, 3, 2)
    count = 20_000
    pair = {"x": [0.0, 0.0], "village": [0, 0], "family": [0, 1]}
    draws = special.logit(np.asarray(fitted(rows, 3, 2).predict(pair, draws=count, seed=1)))
    totals = -0.5 + dense.v + dense.u
    masses = [dense.masses(family) for family in (0, 1)]
    means, sds = np.array([mean_and_sd(totals, each) for each in masses]).T
    given_village = [(totals * each).sum(axis=1) / each.sum(axis=1) for each in masses]
    covariance = masses[0].sum(axis=1) @ np.prod(given_village, axis=0) - means.prod()
    noise = 4 / count**0.5
    np.testing.assert_allclose(draws.mean(axis=0) / sds, means / sds, atol=noise)
    np.testing.assert_allclose(draws.std(axis=0), sds, rtol=noise)
    assert np.corrcoef(draws.T)[0, 1] == pytest.approx(covariance / sds.prod(), abs=noise)


def test_a_free_sd_has_the_dense_posterior():
    rows = survey(4, 4, 1, 3)
    sds = np.exp(np.linspace(-1, 3, 41))
    logs = [Dense(rows, 1, sd).log_evidence for sd in sds] + stats.norm.logpdf(np.log(sds), 1, 0.4)
    mean, sd = mean_and_sd(sds, special.softmax(logs))
    table = fitted(rows, 1, "log_normal(1, 0.4)").population()
    found = table.filter(pl.col("parameter") == INNER).select("mean", "sd").row(0)
    assert found == pytest.approx((mean, sd), abs=0.01 * sd)


@pytest.mark.parametrize(
    ("outer_sd", "inner_sd", "engine"), [(1, 4, "engine by group"), (1, 0.3, "latent engine")]
)
def test_a_household_survey_takes_the_engine_that_suits_its_sd(outer_sd, inner_sd, engine):
    fit = pp.fit(f"y ~ {TERMS}", survey(30, 10, outer_sd, inner_sd), family="bernoulli")
    assert fit.accuracy.route[0].name == engine
    assert fit.accuracy.met and not fit.accuracy.draws


def test_masses_at_few_points_give_a_skewed_distributions_quantiles_and_variance():
    """The step is about a fifth of an SD, as the rules have it for quantiles."""
    truth = stats.gumbel_r(12, 3.5)
    masses = truth.pdf(np.arange(90.0))[None]
    expected = truth.ppf(special.ndtr(SCORES))
    np.testing.assert_allclose(places_of_scores(masses)[0], expected, atol=0.01 * truth.std())
    narrow = stats.norm.pdf(np.arange(20.0), 9.3, 1.2)
    level = np.ones((100_000, 1, 20))
    draws = random_places(narrow[None], level, np.zeros(1, int), np.random.default_rng(0))
    assert draws.std() == pytest.approx(1.2, rel=4 / (2 * len(draws)) ** 0.5)
