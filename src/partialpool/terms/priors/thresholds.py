"""The thresholds of an ordinal response, as a centre and the gaps between them.

The centre is minus the intercept, which the engines integrate out like any coefficient. Normal
priors on the thresholds split into one on the centre and one on their distances from it.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from partialpool.errors import InputError, listing
from partialpool.numerics.arrays import Floats
from partialpool.spec.priors import Prior, known
from partialpool.terms.priors.space import Parameter


def _log_chance_of_order(means: Floats, sds: Floats) -> float:
    """That independent normal variables come out rising."""
    x = np.sort((means + sds * np.linspace(-6, 6, 601)[:, None]).ravel())
    below = np.ones(len(x))  # the chance that those so far rise, and all lie below x
    for cdf in ndtr((x[:, None] - means) / sds).T:
        below = np.append(0, np.cumsum(np.diff(cdf) * (below[1:] + below[:-1]) / 2))
    return math.log(below[-1] + 1e-300)


class Thresholds:
    """Its values are each one's distance from the centre."""

    def __init__(self, printed: Sequence[Parameter], guess: Floats) -> None:
        self.printed = list(printed)
        self.width = len(printed)
        self.guess = guess
        self.parameters: list[Parameter] = []
        priors = [parameter.prior for parameter in printed if parameter.prior]
        if len({(prior.kind, prior.default) for prior in priors}) > 1:
            raise InputError(
                f"{listing(p.name for p in printed)} go together: give them all a normal prior, "
                "all a flat one, or a number each."
            )
        self.intercept = priors[0]  # the intercept's prior, as it follows from theirs
        self.known = priors[0].known is not None
        self.axes = [] if self.known else ["log"] * (self.width - 1)
        # The distances' log prior is constant - precisions @ (distances - means)^2 / 2.
        self.means = np.zeros(self.width)
        self.precisions = np.zeros(self.width)
        self.constant = 0.0
        self.shares = np.full(self.width, 1 / self.width)  # of each in the centre
        if self.known:
            self.guess = np.array([prior.known for prior in priors])
            if (np.diff(self.guess) <= 0).any():
                raise InputError(f"{listing(p.name for p in printed)} must rise in that order.")
            self.intercept = known(-self.guess.mean())
        elif self.intercept.kind == "normal":
            means, sds = np.transpose([prior.arguments for prior in priors])
            self.precisions = sds**-2
            self.shares = self.precisions / self.precisions.sum()
            sd = self.precisions.sum() ** -0.5  # of the centre
            self.means = means - self.shares @ means
            self.intercept = Prior("normal", (-self.shares @ means, sd), default=priors[0].default)
            self.constant = math.log(sd) - np.log(sds).sum() - _log_chance_of_order(means, sds)
            self.constant -= (self.width - 1) * math.log(2 * math.pi) / 2

    def decode_plugin(self, u: Floats) -> Floats:
        gaps = np.exp(u) if self.axes else np.diff(self.guess) + np.zeros((len(u), 1))
        places = np.cumsum(np.pad(gaps, [(0, 0), (1, 0)]), axis=1)
        return np.asarray(places - (places @ self.shares)[:, None])

    def decode(self, u: Floats) -> tuple[Floats, Floats]:
        values = self.decode_plugin(u)
        squares = (values - self.means) ** 2 @ self.precisions
        return values, self.constant + u.sum(axis=1) - squares / 2

    def start(self, stretch: float, plugin: bool) -> Floats:
        return np.log(np.diff(self.guess))[: len(self.axes)]

    def report(self, values: Floats) -> Floats:
        return values.T[:0]

    def smooth(self, values: Floats) -> Floats:
        return np.log(np.diff(values, axis=1)).T
