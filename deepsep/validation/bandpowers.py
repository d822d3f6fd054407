"""The bias of a method's CMB bandpowers: fitting a correction, and testing it on other skies."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from deepsep.io.reference_spectra import get_template_spectrum
from deepsep.options.validate import CorrectionProcedure
from deepsep.runtime.errors import InputError, InsufficientSkyError
from deepsep.sky.geometry import compute_map_window
from deepsep.sky.maps import LabeledSky, Separation, SkyMaps
from deepsep.sky.sampling_error import Estimates, estimate_ratio
from deepsep.spectra.config import EstimatorConfig, compute_default_lmax
from deepsep.spectra.correction import (
    ESTIMATOR_CONFIGS,
    PETROFF_LMAX,
    BiasCorrection,
    compute_mean_absolute_bias,
    fit_petroff_factor,
    fit_quadratic,
    integrate_weighted_variance,
)
from deepsep.spectra.covariance import compute_covariance
from deepsep.spectra.estimator import BandpowerEstimator, compute_d_ell_factor
from deepsep.validation.injected_signals import draw_gaussian_signal, inject_signal
from deepsep.validation.labels import format_bin
from deepsep.validation.scores import compute_pull_coverage, estimate_pull_rms
from deepsep.validation.task import MethodUnderTest, ValidationTask, get_foreground_brightness

# A bin is signal-dominated if the residual has less than this fraction of the signal's power.
MAX_RESIDUAL_POWER_FRACTION = 0.1

_INJECTION_SKY_COUNT = 3
_INJECTION_AMPLITUDE = 0.1  # small, so that the response is the derivative at the unperturbed sky

# The beam for which PETROFF_LMAX holds. The limit scales inversely with the FWHM.
_PETROFF_FWHM_ARCMIN = 13.1


def _compute_squared_window(task: ValidationTask) -> np.ndarray:
    return compute_map_window(task.grid.beam, task.grid.geometry, task.grid.geometry.lmax) ** 2


def _build_estimator(
    task: ValidationTask, config: EstimatorConfig, sky: SkyMaps, separation: Separation
) -> BandpowerEstimator:
    """Build the estimator for one map, weighted by its sigma or else by foreground brightness."""
    sigma = get_foreground_brightness(sky) if separation.sigma is None else separation.sigma
    valid = sky.valid & ~np.isnan(separation.values)
    weights = config.compute_pixel_weights(valid, sigma, sky.geometry, task.grid.fwhm_arcmin)
    return config.build_estimator(weights, sky.geometry, _compute_squared_window(task))


def _compute_petroff_spectra(
    task: ValidationTask,
    method: MethodUnderTest,
    estimator: BandpowerEstimator,
    config: EstimatorConfig,
    labeled_sky: LabeledSky,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean pseudo-spectrum of the dropout samples, and the unmasked true bandpowers."""
    assert method.dropout_sampler is not None
    sky, window = labeled_sky.sky, _compute_squared_window(task)
    full_sky = config.build_estimator(sky.valid.astype(float), sky.geometry, window)
    sample_power = estimator.average_auto_power(method.dropout_sampler(sky))
    return sample_power, _compute_map_bandpowers(full_sky, labeled_sky.truth)


def _compute_map_bandpowers(estimator: BandpowerEstimator, values: np.ndarray) -> np.ndarray:
    return estimator.compute_bandpowers(estimator.compute_auto_power(values))


def _freeze_bins(config: EstimatorConfig, estimator: BandpowerEstimator) -> EstimatorConfig:
    """Copy the bins of `estimator` into `config`, so that every sky uses the same bins."""
    edges = estimator.definition.bin_edges
    return config.model_copy(update={"bin_width": edges[1] - edges[0], "lmax": edges[-1] - 1})


def _fit_petroff_correction(
    task: ValidationTask, method: MethodUnderTest, skies: Iterable[LabeledSky]
) -> BiasCorrection:
    """Fit the multiplicative correction of Petroff et al. (2020) to unbinned spectra."""
    if method.dropout_sampler is None:
        raise InputError(
            f"--correction paper needs Monte Carlo dropout samples, and {method.name!r} has none. "
            "Use --correction default."
        )
    scaled_lmax = int(PETROFF_LMAX * _PETROFF_FWHM_ARCMIN / max(task.grid.fwhm_arcmin, 1) + 1e-6)
    default_lmax = compute_default_lmax(task.grid.geometry, _compute_squared_window(task))
    lmax = max(2, min(scaled_lmax, default_lmax))
    config = ESTIMATOR_CONFIGS["paper"].model_copy(update={"lmax": lmax})
    unbinned_config, spectra = config.model_copy(update={"bin_width": 1}), []
    for labeled_sky in skies:
        separation = method.separator(labeled_sky.sky)
        estimator = _build_estimator(task, unbinned_config, labeled_sky.sky, separation)
        power, true_d_ell = _compute_petroff_spectra(
            task, method, estimator, unbinned_config, labeled_sky
        )
        spectra.append([true_d_ell, estimator.compute_bandpowers(power)])
    # The bandpowers start at l = 2, and the fit indexes them by l.
    true_d_ell, recovered_d_ell = np.pad(np.swapaxes(spectra, 0, 1), [(0, 0), (0, 0), (2, 0)])
    return BiasCorrection(
        procedure="paper",
        estimator_config=_freeze_bins(
            config, _build_estimator(task, config, labeled_sky.sky, separation)
        ),
        factor=fit_petroff_factor(true_d_ell, recovered_d_ell, lmax),
        lmax=lmax,
        skies=len(spectra),
    )


def _fit_default_correction(
    task: ValidationTask, method: MethodUnderTest, skies: Iterable[LabeledSky]
) -> BiasCorrection:
    """Fit the transfer function by signal injection, and then the noise bias.

    For a Gaussian signal, the response to an injection equals the slope of the estimate against
    the true map, but it is free of the chance correlations of a direct fit. The noise bias is the
    power of ``estimate - response * truth`` per unit of predicted variance.
    """
    config, rng = ESTIMATOR_CONFIGS["default"], np.random.default_rng(5)
    injection_bandpowers, powers, predicted_variance = list[np.ndarray](), [], 0.0
    for labeled_sky in skies:
        sky, separation = labeled_sky.sky, method.separator(labeled_sky.sky)
        estimator = _build_estimator(task, config, sky, separation)
        config, compute_power = _freeze_bins(config, estimator), estimator.basis.compute_cross_power
        modes, true_modes = map(estimator.analyze_map, (separation.values, labeled_sky.truth))
        mode_pairs = [(modes, modes), (modes, true_modes), (true_modes, true_modes)]
        powers.append([compute_power(*pair) for pair in mode_pairs])
        predicted_variance += integrate_weighted_variance(estimator, separation.sigma)
        if len(injection_bandpowers) < _INJECTION_SKY_COUNT:
            injected_map = _INJECTION_AMPLITUDE * draw_gaussian_signal(sky.grid, rng)
            perturbed = method.separator(inject_signal(sky, injected_map))
            injected_modes = estimator.analyze_map(injected_map)
            change_modes = estimator.analyze_map(perturbed.values) - modes
            spectra = [compute_power(m, injected_modes) for m in (injected_modes, change_modes)]
            injection_bandpowers.append(estimator.compute_bandpowers(np.array(spectra)))
    injected_d_ell, recovered_d_ell = np.sum(injection_bandpowers, axis=0)
    transfer = (recovered_d_ell / injected_d_ell).clip(0.1) ** 2
    correction = BiasCorrection(
        procedure="default",
        estimator_config=config,
        factor=fit_quadratic(estimator.bin_centers, 1 / transfer),
        lmax=estimator.bin_edges[-1] - 1,
        skies=len(powers),
    )
    response = correction.compute_factors(estimator.lmax).clip(1e-2) ** -0.5
    auto_power, cross_power, true_power = np.sum(powers, axis=0)
    noise_power = auto_power - 2 * response * cross_power + response**2 * true_power
    rounded_noise = tuple(float(f"{value:.5g}") for value in noise_power / predicted_variance)
    return correction.model_copy(update={"noise": rounded_noise})


def fit_correction(
    task: ValidationTask,
    method_under_test: MethodUnderTest,
    skies: Iterable[LabeledSky],
    procedure: CorrectionProcedure,
) -> BiasCorrection:
    """Fit a method's bandpower bias correction on `skies`, which must be held out from training.

    Raises
    ------
    InsufficientSkyError
        If the cut on the predicted uncertainty leaves too little sky for a spectrum.
    """
    fit = _fit_petroff_correction if procedure == "paper" else _fit_default_correction
    return fit(task, method_under_test, skies)


def try_fit_correction(
    task: ValidationTask,
    method_under_test: MethodUnderTest,
    skies: Iterable[LabeledSky],
    procedure: CorrectionProcedure,
) -> BiasCorrection | str:
    """Call `fit_correction`, and return the message of an `InsufficientSkyError` in its place.

    A poor method may leave no sky below the cut on sigma. That is a result of the validation and
    not an invalid input.
    """
    try:
        return fit_correction(task, method_under_test, skies, procedure)
    except InsufficientSkyError as error:
        return str(error)


class BandpowerCheck:
    """An accumulator that compares corrected bandpowers with the true map's and with theory."""

    def __init__(
        self, task: ValidationTask, method_under_test: MethodUnderTest, correction: BiasCorrection
    ) -> None:
        self.task, self.method_under_test, self.correction = task, method_under_test, correction
        # By sky: the true, uncorrected, corrected, noise-bias and residual bandpowers.
        self._bandpowers: list[list[np.ndarray]] = []
        self._pulls: list[np.ndarray] = []

    def add_sky(
        self, labeled_sky: LabeledSky, separation: Separation, theory_cl: np.ndarray | None
    ) -> None:
        """Accumulate one sky. `theory_cl` is the spectrum in uK^2 that generated it, if known."""
        config, true_map = self.correction.estimator_config, labeled_sky.truth
        estimator = _build_estimator(self.task, config, labeled_sky.sky, separation)
        modes = estimator.analyze_map(separation.values)
        if self.correction.procedure == "paper":
            power, true_d_ell = _compute_petroff_spectra(
                self.task, self.method_under_test, estimator, config, labeled_sky
            )
        else:
            power = estimator.basis.compute_cross_power(modes, modes)
            true_d_ell = _compute_map_bandpowers(estimator, true_map)
        corrected = self.correction.correct_bandpowers(estimator, power, separation.sigma)
        residual_d_ell = _compute_map_bandpowers(estimator, separation.values - true_map)
        self._bandpowers.append(
            [true_d_ell, corrected.uncorrected, corrected.d_ell, corrected.noise, residual_d_ell]
        )
        self._edges, self._factor = estimator.bin_edges, corrected.factor
        if theory_cl is None:
            return
        theory_d_ell = theory_cl[: estimator.lmax + 1] * compute_d_ell_factor(estimator.lmax)
        expected = estimator.windows @ theory_d_ell
        pulls = np.full(len(expected), np.inf)  # a constant map has an uncertainty of 0
        if modes.any():
            template = get_template_spectrum("cmb")
            covariance = compute_covariance(estimator, [modes], template, non_gaussian=False)
            pulls = (corrected.d_ell - expected) / (corrected.factor * np.sqrt(np.diag(covariance)))
        self._pulls.append(pulls)

    def _find_dominated_bins(self) -> np.ndarray:
        true_d_ell, *_, residual_d_ell = np.mean(self._bandpowers, axis=0)
        return residual_d_ell < MAX_RESIDUAL_POWER_FRACTION * true_d_ell

    def compute_estimates(self) -> Estimates:
        """Estimate the bias in percent and, given the theory spectra, the rms of the pulls.

        The bias is averaged over each third of the signal-dominated bins.
        """
        true_d_ell, _, corrected, *_ = np.swapaxes(self._bandpowers, 0, 1)
        biases = {}
        for bins in filter(len, np.array_split(np.flatnonzero(self._find_dominated_bins()), 3)):
            label = format_bin("cmb", "by_multipole", *self._edges[[bins[0], bins[-1] + 1]])
            relative_bias = (corrected - true_d_ell)[:, bins] / true_d_ell[:, bins].mean(axis=0)
            biases[label] = estimate_ratio(100 * relative_bias.mean(axis=1), 1)
        estimates = {"bandpower_bias": biases}
        if self._pulls:
            estimates["bandpower_errors"] = {"": estimate_pull_rms(self._pulls)}
        return estimates

    def summarize_bandpowers(self) -> dict[str, Any]:
        """Build the ``bandpowers`` entry of ``scores.json``, in percent of the true bandpower."""
        true_d_ell, uncorrected, corrected, noise, _ = np.swapaxes(self._bandpowers, 0, 1)
        true_mean, sky_count = true_d_ell.mean(axis=0), len(true_d_ell)
        is_dominated = self._find_dominated_bins()
        scatter_percent = 100 * (corrected - true_d_ell).std(axis=0) / true_mean
        columns = {
            "low": self._edges[:-1],
            "high": self._edges[1:],
            "before": 100 * (uncorrected.mean(axis=0) / true_mean - 1),
            "after": 100 * (corrected.mean(axis=0) / true_mean - 1),
            "error": scatter_percent / np.sqrt(max(1, sky_count - 1)),
            "noise": 100 * noise.mean(axis=0) / true_mean,
            "transfer": 1 / self._factor,
            "dominated": is_dominated,
        }
        summary: dict[str, Any] = {
            "procedure": self.correction.procedure,
            "fitted_skies": self.correction.skies,
            "checked_skies": sky_count,
            "rows": [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ],
            "errors": compute_pull_coverage(np.ravel(self._pulls)),
        }
        if is_dominated.any():
            for key, d_ell in (("before_percent", uncorrected), ("after_percent", corrected)):
                summary[key] = 100 * compute_mean_absolute_bias(
                    true_d_ell[:, is_dominated], d_ell[:, is_dominated]
                )
            summary["error_percent"] = columns["error"][is_dominated].mean()
        return summary
