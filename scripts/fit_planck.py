"""Refit the beams and bandpasses of the packaged Planck instrument and models.

python scripts/fit_planck.py DIRECTORY

DIRECTORY holds these files of Planck's 2018 release: LFI_RIMO_R3.31.fits, HFI_RIMO_R3.00.fits and
Bl_T_R3.01_fullsky_{100x100,...,857x857}.fits. The script rewrites the fitted keys in
deepsep/instruments/planck.toml, and the instrument in each Planck model.
"""

import re
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.polynomial.chebyshev import chebfit
from scipy.optimize import nnls

import deepsep
from deepsep.io.response_curves import read_bandpass, read_beam
from deepsep.io.versions import read_record
from deepsep.methods.storage import ModelMetadata
from deepsep.sky import sed
from deepsep.sky.bandpass import Bandpass
from deepsep.sky.beams import Beam, BeamShape
from deepsep.sky.instrument import Band

PACKAGE_DIRECTORY = Path(deepsep.__file__).parent

COEFFICIENT_COUNT = 10
# The smallest B_l that is fitted. LFI's Monte Carlo windows level off near 0.01.
MIN_WINDOW = {"LFI": 0.02, "HFI": 0.01}

# The knots divide a bandpass at these fractions of its integral.
KNOT_QUANTILES = (1e-4, 2e-3, 0.02, 0.15, 0.5, 0.85, 0.98, 0.998, 0.9999)
CO_LINES_GHZ = 115.271 * np.arange(1, 10)
MIN_LINE_TRANSMISSION = 0.01  # of the peak; a line below it is outside the band
CONSTRAINT_WEIGHT = 1e3


def read_measured(directory: Path, band: Band) -> tuple[np.ndarray, Bandpass]:
    """Read a band's measured B_l, from l = 0 on, and its measured bandpass."""
    if band.ghz < 90:
        beam_path = rimo_path = directory / "LFI_RIMO_R3.31.fits"
    else:
        beam_path = directory / f"Bl_T_R3.01_fullsky_{band.name}x{band.name}.fits"
        rimo_path = directory / "HFI_RIMO_R3.00.fits"
    return np.array(read_beam(beam_path, band.ghz).table), read_bandpass(rimo_path, band.ghz)


def fit_beam_shape(window: np.ndarray, band: Band) -> BeamShape:
    """Fit ln(B_l / G_l) by least squares, with most weight at low l and where B_l is large."""
    lmax = int(np.argmax(window < MIN_WINDOW["LFI" if band.ghz < 90 else "HFI"]) or len(window)) - 1
    ell, window = np.arange(lmax + 1), window[: lmax + 1]
    log_ratio = np.log(window / Beam(fwhm_arcmin=band.beam.fwhm_arcmin).compute_window(lmax))
    weights = window**0.75 / np.sqrt(ell + 10)
    coefficients = chebfit(2 * ell / lmax - 1, log_ratio, COEFFICIENT_COUNT - 1, w=weights)
    return BeamShape(lmax=lmax, coefficients=coefficients.round(6).tolist())


def compute_intensities(ghz: np.ndarray, band: Band) -> np.ndarray:
    """Compute the SEDs, of shape (SED, frequency), whose band averages the fit must preserve."""
    rayleigh_jeans = sed.compute_mjy_sr_per_k_rj(ghz)
    cmb = rayleigh_jeans * sed.compute_cmb_sed(ghz)
    # The SZ spectrum crosses zero, so it is offset by a multiple of the CMB's.
    offset_sz = rayleigh_jeans * sed.compute_thermal_sz_sed(ghz) + 6 * cmb
    dust = rayleigh_jeans * sed.compute_modified_blackbody_sed(ghz, 1.55, 19.6, band.ghz)
    return np.array([np.ones_like(ghz), 1 / ghz, rayleigh_jeans, cmb, offset_sz, dust])


def fit_bandpass(measured: Bandpass, band: Band) -> Bandpass:
    """Fit a piecewise-linear, non-negative transmission with a dozen knots.

    It is the nearest to the measured one in the least-squares sense among those with the same
    band averages of `compute_intensities`, and the same transmission at each CO line within
    the band. At the other lines it is zero.
    """
    ghz, weights = measured.sample_transmission()
    quantiles = np.interp(KNOT_QUANTILES, np.cumsum(weights), ghz)
    lines = CO_LINES_GHZ[(quantiles[0] < CO_LINES_GHZ) & (quantiles[-1] > CO_LINES_GHZ)]
    knots = np.union1d(quantiles.round(2), lines.round(3))
    grid = np.linspace(knots[0], knots[-1], 4001)
    basis = np.array([np.interp(grid, knots, unit) for unit in np.eye(len(knots))])

    area = np.trapezoid(np.clip(measured.transmission, 0, None), measured.ghz)
    density = np.interp(grid, measured.ghz, measured.transmission).clip(0) / area
    averages = np.trapezoid(compute_intensities(grid, band)[:, None] * basis, grid)
    expected_averages = compute_intensities(ghz, band) @ weights
    at_lines = np.array([np.interp(lines, grid, function) for function in basis]).T / density.max()
    expected_at_lines = np.interp(lines, measured.ghz, measured.transmission) / area / density.max()

    is_within = expected_at_lines > MIN_LINE_TRANSMISSION
    is_free = ~np.isin(knots, lines[~is_within].round(3))

    norm = np.linalg.norm(density)
    constraints = np.vstack([averages / expected_averages[:, None], at_lines[is_within]])
    targets = np.concatenate([np.ones(len(averages)), expected_at_lines[is_within]])
    transmission = np.zeros(len(knots))
    transmission[is_free] = nnls(
        np.vstack([basis.T / norm, CONSTRAINT_WEIGHT * constraints])[:, is_free],
        np.concatenate([density / norm, CONSTRAINT_WEIGHT * targets]),
    )[0]
    transmission = (transmission / transmission.max()).round(6)
    return Bandpass(ghz=knots.tolist(), transmission=transmission.tolist())


def format_array(key: str, values: Iterable[float]) -> str:
    """Format a TOML array, wrapped at 100 columns."""
    text = f"{key} = [{', '.join(f'{value:.7g}' for value in values)}]"
    return textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False) + "\n"


def update_preset(directory: Path) -> None:
    """Replace the fitted keys, which end each band's table, and keep all else in the file."""
    path = PACKAGE_DIRECTORY / "instruments/planck.toml"
    header, *tables = path.read_text().split("\n[[bands]]\n")
    for index, band in enumerate(deepsep.load_instrument("planck").bands):
        window, measured = read_measured(directory, band)
        shape, bandpass = fit_beam_shape(window, band), fit_bandpass(measured, band)
        tables[index] = (
            re.sub(r"(?s)beam_shape\..*", "", tables[index])
            + f"beam_shape.lmax = {shape.lmax}\n"
            + format_array("beam_shape.coefficients", shape.coefficients)
            + format_array("bandpass.ghz", bandpass.ghz)
            + format_array("bandpass.transmission", bandpass.transmission)
        )
    path.write_text("\n[[bands]]\n".join([header, *tables]))


def update_models() -> None:
    """Replace the instrument in each packaged Planck model by the current preset."""
    for path in PACKAGE_DIRECTORY.glob("models/planck-*/model.json"):
        metadata = read_record(ModelMetadata, path)
        instrument = deepsep.load_instrument(metadata.instrument.name)
        metadata.model_copy(update={"instrument": instrument}).write_json(path)


if __name__ == "__main__":
    update_preset(Path(sys.argv[1]))
    update_models()
