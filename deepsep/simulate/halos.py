"""Groups and clusters drawn from a mass function, with their SZ, infrared and radio fluxes."""

import functools
import threading
from typing import NamedTuple

import numpy as np

from deepsep.simulate.fields import draw_lognormal_factor
from deepsep.sky import pressure
from deepsep.sky.beams import ARCMIN

_LOG_MASSES = np.linspace(np.log(2e13), np.log(3e15), 51)  # of M500 in solar masses
_LOG_REDSHIFTS = np.linspace(np.log(0.015), np.log(3), 61)

_HYDROSTATIC_MASS_FRACTION = 0.8  # 1 - b
_PIVOT_MASS_MSUN, _PIVOT_REDSHIFT = 5e14, 0.25
_RADIO_LOUD_FRACTION = 0.3

# The log-normal scatter of each field of `Halos`.
_SIGMA_BETWEEN_HALOS = [[0.25], [0.2], [0.5], [1.5]]
_SIGMA_BETWEEN_SKIES = [[0.1], [0.05], [0.5], [0.5]]

_COLOSSUS_LOCK = threading.Lock()  # Colossus keeps its cosmology in a global variable


class Halos(NamedTuple):
    """Halo properties, each of shape ``(halo_count,)``."""

    y_arcmin2: np.ndarray
    theta500_arcmin: np.ndarray
    infrared_jy: np.ndarray  # at 857 GHz
    radio_jy: np.ndarray  # at 100 GHz


@functools.cache
def _tabulate_population() -> tuple[np.ndarray, np.ndarray]:
    """Tabulate cells of mass and redshift, in decreasing order of Y.

    Returns
    -------
    counts_per_sr : ndarray
        The expected number of halos, of shape ``(cell_count,)``.
    medians : ndarray
        The fields of `Halos` without scatter, of shape ``(4, cell_count)``.
    """
    from colossus.cosmology import cosmology
    from colossus.lss.mass_function import massFunction

    cosmology.setCosmology("planck18", persistence="")
    masses, redshifts = np.exp(_LOG_MASSES), np.exp(_LOG_REDSHIFTS)[:, None]
    h = cosmology.getCurrent().h
    density_per_mpc3 = h**3 * np.array([
        massFunction(masses * h, z, mdef="500c", model="tinker08", q_out="dndlnM")
        for z in redshifts[:, 0]
    ])  # fmt: skip
    volume_mpc3 = pressure.COSMOLOGY.differential_comoving_volume(redshifts).value * redshifts
    counts = density_per_mpc3 * volume_mpc3 * np.diff(_LOG_MASSES)[0] * np.diff(_LOG_REDSHIFTS)[0]

    distance_mpc = pressure.compute_angular_diameter_distance_mpc(redshifts)
    pivot_distance_mpc = pressure.compute_angular_diameter_distance_mpc(np.array(_PIVOT_REDSHIFT))
    redshift_ratio = (1 + redshifts) / (1 + _PIVOT_REDSHIFT)
    # The inverse square of the luminosity distance, relative to the pivot's.
    flux_factor = (pivot_distance_mpc / distance_mpc / redshift_ratio**2) ** 2
    hydrostatic_masses = _HYDROSTATIC_MASS_FRACTION * masses
    medians = Halos(
        pressure.compute_expected_y_arcmin2(hydrostatic_masses, redshifts),
        pressure.compute_r500_mpc(hydrostatic_masses, redshifts) / distance_mpc / ARCMIN,
        0.8 * masses / _PIVOT_MASS_MSUN * redshift_ratio**4.5 * flux_factor,
        1.5e-3 * np.sqrt(masses / _PIVOT_MASS_MSUN) * redshift_ratio**3 * flux_factor,
    )
    order = np.argsort(-medians.y_arcmin2, axis=None)
    return counts.ravel()[order], np.reshape(medians, (4, -1))[:, order]


def draw_halos(area_sr: float, rng: np.random.Generator, *, max_count: int) -> Halos:
    """Draw the halos above 2e13 solar masses in an area, from Tinker et al.'s (2008) mass function.

    The faintest cells of mass and redshift are dropped until at most `max_count` halos are
    expected.
    """
    with _COLOSSUS_LOCK:
        counts_per_sr, medians = _tabulate_population()
    expected_counts = counts_per_sr * area_sr * draw_lognormal_factor(rng, 0.15)
    expected_counts = expected_counts[np.cumsum(expected_counts) <= max_count]
    cell_indices = np.repeat(np.arange(len(expected_counts)), rng.poisson(expected_counts))
    halo_factors = rng.lognormal(0, _SIGMA_BETWEEN_HALOS, (4, len(cell_indices)))
    factors = halo_factors * rng.lognormal(0, _SIGMA_BETWEEN_SKIES)
    halos = Halos(*medians[:, cell_indices] * factors)
    is_radio_loud = rng.uniform(size=len(cell_indices)) < _RADIO_LOUD_FRACTION
    return halos._replace(radio_jy=halos.radio_jy * is_radio_loud)
