"""The readers accept the external data files without modification."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

from deepsep.io.catalog.reader import read_catalog
from deepsep.io.maps import open_raw_map
from deepsep.io.reference_spectra import read_theory_spectrum
from deepsep.io.response_curves import read_bandpass, read_beam
from deepsep.runtime.errors import InputError


def assert_map_matches_healpy(path):
    raw, expected = open_raw_map(path), hp.read_map(path)
    is_missing = (expected == np.float32(hp.UNSEEN)) | (expected == -32768)
    if "mask" in path.name or "hits" in path.name:
        raw = raw.keep_fill_values()
    assert np.array_equal(raw.read(), np.where(is_missing, np.nan, expected), equal_nan=True)
    assert is_missing.sum() == {"STOCK": 47, "akari": 37}.get(path.name[:5], 0)


def assert_polarization_is_rejected(directory):
    for path in directory.iterdir():
        with pytest.raises(InputError, match="STOKES_Q, STOKES_U"):
            open_raw_map(path)


def assert_image_matches_astropy(path):
    np.testing.assert_array_equal(open_raw_map(path).read(), fits.getdata(path).ravel())


def assert_catalog_is_read(path):
    if path.name.startswith("sptecs"):  # its r500 is in degrees, which it does not state
        with pytest.raises(InputError, match="r500"):
            read_catalog(path)
    else:
        assert len(read_catalog(path).rows_with_position) in (182, 685, 1560, 1653, 1743, 4195)


def assert_theory_is_read(path):
    assert 5000 < read_theory_spectrum(path)[220] < 6500


def assert_beam_is_read(path):
    assert 4 < read_beam(path).fwhm_arcmin < 10


def assert_rimo_is_read(path):
    ghz = 70 if "LFI" in path.name else 143
    assert abs(np.dot(*read_bandpass(path, ghz).sample_transmission()) - ghz) < 2


def test_readers_accept_every_external_file(shared):
    assertions = {
        "coma/*": assert_image_matches_astropy,
        "catalogues/*": assert_catalog_is_read,
        "*/COM_PowerSpect*": assert_theory_is_read,
        "*/Bl_T*": assert_beam_is_read,
        "*/*RIMO*": assert_rimo_is_read,
        "*/d1s1": assert_polarization_is_rejected,
        "*/*.fits*": assert_map_matches_healpy,
    }
    paths = [path for path in shared.glob("data/*/*") if path.parent.name != "pixel-windows"]
    # No command reads these files.
    unused_patterns = ("*.hdr.txt", "polarization/Cls_*", "polarization/cl_*")
    for path in (path for path in paths if not any(map(path.match, unused_patterns))):
        next(assertion for pattern, assertion in assertions.items() if path.match(pattern))(path)
    assert len(paths) > 40
