"""Paths of the external data: real maps and catalogs, and the outputs of reference programs."""

import os
from pathlib import Path

SHARED = Path(os.environ.get("DEEPSEP_SHARED", Path(__file__).resolve().parents[2] / "shared"))

WMAP_FILES = {
    band: SHARED / f"data/wmap/wmap_band_smth_imap_r7_9yr_{band}_v5.fits"
    for band in ("K", "Ka", "Q", "V", "W")
}
COMMANDER = SHARED / "data/planck/map_commander_nside_128.fits"
COMMON_MASK = SHARED / "data/planck/com_mask_cutoff_0.9_nside_128.fits"

COMA_FILES = [
    SHARED / f"data/coma/map2048_{ghz:04d}_0000.fits" for ghz in (100, 143, 217, 353, 545, 857)
]
MILCA = SHARED / "data/coma/map2048_MILCA_Coma_20deg_G.fits"
PSZ2 = SHARED / "data/catalogues/HFI_PCCS_SZ-union_R2.08.fits"
MCXC = SHARED / "data/catalogues/mcxc.fits"

PLANCK_TT = SHARED / "data/planck/COM_PowerSpect_CMB-TT-full_R3.01.txt"
PLANCK_THEORY = PLANCK_TT.with_name(
    "COM_PowerSpect_CMB-base-plikHM-TTTEEE-lowl-lowE-lensing-minimum-theory_R3.01.txt"
)
