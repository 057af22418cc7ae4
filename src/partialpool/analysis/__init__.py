"""Answers and diagnoses that are computed from a fit."""
