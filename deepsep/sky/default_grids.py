"""The grid that a training configuration defines, and the default beam of a Compton-y map."""

from typing import overload

from deepsep.options.training import CmbTrainingConfig, SzTrainingConfig
from deepsep.sky.beams import MAX_SHARPENING
from deepsep.sky.instrument import FlatGrid, Grid, Instrument
from deepsep.sky.plane import Plane


@overload
def build_training_grid(config: CmbTrainingConfig, instrument: Instrument) -> Grid: ...
@overload
def build_training_grid(config: SzTrainingConfig, instrument: Instrument) -> FlatGrid: ...
def build_training_grid(
    config: CmbTrainingConfig | SzTrainingConfig, instrument: Instrument
) -> Grid | FlatGrid:
    """Build the pixels and the output beam of a run: HEALPix for the CMB, one patch for y.

    The default CMB beam spans two pixels, and is no narrower than the bands' median. The default
    pixel of a patch is 0.3 times the beam FWHM.
    """
    if isinstance(config, SzTrainingConfig):
        fwhm_arcmin = config.fwhm_arcmin or compute_default_y_fwhm_arcmin(instrument)
        patch = Plane.build_square(config.patch, config.pixel_arcmin or round(0.3 * fwhm_arcmin, 3))
        return FlatGrid(geometry=patch, fwhm_arcmin=fwhm_arcmin)
    if config.fwhm_arcmin is not None:
        return Grid(nside=config.nside, fwhm_arcmin=config.fwhm_arcmin)
    fwhm_arcmin = max(13.1 * 512 / config.nside, instrument.median_fwhm_arcmin)
    widest_arcmin = max(band.beam.fwhm_arcmin for band in instrument.bands)
    # The published recipe needs every band at the common beam.
    if config.is_paper_recipe and widest_arcmin > MAX_SHARPENING * fwhm_arcmin:
        fwhm_arcmin = widest_arcmin
    return Grid(nside=config.nside, fwhm_arcmin=fwhm_arcmin)


def compute_default_y_fwhm_arcmin(instrument: Instrument) -> float:
    """Compute the default beam FWHM of a Compton-y map.

    It is the larger of the bands' median and the narrowest beam up to 120 GHz. A value from 7 to
    10 arcmin is raised to 10, the resolution of Planck's y maps.
    """
    low_frequency_fwhms = [band.beam.fwhm_arcmin for band in instrument.bands if band.ghz <= 120]
    fwhm_arcmin = max(instrument.median_fwhm_arcmin, min(low_frequency_fwhms, default=0))
    return 10.0 if 7 <= fwhm_arcmin <= 10 else fwhm_arcmin
