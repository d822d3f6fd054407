"""Foregrounds that are absent from all training skies, for tests of robustness."""

import numpy as np

from deepsep.simulate.fields import draw_gaussian_field, to_lognormal
from deepsep.simulate.foreground import Emission
from deepsep.simulate.galaxy import Galaxy
from deepsep.sky.geometry import compute_abs_sin_latitude
from deepsep.sky.sed import compute_mjy_sr_per_k_rj, compute_modified_blackbody_sed


def draw_unseen_foregrounds(galaxy: Galaxy, rng: np.random.Generator) -> Emission:
    """Draw dust at 7 K, spinning dust that peaks at 45 GHz, hard synchrotron and zodiacal light.

    Each of the first three is about a quarter of the corresponding nominal component, at the
    frequency where their ratio is largest. The zodiacal light is 0.04 MJy/sr at 857 GHz in the
    ecliptic.
    """

    def draw_modulation(correlation: float) -> np.ndarray:
        field = galaxy.draw_correlated_field(rng, correlation=correlation, slope=2.6, knee=6)
        return to_lognormal(field, 0.6)

    nominal_dust_sed = float(compute_modified_blackbody_sed(100, 1.55, 19.7, 353))
    cold_dust = 0.25e6 * galaxy.optical_depth * draw_modulation(0) * nominal_dust_sed
    spinning_dust = 2.4e5 * galaxy.optical_depth * draw_modulation(0)
    synchrotron = 12 * galaxy.compute_path_length() ** 0.8 * (0.5 + galaxy.inner_weight)
    synchrotron = synchrotron * draw_modulation(0.2)
    sin_ecliptic_latitude = compute_abs_sin_latitude(galaxy.geometry, "G", latitude_frame="E")
    structure = 1 + 0.05 * draw_gaussian_field(galaxy.geometry, rng, slope=3.5, knee=10)
    zodiacal = 0.04e6 / compute_mjy_sr_per_k_rj(857) * structure / (1 + 3 * sin_ecliptic_latitude)

    def compute_emission(ghz: float) -> np.ndarray:
        cold_sed = compute_modified_blackbody_sed(ghz, 1, 7, 100)
        return (
            cold_dust * cold_sed / compute_modified_blackbody_sed(100, 1, 7, 100)
            + spinning_dust * (45 / ghz) ** 2 * np.exp(-(np.log(ghz / 45) ** 2) / (2 * 0.35**2))
            + synchrotron * (ghz / 23) ** -2.5
            + zodiacal * (ghz / 857) ** 1.0
        )

    return compute_emission
