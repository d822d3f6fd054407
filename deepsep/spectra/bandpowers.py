"""The pipeline from opened maps to the bandpower table, and the class of its result."""

import logging
from dataclasses import dataclass

import numpy as np
from astropy import units
from astropy.table import Table

from deepsep import __version__
from deepsep.io.reference_spectra import get_template_spectrum, read_theory_spectrum
from deepsep.io.spectrum_inputs import SpectrumInputs
from deepsep.options.spectrum import CouplingEngine, SpectrumOptions
from deepsep.runtime.errors import InputError
from deepsep.sky.fiducial import load_fiducial_d_ell
from deepsep.sky.geometry import Geometry
from deepsep.sky.maps import RawMap, TargetComponent
from deepsep.sky.plane import Plane
from deepsep.spectra.config import EstimatorConfig
from deepsep.spectra.correction import BiasCorrection
from deepsep.spectra.covariance import compute_covariance
from deepsep.spectra.estimator import BandpowerEstimator
from deepsep.spectra.galactic_cut import GALACTIC_CUT_DEG, apply_galactic_cut
from deepsep.spectra.input_checks import prepare_maps
from deepsep.spectra.weighted_maps import read_weighted_maps

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bandpowers:
    """The result of `deepsep.power_spectrum`.

    Bandpowers are of ``D_l = l (l + 1) C_l / (2 pi)``, in uK_CMB^2 for a temperature map and
    dimensionless for a y map.

    Attributes
    ----------
    table : astropy.table.Table
        One row per bin, as in ``bandpowers.ecsv``, with the settings in ``table.meta``.

        - ``ell_min``, ``ell_max``: the bin's first and last multipole, both inclusive.
        - ``D_ell``, ``D_ell_error``: the bandpower, and the square root of its variance.
        - ``D_ell_theory``: the theory spectrum, if there is one, binned with `windows`. It is NaN
          in bins that the theory does not span.
        - ``D_ell_uncorrected``, ``D_ell_noise``, ``factor``: only with a model's bias correction,
          for which ``D_ell = factor * (D_ell_uncorrected - D_ell_noise)``.
    windows : numpy.ndarray
        The bandpower window functions, with one row per bin and one column per l from 0 on. They
        extend beyond the last bin if the pixelization allows, and each row sums to 1. A theory
        ``d_ell`` without beam or pixel window predicts the bandpowers
        ``windows @ d_ell[: windows.shape[1]]``. Unlike NaMaster's, they apply to D_l, not C_l.
    covariance : numpy.ndarray
        The covariance of ``D_ell``, of shape ``(bin_count, bin_count)``.
    weights : numpy.ndarray
        The pixel weights that were applied, apodization included: a HEALPix map in RING order, or
        an image.
    """

    table: Table
    windows: np.ndarray
    covariance: np.ndarray
    weights: np.ndarray


def estimate_bandpowers(
    inputs: SpectrumInputs,
    raw_mask: RawMap | None,
    config: EstimatorConfig,
    options: SpectrumOptions,
    *,
    engine: CouplingEngine,
    correction: BiasCorrection | None = None,
    model_name: str | None = None,
) -> tuple[Bandpowers, Geometry, np.ndarray | None]:
    """Read and check the maps, and estimate their bandpowers and covariance.

    `config` and `engine` are the resolved values of the corresponding `options`. `correction` is
    that of the model `model_name`.

    Returns
    -------
    bandpowers : Bandpowers
        The result. It shares no array with the cached estimator.
    geometry : Geometry
        The pixelization of ``bandpowers.weights``.
    theory : numpy.ndarray or None
        The unbinned theory D_l from l = 0 on.
    """
    maps = read_weighted_maps(inputs, raw_mask, config, premultiplied=options.premultiplied)
    prepare_maps(inputs, maps, options)
    geometry, is_image = maps.geometry, isinstance(maps.geometry, Plane)
    window = inputs.beams[0].compute_window(geometry.lmax)
    window = window * inputs.beams[-1].compute_window(geometry.lmax)
    if options.pixel_window:
        window *= geometry.compute_pixel_window(geometry.lmax) ** 2
    estimator, modes = maps.analyze_maps(window, engine)
    cut_result = None
    # A model's correction is valid only for its own weights, and includes its Galactic residuals.
    if correction is None and not options.whole_sky:
        cut_result = apply_galactic_cut(inputs, maps, estimator, modes)
    estimator, modes = cut_result or (estimator, modes)
    _log_pixel_window(estimator, is_deconvolved=options.pixel_window)

    columns, covariance = _compute_columns(estimator, modes, maps.sigma, inputs, correction)
    theory = _load_theory(options, inputs.target, estimator, columns)
    if theory is not None:
        columns["D_ell_theory"] = _bin_theory(estimator, theory)
    unit = units.uK**2 if inputs.target == "cmb" else None
    table = Table(
        {"ell_min": estimator.bin_edges[:-1], "ell_max": estimator.bin_edges[1:] - 1, **columns},
        units={name: unit for name in columns if name != "factor"},
    )
    table.meta = {
        "signal": inputs.target,
        "maps": list(inputs.source_names),
        "mask": raw_mask and raw_mask.source,
        "galactic_cut_deg": cut_result and GALACTIC_CUT_DEG,
        "pixels": str(geometry),
        "fwhm_arcmin": [beam.fwhm_arcmin for beam in inputs.beams],
        "pixel_window": options.pixel_window and not is_image,
        "sky_fraction": float(
            np.count_nonzero(estimator.weights) * geometry.pixel_sr / (4 * np.pi)
        ),
        **config.model_dump(exclude={"lmax", "bin_width"}),
        "apodize_arcmin": config.resolve_apodization_arcmin(geometry, maps.fwhm_arcmin),
        "trispectrum": inputs.is_non_gaussian,
        "engine": "flat sky" if is_image else engine,
        "model": model_name,
        "correction": correction and correction.procedure,
        "theory": None if theory is None else str(options.theory or "Planck 2018 best fit"),
        "version": __version__,
    }
    weights = estimator.weights.reshape(geometry.shape).copy()
    return Bandpowers(table, estimator.windows.copy(), covariance, weights), geometry, theory


def _log_pixel_window(estimator: BandpowerEstimator, *, is_deconvolved: bool) -> None:
    geometry, last_ell = estimator.geometry, estimator.bin_edges[-1] - 1
    if isinstance(geometry, Plane):
        log.info("The pixel window of an image is not deconvolved; include it in --beam if needed.")
    elif is_deconvolved:
        log.info(
            "Deconvolving the HEALPix pixel window of %s, which raises D_l by %.3g %% at l = %d. "
            "If the map does not include it, give --no-pixel-window.",
            geometry,
            100 * (geometry.compute_pixel_window(geometry.lmax)[last_ell] ** -2 - 1),
            last_ell,
        )
    else:
        log.info("The pixel window is not deconvolved (--no-pixel-window).")


def _compute_columns(
    estimator: BandpowerEstimator,
    modes: list[np.ndarray],
    sigma: np.ndarray | None,
    inputs: SpectrumInputs,
    correction: BiasCorrection | None,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Compute the measured columns of the table, and the covariance."""
    template = get_template_spectrum(inputs.target)
    covariance = compute_covariance(estimator, modes, template, non_gaussian=inputs.is_non_gaussian)
    if inputs.sample_maps is None:
        power = estimator.basis.compute_cross_power(modes[0], modes[-1])
    else:
        power = estimator.average_auto_power(inputs.sample_maps())
    if correction is None:
        d_ell, terms = estimator.compute_bandpowers(power), {}
    else:
        d_ell, uncorrected, noise, factor = correction.correct_bandpowers(estimator, power, sigma)
        covariance *= np.outer(factor, factor)
        terms = {"D_ell_uncorrected": uncorrected, "D_ell_noise": noise, "factor": factor}
    if not np.isfinite(d_ell + np.diag(covariance)).all():
        raise InputError(
            f"Deconvolving the beam up to l = {estimator.bin_edges[-1] - 1} gives non-finite "
            "bandpowers. Check --fwhm, or lower --lmax."
        )
    return {"D_ell": d_ell, "D_ell_error": np.sqrt(np.diag(covariance)), **terms}, covariance


def _load_theory(
    options: SpectrumOptions,
    target: TargetComponent,
    estimator: BandpowerEstimator,
    columns: dict[str, np.ndarray],
) -> np.ndarray | None:
    """Load the D_l of --theory or, for the CMB, of the Planck 2018 best fit."""
    if options.theory is None:
        return load_fiducial_d_ell() if target == "cmb" else None
    is_detected = columns["D_ell"] > columns["D_ell_error"]
    return read_theory_spectrum(
        options.theory,
        target,
        measured=(estimator.bin_centers[is_detected], columns["D_ell"][is_detected]),
        normalization=options.theory_normalization,
    )


def _bin_theory(estimator: BandpowerEstimator, theory: np.ndarray) -> np.ndarray:
    """Apply the windows to `theory`, continued as a constant; NaN in bins that it does not span."""
    known_ell, edges = np.flatnonzero(~np.isnan(theory)), estimator.bin_edges
    extrapolated = np.interp(np.arange(estimator.windows.shape[1]), known_ell, theory[known_ell])
    is_spanned = (edges[:-1] >= known_ell[0]) & (edges[1:] <= len(theory))
    return np.where(is_spanned, estimator.windows @ extrapolated, np.nan)
