"""The inputs and labels of the Petroff network, shared by training and prediction.

The CMB in uK is ``baseline_uk + gain_uk * output``, where `output` is the network's first channel.
Tensors are NESTED with channels last. All other maps are RING.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from deepsep.methods.base import Scaling
from deepsep.runtime.errors import InputError
from deepsep.sky.geometry import compute_abs_sin_latitude
from deepsep.sky.maps import LabeledSky, SkyMaps
from deepsep.sky.pixels import FRAME_NAMES, to_nested

_MONOPOLE_MIN_LATITUDE_DEG = 10


class PetroffFeatures(NamedTuple):
    """NESTED `inputs` of shape `(pixel_count, band_count)`, and the CMB for a zero output."""

    inputs: np.ndarray
    baseline_uk: np.ndarray


def _to_tensor(maps: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(to_nested(maps.astype(np.float32)).T)


class PetroffScaling(Scaling):
    """The inputs ``(band - offsets_uk) / x_max_uk`` and the label ``0.5 + 0.5 T / y_max_uk``.

    Attributes
    ----------
    x_max_uk
        The largest absolute value of each band in the training skies.
    y_max_uk
        The largest absolute value of the true CMB in the training skies.
    offsets_uk
        The monopole of each real band minus that of the training skies.
    """

    design: Literal["paper"] = "paper"
    x_max_uk: tuple[Annotated[float, Field(gt=0)], ...]
    y_max_uk: float = Field(gt=0)
    offsets_uk: tuple[float, ...]

    @classmethod
    def from_skies(cls, training_skies: Iterable[LabeledSky]) -> Self:
        """Fit the maxima, with zero offsets."""
        sky_maxima = [
            np.abs([*labeled.sky.uk_cmb, labeled.truth]).max(axis=1) for labeled in training_skies
        ]
        *x_max, y_max = np.max(sky_maxima, axis=0).tolist()
        return cls(x_max_uk=x_max, y_max_uk=y_max, offsets_uk=[0.0] * len(x_max))

    @property
    def channel_count(self) -> int:
        return len(self.x_max_uk)

    @property
    def gain_uk(self) -> float:
        """The CMB temperature per unit of network output."""
        return 2 * self.y_max_uk

    def encode_sky(self, sky: SkyMaps) -> PetroffFeatures:
        """Scale and reorder the bands of a sky in Galactic coordinates."""
        if sky.frame != "G":
            raise InputError(
                f"The Petroff network requires Galactic coordinates, got {FRAME_NAMES[sky.frame]} "
                "maps. Rotate them, or use a signal-preserving model."
            )
        scaled = (sky.uk_cmb.T - self.offsets_uk) / self.x_max_uk
        return PetroffFeatures(_to_tensor(scaled.T), np.full(len(sky.valid), -self.y_max_uk))

    def encode_example(self, labeled: LabeledSky) -> tuple[np.ndarray, np.ndarray]:
        """Return the NESTED inputs, and labels of shape `(pixel_count,)` with NaN where invalid."""
        inputs, baseline_uk = self.encode_sky(labeled.sky)
        labels = (labeled.truth - baseline_uk) / self.gain_uk
        return inputs, _to_tensor(np.where(labeled.sky.valid, labels, np.nan))

    def estimate_monopole(self, cmb_uk: np.ndarray, sky: SkyMaps) -> float:
        """Compute the median of the valid pixels at ``|b| > 10`` degrees, or else of all."""
        min_sine = np.sin(np.radians(_MONOPOLE_MIN_LATITUDE_DEG))
        mask = sky.valid & (compute_abs_sin_latitude(sky.geometry, "G") > min_sine)
        return float(np.median(cmb_uk[mask if mask.any() else sky.valid]))
