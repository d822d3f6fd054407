"""The configuration of a training run or a simulation, and its presets.

Each field is a TOML key. `run.json` and `model.json` store the keys in the order of the fields, so
append a new key, and give it `exclude_if` for its default to keep stored files unchanged.
"""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from deepsep.options.base import Options
from deepsep.options.common import COLUMN_FLAG, INSTRUMENT_CHOICES, INSTRUMENT_FLAG, UNIT_FLAG
from deepsep.options.flags import Flag, parse_list
from deepsep.options.value_types import Nside

DustModel = Literal["mixed", "mbb", "fds7", "fds8"]
_Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda names: (names,) if isinstance(names, str) else names)
]

MAX_SKY_COUNT = 10**6

SIMULATOR_KEYS = {
    "cosmologies",
    "dust",
    "point_sources",
    "systematics",
    "smooth_noise",
    "pysm",
    "pysm_file",
    "pysm_share",
}
# The keys that identify a set of skies. A file enters by the digest of its content, not its path.
ORIGIN_KEYS = {"seed", *SIMULATOR_KEYS} - {"pysm_file"}
_RESIDUAL_KEYS = {"adaptive", "features", "layers", "pixels"}
_SZU_KEYS = {"sizes", "start_thresholds", "crop", "crops"}

PETROFF_BANDS = ("70", "100", "143", "217", "353", "545", "857")

# The fields' defaults are the preset `quick`.
CMB_PRESETS: dict[str, dict[str, Any]] = {
    "quick": {},
    "full": {
        "nside": 512,
        "train_skies": 100,
        "validation_skies": 8,
        "test_skies": 4,
        "pixels": 6_000_000,
        "epochs": 1,  # more epochs overfit so few skies
    },
    "paper": {
        "nside": 512,
        "train_skies": 800,
        "validation_skies": 20,
        "test_skies": 200,
        "cosmologies": 1020,
        "dust": "fds8",
        "point_sources": False,
        "systematics": False,
        "smooth_noise": False,
        "design": "paper",
        "epochs": 400,
        "learning_rate": 1e-3,
        "passes": 100,
    },
}

SZ_PRESETS: dict[str, dict[str, Any]] = {
    "quick": {},
    "full": {
        "backgrounds": 4000,
        "signal_maps": 30,
        "cosmologies": 4,
        "pixels": 5_000_000,
        "test_patches": 200,
    },
    "paper": {
        "fwhm_arcmin": 10,
        "pixel_arcmin": 2,
        "patch": 512,
        "crop": 128,
        "backgrounds": 700,
        "min_latitude_deg": 20,
        "signal_maps": 111,
        "patches_per_map": 700,
        "correlated": False,
        "systematics": False,
        "split": "signal",
        "folds": 3,
        "design": "paper",
        "sizes": ("small", "large"),
        "start_thresholds": (60, 10),
        "epochs": 60,
        "test_patches": 200,
        "batch": 128,
        "learning_rate": 1e-3,
    },
}

_COSMOLOGIES_DESCRIPTION = (
    "Number of random cosmologies, each with a CAMB spectrum, which the skies use in turn."
)


class TrainingConfig(Options):
    """The keys that are common to the CMB and Compton y."""

    preset: Annotated[Literal["quick", "full", "paper"], Flag(metavar="NAME", value_type=str)] = (
        Field(
            default="quick",
            description="Set of defaults for the other keys: `quick`, `full`, or `paper` for the "
            "published recipe.",
        )
    )
    seed: Annotated[int, Flag()] = Field(
        default=0,
        ge=0,
        lt=2**31 - 1,
        description="Seed of the skies, the initial weights, the example order and dropout.",
    )

    instrument: Annotated[str, INSTRUMENT_FLAG] = Field(
        default="planck", description=f"Instrument: {INSTRUMENT_CHOICES}."
    )
    bands: Annotated[
        tuple[str, ...] | None, Flag(metavar="A,B,...", value_type=str, parse=parse_list)
    ] = Field(
        default=None,
        description="Names of the bands to use. Default: all; for the CMB preset `paper` with "
        "`planck`, 70 to 857 GHz.",
    )

    cosmologies: int = Field(default=8, ge=1, description=_COSMOLOGIES_DESCRIPTION)
    dust: Annotated[DustModel, Flag(metavar="MODEL", value_type=str)] = Field(
        default="mixed",
        description="Thermal dust SED: one modified blackbody (`mbb`), a two-component model of "
        "Finkbeiner et al. 1999 (`fds7`, `fds8`), or a random one of these for each sky (`mixed`).",
    )
    point_sources: Annotated[bool, Flag()] = Field(
        default=True, description="Simulate radio sources and dusty galaxies."
    )
    systematics: bool = Field(
        default=True,
        description="Draw errors in each band's gain, beam width, frequency and zero level.",
    )
    smooth_noise: bool = Field(
        default=True,
        description="Smooth the noise to the common beam, as for real maps. If false, white noise "
        "is added after the smoothing, as in Petroff et al. 2020.",
    )
    pysm: Annotated[
        tuple[str, ...], Flag(metavar="d1,s1,...", value_type=str, parse=parse_list)
    ] = Field(
        default=(),
        description="PySM 3 presets that replace the simulator's Galaxy. PySM downloads their "
        "templates.",
    )
    pysm_file: str | None = Field(
        default=None,
        description="TOML file with a table of PySM 3 keys for each Galactic component.",
    )
    pysm_share: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="Fraction of the skies that use PySM's Galaxy, if one is configured.",
    )

    # The registry in `deepsep.methods` validates this value.
    design: str = Field(
        default="signal-preserving",
        description="Method to train: `signal-preserving` (the residual method), or `paper` "
        "(Petroff et al. 2020 for the CMB, SZU of Pratt et al. 2025 for y).",
    )
    adaptive: bool = Field(
        default=True,
        description="Residual method: adapt the linear first stage to each sky. If false, the "
        "response to the target is exactly 1, and the error is larger.",
    )
    features: int = Field(
        default=96, ge=1, le=1024, description="Residual method: width of the hidden layers."
    )
    layers: int = Field(
        default=3, ge=1, le=32, description="Residual method: number of hidden layers."
    )
    pixels: int = Field(
        default=1_500_000,
        ge=1,
        le=50_000_000,
        description="Residual method: number of training pixels drawn from the skies. Each takes "
        "up to 700 bytes of memory and of disk.",
    )

    epochs: Annotated[int, Flag()] = Field(
        default=4, ge=1, description="Number of passes over the training examples."
    )
    batch: Annotated[int, Flag()] = Field(
        default=8,
        ge=1,
        description="Examples per step, over all replicas: bundles of 256 pixels (residual), skies "
        "(Petroff) or crops (SZU). The default is raised to a multiple of the replica count times "
        "`accumulate`, and for Petroff it is that product.",
    )
    accumulate: Annotated[int, Flag()] = Field(
        default=1,
        ge=1,
        description="Number of micro-batches per step (gradient accumulation), to save memory. For "
        "SZU the default is the least that fits a small machine: 16 for the preset `paper`.",
    )
    learning_rate: Annotated[float, Flag()] = Field(
        default=4e-3,
        gt=0,
        description="Peak learning rate of Adam. It follows a cosine schedule (residual), is "
        "constant (Petroff) or is halved once (SZU).",
    )
    replicas: Annotated[int, Flag()] = Field(
        default=1,
        ge=1,
        le=256,
        description="Number of GPUs, or else of logical CPU devices, in each worker.",
    )

    @property
    def is_paper_recipe(self) -> bool:
        """Whether the run follows the published recipe for its target."""
        return self.design == "paper"


class CmbTrainingConfig(TrainingConfig):
    """The configuration of a CMB run."""

    presets: ClassVar = CMB_PRESETS

    nside: Annotated[Nside, Flag()] = Field(
        default=64,
        ge=4,
        le=2048,
        description="HEALPix nside of the skies, a power of two. A preset's value is capped at the "
        "instrument's.",
    )
    fwhm_arcmin: Annotated[float | None, Flag("--fwhm", "ARCMIN")] = Field(
        default=None,
        ge=0,
        le=3600,
        description="FWHM of the common beam in arcmin; 0 keeps each band's beam. Default: 13.1 x "
        "512 / nside or the median of the bands, whichever is larger; for Petroff, the widest "
        "beam if a band cannot be deconvolved to that.",
    )

    manifest: Annotated[str | None, Flag(metavar="FILE.csv")] = Field(
        default=None, description="Manifest of external simulations, which replace the simulator."
    )
    train_skies: Annotated[int, Flag()] = Field(
        default=280, ge=1, le=MAX_SKY_COUNT, description="Number of simulated training skies."
    )
    validation_skies: Annotated[int, Flag()] = Field(
        default=32,
        ge=1,
        le=MAX_SKY_COUNT,
        description="Number of skies that select the best epoch, calibrate sigma and fit the bias "
        "correction.",
    )
    test_skies: Annotated[int, Flag()] = Field(
        default=16, ge=1, le=MAX_SKY_COUNT, description="Number of skies for the report."
    )

    passes: int = Field(
        default=4,
        ge=2,
        description="The model's default number of Monte Carlo dropout samples in prediction.",
    )

    def dump_effective_keys(self) -> dict[str, Any]:
        """Dump the keys that affect this run, as JSON values."""
        unused_keys = set(_RESIDUAL_KEYS) if self.is_paper_recipe else set()
        if self.manifest:
            unused_keys |= SIMULATOR_KEYS | {"train_skies", "validation_skies", "test_skies"}
        return self.model_dump(mode="json", exclude=unused_keys)


class SzTrainingConfig(TrainingConfig):
    """The configuration of a Compton-y run."""

    presets: ClassVar = SZ_PRESETS

    fwhm_arcmin: Annotated[float | None, Flag("--fwhm", "ARCMIN")] = Field(
        default=None,
        ge=0.1,
        le=120,
        description="Beam FWHM of the y maps in arcmin. Default: as for the ILCs, 10 for Planck.",
    )
    pixel_arcmin: float | None = Field(
        default=None,
        ge=0.03,
        le=60,
        description="Pixel size of the patches in arcmin. Default: 0.3 times `fwhm_arcmin`.",
    )
    patch: Annotated[int, Flag()] = Field(
        default=192, ge=16, le=2048, description="Side of a square patch in pixels."
    )
    crop: Annotated[int, Flag()] = Field(
        default=32,
        ge=16,
        multiple_of=16,
        description="SZU: side of a training example in pixels, a multiple of 16 up to `patch`.",
    )

    backgrounds: Annotated[int, Flag()] = Field(
        default=1300,
        ge=1,
        le=MAX_SKY_COUNT,
        description="Number of background patches in all splits. Their centers are 5 degrees apart "
        "if that many fit.",
    )
    min_latitude_deg: float = Field(
        default=0,
        ge=0,
        le=80,
        description="Least absolute Galactic latitude of a background's center in degrees. "
        "Simulated validation and test backgrounds are beyond 20 degrees.",
    )
    real_maps: Annotated[tuple[str, ...], Flag("--real-map", "[BAND=]FILE", list[str])] = Field(
        default=(),
        description="Observed band maps or file patterns, HEALPix or images, from which the "
        "backgrounds are cut. Default: simulated backgrounds.",
    )
    unit: Annotated[str | dict[str, str] | None, UNIT_FLAG] = Field(
        default=None,
        description="Unit of `real_maps`, for all bands or by band. Default: the header's value.",
    )
    column: Annotated[_Names, COLUMN_FLAG] = Field(
        default=(),
        exclude_if=lambda names: not names,
        description="FITS columns or extensions to read from `real_maps`, `mask` and `y_maps`.",
    )
    mask: Annotated[str | None, Flag(metavar="FILE", value_type=Path)] = Field(
        default=None, description="Map that is 1 where the sky is to be used."
    )
    catalogs: Annotated[tuple[str, ...], Flag("--catalog", "FILE", list[str])] = Field(
        default=(),
        description="Catalogs of clusters that are excluded from the loss, out to 2 R500 (12 "
        "arcmin for a cluster without a size).",
    )

    signal_maps: Annotated[int, Flag()] = Field(
        default=10, ge=3, le=1000, description="Number of simulated y maps."
    )
    patches_per_map: Annotated[int, Flag()] = Field(
        default=10, ge=1, le=1000, description="Number of signal patches from each y map."
    )
    correlated: bool = Field(
        default=True, description="Simulate the infrared and radio emission of the halos."
    )
    y_maps: Annotated[tuple[str, ...], Flag("--y-map", "FILE", list[str])] = Field(
        default=(),
        description="Three or more external y maps or file patterns, HEALPix or images, unsmoothed "
        "and larger than a patch. Default: simulated y maps.",
    )
    y_ghz: Annotated[float | None, Flag()] = Field(
        default=None,
        ge=1,
        le=1000,
        description="Frequency in GHz of `y_maps`, if they are maps of temperature.",
    )
    y_unit: str | None = Field(
        default=None, description="Unit of `y_maps`. Default: the header's value."
    )

    split: Annotated[Literal["position", "signal"], Flag()] = Field(
        default="position",
        description="`position` holds out a tenth of the backgrounds each for validation and test. "
        "`signal` holds out only y maps, and all splits share the backgrounds.",
    )
    folds: Annotated[int, Flag()] = Field(
        default=1, ge=1, le=20, description="SZU: number of cross-validation folds."
    )
    sizes: tuple[Literal["small", "large"], ...] = Field(
        default=("small",), min_length=1, description="SZU: network sizes to train as candidates."
    )
    start_thresholds: tuple[float, ...] = Field(
        default=(60,),
        min_length=1,
        description="SZU: initial thresholds of the curriculum to train as candidates, in units of "
        "y = 2.895e-7.",
    )

    cosmologies: int = Field(default=2, ge=1, description=_COSMOLOGIES_DESCRIPTION)
    crops: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="SZU: random crops per epoch from each pair of background and signal.",
    )
    test_patches: int = Field(
        default=60, ge=1, description="Maximum number of test patches in the report."
    )

    def count_steps_per_epoch(self, pair_count: int) -> int:
        """Count SZU's steps in an epoch over `pair_count` pairs of background and signal."""
        return pair_count * self.crops // self.batch

    def dump_effective_keys(self) -> dict[str, Any]:
        """Dump the keys that affect this run, as JSON values."""
        unused_keys = set(_RESIDUAL_KEYS if self.is_paper_recipe else _SZU_KEYS)
        unused_keys |= SIMULATOR_KEYS if self.real_maps else {"real_maps", "unit"}
        unused_keys |= (
            {"signal_maps", "correlated"} if self.y_maps else {"y_maps", "y_ghz", "y_unit"}
        )
        return self.model_dump(mode="json", exclude=unused_keys)
