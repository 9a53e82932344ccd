"""Run either of Numba's compilers on one function, a few passes at a time.

Numba has no public way to do that, so this module holds what `body` knows of its insides.
"""

import importlib
import re
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import llvmlite.binding as llvm
from numba.core import cgutils, imputils
from numba.core.target_extension import target_override

from .. import compat
from ..aliases import IRValue, NumbaType, Signature
from ..jit import Emitter

Node: TypeAlias = Any  # a statement, an expression or a variable in Numba's IR
Status: TypeAlias = Any  # Numba's record of how a call ended
Capability: TypeAlias = tuple[int, int]

_PACKAGES = "numba", "numba_cuda", "numba_phi"


def field(node: Node, name: str) -> Any:
    """Return a part of an expression, or None. For one that it lacks, Numba raises `KeyError`."""
    return getattr(node, "_kws", {}).get(name)


class Pipeline:
    """One compile, which pauses wherever its owner wants to read or change the IR."""

    def __init__(
        self, function: FunctionType, args: Sequence[NumbaType], gpu: Capability | None
    ) -> None:
        self.on_gpu, self._target = gpu is not None, "cuda" if gpu else "cpu"
        self.ir = self._core("ir")
        if gpu:
            from numba.cuda.compiler import CUDACompiler as Compiler
            from numba.cuda.compiler import CUDAFlags as Flags
            from numba.cuda.descriptor import cuda_target as target
        else:
            from numba.core.compiler import Compiler, Flags
            from numba.core.registry import cpu_target as target
        flags = Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.error_model, flags.nrt = "numpy", not gpu
        if gpu:
            flags.compute_capability = gpu
        contexts = target.typing_context, target.target_context
        with target_override(self._target):
            compiler = Compiler(*contexts, None, tuple(args), None, flags, {})
        self.state = state = compiler.state
        state.func_id = self._core("bytecode").FunctionIdentity.from_function(function)
        state.lifted = ()
        self._core("untyped_passes").ExtractByteCode().run_pass(state)
        # Only the CPU has this pass, and it would refuse the `x.view(...)` that a GPU takes.
        passes = compiler.define_pipelines()[0].passes
        self._passes = [each for each in passes if "FeatureValidation" not in each[0].__name__]

    def _core(self, name: str) -> ModuleType:
        """Import a module of `numba.core`, or the copy of it that numba-cuda has."""
        return importlib.import_module(f"numba.{'cuda.' * self.on_gpu}core.{name}")

    def run(self, through: str | None = None) -> None:
        """Run the passes that are left, up to and including the one of this name."""
        names = [step.__name__ for step, _ in self._passes]
        count = names.index(through) + 1 if through else len(names)
        manager = self._core("compiler_machinery").PassManager("nopython")
        manager.passes, self._passes = self._passes[:count], self._passes[count:]
        manager.finalize()
        flags = self._core("targetconfig").ConfigStack()
        with flags.enter(self.state.flags.copy()), target_override(self._target):
            manager.run(self.state)

    def skip(self, name: str) -> None:
        """Leave out a pass that is known to have nothing to do."""
        self._passes = [each for each in self._passes if each[0].__name__ != name]

    # ---- Reading the IR ----

    def statements(self) -> Iterator[Node]:
        for block in self.state.func_ir.blocks.values():
            yield from block.body

    def operands(self, statement: Node) -> list[Node]:
        """Return the variables that a statement reads."""
        node = statement.value if isinstance(statement, self.ir.Assign) else statement
        return [node] if isinstance(node, self.ir.Var) else getattr(node, "list_vars", list)()

    def signatures(self) -> Iterator[Signature]:
        for statement in self.statements():
            if getattr(getattr(statement, "value", None), "op", None) == "call":
                yield self.state.calltypes[statement.value]

    def loops(self) -> Iterator[Any]:
        """Yield each loop, with the labels of its `header` and its `body`."""
        graph = self._core("analysis").compute_cfg_from_blocks(self.state.func_ir.blocks)
        yield from graph.loops().values()

    def definitions(self) -> dict[str, Node]:
        """Return what is assigned to each variable, once each has only one assignment."""
        return {x.target.name: x.value for x in self.statements() if isinstance(x, self.ir.Assign)}

    def uses_foreign_overloads(self) -> bool:
        """Tell whether some type came from a user's extension of Numba, which no digest covers."""
        typing, typemap = self.state.typingctx, self.state.typemap
        templates = [x for kind in typemap.values() for x in getattr(kind, "templates", ())]
        for value in self.definitions().values():
            if getattr(value, "op", None) == "getattr":
                found = typing.find_matching_getattr_template(self.type_of(value.value), value.attr)
                templates += [found["template"]] if found else []
        functions = filter(None, (getattr(each, "_overload_func", None) for each in templates))
        return any(str(each.__module__).partition(".")[0] not in _PACKAGES for each in functions)

    def type_of(self, variable: Node) -> NumbaType:
        return self.state.typemap[variable.name]

    def constant_type(self, value: object) -> NumbaType:
        return self.state.typingctx.resolve_value_type(value)

    # ---- Changing it ----

    def rebuilding(self) -> Iterator[Node]:
        """Yield each statement. Meanwhile `assign` adds statements in front of it."""
        for block in self.state.func_ir.blocks.values():
            self._block = block
            statements, block.body = block.body, []
            for statement in statements:
                yield statement
                block.body.append(statement)
        self.reanalyze()

    def reanalyze(self) -> None:
        definitions = self._core("ir_utils").build_definitions(self.state.func_ir.blocks)
        self.state.func_ir._definitions = definitions
        self._core("postproc").PostProcessor(self.state.func_ir).run()

    def drop(self, cls: type) -> None:
        for block in self.state.func_ir.blocks.values():
            block.body = [each for each in block.body if not isinstance(each, cls)]

    def insert(self, statement: Node) -> None:
        self._block.body.append(statement)

    def assign(self, value: Node, kind: NumbaType = None) -> Node:
        """Assign to a new variable, which needs its type once types have been inferred."""
        variable = self._block.scope.make_temp(value.loc)
        self.insert(self.ir.Assign(value, variable, value.loc))
        if kind is not None:
            self.state.typemap[variable.name] = kind
        return variable

    def retype(self, node: Node, signature: Signature) -> None:
        self.state.calltypes.pop(node, None)
        self.state.calltypes[node] = signature

    def add_argument(self, name: str, kind: NumbaType) -> None:
        """Give a typed function one more argument, which only emitted code can read."""
        state = self.state
        state.args += (kind,)
        state.func_ir.arg_names = (*state.func_ir.arg_names, name)
        state.func_ir.arg_count += 1
        state.typemap[f"arg.{name}"] = kind

    # ---- Using the lowered function ----

    def emit_call(self, e: Emitter, args: Sequence[IRValue]) -> tuple[Status, IRValue]:
        descriptor, signature = self.state.cr.fndesc, self.state.cr.signature
        status, result = e.context.call_internal_no_propagate(
            e.builder, descriptor, signature, args
        )
        return status, imputils.fix_returning_optional(
            e.context, e.builder, signature, status, result
        )

    def propagate(self, e: Emitter, status: Status, condition: IRValue) -> None:
        """Leave the function that is being emitted with a callee's status, if a condition holds."""
        convention = (e.context.fndesc if self.on_gpu else e.context).call_conv
        with cgutils.if_unlikely(e.builder, condition):
            convention.return_status_propagate(e.builder, status)

    def optimized(self) -> str:
        """Return the lowered function's LLVM IR, with all that it calls inlined and simplified."""
        library = self.state.cr.library
        if not self.on_gpu:
            library._ensure_finalized()
            return library.get_llvm_str()
        module, *others = (llvm.parse_assembly(_transparent(x)) for x in library.llvm_strs)
        for other in others:
            module.link_in(other)
        for function in module.functions:
            if not function.is_declaration:
                is_root = function.name == self.state.cr.fndesc.mangled_name
                function.linkage = "external" if is_root else "internal"
        llvm.initialize_native_target()
        machine = llvm.Target.from_default_triple().create_target_machine()
        module.triple, module.data_layout = machine.triple, ""
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
        compat.disposing(builder.getModulePassManager()).run(module, builder)
        return str(module)


def _transparent(ir: str) -> str:
    """Put LLVM's own forms in place of a GPU's `fabs` and `slct`, so that it can fold them."""
    for name, kind, suffix in ("f32", "float", "f"), ("f64", "double", ""):
        ir = re.sub(rf"__nv_fabs{suffix}\b", f"llvm.fabs.{name}", ir)
        ir = re.sub(rf'asm\s+"slct\.{name}[^"]*",\s*"[^"]*"\s*', f"@slct.{name}", ir)
        ir += (
            f"\ndefine internal {kind} @slct.{name}({kind} %a, {kind} %b, i32 %c) {{"
            f" %first = icmp sge i32 %c, 0 %x = select i1 %first, {kind} %a, {kind} %b"
            f" ret {kind} %x }}"
        )
    return ir
