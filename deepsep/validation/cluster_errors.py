"""Calibration of the uncertainty on Y that ``deepsep clusters`` reports for a method's map."""

from collections.abc import Sequence

import numpy as np

from deepsep.clusters.photometry import measure_photometry
from deepsep.clusters.rings import YMap
from deepsep.sky.catalog import Catalog
from deepsep.sky.geometry import rotate_vectors
from deepsep.sky.sampling_error import Estimates
from deepsep.validation.injection import ClusterInjection, InjectionBackground, inject_clusters
from deepsep.validation.scores import compute_pull_coverage, estimate_pull_rms
from deepsep.validation.task import Separator, ValidationTask

# The peak y of the two injections per background. For brighter clusters the pulls would measure the
# response, which has its own check.
_PEAKS_Y = (2e-6, 1e-5)


def _compute_pulls(injection: ClusterInjection, true_map: np.ndarray) -> np.ndarray:
    separation, pixels = injection.separation, injection.pixels
    geometry, frame = separation.grid.geometry, separation.frame
    vectors = rotate_vectors(geometry.compute_unit_vectors(pixels), frame, "G").T
    sizes, missing = np.full(len(pixels), injection.theta500_arcmin), np.full(len(pixels), np.nan)
    catalog = Catalog(pixels.astype(str), vectors, missing, missing, sizes, missing, missing)
    y_map = YMap(separation.values - true_map, geometry, frame, separation.grid.fwhm_arcmin)
    photometry = measure_photometry(y_map, catalog)
    with np.errstate(divide="ignore"):  # a constant map has an uncertainty of 0
        return (photometry.y5r500 - injection.y5r500) / photometry.y5r500_error


def measure_cluster_errors(
    task: ValidationTask,
    separator: Separator,
    backgrounds: Sequence[InjectionBackground],
    true_maps: Sequence[np.ndarray],
) -> tuple[dict[str, float] | None, Estimates]:
    """Measure the pulls ``(fitted Y - true Y) / uncertainty`` of injected clusters.

    Parameters
    ----------
    backgrounds, true_maps
        Test skies and their true y, which is subtracted from the method's map. The confusion from
        a sky's own clusters is strongly non-Gaussian and does not depend on the method.

    Returns
    -------
    coverage : dict or None
        The ``cluster_y`` entry of ``scores.json``.
    estimates : Estimates
        The rms of the pulls.
    """
    rng, pulls_by_sky = np.random.default_rng(6), []
    for background, true_map in zip(backgrounds, true_maps, strict=True):
        injections = (inject_clusters(task, separator, background.sky, y, rng) for y in _PEAKS_Y)
        pulls = [_compute_pulls(injection, true_map) for injection in injections]
        pulls_by_sky.append(np.concatenate(pulls))
    coverage = compute_pull_coverage(np.concatenate(pulls_by_sky))
    return coverage, {"cluster_errors": {"": estimate_pull_rms(pulls_by_sky)}}
