"""The joint density, its samplers and their diagnostics."""
