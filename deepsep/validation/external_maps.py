"""Results from outside the package: other programs' map files, and a user's Python function."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from deepsep.io.component_maps import ComponentMap, open_component_map
from deepsep.io.maps import InputLayout, MapLike, open_raw_map
from deepsep.preprocess.plausibility.signal_match import (
    SignalMatch,
    check_signal_matches,
    measure_signal_match,
    pool_signal_matches,
)
from deepsep.runtime.errors import InputError
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import Geometry, interpolate_masked_map, regrade_map
from deepsep.sky.instrument import build_grid
from deepsep.sky.maps import LabeledSky, Separation, SkyMaps
from deepsep.sky.sphere import Sphere
from deepsep.validation.baselines import run_pixel_ilc
from deepsep.validation.task import USER_METHOD, MethodUnderTest, ValidationTask


def _check_sigma(separation: Separation, sky: SkyMaps, source: str) -> None:
    """Raise `InputError` unless each sigma map is non-negative at every valid pixel."""
    for sigma in (separation.sigma_noise, separation.sigma_model):
        if sigma is not None and (
            sigma.shape != sky.valid.shape or not np.all(sigma[sky.valid] >= 0)
        ):
            raise InputError(f"{source} must give a sigma >= 0 for each valid pixel, or no sigma.")


def wrap_user_function(
    task: ValidationTask, function: Callable[[SkyMaps], Separation | np.ndarray]
) -> MethodUnderTest:
    """Wrap a function that returns a map or a `Separation`, and check each of its results."""

    def separate(sky: SkyMaps) -> Separation:
        output = function(sky)
        if not isinstance(output, Separation):
            values = np.ravel(output).astype(float)
            output = Separation(values, sky.grid, sky.frame, USER_METHOD, signal=task.target)
        if (
            output.values.shape != sky.valid.shape
            or not np.isfinite(output.values[sky.valid]).all()
        ):
            raise InputError(
                f"method must return a finite value for each valid pixel of {sky.geometry}."
            )
        _check_sigma(output, sky, "method")
        return replace(output, values=np.where(sky.valid, output.values, np.nan))

    return MethodUnderTest(USER_METHOD, separate)


class ExternalMap:
    """Another program's map of the target. The header is checked now, and the data read on demand.

    Parameters
    ----------
    source, layout
        The file or array, and how to interpret it.
    unit, fwhm_arcmin
        The values of ``--other-unit`` and ``--other-fwhm``. Default: those of the header.

    Raises
    ------
    InputError
        If the map shows another component, has no beam, or cannot be smoothed to the task's beam.
    """

    def __init__(
        self,
        task: ValidationTask,
        source: MapLike,
        layout: InputLayout,
        unit: str | None,
        fwhm_arcmin: float | None,
    ) -> None:
        self.task = task
        if task.target == "y" and not (unit or open_raw_map(source, layout).unit):
            unit = "y"
        self._map: ComponentMap = open_component_map(source, layout, unit=unit, flag="--other-unit")
        self.raw_map = self._map.raw
        name = self.raw_map.source
        if self._map.target != task.target:
            raise InputError(f"{name} is a map of {self._map.target}, expected {task.target}.")
        fwhm_arcmin = self.raw_map.fwhm_arcmin if fwhm_arcmin is None else fwhm_arcmin
        if fwhm_arcmin is None or fwhm_arcmin < 0:
            raise InputError(
                f"{name} needs a beam FWHM >= 0 arcmin, got {fwhm_arcmin}. Set --other-fwhm ARCMIN."
            )
        self.beam = Beam(fwhm_arcmin=fwhm_arcmin)
        if not self.beam.can_convert_to(task.grid.beam):
            raise InputError(
                f"{name} has a beam FWHM of {fwhm_arcmin:.4g} arcmin, which is too wide for a "
                f"comparison at {task.grid.fwhm_arcmin:.4g} arcmin."
            )

    def _read_at_task_beam(self, sky_geometry: Geometry) -> tuple[np.ndarray, Geometry]:
        """Read and smooth the map; from HEALPix to HEALPix, also regrade it to `sky_geometry`."""
        values, geometry = self.raw_map.read(), self.raw_map.geometry
        valid = ~np.isnan(values)
        if not valid.any():
            raise InputError(f"{self.raw_map.source} has no valid pixel.")
        are_spheres = isinstance(geometry, Sphere) and isinstance(sky_geometry, Sphere)
        output_geometry = sky_geometry if are_spheres else geometry
        smoothed = regrade_map(
            geometry.inpaint_map(values, valid),
            self.beam,
            geometry,
            output_geometry=output_geometry,
            output_beam=self.task.grid.beam,
        )
        output_valid = geometry.resample_mask(valid, output_geometry) > 0.99
        return np.where(output_valid, smoothed, np.nan), output_geometry

    def sample_on_skies(self, skies: Sequence[SkyMaps]) -> list[np.ndarray]:
        """Sample the map at each sky's pixels and the task's beam, with NaN where it has none."""
        name, frame = self.raw_map.source, self.raw_map.frame or "G"
        if frame != skies[0].frame:
            raise InputError(
                f"{name} is in frame {frame}, but the sky to compare it with is in frame "
                f"{skies[0].frame}. Rotate the map."
            )
        values, geometry = self._read_at_task_beam(skies[0].geometry)
        maps = [
            values
            if geometry.has_same_pixels(sky.geometry)
            else interpolate_masked_map(values, geometry, sky.geometry)
            for sky in skies
        ]
        if any(
            np.isnan(sampled[sky.valid]).all() for sampled, sky in zip(maps, skies, strict=True)
        ):
            raise InputError(
                f"{name} does not cover the sky against which it is scored. Check its "
                "coordinates and, for --other, the --seed and the order of the file names."
            )
        return maps

    def read_reference(self, skies: Sequence[SkyMaps]) -> list[np.ndarray]:
        """Sample the map on each real sky, and check that it matches that sky's pixel ILC."""
        maps, matches, target = self.sample_on_skies(skies), [], self.task.target
        for values, sky in zip(maps, skies, strict=True):
            ilc = run_pixel_ilc(self.task, 0.75 if target == "cmb" else 1, sky)
            candidate = np.where(sky.valid, values, np.nan)
            expected = sky.geometry.inpaint_map(ilc.values, sky.valid)
            matches.append(measure_signal_match(candidate, expected, ilc.grid, target))
        check_signal_matches(
            {f"--reference {self.raw_map.source}": pool_signal_matches(matches)},
            expected_name="the pixel ILC of the real maps",
            mismatch_fix="Give a map of the same sky, and check its frame and ORDERING.",
        )
        return maps

    def measure_match(self, labeled_sky: LabeledSky) -> SignalMatch:
        """Cross-correlate the map with the true map of a test sky."""
        grid = build_grid(labeled_sky.sky.geometry, self.task.grid.fwhm_arcmin)
        values = self.to_separation(labeled_sky).values
        return measure_signal_match(values, labeled_sky.truth, grid, self.task.target)

    def to_separation(self, labeled_sky: LabeledSky) -> Separation:
        """Convert the map to a result on a test sky.

        The file's sigma is kept only if the map needs neither resampling nor smoothing.
        """
        sky, name = labeled_sky.sky, self.raw_map.source
        (values,) = self.sample_on_skies([sky])
        if missing_count := np.isnan(values[sky.valid]).sum():
            raise InputError(
                f"{name} has no value at {missing_count} valid pixels of its test sky. All methods "
                "are scored on the same pixels, so provide an unmasked map."
            )
        has_same_pixels = self.raw_map.geometry.has_same_pixels(sky.geometry)
        is_unchanged = has_same_pixels and self.beam == self.task.grid.beam
        sigma = self._map.sigma.read() if self._map.sigma and is_unchanged else None
        values = np.where(sky.valid, values, np.nan)
        separation = Separation(values, sky.grid, sky.frame, name, sigma, signal=self.task.target)
        _check_sigma(separation, sky, name)
        return separation
