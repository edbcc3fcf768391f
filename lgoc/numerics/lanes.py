"""Eight numbers as one value in compiled code, so that a block of a product can stay in registers.

Numba vectorises one loop at a time, and short loops not at all. LLVM maps these values to whatever the CPU has.
Nothing checks the bounds: a row must hold all eight, as those of a `workspace` do. After a change here, delete
`__pycache__`, since Numba's cache of the callers does not see it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy import ndarray as Array

from lgoc.numerics.arrays import compiled, fused

WIDTH = 8
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


class _Lanes(types.Type):
    pass


_lanes = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    assert signature.args[0].layout == "C"
    array = context.make_array(signature.args[0])(context, builder, args[0])
    pointer = cgutils.get_item_pointer(context, builder, signature.args[0], array, args[1:3])
    return builder.bitcast(pointer, _VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """array[i, j : j + WIDTH]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=8)

    return _lanes(array, types.intp, types.intp), generate


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, value: Any) -> Any:
    """array[i, j : j + WIDTH] = value"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=8)

    return types.none(array, types.intp, types.intp, _lanes), generate


@intrinsic
def prefetch(_: Any, array: Any, i: Any, j: Any) -> Any:
    """Start to fetch array[i, j] into the cache. Past the end of the array, it does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        number, pointer = ir.IntType(32), _address(context, builder, signature, args)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, number(0), number(3), number(1)])  # to read, to keep, of data

    return types.none(array, types.intp, types.intp), generate


def _as_lanes(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """The number in every lane."""
    return _lanes(types.float64), lambda context, builder, signature, args: _as_lanes(builder, args[0])


@intrinsic
def lane_sum(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), _VECTOR])
        reduce = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{WIDTH}f64")
        return builder.call(reduce, [ir.DoubleType()(-0.0), args[0]], fastmath=["reassoc"])

    return types.float64(_lanes), generate


def _define(instruction: str, *operations: Callable[..., Any]) -> None:
    """Let the operations take lanes, and a number on either side."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*(_as_lanes(builder, v) for v in args), flags=["contract"])

        return _lanes(*(kind if kind == _lanes else types.float64 for kind in (a, b))), generate

    for operation in operations:
        overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if _lanes in (a, b) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)


@compiled
def workspace(rows: int, columns: int) -> Array:
    """Zeros with at least this shape, in whole blocks of 4 × WIDTH that start on a cache line."""
    rows, columns = (rows + 3) // 4 * 4, (columns + WIDTH - 1) // WIDTH * WIDTH
    flat = np.zeros(rows * columns + WIDTH)
    first = -np.int64(flat.ctypes.data // 8) % WIDTH
    return flat[first : first + rows * columns].reshape(rows, columns)


@fused
def load_block(C: Array, i: int, j: int) -> tuple:
    """Rows i to i + 3 of the lanes from column j."""
    return load(C, i, j), load(C, i + 1, j), load(C, i + 2, j), load(C, i + 3, j)


@fused
def store_block(C: Array, i: int, j: int, block: tuple) -> None:
    for k in range(4):
        store(C, i + k, j, block[k])


@fused
def plus_product(block: tuple, A: Array, i: int, B: Array, j: int, count: int) -> tuple:
    """A block plus that of A[:count]ᵀ B[:count] at (i, j)."""
    c0, c1, c2, c3 = block
    for m in range(count):
        b = load(B, m, j)
        c0, c1, c2, c3 = c0 + A[m, i] * b, c1 + A[m, i + 1] * b, c2 + A[m, i + 2] * b, c3 + A[m, i + 3] * b
    return c0, c1, c2, c3


@fused
def add_product(C: Array, A: Array, B: Array, rows: int, count: int) -> None:
    """C[:rows] += A[:count, :rows]ᵀ B[:count], with `rows` rounded up to a whole block."""
    for i in range(0, rows, 4):
        for j in range(0, C.shape[1], WIDTH):
            store_block(C, i, j, plus_product(load_block(C, i, j), A, i, B, j, count))


@fused
def set_product(C: Array, A: Array, B: Array, rows: int, count: int) -> None:
    """As `add_product`, but onto zeros."""
    zero = splat(0.0)
    for i in range(0, rows, 4):
        for j in range(0, C.shape[1], WIDTH):
            store_block(C, i, j, plus_product((zero, zero, zero, zero), A, i, B, j, count))


@fused
def set_row(C: Array, i: int, factor: float, B: Array, m: int) -> None:
    """C[i] = factor · B[m]"""
    for j in range(0, C.shape[1], WIDTH):
        store(C, i, j, factor * load(B, m, j))


@fused
def add_row(C: Array, i: int, factor: float, B: Array, m: int) -> None:
    """C[i] += factor · B[m]"""
    for j in range(0, C.shape[1], WIDTH):
        store(C, i, j, load(C, i, j) + factor * load(B, m, j))
