"""Adapters from a trained `Model` to the inputs of the validation suite."""

from functools import partial
from typing import Any

from tqdm import tqdm

from deepsep.methods.model import Model
from deepsep.methods.ood import OOD_REFERENCE_COUNT, OodReference
from deepsep.options.training import CMB_PRESETS, SZ_PRESETS
from deepsep.simulate.simulator import Simulator
from deepsep.validation.sky_factory import SkyFactory, build_task_simulator
from deepsep.validation.task import NETWORK, MethodUnderTest, ValidationTask


def wrap_model(model: Model, passes: int | None = None) -> MethodUnderTest:
    """Wrap `model` as the method under test, with `passes` Monte Carlo dropout samples."""
    sampler = partial(model.sample_maps, passes=passes) if model.has_dropout else None
    return MethodUnderTest(NETWORK, partial(model.predict, passes=passes), sampler)


def build_task(model: Model) -> ValidationTask:
    """Build the task that has the model's target, instrument and grid."""
    return ValidationTask(model.metadata.target, model.metadata.instrument, model.metadata.grid)


def build_sky_factory(model: Model, simulator: Simulator) -> SkyFactory:
    """Build a factory of skies at the model's input beams."""
    return SkyFactory(build_task(model), simulator, native_beams=model.traits.has_native_beams)


def get_training_config(model: Model) -> dict[str, Any]:
    """Return the model's training configuration; for imported weights, the closest preset."""
    metadata = model.metadata
    if "imported_from" not in metadata.configuration:
        return metadata.configuration
    if metadata.target == "cmb":
        return CMB_PRESETS["paper"] | {"dust": "fds7"}
    return SZ_PRESETS["paper"]


def simulate_ood_reference(model: Model, *, progress: bool) -> OodReference:
    """Compute the OOD reference from skies of the model's training distribution.

    The result is empty unless the built-in simulator made the training skies.
    """
    configuration = model.metadata.configuration
    if any(configuration.get(key) for key in ("imported_from", "manifest", "real_maps")):
        return ()
    factory = build_sky_factory(model, build_task_simulator(build_task(model), configuration))
    sky_count = OOD_REFERENCE_COUNT[model.metadata.target]
    # One third of the sky is within 20 degrees of the Galactic plane.
    return model.compute_ood_reference(
        factory.simulate_sky(index, grid=factory.draw_grid(index, in_plane=index % 3 == 0)).sky
        for index in tqdm(range(sky_count), "OOD reference", unit="sky", disable=not progress)
    )
