"""The spherical U-Net of Petroff et al. (2020)."""

import healpy as hp
import keras

from deepsep.networks.backend import Tensor
from deepsep.networks.dropout import NoiseKeys
from deepsep.networks.layers import Band, ChebyshevConv, Pool, Skip, Unpool

_FEATURE_COUNT, _CHEBYSHEV_ORDER = 6, 9

# Above this nside the bands' encoders run sequentially, since a grouped tensor would take 8 GB.
_MAX_GROUPED_NSIDE = 1024


def _create_conv(name: str, group_count: int, sky_count: int) -> ChebyshevConv:
    return ChebyshevConv(
        _FEATURE_COUNT, _CHEBYSHEV_ORDER, True, groups=group_count, skies=sky_count, name=name
    )


def _build_grouped_encoders(
    x: Tensor, keys: Tensor, sky_count: int, suffix: str = ""
) -> dict[int, Tensor]:
    """Build one encoder per band of `x`, and return the sum of their skips for each nside."""
    band_count, input_nside, skips = x.shape[-1], hp.npix2nside(x.shape[1]), dict[int, Tensor]()
    for nside in (input_nside >> level for level in range(input_nside.bit_length())):
        if skips:
            x = Pool()(x)
        for conv in ("conv1", "conv2"):
            x = _create_conv(f"encoder_nside{nside}_{conv}{suffix}", band_count, sky_count)(x, keys)
        skips[nside] = Skip(band_count, skies=sky_count, name=f"skip_nside{nside}{suffix}")(x, keys)
    return skips


def _build_sequential_encoders(maps: Tensor, keys: Tensor, sky_count: int) -> dict[int, Tensor]:
    """Build the same encoders so that each starts only when the previous one has finished."""
    skips: dict[int, Tensor] = {}
    for band in range(maps.shape[-1]):
        band_skips = _build_grouped_encoders(
            Band(band)(maps, skips.get(1, keys)), keys, sky_count, f"_band{band}"
        )
        skips = (
            {nside: skips[nside] + skip for nside, skip in band_skips.items()}
            if skips
            else band_skips
        )
    return skips


def sphere_unet(nside: int = 128, bands: int = 7, *, skies: int = 800) -> keras.Model:
    """Build the network of Petroff et al. (2020), which estimates the CMB and its variance.

    Parameters
    ----------
    nside
        HEALPix resolution, a power of two.
    bands
        Number of frequency bands; each has its own encoder.
    skies
        Size of the training set, by which the dropout regularizers in ``model.losses`` are divided.

    Returns
    -------
    keras.Model
        Maps ``(batch, npix, bands)`` to ``(batch, npix, 2)``, in NESTED order. Channel 0 is the
        scaled CMB and channel 1 is its log precision, ``-log(sigma**2)``. Dropout is sampled only
        with ``training=True``.
    """
    if nside < 1 or nside & (nside - 1):
        raise ValueError(f"nside must be a power of two, got {nside}.")
    maps = keras.Input((12 * nside**2, bands), name="maps")
    keys = NoiseKeys(name="noise")(maps)
    is_grouped = nside <= _MAX_GROUPED_NSIDE
    build_encoders = _build_grouped_encoders if is_grouped else _build_sequential_encoders
    skips = build_encoders(maps, keys, skies)
    x = keras.layers.ELU()(skips.pop(1))
    for level_nside, skip in sorted(skips.items()):
        x = _create_conv(f"decoder_nside{level_nside}_conv1", 1, skies)(Unpool()(x), keys, skip)
        x = _create_conv(f"decoder_nside{level_nside}_conv2", 1, skies)(x, keys)
    head = ChebyshevConv(2, skies=skies, name="head")
    return keras.Model(maps, head(x, keys), name="sphere_unet")
