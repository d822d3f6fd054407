"""The `Geometry` protocol, and the map operations that work on any geometry."""

import functools
from collections.abc import Iterable
from typing import Protocol, Self

import healpy as hp
import numpy as np
import scipy

from deepsep.sky.beams import Beam
from deepsep.sky.constant_tiles import fill_constant_tiles
from deepsep.sky.harmonics import compute_transfer_function
from deepsep.sky.pixel_sampling import PIXELS_PER_CHUNK
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere

# Smoothing invalidates the neighbors of invalid pixels, so a reprojected image is extended by
# reflection this far beyond its edges.
MIRROR_PADDING_PIXELS = 32


class Geometry(Protocol):
    """A pixelization of the sky: `Sphere` (HEALPix) or `Plane` (a flat image).

    The last axis of a map indexes its `size` pixels, also for an image. Modes are spherical
    harmonic coefficients on a sphere and cosine transform coefficients on a plane. They can be
    synthesized on any geometry of the same class that covers the same region. Unit vectors have
    shape ``(3, point_count)``. Implementations are immutable.

    A `Self` parameter must be of the receiver's class. Derived grids are typed `Geometry`, because
    those of a `WcsImage` are plain `Plane` objects.
    """

    def __hash__(self) -> int:
        """Hash by value, so that results can be cached for each geometry."""

    @property
    def shape(self) -> tuple[int, ...]:
        """``(size,)`` for a sphere, and ``(row_count, column_count)`` for a plane."""

    @property
    def size(self) -> int:
        """The number of pixels."""

    @property
    def pixel_sr(self) -> float:
        """The nominal solid angle of a pixel."""

    @property
    def lmax(self) -> int:
        """The highest multipole that the pixels represent."""

    def compute_pixel_window(self, lmax: int) -> np.ndarray:
        """Compute the pixel window function, of shape ``(lmax + 1,)``."""

    def analyze_maps(self, values: np.ndarray, lmax: int, *, exact: bool = True) -> np.ndarray:
        """Transform maps of shape ``(..., size)`` to modes up to `lmax`.

        With ``exact=False``, a sphere skips the iterations that correct its quadrature.
        """

    def filter_modes(self, modes: np.ndarray, window: np.ndarray) -> np.ndarray:
        """Multiply `modes` by a function of l, and drop the modes beyond its last multipole."""

    def synthesize_maps(self, modes: np.ndarray, dtype: type = ...) -> np.ndarray:
        """Transform `modes` to maps of shape ``(..., size)``."""

    def draw_gaussian_modes(self, spectrum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw the modes of an isotropic Gaussian field whose C_l, from l = 0, is `spectrum`."""

    def has_same_pixels(self, other: object) -> bool:
        """Check whether `other` is a geometry with the same pixel centers."""

    def with_shape(self, shape: tuple[int, ...]) -> Geometry:
        """Return the geometry that divides the same region into pixels of this `shape`."""

    def with_pixel_size(self, radians: float) -> Geometry:
        """Return the coarsest geometry of the same region with pixels of at most this size."""

    def coarsen_to_lmax(self, lmax: int) -> Geometry:
        """Return a geometry of the same region that resolves `lmax`, and is never finer."""

    def build_nested_cells(self, radians: float) -> Geometry:
        """Build the coarsest grid of a power-of-two hierarchy with cells of at most this size."""

    def compute_parent_indices(self, coarser: Self) -> np.ndarray:
        """Compute the index of the `coarser` pixel that contains each pixel: ``(size,)``."""

    def compute_interpolation_weights(
        self, coarser: Self, pixel_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the bilinear stencils that interpolate from `coarser` to `pixel_indices`.

        Returns the `coarser` indices and the weights, each of shape ``(4, len(pixel_indices))``.
        """

    def compute_positions(self) -> np.ndarray:
        """Compute coordinates ``(size, 2 or 3)`` whose distances approximate angles in radians."""

    def compute_unit_vectors(self, pixel_indices: np.ndarray | None = None) -> np.ndarray:
        """Compute the unit vectors of the centers of `pixel_indices`, by default of all pixels."""

    def query_disc(self, vector: np.ndarray, radians: float) -> np.ndarray:
        """Find the indices of the pixels whose centers are within `radians` of a unit vector."""

    def get_neighbors(self, pixel_indices: np.ndarray) -> np.ndarray:
        """Get neighbor indices of shape ``(8, len(pixel_indices))``, with -1 for a missing one.

        Rows i and i + 4 are opposite directions.
        """

    def compute_pixel_areas(self, pixel_indices: np.ndarray) -> np.ndarray:
        """Compute the solid angle of each of `pixel_indices`, in steradians."""

    def interpolate_maps(self, values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Interpolate NaN-free maps ``(..., size)`` at unit vectors; NaN outside the region."""

    def build_point_source_matrix(
        self, pixel_indices: np.ndarray, rng: np.random.Generator
    ) -> scipy.sparse.csc_array:
        """Build the matrix from the fluxes of sources in `pixel_indices` to a map of flux per sr.

        Its shape is ``(size, len(pixel_indices))``.
        """

    def inpaint_map(self, values: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Fill the invalid pixels of a map smoothly. The fill is linear and preserves constants."""

    def resample_mask(self, mask: np.ndarray, output_geometry: Self) -> np.ndarray:
        """Resample `mask` to another geometry of the same region, as float32."""


def require_sphere(geometry: Geometry) -> Sphere:
    """Narrow the type of a `geometry` that must be a sphere; raise `TypeError` otherwise."""
    if not isinstance(geometry, Sphere):
        raise TypeError(f"Expected a HEALPix geometry, got {geometry}.")
    return geometry


def require_plane(geometry: Geometry) -> Plane:
    """Narrow the type of a `geometry` that must be a plane; raise `TypeError` otherwise."""
    if not isinstance(geometry, Plane):
        raise TypeError(f"Expected a flat geometry, got {geometry}.")
    return geometry


def compute_map_window(beam: Beam, geometry: Geometry, lmax: int) -> np.ndarray:
    """Compute the product of the beam and the pixel window, of shape ``(lmax + 1,)``."""
    return beam.compute_window(lmax) * geometry.compute_pixel_window(lmax)


def compute_beam_lmax(beam: Beam, geometry: Geometry) -> int:
    """Compute the highest multipole, at most ``geometry.lmax``, at which B_l exceeds 1e-6."""
    return int(np.flatnonzero(beam.compute_window(geometry.lmax) > 1e-6)[-1])


def regrade_map(
    values: np.ndarray,
    beam: Beam,
    geometry: Geometry,
    *,
    output_beam: Beam,
    output_geometry: Geometry | None = None,
    force_band_limit: bool = False,
) -> np.ndarray:
    """Convert a map to another beam and geometry.

    The modes are multiplied by ``(B_l W_l)_output / (B_l W_l)_input``, where B_l is the beam and
    W_l the pixel window. The mean of the map is preserved.

    Parameters
    ----------
    values
        A NaN-free map of shape ``(geometry.size,)`` with the given `beam`.
    output_geometry
        By default `geometry`.
    force_band_limit
        Transform the map even if its beam and geometry are unchanged, which band-limits it.
        Otherwise `values` itself is returned in that case.
    """
    output_geometry = output_geometry or geometry
    if (geometry, beam) == (output_geometry, output_beam) and not force_band_limit:
        return values
    lmax = min(geometry.lmax, compute_beam_lmax(output_beam, output_geometry))
    window = compute_transfer_function(
        compute_map_window(beam, geometry, lmax),
        compute_map_window(output_beam, output_geometry, lmax),
    )
    mean = float(values.mean(dtype=float))  # the monopole must not depend on the window
    modes = output_geometry.filter_modes(geometry.analyze_maps(values - mean, lmax), window)
    return output_geometry.synthesize_maps(modes) + mean


def resample_maps(maps: np.ndarray, geometry: Geometry, output_geometry: Geometry) -> np.ndarray:
    """Resample maps ``(map_count, geometry.size)`` harmonically, keeping beam and pixel window."""
    if geometry.shape == output_geometry.shape:
        return maps
    lmax = min(geometry.lmax, output_geometry.lmax)
    return np.array(
        [
            output_geometry.synthesize_maps(geometry.analyze_maps(values, lmax), np.float32)
            for values in maps
        ]
    )


def rotate_vectors(vectors: np.ndarray, frame: str, output_frame: str) -> np.ndarray:
    """Rotate vectors of shape ``(3, ...)`` between healpy's frames "G", "C" and "E"."""
    if frame == output_frame:
        return vectors
    return np.tensordot(hp.Rotator(coord=[frame, output_frame]).mat, vectors, 1)


def compute_direction_cosines(
    geometry: Geometry, direction: np.ndarray, pixel_indices: np.ndarray | None = None
) -> np.ndarray:
    """Compute the cosine of the angle between pixels and a unit vector in the geometry's frame."""
    pixel_indices = np.arange(geometry.size) if pixel_indices is None else pixel_indices
    chunks = np.array_split(pixel_indices, 1 + len(pixel_indices) // 2**20)
    return np.concatenate(
        [np.einsum("i,ip->p", direction, geometry.compute_unit_vectors(chunk)) for chunk in chunks]
    )


@functools.lru_cache(4)
def compute_abs_sin_latitude(
    geometry: Geometry, frame: str, latitude_frame: str = "G"
) -> np.ndarray:
    """Compute ``|sin b|`` for each pixel of a map in `frame`.

    The latitude b is that of `latitude_frame`. The result is cached and must not be modified.
    """
    pole = rotate_vectors(np.array([0.0, 0, 1]), latitude_frame, frame)
    return np.abs(compute_direction_cosines(geometry, pole))


def interpolate_masked_map(
    values: np.ndarray, geometry: Geometry, output_geometry: Geometry, *, mirror_padding: int = 0
) -> np.ndarray:
    """Interpolate a map with invalid pixels to any geometry in the same coordinate frame.

    Parameters
    ----------
    values
        Shape ``(geometry.size,)``, with NaN at invalid pixels.
    mirror_padding
        The number of pixels by which an image is extended by reflection.

    Returns
    -------
    ndarray
        Shape ``(output_geometry.size,)``; NaN where the interpolated validity mask is at most 0.9.
    """
    valid = ~np.isnan(values)
    map_and_mask = np.array([geometry.inpaint_map(values, valid), valid])
    result = np.full(output_geometry.size, np.nan, values.dtype)
    interpolate = geometry.interpolate_maps
    chunks: Iterable[np.ndarray]
    if isinstance(geometry, Plane):
        center, radius = geometry.compute_bounding_cap()
        interpolate = functools.partial(geometry.interpolate_maps, mirror_padding=mirror_padding)
        covered = output_geometry.query_disc(
            center, radius + mirror_padding * geometry.pixel_sr**0.5
        )
        chunks = np.array_split(covered, 1 + len(covered) // (2 * PIXELS_PER_CHUNK))
    elif isinstance(output_geometry, Plane) and output_geometry.size > PIXELS_PER_CHUNK:
        chunks = fill_constant_tiles(values, output_geometry, result)
    else:
        chunks = np.array_split(
            np.arange(output_geometry.size), 1 + output_geometry.size // PIXELS_PER_CHUNK
        )
    for chunk in filter(len, chunks):
        vectors = output_geometry.compute_unit_vectors(chunk)
        is_on_sky = np.isfinite(vectors[0])
        interpolated, valid_fraction = interpolate(map_and_mask, np.where(is_on_sky, vectors, 1))
        result[chunk] = np.where(is_on_sky & (valid_fraction > 0.9), interpolated, np.nan)
    return result


def get_neighbors_or_self(geometry: Geometry, pixel_indices: np.ndarray) -> np.ndarray:
    """Get neighbors ``(8, len(pixel_indices))``, with the pixel itself for a missing one."""
    neighbors = geometry.get_neighbors(pixel_indices)
    return np.where(neighbors < 0, pixel_indices, neighbors)
