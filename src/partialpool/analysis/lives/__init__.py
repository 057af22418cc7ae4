"""When curves reach a threshold, and the lives of a population."""
