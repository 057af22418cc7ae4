"""Before the experiment: simulated data sets, and studies of a design."""
