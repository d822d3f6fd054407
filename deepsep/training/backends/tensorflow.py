"""The TensorFlow training backend: data-parallel steps under a ``tf.distribute`` strategy."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import keras
import tensorflow as tf

from deepsep.networks import has_dropout
from deepsep.runtime.sharding import get_worker_shard
from deepsep.training.backends.base import Batch, ScalarWriter
from deepsep.training.loss import Loss


@dataclass(frozen=True)
class TensorFlowBackend:
    """Implements `TrainingBackend` on the replicas and workers of `strategy`."""

    strategy: tf.distribute.Strategy

    def enter_variable_scope(self) -> AbstractContextManager[None]:
        """Return the strategy's scope, which mirrors new variables on every replica."""
        return self.strategy.scope()

    def build_train_step(
        self,
        network: keras.Model,
        optimizer: keras.Optimizer,
        loss: Loss,
        *,
        clip_norm: float | None,
    ) -> Callable[[Iterable[Batch]], float]:
        """Create the optimizer's variables and build the function that applies one update."""
        with self.strategy.scope():
            optimizer.build(network.trainable_variables)
        return _DistributedUpdate(self.strategy, network, optimizer, loss, clip_norm)

    def build_eval_step(self, network: keras.Model, loss: Loss) -> Callable[[Batch], float]:
        """Build the function that computes the data term of one batch on one device."""

        @tf.function(autograph=False)
        def compute_loss(inputs: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
            output = network(inputs, training=has_dropout(network))
            loss_sum = tf.reduce_sum(loss.compute_terms(target, output))
            return tf.math.divide_no_nan(loss_sum, loss.compute_weight(target))

        return lambda batch: float(compute_loss(*batch))

    def sync_variables(self) -> None:
        """Do nothing: TensorFlow updates the Keras variables in place."""

    def reduce_flag(self, flag: bool) -> bool:
        """Return the logical OR of `flag` over all workers."""
        if get_worker_shard().count == 1:
            return flag
        return bool(_all_reduce_sum(self.strategy, tf.constant(float(flag))) > 0)

    @contextmanager
    def open_scalar_log(self, directory: Path) -> Iterator[ScalarWriter]:
        """Open a new TensorBoard event file in `directory`."""
        writer = tf.summary.create_file_writer(str(directory))
        with writer.as_default():
            yield tf.summary.scalar
        writer.close()


@tf.function(autograph=False)
def _all_reduce_sum(strategy: tf.distribute.Strategy, value: tf.Tensor) -> tf.Tensor:
    return strategy.reduce("sum", strategy.run(tf.identity, (value,)), None)


@dataclass(eq=False)
class _DistributedUpdate:
    """One optimizer update from gradients summed over micro-batches, replicas and workers.

    The sums are packed in one vector, ``[loss, weight, *gradients]``, so that each micro-batch
    needs a single all-reduce.
    """

    strategy: tf.distribute.Strategy
    network: keras.Model
    optimizer: keras.Optimizer
    loss: Loss
    clip_norm: float | None

    def __post_init__(self) -> None:
        self._variables = self.network.trainable_variables
        self._traced_sums = tf.function(self._compute_global_sums, autograph=False)
        self._traced_update = tf.function(self._update_all_replicas, autograph=False)

    def __call__(self, micro_batches: Iterable[Batch]) -> float:
        accumulated = None
        for micro_batch in micro_batches:
            sums = self._traced_sums(*micro_batch)
            accumulated = sums if accumulated is None else accumulated + sums
        return float(self._traced_update(accumulated))

    def _compute_replica_sums(self, inputs: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            output = self.network(inputs, training=True)
            loss_sum = tf.reduce_sum(self.loss.compute_terms(target, output))
        gradients = tape.gradient(loss_sum, self._variables, unconnected_gradients="zero")
        sums = (loss_sum, self.loss.compute_weight(target), *gradients)
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in sums], axis=0)

    def _compute_global_sums(self, inputs: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        device_count = len(self.strategy.extended.worker_devices)
        device_batches = list(
            zip(tf.split(inputs, device_count), tf.split(target, device_count), strict=True)
        )
        per_replica = self.strategy.experimental_distribute_values_from_function(
            lambda context: device_batches[context.replica_id_in_sync_group % device_count]
        )
        sums = self.strategy.run(self._compute_replica_sums, per_replica)
        return self.strategy.reduce("sum", sums, None)

    def _update_replica(self, flat_gradients: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            penalty = tf.add_n([tf.zeros(()), *self.network.losses])
        sizes = [variable.shape.num_elements() for variable in self._variables]
        gradients = [
            tf.reshape(data_gradient, variable.shape)
            + (0 if penalty_gradient is None else penalty_gradient)
            for data_gradient, variable, penalty_gradient in zip(
                tf.split(flat_gradients, sizes),
                self._variables,
                tape.gradient(penalty, self._variables),
                strict=True,
            )
        ]
        if self.clip_norm:
            gradients = tf.clip_by_global_norm(gradients, self.clip_norm)[0]
        # Every replica holds the full gradient, and the optimizer sums over replicas again.
        replica_count = self.strategy.num_replicas_in_sync
        self.optimizer.apply([gradient / replica_count for gradient in gradients], self._variables)

    def _update_all_replicas(self, sums: tf.Tensor) -> tf.Tensor:
        means = tf.math.divide_no_nan(sums, sums[1])
        self.strategy.run(self._update_replica, (means[2:],))
        return means[0]
