"""Whether a posterior is integrated or sampled."""

import sys

from partialpool.engines.base import Approximate, Collapsed, Engine
from partialpool.errors import InputError
from partialpool.inference.posterior import Posterior, integrate_engine
from partialpool.numerics import costs
from partialpool.spec.options import DEFAULT_LIMIT

_POOR_ESS = 0.3
_DRAW_ERROR = 5.0  # in SDs, of a tail quantile from one independent draw


def posterior_of(engine: Collapsed) -> Posterior:
    if not isinstance(engine, Engine):
        return integrate_engine(engine)
    if engine.request.method == "nuts" or engine.obstacle:
        return _sample(engine, "" if engine.request.method == "nuts" else engine.obstacle, None)
    found = integrate_engine(engine)
    accuracy = found.accuracy
    if isinstance(found.engine, Approximate):
        # Where the rows are many, the sampler's own error would be the larger one.
        draws = (
            costs.SAMPLER_WORK
            / (len(engine.data.y) + costs.GRADIENT_ROWS)
            / costs.GRADIENTS_PER_DRAW
        )
        if accuracy.met or accuracy.error < _DRAW_ERROR / draws**0.5:
            return found
        return _sample(engine, "expectation propagation did not reach the tolerance", found)
    poor = accuracy.ess is not None and (accuracy.ess < _POOR_ESS or accuracy.error > DEFAULT_LIMIT)
    if not accuracy.met and poor and engine.has_joint:
        return _sample(engine, "importance sampling did not reach the tolerance", found)
    return found


def _sample(engine: Engine, reason: str, fallback: Posterior | None) -> Posterior:
    from partialpool.inference.nuts import sample_engine  # compiled, so only when needed
    from partialpool.mcmc.samplers import INSTALL, has_nuts

    if reason and not has_nuts():
        if fallback is not None:
            return fallback
        raise InputError(f"This model needs NUTS, because {reason}. Install it with: {INSTALL}.")
    if reason:
        print(f"partialpool: sampling by NUTS, because {reason}.", file=sys.stderr)
    sampled = sample_engine(engine, reason)
    if (
        fallback is not None
        and not sampled.accuracy.met
        and sampled.accuracy.error > fallback.accuracy.error / 2
    ):
        return fallback
    return sampled
