"""How often check() finds a planted fault, and how often it raises a false alarm.

    python tests/check_power.py [data sets] [words of a case's name]

Each fault must be found in 80% of data sets; at most 10% of sound ones may raise anything.
"""

import sys
import zlib

import numpy as np
from references import NEWER, formula_of, planted
from scipy.special import expit

import partialpool as pp

LEAST_POWER, MOST_ALARMS = 0.8, 0.1


def estimates(rng, groups, wild=0.0, df=None):
    se = rng.uniform(0.3, 1, groups)
    true = rng.standard_t(df, groups) if df else rng.normal(size=groups)
    y = rng.normal(true, se)
    y[0] += wild * np.hypot(1, se[0])
    return "y | se(se) ~ (1 | g)", {"g": np.arange(groups), "y": y, "se": se}, None


def rows(rng, groups, each, df=None, spread=0.0):
    g = np.repeat(np.arange(groups), each)
    noise = rng.standard_t(df, len(g)) if df else rng.normal(size=len(g))
    sigma = np.exp(rng.normal(0, spread, groups))
    return "y ~ (1 | g)", {"g": g, "y": rng.normal(size=groups)[g] + sigma[g] * noise}, None


def slopes(rng, groups, each, bend=0.0):
    """`bend` is how far the middle of a curve lies from its chord, in SDs of the noise."""
    g, x = np.repeat(np.arange(groups), each), np.tile(np.linspace(-1, 1, each), groups)
    a, b = rng.normal(size=(2, groups))
    y = rng.normal(2 * a[g] + (b[g] - 3) * x - bend * x**2)
    return "y ~ x + (x | g)", {"g": g, "x": x, "y": y}, None


def covariate(rng, groups, bend=0.0):
    formula, data, _ = estimates(rng, groups)
    x = np.linspace(-1, 1, groups)
    return formula.replace("~", "~ x +"), data | {"x": x, "y": data["y"] + x + bend * x**2}, None


def counts(rng, family, groups, each, extra=0.0, wild=0.0):
    """`extra` is the SD of a row's own effect, and `wild` one group's, on the link's scale."""
    g = np.repeat(np.arange(groups), each)
    n = rng.integers(20, 60, len(g))
    if family == "beta-binomial":
        p = rng.beta(5, 15, groups)
        link = np.log(p / (1 - p))
    elif family == "gamma-poisson":
        link = np.log(rng.gamma(6, 0.05, groups))
    else:
        link = rng.normal(-1.2, 0.4, groups)
    link[0] += wild
    link = link[g] + extra * rng.normal(size=len(g))
    if "binomial" in family:
        return (
            "k | trials(n) ~ (1 | g)",
            {"g": g, "n": n, "k": rng.binomial(n, expit(link))},
            family,
        )
    return "k | exposure(n) ~ (1 | g)", {"g": g, "n": n, "k": rng.poisson(n * np.exp(link))}, family


def rare(rng, family, groups):
    """Sizes span four decades, so that most groups expect no event at all."""
    n = np.round(10 ** rng.uniform(1, 5, groups))
    k = rng.poisson(n * rng.gamma(15, 1e-4 / 15, groups))
    size = "trials" if "binomial" in family else "exposure"
    return f"k | {size}(n) ~ (1 | g)", {"g": np.arange(groups), "k": k, "n": n}, family


def wave(rng, groups, each):
    """A square is in the model already, and a cube is missing."""
    _, data, _ = slopes(rng, groups, each, bend=1.5)
    return "y ~ x + I(x^2) + (x | g)", data | {"y": data["y"] + 3 * data["x"] ** 3}, None


def series(rng, groups, each, rho):
    noise = rng.normal(size=(groups, each))
    for t in range(1, each):
        noise[:, t] = rho * noise[:, t - 1] + (1 - rho**2) ** 0.5 * noise[:, t]
    g, t = np.indices(noise.shape).reshape(2, -1)
    return (
        "y ~ t + (1 | g)",
        {"g": g, "t": t, "y": rng.normal(size=groups)[g] + noise.ravel()},
        None,
    )


def arms(rng, each, ratio):
    """Lognormal revenues in ten shops. In the second arm the SD of the logs is `ratio` times as large."""
    arm, g = np.arange(2 * each) % 2, rng.integers(10, size=2 * each)
    y = rng.lognormal(rng.normal(3, 0.3, 10)[g], 0.8 * ratio**arm)
    return "y ~ arm + (1 | g)", {"g": g, "arm": arm, "y": y}, "lognormal"


def skewed(rng, groups, each):
    g = np.repeat(np.arange(groups), each)
    return (
        "y ~ (1 | g)",
        {"g": g, "y": rng.normal(size=groups)[g] + rng.exponential(size=len(g))},
        None,
    )


def drawn(rng, name, fitted=None, groups=20, each=10, **keywords):
    return formula_of(name), planted(name, groups, each, seed=rng, **keywords), fitted or name


def case(make, *arguments, **keywords):
    return lambda rng: make(rng, *arguments, **keywords)


FAMILIES = ("binomial", "poisson", "beta-binomial", "gamma-poisson")
FAULTS = {  # the start of the check's name, and the data
    "wild group: 6 SDs out, of 10": ("exchangeable", case(estimates, 10, wild=6)),
    "wild group: 6 SDs out, of 60": ("exchangeable", case(estimates, 60, wild=6)),
    "wild group: 20 times the rate, of 15": (
        "exchangeable",
        case(counts, "poisson", 15, 1, wild=3),
    ),
    "heavy tails: t(2), 100 groups": ("heavy tails among", case(estimates, 100, df=2)),
    "heavy tails: t(3), 200 rows": ("heavy tails in", case(rows, 20, 10, df=3)),
    "unequal noise: SD of log sigma 0.5, 15 x 10": ("unequal", case(rows, 15, 10, spread=0.5)),
    **{
        f"extra variation: SD 0.5, 10 x 4, {family}": (
            "extra",
            case(counts, family, 10, 4, extra=0.5),
        )
        for family in FAMILIES
    },
    "family: lognormal rows as normal, 20 x 10": ("family", case(drawn, "lognormal", "normal")),
    "family: four levels as normal, 20 x 10": ("family", case(drawn, "ordinal", "normal")),
    "family: 30% extra zeros, 20 x 10": ("family", case(drawn, "zero-inflated-poisson", "poisson")),
    "zeros: 30% extra, 20 x 10": ("zeros", case(drawn, "zero-inflated-poisson", "poisson")),
    "skew: exponential noise, 20 x 20": ("skew", case(skewed, 20, 20)),
    "noise along an arm: sigma 0.8 and 1, 500 each": ("noise along", case(arms, 500, 1.25)),
    "serial correlation: 0.5, 10 x 20": ("serial", case(series, 10, 20, 0.5)),
    "serial correlation: -0.5, 10 x 20": ("serial", case(series, 10, 20, -0.5)),
    "curvature: 1.5 sigma, 10 x 8": ("curvature", case(slopes, 10, 8, bend=1.5)),
    "curvature: a cube beside a square, 10 x 8": ("curvature", case(wave, 10, 8)),
    "curvature: 3 tau in a covariate, 40 groups": ("curvature", case(covariate, 40, bend=3)),
}
SOUND = {
    **{f"known errors, {j} groups": case(estimates, j) for j in (5, 100)},
    **{f"raw rows, {j} x 6": case(rows, j, 6) for j in (5, 60)},
    **{f"slopes, {j} x 6": case(slopes, j, 6) for j in (6, 40)},
    "two lognormal arms, 500 each": case(arms, 500, 1),
    "covariate, 40 groups": case(covariate, 40),
    **{f"{family}, {j} x 3": case(counts, family, j, 3) for family in FAMILIES for j in (6, 60)},
    **{f"{family}, 1,000 with rare events": case(rare, family, 1000) for family in FAMILIES},
    **{f"{name}, 20 x 10": case(drawn, name) for name in NEWER},
}


def raised(name, make, replicates):
    """The failed checks of each data set."""
    for number in range(replicates):
        formula, data, family = make(np.random.default_rng([zlib.crc32(name.encode()), number]))
        yield pp.fit(formula, data, family=family, tolerance=0.1).check().flagged


def found(name, replicates):
    start, make = FAULTS[name]
    return sum(
        any(c.startswith(start) for c in failed) for failed in raised(name, make, replicates)
    )


def alarms(name, replicates):
    return sum(map(bool, raised(name, SOUND[name], replicates)))


def main(replicates="100", words=""):
    missed = False
    for kind, cases, count in (("found", FAULTS, found), ("false alarms", SOUND, alarms)):
        for name in (name for name in cases if words in f"{kind} {name}"):
            share = count(name, int(replicates)) / int(replicates)
            bad = share < LEAST_POWER if cases is FAULTS else share > MOST_ALARMS
            missed |= bad
            print(f"{kind:13}{share:5.0%}  {name}{'  MISSED' * bad}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
