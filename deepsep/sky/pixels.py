"""Pixel-space operations on HEALPix maps, which are in RING order unless stated otherwise."""

import functools

import healpy as hp
import numpy as np

FRAME_NAMES = {"G": "Galactic", "C": "equatorial", "E": "ecliptic"}


@functools.lru_cache(4)
def _compute_ring_indices(npix: int) -> np.ndarray:
    """Compute the RING index of each NESTED pixel."""
    return hp.nest2ring(hp.npix2nside(npix), np.arange(npix))


def to_nested(maps: np.ndarray) -> np.ndarray:
    """Reorder the last axis from RING to NESTED."""
    return np.take(maps, _compute_ring_indices(maps.shape[-1]), axis=-1)


def to_ring(maps: np.ndarray) -> np.ndarray:
    """Reorder the last axis from NESTED to RING."""
    result = np.empty_like(maps)
    result[..., _compute_ring_indices(maps.shape[-1])] = maps
    return result


def replace_invalid_with_nan(values: np.ndarray) -> np.ndarray:
    """Return a float copy with NaN for masked, infinite and UNSEEN pixels.

    Any magnitude of 1e29 or more counts as UNSEEN, so the sentinel's precision does not matter.
    """
    result = np.ma.filled(
        np.ma.array(values, np.result_type(values, np.float32), copy=True), np.nan
    )
    result[~(np.abs(result) < 1e29)] = np.nan
    return result


def compute_robust_std(values: np.ndarray) -> float:
    """Compute half the range between percentiles 15.87 and 84.13, which is a Gaussian's sigma."""
    return float(np.ptp(np.percentile(values, [15.87, 84.13])) / 2)


def change_nside(values: np.ndarray, nside: int) -> np.ndarray:
    """Average child pixels or repeat parent pixels, as ``healpy.ud_grade`` does, in float32.

    This aliases small scales, so it is for masks and depth maps. Use `regrade_map` for sky maps.
    """
    npix = hp.nside2npix(nside)
    if npix == len(values):
        return values.astype(np.float32)
    nested = to_nested(values).astype(np.float32)
    if npix > len(values):
        return to_ring(np.repeat(nested, npix // len(values)))
    return to_ring(nested.reshape(npix, -1).mean(axis=1))


def inpaint_map(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Fill the invalid pixels of a map smoothly. The fill is linear and preserves constants."""
    if valid.all():
        return values
    return to_ring(_inpaint_nested(to_nested(np.where(valid, values, 0)), to_nested(valid)))


def _inpaint_nested(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Inpaint by multigrid: upsample the solution at half the nside, then average over neighbors.

    `values` is NESTED, and must be 0 at invalid pixels.
    """
    if valid.all():
        return values
    if len(values) == 12:
        return np.where(valid, values, values[valid].mean())
    counts = valid.reshape(-1, 4).sum(axis=1, dtype=np.int8)
    coarse = _inpaint_nested(values.reshape(-1, 4).sum(axis=1) / counts.clip(1), counts > 0)
    filled = np.where(valid, values, np.repeat(coarse, 4))
    # Far from valid pixels the coarse solution is smooth enough. Relaxing only the blocks that
    # have a valid pixel makes the cost proportional to the length of the mask's boundary.
    block_size = min(64, len(values) // 12)
    boundary_pixels = np.flatnonzero(
        ~valid & np.repeat(valid.reshape(-1, block_size).any(axis=1), block_size)
    )
    neighbors = hp.get_all_neighbours(hp.npix2nside(len(values)), boundary_pixels, nest=True)
    neighbors = np.where(neighbors < 0, boundary_pixels, neighbors)
    for _ in range(6):
        filled[boundary_pixels] = filled[neighbors].mean(axis=0)
    return filled
