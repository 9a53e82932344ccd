"""All that we use of PyTorch's private names. Review it before `setup.cfg` allows a new version.

A name is here because it has no public form, or because that is too slow for every call.
"""

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable, Container, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from ..recompute import Checkpoint, frames_of

TESTED = "2.11 to 2.14"
Level = Any  # of a transform in `torch.func`


def misfit(cause: str) -> str:
    return (
        f"numba_phi does not fit PyTorch {torch.__version__}, which {cause}: "
        f"upgrade numba_phi, or install a PyTorch from {TESTED}"
    )


@functools.cache
def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(misfit(f"has no {name.replace(':', '.')}")) from error


# ---- Tensors ----

is_zero_tensor = _find("torch:Tensor._is_zerotensor")  # autograd's zeros, which have no memory
is_functional = _find("torch:_is_functional_tensor")
is_autocasting = _find("torch:_C._is_any_autocast_enabled")
no_torch_function = _find("torch:_C._disabled_torch_function_impl")
without_memory = _find("torch:Tensor._make_wrapper_subclass")
version_of = _find("torch:Tensor._version").__get__  # which each write in place raises
increment_versions = _find("torch:_C._increment_version")
is_tracing = _find("torch:_C._is_tracing")  # for `torch.jit.trace`
leaves_of = _find("torch.utils._pytree:tree_leaves")
empty_on_host = _find("torch:_C._dynamo.guards._empty_strided_cpu")  # past the dispatcher
empty_on_gpu = _find("torch:_C._dynamo.guards._empty_strided_cuda")


def test_of_layouts(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a test in C++ of tensors' classes, dispatch keys, dtypes, devices and layouts."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards = _find("torch:_C._dynamo.guards.TensorGuards")
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def stream_getter() -> Callable[[int], int]:
    """Return a function from a GPU to its current stream's handle. A build for CPUs has none."""
    return _find("torch:_C._cuda_getCurrentRawStream")


def device_getter() -> Callable[[], int]:
    """Return a function that gives the current GPU. A build for CPUs has none."""
    return _find("torch:_C._cuda_getDevice")


def is_strided(placement: object) -> bool:
    """Tell whether a `DTensor`'s shard has gaps, as when FSDP2 cuts what is cut already."""
    return hasattr(placement, "split_factor")


def replicates_implicitly() -> bool:
    """Tell whether a plain tensor beside a `DTensor` counts as a replica of itself."""
    return _find("torch.distributed.tensor:DTensor._op_dispatcher")._allow_implicit_replication


# ---- Autograd ----

backward_pass_id = _find("torch:_C._current_graph_task_id")  # or -1 outside one
running_node = _find("torch:_C._current_autograd_node")  # or None outside a backward pass
forward_mode_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
save_for_backward = _find("torch:_C._FunctionBase.to_save").__set__  # takes a context and a tuple
_is_forward_mode_enabled = _find("torch:_C._is_fwd_grad_enabled")
_saved_tensor_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks")
_excluding = _find("torch:_C._SetExcludeDispatchKeyGuard")
_find("torch.autograd.forward_ad:_current_level")


def call_backward_directly(function: Any) -> None:
    """Spare a function's nodes the wrapper that chooses between its `backward` and its `vjp`."""
    function._backward_cls.apply = function.backward


def dual_level() -> int:
    """Return the level of forward mode, or -1 outside it."""
    return forward_ad._current_level


@contextlib.contextmanager
def at_dual_level(level: int) -> Iterator[None]:
    """A graph enters a level of forward mode without telling `forward_ad`, so tell it here."""
    known, forward_ad._current_level = forward_ad._current_level, level
    try:
        yield
    finally:
        forward_ad._current_level = known


def seeing_tangents() -> contextlib.AbstractContextManager[None]:
    """Turn on the dispatch key that a look at a tangent needs, which a mode turns off."""
    return _excluding(torch.DispatchKey.ADInplaceOrView, False)


# ---- Optimizers ----

_profiler = _find("torch.autograd.profiler")
_find("torch.autograd.profiler:_is_profiler_enabled")
_before_steps = _find("torch.optim.optimizer:_global_optimizer_pre_hooks")
_after_steps = _find("torch.optim.optimizer:_global_optimizer_post_hooks")


def is_step_watched(optimizer: Any, known: list[Any]) -> bool:
    """Tell whether a profiler is on, or the hooks of a step are not just those `known`."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    has_others = [*_before_steps.values(), *_after_steps.values()] != known
    return bool(own or has_others or _profiler._is_profiler_enabled)


# ---- Checkpoints ----


def may_be_checkpointed() -> bool:
    """Tell whether this is an `autograd.Function`, a backward pass, or under hooks for saving."""
    is_plain = _is_forward_mode_enabled() and backward_pass_id() < 0
    return not is_plain or _saved_tensor_hooks(True) is not None


def checkpoints() -> Iterator[Checkpoint]:
    """Yield the checkpoints around this call, innermost first."""
    for frame in frames_of("torch.utils.checkpoint"):
        name, known, replay = frame.f_code.co_name, frame.f_locals, None
        if "gen" in known:  # the function that holds it differs between versions
            holder = known["gen"].gi_frame.f_locals.get("new_frame")
        elif name == "unpack_hook":
            holder, replay = known["frame"], known["gid"]
        else:
            holder = known.get("ctx")
            replay = backward_pass_id() if name == "backward" else None
        if holder is not None:
            yield holder, replay


def outermost_node() -> tuple[Any, object]:
    """Return the running node around any nested backward passes, and a name for this run of it."""
    node, run = running_node(), backward_pass_id()
    for frame in frames_of("torch.autograd.function") if node is not None else ():
        if isinstance(own := frame.f_locals.get("self"), BackwardCFunction):
            node, run = own, frame.f_locals.setdefault(__name__, object())
    return node, run


def is_in_recorded_function() -> bool:
    """Tell whether an `autograd.Function` around this call has an input that requires grad.

    From PyTorch 2.14 on, `apply` has no Python frame, so this reads that of the static `forward`.
    """
    for frame in () if _is_forward_mode_enabled() else frames_of(""):
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] != ("self",):
            names, rest, _, known = inspect.getargvalues(frame)
            for x in (*map(known.get, names), *known.get(rest or "", ())):
                if isinstance(x, BackwardCFunction) and any(x.needs_input_grad):
                    return True
                if isinstance(x, Tensor) and x.requires_grad:
                    return True
    return False


# ---- torch.func ----

is_transforming = _find("torch:_C._are_functorch_transforms_active")
outside_transforms = _find("torch:_C._DisableFuncTorch")
is_batched = _find("torch:_C._functorch.is_batchedtensor")
add_batch = _find("torch:_C._functorch._add_batch_dim")
level_of = _find("torch:_C._functorch.maybe_get_level")
_levels = _find("torch._functorch.pyfunctorch:retrieve_all_functorch_interpreters")
_FUNCTIONALIZE = _find("torch:_C._functorch.TransformType.Functionalize")

# The first `vmap`, which `is_grads_batched=True` and `vectorize=True` still use.
is_legacy_batched = _find("torch:_C._functorch.is_legacy_batchedtensor")
add_legacy_batch = _find("torch:_add_batch_dim")
remove_legacy_batch = _find("torch:_remove_batch_dim")


def is_functionalizing() -> bool:
    return any(each.key() == _FUNCTIONALIZE for each in _levels())


def batches(randomness: str) -> list[Level]:
    """Return the levels of `vmap` that have this option, outermost first."""
    return [x for x in _levels() if hasattr(x, "randomness") and x.randomness() == randomness]


# ---- Tracers ----

_modes = _find("torch.utils._python_dispatch")
_find("torch.utils._python_dispatch:_is_in_torch_dispatch_mode")
outside_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
_mode = _find("torch:_C._get_dispatch_mode")
_TRACERS = [_find(f"torch:_C._TorchDispatchModeKey.{x}") for x in ("PROXY", "FAKE", "FUNCTIONAL")]
_is_included = _find("torch:_C._dispatch_tls_is_dispatch_key_included")
_is_excluded = _find("torch:_C._dispatch_tls_is_dispatch_key_excluded")
_modes_before_dispatch = _find("torch._ops:_len_torch_dispatch_stack_pre_dispatch")


def may_be_watched() -> bool:
    """Tell quickly whether any thread is in a dispatch mode or in forward mode."""
    return _modes._is_in_torch_dispatch_mode or forward_ad._current_level >= 0


# The same as source, and the names in it.
MAY_BE_WATCHED = "_modes._is_in_torch_dispatch_mode or forward_ad._current_level >= 0"
WATCHED_NAMES = {"_modes": _modes, "forward_ad": forward_ad}


def mode_is_tracing() -> bool:
    """Tell whether a mode such as that of `make_fx` needs to see every operator in this thread."""
    if not _modes._is_in_torch_dispatch_mode:
        return False
    key = torch.DispatchKey.PreDispatch
    is_before_dispatch = _is_included(key) and not _is_excluded(key) and _modes_before_dispatch()
    return any(map(_mode, _TRACERS)) or bool(is_before_dispatch)


# ---- torch.compile ----

_SCOPES = "NewGlobalVariable", "PythonModuleVariable"  # what stands for globals in the compiler
_compile_id = _find("torch._guards:CompileContext.current_compile_id")
_tracing_context = _find("torch._guards:TracingContext.try_get")


def earlier_compilations() -> int | None:
    """Count the earlier graphs of the function that `torch.compile` is compiling, if any is."""
    found = _compile_id()
    is_guarded = found and _tracing_context() and not torch.compiler.is_exporting()
    return found.frame_compile_id if is_guarded else None


def has_written(names: Container[str], holders: Mapping[int, Set[str]]) -> bool:
    """Tell whether the function that is being compiled has so far changed any of some values.

    They are globals, and objects by their `id`: those attributes, or with none anything in them.
    The compiler makes such changes only after the graph has run.
    """
    reader = _find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")()
    effects = reader.output.side_effects
    for key, variable in effects.id_to_variable.items():
        written = effects.store_attr_mutations.get(variable, {})
        if key in holders:
            if holders[key] & written.keys() if holders[key] else effects.is_modified(variable):
                return True
        elif type(variable).__name__ in _SCOPES and any(name in names for name in written):
            return True
    return False


class GraphGuard:
    """A test that runs before each call of a compiled function, which recompiles if it fails."""

    def __init__(self, holds: Callable[[], bool], text: str) -> None:
        def build(builder: Any, guard: Any) -> None:
            builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [text], None)

        self._build = build

    def add_to_graph(self) -> None:
        """Guard the graph that is being compiled. Doing so twice changes nothing."""
        guard = _find("torch._dynamo.source:GlobalStateSource")().make_guard(self._build)
        _tracing_context().guards_context.dynamo_guards.add(guard)
