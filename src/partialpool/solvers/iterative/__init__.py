"""Crossed factors that are too large to factor, by conjugate gradients."""
