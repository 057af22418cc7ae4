"""Hyperparameters: their coordinates, their priors, and the data's units on which the defaults rest."""
