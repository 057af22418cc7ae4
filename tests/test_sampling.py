"""Importance sampling from a poor first proposal, on densities whose integrals are known."""

import numpy as np
import pytest

from partialpool.integrate.importance import sampling
from partialpool.integrate.importance.proposal import first_proposal
from partialpool.integrate.modes import Mode
from partialpool.integrate.target import Target

D = 8


def sampler_for(log_density):
    """Its first proposal is a standard normal."""
    linear = np.zeros(D, bool)
    target = Target(
        log_density=log_density,
        log_prior=lambda points: np.zeros(len(points)),
        smooth=np.transpose,
        starts=np.zeros((1, D)),
        logarithmic=linear,
        logistic=linear,
        order=np.arange(D),
        report=lambda points: points.T[:1],
        moments=np.full(1, 2),
        floors=np.zeros(1),
        watch=lambda points: points.T[:0],
        influence=lambda nodes: np.zeros((0, len(nodes))),
        regular=False,
        cost=1e-6,
    )
    return sampling.Sampler(target, first_proposal(target, [Mode(np.zeros(D), 0, np.eye(D))]), 0)


def narrow(sd):
    return lambda points: -np.square((points - 1) / sd).sum(axis=1) / 2 - D * np.log(sd)


def test_a_proposal_that_one_fit_leaves_poor_is_fitted_again(monkeypatch):
    sample, error = sampler_for(narrow(0.15)).sample(0.02)
    assert sample.log_value == pytest.approx(D / 2 * np.log(2 * np.pi), abs=error)
    monkeypatch.setattr(sampling, "_REFIT_SIZES", sampling._REFIT_SIZES[:1])
    monkeypatch.setattr(sampling, "_MAX_POINTS", 3 * sample.log_weights.size)
    assert sampler_for(narrow(0.15)).sample(0.02)[1] > 0.02 > error


@pytest.mark.filterwarnings("error")
def test_a_spike_that_no_point_finds_ends_soon_with_an_infinite_error():
    sample, error = sampler_for(narrow(1e-4)).sample(0.02)
    assert error == np.inf
    assert sample.log_weights.size < 100_000
