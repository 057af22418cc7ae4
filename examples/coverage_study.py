"""Empirical Bayes intervals are too narrow for briefly tested cells; full Bayes ones cover."""

import numpy as np

import partialpool as pp

tests = {
    "short": np.linspace(0, 40, 3),
    "medium": np.linspace(0, 100, 6),
    "long": np.linspace(0, 280, 15),
}
errors = [3 / np.linalg.norm(cycles - cycles.mean()) for cycles in tests.values()]  # of a slope
design = {"cell": np.arange(12), "test": np.repeat(list(tests), 4), "se": np.repeat(errors, 4)}
study = pp.study(
    "slope | se(se) ~ (1 | cell)",
    design,
    {"Intercept": -0.4, "sd": 0.05},
    priors={"sd": "half_normal(0.2)"},
    replicates=500,
    by="test",
    level=0.9,
    collapse=0.01,
)
print(study)
