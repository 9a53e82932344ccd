"""Hand a call to another library: PyTorch, JAX, Paddle, Dask, xarray or DLPack.

Ordinary calls do not search their arguments for such arrays. An adapter that meets one raises
`Redispatch`, which is always before anything has changed.
"""

import contextvars
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Binding = Callable[[Any, tuple[Any, ...], Any], Any]  # takes an `Op`, its arguments, and `out`


class Redispatch(Exception):
    """Asks for the call to go to a binding, which is this exception's one argument."""


class hooks:
    """The package's `__init__` fills this in, since the bindings are in a higher layer."""

    torch_ops: Callable[[], ModuleType]
    interop: Callable[[str], ModuleType]  # any other module there, by its name


# While the body of a `FusedKernel` is traced, what draws its random numbers in each call.
body_tracer: contextvars.ContextVar[Any] = contextvars.ContextVar("body_tracer", default=None)
# While the body of an `Operator` runs, its name.
running_operator: contextvars.ContextVar[str] = contextvars.ContextVar("operator", default="")
_torch: Any = None


def _finds_compiler() -> bool:
    """Tell whether a module that PyTorch's compiler needs is imported, and if so set `_torch`."""
    global _torch
    if "torch.fx.experimental.symbolic_shapes" not in sys.modules:
        return False
    _torch = sys.modules["torch"]
    return True


# This is `torch.compiler.assume_constant_result`, without the import. The compiler would otherwise
# go through all of `sys.modules`, which its own imports change meanwhile.
_finds_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compiling() -> bool:
    """Tell whether `torch.compile` is reading this code."""
    return _finds_compiler() and _torch.compiler.is_dynamo_compiling()


def is_autocasting() -> bool:
    """Tell whether PyTorch's autocast may be on."""
    if is_compiling():
        return True
    return "torch" in sys.modules and hooks.interop("torch.torch_private").is_autocasting()
