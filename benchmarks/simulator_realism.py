"""Simulated skies against the real ones: maps, latitude profiles and power spectra.

python -m benchmarks.simulator_realism runs/realism.png
"""

import sys

import healpy as hp
import matplotlib.pyplot as plt
import numpy as np

import deepsep
from benchmarks.shared import SHARED, WMAP_FILES
from deepsep.io.fits.healpix import open_healpix_map
from deepsep.sky.beams import Beam
from deepsep.sky.geometry import compute_abs_sin_latitude, regrade_map
from deepsep.sky.sphere import Sphere
from deepsep.sky.units import compute_uk_cmb_per_unit

NSIDE = 128
SKY_COUNT = 12
LATITUDE_EDGES_DEG = np.array([0, 2, 5, 10, 20, 30, 50, 90])
ELL_EDGES = np.array([10, 20, 40, 80, 140, 200, 260, 320])
LATITUDE = np.degrees(np.arcsin(compute_abs_sin_latitude(Sphere(NSIDE), "G")))


def read_real_maps() -> dict[str, np.ndarray]:
    """Read WMAP's bands and two of Planck's, in uK_CMB with a beam of one degree."""
    maps = {band: 1e3 * open_healpix_map(path).read() for band, path in WMAP_FILES.items()}
    planck = deepsep.load_instrument("planck")
    for name, ordering in (("100", "RING"), ("857", "NESTED")):
        raw = open_healpix_map(SHARED / f"data/planck/HFI_SkyMap_{name}_128_R2.00_{ordering}.fits")
        band = planck.get_band(name)
        smoothed = regrade_map(
            raw.read(),
            band.beam,
            raw.geometry,
            output_geometry=Sphere(NSIDE),
            output_beam=Beam(fwhm_arcmin=60),
        )
        maps[name] = smoothed * compute_uk_cmb_per_unit(str(raw.unit), band)
    return maps


def simulate_maps(sky_index: int) -> dict[str, np.ndarray]:
    """Simulate the bands of `read_real_maps` for one sky."""
    maps: dict[str, np.ndarray] = {}
    for instrument, bands in (("wmap-1deg", None), ("planck", ["100", "857"])):
        options = {"instrument": instrument, "bands": bands, "nside": NSIDE, "fwhm_arcmin": 60}
        sky = deepsep.simulate_sky(sky_index, **options).sky
        maps |= dict(zip(sky.bands, sky.uk_cmb, strict=True))
    return maps


def compute_diagnostic_maps(maps: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Compute CMB-free band differences and two Planck bands, with a zero median at the poles."""
    pairs = [("K", "Ka"), ("Ka", "Q"), ("Q", "V"), ("W", "V")]
    result = {f"{first} - {second}": maps[first] - maps[second] for first, second in pairs}
    result |= {"100 GHz": maps["100"], "857 GHz": maps["857"]}
    return {name: values - np.median(values[LATITUDE > 60]) for name, values in result.items()}


def compute_latitude_profile(values: np.ndarray) -> np.ndarray:
    """Compute the mean absolute value in each bin of Galactic latitude."""
    latitude_bins = np.digitize(LATITUDE, LATITUDE_EDGES_DEG[1:-1])
    return np.bincount(latitude_bins, np.abs(values)) / np.bincount(latitude_bins)


def compute_amplitude_spectrum(values: np.ndarray) -> np.ndarray:
    """Compute the square root of the binned pseudo-D_l above about 25 degrees of latitude."""
    weight = np.sin(np.pi / 2 * np.clip((LATITUDE - 20) / 10, 0, 1)) ** 2
    cl = hp.anafast(weight * (values - np.average(values, weights=weight)), iter=0)
    ell = np.arange(len(cl))
    dl = ell * (ell + 1) * cl / (2 * np.pi * np.mean(weight**2))
    return np.sqrt(np.add.reduceat(dl, ELL_EDGES)[:-1] / np.diff(ELL_EDGES))


def main(figure_path: str) -> None:
    real = compute_diagnostic_maps(read_real_maps())
    simulated = [
        compute_diagnostic_maps(simulate_maps(sky_index)) for sky_index in range(SKY_COUNT)
    ]
    figure, axes = plt.subplots(len(real), 5, figsize=(20, 2.3 * len(real)), layout="constrained")
    projector = hp.projector.MollweideProj(xsize=600)
    print(f"Real over the median of {SKY_COUNT} simulated skies")
    print(f"Bin edges: |b| = {LATITUDE_EDGES_DEG.tolist()}; l = {ELL_EDGES.tolist()}")
    for row, name in zip(axes, real, strict=True):
        scale = np.median(np.abs(real[name]))
        skies = {"real": real, "simulated 0": simulated[0], "simulated 1": simulated[1]}
        for axis, (label, sky) in zip(row, skies.items(), strict=False):
            image = projector.projmap(sky[name], lambda *xyz: hp.vec2pix(NSIDE, *xyz))
            axis.imshow(np.arcsinh(image / scale), vmin=-1.5, vmax=6, origin="lower", cmap="magma")
            axis.set(title=f"{name}, {label}", xticks=[], yticks=[])
        for axis, measure, edges, statistic, x_label in (
            (row[3], compute_latitude_profile, LATITUDE_EDGES_DEG, "mean |T|", "|b| [deg]"),
            (row[4], compute_amplitude_spectrum, ELL_EDGES, "sqrt(D_l)", "l"),
        ):
            simulated_values = np.array([measure(sky[name]) for sky in simulated])
            real_values = measure(real[name])
            centers = (edges[1:] + edges[:-1]) / 2
            axis.semilogy(centers, simulated_values.T, color="0.7")
            axis.semilogy(centers, real_values, color="C3", marker="o")
            axis.set(
                title="real (red), simulated (gray)", xlabel=x_label, ylabel=f"{statistic} [uK]"
            )
            print(
                f"{name:8} {statistic:9}",
                np.round(real_values / np.median(simulated_values, axis=0), 2),
            )
    figure.savefig(figure_path, dpi=90)


if __name__ == "__main__":
    main(sys.argv[1])
