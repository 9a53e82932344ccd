"""The reference workloads, by name."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import numba_phi as phi

from ..core.dtypes import BFLOAT16
from ..core.tensor import Array, Shape, contiguous_strides
from . import (
    call_cases,
    cases,
    embedding_cases,
    fold_cases,
    gather_cases,
    grad_cases,
    plain_cases,
    programs,
    roi_cases,
    row_cases,
)
from .cases import Case
from .first_call import first_call
from .machines import Machine
from .sparse_cases import small_batch, sparse

Workload = Callable[[Machine], Case]
f16, f32, f64, u8 = np.float16, np.float32, np.float64, np.uint8
_IMAGES, _FRAMES, _FEATURES = (64, 3, 1024, 1024), (64, 1080, 1920, 3), (64, 256, 64, 128)
_ROWS, _MATRIX, _TALL = 1 << 25, (16384, 8192), (1 << 24, 7)


def _random(m: Machine, shape: Shape, dtype: npt.DTypeLike, *bounds: Any) -> Array:
    return m.random(m.shrunk(shape), dtype, *bounds)


def _axpy(dtype: npt.DTypeLike, shape: Shape, other: Shape | None, m: Machine) -> Case:
    return cases.axpy(_random(m, shape, dtype), _random(m, other or shape, dtype))


def _flip(shape: Shape, dtype: npt.DTypeLike, axes: tuple[int, ...], m: Machine) -> Case:
    return cases.flip(_random(m, shape, dtype), axes)


def _tril(shape: Shape, dtype: npt.DTypeLike, m: Machine) -> Case:
    return cases.tril(_random(m, shape, dtype))


def _permuted(stored: Shape, dtype: npt.DTypeLike, order: Shape, m: Machine) -> Case:
    x = _random(m, stored, dtype)
    shape, strides = (
        tuple(each[i] for i in order) for each in (x.shape, contiguous_strides(x.shape))
    )
    return cases.flatten(m.view(x, shape, strides), 0)


def _partial(
    case: Callable[..., Case], count: int, shape: Shape, start: int, length: int, m: Machine
) -> Case:
    rows = m.shrunk((*shape, count))[0]
    return case([m.random((rows, shape[1]), f32) for _ in range(count)], start, length)


def _polygamma(dtype: npt.DTypeLike, n: int, m: Machine, size: int = 1 << 26) -> Case:
    return cases.polygamma(_random(m, (size,), dtype, -1, 2, True), n)


class Filler(NamedTuple):
    """The values are normal numbers times `scale`, or unless `signed` their sizes plus `shift`.

    One in each `period` is then multiplied by `odd`, which may be -1, 0, inf or NaN.
    """

    scale: float = 20.0
    signed: bool = False
    shift: float = 0.0
    period: int = 1
    odd: float = 1.0

    def array(self, m: Machine, shape: Shape, dtype: npt.DTypeLike) -> Array:
        flat = m.empty(math.prod(shape), dtype)
        _fill_normal(math.prod(shape), flat, *self)
        return flat.reshape(shape)


@phi.ForRange
def _fill_normal(
    i: int, out: Array, scale: float, signed: bool, shift: float, period: int, odd: float
) -> None:
    radius = math.sqrt(-2 * math.log(phi.device.uniform(0, 2 * i, 0)))
    value = scale * radius * math.cos(2 * math.pi * phi.device.uniform(0, 2 * i + 1, 0))
    out[i] = (value if signed else abs(value) + shift) * (1.0 if i % period else odd)


def _special(values: Filler, dtype: npt.DTypeLike, n: int, m: Machine) -> Case:
    return cases.polygamma(values.array(m, m.shrunk((1 << 26,)), dtype), n)


def _polygamma_grad(m: Machine) -> Case:
    return cases.polygamma_grad(
        _random(m, (1 << 26,), f32, -1, 2, True), _random(m, (1 << 26,), f32), 1
    )


def _poisson(bounds: tuple[Any, ...], m: Machine, size: int = 1 << 26) -> Case:
    return cases.poisson(_random(m, (size,), f32, *bounds))


def _squared_error(shape: Shape, axes: tuple[int, ...], dtype: npt.DTypeLike, m: Machine) -> Case:
    x, y = (_random(m, shape, dtype, 0, 1) for _ in range(2))
    return fold_cases.squared_error(x, y, axes)


def _of_floats(case: Callable[..., Case], shape: Shape, args: tuple[int, ...], m: Machine) -> Case:
    return case(_random(m, shape, f32, 0, 1), *args)


def _box_coder(decode: bool, m: Machine) -> Case:
    def boxes(count: int) -> Array:
        corner, size = np.random.default_rng(count).uniform(0.1, 0.5, (2, count, 2))
        return m.put(np.hstack([corner, corner + size]).astype(f32))

    rows, priors, _ = m.shrunk((1 << 11, 1 << 13, 4))
    target = m.random((rows, priors, 4), f32, -1, 1) if decode else boxes(rows)
    return cases.box_coder(boxes(priors), target, decode)


def _psroi(shape: Shape, each: int, scale: float, backward: bool, m: Machine) -> Case:
    images, channels, height, width = shape
    corners = np.sort(np.random.default_rng(0).random((images * each, 2, 2)), 1)
    boxes = m.put(f32(corners * [width / scale, height / scale]).reshape(-1, 4))
    grad = m.random((images * each, channels // 49, 7, 7), f32, -1, 1) if backward else None
    counts = m.put(np.full(images, each, np.int32))
    return cases.psroi_pool(m.random(shape, f32, -1, 1), boxes, counts, scale, grad)


def _call(case: Callable[[Array], Case], m: Machine) -> Case:
    return replace(case(m.random((32, 32), f32, 1, 2)), traffic=0, per_call=True)


def _ssd300(m: Machine) -> Case:
    maps = [m.random((1, 1, n, n), f32) for n in (38, 19, 10, 5, 3, 1)]
    return cases.ssd300(m.random((1, 3, 300, 300), f32), maps)


def _alone(workload: Workload) -> Workload:
    """Drop a workload's peers, except the one that checks it."""

    def case(m: Machine) -> Case:
        whole = workload(m)
        return replace(whole, peers={"torch": whole.peers["torch"]} if whole.exact else {})

    return case


_SIGNED = Filler(signed=True)
_DETECTORS = {
    "rfcn_coco": ((1, 3969, 50, 84), 300, 1 / 16),
    "rfcn_train": ((8, 1029, 38, 63), 512, 1 / 16),
    "lighthead": ((4, 490, 100, 168), 2000, 1 / 8),
}

WORKLOADS: dict[str, Workload] = {
    "axpy_f32": partial(_axpy, f32, (1 << 27,), None),
    "axpy_f16": partial(_axpy, f16, (1 << 27,), None),
    "axpy_broadcast": partial(_axpy, f32, _FEATURES, (256, 1, 1)),
    "flip_f32_last": partial(_flip, _IMAGES, f32, (3,)),
    "flip_f32_outer": partial(_flip, _IMAGES, f32, (0, 2)),
    "flip_f16_last": partial(_flip, _IMAGES, f16, (3,)),
    "flip_f32_odd": partial(_flip, (8191, 8193), f32, (1,)),
    "flip_u8_nhwc_w": partial(_flip, _FRAMES, u8, (2,)),
    "flip_u8_nhwc_c": partial(_flip, _FRAMES, u8, (3,)),
    "tril_f32": partial(_tril, (16, 4096, 4096), f32),
    "tril_f16": partial(_tril, (16, 4096, 4096), f16),
    "tril_f32_small": partial(_tril, (65536, 63, 63), f32),
    "flatten_permuted": partial(_permuted, _FEATURES, f32, (0, 2, 3, 1)),
    "transpose_u8_to_nchw": partial(_permuted, (24, 1080, 1920, 3), u8, (0, 3, 1, 2)),
    "transpose_u8_to_nhwc": partial(_permuted, (24, 3, 1080, 1920), u8, (0, 2, 3, 1)),
    "transpose_u8_odd": partial(_permuted, (12001, 12007), u8, (1, 0)),
    "transpose_u8_short_rows": partial(_permuted, (91, 89, 7, 5, 499), u8, (4, 2, 0, 3, 1)),
    "transpose_f16_odd": partial(_permuted, (8191, 9001), f16, (1, 0)),
    "partial_sum_wide": partial(_partial, cases.partial_sum, 8, (1 << 20, 64), 16, 32),
    "partial_sum_ctr": partial(_partial, cases.partial_sum, 26, (1 << 18, 11), 2, 9),
    "partial_concat_wide": partial(_partial, cases.partial_concat, 8, (1 << 20, 64), 16, 32),
    "partial_concat_ctr": partial(_partial, cases.partial_concat, 26, (1 << 18, 11), 2, 9),
    **{f"polygamma_f32_n{n}": partial(_polygamma, f32, n) for n in (0, 1, 2, 5)},
    **{f"polygamma_f64_n{n}": partial(_polygamma, f64, n) for n in (1, 3)},
    "polygamma_grad_f32_n1": _polygamma_grad,
    **{f"special_signed_f32_n{n}": partial(_special, _SIGNED, f32, n) for n in (0, 1, 3)},
    **{f"special_signed_f64_n{n}": partial(_special, _SIGNED, f64, n) for n in (0, 1)},
    "special_few_negative_n1": partial(_special, Filler(period=1000, odd=-1.0), f32, 1),
    "special_holes_n1": partial(_special, Filler(period=3, odd=math.nan), f32, 1),
    "special_positive_f64_n0": partial(_special, Filler(), f64, 0),
    "special_positive_f32_n30": partial(_special, Filler(shift=5.0), f32, 30),
    **{f"poisson_{rate}": partial(_poisson, (rate, rate)) for rate in (1, 8, 16, 50, 1000, 100000)},
    "poisson_mixed": partial(_poisson, (-2, 4, True)),
    "poisson_huge": partial(_poisson, (0, 1e7)),
    "reduce_all": partial(_squared_error, (1 << 27,), (0,), f32),
    "reduce_rows": partial(_squared_error, _MATRIX, (1,), f32),
    "reduce_columns": partial(_squared_error, _MATRIX, (0,), f32),
    "reduce_short_rows": partial(_squared_error, _TALL, (1,), f32),
    "reduce_few_columns": partial(_squared_error, _TALL, (0,), f32),
    "reduce_channels_bf16": partial(_squared_error, (64, 256, 96, 96), (0, 2, 3), BFLOAT16),
    "reduce_logsumexp": partial(_of_floats, fold_cases.logsumexp, (4096, 50257), ()),
    "scan_all": partial(_of_floats, fold_cases.cumsum, (1 << 27,), (0,)),
    "scan_rows": partial(_of_floats, fold_cases.cumsum, _MATRIX, (1,)),
    "scan_columns": partial(_of_floats, fold_cases.cumsum, _MATRIX, (0,)),
    **row_cases.WORKLOADS,
    "first_call_rms_norm": first_call,
    **gather_cases.WORKLOADS,
    "random_dropout": partial(_of_floats, fold_cases.dropout, (1 << 26,), ()),
    "random_noise": partial(_of_floats, fold_cases.noise, (1 << 26,), ()),
    "box_coder_encode": partial(_box_coder, False),
    "box_coder_decode": partial(_box_coder, True),
    **{f"nms_{n}": partial(plain_cases.nms, n) for n in (2000, 8732, 30000)},
    "nms_200k": partial(plain_cases.nms, 200_000),
    **{f"psroi_{name}": partial(_psroi, *sizes, False) for name, sizes in _DETECTORS.items()},
    **{f"psroi_grad_{name}": partial(_psroi, *sizes, True) for name, sizes in _DETECTORS.items()},
    **roi_cases.WORKLOADS,
    **{
        f"{steps}_{keys}_{size}": partial(sparse, steps, size, _ROWS, 65536, keys == "zipf")
        for steps in ("pull", "push")
        for size in (11, 67)
        for keys in ("uniform", "zipf")
    },
    **{f"table_{steps}_2048": partial(small_batch, steps) for steps in ("pull", "push")},
    "table_pull_10x_rows": partial(sparse, "pull", 11, 10 * _ROWS, 65536, False),
    "table_push_10x_rows": partial(sparse, "push", 11, 10 * _ROWS, 65536, False),
    "table_step_131": partial(sparse, "both", 131, _ROWS // 4, 40330, False),  # 2**20 keys
    "10x_flip_f32_last": _alone(partial(_flip, (640, *_IMAGES[1:]), f32, (3,))),
    "10x_tril_f32": _alone(partial(_tril, (160, 4096, 4096), f32)),
    "10x_partial_sum_ctr": _alone(partial(_partial, cases.partial_sum, 26, (10 << 18, 11), 2, 9)),
    "10x_polygamma_f32_n2": _alone(partial(_polygamma, f32, 2, size=10 << 26)),
    "10x_poisson_50": _alone(partial(_poisson, (50, 50), size=10 << 26)),
    "10x_psroi_rfcn_train": _alone(partial(_psroi, (80, 1029, 38, 63), 512, 1 / 16, False)),
    "10x_psroi_grad_rfcn_train": _alone(partial(_psroi, (80, 1029, 38, 63), 512, 1 / 16, True)),
    "10x_pull_uniform_11": _alone(partial(sparse, "pull", 11, _ROWS, 655360, False)),
    "10x_push_uniform_11": _alone(partial(sparse, "push", 11, _ROWS, 655360, False)),
    "call_flip": partial(_call, lambda x: cases.flip(x, (1,))),
    "call_tril": partial(_call, cases.tril),
    "call_polygamma": partial(_call, lambda x: cases.polygamma(x, 1)),
    "call_poisson": partial(_call, cases.poisson),
    "call_axpy": partial(_call, lambda x: cases.axpy(x, x)),
    "call_reduce": partial(_call, lambda x: fold_cases.reduce("sum", x, (1,))),
    "call_scan": partial(_call, lambda x: fold_cases.cumsum(x, 1)),
    "call_prior_box_ssd300": _ssd300,
    **{
        f"call_{name}_{way}": partial(case, call)
        for way, case in [("out", call_cases.with_out), ("grad", call_cases.with_gradient)]
        for name, call in call_cases.SMALL_CALLS.items()
    },
    "call_axpy_among_gpus": call_cases.among_gpus,
    "foreach_adamw_gpt2": call_cases.adamw_gpt2,
    "foreach_adamw_lora": call_cases.adamw_lora,
    "plain_launch": plain_cases.plain_launch,
    "new_shape_flip": partial(programs.new_shape, lambda x: cases.flip(x, (0,))),
    "new_shape_tril": partial(programs.new_shape, cases.tril),
    "new_shape_axpy": partial(programs.new_shape, lambda x: cases.axpy(x, x)),
    "autograd_call": partial(programs.autograd_call, lambda x: phi.polygamma(x, 1)),
    "autograd_call_kernel": partial(programs.autograd_call, programs.trigamma),
    "grad_swiglu_bf16": grad_cases.swiglu,
    "grad_snake": grad_cases.snake,
    "grad_bias_gelu": grad_cases.bias_gelu,
    "grad_negbin_sum": grad_cases.negbin,
    "grad_welford": grad_cases.welford,
    "recurrence_last": partial(grad_cases.recurrence, (16, 2048, 4096), -1),
    "recurrence_middle": partial(grad_cases.recurrence, (16, 4096, 2048), 1),
    "recurrence_gated": partial(grad_cases.recurrence, (16, 2048, 4096), -1, is_gated=True),
    "recurrence_bf16": partial(grad_cases.recurrence, (16, 2048, 4096), -1, dtype=BFLOAT16),
    "jax_eager": call_cases.jax_eager,
    "jax_jit_small": partial(grad_cases.jax_jit, (32, 32)),
    "jax_jit_large": partial(grad_cases.jax_jit, (1 << 26,)),
    **{
        "embedding_{}_{}_{}".format(*sizes): partial(embedding_cases.bag_step, *sizes)
        for sizes in [(2048, 16, 1), (65536, 16, 1), (40330, 128, 1), (8192, 64, 10)]
    },
    "embedding_power_law": partial(embedding_cases.power_law_step, False),
    "embedding_power_law_tiered": partial(embedding_cases.power_law_step, True),
    "box_step_2048": partial(embedding_cases.box_step, 2048),
}
