"""Put off Numba's compiles for a GPU, which the simulator does not need, until they are asked for.

What was put off is compiled at its first use, so it still works once the simulation has ended.
"""

import functools
import importlib
from collections import OrderedDict
from types import FunctionType
from typing import Any

from numba.core import types
from numba.core.typing.templates import Signature

from ....compiler.aliases import NumbaType
from ....compiler.compat import Dispatcher
from ....compiler.compilers import HAS_GPU_COMPILER, INSTALL_HINT, SIMULATED
from ...gpu.arguments import Types
from ...gpu.target import has_nvvm
from ..session import Session, current_card, current_session, is_simulating
from .patches import Patches


def can_compile(session: Session | None = None) -> bool:
    """Tell whether this process has a GPU's compiler. If not, a session's report says why."""
    found = HAS_GPU_COMPILER and has_nvvm()
    if session and not found:
        remedy = "unset NUMBA_ENABLE_CUDASIM" if SIMULATED else INSTALL_HINT
        session.findings.note(f"no kernel was compiled for a GPU: {remedy}")
    return found


def _compiles_at_once() -> bool:
    session = current_session()
    return bool(session and session.is_checking) and can_compile()


@functools.cache
def _deferred_kernel_type(real: Any) -> type:
    class DeferredKernel(real):
        objectmode, entry_point, launch_config_sensitive, declared = False, None, False, None

        def __init__(self, py_func: FunctionType, argtypes: Types, **options: Any) -> None:
            if options.get("device"):
                real(py_func, argtypes, **options)  # which refuses it
            self._options = options
            self._capability: tuple[int, int] | None = None
            self.py_func, self.argtypes, self.signature = py_func, argtypes, types.void(*argtypes)
            self.debug, self.launch_bounds = options.get("debug"), options.get("launch_bounds")
            self.extensions = options.get("extensions") or []
            if _compiles_at_once():
                self.compile_now()

        def compile_now(self) -> None:
            """Have Numba compile the kernel, unless it has done so for this card."""
            if self._capability != (capability := current_card().capability):
                self.__dict__.update(vars(real(self.py_func, self.argtypes, **self._options)))
                self._capability = capability

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__") or vars(self).get("_capability", True):
                raise AttributeError(name)
            self.compile_now()
            return getattr(self, name)

        def bind(self) -> None:
            if not is_simulating():
                super().bind()

        def max_cooperative_grid_blocks(self, blockdim: Any, dynsmemsize: int = 0) -> int:
            if not is_simulating():
                return super().max_cooperative_grid_blocks(blockdim, dynsmemsize)
            return current_card().resident_blocks(blockdim, dynsmemsize)

    return DeferredKernel


class _DeferredFunction:
    """Stands for the compiled form of a device function that was declared with a signature."""

    def __init__(self, compile_it: Any, dispatcher: Dispatcher, args: Types, result: NumbaType):
        self.declared = Signature(result, args, None)
        self._compile, self._dispatcher = compile_it, dispatcher

    @functools.cached_property
    def _compiled(self) -> Any:
        dispatcher, declared = self._dispatcher, self.declared
        package = "numba.cuda" if HAS_GPU_COMPILER else "numba"
        typeinfer = importlib.import_module(f"{package}.core.typeinfer")
        held, dispatcher.overloads = dispatcher.overloads, OrderedDict()
        try:
            with typeinfer.register_dispatcher(dispatcher):
                held[declared.args] = self._compile(dispatcher, declared.args, declared.return_type)
        finally:
            dispatcher.overloads = held
        return held[declared.args]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._compiled, name)


def defer_compiles(patches: Patches) -> None:
    module = importlib.import_module("numba.cuda.dispatcher")
    if module._Kernel.__name__ == "DeferredKernel":  # by a simulation around this one
        return
    compile_it = module.CUDADispatcher.compile_device

    def compile_device(dispatcher: Dispatcher, args: Types, *result: NumbaType) -> Any:
        if not result or _compiles_at_once():  # only a declaration gives a result's type
            return compile_it(dispatcher, args, *result)
        deferred = _DeferredFunction(compile_it, dispatcher, args, *result)
        return dispatcher.overloads.setdefault(args, deferred)

    patches.set(module, _Kernel=_deferred_kernel_type(module._Kernel))
    patches.set(module.CUDADispatcher, compile_device=compile_device)
    patches.set(module.CUDACache, load_overload=lambda *_: None, save_overload=lambda *_: None)
