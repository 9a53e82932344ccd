"""`Kernel`: launch an ordinary `@cuda.jit` kernel on any library's arrays."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backends.gpu import arguments, compiled, driver, offline
from ..backends.gpu import target as gpu
from ..backends.gpu.arguments import Config
from ..backends.gpu.compiled import Loaded
from ..backends.gpu.device import Device
from ..backends.gpu.target import Gpu
from ..backends.simulator.session import is_simulating
from ..backends.simulator.simulated import Launchable
from ..compiler import compat, pickles
from ..compiler.aliases import Number
from ..compiler.compat import Dispatcher
from ..compiler.kernel_cache import compiling
from ..compiler.launch import Launcher, Target, Tree, leaves, map_leaves
from ..core import checks
from ..core.adapters import HOST, NUMPY, by_type
from ..core.backend import chosen, using
from ..core.context import DeviceContext
from ..core.dispatch import Redispatch, hooks, is_compiling
from ..core.saved import restore
from ..core.symbols import Term, unguarded
from ..core.tensor import Array, DenseTensor, Meta, ReadOnly, Shape
from ..ops.definition import Args, PerCall
from ..ops.op import Op
from ..ops.transfer import to_device, to_numpy
from .base import signature_of
from .plain_arguments import Kinds, assembled, flatten, metas_of, type_of, values_of
from .signature import NO_ARRAYS


class Kernel:
    """Wrap a `@cuda.jit` kernel, so that `kernel[grid, block](*args)` takes any library's arrays.

    The launch copies no device array, waits for nothing, and runs on the arrays' stream. It may
    also be `kernel[grid, block, stream, shared_bytes]`. With no GPU it runs in a simulator.

    >>> from numba import cuda
    >>> @phi.Kernel
    ... @cuda.jit
    ... def rotate(x):
    ...     lane = cuda.laneid
    ...     x[lane] = cuda.shfl_sync(0b1111, x[lane], (lane + 1) % 4)
    >>> x = np.arange(4)
    >>> rotate[1, 4](x)
    >>> x
    array([1, 2, 3, 0])
    """

    def __init__(self, kernel: Dispatcher) -> None:
        if type(kernel).__module__.startswith("numba_cuda_mlir."):
            raise TypeError(
                "Kernel: kernels of numba-cuda-mlir are not supported: "
                "make this one with the cuda.jit of `from numba import cuda`"
            )
        options = compat.kernel_options(kernel)
        if options is None:
            raise TypeError(f"Kernel: needs a kernel from @cuda.jit, got {kernel!r}")
        name = kernel.py_func.__name__
        if options.get("device"):
            raise TypeError(f"Kernel: {name} is a device function, which cannot be launched")
        if options.get("extensions"):
            raise TypeError(f"Kernel: {name} has extensions, which only Numba's launch applies")
        functools.update_wrapper(self, kernel.py_func, updated=())  # type: ignore[arg-type]
        self._kernel, self._name = kernel, name
        self._op = Op(name, self._infer_meta, self._run, writes=self._writes, owner=self, key="_op")
        self._made: dict[Hashable, Loaded | Launchable] = {}
        self._writing: dict[Hashable, Sequence[bool] | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("plain kernel", pickles.dumps(self._kernel))

    def __repr__(self) -> str:
        return f"<Kernel {signature_of(self._kernel.py_func)}>"

    def __call__(self, *args: object, **named: object) -> None:
        raise TypeError(f"{self._name}: a launch needs its size: {self._name}[grid, block](...)")

    def __getitem__(self, config: tuple[Any, ...]) -> "Configured":
        if is_compiling():
            return hooks.torch_ops().outside_the_graph(self.__getitem__, config)
        name = self._name
        if type(config) is not tuple or not 2 <= len(config) <= 4:
            raise TypeError(f"{name}: needs [grid, block, stream, shared_bytes] or the first two")
        grid, block, stream, shared = (*config, 0, 0)[:4]
        try:
            sizes = arguments.configuration(name, grid, block, shared)
        except TypeError:  # a list has no hash
            grid, block = (tuple(x) if isinstance(x, list) else x for x in (grid, block))
            sizes = arguments.configuration.__wrapped__(name, grid, block, shared)
        return Configured(self, sizes, stream)

    def forall(
        self, ntasks: int, tpb: int = 0, stream: object = 0, sharedmem: int = 0
    ) -> Callable[..., None]:
        """Return a launch of at least `ntasks` threads, in blocks of `tpb` or by default of 128.

        The kernel must leave out the threads that are too many. For 0 tasks, nothing runs.

        >>> from numba import cuda
        >>> @phi.Kernel
        ... @cuda.jit
        ... def double(x):
        ...     i = cuda.grid(1)
        ...     if i < len(x):
        ...         x[i] *= 2
        >>> x = np.arange(3)
        >>> double.forall(len(x))(x)
        >>> x
        array([0, 2, 4])
        """
        if is_compiling():
            return hooks.torch_ops().outside_the_graph(self.forall, ntasks, tpb, stream, sharedmem)
        bounds = (compat.kernel_options(self._kernel) or {}).get("launch_bounds")
        blocks, threads = arguments.forall_configuration(self._name, ntasks, tpb, bounds)
        return self[blocks, threads, stream, sharedmem] if blocks else lambda *args: None

    def ptx(self, /, *args: Array) -> str:
        """Return the GPU's code for arguments like these. A dtype stands for a contiguous vector.

        It needs numba-cuda, but no GPU: with none, it compiles for an H100.

        >>> from numba import cuda
        >>> "bar.sync" in phi.Kernel(cuda.jit(lambda x: cuda.syncthreads())).ptx(np.float32)
        True
        """
        arrays: list[Array] = []
        numbers: list[Number] = []
        given = map_leaves(lambda x: np.empty(2, x) if isinstance(x, type | np.dtype) else x, args)
        kinds = flatten(self._name, given, arrays, numbers)
        self._check_count(self._name, len(kinds))
        return offline.with_gpu_compiler(self._ptx_job(arrays, kinds, numbers))

    def _ptx_job(self, arrays: Args, kinds: Kinds, numbers: Args) -> Callable[[], str]:
        types = map_leaves(type_of, assembled(kinds, metas_of(self._name, arrays), numbers))
        return compiled.ptx_job(self._kernel, types)

    def _compiled(self, target: Target | None, args: Tree) -> tuple[Loaded | Launchable, Tree]:
        """Return the kernel for a GPU or else the simulator, and the types that it takes."""
        kinds, args = arguments.signature(self._kernel, args)
        on_gpu = target if isinstance(target, Gpu) else None
        key = on_gpu, kinds, args  # with no GPU compiler, both half types have one kind
        with compiling():
            if key not in self._made:
                self._made[key] = (
                    Loaded(on_gpu, self._kernel, kinds, args)
                    if on_gpu
                    else Launchable(self._kernel, kinds, args)
                )
        return self._made[key], args

    def _prepared(
        self, dev_ctx: DeviceContext, config: Config, args: Tree, is_guarded: bool = False
    ) -> tuple[Launcher, list[Number]]:
        """Return a launcher and the values of the arguments, which are tensors and numbers.

        If it `is_guarded`, Numba refuses to compile a store to a read-only tensor.
        """
        types = map_leaves(lambda x: type_of(x, is_guarded), args)
        made, types = self._compiled(dev_ctx.target, types)
        unguarded(made.check)(config)
        pairs = zip(leaves(args), leaves(types), strict=True)
        return made.launch, [value for pair in pairs for value in values_of(dev_ctx, *pair)]

    def _launcher(self, dev_ctx: DeviceContext, grid: Shape, threads: int, *args: Tree) -> Term:
        """Return a launch for an operator's host function, on a grid of two axes.

        Calling it launches. The integers that it is then given replace the last of `args`.
        """
        config = *grid, 1, threads, 1, 1, 0
        launch, values = self._prepared(dev_ctx, config, args)
        return dev_ctx.call(functools.partial, _launch, launch, (*config, dev_ctx.stream, *values))

    # ---- As an operator ----

    def _infer_meta(
        self,
        op: str,
        arrays: list[Meta],
        config: Shape,
        kinds: Kinds,
        has_stream: bool,
        numbers: PerCall,
        stream: PerCall,
    ) -> None:
        self._check_count(op, len(kinds))

    def _check_count(self, op: str, count: int) -> None:
        function = self._kernel.py_func
        checks.arguments(op, function, count)
        if count < function.__code__.co_argcount:
            raise TypeError(f"{op}: Numba gives a kernel no default values: pass every argument")

    def _written(self, args: Tree) -> Sequence[bool] | None:
        """Tell which arguments may be written, or return None if the simulator cannot read that."""
        types = map_leaves(type_of, args)
        key = arguments.signature(self._kernel, types)[0]
        if key not in self._writing:
            try:
                self._writing[key] = self._compiled(None, types)[0].written  # type: ignore[union-attr]
            except TypeError:
                self._writing[key] = None
        return self._writing[key]

    def _writes(self, arrays: list[Meta], config: Shape, kinds: Kinds, *rest: Any) -> list[int]:
        args = assembled(kinds, arrays, rest[1])
        written = self._written(args)
        if written is None:
            return [k for k, x in enumerate(arrays) if not isinstance(x, ReadOnly)]
        flags = [flag for flag, arg in zip(written, args, strict=True) for _ in _arrays_in(arg)]
        return [k for k, flag in enumerate(flags) if flag]

    def _run(
        self,
        dev_ctx: DeviceContext,
        tensors: list[DenseTensor],
        config: Shape,
        kinds: Kinds,
        has_stream: bool,
        numbers: PerCall,
        stream: PerCall,
    ) -> None:
        args = assembled(kinds, tensors, numbers)
        launch, values = self._prepared(dev_ctx, config, args, self._written(args) is None)
        if has_stream and dev_ctx.gpu:
            own = dev_ctx.op, dev_ctx.gpu, dev_ctx.stream
            dev_ctx.call(_launch_beside, *own, launch, (*config, stream, *values))
        else:
            dev_ctx.call(launch, (*config, dev_ctx.stream, *values))


class Configured:
    """`kernel[grid, block]`, which launches when it is called."""

    __slots__ = ("config", "kernel", "stream")

    def __init__(self, kernel: Kernel, config: Config, stream: object) -> None:
        self.kernel, self.config, self.stream = kernel, config, stream

    def __repr__(self) -> str:
        return f"<Kernel {self.kernel._name}[{self.config[:3]}, {self.config[3:6]}]>"

    def __call__(self, /, *args: Array) -> None:
        if is_compiling():
            return hooks.torch_ops().outside_the_graph(self.__call__, *args)
        kernel, stream = self.kernel, self.stream
        stream = arguments.stream_handle(kernel._name, stream) if stream else 0
        arrays: list[Array] = []
        numbers: list[Number] = []
        attrs = self.config, flatten(kernel._name, args, arrays, numbers), stream != 0
        if len(classes := set(map(type, arrays))) > 1 and _are_mixed(classes, arrays):
            return self._with_host_arrays_copied(arrays, attrs, numbers, stream)
        token = chosen.set(_host_backend())
        try:
            return kernel._op.call((arrays or NO_ARRAYS, *attrs, numbers, stream), None)
        finally:
            chosen.reset(token)

    def _with_host_arrays_copied(
        self, arrays: Args, attrs: tuple[Any, ...], numbers: Args, stream: int
    ) -> None:
        """Launch on device arrays and NumPy's. As in Numba, those go to the device and back."""
        kernel, name = self.kernel, self.kernel._name
        kernel._check_count(name, len(attrs[1]))
        hosts = {k: x for k, x in enumerate(arrays) if isinstance(x, np.ndarray)}
        metas = metas_of(name, arrays)
        written = [k for k in kernel._writes(metas, *attrs, numbers) if k in hosts]
        for k in (k for k in written if not hosts[k].flags.writeable):
            raise TypeError(
                f"{name}: the kernel writes to array {k}, so it must be a writable array"
            )
        keys = {k: (x.ctypes.data, x.shape, x.strides, x.dtype) for k, x in hosts.items()}
        copies = {key: to_device(x) for key, x in {keys[k]: x for k, x in hosts.items()}.items()}
        moved = [copies[keys[k]] if k in hosts else x for k, x in enumerate(arrays)]
        kernel._op(moved, *attrs, numbers, stream)
        for k in written:
            hosts[k][...] = to_numpy(moved[k])

    def simulate(self, arrays: Args, kinds: Kinds, numbers: Args) -> None:
        """Run in the simulator even beside a GPU, on host arrays and the rest from `flatten`."""
        with using("cpu"):
            self.kernel._op(arrays or NO_ARRAYS, self.config, kinds, False, numbers, 0)


@functools.lru_cache(maxsize=64)
def _unpickled(pickled: bytes) -> Kernel:
    return Kernel(pickles.loads(pickled))


@functools.cache
def _has_gpu() -> bool:
    return not gpu.why_unusable()


def _host_backend() -> str:
    """A kernel's threads need a GPU, so host arrays go there if there is one."""
    return "cuda" if _has_gpu() and not is_simulating() else "cpu"


def _are_mixed(classes: Iterable[type], arrays: Args) -> bool:
    """Tell whether some arrays are NumPy's and others are on a device."""
    if not any(by_type[cls] is NUMPY for cls in classes):
        return False
    try:
        specs = [by_type[type(x)].describe(x)[0] for x in arrays]
    except Redispatch:
        return False
    return any(spec[0].info(spec).device != HOST for spec in specs)


def _arrays_in(arg: Tree) -> Iterator[Meta]:
    return (leaf for leaf in leaves([arg]) if isinstance(leaf, Meta))


def _launch(launch: Launcher, values: tuple[Number, ...], *last: int) -> None:
    launch(values[: len(values) - len(last)] + last)


def _launch_beside(op: str, device: Device, own: int, launch: Launcher, values: Args) -> None:
    """Launch on the stream in the values, in order with the work on the arrays' own stream."""
    stream = values[7]
    if own == device.own_stream:
        driver.refuse_capture(op, stream, "its arrays are on the host")
    # CUDA lets no stream that is being captured wait for one that is not.
    is_ordered = stream != own and (driver.is_capturing(own) or not driver.is_capturing(stream))
    if is_ordered:
        device.order(own, stream)
    launch(values)
    if is_ordered:
        device.order(stream, own)
