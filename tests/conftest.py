import http.server
import io
import logging
import os
import socket
import threading
import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if worker := os.environ.get("PYTEST_XDIST_WORKER"):  # Numba's cache has no lock
    os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / worker)
    # Each worker has one core, on which idle BLAS and OpenMP threads would spin.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import healpy as hp
import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from astropy.io import fits
from astropy.wcs import WCS

import deepsep
from benchmarks.shared import SHARED
from deepsep.cli import main
from deepsep.datasets.skies import build_simulator
from deepsep.io.training_config import load_sz_config
from deepsep.simulate.inject import inject_signal
from deepsep.sky.plane import Plane

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

CONNECT = socket.socket.connect


@pytest.fixture(autouse=True)
def block_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))


@pytest.fixture
def server(tmp_path, monkeypatch, block_network):
    """A directory that is served on loopback, which alone may be reached."""
    (directory := tmp_path / "served").mkdir()
    requested_names, truncated_names, sent_byte_counts = [], set(), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_names.append(self.path.lstrip("/"))

        def send_head(self):
            """Answer a range request as RFC 9110 does, with the content's CRC as the ETag."""
            path = Path(self.translate_path(self.path))
            if not (state.accepts_ranges and path.is_file()):
                return super().send_head()
            content, start = path.read_bytes(), 0
            etag = f'"{zlib.crc32(content)}"'
            if "Range" in self.headers and self.headers.get("If-Range", etag) == etag:
                start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            if start >= len(content):
                return self.send_error(416)
            self.send_response(206 if start else 200)
            self.send_header("ETag", etag)
            self.send_header("Content-Length", len(content) - start)
            self.end_headers()
            return io.BytesIO(content[start:])

        def copyfile(self, source, sink):
            body = source.read(100 if self.path.lstrip("/") in truncated_names else -1)
            sent_byte_counts.append(len(body))
            sink.write(body)

    def connect(self, address):
        assert address[0] == "127.0.0.1", "used the network"
        return CONNECT(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    for name in ("DEEPSEP_DATA", "DEEPSEP_MIRROR"):
        monkeypatch.delenv(name, raising=False)
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=directory)
    ) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{http_server.server_port}"
        state = SimpleNamespace(
            directory=directory,
            url=url,
            requested_names=requested_names,
            truncated_names=truncated_names,
        )
        state.sent_byte_counts, state.accepts_ranges = sent_byte_counts, False
        yield state
        http_server.shutdown()


@pytest.fixture(scope="session")
def shared():
    """The external test data. Tests skip without it, except in CI."""
    if not (SHARED / "reference").is_dir():
        abort = pytest.fail if os.environ.get("DEEPSEP_REQUIRE_SHARED") else pytest.skip
        abort(f"no external test data in {SHARED}; set DEEPSEP_SHARED")
    return SHARED


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture(scope="session")
def wmap():
    return deepsep.load_instrument("wmap-1deg")


@pytest.fixture(scope="session")
def wmap_sky():
    """A simulated sky on the packaged model's grid."""
    return deepsep.simulate_sky(instrument="wmap-1deg", nside=128)


@pytest.fixture(scope="session")
def small_sky():
    return deepsep.simulate_sky(instrument="wmap-1deg", nside=16, fwhm_arcmin=600)


@pytest.fixture(scope="session")
def tiny_config():
    """The configuration of a training run that takes seconds."""
    sizes = {"train_skies": 24, "validation_skies": 2, "test_skies": 3, "cosmologies": 1}
    return {"instrument": "wmap-1deg", "nside": 8, "batch": 2, "epochs": 4, **sizes}


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, tiny_config):
    return deepsep.train_cmb(tmp_path_factory.mktemp("run"), progress=False, **tiny_config)


@pytest.fixture
def write_map(tmp_path):
    """Write a map with healpy, and return its path."""

    def write_file(name, values, unit="uK_CMB", cards=(), **options):
        path = tmp_path / name
        options.setdefault("dtype", np.float64)
        hp.write_map(path, values, column_units=unit, extra_header=cards, overwrite=True, **options)
        return path

    return write_file


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return its status and what it printed."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, "".join(capsys.readouterr())

    yield run_command
    logging.getLogger("deepsep").handlers.clear()  # they hold this test's stream


@pytest.fixture(scope="session")
def hfi():
    return deepsep.load_instrument("planck-hfi")


@pytest.fixture(scope="session")
def make_wcs():
    def build_wcs(
        shape, arcmin=2.5, projection="TAN", center=(150, 40), axes=("RA--", "DEC-"), sign=-1
    ):
        wcs = WCS(naxis=2)
        wcs.wcs.ctype = [f"{axis}-{projection}" for axis in axes]
        wcs.wcs.crval, wcs.wcs.cdelt = center, [sign * arcmin / 60, arcmin / 60]
        wcs.wcs.crpix = [(shape[1] + 1) / 2, (shape[0] + 1) / 2]
        return wcs

    return build_wcs


@pytest.fixture(scope="session")
def hfi_patch():
    """A simulated patch of 150 x 150 pixels of 2.5 arcmin, with the bands' own beams, and its y."""
    simulator = build_simulator(load_sz_config(instrument="planck-hfi", cosmologies=1), 8)
    plane = Plane.build_square(150, 2.5).with_center(180, 55)
    components = (
        simulator.simulate_background(3 * 10**6, plane),
        simulator.simulate_signal_patch(1, plane, correlated=True),
    )
    return inject_signal(*components, fwhm_arcmin=10, corner=(0, 0), side=150)


@pytest.fixture
def hfi_images(hfi_patch):
    sky = hfi_patch.sky
    return dict(zip(sky.bands, sky.geometry.to_image(sky.uk_cmb.astype(float)), strict=True))


@pytest.fixture
def write_image(tmp_path):
    """Write an image with astropy, and return its path."""

    def write_file(name, values, wcs, *, extension=False, **cards):
        header = wcs.to_header()
        header.update(cards)
        extension_hdus = [fits.PrimaryHDU(), fits.ImageHDU(values, header)]
        fits.HDUList(extension_hdus if extension else [fits.PrimaryHDU(values, header)]).writeto(
            tmp_path / name
        )
        return tmp_path / name

    return write_file
