"""The latent engine against the exact one-effect rule, on random hard problems.

Run `python tests/latent_error.py 200` to see how often the true error exceeds the stated one.
"""

import sys

import numpy as np
import polars as pl
from scipy.special import expit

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


def errors(seed, known=False):
    """The true error, and the stated one."""
    formula, data, sd = problem_and_sd(seed)
    priors = {"sd": sd} if known else {}
    exact = result(by_group, formula, data, priors=priors, tolerance=0.015)
    latent = result(Latent, formula, data, priors=priors)
    return misses(numbers(latent), numbers(exact)).max(), latent.posterior.accuracy.error


if __name__ == "__main__":
    true, stated = np.array([errors(seed) for seed in range(int(sys.argv[1]))]).T
    print(f"exceeded in {(true > stated).sum()} of {len(true)}; accepted {(stated <= 0.05).sum()}")
    print(f"worst true error of those accepted: {true[stated <= 0.05].max():.3f}")
