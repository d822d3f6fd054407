"""The annular covariance kernel of the needlet ILC of Compton y."""

from dataclasses import replace

import healpy as hp
import numpy as np
import pytest

import deepsep
from benchmarks import nilc_response
from deepsep.ilc.nilc import NilcConfig, compute_needlet_ilc
from deepsep.sky.responses import compute_band_response


@pytest.fixture(scope="module")
def patches():
    return nilc_response.simulate_patches(5)


@pytest.fixture(scope="module")
def full_sky():
    return deepsep.simulate_sky(
        signal="y", instrument="planck-hfi", nside=64, fwhm_arcmin=120, cosmologies=1
    )


def test_cluster_loss_on_images_is_below_one_percent(patches, hfi):
    pixels = nilc_response.get_pixels(patches[0].sky.geometry, [(0.25, 0.25), (0.75, 0.75)])
    clusters = ((2, 2e-6), (12, 1e-5), (48, 6e-5))
    response = compute_band_response("y", hfi)
    losses = [
        nilc_response.measure_losses(patch.sky, response, pixels, clusters) for patch in patches
    ]
    # The Y of a cluster like Coma scatters by 2 % between patches, because of the noise in each.
    standard_errors = np.std(losses, axis=0, ddof=1) / np.sqrt(len(losses))
    assert (np.abs(np.mean(losses, axis=0)) < 0.01 + standard_errors).all()
    assert np.abs(np.array(losses)[:, :2]).max() < 0.01


def test_cluster_loss_on_sphere_is_below_one_percent(full_sky, hfi):
    longitudes, latitudes = np.meshgrid(np.arange(0, 360, 45), [-60, -35, 35, 60])
    pixels = hp.ang2pix(64, longitudes.ravel(), latitudes.ravel(), lonlat=True)
    clusters = ((20, 2e-7), (150, 1e-5))
    losses = nilc_response.measure_losses(
        full_sky.sky, compute_band_response("y", hfi), pixels, clusters
    )
    assert np.abs(losses).max() < 0.01


def test_annular_kernel_has_lower_error_than_adaptive_kernel(patches, hfi):
    # The SED alone selects the target; target="cmb" selects the kernel that includes the pixel.
    response, errors = compute_band_response("y", hfi), []
    for patch in patches:
        results = (
            compute_needlet_ilc(patch.sky, response, target=target, config=NilcConfig(bias=0.01))
            for target in ("y", "cmb")
        )
        errors.append([np.var(result.separation.values - patch.truth) for result in results])
    assert np.divide(*np.mean(errors, axis=0)) < 1


def test_small_footprint_error_is_close_to_full_sky_error(full_sky, hfi):
    geometry, response = full_sky.sky.geometry, compute_band_response("y", hfi)
    valid, interior = (
        geometry.compute_unit_vectors()[2] > np.sin(np.radians(degrees)) for degrees in (65, 70)
    )
    maps = np.array([geometry.inpaint_map(band_map, valid) for band_map in full_sky.sky.uk_cmb])
    full_sky_rms, footprint_rms = (
        (compute_needlet_ilc(sky, response, target="y").separation.values - full_sky.truth)[
            interior
        ].std()
        for sky in (full_sky.sky, replace(full_sky.sky, uk_cmb=maps, valid=valid))
    )
    assert footprint_rms < 1.3 * full_sky_rms
