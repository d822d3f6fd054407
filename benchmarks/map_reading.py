"""Error rates of the fill-value and ordering checks, on clean maps and on corrupted copies.

python -m benchmarks.map_reading

It takes under a minute of CPU time.
"""

from collections import Counter
from collections.abc import Iterator

import healpy as hp
import numpy as np
import scipy
from astropy.wcs import WCS

import deepsep
from benchmarks.shared import SHARED
from deepsep.io.maps import InputLayout, open_raw_map
from deepsep.runtime.errors import InputError

type NamedMaps = Iterator[tuple[str, np.ndarray]]

RNG = np.random.default_rng(0)
IMAGE_WCS = WCS({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": -0.03, "CDELT2": 0.03})


def read_array(values: np.ndarray, *, nest: bool = False) -> np.ndarray | None:
    """Return the values as a command reads them, or None if they are rejected."""
    try:
        return open_raw_map(values, InputLayout(nest, wcs=IMAGE_WCS)).read().reshape(values.shape)
    except InputError:
        return None


def generate_real_maps() -> NamedMaps:
    """Yield each temperature map and image in the external data, and cutouts of the images."""
    for directory in ("wmap", "planck", "coma", "pysm2", "templates", "polarization"):
        for path in sorted((SHARED / "data" / directory).glob("*.fits*")):
            if any(word in path.name for word in ("mask", "Cls", "hits")):
                continue
            raw = open_raw_map(path).keep_fill_values()
            values = raw.read().reshape(raw.geometry.shape)
            values[values == -32768] = np.nan  # Stockert's documented missing pixels
            yield path.name, values
            for side in (16, 64, 200) if values.ndim == 2 else ():
                row, column = RNG.integers(0, 512 - side, 2)
                yield (
                    f"{path.name}, {side} pixels",
                    values[row : row + side, column : column + side],
                )


def generate_simulated_maps() -> NamedMaps:
    """Yield simulated bands and Gaussian fields, also quantized, upgraded and partly invalid."""
    for nside in (16, 32, 64):
        item = deepsep.simulate_sky(instrument="wmap-1deg", nside=nside, fwhm_arcmin=7200 / nside)
        for name, values in zip(
            ("CMB", *item.sky.bands), (item.truth, *item.sky.uk_cmb), strict=True
        ):
            label = f"{name} at nside {nside}"
            yield label, values
            yield f"{label}, integers", np.rint(values).astype(np.int32)
            yield f"{label}, upgraded", hp.ud_grade(values, 2 * nside)
            yield (
                f"{label}, northern cap",
                np.where(np.arange(len(values)) < len(values) // 5, values, np.nan),
            )
    for sigma in (1, 2, 4, 8):
        image = scipy.ndimage.gaussian_filter(RNG.normal(size=(200, 300)), sigma)
        image *= 100 / image.std()
        yield f"image smoothed by {sigma}", image
        yield f"image smoothed by {sigma}, offset", image + 5000
        yield f"image smoothed by {sigma}, integers", np.rint(image).astype(np.int16)


def paint_sources(distances: np.ndarray, profile: str, *, signed: bool) -> np.ndarray:
    """Sum profiles that are 0 beyond a radius; `distances` (source, ...) is in pixels."""
    result = np.zeros(distances.shape[1:])
    for distance in distances:
        x = distance / RNG.uniform(2, 14)
        shape = {"beta": 1 / (1 + 25 * x**2) ** 1.5, "gaussian": np.exp(-2 * x**2), "flat": 1}
        amplitude = RNG.lognormal(-11, 1) * (RNG.choice([-1, 1]) if signed else 1)
        result += np.where(x < 1, amplitude * shape[profile], 0)
    return result


def generate_maps_with_real_zeros() -> NamedMaps:
    """Yield noiseless maps of sources, on the sphere and on images."""
    vectors, grid = np.array(hp.pix2vec(64, np.arange(49152))), np.indices((200, 300))
    for count in (1, 5, 60):
        centers = vectors[:, RNG.integers(0, 49152, count)]
        on_sphere = np.arccos((centers.T @ vectors).clip(-1, 1)) / hp.nside2resol(64)
        positions = RNG.uniform(0, 200, (count, 2, 1, 1))
        for distances in (on_sphere, np.linalg.norm(grid - positions, axis=1)):
            for profile in ("beta", "gaussian", "flat"):
                for signed in (False, True):
                    label = f"{count} {profile} sources, {signed=}, {distances.ndim - 1}-D"
                    yield label, paint_sources(distances, profile, signed=signed)
            yield f"{count} single pixels", np.sum(distances < 0.7, axis=0) * 1e3
    yield "zeros", np.zeros(3072)


def generate_unstructured_maps() -> NamedMaps:
    """Yield noise and zonal maps, whose ordering cannot always be determined."""
    for nside in (8, 16, 32, 64, 128):
        pixels = np.arange(hp.nside2npix(nside))
        x, _, z = hp.pix2vec(nside, pixels)
        white = RNG.normal(size=len(pixels))
        yield f"white noise at nside {nside}", white
        yield f"uneven noise at nside {nside}", white * np.exp(2 * x)
        yield f"high-pass noise at nside {nside}", white - hp.smoothing(white, 1.5 / nside, iter=0)
        yield (
            f"ring offsets at nside {nside}",
            white + RNG.normal(0, 3, 4 * nside)[hp.pix2ring(nside, pixels)],
        )
        yield f"z at nside {nside}", z + 2
        yield f"latitude cut at nside {nside}", (np.abs(z) > 0.35) * 1.0
        yield f"base pixels at nside {nside}", hp.ud_grade(RNG.uniform(size=12), nside)


def generate_masks() -> NamedMaps:
    for path in sorted(SHARED.glob("data/*/*")):
        if "mask" in path.name or "hits" in path.name:
            yield path.name, open_raw_map(path).keep_fill_values().read()


def generate_footprints(shape: tuple[int, ...]) -> NamedMaps:
    """Yield boolean maps of unobserved pixels."""
    if len(shape) == 1:
        x, _, z = hp.pix2vec(hp.npix2nside(shape[0]), np.arange(shape[0]))
    else:
        z, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    yield "edge", z < -0.5
    yield "outside a cap", x < 0.4
    yield "band", np.abs(z) < 0.3
    yield "disc", np.hypot(x - 0.3, z - 0.5) < 0.3


def main() -> None:
    case_counts: Counter[str] = Counter()
    error_counts: Counter[str] = Counter()

    def record_outcome(test: str, name: str, is_correct: object) -> None:
        case_counts[test] += 1
        if not is_correct:
            error_counts[test] += 1
            print(f"{test}: {name}")

    groups = {
        "sky": (*generate_simulated_maps(), *generate_real_maps()),
        "other": (*generate_maps_with_real_zeros(), *generate_unstructured_maps()),
    }
    for group, maps in groups.items():
        for name, values in maps:
            result = read_array(values)
            record_outcome(
                "clean map changed",
                name,
                np.array_equal(result, values, equal_nan=True) if result is not None else False,
            )
            if values.ndim == 1:
                nested = hp.reorder(values, r2n=True)
                record_outcome(
                    "clean NESTED map rejected", name, read_array(nested, nest=True) is not None
                )
            if group == "other":
                continue
            if values.ndim == 1:
                record_outcome(
                    "wrong ordering accepted", f"{name}, NESTED", read_array(nested) is None
                )
                record_outcome(
                    "wrong ordering accepted",
                    f"{name}, RING",
                    read_array(values, nest=True) is None,
                )
            is_valid = ~np.isnan(values)
            for footprint_name, is_unobserved in generate_footprints(values.shape):
                if (is_unobserved & is_valid).any() and (~is_unobserved & is_valid).any():
                    result = read_array(np.where(is_unobserved & is_valid, 0, values))
                    is_masked = result is not None and np.isnan(result[is_unobserved]).all()
                    record_outcome("zero region kept", f"{name}, {footprint_name}", is_masked)
            is_unobserved = np.zeros(values.shape, bool)
            is_unobserved.flat[RNG.choice(values.size, 9, replace=False)] = True
            for sentinel in (-999, -9999, -32768, 1e20):
                result = read_array(np.where(is_unobserved, sentinel, values.astype(float)))
                is_exact = result is not None and np.array_equal(
                    np.isnan(result), is_unobserved | ~is_valid
                )
                record_outcome("sentinel kept", f"{name}, {sentinel}", is_exact)
    for name, values in generate_masks():
        nested = hp.reorder(values, r2n=True)
        for is_nested, pixels in ((False, values), (True, nested)):
            for nest in (False, True):
                try:
                    is_accepted = (
                        open_raw_map(pixels, InputLayout(nest)).keep_fill_values().read()
                        is not None
                    )
                except InputError:
                    is_accepted = False
                test = (
                    "clean mask rejected" if nest == is_nested else "mask's wrong ordering accepted"
                )
                record_outcome(test, f"{name}, {nest=}", is_accepted == (nest == is_nested))
    for test, total in case_counts.items():
        print(f"{test}: {error_counts[test]} of {total}")


if __name__ == "__main__":
    main()
