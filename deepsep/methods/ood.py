"""Out-of-distribution (OOD) detection: do a network's inputs resemble its training inputs?

A sky, or a tile of one, is summarized by its input statistics: the robust standard deviation of
each channel. Each method chooses the channels and the pixels.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from deepsep.sky.instrument import Grid
from deepsep.sky.maps import Separation

log = logging.getLogger(__name__)

type OodReference = tuple[tuple[float, ...], ...]

# By target: the number of training skies or tiles whose input statistics a model stores.
OOD_REFERENCE_COUNT = {"cmb": 100, "y": 150}

MAX_SAMPLE_COUNT = 20_000  # pixels per statistic
MIN_TILE_PIXEL_COUNT = 50

_NEIGHBOR_COUNT = 8
_MAX_MARGIN = 1.35
_MIN_THRESHOLD = 1.18
_MIN_PARTIAL_SKY_THRESHOLD = 1.6  # the foregrounds of a sky region differ from the full sky's
_PARTIAL_SKY_FRACTION = 0.4


class OodScore(NamedTuple):
    """The largest per-channel `ratio` to the nearest training sky, and its `threshold`."""

    ratio: float
    threshold: float

    @property
    def is_ood(self) -> bool:
        """Whether the input is out of distribution."""
        return self.ratio > self.threshold


def compute_channel_statistics(samples: np.ndarray) -> np.ndarray:
    """Compute half the range between the 16th and 84th percentiles of each channel.

    `samples` has shape `(pixel_count, channel_count)`, and is thinned to `MAX_SAMPLE_COUNT` rows.
    The result has shape `(1, channel_count)`.
    """
    low, high = np.percentile(samples[:: 1 + len(samples) // MAX_SAMPLE_COUNT], [16, 84], axis=0)
    return (high - low)[None].clip(1e-30) / 2


def round_statistics(rows: Iterable[np.ndarray]) -> OodReference:
    """Round input statistics to the three significant digits that `calibration.json` stores."""
    return tuple(tuple(float(f"{value:.3g}") for value in row) for row in rows)


def _compute_ratios(
    statistics: np.ndarray, reference: np.ndarray, *, is_partial_sky: bool = False
) -> np.ndarray:
    """Compute the largest per-channel ratio of each pair, with shape `(tile, reference row)`.

    A partial sky is often selected for faint foregrounds, so its negative log ratios are halved.
    """
    log_ratios = np.log(statistics[:, None] / reference)
    return np.exp(np.maximum(log_ratios, -log_ratios / (1 + is_partial_sky)).max(axis=-1))


def compute_ood_score(
    separations: Sequence[Separation], reference_statistics: Sequence[Sequence[float]]
) -> OodScore | None:
    """Compare the input statistics of `separations` with those of the training skies.

    The score of a tile is ``r = min_k max_c exp|ln(s_c / s_kc)|``, where s_c is the statistic of
    channel c and s_kc that of training sky k. Its threshold follows from the nearest-neighbor
    scores of the closest training skies.

    Returns
    -------
    OodScore or None
        The score of the tile with the median ratio of score to threshold. None if there is no
        tile, or if the reference has fewer than three rows.
    """
    reference = np.array(reference_statistics)
    tiles = [s.input_statistics for s in separations if s.input_statistics is not None]
    if len(reference) < 3 or not sum(map(len, tiles)):
        return None
    first = separations[0]
    is_partial_sky = isinstance(first.grid, Grid) and bool(
        np.isfinite(first.values).mean() < _PARTIAL_SKY_FRACTION
    )
    # The threshold is local, because the reference is sparser near the Galactic plane.
    neighbor_ratios = np.sort(_compute_ratios(reference, reference), axis=1)[:, 1]
    ratios = _compute_ratios(np.concatenate(tiles), reference, is_partial_sky=is_partial_sky)
    spacings = np.median(neighbor_ratios[np.argsort(ratios, axis=1)[:, :_NEIGHBOR_COUNT]], axis=1)
    min_threshold = _MIN_PARTIAL_SKY_THRESHOLD if is_partial_sky else _MIN_THRESHOLD
    thresholds = (spacings * spacings.clip(max=_MAX_MARGIN)).clip(min_threshold)
    scores = ratios.min(axis=1)
    median_index = np.argsort(scores / thresholds)[(len(scores) - 1) // 2]
    return OodScore(float(scores[median_index]), float(thresholds[median_index]))


def log_ood_score(score: OodScore | None, reference_statistics: OodReference) -> None:
    """Log the outcome of `compute_ood_score`, as a warning if the input is out of distribution."""
    if not reference_statistics:
        log.info("The model stores no training statistics, so the OOD check is skipped.")
    elif score and score.is_ood:
        log.warning(
            "The maps are out of distribution: one network input differs from the nearest training "
            "sky by a factor of %.3g, and the threshold is %.3g. Check each band's file, unit and "
            "beam. If they are correct, sigma is unreliable.",
            *score,
        )
    elif score:
        log.info("The maps are in distribution: OOD score %.3g, threshold %.3g.", *score)
