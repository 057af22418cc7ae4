"""Whether to trust a fit: checks, leaving out, other priors and other samplers."""
