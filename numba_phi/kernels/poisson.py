"""poisson: the exact quantile of each rate, at a uniform number from Philox.

Elements 2i and 2i + 1 share the Philox block of subsequence i, so a sample depends only on the
seed, the offset, its position and its rate.
"""

from functools import partial

from ..compiler.aliases import Float, Int
from ..compiler.jit import jitable
from ..core import adapters, checks
from ..core.context import DeviceContext
from ..core.dispatch import body_tracer, is_compiling
from ..core.dtypes import FLOAT64, FLOATS, INTEGERS, UINT64, compute_dtype
from ..core.generator import (
    AnyGenerator,
    Generator,
    Key,
    Theirs,
    default_for,
    default_generator,
    draw,
)
from ..core.tensor import Array, DenseTensor, Meta, Shape, Size, contiguous_strides, scalar
from ..device._philox import uniform_pair
from ..device._poisson import poisson_quantile, poisson_quantile_fast
from ..funcs.copy import fill_zeros
from ..funcs.mapping import map_elements
from ..funcs.operands import Cast, Index
from ..ops.definition import Blocks, unchanged
from ..ops.op import Op
from ..user import lazy

INCREMENT = 20  # of the generator's offset in each call, as in PHI
_REGISTERS = {8: 32, 4: 40, 2: 48}  # by item size, since a thread has more lanes of a narrow type
Pair = tuple[Float, Float]


def poisson_infer_meta(op: str, x: Meta, generator: Generator) -> Meta:
    checks.dtype(op, "x", x.dtype, FLOATS + INTEGERS)
    return Meta(x.shape, x.dtype if x.dtype in FLOATS else FLOAT64)


@jitable
def _get_poisson(rates: Pair, index: tuple[int, int], seed: Int, offset: Int) -> Pair:
    u, v = uniform_pair(seed, index[0], offset)
    return poisson_quantile(u, rates[0]), poisson_quantile(v, rates[1])


@jitable
def _get_poisson_fast(rates: Pair, index: tuple[int, int], seed: Int, offset: Int) -> Float:
    u, v = uniform_pair(seed, index[0], offset)
    even, even_is_exact = poisson_quantile_fast(u, rates[0])
    odd, odd_is_exact = poisson_quantile_fast(v, rates[1])
    return (even, odd), even_is_exact & odd_is_exact


def poisson_kernel(
    dev_ctx: DeviceContext, x: DenseTensor, generator: Generator, out: DenseTensor
) -> None:
    seed, offset = dev_ctx.philox(generator, INCREMENT)
    rates, index = Cast(x, compute_dtype(out.dtype)), Index(contiguous_strides(x.shape))
    inputs = [rates, index, scalar(seed, UINT64), scalar(offset, UINT64)]
    run = partial(map_elements, group=2, registers=_REGISTERS[out.dtype.itemsize])
    run(dev_ctx, _get_poisson, inputs, [out], fast_path=_get_poisson_fast)


# ---- A chunk of a larger array, in which a pair may be cut in two ----


def _chunk_infer_meta(op: str, x: Meta, whole: Shape, first: Size, generator: Generator) -> Meta:
    return poisson_infer_meta(op, x, generator)


def _chunk_kernel(
    dev_ctx: DeviceContext,
    x: DenseTensor,
    whole: Shape,
    first: int,
    generator: Generator,
    out: DenseTensor,
) -> None:
    position = Index(contiguous_strides(whole), first)
    u = lazy.operand("uniform", FLOAT64, position, dev_ctx.philox(generator, INCREMENT))
    map_elements(dev_ctx, poisson_quantile, [u, Cast(x, compute_dtype(out.dtype))], [out])


def _chunks(blocks: Blocks, x: Array, generator: Generator) -> Array:
    """Advance the generator now, so that computing twice gives the same samples."""
    state, whole = generator._draw(INCREMENT), x.shape

    def of_chunk(chunk: Array, origin: Shape) -> Array:
        first = sum(i * step for i, step in zip(origin, contiguous_strides(whole), strict=True))
        return _POISSON_CHUNK(chunk, whole, first, Generator(*state))

    return blocks.map_at(of_chunk, x)


# ---- A seed that is on the device, as a JAX key is. A batch has one for each sample ----


def _keyed_infer_meta(op: str, x: Meta, high: Meta, low: Meta) -> Meta:
    return poisson_infer_meta(op, x, default_generator)


def _keyed_kernel(
    dev_ctx: DeviceContext, x: DenseTensor, high: DenseTensor, low: DenseTensor, out: DenseTensor
) -> None:
    own = x.shape[high.ndim :]
    key = [
        word.view((*word.shape, *[1] * len(own)), (*word.strides, *[0] * len(own)))
        for word in (high, low)
    ]
    position = Index((*[0] * high.ndim, *contiguous_strides(own)))
    inputs = [
        lazy.operand("uniform", FLOAT64, position, (0, 0, *key)),
        Cast(x, compute_dtype(out.dtype)),
    ]
    map_elements(dev_ctx, poisson_quantile, inputs, [out], fast_path=poisson_quantile_fast)


# ---- The operators ----


def poisson_grad_infer_meta(op: str, out_grad: Meta) -> Meta:
    checks.dtype(op, "out_grad", out_grad.dtype, FLOATS)
    return Meta(out_grad.shape, out_grad.dtype)


POISSON = Op(
    "poisson",
    poisson_infer_meta,
    poisson_kernel,
    vjp=lambda grad: [poisson_grad(grad)],
    batch=unchanged,
    chunks=_chunks,
    in_place=True,
    random=INCREMENT,
)
_POISSON_CHUNK = Op(
    "poisson", _chunk_infer_meta, _chunk_kernel, vjp=POISSON.vjp, key="poisson_chunk"
)
_POISSON_KEYED = Op(
    "poisson",
    _keyed_infer_meta,
    _keyed_kernel,
    vjp=POISSON.vjp,
    batch=unchanged,
    key="poisson_keyed",
)
POISSON_GRAD = Op(
    "poisson_grad",
    poisson_grad_infer_meta,
    lambda dev_ctx, out_grad, out: fill_zeros(dev_ctx, out),
    vjp=lambda grad: [poisson_grad(grad)],
    pointwise=True,
)


def poisson(
    x: Array, name: str | None = None, *, generator: AnyGenerator = None, out: Array = None
) -> Array:
    """Draw an independent Poisson sample for each rate in `x`. Integer input gives float64.

    A negative or NaN rate gives NaN. Each call advances the generator's offset by 20, and all
    backends give the same samples. The generator may also be PyTorch's, or a JAX key. Until
    `phi.seed` is called, the default for PyTorch's and Paddle's tensors is their framework's.

    >>> phi.poisson([0.0, 4.0, 1e6], generator=phi.Generator(2026)).tolist()
    [0.0, 5.0, 1000539.0]
    """
    checks.label("poisson", name)
    if not is_compiling() and (tracer := body_tracer.get()) and out is None:
        dtype = poisson_infer_meta(
            "poisson", adapters.meta_of("poisson", x), default_generator
        ).dtype
        return tracer.sampled(poisson_quantile, x, dtype, generator, INCREMENT)
    generator = default_for(x, out) if generator is None else generator
    if isinstance(generator, Generator) or (
        isinstance(generator, Theirs) and not generator.gives_keys()
    ):
        return POISSON(x, generator, out=out)
    if isinstance(state := draw("poisson", generator, INCREMENT), Key):
        return _POISSON_KEYED(x, *state, out=out)
    return POISSON(x, Generator(*state), out=out)


def poisson_grad(out_grad: Array, *, out: Array = None) -> Array:
    """Compute the gradient of `poisson`, which is zero.

    >>> phi.poisson_grad([1.0, 2.0])
    array([0., 0.])
    """
    return POISSON_GRAD(out_grad, out=out)
