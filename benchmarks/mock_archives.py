"""Mock archives: simulated bands in the file layout of Planck's PR3 and PR4 releases."""

from pathlib import Path

import healpy as hp
import numpy as np
from astropy.io import fits

from deepsep.preprocess.dipole import compute_solar_dipole
from deepsep.sky.geometry import regrade_map
from deepsep.sky.maps import SkyMaps
from deepsep.sky.sphere import Sphere

_POLARIZED_COLUMNS = ["I_STOKES", "Q_STOKES", "U_STOKES", "HITS"]
_POLARIZED_COLUMNS += ["II_COV", "IQ_COV", "IU_COV", "QQ_COV", "QU_COV", "UU_COV"]
_UNPOLARIZED_COLUMNS = ["I_STOKES", "HITS", "II_COV"]
_MJY_SR_PER_K = {545: 58.04, 857: 2.268}  # the published values, not deepsep's


def get_file_name(ghz: int, release: int) -> str:
    """Return the archive's file name for a band of release 3 or 4."""
    if ghz < 100:
        return (
            f"LFI_SkyMap_{ghz:03d}{'-BPassCorrected' * (release == 3)}_1024_R{release}.00_full.fits"
        )
    return f"HFI_SkyMap_{ghz}_2048_R{'3.01' if release == 3 else '4.00'}_full.fits"


def write_band(path: Path, k_cmb: np.ndarray, ghz: int, release: int) -> None:
    """Write a RING map in K_CMB as an archive file. All columns but I_STOKES are constant."""
    names = _UNPOLARIZED_COLUMNS if ghz in _MJY_SR_PER_K else _POLARIZED_COLUMNS
    values, unit = hp.reorder(k_cmb, r2n=True), "K_CMB" if ghz < 100 or release == 4 else "Kcmb"
    variance_unit = f"{unit}^2"
    if release == 3 and ghz in _MJY_SR_PER_K:
        values, unit, variance_unit = values * _MJY_SR_PER_K[ghz], "MJy/sr", "(Mjy/sr)^2"
    rows = np.ones(len(values), [(name, ">i4" if name == "HITS" else ">f4") for name in names])
    rows["I_STOKES"], rows["II_COV"] = values, 1e-9
    table = fits.BinTableHDU(rows, name="FREQ-MAP")
    for column in table.columns:
        column.unit = {"STOKES": unit, "COV": variance_unit}.get(column.name.rpartition("_")[2])
    table.header.update(
        PIXTYPE="HEALPIX",
        POLCCONV="COSMO",
        COORDSYS="GALACTIC",
        ORDERING="NESTED",
        NSIDE=hp.npix2nside(len(values)),
        FIRSTPIX=0,
        LASTPIX=len(values) - 1,
        FILENAME=path.name,
        BAD_DATA=hp.UNSEEN,
        FREQ=f"{ghz:03d}",
        UNITFREQ="GHz",
    )
    table.writeto(path, overwrite=True)


def write_archives(directories: dict[int, Path], sky: SkyMaps, lfi_nside: int) -> None:
    """Write `sky`, whose bands have their native beams, to the directory of each release.

    The LFI bands are written at `lfi_nside`. Release 4 includes the solar dipole.
    """
    for name, values, beam in zip(sky.bands, sky.uk_cmb, sky.beams, strict=True):
        geometry = Sphere(lfi_nside) if int(name) < 100 else sky.geometry
        uk_cmb = regrade_map(values, beam, sky.geometry, output_geometry=geometry, output_beam=beam)
        for release, directory in directories.items():
            directory.mkdir(parents=True, exist_ok=True)
            k_cmb = 1e-6 * (
                uk_cmb + compute_solar_dipole(geometry, "G") if release == 4 else uk_cmb
            )
            write_band(directory / get_file_name(int(name), release), k_cmb, int(name), release)
