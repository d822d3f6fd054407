"""Leakage of radio sources and dusty galaxies into a method's map."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from deepsep.sky.beams import Beam
from deepsep.sky.maps import SkyMaps
from deepsep.sky.pixels import compute_robust_std
from deepsep.sky.responses import integrate_sed_over_bands
from deepsep.sky.sampling_error import Estimates, estimate_rms_ratio
from deepsep.sky.sed import compute_mjy_sr_per_k_rj, compute_modified_blackbody_sed
from deepsep.sky.signal_free import apply_band_response
from deepsep.validation.injected_signals import draw_source_pixels, render_sources
from deepsep.validation.injection import InjectionBackground
from deepsep.validation.task import Separator, ValidationTask

# The injected fluxes, as multiples of the detection limit in the most sensitive band.
FLUX_MULTIPLES = (1, 4, 16)
DETECTION_THRESHOLD_SIGMAS = 5.0

# By source type: the reference frequency of its flux in GHz, and its unnormalized flux density.
_SOURCE_SPECTRA: dict[str, tuple[float, Callable[[Any], Any]]] = {
    "radio": (100.0, lambda ghz: ghz**-0.5),
    "dusty": (857.0, lambda ghz: ghz**2 * compute_modified_blackbody_sed(ghz, 1.6, 25.0, 857)),
}

# A source's flux multiple and type.
type _SourceClass = tuple[int, str]


def compute_source_sed(task: ValidationTask, source_type: str) -> np.ndarray:
    """Compute each band's uK_CMB for 1 Jy/sr at the reference frequency of `source_type`."""
    reference_ghz, compute_flux = _SOURCE_SPECTRA[source_type]
    return integrate_sed_over_bands(
        lambda ghz: compute_flux(ghz) / compute_flux(reference_ghz) / compute_mjy_sr_per_k_rj(ghz),
        task.instrument,
    )


def _compute_unit_source_snr(sky: SkyMaps, pixel: int, mask: np.ndarray) -> np.ndarray:
    """Compute each band's signal-to-noise ratio for a source of 1 uK sr, after a high-pass filter.

    The noise is the robust standard deviation of the filtered band within `mask`.
    """
    geometry, lmax = sky.geometry, sky.geometry.lmax
    cutoff_arcmin = max(3 * sky.grid.fwhm_arcmin, 6 * geometry.pixel_sr**0.5 * 10800 / np.pi)
    window = 1 - Beam(fwhm_arcmin=cutoff_arcmin).compute_window(lmax)

    def apply_high_pass(values: np.ndarray) -> np.ndarray:
        modes = geometry.analyze_maps(values - values.mean(), lmax, exact=False)
        return geometry.synthesize_maps(geometry.filter_modes(modes, window))

    source_maps = apply_band_response(sky, render_sources(sky.grid, np.array([pixel]), np.ones(1)))
    return np.array(
        [
            apply_high_pass(source_map)[pixel] / compute_robust_std(apply_high_pass(band_map)[mask])
            for source_map, band_map in zip(source_maps, sky.uk_cmb, strict=True)
        ]
    )


def _inject_sources(
    task: ValidationTask,
    sky: SkyMaps,
    mask: np.ndarray,
    pixels: np.ndarray,
    classes: Sequence[_SourceClass],
) -> tuple[SkyMaps, np.ndarray]:
    """Inject a source of each class at its pixel, and return the new sky and the fluxes in Jy."""
    unit_snr = _compute_unit_source_snr(sky.smooth_to_fwhm(task.grid.fwhm_arcmin), pixels[0], mask)
    source_bands, fluxes_jy = np.zeros(sky.uk_cmb.shape), np.zeros(len(pixels))
    for source_type in _SOURCE_SPECTRA:
        sed = compute_source_sed(task, source_type)
        limit_jy = DETECTION_THRESHOLD_SIGMAS / (unit_snr * sed).max()
        fluxes = np.array(
            [limit_jy * multiple * (kind == source_type) for multiple, kind in classes]
        )
        source_bands += apply_band_response(sky, render_sources(sky.grid, pixels, fluxes), sed)
        fluxes_jy += fluxes
    return replace(sky, uk_cmb=sky.uk_cmb + source_bands), fluxes_jy


def _summarize_peaks(task: ValidationTask, rows: Sequence[Sequence[float]]) -> dict[str, float]:
    """Summarize rows of ``(flux, peak, peak / sigma)``. For y, only positive peaks are detected."""
    _, peaks, snrs = np.transpose(rows)
    is_detected = (snrs if task.target == "y" else np.abs(snrs)) > DETECTION_THRESHOLD_SIGMAS
    rms = np.sqrt(np.mean(snrs**2))
    return {"count": len(rows), "peak": peaks.mean(), "rms_sigmas": rms, "false": is_detected.sum()}


def measure_source_leakage(
    task: ValidationTask,
    separators: Mapping[str, Separator],
    backgrounds: Sequence[InjectionBackground],
    residual_rms: Mapping[str, float],
) -> tuple[list[dict[str, Any]], Estimates]:
    """Inject point sources into the bands, and measure their residual peaks in each method's map.

    Parameters
    ----------
    separators
        The method under test, then the baselines.
    residual_rms
        Each method's residual rms on the test skies, in map units. It normalizes the estimates, so
        that a large predicted sigma cannot hide a peak.

    Returns
    -------
    rows : list of dict
        The ``sources`` entry of ``scores.json``: for each source type and flux multiple, the flux
        and each method's peak, also in units of its predicted sigma or else its residual rms.
    estimates : Estimates
        The rms peak of the faintest sources of each type, for the method under test.
    """
    rng = np.random.default_rng(4)
    all_classes = list(itertools.product(FLUX_MULTIPLES, _SOURCE_SPECTRA))
    class_cycle = itertools.cycle(all_classes)
    # By source class and method name, a row (flux, peak, peak / sigma) for each source.
    measurements: dict[tuple[_SourceClass, str], list[list[float]]] = defaultdict(list)
    for sky, results in backgrounds:
        weights = task.compute_apodized_mask(sky)
        pixels = draw_source_pixels(sky, weights, 4 * len(all_classes), rng)
        classes = list(itertools.islice(class_cycle, len(pixels)))
        mask = weights > weights.max() / 2
        perturbed_sky, fluxes_jy = _inject_sources(task, sky, mask, pixels, classes)
        for name, separator in separators.items():
            perturbed = separator(perturbed_sky)
            peaks = (perturbed.values - results[name].values)[pixels]
            sigma = (
                residual_rms[name] if perturbed.sigma is None else perturbed.sigma.ravel()[pixels]
            )
            for source_class, *row in zip(classes, fluxes_jy, peaks, peaks / sigma, strict=True):
                measurements[source_class, name].append(row)

    tested_name = next(iter(separators))
    injected_classes = {source_class for source_class, _ in measurements}
    rows = [
        {
            "kind": source_type,
            "strength": multiple,
            "ghz": _SOURCE_SPECTRA[source_type][0],
            "jy": np.mean(measurements[(multiple, source_type), tested_name], axis=0)[0],
            "methods": {
                name: _summarize_peaks(task, measurements[(multiple, source_type), name])
                for name in separators
            },
        }
        for multiple, source_type in sorted(injected_classes, key=lambda pair: pair[::-1])
    ]
    estimates = {
        f"{source_type} sources": estimate_rms_ratio(
            [peak**2 for _, peak, _ in measurements[(FLUX_MULTIPLES[0], source_type), tested_name]],
            residual_rms[tested_name] ** 2,
        )
        for source_type in _SOURCE_SPECTRA
    }
    return rows, {"sources": estimates}
