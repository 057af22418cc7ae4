"""Simulation-based calibration: python tests/calibration.py [--replicates N] [NAME ...]

Draw the parameters from a proper prior, draw data from them, and fit under that prior. If the
posterior is right, the truth's rank among its draws is uniform, and intervals cover at their level.
The simulators share no code with the product. To add a model, write one more `@scenario`.
"""

import argparse
import multiprocessing
import os
import sys
import warnings
import zlib
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
from scipy import special, stats

import partialpool as pp

DRAWS = 199
LEVEL = 0.9
WIDTHS = (1, 2, 0.5)  # the posterior itself, and two wrong ones that the checks must catch
TOLERANCE = 0.05
FALSE_ALARM = 0.001  # the chance that one scenario fails although its posterior is right

Scenario = namedtuple("Scenario", "simulate formula options")
Check = namedtuple("Check", "quantity statistic value low high")
SCENARIOS = {}


def scenario(name, formula, **options):
    """Registers `simulate(rng) -> data, truth`. The truth's keys are columns of `fit.draws`."""

    def register(simulate):
        SCENARIOS[name] = Scenario(simulate, formula, options)
        return simulate

    return register


def half_normal(rng, scale):
    return abs(rng.normal(0, scale))


@scenario(
    "known-errors", "y | se(s) ~ (1 | g)", priors={"coef": "normal(1, 2)", "sd": "half_normal(1)"}
)
def known_errors(rng):
    s = np.array([1.5, 0.3, 0.5, 1, 1, 2])
    mu, tau = rng.normal(1, 2), half_normal(rng, 1)
    theta = rng.normal(mu, tau, 6)
    truth = {"Intercept": mu, "sd(Intercept|g)": tau, "g/0/Intercept": theta[0]}
    return {"y": rng.normal(theta, s), "s": s, "g": np.arange(6)}, truth


@scenario(
    "raw-rows",
    "y ~ x + (1 | g)",
    priors={"coef": "normal(0, 2)", "sd": "exponential(1)", "sigma": "log_normal(0, 0.5)"},
)
def raw_rows(rng):
    g = np.repeat(np.arange(6), [2, 1, 3, 4, 6, 8])
    x = rng.normal(1, 1, len(g))
    (a, b), tau, sigma = rng.normal(0, 2, 2), rng.exponential(1), rng.lognormal(0, 0.5)
    theta = rng.normal(a, tau, 6)
    truth = {"Intercept": a, "x": b, "sd(Intercept|g)": tau, "sigma": sigma}
    data = {"y": rng.normal(theta[g] + b * x, sigma), "x": x, "g": g}
    return data, truth | {"g/0/Intercept": theta[0]}


@scenario(
    "slopes",
    "y ~ x + (x | g)",
    priors={
        "coef": "normal(0, 2)",
        "sd": "half_normal(1)",
        "cor": "lkj(2)",
        "sigma": "log_normal(-0.5, 0.5)",
    },
)
def slopes(rng):
    g = np.repeat(np.arange(8), [3, 1, 2, 4, 5, 6, 8, 10])
    x = rng.normal(1, 1, len(g))  # off centre, because these priors hold at x = 0
    beta, sd = rng.normal(0, 2, 2), np.abs(rng.normal(0, 1, 2))
    cor, sigma = 2 * rng.beta(2, 2) - 1, rng.lognormal(-0.5, 0.5)
    a, b = (beta + sd * rng.multivariate_normal([0, 0], [[1, cor], [cor, 1]], 8)).T
    truth = {"Intercept": beta[0], "x": beta[1], "sd(Intercept|g)": sd[0], "sd(x|g)": sd[1]}
    truth |= {"cor(Intercept,x|g)": cor, "sigma": sigma, "g/0/Intercept": a[0], "g/0/x": b[0]}
    return {"y": rng.normal(a[g] + b[g] * x, sigma), "x": x, "g": g}, truth


@scenario(
    "beta-binomial",
    "k | trials(n) ~ (1 | g)",
    family="beta-binomial",
    priors={"coef": "normal(-1, 0.7)", "dispersion": "half_normal(0.3)"},
)
def beta_binomial(rng):
    n = np.array([10, 5, 20, 20, 40, 100])
    intercept, dispersion = rng.normal(-1, 0.7), half_normal(rng, 0.3)
    p = rng.beta(*special.expit([intercept, -intercept]) / dispersion**2, 6)
    truth = {"Intercept": intercept, "dispersion": dispersion, "g/0/proportion": p[0]}
    return {"k": rng.binomial(n, p), "n": n, "g": np.arange(6)}, truth


@scenario(
    "gamma-poisson",
    "k | exposure(t) ~ (1 | g)",
    family="gamma-poisson",
    priors={"coef": "normal(0.5, 0.7)", "dispersion": "half_normal(0.6)"},
)
def gamma_poisson(rng):
    t = np.array([1, 0.5, 2, 3, 5, 12])
    intercept, dispersion = rng.normal(0.5, 0.7), half_normal(rng, 0.6)
    rate = rng.gamma(dispersion**-2, np.exp(intercept) * dispersion**2, 6)
    truth = {"Intercept": intercept, "dispersion": dispersion, "g/0/rate": rate[0]}
    return {"k": rng.poisson(rate * t), "t": t, "g": np.arange(6)}, truth


@scenario(
    "logistic",
    "k | trials(n) ~ x + (1 | g)",
    priors={"coef": "normal(-0.5, 1)", "sd": "half_normal(2)"},
)
def logistic(rng):
    g, n = np.repeat(np.arange(6), 2), np.array([1, 4, 1, 1, 1, 1, 3, 5, 10, 10, 2, 40])
    x = rng.normal(0.5, 1, len(g))
    (a, b), tau = rng.normal(-0.5, 1, 2), half_normal(rng, 2)
    theta = rng.normal(a, tau, 6)
    truth = {"Intercept": a, "x": b, "sd(Intercept|g)": tau}
    data = {"k": rng.binomial(n, special.expit(theta[g] + b * x)), "n": n, "x": x, "g": g}
    return data, truth | {"g/0/proportion": special.expit(theta[0])}


@scenario(
    "poisson", "k | exposure(t) ~ (1 | g)", priors={"coef": "normal(0, 1)", "sd": "half_normal(1)"}
)
def poisson(rng):
    g, t = np.array([0, 0, 1, 2, 3, 3, 4, 5]), np.array([0.4, 0.6, 0.5, 2, 1, 2, 5, 12])
    mu, tau = rng.normal(0, 1), half_normal(rng, 1)
    rate = np.exp(rng.normal(mu, tau, 6))
    truth = {"Intercept": mu, "sd(Intercept|g)": tau, "g/0/rate": rate[0]}
    return {"k": rng.poisson(rate[g] * t), "t": t, "g": g}, truth


@scenario(
    "crossed-counts",
    "k | trials(n) ~ x + (1 | g) + (1 | h)",
    priors={"coef": "normal(-0.5, 0.7)", "sd": "half_normal(0.6)"},
)
def crossed_counts(rng):
    g, h = np.divmod(np.arange(40), 5)
    x, n = rng.normal(0.5, 1, 40), rng.integers(1, 9, 40)
    (a, b), sd = rng.normal(-0.5, 0.7, 2), np.abs(rng.normal(0, 0.6, 2))
    u, v = rng.normal(0, sd[0], 8), rng.normal(0, sd[1], 5)
    truth = {"Intercept": a, "x": b, "sd(Intercept|g)": sd[0], "sd(Intercept|h)": sd[1]}
    truth |= {"g/0/proportion": special.expit(a + u[0]), "h/0/proportion": special.expit(a + v[0])}
    k = rng.binomial(n, special.expit(a + b * x + u[g] + v[h]))
    return {"k": k, "n": n, "x": x, "g": g, "h": h}, truth


@scenario(
    "count-slopes",
    "k ~ x + (x | g)",
    family="poisson",
    priors={
        "Intercept": "normal(1.5, 0.4)",
        "x": "normal(0, 0.4)",
        "sd": "half_normal(0.4)",
        "cor": "lkj(2)",
    },
)
def count_slopes(rng):
    g = np.repeat(np.arange(8), [5, 3, 4, 4, 5, 6, 8, 10])
    x = rng.uniform(-1, 1.5, len(g))
    beta, sd, cor = rng.normal([1.5, 0], 0.4), np.abs(rng.normal(0, 0.4, 2)), 2 * rng.beta(2, 2) - 1
    a, b = (beta + sd * rng.multivariate_normal([0, 0], [[1, cor], [cor, 1]], 8)).T
    truth = {"Intercept": beta[0], "x": beta[1], "sd(Intercept|g)": sd[0], "sd(x|g)": sd[1]}
    truth |= {"cor(Intercept,x|g)": cor, "g/0/rate": np.exp(a[0]), "g/0/x": b[0]}
    return {"k": rng.poisson(np.exp(a[g] + b[g] * x)), "x": x, "g": g}, truth


@scenario(
    "censored-lives",
    "y | cens(c) ~ (1 | g)",
    family="weibull",
    priors={"coef": "normal(0, 0.5)", "sd": "half_normal(0.5)", "shape": "log_normal(0.7, 0.3)"},
)
def censored_lives(rng):
    g, shape = np.repeat(np.arange(8), [3, 1, 2, 4, 5, 6, 8, 10]), rng.lognormal(0.7, 0.3)
    intercept, sd = rng.normal(0, 0.5), half_normal(rng, 0.5)
    scale = rng.lognormal(intercept, sd, 8)
    life, end = scale[g] * rng.weibull(shape, len(g)), np.where(g == 7, np.inf, 1.3)
    truth = {"Intercept": intercept, "sd(Intercept|g)": sd, "shape": shape}
    truth["g/0/mean"] = scale[0] * special.gamma(1 + 1 / shape)
    return {"y": np.minimum(life, end), "c": life > end, "g": g}, truth


@scenario(
    "extra-zeros",
    "k ~ (1 | g)",
    family="zero-inflated-negative-binomial",
    priors={
        "coef": "normal(1.5, 0.5)",
        "sd": "half_normal(0.5)",
        "dispersion": "half_normal(0.5)",
        "zero_inflation": "beta(2, 5)",
    },
)
def extra_zeros(rng):
    g, zero = np.repeat(np.arange(8), [3, 1, 2, 4, 5, 6, 8, 10]), rng.beta(2, 5)
    intercept, sd, dispersion = rng.normal(1.5, 0.5), half_normal(rng, 0.5), half_normal(rng, 0.5)
    rate = rng.lognormal(intercept, sd, 8)
    k = rng.poisson(rng.gamma(dispersion**-2, rate[g] * dispersion**2)) * (
        rng.random(len(g)) > zero
    )
    truth = {"Intercept": intercept, "sd(Intercept|g)": sd, "dispersion": dispersion}
    return {"k": k, "g": g}, truth | {"zero_inflation": zero, "g/0/rate": rate[0] * (1 - zero)}


@scenario(
    "student-t",
    "y | se(s) ~ (1 | g)",
    effects="student_t(4)",
    priors={"coef": "normal(1, 2)", "sd": "half_normal(1)"},
)
def student_t(rng):
    s = np.array([1.5, 0.3, 0.5, 1, 1, 2, 0.2, 0.4])
    mu, tau = rng.normal(1, 2), half_normal(rng, 1)
    theta = mu + tau * rng.standard_t(4, 8)
    truth = {"Intercept": mu, "sd(Intercept|g)": tau, "g/0/Intercept": theta[0]}
    return {"y": rng.normal(theta, s), "s": s, "g": np.arange(8)}, truth


@scenario(
    "per-group-noise",
    "y ~ (1 | g)",
    noise="per-group",
    priors={
        "coef": "normal(0, 2)",
        "sd": "half_normal(1)",
        "sigma": "log_normal(0, 0.5)",
        "sigma_spread": "half_normal(0.6)",
    },
)
def per_group_noise(rng):
    g = np.repeat(np.arange(6), [3, 1, 2, 4, 6, 8])
    mu, tau = rng.normal(0, 2), half_normal(rng, 1)
    sigma, spread = rng.lognormal(0, 0.5), half_normal(rng, 0.6)
    theta, own = rng.normal(mu, tau, 6), sigma * rng.gamma(spread**-2, spread**2, 6) ** -0.5
    truth = {"Intercept": mu, "sd(Intercept|g)": tau, "sigma": sigma, "sigma_spread": spread}
    truth |= {"g/0/Intercept": theta[0], "g/0/sigma": own[0]}
    return {"y": rng.normal(theta[g], own[g]), "g": g}, truth


def replicate(name, method, tolerance, index):
    """The truth's ranks, whether the group table covers it, and whether the fit warned.

    There are ranks for each of WIDTHS: the posterior's spread about its median is so multiplied.
    """
    simulate, formula, options = SCENARIOS[name]
    rng = np.random.default_rng([zlib.crc32(name.encode()), index])
    data, truth = simulate(rng)
    options = {"tolerance": tolerance, **options, "method": method, "seed": index}
    if method != "bayes":
        del options["priors"]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit = pp.fit(formula, data, **options)
            draws, groups = fit.draws(DRAWS, seed=0), fit.groups(LEVEL)
    except Exception as error:
        error.add_note(f"In replicate({name!r}, {method!r}, {tolerance}, {index}), on {data}")
        raise
    for warning in caught:
        print(
            f"replicate({name!r}, {method!r}, {tolerance}, {index}): {warning.message}",
            file=sys.stderr,
        )
    ranks = {
        width: {
            key: int(
                (width * (draws[key] - draws[key].median()) < value - draws[key].median()).sum()
            )
            for key, value in truth.items()
        }
        for width in WIDTHS
    }
    covered = {
        key: row["lower"] <= truth[key] <= row["upper"]
        for row in groups.iter_rows(named=True)
        if (key := "{factor}/{group}/{term}".format(**row)) in truth
    }
    return ranks, covered, bool(caught)


def judge(ranks, covered):
    """Checks on independent replicates, which share FALSE_ALARM equally."""
    n, alpha = len(ranks), FALSE_ALARM / (3 * len(ranks[0]) + len(covered[0]))

    def share(quantity, statistic, hits, expected):
        low, high = np.array(stats.binom.interval(1 - alpha, n, expected)) / n
        return Check(quantity, statistic, np.mean(hits), low, high)

    checks, uniform = [], np.arange(1, DRAWS + 2) / (DRAWS + 1)
    for key in ranks[0]:
        values = np.array([r[key] for r in ranks])
        distance = np.abs(np.bincount(values, minlength=DRAWS + 1).cumsum() / n - uniform).max()
        checks.append(Check(key, "ranks: KS distance", distance, 0, stats.kstwo.isf(alpha, n)))
        # The distance is nearly blind to the tails, where too narrow a posterior shows.
        outer = np.minimum(values, DRAWS - values) < (DRAWS + 1) // 20
        checks.append(share(key, "ranks: outer tenth", outer, 0.1))
        # Neither of those sees too wide a posterior before some hundreds of replicates.
        squares = np.mean(special.ndtri((values + 0.5) / (DRAWS + 1)) ** 2)
        low, high = np.array(stats.chi2.interval(1 - alpha, n)) / n
        checks.append(Check(key, "ranks: mean z^2", squares, low, high))
    return checks + [
        share(key, "interval: coverage", [c[key] for c in covered], LEVEL) for key in covered[0]
    ]


def calibrate(name, replicates, method="bayes", run=map, tolerance=TOLERANCE):
    """The checks for each of WIDTHS, and the number of fits that warned."""
    results = run(partial(replicate, name, method, tolerance), range(replicates))
    ranks, covered, warned = zip(*results, strict=True)
    return {w: judge([r[w] for r in ranks], covered) for w in WIDTHS}, sum(warned)


def failures(checks):
    return [check for check in checks if not check.low <= check.value <= check.high]


def too_narrow(checks):
    """Whether a group's intervals cover too seldom. A plug-in SD fails its ranks trivially."""
    return any(c.statistic == "interval: coverage" and c.value < c.low for c in checks)


def command_line(description, names, replicates):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--replicates", type=int, default=replicates)
    parser.add_argument("--processes", type=int, default=os.cpu_count() or 1)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    arguments.names = arguments.names or list(names)
    return arguments


@contextmanager
def workers(processes):
    """Yields a `map`."""
    if processes == 1:
        yield map
        return
    os.environ.update(PARTIALPOOL_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1")
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        yield partial(pool.map, chunksize=5)


def main():
    arguments = command_line(__doc__, SCENARIOS, 1000)
    runs = [(name, "bayes") for name in arguments.names]
    runs += [("known-errors", "ml")] * ("known-errors" in arguments.names)
    unmet = 0
    with workers(arguments.processes) as run:
        for name, method in runs:
            by_width, warned = calibrate(name, arguments.replicates, method, run)
            checks = by_width[1]
            print(f"{name}, {method}: {arguments.replicates} replicates, {warned} warned")
            for c in checks:
                bounds = f"({c.low:.3f} to {c.high:.3f}){'  outside' * bool(failures([c]))}"
                print(f"  {c.quantity:20} {c.statistic:20} {c.value:.3f}  {bounds}")
            met = not failures(checks) and not warned if method == "bayes" else too_narrow(checks)
            expected = "calibrated, with no warning" if method == "bayes" else "too narrow"
            print(f"  {'ok' if met else 'FAILED'}: expected to be {expected}\n", flush=True)
            unmet += not met
    return int(unmet > 0)


if __name__ == "__main__":
    sys.exit(main())
