"""Extragalactic point sources: radio sources and dusty galaxies."""

import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.simulate.fields import draw_lognormal_factor, draw_power_law
from deepsep.simulate.foreground import Foreground
from deepsep.sky.geometry import Geometry
from deepsep.sky.sed import compute_mjy_sr_per_k_rj, compute_modified_blackbody_sed

# Both are well below the detection limits of Planck's catalogs.
_MAX_UNRESOLVED_RADIO_JY = 0.1  # at 30 GHz
_MAX_UNRESOLVED_DUSTY_JY = 0.5  # at 857 GHz


def draw_point_sources(
    geometry: Geometry, config: TrainingConfig, rng: np.random.Generator, *, resolved: bool = True
) -> Foreground:
    """Draw Poisson sources with power-law number counts, each with its own SED.

    Above 1 Jy there are about 24 radio sources per steradian at 30 GHz, and 100 dusty galaxies at
    857 GHz. If `resolved` is false, only the faint sources of the same realization remain. The
    result is empty unless ``config.point_sources`` is set.
    """
    if not config.point_sources:
        return Foreground()
    area_sr = geometry.size * geometry.pixel_sr * draw_lognormal_factor(rng, 0.15)
    radio_jy = np.concatenate([
        draw_power_law(rng, expected_count=72 * area_sr, minimum=0.5, maximum=70, slope=1.5),
        draw_power_law(rng, expected_count=850 * area_sr, minimum=0.05, maximum=0.5, slope=1.1),
    ])  # fmt: skip
    spectral_index = rng.normal(rng.normal(-0.25, 0.1), 0.35, len(radio_jy))
    steepening = rng.uniform(0.1, 0.7, len(radio_jy))  # of the index above 70 GHz
    dusty_jy = draw_power_law(
        rng, expected_count=600 * area_sr, minimum=0.3, maximum=1000, slope=1.5
    )
    kelvin = rng.uniform(16, 30, len(dusty_jy))
    if not resolved:
        radio_jy[radio_jy > _MAX_UNRESOLVED_RADIO_JY] = 0
        dusty_jy[dusty_jy > _MAX_UNRESOLVED_DUSTY_JY] = 0
    dusty_amplitude = dusty_jy / (857**2 * compute_modified_blackbody_sed(857, 1.6, kelvin, 857))
    pixel_indices = rng.integers(geometry.size, size=len(radio_jy) + len(dusty_jy))
    source_matrix = geometry.build_point_source_matrix(pixel_indices, rng)

    def compute_emission(ghz: float) -> np.ndarray:
        spectral_break = ((1 + (ghz / 70) ** 2) / 1.18) ** (-steepening / 2)
        fluxes_jy = np.concatenate([
            radio_jy * (ghz / 30) ** spectral_index * spectral_break,
            dusty_amplitude * ghz**2 * compute_modified_blackbody_sed(ghz, 1.6, kelvin, 857),
        ])  # fmt: skip
        return source_matrix @ (fluxes_jy / compute_mjy_sr_per_k_rj(ghz))

    return Foreground(continua=[compute_emission])
