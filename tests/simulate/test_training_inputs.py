"""The mask of an SZ run: its column and its frame."""

import healpy as hp
import numpy as np
import pytest

from deepsep import InputError
from deepsep.datasets.patches import plan_patches
from deepsep.io.training_config import load_sz_config

SMALL_CONFIG = {"instrument": "planck-hfi", "backgrounds": 4, "patch": 32, "cosmologies": 1}
Z = hp.pix2vec(16, np.arange(3072))[2]


def get_patch_directions(plan):
    factories = [factory for split in plan.backgrounds.factories.values() for factory in split]
    return np.array([factory().geometry.compute_bounding_cap()[0] for factory in factories])


def test_mask_is_read_from_the_named_column_and_rotated(write_map):
    columns = {"column_names": ["NORTH", "SOUTH"], "coord": "C"}
    path = write_map("mask.fits", [1.0 * (Z > 0.8), 1.0 * (Z < -0.8)], "", **columns)
    plan = plan_patches(load_sz_config(mask=path, column="south", **SMALL_CONFIG))
    assert np.all(hp.Rotator(coord="GC")(get_patch_directions(plan).T)[2] < -0.75)
    assert (
        plan.digest
        != plan_patches(load_sz_config(mask=path, column="north", **SMALL_CONFIG)).digest
    )
    with pytest.raises(InputError, match="EAST"):
        plan_patches(load_sz_config(mask=path, column=["south", "east"], **SMALL_CONFIG))
