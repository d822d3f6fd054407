"""Circular beams: Gaussian, Gaussian with a fitted correction, or tabulated."""

import math
from typing import Self

import numpy as np
from numpy.polynomial.chebyshev import chebval
from pydantic import Field, model_validator

from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel

ARCMIN = math.pi / 10800  # in radians

# Reducing a FWHM by more than this factor would amplify the noise by more than about 2.
MAX_SHARPENING = 1.1


class BeamShape(FrozenModel):
    """The logarithm of a measured beam over its nominal Gaussian, as a Chebyshev series.

    ``ln(B_l / G_l) = sum_k coefficients[k] T_k(2 min(l, lmax) / lmax - 1)``, so beyond `lmax` the
    beam falls as the Gaussian does.
    """

    lmax: int = Field(ge=2, le=30000)
    coefficients: tuple[float, ...] = Field(min_length=1, max_length=32)

    def compute_log_ratio(self, ell: np.ndarray | float) -> np.ndarray:
        """Compute ``ln(B_l / G_l)`` at the multipoles `ell`."""
        return np.asarray(chebval(2 * np.minimum(ell / self.lmax, 1) - 1, self.coefficients))


class Beam(FrozenModel):
    """A Gaussian of `fwhm_arcmin`; that Gaussian corrected by `shape`; or the window `table`.

    A table starts at l = 0, and `fwhm_arcmin` is then derived from it.
    """

    fwhm_arcmin: float = Field(ge=0)
    table: tuple[float, ...] | None = Field(None, repr=False)
    # Dataset digests hash the dump, so an absent shape must not appear in it.
    shape: BeamShape | None = Field(None, repr=False, exclude_if=lambda shape: shape is None)

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.shape is None:
            return self
        if self.table is not None or not self.fwhm_arcmin:
            raise ValueError("a beam shape corrects a Gaussian: give fwhm_arcmin > 0 and no table")
        log_ratio = self.shape.compute_log_ratio(np.linspace(0, self._half_power_ell, 50))
        if (max_log_ratio := np.abs(log_ratio).max()) > 0.3:
            raise ValueError(
                f"the beam shape departs from the Gaussian of {self.fwhm_arcmin:g} arcmin by "
                f"{max_log_ratio:.3g} in ln B_l where B_l > 0.5; expected at most 0.3. Refit it"
            )
        return self

    @classmethod
    def from_window(cls, window: np.ndarray) -> Self:
        """Build a tabulated beam, with the FWHM of a Gaussian that falls to 0.5 at the same l."""
        if not (len(window) > 2 and np.all(np.abs(window) < 2) and abs(window[1] - 1) < 0.1):
            raise InputError(
                "A beam table holds B_l from l = 0 on, and starts near 1. Expected at least 3 "
                "values, all below 2 in magnitude, and B_1 within 0.1 of 1."
            )
        ell = int(np.argmax(window < 0.5)) or len(window) - 1
        variance = -2 * np.log(np.clip(window[ell], 1e-6, 1)) / (ell * (ell + 1))
        return cls(
            fwhm_arcmin=math.sqrt(8 * math.log(2) * variance) / ARCMIN, table=window.tolist()
        )

    @property
    def _half_power_ell(self) -> float:
        """The multipole at which the Gaussian of `fwhm_arcmin` is 0.5."""
        return math.hypot(4 * math.log(2) / (self.fwhm_arcmin * ARCMIN), 0.5) - 0.5

    @property
    def effective_fwhm_arcmin(self) -> float:
        """The FWHM that is written to the header of a map with this beam.

        With a `shape` it is that of the Gaussian that equals the beam where the nominal Gaussian
        is 0.5. It differs from the nominal width, which therefore still denotes a Gaussian.
        """
        if self.shape is None:
            return self.fwhm_arcmin
        log_ratio = self.shape.compute_log_ratio(self._half_power_ell)
        return self.fwhm_arcmin * math.sqrt(1 - log_ratio / math.log(2))

    def compute_window(self, lmax: int) -> np.ndarray:
        """Compute B_l for l = 0 to `lmax`.

        The Gaussian is ``exp(-l (l + 1) FWHM^2 / (16 ln 2))``. A table or a shape that ends before
        `lmax` is extrapolated in proportion to it.
        """
        ell = np.arange(lmax + 1)
        exponent = -ell * (ell + 1) * (self.fwhm_arcmin * ARCMIN) ** 2 / (16 * math.log(2))
        if self.shape is not None:
            exponent += self.shape.compute_log_ratio(ell)
        if self.table is None:
            return np.exp(exponent)
        tabulated = np.array(self.table[: lmax + 1])
        tail = tabulated[-1] * np.exp(exponent[len(tabulated) :] - exponent[len(tabulated) - 1])
        return np.concatenate([tabulated, tail])

    def can_convert_to(self, output_beam: Beam) -> bool:
        """Check whether this beam's FWHM is at most `MAX_SHARPENING` times `output_beam`'s."""
        return self.fwhm_arcmin <= MAX_SHARPENING * output_beam.fwhm_arcmin


def resolve_beam(fwhm_arcmin: float, *candidates: Beam | None) -> Beam:
    """Find the beam that a stated FWHM denotes.

    Parameters
    ----------
    fwhm_arcmin
        The width in a header or a flag.
    candidates
        Beams that the map may have, in order of precedence. None is skipped.

    Returns
    -------
    Beam
        The first candidate with that `effective_fwhm_arcmin`, or else a Gaussian. A shaped beam
        must agree to single precision, so that no rounded width selects it; others to 1e-4.
    """
    for beam in filter(None, candidates):
        tolerance = 1e-4 if beam.shape is None else 2e-7
        if math.isclose(fwhm_arcmin, beam.effective_fwhm_arcmin, rel_tol=tolerance):
            return beam
    return Beam(fwhm_arcmin=fwhm_arcmin)
