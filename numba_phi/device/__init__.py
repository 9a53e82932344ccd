"""Scalar functions for your own `cuda.jit`, `njit`, `ElementwiseKernel` or `ForRange` code.

They also run as plain Python, which is how Numba's simulator calls them.

>>> round(float(phi.device.polygamma(1.0, 1)), 6)
1.644934
"""

from ..compiler.aliases import Float, Int
from ..compiler.jit import checked_device_function, double_precision
from ..core.saved import publish as _publish
from . import _philox
from ._poisson import poisson_quantile
from ._polygamma import polygamma

__all__ = ["philox", "poisson_quantile", "polygamma", "uniform"]

_philox_block, _uniform = _philox.philox, _philox.uniform


@checked_device_function
def philox(seed: int, subsequence: int, offset: int) -> tuple[Int, Int, Int, Int]:
    """Return the four uint32 words that follow cuRAND's `curand_init(seed, subsequence, offset)`.

    `offset` counts words, and must be a multiple of 4.

    >>> [int(word) for word in phi.device.philox(0, 0, 0)]
    [1713891541, 3781805453, 3159862348, 2600524760]
    """
    if offset % 4:
        raise ValueError("philox: offset must be a multiple of 4, so give 4 * k for block k")
    return _philox_block(seed, subsequence, offset)


@double_precision
@checked_device_function
def uniform(seed: int, index: int, offset: int) -> Float:
    """Return the float64 in (0, 1) that `poisson` uses for element `index` at a seed and offset.

    `offset` must be a multiple of 4.

    >>> round(float(phi.device.uniform(0, 0, 0)), 6)
    0.399046
    """
    if offset % 4:
        raise ValueError("uniform: offset must be a multiple of 4, so give 4 * k for draw k")
    return _uniform(seed, index, offset)


_publish(globals())
