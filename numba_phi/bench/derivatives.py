"""Measure each function's derivative over the whole range of floats, against mpmath.

Run it as `python -m numba_phi.bench.derivatives`, which takes the default backend.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import numpy.typing as npt

import numba_phi as phi

from .exact import polygamma, ulp_errors

POINTS = 4000
_BITS = 2300  # enough to add any two float64 exactly


class Derivative(NamedTuple):
    body: Callable[..., Any]
    partials: Callable[..., Any]  # for mpmath's numbers: one, or one for each argument
    limit: int = 4  # the error that we promise, in ulp
    size: Callable[..., Any] = lambda *xs: 0  # the least number in whose ulp that is measured


def _psi(n: int, x: mp.mpf) -> mp.mpf:
    return mp.fsum(polygamma(n, float(x), 40)[:2])


def _psi_size(n: int, x: mp.mpf) -> float:
    return polygamma(n, float(x), 40)[2]


def _share(base: mp.mpf) -> Callable[..., Any]:
    def first(gap: mp.mpf) -> mp.mpf:
        return 1 / (1 + base ** max(min(-gap, 2000), -2000))

    return lambda a, b: (first(a - b), first(b - a))


def _bell(x: mp.mpf) -> mp.mpf:
    return 2 / mp.sqrt(mp.pi) * mp.exp(-min(x * x, 2000))


def _sinc(x: mp.mpf) -> mp.mpf:
    with mp.workprec(_BITS):
        return (mp.cospi(x) - mp.sincpi(x)) / x


def _remainder(rounded: Callable[[mp.mpf], mp.mpf]) -> Callable[..., Any]:
    return lambda a, b: (1, -rounded(mp.fdiv(a, b, prec=_BITS)))


def _norm(a: mp.mpf, b: mp.mpf) -> tuple[mp.mpf, mp.mpf]:
    return a / mp.hypot(a, b), b / mp.hypot(a, b)


def _angle(a: mp.mpf, b: mp.mpf) -> tuple[mp.mpf, mp.mpf]:
    return b / (a * a + b * b), -a / (a * a + b * b)


CASES = {
    "a * b": Derivative(lambda a, b: a * b, lambda a, b: (b, a)),
    "a / b": Derivative(lambda a, b: a / b, lambda a, b: (1 / b, -a / b / b)),
    "a % b": Derivative(lambda a, b: a % b, _remainder(mp.floor)),
    "fmod": Derivative(lambda a, b: math.fmod(a, b), _remainder(int)),
    "remainder": Derivative(lambda a, b: math.remainder(a, b), _remainder(mp.nint)),
    "a ** b": Derivative(lambda a, b: a**b, lambda a, b: (b * a**b / a, a**b * mp.log(a)), 8),
    "x ** 3": Derivative(lambda x: x**3, lambda x: 3 * x * x),
    "x ** -2": Derivative(lambda x: x**-2, lambda x: -2 / x**3),
    "square": Derivative(lambda x: np.square(x), lambda x: 2 * x),
    "reciprocal": Derivative(lambda x: np.reciprocal(x), lambda x: -1 / x / x),
    "sqrt": Derivative(lambda x: math.sqrt(x), lambda x: 0.5 / mp.sqrt(x)),
    "cbrt": Derivative(lambda x: math.cbrt(x), lambda x: 1 / (3 * mp.cbrt(x * x)), 16),
    "hypot": Derivative(lambda a, b: math.hypot(a, b), _norm, 8),
    "abs(complex)": Derivative(lambda a, b: abs(complex(a, b)), _norm, 8),
    "exp": Derivative(lambda x: math.exp(x), mp.exp),
    "exp2": Derivative(lambda x: math.exp2(x), lambda x: 2**x * mp.ln2),
    "expm1": Derivative(lambda x: math.expm1(x), lambda x: mp.exp(max(x, -2000))),
    "log": Derivative(lambda x: math.log(x), lambda x: 1 / x),
    "log2": Derivative(lambda x: math.log2(x), lambda x: 1 / x / mp.ln2),
    "log10": Derivative(lambda x: math.log10(x), lambda x: 1 / x / mp.ln10),
    "log1p": Derivative(lambda x: math.log1p(x), lambda x: 1 / (1 + x)),
    "log(a, b)": Derivative(
        lambda a, b: math.log(a, b),
        lambda a, b: (1 / a / mp.log(b), -mp.log(a) / mp.log(b) ** 2 / b),
        8,
    ),
    "logaddexp": Derivative(lambda a, b: np.logaddexp(a, b), _share(mp.e), 8),
    "logaddexp2": Derivative(lambda a, b: np.logaddexp2(a, b), _share(mp.mpf(2)), 8),
    "sin": Derivative(lambda x: math.sin(x), mp.cos),
    "cos": Derivative(lambda x: math.cos(x), lambda x: -mp.sin(x)),
    "tan": Derivative(lambda x: math.tan(x), lambda x: mp.sec(x) ** 2, 16),
    "asin": Derivative(lambda x: math.asin(x), lambda x: 1 / mp.sqrt(1 - x * x)),
    "acos": Derivative(lambda x: math.acos(x), lambda x: -1 / mp.sqrt(1 - x * x)),
    "atan": Derivative(lambda x: math.atan(x), lambda x: 1 / (1 + x * x)),
    "atan2": Derivative(lambda a, b: math.atan2(a, b), _angle, 16),
    "angle": Derivative(lambda a, b: np.angle(complex(b, a)), _angle, 16),
    "sinh": Derivative(lambda x: math.sinh(x), mp.cosh),
    "cosh": Derivative(lambda x: math.cosh(x), mp.sinh),
    "tanh": Derivative(lambda x: math.tanh(x), lambda x: mp.sech(min(abs(x), 2000)) ** 2, 16),
    "asinh": Derivative(lambda x: math.asinh(x), lambda x: 1 / mp.hypot(1, x), 8),
    "acosh": Derivative(lambda x: math.acosh(x), lambda x: 1 / mp.sqrt(x * x - 1)),
    "atanh": Derivative(lambda x: math.atanh(x), lambda x: 1 / (1 - x * x)),
    "erf": Derivative(lambda x: math.erf(x), _bell, 8),
    "erfc": Derivative(lambda x: math.erfc(x), lambda x: -_bell(x), 8),
    "sinc": Derivative(lambda x: np.sinc(x), _sinc, 16, lambda x: (abs(x) > 1) / x),
    "lgamma": Derivative(
        lambda x: math.lgamma(x), lambda x: _psi(0, x), 32, lambda x: _psi_size(0, x)
    ),
    "gamma": Derivative(
        lambda x: math.gamma(x),
        lambda x: mp.gamma(x) * _psi(0, x),
        48,
        lambda x: mp.gamma(x) * _psi_size(0, x),
    ),
    "digamma": Derivative(lambda x: phi.digamma(x), lambda x: _psi(1, x), 36),
    "degrees": Derivative(lambda x: math.degrees(x), lambda x: 180 / mp.pi),
    "radians": Derivative(lambda x: math.radians(x), lambda x: mp.pi / 180),
    "ldexp": Derivative(lambda x: math.ldexp(x, 70), lambda x: 2**70),
    "frexp": Derivative(lambda x: math.frexp(x)[0], lambda x: mp.ldexp(1, -mp.frexp(x)[1])),
    "1 / (1 + exp(-x))": Derivative(
        lambda x: 1 / (1 + math.exp(-x)), lambda x: mp.sech(min(abs(x), 2000) / 2) ** 2 / 4, 16
    ),
}


def points(dtype: npt.DTypeLike, count: int, seed: int) -> np.ndarray:
    """Draw from every binade, from where functions level off, from near 1, and from the ends."""
    rng, info, share = np.random.default_rng(seed), np.finfo(dtype), count // 4
    ends = [info.smallest_subnormal, info.tiny, info.max]
    sizes = [
        np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 1e-3, 2 * share - len(ends))),
        np.exp2(rng.uniform(-4, math.log2(info.maxexp), share + share // 2)),
        1 + rng.choice([-1, 1], share // 2) * np.exp2(rng.uniform(-info.nmant, -1, share // 2)),
        ends,
    ]
    x = rng.permutation(np.concatenate(sizes))
    return (x * rng.choice([-1, 1], x.size)).astype(dtype)


def _exact(case: Derivative, point: tuple[float, ...]) -> Iterator[tuple[float, float, float]]:
    """Yield each partial derivative as `exact.polygamma` gives a value, or else NaN."""
    xs = list(map(mp.mpf, point))
    partials = case.partials(*xs)
    for partial in partials if isinstance(partials, tuple) else [partials]:
        high = math.nan if mp.im(partial) else float(mp.mpf(mp.re(partial)))
        low = float(mp.re(partial) - high) if math.isfinite(high) else 0.0
        yield high, low, max(abs(high), abs(float(case.size(*xs))))


def worst(name: str, dtype: npt.DTypeLike, count: int) -> tuple[float, list[float]]:
    """Return the largest error in ulp, and its point, among those whose value is a normal float."""
    case = CASES[name]
    kernel = phi.ElementwiseKernel(case.body)
    xs = np.array([points(dtype, count, k) for k in range(case.body.__code__.co_argcount)])
    sizes = abs(kernel(*xs))
    xs = xs[:, (sizes >= np.finfo(dtype).tiny) & (sizes < math.inf)]
    with mp.workdps(60):
        wanted = np.array([list(_exact(case, point)) for point in xs.T.tolist()]).swapaxes(0, 1)
    pairs = zip(kernel.grad(*xs, out_grad=1.0), wanted, strict=True)
    errors = np.max([np.where(np.isnan(x[:, 0]), 0, ulp_errors(got, x)) for got, x in pairs], 0)
    return errors.max(), xs[:, errors.argmax()].tolist()


def main() -> None:
    print("| Function | limit | float32 | float64 |\n|---|---|---|---|")
    for name, case in CASES.items():
        errors = (f"{worst(name, dtype, POINTS)[0]:.1f}" for dtype in ("float32", "float64"))
        print(f"| `{name}` | {case.limit} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
