"""A polynomial that is fitted to a costly log density, and integrated in its place."""
