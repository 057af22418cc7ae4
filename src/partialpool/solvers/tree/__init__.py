"""Nested factors under normal rows, in time linear in the groups."""
