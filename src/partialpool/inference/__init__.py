"""From a model to its posterior: nodes for each method, and mixtures over them."""
