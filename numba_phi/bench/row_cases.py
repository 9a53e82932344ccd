"""Cases that reduce a row and use the result: norms, softmaxes and losses."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import numba_phi as phi

from ..core.dtypes import BFLOAT16, FLOAT32
from ..core.tensor import Array, Shape
from ..ops.definition import as_list
from .cases import Case, nbytes
from .machines import Machine, library, to_host

Function = Callable[..., Any]
_CHECKED = 4  # rows at each end


class RowProgram(NamedTuple):
    """One computation, in NumPy and in PyTorch, which its function takes first."""

    body: Function
    in_torch: Function
    ours: Function | None = None  # if it is not the body as a `FusedKernel`
    liger: Function | None = None


def rms_norm(x: Array, w: Array) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w


def layer_norm(x: Array, w: Array, b: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w + b


def log_softmax(x: Array, axis: int = -1) -> Array:
    x = x - x.max(axis, keepdims=True)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def gated_norm(x: Array, z: Array, w: Array) -> Array:
    return rms_norm(z / (1 + np.exp(-z)) * x, w)


def quantize(x: Array) -> tuple[Array, Array]:
    scale = abs(x.astype("f4")).max(-1, keepdims=True) / 127
    return np.rint(x / scale).astype("i1"), scale


def distillation(student: Array, teacher: Array) -> Array:
    p, q = log_softmax(teacher.astype("f4")), log_softmax(student.astype("f4"))
    return (np.exp(p) * (p - q)).sum(-1)


def _torch_quantize(t: Any, x: Array) -> tuple[Array, Array]:
    scale = x.float().abs().amax(-1, True) / 127
    return (x / scale).round().to(t.int8), scale


def _torch_distillation(t: Any, student: Array, teacher: Array) -> Array:
    q, p = (x.float().log_softmax(-1) for x in (student, teacher))
    return t.nn.functional.kl_div(q, p, reduction="none", log_target=True).sum(-1)


def softmax_along(axis: int) -> RowProgram:
    return RowProgram(
        lambda x: np.exp(log_softmax(x, axis)),
        lambda t, x: x.softmax(axis),
        lambda x: phi.softmax(x, axis),
    )


RMS_NORM = RowProgram(
    rms_norm,
    lambda t, x, w: t.nn.functional.rms_norm(x, w.shape, w, 1e-6),
    liger=lambda f, x, w: f.liger_rms_norm(x, w, 1e-6, in_place=False),
)
_LAYER_NORM = RowProgram(
    layer_norm,
    lambda t, x, w, b: t.nn.functional.layer_norm(x, w.shape, w, b),
    lambda x, w, b: phi.layer_norm(x, w.shape, w, b),
    lambda f, x, w, b: f.liger_layer_norm(x, w, b, 1e-5),
)
_GATED = RowProgram(
    gated_norm, lambda t, x, z, w: RMS_NORM.in_torch(t, x * t.nn.functional.silu(z), w)
)
_LOSS = RowProgram(
    lambda x, label: -np.take_along_axis(log_softmax(x), label[:, None], -1).mean(),
    lambda t, x, label: t.nn.functional.cross_entropy(x.float(), label),
    phi.cross_entropy,
    lambda f, x, label: f.liger_cross_entropy(x, label),
)


def _agree(got: Sequence[Array], wanted: Sequence[Array], tolerance: float) -> bool:
    """Compare in the mean, since a rounding to an integer may fall either way."""

    def gap(a: Array, b: Array) -> bool:
        a, b = np.float32(a), np.float32(b)
        return a.shape == b.shape and abs(a - b).mean() <= tolerance * abs(b).mean()

    return all(gap(*pair) for pair in zip(got, wanted, strict=True))


def _ends(x: Array) -> Array:
    is_long = x.ndim > 1 and len(x) > 2 * _CHECKED
    return x[[*range(_CHECKED), *range(-_CHECKED, 0)]] if is_long else x


def case(
    m: Machine, program: RowProgram, arrays: list[Array], passes: float, trained: int = 0
) -> Case:
    """With `trained`, a GPU also finds the gradients of so many arrays. A CPU never does."""
    ours, tolerance = program.ours or phi.FusedKernel(program.body), 1e-4
    tolerance = 1e-2 if arrays[0].itemsize == 2 else tolerance
    if "torch" not in m.peers:
        host = [to_host(x) for x in arrays]
        wide = [x.astype("f4") if x.itemsize == 2 else x for x in host]
        results = lambda: as_list(ours(*arrays))  # noqa: E731
        check = lambda got: _agree(got, as_list(program.body(*wide)), tolerance)  # noqa: E731
        traffic = sum(map(nbytes, [*arrays, *results()]))
        return Case([], results, traffic, check, {"numpy": lambda: program.body(*host)})
    torch = library("torch")
    for x in arrays[:trained]:
        x.requires_grad_()
    out_grad: Any = torch.randn_like(ours(*arrays)) if trained else None

    def step(function: Function, xs: Sequence[Array] = arrays) -> list[Array]:
        y = function(*xs)
        return (
            list(torch.autograd.grad(y, xs[:trained], out_grad.to(y.dtype)))
            if trained
            else as_list(y)
        )

    def is_right() -> bool:
        wide = [
            x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in arrays
        ]
        got, wanted = (
            [to_host(_ends(x.detach())) for x in each] for each in (step(ours), step(plain, wide))
        )
        return _agree(got, wanted, tolerance)

    plain = functools.partial(program.in_torch, torch)
    peers: dict[str, Function] = {"torch": functools.partial(step, plain)}
    if "compile" in m.peers:
        torch.compiler.reset()
        peers["torch compiled"] = functools.partial(
            step, torch.compile(lambda *xs: plain(*xs), dynamic=False)
        )
    if program.liger and importlib.util.find_spec("liger_kernel"):
        functional = importlib.import_module("liger_kernel.transformers.functional")
        peers["torch with Liger"] = functools.partial(
            step, functools.partial(program.liger, functional)
        )
    return Case([], lambda: step(ours)[:0], passes * nbytes(arrays[0]), lambda _: is_right(), peers)


def values(m: Machine, *shapes: Shape, dtype: np.dtype = BFLOAT16) -> list[Array]:
    """A CPU takes float32, for which NumPy has its own loops."""
    return [m.random(m.shrunk(x), dtype if m.on_gpu else FLOAT32, -3, 3) for x in shapes]


def _softmax(shape: Shape, dtype: np.dtype, axis: int, m: Machine) -> Case:
    return case(m, softmax_along(axis), values(m, shape, dtype=dtype), 2)


def _norm(program: RowProgram, width: int, large: int, small: int, m: Machine) -> Case:
    arrays = values(m, *[((1 << 28) // width, width)] * large, *[(width,)] * small)
    return case(m, program, arrays, 3 * large + 2, len(arrays))


def _loss(width: int, m: Machine) -> Case:
    [x] = values(m, (8192, width))
    return case(m, _LOSS, [x, m.random(x.shape[:1], np.int64, 0, width)], 3, 1)


def _call(m: Machine) -> Case:
    if "torch" not in m.peers:
        return replace(
            case(m, RMS_NORM, values(m, (8, 4096), (4096,)), 0), traffic=0, per_call=True
        )
    whole, kernel = (
        case(m, RMS_NORM, arrays := values(m, (8, 4096), (4096,)), 0),
        phi.FusedKernel(rms_norm),
    )
    rivals: dict[str, Any] = {
        "torch": functools.partial(
            library("torch").nn.functional.rms_norm, arrays[0], [4096], arrays[1], 1e-6
        )
    }
    peers = {name: peer for name, peer in whole.peers.items() if name != "torch"}
    return replace(
        whole, ours=functools.partial(kernel, *arrays), per_call=True, peers=peers, rivals=rivals
    )


WORKLOADS: dict[str, Callable[[Machine], Case]] = {
    "row_softmax_4096": functools.partial(_softmax, (65536, 4096), BFLOAT16, -1),
    "row_softmax_128": functools.partial(_softmax, (1 << 21, 128), BFLOAT16, -1),
    "row_softmax_channels": functools.partial(_softmax, (32, 19, 512, 512), FLOAT32, 1),
    "row_softmax_f32_50257": functools.partial(_softmax, (4096, 50257), FLOAT32, -1),
    "row_softmax_262144": functools.partial(_softmax, (1024, 262144), BFLOAT16, -1),
    "row_rms_norm": functools.partial(_norm, RMS_NORM, 4096, 1, 1),
    **{
        f"row_layer_norm_{n}": functools.partial(_norm, _LAYER_NORM, n, 1, 2)
        for n in (768, 4096, 16384)
    },
    "row_gated_norm": functools.partial(_norm, _GATED, 4096, 2, 1),
    "row_quantize": lambda m: case(
        m, RowProgram(quantize, _torch_quantize), values(m, (65536, 4096)), 1.5
    ),
    **{f"row_cross_entropy_{n}": functools.partial(_loss, n) for n in (50257, 128256)},
    "row_distillation": lambda m: case(
        m, RowProgram(distillation, _torch_distillation), values(m, *[(8192, 128256)] * 2), 5, 1
    ),
    "call_rms_norm": _call,
}

# For the sweep. Each takes an array, a weight that broadcasts along the other axes, and an axis.
SWEPT: dict[str, tuple[Function, Function]] = {
    "softmax": (lambda x, w, k: np.exp(log_softmax(x * w, k)), lambda x, w, k: (x * w).softmax(k)),
    "log_softmax": (lambda x, w, k: log_softmax(x, k) * w, lambda x, w, k: x.log_softmax(k) * w),
    "unit": (
        lambda x, w, k: x / np.sqrt((x * x).mean(k, keepdims=True)) * w,
        lambda x, w, k: x * (x * x).mean(k, True).rsqrt() * w,
    ),
    "standard": (
        lambda x, w, k: (x - x.mean(k, keepdims=True)) / np.sqrt(x.var(k, keepdims=True) + 0.1) * w,
        lambda x, w, k: (
            (x - x.mean(k, True)) * (x.var(k, correction=0, keepdim=True) + 0.1).rsqrt() * w
        ),
    ),
    "logsumexp": (
        lambda x, w, k: np.logaddexp.reduce(x + w, k),
        lambda x, w, k: (x + w).logsumexp(k),
    ),
}


def swept(m: Machine, name: str, x: Array, axis: int, is_trained: bool) -> Case:
    shape = tuple(n if k == axis else 1 for k, n in enumerate(x.shape))
    w, (body, in_torch) = m.random(shape, to_host(x[:1]).dtype, 0.5, 1.5), SWEPT[name]
    program = RowProgram(lambda x, w: body(x, w, axis), lambda t, x, w: in_torch(x, w, axis))
    passes = (2, 5) if name != "logsumexp" else (1, 3)
    return case(m, program, [x, w], passes[is_trained], 2 * is_trained)
