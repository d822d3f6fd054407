"""The verdict of a validation: the status of each check, and a summary in a few lines."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from deepsep.sky.sampling_error import NO_SAMPLES, Estimate, Estimates
from deepsep.validation.checks import RESPONSE_CHECK, Check, Status, list_checks
from deepsep.validation.labels import AXIS_LABELS, format_amplitude, format_bin, format_number
from deepsep.validation.task import NILC, WIENER_NILC

# The content of scores.json.
type Metrics = Mapping[str, Any]

_STATUSES_BY_SEVERITY: tuple[Status, ...] = ("not applicable", "pass", "inconclusive", "fail")

# A bin is listed under `losses` if its residual rms exceeds the needlet ILC's by this factor.
_LOSS_FACTOR = 1.05

_MAX_INCONCLUSIVE_LABELS = 6


def index_checks(metrics: Metrics) -> dict[str, Check]:
    """Return the checks of the validation that produced `metrics`, keyed by stored name."""
    checks = list_checks(metrics["signal"], has_sigma=metrics["coverage"] is not None)
    return {check.name: check for check in checks}


def _compute_violation(check: Check, estimate: Estimate) -> float:
    """Compute how far the interval, or the value if it has none, extends beyond the limits."""
    lower, upper = check.limits
    if not math.isfinite(estimate.value):
        return math.inf
    return max(
        lower - min(estimate.value, estimate.lower_bound),
        max(estimate.value, estimate.upper_bound) - upper,
    )


def _format_estimate(check: Check, bin_label: str, estimate: Estimate) -> str:
    location = f" for {bin_label}" if bin_label else ""
    if not estimate.sample_count:
        return f"No samples{location}."
    if not math.isfinite(estimate.value):
        return f"Undefined{location}: the map has no response to the signal, or zero uncertainty."
    digits = 4 if check.name == RESPONSE_CHECK else 3
    value, _, lower, upper = (format_number(number, digits) for number in estimate[:4])
    if math.isnan(estimate.error):
        return f"{value}{check.unit}{location}, with too few samples for an interval."
    interval = "" if lower == upper else f" ({lower} to {upper})"
    return f"{value}{check.unit}{interval}{location}."


def _evaluate_check(
    check: Check, bins: Mapping[str, Estimate] | None, *, has_unit_response: bool
) -> dict[str, Any]:
    """Build an entry of ``verdict.checks`` from the worst of `bins` (None: not applicable)."""
    status: Status = "not applicable"
    bin_label, estimate, finding = "", NO_SAMPLES, ""
    if bins is not None:
        bin_label, estimate = max(
            bins.items(),
            key=lambda entry: (
                _STATUSES_BY_SEVERITY.index(check.classify_estimate(entry[1])),
                _compute_violation(check, entry[1]),
            ),
            default=(bin_label, estimate),
        )
        status = check.classify_estimate(estimate)
        finding = _format_estimate(check, bin_label, estimate)
    if status == "pass" and check.needs_unit_response and not has_unit_response:
        status, finding = "inconclusive", f"{finding} Requires the response check to pass."
    return {
        "name": check.name,
        "section": check.section,
        "status": status,
        "criterion": check.criterion,
        "finding": finding,
        "limits": check.limits,
        "bin": bin_label,
        **estimate._asdict(),
    }


def _find_losses(metrics: Metrics) -> Iterator[dict[str, Any]]:
    """Find runs of adjacent bins whose residual at unit response exceeds the needlet ILC's."""
    for axis, axis_label in AXIS_LABELS.items():
        pairs = zip(metrics[axis][metrics["subject"]], metrics[axis][NILC], strict=True)
        ratios = []
        for row, baseline_row in pairs:
            mse, baseline_mse = row["unit_response_mse"], baseline_row["unit_response_mse"]
            if baseline_mse:
                ratios.append((row, math.inf if math.isnan(mse) else (mse / baseline_mse) ** 0.5))
        for is_loss, group in itertools.groupby(ratios, lambda entry: entry[1] > _LOSS_FACTOR):
            rows, factors = zip(*group, strict=True)
            if is_loss:
                location = format_bin(metrics["signal"], axis, rows[0]["low"], rows[-1]["high"])
                location = f"every {axis_label}" if len(rows) == len(ratios) else location
                yield {"axis": axis, "where": location, "factor": max(factors)}


def _format_headline(failed: list[Check], inconclusive: list[Check], check_count: int) -> str:
    if not failed and not inconclusive:
        return f"Passes all {check_count} applicable checks."
    labels = "; ".join(check.label for check in failed or inconclusive)
    if not failed:
        details = f": {labels}" * (len(inconclusive) <= _MAX_INCONCLUSIVE_LABELS)
        return f"Inconclusive on {len(inconclusive)} of {check_count} checks{details}."
    remainder = f" Inconclusive on {len(inconclusive)} more." if inconclusive else ""
    return f"Fails {len(failed)} of {check_count} checks: {labels}.{remainder}"


def _format_residual(metrics: Metrics, method_name: str) -> str:
    target, scores = metrics["signal"], metrics["scores"][method_name]
    rms = scores["unit_response_rms" + "_uk" * (target == "cmb")]["mean"]
    amplitude = "undefined" if math.isnan(rms) else format_amplitude(target, rms)
    return f"{method_name}, {amplitude} (slope {scores['slope']['mean']:z.3f})"


def _summarize_residuals(
    metrics: Metrics, losses: list[dict[str, Any]], *, has_unit_response: bool
) -> Iterator[str]:
    """Yield the lines that compare the method under test with the baselines."""
    tested_name = metrics["subject"]
    names = dict.fromkeys([tested_name, NILC, *({WIENER_NILC} & set(metrics["scores"]))])
    residuals = "; ".join(_format_residual(metrics, name) for name in [*names, *metrics["others"]])
    yield f"Residual rms at unit response: {residuals}."
    if tested_name == NILC:
        return
    if losses:
        ranges = (
            loss["where"] + f" (up to {loss['factor']:.2f} times)" * math.isfinite(loss["factor"])
            for loss in losses
        )
        yield f"The residual exceeds the needlet ILC's at {'; '.join(ranges)}."
    elif has_unit_response:
        yield (
            f"The residual is at most {_LOSS_FACTOR} times the needlet ILC's in every bin of "
            "multipole, latitude and amplitude."
        )
    else:
        yield "The response check does not pass, so a lower residual does not imply a better map."


def compute_verdict(metrics: Metrics, estimates: Estimates) -> dict[str, Any]:
    """Evaluate every check, and return the ``verdict`` entry of ``scores.json``.

    Parameters
    ----------
    metrics
        The other entries of ``scores.json``.
    estimates
        By `Check.key`, the estimate in each bin. A check whose key is absent does not apply.
    """
    checks = index_checks(metrics)
    response = _evaluate_check(
        checks[RESPONSE_CHECK], estimates["response"], has_unit_response=False
    )
    has_unit_response = response["status"] == "pass"
    results = [
        _evaluate_check(check, estimates.get(check.key), has_unit_response=has_unit_response)
        for check in checks.values()
    ]
    passed, failed, inconclusive = (
        [checks[result["name"]] for result in results if result["status"] == status]
        for status in ("pass", "fail", "inconclusive")
    )
    losses = list(_find_losses(metrics))
    lines = [
        _format_headline(failed, inconclusive, len(passed + failed + inconclusive)),
        *_summarize_residuals(metrics, losses, has_unit_response=has_unit_response),
    ]
    if problem := metrics.get("bandpowers", {}).get("problem"):
        lines.append(f"Bandpowers could not be estimated. {problem}")
    if inconclusive and not failed:
        lines.append("To narrow the confidence intervals, run deepsep validate with more --skies.")
    if metrics["hosts"] != "real":
        lines.append("No real maps were given, so effects that the simulations omit are untested.")
    status = max((result["status"] for result in results), key=_STATUSES_BY_SEVERITY.index)
    return {
        "passed": status == "pass",
        "status": status,
        "failed": [check.name for check in failed],
        "inconclusive": [check.name for check in inconclusive],
        "lines": lines,
        "checks": results,
        "losses": losses,
    }
