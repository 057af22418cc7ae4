"""Whether a posterior is integrated or sampled."""

import sys

from partialpool.errors import InputError
from partialpool.inference.posterior import Posterior, integrate_model
from partialpool.model.base import Approximate, Family, Model
from partialpool.numerics import costs
from partialpool.spec.options import DEFAULT_LIMIT

_POOR_ESS = 0.3
_DRAW_ERROR = 5.0  # in SDs, of a tail quantile from one independent draw


def posterior_of(model: Model) -> Posterior:
    if not isinstance(model, Family):
        return integrate_model(model)
    if model.request.method == "nuts" or model.obstacle:
        return _sample(model, "" if model.request.method == "nuts" else model.obstacle, None)
    found = integrate_model(model)
    accuracy = found.accuracy
    if isinstance(found.model, Approximate):
        # Where the rows are many, the sampler's own error would be the larger one.
        draws = (
            costs.SAMPLER_WORK
            / (len(model.data.y) + costs.GRADIENT_ROWS)
            / costs.GRADIENTS_PER_DRAW
        )
        if accuracy.met or accuracy.error < _DRAW_ERROR / draws**0.5:
            return found
        return _sample(model, "expectation propagation did not reach the tolerance", found)
    poor = accuracy.ess is not None and (accuracy.ess < _POOR_ESS or accuracy.error > DEFAULT_LIMIT)
    if not accuracy.met and poor and model.has_joint:
        return _sample(model, "importance sampling did not reach the tolerance", found)
    return found


def _sample(model: Family, reason: str, fallback: Posterior | None) -> Posterior:
    from partialpool.inference.nuts import sample_model  # compiled, so only when needed
    from partialpool.mcmc.samplers import INSTALL, has_nuts

    if reason and not has_nuts():
        if fallback is not None:
            return fallback
        raise InputError(f"This model needs NUTS, because {reason}. Install it with: {INSTALL}.")
    if reason:
        print(f"partialpool: sampling by NUTS, because {reason}.", file=sys.stderr)
    sampled = sample_model(model, reason)
    if (
        fallback is not None
        and not sampled.accuracy.met
        and sampled.accuracy.error > fallback.accuracy.error / 2
    ):
        return fallback
    return sampled
