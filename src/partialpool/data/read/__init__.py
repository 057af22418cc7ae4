"""Files and frames, as people have them, to the columns that a formula needs."""
