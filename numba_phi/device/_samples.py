"""The samples of `phi.lazy`, as rules (see `compiler.rules.scalars`).

They use only operations that IEEE 754 rounds exactly, and a user's kernel fuses no others. So
every backend gives the same bits, and no coefficient or order of operations here may ever change.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..compiler.rules import rules
from ..compiler.rules.arithmetic import takes
from ..compiler.rules.scalars import (
    FLOAT32,
    INT64,
    UINT64,
    Scalar,
    Scalars,
    cast,
    constant,
    fused,
    libm,
    library,
    reinterpret,
    require,
    select,
    when,
)
from ._philox import philox

Distribution = Callable[[Scalar], Scalar]  # from 32 bits to a float32, or from 64 to a float64
MAX_DRAWS = 1 << 20  # of each distribution, for one element

# With L = -log2(4 u (1 - u)), the normal quantile over 2u - 1 is smooth in L (see `_normal`). These
# are Chebyshev fits of it, each in powers of its argument less the number in front.
_SINGLE_CENTRE = 6, (
    2.6797619, 0.221583777, -0.00496077058, -6.22352004e-05, 3.48729111e-05, -3.39823471e-06,
    1.01928328e-07, 1.57858328e-08, -2.26437671e-09, 7.86245706e-11, 7.84530937e-12,
    -8.57857989e-13, 2.45279815e-14,
)  # fmt: skip
_SINGLE_TAIL = 23, (  # from L = 16 on
    5.41998352, 0.123916581, -0.0013333084, 2.81692722e-05, -7.33716691e-07, 2.12665877e-08,
    -6.69759837e-10, 1.65356618e-11,
)  # fmt: skip
_DOUBLE_CENTRE = 4.5, (
    2.3366377366998123, 0.23548599431364725, -0.004090817189624769, -0.0003509030025949597,
    6.109145769944305e-05, -3.130418554930929e-06, -2.168840950026832e-07, 4.618594254341453e-08,
    -2.17422776972921e-09, -2.1802686019764e-10, 3.818426512797628e-11, -1.3357476576175926e-12,
    -2.2920845415474707e-13, 3.179402661197299e-14, -6.489066477225174e-16, -2.35316669152229e-16,
    2.6495564038597388e-17, -7.619905018695078e-20, -2.542622487642032e-19, 2.073031135653875e-20,
    1.1018695465101358e-21, -2.265218221322993e-22, -6.53893434157786e-25, 1.0163587398936378e-24,
)  # fmt: skip
_DOUBLE_MIDDLE = 4, (  # in the root of L, from 3 on
    4.475361754080206, 1.1845369520554958, 0.004466265282020444, -0.0024900405178386415,
    0.00129097002619206, -0.0007220539126475108, 0.0003583239793685342, -0.0001280428658870793,
    1.9827119149205105e-05, 9.502708245926404e-06, -8.0563008501487e-06, 2.5547162197951627e-06,
    -5.955886144804374e-08, -3.1319601495523e-07, 1.4188242628606384e-07, -2.1638631714735177e-08,
    -7.449116185249421e-09, 5.541850705804146e-09, -1.4878025616217199e-09, -2.987493309472625e-11,
    1.7410191464667572e-10, -4.653975441274355e-11, 9.573938631602028e-13,
)  # fmt: skip
_DOUBLE_TAIL = 6, (  # in the root of L, from 5 on
    6.852127665945403, 1.1895394027255897, -0.000133016390596078, -0.00017665269332995572,
    5.1949418462047186e-05, -1.1205820195887208e-05, 2.1469873280683807e-06,
    -3.9274797016343026e-07, 7.571434082217022e-08, -1.874541871321489e-08, 6.740926608850424e-09,
    -2.9375063713268063e-09, 1.2635740397794147e-09, -4.858879219620382e-10,
    1.4787671328455824e-10, -2.809049438445124e-11, 2.0440008564612894e-12,
)  # fmt: skip
_SINGLE_LOG = 1, (  # log2(m) / (m - 1), for m within a factor of sqrt(2) of 1
    1.442695, -0.721347468, 0.480910753, -0.360693268, 0.287903261, -0.239169881, 0.216078226,
    -0.205861881, 0.123109685,
)  # fmt: skip
_DOUBLE_LOG = 0, tuple(2.8853900817779268 / k for k in range(1, 22, 2))  # 2 atanh(s) / (s ln 2)


def _polynomial(x: Scalar, centre: float, coefficients: Sequence[float]) -> Scalar:
    x, last = x - centre, constant(coefficients[-1], x.dtype)

    def step(total: Scalar, term: float) -> Scalar:
        return fused(total, x, term) if x.dtype == FLOAT32 else total * x + term

    return functools.reduce(step, coefficients[-2::-1], last)


def _float_dtype(bits: Scalar) -> np.dtype:
    return np.dtype(f"f{bits.dtype.itemsize}")


def _log2(x: Scalar) -> Scalar:
    signed, digits = np.dtype(f"i{x.dtype.itemsize}"), np.finfo(x.dtype).nmant
    bits = reinterpret(x, signed)
    exponent = (bits - int(x.dtype.type(math.sqrt(0.5)).view(signed))) >> digits
    m, whole = reinterpret(bits - (exponent << digits), x.dtype), cast(exponent, x.dtype)
    if x.dtype == FLOAT32:
        return whole + (m - 1) * _polynomial(m, *_SINGLE_LOG)
    s = (m - 1) / (m + 1)
    return whole + s * _polynomial(s * s, *_DOUBLE_LOG)


def uniform(bits: Scalar) -> Scalar:
    """Return `(k + 0.5) / 2**n`, where k is the highest n bits, and n is 23 or 52."""
    dtype = _float_dtype(bits)
    digits, one = np.finfo(dtype).nmant, int(dtype.type(1).view(bits.dtype))
    from_one = reinterpret(bits >> (8 * dtype.itemsize - digits) | one, dtype)
    return from_one - (1 - 0.5 ** (digits + 1))


def normal(bits: Scalar) -> Scalar:
    """Return the normal quantile of `(k + 0.5) / 2**n`, where n is 32 or 52."""
    dtype = _float_dtype(bits)
    k, n = (bits, 32) if dtype == FLOAT32 else (cast(bits >> 12, INT64), 52)
    is_low = k < 2 ** (n - 1)
    twice = select(is_low, k, k ^ (2**n - 1)) << 1  # twice the nearer tail's k
    tails, centred = (cast(each, dtype) * 0.5**n for each in (twice | 1, twice ^ (2**n - 1)))
    depth = -_log2(tails * (centred + 1))

    def beyond() -> Scalar:
        if dtype == FLOAT32:
            return _polynomial(depth, *_SINGLE_TAIL)
        root = libm("sqrt", depth)
        return select(root < 5, *(_polynomial(root, *x) for x in (_DOUBLE_MIDDLE, _DOUBLE_TAIL)))

    end, centre = (16, _SINGLE_CENTRE) if dtype == FLOAT32 else (9, _DOUBLE_CENTRE)
    ratio = when(depth < end, lambda: _polynomial(depth, *centre), beyond)
    return select(is_low, -centred, centred) * ratio


DISTRIBUTIONS = {"uniform": uniform, "normal": normal}


def per_block(dtype: np.dtype) -> int:
    """Return the number of elements that share a Philox block."""
    return 16 // dtype.itemsize


def _block(dtype: np.dtype, seed: Scalar, offset: Scalar, position: Scalar) -> Scalars:
    """Return the bits of the elements that share a block with the one at this position."""
    subsequence = cast(position, UINT64) >> (per_block(dtype) // 2)
    words = library(philox, seed, subsequence, offset)
    if dtype == FLOAT32:
        return words
    return tuple(cast(words[k], UINT64) << 32 | cast(words[k + 1], UINT64) for k in (0, 2))


def block_of_samples(
    distribution: Distribution, dtype: np.dtype, seed: Scalar, offset: Scalar, position: Scalar
) -> Scalars:
    return tuple(map(distribution, _block(dtype, seed, offset, position)))


def sample(
    distribution: Distribution, dtype: np.dtype, seed: Scalar, offset: Scalar, position: Scalar
) -> Scalar:
    bits, bit = _block(dtype, seed, offset, position), 1
    while len(bits) > 1:
        pairs = zip(bits[::2], bits[1::2], strict=True)
        bits, bit = tuple(select((position & bit) == 0, *pair) for pair in pairs), 2 * bit
    return distribution(bits[0])


def _draw(number: int, name: str) -> Callable[[Scalars, Scalar], Scalar]:
    def draw(draws: Scalars, k: Scalar) -> Scalar:
        takes("iu", k)
        (seed, offset, position, example), k = draws, cast(k, UINT64)
        require(k < MAX_DRAWS, ValueError, f"{name}: k must be in [0, 2**20)")
        offset = offset + (k + number * MAX_DRAWS) * 4
        return sample(DISTRIBUTIONS[name], example.dtype, seed, offset, position)

    draw.__name__ = name
    return draw


rules.DRAWS.update({name: _draw(number, name) for number, name in enumerate(DISTRIBUTIONS)})
