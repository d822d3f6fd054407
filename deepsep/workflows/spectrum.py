"""`deepsep spectrum`: estimate the bandpowers of one map, or the cross-spectrum of two."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from deepsep.io.atomic_writes import write_files_atomically
from deepsep.io.fits.columns import check_columns_used
from deepsep.io.maps import InputLayout, open_raw_map
from deepsep.io.npz import save_npz
from deepsep.io.output_paths import check_output_directory
from deepsep.io.reference_spectra import read_bandpowers, read_theory_columns
from deepsep.io.spectrum_inputs import SpectrumInputs, open_spectrum_inputs
from deepsep.io.text.tables import write_ecsv
from deepsep.methods.model import Model, load
from deepsep.options.keywords import accept_options
from deepsep.options.spectrum import SpectrumOptions
from deepsep.report.spectrum import render_spectrum_report
from deepsep.runtime.errors import InputError
from deepsep.sky.maps import SkyMaps
from deepsep.spectra.bandpowers import Bandpowers, estimate_bandpowers
from deepsep.spectra.config import resolve_config
from deepsep.spectra.coupling import select_engine
from deepsep.spectra.resources import check_spectrum_resources
from deepsep.workflows.spectrum_model import get_bias_correction, open_model_map, predict_from_bands

_OUTPUT_FILES = ("bandpowers.ecsv", "windows.npz", "report.html")


@accept_options(SpectrumOptions)
def power_spectrum(options: SpectrumOptions) -> Bandpowers:
    """Estimate the angular power spectrum of a masked temperature map or Compton-y map.

    The result is binned ``D_l = l (l + 1) C_l / (2 pi)``, with the mask, the beam and the HEALPix
    pixel window deconvolved. An image gives a flat-sky spectrum. An auto-spectrum includes the
    noise bias unless `model` corrects it; a cross-spectrum of maps with independent noise has none.

    Returns
    -------
    Bandpowers
        The table of bandpowers, their window functions and covariance, and the pixel weights.

    Raises
    ------
    InputError
        If an option or a file is invalid, if the unit or the beam is unknown or contradicts the
        map, or if the mask leaves too little sky for the bins.

    Notes
    -----
    The fitted monopole and dipole (for an image, the mean) are subtracted, and the map is
    multiplied by the apodized weights. Its pseudo-spectrum has the expectation::

        <pseudo-C_l> = sum_l' M_ll' B_l'^2 C_l'

    where M is the mode-coupling matrix of the weights, and B_l is the product of the beam and the
    pixel window. MASTER inverts the binned M for a D_l that is constant in each bin. PolSpice
    divides the correlation function of the map by that of the weights.

    The covariance is that of the improved narrow-kernel approximation for the measured spectrum,
    plus a term for leakage through sharp mask edges and, for y maps and frequency maps, the
    measured trispectrum. It excludes beam and calibration uncertainties.

    Consecutive calls with equal weights, beams and bins reuse the coupling matrices.
    """
    engine, model = select_engine(options.engine), options.model
    if model is not None and not isinstance(model, Model):
        model = load(model)
    correction = get_bias_correction(model, options.lmax) if model else None
    config = resolve_config(
        options.estimator_overrides, correction.estimator_config if correction else None
    )
    layout = InputLayout.from_options(options)
    raw_mask = None if options.mask is None else open_raw_map(options.mask, layout)
    comparisons = {str(path): read_bandpowers(path) for path in options.compare or ()}
    if options.theory is not None:
        read_theory_columns(options.theory)  # fail before the maps are processed
    if options.out is not None:
        input_paths = [options.theory, options.beam, *comparisons]
        check_output_directory(options.out, _OUTPUT_FILES, input_paths)

    inputs = _open_inputs(options, model)
    sigma_maps = [component_map.sigma for component_map in inputs.maps]
    check_columns_used(options.column, [raw_mask, *inputs.band_maps, *inputs.raw_maps, *sigma_maps])
    for path, table in comparisons.items():
        if (target := table.meta.get("signal", inputs.target)) != inputs.target:
            raise InputError(
                f"--compare {path} has bandpowers of {target}, expected {inputs.target}. Drop it."
            )
    check_spectrum_resources(inputs.raw_maps, config.lmax)
    result, geometry, theory = estimate_bandpowers(
        inputs,
        raw_mask,
        config,
        options,
        engine=engine,
        correction=correction,
        model_name=model.name if model else None,
    )
    if options.out is not None:
        table_path, arrays_path, report_path = (Path(options.out, name) for name in _OUTPUT_FILES)
        arrays = {"windows": result.windows, "covariance": result.covariance}
        write_files_atomically(
            {
                table_path: partial(write_ecsv, result.table),
                arrays_path: partial(save_npz, arrays=arrays),
                report_path: render_spectrum_report(result, geometry, theory, comparisons),
            }
        )
    return result


def _open_inputs(options: SpectrumOptions, model: Model | None) -> SpectrumInputs:
    """Open ``options.source`` as one map, or as the band maps from which `model` predicts one."""
    source = options.source
    if isinstance(source, list | tuple) and len(source) == 1:
        (source,) = source
    if isinstance(source, Mapping | list | tuple | SkyMaps):
        if model is None:
            raise InputError(
                "Expected one map, got several. Give a second map with --cross, or separate band "
                "maps with --model."
            )
        return predict_from_bands(source, model, options)
    if model is None:
        return open_spectrum_inputs(source, options)
    return open_model_map(source, model, options)
