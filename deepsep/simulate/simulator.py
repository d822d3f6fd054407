"""Simulated skies and patches, each a pure function of the configuration and the sky's index."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any

import healpy as hp
import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.options.value_types import MAX_NSIDE, TargetComponent
from deepsep.runtime.errors import InputError
from deepsep.runtime.threads import run_thread_pool
from deepsep.simulate.cmb import compute_lensed_cl, draw_cosmology
from deepsep.simulate.components import EXTRAGALACTIC_COMPONENTS, GALACTIC_COMPONENTS
from deepsep.simulate.foreground import Foreground, combine_foregrounds
from deepsep.simulate.galaxy import Galaxy
from deepsep.simulate.inject import SignalPatch
from deepsep.simulate.observe import (
    SkyComponents,
    draw_scan_pattern,
    draw_white_noise,
    observe_band,
    smooth_noise_to_grid,
)
from deepsep.simulate.pysm import draw_pysm_galaxy
from deepsep.simulate.sz import draw_sz_templates
from deepsep.sky.geometry import Geometry, compute_map_window, interpolate_masked_map, require_plane
from deepsep.sky.instrument import AnyGrid, Band, FlatGrid, Instrument
from deepsep.sky.maps import LabeledSky, SkyMaps
from deepsep.sky.plane import Plane
from deepsep.sky.responses import integrate_sed_over_bands
from deepsep.sky.sphere import Sphere

_CMB_LMAX = 6143  # above it the CMB is far below every other component

# Patches are simulated with this margin on each side, which absorbs the transform's mirrored edges.
_MARGIN_PIXELS = 16

# Smaller skies gain nothing from threads, and larger ones would need too much memory.
_PARALLEL_PIXEL_COUNTS = range(2**19, 2**24)


class Simulator:
    """Random skies as an instrument observes them, in Galactic coordinates.

    Parameters
    ----------
    config
        The seed and the simulator's keys.
    instrument
        The bands to observe.
    depth_maps
        HEALPix noise levels in uK arcmin by band name, NaN where a pixel is unobserved.
    pysm_components
        The result of `serialize_pysm_components`, if PySM's Galaxy is to be used.
    input_files
        The files from which `depth_maps` and `pysm_components` are read.

    Attributes
    ----------
    footprint
        The pixels that all depth maps cover. Without depth maps it is one True, which broadcasts.
    """

    def __init__(
        self,
        config: TrainingConfig,
        instrument: Instrument,
        depth_maps: Mapping[str, np.ndarray],
        pysm_components: str | None = None,
        input_files: Sequence[str] = (),
    ) -> None:
        self.config = config
        self.instrument = instrument
        self.depth_maps = depth_maps
        self.pysm_components = pysm_components
        self.input_files = input_files
        self.footprint = ~np.isnan(sum(depth_maps.values(), np.zeros(1)))
        if not self.footprint.any():
            raise InputError(
                "The instrument's variance maps and declination range share no observed pixel at "
                "this resolution. Check both, or raise nside."
            )

    def _create_rng(self, sky_index: int, label: str) -> np.random.Generator:
        """Create an independent stream, so that a change of one component affects no other."""
        return np.random.default_rng([self.config.seed, sky_index, *label.encode()])

    def draw_cosmology(self, sky_index: int) -> dict[str, float]:
        """Draw a sky's cosmological parameters. They repeat every ``config.cosmologies`` skies."""
        return draw_cosmology(self._create_rng(sky_index % self.config.cosmologies, "cosmology"))

    def compute_cmb_cl(self, sky_index: int, lmax: int) -> np.ndarray:
        """Compute the C_l in uK^2 from which a sky's CMB is drawn, of shape ``(lmax + 1,)``."""
        cl = compute_lensed_cl(min(lmax, _CMB_LMAX), **self.draw_cosmology(sky_index))
        return np.pad(cl, (0, lmax + 1 - len(cl)))

    def draw_cmb_modes(self, sky_index: int, geometry: Geometry) -> np.ndarray:
        """Draw the harmonic modes of a sky's CMB in uK_CMB, without a beam."""
        cl = self.compute_cmb_cl(sky_index, geometry.lmax)
        return geometry.draw_gaussian_modes(cl, self._create_rng(sky_index, "cmb"))

    def draw_galaxy(self, sky_index: int, geometry: Geometry) -> Galaxy:
        """Draw the structure that a sky's Galactic components share."""
        create_rng = partial(self._create_rng, sky_index)
        return Galaxy(geometry, create_rng("galaxy"), create_rng("gas"))

    def draw_background_components(self, sky_index: int, geometry: Geometry) -> SkyComponents:
        """Draw the CMB and all foregrounds, but neither Compton y nor its halos."""
        create_rng = partial(self._create_rng, sky_index)
        if self.pysm_components and create_rng("pysm").uniform() < self.config.pysm_share:
            emission = draw_pysm_galaxy(self.pysm_components, geometry, create_rng("pysm draws"))
            galactic = Foreground(continua=[emission])
        else:
            galaxy = self.draw_galaxy(sky_index, geometry)
            galactic = combine_foregrounds(
                draw_component(galaxy, self.config, create_rng(label))
                for label, draw_component in GALACTIC_COMPONENTS.items()
            )
        return self.add_extragalactic_components(sky_index, geometry, galactic)

    def add_extragalactic_components(
        self, sky_index: int, geometry: Geometry, galactic: Foreground
    ) -> SkyComponents:
        """Add a sky's CMB and extragalactic foregrounds to the Galactic emission `galactic`."""
        extragalactic = (
            draw_component(geometry, self.config, self._create_rng(sky_index, label))
            for label, draw_component in EXTRAGALACTIC_COMPONENTS.items()
        )
        foreground = combine_foregrounds([galactic, *extragalactic])
        return SkyComponents.from_foreground(self.draw_cmb_modes(sky_index, geometry), foreground)

    def draw_all_components(
        self, sky_index: int, geometry: Geometry, target: TargetComponent
    ) -> tuple[SkyComponents, np.ndarray]:
        """Draw every component of a sky, and return them with the modes of `target`.

        The halos have infrared and radio emission only if the target is y.
        """
        sz_rng = self._create_rng(sky_index, "sz")
        tasks: tuple[Callable[[], Any], ...] = (
            partial(self.draw_background_components, sky_index, geometry),
            partial(draw_sz_templates, geometry, sz_rng, correlated=target == "y"),
        )
        parallel = geometry.size in _PARALLEL_PIXEL_COUNTS
        background, sz_templates = run_thread_pool(call, tasks, parallel=parallel)
        target_modes = sz_templates[0][0] if target == "y" else background.cmb_modes
        return replace(background, templates=[*background.templates, *sz_templates]), target_modes

    def _get_native_geometry(self, band: Band, geometry: Geometry) -> Geometry:
        """Get the pixelization in which a band's noise is white."""
        if not isinstance(geometry, Sphere):
            return geometry
        # A smoothed product came from pixels whose window is negligible.
        nside = MAX_NSIDE if band.native_fwhm_arcmin else self.instrument.nside
        return Sphere(nside or geometry.nside)

    def _observe_sky(self, sky_index: int, components: SkyComponents, grid: AnyGrid) -> SkyMaps:
        geometry: Geometry = grid.geometry
        depth_maps = {
            name: _resample_depth_map(depth_map, geometry)
            for name, depth_map in self.depth_maps.items()
        }
        valid = ~np.isnan(sum(depth_maps.values(), np.zeros(geometry.size)))
        scan_pattern = draw_scan_pattern(geometry, self._create_rng(sky_index, "scan"))
        maps = np.empty((len(self.instrument.bands), geometry.size), np.float32)

        def draw_noise(band: Band, rng: np.random.Generator) -> np.ndarray:
            if band.noise_uk_arcmin is None:
                depth_uk_arcmin = geometry.inpaint_map(depth_maps[band.name], valid)
            else:
                depth_uk_arcmin = band.noise_uk_arcmin * scan_pattern
            return draw_white_noise(depth_uk_arcmin, geometry, rng)

        def fill_band(band_index: int) -> None:
            band = self.instrument.bands[band_index]
            rng = self._create_rng(sky_index, f"band {band.name}")
            errors = rng.standard_normal(4) * self.config.systematics
            noise = draw_noise(band, rng)
            if self.config.smooth_noise:
                native_geometry = self._get_native_geometry(band, geometry)
                noise = smooth_noise_to_grid(noise, band, grid, native_geometry)
            band_map = observe_band(components, band, grid, errors) + noise
            maps[band_index] = geometry.inpaint_map(band_map, valid)

        parallel = geometry.size in _PARALLEL_PIXEL_COUNTS
        list(run_thread_pool(fill_band, range(len(maps)), parallel=parallel))
        beams = grid.get_working_beams(self.instrument)
        return SkyMaps(maps, self.instrument.band_names, beams, grid, valid)

    def simulate_sky(
        self, sky_index: int, grid: AnyGrid, target: TargetComponent = "cmb"
    ) -> LabeledSky:
        """Simulate the observed bands in uK_CMB, and the true map of `target` with the grid's beam.

        On a flat grid each band keeps its own beam, as in `simulate_background`.
        """
        padded_grid = grid
        if isinstance(grid, FlatGrid):
            padded_grid = FlatGrid(geometry=_add_margin(grid.geometry), fwhm_arcmin=0)
        geometry: Geometry = padded_grid.geometry
        components, target_modes = self.draw_all_components(sky_index, geometry, target)
        sky = self._observe_sky(sky_index, components, padded_grid)
        window = compute_map_window(grid.beam, geometry, geometry.lmax)
        true_map = geometry.synthesize_maps(geometry.filter_modes(target_modes, window), np.float32)
        if padded_grid is grid:
            return LabeledSky(sky, true_map)
        return LabeledSky(_crop_sky(sky, grid), _crop_margin(true_map, geometry))

    def simulate_background(self, sky_index: int, patch: Plane) -> SkyMaps:
        """Simulate a patch of a sky without Compton y, with each band's own beam."""
        padded_patch = _add_margin(patch)
        components = self.draw_background_components(sky_index, padded_patch)
        padded_grid = FlatGrid(geometry=padded_patch, fwhm_arcmin=0)
        sky = self._observe_sky(sky_index, components, padded_grid)
        return _crop_sky(sky, FlatGrid(geometry=patch, fwhm_arcmin=0))

    def simulate_signal_patch(
        self, sky_index: int, patch: Plane, *, correlated: bool
    ) -> SignalPatch:
        """Simulate an unsmoothed SZ patch, and the band responses with random gain errors.

        If `correlated`, the patch includes the halos' infrared and radio emission.
        """
        padded_patch, rng = _add_margin(patch), self._create_rng(sky_index, "sz")
        templates = draw_sz_templates(padded_patch, rng, correlated=correlated)
        modes, seds = zip(*templates, strict=True)
        gains = rng.normal(1, self.instrument.gain_errors * self.config.systematics)
        responses = gains * [integrate_sed_over_bands(sed, self.instrument) for sed in seds]
        planes = padded_patch.synthesize_maps(np.array(modes))
        return SignalPatch(_crop_margin(planes, padded_patch), responses)


def _resample_depth_map(depth_map: np.ndarray, geometry: Geometry) -> np.ndarray:
    sphere = Sphere(hp.npix2nside(len(depth_map)))
    return depth_map if sphere == geometry else interpolate_masked_map(depth_map, sphere, geometry)


def _add_margin(patch: Plane) -> Plane:
    return patch.resize_canvas(*(side + 2 * _MARGIN_PIXELS for side in patch.shape))


def _crop_margin(maps: np.ndarray, padded_patch: Geometry) -> np.ndarray:
    interior = slice(_MARGIN_PIXELS, -_MARGIN_PIXELS)
    images = require_plane(padded_patch).to_image(maps)[..., interior, interior]
    return images.reshape(*maps.shape[:-1], -1)


def _crop_sky(padded_sky: SkyMaps, grid: AnyGrid) -> SkyMaps:
    maps = _crop_margin(padded_sky.uk_cmb, padded_sky.geometry)
    valid = _crop_margin(padded_sky.valid, padded_sky.geometry)
    return replace(padded_sky, uk_cmb=maps, valid=valid, grid=grid)
