"""The families and answers of test_questions.py, and each answer as worked out by hand from `draws()`.

A family joins through `FAMILIES` and its entry in references.py. An answer joins with `@answer`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import polars as pl
from references import INVERSE, REFERENCES, distribution, likelihood_of, truth_of

import partialpool as pp
from partialpool.likelihoods import CONJUGATE, FAMILIES

META = "meta-analysis"  # normal rows with known errors
CASES = [*FAMILIES, META]
GROUPS, ROWS, DRAWS = 8, 10, 12_000
ENDS = ["lower", "median", "upper"]
NEW = pl.DataFrame({"g": [0, 0, 5], "x": [-1.0, 1.5, 0.0], "arm": ["a", "a", "b"], "n": [3, 7, 5]})


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def family(self):
        return "normal" if self.name == META else self.name

    @property
    def sibling(self):
        """The family that has its rows' distribution."""
        return CONJUGATE.get(self.family, self.family)

    @property
    def likelihood(self):
        return likelihood_of(self.sibling)

    @property
    def conjugate(self):
        return self.name in CONJUGATE

    @property
    def size_term(self):
        sized = self.likelihood.counts or self.name == META
        return self.likelihood.size_terms[0] if sized and self.likelihood.size_terms else None

    @property
    def has_unit(self):
        """Whether y may be in any unit."""
        return not self.likelihood.counts and self.likelihood.link.name in ("identity", "log")

    def formula(self, *terms):
        size = {"se": "se(error)", None: None}.get(self.size_term, f"{self.size_term}(n)")
        terms = " + ".join(filter(None, [size, *terms]))
        return f"y {'|' * bool(terms)} {terms} ~ {'x + ' * (not self.conjugate)}arm + (1 | g)"

    def rows(self, groups=GROUPS, rows=ROWS, shift=lambda data: 0, own=None):
        """`shift` adds to each row's eta, and `own` gives the family's parameters in each row."""
        rng, g = np.random.default_rng(0), np.repeat(np.arange(groups), rows)
        data = pl.DataFrame(
            {
                "g": g,
                "x": rng.uniform(-2, 2, len(g)).round(2),
                "arm": np.array(["a", "b"])[(g // 4 if self.conjugate else np.arange(len(g))) % 2],
                "n": rng.integers(2, 12, len(g))
                if self.likelihood.counts and self.size_term
                else 1,
                "error": 0.7,
                "repeats": rng.integers(1, 3, len(g)),
            }
        )
        eta = truth_of(self.sibling).get("Intercept", 0) + rng.normal(0, 0.5, groups)[g]
        eta += (
            0.4 * data["x"].to_numpy() * (not self.conjugate)
            + 0.3 * (data["arm"] == "b").to_numpy()
        )
        reference = distribution(
            self.sibling, data["n"].to_numpy(), eta + shift(data), own and own(data)
        )
        return data.with_columns(y=reference.ppf(rng.random(len(g))) + self.likelihood.ordered)


@dataclass(frozen=True)
class Written:
    """One way to write a case's data down."""

    relabelled: bool = False  # with the groups' labels in the opposite order, and the rows shuffled
    x_unit: float = 1.0
    y_unit: float = 1.0
    weighted: bool = False  # with a weight in the place of repeated rows

    def label(self, group):
        return f"site {90 - group}" if self.relabelled else str(group)

    def columns(self, rows):
        labels = pl.Series([self.label(group) for group in rows["g"]])
        rows = rows.with_columns(pl.col("x") * self.x_unit, g=labels)
        return rows.with_columns(
            pl.selectors.by_name("y", "error", require_all=False) * self.y_unit
        )

    def table(self, case):
        rows = case.rows()
        rows = rows if self.weighted else rows[np.repeat(np.arange(len(rows)), rows["repeats"])]
        return self.columns(rows.sample(fraction=1, shuffle=self.relabelled, seed=0))

    def in_order(self, table, column="group"):
        """The rows of the known groups, by their numbers."""
        return pl.concat([table.filter(pl.col(column) == self.label(j)) for j in range(GROUPS)])


PLAIN = Written()


@cache
def fitted(case, written):
    formula = case.formula(*["weights(repeats)"] * written.weighted)
    return pp.fit(formula, written.table(case), family=case.family)


@dataclass(frozen=True)
class ByHand:
    """The model's definition, in SciPy's distributions, at each of a fit's draws."""

    case: Case

    @cached_property
    def draws(self):
        return fitted(self.case, PLAIN).draws(DRAWS, seed=0)

    @cached_property
    def rows(self):
        return PLAIN.table(self.case).with_columns(pl.col("g").cast(int))

    def parameter(self, name):
        return self.draws.get_column(name, default=pl.zeros(DRAWS, eager=True)).to_numpy()[:, None]

    def reference(self, size, eta):
        own = tuple(self.parameter(p.name) for p in self.case.likelihood.own)
        return distribution(self.case.sibling, size, eta, (0.7,) if self.case.name == META else own)

    def mean(self, size, eta):
        return self.reference(size, eta).mean() / size

    @cached_property
    def groups(self):
        return self.draws.select("^g/.*$").to_numpy()

    @cached_property
    def levels(self):
        """Each group's eta at x = 0 in the first arm, from its mean there."""
        if self.case.likelihood.link.name == "identity":
            return self.groups
        size = self.rows["n"].mean() if self.case.likelihood.size_matters else 1
        eta, step = np.zeros(self.groups.shape), 16.0
        while (step := step / 2) > 1e-3:
            eta += np.where(self.mean(size, eta) < self.groups, step, -step)
        return eta

    def slopes(self, rows):
        in_b = (rows["arm"] == "b").to_numpy()
        return self.parameter("x") * rows["x"].to_numpy() + self.parameter("arm[b]") * in_b

    def eta(self, rows):
        return self.levels[:, rows["g"]] + (0 if self.case.conjugate else self.slopes(rows))

    def means(self, rows):
        sized = self.case.likelihood.counts and self.case.size_term
        return self.mean(rows["n"].to_numpy() if sized else 1, self.eta(rows))

    def average(self, rows):
        return np.average(self.means(rows), axis=1, weights=rows["n"], keepdims=True)

    @cached_property
    def threshold(self):
        """A value that the groups' curves reach near the data."""
        return float(np.median(self.groups))


@cache
def by_hand(case):
    return ByHand(case)


@dataclass(frozen=True)
class Answer:
    """`ask` gives the numbers (rows, columns) from a fit, and `hand` the same from a `ByHand`."""

    method: str
    ask: Callable
    hand: Callable | None
    unit: Callable  # what the numbers are multiplied by, as the data are written
    applies: Callable
    slack: float | None  # the error allowed; without it, a quarter of each row's posterior SD


ANSWERS = {}


def answer(
    method, hand, unit=lambda written: written.y_unit, applies=lambda case: True, slack=None
):
    def register(ask):
        ANSWERS[ask.__name__] = Answer(method, ask, hand, unit, applies, slack)

    return register


def ends(table):
    return table.select(ENDS).to_numpy()


def quantiles(values):
    return np.quantile(values, [0.025, 0.5, 0.975], axis=0).T


def no_unit(written):
    return 1.0


def has_curves(case):
    return not case.conjugate


@answer("groups", lambda hand: quantiles(hand.groups))
def groups(fit, case, written):
    return ends(written.in_order(fit.groups()))


@answer("predict", lambda hand: quantiles(hand.means(NEW)))
def means_of_new_rows(fit, case, written):
    return ends(fit.predict(written.columns(NEW)))


def observations(hand):
    reference = hand.reference(NEW["n"].to_numpy(), hand.eta(NEW))
    drawn = reference.ppf(np.random.default_rng(0).random((DRAWS, len(NEW))))
    return np.quantile(drawn, [0.2, 0.5, 0.8], axis=0).T


@answer("predict", observations, applies=lambda case: not case.likelihood.counts)
def new_observations(fit, case, written):
    rows = written.columns(NEW.with_columns(error=0.7))
    return ends(fit.predict(rows, 0.6, "observation"))


@answer("average", lambda hand: quantiles(hand.average(hand.rows)))
def average_of_the_fitted_rows(fit, case, written):
    return ends(fit.average())


@answer("average", lambda hand: quantiles(hand.average(hand.rows)))
def average_of_the_same_rows_given(fit, case, written):
    return ends(fit.average(written.table(case)))


def by_group(hand):
    parts = hand.rows.sort("g").partition_by("g")
    return quantiles(np.hstack([hand.average(part) for part in parts]))


@answer("average", by_group)
def average_of_each_group(fit, case, written):
    return ends(written.in_order(fit.average(by="g"), "g"))


def weighted(hand):
    return quantiles(np.average(hand.means(NEW), axis=1, weights=[5, 1, 2], keepdims=True))


@answer("average", weighted)
def average_by_a_census(fit, case, written):
    census = written.columns(NEW).with_columns(people=pl.Series([500, 100, 200]))
    return ends(fit.average(census, weights="people"))


def lift(hand):
    if hand.case.conjugate:  # that of the population's mean
        inverse, base = INVERSE[hand.case.likelihood.link.name], hand.parameter("Intercept")
        return quantiles(inverse(base + hand.parameter("arm[b]")) / inverse(base))
    a, b = (hand.average(hand.rows.with_columns(arm=pl.lit(arm))) for arm in "ab")
    return quantiles(b / a)


@answer("effect", lift, no_unit)
def ratio_of_two_arms(fit, case, written):
    return ends(fit.effect("arm", kind="ratio"))


def difference(hand):
    a, b = (hand.average(hand.rows.with_columns(arm=pl.lit(arm))) for arm in "ab")
    return quantiles(b - a)


@answer("effect", difference, applies=has_curves)
def difference_over_given_rows(fit, case, written):
    return ends(fit.effect("arm", rows=written.table(case)))


def over_all_groups(hand, size, eta):
    """By a Gauss-Hermite rule. In a conjugate family, eta gives the population's mean itself."""
    scores, weights = np.polynomial.hermite_e.hermegauss(9)
    sd = hand.parameter("sd(Intercept|g)")
    means = [hand.mean(size, eta + sd * score) for score in scores]
    return np.average(means, axis=0, weights=weights)


def marginal_means(hand):
    sizes = hand.rows.group_by("n").agg(weight=pl.sum("n"))
    if not hand.case.likelihood.size_matters:
        sizes = pl.DataFrame({"n": [1], "weight": [1]})
    eta = hand.parameter("Intercept") + 1.5 * hand.parameter("x")
    by_arm = (
        over_all_groups(hand, sizes["n"].to_numpy(), eta + in_b * hand.parameter("arm[b]"))
        for in_b in (0, 1)
    )
    # With eight groups, a rate's average has so long a tail that draws can't place its 97.5% point.
    return np.quantile([np.average(m, 1, sizes["weight"]) for m in by_arm], [0.2, 0.5, 0.8], 1).T


@answer("means", marginal_means)
def means_of_the_arms(fit, case, written):
    return ends(
        fit.means("arm", at={} if case.conjugate else {"x": 1.5 * written.x_unit}, level=0.6)
    )


def typical(hand):
    size = NEW["n"].to_numpy() if hand.case.likelihood.size_matters else 1
    return quantiles(hand.mean(size, hand.parameter("Intercept") + hand.slopes(NEW)))


@answer("predict", typical)
def means_in_a_typical_group(fit, case, written):
    return ends(fit.predict(written.columns(NEW).drop("g"), groups="typical"))


@answer(
    "hypothesis", lambda hand: (hand.parameter("arm[b]") > 0).mean(0)[None], no_unit, slack=0.03
)
def hypothesis(fit, case, written):
    return fit.hypothesis("arm[b] > 0").select("probability").to_numpy()


def further_out_than_zero(hand):
    arm = hand.parameter("arm[b]")
    return (np.abs(arm - arm.mean()) > np.abs(arm.mean())).mean(0)[None]


@answer("terms", further_out_than_zero, no_unit, slack=0.05)
def term_of_the_arms(fit, case, written):
    return fit.terms().filter(term="arm").select("p_value").to_numpy()


@answer("variance", None, no_unit)
def shares_of_variance(fit, case, written):
    return ends(fit.variance())


@answer("contrast", lambda hand: quantiles(hand.groups[:, :1] - hand.groups[:, 1:2]))
def contrast(fit, case, written):
    return ends(fit.contrast(written.label(0), written.label(1)))


@answer(
    "probability", lambda hand: (hand.groups > hand.threshold).mean(0)[:, None], no_unit, slack=0.05
)
def probability(fit, case, written):
    chances = fit.probability(above=by_hand(case).threshold * written.y_unit)
    return written.in_order(chances).select("probability").to_numpy()


def expected_ranks(hand):
    return 1 + (-hand.groups).argsort().argsort().mean(axis=0)[:, None]


@answer("rank", expected_ranks, no_unit, slack=0.15)
def rank(fit, case, written):
    return written.in_order(fit.rank()).select("rank").to_numpy()


def crossings(hand):
    size = hand.rows["n"].mean() if hand.case.likelihood.size_matters else 1
    x, step = np.zeros(hand.levels.shape), 64.0
    while (step := step / 2) > 1e-3:
        below = hand.mean(size, hand.levels + hand.parameter("x") * x) < hand.threshold
        x += np.where(below, step, -step)
    return np.quantile(x, [0.1, 0.5, 0.9], axis=0).T


@answer("crossing", crossings, lambda written: written.x_unit, has_curves)
def crossing(fit, case, written):
    threshold, far = by_hand(case).threshold * written.y_unit, 30 * written.x_unit
    table = fit.crossing("x", threshold, direction="up", start=-far, horizon=far, level=0.8)
    return ends(written.in_order(table))


def failed_by(hand):
    scores = (np.arange(15) + 0.5) / 15
    effects = hand.parameter("sd(Intercept|g)") * distribution("normal", 1, 0, (1,)).ppf(scores)
    centres = hand.parameter("Intercept") + hand.slopes(hand.rows)
    shares = [hand.reference(1, centres + effect[:, None]).cdf(4.0) for effect in effects.T]
    return quantiles(np.mean(shares, axis=(0, 2))[:, None])


@answer(
    "life", failed_by, no_unit, lambda case: case.has_unit and case.likelihood.link.name == "log"
)
def share_failed(fit, case, written):
    return ends(fit.life(shares=[], ages=[4.0 * written.y_unit]))


def new_study(hand):
    studies = [hand.slopes(part).mean(axis=1) for part in hand.rows.partition_by("g")]
    centre = hand.parameter("Intercept")[:, 0] + np.mean(studies, axis=0)
    spread = hand.parameter("sd(Intercept|g)")[:, 0]
    return quantiles(np.random.default_rng(0).normal(centre, spread, (20, DRAWS)).reshape(-1, 1))


@answer("heterogeneity", new_study, applies=lambda case: case.name == META)
def a_new_study(fit, case, written):
    return ends(fit.heterogeneity()[-1])


@answer("loo", None, no_unit, slack=0.03)
def left_out_groups(fit, case, written):
    return written.in_order(fit.loo().table).select("p_value").to_numpy()


def noisier_arm(case):
    """The family's own parameters in each row, where the second arm's noise is the larger."""
    kinds = [p.kind if not p.levels_off else None for p in case.likelihood.own]
    factors = [{"spread": 2.5, "excess": 4, "shape": 0.4}.get(kind, 1) for kind in kinds]
    usual = REFERENCES[case.sibling].own
    return lambda data: tuple(
        value * factor ** ((data["arm"] == "b").to_numpy() - 0.5)
        for value, factor in zip(usual, factors, strict=True)
    )
