"""The forms in which a component describes its emission to the instrument model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from deepsep.sky.sed import ScalarOrArray

# From a frequency in GHz to a map in uK_RJ, of shape (pixel_count,).
type Emission = Callable[[float], np.ndarray]

# The harmonic modes of a map, and its SED: the factor that converts it to uK_RJ at a frequency.
type Template = tuple[np.ndarray, Callable[[ScalarOrArray], ScalarOrArray]]


@dataclass(frozen=True)
class Foreground:
    """The emission of one or more components, before any beam or bandpass.

    Attributes
    ----------
    continua
        Emission whose SED may vary from pixel to pixel.
    lines
        Spectral lines: for each frequency in GHz, a map in uK_RJ km/s.
    templates
        Emission with one SED for the whole sky.
    """

    continua: Sequence[Emission] = ()
    lines: Mapping[float, np.ndarray] = field(default_factory=dict)
    templates: Sequence[Template] = ()


def combine_foregrounds(foregrounds: Iterable[Foreground]) -> Foreground:
    """Combine foregrounds in the given order, which is the order of summation."""
    continua: list[Emission] = []
    lines: dict[float, np.ndarray] = {}
    templates: list[Template] = []
    for foreground in foregrounds:
        continua += foreground.continua
        templates += foreground.templates
        for ghz, line_map in foreground.lines.items():
            lines[ghz] = lines[ghz] + line_map if ghz in lines else line_map
    return Foreground(continua, lines, templates)
