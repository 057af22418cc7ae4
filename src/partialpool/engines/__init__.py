"""The ways to integrate the groups out."""
