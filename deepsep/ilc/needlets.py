"""Needlet windows, and the filters that give each band's needlet coefficients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepsep.sky.beams import Beam
from deepsep.sky.geometry import Geometry, compute_beam_lmax
from deepsep.sky.harmonics import compute_transfer_function
from deepsep.sky.maps import SkyMaps

# A band is excluded from a needlet whose filter would amplify its noise by this factor or more.
_MAX_DECONVOLUTION_GAIN = 20.0


class Needlet(NamedTuple):
    """The analysis and synthesis windows of one needlet, each of shape ``(lmax + 1,)``.

    The sum of ``analysis * synthesis`` over a set of needlets is 1 at every multipole.
    """

    analysis: np.ndarray
    synthesis: np.ndarray

    @property
    def lmax(self) -> int:
        """The highest multipole of the windows."""
        return len(self.analysis) - 1

    @property
    def peak_multipole(self) -> int:
        """The lowest multipole at which the analysis window exceeds 90 % of its maximum."""
        return int(np.argmax(self.analysis > 0.9 * self.analysis.max()))

    @property
    def modes_per_sr(self) -> float:
        """The density of independent modes, ``sum_l (2 l + 1) analysis[l]^2 / (4 pi)``."""
        return float((2 * np.arange(self.lmax + 1) + 1) @ self.analysis**2 / (4 * math.pi))


def _build_needlet(analysis: np.ndarray, synthesis: np.ndarray) -> Needlet:
    """Truncate both windows after the last multipole at which `analysis` is significant."""
    ell_count = 1 + np.flatnonzero(np.abs(analysis) > 1e-7).max(initial=0)
    return Needlet(analysis[:ell_count], synthesis[:ell_count])


def build_cosine_needlets(peaks: Sequence[int], lmax: int) -> list[Needlet]:
    """Build one cosine needlet for each of the multipoles `peaks` below `lmax`.

    A window is 1 at its peak, and falls as a quarter cosine to 0 at the adjacent peaks. The first
    stays 1 down to l = 0, and the last up to `lmax`. Analysis and synthesis windows are equal.
    """
    peaks = [peak for peak in peaks if peak < lmax] or [0]
    triangles = (np.interp(np.arange(lmax + 1), peaks, row) for row in np.eye(len(peaks)))
    return [
        _build_needlet(window, window)
        for window in (np.sin(np.pi / 2 * triangle) for triangle in triangles)
    ]


def build_compact_needlets(edges: Sequence[int], lmax: int) -> list[Needlet]:
    """Build ``len(edges) + 1`` needlets as differences of the low-pass filters ``2^-(l/edge)^4``.

    The windows are smooth, so they are compact in pixel space and bright sources ring little. The
    synthesis windows are 1.
    """
    ell = np.arange(lmax + 1)
    low_passes = [0 * ell, *(0.5 ** (ell / edge) ** 4 for edge in edges), 0 * ell + 1]
    return [_build_needlet(window, np.ones(lmax + 1)) for window in np.diff(low_passes, axis=0)]


def build_gaussian_needlets(widths_arcmin: Sequence[float], lmax: int) -> list[Needlet]:
    """Build needlets as differences of Gaussian beams with increasing FWHM `widths_arcmin`.

    The first width is that of the maps. The last needlet holds all larger scales, and the synthesis
    windows are 1.
    """
    beams = [
        Beam(fwhm_arcmin=math.sqrt(width**2 - widths_arcmin[0] ** 2)) for width in widths_arcmin
    ]
    low_passes = np.array([beam.compute_window(lmax) for beam in beams] + [np.zeros(lmax + 1)])
    return [_build_needlet(window, np.ones(lmax + 1)) for window in -np.diff(low_passes, axis=0)]


def compute_sky_lmax(sky: SkyMaps) -> int:
    """Compute the band limit of the beam and the pixels of ``sky.grid``."""
    return compute_beam_lmax(sky.grid.beam, sky.geometry)


def compute_common_beam_filters(beams: Sequence[Beam], common_beam: Beam, lmax: int) -> np.ndarray:
    """Compute the transfer functions from `beams` to `common_beam`: ``(band_count, lmax + 1)``.

    A filter is 0 where the band's beam window is at most 1e-6.
    """
    return compute_transfer_function(
        np.array([beam.compute_window(lmax) for beam in beams]), common_beam.compute_window(lmax)
    )


def compute_band_filters(
    needlet: Needlet, deconvolution: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Select the bands that resolve `needlet`, and compute the filters of their coefficients.

    Parameters
    ----------
    deconvolution
        The result of `compute_common_beam_filters`.

    Returns
    -------
    band_indices : ndarray
        The bands whose filter is below 20, and is nonzero throughout the needlet.
    filters : ndarray
        Shape ``(len(band_indices), needlet.lmax + 1)``.
    """
    filters = deconvolution[:, : needlet.lmax + 1] * needlet.analysis
    is_unresolved = (filters == 0) & (needlet.analysis > 1e-4)
    band_indices = np.flatnonzero(
        (filters.max(axis=1) < _MAX_DECONVOLUTION_GAIN) & ~is_unresolved.any(axis=1)
    )
    return band_indices, filters[band_indices]


def downgrade_valid_mask(sky: SkyMaps, coarser: Geometry) -> np.ndarray:
    """Select the `coarser` pixels whose valid fraction exceeds half of the largest fraction."""
    if sky.valid.all():
        return np.ones(coarser.size, bool)
    parents = sky.geometry.compute_parent_indices(coarser)
    valid_fraction = np.bincount(parents, sky.valid) / np.bincount(parents)
    return valid_fraction > valid_fraction.max() / 2
