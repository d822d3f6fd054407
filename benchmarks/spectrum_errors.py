"""Predicted bandpower errors against the scatter over simulated skies, and the white-noise bias.

python -m benchmarks.spectrum_errors [CASE ...]
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from deepsep.io.reference_spectra import get_template_spectrum
from deepsep.simulate.sz import draw_sz_templates
from deepsep.sky.beams import ARCMIN, Beam
from deepsep.sky.fiducial import load_fiducial_d_ell
from deepsep.sky.geometry import Geometry, compute_map_window
from deepsep.sky.maps import TargetComponent
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.spectra.config import EstimatorConfig
from deepsep.spectra.covariance import compute_covariance
from deepsep.spectra.estimator import BandpowerEstimator, compute_d_ell_factor

type Draw = Callable[[np.random.Generator], np.ndarray]

np.set_printoptions(precision=2, suppress=True, linewidth=100)


def make_estimator(
    geometry: Geometry, fwhm_arcmin: float, config: EstimatorConfig
) -> BandpowerEstimator:
    """Build an estimator whose mask has 20 holes and, on the sphere, a wavy Galactic cut."""
    x, _, z = vectors = geometry.compute_unit_vectors()
    mask = np.abs(z + 0.1 * np.sin(5 * x)) > 0.25
    for pixel in np.random.default_rng(1).integers(geometry.size, size=20):
        mask[geometry.query_disc(vectors[:, pixel], 1.2 * fwhm_arcmin * ARCMIN)] = False
    window = compute_map_window(Beam(fwhm_arcmin=fwhm_arcmin), geometry, geometry.lmax) ** 2
    weights = config.compute_pixel_weights(mask, None, geometry, fwhm_arcmin)
    return config.build_estimator(weights, geometry, window)


def draw_cmb(estimator: BandpowerEstimator, rng: np.random.Generator) -> np.ndarray:
    lmax = estimator.windows.shape[1] - 1
    spectrum = load_fiducial_d_ell()[: lmax + 1] / compute_d_ell_factor(lmax).clip(0.1)
    return estimator.basis.draw_map(
        spectrum * estimator.definition.instrument_window[: lmax + 1], rng
    )


def draw_y(estimator: BandpowerEstimator, rng: np.random.Generator) -> np.ndarray:
    geometry = estimator.geometry
    modes = draw_sz_templates(geometry, rng, correlated=False)[0][0]
    return geometry.synthesize_maps(
        geometry.filter_modes(modes, np.sqrt(estimator.definition.instrument_window))
    )


def measure_skies(
    estimator: BandpowerEstimator,
    draw: Draw,
    sky_count: int,
    error_count: int,
    target: TargetComponent,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Simulate skies, and estimate their bandpowers and errors.

    Returns the bandpowers of all `sky_count` skies, then the predicted errors and the narrow-kernel
    errors of the first `error_count`. Each has the shape `(sky, bin)`.
    """
    rng, bandpowers, predicted, narrow_kernel = np.random.default_rng(3), [], [], []
    template = get_template_spectrum(target)
    for index in range(sky_count):
        modes = estimator.analyze_map(draw(rng))
        power = estimator.basis.compute_cross_power(modes, modes)
        bandpowers.append(estimator.compute_bandpowers(power))
        if index < error_count:
            covariance = compute_covariance(
                estimator, [modes], template, non_gaussian=target == "y"
            )
            predicted.append(np.diag(covariance))
            narrow_kernel.append(np.diag(estimator.compute_unsmoothed_covariance(*[power] * 3)))
    return np.array(bandpowers), np.sqrt(predicted), np.sqrt(narrow_kernel)


def report_scatter(
    geometry: Geometry,
    fwhm_arcmin: float,
    config: EstimatorConfig,
    sky_count: int,
    error_count: int,
    target: TargetComponent = "cmb",
) -> None:
    estimator = make_estimator(geometry, fwhm_arcmin, config)
    draw = partial(draw_y if target == "y" else draw_cmb, estimator)
    bandpowers, *errors = measure_skies(estimator, draw, sky_count, error_count, target)
    printed_bins = (
        slice(4) if config.bin_width == 1 else slice(None, None, 1 + bandpowers.shape[1] // 12)
    )
    print("  first l of each bin:", np.array(estimator.definition.bin_edges[:-1])[printed_bins])
    for name, error in zip(("predicted", "narrow kernel, own power"), errors, strict=True):
        pulls = np.abs(bandpowers[:error_count] - bandpowers.mean(axis=0)) / error
        ratios = np.sqrt(np.mean(error**2, axis=0)) / bandpowers.std(axis=0, ddof=1)
        outlier_percent = 100 * np.mean(pulls[:, printed_bins] > 3)
        print(
            f"  {name}: rms error / scatter {ratios[printed_bins]}, "
            f"{outlier_percent:.1f} % beyond 3 sigma"
        )
        if target == "y":  # its distribution has a long tail
            low, median, high = np.percentile(bandpowers, [16, 50, 84], axis=0)
            ratios = np.median(error, axis=0) / ((high - low) / 2)
            outlier_percent = 100 * np.mean(np.abs(bandpowers[:error_count] - median) > 3 * error)
            print(f"    median error / half the 68 % range {ratios[printed_bins]}")
            print(f"    {outlier_percent:.1f} % are beyond 3 sigma from the median sky")


def report_white_noise() -> None:
    sphere, rng = Sphere(64), np.random.default_rng(3)
    for method in ("master", "polspice"):
        config = EstimatorConfig(lmax=191, bin_width=19, estimator=method)
        estimator = make_estimator(sphere, 60, config)
        power = estimator.average_auto_power(rng.standard_normal(sphere.size) for _ in range(100))
        white = sphere.pixel_sr * compute_d_ell_factor(191) / estimator.definition.instrument_window
        bias = estimator.compute_bandpowers(power) / (estimator.windows @ white) - 1
        print(f"  {method}: bias in % {100 * bias}")


PATCH = Plane.build_square(128, 4)
CASES: dict[str, Callable[[], None]] = {
    "few-modes": partial(report_scatter, Sphere(16), 300, EstimatorConfig(bin_width=1), 500, 500),
    "default": partial(report_scatter, Sphere(64), 180, EstimatorConfig(), 300, 10),
    "unapodized": partial(
        report_scatter, Sphere(64), 150, EstimatorConfig(apodize_arcmin=0), 300, 4
    ),
    "patch": partial(report_scatter, PATCH, 10, EstimatorConfig(), 300, 10),
    "unapodized-patch": partial(
        report_scatter, PATCH, 10, EstimatorConfig(apodize_arcmin=0), 300, 4
    ),
    "y-patch": partial(report_scatter, PATCH, 10, EstimatorConfig(), 100, 100, "y"),
    "y-sphere": partial(report_scatter, Sphere(32), 180, EstimatorConfig(), 100, 100, "y"),
    "white-noise": report_white_noise,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        print(case)
        CASES[case]()
