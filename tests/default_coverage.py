"""Coverage of 90% intervals under the default priors: python tests/default_coverage.py [NAME ...]

The population is fixed; groups and data are drawn afresh. A star marks a figure that misses its
target by more than three standard errors, and makes the exit status 1.
"""

import sys
import warnings
import zlib
from functools import cache, partial
from itertools import product

import numpy as np
import polars as pl
from calibration import LEVEL, TOLERANCE, command_line, workers
from helpers import by, holds
from references import NEWER, formula_of, planted, truth_of
from scipy.special import expit, logit, ndtri

import partialpool as pp

ANSWER_TOLERANCE = 0.15  # which spares sparse data a sampler's minutes, and moves no coverage
# Groups, expected events in all, and the SD of the groups' values over their mean.
COUNTS = [(3, 0.5, 0), (20, 0.5, 0), (5, 1, 0), (5, 2, 0), (5, 5, 0), (20, 2, 2), (5, 5, 1)]
COUNTS += [(20, 20, 2), (3, 30, 1), (8, 80, 2)]
# The same, and the mean proportion.
PROPORTIONS = [(*case, 1e-4) for case in COUNTS]
PROPORTIONS += [(3, 0.5, 0, 1 / 120), (8, 40, 2, 0.1), (8, 80, 0.8, 0.5)]
# Groups, expected events in all, and the SD of the groups' logs or logits.
LOGS = [(3, 0.5, 0), (20, 0.5, 0), (5, 1, 0), (5, 2, 0), (5, 5, 0), (20, 2, 1.5), (5, 5, 1)]
LOGS += [(20, 20, 1.5), (3, 30, 1), (8, 80, 2), (8, 800, 3)]
# The same, and the median proportion.
LOGITS = [(*case, 1e-4) for case in LOGS]
LOGITS += [(3, 0.5, 0, 1 / 120), (8, 80, 2, 0.5), (20, 50, 4, 0.15)]


def fit(formula, data, family=None):
    """The intercept's row, and the group table in the order of its integer labels."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = pp.fit(formula, data, family=family, tolerance=TOLERANCE)
        mean, groups = result.population(LEVEL)[0], result.groups(LEVEL)
    for warning in caught:
        print(f"{formula}, {family}, on {data}: {warning.message}", file=sys.stderr)
    return mean, groups[groups["group"].cast(int).arg_sort()]


def normal(rng, groups, tau):
    theta = rng.normal(0, tau, groups)
    data = {"y": rng.normal(theta), "s": np.ones(groups), "g": np.arange(groups)}
    mean, table = fit("y | se(s) ~ (1 | g)", data)
    return holds(table, theta).mean(), holds(mean, 0)[0]


@cache
def fit_counts(family, counts, size):
    term = "trials" if family.endswith("binomial") else "exposure"
    data = {"k": list(counts), "n": [size] * len(counts), "g": np.arange(len(counts))}
    return fit(f"k | {term}(n) ~ (1 | g)", data, family)


def count_coverage(family, counts, size, values, intercept):
    order = np.argsort(counts)  # sorted, data sets with few events repeat, and share one fit
    mean, table = fit_counts(family, tuple(counts[order].tolist()), size)
    return holds(table, values[order]).mean(), holds(mean, intercept)[0]


def beta_binomial(rng, groups, events, cv, mean):
    n, p = round(events / groups / mean), np.full(groups, mean)
    if cv:
        total = (1 - mean) / mean / cv**2 - 1
        p = rng.beta(total * mean, total * (1 - mean), groups)
    return count_coverage("beta-binomial", rng.binomial(n, p), n, p, logit(mean))


def gamma_poisson(rng, groups, events, cv):
    mean = events / groups
    rate = rng.gamma(cv**-2, mean * cv**2, groups) if cv else np.full(groups, mean)
    return count_coverage("gamma-poisson", rng.poisson(rate), 1, rate, np.log(mean))


def binomial(rng, groups, events, sd, median):
    mean = expit(logit(median) + sd * ndtri((np.arange(10_000) + 0.5) / 10_000)).mean()
    n, p = round(events / groups / mean), expit(rng.normal(logit(median), sd, groups))
    return count_coverage("binomial", rng.binomial(n, p), n, p, logit(median))


def poisson(rng, groups, events, sd):
    intercept = np.log(events / groups) - sd**2 / 2
    rate = np.exp(rng.normal(intercept, sd, groups))
    return count_coverage("poisson", rng.poisson(rate), 1, rate, intercept)


def cells(rng):
    """Four cells in each of a short, a medium and a long test."""
    tests = [np.linspace(0, last, n) for last, n in [(40, 3), (100, 6), (280, 15)] for _ in "1234"]
    cycle, cell = np.concatenate(tests), np.repeat(np.arange(12), list(map(len, tests)))
    start, slope = rng.normal(1000, 10, 12), rng.normal(-0.4, 0.05, 12)
    capacity = rng.normal(start[cell] + slope[cell] * cycle, 3)
    data = {"capacity": capacity, "cycle": cycle, "cell": cell}
    table = fit("capacity ~ cycle + (cycle | cell)", data)[1]
    return holds(table.filter(term="cycle"), slope).reshape(3, 4).mean(axis=1)


PREDICTORS = {  # each one's values in 400 rows, the intercept and the true slope
    "skewed": (lambda rng: rng.lognormal(0, 2, 400), -2, 1),
    "one far value": (lambda rng: np.append(999, rng.normal(size=399)), 0, 1),
    "strong dose": (lambda rng: rng.uniform(-50, 50, 400), 0, 0.5),
    "rare flag, no effect": (lambda rng: np.arange(400) % 80 == 0, -4, 0),
    "rare flag, large effect": (lambda rng: np.arange(400) % 80 == 0, -4, 4),
}


def coefficient(rng, predictor, family):
    """Ten groups with an SD of 0.5. A Poisson's predictor is scaled to keep its rates below e^12."""
    make, intercept, slope = PREDICTORS[predictor]
    g, x = np.repeat(np.arange(10), 40), make(rng) * 1.0
    slope = min(slope, 12 / x.max()) if family == "poisson" else slope
    eta = intercept + slope * x + rng.normal(0, 0.5, 10)[g]
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, expit(eta))
    result = pp.fit("y ~ x + (1 | g)", {"y": y, "x": x, "g": g}, family=family, tolerance=TOLERANCE)
    return holds(result.population(LEVEL)[1], slope)


def family(rng, name, groups, rows, sd):
    """Its own parameters have the ordinary values of the references."""
    data, truth = planted(name, groups, rows, sd, seed=rng), truth_of(name)
    result = pp.fit(formula_of(name), data, family=name, tolerance=TOLERANCE)
    population = by(result.population(LEVEL), "parameter")
    held = {
        k: row["lower"] <= truth[k] <= row["upper"] for k, row in population.items() if k in truth
    }
    level = [held.pop(key) for key in list(held) if key.startswith(("Intercept", "threshold"))]
    slope, own = held.pop("x"), np.mean(list(held.values()) or level)
    return (
        holds(result.groups(LEVEL), data["mean"][::rows].to_numpy()).mean(),
        np.mean(level),
        slope,
        own,
    )


def lives(rng, name, failed, batches):
    """A test of 2,000 units, or 200 where many fail, that ends when the share `failed` is expected to have.

    The results are for the Weibull's shape or the lognormal's sigma, and for B10.
    """
    units, sd, weibull = 2000 if failed < 0.05 else 200, 0.4 * bool(batches), name == "weibull"

    def logs(rng, effects):
        noise = (
            np.log(rng.exponential(size=len(effects))) if weibull else rng.normal(size=len(effects))
        )
        return 10 + effects + 0.7 * noise

    population = logs(everyone := np.random.default_rng(0), everyone.normal(0, sd, 400_000))
    end, b10 = np.exp(np.quantile(population, [failed, 0.1]))
    batch, hours = np.arange(units) % max(batches, 1), np.inf
    while np.sum(hours < end) < 1:  # a test without any failure is refused
        hours = np.exp(logs(rng, rng.normal(0, sd, max(batches, 1))[batch]))
    data = {"hours": np.minimum(hours, end), "running": hours > end, "batch": batch}
    formula = "hours | cens(running) ~ " + ("(1 | batch)" if batches else "1")
    result = pp.fit(formula, data, family=name, tolerance=ANSWER_TOLERANCE)
    with warnings.catch_warnings(action="ignore", category=pp.ExtrapolationWarning):
        life = result.life(shares=[0.1], level=LEVEL)
    return holds(result.population(LEVEL)[-1], 1 / 0.7 if weibull else 0.7)[0], holds(life, b10)[0]


def lift(rng):
    """An A/B test in eight countries, whose rates and lifts both differ."""
    country, arm = np.indices((8, 2)).reshape(2, -1)
    visits = rng.integers(300, 5000, 8)[country]
    rate = expit(rng.normal(-3, 0.4, 8)[country] + arm * rng.normal(0.15, 0.1, 8)[country])
    data = {"k": rng.binomial(visits, rate), "n": visits, "arm": arm, "country": country}
    result = pp.fit("k | trials(n) ~ arm + (arm | country)", data, tolerance=ANSWER_TOLERANCE)
    before, after = np.bincount(arm, visits * rate)
    return holds(result.effect("arm", kind="ratio", level=LEVEL), after / before)


def new_study(rng):
    """Eight studies with two doses each. The new one has their mean dose."""
    study, dose = np.arange(16) // 2, rng.uniform(10, 40, 16)
    y = rng.normal(0.02 * dose + rng.normal(0, 0.2, 8)[study], 0.15)
    data = {"y": y, "dose": dose, "study": study}
    result = pp.fit("y | se(0.15) ~ dose + (1 | study)", data, tolerance=ANSWER_TOLERANCE)
    return holds(result.heterogeneity(LEVEL)[-1], rng.normal(0.02 * dose.mean(), 0.2))


def average(rng):
    """A poll of 12 regions in 15, which reaches the old most often, against a census of them all."""
    region, age = np.indices((15, 4)).reshape(2, -1)
    share = expit(rng.normal(0, 0.5, 15)[region] + 0.3 * age - 0.5)
    census = {"region": region, "age": age, "people": rng.integers(1000, 9000, 60)}
    asked = (5 + 10 * age) * (region < 12)
    poll = pl.DataFrame(census | {"k": rng.binomial(asked, share), "n": asked}).filter(asked > 0)
    result = pp.fit("k | trials(n) ~ age + (1 | region)", poll, tolerance=ANSWER_TOLERANCE)
    found = result.average(census, weights="people", level=LEVEL)
    return holds(found, np.average(share, weights=census["people"]))


ANSWERS = {"a lift": lift, "a new study": new_study, "an average": average}


def answer(rng, name):
    return ANSWERS[name](rng)


GROUPS, MEAN = ("groups", 0.85, 1), ("mean", 0.85, 1)  # name, low, high
STUDIES = {  # the simulator, its arguments, their values, and the target for each of its results
    "normal": (
        normal,
        "groups, tau/se",
        [(groups, tau) for groups in (2, 3, 8, 50) for tau in (0, 1, 3, 20)],
        [GROUPS, MEAN],
    ),
    "beta-binomial": (beta_binomial, "groups, events, cv, p", PROPORTIONS, [GROUPS, MEAN]),
    "gamma-poisson": (gamma_poisson, "groups, events, cv", COUNTS, [GROUPS, MEAN]),
    "binomial": (binomial, "groups, events, sd, p", LOGITS, [GROUPS, MEAN]),
    "poisson": (poisson, "groups, events, sd", LOGS, [GROUPS, MEAN]),
    "coefficients": (
        coefficient,
        "predictor, family",
        [(name, family) for name in PREDICTORS for family in ("binomial", "poisson")],
        [("slope", 0.85, 1)],
    ),
    "families": (
        family,
        "family, groups, rows, sd",
        [(name, *design) for name in NEWER for design in ((5, 6, 0.3), (12, 5, 0.8))],
        [GROUPS, MEAN, ("slope", 0.85, 1), ("own", 0.85, 1)],
    ),
    "lives": (
        lives,
        "family, share failed, batches",
        list(product(("weibull", "lognormal"), (0.003, 0.01, 0.1, 0.5), (0, 10))),
        [("shape", 0.85, 1), ("B10", 0.85, 1)],
    ),
    "answers": (answer, "", [(name,) for name in ANSWERS], [("answer", 0.85, 1)]),
    "cells": (cells, "", [()], [(kind, 0.86, 0.94) for kind in ("short", "medium", "long")]),
}


def replicate(name, case, index):
    rng = np.random.default_rng([zlib.crc32(f"{name}{case}".encode()), index])
    return STUDIES[name][0](rng, *case)


def main():
    arguments = command_line(__doc__, STUDIES, 1000)
    n, missed = arguments.replicates, False
    with workers(arguments.processes) as run:
        for name in arguments.names:
            _, heading, cases, targets = STUDIES[name]
            print(f"\n{name}: % covered, with its standard error, over {n} data sets a row")
            print(f"{heading:46}" + "".join(f"{target[0]:>13} " for target in targets))
            for case in cases:
                shares = np.array(list(run(partial(replicate, name, case), range(n))), dtype=float)
                line = f"{', '.join(v if isinstance(v, str) else f'{v:.3g}' for v in case):46}"
                for share, (_, low, high) in zip(shares.T, targets, strict=True):
                    value, error = share.mean(), share.std(ddof=1) / np.sqrt(n)
                    miss = not low - 3 * error <= value <= high + 3 * error
                    line += f"{100 * value:7.1f} ±{100 * error:4.1f}{'*' if miss else ' '}"
                    missed |= miss
                print(line, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
