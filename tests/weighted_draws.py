"""The posterior of a small GLMM by importance sampling, with no code in common with partialpool.

The hyperparameters are drawn as normal scores of their priors, and given them the coefficients and
the standardised effects. Both come from scrambled Sobol points, so that independent replicates
measure the error. The proposal only sets that error: the weights use the exact densities.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, softmax
from scipy.stats import qmc

_ANCHORS = 128  # hyperparameters at which the proposal is fitted to the rows
_OUTER, _INNER = 2048, 32  # in a replicate: hyperparameters, and the effects drawn for each
_SHARPEST = 1e3  # precision of a site, which at a far anchor could grow without end
_STRETCH = 0.3
_WIDTHS = np.array(
    [1, 1, 1, 1, 1, 1.3, 1.3, 1.8]
)  # the wide ones keep rare weights from growing huge
_GRID = np.linspace(-5, 5, 21)[:, None, None]


@dataclass(frozen=True)
class SmallGlmm:
    """eta = design @ (scales * z), where z is standard normal. theta has the hyperparameters last."""

    design: np.ndarray  # (rows, d)
    priors: list  # of theta, as frozen scipy distributions
    scales: Callable  # theta (K, D) -> (K, d)
    log_density: Callable  # eta (..., K, rows), theta -> each row's, up to a constant
    values: Callable  # scales * z (M, K, d), theta -> (values, M, K)

    def theta(self, scores):
        shares = ndtr(scores.clip(-7, 7)).T
        return np.column_stack([p.ppf(u) for p, u in zip(self.priors, shares, strict=True)])


class Proposal(NamedTuple):
    centre: np.ndarray  # of the hyperparameters' scores
    root: np.ndarray
    anchors: np.ndarray  # (anchors, D), in the units of that root
    sites: np.ndarray  # (2, anchors, rows): a normal stand-in for each row, as precision and shift


def _sobol_normals(rng, count, dimension):
    return ndtri(qmc.Sobol(dimension, seed=rng).random(count) + 2.0**-31)


def _outer_points(rng, count, dimension):
    """Normal points with stretched tails, and their log density up to a constant."""
    normal = _sobol_normals(rng, count, dimension)
    stretched = _STRETCH * normal
    return np.sinh(stretched) / _STRETCH, -(normal**2 / 2 + np.log(np.cosh(stretched))).sum(axis=1)


def _inner_points(rng, count, dimension):
    """(_OUTER, count, d) from a mixture of normals, and their log density up to a constant."""
    normal = _sobol_normals(rng, _OUTER * count, 1 + dimension).reshape(_OUTER, count, -1)
    normal = rng.permutation(normal)  # two Sobol sequences in one order would depend on each other
    points = normal[..., 1:] * _WIDTHS[(ndtr(normal[..., :1]) * len(_WIDTHS)).astype(int)]
    squares = (points**2).sum(axis=2)
    densities = sum(np.exp(-squares / (2 * width**2)) / width**dimension for width in _WIDTHS)
    return points, np.log(densities)


def _normal(model, scales, sites):
    """The mean and covariance of z under these sites."""
    design = model.design * scales[:, None]
    transposed = design.swapaxes(1, 2)
    covariance = np.linalg.inv(transposed * sites[0][:, None] @ design + np.eye(scales.shape[1]))
    return (covariance @ (transposed @ sites[1][..., None]))[..., 0], covariance


def _proposal(model, centre, root, rng):
    """Each row's site matches the moments of its eta."""
    anchors = _outer_points(rng, _ANCHORS, len(centre))[0]
    theta = model.theta(centre + anchors @ root.T)
    possible = np.isfinite(model.log_density(np.zeros((_ANCHORS, 1)), theta).sum(axis=1))
    anchors, theta = anchors[possible], theta[possible]
    scales = model.scales(theta)
    design = model.design * scales[:, None]
    sites = np.zeros((2, len(anchors), len(model.design)))
    sites[0] = 1
    for _ in range(20):
        z, covariance = _normal(model, scales, sites)
        mean, variance = (design @ z[..., None])[..., 0], (design @ covariance * design).sum(axis=2)
        eta = mean + np.sqrt(variance) * _GRID
        logs = model.log_density(eta, theta) - (sites[1] - sites[0] * eta / 2) * eta - _GRID**2 / 2
        masses = softmax(np.fmax(logs, -1e12), axis=0)
        new_mean = (masses * eta).sum(axis=0)
        new_variance = (masses * (eta - new_mean) ** 2).sum(axis=0).clip(variance / 4, 2 * variance)
        change = np.clip(1 / new_variance - 1 / variance, -sites[0], _SHARPEST - sites[0])
        sites += 0.4 * np.array([change, (new_mean - mean) / variance + change * new_mean])
    return Proposal(centre, root, anchors, sites)


def _draw(model, proposal, rng, inner):
    """The hyperparameters' scores (K, D), scales * z (inner, K, d), and the weights (inner, K)."""
    standard, log_outer = _outer_points(rng, _OUTER, len(proposal.centre))
    scores = proposal.centre + standard @ proposal.root.T
    theta = model.theta(scores)
    scales = model.scales(theta)
    nearest = ((proposal.anchors**2).sum(axis=1) - 2 * standard @ proposal.anchors.T).argmin(axis=1)
    mean, covariance = _normal(model, scales, proposal.sites[:, nearest])
    root = np.linalg.cholesky(covariance)
    points, log_inner = _inner_points(rng, inner, scales.shape[1])
    z = mean + (points @ root.swapaxes(1, 2)).swapaxes(0, 1)
    logs = np.array([model.log_density(each @ model.design.T, theta).sum(1) for each in z * scales])
    logs -= (z**2).sum(axis=2) / 2 + log_inner.T
    logs += np.log(np.einsum("kii->ki", root)).sum(axis=1) - (scores**2).sum(axis=1) / 2 - log_outer
    return scores, z * scales, softmax(np.fmax(logs, -np.inf))


def _summary(values, weights, probabilities):
    mean, order = values @ weights, np.argsort(values)
    below = np.cumsum(weights[order]) - weights[order] / 2
    sd = np.sqrt((values - mean) ** 2 @ weights)
    return [mean, sd, *np.interp(probabilities, below, values[order])]


def replicates(model, probabilities, rng):
    """Without end, independent estimates (2 + P, D + values) of means, SDs and quantiles."""
    dimension = len(model.priors)
    proposal = _proposal(model, np.zeros(dimension), np.eye(dimension), rng)
    for _ in range(2):
        scores, _, weights = _draw(model, proposal, rng, inner=8)
        weights = weights.sum(axis=0)
        covariance = np.atleast_2d(np.cov(scores.T, aweights=weights))
        proposal = _proposal(model, weights @ scores, 1.2 * np.linalg.cholesky(covariance), rng)
    while True:
        scores, latent, weights = _draw(model, proposal, rng, _INNER)
        theta = model.theta(scores)
        of_values = [
            _summary(values.ravel(), weights.ravel(), probabilities)
            for values in model.values(latent, theta)
        ]
        of_theta = [_summary(values, weights.sum(axis=0), probabilities) for values in theta.T]
        yield np.array(of_theta + of_values).T
