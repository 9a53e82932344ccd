"""Functions of arrays that Numba lacks on a GPU, written as bodies for every target."""

from typing import Any

import numpy as np

from ..aliases import KernelArray, Number


def amax(a: KernelArray) -> Number:
    if a.size == 0:
        raise ValueError("an empty array has no maximum")
    best = a.flat[0]
    for x in a.flat:
        best = np.maximum(best, x)
    return best


def amin(a: KernelArray) -> Number:
    if a.size == 0:
        raise ValueError("an empty array has no minimum")
    best = a.flat[0]
    for x in a.flat:
        best = np.minimum(best, x)
    return best


def interp(x: Number, xp: KernelArray, fp: KernelArray) -> Number:
    """Interpolate in float64, as `np.interp` does for one finite or NaN `x` and finite points."""
    if len(xp) == 0 or len(xp) != len(fp):
        raise ValueError("interp: xp and fp must have one length, and not be empty")
    at, low, high = np.float64(x), 0, len(xp) - 1
    if at <= xp[low] or at >= xp[high]:
        return np.float64(fp[high if at >= xp[high] else low])
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if xp[middle] <= at else (low, middle)
    slope = (np.float64(fp[high]) - fp[low]) / (np.float64(xp[high]) - xp[low])
    return slope * (at - xp[low]) + fp[low]


METHODS = {"max": amax, "min": amin}
FUNCTIONS: dict[Any, Any] = {
    np.max: amax,
    np.amax: amax,
    np.min: amin,
    np.amin: amin,
    np.interp: interp,
}
