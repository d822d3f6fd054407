"""A model against the best needlet ILC, on new skies and on foregrounds absent from its training.

python -m benchmarks.against_nilc MODEL SKY_COUNT [nominal] [unseen] [templates]

The ILC runs with several values of `--ilc-bias`, each divided by its response, and each metric uses
the best value on the scored skies. For y, SKY_COUNT / 3 extra patches lie in the Galactic plane.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import deepsep
from benchmarks.detections import DetectionCounter
from benchmarks.templates import TEMPLATE_GEOMETRY, TemplateSimulator
from deepsep.datasets.skies import FIRST_SKY_INDEX
from deepsep.ilc.nilc import NilcConfig
from deepsep.simulate.variants import build_variant_simulator
from deepsep.sky.binned_statistics import AMPLITUDE_CLASSES, BinnedResiduals
from deepsep.sky.maps import SCALED_Y_UNIT, LabeledSky
from deepsep.validation.baselines import run_needlet_ilc
from deepsep.validation.comparison import compute_abs_latitudes_deg
from deepsep.validation.injection import InjectionBackground, measure_overall_responses
from deepsep.validation.scores import compute_pooled_ratio, compute_residual
from deepsep.validation.sky_factory import SkyFactory, build_task_simulator
from deepsep.validation.task import LATITUDE_EDGES_DEG, NETWORK, NOISE_FLOOR, Separator
from deepsep.validation.trained_model import build_sky_factory, build_task

_ILC_BIASES = {"cmb": (0.0004, 0.0013, 0.004, 0.012), "y": (0.001, 0.003, 0.01, 0.03, 0.1)}
_COVERAGE_FORMAT = (
    "  {within_1_sigma_percent:.1f} +- {within_1_sigma_percent_error:.1f}, "
    "{within_2_sigma_percent:.1f} +- {within_2_sigma_percent_error:.1f}"
)
_INJECTION_SKY_COUNTS = {"cmb": 1, "y": 20}


def _generate_skies(
    sky_factory: SkyFactory, variant: str, sky_count: int
) -> Iterator[tuple[int, bool, LabeledSky]]:
    """Yield each sky's index, whether it lies in the Galactic plane, and the labeled sky."""
    simulator = sky_factory.simulator
    simulators = {
        "nominal": simulator,
        "unseen": build_variant_simulator(simulator, "unseen"),
        "templates": TemplateSimulator(
            simulator.config, simulator.instrument, simulator.depth_maps
        ),
    }
    for index in range(sky_count + sky_count // 3 * (sky_factory.task.target == "y")):
        sky_index, in_plane = FIRST_SKY_INDEX["fresh"] + index, index >= sky_count
        labeled_sky = simulators[variant].simulate_sky(
            sky_index, sky_factory.draw_grid(sky_index, in_plane=in_plane), sky_factory.task.target
        )
        yield (
            sky_index,
            in_plane,
            LabeledSky(sky_factory.prepare_sky(labeled_sky.sky), labeled_sky.truth),
        )


def _measure_responses(
    sky_factory: SkyFactory, separators: Mapping[str, Separator]
) -> dict[str, float]:
    """Measure each separator's response by signal injection on validation skies."""
    rng, responses = np.random.default_rng(0), defaultdict(list)
    for index in range(_INJECTION_SKY_COUNTS[sky_factory.task.target]):
        sky = sky_factory.simulate_sky(FIRST_SKY_INDEX["validation"] + index).sky
        background = InjectionBackground(
            sky, {name: separator(sky) for name, separator in separators.items()}
        )
        for name, scores in measure_overall_responses(
            sky_factory.task, separators, background, rng, include_gain_errors=False
        ).items():
            responses[name].append(scores["response"])
    return {name: float(np.mean(values)) for name, values in responses.items()}


def _average_at_template_resolution(labeled_sky: LabeledSky, values: np.ndarray) -> np.ndarray:
    """Replace each value by its mean over a pixel of the templates' size."""
    geometry = labeled_sky.sky.geometry
    cells = geometry.compute_parent_indices(
        geometry.with_pixel_size(TEMPLATE_GEOMETRY.pixel_sr**0.5 * 1.001)
    )
    return (np.bincount(cells, values) / np.bincount(cells))[cells]


def _print_row(label: str, values: Mapping[str, float]) -> None:
    """Print the model's metric, the best ILC's, the noise floor and the ratio of their excesses."""
    floor = values.get(NOISE_FLOOR, 0.0)
    baseline_value = min(
        value for name, value in values.items() if name not in (NETWORK, NOISE_FLOOR)
    )
    model_value, ratio = values[NETWORK], (values[NETWORK] - floor) / (baseline_value - floor)
    print(
        f"  {label:24}{model_value:11.4g}{baseline_value:11.4g}{floor:11.4g}{ratio:11.2f}", end=""
    )


def _print_scores(
    sky_factory: SkyFactory,
    separators: Mapping[str, Separator],
    responses: Mapping[str, float],
    variant: str,
    sky_count: int,
) -> None:
    """Print the metrics of all separators on `sky_count` skies of one variant."""
    task = sky_factory.task
    scale = 1e6 if task.target == "y" else 1
    scores_by_method: dict[str, list[list[float]]] = defaultdict(list)
    latitude_residuals: dict[str, BinnedResiduals] = defaultdict(
        lambda: BinnedResiduals(LATITUDE_EDGES_DEG)
    )
    sums_by_method: dict[str, list[np.ndarray]] = defaultdict(list)
    detections = DetectionCounter()
    for sky_index, in_plane, labeled_sky in _generate_skies(sky_factory, variant, sky_count):
        sky = labeled_sky.sky
        truth = labeled_sky.truth
        score_mask = task.compute_score_mask(labeled_sky.sky)
        results = {name: separator(sky) for name, separator in separators.items()}
        maps = {name: result.values / responses[name] for name, result in results.items()}
        if variant == "nominal":
            maps[NOISE_FLOOR] = truth + sky_factory.compute_noise_floor(sky_index, sky.geometry)
        for name, values in maps.items():
            error = scale * compute_residual(values, truth, score_mask)
            if name == NETWORK and (sigma := results[name].sigma) is not None:
                latitude_residuals["sigma"].add_sky(
                    error, truth, bin_by=compute_abs_latitudes_deg(sky), sigma=scale * sigma.ravel()
                )
            error = (
                _average_at_template_resolution(labeled_sky, error)
                if variant == "templates"
                else error
            )
            latitude_residuals[name].add_sky(error, truth, bin_by=compute_abs_latitudes_deg(sky))
            if in_plane:
                continue
            masked_error = error[score_mask]
            scores_by_method[name].append(
                [
                    np.mean(masked_error**2),
                    np.mean(error**2),
                    np.abs(masked_error).mean(),
                    np.abs(error).mean(),
                ]
            )
            if task.target == "y" and variant == "nominal" and name != NOISE_FLOOR:
                y = (truth - np.median(truth)) / SCALED_Y_UNIT
                class_indices = np.digitize(y, [low for low, _ in AMPLITUDE_CLASSES.values()])
                sums = [
                    np.bincount(class_indices, terms, 4)[1:]
                    for terms in (error / scale / SCALED_Y_UNIT, y)
                ]
                sums_by_method[name].append(np.array(sums))
                detections.add_map(name, labeled_sky, values)

    print(f"{variant:26}{'network':>11}{'NILC':>11}{'floor':>11}{'ratio':>11}  within 1, 2 sigma")
    means = {name: np.mean(scores, axis=0) for name, scores in scores_by_method.items()}
    labels = ("MSE in the mask", "MSE, whole sky", "mean |error|, mask", "mean |error|, whole sky")
    for index, label in enumerate(labels):
        if task.target == "cmb" or index == 0:
            _print_row(
                label,
                {
                    name: mean[index]
                    for name, mean in means.items()
                    if index < 2 or name != NOISE_FLOOR
                },
            )
            print()
    coverage_rows = latitude_residuals.pop("sigma").summarize_bins()
    latitude_rows = {
        name: residuals.summarize_bins() for name, residuals in latitude_residuals.items()
    }
    for index, row in enumerate(coverage_rows):
        if row["pixels"]:
            _print_row(
                f"MSE, |b| {row['low']} to {row['high']}",
                {
                    name: method_rows[index]["mse"] or 0
                    for name, method_rows in latitude_rows.items()
                },
            )
            print(_COVERAGE_FORMAT.format(**row))
    for name, class_sums in sums_by_method.items():
        class_biases, bias_errors = compute_pooled_ratio(*np.swapaxes(class_sums, 0, 1))
        biases = ", ".join(
            f"{bias:+.2%} +- {error:.2%}"
            for bias, error in zip(class_biases, bias_errors, strict=True)
        )
        print(f"  {name:12} bias by class: {biases}; {detections.format_summary(name)}")
    sys.stdout.flush()


def main(model_name: str, sky_count: str, *variants: str) -> None:
    model = deepsep.load(model_name)
    task = build_task(model)
    sky_factory = build_sky_factory(model, build_task_simulator(task, model.metadata.configuration))
    separators: dict[str, Separator] = {NETWORK: model.predict}
    separators |= {
        f"NILC {bias}": partial(run_needlet_ilc, task, NilcConfig(bias=bias))
        for bias in _ILC_BIASES[task.target]
    }
    with threadpool_limits(1, "blas"):
        responses = _measure_responses(sky_factory, separators)
        print(
            "responses:",
            ", ".join(f"{name} {response:.4f}" for name, response in responses.items()),
        )
        for variant in variants or ("nominal", "unseen", "templates"):
            _print_scores(sky_factory, separators, responses, variant, int(sky_count))


if __name__ == "__main__":
    main(*sys.argv[1:])
