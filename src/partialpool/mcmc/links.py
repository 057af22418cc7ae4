"""The part of the joint density that a prior precision Q adds to that of independent effects e:

    (log det Q - e' (Q - I) e) / 2

Its gradient in the hyperparameters of Q is a finite difference, as for a family's own parameters.
"""

import numpy as np

from partialpool.numerics.arrays import Floats, sum_by
from partialpool.terms.base import Term

_STEP = 1e-6


class Links:
    def __init__(self, term: Term, axes: slice, effects: slice) -> None:
        """The term has these `axes` among the hyperparameters, and these places among the effects."""
        assert term.links is not None
        self.term = term
        self.first, self.second = term.links
        self.axes = axes
        self.effects = effects
        self.sd_axes = sum(len(scale.axes) for scale in term.scales)  # which Q does not depend on
        count = axes.stop - axes.start
        # The first row is the point itself, and each of the others nudges one axis of Q.
        self.nudges = _STEP * np.pad(np.eye(count)[self.sd_axes :], [(1, 0), (0, 0)])
        self.constant = None  # Q, if no hyperparameter changes it
        if count == self.sd_axes:
            self.constant = term.precision(term.space.values(self.nudges))

    def add(self, point: Floats, standard: Floats, pulls: Floats, gradient: Floats) -> float:
        """Fills in its `pulls` and its hyperparameters' `gradient`, and gives its value."""
        term = self.term
        e = standard[self.effects]
        precision = self.constant or term.precision(
            term.space.values(point[self.axes] + self.nudges)
        )
        assert precision is not None
        first = e[self.first]
        second = e[self.second]
        links = precision.links[0]
        pulls[self.effects] = (precision.diagonal[0] - 1) * e
        pulls[self.effects] += sum_by(self.first, links * second, len(e))
        pulls[self.effects] += sum_by(self.second, links * first, len(e))
        squares = precision.diagonal @ (e * e) + 2 * precision.links @ (first * second)
        values = (precision.log_determinant - squares) / 2
        gradient[self.axes.start + self.sd_axes : self.axes.stop] = (values[1:] - values[0]) / _STEP
        return float(values[0] + e @ e / 2)
