"""Unit conversions and bandpass integrals, compared with astropy and with Planck's values."""

import astropy.units as u
import numpy as np
import pytest
from astropy.modeling.physical_models import BlackBody
from hypothesis import given
from hypothesis import strategies as st

import deepsep
from deepsep.sky import sed
from deepsep.sky.bandpass import Bandpass
from deepsep.sky.units import compute_uk2_per_variance_unit, compute_uk_cmb_per_unit

PLANCK = deepsep.load_instrument("planck")
BAND = PLANCK.get_band("545")


@pytest.mark.parametrize(
    ("unit", "factor"),
    [
        ("Kcmb", 1e6),
        ("K_CMB", 1e6),
        ("uK", 1),
        ("µK_CMB", 1),
        ("muK", 1),
        ("mK, thermodynamic", 1e3),
    ],
)
def test_thermodynamic_units_accept_archive_spellings(unit, factor):
    assert compute_uk_cmb_per_unit(unit, BAND) == factor


def test_planck_intensity_conversions_match_published_values():
    actual = [1e6 / compute_uk_cmb_per_unit("MJy/sr", band) for band in PLANCK.bands[3:]]
    np.testing.assert_allclose(actual, [244.1, 371.7, 483.7, 287.5, 58.04, 2.268], rtol=3e-4)
    assert compute_uk2_per_variance_unit("(Mjy/sr)^2", BAND) == pytest.approx(
        (1e6 / 58.04) ** 2, rel=1e-3
    )


def test_planck_sz_response_matches_published_values():
    quadratures = [band.bandpass.compute_quadrature() for band in PLANCK.bands]
    expected = [-5.336, -5.178, -4.766, -4.031, -2.785, 0.187, 6.205, 14.455, 26.335]
    actual = [weights @ sed.compute_thermal_sz_sed(ghz) for ghz, weights in quadratures]
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.01)


@given(st.floats(5, 900))
def test_monochromatic_conversions_match_astropy(ghz):
    band = BAND.model_copy(update={"ghz": ghz, "bandpass": Bandpass(ghz=[ghz], transmission=[1])})
    thermodynamic = u.thermodynamic_temperature(ghz * u.GHz, 2.7255 * u.K)
    rayleigh_jeans = (1 * u.uK).to(u.MJy / u.sr, u.brightness_temperature(ghz * u.GHz))
    for unit, quantity in (("kJy/sr", 1 * u.kJy / u.sr), ("uK_RJ", rayleigh_jeans)):
        assert compute_uk_cmb_per_unit(unit, band) == pytest.approx(
            quantity.to_value(u.uK, thermodynamic), rel=1e-5
        )


@given(st.floats(20, 600), st.lists(st.floats(0.1, 1), min_size=2, max_size=8))
def test_three_node_quadrature_integrates_dust_sed(center_ghz, transmission):
    edges = np.linspace(0.85, 1.15, len(transmission)) * center_ghz
    bandpass = Bandpass(ghz=edges.tolist(), transmission=transmission)
    fine_ghz = np.linspace(edges[0], edges[-1], 4001)
    weights = np.interp(fine_ghz, edges, transmission)
    dust = BlackBody(20 * u.K)(fine_ghz * u.GHz).to_value(u.MJy / u.sr) * (fine_ghz / 353) ** 1.6
    expected = (
        np.trapezoid(weights * dust) / np.trapezoid(weights) / bandpass.compute_mjy_sr_per_k_cmb()
    )
    ghz, factors = bandpass.compute_quadrature()
    assert factors @ sed.compute_modified_blackbody_sed(ghz, 1.6, 20, 353) == pytest.approx(
        expected, rel=1e-4
    )


def test_co_line_response_matches_planck():
    assert 1e6 * PLANCK.get_band("100").bandpass.compute_line_response(115.271) == pytest.approx(
        14.8, rel=0.35
    )
    assert PLANCK.get_band("143").bandpass.compute_line_response(115.271) == 0


@pytest.mark.parametrize("unit", ["counts", "Jy/beam", "K^2", "m"])
def test_unknown_unit_raises_input_error(unit):
    with pytest.raises(deepsep.InputError, match="not known"):
        compute_uk_cmb_per_unit(unit, BAND)
