"""Galactic emission from PySM 3, an optional dependency that is imported on first use."""

import functools
import json
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import astropy.utils.data
import numpy as np

from deepsep.runtime.errors import InputError
from deepsep.simulate.foreground import Emission
from deepsep.sky.geometry import Geometry
from deepsep.sky.sphere import Sphere

_PATCH_NSIDE = 512  # of the maps from which flat patches are interpolated
_LOG_GHZ_STEP = 0.1  # between nodes; cubic interpolation is accurate to about 1e-3
_GALACTIC_PRESET_PATTERN = re.compile(r"[dsfa]\d")
_NODE_OFFSETS = (-1, 0, 1, 2)
_MAX_VALID_UK = 1e12

# The classes that draw on construction, with the key and the shape of their seed. Without that key
# they seed NumPy's global generator from the operating system.
_SEED_KEYS: dict[str, tuple[str, int | tuple[()]]] = {
    "ModifiedBlackBodyRealization": ("seeds", 3),
    "PowerLawRealization": ("seeds", 2),
    "HensleyDraine2017": ("seed", ()),
    "CMBLensed": ("cmb_seed", ()),
}
# This class takes no seed, and draws from the global generator at each frequency.
_DECORRELATED_DUST = "DecorrelatedModifiedBlackBody"

_PYSM_LOCK = threading.Lock()  # Numba's thread pool and NumPy's global generator are not reentrant

type _NodeMaps = Callable[[int], np.ndarray]  # from a frequency node to a map in uK_RJ


def _import_pysm() -> Any:
    try:
        import pysm3
    except ModuleNotFoundError as error:
        raise InputError("PySM 3 is not installed. Run: pip install pysm3") from error
    return pysm3


def serialize_pysm_components(
    components: dict[str, Any], preset_names: tuple[str, ...], *, download: bool
) -> str:
    """Serialize a PySM configuration as JSON, which can serve as a cache key.

    Parameters
    ----------
    components
        A table of PySM's keys for each user-defined component.
    preset_names
        PySM's presets to add, such as ``d1``.
    download
        Whether PySM may download the templates of those presets.
    """
    presets = _import_pysm().sky.PRESET_MODELS
    for name in preset_names:
        if name not in presets or not _GALACTIC_PRESET_PATTERN.match(name):
            raise InputError(
                f"--pysm must name presets of Galactic continuum emission, such as d1, s1, f1 and "
                f"a1, got {name!r}. The simulator supplies the extragalactic components."
            )
    tables = components | {name: presets[name] for name in preset_names}
    return json.dumps([tables, download and bool(preset_names)])


def _get_missing_seed(table: dict[str, Any]) -> tuple[str, int | tuple[()]] | None:
    """Get the key and shape of the seed that a component takes and its table does not state."""
    entry = _SEED_KEYS.get(str(table.get("class")))
    return entry if entry and entry[0] not in table else None


def _is_random(table: dict[str, Any]) -> bool:
    return table.get("class") == _DECORRELATED_DUST or _get_missing_seed(table) is not None


def _add_seed(table: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    if (missing := _get_missing_seed(table)) is None:
        return table
    key, shape = missing
    return table | {key: rng.integers(2**32, size=shape).tolist()}


@contextmanager
def _isolate_pysm(seed: list[int], *, download: bool) -> Iterator[None]:
    """Seed NumPy's global generator, which PySM uses, and afterwards restore the caller's state."""
    state = np.random.get_state(legacy=False)  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        with astropy.utils.data.conf.set_temp("allow_internet", download):
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


def _build_sky(tables: dict[str, Any], nside: int, seed: int, *, download: bool) -> _NodeMaps:
    """Build PySM's sky. Draws at a node depend on `seed` and the node, not on the call order."""
    pysm = _import_pysm()
    try:
        with _isolate_pysm([seed], download=download):
            sky = pysm.Sky(nside=nside, component_config=tables)
            sample = sky.get_emission(100 * pysm.units.GHz)[0]  # detects some missing keys
    except (AttributeError, LookupError, TypeError, ValueError, OSError) as error:
        raise InputError(
            f"PySM could not build its sky: {error!r}. Check the components' classes and keys; a "
            "template without Q and U needs has_polarization = false. PySM downloads data only if "
            "this command's configuration names presets, and otherwise reads PYSM_LOCAL_DATA."
        ) from error
    if not np.all(np.abs(sample.value) < _MAX_VALID_UK):
        raise InputError("A PySM template has invalid pixels (UNSEEN or NaN). Give full-sky maps.")

    def compute_map(node: int) -> np.ndarray:
        with _isolate_pysm([seed, node % 2**32], download=download):
            emission = sky.get_emission(math.exp(node * _LOG_GHZ_STEP) * pysm.units.GHz)
        return np.array(emission[0].value, np.float32)

    return compute_map


@functools.lru_cache(1)
def _build_fixed_sky(components: str, nside: int) -> _NodeMaps | None:
    """Build the components that are the same in every sky, if any, and cache their maps."""
    tables, download = json.loads(components)
    fixed = {name: table for name, table in tables.items() if not _is_random(table)}
    return functools.cache(_build_sky(fixed, nside, 0, download=download)) if fixed else None


def _build_random_sky(components: str, nside: int, rng: np.random.Generator) -> _NodeMaps | None:
    """Build one realization of the components with random draws, if any."""
    tables, download = json.loads(components)
    seeded = {name: _add_seed(table, rng) for name, table in tables.items() if _is_random(table)}
    seed = int(rng.integers(2**32))
    return _build_sky(seeded, nside, seed, download=download) if seeded else None


def draw_pysm_galaxy(components: str, geometry: Geometry, rng: np.random.Generator) -> Emission:
    """Draw the Galactic emission of one sky.

    Parameters
    ----------
    components
        The result of `serialize_pysm_components`.
    geometry
        The sphere or the patch on which the emission is sampled.
    rng
        The random stream of every component whose table states no seed.

    Returns
    -------
    Emission
        From a frequency in GHz to a map in uK_RJ, interpolated between nodes in log frequency.
    """
    sphere = geometry if isinstance(geometry, Sphere) else Sphere(_PATCH_NSIDE)
    vectors = None if sphere is geometry else geometry.compute_unit_vectors()
    with _PYSM_LOCK:
        fixed_sky = _build_fixed_sky(components, sphere.nside)
        random_sky = _build_random_sky(components, sphere.nside, rng)
    skies = [sky for sky in (fixed_sky, random_sky) if sky]

    @functools.cache
    def get_map(node: int) -> np.ndarray:
        with _PYSM_LOCK:
            values = functools.reduce(np.add, (sky(node) for sky in skies))
        return values if vectors is None else sphere.interpolate_maps(values, vectors)

    def interpolate_emission(ghz: float) -> np.ndarray:
        node, offset = divmod(math.log(ghz) / _LOG_GHZ_STEP, 1)
        # The weights are Lagrange's basis polynomials.
        weights = (
            math.prod((offset - j) / (i - j) for j in _NODE_OFFSETS if j != i)
            for i in _NODE_OFFSETS
        )
        terms = (
            weight * get_map(int(node) + i)
            for i, weight in zip(_NODE_OFFSETS, weights, strict=True)
        )
        return np.asarray(sum(terms))

    return interpolate_emission
