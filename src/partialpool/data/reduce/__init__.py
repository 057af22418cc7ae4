"""From those columns to the few arrays that a likelihood or a prediction needs."""
