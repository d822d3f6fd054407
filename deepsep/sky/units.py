"""The parsing of map units, and their conversion to uK_CMB."""

import re

from deepsep.runtime.errors import InputError
from deepsep.sky import sed
from deepsep.sky.instrument import Band

KNOWN_UNITS = "K_CMB, mK_CMB, uK_CMB, K_RJ, mK_RJ, uK_RJ, MJy/sr, kJy/sr or Jy/sr"

_UK_BY_PREFIX = {"": 1e6, "m": 1e3, "milli": 1e3, "u": 1.0, "mu": 1.0, "micro": 1.0, "μ": 1.0}
# Group 1 is the prefix. Group 2 matches only a Rayleigh-Jeans temperature.
_TEMPERATURE_PATTERN = re.compile(
    rf"({'|'.join(_UK_BY_PREFIX)})k(?:elvin)?(?:|cmb|thermo|thermodynamic|(rj|ant|antenna))"
)
_INTENSITY_PATTERN = re.compile(r"([mk]?)jy(?:/sr|sr-1)")


def _normalize_unit(unit: str) -> str:
    return re.sub(r"[\s_,()\[\]{}^$\\]", "", unit).casefold()


def is_rayleigh_jeans(unit: str) -> bool:
    """Check whether `unit` is a Rayleigh-Jeans (antenna) temperature."""
    match = _TEMPERATURE_PATTERN.fullmatch(_normalize_unit(unit))
    return bool(match and match[2])


def parse_temperature_unit(unit: str) -> float:
    """Return uK_CMB per `unit`, a thermodynamic temperature; this needs no bandpass."""
    match = _TEMPERATURE_PATTERN.fullmatch(_normalize_unit(unit))
    if not match or match[2]:
        raise InputError(
            f"its unit is {unit!r}; expected K_CMB, mK_CMB or uK_CMB for the CMB, or y for "
            "Compton y. Convert the map, or correct the unit. For the spectrum of one band, give "
            "--instrument, and BAND=FILE if its header does not name the band."
        )
    return _UK_BY_PREFIX[match[1]]


def compute_uk_cmb_per_unit(unit: str, band: Band) -> float:
    """Compute the factor that converts a map of `band` from `unit` to uK_CMB.

    A kelvin without a suffix is thermodynamic. K_RJ refers to an SED of constant Rayleigh-Jeans
    temperature. MJy/sr is quoted at the nominal frequency for constant ``nu I_nu``, which is
    Planck's convention; ``band.mjy_sr_per_k_cmb``, if set, replaces that bandpass integral.
    """
    normalized = _normalize_unit(unit)
    ghz, weights = band.bandpass.sample_transmission()
    mjy_sr_per_k_cmb = band.bandpass.compute_mjy_sr_per_k_cmb()
    if match := _TEMPERATURE_PATTERN.fullmatch(normalized):
        k_cmb_per_k_rj = float(weights @ sed.compute_mjy_sr_per_k_rj(ghz)) / mjy_sr_per_k_cmb
        return _UK_BY_PREFIX[match[1]] * (k_cmb_per_k_rj if match[2] else 1.0)
    if match := _INTENSITY_PATTERN.fullmatch(normalized):
        # Archives write MJy in any letter case, so only the exact spelling mJy is the millijansky.
        jy_per_unit = 1e-3 if "mJy" in unit else {"m": 1e6, "k": 1e3, "": 1.0}[match[1]]
        if band.mjy_sr_per_k_cmb is not None:
            return jy_per_unit / band.mjy_sr_per_k_cmb
        return jy_per_unit * float(weights @ (band.ghz / ghz)) / mjy_sr_per_k_cmb
    raise InputError(f"The unit {unit!r} is not known. Use one of {KNOWN_UNITS}.")


def compute_uk2_per_variance_unit(unit: str, band: Band) -> float:
    """Compute the factor from a squared `unit`, such as ``(MJy/sr)^2``, to uK_CMB^2."""
    base_unit, exponent_count = re.subn(r"(\^|\*\*)?2|²", "", unit)
    if exponent_count != 1:
        raise InputError(f"A variance needs a squared unit such as K_CMB^2, got {unit!r}.")
    return compute_uk_cmb_per_unit(base_unit, band) ** 2
