"""Columns, extensions, weights, frames, ordering and band names of input maps."""

import logging

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from deepsep.io.bands import open_bands
from deepsep.io.fits.columns import VARIANCE_COLUMNS, check_columns_used
from deepsep.io.fits.healpix import open_healpix_map
from deepsep.io.maps import InputLayout, open_raw_map
from deepsep.preprocess.reproject import rotate_mask
from deepsep.runtime.errors import InputError

LAYERS = np.random.default_rng(0).normal(size=(9, 192))
IMAGE_SHAPE = (12, 16)


@pytest.fixture
def write_layers(tmp_path, write_map, make_wcs):
    """Write named maps as the columns of a table or as image extensions."""

    def write(container, names, layers=LAYERS, name_keyword="EXTNAME", **cards):
        if container == "table":
            columns = list(layers[: len(names)])
            return write_map("table.fits", columns, cards=list(cards.items()), column_names=names)
        hdus = fits.HDUList([] if names[0] == "PRIMARY" else [fits.PrimaryHDU()])
        for name, values in zip(names, layers, strict=False):
            header = make_wcs(IMAGE_SHAPE).to_header()
            header.update(cards | ({} if name == "PRIMARY" else {name_keyword: name}))
            hdus.append(fits.ImageHDU(values.reshape(IMAGE_SHAPE), header))
        hdus.writeto(tmp_path / "image.fits", overwrite=True)
        return tmp_path / "image.fits"

    return write


for_each_container = pytest.mark.parametrize("container", ["table", "image"])


@for_each_container
@pytest.mark.parametrize(
    ("names", "index"),
    [
        (["TEMPERATURE", "N_OBS"], 0),
        (["HITS", "CMB_MAP", "CMB_MAP_RMS"], 1),
        (["FULL", "FIRST", "LAST"], 0),
        (["Stokes Q", "Stokes U", "Stokes I"], 2),
        (["NOISE", "Y", "SIGMA"], 1),
        (["UNKNOWN1"], 0),
        (["MASK"], 0),
        (["Q"], 0),
    ],
)
def test_unambiguous_layer_is_read(write_layers, container, names, index):
    np.testing.assert_array_equal(
        open_raw_map(write_layers(container, names)).read(), LAYERS[index]
    )


@for_each_container
@pytest.mark.parametrize(
    "names", [["NOISE", "CMB_MAP"], ["CMB", "Y"], ["Q_STOKES", "U_STOKES"], ["GAL020", "GAL040"]]
)
def test_ambiguous_layers_need_column(write_layers, container, names):
    path = write_layers(container, names)
    with pytest.raises(InputError, match=f"{path.name}.*{', '.join(names)}.*--column"):
        open_raw_map(path)
    column = ["other", names[1].lower()]
    raw = open_raw_map(path, InputLayout(column=column))
    np.testing.assert_array_equal(raw.read(), LAYERS[1])
    check_columns_used(column[1], [raw, None])
    with pytest.raises(InputError, match="--column OTHER"):
        check_columns_used(column, [raw, None])


def test_primary_image_is_read_unless_an_extension_is_a_candidate(write_layers):
    path = write_layers("image", ["PRIMARY", "NOISE", "WEIGHT"])
    np.testing.assert_array_equal(open_raw_map(path).read(), LAYERS[0])
    with pytest.raises(InputError, match="PRIMARY, CMB_MAP"):
        open_raw_map(write_layers("image", ["PRIMARY", "CMB_MAP"]))


def test_one_of_several_tables_is_selected_by_name(tmp_path):
    header = fits.Header({"NSIDE": 4, "ORDERING": "RING"})
    tables = [fits.BinTableHDU(Table({"T": LAYERS[i]}), header, f"HM{i}") for i in (1, 2)]
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(path := tmp_path / "a.fits")
    with pytest.raises(InputError, match=r"HM1, HM2.*--column"):
        open_raw_map(path)
    raw = open_raw_map(path, InputLayout(column="hm2"))
    assert (raw.column, raw.read().tolist()) == ("HM2", LAYERS[2].tolist())


def test_variance_is_not_taken_from_temperature_column(write_layers):
    path = write_layers("table", ["TEMPERATURE", "NOISE_VAR"])
    with pytest.raises(InputError, match="variance_column"):
        open_healpix_map(path, VARIANCE_COLUMNS)
    np.testing.assert_array_equal(
        open_healpix_map(path, VARIANCE_COLUMNS, "noise_var").read(), LAYERS[1]
    )


def test_intensity_of_iqu_is_read_and_logged(write_layers, write_image, make_wcs, caplog):
    cube, wcs = LAYERS[:3].reshape(3, *IMAGE_SHAPE), make_wcs(IMAGE_SHAPE)
    descending = {"CTYPE3": "STOKES", "CRVAL3": 3, "CRPIX3": 1, "CDELT3": -1}
    for source in (
        write_layers("table", ["I_STOKES", "Q_STOKES", "U_STOKES"]),
        write_image("act.fits", cube, wcs),
        write_image("act.fits.gz", cube[None], wcs),
        write_image("uqi.fits", cube[::-1], wcs, **descending),
        cube,
    ):
        caplog.clear()
        with caplog.at_level(logging.INFO, "deepsep"):
            np.testing.assert_array_equal(
                open_raw_map(source, InputLayout(wcs=wcs)).read(), LAYERS[0]
            )
        assert "Q and U are unused" in caplog.text


@pytest.mark.parametrize(
    ("plane_count", "cards", "message"),
    [
        (3, {"CTYPE3": "FREQ"}, "cube.*FREQ"),
        (6, {}, "cube"),
        (2, {"CTYPE3": "STOKES", "CRVAL3": 2}, "no temperature"),
    ],
)
def test_other_cubes_are_rejected(write_image, make_wcs, plane_count, cards, message):
    cube = LAYERS[:plane_count].reshape(-1, *IMAGE_SHAPE)
    with pytest.raises(InputError, match=message):
        open_raw_map(write_image("a.fits", cube, make_wcs(IMAGE_SHAPE), **cards))


def test_tile_compressed_image_is_read(tmp_path, make_wcs):
    values, header = LAYERS[0].reshape(IMAGE_SHAPE), make_wcs(IMAGE_SHAPE).to_header()
    hdu = fits.CompImageHDU(values, header, compression_type="GZIP_2", quantize_level=0)
    hdu.writeto(path := tmp_path / "a.fits.fz")
    np.testing.assert_array_equal(open_raw_map(path).read(), LAYERS[0])


@for_each_container
def test_weighted_map_is_divided_by_its_weights(write_layers, rng, container):
    weight = rng.uniform(0.5, 1.5, 192) * (np.arange(192) > 20)
    layers = [weight * LAYERS[0], weight]
    path = write_layers(container, ["T", "TT"], layers, "POLTYPE", WEIGHTED=True)
    np.testing.assert_allclose(open_raw_map(path).read(), np.where(weight > 0, LAYERS[0], np.nan))
    with pytest.raises(InputError, match="WEIGHTED = T"):
        open_raw_map(write_layers(container, ["T"], layers, WEIGHTED=True))
    path = write_layers(container, ["T", "TT"], WEIGHTED=False)
    np.testing.assert_array_equal(open_raw_map(path).read(), LAYERS[0])


@for_each_container
def test_polarized_weight_matrix_is_inverted(write_layers, rng, container):
    factors = rng.normal(size=(192, 3, 8))
    matrices = factors @ factors.mT
    layers = [*np.einsum("pij,jp->ip", matrices, LAYERS[:3]), *matrices[:, *np.triu_indices(3)].T]
    names = ["T", "Q", "U", "TT", "TQ", "TU", "QQ", "QU", "UU"]
    path = write_layers(container, names, layers, WEIGHTED=True)
    np.testing.assert_allclose(open_raw_map(path).read(), LAYERS[0])


@pytest.mark.parametrize(
    ("cards", "frame"),
    [
        ({"COORDREF": "Equatorial"}, "C"),
        ({"SKYCOORD": "Celestial"}, "C"),
        ({"COORDTYP": "ecliptic"}, "E"),
        ({"COORDSYS": "CEL", "COORDREF": "Equatorial (J2000)"}, "C"),
        ({"RADESYS": "ICRS"}, "C"),
        ({"COORDSYS": "G", "RADESYS": "ICRS", "FRAME": 12}, "G"),
        ({"COORDSYS": "unknown"}, None),
    ],
)
def test_frame_is_read_from_any_keyword(write_layers, cards, frame):
    assert open_raw_map(write_layers("table", ["T"], **cards)).frame == frame


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ({"COORDSYS": "G", "COORDREF": "Equatorial"}, "COORDSYS.*COORDREF"),
        ({"COORDREF": "Local"}, "COORDREF"),
        ({"COORDSYS": "C", "EQUINOX": 1950.0}, "B1950"),
    ],
)
def test_conflicting_or_unsupported_frame_is_rejected(write_layers, cards, message):
    with pytest.raises(InputError, match=message):
        open_raw_map(write_layers("table", ["T"], **cards))


def test_rotate_mask_moves_the_galactic_pole():
    vectors = np.array(hp.pix2vec(32, np.arange(12288)))
    sin_latitude = hp.ang2vec(192.8595, 27.1283, lonlat=True) @ vectors  # in equatorial coordinates
    smooth = rotate_mask(open_raw_map((1 + vectors[2]) / 2, InputLayout(frame="G")), "C")
    assert smooth.frame == "C"
    np.testing.assert_allclose(smooth.read(), (1 + sin_latitude) / 2, atol=1e-3)
    binary = rotate_mask(open_raw_map(vectors[2] > 0.5, InputLayout(frame="G")), "C").read()
    is_near_edge = np.abs(sin_latitude - 0.5) < 0.04
    assert set(binary) == {0, 1}
    np.testing.assert_array_equal(binary[~is_near_edge], sin_latitude[~is_near_edge] > 0.5)
    assert rotate_mask(open_raw_map(vectors[2] > 0.5), "C").frame is None


@pytest.mark.parametrize("map_type", ["sky", "noisy sky", "partial sky", "mask"])
@pytest.mark.parametrize("nest", [False, True])
def test_wrong_ordering_is_rejected(write_map, rng, map_type, nest):
    sky = hp.smoothing(rng.normal(size=12288), np.radians(6), iter=0)
    ring = {
        "sky": sky,
        "noisy sky": sky + rng.normal(0, sky.std(), len(sky)),
        "partial sky": np.where(np.arange(len(sky)) < 3000, sky, np.nan),
        "mask": (hp.smoothing(sky, np.radians(20), iter=0) > 0) * 1.0,
    }[map_type]
    values = hp.reorder(ring, r2n=True) if nest else ring
    np.testing.assert_array_equal(
        open_raw_map(values, InputLayout(nest)).keep_fill_values().read(), ring
    )
    with pytest.raises(InputError, match=f"array: nest={not nest}.*nest={nest}"):
        open_raw_map(values, InputLayout(not nest)).keep_fill_values().read()
    with pytest.raises(InputError, match=r"a\.fits: ORDERING"):
        open_raw_map(write_map("a.fits", values, nest=not nest)).read()


@pytest.mark.parametrize("nside", [8, 64])
def test_noise_and_zonal_maps_pass_ordering_check(rng, nside):
    pixels = np.arange(12 * nside**2)
    white_noise, rings = rng.normal(size=len(pixels)), hp.pix2ring(nside, pixels)
    high_pass = white_noise - hp.smoothing(white_noise, 1.5 / nside, iter=0)
    for values in (
        white_noise,
        high_pass,
        white_noise + rng.normal(0, 3, 4 * nside)[rings],
        1.0 * rings,
    ):
        np.testing.assert_array_equal(open_raw_map(values).read(), values)
        np.testing.assert_array_equal(
            open_raw_map(hp.reorder(values, r2n=True), InputLayout(nest=True)).read(), values
        )


@pytest.mark.parametrize("names", [["TEMPERATURE"], ["TEMPERATURE", "N_OBS"], ["MAP", "HITS"]])
def test_explicit_scheme_without_index_column(write_layers, names):
    path = write_layers("table", names)
    fits.setval(path, "INDXSCHM", value="EXPLICIT", ext=1)
    np.testing.assert_array_equal(open_raw_map(path).read(), LAYERS[0])
    fits.setval(path, "NSIDE", value=8, ext=1)
    with pytest.raises(InputError, match="INDXSCHM"):
        open_raw_map(path).read()


@pytest.mark.parametrize(("name", "band"), [("f100", "100"), ("F143", "143"), ("f220", "217")])
def test_frequency_name_selects_band(write_map, hfi, wmap, name, band):
    labeled_path = write_map("a.fits", LAYERS[0], cards=[("BAND", name)])
    unlabeled_path = write_map("b.fits", LAYERS[0])
    assert list(open_bands([labeled_path], hfi)) == [band]
    assert open_bands([f"{name}={unlabeled_path}"], hfi, unit={name: "mK"})[band].unit == "mK"
    assert list(open_bands({"f090": unlabeled_path}, wmap)) == ["W"]
    with pytest.raises(InputError, match="f600"):
        open_bands({"f600": unlabeled_path}, hfi)
