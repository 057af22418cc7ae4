"""The coefficients that all groups share: of the mean, linear or not, and of a family's own parameters."""
