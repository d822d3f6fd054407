"""The large-scale structure that the Galactic components of one sky share."""

import healpy as hp
import numpy as np

from deepsep.simulate.fields import draw_gaussian_field, draw_lognormal_factor, to_lognormal
from deepsep.sky.geometry import Geometry


class Galaxy:
    """A random warped disk with clouds, seen from within. Maps have the shape ``(pixel_count,)``.

    Parameters
    ----------
    geometry
        The pixels, in Galactic coordinates.
    structure_rng, gas_rng
        The random streams of the disk and its clouds, and of the dust's optical depth.

    Attributes
    ----------
    sin_latitude
        The sine of the absolute angle from the warped mid-plane.
    inner_weight
        A profile in longitude: 1 toward the Galactic center, and 0 in the outer Galaxy.
    cloud_field
        A Gaussian field of unit variance, with which every component is correlated.
    optical_depth
        The dust's optical depth at 353 GHz.
    """

    def __init__(
        self, geometry: Geometry, structure_rng: np.random.Generator, gas_rng: np.random.Generator
    ) -> None:
        self.geometry = geometry
        self.sin_latitude, self.inner_weight = _draw_warped_disk(geometry, structure_rng)
        slope, knee = structure_rng.uniform(2.4, 2.8), structure_rng.uniform(4, 8)
        self.cloud_field = draw_gaussian_field(geometry, structure_rng, slope=slope, knee=knee)
        self.optical_depth = self._draw_optical_depth(gas_rng)

    def compute_disk_profile(self, scale_deg: float) -> np.ndarray:
        """Compute an exponential profile in latitude, with a peak of 1 and this scale height.

        A disk that the pixels do not resolve is broadened, at constant integrated flux.
        """
        scale_rad = np.radians(scale_deg)
        broadened_rad = float(np.hypot(scale_rad, 0.35 * self.geometry.pixel_sr**0.5))
        return float(scale_rad) / broadened_rad * np.exp(-self.sin_latitude / broadened_rad)

    def compute_path_length(self) -> np.ndarray:
        """Compute the path through the local gas layer: a softened cosecant, 1 at the poles."""
        return 1 / np.hypot(self.sin_latitude, 0.08)

    def draw_correlated_field(
        self, rng: np.random.Generator, *, correlation: float, slope: float, knee: float
    ) -> np.ndarray:
        """Draw a Gaussian field of unit variance that has this `correlation` with the clouds.

        `slope` and `knee` describe the independent part, as in `draw_gaussian_field`.
        """
        independent_field = draw_gaussian_field(self.geometry, rng, slope=slope, knee=knee)
        return correlation * self.cloud_field + (1 - correlation**2) ** 0.5 * independent_field

    def draw_parameter_map(self, rng: np.random.Generator, mean: float, sigma: float) -> np.ndarray:
        """Draw a map of a spectral parameter, weakly correlated with the clouds.

        Its standard deviation is 0.4 to 1.5 times `sigma`, and it is clipped at three times that.
        """
        field = self.draw_correlated_field(
            rng, correlation=rng.uniform(-0.4, 0.4), slope=rng.uniform(2.4, 3.4), knee=4
        )
        return mean + sigma * rng.uniform(0.4, 1.5) * field.clip(-3, 3)

    def _draw_optical_depth(self, rng: np.random.Generator) -> np.ndarray:
        local = 2.0e-6 * self.compute_path_length() ** 1.35 * (1 - 0.55 * self.sin_latitude**2)
        local = local * to_lognormal(self.cloud_field, rng.uniform(0.6, 1.0))
        scale_deg = 0.9 * draw_lognormal_factor(rng, 0.2)
        distant = 1.2e-3 * (0.1 + self.inner_weight) * self.compute_disk_profile(scale_deg)
        local = draw_lognormal_factor(rng, 0.25) * local
        distant = draw_lognormal_factor(rng, 0.25) * distant
        return local + distant * to_lognormal(self.cloud_field, 0.4)


def _draw_warped_disk(
    geometry: Geometry, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the maps `sin_latitude` and `inner_weight` of a `Galaxy`."""
    angles_deg = hp.vec2ang(geometry.compute_unit_vectors().T, lonlat=True)
    longitude_deg, latitude_deg = np.array(angles_deg, np.float32)
    longitude_deg = (longitude_deg + rng.normal(0, 5) + 180) % 360 - 180
    half_width_deg = 55 * draw_lognormal_factor(rng, 0.15)
    inner_weight = np.exp(-(np.abs(longitude_deg / half_width_deg) ** 2.5))
    warp_deg = (0.2 + 1 - inner_weight) * draw_gaussian_field(geometry, rng, slope=4, knee=6)
    return np.abs(np.sin(np.radians(latitude_deg - warp_deg))), inner_weight
