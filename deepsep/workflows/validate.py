"""``deepsep validate``: test a model, an ILC or a user's function against the ILC baselines."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from deepsep.io.atomic_writes import replace_file_atomically
from deepsep.io.output_paths import check_output_directory, check_output_files, lock_directory
from deepsep.methods.model import Model, load
from deepsep.methods.storage import CALIBRATION_FILE, Calibration, find_model_directory
from deepsep.options.keywords import accept_options
from deepsep.options.training import SIMULATOR_KEYS
from deepsep.options.validate import ValidateOptions
from deepsep.report.validation import VALIDATION_FILES, write_validation_files
from deepsep.runtime.errors import InputError
from deepsep.spectra.correction import BiasCorrection
from deepsep.validation.bandpowers import try_fit_correction
from deepsep.validation.baselines import tune_baselines
from deepsep.validation.external_maps import wrap_user_function
from deepsep.validation.inputs import ValidationInputs
from deepsep.validation.resources import check_validation_resources
from deepsep.validation.sky_factory import FIRST_ROBUSTNESS_SKY_INDEX
from deepsep.validation.suite import RealSkyData, ValidationSuite, run_suite
from deepsep.validation.task import NILC, PIXEL_ILC, MethodUnderTest
from deepsep.validation.trained_model import simulate_ood_reference, wrap_model


@dataclass(frozen=True)
class ValidationResult:
    """The result of `validate`.

    Attributes
    ----------
    passed
        Whether every applicable check passed.
    numbers
        The content of ``scores.json``.
    report
        The path of ``report.html``, or None if `out` was not given.
    """

    passed: bool
    numbers: dict[str, Any]
    report: Path | None


@accept_options(ValidateOptions)
def validate(options: ValidateOptions) -> ValidationResult:
    """Test a model or a `method` on simulated skies and, if given, on real maps.

    The checks cover the residual relative to the needlet ILC, the coverage of the predicted
    uncertainty, the response to injected signals, robustness, and foreground residuals.

    Returns
    -------
    ValidationResult
        The verdict and the metrics. A failed check does not raise an exception.
    """
    model = load(options.model) if isinstance(options.model, str | os.PathLike) else options.model
    if model is not None:
        options.check_target(model.metadata.target)
    store_directory = find_model_directory(model.name) if model and options.store else None
    inputs = ValidationInputs(model, options)
    _check_outputs(model, options, inputs, store_directory)
    real_data = inputs.read_real_data()
    inputs.check_external_maps()

    # NumPy's idle BLAS threads spin, and would take half of the cores from TensorFlow.
    with threadpool_limits(1, "blas"), ExitStack() as stack:
        sky_directory = report = None
        if options.out is not None:
            stack.enter_context(lock_directory(Path(options.out)))
            if options.save_skies:
                sky_directory = stack.enter_context(
                    replace_file_atomically(Path(options.out, "skies"))
                )
        suite = _build_suite(model, options, inputs, real_data)
        cases = inputs.iterate_cases(sky_directory)
        result = run_suite(suite, cases, inputs.test_sky_count, progress=options.progress)
        result.numbers["label"] = (
            f"The model {model.name}" if model else suite.method_under_test.name
        )
        if options.out is not None:
            configuration = _describe_configuration(model, options, inputs, suite)
            report = write_validation_files(Path(options.out), result, configuration)
    if model and store_directory:
        is_fitted = isinstance(suite.correction, BiasCorrection)
        correction = suite.correction if is_fitted else model.calibration.correction
        calibration = Calibration(correction=correction, input_statistics=suite.training_statistics)
        calibration.write_json(store_directory / CALIBRATION_FILE)
    return ValidationResult(result.numbers["verdict"]["passed"], result.numbers, report)


def _check_outputs(
    model: Model | None,
    options: ValidateOptions,
    inputs: ValidationInputs,
    store_directory: Path | None,
) -> None:
    """Check the output paths, the disk space and the memory before any work is done."""
    if options.out is not None:
        check_output_directory(options.out, VALIDATION_FILES, [options.config, options.manifest])
        if options.save_skies and (path := Path(options.out, "skies")).exists():
            raise InputError(f"{path} already exists. Omit --save-skies, or move that directory.")
    if store_directory is not None:
        check_output_files({"--store": store_directory / CALIBRATION_FILE}, [])
    cached_count = inputs.sample_counts.tuning + inputs.sample_counts.backgrounds
    saved_count = inputs.test_sky_count if options.save_skies else 0
    check_validation_resources(inputs.task, model, cached_count, saved_count, options.out)


def _build_suite(
    model: Model | None,
    options: ValidateOptions,
    inputs: ValidationInputs,
    real_data: RealSkyData | None,
) -> ValidationSuite:
    """Tune the baselines, and fit the parts of the calibration that are missing or requested."""
    task, counts = inputs.task, inputs.sample_counts
    skies = inputs.iterate_held_out_skies(counts.tuning, "Tuning the ILCs")
    include_wiener = model is not None and not model.traits.preserves_signal
    baselines = tune_baselines(task, skies, include_wiener=include_wiener)
    if model is not None:
        method = wrap_model(model, options.passes)
        baselines |= model.build_baselines()
    elif callable(options.method):
        method = wrap_user_function(task, options.method)
    else:
        name = NILC if options.method == "nilc" else PIXEL_ILC
        method = MethodUnderTest(name, baselines[name])
    stored = model.calibration if model else Calibration()
    correction: BiasCorrection | str | None = stored.correction
    if task.target == "cmb" and (correction is None or options.correction):
        skies = inputs.iterate_held_out_skies(inputs.test_sky_count, "Bias correction")
        correction = try_fit_correction(task, method, skies, options.correction or "default")
    statistics = stored.input_statistics
    if model and not statistics and (real_data or options.store):
        statistics = simulate_ood_reference(model, progress=options.progress)
    factory, first_index = inputs.sky_factory, FIRST_ROBUSTNESS_SKY_INDEX
    return ValidationSuite(
        factory, method, baselines, counts, first_index, correction, statistics, real_data
    )


def _describe_configuration(
    model: Model | None, options: ValidateOptions, inputs: ValidationInputs, suite: ValidationSuite
) -> dict[str, Any]:
    """Collect the settings that the report lists."""
    real_paths = options.real_maps if isinstance(options.real_maps, list | tuple) else ()
    files = {"manifest": options.manifest, "mask": options.mask, "reference": options.reference}
    configuration = {
        "model": model and model.name,
        "instrument": inputs.task.instrument.name,
        **inputs.sky_factory.simulator.config.model_dump(include={"seed", *SIMULATOR_KEYS}),
        "passes": options.passes or (model and model.metadata.passes),
        "real_maps": [str(path) for path in real_paths],
        **{key: str(path) for key, path in files.items() if isinstance(path, str | os.PathLike)},
    }
    stored_correction = model.calibration.correction if model else None
    if (splits := inputs.manifest_splits) and suite.correction is not stored_correction:
        source = "manifest" if splits["validation"] else "simulator"
        configuration["held_out_skies"] = f"from the {source}"
    return configuration
