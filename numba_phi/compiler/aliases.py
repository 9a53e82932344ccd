"""Names for values with no common Python type, so that a signature still says what it takes."""

from typing import Any, TypeAlias

# ---- In compiled code, and in the simulator that interprets it ----

Float: TypeAlias = Any  # a float32 or a float64
Int: TypeAlias = Any  # an integer of any width
Number: TypeAlias = Any  # a bool, an integer, a float or a complex number
Ptr: TypeAlias = Any  # a pointer to elements, which `p[i]` reads and writes
KernelArray: TypeAlias = Any  # an array with a shape and strides

# ---- While compiling ----

NumbaType: TypeAlias = Any
NumbaContext: TypeAlias = Any  # a typing context or a target context
Signature: TypeAlias = Any  # Numba's record of a call's argument types and result type
IRBuilder: TypeAlias = Any
IRValue: TypeAlias = Any  # a value in LLVM's IR
