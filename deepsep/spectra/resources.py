"""The peak memory of a power spectrum estimate, fitted to `benchmarks.memory_estimates`."""

from collections.abc import Sequence

from deepsep.runtime.footprint import PYTHON_BYTES
from deepsep.runtime.resources import check_resource_limits
from deepsep.sky.maps import RawMap
from deepsep.sky.sphere import Sphere
from deepsep.spectra.config import MAX_DEFAULT_SPHERE_LMAX
from deepsep.spectra.estimator import ALIASING_ONSET, NOISE_BIN_LMAX


def check_spectrum_resources(raw_maps: Sequence[RawMap], lmax: int | None) -> None:
    """Raise `InputError` if the maps and the coupling matrices would exceed the memory limit."""
    geometry = raw_maps[0].geometry
    memory_bytes = PYTHON_BYTES + geometry.size * (70 + 15 * len(raw_maps))
    if isinstance(geometry, Sphere):
        aliasing_lmax = ALIASING_ONSET * geometry.nside
        last_ell = lmax or min(aliasing_lmax, MAX_DEFAULT_SPHERE_LMAX)
        if last_ell > aliasing_lmax:
            matrix_size = NOISE_BIN_LMAX * geometry.nside
        else:
            matrix_size = min(geometry.lmax, 1.25 * last_ell)  # with the guard bins
        memory_bytes += 24 * matrix_size**2
    check_resource_limits(memory_bytes=memory_bytes, remedy="use fewer pixels or a lower --lmax")
