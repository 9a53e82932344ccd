"""Results of 64 bits, which JAX holds in 32 while `jax_enable_x64` is off."""

import functools
import warnings

import jax
import numpy as np

from ...core import adapters
from ...core.tensor import Array
from ...ops.definition import Args
from ...ops.op import Op
from ...ops.transfer import to_numpy
from ...user.elementwise import ElementwiseKernel
from ...user.reduce_kernel import ReduceKernel

_MOST_READ = 1 << 16  # elements. Of a larger result, only the extremes come to the host.
_EXTREMES = [ReduceKernel(name)(lambda x: x) for name in ("min", "max")]


@functools.cache
def narrowing(dtype: np.dtype) -> ElementwiseKernel:
    return ElementwiseKernel(lambda x: x, out_dtypes=dtype)


def warn_if_rounded(dtype: np.dtype) -> None:
    if dtype.kind in "fc" and (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        message = f"a result of {dtype} is rounded to {narrow}, since jax_enable_x64 is off"
        warnings.warn(f"numba_phi: {message}", stacklevel=1)


def surely_fitting(op: Op, args: Args) -> set[int]:
    """Return the places of the results that need no check, such as positions and counts."""
    if op.owner is None or op is not op.owner.op:
        return set()
    arrays, signature, sizes, *_ = args
    return op.owner.fitting_int32([adapters.meta_of(op.name, x) for x in arrays], signature, sizes)


def check_fits(x: Array, narrow: np.dtype) -> None:
    """Refuse integers that a dtype cannot hold. On a GPU, this waits for them."""
    if narrow.kind not in "iu" or (meta := adapters.meta_of("numba_phi", x)).dtype == narrow:
        return
    bounds = np.iinfo(narrow)
    for values in map(to_numpy, [x] if meta.size <= _MOST_READ else [f(x) for f in _EXTREMES]):
        if (misfits := values[(values < bounds.min) | (values > bounds.max)]).size:
            raise OverflowError(
                f"numba_phi: the result {misfits[0]} does not fit {narrow}: turn on jax_enable_x64"
            )
