"""`separate_y` and ``deepsep separate y`` on images and HEALPix maps."""

from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
import scipy.ndimage
from astropy.io import fits
from astropy.wcs import WCS

import deepsep
from benchmarks import real_coma
from benchmarks.boundary_errors import split_by_ring
from benchmarks.shared import COMA_FILES
from deepsep import InputError
from deepsep.datasets.skies import build_simulator
from deepsep.io.training_config import load_sz_config
from deepsep.methods.model import Model
from deepsep.preprocess.dipole import compute_solar_dipole
from deepsep.simulate.inject import inject_signal
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import compute_map_window
from deepsep.sky.image import WcsImage
from deepsep.sky.instrument import FlatGrid
from deepsep.sky.plane import Plane
from deepsep.sky.responses import compute_band_response
from deepsep.sky.signal_free import apply_band_response


@pytest.fixture(scope="module")
def model():
    return deepsep.load("planck-hfi-y")


@pytest.fixture
def wcs(make_wcs):
    return make_wcs((150, 150))


@pytest.fixture
def band_paths(hfi_images, write_image, wcs):
    return [
        write_image(
            f"{name}.fits", values / 1e6, wcs, BUNIT="K_CMB", FREQ=name, extension=name > "3"
        )
        for name, values in hfi_images.items()
    ]


def test_model_recovers_real_coma_cluster(shared, model):
    field = real_coma.ComaField()
    integrated_y, rms = real_coma.measure_coma(
        deepsep.separate_y(COMA_FILES, model=model).y, field.wcs
    )
    assert integrated_y == pytest.approx(0.133, rel=0.05)
    assert rms < 1.5e-6
    assert field.measure_peak_response(model=model) == pytest.approx(1, abs=0.02)
    assert field.measure_flux_response(model=model) == pytest.approx(1, abs=0.02)


def test_cli_writes_image_on_input_wcs_with_calibrated_sigma(
    band_paths, cli, tmp_path, wcs, hfi_patch
):
    exit_code, _ = cli(
        "separate", "y", *band_paths[::-1], "--model", "planck-hfi-y", "--out", tmp_path / "y.fits"
    )
    with fits.open(tmp_path / "y.fits") as hdus:
        error, sigma, header = (
            hdus[0].data.ravel() - hfi_patch.truth,
            hdus["SIGMA"].data.ravel(),
            hdus[0].header,
        )
    assert (exit_code, header["FWHM"], header["MODEL"]) == (0, 10, "planck-hfi-y")
    np.testing.assert_allclose(
        WCS(header).pixel_to_world_values(3, 140), wcs.pixel_to_world_values(3, 140)
    )
    assert error.std() < 1.7e-6
    assert np.mean(np.abs(error - error.mean()) < sigma) == pytest.approx(0.68, abs=0.08)


def test_model_has_unit_response_and_ignores_dipole_and_zero_levels(
    model, hfi, hfi_images, make_wcs, rng
):
    shape = (101, 77)
    wcs = make_wcs(shape, projection="SIN", sign=1)
    maps = {name: values[:101, :77] for name, values in hfi_images.items()}
    y = scipy.ndimage.gaussian_filter(rng.normal(0, 1e-4, shape), 2)
    dipole = compute_solar_dipole(WcsImage.from_wcs(wcs, shape), "G").reshape(shape)

    def smooth_injected_y(fwhm_arcmin):
        return scipy.ndimage.gaussian_filter(y, fwhm_arcmin / 2.35482 / 2.5, truncate=8)

    injected_bands = {
        band.name: maps[band.name]
        + response * smooth_injected_y(band.beam.fwhm_arcmin)
        + dipole
        + rng.normal(0, 1e4)
        for band, response in zip(hfi.bands, compute_band_response("y", hfi), strict=True)
    }
    baseline, injected = (
        deepsep.separate_y(band_maps, model=model, unit="uK", wcs=wcs)
        for band_maps in (maps, injected_bands)
    )
    assert np.polyfit(smooth_injected_y(10).ravel(), (injected.y - baseline.y).ravel(), 1)[
        0
    ] == pytest.approx(1, abs=0.01)
    offset_maps = {name: values + dipole + rng.normal(0, 1e4) for name, values in maps.items()}
    offset_result = deepsep.separate_y(offset_maps, model=model, unit="uK", wcs=wcs)
    assert np.ptp(offset_result.y - baseline.y) < 0.1 * baseline.y.std()
    np.testing.assert_allclose(offset_result.sigma, baseline.sigma, rtol=0.01)


def test_invalid_and_masked_pixels_have_local_effect(model, hfi_images, wcs):
    unmasked_y = deepsep.separate_y(hfi_images, model=model, unit="uK", wcs=wcs).y
    hfi_images["217"][70:80, 70:80] = np.nan
    is_excluded = hp.pix2ang(512, np.arange(12 * 512**2), lonlat=True)[1] < 51.5
    masked_y = deepsep.separate_y(hfi_images, model=model, unit="uK", wcs=wcs, mask=~is_excluded).y
    latitude = wcs.pixel_to_world(*np.indices((150, 150))[::-1]).galactic.b.deg
    assert np.isnan(masked_y[70:80, 70:80]).all()
    assert np.isnan(masked_y[latitude < 51.3]).all()
    assert np.isnan(masked_y[latitude > 51.9]).mean() < 0.03
    assert np.nanstd(masked_y - unmasked_y) < 0.3 * unmasked_y.std()


def test_band_with_coarser_pixels_is_resampled_to_finest(
    model, hfi_images, wcs, make_wcs, band_paths, write_image
):
    plane = Plane.build_square(150, 2.5)
    coarser = plane.with_shape((120, 120))
    values = coarser.to_image(
        coarser.synthesize_maps(plane.analyze_maps(hfi_images["100"].ravel(), plane.lmax))
    )
    coarse_path = write_image(
        "coarse.fits", values, make_wcs((120, 120), 3.125), BUNIT="uK", FREQ=1e11
    )
    uniform_y, mixed_y = (
        deepsep.separate_y(paths, model=model).y
        for paths in (band_paths, [coarse_path, *band_paths[1:]])
    )
    assert np.std(mixed_y - uniform_y) < 0.05 * uniform_y.std()


def build_rescaled_model(model, factor):
    """Reuse the network of `model` with all angular scales multiplied by `factor`."""
    metadata = model.metadata
    bands = [
        band.model_copy(
            update={
                "beam": band.beam.model_copy(update={"fwhm_arcmin": factor * band.beam.fwhm_arcmin})
            }
        )
        for band in metadata.instrument.bands
    ]
    prior = metadata.scaling.prior
    prior = prior.model_copy(update={"edges": tuple(round(edge / factor) for edge in prior.edges)})
    update = {
        "scaling": metadata.scaling.model_copy(update={"prior": prior}),
        "instrument": metadata.instrument.model_copy(update={"bands": tuple(bands)}),
        "grid": FlatGrid(geometry=Plane.build_square(64, 3 * factor), fwhm_arcmin=10 * factor),
    }
    return Model("stretched", metadata.model_copy(update=update), lambda: model.network)


def test_full_sky_response_is_one_at_all_multipoles(model, hfi, rng):
    sky = deepsep.simulate_sky(signal="y", instrument="planck-hfi", nside=128, fwhm_arcmin=80).sky
    sphere, rescaled_model = sky.geometry, build_rescaled_model(model, 8)
    modes = sphere.draw_gaussian_modes(1e-11 / (1 + np.arange(384)) ** 2, rng)
    y = sphere.synthesize_maps(
        sphere.filter_modes(modes, compute_map_window(sky.grid.beam, sphere, 383))
    )
    injected_bands = sky.uk_cmb + apply_band_response(sky, y, compute_band_response("y", hfi))
    baseline, injected = (
        deepsep.separate_y(
            dict(zip(sky.bands, maps, strict=True)), model=rescaled_model, unit="uK", fwhm_arcmin=80
        )
        for maps in (sky.uk_cmb.astype(float), injected_bands)
    )
    assert np.isfinite(baseline.sigma).all()
    mask = sky.build_high_latitude_mask()
    difference = injected.y - baseline.y
    output_cross_cl, input_cl = (
        hp.anafast(mask * (values - values[mask].mean()), mask * y) for values in (difference, y)
    )
    edges = [1, 8, 30, 100]
    np.testing.assert_allclose(
        np.add.reduceat(output_cross_cl, edges), np.add.reduceat(input_cl, edges), rtol=0.01
    )
    assert np.std((difference - y)[mask]) < 0.08 * y.std()  # the weights are adapted again


@pytest.mark.parametrize(("side_pixels", "step_arcmin"), [(8, 2.5), (40, 1)])
def test_smallest_images_give_finite_output(model, hfi, make_wcs, rng, side_pixels, step_arcmin):
    maps = {name: rng.normal(0, 10, (side_pixels, side_pixels)) for name in hfi.band_names}
    result = deepsep.separate_y(
        maps, model=model, unit="uK", wcs=make_wcs((side_pixels, side_pixels), step_arcmin)
    )
    assert np.isfinite([result.y, result.sigma]).all()


def test_few_invalid_anisotropic_pixels_do_not_change_sigma(model, hfi):
    plane = Plane(shape=(160, 40), step_arcmin=(1, 4), centre_deg=(0, 60))
    simulator = build_simulator(load_sz_config(instrument="planck-hfi", cosmologies=1), 16)
    sky = simulator.simulate_sky(0, FlatGrid(geometry=plane, fwhm_arcmin=10), "y").sky
    full_sigma, masked_sigma = (
        np.nanmedian(
            model.predict(replace(sky, valid=np.arange(plane.size) >= invalid_count)).sigma
        )
        for invalid_count in (0, 3)
    )
    assert masked_sigma == pytest.approx(full_sigma, rel=0.02)


def test_wide_image_matches_result_on_sphere(make_wcs):
    sky = deepsep.simulate_sky(instrument="wmap-1deg", nside=64, fwhm_arcmin=240).sky
    wcs, sphere = make_wcs((150, 360), 55, "CAR", (0, 0)), sky.geometry
    vectors = WcsImage.from_wcs(wcs, (150, 360)).compute_unit_vectors()

    def project_to_image(values):
        return sphere.evaluate_modes(sphere.analyze_maps(values, 191), vectors).reshape(150, 360)

    options = {"method": "ilc", "instrument": "wmap-1deg", "unit": "uK", "fwhm_arcmin": 240}
    result = deepsep.separate_cmb(
        dict(zip(sky.bands, map(project_to_image, sky.uk_cmb), strict=True)), wcs=wcs, **options
    )
    expected = project_to_image(np.array(list(result.weights.values())) @ sky.uk_cmb)
    assert np.isnan(result.cmb[3:-3, 3:-3]).sum() == 0
    assert np.std((result.cmb - expected)[5:-5, 5:-5]) < 0.01 * expected.std()


def test_distorted_image_has_output_beam_in_every_row(model, hfi, hfi_images, make_wcs):
    wcs = make_wcs((150, 150), projection="CAR", center=(0, 0))
    wcs.wcs.crpix[1] -= 72 * 60 / 2.5  # at a declination of 72 degrees
    wcs.wcs.cdelt[0] *= 3
    pixels = wcs.pixel_to_world(*np.indices((150, 150))[::-1])
    radii = [pixels.separation(pixels[row, 75]).arcmin for row in (12, 75, 137)]

    def render_point_sources(beam):
        """Render point sources whose peak is 1e-5 at a Gaussian beam of 10 arcmin."""
        arcmin = np.linspace(0, 60, 400)
        profile = 1.1331e-3 * ARCMIN**2 * hp.bl2beam(beam.compute_window(9000), arcmin * ARCMIN)
        return sum(np.interp(radius, arcmin, profile, right=0) for radius in radii)

    injected_bands = {
        band.name: hfi_images[band.name] + response * render_point_sources(band.beam)
        for band, response in zip(hfi.bands, compute_band_response("y", hfi), strict=True)
    }
    baseline, injected = (
        deepsep.separate_y(band_maps, model=model, unit="uK", wcs=wcs)
        for band_maps in (hfi_images, injected_bands)
    )
    assert np.isfinite(baseline.y + baseline.sigma).all()
    np.testing.assert_allclose((injected.y - baseline.y)[[12, 75, 137], 75], 1e-5, rtol=0.02)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("band", ["100", "143", "217", "353", "545", "857"])
def test_wrong_unit_is_rejected_on_image(hfi_images, wcs, band, factor):
    hfi_images[band] *= factor
    with pytest.raises(InputError, match=f"(?i)band {band}"):
        deepsep.separate_y(hfi_images, method="ilc", instrument="planck-hfi", unit="uK", wcs=wcs)


def test_saved_weights_apply_linearly_to_noise_maps(
    band_paths, cli, tmp_path, hfi_images, wcs, rng
):
    weights_path = tmp_path / "weights.npz"
    arguments = ("--instrument", "planck-hfi", "--deproject", "cib", "--save-weights", weights_path)
    exit_code, _ = cli(
        "separate", "y", *band_paths, "--method", "nilc", *arguments, "--out", tmp_path / "y.fits"
    )
    assert exit_code == 0
    noise = {name: rng.normal(0, 0.1, (150, 150)) for name in hfi_images}
    noisy_maps = {name: values + noise[name] for name, values in hfi_images.items()}
    noise_y, total_y = (
        deepsep.separate_y(band_maps, weights=weights_path, unit="uK", wcs=wcs).y
        for band_maps in (noise, noisy_maps)
    )
    np.testing.assert_allclose(
        total_y - noise_y, fits.getdata(tmp_path / "y.fits"), atol=0.01 * noise_y.std()
    )
    with pytest.raises(InputError, match="another image"):
        deepsep.separate_y(
            {name: band_maps[:99] for name, band_maps in noise.items()},
            weights=weights_path,
            unit="uK",
            wcs=wcs,
        )
    with pytest.raises(InputError, match="weights for y"):
        deepsep.separate_cmb(band_paths, weights=weights_path)


def test_cli_reports_cause_of_invalid_input(
    band_paths, cli, tmp_path, write_map, write_image, make_wcs, hfi_images
):
    fits.writeto(no_wcs_path := tmp_path / "no_wcs.fits", hfi_images["100"])
    coarse_bands = [
        f"{name}={write_image(f'c{name}.fits', values, make_wcs((150, 150), 9), BUNIT='uK')}"
        for name, values in hfi_images.items()
    ]
    nilc_flags, model_flags = (
        ("--method", "nilc", "--instrument", "planck-hfi"),
        ("--model", "planck-hfi-y"),
    )
    for arguments, expected_message in (
        ((*band_paths, "--model", "wmap-1deg-cmb"), "separate cmb"),
        ((*band_paths, "--model", "planck-y"), "Missing band 30"),
        ((*band_paths[1:], f"100={no_wcs_path}", *model_flags), "no celestial WCS"),
        (
            (*band_paths[1:], f"100={write_map('sphere.fits', np.ones(48))}", *model_flags),
            "one kind",
        ),
        ((*coarse_bands, *model_flags), "too coarse"),
        ((*band_paths, *model_flags, "--deproject", "cib"), "Drop --deproject"),
        ((*band_paths, *nilc_flags, "--deproject", "dust"), "deproject"),
        ((*band_paths[:2], *nilc_flags, "--deproject", "cib,cmb"), "Deproject fewer"),
        ((*band_paths, *nilc_flags, "--peaks", "300,100"), "increasing"),
        ((*band_paths, *nilc_flags, "--out-nside", 64), "own grid"),
        ((*band_paths, "--weights", band_paths[0]), "damaged"),
    ):
        exit_code, output = cli("separate", "y", *arguments, "--out", tmp_path / "y.fits")
        assert (exit_code, expected_message in output) == (2, True), output
    assert not (tmp_path / "y.fits").exists()


def test_nine_band_model_outperforms_pixel_ilc_at_high_latitude():
    simulator = build_simulator(load_sz_config(cosmologies=1), 8)
    model, errors = deepsep.load("planck-y"), []
    for sky_index in range(4):
        plane = Plane.build_square(150, 2.5).with_center(90 * sky_index, 70)
        components = (
            simulator.simulate_background(3 * 10**6 + sky_index, plane),
            simulator.simulate_signal_patch(sky_index, plane, correlated=True),
        )
        labeled_sky = inject_signal(*components, fwhm_arcmin=10, corner=(0, 0), side=150)
        methods = {"model": model}, {"method": "ilc", "instrument": "planck"}
        errors.append(
            [
                np.std(deepsep.separate_y(labeled_sky.sky, **options).values - labeled_sky.truth)
                for options in methods
            ]
        )
    model_rms, ilc_rms = np.mean(errors, axis=0)
    assert model_rms < ilc_rms


@pytest.mark.parametrize("projection", ["TAN", "CAR"])
def test_sigma_tracks_error_at_image_edges(model, hfi_images, hfi_patch, make_wcs, projection):
    wcs = make_wcs((150, 150), projection=projection, center=(0, 0))
    if projection == "CAR":  # at a declination of 45 degrees, where the image is reprojected
        wcs.wcs.crpix[1] -= 45 * 60 / 2.5
        wcs.wcs.cdelt[0] *= np.sqrt(2)
    result = deepsep.separate_y(hfi_images, model=model, unit="uK", wcs=wcs)
    error = result.y - hfi_patch.truth.reshape(150, 150)
    outermost, *_, interior = split_by_ring((error - error.mean()) / result.sigma)
    assert outermost.std() == pytest.approx(interior.std(), rel=0.2)
    outermost, *_, interior = split_by_ring(result.sigma)
    assert outermost.mean() > 1.35 * interior.mean()
