"""Lensed CMB power spectra from CAMB, for cosmologies drawn about WMAP's nine-year result."""

import functools
import threading

import camb
import numpy as np

# The mean and the standard deviation, by CAMB's names. The pivot of `As` is k = 0.002 / Mpc.
WMAP9_PARAMETERS = {
    "ombh2": (0.02264, 0.00050),
    "omch2": (0.1138, 0.0045),
    "H0": (70.0, 2.2),
    "ns": (0.972, 0.013),
    "tau": (0.089, 0.014),
    "As": (2.41e-9, 0.10e-9),
}

_CAMB_LOCK = threading.Lock()  # CAMB keeps global state between its calls


def draw_cosmology(rng: np.random.Generator) -> dict[str, float]:
    """Draw the six parameters from independent Gaussians, clipped at three standard deviations."""
    return {
        name: float(mean + sigma * np.clip(rng.standard_normal(), -3, 3))
        for name, (mean, sigma) in WMAP9_PARAMETERS.items()
    }


def compute_lensed_cl(lmax: int, **cosmology: float) -> np.ndarray:
    """Compute the lensed temperature C_l in uK^2, of shape ``(lmax + 1,)``.

    `cosmology` has the keys of `WMAP9_PARAMETERS`. The result is cached, so do not modify it.
    """
    with _CAMB_LOCK:
        return _run_camb(lmax, **cosmology)


@functools.lru_cache(2048)
def _run_camb(lmax: int, **cosmology: float) -> np.ndarray:
    # Lensing transfers power from multipoles well above lmax.
    camb_lmax = max(lmax + 200, 1500)
    parameters = camb.set_params(
        **cosmology, pivot_scalar=0.002, lmax=camb_lmax, lens_potential_accuracy=1
    )
    spectra = camb.get_results(parameters).get_lensed_scalar_cls(lmax, CMB_unit="muK", raw_cl=True)
    return spectra[:, 0]
