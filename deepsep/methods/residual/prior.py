"""The fixed needlet ILC weights of the residual method, fitted to the training skies."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field

from deepsep.ilc import needlets
from deepsep.ilc.cells import compute_cell_moments
from deepsep.ilc.needlets import Needlet
from deepsep.ilc.solver import compute_ilc_weights
from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel
from deepsep.sky.beams import Beam
from deepsep.sky.instrument import AnyGrid, Instrument
from deepsep.sky.maps import LabeledSky, SkyMaps

# The boundaries between needlets, in units of the multipole at which the output beam falls to 0.1.
_RELATIVE_EDGES = (0.05, 0.13, 0.27, 0.48, 0.75, 1.1)

_LOW_FOREGROUND_FRACTION = 0.7
_MIN_REGION_SIZE_RAD = 0.15
_REWEIGHTING_ITERATION_COUNT = 30


class NeedletPrior(FrozenModel):
    """The statistics of one needlet in the training skies.

    Attributes
    ----------
    bands
        The indices of the bands whose beams resolve the needlet.
    covariance
        The fiducial covariance of foregrounds plus noise between those bands, in uK_CMB squared,
        on low-foreground sky.
    signal_variance
        The variance of the target's needlet coefficients.
    errors
        The fractional calibration error of each band, from its gain and its beam.
    """

    bands: tuple[int, ...]
    covariance: tuple[tuple[float, ...], ...] = Field(alias="usual")
    signal_variance: float
    errors: tuple[float, ...]


class WhiteningBasis(NamedTuple):
    """A linear map from a needlet's bands to maps whose fiducial covariance is the identity.

    Row 0 of `matrix`, of shape `(map, band)`, gives the ILC estimate divided by its fiducial
    `residual_rms`. The other rows give signal-free maps.
    """

    matrix: np.ndarray
    residual_rms: float


class NeedletFilters(NamedTuple):
    """A needlet, its bands, and the `windows` `(band, ell)` that give their coefficients."""

    needlet: Needlet
    band_indices: np.ndarray
    windows: np.ndarray


class IlcPrior(FrozenModel):
    """Fixed ILC weights with unit response to the target.

    Attributes
    ----------
    response
        The target's SED: uK_CMB per unit of the target, in each band.
    broadband_weights
        The pixel-space ILC weights for the sum of the needlets' covariances. Bands that lack the
        output beam have weight 0.
    edges
        The multipoles that separate the needlets.
    needlets
        The statistics from which each needlet's weights follow.
    """

    response: tuple[float, ...]
    broadband_weights: tuple[float, ...] = Field(alias="broad")
    edges: tuple[int, ...]
    needlets: tuple[NeedletPrior, ...]

    @classmethod
    def from_skies(
        cls, training_skies: Iterable[LabeledSky], instrument: Instrument, response: np.ndarray
    ) -> Self:
        """Fit the covariances to training skies that are smoothed to the output beam."""
        statistics_by_sky = []
        for labeled in training_skies:
            sky = labeled.sky
            lmax, edges = needlets.compute_sky_lmax(sky), _compute_edges(sky.grid)
            needlet_list, beam_filters = _build_needlets(edges, sky.beams, sky.grid.beam, lmax)
            filters = [
                NeedletFilters(needlet, *needlets.compute_band_filters(needlet, beam_filters))
                for needlet in needlet_list
            ]
            statistics_by_sky.append(_measure_contaminants(labeled, response, filters))
        if not statistics_by_sky:
            raise InputError("No training sky has enough valid pixels. Use a smaller mask.")
        beam_windows = np.array(
            [band.native_beam.compute_window(lmax).clip(1e-6) for band in instrument.bands]
        )
        fwhm_errors = np.array([band.beam_error for band in instrument.bands])
        errors = np.hypot(instrument.gain_errors, 2 * fwhm_errors * np.log(beam_windows.T))
        priors = []
        for (needlet, bands, _), statistics in zip(
            filters, zip(*statistics_by_sky, strict=True), strict=True
        ):
            covariances, signal_variances = zip(*statistics, strict=True)
            covariance = _average_covariances(np.concatenate(covariances), response[bands])
            priors.append(
                NeedletPrior(
                    bands=bands.tolist(),
                    covariance=covariance.tolist(),
                    signal_variance=np.median(signal_variances),
                    errors=errors[needlet.peak_multipole, bands].tolist(),
                )
            )
        total_covariance = np.zeros((len(response), len(response)))
        for prior in priors:
            total_covariance[np.ix_(prior.bands, prior.bands)] += prior.covariance
        pixel_weights, usable = np.zeros(len(response)), sky.has_grid_beam
        pixel_weights[usable] = compute_ilc_weights(
            total_covariance[np.ix_(usable, usable)], response[usable]
        )
        return cls(
            response=response.tolist(),
            broadband_weights=pixel_weights.tolist(),
            edges=edges,
            needlets=priors,
        )

    @property
    def bases(self) -> list[WhiteningBasis]:
        """The whitening basis of each needlet."""
        return [_build_basis(needlet, self.response) for needlet in self.needlets]

    @property
    def residual_rms(self) -> float:
        """The fiducial rms error of the fixed estimate, in the target's unit."""
        return float(np.linalg.norm([basis.residual_rms for basis in self.bases]))

    @property
    def gain(self) -> float:
        """The correction per unit of network output, which is the residual over its rms."""
        return -self.residual_rms

    def build_filters(self, sky: SkyMaps, lmax: int) -> list[NeedletFilters]:
        """Build each needlet's filters from the beams of `sky` to its output beam."""
        needlet_list, beam_filters = _build_needlets(self.edges, sky.beams, sky.grid.beam, lmax)
        band_indices = [np.array(prior.bands) for prior in self.needlets]
        return [
            NeedletFilters(
                needlet, bands, beam_filters[bands, : needlet.lmax + 1] * needlet.analysis
            )
            for needlet, bands in zip(needlet_list, band_indices, strict=True)
        ]

    def apply_weights(self, sky: SkyMaps, band_modes: np.ndarray) -> np.ndarray:
        """Estimate the target on the pixels of `sky`, given `analyze_bands(sky)`.

        The pixel-space weights are applied directly. Only their difference from the needlet
        weights, which contains no signal, goes through the harmonic transform.
        """
        geometry, lmax = sky.geometry, needlets.compute_sky_lmax(sky)
        weight_differences = -np.outer(self.broadband_weights, np.ones(lmax + 1))
        for (needlet, bands, windows), (matrix, residual_rms) in zip(
            self.build_filters(sky, lmax), self.bases, strict=True
        ):
            weights = residual_rms * matrix[0, :, None]
            weight_differences[bands, : needlet.lmax + 1] += weights * windows
        difference_modes = sum(
            map(geometry.filter_modes, band_modes, weight_differences, strict=True)
        )
        pixel_estimate = np.einsum("b,bp->p", self.broadband_weights, sky.uk_cmb)
        return pixel_estimate + geometry.synthesize_maps(np.asarray(difference_modes))


def analyze_bands(sky: SkyMaps) -> np.ndarray:
    """Compute the harmonic modes of each band, after subtracting its high-latitude mean."""
    lmax, mask = needlets.compute_sky_lmax(sky), sky.build_high_latitude_mask()
    centered_maps = (band - band.mean(dtype=float, where=mask) for band in sky.uk_cmb)
    return np.array([sky.geometry.analyze_maps(band, lmax, exact=False) for band in centered_maps])


@functools.lru_cache(64)
def _build_basis(needlet: NeedletPrior, band_response: tuple[float, ...]) -> WhiteningBasis:
    covariance, response = np.array(needlet.covariance), np.take(band_response, needlet.bands)
    weights, band_rms = compute_ilc_weights(covariance, response), np.sqrt(np.diag(covariance))
    # Each band minus the estimate. The weights null these maps, so the first eigenvalue is zero.
    projection = (np.eye(len(band_rms)) - np.outer(response, weights)) / band_rms[:, None]
    variances, eigenvectors = np.linalg.eigh(projection @ covariance @ projection.T)
    # LAPACK's sign of an eigenvector is arbitrary, so make its largest entry positive.
    largest_rows = np.abs(eigenvectors).argmax(axis=0)
    eigenvectors *= np.sign(eigenvectors[largest_rows, np.arange(len(band_rms))])
    whitening = (eigenvectors[:, 1:] / np.sqrt(variances[1:].clip(1e-14))).T @ projection
    residual_rms = float(np.sqrt(weights @ covariance @ weights))
    return WhiteningBasis(np.vstack([weights / residual_rms, whitening]), residual_rms)


@functools.lru_cache(8)
def _build_needlets(
    edges: Sequence[int], band_beams: Sequence[Beam], output_beam: Beam, lmax: int
) -> tuple[list[Needlet], np.ndarray]:
    """Return the needlets, and the filters `(band, ell)` from each band's beam to `output_beam`."""
    beam_filters = needlets.compute_common_beam_filters(band_beams, output_beam, lmax)
    return needlets.build_compact_needlets(edges, lmax), beam_filters


def _compute_edges(grid: AnyGrid) -> tuple[int, ...]:
    lmax = grid.geometry.lmax
    beam_ell = np.flatnonzero(grid.beam.compute_window(lmax) > 0.1)[-1]
    edges = sorted({max(3, round(beam_ell * fraction)) for fraction in _RELATIVE_EDGES})
    return tuple(edge for edge in edges if edge < lmax)


def _measure_contaminants(
    labeled: LabeledSky, response: np.ndarray, filters: Sequence[NeedletFilters]
) -> list[tuple[np.ndarray, float]]:
    """Measure, for each needlet, the contaminant covariances and the variance of the target.

    The covariances are of the bands minus the true signal, with shape `(region, band, band)`.
    """
    sky, geometry, statistics = labeled.sky, labeled.sky.geometry, []
    band_modes = analyze_bands(sky)
    monopole = labeled.truth.mean(dtype=float, where=sky.build_high_latitude_mask())
    lmax = needlets.compute_sky_lmax(sky)
    true_modes = geometry.analyze_maps(labeled.truth - monopole, lmax, exact=False)
    for needlet, band_indices, windows in filters:
        coarse = geometry.coarsen_to_lmax(needlet.lmax)
        signal_modes = geometry.filter_modes(true_modes, needlet.analysis)
        contaminant_maps = np.array([
            coarse.synthesize_maps(
                geometry.filter_modes(band_modes[band], window) - response[band] * signal_modes
            )
            for band, window in zip(band_indices, windows, strict=True)
        ])  # fmt: skip
        valid = needlets.downgrade_valid_mask(sky, coarse)
        regions = coarse.with_pixel_size(max(_MIN_REGION_SIZE_RAD, 10 / needlet.lmax))
        sums, counts, _ = compute_cell_moments(
            contaminant_maps, valid, coarse, regions if regions.size < coarse.size else coarse
        )
        is_filled = counts > counts.max() / 2
        covariances = sums[is_filled] / counts[is_filled, None, None]
        statistics.append((covariances, coarse.synthesize_maps(signal_modes)[valid].var()))
    return statistics


def _average_covariances(covariances: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Average the covariances `(region, band, band)` of the low-foreground regions.

    Each region is iteratively weighted by its inverse ILC variance. The ILC weights of the result
    therefore minimize the mean log variance over the regions.
    """
    log_powers = np.log(np.einsum("pii->pi", covariances).clip(1e-30)).sum(axis=1)
    covariances = covariances[log_powers <= np.quantile(log_powers, _LOW_FOREGROUND_FRACTION)]
    average = covariances.mean(axis=0)
    for _ in range(_REWEIGHTING_ITERATION_COUNT):
        weights = compute_ilc_weights(average, response)
        average = np.average(covariances, 0, 1 / (covariances @ weights @ weights).clip(1e-30))
    return average
