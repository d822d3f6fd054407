"""Galactic free-free emission."""

import math

import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.simulate.fields import draw_gaussian_field, draw_lognormal_factor, to_lognormal
from deepsep.simulate.foreground import Foreground
from deepsep.simulate.galaxy import Galaxy

_PIVOT_GHZ = 23.0


def _compute_gaunt_factor(ghz: float, kelvin: np.ndarray) -> np.ndarray:
    """Compute the fit of Draine (2011) at the electron temperature `kelvin`."""
    exponent = math.sqrt(3) / math.pi
    return np.log(math.exp(5.96) * ghz**-exponent * (kelvin / 1e4) ** (1.5 * exponent) + math.e)


def draw_free_free(galaxy: Galaxy, config: TrainingConfig, rng: np.random.Generator) -> Foreground:
    """Draw diffuse ionized gas, and H II regions in a thin distant disk and a thick nearby one.

    The SED in uK_RJ is ``g(nu, T_e) / nu^2``, where g is the Gaunt factor and the electron
    temperature T_e varies about 7000 K.
    """
    gas_field = galaxy.draw_correlated_field(
        rng, correlation=rng.uniform(0.3, 0.7), slope=rng.uniform(2.4, 2.9), knee=8
    )
    region_field = draw_gaussian_field(galaxy.geometry, rng, slope=2.4, knee=40)
    diffuse = 7 * galaxy.compute_path_length() ** 1.6
    diffuse = diffuse * to_lognormal(gas_field, rng.uniform(0.9, 1.4))
    scale_deg = 0.7 * draw_lognormal_factor(rng, 0.2)
    distant = 3.8e4 * (0.07 + galaxy.inner_weight) * galaxy.compute_disk_profile(scale_deg)
    nearby = 250 * galaxy.compute_disk_profile(6)
    nearby = nearby * to_lognormal(0.8 * region_field + 0.6 * gas_field, 2.0)
    diffuse_scale, region_scale = draw_lognormal_factor(rng, 0.35), draw_lognormal_factor(rng, 0.3)
    amplitude = diffuse_scale * diffuse + region_scale * (
        distant * to_lognormal(region_field, 0.9) + nearby
    )
    kelvin = 7000 * np.exp(galaxy.draw_parameter_map(rng, rng.normal(0, 0.15), 0.15))
    amplitude /= _compute_gaunt_factor(_PIVOT_GHZ, kelvin)

    def compute_emission(ghz: float) -> np.ndarray:
        return amplitude * (_PIVOT_GHZ / ghz) ** 2 * _compute_gaunt_factor(ghz, kelvin)

    return Foreground(continua=[compute_emission])
