"""The bias correction and the reference spectra against published values."""

import numpy as np
import pytest

from benchmarks.shared import PLANCK_THEORY, PLANCK_TT
from deepsep.io.reference_spectra import load_planck_bandpowers, read_theory_spectrum
from deepsep.sky.fiducial import load_fiducial_d_ell
from deepsep.spectra.correction import compute_mean_absolute_bias, fit_petroff_factor


def test_fit_petroff_factor_reproduces_published_coefficients_and_biases(shared):
    with np.load(shared / "reference/petroff/spectra-bias.npz") as archive:
        true_spectra, recovered = archive["ref_map_cls"], 1e12 * archive["train_sim_cl_sets"]
    factor = fit_petroff_factor(true_spectra, recovered)
    np.testing.assert_allclose(factor, [-1.11711836e-07, 8.41279184e-05, 1.00748066], rtol=1e-8)
    true_spectra, recovered = true_spectra[:, 2:900], recovered[:, 2:900]
    corrected = recovered * np.polyval(factor, np.arange(2, 900))
    biases = [
        100 * compute_mean_absolute_bias(true_spectra, spectra)
        for spectra in (recovered, corrected)
    ]
    assert biases == pytest.approx([1.600, 0.276], abs=5e-4)


def test_packaged_reference_spectra_match_planck_release(shared):
    np.testing.assert_allclose(
        load_fiducial_d_ell()[2:2001], read_theory_spectrum(PLANCK_THEORY)[2:2001], rtol=5e-3
    )
    published = np.loadtxt(PLANCK_TT)[: 33 * 75, :2].reshape(75, 33, 2).mean(axis=1)
    np.testing.assert_allclose(load_planck_bandpowers()[:2].T, published, rtol=1e-4)
