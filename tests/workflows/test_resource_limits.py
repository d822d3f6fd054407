"""Inputs that exceed a size limit, and runs that exceed the available memory or disk space."""

import gzip
import shutil
import tracemalloc

import numpy as np
import pytest
from astropy.io import fits

import deepsep
from deepsep.io.catalog.reader import read_catalog
from deepsep.io.maps import open_raw_map
from deepsep.runtime import resources
from deepsep.runtime.errors import InputError


def build_table_header(row_count, **cards):
    columns = [fits.Column(name, "E") for name in ("RA", "DEC")]
    header = fits.BinTableHDU.from_columns(columns).header
    header.update(NAXIS2=row_count, **cards)
    return fits.PrimaryHDU().header.tostring() + header.tostring()


def build_image_header(side):
    header = fits.PrimaryHDU(np.ones((1, 1))).header
    header.update(NAXIS1=side, NAXIS2=side, CTYPE1="RA---TAN", CTYPE2="DEC--TAN", CDELT1=1e-4)
    return header.tostring()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("read", "header", "message"),
    [
        (open_raw_map, build_table_header(12 * 4**14, NSIDE=2**14, ORDERING="RING"), "up to 8192"),
        (
            open_raw_map,
            build_table_header(10**10, NSIDE=8, ORDERING="RING", INDXSCHM="EXPLICIT"),
            "768 pixels",
        ),
        (read_catalog, build_table_header(10**9), "1 to 1000000"),
    ],
    ids=["nside", "numbered pixels", "rows"],
)
def test_oversized_table_header_is_rejected_before_allocation(
    tmp_path, compress, read, header, message
):
    (path := tmp_path / "huge.fits").write_bytes(compress(header.encode() + bytes(2880)))
    tracemalloc.start()
    with pytest.raises(InputError, match=f"huge.fits.*{message}"):
        read(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5e7


@pytest.mark.parametrize(("compress", "message"), [(bytes, "truncated"), (gzip.compress, "memory")])
def test_huge_image_header_is_rejected_before_allocation(tmp_path, compress, message):
    (path := tmp_path / "huge.fits").write_bytes(
        compress(build_image_header(10**6).encode() + bytes(2880))
    )
    (catalog := tmp_path / "catalog.csv").write_text("ra,dec\n1,2\n")
    with pytest.raises(InputError, match=message):
        deepsep.measure_clusters(path, catalog=catalog, fwhm_arcmin=10)


def test_row_band_and_sky_counts_are_limited(tmp_path, cli):
    (path := tmp_path / "many.csv").write_text("ra,dec\n" + "1,2\n" * 1_100_000)
    with pytest.raises(InputError, match="over 1000000 rows"):
        read_catalog(path)
    band = "[[bands]]\nname = 'b{}'\nghz = 90\nbeam_file = 'unread'\nnoise_uk_arcmin = 1\n"
    (path := tmp_path / "many.toml").write_text("".join(map(band.format, range(65))))
    with pytest.raises(InputError, match="at most 64"):
        deepsep.load_instrument(path)
    assert "1 to 1000000" in cli("simulate", "--count", 10**12, "--out", tmp_path / "skies")[1]


@pytest.fixture
def commands(small_sky, write_map):
    sky, cards = small_sky.sky, [("FWHM", 600)]
    bands = [
        f"{n}={write_map(n, m, cards=cards)}" for n, m in zip(sky.bands, sky.uk_cmb, strict=True)
    ]
    return [
        ["simulate", "--nside", 4],
        ["simulate", "--format", "tfrecord", "--signal", "y"],
        ["train", "cmb"],
        ["train", "sz", "--preset", "paper"],
        ["validate", "planck-cmb", "--save-skies"],
        ["separate", "cmb", *bands, "--method", "nilc", "--instrument", "wmap-1deg"],
    ]


@pytest.mark.parametrize("resource", ["memory", "disk"])
def test_command_exceeding_a_resource_limit_exits_before_writing(
    cli, commands, tmp_path, monkeypatch, resource
):
    if resource == "memory":
        monkeypatch.setenv(resources.MEMORY_VARIABLE, "0.1")
    else:
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for arguments in commands:
        status, output = cli(*arguments, "--out", tmp_path / "out")
        assert (status, f"B of {resource}" in output, (tmp_path / "out").exists()) == (
            2,
            True,
            False,
        )


def test_command_logs_its_estimate_and_a_rerun_needs_no_disk(cli, commands, tmp_path):
    first_run, rerun = (cli(*commands[0], "--out", tmp_path / "out")[1] for _ in range(2))
    assert ["GiB of memory" in first_run, "GB of disk" in first_run, "disk" in rerun] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_cgroup_limit_bounds_the_memory(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"2:cpu,cpuacct:/\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("123456\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(resources, "_PROCESS_CGROUPS_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    assert resources.get_memory_limit_bytes() == 123456
