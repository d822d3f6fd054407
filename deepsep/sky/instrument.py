"""Descriptions of instruments and their bands, and of the output grids of a separation."""

import re
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from deepsep.options.value_types import Nside
from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel
from deepsep.sky.bandpass import Bandpass
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import Geometry, require_plane
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere

MAX_BANDS = 64

_RESERVED_BAND_NAMES = {"cmb", "split", "unit"}  # the other columns of a manifest


class BandParameters(FrozenModel):
    """The fields of a band that have the same form in an instrument file and in `Band`.

    Attributes
    ----------
    name
        The band's name in ``BAND=FILE`` arguments and FITS headers.
    ghz
        The nominal frequency, at which intensities are quoted.
    noise_uk_arcmin
        The white noise level in uK_CMB arcmin. Exactly one of it and `variance_map` is set.
    variance_map, variance_unit, variance_column
        The path of a Galactic HEALPix map of the noise variance per pixel, its unit if the file
        states none, and its FITS column.
    native_fwhm_arcmin
        For maps that were smoothed, the FWHM of the beam before smoothing.
    gain_error, beam_error, frequency_error
        Relative standard deviations of the calibration, the beam width and the frequency.
    zero_error_uk
        The standard deviation of the zero level, in uK_CMB.
    """

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,31}$")
    ghz: float = Field(ge=0.3, le=3000)
    noise_uk_arcmin: float | None = Field(None, ge=0)
    variance_map: str | None = None
    variance_unit: str | None = None
    # Dataset digests hash the dump, so an absent column must not appear in it.
    variance_column: str | None = Field(None, exclude_if=lambda name: name is None)
    native_fwhm_arcmin: float | None = Field(None, gt=0)
    gain_error: float = Field(0.001, ge=0, le=0.2)
    beam_error: float = Field(0.002, ge=0, le=0.2)
    frequency_error: float = Field(0.003, ge=0, le=0.2)
    zero_error_uk: float = Field(0.0, ge=0)

    @model_validator(mode="after")
    def _check_noise_model(self) -> Self:
        if (self.noise_uk_arcmin is None) == (self.variance_map is None):
            raise ValueError(f"band {self.name} needs either noise_uk_arcmin or variance_map")
        return self


class Band(BandParameters):
    """One frequency channel: its `BandParameters`, the beam of its maps, and its bandpass."""

    beam: Beam
    bandpass: Bandpass

    @property
    def mjy_sr_per_k_cmb(self) -> float | None:
        """The published factor with which the band's maps were converted to MJy/sr, if any."""
        return self.bandpass.published_conversion

    @property
    def native_beam(self) -> Beam:
        """The beam before any smoothing, at which the noise is white."""
        fwhm_arcmin = self.native_fwhm_arcmin
        return self.beam if fwhm_arcmin is None else Beam(fwhm_arcmin=fwhm_arcmin)


def build_monochromatic_band(ghz: float, name: str = "y") -> Band:
    """Build a noiseless, beamless band at one frequency, for converting a simulated map's unit."""
    bandpass = Bandpass(ghz=(ghz,), transmission=(1,))
    return Band(name=name, ghz=ghz, noise_uk_arcmin=0, beam=Beam(fwhm_arcmin=0), bandpass=bandpass)


def _check_declination_range(limits: tuple[float, float]) -> tuple[float, float]:
    if not -90 <= limits[0] < limits[1] <= 90:
        raise ValueError(
            f"expected [lowest, highest] in degrees between -90 and 90, got {list(limits)}"
        )
    return limits


class Instrument(FrozenModel):
    """An immutable description of an instrument: its bands, resolution and sky coverage.

    `load_instrument` reads one from a preset or a TOML file. Each ``instrument`` keyword also
    accepts an instance.

    Attributes
    ----------
    name : str
        The name that is written to the FITS keyword ``INSTRUME``.
    bands : tuple of Band
        Between 2 and 64 frequency channels. Each has a ``name``, a nominal frequency ``ghz``, a
        ``beam``, a ``bandpass``, a noise level or variance map, and calibration uncertainties.
    nside : int or None
        The HEALPix resolution of the instrument's maps. If None, the simulator uses the run's.
    declination_deg : tuple of float or None
        The lowest and highest declination observed. None is the full sky.

    Examples
    --------
    >>> planck = deepsep.load_instrument("planck")
    >>> planck.select_bands(["143", "100", "217"]).band_names
    ('100', '143', '217')
    """

    name: str
    bands: tuple[Band, ...] = Field(min_length=2, max_length=MAX_BANDS)
    nside: Nside | None = None
    declination_deg: (
        Annotated[tuple[float, float], AfterValidator(_check_declination_range)] | None
    ) = None

    @model_validator(mode="after")
    def _check_band_names(self) -> Self:
        if len({name.lower() for name in self.band_names} - _RESERVED_BAND_NAMES) < len(self.bands):
            raise ValueError(
                f"band names must differ, and must not be cmb, split or unit; got {self.band_names}"
            )
        return self

    @property
    def band_names(self) -> tuple[str, ...]:
        """The name of each band."""
        return tuple(band.name for band in self.bands)

    @property
    def gain_errors(self) -> np.ndarray:
        """The relative calibration uncertainty of each band, of shape ``(band_count,)``."""
        return np.array([band.gain_error for band in self.bands])

    @property
    def median_fwhm_arcmin(self) -> float:
        """The upper median of the beam widths: the smallest FWHM that most bands resolve."""
        return sorted(band.beam.fwhm_arcmin for band in self.bands)[len(self.bands) // 2]

    def find_band(self, name: str) -> Band | None:
        """Find a band by name, ignoring case, leading zeros and the prefix of names like "f090"."""
        key = name.strip().lower()
        for prefix in (r"^0*", r"^(f(?=\d))?0*"):  # a match that includes the "f" takes precedence
            for band in self.bands:
                if re.sub(prefix, "", band.name.lower()) == re.sub(prefix, "", key):
                    return band
        return None

    def get_band(self, name: str) -> Band:
        """Get a band as `find_band` does, and raise `InputError` if there is none."""
        if band := self.find_band(name):
            return band
        raise InputError(
            f"There is no band {name!r}: the bands in use from {self.name} are "
            f"{', '.join(self.band_names)}. Correct the name, or omit that band."
        )

    def select_bands(self, names: Sequence[str]) -> Instrument:
        """Return a copy with only the named bands (at least two), in the instrument's order."""
        selected = {self.get_band(name).name for name in names}
        if len(selected) < 2:
            raise InputError(f"Separation needs at least two bands, got {', '.join(selected)}.")
        return self.model_copy(
            update={"bands": tuple(band for band in self.bands if band.name in selected)}
        )


class _BaseGrid(FrozenModel):
    """The Gaussian output beam, which both kinds of grid have."""

    fwhm_arcmin: float = Field(ge=0)

    @property
    def beam(self) -> Beam:
        """The Gaussian beam of `fwhm_arcmin`."""
        return Beam(fwhm_arcmin=self.fwhm_arcmin)

    def get_working_beam(self, input_beam: Beam) -> Beam:
        """Get a band's beam on this grid: the grid's, or `input_beam` if that is too wide."""
        return self.beam if input_beam.can_convert_to(self.beam) else input_beam

    def get_working_beams(self, instrument: Instrument) -> tuple[Beam, ...]:
        """Get the working beam of each band of `instrument`."""
        return tuple(self.get_working_beam(band.beam) for band in instrument.bands)


class Grid(_BaseGrid):
    """The HEALPix resolution and the Gaussian beam of a full-sky map."""

    nside: Nside

    @property
    def geometry(self) -> Sphere:
        """The HEALPix geometry of `nside`."""
        return Sphere(self.nside)


class FlatGrid(_BaseGrid):
    """The pixels and the Gaussian beam of a flat-sky map."""

    geometry: Plane


AnyGrid = Grid | FlatGrid


def build_grid(geometry: Geometry, fwhm_arcmin: float) -> AnyGrid:
    """Pair `geometry` with a Gaussian beam, as a `Grid` for a sphere or else a `FlatGrid`."""
    if isinstance(geometry, Sphere):
        return Grid(nside=geometry.nside, fwhm_arcmin=fwhm_arcmin)
    return FlatGrid(geometry=require_plane(geometry), fwhm_arcmin=fwhm_arcmin)
