"""The pressure profile of a galaxy cluster, its projected y profile, and scaling relations.

R500 is the radius within which the mean density is 500 times the critical density. M500 is the
mass within R500, and theta500 is the angle that R500 subtends.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.special
from astropy.cosmology import FlatLambdaCDM

from deepsep.sky.beams import ARCMIN

# The cosmology of the PSZ2 and MCXC catalogs.
COSMOLOGY = FlatLambdaCDM(H0=70, Om0=0.3)

# As in Planck's catalogs, the profile ends at this radius, and Y is the integral of y within it.
TRUNCATION_RADIUS_R500 = 5.0


class PressureProfile(NamedTuple):
    """The concentration and the three slopes of a generalized NFW pressure profile."""

    c500: float
    gamma: float
    alpha: float
    beta: float

    def compute_pressure(self, radius_r500: np.ndarray) -> np.ndarray:
        """Compute ``x^-gamma (1 + x^alpha)^((gamma - beta) / alpha)`` at ``x = c500 r / R500``."""
        x = self.c500 * radius_r500
        return x**-self.gamma * (1 + x**self.alpha) ** ((self.gamma - self.beta) / self.alpha)


UNIVERSAL_PROFILE = PressureProfile(1.177, 0.3081, 1.0510, 5.4905)  # Arnaud et al. 2010


@functools.cache
def _tabulate_transform(profile: PressureProfile) -> tuple[np.ndarray, np.ndarray]:
    radii = (np.arange(4000) + 0.5) * TRUNCATION_RADIUS_R500 / 4000
    shells = radii**2 * profile.compute_pressure(radii)
    wavenumbers = np.concatenate([np.linspace(0, 10, 500), np.linspace(10.1, 200, 1000)])
    return wavenumbers, np.sinc(np.outer(wavenumbers, radii) / np.pi) @ shells / shells.sum()


def compute_profile_transform(
    l_theta500: np.ndarray, profile: PressureProfile = UNIVERSAL_PROFILE
) -> np.ndarray:
    """Compute the Fourier transform of the projected profile, normalized to 1 at l = 0.

    `l_theta500` is the multipole times theta500 in radians. The result is 0 beyond 200.
    """
    return np.interp(l_theta500, *_tabulate_transform(profile), right=0)


def compute_y_profile(
    radius_arcmin: np.ndarray, theta500_arcmin: float, fwhm_arcmin: float
) -> np.ndarray:
    """Compute y at `radius_arcmin` for a universal profile with Y = 1 arcmin^2 and a Gaussian beam.

    It is the Hankel transform ``integral F(k) B(k) J_0(k r) k dk / (2 pi)``, where F is
    `compute_profile_transform` and B is the beam window.
    """
    sigma = fwhm_arcmin / np.sqrt(8 * np.log(2))
    radii = np.linspace(0, 1, 120) ** 2 * (TRUNCATION_RADIUS_R500 * theta500_arcmin + 5 * sigma)
    k_max = min(5.5 / sigma, 200 / theta500_arcmin)
    panel_count = (60 + int(k_max * radii[-1])) // 4
    nodes, weights = np.polynomial.legendre.leggauss(8)
    k = ((np.arange(panel_count)[:, None] + (nodes + 1) / 2) * k_max / panel_count).ravel()
    transform = compute_profile_transform(k * theta500_arcmin) * np.exp(-((k * sigma) ** 2) / 2)
    dk = np.tile(weights, panel_count) * k_max / panel_count / 2
    y = scipy.special.j0(np.outer(radii, k)) @ (transform * k * dk) / (2 * np.pi)
    return np.interp(radius_arcmin, radii, y, right=0)


def compute_angular_diameter_distance_mpc(redshift: np.ndarray) -> np.ndarray:
    """Compute the angular diameter distance D_A in `COSMOLOGY`."""
    return COSMOLOGY.angular_diameter_distance(redshift).value


def compute_r500_mpc(m500_msun: np.ndarray, redshift: np.ndarray) -> np.ndarray:
    """Compute R500 from ``M500 = (4 pi / 3) 500 rho_crit(z) R500^3``."""
    critical_density = COSMOLOGY.critical_density(redshift).to_value("Msun / Mpc3")
    return np.cbrt(m500_msun / (4 / 3 * np.pi * 500 * critical_density))


def compute_expected_y_arcmin2(m500_msun: np.ndarray, redshift: np.ndarray) -> np.ndarray:
    """Compute Y within 5 R500 from a hydrostatic mass, by Planck's scaling relation.

    ``D_A^2 Y500 = 10^-4.19 (M500 / 6e14 Msun)^1.79 E(z)^(2/3) Mpc^2``, and ``Y = 1.8 Y500``.
    """
    y500_mpc2 = 10**-4.19 * (m500_msun / 6e14) ** 1.79 * COSMOLOGY.efunc(redshift) ** (2 / 3)
    return 1.8 * y500_mpc2 / (compute_angular_diameter_distance_mpc(redshift) * ARCMIN) ** 2
