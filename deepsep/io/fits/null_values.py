"""The values that a FITS header declares as missing."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from astropy.io import fits

from deepsep.sky.pixels import replace_invalid_with_nan

# These keywords hold a physical value. BLANK and TNULLn hold a stored one, before scaling.
_PHYSICAL_KEYWORDS = (
    *("BAD_DATA", "BADDATA", "BADVAL", "BAD_VAL", "BADVALUE", "BLANKVAL", "UNSEEN", "NODATA"),
    *("NULLVAL", "MISSVAL", "FILLVAL", "FILL_VAL", "FILL_VALUE"),
)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([ED][+-]?\d+)?")
_FLOAT32_TOLERANCE = 2**-23


@dataclass(frozen=True)
class NullValues:
    """Physical values that mark invalid pixels, and the `scale` of the stored values."""

    values: tuple[float, ...]
    scale: float

    @classmethod
    def from_header(
        cls, header: fits.Header, stored_keywords: tuple[str, ...], scale: float, zero: float
    ) -> Self:
        """Collect the declared values, given as numbers or as text.

        `stored_keywords` hold values before the scaling ``physical = zero + scale * stored``.
        Writers disagree on whether the other keywords do, so both interpretations are masked.
        """

        def parse_numbers(keywords: tuple[str, ...]) -> list[float]:
            texts = (str(header.get(keyword)).strip().upper() for keyword in keywords)
            return [float(text.replace("D", "E")) for text in texts if _NUMBER.fullmatch(text)]

        physical = parse_numbers(_PHYSICAL_KEYWORDS)
        scaled = [zero + scale * value for value in (*parse_numbers(stored_keywords), *physical)]
        return cls(tuple({*physical, *scaled}), scale)

    def mask_pixels(self, physical: np.ndarray) -> np.ndarray:
        """Return a float copy with NaN for the declared values, infinities and UNSEEN."""
        result = replace_invalid_with_nan(physical)
        for value in self.values:
            if abs(value) < 1e29:  # larger values are NaN already
                tolerance = _FLOAT32_TOLERANCE * abs(value)
                if self.scale != 1 or physical.dtype.kind in "iu":
                    tolerance = min(tolerance, abs(self.scale) / 4)
                result[np.abs(result - value) <= tolerance] = np.nan
        return result
