"""How often the latent engine's true error exceeds the stated one, on random problems.

    python tests/latent_error.py small 5000 5210    # all families and layouts, against importance sampling
    python tests/latent_error.py hard 200 320       # one factor of up to 200 groups, against the exact rule

The numbers are a range of seeds. error.py was tuned on those below 120, and from 1000 to 4209.
"""

import sys
from typing import NamedTuple

import numpy as np
import polars as pl
import small_glmms
from scipy.special import expit
from weighted_draws import replicates

from partialpool.data.reduce.fitted_rows import reduce
from partialpool.engines.by_group.engine import ByGroup
from partialpool.engines.by_group.linear import linear_rule
from partialpool.engines.latent.engine import Latent
from partialpool.inference.posterior import integrate_engine
from partialpool.inference.probes import misses
from partialpool.inference.result import Result
from partialpool.inference.tables import population_summary, term_summaries
from partialpool.integrate.target import CHECKED
from partialpool.model.glmm import Glmm
from partialpool.request import make_request

KINDS = ["few binary rows", "rare events", "a large SD", "separation", "small counts", "ordinary"]
_RESOLUTION = 6  # the reference's standard error aims at the stated error over this


class Errors(NamedTuple):
    """The largest of any reported number, in posterior SDs."""

    true: float
    stated: float
    certain: float  # the true one, less two of the reference's standard errors


def problem_and_sd(seed):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    groups = int(rng.choice([8, 20, 60, 200]))
    rows = rng.integers(2, 4 if kind in KINDS[::4] else 9, groups)
    g = np.arange(groups).repeat(rows)
    sd = rng.uniform(2, 4) if kind == "a large SD" else rng.uniform(0.2, 1.8)
    x = 1.0 * (rng.random(len(g)) < (0.1 if kind == "separation" else 0.5))
    eta = rng.normal(-4 if kind == "rare events" else -0.7, sd, groups)[g] + rng.normal(0, 0.7) * x
    n = rng.integers(1, 30, len(g)) if kind == "ordinary" else np.ones(len(g), int)
    y = rng.poisson(np.exp(eta)) if kind == "small counts" else rng.binomial(n, expit(eta))
    y[0] = max(y[0], 1)
    if kind == "separation":
        x[1] = 1
        y[x == 1] = 0
    size = "exposure" if kind == "small counts" else "trials"
    return f"y | {size}(n) ~ x + (1 | g)", pl.DataFrame({"y": y, "n": n, "x": x, "g": g}), sd


def problem(seed):
    return problem_and_sd(seed)[:2]


def by_group(model):
    return ByGroup(model, linear_rule(model))


def result(engine, formula, data, **options):
    request = make_request(formula, **options)
    return Result.of(integrate_engine(engine(Glmm.of(request, reduce(request, data)))), request)


def numbers(found):
    """(7, values): means, SDs and the checked quantiles."""
    posterior = found.posterior
    groups = [summary[:-1] for summary in term_summaries(posterior, CHECKED)]
    return np.hstack([population_summary(posterior, CHECKED), *groups])


def hard_errors(seed, known=False, tolerance=0.015):
    """The `tolerance` is that of the reference."""
    formula, data, sd = problem_and_sd(seed)
    priors = {"sd": sd} if known else {}
    exact = result(by_group, formula, data, priors=priors, tolerance=tolerance)
    latent = result(Latent, formula, data, priors=priors)
    true = misses(numbers(latent), numbers(exact)).max()
    return Errors(true, latent.posterior.accuracy.error, true)


@np.errstate(all="ignore")
def reference(model, seed, aim, count):
    """The summaries and their standard errors. `count` has the fewest and the most replicates."""
    estimates = []
    for estimate in replicates(model, CHECKED, np.random.default_rng(seed)):
        estimates.append(estimate)
        if len(estimates) < count[0]:
            continue
        mean = np.mean(estimates, axis=0)
        noise = misses(mean + np.std(estimates, axis=0, ddof=1) / len(estimates) ** 0.5, mean)
        if noise[2:].max() < aim or len(estimates) == count[1]:
            return mean, noise


def small_errors(seed, count=(8, 24)):
    """Groups' SDs on a log link are left out: they hang on a tail that the draws do not reach."""
    small = small_glmms.problem(seed)
    latent = result(Latent, small.formula, small.data, **small.options)
    stated = latent.posterior.accuracy.error
    names = [parameter.name for parameter in latent.posterior.engine.parameters]
    found = numbers(latent)
    found[:, : len(names)] = found[:, [names.index(name) for name in small.parameters]]
    expected, noise = reference(small.model, seed, stated / _RESOLUTION, count)
    errors = misses(found, expected)
    errors[:2][np.isinf(found[:2])] = 0  # the moments that the fit says do not exist
    if small_glmms.FAMILIES[small.family].unbounded:
        errors[1, len(names) :] = 0
    return Errors(errors.max(), stated, (errors - 2 * noise).max())


if __name__ == "__main__":
    measure = {"small": small_errors, "hard": hard_errors}[sys.argv[1]]
    seeds = range(int(sys.argv[2]), int(sys.argv[3]))
    true, stated, certain = np.array([measure(seed) for seed in seeds]).T
    print(f"exceeded in {(true > stated).sum()} of {len(true)}:", np.array(seeds)[true > stated])
    print(f"by more than the reference's noise in {(certain > stated).sum()}")
    print(f"median of stated over true: {np.median(stated / true):.2f}")
    for tolerance in (0.05, 0.15):
        met = stated <= tolerance
        print(f"stated within {tolerance}: {met.sum()}, worst true {true[met].max(initial=0):.3f}")
