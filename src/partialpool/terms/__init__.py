"""Coefficients and group effects: their columns, their parameters and their priors."""
