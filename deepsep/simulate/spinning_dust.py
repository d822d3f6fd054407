"""Anomalous microwave emission from spinning dust."""

import math

import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.simulate.fields import draw_lognormal_factor
from deepsep.simulate.foreground import Foreground
from deepsep.simulate.galaxy import Galaxy

_PIVOT_GHZ = 23.0


def draw_spinning_dust(
    galaxy: Galaxy, config: TrainingConfig, rng: np.random.Generator
) -> Foreground:
    """Draw emission that traces the dust's optical depth.

    The SED in uK_RJ is ``exp(-ln(nu / nu_p)^2 / (2 w^2)) / nu^2``. The peak frequency nu_p varies
    over the sky about 21.5 GHz, and the width w is drawn once per sky.
    """
    amplitude = 9.5e6 * draw_lognormal_factor(rng, 0.3) * galaxy.optical_depth
    amplitude = amplitude * np.exp(galaxy.draw_parameter_map(rng, 0, 0.3))
    mean_log_peak = math.log(21.5 * draw_lognormal_factor(rng, 0.12))
    log_peak = galaxy.draw_parameter_map(rng, mean_log_peak, 0.12)
    width = rng.uniform(0.42, 0.75)

    def compute_emission(ghz: float) -> np.ndarray:
        exponent = (math.log(_PIVOT_GHZ) - log_peak) ** 2 - (math.log(ghz) - log_peak) ** 2
        return amplitude * (_PIVOT_GHZ / ghz) ** 2 * np.exp(exponent / (2 * width**2))

    return Foreground(continua=[compute_emission])
