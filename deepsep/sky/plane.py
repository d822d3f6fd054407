"""The flat-sky geometry: a rectangular patch in a gnomonic projection."""

import functools
import math
from typing import Self

import healpy as hp
import numpy as np
import scipy

from deepsep.runtime.frozen_model import FrozenModel
from deepsep.sky.beams import ARCMIN
from deepsep.sky.pixel_sampling import PIXELS_PER_CHUNK

# Shape (row or column, direction, 1). Directions i and i + 4 are opposite.
_NEIGHBOR_OFFSETS = np.array([[0, 1, 1, 1, 0, -1, -1, -1], [1, 1, 0, -1, -1, -1, 0, 1]])[..., None]


@functools.lru_cache(16)
def _compute_mode_multipoles(shape: tuple[int, int], extent: tuple[float, float]) -> np.ndarray:
    """Compute the nearest integer multipole of each cosine mode; `extent` is in radians."""
    row_ell, column_ell = (
        np.pi * np.arange(count) / length for count, length in zip(shape, extent, strict=True)
    )
    return np.rint(np.hypot(row_ell[:, None], column_ell)).astype(np.intp)


class Plane(FrozenModel):
    """A gnomonic patch of sky. It implements `Geometry`, which documents the shared methods.

    Modes are type-II discrete cosine transform coefficients, so filters have reflecting and not
    periodic boundaries. Pixel coordinates are ``(row, column)``, with integers at pixel centers.
    Rows increase to the north and columns to the west.

    Attributes
    ----------
    shape
        The numbers of rows and columns.
    step_arcmin
        The spacing of the rows and of the columns at the center.
    centre_deg
        The longitude and latitude of the tangent point, which is the center of the patch.
    """

    shape: tuple[int, int]
    step_arcmin: tuple[float, float]
    centre_deg: tuple[float, float] = (0.0, 90.0)

    @classmethod
    def build_square(cls, side_pixels: int, step_arcmin: float) -> Self:
        """Build a square patch of square pixels, centered on the north pole."""
        return cls(shape=(side_pixels, side_pixels), step_arcmin=(step_arcmin, step_arcmin))

    def __str__(self) -> str:
        step_arcmin = math.sqrt(self.pixel_sr) / ARCMIN
        return f"{self.shape[1]} x {self.shape[0]} pixels of {step_arcmin:.3g} arcmin"

    def with_center(self, lon_deg: float, lat_deg: float) -> Self:
        """Return a copy that is centered on another position."""
        return self.model_copy(update={"centre_deg": (float(lon_deg), float(lat_deg))})

    def resize_canvas(self, row_count: int, column_count: int) -> Plane:
        """Return a patch with the same center and pixel size, and another shape."""
        return Plane(
            shape=(row_count, column_count),
            step_arcmin=self.step_arcmin,
            centre_deg=self.centre_deg,
        )

    def build_subpatch(self, rows: slice, columns: slice) -> Plane:
        """Build the patch with the shape of a rectangle of pixels, tangent at its center."""
        center = self.coordinates_to_vectors(
            *np.array([(span.start + span.stop - 1) / 2 for span in (rows, columns)])
        )
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        return self.resize_canvas(*shape).with_center(*np.ravel(hp.vec2ang(center, lonlat=True)))

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def pixel_sr(self) -> float:
        return self.step_arcmin[0] * self.step_arcmin[1] * ARCMIN**2

    @property
    def extent_radians(self) -> tuple[float, float]:
        """The height and the width."""
        (row_count, column_count), (row_step, column_step) = self.shape, self.step_arcmin
        return row_count * row_step * ARCMIN, column_count * column_step * ARCMIN

    @property
    def lmax(self) -> int:
        """The multipole of the mode that is at the Nyquist frequency along both axes."""
        return math.ceil(math.hypot(*(10800 / step for step in self.step_arcmin)))

    def compute_pixel_window(self, lmax: int) -> np.ndarray:
        """Return ones: an image's pixel window is unknown, so the output inherits the input's."""
        return np.ones(lmax + 1)

    def to_image(self, values: np.ndarray) -> np.ndarray:
        """Reshape ``(..., size)`` to ``(..., row_count, column_count)``."""
        return values.reshape(*values.shape[:-1], *self.shape)

    def analyze_maps(self, values: np.ndarray, lmax: int, *, exact: bool = True) -> np.ndarray:
        modes = scipy.fft.dctn(self.to_image(values), axes=(-2, -1), norm="forward")
        return self._truncate_modes(modes, lmax)

    def _truncate_modes(self, modes: np.ndarray, lmax: int) -> np.ndarray:
        row_count, column_count = (
            1 + int((lmax + 0.5) * length / math.pi) for length in self.extent_radians
        )
        return modes[..., :row_count, :column_count]

    def filter_modes(self, modes: np.ndarray, window: np.ndarray) -> np.ndarray:
        modes = self._truncate_modes(modes, window.shape[-1] - 1)
        # The appended zero applies to every multipole beyond the window.
        padded = np.concatenate([window, np.zeros_like(window[..., :1])], -1, dtype=modes.dtype)
        return modes * padded.take(
            _compute_mode_multipoles(modes.shape[-2:], self.extent_radians), -1, mode="clip"
        )

    def synthesize_maps(self, modes: np.ndarray, dtype: type | None = None) -> np.ndarray:
        images = scipy.fft.idctn(modes, s=self.shape, axes=(-2, -1), norm="forward")
        return np.asarray(images.reshape(*modes.shape[:-2], self.size), dtype)

    def draw_gaussian_modes(self, spectrum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        white_noise = rng.standard_normal(self.size) / math.sqrt(self.pixel_sr)
        modes = self.filter_modes(self.analyze_maps(white_noise, self.lmax), np.sqrt(spectrum))
        # Multipoles below the patch's fundamental mode contribute only to its mean.
        low_cl = spectrum[: round(math.pi / max(self.extent_radians) / 2)]
        modes[0, 0] = rng.normal(0, math.sqrt(low_cl @ (np.arange(len(low_cl)) + 0.5) / math.tau))
        return modes

    def with_shape(self, shape: tuple[int, ...]) -> Plane:
        row_count, column_count = shape
        height, width = self.extent_radians
        steps = (height / row_count / ARCMIN, width / column_count / ARCMIN)
        return Plane(shape=(row_count, column_count), step_arcmin=steps, centre_deg=self.centre_deg)

    def with_pixel_size(self, radians: float) -> Plane:
        return self.with_shape(
            tuple(math.ceil(length / radians - 1e-6) for length in self.extent_radians)
        )

    def coarsen_to_lmax(self, lmax: int) -> Plane:
        min_shape = self.with_pixel_size(math.pi / (1.3 * lmax + 1)).shape
        return self.with_shape(
            tuple(map(min, self.shape, map(scipy.fft.next_fast_len, min_shape), strict=True))
        )

    def compute_parent_indices(self, coarser: Plane) -> np.ndarray:
        rows, columns = (
            (2 * np.arange(count) + 1) * coarse_count // (2 * count)
            for count, coarse_count in zip(self.shape, coarser.shape, strict=True)
        )
        return (rows[:, None] * coarser.shape[1] + columns).ravel()

    def build_nested_cells(self, radians: float) -> Plane:
        step = min(radians, max(self.extent_radians) / 8)
        counts = (
            2 ** max(0, math.ceil(math.log2(length / step) - 1e-6))
            for length in self.extent_radians
        )
        return self.with_shape(tuple(map(min, self.shape, counts, strict=True))).with_center(0, 90)

    def compute_interpolation_weights(
        self, coarser: Plane, pixel_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        nodes, weights = [], []  # for each axis
        for index, count, coarse_count in zip(
            np.divmod(pixel_indices, self.shape[1]), self.shape, coarser.shape, strict=True
        ):
            fraction, lower = np.modf(
                ((index + 0.5) * coarse_count / count - 0.5).clip(0, coarse_count - 1)
            )
            nodes.append(np.array([lower, (lower + 1).clip(max=coarse_count - 1)], np.intp))
            weights.append(np.array([1 - fraction, fraction]))
        indices = nodes[0][:, None] * coarser.shape[1] + nodes[1]
        return indices.reshape(4, -1), (weights[0][:, None] * weights[1]).reshape(4, -1)

    def compute_positions(self) -> np.ndarray:
        return (np.indices(self.shape).reshape(2, -1).T + 0.5) * self.step_arcmin * ARCMIN

    def _compute_basis(self) -> np.ndarray:
        """Compute the unit vectors to the north, to the west and to the center, as rows."""
        lon, lat = np.radians(self.centre_deg)
        center = hp.ang2vec(np.pi / 2 - lat, lon)
        west = np.array([np.sin(lon), -np.cos(lon), 0])
        return np.array([np.cross(west, center), west, center])

    def coordinates_to_vectors(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Convert fractional pixel coordinates to unit vectors of shape ``(3, *rows.shape)``."""
        north, west = (
            (coordinate - (count - 1) / 2) * step * ARCMIN
            for coordinate, count, step in zip(
                (rows, columns), self.shape, self.step_arcmin, strict=True
            )
        )
        local = np.array([north, west, np.ones_like(north)]) / np.sqrt(1 + north**2 + west**2)
        return np.einsum("ai,a...->i...", self._compute_basis(), local)

    def vectors_to_coordinates(self, vectors: np.ndarray) -> np.ndarray:
        """Convert unit vectors to pixel coordinates ``(2, point_count)``; NaN if unprojectable."""
        local = np.einsum("ai,ip->ap", self._compute_basis(), vectors)
        projected = local[:2] / np.where(local[2] > 0, local[2], np.nan)
        return (projected.T / self.step_arcmin / ARCMIN + (np.array(self.shape) - 1) / 2).T

    def contains_coordinates(self, coordinates: np.ndarray, margin_pixels: float = 0) -> np.ndarray:
        """Check which coordinates ``(2, point_count)`` are `margin_pixels` or more inside."""
        center = (np.array(self.shape)[:, None] - 1) / 2
        return (np.abs(coordinates - center) <= center + 0.5 - margin_pixels).all(axis=0)

    def compute_unit_vectors(self, pixel_indices: np.ndarray | None = None) -> np.ndarray:
        pixel_indices = np.arange(self.size) if pixel_indices is None else pixel_indices
        return self.coordinates_to_vectors(*np.divmod(pixel_indices, self.shape[1]))

    def query_disc(self, vector: np.ndarray, radians: float) -> np.ndarray:
        pixels = [np.zeros(0, int)]
        for box in self._get_bounding_boxes(vector, radians):
            rows, columns = (
                np.arange(*np.clip([bounds.min() - 1, bounds.max() + 2], 0, count).astype(int))
                for bounds, count in zip(box, self.shape, strict=True)
            )
            if pixel_count := len(rows) * len(columns):
                for chunk in np.array_split(rows, math.ceil(pixel_count / PIXELS_PER_CHUNK)):
                    indices = (chunk[:, None] * self.shape[1] + columns).ravel()
                    pixels.append(
                        indices[vector @ self.compute_unit_vectors(indices) >= math.cos(radians)]
                    )
        return np.concatenate(pixels)

    def _get_bounding_boxes(self, vector: np.ndarray, radians: float) -> list[np.ndarray]:
        """Return sets of (row, column) coordinates whose disjoint bounding boxes cover a disc."""
        if radians > 1:
            return [np.array([(0, 0), self.shape]).T]
        square = Plane.build_square(3, math.tan(radians) / ARCMIN)
        square = square.with_center(*np.ravel(hp.vec2ang(vector, lonlat=True)))
        corners = self.vectors_to_coordinates(square.compute_unit_vectors())
        corners = corners[:, np.isfinite(corners).all(axis=0)]
        return [corners] if corners.size else []

    def get_neighbors(self, pixel_indices: np.ndarray) -> np.ndarray:
        rows, columns = (
            np.array(np.divmod(pixel_indices, self.shape[1]))[:, None] + _NEIGHBOR_OFFSETS
        )
        is_inside = (
            (rows >= 0) & (rows < self.shape[0]) & (columns >= 0) & (columns < self.shape[1])
        )
        return np.where(is_inside, rows * self.shape[1] + columns, -1)

    def compute_pixel_sides(self, pixel_indices: np.ndarray) -> np.ndarray:
        """Compute each pixel's two side vectors in radians: ``(2, 3, len(pixel_indices))``."""
        rows, columns = np.divmod(pixel_indices, self.shape[1])
        return np.array([
            self.coordinates_to_vectors(rows + row_offset, columns + column_offset)
            - self.coordinates_to_vectors(rows - row_offset, columns - column_offset)
            for row_offset, column_offset in ((0.5, 0), (0, 0.5))
        ])  # fmt: skip

    def _select_control_pixels(self) -> np.ndarray:
        """Select the indices of a 5 x 5 lattice of pixels that includes the corners."""
        rows, columns = (np.linspace(0, count - 1, 5).astype(int) for count in self.shape)
        return (rows[:, None] * self.shape[1] + columns).ravel()

    def compute_max_distortion(self) -> float:
        """Compute the largest factor, at least 1, between a local scale and the center's."""
        sides = (
            self.compute_pixel_sides(self._select_control_pixels()).T / self.step_arcmin / ARCMIN
        )
        if not np.isfinite(sides).all():
            return np.inf
        scale_factors = np.linalg.svdvals(sides).clip(1e-9)
        return float(max(scale_factors.max(), 1 / scale_factors.min()))

    def has_same_pixels(self, other: object) -> bool:
        """Compare pixel centers to 0.001 pixels, so that equivalent WCS headers are equal."""
        if not isinstance(other, Plane) or other.shape != self.shape:
            return False
        vectors, other_vectors = (
            plane.compute_unit_vectors(self._select_control_pixels()) for plane in (self, other)
        )
        return np.allclose(vectors, other_vectors, 0, 1e-3 * self.pixel_sr**0.5, equal_nan=True)

    def compute_fingerprint(self) -> np.ndarray:
        """Concatenate shape, steps and center vector, which identify an image without its WCS."""
        return np.concatenate([self.shape, self.step_arcmin, self._compute_basis()[2]])

    def compute_bounding_cap(self) -> tuple[np.ndarray, float]:
        """Compute the center vector and the radius in radians of a cap that covers all pixels."""
        center = self._compute_basis()[2]
        angle = np.arccos(
            (center @ self.compute_unit_vectors(self._select_control_pixels())).clip(-1, 1)
        ).max()
        return center, 1.1 * angle + self.pixel_sr**0.5 if angle < 1.4 else math.pi

    def compute_pixel_areas(self, pixel_indices: np.ndarray) -> np.ndarray:
        row_side, column_side = self.compute_pixel_sides(pixel_indices)
        return np.linalg.norm(np.cross(row_side, column_side, axis=0), axis=0)

    def interpolate_maps(
        self, values: np.ndarray, vectors: np.ndarray, mirror_padding: int = 0
    ) -> np.ndarray:
        """Interpolate by cubic splines, reflecting the image for `mirror_padding` pixels."""
        coordinates = self.vectors_to_coordinates(vectors)
        is_inside = self.contains_coordinates(coordinates, -mirror_padding)
        result = np.full((*values.shape[:-1], len(is_inside)), np.nan)
        if is_inside.any():
            # The spline prefilter is negligible beyond this margin, so a crop suffices.
            margin = 13 + 2 * mirror_padding
            low = coordinates[:, is_inside].min(axis=1) - margin
            images, origin = self._crop_images(
                self.to_image(values), low, coordinates[:, is_inside].max(axis=1) + margin
            )
            coordinates = coordinates[:, is_inside] - origin[:, None]
            for index in np.ndindex(values.shape[:-1]):
                result[index][is_inside] = scipy.ndimage.map_coordinates(
                    images[index].astype(float), coordinates, mode="reflect"
                )
        return result

    def _crop_images(
        self, images: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `images` between two (row, column) corners, and the crop's first pixel."""
        origin = low.clip(0).astype(int)
        return images[..., origin[0] : int(high[0]), origin[1] : int(high[1])], origin

    def build_point_source_matrix(
        self, pixel_indices: np.ndarray, rng: np.random.Generator
    ) -> scipy.sparse.csc_array:
        """Draw a sub-pixel offset for each source, and apply a 4 x 4 Catmull-Rom kernel."""
        taps = np.arange(-1, 3)
        distance = np.abs(taps - rng.uniform(size=(2, len(pixel_indices), 1)))
        weights = np.where(
            distance < 1,
            1 - distance**2 * (2.5 - 1.5 * distance),
            (1 - distance) * (distance - 2) ** 2 / 2,
        )
        rows, columns = (
            (index[:, None] + taps).clip(0, count - 1)
            for index, count in zip(
                np.divmod(pixel_indices, self.shape[1]), self.shape, strict=True
            )
        )
        indices = rows[:, :, None] * self.shape[1] + columns[:, None]
        density = weights[0][:, :, None] * weights[1][:, None] / self.pixel_sr
        column_starts = 16 * np.arange(len(pixel_indices) + 1)
        return scipy.sparse.csc_array(
            (density.ravel(), indices.ravel(), column_starts), (self.size, len(pixel_indices))
        )

    def inpaint_map(self, values: np.ndarray, valid: np.ndarray) -> np.ndarray:
        if valid.all():
            return values
        return _inpaint_image(
            self.to_image(np.where(valid, values, 0)), self.to_image(valid)
        ).ravel()

    def resample_mask(self, mask: np.ndarray, output_geometry: Plane) -> np.ndarray:
        """Take the value of the nearest pixel."""
        if output_geometry.shape == self.shape:
            return mask.astype(np.float32, copy=False)
        return mask[output_geometry.compute_parent_indices(self)].astype(np.float32)


def _inpaint_image(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Inpaint by multigrid: upsample the half-resolution solution, then average over neighbors.

    `values` must be 0 at invalid pixels.
    """
    if valid.all():
        return values

    def sum_2x2_blocks(image: np.ndarray) -> np.ndarray:
        for axis in (0, 1):
            image = np.add.reduceat(image, np.arange(0, image.shape[axis], 2), axis)
        return image

    counts = sum_2x2_blocks(valid.astype(np.int8))
    coarse = _inpaint_image(sum_2x2_blocks(values) / counts.clip(1), counts > 0)
    estimate = coarse.repeat(2, 0).repeat(2, 1)[: values.shape[0], : values.shape[1]]
    for _ in range(6):
        estimate = scipy.ndimage.uniform_filter(np.where(valid, values, estimate), 3)
    return np.where(valid, values, estimate)
