"""One record for each operator. `test_operators.py` runs every shared test on all of them."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy.special
import scipy.stats

import numba_phi as phi
from numba_phi.bench import references
from support import EVERY_DTYPE, FLOATS, sample

SUMMED = [*FLOATS, np.dtype("int32"), np.dtype("int64")]


@dataclass
class Op:
    """`call` and `reference` take the arrays that `arrays(shape, dtype)` makes."""

    name: str
    call: Callable
    reference: Callable
    dtypes: list
    arrays: Callable = lambda shape, dtype: [sample(shape, dtype)]
    shape: tuple = (3, 5, 8)
    ranks: range = range(10)
    ulps: float | None = None  # None: bit for bit
    takes_out: bool = True
    gradient: Callable | None = None  # from out_grad and the arrays, for the first ones
    errors: list = field(default_factory=list)  # (type, message, a call on the arrays)


def wide(x):
    return x.astype("f8")


def shaped(*shape):
    """An argument whose values are never read."""
    return np.broadcast_to(np.zeros(()), shape)


def positive(shape, dtype, seed=0):
    return sample(shape, dtype, seed, 0.25, 20)


def three(shape, dtype):
    return [sample(shape, dtype, seed) for seed in range(3)]


def every_other_axis(x):
    return list(range(-1, -1 - len(x.shape), -2))


def flip(name):
    function = getattr(phi, name)
    return Op(
        name,
        lambda x, **out: function(x, every_other_axis(x), **out),
        lambda x: np.asarray(np.flip(x, every_other_axis(x)), x.dtype),
        EVERY_DTYPE,
        gradient=lambda grad, x: [phi.flip_grad(grad, every_other_axis(x))],
        errors=[
            (ValueError, r"axis must be in \[-3, 3\), got 3", lambda x: function(x, 3)),
            (ValueError, "each axis once", lambda x: function(x, [2, -1])),
            (TypeError, "axis must be an integer, got 1.0", lambda x: function(x, 1.0)),
            (TypeError, "axis must be an integer", lambda x: function(x, [[0]])),
            (TypeError, "axis must be an integer", lambda x: function(x, None)),
            (TypeError, "dtype of an array", lambda x: function(np.array(["a"]), 0)),
        ],
    )


def triangle(name, reference, diagonal, *lower):
    function, gradient = (getattr(phi, name.removesuffix("_grad") + end) for end in ("", "_grad"))
    function = gradient if name.endswith("_grad") else function
    return Op(
        name,
        lambda x, **out: function(x, diagonal, *lower, **out),
        lambda x: reference(x, diagonal),
        EVERY_DTYPE,
        ranks=range(2, 10),
        gradient=lambda grad, x: [gradient(grad, diagonal, *lower)],
        errors=[
            (ValueError, "rank 2 or more", lambda x: function(np.ones(3), 0, *lower)),
            (TypeError, "diagonal must be an integer", lambda x: function(x, 0.0, *lower)),
        ],
    )


def summed(*xs):
    zero = np.zeros((), "f4" if xs[0].itemsize == 2 else xs[0].dtype)
    return functools.reduce(np.add, [x[:, 1:].astype(zero.dtype) for x in xs], zero).astype(
        xs[0].dtype
    )


def windowed(name, reference, dtypes):
    function = getattr(phi, name)
    return Op(
        name,
        lambda *xs, **out: function(list(xs), 1 - xs[0].shape[1] or 1, **out),
        reference,
        dtypes,
        three,
        (6, 9),
        range(0),
        gradient=lambda grad, *xs: getattr(phi, f"{name}_grad")(xs, grad, 1),
        errors=[
            (ValueError, "at least one array", lambda *xs: function([])),
            (ValueError, r"start_index must be in \[-9, 9\)", lambda *xs: function(xs, 9)),
            (ValueError, "length must be -1 or from 0 to 7", lambda *xs: function(xs, 2, 8)),
            (TypeError, "length must be an integer", lambda *xs: function(xs, 2, 1.0)),
            (ValueError, r"input\[1\] must have shape", lambda *_: function([[[1.0]], [[1.0, 2]]])),
            (TypeError, r"dtype of input\[1\]", lambda *_: function([[[1.0]], [[1]]])),
        ],
    )


def spread(name, parts, dtypes):
    """The gradient of a window from column 2 to 5 of three inputs of width 9."""

    def reference(grad):
        grads = [np.zeros((len(grad), 9), grad.dtype) for _ in range(3)]
        for k, each in enumerate(grads):
            each[:, 2:6] = grad[:, 4 * (k % parts) :][:, :4]
        return grads

    def call(grad, length=4):
        return getattr(phi, name)([shaped(grad.shape[0], 9)] * 3, grad, 2, length)

    errors = [(ValueError, "out_grad must have shape", lambda grad: call(grad, 3))]
    return Op(
        name,
        call,
        reference,
        dtypes,
        shape=(6, 4 * parts),
        ranks=range(0),
        takes_out=False,
        errors=errors,
    )


def poisson(x, **out):
    return phi.poisson(x, generator=phi.Generator(5, 8), **out)


def poisson_reference(x):
    u = references.uniforms(5, 8, np.arange(x.size)).reshape(x.shape)
    return np.asarray(scipy.stats.poisson.ppf(u, wide(x))).astype(x.dtype)


def boxes(count, dtype, seed):
    corner, size = sample((2, count, 2), "f8", seed, 0.5, 3)
    return np.hstack([corner, corner + size]).astype(dtype)


def coder(code_type, axis, normalized):
    decode = code_type.startswith("decode")

    def arrays(shape, dtype):
        count = shape[1 - axis]
        target = sample((*shape, 4), dtype, 3, -1, 1) if decode else boxes(shape[0], dtype, 3)
        return [boxes(count, dtype, 1), sample((count, 4), dtype, 2, 0.5, 1), target]

    return Op(
        "box_coder",
        lambda *xs, **out: phi.box_coder(*xs, code_type, normalized, axis, **out),
        lambda *xs: references.box_coder(*map(wide, xs), decode, not normalized, axis),
        FLOATS,
        arrays,
        (3, 5),
        range(0),
        16,
        errors=[
            (ValueError, "code_type must be", lambda *xs: phi.box_coder(*xs, "encode")),
            (
                ValueError,
                "prior_box_var must have",
                lambda p, v, t: phi.box_coder(p, [1, 1], t, code_type, True, axis),
            ),
            (
                ValueError,
                "axis must be 0 or 1",
                lambda *xs: phi.box_coder(*xs, "decode_center_size", axis=2),
            ),
        ],
    )


def counts(rois):
    return [rois.shape[0] // 2, rois.shape[0] - rois.shape[0] // 2]


def edges(rois):
    return rois.astype("f4" if rois.itemsize == 2 else rois.dtype)


def stopped(x):
    if hasattr(type(x), "_trace"):
        return sys.modules["jax"].lax.stop_gradient(x)
    return x.detach() if hasattr(x, "detach") else x


def pool_gradient(grad, rois, **out):
    return phi.psroi_pool_grad(
        np.empty((2, 12, 5, 6)), rois, counts(rois), grad, (2, 3), 0.9, **out
    )


def log_counts(x):
    show, click = np.log(wide(x[:, :2]) + 1).T
    return np.column_stack([show, click - show, wide(x[:, 2:])])


def cvm(use_cvm):
    forward = Op(
        "cvm",
        lambda x, **out: phi.cvm(x, use_cvm, **out),
        log_counts if use_cvm else lambda x: x[:, 2:],
        FLOATS,
        lambda shape, dtype: [positive(shape, dtype)],
        (6, 5),
        range(0),
        4 if use_cvm else None,
        errors=[(ValueError, "2 columns or more", lambda x: phi.cvm([[1.0]], use_cvm))],
    )
    backward = Op(
        "cvm_grad",
        lambda grad, counts, **out: phi.cvm_grad(grad, counts, use_cvm, **out),
        lambda grad, counts: np.hstack([counts, grad[:, 2 * use_cvm :]]),
        FLOATS,
        lambda shape, dtype: [sample(shape, dtype), sample((shape[0], 2), dtype, 1)],
        (6, 5),
        range(0),
        errors=[
            (ValueError, r"cvm must have shape \[6, 2\]", lambda grad, _: phi.cvm_grad(grad, grad)),
            (ValueError, "must rise from 0", lambda *xs: phi.cvm_grad(*xs, offsets=[1, 6])),
        ],
    )
    return forward, backward


IMAGE = np.empty((1, 3, 40, 50))

TABLE = [
    flip("flip"),
    flip("flip_grad"),
    triangle("tril", np.tril, 1),
    triangle("triu", np.triu, -1),
    triangle("tril_triu", np.triu, 2, False),
    triangle("tril_grad", np.tril, -2),
    triangle("triu_grad", np.triu, 0),
    triangle("tril_triu_grad", np.tril, 0, True),
    Op(
        "flatten",
        lambda x, **out: phi.flatten(x, copy=True, **out),
        np.ravel,
        EVERY_DTYPE,
        gradient=lambda grad, x: [phi.flatten_grad(x, grad)],
        errors=[
            (ValueError, "stop_axis must be in", lambda x: phi.flatten(x, 0, 3)),
            (ValueError, "must not come after", lambda x: phi.flatten(x, 2, 1)),
            (TypeError, "copy must be True or False", lambda x: phi.flatten(x, copy="yes")),
        ],
    ),
    Op(
        "flatten_with_xshape",
        phi.flatten_with_xshape,
        lambda x: (x.ravel(), np.empty((0, *x.shape), x.dtype)),
        EVERY_DTYPE,
        takes_out=False,
        errors=[(ValueError, "start_axis must be in", lambda x: phi.flatten_with_xshape(x, -4))],
    ),
    Op(
        "flatten_grad",
        lambda grad, **out: phi.flatten_grad(shaped(*grad.shape[::-1]), grad, **out),
        lambda grad: grad.reshape(grad.shape[::-1]),
        EVERY_DTYPE,
        errors=[(ValueError, "as many elements", lambda grad: phi.flatten_grad(np.empty(7), grad))],
    ),
    windowed("partial_sum", summed, SUMMED),
    windowed("partial_concat", lambda *xs: np.hstack([x[:, 1:] for x in xs]), EVERY_DTYPE),
    spread("partial_sum_grad", 1, SUMMED),
    spread("partial_concat_grad", 3, EVERY_DTYPE),
    Op(
        "polygamma",
        lambda x, **out: phi.polygamma(x, 2, **out),
        lambda x: scipy.special.polygamma(2, wide(x)),
        FLOATS,
        lambda shape, dtype: [positive(shape, dtype)],
        ulps=10,
        gradient=lambda grad, x: [phi.polygamma_grad(x, grad, 2)],
        errors=[
            (ValueError, "n must be from 0 to 1000, got -1", lambda x: phi.polygamma(x, -1)),
            (ValueError, "got 1001", lambda x: phi.polygamma(x, 1001)),
            (TypeError, "n must be an integer", lambda x: phi.polygamma(x, 1.0)),
            (TypeError, "n must be an integer", lambda x: phi.polygamma(x, True)),
        ],
    ),
    Op(
        "digamma",
        phi.digamma,
        lambda x: scipy.special.digamma(wide(x)),
        FLOATS,
        lambda shape, dtype: [positive(shape, dtype)],
        ulps=8,
        gradient=lambda grad, x: [phi.polygamma_grad(x, grad, 0)],
        errors=[(TypeError, "dtype of x", lambda x: phi.digamma([1j]))],
    ),
    Op(
        "polygamma_grad",
        lambda x, grad, **out: phi.polygamma_grad(x, grad, 1, **out),
        lambda x, grad: wide(grad) * scipy.special.polygamma(2, wide(x)),
        FLOATS,
        lambda shape, dtype: [positive(shape, dtype), sample(shape, dtype)],
        ulps=10,
        errors=[
            (ValueError, "out_grad must have shape", lambda *_: phi.polygamma_grad([1.0], 1.0, 1))
        ],
    ),
    Op(
        "poisson",
        poisson,
        poisson_reference,
        FLOATS,
        lambda shape, dtype: [positive(shape, dtype)],
        errors=[(TypeError, "generator must be", lambda x: phi.poisson(x, generator=1))],
    ),
    Op(
        "poisson_grad",
        phi.poisson_grad,
        np.zeros_like,
        FLOATS,
        errors=[(TypeError, "dtype of out_grad", lambda x: phi.poisson_grad([1]))],
    ),
    Op(
        "prior_box",
        lambda x: phi.prior_box(x, IMAGE, 8, 20, [2, 4], flip=True)[0],
        lambda x: references.prior_box(x.shape[2:], IMAGE.shape[2:], 8, 20, [2, 4]) * bool(x.size),
        FLOATS,
        shape=(2, 1, 3, 4),
        ranks=range(0),
        ulps=2,
        takes_out=False,
        errors=[
            (ValueError, "min_sizes must be", lambda x: phi.prior_box(x, IMAGE, [])),
            (ValueError, "min_sizes must be", lambda x: phi.prior_box(x, IMAGE, [np.nan])),
            (ValueError, "max_sizes must be", lambda x: phi.prior_box(x, IMAGE, [4], [4])),
            (ValueError, "aspect_ratios must be", lambda x: phi.prior_box(x, IMAGE, 4, None, [0])),
            (ValueError, "variance must be", lambda x: phi.prior_box(x, IMAGE, 4, variance=[1])),
            (ValueError, "steps must be", lambda x: phi.prior_box(x, IMAGE, 4, steps=[-1, 1])),
            (ValueError, "image must have shape", lambda x: phi.prior_box(x, IMAGE[0], 4)),
        ],
    ),
    *cvm(True),
    *cvm(False),
    coder("encode_center_size", 0, False),
    coder("decode_center_size", 0, True),
    coder("decode_center_size", 1, False),
    Op(
        "psroi_pool",
        lambda x, rois, **out: phi.psroi_pool(x, rois, counts(rois), (2, 3), 0.9, **out),
        lambda x, rois: references.psroi_pool(wide(x), edges(rois), counts(rois), (2, 3), 0.9),
        FLOATS,
        lambda shape, dtype: [sample((2, 12, 5, 6), dtype), boxes(shape[0], dtype, 0)],
        (5,),
        range(0),
        4,
        gradient=lambda grad, x, rois: [pool_gradient(grad, rois)],
        errors=[
            (ValueError, "add up to the 5 boxes", lambda *xs: phi.psroi_pool(*xs, [2, 2], 2)),
            (ValueError, "add up to the 5 boxes", lambda *xs: phi.psroi_pool(*xs, [6, -1], 2)),
            (TypeError, "dtype of boxes_num", lambda *xs: phi.psroi_pool(*xs, [2.0, 3.0], 2)),
            (ValueError, "None for one image only", lambda *xs: phi.psroi_pool(*xs, None, 2)),
            (ValueError, "multiple of 3", lambda *xs: phi.psroi_pool(*xs, [2, 3], 3)),
            (ValueError, "output_size must be pos", lambda *xs: phi.psroi_pool(*xs, [2, 3], 0)),
            (ValueError, "spatial_scale must be", lambda *xs: phi.psroi_pool(*xs, [2, 3], 2, 0)),
        ],
    ),
    Op(
        "roi_align",
        lambda x, rois, **out: phi.roi_align(x, stopped(rois), counts(rois), (2, 3), 0.9, **out),
        lambda x, rois: references.roi_align(wide(x), edges(rois), counts(rois), (2, 3), 0.9),
        FLOATS,
        lambda shape, dtype: [sample((2, 5, 5, 6), dtype), boxes(shape[0], dtype, 0)],
        (5,),
        range(0),
        8,
        errors=[
            (ValueError, "add up to the 5 boxes", lambda *xs: phi.roi_align(*xs, [2, 2], 2)),
            (ValueError, "add up to the 5 boxes", lambda *xs: phi.roi_align(*xs, [6, -1], 2)),
            (TypeError, "boxes_num must be an int", lambda *xs: phi.roi_align(*xs, [2.0, 3], 2)),
            (ValueError, "count for 2 images", lambda *xs: phi.roi_align(*xs, None, 2)),
            (ValueError, "boxes must have shape", lambda x, _: phi.roi_align(x, x, [2, 0], 2)),
            (ValueError, "output_size must be pos", lambda *xs: phi.roi_align(*xs, [2, 3], 0)),
            (ValueError, "spatial_scale must be", lambda *xs: phi.roi_align(*xs, [2, 3], 2, 0)),
        ],
    ),
    Op(
        "psroi_pool_grad",
        pool_gradient,
        lambda grad, rois: references.psroi_pool_grad(
            (2, 12, 5, 6), edges(rois), counts(rois), grad, 0.9
        ),
        FLOATS,
        lambda shape, dtype: [sample((shape[0], 2, 2, 3), dtype), boxes(shape[0], dtype, 0)],
        (5,),
        range(0),
        4,
        errors=[
            (ValueError, "out_grad must have shape", lambda grad, rois: pool_gradient(rois, rois))
        ],
    ),
]
