"""The bias of each method on skies observed with Planck's measured beams and bandpasses.

python -m benchmarks.planck_beams cmb|bands|y [--gaussian] [--sky INDEX]

The archive's tables are applied with healpy or NumPy's FFT, not by the simulator. `--gaussian`
analyzes the same skies with Gaussian beams and top-hat bandpasses, for comparison.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import healpy as hp
import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

import deepsep
from benchmarks.shared import COMMON_MASK, SHARED
from deepsep.datasets.skies import FIRST_SKY_INDEX, build_simulator
from deepsep.io.response_curves import read_bandpass
from deepsep.io.training_config import load_cmb_config
from deepsep.simulate.observe import draw_scan_pattern
from deepsep.sky import sed as spectra
from deepsep.sky.bandpass import Bandpass
from deepsep.sky.instrument import Band, Instrument
from deepsep.sky.plane import Plane
from deepsep.sky.responses import compute_band_response
from deepsep.sky.sphere import Sphere

_ARCHIVE = SHARED / "data/instrument"
_GAUSSIAN_PRESET = Path(deepsep.__file__).parent / "instruments/planck-format-1.toml"
_NSIDE, _LMAX, _CMB_FWHM_ARCMIN = 512, 1535, 13.1
_PATCH_SIDE, _PIXEL_ARCMIN, _Y_FWHM_ARCMIN = 384, 2.5, 10
_Y_BIN_EDGES = (50, 200, 400, 600, 800, 1000)


def read_window(band: Band) -> np.ndarray:
    """Read the archive's B_l of a band, from l = 0 on."""
    if band.ghz < 90:
        extension = f"BEAMWF_0{band.name}X0{band.name}"
        return np.array(fits.getdata(_ARCHIVE / "LFI_RIMO_R3.31.fits", extension)["BL"], float)
    path = _ARCHIVE / f"Bl_T_R3.01_fullsky_{band.name}x{band.name}.fits"
    return np.array(fits.getdata(path)["TEMPERATURE"], float)


def read_rimo_bandpass(band: Band) -> Bandpass:
    """Read the archive's bandpass of a band."""
    name = "LFI_RIMO_R3.31.fits" if band.ghz < 90 else "HFI_RIMO_R3.00.fits"
    return read_bandpass(_ARCHIVE / name, band.ghz)


def integrate_spectrum(spectrum: Callable[[np.ndarray], np.ndarray], bandpass: Bandpass) -> float:
    """Integrate a spectrum in K_RJ over a bandpass by the trapezoid rule, to K_CMB."""
    ghz = np.linspace(bandpass.ghz[0], bandpass.ghz[-1], 50001)
    weights = np.interp(ghz, bandpass.ghz, bandpass.transmission).clip(0) * ghz**2
    return float(
        np.trapezoid(weights * spectrum(ghz)) / np.trapezoid(weights * spectra.compute_cmb_sed(ghz))
    )


def _read_pixel_window(nside: int) -> np.ndarray:
    path = next(SHARED.glob(f"data/pixel-windows/**/pixel_window_n{nside:04d}.fits"))
    return np.array(fits.getdata(path).field(0), float).ravel()[: _LMAX + 1]


def _observe_sphere(index: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Observe a simulated sky in nine bands; return them and the alm of its CMB."""
    simulator = build_simulator(load_cmb_config(nside=_NSIDE, cosmologies=1), _NSIDE)
    sphere, rng = Sphere(_NSIDE), np.random.default_rng(index)
    sky, _ = simulator.draw_all_components(FIRST_SKY_INDEX["fresh"] + index, sphere, "cmb")
    pixel_window, pattern = _read_pixel_window(_NSIDE), draw_scan_pattern(sphere, rng)
    maps = {}
    for band in simulator.instrument.bands:
        bandpass = read_rimo_bandpass(band)
        nodes = list(zip(*bandpass.compute_quadrature(4), strict=True))
        pixels = sum(
            weight * emission(float(ghz)) for emission in sky.continua for ghz, weight in nodes
        )
        pixels += sum(bandpass.compute_line_response(ghz) * line for ghz, line in sky.lines.items())
        alm = sky.cmb_modes + hp.map2alm(pixels, _LMAX, iter=0)
        alm += sum(modes * integrate_spectrum(sed, bandpass) for modes, sed in sky.templates)
        depth = pattern * band.noise_uk_arcmin / hp.nside2resol(_NSIDE, arcmin=True)
        noise = hp.map2alm(rng.normal(0, depth), _LMAX, iter=0)
        alm = hp.almxfl(alm, read_window(band)[: _LMAX + 1]) + noise
        maps[band.name] = hp.alm2map(hp.almxfl(alm, pixel_window), _NSIDE).astype(np.float32)
    return maps, sky.cmb_modes


def _load_model(name: str, instrument: Instrument) -> Any:
    model = deepsep.load(name)
    selected = instrument.select_bands(model.metadata.instrument.band_names)
    model.metadata = model.metadata.model_copy(update={"instrument": selected})
    return model


def _print_bias(label: str, ratio: np.ndarray) -> None:
    percent = 100 * (np.asarray(ratio) - 1)
    columns = "".join(f"{value:7.2f}" for value in percent)
    print(f"{label:32}{columns}  largest {np.abs(percent).max():.2f} %", flush=True)


def _compute_bandpowers(source: Any, **options: Any) -> np.ndarray:
    """Compute D_l in bins of 100 up to l = 1001, by default within the common mask."""
    defaults = {"mask": COMMON_MASK, "apodize_arcmin": 30, "lmax": 1001, "bin_width": 100}
    table = deepsep.power_spectrum(source, unit="uK_CMB", **defaults | options).table
    return np.array(table["D_ell"][:10])


def measure_cmb(instrument: Instrument, index: int) -> None:
    """Print each method's bias of D_l against the same sky's true CMB.

    The transfer function, (result x truth / truth x truth)^2, excludes the noise bias.
    """
    maps, alm = _observe_sphere(index)
    alm = hp.almxfl(alm, _read_pixel_window(_NSIDE))
    truth = hp.alm2map(alm, _NSIDE, fwhm=np.radians(_CMB_FWHM_ARCMIN / 60))
    compute_bandpowers = partial(_compute_bandpowers, fwhm_arcmin=_CMB_FWHM_ARCMIN)
    expected = compute_bandpowers(truth)
    model = _load_model("planck-cmb", instrument)
    ilc = {"instrument": instrument, "out_nside": _NSIDE, "out_fwhm_arcmin": _CMB_FWHM_ARCMIN}
    methods: dict[str, dict[str, Any]] = {
        "planck-cmb": {"model": model},
        "needlet ILC": {"method": "nilc", **ilc},
        "pixel ILC": {"method": "ilc", **ilc},
    }
    for name, method in methods.items():
        result = deepsep.separate_cmb(maps, unit="uK_CMB", **method)
        cross = compute_bandpowers(result.cmb, cross=truth)
        _print_bias(f"{name}, transfer", (cross / expected) ** 2)
        _print_bias(f"{name}, with noise bias", compute_bandpowers(result.cmb) / expected)
        if "model" in method:
            corrected = deepsep.power_spectrum(result, model=model, mask=COMMON_MASK, bin_width=100)
            lmax = corrected.windows.shape[1] - 1
            weighted = compute_bandpowers(
                truth, mask=corrected.weights, apodize_arcmin=None, lmax=lmax
            )
            _print_bias(f"{name}, spectrum --model", corrected.table["D_ell"][:10] / weighted)


def measure_bands(instrument: Instrument, index: int) -> None:
    """Print the bias of `spectrum --instrument` on a full-sky CMB-only map of each band."""
    simulator = build_simulator(load_cmb_config(cosmologies=1), 8)
    alm = simulator.draw_cmb_modes(FIRST_SKY_INDEX["fresh"] + index, Sphere(_NSIDE))
    ell = np.arange(_LMAX + 1)
    d_ell = hp.alm2cl(alm) * ell * (ell + 1) / (2 * np.pi)
    for band in instrument.bands:
        window = read_window(band)[: _LMAX + 1]
        values = hp.alm2map(hp.almxfl(alm, window * _read_pixel_window(_NSIDE)), _NSIDE)
        bin_count = min(10, (int(np.argmax(window < 0.02)) or _LMAX) // 100)
        with tempfile.NamedTemporaryFile(suffix=".fits") as file:
            cards = [("FREQ", band.name)]
            hp.write_map(file.name, values, dtype=float, extra_header=cards, overwrite=True)
            result = deepsep.power_spectrum(
                file.name,
                unit="uK_CMB",
                instrument=instrument,
                lmax=100 * bin_count + 1,
                bin_width=100,
            )
        expected = result.windows @ d_ell[: result.windows.shape[1]]
        _print_bias(f"{band.name} GHz", result.table["D_ell"] / expected)


def measure_y(instrument: Instrument, index: int) -> None:
    """Print the bias of the power of a faint Gaussian y field that is added to a simulated patch.

    An ILC loses some of any signal on a patch, whatever the beams. So the second row is relative
    to a field that is added through the beams and responses which the method assumes.
    """
    simulator = build_simulator(load_cmb_config(cosmologies=1), 8)
    plane = Plane.build_square(_PATCH_SIDE, _PIXEL_ARCMIN).with_center(180, 55)
    background = simulator.simulate_background(FIRST_SKY_INDEX["fresh"] + index, plane)
    images = dict(
        zip(background.bands, plane.to_image(background.uk_cmb.astype(float)), strict=True)
    )
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval = ["GLON-TAN", "GLAT-TAN"], [180, 55]
    wcs.wcs.cdelt = [-_PIXEL_ARCMIN / 60, _PIXEL_ARCMIN / 60]
    wcs.wcs.crpix = [(_PATCH_SIDE + 1) / 2] * 2

    frequencies = 2 * np.pi * np.fft.fftfreq(_PATCH_SIDE, np.radians(_PIXEL_ARCMIN / 60))
    ell = np.hypot(*np.meshgrid(frequencies, frequencies))
    annuli = [(ell >= low) & (ell < high) for low, high in itertools.pairwise(_Y_BIN_EDGES)]
    modes = np.fft.fft2(np.random.default_rng(index).normal(0, 3e-7, ell.shape))

    def smooth_y(window: np.ndarray) -> np.ndarray:
        return np.fft.ifft2(modes * np.interp(ell, np.arange(len(window)), window, right=0)).real

    apodization = np.outer(*[np.hanning(_PATCH_SIDE)] * 2)
    truth = np.fft.fft2(
        apodization * smooth_y(hp.gauss_beam(np.radians(_Y_FWHM_ARCMIN / 60), 6000))
    )

    def compute_transfer(
        injected_maps: dict[str, np.ndarray], method: dict[str, Any]
    ) -> np.ndarray:
        plus, minus = (
            deepsep.separate_y(
                {name: images[name] + sign * values for name, values in injected_maps.items()},
                unit="uK_CMB",
                wcs=wcs,
                **method,
            ).y
            for sign in (1, -1)
        )
        cross = (np.fft.fft2(apodization * np.nan_to_num(plus - minus) / 2) * truth.conj()).real
        return (
            np.array(
                [cross[annulus].sum() / np.sum(np.abs(truth[annulus]) ** 2) for annulus in annuli]
            )
            ** 2
        )

    methods: dict[str, dict[str, Any]] = {
        "planck-y": {"model": _load_model("planck-y", instrument)},
        "planck-hfi-y": {"model": _load_model("planck-hfi-y", instrument)},
        "needlet ILC": {"method": "nilc", "instrument": instrument},
        "pixel ILC": {"method": "ilc", "instrument": instrument},
    }
    for name, method in methods.items():
        bands, responses = instrument.bands, compute_band_response("y", instrument)
        if "model" in method:
            metadata = method["model"].metadata
            bands, responses = metadata.instrument.bands, metadata.scaling.prior.response
        measured = {
            band.name: smooth_y(read_window(band))
            * (1e6 * integrate_spectrum(spectra.compute_thermal_sz_sed, read_rimo_bandpass(band)))
            for band in bands
        }
        assumed = {
            band.name: response * smooth_y(band.beam.compute_window(6000))
            for band, response in zip(bands, responses, strict=True)
        }
        transfer = compute_transfer(measured, method)
        _print_bias(f"{name}, transfer", transfer)
        _print_bias(f"{name}, from the instrument", transfer / compute_transfer(assumed, method))


def main() -> None:
    measurements = {"cmb": measure_cmb, "bands": measure_bands, "y": measure_y}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=measurements)
    parser.add_argument("--gaussian", action="store_true")
    parser.add_argument("--sky", type=int, default=0)
    arguments = parser.parse_args()
    instrument = deepsep.load_instrument(_GAUSSIAN_PRESET if arguments.gaussian else "planck")
    measurements[arguments.target](instrument, arguments.sky)


if __name__ == "__main__":
    main()
