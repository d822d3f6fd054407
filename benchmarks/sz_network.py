"""Training and prediction time of SZU small on 128 x 128 patches, against a plain Keras port.

python -m benchmarks.sz_network [BATCH_SIZE]
"""

import sys
from functools import partial

import numpy as np

from benchmarks.plain_szu import build_plain_szu
from benchmarks.processes import measure_seconds
from deepsep.networks import szu

_ROUND_COUNT = 7


def main(batch_size: int = 2) -> None:
    rng = np.random.default_rng(0)
    maps, y = rng.normal(size=(batch_size, 9, 128, 128)), rng.normal(size=(batch_size, 128, 128))
    networks = (build_plain_szu(9, 128), szu(9, "small"))
    for network in networks:
        network.compile("adam", "mae")
    workloads = {
        "training": [partial(network.train_on_batch, maps, y) for network in networks],
        "prediction": [partial(network.predict_on_batch, maps) for network in networks],
    }
    print(f"{'s per patch':16}{'plain':>8}{'deepsep':>9}{'ratio':>7}")
    for name, pair in workloads.items():
        # Alternating calls see the same machine load. The first round compiles and is dropped.
        times = [[measure_seconds(workload) for workload in pair] for _ in range(1 + _ROUND_COUNT)][
            1:
        ]
        plain_seconds, deepsep_seconds = np.median(times, axis=0) / batch_size
        ratio = plain_seconds / deepsep_seconds
        print(f"{name:16}{plain_seconds:8.3f}{deepsep_seconds:9.3f}{ratio:7.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
