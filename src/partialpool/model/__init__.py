"""What a model is, whichever engine runs it."""
