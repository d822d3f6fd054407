"""False cluster detections at fixed completeness, with one detection procedure for all methods.

Each map is high-pass filtered by subtracting its Gaussian smoothing at three beam widths. A
detection is a local maximum, with its height in units of the patch's robust standard deviation. A
cluster is a local maximum of the true map above `MIN_CLUSTER_Y`, and is recovered by a detection
within half a beam. A detection is false if the true map is below `MAX_BLANK_Y` within that radius.
"""

from collections import defaultdict

import numpy as np
from scipy.ndimage import gaussian_filter, maximum_filter

from deepsep.sky.geometry import require_plane
from deepsep.sky.maps import LabeledSky
from deepsep.sky.pixels import compute_robust_std

MIN_CLUSTER_Y, MAX_BLANK_Y = 4e-6, 1e-6
COMPLETENESS_LEVELS = (0.5, 0.8, 0.9)


class DetectionCounter:
    """The significances of true and false detections, accumulated over patches for each method."""

    def __init__(self) -> None:
        self._cluster_significances: dict[str, list[float]] = defaultdict(list)
        self._false_significances: dict[str, list[float]] = defaultdict(list)

    def add_map(self, method_name: str, labeled_sky: LabeledSky, y_map: np.ndarray) -> None:
        """Add the detections in a method's `y_map` of `labeled_sky`."""
        plane = require_plane(labeled_sky.sky.geometry)
        fwhm_pixels = labeled_sky.sky.grid.fwhm_arcmin / plane.step_arcmin[0]
        images = plane.to_image(np.array([y_map, labeled_sky.truth]))
        estimate, truth = images - gaussian_filter(images, 3 * fwhm_pixels / 2.355, axes=(1, 2))
        match_size = 2 * round(fwhm_pixels / 2) + 1
        is_peak = estimate == maximum_filter(estimate, 3)
        significances = np.where(is_peak, estimate / compute_robust_std(estimate), 0)
        local_max_truth = maximum_filter(truth, match_size)
        is_cluster = (truth == local_max_truth) & (truth > MIN_CLUSTER_Y)
        is_false = (significances > 2) & (local_max_truth < MAX_BLANK_Y)
        matched = maximum_filter(significances, match_size)[is_cluster]
        self._cluster_significances[method_name] += matched.tolist()
        self._false_significances[method_name] += significances[is_false].tolist()

    def format_summary(self, method_name: str) -> str:
        """Format a method's count of false detections at each completeness level."""
        clusters = self._cluster_significances[method_name]
        false_detections = np.array(self._false_significances[method_name])
        thresholds = np.quantile(clusters, 1 - np.array(COMPLETENESS_LEVELS))
        counts = [int(np.sum(false_detections >= threshold)) for threshold in thresholds]
        return f"false at {COMPLETENESS_LEVELS} of {len(clusters)} clusters: {counts}"
