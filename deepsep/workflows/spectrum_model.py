"""`deepsep spectrum --model`: the inputs for which a model's bias correction is valid."""

import os
from functools import partial
from typing import Any

import numpy as np

from deepsep.io.bands import BandInputs, open_bands
from deepsep.io.component_maps import open_component_map
from deepsep.io.fits.headers import open_fits
from deepsep.io.maps import InputLayout, MapLike
from deepsep.io.results import read_provenance
from deepsep.io.spectrum_inputs import SpectrumInputs, open_spectrum_inputs
from deepsep.methods.band_swaps import check_input_distribution
from deepsep.methods.model import Model
from deepsep.methods.ood import compute_ood_score
from deepsep.options.spectrum import SpectrumOptions
from deepsep.preprocess.pipeline import preprocess_maps, read_sky
from deepsep.runtime.errors import InputError
from deepsep.sky.maps import Separation, SkyMaps
from deepsep.spectra.correction import BiasCorrection


def get_bias_correction(model: Model, lmax: int | None = None) -> BiasCorrection:
    """Get the correction of `model`, or raise `InputError` if it has none up to `lmax`."""
    correction = model.calibration.correction
    if model.metadata.target != "cmb":
        raise InputError(f"{model.name} is a model of y, expected a CMB model. Drop --model.")
    if correction is None:
        raise InputError(
            f"{model.name} has no bias correction. Fit one: deepsep validate {model.name} "
            "--store --out DIR."
        )
    if lmax is not None and lmax > correction.lmax:
        raise InputError(
            f"--lmax must be at most {correction.lmax}, where the bias correction of {model.name} "
            f"ends, got {lmax}."
        )
    return correction


def open_model_map(
    source: MapLike | Separation, model: Model, options: SpectrumOptions
) -> SpectrumInputs:
    """Open a map, and raise `InputError` unless `model` made it and its correction applies."""
    options.reject_options("--model defines the instrument", "instrument")
    inputs, grid = open_spectrum_inputs(source, options), model.metadata.grid
    if get_bias_correction(model).needs_dropout_samples:
        raise InputError(
            f"The bias correction of {model.name} (procedure paper) applies to dropout samples. "
            "Give the bands instead of the map, as for deepsep separate."
        )
    provenance = {"METHOD": source.method} if isinstance(source, Separation) else {}
    provenance |= read_provenance(source) if isinstance(source, str | os.PathLike) else {}
    if (
        inputs.raw_maps[0].geometry != grid.geometry
        or not np.isclose(inputs.beams[0].fwhm_arcmin, grid.fwhm_arcmin)
        or provenance.get("METHOD", model.method_label) != model.method_label
        or ("MODELID" in provenance and not model.matches_digest(provenance["MODELID"]))
    ):
        raise InputError(
            f"{inputs.source_names[0]} is not an output of {model.name}: expected {grid.geometry}, "
            f"a beam of {grid.fwhm_arcmin:.4g} arcmin, and the model's METHOD and MODELID in the "
            "header. Drop --model."
        )
    _check_in_distribution(source, inputs.source_names[0], model, options)
    return inputs


def predict_from_bands(
    bands: BandInputs | SkyMaps, model: Model, options: SpectrumOptions
) -> SpectrumInputs:
    """Predict the CMB map from `bands`, as `separate_cmb` does."""
    reason = "With band maps, --model defines the instrument, the beam and sigma"
    options.reject_options(reason, "beam", "sigma", "instrument")
    instrument, grid = model.metadata.instrument, model.metadata.grid
    layout, fwhm_arcmin = InputLayout.from_options(options), options.fwhm_arcmin
    raw_maps = open_bands(bands, instrument, layout, unit=options.unit, fwhm_arcmin=fwhm_arcmin)
    preprocessing: dict[str, Any] = {
        "instrument": instrument,
        "grid": grid,
        "has_dipole": options.solar_dipole,
    }
    memory_bytes = model.estimate_memory_bytes(grid)
    sky = read_sky(raw_maps, separation_memory_bytes=memory_bytes, **preprocessing)
    sampling = {name: getattr(options, name) for name in ("passes", "seed", "progress")}
    result = model.predict(sky, **sampling)
    check_input_distribution(model, result, raw_maps, partial(preprocess_maps, **preprocessing))
    _check_in_distribution(result, f"the map from bands {', '.join(raw_maps)}", model, options)
    needs_samples = get_bias_correction(model).needs_dropout_samples
    return SpectrumInputs(
        maps=[open_component_map(result)],
        beams=[grid.beam],
        source_names=[f"{name}={raw_map.source}" for name, raw_map in raw_maps.items()],
        band_maps=list(raw_maps.values()),
        sample_maps=partial(model.sample_maps, sky, **sampling) if needs_samples else None,
    )


def _has_ood_inputs(source: MapLike | Separation, model: Model) -> bool:
    """Test whether the band maps from which `model` made `source` were out of distribution."""
    if isinstance(source, Separation):
        score = compute_ood_score([source], model.calibration.input_statistics)
        return score is not None and score.is_ood
    if isinstance(source, np.ndarray):
        return False
    with open_fits(source) as hdus:
        return any(hdu.header.get("UNUSUAL") for hdu in hdus)


def _check_in_distribution(
    source: MapLike | Separation, name: str, model: Model, options: SpectrumOptions
) -> None:
    if not options.force_correction and _has_ood_inputs(source, model):
        raise InputError(
            f"The inputs of {name} are out of distribution for {model.name} (UNUSUAL = T), so its "
            "bias correction is not valid. Drop --model, or give --force-correction to apply it."
        )
