"""The registry of foreground components.

To add a component, write a module with a function of one of the two signatures below, and append
it to the matching table. The key labels the component's random stream, so it must be new, and it
must never change. The order of the entries is the order of summation.
"""

from collections.abc import Callable

import numpy as np

from deepsep.options.training import TrainingConfig
from deepsep.simulate.carbon_monoxide import draw_co_lines
from deepsep.simulate.cib import draw_cib
from deepsep.simulate.foreground import Foreground
from deepsep.simulate.free_free import draw_free_free
from deepsep.simulate.galaxy import Galaxy
from deepsep.simulate.point_sources import draw_point_sources
from deepsep.simulate.spinning_dust import draw_spinning_dust
from deepsep.simulate.synchrotron import draw_synchrotron
from deepsep.simulate.thermal_dust import draw_thermal_dust
from deepsep.sky.geometry import Geometry

type GalacticComponent = Callable[[Galaxy, TrainingConfig, np.random.Generator], Foreground]
type ExtragalacticComponent = Callable[[Geometry, TrainingConfig, np.random.Generator], Foreground]

# PySM's Galaxy replaces all of these in the skies that use it.
GALACTIC_COMPONENTS: dict[str, GalacticComponent] = {
    "synchrotron": draw_synchrotron,
    "free-free": draw_free_free,
    "spinning dust": draw_spinning_dust,
    "dust": draw_thermal_dust,
    "co": draw_co_lines,
}

EXTRAGALACTIC_COMPONENTS: dict[str, ExtragalacticComponent] = {
    "sources": draw_point_sources,
    "cib": draw_cib,
}
