"""A centered random walk looks healthy and misses the funnel's neck; a non-centered one finds it."""

import math

import partialpool as pp

print(pp.funnel(sampler="metropolis", step=0.5, draws=20_000, neck=math.exp(-2)))
