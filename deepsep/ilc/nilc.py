"""The needlet ILC (NILC), whose weights vary with scale and position, on any geometry."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, field_validator
from tqdm import tqdm

from deepsep.ilc.annular import compute_annular_covariance
from deepsep.ilc.covariance import compute_local_covariance
from deepsep.ilc.needlets import (
    Needlet,
    build_cosine_needlets,
    build_gaussian_needlets,
    compute_band_filters,
    compute_common_beam_filters,
    compute_sky_lmax,
    downgrade_valid_mask,
)
from deepsep.ilc.solver import compute_ilc_weights
from deepsep.options.separate import ILC_BIAS_RANGE, NilcPreset
from deepsep.runtime.errors import InputError
from deepsep.runtime.frozen_model import FrozenModel
from deepsep.sky.beams import ARCMIN
from deepsep.sky.geometry import Geometry
from deepsep.sky.maps import Separation, SkyMaps, TargetComponent
from deepsep.sky.sphere import Sphere

# Both were tuned on simulated validation skies; benchmarks/tune_nilc.py repeats the comparison.
DEFAULT_PEAKS = {
    "cmb": (0, 80, 220, 450, 750, 1100, 1500, 2000, 2700, 3600, 4800, 6400, 8500),
    "y": (0, 80, 200, 350, 550, 800, 1100, 1500, 2000, 2700, 3600, 4800, 6400, 8500),
}
DEFAULT_ILC_BIAS = {"cmb": 0.004, "y": 0.01}

# A few large-scale modes dominate the CMB's power. Weighting the first needlet's modes by l to this
# power increases the effective number of modes, which reduces chance correlations.
_PREWHITENING_EXPONENT = 0.75

# In units of (free weights / bias): the modes in a covariance kernel, and the fewest that the
# first needlet must have on the whole map. An adaptive kernel's core doubles its bias.
type Kernel = Literal["gaussian", "adaptive", "annular"]
_KERNEL_MODES: dict[Kernel, float] = {"gaussian": 1, "adaptive": 2, "annular": 1.25}
_FIRST_NEEDLET_MODES: dict[Kernel, float] = {"gaussian": 1 / 2, "adaptive": 1 / 2, "annular": 1 / 6}

# Above this multiple of nside, the polar rings of HEALPix have too few pixels for the highest m.
_ALIASING_ELL_PER_NSIDE = 2.4

# The modes above that limit are recovered if the beam window there exceeds this. For the CMB they
# are mostly pixel noise below 0.1. A compact cluster has 0.5 % of its peak in them at 0.07.
_MIN_ALIASED_BEAM_WINDOW = {"cmb": 0.1, "y": 0.01}

# Gain errors can then cancel a fraction of at most about band_count / _GAIN_REGULARIZATION of the
# CMB. Compton y is too faint to need regularization.
_GAIN_REGULARIZATION = 2000.0

# Pratt et al. 2025: needlets at octaves of the map's FWHM, and kernels gamma times as wide as each.
_PAPER_OCTAVE_COUNT = 7
_PAPER_GAMMA = 10.0


class NilcConfig(FrozenModel):
    """The needlet windows and covariance kernels of a needlet ILC.

    Attributes
    ----------
    preset
        "paper" selects the Gaussian needlets and kernels of Pratt et al. (2025).
    peaks
        The increasing multipoles at which cosine needlets peak.
    bias
        The tolerated ILC bias: the fraction of the target's amplitude that chance correlations may
        cancel. It sets the width of the covariance kernels.
    """

    preset: NilcPreset = "default"
    peaks: tuple[int, ...] | None = Field(None, min_length=1, max_length=100)
    bias: Annotated[float | None, ILC_BIAS_RANGE] = None

    @field_validator("peaks")
    @classmethod
    def _check_peaks(cls, peaks: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if peaks and (peaks[0] < 0 or np.any(np.diff(peaks) <= 0)):
            raise ValueError(f"expected non-negative, increasing multipoles, got {list(peaks)}")
        return peaks

    def get_kernel(self, target: TargetComponent) -> Kernel:
        """Get the shape of the kernel in which the local covariances of `target` are averaged."""
        if self.preset == "paper":
            return "gaussian"
        return "annular" if target == "y" else "adaptive"

    def resolve_defaults(
        self, sky: SkyMaps, target: TargetComponent, free_weight_count: int
    ) -> NilcConfig:
        """Return a copy in which unset `peaks` and `bias` have their defaults for `sky`.

        `free_weight_count` is the number of bands minus the number of constraints. The "paper"
        preset without `peaks` is returned unchanged.
        """
        if self.preset == "paper" and self.peaks is None:
            return self
        bias = self.bias or DEFAULT_ILC_BIAS[target]
        if self.peaks:
            return self.model_copy(update={"bias": bias})
        # A needlet that the beam suppresses to 1 % or less is merged with the previous one.
        lmax = compute_sky_lmax(sky)
        peaks = [
            peak
            for peak in DEFAULT_PEAKS[target]
            if peak < lmax and sky.grid.beam.compute_window(peak)[-1] > 0.01
        ]
        # A kernel cannot be wider than the map, so a small map needs a broad first needlet.
        area_sr = sky.valid.sum() * sky.geometry.pixel_sr
        min_density = (
            _FIRST_NEEDLET_MODES[self.get_kernel(target)] * free_weight_count / bias / area_sr
        )
        while len(peaks) > 1 and build_cosine_needlets(peaks, lmax)[0].modes_per_sr < min_density:
            del peaks[1]
        return self.model_copy(update={"peaks": tuple(peaks), "bias": bias})

    def build_needlets(self, sky: SkyMaps) -> list[Needlet]:
        """Build cosine needlets at `peaks`, or the paper's Gaussian needlets if that is None."""
        lmax = compute_sky_lmax(sky)
        if self.peaks is None:
            return build_gaussian_needlets(_compute_octave_widths_arcmin(sky), lmax)
        return build_cosine_needlets(self.peaks, lmax)

    def compute_kernel_sigma(
        self,
        sky: SkyMaps,
        target: TargetComponent,
        index: int,
        needlet: Needlet,
        free_weight_count: int,
    ) -> float:
        """Compute the standard deviation, in radians, of the covariance kernel of needlet `index`.

        The ILC bias is about ``free_weight_count / mode_count``, and a Gaussian kernel covers
        ``mode_count = 2 pi sigma^2 modes_per_sr``. If `bias` is None, the paper's width applies.
        """
        if self.bias is None:
            width_arcmin = _PAPER_GAMMA * _compute_octave_widths_arcmin(sky)[index]
            return width_arcmin * ARCMIN / math.sqrt(8 * math.log(2))
        mode_count = max(free_weight_count, 1) / self.bias * _KERNEL_MODES[self.get_kernel(target)]
        return math.sqrt(mode_count / math.tau / needlet.modes_per_sr)


class NilcResult(NamedTuple):
    """The output of `compute_needlet_ilc`.

    Attributes
    ----------
    separation
        The estimated map.
    weights
        For each needlet, an array of shape ``(used_band_count, *cells.shape)``. If the map has
        signal above l = 2.4 nside, a last array of shape ``(band_count,)`` weights those modes.
    config
        The configuration with its defaults resolved.
    """

    separation: Separation
    weights: list[np.ndarray]
    config: NilcConfig


def compute_needlet_ilc(
    sky: SkyMaps,
    responses: np.ndarray,
    *,
    target: TargetComponent,
    config: NilcConfig | None = None,
    weights: Sequence[np.ndarray] | None = None,
    gain_errors: np.ndarray | None = None,
    progress: bool = False,
) -> NilcResult:
    """Estimate the CMB or y with ILC weights that vary with scale and position.

    The estimate in needlet j is ``s_j(p) = w_j(p)^T d_j(p)``. Here d_j is the vector of the bands'
    needlet coefficients at the grid's beam, and w_j is `compute_ilc_weights` of their covariance
    in a kernel about pixel p. The map is synthesized from all s_j, and has zero mean over the half
    of the valid pixels that is furthest from the Galactic plane.

    Parameters
    ----------
    responses
        SEDs of shape ``(component_count, band_count)``, in uK_CMB per unit of each component. Row
        0 is the target's, and the other rows are deprojected.
    target
        It selects the covariance kernel and the defaults of `config`.
    weights
        Weights to apply without a fit. They and `config` come from a result for other maps of the
        same bands and grid.
    gain_errors
        Each band's relative calibration error, against which the CMB's weights are regularized.
    """
    responses = np.atleast_2d(responses)
    config = (config or NilcConfig()).resolve_defaults(sky, target, len(sky.bands) - len(responses))
    kernel, needlets = config.get_kernel(target), config.build_needlets(sky)
    geometry, lmax = sky.geometry, compute_sky_lmax(sky)
    high_latitudes = sky.build_high_latitude_mask()
    modes = np.array(
        [
            geometry.analyze_maps(band_map - band_map.mean(dtype=float, where=high_latitudes), lmax)
            for band_map in sky.uk_cmb
        ]
    )
    deconvolution = compute_common_beam_filters(sky.beams, sky.grid.beam, lmax)
    estimate, all_weights = np.zeros(geometry.size), list(weights or ())
    for index, needlet in enumerate(
        tqdm(needlets, "Needlets", unit="needlet", disable=not progress)
    ):
        band_indices, filters = compute_band_filters(needlet, deconvolution)
        if not _are_separable(responses[:, band_indices]):
            raise InputError(
                f"The bands that resolve l = {np.argmax(needlet.analysis)} "
                f"({', '.join(sky.bands[band] for band in band_indices)}) cannot separate "
                f"{len(responses)} components. Deproject fewer components, add bands, or increase "
                "--out-fwhm."
            )
        needlet_geometry = geometry.coarsen_to_lmax(needlet.lmax)
        coefficients = _compute_coefficients(sky, modes, band_indices, filters, needlet_geometry)
        if weights is None:
            valid, response, fit_coefficients = (
                downgrade_valid_mask(sky, needlet_geometry),
                responses[0, band_indices],
                coefficients,
            )
            if index == 0 and kernel == "adaptive":
                prewhitened = filters * np.arange(needlet.lmax + 1) ** _PREWHITENING_EXPONENT
                fit_coefficients = _compute_coefficients(
                    sky, modes, band_indices, prewhitened, needlet_geometry
                )
            free_weight_count = len(band_indices) - len(responses)
            sigma = config.compute_kernel_sigma(sky, target, index, needlet, free_weight_count)
            if kernel == "annular":
                covariance, cells = compute_annular_covariance(
                    fit_coefficients,
                    valid,
                    needlet_geometry,
                    response,
                    sigma_radians=sigma,
                    modes_per_sr=needlet.modes_per_sr,
                    bias=config.bias or DEFAULT_ILC_BIAS[target],
                )
            else:
                covariance, cells = compute_local_covariance(
                    fit_coefficients,
                    valid,
                    needlet_geometry,
                    response,
                    sigma_radians=sigma,
                    adaptive=kernel == "adaptive",
                )
            if gain_errors is not None and kernel == "adaptive":
                covariance = _regularize_covariance(covariance, response, gain_errors[band_indices])
            cell_weights = compute_ilc_weights(covariance, responses[:, band_indices])
            all_weights.append(cell_weights.T.reshape(-1, *cells.shape))
        combined = np.asarray(
            sum(
                _upsample_weights(band_weights, needlet_geometry) * band_coefficients
                for band_weights, band_coefficients in zip(
                    all_weights[index], coefficients, strict=True
                )
            )
        )
        estimate += geometry.synthesize_maps(
            needlet_geometry.filter_modes(
                needlet_geometry.analyze_maps(combined, needlet.lmax), needlet.synthesis
            )
        )
    if weights is None and _has_aliased_signal(sky, target) and kernel != "gaussian":
        all_weights.append(_fit_aliased_weights(sky, responses, band_indices, covariance))
    if len(all_weights) > len(needlets):
        estimate += _recover_aliased_modes(sky, all_weights[-1], lmax)
    values = np.where(sky.valid, estimate - estimate.mean(where=high_latitudes), np.nan)
    separation = Separation(values, sky.grid, sky.frame, "needlet ILC", signal=target)
    return NilcResult(separation, all_weights, config)


def _compute_octave_widths_arcmin(sky: SkyMaps) -> list[float]:
    min_width = max(sky.grid.fwhm_arcmin, sky.geometry.pixel_sr**0.5 / ARCMIN)
    return [min_width * 2**octave for octave in range(_PAPER_OCTAVE_COUNT)]


def _upsample_weights(weights: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Interpolate one band's weights from cells to the pixels of `geometry`, in harmonic space.

    The operation is linear and preserves constants, so the ILC's constraints hold in every pixel.
    """
    cells = geometry.with_shape(weights.shape)
    if cells.size == geometry.size:
        return weights.ravel()
    taper = np.cos(np.linspace(0, np.pi / 2, cells.lmax + 2)[:-1])
    return geometry.synthesize_maps(
        cells.filter_modes(cells.analyze_maps(weights.ravel(), cells.lmax), taper)
    )


def _compute_coefficients(
    sky: SkyMaps,
    modes: np.ndarray,
    band_indices: np.ndarray,
    filters: np.ndarray,
    geometry: Geometry,
) -> np.ndarray:
    """Synthesize needlet coefficients of shape ``(len(band_indices), geometry.size)``."""
    coefficients = np.empty((len(band_indices), geometry.size), sky.uk_cmb.dtype)
    for row, (band, window) in enumerate(zip(band_indices, filters, strict=True)):
        coefficients[row] = geometry.synthesize_maps(sky.geometry.filter_modes(modes[band], window))
    return coefficients


def _has_aliased_signal(sky: SkyMaps, target: TargetComponent) -> bool:
    """Check whether the beam leaves enough signal above 2.4 nside to outweigh the pixel noise."""
    if not isinstance(sky.geometry, Sphere):
        return False
    window = sky.grid.beam.compute_window(round(_ALIASING_ELL_PER_NSIDE * sky.geometry.nside))
    return bool(window[-1] > _MIN_ALIASED_BEAM_WINDOW[target])


def _fit_aliased_weights(
    sky: SkyMaps, responses: np.ndarray, band_indices: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    """Fit one weight for each band that has the grid's beam, from the last needlet's covariances.

    The weights are all zero if those bands are too few for the constraints.
    """
    weights, has_grid_beam = np.zeros(len(sky.bands)), sky.has_grid_beam[band_indices]
    used_responses = responses[:, band_indices[has_grid_beam]]
    if _are_separable(used_responses):
        covariance = covariance[:, has_grid_beam][:, :, has_grid_beam]
        variances = _compute_ilc_variances(covariance, used_responses)
        mean_covariance = np.average(covariance, 0, 1 / variances.clip(1e-30))
        weights[band_indices[has_grid_beam]] = compute_ilc_weights(mean_covariance, used_responses)
    return weights


def _recover_aliased_modes(sky: SkyMaps, weights: np.ndarray, lmax: int) -> np.ndarray:
    """Compute the part of the weighted bands that the ILC's two harmonic analyses lose."""
    estimate = transformed = np.einsum("b,bp->p", weights, sky.uk_cmb)
    for _ in range(2):
        transformed = sky.geometry.synthesize_maps(sky.geometry.analyze_maps(transformed, lmax))
    return estimate - transformed


def _compute_ilc_variances(covariance: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Compute ``w^T C w`` for each cell's covariance C and its ILC weights w."""
    weights = compute_ilc_weights(covariance, responses)
    return np.einsum("ci,cij,cj->c", weights, covariance, weights)


def _regularize_covariance(
    covariance: np.ndarray, response: np.ndarray, gain_errors: np.ndarray
) -> np.ndarray:
    """Add diagonal noise in proportion to ``(gain_errors * response)^2`` and the ILC's variance.

    At a high signal-to-noise ratio, the weights would otherwise exploit the bands' unequal gains
    to cancel the target (Dick, Remazeilles and Delabrouille 2010).
    """
    variances = _compute_ilc_variances(covariance, response)
    gain_covariance = np.diag((gain_errors * response) ** 2)
    return covariance + _GAIN_REGULARIZATION * variances[:, None, None] * gain_covariance


def _are_separable(responses: np.ndarray) -> bool:
    """Check whether SEDs of shape ``(component_count, band_count)`` are linearly independent."""
    if responses.shape[1] < len(responses):
        return False
    unit_rows = responses / np.linalg.norm(responses, axis=1, keepdims=True)
    return bool(np.linalg.matrix_rank(unit_rows) == len(responses))
