"""The full-sky HEALPix geometry."""

import math
from dataclasses import dataclass
from typing import Self

import healpy as hp
import numpy as np
import scipy

from deepsep.sky import harmonics, pixels


@dataclass(frozen=True)
class Sphere:
    """HEALPix pixels in RING order. It implements `Geometry`, which documents the methods.

    Modes are spherical harmonic coefficients in healpy's order, with ``mmax = lmax``.
    """

    nside: int

    def __str__(self) -> str:
        return f"nside {self.nside}"

    @property
    def shape(self) -> tuple[int]:
        return (self.size,)

    @property
    def size(self) -> int:
        return 12 * self.nside**2

    @property
    def pixel_sr(self) -> float:
        return 4 * math.pi / self.size

    @property
    def lmax(self) -> int:
        return harmonics.compute_band_limit(self.nside)

    def compute_pixel_window(self, lmax: int) -> np.ndarray:
        return harmonics.compute_pixel_window(self.nside, lmax)

    def analyze_maps(self, values: np.ndarray, lmax: int, *, exact: bool = True) -> np.ndarray:
        if values.ndim > 1:
            return np.array([self.analyze_maps(row, lmax, exact=exact) for row in values])
        if not exact:
            return harmonics.analyze_map(values, lmax)
        # The HEALPix quadrature is approximate: a large monopole would cause ringing at the poles.
        mean = values.mean(dtype=float)
        iteration_count = 3 if self.nside < min(lmax, 1024) else 1
        alm = harmonics.analyze_map(values - mean, lmax, iteration_count=iteration_count)
        alm[0] += mean * math.sqrt(4 * math.pi)
        return alm

    def filter_modes(self, modes: np.ndarray, window: np.ndarray) -> np.ndarray:
        input_lmax, lmax = hp.Alm.getlmax(modes.shape[-1]), window.shape[-1] - 1
        if input_lmax != lmax:
            modes = np.asarray(hp.resize_alm(modes, input_lmax, input_lmax, lmax, lmax))
        return harmonics.filter_alm(modes, window)

    def synthesize_maps(self, modes: np.ndarray, dtype: type = float) -> np.ndarray:
        values: np.ndarray = np.empty((*modes.shape[:-1], self.size), dtype)
        for index in np.ndindex(modes.shape[:-1]):
            values[index] = harmonics.synthesize_map(modes[index], self.nside)
        return values

    def draw_gaussian_modes(self, spectrum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return harmonics.draw_gaussian_alm(spectrum, rng)

    def evaluate_modes(self, modes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Evaluate the harmonic series `modes` at unit vectors of shape ``(3, point_count)``."""
        return harmonics.evaluate_alm(modes, np.column_stack(hp.vec2ang(vectors.T)))

    def has_same_pixels(self, other: object) -> bool:
        return self == other

    def with_shape(self, shape: tuple[int, ...]) -> Self:
        return type(self)(hp.npix2nside(*shape))

    def with_pixel_size(self, radians: float) -> Self:
        order = math.ceil(math.log2(max(1, math.sqrt(math.pi / 3) / radians)))
        return type(self)(2**order)

    def coarsen_to_lmax(self, lmax: int) -> Self:
        return type(self)(min(self.nside, 2 ** math.ceil(math.log2(max(lmax, 16) / 2))))

    def compute_parent_indices(self, coarser: Sphere) -> np.ndarray:
        parents = pixels.to_nested(np.arange(coarser.size))
        return pixels.to_ring(np.repeat(parents, self.size // coarser.size))

    def build_nested_cells(self, radians: float) -> Self:
        # The covariances of finer cells would take more memory than the maps.
        max_nside = min(self.nside, max(256, self.nside // 4))
        return type(self)(min(max_nside, max(2, self.with_pixel_size(radians).nside)))

    def compute_interpolation_weights(
        self, coarser: Sphere, pixel_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return hp.get_interp_weights(coarser.nside, *hp.pix2ang(self.nside, pixel_indices))

    def compute_positions(self) -> np.ndarray:
        return self.compute_unit_vectors().T

    def compute_unit_vectors(self, pixel_indices: np.ndarray | None = None) -> np.ndarray:
        return np.array(
            hp.pix2vec(self.nside, np.arange(self.size) if pixel_indices is None else pixel_indices)
        )

    def query_disc(self, vector: np.ndarray, radians: float) -> np.ndarray:
        return hp.query_disc(self.nside, vector, min(radians, math.pi))

    def get_neighbors(self, pixel_indices: np.ndarray) -> np.ndarray:
        return hp.get_all_neighbours(self.nside, pixel_indices)

    def compute_pixel_areas(self, pixel_indices: np.ndarray) -> np.ndarray:
        return np.full(len(pixel_indices), self.pixel_sr)

    def interpolate_maps(self, values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Interpolate bilinearly between the four nearest pixels."""
        indices, weights = hp.get_interp_weights(self.nside, *hp.vec2ang(vectors.T))
        return np.einsum("...cp,cp->...p", values[..., indices], weights)

    def build_point_source_matrix(
        self, pixel_indices: np.ndarray, rng: np.random.Generator
    ) -> scipy.sparse.csc_array:
        """Assign each source's flux to its pixel alone; `rng` is not used."""
        density = np.full(len(pixel_indices), 1 / self.pixel_sr)
        column_starts = np.arange(len(pixel_indices) + 1)
        return scipy.sparse.csc_array(
            (density, pixel_indices, column_starts), (self.size, len(pixel_indices))
        )

    def inpaint_map(self, values: np.ndarray, valid: np.ndarray) -> np.ndarray:
        return pixels.inpaint_map(values, valid)

    def resample_mask(self, mask: np.ndarray, output_geometry: Sphere) -> np.ndarray:
        """Average the child pixels, or repeat the parent pixel."""
        return pixels.change_nside(mask, output_geometry.nside)
