"""SIMD vectors of float32 for Numba, which LLVM lowers to the registers of the host CPU.

Numba's auto-vectorization is poor for loops over a few dozen features. A vector's length must be
known at compile time, so it is passed as a `StaticSize`: a tuple of that many zeros. Vectors are
stored in chunks of 16 lanes, because LLVM generates poor code for other lengths than powers of two.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

StaticSize = tuple[int, ...]

LANES_PER_CHUNK = 16

_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of a vector of `lane_count` float32 values."""

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        self.chunks = [
            ir.VectorType(ir.FloatType(), min(LANES_PER_CHUNK, lane_count - start))
            for start in range(0, lane_count, LANES_PER_CHUNK)
        ]
        super().__init__(f"Vector({lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.LiteralStructType(vector.chunks))


def _emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
    return builder.shuffle_vector(first, second, mask)


def _emit_chunk_pointers(
    context: Any, builder: Any, signature: Any, args: Any, vector: Vector
) -> list[Any]:
    """Emit a pointer to each chunk of the vector at flat index ``args[1]`` of array ``args[0]``."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    start = builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])
    return [
        builder.bitcast(builder.gep(start, [_INT32(LANES_PER_CHUNK * i)]), chunk.as_pointer())
        for i, chunk in enumerate(vector.chunks)
    ]


@intrinsic
def load_vector(typing_context: Any, array: Any, start: Any, size: Any) -> Any:
    """Load ``array.flat[start : start + len(size)]``, without a bounds check."""
    vector = Vector(size.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _emit_chunk_pointers(context, builder, signature, args, vector)
        return cgutils.pack_struct(
            builder, [builder.load(pointer, align=4) for pointer in pointers]
        )

    return vector(array, start, size), emit


@intrinsic
def store_vector(typing_context: Any, array: Any, start: Any, vector: Any) -> Any:
    """Store `vector` at ``array.flat[start:]``, without a bounds check."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = _emit_chunk_pointers(context, builder, signature, args, vector)
        for i, pointer in enumerate(pointers):
            builder.store(builder.extract_value(args[2], i), pointer, align=4)

    return types.none(array, start, vector), emit


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any, size: Any) -> Any:
    """Return a vector with `value` in each of ``len(size)`` lanes."""
    vector = Vector(size.count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = context.cast(builder, args[0], value, types.float32)
        lane = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT32(0))
        chunks = [_emit_shuffle(builder, lane, lane, [0] * chunk.count) for chunk in vector.chunks]
        return cgutils.pack_struct(builder, chunks)

    return vector(value, size), emit


def _emit_multiply_add(builder: Any, *vectors: Any) -> Any:
    chunks = []
    for operands in zip(*(cgutils.unpack_tuple(builder, v) for v in vectors), strict=True):
        chunk_type = operands[0].type
        function_type = ir.FunctionType(chunk_type, [chunk_type] * 3)
        name = f"llvm.fmuladd.v{chunk_type.count}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        chunks.append(builder.call(function, operands))
    return cgutils.pack_struct(builder, chunks)


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute ``a * b + c``."""
    return c(a, b, c), lambda context, builder, signature, args: _emit_multiply_add(builder, *args)


@intrinsic
def multiply_add_each(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute ``a[i] * b + c[i]`` for each i, where `a` and `c` are tuples of vectors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(*(cgutils.unpack_tuple(builder, arg) for arg in args[::2]), strict=True)
        return context.make_tuple(
            builder, c, [_emit_multiply_add(builder, a_i, args[1], c_i) for a_i, c_i in pairs]
        )

    return c(a, b, c), emit


def _emit_gather_lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    """Emit the one-chunk vector ``vector[lanes]``; `vector` must consist of whole chunks."""
    source_chunks = cgutils.unpack_tuple(builder, vector)
    result = source_chunks[0].type(None)
    for chunk_index in {lane // LANES_PER_CHUNK for lane in lanes}:
        mask = [
            LANES_PER_CHUNK + lane % LANES_PER_CHUNK
            if lane // LANES_PER_CHUNK == chunk_index
            else position
            for position, lane in enumerate(lanes)
        ]
        result = _emit_shuffle(builder, result, source_chunks[chunk_index], mask)
    return cgutils.pack_struct(builder, [result])


@intrinsic
def broadcast_group_inputs(
    typing_context: Any, vector: Any, groups: Any, inputs: Any, outputs: Any, start: Any
) -> Any:
    """Copy each group's inputs to the lanes of that group's outputs, for one chunk of outputs.

    `vector` has the lanes (group, input), and the other arguments are static sizes. Element i of
    the returned tuple covers the chunk of (group, output) lanes from `start`, and holds input i of
    each lane's group. Padding lanes repeat the last group.
    """
    result_type = types.UniTuple(Vector(LANES_PER_CHUNK), inputs.count)
    lanes = range(start.count, start.count + LANES_PER_CHUNK)
    group_starts = [min(lane // outputs.count, groups.count - 1) * inputs.count for lane in lanes]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chunks = [
            _emit_gather_lanes(builder, args[0], [group_start + i for group_start in group_starts])
            for i in range(inputs.count)
        ]
        return context.make_tuple(builder, result_type, chunks)

    return result_type(vector, groups, inputs, outputs, start), emit
