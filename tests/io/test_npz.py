"""Checksums and required keys of `.npz` archives."""

import numpy as np
import pytest

from deepsep.io.npz import load_npz, save_npz
from deepsep.runtime.errors import InputError

# Larger than zipfile's read buffer, so that the header is parsed before the checksum is known.
VALUES = np.arange(9000.0)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_load_npz_matches_numpy(tmp_path, save):
    expected = {"b": VALUES, "a": np.asfortranarray(VALUES.reshape(90, 100)), "text": np.array("x")}
    save(path := tmp_path / "arrays.npz", **expected)
    actual = load_npz(path, ["a"], "invalid")
    assert list(actual) == list(expected)
    np.testing.assert_equal(actual, expected)
    assert actual["b"].flags.writeable
    with pytest.raises(InputError, match=r"arrays\.npz: invalid"):
        load_npz(path, ["c"], "invalid")


@pytest.mark.parametrize(
    ("original", "corrupt"),
    [
        (b"(9000,)", b"(1000,)"),
        (b"(9000,)", b"(9900,)"),
        (b"(9000,)", b"(9000,("),
        (b"<f8", b"<f4"),
        (b"<f8", b",f8"),
        (VALUES[-1].tobytes(), bytes(8)),
    ],
)
def test_load_npz_rejects_corrupt_header_or_data(tmp_path, original, corrupt):
    save_npz(path := tmp_path / "arrays.npz", {"values": VALUES})
    path.write_bytes(path.read_bytes().replace(original, corrupt))
    with pytest.raises(InputError, match=r"arrays\.npz: invalid"):
        load_npz(path, [], "invalid")
