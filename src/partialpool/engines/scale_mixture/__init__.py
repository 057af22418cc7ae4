"""Student-t effects and per-group noise: an inner rule for each group's scale."""
