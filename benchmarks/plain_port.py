"""A direct implementation of Petroff et al. (2020): the test oracle and the speed baseline.

It has one encoder for each band, and uses `tf.sparse` products, TensorFlow's random numbers and
automatic differentiation throughout. It shares no code with the package.
"""

import math
from collections.abc import Callable

import healpy as hp
import numpy as np
import scipy.sparse
import tensorflow as tf

CHEBYSHEV_ORDER = 9
FEATURE_COUNT = 6
# The authors' kernel widths of the graph weights, by nside.
KERNEL_WIDTHS = {32: 0.025, 64: 0.01228, 128: 0.00614, 256: 0.00307, 512: 0.00154, 1024: 0.00077}


def build_scaled_laplacian(nside: int, eigenvalue: float) -> tf.SparseTensor:
    """Build ``1.5 L / (1.02 eigenvalue) - I`` for the eight-neighbor graph, in NESTED order."""
    npix = 12 * nside**2
    power_law = np.polyfit(np.log(list(KERNEL_WIDTHS)), np.log(list(KERNEL_WIDTHS.values())), 1)
    width = KERNEL_WIDTHS.get(nside, np.exp(np.polyval(power_law, np.log(nside))))
    points = np.transpose(hp.pix2vec(nside, np.arange(npix), nest=True))
    neighbors = hp.get_all_neighbours(nside, np.arange(npix), nest=True)
    row, column = np.nonzero(neighbors >= 0)[1], neighbors[neighbors >= 0]
    distance = np.linalg.norm(points[row] - points[column], axis=1)
    weights = scipy.sparse.csr_array((np.exp(-np.log(2) * (distance / width) ** 2), (row, column)))
    inverse_sqrt_degree = scipy.sparse.diags_array(weights.sum(axis=1) ** -0.5)
    identity = scipy.sparse.eye_array(npix)
    matrix = (
        1.5 / (1.02 * eigenvalue) * (identity - inverse_sqrt_degree @ weights @ inverse_sqrt_degree)
        - identity
    ).tocoo()
    indices = np.column_stack([matrix.row, matrix.col])
    return tf.sparse.reorder(tf.SparseTensor(indices, matrix.data.astype("float32"), matrix.shape))


class PlainNetwork:
    """The network, which maps one sky `(npix, bands)` to a mean and a log precision `(npix, 2)`.

    `weights` is keyed by the names of the authors' layers.
    """

    def __init__(self, nside: int, bands: int, get_eigenvalue: Callable[[int], float]) -> None:
        self.nsides = [nside >> level for level in range(nside.bit_length())]
        self.bands = bands
        self.graphs = {
            level_nside: build_scaled_laplacian(level_nside, get_eigenvalue(level_nside))
            for level_nside in self.nsides
        }
        self.weights: dict[str, tf.Variable] = {}
        self.fan_in: dict[str, int] = {}
        for level_nside in self.nsides:
            for band in range(bands):
                self._add_conv(
                    f"encoder/nside{level_nside}/band{band}/conv1",
                    1 if level_nside == nside else FEATURE_COUNT,
                )
                self._add_conv(f"encoder/nside{level_nside}/band{band}/conv2", FEATURE_COUNT)
                self._add_layer(f"skip/nside{level_nside}/band{band}", FEATURE_COUNT, 1.0, 0.0)
            if level_nside > 1:
                self._add_conv(f"decoder/nside{level_nside}/conv1", FEATURE_COUNT)
                self._add_conv(f"decoder/nside{level_nside}/conv2", FEATURE_COUNT)
        self._add_conv("head", FEATURE_COUNT, output_count=2)

    def _add_layer(self, name: str, fan_in: int, kernel: tf.Tensor, bias: tf.Tensor) -> None:
        self.fan_in[name] = fan_in
        for part, value in {"kernel": kernel, "bias": bias, "p_logit": -math.log(9)}.items():
            self.weights[f"{name}/{part}"] = tf.Variable(value)

    def _add_conv(self, name: str, fan_in: int, output_count: int = FEATURE_COUNT) -> None:
        stddev = 1 / math.sqrt(fan_in * (CHEBYSHEV_ORDER + 0.5) / 2)
        kernel = tf.random.truncated_normal((fan_in * CHEBYSHEV_ORDER, output_count), stddev=stddev)
        self._add_layer(name, fan_in, kernel, tf.random.uniform((output_count,), -0.05, 0.05))

    def _apply_dropout(self, name: str, x: tf.Tensor, training: bool) -> tf.Tensor:
        if not training:
            return x
        logit = self.weights[f"{name}/p_logit"]
        uniform = tf.random.uniform(x.shape, 1e-7, 1 - 1e-7)
        drop_mask = tf.sigmoid((logit + tf.math.log(uniform) - tf.math.log(1 - uniform)) * 1.5)
        return x * (1 - drop_mask) / (1 - tf.sigmoid(logit))

    def _apply_conv(self, name: str, x: tf.Tensor, nside: int, training: bool) -> tf.Tensor:
        terms = [self._apply_dropout(name, x, training)]
        terms.append(tf.sparse.sparse_dense_matmul(self.graphs[nside], terms[0]))
        for _ in range(CHEBYSHEV_ORDER - 2):
            terms.append(
                2 * tf.sparse.sparse_dense_matmul(self.graphs[nside], terms[-1]) - terms[-2]
            )
        stacked = tf.reshape(tf.stack(terms, axis=-1), (x.shape[0], -1))
        return stacked @ self.weights[f"{name}/kernel"] + self.weights[f"{name}/bias"]

    def __call__(self, sky: tf.Tensor, training: bool = False) -> tf.Tensor:
        skips = dict.fromkeys(self.nsides, 0.0)
        for band in range(self.bands):
            x = sky[:, band : band + 1]
            for level_nside in self.nsides:
                if level_nside != self.nsides[0]:
                    x = tf.nn.max_pool1d(x[None], 4, 4, "VALID")[0]
                for conv in ("conv1", "conv2"):
                    x = tf.nn.elu(
                        self._apply_conv(
                            f"encoder/nside{level_nside}/band{band}/{conv}",
                            x,
                            level_nside,
                            training,
                        )
                    )
                name = f"skip/nside{level_nside}/band{band}"
                scaled = self._apply_dropout(name, x, training) * self.weights[f"{name}/kernel"]
                skips[level_nside] += scaled + self.weights[f"{name}/bias"]
        x = tf.nn.elu(skips[1])
        for level_nside in self.nsides[-2::-1]:
            x = self._apply_conv(
                f"decoder/nside{level_nside}/conv1", tf.repeat(x, 4, axis=0), level_nside, training
            )
            x = tf.nn.elu(
                self._apply_conv(
                    f"decoder/nside{level_nside}/conv2",
                    tf.nn.elu(x + skips[level_nside]),
                    level_nside,
                    training,
                )
            )
        return self._apply_conv("head", x, self.nsides[0], training)

    def compute_penalty(self, sky_count: int) -> tf.Tensor:
        """Compute the concrete-dropout regularizer for a training set of `sky_count` skies."""
        total = 0.0
        for name, fan_in in self.fan_in.items():
            p = tf.sigmoid(self.weights[f"{name}/p_logit"])
            total += 1e-8 * tf.reduce_sum(self.weights[f"{name}/kernel"] ** 2) / (1 - p)
            total += 2 * fan_in * (p * tf.math.log(p) + (1 - p) * tf.math.log(1 - p))
        return total / sky_count


def compute_paper_loss(target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Compute the paper's Gaussian negative log-likelihood, without the dropout regularizer."""
    mean, log_precision = output[..., 0], output[..., 1]
    return tf.reduce_mean(0.5 * ((target - mean) ** 2 * tf.exp(log_precision) - log_precision))
