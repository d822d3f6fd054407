"""False rejection rates and detection rates of the beam checks.

python -m benchmarks.beam_checks
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import healpy as hp
import numpy as np

import deepsep
from benchmarks.shared import COMA_FILES, COMMANDER, COMMON_MASK, MILCA, SHARED, WMAP_FILES
from deepsep.datasets.skies import build_simulator
from deepsep.io.bands import open_bands
from deepsep.io.maps import open_raw_map
from deepsep.io.training_config import load_sz_config
from deepsep.preprocess.plausibility.beams import check_band_beams, check_map_beam
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import Geometry, regrade_map
from deepsep.sky.instrument import Instrument
from deepsep.sky.maps import RawMap, TargetComponent
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.sky.units import compute_uk_cmb_per_unit

type Maps = Mapping[str, np.ndarray]
type Case = tuple[str, Callable[[], None]]


def check_instrument_beams(
    maps: Maps, instrument: Instrument, geometry: Geometry, valid: np.ndarray | None = None
) -> None:
    """Check maps in uK_CMB that state no beam against the instrument's beams."""
    bands = [instrument.get_band(name) for name in maps]
    raw_maps = [RawMap(name, geometry, values.copy) for name, values in maps.items()]
    valid = np.ones(geometry.size, bool) if valid is None else valid
    beams = [band.beam for band in bands]
    check_band_beams(bands, raw_maps, beams, list(maps.values()), [valid] * len(bands))


def check_header_beam(
    values: np.ndarray,
    geometry: Geometry,
    fwhm_arcmin: float,
    target: TargetComponent,
    valid: np.ndarray,
) -> None:
    """Check one map against a Gaussian beam that its header states."""
    raw = RawMap("map", geometry, values.copy, fwhm_arcmin=fwhm_arcmin, beam_keyword="FWHM")
    check_map_beam(raw, values, valid, Beam(fwhm_arcmin=fwhm_arcmin), target=target)


def change_beams(
    maps: Maps, instrument: Instrument, geometry: Geometry, **fwhms_arcmin: float
) -> Maps:
    """Convert bands to other Gaussian beams. A sharpened map is band-limited to l = 300."""
    changed = dict(maps)
    for name, fwhm_arcmin in fwhms_arcmin.items():
        beam, new_beam = instrument.get_band(name).beam, Beam(fwhm_arcmin=fwhm_arcmin)
        lmax = 300 if fwhm_arcmin < beam.fwhm_arcmin else geometry.lmax
        window = new_beam.compute_window(lmax) / beam.compute_window(lmax).clip(1e-30)
        modes = geometry.analyze_maps(maps[name], lmax)
        changed[name] = geometry.synthesize_maps(geometry.filter_modes(modes, window))
    return changed


def draw_discs(geometry: Geometry, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield masks of random discs with radii of 8 to 70 degrees."""
    vectors = geometry.compute_unit_vectors()
    for center, radius_deg in zip(
        rng.normal(size=(count, 3)), rng.uniform(8, 70, count), strict=True
    ):
        yield center @ vectors / np.linalg.norm(center) > np.cos(np.radians(radius_deg))


def draw_boxes(geometry: Geometry, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield masks of random squares with sides of at least 40 pixels."""
    for side in rng.integers(40, min(geometry.shape), count):
        row, column = rng.integers(np.array(geometry.shape) - side + 1)
        valid = np.zeros(geometry.shape, bool)
        valid[row : row + side, column : column + side] = True
        yield valid.ravel()


def generate_wmap_cases(rng: np.random.Generator) -> Iterator[Case]:
    wmap, sphere = deepsep.load_instrument("wmap-1deg"), Sphere(128)
    maps = {name: 1e3 * hp.read_map(path, dtype=float) for name, path in WMAP_FILES.items()}
    regions = [np.ones(sphere.size, bool), hp.read_map(COMMON_MASK) > 0.5]
    discs = list(draw_discs(sphere, 60, rng))
    commander = hp.read_map(COMMANDER)
    noisy = {name: values + rng.normal(0, 40, sphere.size) for name, values in maps.items()}
    for valid in regions + discs:
        yield "clean: WMAP", partial(check_instrument_beams, maps, wmap, sphere, valid)
        yield (
            "clean: WMAP with white noise",
            partial(check_instrument_beams, noisy, wmap, sphere, valid),
        )
        for values in (commander, *maps.values()):
            yield (
                "clean: one 1 deg map",
                partial(check_header_beam, values, sphere, 60, "cmb", valid),
            )
    for _ in range(60):
        plane = Plane.build_square(int(rng.integers(48, 160)), rng.uniform(8, 25))
        plane = plane.with_center(rng.uniform(0, 360), rng.uniform(-90, 90))
        images = {
            name: sphere.interpolate_maps(values, plane.compute_unit_vectors())
            for name, values in maps.items()
        }
        yield "clean: WMAP images", partial(check_instrument_beams, images, wmap, plane)
    native = {band.name: band.native_beam.fwhm_arcmin for band in wmap.bands}
    wrong_beams: dict[str, Mapping[str, float]] = {
        "native beams": native,
        "2 deg beams": dict.fromkeys(maps, 120),
        **{f"{name} alone at its native beam": {name: native[name]} for name in maps},
        **{f"{name} alone at 90 arcmin": {name: 90} for name in maps},
    }
    for label, fwhms_arcmin in wrong_beams.items():
        changed = change_beams(maps, wmap, sphere, **fwhms_arcmin)
        for valid in regions:
            yield (
                f"wrong: WMAP, {label}",
                partial(check_instrument_beams, changed, wmap, sphere, valid),
            )
    for fwhm_arcmin in (1, 25.5, 141, 300, 600, 3600):
        for valid in regions:
            label = f"wrong: Commander stated as {fwhm_arcmin} arcmin"
            yield label, partial(check_header_beam, commander, sphere, fwhm_arcmin, "cmb", valid)


def generate_planck_cases(rng: np.random.Generator) -> Iterator[Case]:
    hfi = deepsep.load_instrument("planck-hfi")
    raw_maps = open_bands(COMA_FILES, hfi)
    plane = raw_maps["100"].geometry
    maps = {
        name: raw.read() * compute_uk_cmb_per_unit(str(raw.unit), hfi.get_band(name))
        for name, raw in raw_maps.items()
    }
    for valid in (None, *draw_boxes(plane, 40, rng)):
        yield "clean: Coma", partial(check_instrument_beams, maps, hfi, plane, valid)
    wrong_beams = {
        "all at 10 arcmin": dict.fromkeys(maps, 10),
        "all at 15 arcmin": dict.fromkeys(maps, 15),
        **{f"{name} alone at 15 arcmin": {name: 15} for name in maps},
    }
    for label, fwhms_arcmin in wrong_beams.items():
        changed = change_beams(maps, hfi, plane, **fwhms_arcmin)
        yield f"wrong: Coma, {label}", partial(check_instrument_beams, changed, hfi, plane)

    milca = open_raw_map(MILCA)
    check_milca = partial(check_header_beam, milca.read(), milca.geometry)
    for valid in draw_boxes(milca.geometry, 30, rng):
        yield "clean: MILCA", partial(check_milca, 10, "y", valid)
    for fwhm_arcmin in (1 / 6, 23.5, 60, 600):
        valid = np.ones(milca.geometry.size, bool)
        yield (
            f"wrong: MILCA stated as {fwhm_arcmin:.3g} arcmin",
            partial(check_milca, fwhm_arcmin, "y", valid),
        )

    for name, fwhm_arcmin, factor in (
        ("100_128_R2.00_RING", 9.68, 1e6),
        ("857_128_R2.00_NESTED", 4.64, 4.4e5),
    ):
        values = factor * open_raw_map(SHARED / f"data/planck/HFI_SkyMap_{name}.fits").read()
        for valid in draw_discs(Sphere(128), 20, rng):
            yield (
                "clean: PR2 at nside 128",
                partial(check_header_beam, values, Sphere(128), fwhm_arcmin, "cmb", valid),
            )


def generate_simulated_cases(rng: np.random.Generator) -> Iterator[Case]:
    simulator = build_simulator(load_sz_config(cosmologies=1), 8)
    for index in range(60):
        plane = Plane.build_square(int(rng.integers(64, 320)), rng.uniform(1, 4))
        plane = plane.with_center(rng.uniform(0, 360), rng.uniform(-60, 60))
        sky = simulator.simulate_background(10**6 + index, plane)
        maps = dict(zip(sky.bands, sky.uk_cmb, strict=True))
        yield (
            "clean: simulated Planck patches",
            partial(check_instrument_beams, maps, simulator.instrument, plane),
        )
        y_map = simulator.simulate_signal_patch(index, plane, correlated=False).planes[0]
        y_map = regrade_map(y_map, Beam(fwhm_arcmin=0), plane, output_beam=Beam(fwhm_arcmin=10))
        for noise in (0, 1e-6):
            values = y_map + rng.normal(0, noise, plane.size)
            yield (
                "clean: simulated y",
                partial(check_header_beam, values, plane, 10, "y", sky.valid),
            )
    for name, nside, fwhm_arcmin in (("planck", 128, 0), ("planck", 64, 0), ("wmap-1deg", 128, 60)):
        instrument = deepsep.load_instrument(name)
        for index in range(4):
            options = {"nside": nside, "fwhm_arcmin": fwhm_arcmin, "cosmologies": 1}
            sky = deepsep.simulate_sky(index, instrument=name, **options).sky
            maps = dict(zip(sky.bands, sky.uk_cmb, strict=True))
            for valid in (None, *draw_discs(sky.geometry, 5, rng)):
                yield (
                    "clean: simulated skies",
                    partial(check_instrument_beams, maps, instrument, sky.geometry, valid),
                )


def main() -> None:
    rng, case_counts, rejection_counts = np.random.default_rng(0), Counter[str](), Counter[str]()
    for generate_cases in (generate_simulated_cases, generate_wmap_cases, generate_planck_cases):
        for label, check in generate_cases(rng):
            case_counts[label] += 1
            try:
                check()
            except deepsep.InputError as error:
                rejection_counts[label] += 1
                if label.startswith("clean"):
                    print(label, error)
    for label, count in sorted(case_counts.items()):
        print(f"{label}: {rejection_counts[label]} of {count} rejected")


if __name__ == "__main__":
    main()
