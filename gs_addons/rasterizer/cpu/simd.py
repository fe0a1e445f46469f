"""A SIMD float vector type for Numba, with one lane per pixel of a block.

Numba does not auto-vectorize short masked loops, so these intrinsics emit LLVM vector instructions directly.
"""

import operator
from functools import partial
from typing import Any, Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

BLOCK_WIDTH = BLOCK_HEIGHT = 4
VECTOR_WIDTH = BLOCK_WIDTH * BLOCK_HEIGHT

_INT = ir.IntType(32)
_FLOAT_VECTOR, _INT_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH), ir.VectorType(_INT, VECTOR_WIDTH)
_MASK_VECTOR = ir.VectorType(ir.IntType(1), VECTOR_WIDTH)
_FMA_FLAGS = ("contract",)
# Polynomial coefficients of 2^f on [0, 1), highest degree first; error below 2e-7.
_EXP2_COEFFICIENTS = 1.8775767e-3, 8.9893397e-3, 5.5826318e-2, 2.4015361e-1, 6.9315308e-1, 9.9999994e-1


class _Vector(types.Type):
    """The Numba type of a float or mask vector."""


float_vector, mask_vector = _Vector("float_vector"), _Vector("mask_vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, _FLOAT_VECTOR if vector == float_vector else _MASK_VECTOR)


def _cast_to_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if isinstance(numba_type, _Vector):
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(_FLOAT_VECTOR(ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(first, first, _INT_VECTOR([0] * VECTOR_WIDTH))


def _define_operator(function: Callable, result_type: Any, emit_code: Callable, *signatures: tuple) -> None:
    """Overload the binary operator `function` for vectors. Scalar operands are broadcast."""

    def infer_type(*numba_types: Any) -> Any:
        return result_type if any(isinstance(numba_type, _Vector) for numba_type in numba_types) else None

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_code(builder, *(_cast_to_vector(context, builder, *pair) for pair in zip(values, signature.args)))

    type_callable(function)(lambda _: lambda a, b: infer_type(a, b))
    for signature in signatures:
        lower_builtin(function, *signature)(lower_call)


_SIGNATURES = (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)
for _name, _opcode in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _emit = partial(getattr(ir.IRBuilder, _opcode), flags=_FMA_FLAGS)
    for _function in (getattr(operator, _name), getattr(operator, "i" + _name)):
        _define_operator(_function, float_vector, _emit, *_SIGNATURES)
for _function, _symbol in ((operator.gt, ">"), (operator.ge, ">="), (operator.lt, "<"), (operator.le, "<=")):
    _define_operator(_function, mask_vector, lambda b, x, y, symbol=_symbol: b.fcmp_ordered(symbol, x, y), *_SIGNATURES)
_define_operator(operator.and_, mask_vector, lambda b, x, y: b.and_(x, y), (_Vector, _Vector))


def _call_intrinsic(builder: Any, name: str, vector: Any) -> Any:
    function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"{name}.v{VECTOR_WIDTH}f32")
    return builder.call(function, [vector])


def _compute_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(builder.bitcast(data, _FLOAT_VECTOR.as_pointer()), [values[1]], inbounds=True)


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load vector number `index` of a contiguous float32 array."""
    return float_vector(array, types.intp), lambda c, b, s, values: b.load(_compute_address(c, b, s, values), align=4)


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _compute_address(context, builder, signature, values), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, float_vector), emit_code


@intrinsic
def broadcast_scalar(_: Any, number: Any) -> Any:
    return float_vector(number), lambda c, builder, s, values: _cast_to_vector(c, builder, values[0], s.args[0])


@intrinsic
def select_where(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(*(_cast_to_vector(context, builder, *pair) for pair in zip(values, signature.args)))

    return float_vector(mask_vector, if_true, if_false), emit_code


@intrinsic
def compute_abs(_: Any, vector: Any) -> Any:
    return float_vector(float_vector), lambda c, builder, s, values: _call_intrinsic(builder, "llvm.fabs", values[0])


@intrinsic
def reduce_any(_: Any, condition: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bit_field = ir.IntType(VECTOR_WIDTH)
        return builder.icmp_unsigned("!=", builder.bitcast(values[0], bit_field), bit_field(0))

    return types.boolean(mask_vector), emit_code


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, width = values[0], VECTOR_WIDTH
        while width > 1:
            width //= 2
            halves = (ir.VectorType(_INT, width)(list(range(start, start + width))) for start in (0, width))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, half) for half in halves))
        return builder.extract_element(vector, _INT(0))

    return types.float32(float_vector), emit_code


@intrinsic
def compute_exp2(_: Any, vector: Any) -> Any:
    """2^x for x in [−126, 127]. A lane outside that range is undefined, and the caller must mask it."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integer_part = _call_intrinsic(builder, "llvm.floor", values[0])
        fraction = builder.fsub(values[0], integer_part)
        result = _FLOAT_VECTOR([_EXP2_COEFFICIENTS[0]] * VECTOR_WIDTH)
        for coefficient in _EXP2_COEFFICIENTS[1:]:
            product = builder.fmul(result, fraction, flags=_FMA_FLAGS)
            result = builder.fadd(product, _FLOAT_VECTOR([coefficient] * VECTOR_WIDTH), flags=_FMA_FLAGS)
        exponent = builder.shl(builder.fptosi(integer_part, _INT_VECTOR), _INT_VECTOR([23] * VECTOR_WIDTH))
        return builder.bitcast(builder.add(builder.bitcast(result, _INT_VECTOR), exponent), _FLOAT_VECTOR)

    return float_vector(float_vector), emit_code
