"""Bandpasses, and the integration of SEDs over them."""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from deepsep.runtime.frozen_model import FrozenModel
from deepsep.sky import sed


class Bandpass(FrozenModel):
    """A band's transmission of intensity as a function of frequency.

    Attributes
    ----------
    ghz
        Increasing frequencies. A single frequency defines a delta function.
    transmission
        The transmission at each frequency, in any normalization. It is interpolated linearly.
    published_conversion
        The factor in MJy/sr per K_CMB with which a mission converted its maps.
    """

    ghz: tuple[float, ...]
    transmission: tuple[float, ...]
    # Dataset digests hash the dump, so an absent factor must not appear in it.
    published_conversion: float | None = Field(None, gt=0, exclude_if=lambda value: value is None)

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        if not self.ghz or len(self.ghz) != len(self.transmission) or max(self.transmission) <= 0:
            raise ValueError(
                "a bandpass needs one transmission per frequency, at least one of them positive; "
                f"got {len(self.ghz)} frequencies and {len(self.transmission)} transmissions"
            )
        if self.ghz[0] <= 0 or np.any(np.diff(self.ghz) <= 0):
            raise ValueError("bandpass frequencies must be positive and strictly increasing")
        return self

    def sample_transmission(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the frequencies in GHz and the unit-sum weights of a fine midpoint rule."""
        if len(self.ghz) == 1:
            return np.array(self.ghz), np.ones(1)
        edges = np.union1d(self.ghz, np.linspace(self.ghz[0], self.ghz[-1], 400))
        ghz = (edges[1:] + edges[:-1]) / 2
        weights = np.diff(edges) * np.interp(ghz, self.ghz, self.transmission).clip(0)
        return ghz, weights / weights.sum()

    def compute_mjy_sr_per_k_cmb(self) -> float:
        """Compute the band-averaged intensity of 1 K_CMB, in MJy/sr."""
        ghz, weights = self.sample_transmission()
        return float(weights @ (sed.compute_mjy_sr_per_k_rj(ghz) * sed.compute_cmb_sed(ghz)))

    def compute_quadrature(self, node_count: int = 3) -> tuple[np.ndarray, np.ndarray]:
        """Compute the Gaussian quadrature rule whose weight function is the bandpass.

        It integrates a map of SEDs over the band in only `node_count` evaluations.

        Returns
        -------
        ghz, weights : ndarray
            For an SED f in K_RJ, ``weights @ f(ghz)`` is the band's signal in K_CMB.
        """
        ghz, weights = self.sample_transmission()
        powers = np.vander(ghz / (weights @ ghz) - 1, min(node_count, len(ghz)), increasing=True)
        basis = np.linalg.qr(np.sqrt(weights)[:, None] * powers).Q
        nodes, eigenvectors = np.linalg.eigh(basis.T @ (ghz[:, None] * basis))  # Golub-Welsch
        intensities = eigenvectors[0] ** 2 * sed.compute_mjy_sr_per_k_rj(nodes)
        return nodes, intensities / self.compute_mjy_sr_per_k_cmb()

    def compute_line_response(self, ghz: float) -> float:
        """Compute K_CMB per K_RJ km/s of a narrow line at `ghz`; 0 for a delta-function band."""
        if len(self.ghz) == 1:
            return 0.0
        area = np.trapezoid(np.clip(self.transmission, 0, None), self.ghz)
        weight_per_ghz = np.interp(ghz, self.ghz, self.transmission, left=0, right=0) / area
        intensity = sed.compute_mjy_sr_per_k_rj(ghz) * ghz / sed.SPEED_OF_LIGHT_KM_S
        return float(weight_per_ghz * intensity / self.compute_mjy_sr_per_k_cmb())
