"""Signatures, docstrings and validation of the public functions."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

import deepsep
from deepsep.options.clusters import ClusterOptions
from deepsep.options.keywords import accept_options
from deepsep.options.runs import SimulateFilesOptions
from deepsep.options.separate import SeparateOptions
from deepsep.options.spectrum import SpectrumOptions
from deepsep.options.validate import ValidateOptions

POSITIONAL_PARAMETERS = {
    "fetch": "names",
    "import_petroff": "prefix",
    "import_szu": "path",
    "measure_clusters": "y_map",
    "power_spectrum": "source",
    "predict_tiles": "maps",
    "run_demo": "out",
    "separate_cmb": "maps",
    "separate_y": "maps",
    "simulate_files": "out",
    "simulate_sky": "number",
    "train_cmb": "out",
    "train_sz": "out",
    "validate": "model",
}


def parse_arguments(options_class, *args, **kwargs):
    return accept_options(options_class)(lambda options: options)(*args, **kwargs)


@pytest.mark.parametrize(
    ("function_name", "keyword", "expected_keyword"),
    [
        ("separate_cmb", "fwhm", "fwhm_arcmin"),
        ("separate_y", "out_fwhm", "out_fwhm_arcmin"),
        ("separate_y", "quiet", "progress"),
        ("predict_tiles", "fwhm", "fwhm_arcmin"),
        ("power_spectrum", "apodize", "apodize_arcmin"),
        ("power_spectrum", "theta_max", "theta_max_deg"),
        ("measure_clusters", "aperture", "aperture_arcmin"),
        ("validate", "other_fwhm", "other_fwhm_arcmin"),
        ("validate", "real_map", "real_maps"),
        ("train_cmb", "fwhm", "fwhm_arcmin"),
        ("train_sz", "catalog", "catalogs"),
        ("simulate_sky", "fwhm", "fwhm_arcmin"),
        ("simulate_files", "format", "file_format"),
        ("run_demo", "quiet", "progress"),
        ("fetch", "miror", "mirror"),
    ],
)
def test_unknown_keyword_raises_input_error_with_suggestion(
    function_name, keyword, expected_keyword
):
    with pytest.raises(deepsep.InputError, match=f"'{keyword}'. Use {expected_keyword}."):
        getattr(deepsep, function_name)(**{keyword: 60})


@pytest.mark.parametrize(("function_name", "positional_name"), POSITIONAL_PARAMETERS.items())
def test_signature_has_one_positional_and_documented_keyword_only_parameters(
    function_name, positional_name
):
    function = getattr(deepsep, function_name)
    first, *others = inspect.signature(function).parameters.values()
    assert first.name == positional_name
    assert first.kind in (first.POSITIONAL_OR_KEYWORD, first.VAR_POSITIONAL)
    assert {parameter.kind for parameter in others} == {first.KEYWORD_ONLY}
    assert function.__doc__.count("Parameters\n----------") == 1
    assert all(f"\n{parameter.name} : " in function.__doc__ for parameter in (first, *others))


def test_objects_are_passed_on_unchanged():
    mask, catalog, path = np.ma.ones(12), Table(), Path("y.fits")
    options = parse_arguments(ClusterOptions, path, catalog=catalog, mask=mask)
    assert (options.y_map is path, options.catalog is catalog, options.mask is mask) == (True,) * 3
    assert parse_arguments(ValidateOptions, method=len).method is len
    model, paths = deepsep.load("planck-y"), iter(["a.fits"])
    options = parse_arguments(SeparateOptions, maps=paths, model=model)
    assert options.model is model
    assert list(options.maps) == ["a.fits"]


def test_numpy_scalars_are_accepted():
    keywords = {"lmax": np.int64(9), "fwhm_arcmin": np.float32(2), "nest": np.True_}
    options = parse_arguments(SpectrumOptions, "map.fits", **keywords)
    assert (options.lmax, options.fwhm_arcmin, options.nest) == (9, 2, True)


def test_none_counts_as_omitted():
    options = parse_arguments(SpectrumOptions, "map.fits", weights=None, bin_width=5)
    assert (options.weights, options.estimator_overrides) == ("uniform", {"bin_width": 5})
    options = parse_arguments(SimulateFilesOptions, "skies", signal="y", nside=8, dust=None)
    assert (options.target, options.overrides) == ("y", {"nside": 8})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bin_width": 0}, r"--bin-width \(bin_width\) must be at least 1, got 0"),
        ({"apodize_arcmin": -1}, r"\(apodize_arcmin\) must be from 0 to 3600, got -1"),
        ({"fwhm_arcmin": np.nan}, "fwhm_arcmin.*finite number, got nan"),
        ({"engine": "x"}, "--engine: expected 'namaster' or 'ducc0', got 'x'"),
        ({"mask": 3}, "--mask: expected path, ndarray or Separation, got 3"),
        ({"model": ["a"]}, "--model: expected name, path or Model"),
        ({"compare": "directory"}, "--compare: expected sequence of paths"),
        ({"theory_normalization": "Dl"}, "needs --theory"),
        ({"model": "planck-cmb", "weights": "log"}, "Drop --weights"),
    ],
)
def test_invalid_value_raises_input_error_naming_option_and_value(keywords, message):
    with pytest.raises(deepsep.InputError, match=message):
        deepsep.power_spectrum("map.fits", **keywords)


def test_simulate_rejects_unknown_design():
    with pytest.raises(deepsep.InputError, match="signal-preserving"):
        deepsep.simulate_sky(design="unknown")
