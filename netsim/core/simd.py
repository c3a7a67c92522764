"""The Numba SIMD layer: a vector type that LLVM maps onto the processor's registers.

Numba's auto-vectorizer keeps no accumulator in registers across a loop, has no bfloat16, and on
rows of 16 to 50 elements spends more on loop set-up than on the loop. Arrays must be C-contiguous.
Indices are flat and unchecked. A `uint16` array holds bfloat16, which loads as float32.
"""

import operator
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from netsim.core.compilation import observe_compilation

observe_compilation()  # here, since a run without kernels does not import Numba

intrinsic: Any = extending.intrinsic  # its stub counts the typing context among the arguments
_INT16, _INT32 = ir.IntType(16), ir.IntType(32)


def compile_cached[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function` on first call, without the GIL, and with `numba.njit`'s `options`.

    Numba invalidates its disk cache when a function's own file changes, but not when an inlined
    callee's file does. So the cache key includes this file and all sources in the function's
    directory, and a kernel must not call compiled code from any other directory.
    """
    checksum = _compute_source_checksum(Path(function.__code__.co_filename).parent)
    function.__qualname__ += f"_{checksum:08x}"  # Numba names the cache file after it
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        return cast(Function, njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package directory nor the user's cache is writable
        return cast(Function, njit(**options)(function))


@cache
def _compute_source_checksum(directory: Path) -> int:
    paths = [Path(__file__), *sorted(directory.glob("*.py"))]
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


class Vector(types.Type):
    """Supports `+ - * /` and `>`, which gives 1 or 0. A scalar operand is broadcast."""

    def __init__(self, element: Any, lane_count: int) -> None:
        self.element, self.lane_count = element, lane_count
        self.llvm_type = ir.VectorType(
            ir.DoubleType() if element.bitwidth == 64 else ir.FloatType(), lane_count
        )
        super().__init__(f"Vector({element}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _get_vector_type(array_type: Any, lane_count: int) -> Vector:
    if array_type.layout != "C":
        raise TypeError(f"SIMD access needs a C-contiguous array, not {array_type}")
    return Vector(types.float64 if array_type.dtype == types.float64 else types.float32, lane_count)


def _emit_address(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _emit_cast(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """Convert a scalar or a vector of type `source` to the vector type `target`."""
    if source == target:
        return value
    if isinstance(source, Vector):
        resize = builder.fpext if target.element == types.float64 else builder.fptrunc
        return resize(value, target.llvm_type)
    scalar = context.cast(builder, value, source, target.element)
    first = builder.insert_element(target.llvm_type(None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, target.lane_count)(None))


def _emit_load(
    context: Any, builder: Any, vector_type: Vector, array_type: Any, array: Any, index: Any
) -> Any:
    count, is_bfloat16 = vector_type.lane_count, array_type.dtype == types.uint16
    stored_type = ir.VectorType(_INT16, count) if is_bfloat16 else vector_type.llvm_type
    address = _emit_address(context, builder, array_type, array, index, stored_type)
    value = builder.load(address, align=1)
    if not is_bfloat16:
        return value
    words = ir.VectorType(_INT32, count)
    bits = builder.shl(builder.zext(value, words), words([16] * count))
    return builder.bitcast(bits, vector_type.llvm_type)


def create_load(lane_count: int) -> Any:
    """Return the intrinsic `load(array, index)`, which reads `lane_count` elements."""

    def load(typing: Any, array: Any, index: Any) -> Any:
        vector_type = _get_vector_type(array, lane_count)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _emit_load(context, builder, vector_type, array, *args)

        return vector_type(array, types.intp), emit

    return intrinsic(load)


def create_broadcast(lane_count: int) -> Any:
    """Return the intrinsic `broadcast(array, scalar)`, of the type that a load from `array` has."""

    def broadcast(typing: Any, array: Any, scalar: Any) -> Any:
        vector_type = _get_vector_type(array, lane_count)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _emit_cast(context, builder, args[1], scalar, vector_type)

        return vector_type(array, scalar), emit

    return intrinsic(broadcast)


@intrinsic
def load_like(typing: Any, vector: Any, array: Any, index: Any) -> Any:
    """Read as many elements as `vector` has lanes, starting at `index`."""
    vector_type = _get_vector_type(array, vector.lane_count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_load(context, builder, vector_type, array, *args[1:])

    return vector_type(vector, array, types.intp), emit


@intrinsic
def get_lane_count(typing: Any, vector: Any) -> Any:
    """Return the number of lanes of `vector`, as a compile-time constant."""
    count = vector.lane_count
    return types.intp(vector), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write the lanes of `vector` to `array`, starting at `index`."""
    count = vector.lane_count
    vector_type = _get_vector_type(array, count)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = _emit_cast(context, builder, args[2], vector, vector_type)
        if array.dtype == types.uint16:  # round to nearest, ties to even, as torch does
            words = ir.VectorType(_INT32, count)
            sixteen, one, half, nan = (words([n] * count) for n in (16, 1, 0x7FFF, 0x7FC0))
            bits = builder.bitcast(value, words)
            bias = builder.add(builder.and_(builder.lshr(bits, sixteen), one), half)
            bits = builder.lshr(builder.add(bits, bias), sixteen)
            bits = builder.select(builder.fcmp_unordered("uno", value, value), nan, bits)
            value = builder.trunc(bits, ir.VectorType(_INT16, count))
        address = _emit_address(context, builder, array, args[0], args[1], value.type)
        builder.store(value, address, align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), emit


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """Add all lanes by pairwise reduction. The lane count must be a power of two."""
    count = vector.lane_count

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, stride = args[0], count
        while stride := stride // 2:
            order = ir.VectorType(_INT32, count)([i ^ stride for i in range(count)])
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, order))
        return builder.extract_element(sums, _INT32(0))

    return vector.element(vector), emit


def _build_elementwise(emit_operation: Callable[..., Any], *operands: Any) -> Any:
    """Return an intrinsic's (signature, emitter), with operands cast to the widest vector type."""
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    vector_type = max(vectors, key=lambda vector: vector.element.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, operands, strict=True)
        values = (_emit_cast(context, builder, *pair, vector_type) for pair in pairs)
        return emit_operation(builder, vector_type, *values)

    return vector_type(*operands), emit


def _create_llvm_call(name: str) -> Callable[..., Any]:
    def emit_call(builder: Any, vector_type: Vector, *values: Any) -> Any:
        full_name = f"llvm.{name}.v{vector_type.lane_count}f{vector_type.element.bitwidth}"
        signature = ir.FunctionType(vector_type.llvm_type, [vector_type.llvm_type] * len(values))
        function = cgutils.get_or_insert_function(builder.module, signature, full_name)
        return builder.call(function, values)

    return emit_call


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, fused where the processor has the instruction."""
    return _build_elementwise(_create_llvm_call("fmuladd"), a, b, c)


@intrinsic
def fabs(typing: Any, a: Any) -> Any:
    """Return the absolute value of each lane."""
    return _build_elementwise(_create_llvm_call("fabs"), a)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """Return the larger value in each lane, or `b` where either is NaN."""
    return _build_elementwise(_emit_maximum, a, b)


def _emit_maximum(builder: Any, vector_type: Vector, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_greater(builder: Any, vector_type: Vector, a: Any, b: Any) -> Any:
    ones = vector_type.llvm_type([1.0] * vector_type.lane_count)
    return builder.select(builder.fcmp_ordered(">", a, b), ones, vector_type.llvm_type(None))


def _register_operator(operators: tuple[Any, ...], emit_operation: Callable[..., Any]) -> None:
    @intrinsic
    def apply_operator(typing: Any, a: Any, b: Any) -> Any:
        return _build_elementwise(emit_operation, a, b)

    def resolve_overload(a, b):  # type: ignore[no-untyped-def]  # must match the lambda's signature
        if isinstance(a, Vector) or isinstance(b, Vector):
            return lambda a, b: apply_operator(a, b)
        return None

    for function in operators:
        overload(function)(resolve_overload)


_register_operator((operator.add, operator.iadd), lambda builder, _, a, b: builder.fadd(a, b))
_register_operator((operator.sub, operator.isub), lambda builder, _, a, b: builder.fsub(a, b))
_register_operator((operator.mul,), lambda builder, _, a, b: builder.fmul(a, b))
_register_operator((operator.truediv,), lambda builder, _, a, b: builder.fdiv(a, b))
_register_operator((operator.gt,), _emit_greater)
