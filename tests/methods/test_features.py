"""The inputs and labels of the Petroff and the residual networks."""

from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
import scipy.spatial

import deepsep
from deepsep.datasets.run_dataset import SkySource
from deepsep.methods.petroff.features import PetroffScaling
from deepsep.methods.residual.examples import sample_examples
from deepsep.methods.residual.features import ResidualScaling
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import compute_map_window, regrade_map
from deepsep.sky.harmonics import draw_gaussian_alm, filter_alm, synthesize_map
from deepsep.sky.maps import LabeledSky

PIXEL_COUNT = 3072  # of the fixture small_sky


def test_petroff_labels_decode_to_the_true_cmb(small_sky):
    scaling = PetroffScaling.from_skies([small_sky])
    inputs, labels = scaling.encode_example(small_sky)
    assert inputs.shape == (PIXEL_COUNT, scaling.channel_count)
    baseline_uk = scaling.encode_sky(small_sky.sky).baseline_uk
    cmb_uk = baseline_uk + scaling.gain_uk * hp.reorder(labels, n2r=True)
    assert np.ptp(cmb_uk - small_sky.truth) < 1e-3


def test_petroff_scaling_and_monopole_follow_the_paper(small_sky):
    scaling = PetroffScaling.from_skies([small_sky])
    inputs, labels = scaling.encode_example(small_sky)
    np.testing.assert_allclose(np.abs(inputs).max(axis=0), 1)
    assert np.abs(labels - 0.5).max() == pytest.approx(0.5)
    latitude_deg = hp.pix2ang(16, np.arange(PIXEL_COUNT), lonlat=True)[1]
    monopole = scaling.estimate_monopole(latitude_deg**2, small_sky.sky)
    assert monopole == np.median(latitude_deg[np.abs(latitude_deg) > 10] ** 2)
    with pytest.raises(deepsep.InputError, match="Galactic"):
        scaling.encode_sky(replace(small_sky.sky, frame="C"))


def test_fixed_weights_preserve_the_cmb_with_a_low_resolution_band(small_sky, wmap, rng):
    five_bands, wide_beam = small_sky.sky, Beam(fwhm_arcmin=2000)
    maps, geometry = five_bands.uk_cmb.astype(float), five_bands.geometry
    maps[0] = regrade_map(maps[0], five_bands.grid.beam, geometry, output_beam=wide_beam)
    five_bands = replace(five_bands, uk_cmb=maps, beams=(wide_beam, *five_bands.beams[1:]))
    two_bands = replace(
        five_bands, uk_cmb=maps[::4], bands=five_bands.bands[::4], beams=five_bands.beams[::4]
    )
    alm = draw_gaussian_alm(np.full(48, 10.0), rng)
    for sky in (five_bands, two_bands):
        labeled, instrument = LabeledSky(sky, small_sky.truth), wmap.select_bands(sky.bands)
        scaling = ResidualScaling.from_skies([labeled], instrument, "cmb", adaptive=True)
        assert (scaling.prior.broadband_weights[0], 0 in scaling.prior.needlets[-1].bands) == (
            0,
            False,
        )
        windows = (compute_map_window(beam, geometry, 47) for beam in sky.beams)
        injected_maps = np.array([synthesize_map(filter_alm(alm, w), 16) for w in windows])
        before = scaling.encode_sky(sky)
        after = scaling.encode_sky(replace(sky, uk_cmb=sky.uk_cmb + injected_maps))
        recovered_map = after.fixed_estimate - before.fixed_estimate
        assert np.std(recovered_map - injected_maps[1]) < 2e-3 * injected_maps[1].std()
        assert np.isfinite(after.gather_inputs(np.arange(PIXEL_COUNT))[0]).all()


def test_sampled_labels_decode_to_the_cmb_and_are_cached_by_digest(small_sky, wmap, tmp_path):
    scaling = ResidualScaling.from_skies([small_sky], wmap, "cmb", adaptive=True)

    def sample_sky(labeled, digest):
        return sample_examples(
            scaling,
            "cmb",
            SkySource([labeled], 1, PIXEL_COUNT, digest),
            tmp_path,
            pixels_per_sky=500,
            seed=0,
            barrier=lambda: None,
            progress_label="",
            progress=False,
        )

    examples, features = sample_sky(small_sky, "a"), scaling.encode_sky(small_sky.sky)
    inputs, correction = features.gather_inputs(np.arange(PIXEL_COUNT))
    pixel_indices = scipy.spatial.KDTree(inputs).query(examples.inputs)[1]
    residual = (features.fixed_estimate - correction - small_sky.truth)[pixel_indices]
    assert np.ptp(residual + scaling.prior.gain * examples.labels) < 0.01
    changed_sky = replace(small_sky, truth=2 * small_sky.truth)
    np.testing.assert_array_equal(sample_sky(changed_sky, "a").labels, examples.labels)
    assert not np.allclose(sample_sky(changed_sky, "b").labels, examples.labels)
