"""Detection and subtraction of the solar dipole, which some data releases leave in their maps."""

import logging
from collections.abc import Mapping, Sequence

import healpy as hp
import numpy as np
import scipy

from deepsep.preprocess.observed_map import ObservedMap, get_coarsest_footprint
from deepsep.runtime.errors import InputError
from deepsep.sky.geometry import Geometry, compute_direction_cosines, rotate_vectors
from deepsep.sky.instrument import Instrument
from deepsep.sky.plane import Plane
from deepsep.sky.responses import compute_band_response

log = logging.getLogger(__name__)

AMPLITUDE_UK = 3366.6
_APEX_DEG = (263.986, 48.247)  # Galactic longitude and latitude
_SAMPLE_COUNT = 50_000
_MAX_CELL_COUNT = 250

# Thresholds of ln[P(maps | dipole) / P(maps | no dipole)]. For a Gaussian sky, a threshold t bounds
# the error rate by the normal tail at sqrt(2 |t|): 3e-5 false detections and 8e-4 misses.
_LOG_ODDS_PRESENT = 8.0
_LOG_ODDS_ABSENT = -5.0
# Bands contradict each other if their own log odds exceed this value with opposite signs.
_LOG_ODDS_CONFLICT = 12.0
# A dipole with a lower rms over the footprint adds under 1 % to the variance of the CMB.
_NEGLIGIBLE_RMS_UK = 5.0

# Nodes of a piecewise linear approximation to the CMB's D_l in uK^2.
_CMB_ELL = (1, 15, 50, 100, 220, 410, 540, 680, 815, 1000, 1500, 2000, 3000)
_CMB_D_ELL = (1000, 850, 1450, 2700, 5750, 1750, 2600, 1800, 2500, 1050, 700, 230, 30)
_CELL_NOISE_UK = 10.0


def compute_solar_dipole(
    geometry: Geometry, frame: str, pixels: np.ndarray | None = None
) -> np.ndarray:
    """Compute the solar dipole, ``AMPLITUDE_UK * cos(angle from the apex)``, in uK_CMB.

    Parameters
    ----------
    geometry, frame
        The pixelization and its coordinate frame: G, C or E.
    pixels
        The indices of the pixels to evaluate. None evaluates all.
    """
    apex = rotate_vectors(hp.ang2vec(*_APEX_DEG, lonlat=True), "G", frame)
    return AMPLITUDE_UK * compute_direction_cosines(geometry, apex, pixels)


def approximate_cmb_d_ell(ell: np.ndarray) -> np.ndarray:
    """Return the CMB's D_l in uK^2, to about 20 %."""
    return np.interp(ell, _CMB_ELL, _CMB_D_ELL, right=0)


def _sample_pixels(valid: np.ndarray) -> np.ndarray:
    """Return the indices of at most `_SAMPLE_COUNT` valid pixels, at a constant stride."""
    pixels = np.flatnonzero(valid)
    return pixels[:: 1 + len(pixels) // _SAMPLE_COUNT]


def _average_in_cells(
    bands: Sequence[ObservedMap], frame: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Average the bands in at most `_MAX_CELL_COUNT` HEALPix cells that all of them cover.

    Returns the means (band, cell), the mean Galactic direction (3, cell), the covered fraction of
    each cell and the cell size in radians. Cells at |b| < 20 deg are dropped if 30 % remain.
    """
    samples = {}
    for _, valid, geometry in bands:
        if geometry not in samples:
            pixels = _sample_pixels(valid)
            vectors = rotate_vectors(geometry.compute_unit_vectors(pixels), frame, "G")
            samples[geometry] = pixels, vectors
    coarsest, valid = get_coarsest_footprint(bands)
    vectors = samples[coarsest][1]
    min_cell_sr = max(np.count_nonzero(valid) / _MAX_CELL_COUNT, 1) * coarsest.pixel_sr
    nside = max(1, int(np.sqrt(np.pi / 3 / min_cell_sr)))
    while len(cells := np.unique(hp.vec2pix(nside, *vectors))) > _MAX_CELL_COUNT:
        nside = int(0.85 * nside)
    is_high_latitude = np.abs(hp.pix2vec(nside, cells)[2]) > 0.35
    cells = cells[is_high_latitude] if is_high_latitude.mean() > 0.3 else cells
    membership = {}
    for geometry, (_, directions) in samples.items():
        pixel_cells = hp.vec2pix(nside, *directions)
        member_pixels = np.flatnonzero(np.isin(pixel_cells, cells))
        entries = (
            np.ones(len(member_pixels)),
            (np.searchsorted(cells, pixel_cells[member_pixels]), member_pixels),
        )
        membership[geometry] = scipy.sparse.csr_array(entries, (len(cells), len(pixel_cells)))
    counts = {geometry: matrix.sum(axis=1) for geometry, matrix in membership.items()}
    is_covered = np.min(list(counts.values()), axis=0) > 0
    means = [
        (membership[geometry] @ values[samples[geometry][0]])[is_covered]
        / counts[geometry][is_covered]
        for values, _, geometry in bands
    ]
    coarsest_counts = counts[coarsest][is_covered]
    directions = (membership[coarsest] @ vectors.T)[is_covered].T / coarsest_counts
    return (
        np.array(means),
        directions,
        coarsest_counts / coarsest_counts.max(),
        hp.nside2resol(nside),
    )


def _compute_cell_covariances(
    directions: np.ndarray, coverage: np.ndarray, cell_radians: float
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the covariance of cell means for the CMB plus noise, and for a faint Galaxy.

    The Galaxy is a field with C_l ~ l^-3 plus a slab whose brightness follows 1 / sin|b|.
    """
    ell = np.arange(1, min(_CMB_ELL[-1], int(12 / cell_radians)))
    weights = (ell + 0.5) / (ell * (ell + 1)) * np.exp(-((ell * cell_radians) ** 2) / 12)
    spectra = np.array([approximate_cmb_d_ell(ell), 1000 / (ell * cell_radians)])
    unit_vectors = directions / np.linalg.norm(directions, axis=0)
    angles = np.arccos(np.clip(unit_vectors.T @ unit_vectors, -1, 1))
    nodes = np.linspace(0, angles.max() + 1e-9, 200)
    correlations = (spectra * weights) @ scipy.special.legendre_p_all(ell[-1], np.cos(nodes))[0, 1:]
    cmb, galaxy = (scipy.interpolate.CubicSpline(nodes, row)(angles) for row in correlations)
    slab = 1 / np.maximum(np.abs(unit_vectors[2]), 0.05)
    slab_variance = np.mean(galaxy.diagonal() - galaxy) / np.mean(slab**2)
    noise = np.diag(_CELL_NOISE_UK**2 / coverage)
    return cmb + noise, galaxy + 10 * slab_variance * np.outer(slab, slab)


def _compute_log_odds(
    modes: np.ndarray, template: np.ndarray, galaxy_variances: np.ndarray
) -> np.ndarray:
    """Compute ln[P(modes | template) / P(modes | 0)] for each row of `modes` (map, mode).

    A mode has the variance `s + g * galaxy_variances`. The amplitudes s >= 1 (CMB and noise) and
    g (Galaxy) are marginalized with log-uniform priors.
    """
    residuals = np.array([modes - template, modes])
    log_odds = []
    for hypothesis_residuals in residuals.transpose(1, 0, 2):
        max_variance = 10 * max(1.0, np.mean(hypothesis_residuals**2))
        cmb_variances = np.geomspace(1, max_variance, 24)[:, None, None]
        scaled_galaxy_variances = (
            np.geomspace(1e-3, 100 * max_variance, 48)[:, None] * galaxy_variances
        )
        variances = (cmb_variances + scaled_galaxy_variances).reshape(-1, len(template))
        deviance = hypothesis_residuals**2 @ (1 / variances.T) + np.log(variances).sum(axis=1)
        log_odds.append(np.subtract(*scipy.special.logsumexp(-deviance / 2, axis=1)))
    return np.array(log_odds)


def _combine_bands(modes: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Compute the ILC of `modes` (band, mode), with weights that do not depend on the dipole."""
    residuals = modes - np.outer(modes @ template, template) / (template @ template)
    # The ridge term keeps the weights from canceling the CMB through gain or beam differences.
    covariance = residuals @ residuals.T / len(template)
    covariance += np.diag(0.02 + 1e-4 * covariance.diagonal())
    weights = np.linalg.solve(covariance, np.ones(len(modes)))
    return weights @ modes / weights.sum()


def detect_dipole(bands: Mapping[str, ObservedMap], frame: str) -> bool | None:
    """Decide whether maps contain the solar dipole, from all bands together.

    The bands are averaged in cells and combined by an ILC. The hypotheses "one dipole" and "none"
    are compared by their marginal likelihoods under the covariance that the CMB and the Galaxy
    have on this footprint. Zero levels are ignored.

    Parameters
    ----------
    bands
        By name: values in uK_CMB, valid pixels (both of shape `(geometry.size,)`) and geometry.
        Maps with one geometry must have the same valid pixels. One map suffices.
    frame
        The frame of the geometries' vectors: G, C or E.

    Returns
    -------
    bool or None
        None if the evidence is insufficient. False also if the dipole's rms is under 5 uK.

    Raises
    ------
    InputError
        If one band clearly contains the dipole and another clearly does not.
    """
    means, directions, coverage, cell_radians = _average_in_cells(list(bands.values()), frame)
    dipole = AMPLITUDE_UK * hp.ang2vec(*_APEX_DEG, lonlat=True) @ directions
    if len(dipole) < 4:
        return None
    if dipole.std() < _NEGLIGIBLE_RMS_UK:
        return False
    # Contrasts between cells remove the zero level. `basis` diagonalizes both covariances.
    contrasts = scipy.linalg.helmert(len(dipole))
    cmb, galaxy = (
        contrasts @ covariance @ contrasts.T
        for covariance in _compute_cell_covariances(directions, coverage, cell_radians)
    )
    galaxy_variances, basis = scipy.linalg.eigh(galaxy, cmb)
    modes, template = (values @ contrasts.T @ basis for values in (means, dipole))
    *band_log_odds, log_odds = _compute_log_odds(
        np.vstack([modes, _combine_bands(modes, template)]), template, galaxy_variances.clip(0)
    )
    present, absent = (
        [
            name
            for name, odds in zip(bands, band_log_odds, strict=True)
            if sign * odds > _LOG_ODDS_CONFLICT
        ]
        for sign in (1, -1)
    )
    if present and absent:
        raise InputError(
            f"Band {', '.join(present)} contains the solar dipole and band {', '.join(absent)} "
            "does not. Use maps of one data release, and check their units and each BAND=FILE."
        )
    log.debug("The log odds of the solar dipole are %.3g.", log_odds)
    return None if _LOG_ODDS_ABSENT < log_odds < _LOG_ODDS_PRESENT else bool(log_odds > 0)


def _detect_dipole_outside_mask(bands: Mapping[str, ObservedMap], frame: str) -> bool | None:
    """Run `detect_dipole` on all observed pixels, including the masked ones."""
    usable: dict[Geometry, np.ndarray] = {}
    for values, _, geometry in bands.values():
        # A run of equal values is a fill value.
        is_sky = np.isfinite(values) & (values != np.roll(values, 1))
        usable[geometry] = usable.get(geometry, True) & is_sky
    if all(usable[geometry].sum() <= valid.sum() for _, valid, geometry in bands.values()):
        return None
    unmasked_bands = {
        name: (values, usable[geometry] | valid, geometry)
        for name, (values, valid, geometry) in bands.items()
    }
    return detect_dipole(unmasked_bands, frame)


def _fit_dipole_amplitude(
    bands: Mapping[str, ObservedMap], instrument: Instrument, frame: str
) -> float:
    """Fit the dipole's amplitude in the combination of two bands that keeps the CMB and nulls y.

    On a patch the result includes the CMB's own gradient, which is a contaminant of y as well.
    """
    band_indices = np.argsort([abs(np.log(band.ghz / 170)) for band in instrument.bands])[:2]
    slopes = []
    for index in band_indices:
        values, valid, geometry = bands[instrument.band_names[index]]
        pixels = _sample_pixels(valid)
        dipole = compute_solar_dipole(geometry, frame, pixels)
        dipole -= dipole.mean()
        slopes.append(dipole @ values[pixels] / (dipole @ dipole))
    responses = np.column_stack([np.ones(2), compute_band_response("y", instrument)[band_indices]])
    return float(np.linalg.solve(responses, slopes)[0])


def _has_dipole_zero_level(bands: Mapping[str, ObservedMap], frame: str) -> bool:
    """Test whether the band of lowest variance is nearer to the dipole's mean than to zero."""
    values, valid, geometry = min(bands.values(), key=lambda band: band[0][band[1]].std())
    pixels = _sample_pixels(valid)
    return bool(values[pixels].mean() / compute_solar_dipole(geometry, frame, pixels).mean() > 0.5)


def subtract_dipole(
    bands: Mapping[str, ObservedMap],
    frame: str,
    *,
    has_dipole: bool | None = None,
    y_instrument: Instrument | None = None,
) -> None:
    """Subtract the solar dipole, in place, from maps that contain it.

    Parameters
    ----------
    bands, frame
        As for `detect_dipole`. If the valid pixels are inconclusive, the masked ones are added.
    has_dipole
        Whether the maps contain the dipole. None detects it.
    y_instrument
        The bands' instrument, if the target is Compton y. The dipole and the CMB both contaminate
        y and need not be distinguished, so on images and inconclusive footprints the dipole pattern
        is subtracted with a fitted amplitude. The mean of each map still changes by exactly the
        dipole's mean or by 0.

    Raises
    ------
    InputError
        If `has_dipole` and `y_instrument` are None and the detection is inconclusive.
    """
    is_stated = has_dipole is not None
    if has_dipole is None:
        has_dipole = detect_dipole(bands, frame)
    if has_dipole is None:
        has_dipole = _detect_dipole_outside_mask(bands, frame)
    geometries = {geometry for _, _, geometry in bands.values()}
    is_image = any(isinstance(geometry, Plane) for geometry in geometries)
    if y_instrument is not None and not is_stated and (is_image or has_dipole is None):
        amplitude = _fit_dipole_amplitude(bands, y_instrument, frame)
        has_dipole = _has_dipole_zero_level(bands, frame) if has_dipole is None else has_dipole
        log.info(
            "Subtracting the solar dipole pattern with a fitted amplitude of %.3g, which "
            "includes the CMB's gradient.",
            amplitude,
        )
    elif has_dipole is None:
        raise InputError(
            f"The valid pixels of {', '.join(bands)} do not show whether the data contain the "
            "solar dipole: on this footprint the CMB and the Galaxy can produce the same "
            "gradient. Give --solar-dipole to subtract it (Planck PR4), or --no-solar-dipole if "
            "it has been removed (Planck PR3, WMAP)."
        )
    elif has_dipole:
        amplitude = 1.0
        log.info("Subtracting the solar dipole of %.1f uK.", AMPLITUDE_UK)
    else:
        return
    for geometry in geometries:
        pattern = compute_solar_dipole(geometry, frame)
        pattern = amplitude * pattern - (amplitude - has_dipole) * pattern.mean()
        for values, _, band_geometry in bands.values():
            if band_geometry == geometry:
                values -= pattern
