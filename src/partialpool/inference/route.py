"""Whether a posterior is integrated or sampled."""

from partialpool.errors import InputError
from partialpool.inference.posterior import Posterior, integrate_model
from partialpool.models.base import Family, Model
from partialpool.spec.request import NUTS_TOLERANCE

_POOR_ESS = 0.3


def posterior_of(model: Model) -> Posterior:
    if not isinstance(model, Family):
        return integrate_model(model)
    if model.request.method == "nuts" or model.obstacle:
        return _sample(model, "" if model.request.method == "nuts" else model.obstacle, None)
    exact = integrate_model(model)
    accuracy = exact.accuracy
    if (
        not accuracy.met
        and accuracy.ess is not None
        and (accuracy.ess < _POOR_ESS or accuracy.error > NUTS_TOLERANCE)
    ):
        return _sample(model, "importance sampling did not reach the tolerance", exact)
    return exact


def _sample(model: Family, reason: str, fallback: Posterior | None) -> Posterior:
    from partialpool.inference.nuts import sample_model  # compiled, so only when needed
    from partialpool.inference.samplers import INSTALL, has_nuts

    if reason and not has_nuts():
        if fallback is not None:
            return fallback
        raise InputError(f"This model needs NUTS, because {reason}. Install it with: {INSTALL}.")
    sampled = sample_model(model, reason)[1]
    if fallback is not None and sampled.accuracy.error > fallback.accuracy.error / 2:
        return fallback
    return sampled
