"""A simulator whose Galaxy is PySM 2's templates of the real one.

Each template is normalized at one frequency. Dust is a modified blackbody at 20 K and synchrotron a
power law, each with the spectral index that its two templates imply in a pixel. Free-free has an
index of -2.14. The flux density of spinning dust is log-normal, with a peak at 19 GHz and a width
of 0.6. There is no CO.
"""

import functools
from typing import override

import healpy as hp
import numpy as np

from benchmarks.shared import SHARED
from deepsep.simulate.foreground import Foreground
from deepsep.simulate.observe import SkyComponents
from deepsep.simulate.simulator import Simulator
from deepsep.sky.geometry import Geometry
from deepsep.sky.sed import compute_modified_blackbody_sed
from deepsep.sky.sphere import Sphere

TEMPLATE_GEOMETRY = Sphere(64)
_NAMES = ("1therm_353", "1therm_100", "2synch_30", "2synch_100", "3spinn_30", "4freef_30")


@functools.cache
def _read_log_templates() -> np.ndarray:
    maps = [hp.read_map(SHARED / f"data/pysm2/check{name}p0_64.fits") for name in _NAMES]
    return np.log(np.clip(maps, 1e-3, None)).astype(np.float32)


class TemplateSimulator(Simulator):
    """The simulator with the templates, interpolated in their logarithm, as its Galaxy."""

    @override
    def draw_background_components(self, sky_index: int, geometry: Geometry) -> SkyComponents:
        vectors = geometry.compute_unit_vectors()
        log_templates = TEMPLATE_GEOMETRY.interpolate_maps(_read_log_templates(), vectors)
        templates = np.exp(log_templates).astype(np.float32)
        dust, dust_100, synchrotron, synchrotron_100, spinning_dust, free_free = templates
        blackbody_353 = compute_modified_blackbody_sed(353, 0, 20, 353)
        blackbody_ratio = float(compute_modified_blackbody_sed(100, 0, 20, 353) / blackbody_353)
        dust_index = np.log(dust_100 / dust / blackbody_ratio) / np.log(100 / 353)
        synchrotron_index = np.log(synchrotron_100 / synchrotron) / np.log(100 / 30)
        optical_depth = dust / float(blackbody_353)

        def compute_emission(ghz: float) -> np.ndarray:
            log_normal = np.exp((np.log(30 / 19) ** 2 - np.log(ghz / 19) ** 2) / (2 * 0.6**2))
            return (
                optical_depth * compute_modified_blackbody_sed(ghz, dust_index, 20, 353)
                + synchrotron * (ghz / 30) ** synchrotron_index
                + free_free * (ghz / 30) ** -2.14
                + spinning_dust * float((30 / ghz) ** 2 * log_normal)
            )

        galactic = Foreground(continua=[compute_emission])
        return self.add_extragalactic_components(sky_index, geometry, galactic)
