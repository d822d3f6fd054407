"""The checks of a validation: one statistic and one accepted range each.

docs/methods/validation.md lists them.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from deepsep.sky.maps import TargetComponent
from deepsep.sky.sampling_error import Estimate
from deepsep.validation.labels import AXIS_LABELS, SIGMA, VARIANT_LABELS, format_number

type Status = Literal["pass", "fail", "inconclusive", "not applicable"]

# The coverage of Gaussian residuals within 1 and 2 sigma, in percent.
GAUSSIAN_COVERAGE = {1: 68.27, 2: 95.45}

# Over the whole mask: the Gaussian coverage +- 5 and +- 3 percentage points.
_OVERALL_COVERAGE_LIMITS = {1: (63.3, 73.3), 2: (92.5, 98.4)}

# In one bin or robustness test: the coverage of a sigma that is 0.88 to 1.23 times the true one.
COVERAGE_LIMITS = {1: (62.0, 78.0), 2: (92.0, 98.6)}

RESPONSE_TOLERANCE = {"cmb": 0.005, "y": 0.01}

_PULL_RMS_LIMITS = (0.8, 1.2)

_RMS_RATIO = "residual rms / needlet ILC residual rms"

# The check on which every check with `needs_unit_response` depends.
RESPONSE_CHECK = "Response to added signal"

# The prefix of each robustness check's stored name, by simulator variant.
_VARIANT_NAMES = {
    "unseen": "Foregrounds never seen",
    "gain": "1 % errors in gain",
    "beam": "1 % errors in beam",
    "band-pass": "1 % errors in band-pass",
    "cosmology": "Another cosmology",
}


class Check(NamedTuple):
    """The requirement that one statistic lies within `limits` in every bin.

    Attributes
    ----------
    name
        The identifier in ``scores.json``. It must not change.
    label
        The name that the verdict, the report and the model card display.
    section
        The HTML anchor of the report section that shows the statistic.
    key
        The key of the statistic in `Estimates`.
    quantity, limits, unit
        The description of the statistic, its accepted range, and the text after a value.
    needs_unit_response
        Whether the check can pass only if `RESPONSE_CHECK` passes. This holds for every check of
        a residual, because a method that attenuates the signal also lowers its residuals.
    """

    name: str
    label: str
    section: str
    key: str
    quantity: str
    limits: tuple[float, float]
    unit: str = ""
    needs_unit_response: bool = False

    @property
    def criterion(self) -> str:
        """The quantity and its limits, as text."""
        lower, upper = (format_number(limit, 4) for limit in self.limits)
        accepted = f"at most {upper}" if math.isinf(self.limits[0]) else f"{lower} to {upper}"
        return f"{self.quantity}: {accepted}{self.unit}"

    def classify_estimate(self, estimate: Estimate) -> Status:
        """Compare the confidence interval of `estimate` with the limits.

        An interval within the limits passes, one wholly outside them fails, and any other is
        inconclusive. A statistic that is undefined although there are samples also fails.
        """
        lower, upper = self.limits
        if estimate.sample_count and not math.isfinite(estimate.value):
            return "fail"
        if estimate.upper_bound < lower or estimate.lower_bound > upper:
            return "fail"
        is_within = lower <= estimate.lower_bound and estimate.upper_bound <= upper
        return "pass" if is_within else "inconclusive"


def _define_residual_check(
    name: str, label: str, section: str, key: str, quantity: str, limit: float
) -> Check:
    return Check(name, label, section, key, quantity, (-math.inf, limit), needs_unit_response=True)


def _list_baseline_checks() -> Iterator[Check]:
    name, label = "Error against the needlet ILC", "Residual rms"
    yield _define_residual_check(name, label, "errors", "error", _RMS_RATIO, 1)
    name, label = "Error by latitude", "Residual rms by latitude"
    quantity = f"{_RMS_RATIO}, in each bin"
    yield _define_residual_check(name, label, "errors", "error_by_latitude", quantity, 1)


def _list_coverage_checks() -> Iterator[Check]:
    for multiple in GAUSSIAN_COVERAGE:
        for axis in ("", "by_latitude", "by_strength"):
            name = f"Error bars {axis.replace('_', ' ')}".strip() + ", 2 sigma" * (multiple == 2)
            label = f"{multiple}{SIGMA} coverage" + (f" by {AXIS_LABELS[axis]}" if axis else "")
            quantity = f"residuals within {multiple}{SIGMA}" + ", in each bin" * bool(axis)
            limits = (COVERAGE_LIMITS if axis else _OVERALL_COVERAGE_LIMITS)[multiple]
            key = f"coverage_{multiple}{axis}"
            yield Check(name, label, "coverage", key, quantity, limits, " %")


def _list_observable_checks(target: TargetComponent) -> Iterator[Check]:
    """List the checks of bandpowers for the CMB, or of cluster photometry for y."""
    quantity = "rms of (measured - true) / predicted uncertainty, clipped at 3"
    if target == "y":
        name, label = "Errors of Y", "Cluster Y pulls"
        yield Check(name, label, "coverage", "cluster_errors", quantity, _PULL_RMS_LIMITS)
        return
    name = "Bandpower bias"
    bias = "mean bias after correction, in each third of the signal-dominated bins"
    yield Check(name, name, "bandpowers", "bandpower_bias", bias, (-0.15, 0.15), " %")
    name, label = "Bandpower errors", "Bandpower pulls"
    yield Check(name, label, "bandpowers", "bandpower_errors", quantity, _PULL_RMS_LIMITS)


def _list_robustness_checks(target: TargetComponent, *, has_sigma: bool) -> Iterator[Check]:
    for variant, prefix in _VARIANT_NAMES.items():
        if variant == "cosmology" and target == "y":
            continue
        title = VARIANT_LABELS[variant]
        name, label = f"{prefix}: error", f"{title}: residual rms"
        yield _define_residual_check(name, label, "stress", f"{variant}_error", _RMS_RATIO, 1)
        if has_sigma:
            name, label = f"{prefix}: error bars", f"{title}: coverage"
            key, quantity = f"{variant}_coverage", f"residuals within 1{SIGMA}"
            yield Check(name, label, "stress", key, quantity, COVERAGE_LIMITS[1], " %")
        else:  # no predicted uncertainty would reveal a larger residual
            name, label = f"{prefix}: error growth", f"{title}: residual growth"
            key, quantity = f"{variant}_growth", "residual rms / nominal residual rms"
            yield _define_residual_check(name, label, "stress", key, quantity, 1.2)


def _list_leakage_checks(target: TargetComponent) -> Iterator[Check]:
    name, label = "Empty sky", "Null test: residual rms"
    quantity = "map rms without signal / nominal residual rms"
    yield _define_residual_check(name, label, "leftovers", "empty_growth", quantity, 1.05)
    if target == "y":
        name, label = "Empty sky: false peaks", "Null test: false detections"
        quantity = f"5{SIGMA} peaks per 100 deg²"
        yield _define_residual_check(name, label, "leftovers", "false_peaks", quantity, 1)
    name, label = "Point sources", "Point-source leakage"
    quantity = f"residual peak of a 5{SIGMA} source / residual rms, for each source type"
    yield _define_residual_check(name, label, "leftovers", "sources", quantity, 3)
    name, label = "Dust left", "Dust residual"
    quantity = "rms of the fitted dust template / needlet ILC residual rms"
    yield _define_residual_check(name, label, "leftovers", "dust", quantity, 0.3)


def list_checks(target: TargetComponent, *, has_sigma: bool) -> Iterator[Check]:
    """List the checks of a method for `target`, in the order of the report.

    Parameters
    ----------
    has_sigma
        Whether the method predicts its uncertainty. If it does, the robustness tests check the
        coverage; otherwise they check the growth of the residual.
    """
    yield from _list_baseline_checks()
    yield from _list_coverage_checks()
    yield from _list_observable_checks(target)
    limits = (1 - RESPONSE_TOLERANCE[target], 1 + RESPONSE_TOLERANCE[target])
    label, quantity = "Signal response", "response to each injected signal"
    yield Check(RESPONSE_CHECK, label, "response", "response", quantity, limits)
    yield from _list_robustness_checks(target, has_sigma=has_sigma)
    yield from _list_leakage_checks(target)
    name, label = "Real maps like the training skies", "OOD score of the real maps"
    quantity = "out-of-distribution score / its threshold"
    yield Check(name, label, "real", "ood", quantity, (-math.inf, 1))
