"""An on-disk cache of network outputs, through which array jobs share the tiles of one map."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from deepsep.io.npz import DAMAGED_CACHE_MESSAGE, read_arrays, write_arrays
from deepsep.io.versions import VersionedRecord
from deepsep.runtime.sharding import Shard

log = logging.getLogger(__name__)

type TilePredictor = Callable[[np.ndarray], np.ndarray]


@dataclass
class TileCache:
    """One `.npz` file per tile in `directory`, named by a hash of the weights and the inputs.

    `shard` selects the tiles that this process predicts.
    """

    directory: Path
    shard: Shard
    used_paths: set[Path] = field(default_factory=set)
    miss_count: int = 0

    def wrap_predictor(
        self, predict: TilePredictor, weights: Sequence[np.ndarray]
    ) -> TilePredictor:
        """Return a cached version of `predict`, a network with these `weights`."""
        weights_hash = hashlib.sha256(b"".join(array.tobytes() for array in weights)).digest()

        def predict_cached(inputs: np.ndarray) -> np.ndarray:
            key = hashlib.sha256(weights_hash + inputs.tobytes()).hexdigest()
            path = self.directory / f"{key}.npz"
            if not path.exists():
                self.miss_count += 1
                write_arrays(path, VersionedRecord(), [predict(inputs)])
            self.used_paths.add(path)
            return read_arrays(path, VersionedRecord, DAMAGED_CACHE_MESSAGE)[1][0]

        return predict_cached

    def delete_used_tiles(self) -> None:
        """Delete the tiles that this process used, and the directory if it is then empty."""
        if not self.used_paths:
            return
        for path in self.used_paths:
            path.unlink(missing_ok=True)
        tile_count = len(self.used_paths)
        log.info(
            "%d of %d tiles were missing from %s.", self.miss_count, tile_count, self.directory
        )
        if any(self.directory.iterdir()):
            log.warning(
                "%s still contains tiles from other maps, weights or processors.", self.directory
            )
        else:
            self.directory.rmdir()
