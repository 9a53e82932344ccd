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


def is_compiling() -> bool:
    """Tell whether `torch.compile` is reading this code."""
    return False


# PyTorch's compiler reads this in place of the function, so other calls need not look for PyTorch.
is_compiling._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def is_dtensor(x: object) -> bool:
    """Tell whether `x` is PyTorch's `DTensor`, whose module is slow to import."""
    return type(x).__name__ == "DTensor"


def is_autocasting() -> bool:
    """Tell whether PyTorch's autocast may be on."""
    if is_compiling():
        return True
    return "torch" in sys.modules and hooks.interop("torch.torch_private").is_autocasting()
