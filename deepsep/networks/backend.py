"""Backend-specific operations that ``keras.ops`` lacks: compilation and replica communication.

On TensorFlow, the networks compile small element-wise kernels with XLA and leave matrix products
to oneDNN or cuBLAS. This keeps ``Model.fit`` fast on a CPU and under a distribution strategy, where
Keras disables whole-model compilation. JAX compiles the whole model itself.

Importing this module disables TensorFloat-32 for the process. Recent GPUs use it for matrix
products by default, and its three significant digits cannot resolve the CMB under Galactic
emission that is many orders of magnitude brighter.
"""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from deepsep.runtime.errors import InputError

Tensor = Any
Kernel = Callable[..., Tensor]


def attach_custom_gradient(function: Kernel) -> Kernel:
    """Decorate a function that returns ``(result, gradient_function)``.

    Unlike ``keras.ops.custom_gradient``, the decorated function accepts variables as arguments.
    """
    return lambda *args: ops.custom_gradient(function)(*map(ops.copy, args))


if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)

    def trace_function(function: Kernel) -> Kernel:
        """Trace `function`, which may call a network, as a graph for inputs of varying shape."""
        return tf.function(function, autograph=False, reduce_retracing=True)

    def compile_kernel(function: Kernel) -> Kernel:
        """Compile `function` as one XLA kernel, which is not fused with its consumers."""
        kernel = tf.function(function, jit_compile=True, autograph=False)
        # Calling the concrete functions directly avoids the retracing warning that tf.function
        # issues for any function that serves more than a few shapes.
        get_concrete_function = functools.cache(kernel.get_concrete_function)

        def call_kernel(*args: Tensor) -> Tensor:
            with tf.init_scope():
                traced = get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in args))
            return traced(*args)

        return call_kernel

    def compile_differentiable_kernel(function: Kernel) -> Kernel:
        """Compile `function` and its gradient, which recomputes instead of storing activations."""
        forward = compile_kernel(function)

        @compile_kernel
        def backward(upstream: Tensor, *args: Tensor) -> list[Tensor]:
            float_args = [x for x in args if x.dtype.is_floating]
            return list(tf.gradients(function(*args), float_args, upstream))

        @tf.custom_gradient
        def call_kernel(*args: Tensor) -> tuple[Tensor, Kernel]:
            def compute_gradients(upstream: Tensor) -> list[Tensor]:
                gradients = iter(backward(tf.convert_to_tensor(upstream), *args))
                return [next(gradients) if x.dtype.is_floating else None for x in args]

            return forward(*args), compute_gradients

        return lambda *args: call_kernel(*map(tf.convert_to_tensor, args))

    def compute_vjp(function: Kernel, x: Tensor, upstream: Tensor) -> Tensor:
        """Compute the vector-Jacobian product of `function` at `x` with `upstream`."""
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x, upstream)

    def is_cpu_kernel_enabled() -> bool:
        """Return whether the graph filter may use its Numba kernel, which calls into Python.

        It may not inside XLA, with a GPU, or with ``DEEPSEP_PORTABLE=1``.
        """
        is_compiling = tf.__internal__.get_enclosing_xla_context() is not None
        is_portable = os.environ.get("DEEPSEP_PORTABLE") == "1"
        return not (is_compiling or is_portable or tf.config.get_visible_devices("GPU"))

    def gather_pixels(x: Tensor, indices: Tensor) -> Tensor:
        """Return ``x[:, indices]`` for indices that are known to be in range."""
        return tf.gather(x, indices, axis=1)

    def add_control_dependency(dependency: Tensor, x: Tensor) -> Tensor:
        """Return `x`, but only after `dependency` has been computed."""
        with tf.control_dependencies([dependency]):
            return tf.identity(x)

    def enter_eager_scope() -> AbstractContextManager[None]:
        """Return a context whose tensors outlive the function that is being traced."""
        return tf.init_scope()

    def sum_over_replicas(x: Tensor) -> Tensor:
        """Sum `x` over the replicas of the current strategy."""
        context = tf.distribute.get_replica_context()
        is_single_replica = context is None or context.num_replicas_in_sync == 1
        return x if is_single_replica else context.all_reduce("sum", x)

    def compute_replica_offset(batch_size: Tensor) -> Tensor:
        """Compute the index in the global batch of the first of this replica's examples."""
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return 0
        is_later = tf.range(context.num_replicas_in_sync) > context.replica_id_in_sync_group
        # The sum is in float32, which every all-reduce implementation supports.
        offsets = context.all_reduce(
            "sum", tf.cast(is_later, "float32") * tf.cast(batch_size, "float32")
        )
        return tf.cast(offsets[context.replica_id_in_sync_group], "int32")

elif keras.backend.backend() == "jax":
    # The same functions for JAX; see above for their contracts.
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")

    def trace_function(function: Kernel) -> Kernel:
        return function  # jax.jit cannot trace the update of the dropout generator's state

    def compile_kernel(function: Kernel) -> Kernel:
        return lambda *args: jax.lax.optimization_barrier(function(*args))

    def compile_differentiable_kernel(function: Kernel) -> Kernel:
        return lambda *args: jax.checkpoint(function)(*map(ops.convert_to_tensor, args))

    def compute_vjp(function: Kernel, x: Tensor, upstream: Tensor) -> Tensor:
        return jax.vjp(function, x)[1](upstream)[0]

    def is_cpu_kernel_enabled() -> bool:
        return False

    def gather_pixels(x: Tensor, indices: Tensor) -> Tensor:
        return x.at[:, indices].get(mode="promise_in_bounds")

    def add_control_dependency(dependency: Tensor, x: Tensor) -> Tensor:
        return jax.lax.optimization_barrier((dependency, x))[1]

    def enter_eager_scope() -> AbstractContextManager[None]:
        return jax.ensure_compile_time_eval()

    def sum_over_replicas(x: Tensor) -> Tensor:
        return x

    def compute_replica_offset(batch_size: Tensor) -> Tensor:
        return 0

else:
    raise InputError(
        f"The Keras backend must be tensorflow or jax, got {keras.backend.backend()}. "
        "Set KERAS_BACKEND=tensorflow."
    )
