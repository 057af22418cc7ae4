"""Files and frames in, reduced arrays out. The only package that knows table engines."""
