"""The rotational lines of Galactic carbon monoxide."""

import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.simulate.fields import draw_lognormal_factor
from deepsep.simulate.foreground import Foreground
from deepsep.simulate.galaxy import Galaxy

_FIRST_LINE_GHZ = 115.271
_LINE_RATIOS = (1.0, 0.55, 0.25, 0.1, 0.03)  # relative to J = 1-0
_HALF_MOLECULAR_OPTICAL_DEPTH = 6e-5


def draw_co_lines(galaxy: Galaxy, config: TrainingConfig, rng: np.random.Generator) -> Foreground:
    """Draw the five lowest lines, which trace the dust where its optical depth is high.

    Line j (from 0) is the first line times a fixed ratio and the j-th power of an excitation map.
    """
    optical_depth = galaxy.optical_depth
    molecular_fraction = optical_depth**2 / (optical_depth**2 + _HALF_MOLECULAR_OPTICAL_DEPTH**2)
    first_line = 8e10 * draw_lognormal_factor(rng, 0.3) * optical_depth * molecular_fraction
    first_line = first_line * np.exp(galaxy.draw_parameter_map(rng, 0, 0.4))
    excitation = np.exp(galaxy.draw_parameter_map(rng, rng.normal(0, 0.1), 0.12))
    lines = {
        (j + 1) * _FIRST_LINE_GHZ: ratio * first_line * excitation**j
        for j, ratio in enumerate(_LINE_RATIOS)
    }
    return Foreground(lines=lines)
