"""The map containers: an unread input, preprocessed bands, and the result of a separation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from deepsep.options.value_types import TargetComponent as TargetComponent
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import Geometry, compute_abs_sin_latitude, regrade_map
from deepsep.sky.instrument import AnyGrid, build_grid

TARGET_UNITS = {"cmb": "uK_CMB", "y": "Compton-y"}

SCALED_Y_UNIT = 2.895e-7  # the Compton y of one unit of the scaled y of Pratt et al. (2025)


@dataclass(frozen=True)
class RawMap:
    """An input map: its header metadata (None where not stated) and a lazy reader.

    Attributes
    ----------
    source
        The file name, or a description of the array, for messages and headers.
    read
        Returns a new float array of shape ``(geometry.size,)`` in `unit`, with NaN for invalid
        pixels. These include the pixels inferred from fill values, such as a region of zeros.
    read_stored
        Like `read`, without that inference. None if `read` infers nothing.
    beam
        The source's full beam shape, which applies while `fwhm_arcmin` is its width.
    beam_keyword
        The header keyword that gave `fwhm_arcmin`.
    column
        The upper-case name of the FITS column or extension that is read.
    bytes_per_pixel
        An upper bound on the item size of the array that `read` returns.
    """

    source: str
    geometry: Geometry
    read: Callable[[], np.ndarray]
    unit: str | None = None
    fwhm_arcmin: float | None = None
    frame: str | None = None
    band: str | None = None
    beam: Beam | None = None
    beam_keyword: str | None = None
    column: str | None = None
    bytes_per_pixel: int = 8
    read_stored: Callable[[], np.ndarray] | None = None

    def keep_fill_values(self) -> RawMap:
        """Return the map whose `read` keeps zeros and sentinels: for masks, weights and errors."""
        return replace(self, read=self.read_stored or self.read, read_stored=None)

    def transform_values(self, transform: Callable[[np.ndarray], np.ndarray]) -> RawMap:
        """Return the map whose readers apply `transform`, which may modify its argument."""
        read_stored = self.read_stored
        return replace(
            self,
            read=lambda: transform(self.read()),
            read_stored=None if read_stored is None else lambda: transform(read_stored()),
        )


@dataclass(frozen=True)
class SkyMaps:
    """The maps of several frequency bands, in uK_CMB on one grid: the input of every method.

    `simulate_sky` returns one as its ``sky`` attribute. `separate_cmb` and `separate_y` accept one
    instead of files or arrays, and `validate` passes one to a custom method.

    Attributes
    ----------
    uk_cmb : ndarray
        The maps in uK_CMB, of shape ``(band_count, pixel_count)``. HEALPix pixels are in RING
        order, and an image is flattened row by row. Invalid pixels are inpainted, not NaN.
    bands : tuple of str
        The band name of each row of `uk_cmb`.
    beams : tuple of Beam
        The beam of each row. It is the grid's beam, except that a band whose FWHM exceeds the
        grid's by more than 10 % keeps its input beam.
    grid : Grid or FlatGrid
        The pixelization ``grid.geometry`` and the Gaussian beam width ``grid.fwhm_arcmin``.
    valid : ndarray of bool
        Shape ``(pixel_count,)``. True where all bands are observed and not masked.
    frame : {"G", "C", "E"}
        The coordinate frame: Galactic, equatorial or ecliptic.
    """

    uk_cmb: np.ndarray
    bands: tuple[str, ...]
    beams: tuple[Beam, ...]
    grid: AnyGrid
    valid: np.ndarray
    frame: str = "G"

    @property
    def geometry(self) -> Geometry:
        """The pixelization: a HEALPix sphere or a flat image."""
        return self.grid.geometry

    @property
    def has_grid_beam(self) -> np.ndarray:
        """Whether each band has the grid's beam, of shape ``(band_count,)``."""
        return np.array([beam == self.grid.beam for beam in self.beams])

    def build_high_latitude_mask(self) -> np.ndarray:
        """Select the valid pixels whose Galactic ``|b|`` is at least their median."""
        sin_latitude = compute_abs_sin_latitude(self.geometry, self.frame)
        return self.valid & (sin_latitude >= np.median(sin_latitude[self.valid]))

    def smooth_to_fwhm(self, fwhm_arcmin: float) -> SkyMaps:
        """Convert the bands to a Gaussian beam on the same pixels; wider beams are kept."""
        grid = build_grid(self.geometry, fwhm_arcmin)
        beams = tuple(map(grid.get_working_beam, self.beams))
        if beams == self.beams:
            return replace(self, grid=grid)
        maps = [
            regrade_map(values, input_beam, self.geometry, output_beam=beam, force_band_limit=True)
            for values, input_beam, beam in zip(self.uk_cmb, self.beams, beams, strict=True)
        ]
        return replace(self, uk_cmb=np.array(maps, self.uk_cmb.dtype), beams=beams, grid=grid)


@dataclass(frozen=True)
class LabeledSky:
    """Simulated band maps, and the true map of the target component.

    Attributes
    ----------
    sky : SkyMaps
        The observed bands.
    truth : ndarray
        The CMB in uK_CMB, or Compton y, on ``sky.grid``. Shape ``(pixel_count,)``.
    """

    sky: SkyMaps
    truth: np.ndarray


@dataclass(frozen=True)
class Separation:
    """The result of `separate_cmb` or `separate_y`: a component map and its uncertainty.

    The properties `cmb`, `y` and `sigma` are RING maps of shape ``(pixel_count,)``, or images of
    shape ``(row_count, column_count)``. The attributes `values`, `sigma_noise` and `sigma_model`
    always have shape ``(pixel_count,)``. All are in uK_CMB for the CMB and dimensionless for
    Compton y, with NaN at invalid pixels.

    Attributes
    ----------
    values : ndarray
        The estimate of the target component.
    grid : Grid or FlatGrid
        The pixelization ``grid.geometry`` and the Gaussian beam width ``grid.fwhm_arcmin``.
    frame : {"G", "C", "E"}
        The coordinate frame: Galactic, equatorial or ecliptic.
    method : str
        The name that is written to the FITS keyword ``METHOD``.
    sigma_noise : ndarray or None
        The standard deviation that the network predicts for noise and foreground residuals
        (aleatoric uncertainty). None for the ILCs and SZU.
    sigma_model : ndarray or None
        The standard deviation over Monte Carlo dropout samples (epistemic uncertainty). None for
        a method without dropout.
    weights : mapping of str to float
        The pixel ILC's weight for each band name. Empty for other methods.
    signal : {"cmb", "y"}
        The component that `values` estimates.
    input_statistics : ndarray or None
        The robust standard deviations of a network's inputs, of shape
        ``(tile_count, channel_count)``, from which the out-of-distribution score is computed.
    """

    values: np.ndarray
    grid: AnyGrid
    frame: str
    method: str
    sigma_noise: np.ndarray | None = None
    sigma_model: np.ndarray | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    signal: TargetComponent = "cmb"
    input_statistics: np.ndarray | None = None

    def _get_map(self, target: TargetComponent) -> np.ndarray:
        if target != self.signal:
            raise AttributeError(
                f"This is a map of {self.signal}, not of {target}. Use .{self.signal} instead."
            )
        return self.values.reshape(self.grid.geometry.shape)

    @property
    def cmb(self) -> np.ndarray:
        """The CMB map in uK_CMB. It raises `AttributeError` if the target is y."""
        return self._get_map("cmb")

    @property
    def y(self) -> np.ndarray:
        """The Compton-y map. It raises `AttributeError` if the target is the CMB."""
        return self._get_map("y")

    @property
    def sigma(self) -> np.ndarray | None:
        """The total uncertainty ``sqrt(sigma_noise**2 + sigma_model**2)``, or None without one."""
        if self.sigma_noise is None:
            return None
        sigma_model = 0 if self.sigma_model is None else self.sigma_model
        return np.hypot(self.sigma_noise, sigma_model).reshape(self.grid.geometry.shape)
