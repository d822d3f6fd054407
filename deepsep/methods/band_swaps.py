"""Detection of swapped bands from the OOD score, for pairs whose SEDs fit in either order."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from deepsep.methods.model import Model
from deepsep.methods.ood import OodScore, compute_ood_score, log_ood_score
from deepsep.runtime.errors import InputError
from deepsep.sky.instrument import Band, Instrument
from deepsep.sky.maps import RawMap, Separation, SkyMaps

_MAX_TOTAL_PIXEL_COUNT = 2**25  # over all trial swaps, each of which reads every band again


@contextmanager
def _suppress_logging() -> Iterator[None]:
    logger = logging.getLogger("deepsep")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _list_candidate_pairs(
    instrument: Instrument, raw_maps: Mapping[str, RawMap]
) -> list[tuple[Band, Band]]:
    """List the pairs of bands whose headers name no band, by increasing frequency ratio."""
    unlabeled = sorted(
        (band for band in instrument.bands if raw_maps[band.name].band is None),
        key=lambda band: band.ghz,
    )
    pairs = sorted(itertools.combinations(unlabeled, 2), key=lambda pair: pair[1].ghz / pair[0].ghz)
    return pairs[: _MAX_TOTAL_PIXEL_COUNT // sum(raw.geometry.size for raw in raw_maps.values())]


def check_input_distribution(
    model: Model,
    separation: Separation,
    raw_maps: Mapping[str, RawMap],
    read_sky: Callable[[Mapping[str, RawMap]], SkyMaps],
) -> OodScore | None:
    """Compute and log the OOD score of the maps from which `model` predicted `separation`.

    `read_sky` preprocesses `raw_maps`; it is called again for each trial swap.

    Raises
    ------
    InputError
        If the maps are out of distribution, and swapping two bands brings them in distribution.
    """
    reference = model.calibration.input_statistics
    score = compute_ood_score([separation], reference)
    # The statistics of a tiled method depend on its tiles, which only a full prediction extracts.
    if score and score.is_ood and not model.traits.is_tiled:
        for first, second in _list_candidate_pairs(model.metadata.instrument, raw_maps):
            first_map, second_map = raw_maps[first.name], raw_maps[second.name]
            swapped_score = None
            with suppress(InputError), _suppress_logging():
                sky = read_sky({**raw_maps, first.name: second_map, second.name: first_map})
                swapped = replace(separation, input_statistics=model.compute_input_statistics(sky))
                swapped_score = compute_ood_score([swapped], reference)
            if swapped_score and not swapped_score.is_ood and swapped_score.ratio < score.threshold:
                raise InputError(
                    f"Bands {first.name} ({first_map.source}) and {second.name} "
                    f"({second_map.source}) look swapped: the maps match the model's training "
                    "distribution only when the two are exchanged. Check each BAND=FILE. If the "
                    "assignment is correct, set the keyword BAND in both headers."
                )
    log_ood_score(score, reference)
    return score
