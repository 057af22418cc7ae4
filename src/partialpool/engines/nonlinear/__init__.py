"""Nonlinear means: a rule for each group's effects, with the coefficients as hyperparameters."""
