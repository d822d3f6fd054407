"""Galactic synchrotron emission."""

import math

import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.simulate.fields import draw_lognormal_factor, to_lognormal
from deepsep.simulate.foreground import Foreground
from deepsep.simulate.galaxy import Galaxy

_PIVOT_GHZ = 23.0


def draw_synchrotron(
    galaxy: Galaxy, config: TrainingConfig, rng: np.random.Generator
) -> Foreground:
    """Draw a broad halo and a disk, with a curved power-law SED.

    The SED in uK_RJ is ``exp(x (beta + c min(x, 2)))`` with ``x = ln(nu / 23 GHz)``. The index beta
    varies about -3.05 and is flatter in the plane. The curvature c is drawn once per sky.
    """
    field = galaxy.draw_correlated_field(
        rng, correlation=rng.uniform(0.1, 0.5), slope=rng.uniform(2.6, 3.1), knee=4
    )
    halo = 48 * galaxy.compute_path_length() ** 0.8 * (1 + 1.2 * galaxy.inner_weight)
    halo = halo * to_lognormal(field, rng.uniform(0.3, 0.55))
    scale_deg = 2.5 * draw_lognormal_factor(rng, 0.2)
    disk = 3500 * (0.08 + galaxy.inner_weight) * galaxy.compute_disk_profile(scale_deg)
    disk = disk * to_lognormal(field, 0.35)
    amplitude = draw_lognormal_factor(rng, 0.3) * halo + draw_lognormal_factor(rng, 0.3) * disk
    spectral_index = galaxy.draw_parameter_map(rng, rng.normal(-3.05, 0.1), 0.12)
    spectral_index += rng.uniform(0, 0.3) * galaxy.compute_disk_profile(6)
    curvature = rng.normal(-0.02, 0.04)

    def compute_emission(ghz: float) -> np.ndarray:
        log_ratio = math.log(ghz / _PIVOT_GHZ)
        return amplitude * np.exp(log_ratio * (spectral_index + curvature * min(log_ratio, 2)))

    return Foreground(continua=[compute_emission])
