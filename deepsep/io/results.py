"""The FITS files that deepsep writes: separated maps and simulated skies."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from deepsep.io.files import PathLike
from deepsep.io.fits.headers import HeaderCards, open_fits
from deepsep.io.fits.healpix import open_healpix_map, write_healpix_maps
from deepsep.sky.geometry import Geometry
from deepsep.sky.maps import TARGET_UNITS, LabeledSky, RawMap, Separation, TargetComponent
from deepsep.sky.plane import Plane


def write_separation(path: PathLike, result: Separation, cards: HeaderCards) -> None:
    """Write a separated map and its uncertainties, as table columns or image extensions.

    The layers are `CMB` or `Y`, then `SIGMA`, `SIGMA_NOISE` and `SIGMA_MODEL` where the method
    provides them. The header holds `METHOD`, `cards` and any ILC weights as `WEIGHTn`.
    """
    layers = {result.signal.upper(): result.values, "SIGMA": result.sigma}
    if result.sigma_model is not None:
        layers |= {"SIGMA_NOISE": result.sigma_noise, "SIGMA_MODEL": result.sigma_model}
    maps = {name: values for name, values in layers.items() if values is not None}
    weight_cards = {
        f"WEIGHT{number}": weight for number, weight in enumerate(result.weights.values(), 1)
    }
    cards = {"METHOD": result.method, **cards, **weight_cards}
    metadata = (TARGET_UNITS[result.signal], result.grid.fwhm_arcmin, result.frame)
    _write_layers(path, maps, result.grid.geometry, *metadata, cards)


def write_sky(
    directory: Path, labeled_sky: LabeledSky, target: TargetComponent, cards: HeaderCards
) -> None:
    """Write the true map as ``{target}.fits`` and each band as ``{band}.fits``, in uK_CMB or y."""
    sky = labeled_sky.sky
    names, beams = [target, *sky.bands], (sky.grid.beam, *sky.beams)
    for name, values, beam in zip(names, (labeled_sky.truth, *sky.uk_cmb), beams, strict=True):
        is_y = values is labeled_sky.truth and target == "y"
        maps = {"Y" if is_y else "TEMPERATURE": np.where(sky.valid, values, np.nan)}
        metadata = (TARGET_UNITS["y" if is_y else "cmb"], beam.effective_fwhm_arcmin, sky.frame)
        beam_cards = {"BEAMFIT": beam.model_dump_json(exclude_none=True)} if beam.shape else {}
        band_cards = {"BAND": name, **beam_cards, **cards}
        _write_layers(directory / f"{name}.fits", maps, sky.geometry, *metadata, band_cards)


def _write_layers(
    path: PathLike,
    maps: Mapping[str, np.ndarray],
    geometry: Geometry,
    unit: str,
    fwhm_arcmin: float,
    frame: str,
    cards: HeaderCards,
) -> None:
    """Write named maps as the extensions of an image or the columns of a HEALPix table."""
    if isinstance(geometry, Plane):
        from deepsep.io.fits.images import write_images  # astropy.wcs is slow to import

        write_images(path, maps, geometry, unit=unit, fwhm_arcmin=fwhm_arcmin, cards=cards)
    else:
        write_healpix_maps(path, maps, unit=unit, frame=frame, fwhm_arcmin=fwhm_arcmin, cards=cards)


def read_provenance(path: PathLike) -> dict[str, str]:
    """Read the header keywords `METHOD` and `MODELID`, omitting those that are absent."""
    with open_fits(path) as hdus:
        return {
            keyword: str(hdu.header[keyword])
            for hdu in hdus
            for keyword in ("METHOD", "MODELID")
            if keyword in hdu.header
        }


def open_sigma_map(path: PathLike) -> RawMap | None:
    """Open the column or extension `SIGMA` of a file, or return None if it has none."""
    with open_fits(path) as hdus:
        has_extension = any(hdu.is_image and hdu.name == "SIGMA" for hdu in hdus)
        columns = [name.upper() for hdu in hdus if not hdu.is_image for name in hdu.columns.names]
    if not has_extension:
        return open_healpix_map(path, ["SIGMA"]) if "SIGMA" in columns else None
    from deepsep.io.fits.images import open_image  # astropy.wcs is slow to import

    return open_image(path, "SIGMA")
