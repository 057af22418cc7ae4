"""Predictions, averages, ranks and contrasts. Each is a thin caller of `question`."""
