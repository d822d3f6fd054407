"""False rejection rates and miss rates of the checks on band maps.

python -m benchmarks.band_checks [dipole] [clean] [faults]

Each output line counts the outcomes for one family of inputs.
"""

import functools
import itertools
import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import healpy as hp
import numpy as np

import deepsep
from benchmarks.shared import COMA_FILES, COMMON_MASK, SHARED, WMAP_FILES
from deepsep.datasets.skies import build_simulator
from deepsep.io.bands import open_bands
from deepsep.io.training_config import load_sz_config
from deepsep.preprocess.dipole import compute_solar_dipole, detect_dipole
from deepsep.preprocess.pipeline import preprocess_maps
from deepsep.simulate.simulator import Simulator
from deepsep.sky import sed
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import Geometry, regrade_map
from deepsep.sky.instrument import FlatGrid, Grid, Instrument, build_grid, build_monochromatic_band
from deepsep.sky.maps import RawMap
from deepsep.sky.plane import Plane
from deepsep.sky.sphere import Sphere
from deepsep.sky.units import compute_uk_cmb_per_unit

# Frequency in GHz, FWHM in arcmin and noise in uK arcmin.
USER_INSTRUMENTS: dict[str, list[tuple[float, float, float]]] = {
    "three bands": [(95, 8, 20), (150, 6, 20), (220, 5, 80)],
    "two bands": [(90, 8, 30), (150, 6, 30)],
    "equal frequencies": [(90, 8, 10), (150, 6, 10), (150, 6, 25), (153, 6, 10), (280, 5, 50)],
    "noise-dominated": [(30, 20, 5000), (90, 8, 30), (150, 6, 3000), (220, 5, 60), (350, 5, 9e4)],
    "twelve bands": [(ghz, 10, 8) for ghz in np.geomspace(40, 400, 12)],
}


@dataclass(frozen=True)
class Case:
    """Maps (band, pixel) in `unit`, with no band or beam in their headers."""

    instrument: Instrument
    maps: np.ndarray
    geometry: Geometry
    unit: str = "uK_CMB"

    def select_bands(self, indices: np.ndarray) -> Case:
        """Return the case with only the bands at `indices`."""
        names = [self.instrument.band_names[index] for index in sorted(indices)]
        instrument = self.instrument.select_bands(names)
        return replace(self, instrument=instrument, maps=self.maps[sorted(indices)])

    def apply_mask(self, valid: np.ndarray) -> Case:
        """Return the case with NaN where `valid` is false."""
        return replace(self, maps=np.where(valid, self.maps, np.nan))

    def to_uk_cmb(self) -> Case:
        factors = np.array(
            [[compute_uk_cmb_per_unit(self.unit, band)] for band in self.instrument.bands]
        )
        return replace(self, maps=self.maps * factors, unit="uK_CMB")

    def find_error_message(self) -> str | None:
        """Return the message with which `preprocess_maps` rejects the maps, or None."""
        raw_maps = {
            name: RawMap("array", self.geometry, values.copy, unit=self.unit)
            for name, values in zip(self.instrument.band_names, self.maps, strict=True)
        }
        try:
            preprocess_maps(
                raw_maps, self.instrument, build_grid(self.geometry, 0), has_dipole=False
            )
        except deepsep.InputError as error:
            return str(error)
        return None


def replace_beams(instrument: Instrument, beams: tuple[Beam, ...]) -> Instrument:
    """Return `instrument` with one of `beams` for each band."""
    pairs = zip(instrument.bands, beams, strict=True)
    bands = tuple(band.model_copy(update={"beam": beam}) for band, beam in pairs)
    return instrument.model_copy(update={"bands": bands})


def build_instrument(name: str) -> Instrument:
    """Build an instrument of `USER_INSTRUMENTS`, or load a preset."""
    if name not in USER_INSTRUMENTS:
        return deepsep.load_instrument(name)
    bands = tuple(
        build_monochromatic_band(ghz, f"b{index}").model_copy(
            update={"beam": Beam(fwhm_arcmin=fwhm), "noise_uk_arcmin": noise}
        )
        for index, (ghz, fwhm, noise) in enumerate(USER_INSTRUMENTS[name])
    )
    return Instrument(name=name, bands=bands)


@functools.cache
def get_simulator(name: str) -> Simulator:
    config = load_sz_config(instrument="planck", cosmologies=1)
    return build_simulator(config, 8, build_instrument(name))


def simulate_case(name: str, sky_index: int, grid: Grid | FlatGrid) -> Case:
    simulator = get_simulator(name)
    sky = simulator.simulate_sky(sky_index, grid).sky
    return Case(
        replace_beams(simulator.instrument, sky.beams), sky.uk_cmb.astype(float), sky.geometry
    )


def simulate_sphere(name: str, sky_index: int, nside: int = 32) -> Case:
    return simulate_case(name, sky_index, Grid(nside=nside, fwhm_arcmin=7680 / nside))


def simulate_patch(name: str, sky_index: int) -> Case:
    """Simulate a patch of 2 to 13 degrees. Every fourth lies in the Galactic plane."""
    rng = np.random.default_rng(sky_index)
    latitude = (
        rng.uniform(-3, 3) if sky_index % 4 == 0 else np.degrees(np.arcsin(rng.uniform(-1, 1)))
    )
    plane = Plane.build_square(int(rng.choice([40, 96, 160, 256])), 3).with_center(
        rng.uniform(0, 360), latitude
    )
    return simulate_case(name, sky_index, FlatGrid(geometry=plane, fwhm_arcmin=10))


@functools.cache
def read_real_case(name: str) -> Case:
    """Read the real WMAP sky or Planck's real Coma field."""
    instrument = deepsep.load_instrument(name)
    raw_maps = list(open_bands(WMAP_FILES if "wmap" in name else COMA_FILES, instrument).values())
    maps = np.array([raw.read() for raw in raw_maps], float)
    return Case(instrument, maps, raw_maps[0].geometry, str(raw_maps[0].unit))


@functools.cache
def read_templates() -> list[tuple[np.ndarray, float]]:
    """Read real dust, synchrotron, spinning dust and free-free maps: uK_RJ at nside 64, and GHz."""

    def read_template(path: str) -> np.ndarray:
        return hp.ud_grade(hp.read_map(SHARED / "data" / path).clip(0).astype(float), 64)

    return [
        (
            read_template("templates/planck_545_256.fits.gz")
            * 1e6
            / sed.compute_mjy_sr_per_k_rj(545),
            545,
        ),
        (read_template("templates/STOCKERT+VILLA-ELISA_1420MHz_1_256.fits").clip(3000) * 1e3, 1.42),
        (read_template("pysm2/check3spinn_30p0_64.fits"), 30),
        (read_template("pysm2/check4freef_30p0_64.fits"), 30),
    ]


def build_template_sky(name: str, rng: np.random.Generator) -> Case:
    """Combine the real templates, with random SEDs beyond `BandModel`'s, and a random CMB."""
    sphere, beam = Sphere(64), Beam(fwhm_arcmin=120)
    instrument = build_instrument(name)
    (dust, _), (synchrotron, _), (spinning_dust, _), (free_free, _) = read_templates()
    index_map = hp.ud_grade(hp.read_map(SHARED / "data/templates/beta_dust_map_nside256.fits"), 64)
    dust_index, temperature_k = index_map + rng.uniform(-0.3, 0.4), rng.uniform(14, 26)
    radio_index, peak_ghz = rng.uniform(-3.3, -2.7), rng.uniform(17, 32)
    amplitudes = np.exp(rng.normal(0, 0.5, 4)) * (rng.uniform(size=4) > 0.15)
    cmb = sphere.synthesize_maps(
        get_simulator(name).draw_cmb_modes(int(rng.integers(1000)), sphere)
    )
    maps = []
    for band in instrument.bands:
        ghz = band.ghz
        blackbody = functools.partial(
            sed.compute_modified_blackbody_sed,
            spectral_index=dust_index,
            temperature_k=temperature_k,
        )
        spinning_dust_shape = np.exp(
            (np.log(30 / peak_ghz) ** 2 - np.log(ghz / peak_ghz) ** 2) / 0.5
        )
        components = [
            dust * blackbody(ghz, pivot_ghz=545) / blackbody(545, pivot_ghz=545),
            synchrotron * (ghz / 1.42) ** radio_index,
            spinning_dust * spinning_dust_shape * (30 / ghz) ** 2,
            free_free * (ghz / 30) ** -2.14,
        ]
        sky = cmb + amplitudes @ components / sed.compute_cmb_sed(ghz)
        noise = rng.normal(0, (band.noise_uk_arcmin or 0) / 55, sphere.size)
        maps.append(regrade_map(sky + noise, Beam(fwhm_arcmin=0), sphere, output_beam=beam))
    return Case(replace_beams(instrument, (beam,) * len(maps)), np.array(maps), sphere)


def draw_footprint(geometry: Geometry, rng: np.random.Generator) -> np.ndarray:
    """Draw a rectangle on an image, or a disc, a declination band or a Galactic cut on a sphere."""
    if isinstance(geometry, Plane):
        ranges = []
        for size in geometry.shape:
            length = int(size * rng.uniform(0.3, 1))
            ranges.append(np.roll(np.arange(size) < length, rng.integers(size - length + 1)))
        return np.outer(*ranges).ravel()
    vectors = geometry.compute_unit_vectors()
    axis = rng.normal(size=3)
    cosines = axis @ vectors / np.linalg.norm(axis)
    radius = max(np.radians(np.exp(rng.uniform(1.5, 4.4))), 8 * geometry.pixel_sr**0.5)
    sin_latitude = np.abs(vectors[2])
    choices = [cosines > np.cos(radius)] * 3 + [np.abs(cosines - 0.4) < 0.4]
    return [*choices, sin_latitude > rng.uniform(0.1, 0.8), sin_latitude < 0.2][rng.integers(6)]


def add_systematics(case: Case, rng: np.random.Generator) -> Case:
    """Add gain errors of up to 4 %, and 1/f noise of up to twice the nominal rms at its knee."""
    geometry, maps = case.geometry, case.maps * rng.uniform(0.96, 1.04, (len(case.maps), 1))
    ell = np.arange(geometry.lmax + 1).clip(1)
    for values, band in zip(maps, case.instrument.bands, strict=True):
        level = rng.uniform(0, 2) * np.radians((band.noise_uk_arcmin or 0) / 60)
        spectrum = level**2 * (1 + (rng.uniform(10, 200) / ell) ** 1.5)
        spectrum *= band.beam.compute_window(geometry.lmax) ** 2
        values += geometry.synthesize_maps(geometry.draw_gaussian_modes(spectrum, rng))
    return replace(case, maps=maps)


def vary_case(case: Case, count: int, rng: np.random.Generator) -> Iterator[Case]:
    """Yield `case`, then `count` variants with random footprints, systematics and band subsets."""
    yield case
    for _ in range(count):
        varied = add_systematics(case.to_uk_cmb(), rng) if rng.uniform() < 0.5 else case
        if rng.uniform() < 0.5:
            band_count = len(case.maps)
            varied = varied.select_bands(
                rng.permutation(band_count)[: rng.integers(2, band_count + 1)]
            )
        yield (
            varied.apply_mask(draw_footprint(case.geometry, rng)) if rng.uniform() < 0.8 else varied
        )


def generate_clean_cases(seed: int = 0) -> Iterator[tuple[str, Case]]:
    """Yield valid inputs, each with the name of its family."""
    rng = np.random.default_rng(seed)
    sky_indices = itertools.count(1000 * seed)
    for name in ("wmap-1deg", "planck", "planck-hfi", *USER_INSTRUMENTS):
        for nside in (8, 16, 32, 32, 32):
            for case in vary_case(simulate_sphere(name, next(sky_indices), nside), 5, rng):
                yield "simulated spheres", case
        for _ in range(0 if "wmap" in name else 5):
            for case in vary_case(simulate_patch(name, next(sky_indices)), 4, rng):
                yield "simulated patches", case
    for name in ("wmap-1deg",) * 8 + ("planck",) * 5 + ("three bands", "equal frequencies"):
        for case in vary_case(build_template_sky(name, rng), 5, rng):
            yield "real templates", case
    for name in ("wmap-1deg", "planck-hfi"):
        for case in vary_case(read_real_case(name), 40, rng):
            yield f"real {name}", case


def generate_invalid_cases() -> Iterator[tuple[str, str, Case]]:
    """Yield the family, label and case of swaps, cyclic shifts and K_RJ/K_CMB confusions."""
    wmap, coma = read_real_case("wmap-1deg"), read_real_case("planck-hfi")
    cases = {
        "WMAP": wmap,
        "WMAP, masked": wmap.apply_mask(hp.read_map(COMMON_MASK) > 0.5),
        "Coma in MJy/sr": coma,
        "Coma in K_CMB": coma.to_uk_cmb(),
        "simulated WMAP": simulate_sphere("wmap-1deg", 1, 64),
        "simulated Planck": simulate_sphere("planck", 1),
        "simulated Planck patch": simulate_patch("planck", 7),
    }
    for title, case in cases.items():
        names, indices = case.instrument.band_names, np.arange(len(case.maps))
        for i, j in itertools.combinations(indices, 2):
            order = np.where(indices == i, j, np.where(indices == j, i, indices))
            yield f"{title}: swaps", f"{names[i]}/{names[j]}", replace(case, maps=case.maps[order])
        for shift in (1, -1):
            shifted = replace(case, maps=np.roll(case.maps, shift, axis=0))
            yield f"{title}: cycles", str(shift), shifted
        for (index, band), sign in itertools.product(enumerate(case.instrument.bands), (1, -1)):
            if case.unit != "MJy/sr" and (factor := compute_uk_cmb_per_unit("uK_RJ", band)) > 1.09:
                gains = np.where(indices == index, factor**sign, 1)[:, None]
                label = f"{band.name} x {factor**sign:.3g}"
                yield f"{title}: K_RJ", label, replace(case, maps=gains * case.maps)


def count_false_rejections() -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for family, case in generate_clean_cases(seed=1):
        if message := case.find_error_message():
            print(f"{family}, {case.instrument.name} {case.instrument.band_names}: {message}")
        counts[family]["rejected" if message else "accepted"] += 1
    for family, count in counts.items():
        print(f"{family}: {dict(count)}")


def count_misses() -> None:
    for family, group in itertools.groupby(generate_invalid_cases(), key=lambda fault: fault[0]):
        messages = {label: case.find_error_message() for _, label, case in group}
        missed = [label for label, message in messages.items() if message is None]
        print(
            f"{family}: {len(messages) - len(missed)} of {len(messages)} rejected; missed {missed}"
        )


def count_dipole_detections(trial_count: int = 60) -> None:
    """Count dipole detections on real WMAP discs and simulated patches, with and without one."""
    rng, wmap = np.random.default_rng(1), read_real_case("wmap-1deg").to_uk_cmb()
    counts: dict[str, Counter[str]] = defaultdict(Counter)

    def record_outcomes(family: str, case: Case, valid: np.ndarray) -> None:
        dipole = compute_solar_dipole(case.geometry, "G")
        for has_dipole in (False, True):
            maps = zip(case.instrument.band_names, case.maps + has_dipole * dipole, strict=True)
            has_detection = detect_dipole(
                {name: (values, valid, case.geometry) for name, values in maps}, "G"
            )
            outcome = {None: "undecided", has_dipole: "correct"}.get(has_detection, "wrong")
            if has_detection is False and has_dipole and dipole[valid].std() < 5:
                outcome = "negligible"
            counts[f"{family}, {'with' if has_dipole else 'without'} the dipole"][outcome] += 1

    for radius_deg, _ in itertools.product((2, 4, 8, 16), range(trial_count)):
        valid = np.zeros(wmap.geometry.size, bool)
        valid[hp.query_disc(128, rng.normal(size=3), np.radians(radius_deg))] = True
        record_outcomes(f"WMAP, radius {radius_deg} deg", wmap, valid)
    for sky_index in range(trial_count):
        case = simulate_patch("three bands", sky_index)
        record_outcomes("simulated patches of 2 to 13 deg", case, np.ones(case.geometry.size, bool))
    for family, count in counts.items():
        print(f"{family}: {dict(count)}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parts = {
        "dipole": count_dipole_detections,
        "clean": count_false_rejections,
        "faults": count_misses,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
