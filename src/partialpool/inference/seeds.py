"""Seeds for the draws that users get. Summaries take the fit's own seed instead, and so repeat."""

import hashlib
from typing import TypeAlias

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.request import Request
from partialpool.spec.options import whole

Seed: TypeAlias = int | np.random.Generator | None


def as_number(seed: Seed) -> int:
    """Without a seed it is a fresh one. A generator moves on, so that each call gets another."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**63))
    return whole("seed", seed, 0)


def fit_seed(request: Request, data: Reduced, seed: Seed) -> int:
    """The seed, mixed with what tells this fit from others, so that no two fits share random numbers.

    The data enter by rounded sums, because an engine's threads may add rows up in any order.
    """
    rows = data.linear
    weights = np.sqrt(np.arange(1, len(data.y) + 1))  # so that the order of the rows counts
    columns = [data.y, data.size, data.offset, data.count, *rows.x, *rows.codes]
    columns += [column for extra in rows.extras().values() for column in extra]
    if data.censored is not None:
        columns.append(data.censored)
    sums = [f"{column @ weights:.9g} {(column * weights) @ column:.9g}" for column in columns]
    priors = sorted((name, str(prior)) for name, prior in request.priors.given.items())
    options = request.method, request.own_noise, request.effects_df, request.seed
    model = request.formula.text, request.family, request.likelihood.link.name, priors, options
    digest = hashlib.sha256(repr((as_number(seed), model, sums)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
