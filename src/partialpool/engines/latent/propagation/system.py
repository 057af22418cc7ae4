"""A model as one linear system: each row's eta is a sum of standard effects and the coefficients gamma.

gamma starts with the splines' penalised coefficients. The prior of each of those is one more row, as is
that of each fixed coefficient whose prior is not normal.
"""

import math

import numpy as np

from partialpool.data.reduced import Linear
from partialpool.engines.latent.propagation.normal import CoefficientPrior
from partialpool.engines.latent.propagation.rows import SiteRows
from partialpool.engines.latent.propagation.sites import Propagation, Setting
from partialpool.model.glmm import Glmm
from partialpool.numerics.arrays import Floats
from partialpool.solvers.base import Design, Effects, Sums
from partialpool.solvers.iterative.solver import IterativeSolver
from partialpool.solvers.sparse.solver import SparseSolver
from partialpool.solvers.weighted import WeightedSolver
from partialpool.spec.priors import default


class System:
    def __init__(self, model: Glmm, iterate: bool) -> None:
        data = model.measured
        coefficients = model.coefficients
        self.model = model
        penalised = len(data.design.penalised)
        self.penalised = penalised
        self.basis = coefficients.basis.after(penalised)
        self.guess = np.pad(coefficients.guess, (penalised, 0))
        self.printed = self.basis.transform[penalised:]  # the fixed coefficients, as sums of gamma

        x = np.vstack([data.linear.with_penalised(penalised)[:penalised], coefficients.x])
        offset = coefficients.offset
        outcomes = data.outcomes
        if model.derived and model.pinned:
            kept, outcomes = model.pooled_rows
            x = x[:, kept]
            offset = offset[kept]
        self.data_rows = len(offset)

        on_priors = np.pad(coefficients.rows, [(0, 0), (penalised, 0)])
        prior, with_sites = _normal_prior(model, on_priors)
        prior_rows = np.vstack([on_priors[with_sites], np.eye(penalised, len(x))])
        effects = [_padded(term.effects, len(prior_rows)) for term in model.terms.varying]
        columns = np.hstack([x, prior_rows.T])
        self.solver: WeightedSolver
        if iterate:
            self.solver = IterativeSolver(effects, columns, model.request.seed)
        else:
            self.solver = SparseSolver(effects, columns)

        guessed_sds = model.terms.spline_sds(model.space.values(model.space.start()[None]))[0]
        priors = [coefficients.priors[i] for i in with_sites]
        priors += [default("normal", 0, sd) for sd in guessed_sds]
        if len(prior_rows):
            # The priors' rows need some outcome, so they repeat the first. Their densities ignore it.
            outcomes = outcomes.take(np.pad(np.arange(len(offset)), (0, len(prior_rows))))
        offsets = np.concatenate([offset, coefficients.origins[with_sites], np.zeros(penalised)])
        own_columns = data.linear.own
        if own_columns is not None:
            own_columns = np.pad(own_columns, [(0, 0), (0, len(prior_rows))])
        self.rows = SiteRows(outcomes, offsets, priors, model.own, own_columns)
        self.propagation = Propagation(self.rows, prior, self.solver)
        self.rough_etas = None
        if model.rough:
            self.rough_etas = np.append(model.rough.eta - offset, prior_rows @ self.guess)

    def setting(self, theta: Floats) -> Setting:
        own_columns = np.hstack([self.model.own_values(theta), self.model.terms.spline_sds(theta)])
        return Setting(self.model.terms.priors(theta), own_columns)

    def sums(self, theta: Floats, rows: Linear) -> tuple[Sums, Floats]:
        """These rows' etas, as sums of the effects and gamma, and a constant to add to each."""
        x = rows.with_penalised(self.penalised)
        sums = Sums(self.model.terms.designs(rows, theta), self.basis.transform.T @ x)
        return sums, self.basis.origin @ x + rows.offset


def _padded(effects: Effects, added: int) -> Effects:
    """The same effects, with `added` more rows that load on none of them."""
    if not added:
        return effects
    levels, shares, z = effects.rows
    widths = [(0, 0), (0, added)]
    return effects._replace(rows=Design(np.pad(levels, widths), shares, np.pad(z, widths)))


def _normal_prior(model: Glmm, on_priors: Floats) -> tuple[CoefficientPrior, list[int]]:
    """The normal priors as one prior on gamma, and the coefficients whose priors need a site instead.

    Prior i is on on_priors[i] @ gamma.
    """
    coefficients = model.coefficients
    plugged = model.request.method == "ml"
    kinds = ["flat" if plugged else prior.kind for prior in coefficients.priors]
    normal = [i for i, kind in enumerate(kinds) if kind == "normal"]
    means, sds = np.reshape([coefficients.priors[i].arguments for i in normal], (-1, 2)).T
    rows = on_priors[normal] / sds[:, None]
    scores = (means - coefficients.origins[normal]) / sds
    constant = model.measured.log_constant + (0 if plugged else coefficients.log_jacobian)
    constant -= scores @ scores / 2 + np.log(sds * math.sqrt(2 * math.pi)).sum()
    with_sites = [i for i, kind in enumerate(kinds) if kind not in ("flat", "normal")]
    return CoefficientPrior(rows.T @ rows, scores @ rows, float(constant), plugged), with_sites
