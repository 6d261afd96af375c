"""Vectors of sixteen floats for compiled CPU code, of the dtype of the array that they come from.

They let a block of sums stay in registers, which the compiler does not manage for short loops.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 16


class _Floats(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"gpu_pfi_floats({dtype})")


def _model(known: Any, kind: _Floats) -> Any:
    one = known.lookup(kind.dtype).get_value_type()
    return models.PrimitiveModel(known, kind, ir.VectorType(one, LANES))


register_model(_Floats)(_model)


def _instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(typer))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Of an element of a contiguous array of any shape, with no check of bounds."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])


def _of_vector(builder: Any, address: Any, vector_type: Any) -> Any:
    return builder.bitcast(address, vector_type.as_pointer())


@_instruction
def load(_: Any, array: Any, at: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values)
        kind = context.get_value_type(signature.return_type)
        return builder.load(_of_vector(builder, address, kind), align=4)

    return _Floats(array.dtype)(array, types.int64), build


@_instruction
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values)
        builder.store(values[2], _of_vector(builder, address, values[2].type), align=4)

    return types.void(array, types.int64, _Floats(array.dtype)), build


@_instruction
def repeated(_: Any, array: Any, at: Any) -> Any:
    """A vector that holds this element in every lane."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros, whole = context.get_value_type(signature.return_type)(None), ir.IntType(32)
        element = builder.load(_address(context, builder, signature, values))
        first = builder.insert_element(zeros, element, whole(0))
        return builder.shuffle_vector(first, zeros, ir.VectorType(whole, LANES)(None))

    return _Floats(array.dtype)(array, types.int64), build


@_instruction
def zeros_like(_: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, signature, values: values[0].type(None)


@_instruction
def add(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, values: builder.fadd(*values)


@_instruction
def add_product(_: Any, vector: Any, left: Any, right: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        product = builder.fmul(values[1], values[2], flags=["contract"])
        return builder.fadd(values[0], product, flags=["contract"])

    return vector(vector, vector, vector), build


@_instruction
def relu(_: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros = values[0].type(None)
        return builder.select(builder.fcmp_ordered(">", values[0], zeros), values[0], zeros)

    return vector(vector), build


@_instruction
def past_zero(_: Any, old: Any, new: Any) -> Any:
    """The size of `new` in the lanes where only one of the two is positive, and else 0."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros = values[0].type(None)
        was_positive = builder.fcmp_ordered(">", values[0], zeros)
        beyond = builder.select(was_positive, builder.fsub(zeros, values[1]), values[1])
        return builder.select(builder.fcmp_ordered(">", beyond, zeros), beyond, zeros)

    return old(old, old), build


@_instruction
def positive_bits(_: Any, vector: Any) -> Any:
    """A number with a bit for each lane."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.fcmp_ordered(">", values[0], values[0].type(None))
        return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(vector), build
