"""Display units and labels, shared by the verdict, the tables and the plots.

The identifiers stored in ``scores.json`` are fixed; this module maps them to display text.
"""

from deepsep.sky.maps import TargetComponent
from deepsep.validation.task import NOISE_FLOOR

ELL, SIGMA = "\N{SCRIPT SMALL L}", "\N{GREEK SMALL LETTER SIGMA}"

# By target: the factor from map units to display units, and the text that follows a value.
DISPLAY_UNITS = {"cmb": (1.0, "µK"), "y": (1e6, "\N{MULTIPLICATION SIGN} 10⁻⁶")}

# By target: the display unit and its square, for table headings and axis labels.
UNIT_LABELS = {"cmb": ("µK", "µK²"), "y": ("10⁻⁶", "10⁻¹²")}

# The symbol of each target's map values.
TARGET_SYMBOLS = {"cmb": "T", "y": "y"}

# The keys of scores.json that hold binned statistics, and the binned quantity.
AXIS_LABELS = {"by_multipole": "multipole", "by_latitude": "latitude", "by_strength": "amplitude"}

# The robustness tests, by simulator variant.
VARIANT_LABELS = {
    "unseen": "Unseen foregrounds",
    "gain": "1 % gain errors",
    "beam": "1 % beam errors",
    "band-pass": "1 % bandpass errors",
    "cosmology": "Shifted cosmology",
}

# The stored names of the simulations that are compared with the real sky by default.
NOMINAL_SIMULATION = "The usual simulation"
UNSEEN_SIMULATION = "The one with unseen foregrounds"

_DISPLAY_NAMES = {
    NOISE_FLOOR: "Noise floor",
    "Paper's NILC": "NILC of Pratt et al.",
    NOMINAL_SIMULATION: "Nominal simulation",
    UNSEEN_SIMULATION: "Simulation with unseen foregrounds",
}


def get_display_name(name: str) -> str:
    """Return the display name of the method or simulation that is stored as `name`."""
    return _DISPLAY_NAMES.get(name, name)


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits and no trailing zeros."""
    return f"{float(format(value, f'.{digits}g')):g}"


def format_amplitude(target: TargetComponent, value: float) -> str:
    """Format a map value, given in uK_CMB or y, with its display unit."""
    scale, unit = DISPLAY_UNITS[target]
    return f"{format_number(scale * value)} {unit}"


def format_bin(target: TargetComponent, axis: str, low: float, high: float) -> str:
    """Format the bin ``[low, high)`` of `axis`, which is a key of `AXIS_LABELS`."""
    if axis == "by_multipole":
        return f"{ELL} = {low} to {high - 1}"
    if axis == "by_latitude":
        return f"|b| = {low}° to {high}°"
    start = format_number(DISPLAY_UNITS[target][0] * low)
    return f"{TARGET_SYMBOLS[target]} = {start} to {format_amplitude(target, high)}"
