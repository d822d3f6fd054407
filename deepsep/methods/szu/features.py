"""The inputs and labels of SZU, shared by training and prediction. y is ``gain * output``."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from deepsep.methods.base import Scaling
from deepsep.preprocess.dipole import compute_solar_dipole
from deepsep.sky.geometry import require_plane
from deepsep.sky.maps import SCALED_Y_UNIT, LabeledSky, SkyMaps
from deepsep.sky.plane import Plane


class SzuScaling(Scaling):
    """The inputs ``(band + solar dipole - mean_uk) / scale_uk``, at the bands' native beams."""

    design: Literal["szu"] = "szu"
    mean_uk: tuple[float, ...]
    scale_uk: tuple[Annotated[float, Field(gt=0)], ...]
    gain: float = SCALED_Y_UNIT

    @classmethod
    def from_backgrounds(cls, backgrounds: Iterable[SkyMaps]) -> Self:
        """Fit each band's mean and standard deviation to the valid pixels of training patches."""
        patches = (add_solar_dipole(sky)[:, sky.valid].astype(float) for sky in backgrounds)
        moments = [(maps.mean(axis=1), maps.var(axis=1)) for maps in patches]
        means, variances = np.swapaxes(moments, 0, 1)
        scale = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
        return cls(mean_uk=means.mean(axis=0).tolist(), scale_uk=scale.tolist())

    @property
    def channel_count(self) -> int:
        return len(self.mean_uk)

    def standardize_tile(self, maps_uk: np.ndarray, tile: Plane) -> np.ndarray:
        """Convert the result of `add_solar_dipole` to inputs of shape `(band, row, column)`."""
        standardized = ((maps_uk.T - self.mean_uk) / self.scale_uk).T
        return np.ascontiguousarray(tile.to_image(standardized), np.float32)

    def encode_example(self, labeled: LabeledSky) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs, and labels of shape `(row, column)` with NaN where invalid."""
        sky, tile = labeled.sky, require_plane(labeled.sky.geometry)
        labels = np.where(sky.valid, subtract_median(labeled.truth) / self.gain, np.nan)
        return self.standardize_tile(add_solar_dipole(sky), tile), tile.to_image(labels)


def subtract_median(tile_values: np.ndarray) -> np.ndarray:
    """Set the zero level of a tile to its median, as the training loss does."""
    return tile_values - np.median(tile_values)


def add_solar_dipole(sky: SkyMaps) -> np.ndarray:
    """Return the bands in uK_CMB with the solar dipole, which the authors' input maps contain."""
    return sky.uk_cmb + compute_solar_dipole(sky.geometry, sky.frame).astype(sky.uk_cmb.dtype)
