"""Expectation propagation itself: a normal site for each row, and the normal posterior that they give."""
