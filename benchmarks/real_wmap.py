"""The packaged model and the ILCs on the real WMAP bands, against Planck's Commander map.

python -m benchmarks.real_wmap [MODEL]...

Several models are first scored on common validation skies. Use only that score to select one.
"""

import sys

import healpy as hp
import numpy as np

import deepsep
from benchmarks.shared import COMMANDER, COMMON_MASK, SHARED, WMAP_FILES
from deepsep.datasets.skies import FIRST_SKY_INDEX
from deepsep.validation.injected_signals import draw_gaussian_signal
from deepsep.validation.scores import score_map
from deepsep.validation.sky_factory import build_task_simulator
from deepsep.validation.trained_model import build_task


def subtract_commander(cmb_uk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return map minus Commander, with the in-mask monopole and dipole removed, and the mask."""
    mask = hp.read_map(COMMON_MASK) > 0.5
    difference = cmb_uk - hp.read_map(COMMANDER)
    basis = np.column_stack([np.ones(len(mask)), *hp.pix2vec(128, np.arange(len(mask)))])
    return difference - basis @ np.linalg.lstsq(basis[mask], difference[mask])[0], mask


def compute_rms_from_commander(cmb_uk: np.ndarray) -> tuple[float, float]:
    """Compute the rms difference from Commander in uK, inside and outside the common mask."""
    difference, mask = subtract_commander(cmb_uk)
    return float(difference[mask].std()), float(np.sqrt(np.mean(difference[~mask] ** 2)))


def measure_wmap_response(model: str) -> float:
    """Measure the model's response to a Gaussian map that is injected into every real band."""
    bands = {name: 1e3 * hp.read_map(path, dtype=float) for name, path in WMAP_FILES.items()}
    loaded_model = deepsep.load(model)
    injected_map = draw_gaussian_signal(loaded_model.metadata.grid, np.random.default_rng(1))
    before, after = (
        deepsep.separate_cmb(
            {name: values + added for name, values in bands.items()}, model=loaded_model, unit="uK"
        ).cmb
        for added in (0, injected_map)
    )
    return float(np.polyfit(injected_map, after - before, 1)[0])


def measure_validation_rms(names: tuple[str, ...]) -> dict[str, float]:
    """Measure each model's mean rms residual in the mask, on eight validation skies."""
    models = [deepsep.load(name) for name in names]
    task, errors = build_task(models[0]), np.zeros(len(names))
    simulator = build_task_simulator(task, models[0].metadata.configuration)
    for sky_index in range(FIRST_SKY_INDEX["validation"], FIRST_SKY_INDEX["validation"] + 8):
        labeled_sky = simulator.simulate_sky(sky_index, task.grid)
        score_mask = task.compute_score_mask(labeled_sky.sky)
        errors += [
            score_map(model.predict(labeled_sky.sky), labeled_sky.truth, score_mask)["rms_uk"] / 8
            for model in models
        ]
    return dict(zip(names, errors.tolist(), strict=True))


def main(model: str = "wmap-1deg-cmb", *other_models: str) -> None:
    for name, error in (
        measure_validation_rms((model, *other_models)).items() if other_models else ()
    ):
        print(f"{name}: {error:.4f} uK on validation skies")
    result = deepsep.separate_cmb(WMAP_FILES, model=model)
    ilc = {"method": "ilc", "instrument": "wmap-1deg"}
    nilc = ilc | {"method": "nilc"}
    pyilc = hp.read_map(SHARED / "reference/pyilc_wmap_cmb.fits")
    maps = {
        model: result.cmb,
        "the model, with --mask": deepsep.separate_cmb(
            WMAP_FILES, model=model, mask=COMMON_MASK
        ).cmb,
        **{
            other_model: deepsep.separate_cmb(WMAP_FILES, model=other_model).cmb
            for other_model in other_models
        },
        "pixel ILC": deepsep.separate_cmb(WMAP_FILES, **ilc).cmb,
        "pixel ILC, with --mask": deepsep.separate_cmb(WMAP_FILES, **ilc, mask=COMMON_MASK).cmb,
        "needlet ILC": deepsep.separate_cmb(WMAP_FILES, **nilc).cmb,
        "needlet ILC, with --mask": deepsep.separate_cmb(WMAP_FILES, **nilc, mask=COMMON_MASK).cmb,
        "pyilc": pyilc,
    }
    print(f"{'rms from Commander, uK':26}{'in the mask':>12}{'outside':>10}")
    for name, cmb in maps.items():
        print("{:26}{:12.2f}{:10.2f}".format(name, *compute_rms_from_commander(cmb)))
    difference, mask = subtract_commander(result.cmb)
    assert result.sigma is not None
    pulls = np.abs(difference / result.sigma)[mask]
    print(f"rms sigma in the mask: {np.sqrt(np.mean(result.sigma[mask] ** 2)):.2f} uK")
    print(f"differences within 1 and 2 sigma: {np.mean(pulls < 1):.1%}, {np.mean(pulls < 2):.1%}")
    print(f"response to injected signal: {measure_wmap_response(model):.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
