"""Random fields and distributions from which the components are drawn."""

import numpy as np

from deepsep.sky.geometry import Geometry

_NORMALIZATION_LMAX = 1000


def draw_gaussian_field(
    geometry: Geometry, rng: np.random.Generator, *, slope: float, knee: float
) -> np.ndarray:
    """Draw a zero-mean Gaussian field with ``C_l ~ (1 + (l / knee)^2)^(-slope / 2)``.

    The multipoles up to 1000 contribute unit variance, so C_l does not depend on the resolution.

    Returns
    -------
    ndarray
        Shape ``(pixel_count,)``, float32.
    """
    ell = np.arange(max(_NORMALIZATION_LMAX, geometry.lmax) + 1)
    cl = (ell > 0) * (1 + (ell / knee) ** 2) ** (-slope / 2)
    cl /= ((2 * ell + 1) * cl)[: _NORMALIZATION_LMAX + 1].sum() / (4 * np.pi)
    modes = geometry.draw_gaussian_modes(cl[: geometry.lmax + 1], rng)
    return geometry.synthesize_maps(modes, np.float32)


def to_lognormal(field: np.ndarray, sigma: float) -> np.ndarray:
    """Convert a Gaussian field g to ``exp(sigma g - sigma^2 Var(g) / 2)``, whose mean is near 1."""
    return np.exp(sigma * field - sigma**2 * field.var() / 2)


def draw_lognormal_factor(rng: np.random.Generator, sigma: float) -> float:
    """Draw a factor with a median of 1, whose logarithm has the standard deviation `sigma`."""
    return float(rng.lognormal(0, sigma))


def draw_power_law(
    rng: np.random.Generator, *, expected_count: float, minimum: float, maximum: float, slope: float
) -> np.ndarray:
    """Draw a Poisson number of values from `minimum` to `maximum`, with ``N(> x) ~ x^-slope``."""
    uniform = rng.uniform((minimum / maximum) ** slope, 1, rng.poisson(expected_count))
    return minimum * uniform ** (-1 / slope)
