"""Operands that take no memory, for an `ElementwiseKernel`, a `ReduceKernel` or a `ScanKernel`.

Each takes the broadcast shape of the other arguments, or its own `shape`, and has no part in type
promotion. A random one is a value: it has the same samples in every call that takes it.

>>> phi.ElementwiseKernel(lambda x, i: x * i)([5.0, 5.0, 5.0], phi.lazy.index()).tolist()
[0.0, 5.0, 10.0]
"""

from collections.abc import Sequence as _Sequence

from .core.generator import AnyGenerator as _Generator
from .user import lazy as _lazy

__all__ = ["draws", "index", "normal", "uniform"]

_Shape = int | _Sequence[int] | None


def index(axis: int | None = None, *, shape: _Shape = None) -> _lazy.Lazy:
    """Stand for each element's coordinate along an axis, or its row-major position, as an int64.

    >>> eye = phi.ElementwiseKernel(lambda i, j: i == j)
    >>> eye(phi.lazy.index(0, shape=(2, 2)), phi.lazy.index(1)).tolist()
    [[True, False], [False, True]]
    """
    return _lazy.index(axis, shape)


def uniform(*, generator: _Generator = None, shape: _Shape = None) -> _lazy.Lazy:
    """Stand for independent samples that are uniform in (0, 1).

    >>> dropout = phi.ElementwiseKernel(lambda x, u, p: x / (1 - p) if u >= p else 0.0)
    >>> dropout(np.ones(4), phi.lazy.uniform(generator=phi.Generator(1)), 0.75).tolist()
    [4.0, 0.0, 0.0, 0.0]
    """
    return _lazy.random("uniform", generator, shape)


def normal(*, generator: _Generator = None, shape: _Shape = None) -> _lazy.Lazy:
    """Stand for independent samples of the standard normal distribution.

    >>> variance = phi.ReduceKernel("mean")(lambda z: z * z)
    >>> round(float(variance(phi.lazy.normal(generator=phi.Generator(1), shape=1000))), 1)
    1.0
    """
    return _lazy.random("normal", generator, shape)


def draws(*, generator: _Generator = None, shape: _Shape = None) -> _lazy.Lazy:
    """Stand for many samples in each element: `d.uniform(k)` and `d.normal(k)`, for k < 2**20.

    >>> dice = phi.ElementwiseKernel(lambda d: int(6 * d.uniform(0)) + int(6 * d.uniform(1)) + 2)
    >>> dice(phi.lazy.draws(generator=phi.Generator(1), shape=3)).tolist()
    [11, 7, 3]
    """
    return _lazy.random("draws", generator, shape)
