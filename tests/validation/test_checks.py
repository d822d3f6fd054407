"""End-to-end tests: every check passes a correct method, and fails one with a known defect.

The correct method is an oracle: it returns the simulator's true signal plus white noise of known
variance, and passes anything injected into the bands through linear weights.
"""

import json
import zlib
from dataclasses import dataclass, replace

import numpy as np
import pytest

import deepsep
from deepsep.datasets.skies import FIRST_SKY_INDEX
from deepsep.simulate.simulator import Simulator
from deepsep.simulate.variants import build_variant_simulator
from deepsep.sky.geometry import compute_abs_sin_latitude
from deepsep.sky.maps import Separation, SkyMaps
from deepsep.sky.sampling_error import estimate_ratio
from deepsep.validation import baselines, sky_factory
from deepsep.validation.checks import RESPONSE_CHECK, Check, list_checks
from deepsep.validation.source_leakage import compute_source_sed
from deepsep.validation.suite import SampleCounts
from deepsep.validation.task import ValidationTask

INSTRUMENTS = {"cmb": "wmap-1deg", "y": "planck-hfi"}
CONFIGURATIONS = {
    "cmb": "cosmologies = 1\nnside = 16\n",
    "y": "cosmologies = 1\npatch = 96\nfwhm_arcmin = 20\n",
}
NOISE_RMS = {"cmb": 0.1, "y": 3e-7}

# The prefixes of the robustness checks' names in scores.json.
ROBUSTNESS_TESTS = [
    "Foregrounds never seen",
    "1 % errors in gain",
    "1 % errors in beam",
    "1 % errors in band-pass",
    "Another cosmology",
]


@dataclass(frozen=True)
class OracleOutput:
    """The terms of the oracle's map, from which a test builds a defective one."""

    sky: SkyMaps
    variant: str
    sky_index: int
    truth: np.ndarray
    noise: np.ndarray
    sigma: np.ndarray | None
    injected: np.ndarray | float = 0
    injected_bands: np.ndarray | None = None


def hash_sky(sky):
    return zlib.crc32(sky.uk_cmb.tobytes())


@pytest.fixture(scope="module")
def oracle_outputs():
    """The oracle's output for every simulated sky, by hash. Skies and ILC maps are cached."""
    outputs, skies, ilc_results = {}, {}, {}
    simulate_sky, run_needlet_ilc = Simulator.simulate_sky, baselines.run_needlet_ilc

    def build_labeled_simulator(simulator, variant):
        simulator = build_variant_simulator(simulator, variant)
        simulator.variant = variant
        return simulator

    def simulate_cached(simulator, sky_index, grid, target):
        variant = getattr(simulator, "variant", "usual")
        key = (variant, sky_index, repr(grid), target)
        if key not in skies:
            labeled_sky = simulate_sky(simulator, sky_index, grid, target)
            sky, true_map = labeled_sky.sky.smooth_to_fwhm(grid.fwhm_arcmin), labeled_sky.truth
            skies[key] = replace(labeled_sky, sky=sky)
            sigma = np.full(len(true_map), NOISE_RMS[target])
            noise = np.random.default_rng(sky_index).normal(0, sigma)
            outputs[hash_sky(sky)] = OracleOutput(sky, variant, sky_index, true_map, noise, sigma)
        return skies[key]

    def run_needlet_ilc_cached(task, config, sky):
        key = (repr(config), hash_sky(sky))
        if key not in ilc_results:
            ilc_results[key] = run_needlet_ilc(task, config, sky)
        return ilc_results[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sky_factory, "build_variant_simulator", build_labeled_simulator)
        patch.setattr(Simulator, "simulate_sky", simulate_cached)
        patch.setattr(baselines, "run_needlet_ilc", run_needlet_ilc_cached)
        # No check depends on the noise floor.
        patch.setattr(sky_factory.SkyFactory, "compute_noise_floor", lambda *_: None)
        yield outputs


def run_oracle(outputs, task, sky):
    if hash_sky(sky) in outputs:
        return outputs[hash_sky(sky)]
    background = min(
        (output for output in outputs.values() if output.sky.grid == sky.grid),
        key=lambda output: np.median(np.abs(np.diff(sky.uk_cmb - output.sky.uk_cmb, axis=0))),
    )
    seds = [task.target_sed, compute_source_sed(task, "radio"), compute_source_sed(task, "dusty")]
    weights = np.linalg.pinv(np.array(seds) / np.abs(seds).max(axis=1, keepdims=True))[:, 0]
    injected_bands = sky.uk_cmb - background.sky.uk_cmb
    injected = weights @ injected_bands / (weights @ task.target_sed)
    return replace(background, injected=injected, injected_bands=injected_bands)


@pytest.fixture
def validate_oracle(oracle_outputs, tmp_path):
    """Validate the oracle, after `defect` has changed each of its outputs."""

    def validate(target, defect=replace, **options):
        instrument = deepsep.load_instrument(INSTRUMENTS[target])

        def separate(sky):
            task = ValidationTask(target, instrument, sky.grid)
            output = defect(run_oracle(oracle_outputs, task, sky))
            values = output.truth + output.noise + output.injected
            return Separation(values, sky.grid, sky.frame, "oracle", output.sigma, signal=target)

        (config := tmp_path / "small.toml").write_text(CONFIGURATIONS[target])
        return deepsep.validate(
            method=separate, signal=target, instrument=INSTRUMENTS[target], config=config, **options
        )

    return validate


def get_statuses(result):
    return {check["name"]: check["status"] for check in result.numbers["verdict"]["checks"]}


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([69, 70, 71], "pass"),
        ([20, 22, 24], "fail"),
        ([90, 91, 92], "fail"),
        ([60, 70, 80], "inconclusive"),
        ([70], "inconclusive"),
        ([], "inconclusive"),
        ([70, np.nan, 70], "fail"),
    ],
)
def test_classify_estimate_passes_only_an_interval_within_the_limits(samples, expected):
    check = Check("name", "label", "section", "key", "quantity", (62, 78))
    assert check.classify_estimate(estimate_ratio(samples, 1)) == expected


@pytest.mark.parametrize(("target", "options"), [("cmb", {"nside": 32}), ("y", {"skies": 15})])
def test_oracle_passes_every_check(validate_oracle, monkeypatch, target, options):
    if target == "y":  # few skies for speed, but the default number of injections
        counts = SampleCounts(robustness=4, backgrounds=15, galactic_plane=6, tuning=2)
        monkeypatch.setattr(SampleCounts, "from_test_sky_count", lambda *_: counts)
    result = validate_oracle(target, **options)
    checks = result.numbers["verdict"]["checks"]
    assert [(check["name"], check["finding"]) for check in checks if check["status"] != "pass"] == [
        ("Real maps like the training skies", "")
    ]
    assert result.passed


def test_oracle_is_inconclusive_on_two_skies(validate_oracle):
    result = validate_oracle("cmb", skies=2)
    verdict = result.numbers["verdict"]
    assert (result.passed, verdict["status"], verdict["failed"]) == (False, "inconclusive", [])
    assert verdict["lines"][0].startswith(f"Inconclusive on {len(verdict['inconclusive'])} of")


def scale_map(output, factor):
    terms = {key: factor * getattr(output, key) for key in ("truth", "noise", "injected")}
    return replace(output, **terms)


def add_noise_with_correct_sigma(output):
    return replace(output, noise=1000 * output.noise, sigma=1000 * output.sigma)


def halve_sigma(output):
    return replace(output, sigma=output.sigma / 2)


def add_errors_near_the_plane(output):
    is_near_plane = compute_abs_sin_latitude(output.sky.geometry, "G") < 0.05
    return replace(output, noise=output.noise + 1e4 * is_near_plane * output.noise)


def add_errors_to_hot_spots(output):
    return replace(output, noise=output.noise * np.where(output.truth > 75, 3, 1))


def add_errors_to_variants(output):
    """The residual stays below the needlet ILC's, but sigma does not follow it."""
    return replace(output, noise=output.noise * (1 if output.variant == "usual" else 3))


def add_errors_to_variants_without_sigma(output):
    return replace(add_errors_to_variants(output), sigma=None)


def leak_dust_and_sources_with_large_sigma(output):
    leaked = 0 if output.injected_bands is None else np.diff(output.injected_bands, axis=0)[-1]
    dust = output.sky.uk_cmb[-1] - output.truth
    return replace(output, noise=output.noise + dust + 10 * leaked, sigma=1e5 * output.sigma)


def attenuate_signal(output):
    return scale_map(output, 0.99)


def amplify_signal_on_test_skies(output):
    """The correction, which is fitted on other skies, does not remove this."""
    return replace(
        output, truth=output.truth * (1.25 if output.sky_index >= FIRST_SKY_INDEX["fresh"] else 1)
    )


def add_peaks_and_amplify_clusters(output):
    peaks = 1e-5 * (np.arange(len(output.noise)) % 1001 == 0)
    return replace(output, noise=output.noise + peaks, injected=3 * output.injected)


def list_robustness_checks(suffix):
    return [f"{prefix}: {suffix}" for prefix in ROBUSTNESS_TESTS]


# Each entry: the target, a defect, checks that must fail, and checks that must still pass.
DEFECTS = [
    (
        "cmb",
        add_noise_with_correct_sigma,
        ["Error against the needlet ILC", "Error by latitude", *list_robustness_checks("error")],
        ["Error bars", *list_robustness_checks("error bars")],
    ),
    ("cmb", halve_sigma, ["Error bars", "Error bars, 2 sigma"], ["Error against the needlet ILC"]),
    (
        "cmb",
        add_errors_near_the_plane,
        ["Error by latitude", "Error bars by latitude", "Error bars by latitude, 2 sigma"],
        [RESPONSE_CHECK],
    ),
    (
        "cmb",
        add_errors_to_hot_spots,
        ["Error bars by strength", "Error bars by strength, 2 sigma"],
        ["Error bars"],
    ),
    (
        "cmb",
        add_errors_to_variants,
        [*list_robustness_checks("error bars"), "Empty sky"],
        ["Error bars", *list_robustness_checks("error")],
    ),
    (
        "cmb",
        add_errors_to_variants_without_sigma,
        list_robustness_checks("error growth"),
        list_robustness_checks("error"),
    ),
    ("cmb", leak_dust_and_sources_with_large_sigma, ["Dust left", "Point sources"], []),
    ("cmb", attenuate_signal, [RESPONSE_CHECK], []),
    ("cmb", amplify_signal_on_test_skies, ["Bandpower bias", "Bandpower errors"], []),
    (
        "y",
        add_peaks_and_amplify_clusters,
        ["Empty sky: false peaks", "Errors of Y", RESPONSE_CHECK],
        ["Error bars"],
    ),
]


@pytest.mark.parametrize(
    ("target", "defect", "failing", "passing"), DEFECTS, ids=[row[1].__name__ for row in DEFECTS]
)
def test_defect_fails_its_checks(validate_oracle, target, defect, failing, passing):
    result = validate_oracle(target, defect, skies=8 if target == "cmb" else 6)
    statuses = get_statuses(result)
    expected = dict.fromkeys(failing, "fail") | dict.fromkeys(passing, "pass")
    assert {name: statuses[name] for name in expected} == expected
    assert not result.passed


def test_every_check_has_a_defect_and_is_documented(request):
    checks = [
        check
        for target in INSTRUMENTS
        for has_sigma in (True, False)
        for check in list_checks(target, has_sigma=has_sigma)
    ]
    untested = {check.name for check in checks} - {name for row in DEFECTS for name in row[2]}
    assert untested == {"Real maps like the training skies"}  # see workflows/test_validate.py
    manual = (request.config.rootpath / "docs/methods/validation.md").read_text(encoding="utf-8")
    assert [check.criterion for check in checks if check.criterion not in manual] == []


def test_method_without_sigma_passes_the_growth_checks(validate_oracle):
    statuses = get_statuses(
        validate_oracle("cmb", lambda output: replace(output, sigma=None), skies=8)
    )
    assert {statuses[name] for name in list_robustness_checks("error growth")} == {"pass"}
    assert statuses["Error bars"] == "not applicable"


@pytest.mark.parametrize("factor", [0, 0.007])
def test_y_map_without_response_passes_no_check(validate_oracle, tmp_path, factor):
    def attenuate(output):
        return replace(scale_map(output, factor), noise=factor * 10 * output.noise, sigma=None)

    result = validate_oracle("y", attenuate, skies=4, out=tmp_path / "out" if not factor else None)
    verdict, scores = result.numbers["verdict"], result.numbers["scores"]
    assert scores["Your method"]["rms"]["mean"] < scores["Needlet ILC"]["rms"]["mean"]
    assert scores["Your method"]["slope"]["mean"] == pytest.approx(factor, abs=0.002)
    assert "pass" not in get_statuses(result).values()
    assert {"Error against the needlet ILC", RESPONSE_CHECK} <= set(verdict["failed"])
    assert "every amplitude" in [loss["where"] for loss in verdict["losses"]]
    assert json.loads(json.dumps(result.numbers, allow_nan=False)) == result.numbers


def test_zero_cmb_map_passes_no_check_and_renders_a_report(validate_oracle, tmp_path):
    result = validate_oracle(
        "cmb", lambda output: scale_map(output, 0), skies=2, out=tmp_path / "out"
    )
    assert "pass" not in get_statuses(result).values()
    assert "Your method, undefined (slope 0.000)" in result.report.read_text(encoding="utf-8")


def test_unit_response_residual_is_invariant_under_map_scaling(validate_oracle):
    result = validate_oracle("cmb", lambda output: scale_map(output, 0.5), skies=4)
    rms = result.numbers["scores"]["Your method"]["unit_response_rms_uk"]["mean"]
    assert rms == pytest.approx(NOISE_RMS["cmb"], rel=0.03)
    assert get_statuses(result)["Error against the needlet ILC"] == "inconclusive"
