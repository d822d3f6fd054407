"""The contents of one TFRecord: raw little-endian arrays in a ``tf.train.Example``.

- A sky has ``maps`` (band, pixel) and ``cmb`` (pixel,) in µK_CMB, and the mask ``valid`` (pixel,).
- A background has ``maps``, ``valid`` and ``centre``, its longitude and latitude in degrees.
- A signal has ``planes`` (component, pixel) and ``spectra`` (component, band).
"""

from typing import Any

import numpy as np

from deepsep.datasets.record_index import RecordKind
from deepsep.datasets.tf_data import parse_example, serialize_example
from deepsep.simulate.inject import SignalPatch
from deepsep.sky.geometry import require_plane
from deepsep.sky.instrument import AnyGrid, FlatGrid, Instrument
from deepsep.sky.maps import LabeledSky, SkyMaps

_FEATURE_DTYPES = {
    "maps": "<f4",
    "cmb": "<f4",
    "valid": "?",
    "centre": "<f8",
    "planes": "<f4",
    "spectra": "<f4",
}


def _get_features(item: LabeledSky | SkyMaps | SignalPatch) -> dict[str, Any]:
    match item:
        case LabeledSky():
            return {"maps": item.sky.uk_cmb, "cmb": item.truth, "valid": item.sky.valid}
        case SkyMaps():
            center_deg = require_plane(item.geometry).centre_deg
            return {"maps": item.uk_cmb, "valid": item.valid, "centre": center_deg}
        case _:
            return {"planes": item.planes, "spectra": item.spectra}


def encode_record(item: LabeledSky | SkyMaps | SignalPatch) -> bytes:
    """Serialize a labeled sky, a background patch or a signal patch."""
    features = _get_features(item)
    return serialize_example(
        {name: np.asarray(features[name], _FEATURE_DTYPES[name]).tobytes() for name in features}
    )


def decode_record(record: bytes, kind: RecordKind, instrument: Instrument, grid: AnyGrid) -> Any:
    """Parse the output of `encode_record`.

    Returns
    -------
    LabeledSky, SkyMaps or SignalPatch
        For the `kind` ``"skies"``, ``"backgrounds"`` or ``"signals"``. A background keeps the
        native beam of each band. The arrays may be read-only.
    """
    features = {
        name: np.frombuffer(data, _FEATURE_DTYPES[name])
        for name, data in parse_example(record).items()
    }
    band_count = len(instrument.bands)
    if kind == "signals":
        spectra = features["spectra"].reshape(-1, band_count)
        return SignalPatch(features["planes"].reshape(len(spectra), -1), spectra)
    if isinstance(grid, FlatGrid):
        grid = FlatGrid(geometry=grid.geometry.with_center(*features["centre"]), fwhm_arcmin=0)
    maps, beams = features["maps"].reshape(band_count, -1), grid.get_working_beams(instrument)
    sky = SkyMaps(maps, instrument.band_names, beams, grid, features["valid"])
    return LabeledSky(sky, features["cmb"]) if kind == "skies" else sky
