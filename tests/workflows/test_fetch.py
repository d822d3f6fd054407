"""`deepsep fetch` against a server on the loopback interface."""

import hashlib
import re
import signal
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from astropy.io import fits

import deepsep
from deepsep.io.data_manifest import load_data_manifests

CONTENT = bytes(range(256)) * 40


@pytest.fixture
def manifest_path(server, tmp_path):
    """A data manifest of one served file with a checksum, and two FITS files without one."""
    (server.directory / "a=1.bin").write_bytes(CONTENT)
    for number in range(2):
        fits.writeto(server.directory / f"sky{number:05d}.fits", np.ones((99, 99)))
    (path := tmp_path / "manifest.toml").write_text(
        f"credit = 'A survey'\nsource = '{server.url}'\n"
        f"[[files]]\nname = 'a=1.bin'\nsha256 = '{hashlib.sha256(CONTENT).hexdigest()}'\n"
        "[[files]]\nname = 'sky{n}.fits'\ncount = 2\n"
    )
    return path


def test_fetch_downloads_once_with_progress_and_credit(cli, server, manifest_path, tmp_path):
    status, output = cli("fetch", manifest_path)
    paths = sorted((tmp_path / "cache/data").iterdir())
    assert (status, [path.name for path in paths]) == (0, server.requested_names)
    assert paths[0].read_bytes() == CONTENT
    assert all(text in output for text in (str(paths[2]), "100%", "A survey", "for 2 of the"))
    assert deepsep.fetch(manifest_path) == paths
    assert len(server.requested_names) == 3


def test_fetch_replaces_corrupt_file_only_in_cache(cli, server, manifest_path, tmp_path):
    checksummed_path, fits_path, _ = deepsep.fetch(manifest_path, progress=False)
    checksummed_path.write_bytes(CONTENT[::-1])
    fits_path.write_bytes(fits_path.read_bytes()[:9000])
    deepsep.fetch(manifest_path, progress=False)
    assert server.requested_names[3:] == [checksummed_path.name, fits_path.name]
    assert checksummed_path.read_bytes() == CONTENT
    (user_path := tmp_path / checksummed_path.name).write_text("user data")
    status, output = cli("fetch", manifest_path, "--out", tmp_path)
    assert (status, user_path.read_text(), "Move or delete it" in output) == (2, "user data", True)


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        ("a=1.bin", lambda server, path: path.write_bytes(CONTENT[::-1]), "checksum"),
        ("a=1.bin", lambda server, path: path.unlink(), "404"),
        ("sky00000.fits", lambda server, path: path.write_text("<p>Log in"), "not a complete FITS"),
    ],
)
def test_fetch_discards_invalid_download(
    cli, server, manifest_path, tmp_path, name, corrupt_file, message
):
    corrupt_file(server, server.directory / name)
    status, output = cli("fetch", manifest_path, "--out", tmp_path / "data", "--quiet")
    assert (status, name in output, message in output) == (2, True, True)
    assert {path.name for path in (tmp_path / "data").iterdir()} <= {"a=1.bin"} - {name}


@pytest.mark.parametrize("name", ["a=1.bin", "sky00000.fits"])
@pytest.mark.parametrize(("accepts_ranges", "repeated_byte_count"), [(True, 0), (False, 100)])
def test_interrupted_download_resumes(
    cli, server, manifest_path, tmp_path, name, accepts_ranges, repeated_byte_count
):
    output_directory, server.accepts_ranges = tmp_path / "data", accepts_ranges
    server.truncated_names.add(name)
    status, output = cli("fetch", manifest_path, "--out", output_directory, "--quiet")
    assert (status, name in output, "Run again" in output) == (2, True, True)
    assert not (output_directory / name).exists()

    server.truncated_names.clear()
    assert cli("fetch", manifest_path, "--out", output_directory)[0] == 0
    expected = {path.name: path.read_bytes() for path in server.directory.iterdir()}
    assert {path.name: path.read_bytes() for path in output_directory.iterdir()} == expected
    assert sum(server.sent_byte_counts) == sum(map(len, expected.values())) + repeated_byte_count


def test_download_restarts_if_remote_file_changed(cli, server):
    name, server.accepts_ranges = load_data_manifests()["szu"].files[0].name, True
    (server.directory / name).write_bytes(CONTENT)
    server.truncated_names.add(name)
    assert cli("fetch", "szu", "--mirror", server.url)[0] == 2
    server.truncated_names.clear()
    (server.directory / name).write_bytes(CONTENT[::-1])
    (path,) = deepsep.fetch("szu", mirror=server.url, progress=False)
    assert path.read_bytes() == CONTENT[::-1]


def test_download_killed_before_rename_is_not_repeated(server, manifest_path, monkeypatch):
    server.accepts_ranges = True
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            deepsep.fetch(manifest_path, progress=False)
    paths = deepsep.fetch(manifest_path, progress=False)
    assert paths[0].read_bytes() == CONTENT
    assert sum(server.sent_byte_counts) == sum(path.stat().st_size for path in paths)


def test_github_urls_are_pinned_to_commits():
    urls = [
        file.build_url()
        for data_set in load_data_manifests().values()
        for file in data_set.iterate_files()
    ]
    revisions = [url.split("/")[5] for url in urls if "github" in url]
    assert len(revisions) > 20
    assert [name for name in revisions if not re.fullmatch("[0-9a-f]{40}", name)] == []


def test_fetch_offline_explains_failure_and_returns_cached_files(cli, server, manifest_path):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        mirror = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        status, output = cli("fetch", manifest_path, "--mirror", mirror)
        assert (status, "offline" in output, "manually" in output) == (2, True, True)
        deepsep.fetch(manifest_path, progress=False)
        assert cli("fetch", manifest_path, "--mirror", mirror)[0] == 0


def test_fetch_lists_names_and_rejects_path_outside_directory(cli, manifest_path):
    assert all(name in cli("fetch")[1] for name in ("planck-pr3", "planck-pr4", "han", "wmap"))
    assert cli("fetch", "--list", "han")[1].split()[7].endswith("/00007/tsz_148ghz_00007.fits")
    assert "planck-pr3" in cli("fetch", "pr5")[1]
    manifest_path.write_text(manifest_path.read_text().replace("a=1.bin", "../a.bin"))
    assert cli("fetch", manifest_path)[0] == 2


def test_manifest_checksums_match_exactly_the_reference_files(shared, server):
    available_names = []
    for file in (
        file for data_set in load_data_manifests().values() for file in data_set.iterate_files()
    ):
        local_paths = list(shared.rglob(file.name))
        assert (file.entry.sha256 is not None, bool(file.credit)) == (bool(local_paths), True)
        if local_paths:
            (server.directory / file.name).symlink_to(local_paths[0])
            available_names.append(file.name)
    assert (
        len(deepsep.fetch(*available_names, mirror=server.url, progress=False))
        == len(available_names)
        > 20
    )


@pytest.mark.parametrize("body", [b"", b"<!DOCTYPE html><p>Log in", b"PK\3\4 cut short"])
def test_fetch_rejects_placeholder_without_checksum(cli, server, body):
    (server.directory / load_data_manifests()["szu"].files[0].name).write_bytes(body)
    assert "was discarded" in cli("fetch", "szu", "--mirror", server.url)[1]


def test_fetch_rejects_data_set_larger_than_free_disk_space(cli, server, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=5e9))
    assert "10.7 GB of disk" in cli("fetch", "planck-pr3", "--mirror", server.url)[1]
    assert not server.requested_names
