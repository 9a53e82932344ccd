"""The elements of an array of a half type. Memory holds their bits, and a variable a float32."""

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.datamodel import models
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion

from ..aliases import IRBuilder, IRValue, NumbaContext, NumbaType
from ..jit import COMPILERS, Emitter, Typed
from ..tracing import tracing
from .conversion import BFLOAT16, FLOAT16, decode, encode


class Half(types.Float):
    """It has the name of float32, since Numba's functions of arrays go by that name."""

    number = types.float32

    def __init__(self, stored: np.dtype) -> None:
        super().__init__("float32")
        self.half = stored

    @property
    def key(self) -> np.dtype:
        return self.half

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"half_{self.half.name}", ()

    def can_convert_to(self, context: NumbaContext, other: NumbaType) -> Conversion | None:
        return (
            Conversion.promote if other == self.number else context.can_convert(self.number, other)
        )

    def can_convert_from(self, context: NumbaContext, other: NumbaType) -> Conversion | None:
        return Conversion.unsafe if context.can_convert(other, self.number) else None

    def unify(self, context: NumbaContext, other: NumbaType) -> NumbaType:
        return context.unify_pairs(self.number, other)


HALF_TYPES = {dtype: Half(dtype) for dtype in (FLOAT16, BFLOAT16)}


def _emitter(builder: IRBuilder) -> Emitter:
    """A data model is given no context, so take that of the builder's target."""
    e = Emitter(cpu_target.target_context, builder)
    if e.on_gpu:
        from numba.cuda.descriptor import cuda_target

        e.context = cuda_target.target_context
    return e


class _Model(models.PrimitiveModel):
    def __init__(self, manager: object, kind: Half) -> None:
        super().__init__(manager, kind, ir.FloatType())

    def get_data_type(self) -> ir.Type:
        return ir.IntType(16)

    def as_data(self, builder: IRBuilder, value: IRValue) -> IRValue:
        with tracing(_emitter(builder)):
            return encode(Typed(types.float32, value), self.fe_type.half).value

    def from_data(self, builder: IRBuilder, value: IRValue) -> IRValue:
        with tracing(_emitter(builder)):
            return decode(Typed(types.uint16, value), self.fe_type.half, np.dtype("f4")).value


for _compiler in COMPILERS:
    _compiler.extending.register_model(Half)(_Model)
