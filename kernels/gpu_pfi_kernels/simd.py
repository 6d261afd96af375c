"""Vectors of int32 for compiled CPU code, with `+`, `-` and `&`, which wrap.

Left to itself, the compiler guards every short loop with checks that its arrays do not overlap, and
they cost as much as the loop. LLVM fits these vectors to whatever registers the CPU has.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16
"""Sixteen int32 fill one cache line."""

_INT = ir.IntType(32)
_VECTOR = ir.VectorType(_INT, WIDTH)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType("gpu_pfi_vector")
register_model(_VectorType)(lambda known, kind: models.PrimitiveModel(known, kind, _VECTOR))


def _instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    """`typer` gets the arguments' types, and returns a signature and what builds the code."""
    return cast(Callable[..., Any], intrinsic(typer))


def _address(context: Any, builder: Any, signature: Any, values: Any, pointee: Any) -> Any:
    """The address of an element of a contiguous array, with no check of bounds."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.bitcast(builder.gep(array.data, [values[1]]), pointee.as_pointer())


@_instruction
def load(_: Any, array: Any, at: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, _VECTOR), align=4)

    return _vector(array, types.int64), build


@_instruction
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, _VECTOR), align=4)

    return types.void(array, types.int64, _vector), build


@_instruction
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start to fetch an element's cache line, and go on. Any position is harmless."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        # The three flags say that it is for reading, should stay in every cache, and is data.
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(array, types.int64), build


@_instruction
def filled(_: Any, number: Any) -> Any:
    """A vector that holds this number in every position."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros = _VECTOR(None)
        first = builder.insert_element(zeros, values[0], _INT(0))
        return builder.shuffle_vector(first, zeros, zeros)

    return _vector(types.int32), build


@_instruction
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the positions where `left < right`, as signed numbers, and else `otherwise`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.icmp_signed("<", *values[:2]), *values[2:])

    return _vector(_vector, _vector, _vector, _vector), build


def _define(operation: Callable[..., Any]) -> None:
    type_callable(operation)(lambda _: lambda a, b: _vector if a == b == _vector else None)
    lower_builtin(operation, _VectorType, _VectorType)(
        lambda context, builder, signature, values: getattr(builder, operation.__name__)(*values)
    )


for _operation in operator.add, operator.sub, operator.and_:
    _define(_operation)
