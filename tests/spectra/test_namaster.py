"""Parity with NaMaster. With DEEPSEP_REQUIRE_NAMASTER set, as in CI, these tests cannot skip."""

import os
import subprocess
import sys

import numpy as np
import pytest

import deepsep
from deepsep.sky.sphere import Sphere
from deepsep.spectra.config import EstimatorConfig
from deepsep.spectra.estimator import build_bin_membership, compute_d_ell_factor

if os.environ.get("DEEPSEP_REQUIRE_NAMASTER"):
    import pymaster
else:
    pymaster = pytest.importorskip("pymaster")

SPHERE = Sphere(64)


@pytest.fixture
def values(rng):
    return SPHERE.synthesize_maps(
        SPHERE.draw_gaussian_modes(1000 / compute_d_ell_factor(191).clip(1), rng)
    )


@pytest.fixture
def mask():
    return 1.0 * (
        np.abs(SPHERE.compute_unit_vectors()[2] - 0.2 * SPHERE.compute_unit_vectors()[0]) > 0.2
    )


@pytest.mark.parametrize("settings", [{}, {"apodize_arcmin": 0}, {"estimator": "polspice"}])
def test_engines_agree_and_default_to_namaster(values, mask, settings):
    settings |= {"mask": mask, "unit": "uK", "fwhm_arcmin": 60}
    namaster_result = deepsep.power_spectrum(values, **settings)
    ducc0_result = deepsep.power_spectrum(values, engine="ducc0", **settings)
    assert (namaster_result.table.meta["engine"], ducc0_result.table.meta["engine"]) == (
        "namaster",
        "ducc0",
    )
    for name in ("D_ell", "D_ell_error"):
        np.testing.assert_allclose(namaster_result.table[name], ducc0_result.table[name], rtol=1e-9)
    np.testing.assert_allclose(namaster_result.windows, ducc0_result.windows, atol=1e-9)


def test_bandpowers_and_covariance_match_namaster_pipeline(values, mask):
    weights = pymaster.mask_apodization(mask, 5, "C2")
    estimator = EstimatorConfig(bin_width=19, lmax=191).build_estimator(
        weights, SPHERE, np.ones(192)
    )
    values -= estimator.basis.fit_offset(values, weights)
    field = pymaster.NmtField(weights, [values], n_iter=0)
    edges = estimator.bin_edges
    bins = pymaster.NmtBin.from_edges(edges[:-1], edges[1:], is_Dell=True)
    workspace = pymaster.NmtWorkspace.from_fields(field, field, bins)
    coupled = pymaster.compute_coupled_cell(field, field)
    expected = workspace.decouple_cell(coupled)[0]
    power = estimator.compute_auto_power(values)
    # NaMaster models neither the dipole subtraction, which changes the first bin, nor aliasing,
    # which begins at 2 nside.
    np.testing.assert_allclose(estimator.compute_bandpowers(power)[1:7], expected[1:7], rtol=3e-3)

    binned_cl = expected @ build_bin_membership(edges, 191) / compute_d_ell_factor(191).clip(0.1)
    spectra = [workspace.couple_cell([binned_cl]) / np.mean(weights**2)] * 4
    covariance_workspace = pymaster.NmtCovarianceWorkspace.from_fields(field, field)
    expected_covariance = covariance_workspace.gaussian_covariance(*spectra, workspace)
    actual_covariance = estimator.compute_gaussian_covariance(power, power, power)
    np.testing.assert_allclose(
        np.diag(actual_covariance)[1:7] ** 0.5, np.diag(expected_covariance)[1:7] ** 0.5, rtol=0.02
    )


def test_namaster_imports_after_tensorflow():
    """In a conda environment, importing TensorFlow before NumPy breaks compiled libraries."""
    script = "import deepsep; deepsep.load('planck-y').network; import pymaster, scipy.optimize"
    subprocess.run([sys.executable, "-c", script], check=True)
