"""A short calibration, which finds gross errors only. `make calibrate` runs the full one."""

import numpy as np
import pytest
from calibration import DRAWS, SCENARIOS, calibrate, failures, judge, too_narrow
from scipy import stats

REPLICATES = 60  # a mean z^2 of 0.25, from twice the width, is then over 3 SEs below its bound


@pytest.mark.parametrize("name", SCENARIOS)
def test_posterior_is_calibrated_and_a_wrong_width_would_show(name):
    checks, warned = calibrate(name, REPLICATES, tolerance=0.25)
    assert not failures(checks[1])
    assert not warned
    assert failures(checks[2])
    assert failures(checks[0.5])


def test_plug_in_intervals_are_too_narrow():
    assert too_narrow(calibrate("known-errors", 150, "ml")[0][1])


@pytest.mark.parametrize(
    ("shift", "width", "right"), [(0, 1, True), (0.3, 1, False), (0, 0.8, False), (0, 1.3, False)]
)
def test_checks_find_a_wrong_posterior(shift, width, right):
    below = stats.norm(shift, width).cdf(stats.norm.ppf((np.arange(1000) + 0.5) / 1000))
    checks = judge([{"x": min(int(p * (DRAWS + 1)), DRAWS)} for p in below], [{}] * 1000)
    assert (not failures(checks)) == right
