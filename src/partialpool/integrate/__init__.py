"""A log density in; weighted nodes and an error out. Knows no statistics."""
