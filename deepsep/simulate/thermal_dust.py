"""Galactic thermal dust emission."""

from typing import NamedTuple

import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.simulate.foreground import Foreground
from deepsep.simulate.galaxy import Galaxy
from deepsep.sky.sed import ScalarOrArray, compute_modified_blackbody_sed

_PIVOT_GHZ = 353.0
_MEAN_KELVIN = 19.7


class TwoComponentDust(NamedTuple):
    """A model of Finkbeiner, Davis and Schlegel (1999). Each pair is (cold, warm)."""

    spectral_indices: tuple[float, float]
    cold_fraction: float
    opacity_ratio: float
    temperatures_kelvin: tuple[float, float]

    def compute_sed(self, ghz: float, temperature_scale: ScalarOrArray) -> ScalarOrArray:
        """Compute the unnormalized Rayleigh-Jeans SED, with both temperatures scaled."""
        weights = (self.cold_fraction * self.opacity_ratio, 1 - self.cold_fraction)
        populations = zip(weights, self.spectral_indices, self.temperatures_kelvin, strict=True)
        return sum(
            weight * compute_modified_blackbody_sed(ghz, index, kelvin * temperature_scale, 3000.0)
            for weight, index, kelvin in populations
        )


TWO_COMPONENT_MODELS = {
    "fds7": TwoComponentDust((1.5, 2.6), 0.0309, 11.2, (9.6, 16.4)),
    "fds8": TwoComponentDust((1.67, 2.70), 0.0363, 13.0, (9.4, 16.2)),
}


def draw_thermal_dust(
    galaxy: Galaxy, config: TrainingConfig, rng: np.random.Generator
) -> Foreground:
    """Draw emission proportional to the optical depth, with the SED that ``config.dust`` selects.

    ``mbb`` is one modified blackbody whose index varies about 1.55 and whose temperature varies
    about 19.7 K. ``mixed`` uses it for half of the skies, and ``fds7`` or ``fds8`` for the rest.
    """
    model_name: str = config.dust
    if model_name == "mixed":
        model_name = str(rng.choice(["mbb", "mbb", "fds7", "fds8"]))
    optical_depth = galaxy.optical_depth  # a closure over `galaxy` would keep all of its maps
    temperature_scale = np.exp(
        galaxy.draw_parameter_map(rng, rng.normal(0, 0.04), 0.07)
        + 0.1 * galaxy.inner_weight * galaxy.compute_disk_profile(2)
    )
    if model_name == "mbb":
        spectral_index = galaxy.draw_parameter_map(rng, rng.normal(1.55, 0.07), 0.08)

        def compute_one_component_emission(ghz: float) -> np.ndarray:
            sed = compute_modified_blackbody_sed(
                ghz, spectral_index, _MEAN_KELVIN * temperature_scale, _PIVOT_GHZ
            )
            return 1e6 * optical_depth * sed

        return Foreground(continua=[compute_one_component_emission])

    model = TWO_COMPONENT_MODELS[model_name]
    # At the mean temperature, all models are equally bright at the pivot frequency.
    one_component_sed = compute_modified_blackbody_sed(_PIVOT_GHZ, 0, _MEAN_KELVIN, _PIVOT_GHZ)
    normalization = float(one_component_sed / model.compute_sed(_PIVOT_GHZ, 1.0))

    def compute_two_component_emission(ghz: float) -> np.ndarray:
        return 1e6 * normalization * optical_depth * model.compute_sed(ghz, temperature_scale)

    return Foreground(continua=[compute_two_component_emission])
