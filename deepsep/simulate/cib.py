"""The cosmic infrared background (CIB)."""

from collections.abc import Callable

import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.simulate.fields import draw_lognormal_factor
from deepsep.simulate.foreground import Foreground, Template
from deepsep.sky.geometry import Geometry
from deepsep.sky.instrument import Band
from deepsep.sky.sed import ScalarOrArray, compute_mjy_sr_per_k_rj, compute_modified_blackbody_sed
from deepsep.sky.units import compute_uk_cmb_per_unit

# The zero levels of Planck's maps, by frequency in GHz.
PLANCK_CIB_MONOPOLES_MJY_SR = {
    100: 0.0030,
    143: 0.0079,
    217: 0.033,
    353: 0.13,
    545: 0.35,
    857: 0.64,
}

# Each redshift shell's apparent temperature in K, and its fraction of the power at 857 GHz.
_SHELLS = ((9.0, 0.15), (12.0, 0.5), (16.0, 0.35))


def build_infrared_sed(
    spectral_index: float, kelvin: float
) -> Callable[[ScalarOrArray], ScalarOrArray]:
    """Build the SED of a modified blackbody, in uK_RJ per Jy/sr at 857 GHz."""
    normalization = compute_modified_blackbody_sed(857, spectral_index, kelvin, 857)
    normalization = normalization * compute_mjy_sr_per_k_rj(857)
    return lambda ghz: (
        compute_modified_blackbody_sed(ghz, spectral_index, kelvin, 857) / normalization
    )


def draw_cib(geometry: Geometry, config: TrainingConfig, rng: np.random.Generator) -> Foreground:
    """Draw the CIB's anisotropies as three independent Gaussian redshift shells.

    The shells share one angular spectrum, a power law plus shot noise. Their temperatures differ,
    so the CIB partly decorrelates between bands.
    """
    ell = np.arange(geometry.lmax + 1)
    clustering_cl = 2.9e5 * (np.hypot(ell, 60) / 187) ** -rng.normal(1.35, 0.05)
    cl_jy2_sr = draw_lognormal_factor(rng, 0.15) * (clustering_cl + 5e3) * (ell > 0)
    spectral_index = rng.normal(1.5, 0.1)
    templates: list[Template] = []
    for median_kelvin, power_fraction in _SHELLS:
        sed = build_infrared_sed(spectral_index, median_kelvin * draw_lognormal_factor(rng, 0.08))
        templates.append((geometry.draw_gaussian_modes(power_fraction * cl_jy2_sr, rng), sed))
    return Foreground(templates=templates)


def compute_cib_monopole_uk(band: Band) -> float:
    """Compute the CIB monopole in uK_CMB from Planck's zero levels; it is 0 below 100 GHz."""
    log_ghz, log_monopole = np.log(list(PLANCK_CIB_MONOPOLES_MJY_SR.items())).T
    monopole_mjy_sr = np.exp(np.interp(np.log(band.ghz), log_ghz, log_monopole, left=-np.inf))
    return float(monopole_mjy_sr * compute_uk_cmb_per_unit("MJy/sr", band))
