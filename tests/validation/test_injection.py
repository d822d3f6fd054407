"""Tests of the response and the source leakage that signal injection measures."""

import numpy as np
import pytest

import deepsep
from deepsep.sky.responses import compute_band_response


def test_injection_detects_attenuated_clusters_and_leaked_sources(tmp_path):
    (config := tmp_path / "y.toml").write_text("cosmologies = 1\npatch = 96\n")

    def subtract_bands(sky):
        sed = compute_band_response("y", deepsep.load_instrument("planck-hfi"))
        return 0.97 * (sky.uk_cmb[2] - sky.uk_cmb[0]) / (sed[2] - sed[0])

    metrics = deepsep.validate(
        method=subtract_bands, signal="y", instrument="planck-hfi", skies=4, config=config
    ).numbers
    summary = metrics["response"]["Your method"]
    responses = [row["response"] for row in summary["by_multipole"] + summary["by_peak"]]
    responses.append(summary["other_profile"])
    assert responses == pytest.approx([0.97] * len(responses), abs=1e-3)
    expected_failures = {"Response to added signal", "Error against the needlet ILC"}
    assert expected_failures <= set(metrics["verdict"]["failed"])
    radio_peaks = [row["methods"]["Your method"]["peak"] for row in metrics["sources"][3:]]
    assert np.divide(radio_peaks[1:], radio_peaks[:-1]) == pytest.approx([4, 4], rel=0.05)
