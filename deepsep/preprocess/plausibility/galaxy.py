"""Detection of Galactic emission that raises the power of a map."""

import math

import healpy as hp
import numpy as np
import scipy

from deepsep.sky.maps import TargetComponent

# A Galactic mask leaves less than these fractions of the weight within these latitudes in degrees.
# On the whole sky they are 0.035 and 0.17.
_MAX_MASKED_FRACTIONS = {2.0: 0.003, 10.0: 0.06}

_MAX_CELL_COUNT = 800
_PLANE_CELL_FRACTION = 0.15
_BRIGHT_CELL_FRACTIONS = (0.01, 0.04, 0.15)
_MAX_P_VALUE = 1e-5

_RIDGE_LATITUDE_DEG = 3.0
_MIN_RIDGE_CONTRAST = 3.0
_MIN_RIDGE_CELL_COUNT = 3  # 28 modes, whose power exceeds 3 times the mean with p < 1e-6


def includes_galactic_plane(vectors: np.ndarray, weights: np.ndarray) -> bool:
    """Test whether a weight map leaves the Galactic plane unmasked.

    `weights` has shape `(pixel_count,)`, and the Galactic unit `vectors` `(3, pixel_count)`.
    """
    return any(
        np.average(np.abs(vectors[2]) < math.sin(math.radians(latitude)), weights=weights**2)
        > fraction
        for latitude, fraction in _MAX_MASKED_FRACTIONS.items()
    )


def _has_bright_ridge(
    sin_latitudes: np.ndarray, weights: np.ndarray, filtered: np.ndarray, sample_cell_count: float
) -> bool:
    """Test whether the power at |b| < 3 deg exceeds that elsewhere beyond Gaussian scatter."""
    is_ridge = sin_latitudes < math.sin(math.radians(_RIDGE_LATITUDE_DEG))
    norms, powers = (
        np.bincount(is_ridge, values**2, minlength=2) for values in (weights, filtered)
    )
    return bool(
        sample_cell_count * norms[1] / norms.sum() > _MIN_RIDGE_CELL_COUNT
        and powers[1] * norms[0] > _MIN_RIDGE_CONTRAST * powers[0] * norms[1]
    )


def measure_galactic_excess(
    vectors: np.ndarray,
    weights: np.ndarray,
    filtered: np.ndarray,
    *,
    ell: float,
    area_sr: float,
    target: TargetComponent,
) -> float:
    """Measure the ratio of a map's mean power to that of its high-latitude half.

    The result is 1 unless the cells of highest power are significantly concentrated at low
    latitudes. That rank test is distribution-free, so one bright cluster or source does not trigger
    it. The CMB is Gaussian, so for it a ridge of high power at ``|b| < 3 deg`` is evidence too.

    Parameters
    ----------
    vectors, weights, filtered
        A sample of pixels: Galactic unit vectors ``(3, pixel)``, weights, and the weighted map
        after a band-pass filter.
    ell
        The lowest multipole of that filter, whose wavelength bounds the size of independent cells.
    area_sr
        The area that the sample covers.
    target
        The map's component.
    """
    cell_radians = max(math.sqrt(area_sr / _MAX_CELL_COUNT), math.tau / ell)
    nside = max(1, round(math.sqrt(math.pi / 3) / cell_radians))
    cells = np.unique(hp.vec2pix(nside, *vectors), return_inverse=True)[1]
    norms, powers, latitude_sums = (
        np.bincount(cells, terms)
        for terms in (weights**2, filtered**2, weights**2 * np.abs(vectors[2]))
    )
    is_covered = norms > 0.1 * np.average(norms, weights=norms)
    by_latitude = np.flatnonzero(is_covered)[
        np.argsort(latitude_sums[is_covered] / norms[is_covered])
    ]
    cell_count = len(by_latitude)
    plane_count = math.ceil(_PLANE_CELL_FRACTION * cell_count)
    by_power = np.argsort(-powers[by_latitude] / norms[by_latitude])
    bright_counts = np.ceil(cell_count * np.array(_BRIGHT_CELL_FRACTIONS)).astype(int)
    coincidences = np.cumsum(by_power < plane_count)[bright_counts - 1]
    # The binomial tail, which bounds the hypergeometric one.
    p_values = scipy.special.bdtrc(coincidences - 1, bright_counts, plane_count / cell_count)
    has_ridge = target == "cmb" and _has_bright_ridge(
        np.abs(vectors[2]), weights, filtered, area_sr * (ell / math.tau) ** 2
    )
    if p_values.min() > _MAX_P_VALUE and not has_ridge:
        return 1.0
    high_latitude_cells = by_latitude[cell_count // 2 :]
    return float(
        powers.sum()
        / norms.sum()
        * norms[high_latitude_cells].sum()
        / max(powers[high_latitude_cells].sum(), 1e-300)
    )
