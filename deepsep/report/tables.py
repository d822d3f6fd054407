"""The tables of a validation report and a model card. The templates call these functions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from deepsep.validation.labels import (
    DISPLAY_UNITS,
    SIGMA,
    UNIT_LABELS,
    VARIANT_LABELS,
    format_bin,
    format_number,
    get_display_name,
)
from deepsep.validation.task import NOISE_FLOOR
from deepsep.validation.verdict import Metrics, index_checks

# By score: its label, and the exponent of the map unit in its dimension.
_SCORE_LABELS = {
    "unit_response_rms": ("Residual rms at unit response", 1),
    "slope": ("Slope against the true map", 0),
    "rms": ("Residual rms", 1),
    "mean_absolute": ("Mean absolute residual", 1),
    "excess_mse": ("Excess MSE over the noise floor", 2),
    "whole_sky_rms_uk": ("Residual rms, full sky", 1),
    "whole_sky_mean_absolute_uk": ("Mean absolute residual, full sky", 1),
    "response": ("Response to an injected signal", 0),
    "response_with_gain_errors": ("Response with the instrument's gain errors", 0),
    "median_sigma": (f"Median predicted {SIGMA}", 1),
    "within_1_sigma_percent": (f"1{SIGMA} coverage, all pixels (%; Gaussian 68.3)", 0),
    "within_2_sigma_percent": (f"2{SIGMA} coverage, all pixels (%; Gaussian 95.4)", 0),
    "within_3_sigma_percent": (f"3{SIGMA} coverage, all pixels (%; Gaussian 99.7)", 0),
}

_DISTANCE_LABELS = {
    "residual": "Residual",
    "sigma": "Predicted uncertainty",
    "inputs": "Input statistics",
    "correlation": "Correlation of the residual maps",
}

_MISSING = "\N{EN DASH}"


class Table(NamedTuple):
    """A table of text. A cell may end in ``±`` and a scatter, which the templates set apart."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def _format_value(value: float | None, scale: float = 1) -> str:
    return _MISSING if value is None else f"{scale * value:#.3g}".rstrip(".")


def _format_cell(
    summary: Mapping[str, float | None] | None, scale: float = 1, decimals: int | None = None
) -> str:
    """Format the two values of `summary`, a mean and its scatter, as ``mean±scatter``."""
    mean, scatter = summary.values() if summary else (None, None)
    if mean is None:
        return _MISSING
    values = [mean, scatter] if scatter else [mean]  # a single sky has no scatter
    return "±".join(
        _format_value(value, scale) if decimals is None else f"{scale * value:z.{decimals}f}"
        for value in values
    )


def _format_unit(metrics: Metrics, exponent: int = 1) -> str:
    return f" ({UNIT_LABELS[metrics['signal']][exponent - 1]})" if exponent else ""


def _get_scale(metrics: Metrics) -> float:
    return DISPLAY_UNITS[metrics["signal"]][0]


def _build_header(title: str, names: Iterable[str]) -> list[str]:
    return [title, *map(get_display_name, names)]


def label_checks(metrics: Metrics) -> list[dict[str, Any]]:
    """Return the entries of ``verdict.checks``, each with its display ``label`` added."""
    checks = index_checks(metrics)
    return [
        entry | {"label": checks[entry["name"]].label} for entry in metrics["verdict"]["checks"]
    ]


def tabulate_checks(metrics: Metrics, statuses: Sequence[str]) -> Table:
    """Tabulate the checks that have one of `statuses`, in the order of `statuses`."""
    rows = [
        [check["label"], status, check["finding"], check["criterion"]]
        for status in statuses
        for check in label_checks(metrics)
        if check["status"] == status
    ]
    return Table(["Check", "Status", "Measured (90 % interval)", "Criterion"], rows)


def tabulate_scores(metrics: Metrics) -> Table:
    """Tabulate the scores of every method, and of the noise floor, on the test skies."""
    methods = metrics["scores"] | ({NOISE_FLOOR: metrics["floor"]} if metrics["floor"] else {})
    rows = []
    for key, (label, exponent) in _SCORE_LABELS.items():
        summaries = [scores.get(key) or scores.get(key + "_uk") for scores in methods.values()]
        decimals = None if exponent else 1 if "percent" in key else 4
        if any(summaries):
            scale = _get_scale(metrics) ** exponent
            cells = [_format_cell(summary, scale, decimals) for summary in summaries]
            rows.append([label + _format_unit(metrics, exponent), *cells])
    return Table(_build_header("Mean ± scatter over skies", methods), rows)


def tabulate_coverage(metrics: Metrics) -> Table:
    """Tabulate the coverage of pixels, bandpowers and cluster Y for the method under test."""
    coverages: list[tuple[str, Any]] = [("In the mask", metrics["coverage"])]
    coverages += [
        (format_bin(metrics["signal"], "by_latitude", row["low"], row["high"]), row)
        for row in metrics["by_latitude"][metrics["subject"]]
        if row["pixels"]
    ]
    coverages += [
        ("Bandpowers", metrics.get("bandpowers", {}).get("errors")),
        ("Cluster Y", metrics["cluster_y"]),
    ]

    def format_coverage(row: Mapping[str, float | None], multiple: int) -> str:
        key = f"within_{multiple}_sigma_percent"
        return _format_cell({"mean": row[key], "error": row[key + "_error"]}, decimals=1)

    return Table(
        ["Coverage (%) ± standard error", f"1{SIGMA} (Gaussian 68.3)", f"2{SIGMA} (Gaussian 95.4)"],
        [
            [label, format_coverage(row, 1), format_coverage(row, 2)]
            for label, row in coverages
            if row
        ],
    )


def tabulate_response(metrics: Metrics) -> Table:
    """Tabulate the response to an injected signal that is unlike the training signals."""
    key, label = {
        "cmb": ("other_cosmology", "CMB of a shifted cosmology"),
        "y": ("other_profile", "Clusters with an alternative pressure profile"),
    }[metrics["signal"]]
    cells = [f"{responses[key]:.4f}" for responses in metrics["response"].values()]
    return Table(_build_header("Response to", metrics["response"]), [[label, *cells]])


def tabulate_robustness(metrics: Metrics) -> Table:
    """Tabulate the residual and the coverage in each robustness test and in the null test."""
    labels = {"usual": "Nominal", **VARIANT_LABELS, "empty": "Null test (no signal)"}
    variants, scale = metrics["stress"], _get_scale(metrics)
    rows = [
        [
            label,
            *(_format_cell(scores["unit_response_rms"], scale) for scores in methods.values()),
            _format_cell(methods[metrics["subject"]].get("within_1_sigma_percent"), decimals=0),
        ]
        for variant, label in labels.items()
        if (methods := variants.get(variant))
    ]
    title = f"Residual rms at unit response{_format_unit(metrics)}"
    return Table([*_build_header(title, variants["usual"]), f"1{SIGMA} coverage (%)"], rows)


def tabulate_source_leakage(metrics: Metrics) -> Table:
    """Tabulate the residual peak of injected point sources, by source type and flux."""
    scale = _get_scale(metrics)
    rows = [
        [
            f"{row['kind'].title()}, {format_number(row['jy'], 2)} Jy at {row['ghz']:g} GHz",
            *(
                f"{scale * leakage['peak']:+.3g} (rms {_format_value(leakage['rms_sigmas'])}"
                f"{SIGMA}; {leakage['false']} of {leakage['count']} detected)"
                for leakage in row["methods"].values()
            ),
        ]
        for row in metrics["sources"]
    ]
    title = f"Mean residual peak{_format_unit(metrics)}"
    return Table(_build_header(title, metrics["response"]), rows)


def tabulate_real_sky(metrics: Metrics) -> Table:
    """Tabulate each method's statistics on the real maps."""
    labels = {
        "median_sigma": f"Median predicted {SIGMA}",
        "rms_from_reference": "Rms difference from the reference map",
    }
    scale, summaries = _get_scale(metrics), metrics["real"].values()
    rows = [
        [label + _format_unit(metrics), *(_format_value(row[key], scale) for row in summaries)]
        for key, label in labels.items()
    ]
    return Table(_build_header("Real maps, in the mask", metrics["real"]), rows)


def tabulate_simulation_distances(metrics: Metrics) -> Table:
    """Tabulate each simulation's distances from the real sky."""
    simulations = metrics["simulations"]["distances"]
    rows = [
        [label, *(_format_cell(row.get(key), decimals=3) for row in simulations.values())]
        for key, label in _DISTANCE_LABELS.items()
        if any(key in row for row in simulations.values())
    ]
    return Table(_build_header("Distance from the real sky ± standard error", simulations), rows)
