"""Checks of band maps against each other, against their mask and for the solar dipole."""

import re
from dataclasses import replace

import healpy as hp
import numpy as np
import pytest

import deepsep
from benchmarks import band_checks
from benchmarks.shared import COMMON_MASK, WMAP_FILES
from deepsep.io.maps import open_raw_map
from deepsep.preprocess.dipole import compute_solar_dipole, detect_dipole, subtract_dipole
from deepsep.preprocess.masks import project_mask
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.sky.units import compute_uk_cmb_per_unit


@pytest.fixture(scope="module")
def planck_case():
    return band_checks.simulate_sphere("planck", 1)


@pytest.fixture(scope="module")
def patch_case():
    return band_checks.simulate_patch("planck-hfi", 7)


@pytest.fixture(scope="module")
def wmap_case():
    return band_checks.simulate_sphere("wmap-1deg", 1)


def swap_bands(case, first, second):
    maps = dict(zip(case.instrument.band_names, case.maps, strict=True))
    maps |= {first: maps[second], second: maps[first]}
    return replace(case, maps=np.array(list(maps.values())))


def assert_swap_is_reported(case, first, second):
    message = swap_bands(case, first, second).find_error_message()
    assert re.search(rf"Bands {first} \S+ and {second} \S+ look swapped", str(message))


@pytest.mark.parametrize("pair", [("30", "44"), ("70", "100"), ("100", "143"), ("44", "217")])
def test_label_check_reports_swap_on_sphere(planck_case, pair):
    assert_swap_is_reported(planck_case, *pair)


@pytest.mark.parametrize("pair", [("100", "353"), ("143", "217")])
def test_label_check_reports_swap_on_patch_in_either_unit(patch_case, pair):
    factors = [[compute_uk_cmb_per_unit("MJy/sr", band)] for band in patch_case.instrument.bands]
    for case in (patch_case, replace(patch_case, maps=patch_case.maps / factors, unit="MJy/sr")):
        assert_swap_is_reported(case, *pair)


def test_label_check_reports_cyclic_permutation(wmap_case):
    message = replace(wmap_case, maps=np.roll(wmap_case.maps, 1, axis=0)).find_error_message()
    assert "Ka is band K, Q is band Ka, V is band Q, W is band V, K is band W" in message


@pytest.mark.parametrize(("sign", "cause"), [(-1, "K_RJ that is labeled"), (1, "labeled K_RJ")])
def test_label_check_reports_rayleigh_jeans_confusion(planck_case, sign, cause):
    maps = planck_case.maps.copy()
    maps[4] *= compute_uk_cmb_per_unit("uK_RJ", planck_case.instrument.get_band("143")) ** sign
    assert re.match(f"Band 143 .*{cause}", replace(planck_case, maps=maps).find_error_message())


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1.02, 300), (0.8, 0)])
def test_duplicate_check_rejects_affine_copy(wmap_case, factor, offset):
    maps = wmap_case.maps.astype(np.float32)
    maps[4] = factor * maps[3] + offset
    assert re.match(
        "Bands V .* and W .* identical", replace(wmap_case, maps=maps).find_error_message()
    )


def test_checks_accept_valid_maps_with_systematics_masks_and_band_subsets(
    planck_case, patch_case, wmap_case, rng
):
    cases = [planck_case, patch_case, wmap_case]
    cases += [band_checks.simulate_patch(name, 3) for name in ("two bands", "twelve bands")]
    for case in cases:
        assert {varied.find_error_message() for varied in band_checks.vary_case(case, 4, rng)} == {
            None
        }


def test_label_check_accepts_real_maps_and_reports_swap_of_similar_bands(shared):
    wmap, coma = map(band_checks.read_real_case, ("wmap-1deg", "planck-hfi"))
    masked = wmap.apply_mask(hp.read_map(COMMON_MASK) > 0.5)
    for case, pair in [(wmap, "VW"), (masked, "VW"), (coma.to_uk_cmb(), ("100", "143"))]:
        assert case.find_error_message() is None
        assert_swap_is_reported(case, *pair)


def test_detect_dipole_is_correct_or_inconclusive_on_patches(rng):
    simulator, detections = band_checks.get_simulator("wmap-1deg"), []
    for sky_index, side in enumerate([8, 16, 32, 64] * 8):
        plane = Plane.build_square(side, 15).with_center(rng.uniform(0, 360), rng.uniform(-40, 10))
        cmb = plane.synthesize_maps(simulator.draw_cmb_modes(sky_index, plane))
        valid = np.ones(plane.size, bool)
        for has_dipole in (False, True):
            values = cmb + has_dipole * compute_solar_dipole(plane, "G") + 1e4
            has_detection = detect_dipole({"V": (values, valid, plane)}, "G")
            assert has_detection in (has_dipole, None)
            detections.append((side, has_detection))
    assert detections.count((64, None)) <= 4
    assert detections.count((8, None)) >= 12


def test_subtract_dipole_requires_flag_on_inconclusive_patch_unless_target_is_y(hfi):
    plane = Plane.build_square(16, 4).with_center(100, 20)
    cmb = plane.synthesize_maps(band_checks.get_simulator("wmap-1deg").draw_cmb_modes(0, plane))

    def subtract_from_copy(values, **options):
        bands = {name: (values.copy(), np.ones(plane.size, bool), plane) for name in hfi.band_names}
        subtract_dipole(bands, "G", **options)
        return bands["100"][0]

    with_dipole = cmb + compute_solar_dipole(plane, "G")
    with pytest.raises(deepsep.InputError, match=r"--solar-dipole.*--no-solar-dipole"):
        subtract_from_copy(with_dipole)
    np.testing.assert_allclose(subtract_from_copy(with_dipole, has_dipole=True), cmb, atol=1e-9)
    np.testing.assert_allclose(
        *(subtract_from_copy(values, y_instrument=hfi) for values in (cmb, with_dipole)), 1e-6
    )


def test_no_dipole_is_subtracted_from_small_disc_of_real_wmap(shared):
    mask = np.zeros(196608)
    mask[hp.query_disc(128, hp.ang2vec(149.06, -19.47, lonlat=True), np.radians(4))] = 1
    options = {"method": "ilc", "instrument": "wmap-1deg", "mask": mask}
    np.testing.assert_array_equal(
        *(
            deepsep.separate_cmb(WMAP_FILES, solar_dipole=flag, **options).cmb
            for flag in (None, False)
        )
    )


def test_project_mask_keeps_all_weighted_pixels_and_thresholds_apodized_mask(rng):
    sphere = Sphere(32)
    x, _, z = sphere.compute_unit_vectors()
    is_observed = np.abs(z) > 0.3
    hits = rng.integers(1, 500, sphere.size)
    for weights in (0.2 + 0.8 * x**2, rng.uniform(0.01, 1, sphere.size), hits):
        np.testing.assert_array_equal(
            project_mask(open_raw_map(weights * is_observed), sphere), is_observed
        )
    apodized = (np.abs(z) * 4 - 1).clip(0, 1)
    np.testing.assert_array_equal(project_mask(open_raw_map(apodized), sphere), apodized > 0.5)


def test_bands_premultiplied_by_apodized_mask_are_rejected(wmap_case):
    latitude = np.degrees(np.arcsin(np.abs(wmap_case.geometry.compute_unit_vectors()[2])))
    mask = np.sin(np.pi / 2 * (latitude / 20 - 1).clip(0, 1)) ** 2
    options = {"method": "ilc", "instrument": wmap_case.instrument, "unit": "uK"}
    maps = dict(zip(wmap_case.instrument.band_names, wmap_case.maps, strict=True))
    assert np.isfinite(deepsep.separate_cmb(maps, mask=mask, **options).cmb[mask > 0.9]).all()
    for mask_argument in (mask, None):
        with pytest.raises(deepsep.InputError, match="already multiplied"):
            deepsep.separate_cmb(
                {name: values * mask for name, values in maps.items()},
                mask=mask_argument,
                **options,
            )


def test_checks_accept_galactic_strip_and_noise_dominated_band(planck_case):
    strip = planck_case.apply_mask(np.abs(planck_case.geometry.compute_unit_vectors()[2]) < 0.1)
    assert strip.find_error_message() is None
    assert band_checks.simulate_patch("noise-dominated", 7).find_error_message() is None
