"""Proportions with a Beta population, under p(alpha, beta) = (alpha + beta)^(-5/2)."""

from pathlib import Path

import partialpool as pp

fit = pp.fit(
    "tumours | trials(rats) ~ (1 | experiment)",
    Path(__file__).with_name("rat_tumours.csv"),
    family="beta-binomial",
    priors={"Intercept": "logistic(0, 1)", "dispersion": "flat"},
)
print(fit)
