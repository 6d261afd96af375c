"""Vectors of int32 for compiled CPU code, with `+`, `-`, `*`, `&` and `^`, which wrap.

Left to itself, the compiler guards every short loop with checks that its arrays do not overlap, and
they cost as much as the loop. LLVM fits these vectors to whatever registers the CPU has.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload,
    register_model,
    type_callable,
)

from gpu_pfi_kernels.inlining import HELPER_OPTIONS

WIDTH = 16
"""Sixteen int32 fill one cache line."""

INT32_MIN = -(2**31)
"""Adding it to both sides makes an unsigned comparison signed, which all vector units have."""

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


@_instruction
def shift_down(_: Any, vector: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.lshr(*values)

    return _vector(_vector, _vector), build


@_instruction
def gather_fours(_: Any, table: Any, positions: Any, at: Any) -> Any:
    """Four vectors: the table's elements at `positions[at : at + WIDTH]`, the next ones, and so on.

    Loads of four and a transposition are faster than x86's own gathers.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def shuffle(first: Any, second: Any, order: Any) -> Any:
            return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(order))(order))

        def joined(first: Any, second: Any) -> Any:
            return shuffle(first, second, list(range(2 * first.type.count)))

        def unpacked(first: Any, second: Any, order: tuple[int, ...]) -> Any:
            return shuffle(first, second, [at + n for n in range(0, WIDTH, 4) for at in order])

        table, positions = (
            context.make_array(signature.args[n])(context, builder, values[n]).data for n in (0, 1)
        )
        positions, rows = builder.gep(positions, [values[2]]), []
        for lane in map(_INT, range(WIDTH)):
            first = builder.gep(table, [builder.load(builder.gep(positions, [lane]))])
            four = builder.bitcast(first, ir.VectorType(_INT, 4).as_pointer())
            rows.append(builder.load(four, align=4))
        # Four squares of 4 x 4 are transposed side by side, by shuffles that every CPU has.
        a, b, c, d = (
            joined(joined(rows[n], rows[n + 4]), joined(rows[n + 8], rows[n + 12]))
            for n in range(4)
        )
        columns = []
        for n in 0, 2:
            order = n, n + WIDTH, n + 1, n + 1 + WIDTH
            upper, lower = unpacked(a, b, order), unpacked(c, d, order)
            columns += [
                unpacked(upper, lower, (m, m + 1, m + WIDTH, m + 1 + WIDTH)) for m in (0, 2)
            ]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_vector, 4)(table, positions, types.int64), build


@_instruction
def less_bits(_: Any, left: Any, right: Any) -> Any:
    """A number with a bit for each position, set where `left < right`, as signed numbers."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.icmp_signed("<", *values), ir.IntType(WIDTH))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(_vector, _vector), build


@_instruction
def count_below(_: Any, array: Any, at: Any, value: Any) -> Any:
    """How many of the `WIDTH` float64 from `array[at]` on are below the value."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.DoubleType(), WIDTH)
        floats = builder.load(_address(context, builder, signature, values, kind), align=8)
        first = builder.insert_element(kind(None), values[2], _INT(0))
        below = builder.fcmp_ordered(
            "<", floats, builder.shuffle_vector(first, first, _VECTOR(None))
        )
        return builder.ctpop(
            builder.zext(builder.bitcast(below, ir.IntType(WIDTH)), ir.IntType(64))
        )

    return types.int64(array, types.int64, types.float64), build


@_instruction
def where_bits(_: Any, bits: Any, vector: Any) -> Any:
    """The vector in the positions whose bit is set, and else 0."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        chosen = builder.bitcast(values[0], ir.VectorType(ir.IntType(1), WIDTH))
        return builder.select(chosen, values[1], _VECTOR(None))

    return _vector(types.uint16, _vector), build


@_instruction
def opaque(_: Any, number: Any) -> Any:
    """The same number, of which the compiler knows nothing: it passes through empty assembly."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(values[0].type, [values[0].type])
        return builder.asm(kind, "", "=r,0", values, side_effect=False)

    return types.int64(types.int64), build


@_instruction
def trailing_zeros(_: Any, bits: Any) -> Any:
    """Of a number that is not 0."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(1))

    return types.int64(types.int64), build


def on_cpu(function: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """Give a portable function another body in code compiled for the CPU, which may use vectors."""

    def register(body: Callable[..., Any]) -> None:
        overload(function, HELPER_OPTIONS, strict=False, target="cpu")(lambda *_: body)

    return register


def _define(operation: Callable[..., Any]) -> None:
    type_callable(operation)(lambda _: lambda a, b: _vector if a == b == _vector else None)
    lower_builtin(operation, _VectorType, _VectorType)(
        lambda context, builder, signature, values: getattr(builder, operation.__name__)(*values)
    )


for _operation in operator.add, operator.sub, operator.mul, operator.and_, operator.xor:
    _define(_operation)
