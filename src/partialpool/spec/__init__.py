"""Formulas, priors and options: plain values that describe a model."""
