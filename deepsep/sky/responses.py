"""Band responses: the SED of a component, integrated over each bandpass of an instrument."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from deepsep.options.separate import DEFAULT_CIB_INDEX, DEFAULT_CIB_KELVIN
from deepsep.sky import sed
from deepsep.sky.instrument import Instrument

Component = Literal["cmb", "y", "cib", "cib-index"]


def integrate_sed_over_bands(
    sed_function: Callable[[np.ndarray], np.ndarray], instrument: Instrument
) -> np.ndarray:
    """Convert an SED, a function from GHz to K_RJ, to K_CMB in each band."""
    quadratures = [band.bandpass.compute_quadrature() for band in instrument.bands]
    return np.array([weights @ sed_function(ghz) for ghz, weights in quadratures])


def compute_band_response(
    component: Component,
    instrument: Instrument,
    *,
    cib_index: float = DEFAULT_CIB_INDEX,
    cib_kelvin: float = DEFAULT_CIB_KELVIN,
) -> np.ndarray:
    """Compute the signal in each band, in uK_CMB, per unit amplitude of `component`.

    Parameters
    ----------
    component
        "cmb" is per uK_CMB, and "y" per unit Compton y. "cib" is a modified blackbody of arbitrary
        normalization, and "cib-index" its derivative with respect to the spectral index.
    cib_index, cib_kelvin
        The spectral index and the temperature of that modified blackbody. The defaults are the
        effective values of the whole cosmic infrared background (CIB) in Planck's bands.

    Returns
    -------
    ndarray
        Shape ``(band_count,)``.
    """
    if component == "cmb":
        return np.ones(len(instrument.bands))

    def compute_sed(ghz: np.ndarray) -> np.ndarray:
        if component == "y":
            return 1e6 * sed.compute_thermal_sz_sed(ghz)
        cib = sed.compute_modified_blackbody_sed(ghz, cib_index, cib_kelvin, 353.0)
        return cib if component == "cib" else cib * np.log(ghz / 353)

    return integrate_sed_over_bands(compute_sed, instrument)
