"""Bayesian hierarchical models without MCMC: partial pooling of grouped data."""

from partialpool.numerics.collector import collector_paused

with collector_paused():
    from partialpool.api.design import compare, simulate, study
    from partialpool.api.effect_sizes import effect_sizes
    from partialpool.api.examples import example
    from partialpool.api.findings import Findings
    from partialpool.api.fitted import Fit, fit
    from partialpool.api.mcmc import JointDensity, funnel, joint_density
    from partialpool.errors import AccuracyWarning, DataWarning, ExtrapolationWarning, InputError
    from partialpool.inference.posterior import Accuracy
    from partialpool.version import __version__

__all__ = [
    "Accuracy",
    "AccuracyWarning",
    "DataWarning",
    "ExtrapolationWarning",
    "Findings",
    "Fit",
    "InputError",
    "JointDensity",
    "__version__",
    "compare",
    "effect_sizes",
    "example",
    "fit",
    "funnel",
    "joint_density",
    "simulate",
    "study",
]
