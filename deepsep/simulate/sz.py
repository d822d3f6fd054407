"""The thermal SZ sky of halos and diffuse gas, and the halos' infrared and radio emission.

Each profile is approximated by a sum of Gaussians whose widths lie on a grid of powers of two. All
Gaussians of one width are then painted by a single harmonic transform.
"""

import functools

import numpy as np
import scipy.optimize

from deepsep.simulate.cib import build_infrared_sed
from deepsep.simulate.fields import draw_gaussian_field, draw_lognormal_factor, to_lognormal
from deepsep.simulate.foreground import Template
from deepsep.simulate.halos import draw_halos
from deepsep.sky import pressure
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry
from deepsep.sky.sed import compute_mjy_sr_per_k_rj, compute_thermal_sz_sed

# From a cool core to a disturbed cluster. Each halo is a random mixture of these.
_PROFILES = (
    pressure.PressureProfile(1.13, 0.77, 1.22, 5.49),
    pressure.UNIVERSAL_PROFILE,
    pressure.PressureProfile(1.08, 0.38, 1.41, 5.49),
    pressure.PressureProfile(1.81, 0.31, 1.33, 4.13),
)
_OCTAVES = np.arange(-5, 2)  # the Gaussians' sigmas are theta500 times these powers of two
_DIFFUSE_Y = 1.5e-7


@functools.cache
def _fit_gaussian_mixtures() -> np.ndarray:
    """Fit the fraction of each profile's Y in each Gaussian, of shape (profile, octave)."""
    wavenumbers = np.geomspace(0.02, 60, 200)
    basis = np.exp(-(np.outer(wavenumbers, 2.0**_OCTAVES) ** 2) / 2)
    transforms = (pressure.compute_profile_transform(wavenumbers, profile) for profile in _PROFILES)
    amplitudes = np.array([scipy.optimize.nnls(basis, transform)[0] for transform in transforms])
    return amplitudes / amplitudes.sum(axis=1, keepdims=True)


def _assign_to_levels(
    octave_fractions: np.ndarray, theta500_rad: np.ndarray, base_sigma_rad: float
) -> np.ndarray:
    """Distribute each halo's Gaussians, of shape (halo, octave), over the common widths.

    Level 0 is a point source, and level n > 0 has ``sigma = base_sigma_rad 2^n``. The result has
    the shape (halo, level).
    """
    exact_level = np.log2(theta500_rad / base_sigma_rad)
    lower_level = np.floor(exact_level).astype(int)
    upper_weight = (4 ** (exact_level - lower_level) - 1) / 3  # preserves the Gaussian's variance
    level_count = max(1, lower_level.max(initial=0) + _OCTAVES[-1] + 2)
    level_fractions = np.zeros((len(exact_level), level_count))
    rows = np.arange(len(exact_level))
    for octave, fraction in zip(_OCTAVES, octave_fractions.T, strict=True):
        level_fractions[rows, (lower_level + octave).clip(0)] += fraction * (1 - upper_weight)
        level_fractions[rows, (lower_level + octave + 1).clip(0)] += fraction * upper_weight
    return level_fractions


def draw_sz_templates(
    geometry: Geometry, rng: np.random.Generator, *, correlated: bool
) -> list[Template]:
    """Draw Compton y from halos that trace a log-normal field of diffuse gas.

    Returns
    -------
    list of Template
        The first is y. If `correlated`, the halos' dusty galaxies (Jy/sr at 857 GHz) and central
        radio sources (Jy/sr at 100 GHz) follow.
    """
    density = to_lognormal(draw_gaussian_field(geometry, rng, slope=1.3, knee=60), 0.6)
    density = density.astype(float)
    area_sr = geometry.size * geometry.pixel_sr
    halos = draw_halos(area_sr, rng, max_count=max(3000, geometry.size // 4))
    halo_count = len(halos.y_arcmin2)
    pixel_indices = rng.choice(geometry.size, halo_count, p=density / density.sum())
    source_matrix = geometry.build_point_source_matrix(pixel_indices, rng)
    base_sigma_rad = geometry.pixel_sr**0.5 / 8
    profile_weights = rng.dirichlet([0.5] * len(_PROFILES), halo_count)
    octave_fractions = np.einsum("hp,po->ho", profile_weights, _fit_gaussian_mixtures())
    fractions = _assign_to_levels(octave_fractions, halos.theta500_arcmin * ARCMIN, base_sigma_rad)
    ell = np.arange(geometry.lmax + 1)

    def analyze_map(values: np.ndarray) -> np.ndarray:
        return geometry.analyze_maps(values, geometry.lmax, exact=False)

    def paint_halos(fluxes: np.ndarray, diffuse_amplitude: float) -> np.ndarray:
        modes = analyze_map(
            source_matrix @ (fluxes * fractions[:, 0]) + diffuse_amplitude * (density - 1)
        )
        for level in range(1, fractions.shape[1]):
            window = np.exp(-((ell * base_sigma_rad * 2**level) ** 2) / 2)
            modes += geometry.filter_modes(
                analyze_map(source_matrix @ (fluxes * fractions[:, level])), window
            )
        return modes

    y_modes = paint_halos(halos.y_arcmin2 * ARCMIN**2, _DIFFUSE_Y * draw_lognormal_factor(rng, 0.3))
    templates: list[Template] = [(y_modes, lambda ghz: 1e6 * compute_thermal_sz_sed(ghz))]
    if correlated:
        kelvin, radio_index = 13 * draw_lognormal_factor(rng, 0.15), rng.normal(-0.6, 0.15)
        templates += [
            (paint_halos(halos.infrared_jy, 0), build_infrared_sed(1.6, kelvin)),
            (
                analyze_map(source_matrix @ halos.radio_jy),
                lambda ghz: (ghz / 100) ** radio_index / compute_mjy_sr_per_k_rj(ghz),
            ),
        ]
    return templates
