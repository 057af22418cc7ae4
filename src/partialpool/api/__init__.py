"""What users call. It is thin: the work is done below."""
