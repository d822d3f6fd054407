"""Spectral energy distributions (SEDs), in Rayleigh-Jeans temperature at frequencies in GHz."""

from typing import Any

import numpy as np

T_CMB_K = 2.7255
KELVIN_PER_GHZ = 0.04799243  # h / k
SPEED_OF_LIGHT_KM_S = 299792.458

type ScalarOrArray = Any  # the arguments of a function are broadcast against each other


def compute_mjy_sr_per_k_rj(ghz: ScalarOrArray) -> ScalarOrArray:
    """Compute the intensity of 1 K_RJ in MJy/sr: ``2 k nu^2 / c^2``."""
    return 3.0723584e-2 * ghz**2


def compute_cmb_sed(ghz: ScalarOrArray) -> ScalarOrArray:
    """Compute K_RJ per K_CMB: ``x^2 e^x / (e^x - 1)^2``, with ``x = h nu / (k T_CMB)``."""
    half_x = KELVIN_PER_GHZ * ghz / T_CMB_K / 2
    return (half_x / np.sinh(half_x)) ** 2


def compute_thermal_sz_sed(ghz: ScalarOrArray) -> ScalarOrArray:
    """Compute K_RJ per unit Compton y, without relativistic corrections.

    In K_CMB it is ``T_CMB (x coth(x / 2) - 4)``, with ``x = h nu / (k T_CMB)``.
    """
    x = KELVIN_PER_GHZ * ghz / T_CMB_K
    return T_CMB_K * (x / np.tanh(x / 2) - 4) * compute_cmb_sed(ghz)


def compute_modified_blackbody_sed(
    ghz: ScalarOrArray,
    spectral_index: ScalarOrArray,
    temperature_k: ScalarOrArray,
    pivot_ghz: float,
) -> ScalarOrArray:
    """Compute K_RJ per unit optical depth at `pivot_ghz`, for optically thin emission.

    The SED is ``(nu / nu_0)^beta (h nu / k) / (exp(h nu / (k T)) - 1)``, where nu_0 is
    `pivot_ghz`, beta is `spectral_index` and T is `temperature_k`.
    """
    photon_energy_k = KELVIN_PER_GHZ * ghz
    return (
        (ghz / pivot_ghz) ** spectral_index
        * photon_energy_k
        / np.expm1(photon_energy_k / temperature_k)
    )
