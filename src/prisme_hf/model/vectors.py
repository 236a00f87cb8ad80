"""Float32 arithmetic for the kernel, in loops that LLVM turns into vector instructions."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from .layers import EPSILON

Array: TypeAlias = Any  # numba's view of a C-contiguous array

F32 = np.float32  # a bare literal would widen a loop to float64
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}
inner = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)

TILE_ROWS = 8
_LANES = 16
_FAINTEST = -60  # in nats; fainter numbers breed denormal ones, on which a CPU is slow


def entry(function: Callable[..., Any]) -> Any:
    """One that Python calls. It is kept on disk, if any folder can be written."""
    compiled = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError, AttributeError):  # the second, under NUMBA_DISABLE_JIT
        compiled.enable_caching()
    return compiled


@inner
def exp(x: Any) -> Any:
    """The C library's would keep its loop from being vectorised."""
    x = min(max(x, F32(_FAINTEST)), F32(-_FAINTEST))
    twos = np.floor(x * F32(1 / math.log(2)) + F32(0.5))
    rest = x - twos * F32(math.log(2))
    series = F32(1 / 6) + rest * (F32(1 / 24) + rest * (F32(1 / 120) + rest * F32(1 / 720)))
    series = F32(1) + rest * (F32(1) + rest * (F32(1 / 2) + rest * series))
    return series * np.int32((np.int32(twos) + 127) << 23).view(F32)


@inner
def sigmoid(x: Any) -> Any:
    return F32(1) / (F32(1) + exp(-x))


@inner
def softplus(x: Any) -> Any:
    return max(x, F32(0)) + np.log1p(exp(-abs(x)))


@inner
def gelu(x: Array) -> Array:
    """In place. The error function is Abramowitz and Stegun's 7.1.26, good to 2e-7."""
    for i in range(len(x)):
        size = abs(x[i])
        t = F32(1) / (F32(1) + F32(0.3275911 / 2**0.5) * size)
        series = F32(1.421413741) + t * (F32(-1.453152027) + t * F32(1.061405429))
        series = t * (F32(0.254829592) + t * (F32(-0.284496736) + t * series))
        x[i] = max(x[i], F32(0)) - F32(0.5) * size * series * exp(F32(-0.5) * size * size)
    return x


@inner
def softmax(x: Array) -> Array:
    """In place."""
    top = x[0]
    for i in range(len(x)):
        top = max(top, x[i])
    total = F32(0)
    for i in range(len(x)):
        x[i] = exp(x[i] - top)
        total += x[i]
    return scale(x, F32(1) / total)


@inner
def zeros(size: int) -> Array:
    return np.zeros(size, F32)


@inner
def zero_rows(rows: int, size: int) -> Array:
    return zeros(rows * size).reshape(rows, size)


@inner
def put(out: Array, x: Array) -> Array:
    """Copy `x` to the start of `out`, which takes numba far longer to compile as a slice."""
    for i in range(len(x)):
        out[i] = x[i]
    return out


@inner
def joined(x: Array, y: Array) -> Array:
    out = zeros(len(x) + len(y))
    put(out[len(x) :], y)
    return put(out, x)


@inner
def copy(x: Array) -> Array:
    return put(zeros(len(x)), x)


@inner
def add(out: Array, x: Array, factor: Any) -> Array:
    for i in range(len(out)):
        out[i] += F32(factor) * x[i]
    return out


@inner
def scale(x: Array, factor: Any) -> Array:
    for i in range(len(x)):
        x[i] *= F32(factor)
    return x


@inner
def multiply(x: Array, y: Array) -> Array:
    for i in range(len(x)):
        x[i] *= y[i]
    return x


@inner
def dot(x: Array, y: Array) -> Any:
    total = F32(0)
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@inner
def rms(x: Array) -> Array:
    """In place."""
    return scale(x, F32(1) / np.sqrt(dot(x, x) / F32(len(x)) + F32(EPSILON)))


@inner
def norm(x: Array) -> Array:
    """In place."""
    total = F32(0)
    for i in range(len(x)):
        total += x[i]
    mean = total / F32(len(x))
    for i in range(len(x)):
        x[i] -= mean
    return rms(x)


@inner
def linear(weight: Array, x: Array) -> Array:
    """Time goes on fetching the weight, which is quicker from four places at once."""
    out = zeros(len(weight))
    quarter = (len(weight) + 3) // 4
    for a in range(quarter):
        b, c, d = (
            min(a + quarter, len(out) - 1),
            min(a + 2 * quarter, len(out) - 1),
            min(a + 3 * quarter, len(out) - 1),
        )
        first = second = third = fourth = F32(0)
        for i in range(len(x)):
            first += weight[a, i] * x[i]
            second += weight[b, i] * x[i]
            third += weight[c, i] * x[i]
            fourth += weight[d, i] * x[i]
        out[a], out[b], out[c], out[d] = first, second, third, fourth
    return out


@inner
def affine(layer: tuple[Array, Array], x: Array) -> Array:
    return add(linear(layer[0], x), layer[1], 1.0)


@inner
def mixture(shares: Array, rows: Array) -> Array:
    out = zeros(rows.shape[1])
    for row in range(len(shares)):
        for i in range(len(out)):
            out[i] += shares[row] * rows[row, i]
    return out


@inner
def add_product(out: Array, x: Array, matrix: Array) -> Array:
    """out += x @ matrix, for a multiple of `TILE_ROWS` rows. At these sizes BLAS is far slower."""
    tiled = out.shape[1] // _LANES * _LANES
    for row in range(0, len(out), TILE_ROWS):
        for column in range(0, tiled, _LANES):
            _add_tile(out, x, matrix, row, column)
    for column in range(tiled, out.shape[1]):
        for row in range(len(out)):
            for i in range(len(matrix)):
                out[row, column] += x[row, i] * matrix[i, column]
    return out


@intrinsic
def _add_tile(_: Any, out: Any, x: Any, matrix: Any, row: Any, column: Any) -> Any:
    """One tile of `add_product`, held in vector registers, which no loop in Python can ask for."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), _LANES)
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), _LANES), None)
        out, x, matrix = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], arguments, strict=False)
        )
        first_row, column = arguments[3:]
        rows = [builder.add(first_row, first_row.type(n)) for n in range(TILE_ROWS)]

        def place(array: Any, row: Any, column: Any, kind: Any = vector) -> Any:
            offset = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
            return builder.bitcast(builder.gep(array.data, [offset]), kind.as_pointer())

        sums = [
            cgutils.alloca_once_value(builder, builder.load(place(out, row, column), align=4))
            for row in rows
        ]
        with cgutils.for_range(builder, builder.extract_value(matrix.shape, 0)) as loop:
            weights = builder.load(place(matrix, loop.index, column), align=4)
            for row, total in zip(rows, sums, strict=True):
                value = builder.load(place(x, row, loop.index, ir.FloatType()))
                lone = builder.insert_element(vector(None), value, ir.IntType(32)(0))
                spread = builder.shuffle_vector(lone, lone, everywhere)
                product = builder.fmul(spread, weights, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), place(out, row, column), align=4)

    return types.void(out, x, matrix, types.intp, types.intp), build
