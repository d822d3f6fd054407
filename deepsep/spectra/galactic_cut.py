"""The default Galactic cut, for maps whose weights include a bright Galactic plane."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from deepsep.io.spectrum_inputs import SpectrumInputs
from deepsep.preprocess.plausibility.galaxy import includes_galactic_plane, measure_galactic_excess
from deepsep.runtime.errors import InputError, InsufficientSkyError
from deepsep.sky.geometry import rotate_vectors
from deepsep.sky.maps import TargetComponent
from deepsep.sky.pixel_sampling import sample_nonzero_pixels
from deepsep.spectra.estimator import BandpowerEstimator
from deepsep.spectra.weighted_maps import WeightedMaps

log = logging.getLogger(__name__)

GALACTIC_CUT_DEG = 20.0

# Limits on the excess: the ratio of the mean power to that at high latitudes.
_MAX_UNMASKED_EXCESS = 1.1
_MAX_MASKABLE_EXCESS = 50.0  # a brighter Galaxy contaminates all latitudes
_MAX_REMAINING_EXCESS = 1.25

_SAMPLE_COUNT = 30_000
_FULL_SKY_LMAX = 512  # the Galaxy is brightest against the CMB and the noise on large scales
_OCTAVE_COUNT = 3


def estimate_galactic_excess(
    estimator: BandpowerEstimator,
    modes: Iterable[np.ndarray],
    frames: Iterable[str],
    target: TargetComponent,
    *,
    even_if_masked: bool = False,
) -> tuple[float, str]:
    """Estimate the largest `measure_galactic_excess` of any map, in three octaves of l.

    Parameters
    ----------
    modes
        `BandpowerEstimator.analyze_map` of each map.
    frames
        The candidate coordinate frames of the maps: G, C or E.
    even_if_masked
        Whether to measure the excess even if the weights exclude the Galactic plane.

    Returns
    -------
    excess : float
        The mean power over that at high latitudes, or 1 if no excess is significant.
    frame : str
        The frame in which it is largest.
    """
    geometry = estimator.geometry
    pixels = sample_nonzero_pixels(estimator.weights, _SAMPLE_COUNT)
    weights, vectors = estimator.weights[pixels], geometry.compute_unit_vectors(pixels)
    galactic_vectors = {}
    for frame in frames:
        rotated = rotate_vectors(vectors, frame, "G")
        if even_if_masked or includes_galactic_plane(rotated, weights):
            galactic_vectors[frame] = rotated
    area_sr = np.count_nonzero(estimator.weights) * geometry.pixel_sr
    lmax = min(estimator.bin_edges[-1], _FULL_SKY_LMAX * math.sqrt(4 * math.pi / area_sr))
    results = [(1.0, "G")]
    for map_modes in modes if galactic_vectors else ():
        for octave_lmax in lmax / 2 ** np.arange(_OCTAVE_COUNT):
            ell = np.arange(math.ceil(octave_lmax))
            window = np.sin(math.pi * (2 * ell / octave_lmax - 1).clip(0)) ** 2
            filtered = estimator.basis.synthesize_map(map_modes, window, pixels)
            for frame, rotated in galactic_vectors.items():
                excess = measure_galactic_excess(
                    rotated, weights, filtered, ell=octave_lmax / 2, area_sr=area_sr, target=target
                )
                results.append((excess, frame))
    return max(results)


def apply_galactic_cut(
    inputs: SpectrumInputs,
    maps: WeightedMaps,
    estimator: BandpowerEstimator,
    modes: list[np.ndarray],
) -> tuple[BandpowerEstimator, list[np.ndarray]] | None:
    """Repeat `maps.analyze_maps` without ``|b| < 20 deg``, if the Galactic plane raises the power.

    Returns None if it does not. A map that states no frame is tested in all three frames.

    Raises
    ------
    InputError
        If the latitude cut does not remove the excess, or leaves too little sky.
    """
    frames = inputs.maps[0].raw.frame or "GCE"
    excess, frame = estimate_galactic_excess(estimator, modes, frames, inputs.target)
    if excess <= _MAX_UNMASKED_EXCESS:
        return None
    message = (
        f"Galactic emission raises the power of {' and '.join(inputs.source_names)} to "
        f"{excess:.3g} times that at high latitudes (expected at most {_MAX_UNMASKED_EXCESS})"
    )
    remedy = "Give a Galactic mask with --mask FILE, or --whole-sky to keep the plane."
    if excess <= _MAX_MASKABLE_EXCESS:
        with suppress(InsufficientSkyError):
            window, engine = estimator.definition.instrument_window, estimator.definition.engine
            cut_maps = maps.exclude_galactic_plane(frame, GALACTIC_CUT_DEG)
            estimator, modes = cut_maps.analyze_maps(np.array(window), engine)
            excess, _ = estimate_galactic_excess(
                estimator, modes, frame, inputs.target, even_if_masked=True
            )
            if excess <= _MAX_REMAINING_EXCESS:
                log.warning("%s, so |b| < %g deg is masked. %s", message, GALACTIC_CUT_DEG, remedy)
                return estimator, modes
    raise InputError(
        f"{message}, and masking |b| < {GALACTIC_CUT_DEG:g} deg is insufficient. {remedy}"
    )
