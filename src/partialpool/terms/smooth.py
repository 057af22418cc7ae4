"""The penalty of each s(x): its bends' coefficients are independent normals with one SD."""

import math

import numpy as np

from partialpool.data.reduced import Reduced
from partialpool.numerics.arrays import Floats, consecutive
from partialpool.spec.priors import Prior, Priors
from partialpool.terms.space import Parameter, Scale, Space

_WIGGLY = 4.0  # a curve with several bends needs an SD so many times its own size
_LEAST = 1e-7  # of the blur: an SD that stands for zero


class Smooths:
    def __init__(
        self, data: Reduced, given: Priors, usual: Prior, noise: float, fitted: Floats | None = None
    ) -> None:
        """`usual` is the default prior on a group SD, and `noise` the error of the overall mean.

        The bends' coefficients may have been roughly `fitted`.
        """
        self.spans = consecutive(map(len, data.design.smooths.values()))
        self.count = len(data.design.bends)
        self.scales: list[Scale] = []
        squares = data.linear.with_bends(self.count)[: self.count] ** 2 @ data.row_weights
        for label, span in zip(data.design.smooths, self.spans, strict=True):
            name, size = f"sd({label})", math.sqrt(squares[span].sum()) or 1.0
            wider = usual.times(_WIGGLY / size)
            prior, width = given.find(name, "sd", "scale") or wider, wider.arguments[-1]
            blur, guess = noise / (math.sqrt(squares[span].max()) or 1.0), width / 20
            if fitted is not None:
                guess = min(math.sqrt(fitted[span] ** 2 @ squares[span]) / size**2, width)
            self.scales.append(Scale(Parameter(name, prior, "sd"), max(guess, blur), blur))

    def sds(self, space: Space, theta: Floats) -> Floats:
        """(K, bends)"""
        found = np.empty((len(theta), self.count))
        for scale, span in zip(self.scales, self.spans, strict=True):
            found[:, span] = np.maximum(space.of(scale, theta), _LEAST * scale.blur)
        return found

    def decay(self, grown: tuple[Scale, ...]) -> int:
        """Each bend costs a power as its SD grows."""
        pairs = zip(self.scales, self.spans, strict=True)
        return sum(span.stop - span.start for scale, span in pairs if scale in grown)

    def given_priors(self) -> dict[str, Prior]:
        """The user's, for another pooling."""
        return {s.parameters[0].name: s.prior for s in self.scales if not s.prior.default}
