"""The instrument model: bandpass, beam, pixel window, calibration errors and noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from deepsep.simulate.cib import compute_cib_monopole_uk
from deepsep.simulate.fields import draw_gaussian_field, draw_lognormal_factor
from deepsep.simulate.foreground import Emission, Foreground, Template
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry, compute_abs_sin_latitude, compute_map_window
from deepsep.sky.harmonics import compute_transfer_function
from deepsep.sky.instrument import AnyGrid, Band


@dataclass(frozen=True)
class SkyComponents:
    """A sky before any instrument: the CMB's modes in uK_CMB, and the fields of a `Foreground`."""

    cmb_modes: np.ndarray
    continua: Sequence[Emission]
    lines: Mapping[float, np.ndarray]
    templates: Sequence[Template]

    @classmethod
    def from_foreground(cls, cmb_modes: np.ndarray, foreground: Foreground) -> Self:
        """Combine the CMB with a foreground."""
        return cls(cmb_modes, foreground.continua, foreground.lines, foreground.templates)


def observe_band(sky: SkyComponents, band: Band, grid: AnyGrid, errors: np.ndarray) -> np.ndarray:
    """Compute one band's noiseless map in uK_CMB, of shape ``(pixel_count,)``.

    Parameters
    ----------
    errors
        The errors in gain, beam width, frequency and zero level, of shape ``(4,)``, in units of
        the band's standard errors. A relative error e in the width multiplies the beam window by
        ``B_l^(2 e)``, and one in frequency rescales the whole bandpass.
    """
    standard_errors = (band.gain_error, band.beam_error, band.frequency_error, band.zero_error_uk)
    gain_error, width_error, frequency_error, zero_level_uk = errors * standard_errors
    shifted_ghz = tuple(ghz * (1 + frequency_error) for ghz in band.bandpass.ghz)
    bandpass = band.bandpass.model_copy(update={"ghz": shifted_ghz})
    quadrature = np.transpose(bandpass.compute_quadrature()).tolist()

    geometry: Geometry = grid.geometry
    foreground_map = np.zeros(geometry.size)
    for emission in sky.continua:
        foreground_map += sum(weight * emission(ghz) for ghz, weight in quadrature)
    for ghz, line_map in sky.lines.items():
        if response := bandpass.compute_line_response(ghz):
            foreground_map += response * line_map
    lmax = geometry.lmax
    modes = sky.cmb_modes + geometry.analyze_maps(foreground_map, lmax, exact=False)
    for template_modes, sed in sky.templates:
        modes += template_modes * sum(weight * sed(ghz) for ghz, weight in quadrature)

    window = compute_map_window(grid.get_working_beam(band.beam), geometry, lmax)
    window = window * band.native_beam.compute_window(lmax).clip(1e-6) ** (2 * width_error)
    band_map = geometry.synthesize_maps(geometry.filter_modes(modes, window))
    return (1 + gain_error) * band_map + compute_cib_monopole_uk(band) + zero_level_uk


def draw_scan_pattern(geometry: Geometry, rng: np.random.Generator) -> np.ndarray:
    """Draw a satellite's relative noise level: lowest at the ecliptic poles, with an rms near 1."""
    sin_latitude = compute_abs_sin_latitude(geometry, "G", latitude_frame="E")
    variance = np.sqrt(1.02 - sin_latitude**2) / 0.81
    return np.sqrt(variance * np.exp(0.15 * draw_gaussian_field(geometry, rng, slope=4, knee=5)))


def draw_white_noise(
    depth_uk_arcmin: np.ndarray, geometry: Geometry, rng: np.random.Generator
) -> np.ndarray:
    """Draw independent pixel noise in uK_CMB, whose overall level scatters by 5 %."""
    sigma_uk = draw_lognormal_factor(rng, 0.05) * depth_uk_arcmin * ARCMIN / geometry.pixel_sr**0.5
    return sigma_uk * rng.standard_normal(len(sigma_uk))


def smooth_noise_to_grid(
    noise: np.ndarray, band: Band, grid: AnyGrid, native_geometry: Geometry
) -> np.ndarray:
    """Apply the filter that converts the band's native beam and pixels to those of `grid`."""
    geometry: Geometry = grid.geometry
    beam, lmax = grid.get_working_beam(band.beam), geometry.lmax
    if (native_geometry, band.native_beam) == (geometry, beam):
        return noise
    transfer_function = compute_transfer_function(
        compute_map_window(band.native_beam, native_geometry, lmax),
        compute_map_window(beam, geometry, lmax),
    )
    return geometry.synthesize_maps(
        geometry.filter_modes(geometry.analyze_maps(noise, lmax, exact=False), transfer_function)
    )
