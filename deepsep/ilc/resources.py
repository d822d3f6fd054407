"""The memory estimate of the pixel and needlet ILCs."""

from deepsep.runtime.resources import GIB
from deepsep.sky.instrument import AnyGrid, Instrument


def estimate_ilc_memory(method: str, instrument: Instrument, grid: AnyGrid) -> float:
    """Estimate the peak bytes of the needlet ILC (`method="nilc"`) or the pixel ILC on `grid`."""
    pixel_count, band_count = grid.geometry.size, len(instrument.bands)
    if method == "nilc":
        return 0.3 * GIB + pixel_count * (30 + 14 * band_count)
    has_low_resolution_band = any(beam != grid.beam for beam in grid.get_working_beams(instrument))
    return pixel_count * (40 + (20 if has_low_resolution_band else 5) * band_count)
