"""A trained model of any method. Keras is imported only when the network itself is needed."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from deepsep.io.atomic_writes import write_files_atomically
from deepsep.io.files import PathLike
from deepsep.io.versions import read_record
from deepsep.methods.base import MethodTraits, PredictionRequest, Scaling
from deepsep.methods.boundaries import inflate_edge_sigma
from deepsep.methods.digest import (
    compute_model_digest,
    compute_scaling_digest,
    hash_network_weights,
    hash_stored_weights,
)
from deepsep.methods.ood import (
    OodReference,
    OodScore,
    compute_ood_score,
    log_ood_score,
    round_statistics,
)
from deepsep.methods.storage import (
    CALIBRATION_FILE,
    METADATA_FILE,
    NETWORK_FILE,
    Calibration,
    ModelMetadata,
    find_model_directory,
    read_network,
)
from deepsep.methods.tile_cache import TileCache
from deepsep.preprocess.header_checks import check_pixel_size
from deepsep.runtime.errors import InputError
from deepsep.runtime.footprint import TENSORFLOW_BYTES
from deepsep.sky.instrument import AnyGrid
from deepsep.sky.maps import Separation, SkyMaps

if TYPE_CHECKING:
    import keras

    from deepsep.methods.sampling import DropoutSampler


class Model:
    """A network with the metadata and the calibration that turn band maps into a `Separation`.

    Parameters
    ----------
    name
        The packaged model's name or the model directory, for messages and FITS headers.
    metadata
        The content of `model.json`.
    network
        A function that returns the `keras.Model`. It is called once, on first use.
    calibration
        The content of `calibration.json`. Default: no bias correction and no OOD reference.
    network_path
        The `.keras` file that `network` loads, so that `digest` need not import Keras.
    """

    def __init__(
        self,
        name: str,
        metadata: ModelMetadata,
        network: Callable[[], keras.Model],
        calibration: Calibration | None = None,
        network_path: Path | None = None,
    ) -> None:
        self.name = name
        self.metadata = metadata
        self.calibration = calibration or Calibration()
        self._get_network = network
        self._network_path = network_path
        self._method = metadata.method

    @property
    def traits(self) -> MethodTraits:
        """The traits of the model's method."""
        return self._method.traits

    @property
    def method_label(self) -> str:
        """The value of `Separation.method` in this model's results."""
        return self.traits.label

    @property
    def has_dropout(self) -> bool:
        """Whether predictions are averages over Monte Carlo dropout samples."""
        return self.metadata.target in self.traits.dropout_targets

    @property
    def digest(self) -> str:
        """The `MODELID` of results: a digest of the weights and of `model.json`.

        It does not load the network. Once that is loaded, the weights in memory are hashed.
        """
        if self._network_path is None or "network" in vars(self):
            return compute_model_digest(self.metadata, hash_network_weights(self.network))
        return compute_model_digest(self.metadata, hash_stored_weights(self._network_path))

    def matches_digest(self, digest: str) -> bool:
        """Check whether a map's `MODELID` is this model's, in its current or its format-1 form."""
        return digest == compute_scaling_digest(self.metadata) or digest == self.digest

    @functools.cached_property
    def network(self) -> keras.Model:
        """The Keras network, loaded on first access."""
        return self._get_network()

    @functools.cached_property
    def sampler(self) -> DropoutSampler:
        """The compiled forward pass of `network`."""
        network = self.network  # before the import below, so that Keras is imported quietly
        from deepsep.methods.sampling import DropoutSampler

        return DropoutSampler(network, self.traits.samples_per_call)

    def get_scaling[ScalingType: Scaling](self, scaling_type: type[ScalingType]) -> ScalingType:
        """Return `metadata.scaling`, narrowed to the calling method's own type."""
        scaling = self.metadata.scaling
        if not isinstance(scaling, scaling_type):
            raise TypeError(f"Expected {scaling_type.__name__}, got {type(scaling).__name__}.")
        return scaling

    def estimate_memory_bytes(self, grid: AnyGrid) -> float:
        """Estimate the peak memory of `predict` on `grid`, including TensorFlow."""
        instrument = self.metadata.instrument
        return TENSORFLOW_BYTES + self._method.estimate_prediction_memory(instrument, grid)

    def predict(
        self,
        sky: SkyMaps,
        *,
        passes: int | None = None,
        seed: int = 0,
        tile_cache: TileCache | None = None,
        progress: bool = False,
    ) -> Separation:
        """Estimate the target and its uncertainty from preprocessed band maps.

        Parameters
        ----------
        sky
            The model's bands in uK_CMB. A CMB model requires its training grid. A y model accepts
            any geometry whose pixels resolve its beam, and smooths the bands itself.
        passes
            The number of Monte Carlo dropout samples. Default: `metadata.passes`.
        seed
            The seed of the dropout masks.
        tile_cache
            The on-disk cache of network outputs, for a tiled method.
        """
        request = PredictionRequest(
            self._resolve_sample_count(passes, seed), seed, progress, tile_cache
        )
        separation = self._method.predict_map(self, self._prepare_sky(sky), request)
        return inflate_edge_sigma(separation, sky.beams)

    def sample_maps(
        self, sky: SkyMaps, *, passes: int | None = None, seed: int = 0, progress: bool = False
    ) -> Iterator[np.ndarray]:
        """Yield `passes` samples of the predictive distribution, each of shape `(pixel_count,)`.

        A sample is the mean of one dropout pass plus white noise of the variance that the pass
        predicts. Invalid pixels are NaN. The arguments are those of `predict`.
        """
        rng, sample_count = np.random.default_rng(seed), self._resolve_sample_count(passes, seed)
        request = PredictionRequest(sample_count, seed)
        samples = self._method.sample_maps(self, self._prepare_sky(sky), request)
        for mean, sigma in tqdm(
            samples, "Dropout samples", sample_count, unit="sample", disable=not progress
        ):
            noise = self.metadata.sigma_scale * rng.normal(0, sigma)
            yield np.where(sky.valid, mean + noise, np.nan)

    def compute_input_statistics(self, sky: SkyMaps) -> np.ndarray:
        """Compute `predict(sky).input_statistics` on the training grid, without the network."""
        return self._method.compute_input_statistics(self, self._prepare_sky(sky))

    def compute_ood_reference(self, skies: Iterable[SkyMaps]) -> OodReference:
        """Compute the value of `Calibration.input_statistics` from training skies."""
        return round_statistics(row for sky in skies for row in self.compute_input_statistics(sky))

    def log_ood_score(self, separation: Separation) -> OodScore | None:
        """Compute, log and return the out-of-distribution score of the inputs of `separation`."""
        score = compute_ood_score([separation], self.calibration.input_statistics)
        log_ood_score(score, self.calibration.input_statistics)
        return score

    def build_baselines(self) -> dict[str, Callable[[SkyMaps], Separation]]:
        """Build a separator for each network-free stage of the method, by validation label."""
        predictors = self._method.get_baseline_predictors()
        return {label: functools.partial(predict, self) for label, predict in predictors.items()}

    def build_separation(
        self,
        sky: SkyMaps,
        values: np.ndarray,
        sigmas: np.ndarray | None = None,
        input_statistics: np.ndarray | None = None,
    ) -> Separation:
        """Wrap a method's estimate: set invalid pixels to NaN and apply `sigma_scale`.

        `values` has shape `(pixel_count,)`. `sigmas` has shape `(1 or 2, pixel_count)`: the
        predicted noise and, with dropout, the standard deviation between samples.
        """
        sigma_noise, sigma_model = None, None
        if sigmas is not None:
            calibrated = np.where(sky.valid, self.metadata.sigma_scale * sigmas, np.nan)
            sigma_noise, sigma_model = calibrated[0], calibrated[1] if len(sigmas) > 1 else None
        return Separation(
            np.where(sky.valid, values, np.nan),
            sky.grid,
            sky.frame,
            self.method_label,
            sigma_noise,
            sigma_model,
            signal=self.metadata.target,
            input_statistics=input_statistics,
        )

    def save(self, directory: PathLike) -> None:
        """Write the model directory. `model.json` is written last, and marks it as complete."""
        write_files_atomically({
            Path(directory, NETWORK_FILE): self.network.save,
            Path(directory, CALIBRATION_FILE): self.calibration.to_json(),
            Path(directory, METADATA_FILE): self.metadata.to_json(),
        })  # fmt: skip

    def _prepare_sky(self, sky: SkyMaps) -> SkyMaps:
        """Check the bands and the grid of `sky`, and for y smooth it to the input beam."""
        metadata, band_names = self.metadata, self.metadata.instrument.band_names
        if metadata.target == "y":
            if sky.bands != band_names:
                raise InputError(f"{self.name} takes bands {band_names}, got {sky.bands}.")
            check_pixel_size(sky.geometry, metadata.grid.fwhm_arcmin)
            return sky.smooth_to_fwhm(metadata.input_fwhm_arcmin)
        if (sky.bands, sky.grid) != (band_names, metadata.grid):
            raise InputError(
                f"{self.name} takes bands {band_names} at {metadata.grid}, got {sky.bands} at "
                f"{sky.grid}. Use separate_cmb, which converts maps to the model's grid."
            )
        return sky

    def _resolve_sample_count(self, passes: int | None, seed: int) -> int:
        if passes is not None and not self.has_dropout:
            raise InputError(f"{self.name} has no dropout, so --passes does not apply. Omit it.")
        sample_count = (self.metadata.passes or 2) if passes is None else passes
        if sample_count < 2 or not 0 <= seed < 2**31:
            raise InputError(
                "Dropout sampling requires --passes >= 2 and 0 <= --seed < 2^31, got "
                f"{sample_count} and {seed}."
            )
        return sample_count


def load(name_or_folder: PathLike) -> Model:
    """Load a model. Its network is read on first use.

    Parameters
    ----------
    name_or_folder
        The name of a packaged model, such as `"planck-cmb"`; or the directory that a training run
        or a weight import wrote.
    """
    directory = find_model_directory(name_or_folder)
    metadata = read_record(ModelMetadata, directory / METADATA_FILE)
    calibration_path = directory / CALIBRATION_FILE
    network_path = directory.resolve() / NETWORK_FILE
    return Model(
        os.fspath(name_or_folder),
        metadata,
        functools.partial(read_network, network_path, metadata),
        read_record(Calibration, calibration_path) if calibration_path.exists() else None,
        network_path,
    )
