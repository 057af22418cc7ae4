"""One varying term: an inner rule for each group."""
