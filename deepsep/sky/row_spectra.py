"""One-dimensional spectra of short runs of pixels along image rows or HEALPix rings.

They cost the same at any resolution and need no inpainting. An isotropic field with spectrum C_l
has the row spectrum P(m) = (1 / pi) * integral of C(sqrt(m^2 + k^2)) dk from 0 to infinity.
"""

import math
from dataclasses import dataclass

import numpy as np

from deepsep.sky.geometry import Geometry, rotate_vectors
from deepsep.sky.sphere import Sphere

_SEGMENT_LENGTHS = (1024, 512, 256, 128, 64, 32)  # pixels
_MIN_SEGMENT_COUNT = 24
_CANDIDATE_PIXEL_COUNT = 2**19
_SAMPLED_PIXEL_COUNT = 2**16
_MIN_CYCLES = 4  # lower harmonics are contaminated by the window's main lobe
_MAX_RING_SIN_LATITUDE = 0.9  # rings nearer to the poles are too strongly curved


@dataclass(frozen=True)
class RowSegments:
    """Runs of valid pixels: their indices ``(segment, length)``, pixel steps and total area."""

    pixel_indices: np.ndarray
    steps_radians: np.ndarray
    area_sr: float

    @property
    def multipoles(self) -> np.ndarray:
        """The wavenumber m of each harmonic, of shape ``(segment, harmonic)``."""
        length = self.pixel_indices.shape[1]
        return (
            math.tau
            / length
            * np.arange(_MIN_CYCLES, length // 2 + 1)
            / self.steps_radians[:, None]
        )

    @property
    def nyquist_multipole(self) -> float:
        """Pi over the median pixel step."""
        return float(math.pi / np.median(self.steps_radians))

    def compute_modes(self, values: np.ndarray) -> np.ndarray:
        """Compute Fourier modes ``(segment, harmonic)`` whose squared modulus estimates P(m)."""
        rows = values[self.pixel_indices].astype(float)
        position = np.linspace(-1, 1, rows.shape[1])
        trend = np.polynomial.polynomial.polyfit(position, rows.T, 1)
        window = np.blackman(len(position))
        tapered = (rows - np.polynomial.polynomial.polyval(position, trend)) * window
        normalization = np.sqrt(self.steps_radians[:, None] / (window @ window))
        return np.fft.rfft(tapered)[:, _MIN_CYCLES:] * normalization

    def project_spectrum(self, spectrum: np.ndarray) -> np.ndarray:
        """Compute P(m) ``(segment, harmonic)`` for C_l given from l = 0, and zero past its end."""
        nodes = np.geomspace(2, len(spectrum), 96)
        transverse = np.concatenate([[0], nodes])
        samples = np.interp(
            np.hypot(nodes[:, None], transverse), np.arange(len(spectrum)), spectrum, right=0
        )
        log_power = np.log((np.trapezoid(samples, transverse) / math.pi).clip(1e-100))
        return np.exp(np.interp(self.multipoles, nodes, log_power))


def select_segments(valid: np.ndarray, geometry: Geometry, frame: str) -> RowSegments | None:
    """Select the longest fully valid segments, from the half furthest from the Galactic plane.

    Returns None if `valid` has too few runs of 32 pixels.
    """
    is_sphere = isinstance(geometry, Sphere)
    max_length = geometry.nside if isinstance(geometry, Sphere) else geometry.shape[1]
    rng = np.random.default_rng(0)
    for length in (length for length in _SEGMENT_LENGTHS if length <= max_length):
        starts = rng.integers(geometry.size - length + 1, size=_CANDIDATE_PIXEL_COUNT // length)
        if not is_sphere:
            rows, columns = np.divmod(starts, geometry.shape[1])
            starts = rows * geometry.shape[1] + columns % (geometry.shape[1] - length + 1)
        indices = starts[:, None] + np.arange(length)
        is_valid = valid[indices]
        indices = indices[is_valid.all(axis=1)]
        if len(indices) < max(_MIN_SEGMENT_COUNT, is_valid.mean() * len(starts) / 20):
            continue
        first, middle, adjacent, last = (
            geometry.compute_unit_vectors(indices[:, i])
            for i in (0, length // 2, length // 2 + 1, -1)
        )
        steps = np.linalg.norm(adjacent - middle, axis=0)
        is_usable = np.abs(steps / np.nanmedian(steps) - 1) < 0.3
        if is_sphere:
            is_usable &= (first[2] == last[2]) & (np.abs(first[2]) < _MAX_RING_SIN_LATITUDE)
        if is_usable.sum() < _MIN_SEGMENT_COUNT:
            continue
        sin_latitude = np.abs(rotate_vectors(middle, frame, "G")[2])
        is_usable &= sin_latitude >= np.median(sin_latitude[is_usable])
        selected = np.flatnonzero(is_usable)[: _SAMPLED_PIXEL_COUNT // length]
        selected = selected[np.argsort(indices[selected, 0])]
        area_sr = len(np.unique(indices[selected])) * geometry.pixel_sr
        return RowSegments(indices[selected], steps[selected], area_sr)
    return None
