"""Bayesian hierarchical models without MCMC: partial pooling of grouped data."""

from partialpool.api import Fit, fit
from partialpool.errors import AccuracyWarning, DataWarning, InputError
from partialpool.inference.posterior import Accuracy
from partialpool.version import __version__

__all__ = ["Accuracy", "AccuracyWarning", "DataWarning", "Fit", "InputError", "__version__", "fit"]
