"""One file a model: its marginal likelihood, and its conditionals given the hyperparameters."""
