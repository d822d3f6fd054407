"""The calibration of the residual network's predicted uncertainty."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepsep.methods.residual.calibration import fit_sigma_calibration


@settings(max_examples=10)
@given(st.floats(0.3, 3), st.floats(-0.08, 0.2))
def test_calibration_recovers_scale_and_growth_of_gaussian_errors(scale, growth):
    rng = np.random.default_rng(0)
    sigmas = np.exp(rng.exponential(0.7, 100_000))
    fitted = fit_sigma_calibration(rng.normal(0, scale * sigmas ** (1 + growth)), sigmas)
    assert fitted == (pytest.approx(scale, rel=0.02), pytest.approx(growth, abs=0.015))


def test_calibration_scales_a_constant_sigma_to_the_errors(rng):
    scale, growth = fit_sigma_calibration(rng.normal(0, 6, 100_000), np.full(100_000, 2.0))
    assert scale * 2 ** (1 + growth) == pytest.approx(6, rel=0.02)
