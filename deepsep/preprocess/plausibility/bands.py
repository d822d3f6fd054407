"""Checks of band maps for wrong units, duplicates, premultiplied weights and swapped labels.

These checks use simple statistics with wide limits. `band_labels` tests the inter-band covariance.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from deepsep.preprocess.observed_map import ObservedMap, get_valid_masks
from deepsep.preprocess.plausibility.weighted_maps import check_not_premultiplied
from deepsep.runtime.errors import InputError
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry, compute_abs_sin_latitude, get_neighbors_or_self
from deepsep.sky.instrument import Band
from deepsep.sky.maps import RawMap, SkyMaps
from deepsep.sky.pixel_sampling import sample_nonzero_pixels
from deepsep.sky.pixels import compute_robust_std
from deepsep.sky.sed import compute_cmb_sed, compute_modified_blackbody_sed

# A wrong unit prefix is a factor of 1000 or more, whereas no sky exceeds its nominal standard
# deviation by this factor over half its area.
_MAX_STD_RATIO = 200.0
_MIN_STD_UK = 0.5
_MAX_NOISE_RATIO = 4.0  # relative to the stated white noise; the margin allows for 1/f noise
_FAINT_EDGE_UK = 12.0
_FAINT_EDGE_FRACTION = 0.05  # of the map's median amplitude
_ROUNDING_TOLERANCE = 2 * float(np.finfo(np.float32).eps)


def _compute_dust_uk(ghz: float) -> float:
    """Compute the thermal dust emission in uK_CMB for an optical depth of 1e-6 at 353 GHz."""
    return float(compute_modified_blackbody_sed(ghz, 1.6, 20.0, 353.0) / compute_cmb_sed(ghz))


def _estimate_nominal_std_uk(ghz: float, sin_latitude: float) -> float:
    """Estimate the fluctuations of CMB, synchrotron and dust at this |sin b|, in uK_CMB."""
    path_factor = max(0.75 / max(sin_latitude, 0.02), 1) ** 1.5
    synchrotron_uk = 40 * (ghz / 23) ** -3 / compute_cmb_sed(ghz)
    return float(70 + path_factor * (synchrotron_uk + _compute_dust_uk(ghz)))


def _build_unit_error(band_name: str, evidence: str) -> InputError:
    return InputError(
        f"Band {band_name} has a standard deviation {evidence}. Its unit looks wrong: correct its "
        f"header, or give --unit {band_name}=UNIT (for one map, --unit UNIT)."
    )


def check_input_amplitudes(bands: Sequence[Band], valid_values: Iterable[np.ndarray]) -> None:
    """Reject a band whose amplitude before dipole subtraction implies a wrong unit.

    The same dipole is subtracted from all bands, so afterwards it would dominate a band that is
    far too faint. `valid_values` yields each band's valid pixels in uK_CMB.
    """
    stds_uk = [compute_robust_std(values[:: 1 + len(values) // 100_000]) for values in valid_values]
    for band, std_uk in zip(bands, stds_uk, strict=True):
        if 0 < std_uk < _MIN_STD_UK:
            raise _build_unit_error(band.name, f"of {std_uk:.3g} uK_CMB, far below the CMB's")
    cmb_dominated = sorted(
        (std_uk, band.name)
        for band, std_uk in zip(bands, stds_uk, strict=True)
        if std_uk and 60 < band.ghz < 230
    )
    if not cmb_dominated:
        return
    (min_std_uk, faintest_name), (max_std_uk, brightest_name) = cmb_dominated[0], cmb_dominated[-1]
    if max_std_uk > _MAX_STD_RATIO * min_std_uk:
        evidence = f"{max_std_uk / min_std_uk:.3g} times that of band {faintest_name}"
        raise _build_unit_error(brightest_name, evidence)


def _is_affine_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Test whether `second = a * first + b` for some a != 0, to single precision."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return False
    x, y = first - first.mean(), second - second.mean()
    slope = x @ y / (x @ x)
    magnitude = np.sqrt(np.mean(second**2)) + abs(slope) * np.sqrt(np.mean(first**2))
    return bool(np.std(y - slope * x) < min(_ROUNDING_TOLERANCE * magnitude, 0.01 * y.std()))


def check_duplicate_bands(
    raw_maps: Sequence[RawMap], bands: Sequence[Band], maps: Sequence[ObservedMap]
) -> None:
    """Reject two bands whose pixels are equal up to a factor and an offset.

    Two cases are noiseless simulations and are accepted: bands whose stated noise is 0, and three
    or more bands that are all proportional (one component).
    """
    pixels = {
        geometry: sample_nonzero_pixels(valid, 5000)
        for geometry, valid in get_valid_masks(maps).items()
    }
    samples = [values[pixels[geometry]].astype(float) for values, _, geometry in maps]
    pairs = list(itertools.combinations(range(len(bands)), 2))
    duplicates = [
        (i, j)
        for i, j in pairs
        if maps[i][2] == maps[j][2]
        and (bands[i].noise_uk_arcmin, bands[j].noise_uk_arcmin) != (0, 0)
        and _is_affine_copy(samples[i], samples[j])
    ]
    if duplicates and (len(duplicates) < len(pairs) or len(bands) == 2):
        first, second = (f"{bands[i].name} ({raw_maps[i].source})" for i in duplicates[0])
        raise InputError(
            f"Bands {first} and {second} are identical up to a factor and an offset; expected "
            "independent noise in each. Give each band its own file, or omit one of them."
        )


def _has_faint_edges(values: np.ndarray, geometry: Geometry) -> bool:
    """Test whether the pixels next to invalid pixels and image borders have almost no amplitude."""
    pixels = sample_nonzero_pixels(~np.isnan(values), 50_000)
    neighbors = get_neighbors_or_self(geometry, pixels)
    edges = pixels[(np.isnan(values[neighbors]) | (neighbors == pixels)).any(axis=0)]
    limit_uk = max(_FAINT_EDGE_UK, _FAINT_EDGE_FRACTION * np.median(np.abs(values[pixels])))
    return bool(len(edges) and np.median(np.abs(values[edges])) < limit_uk)


def check_band_not_premultiplied(
    raw: RawMap, values: np.ndarray, weights: np.ndarray | None
) -> None:
    """Reject a band that has been multiplied by an apodized mask or by weights.

    Parameters
    ----------
    raw
        The band's input map, for its name and geometry.
    values, weights
        Shape `(raw.geometry.size,)`: the band in uK_CMB, and the values of `--mask` if it is given.
    """
    # A strip along the Galactic plane also fades towards its edges, but not to zero.
    is_binary = weights is None or not np.any((weights > 0) & (weights < 1))
    if is_binary and not _has_faint_edges(values, raw.geometry):
        return
    try:
        weights = np.ones(len(values), np.float32) if weights is None else weights
        check_not_premultiplied(raw.source, values, weights, raw.geometry)
    except InputError as error:
        raise InputError(
            f"{raw.source} appears to be already multiplied by an apodized mask or by weights, "
            "which would scale the result too. Expected unweighted bands: divide each by those "
            "weights, with NaN where they are 0, and give the weights as --mask."
        ) from error


def _check_dust_bands(
    bands: Sequence[Band], stds_uk: Sequence[float], max_noise_uk: Mapping[str, float]
) -> None:
    """Check that above 200 GHz the amplitude rises with frequency, at about the rate of dust."""
    dust_bands = sorted(
        (band.ghz, band.name, std_uk)
        for band, std_uk in zip(bands, stds_uk, strict=True)
        if band.ghz > 200
    )
    for (ghz, name, std_uk), (next_ghz, next_name, next_std_uk) in itertools.pairwise(dust_bands):
        max_ratio = 30 * _compute_dust_uk(next_ghz) / _compute_dust_uk(ghz)
        is_too_bright = next_std_uk > max_ratio * std_uk + max_noise_uk[next_name]
        if is_too_bright or (ghz > 300 and next_std_uk < 0.3 * (std_uk - max_noise_uk[name])):
            raise InputError(
                f"Band {next_name} has a standard deviation {next_std_uk / std_uk:.3g} times that "
                f"of band {name} in K_CMB, which contradicts the SED of dust. A unit looks wrong, "
                "or the two are swapped: check each BAND=FILE and --unit."
            )


def check_band_amplitudes(sky: SkyMaps, bands: Sequence[Band]) -> None:
    """Reject a band that is constant, or whose amplitude implies a wrong unit.

    The statistic is the robust standard deviation over the half of the valid pixels that is
    furthest from the Galactic plane. It must lie between 0.5 uK and 200 times the nominal value at
    the band's frequency, plus a noise margin.
    """
    high_latitude = sky.build_high_latitude_mask()
    sin_latitudes = compute_abs_sin_latitude(sky.geometry, sky.frame)
    median_sin_latitude = float(np.median(sin_latitudes[high_latitude]))
    stds_uk = [compute_robust_std(values[high_latitude]) for values in sky.uk_cmb]
    pixel_arcmin = sky.geometry.pixel_sr**0.5 / ARCMIN
    max_noise_uk = {
        band.name: _MAX_NOISE_RATIO * (band.noise_uk_arcmin or 0) / pixel_arcmin for band in bands
    }
    for band, std_uk in zip(bands, stds_uk, strict=True):
        if std_uk < 1e-9 * max(stds_uk):
            raise InputError(
                f"Band {band.name} is constant over most of the sky. Check its file; unobserved "
                "pixels must be UNSEEN or NaN, or be excluded by --mask."
            )
        nominal_uk = _estimate_nominal_std_uk(band.ghz, median_sin_latitude)
        max_std_uk = _MAX_STD_RATIO * nominal_uk + max_noise_uk[band.name]
        if 0 < std_uk < _MIN_STD_UK or std_uk > max_std_uk:
            raise _build_unit_error(
                band.name,
                f"of {std_uk:.3g} uK_CMB away from the Galactic plane; expected about "
                f"{nominal_uk:.3g}",
            )
    _check_dust_bands(bands, stds_uk, max_noise_uk)


def check_galactic_sed(sky: SkyMaps, bands: Sequence[Band]) -> None:
    """Reject bands in which the brightness of the Galactic plane has the wrong frequency order.

    In K_CMB, Galactic emission falls with frequency up to 65 GHz and rises above 130 GHz. Its
    brightness is the mean of the 10 % of valid pixels nearest to the plane, minus the mean at high
    latitudes.
    """
    high_latitude = sky.build_high_latitude_mask()
    sin_latitudes = compute_abs_sin_latitude(sky.geometry, sky.frame)
    low_latitude = sky.valid & (sin_latitudes <= np.quantile(sin_latitudes[sky.valid], 0.1))
    # On a small footprint, sample variance can make the low-latitude side the fainter one.
    margin_uk = 40 if sky.valid.sum() * sky.geometry.pixel_sr > 0.3 * 4 * np.pi else 1000
    contrasts_uk = [
        values[low_latitude].mean() - values[high_latitude].mean() for values in sky.uk_cmb
    ]
    for (band, contrast_uk), (other_band, other_contrast_uk) in itertools.permutations(
        zip(bands, contrasts_uk, strict=True), 2
    ):
        should_be_fainter = other_band.ghz < band.ghz <= 65 or 130 <= band.ghz < other_band.ghz
        if should_be_fainter and contrast_uk > 1.3 * abs(other_contrast_uk) + margin_uk:
            raise InputError(
                f"The Galactic plane is brighter in band {band.name} ({contrast_uk:.3g} uK_CMB) "
                f"than in band {other_band.name} ({other_contrast_uk:.3g}); expected the reverse. "
                "Two bands look swapped, or a unit is wrong: check each BAND=FILE and --unit."
            )
