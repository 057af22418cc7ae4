"""How far new groups spread a row's linear predictor, and rules that average over them."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtr, stdtrit

from partialpool.data.reduced import Linear
from partialpool.engines.base import Engine
from partialpool.numerics.arrays import Floats, Ints
from partialpool.terms.base import Term

# Gauss-Hermite rules, and for all but the last the SD up to which each is good to about 1e-5, in
# units of the width over which the link bends.
_NODES = (5, 9, 17, 33, 65)
_LARGEST_SDS = (0.7, 1.3, 2.0, 3.0)


def spreading_terms(engine: Engine) -> list[Term]:
    """Those that add to eta. In a conjugate family, eta already gives the population's mean."""
    return [] if engine.model.conjugate else engine.model.terms.varying


def term_variances(engine: Engine, term: Term, theta: Floats, new_rows: Linear) -> Floats:
    """(K, M): of the term's part of eta, in rows whose groups are all new."""
    values = engine.model.terms.values(term, engine.of_model(theta))
    design = term.design(new_rows, values)
    loadings = term.root(values).swapaxes(1, 2) @ design.z
    return np.asarray(np.square(design.shares).sum(axis=1) * np.square(loadings).sum(axis=1))


@cache
def _rule(nodes: int, df: float | None) -> tuple[Floats, Floats]:
    """For a standard normal, or for a Student-t at the same quantiles."""
    scores, weights = hermegauss(nodes)
    if df:
        scores = -np.sign(scores) * stdtrit(df, ndtr(-np.abs(scores)))
    return scores, weights / weights.sum()


def rules_for(engine: Engine, sds: Floats) -> Iterator[tuple[Ints, Floats, Floats]]:
    """For SDs (K, M) of eta: some of the K draws at a time, with scores and weights that suit them."""
    df = engine.request.effects_df
    width = getattr(engine.likelihood.link, "width", 1.0)
    kinds = np.searchsorted(_LARGEST_SDS, sds.max(axis=1) / width)
    if df:  # Its tails reach much further.
        kinds = np.minimum(kinds + 2, len(_LARGEST_SDS))
    for kind in np.unique(kinds):
        yield np.flatnonzero(kinds == kind), *_rule(_NODES[kind], df)
