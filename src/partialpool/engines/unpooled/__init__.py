"""No pooling where it has a closed form, and each group's estimate from its own rows."""
