"""New observations, given their means."""

import numpy as np

from partialpool.arrays import Floats

_POISSON_LIMIT = 1e18  # NumPy's


def observe(
    observes: str,
    mean: Floats,
    sigma: Floats | float,
    size: Floats | float,
    rng: np.random.Generator,
) -> Floats:
    """`size` is a row's weight, trials or exposure; `mean` is then a value, proportion or rate."""
    if observes == "measurements":
        return np.asarray(mean + sigma / np.sqrt(size) * rng.standard_normal(mean.shape))
    if observes == "successes":
        return rng.binomial(np.asarray(size).astype(np.int64), mean).astype(np.float64)
    return np.asarray(rng.poisson(np.minimum(mean * size, _POISSON_LIMIT)).astype(np.float64))
