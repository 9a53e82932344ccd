"""Users' kernels as records of the operator table, for the tests of the frameworks."""

import math

import numpy as np
import scipy.special

import numba_phi as phi
from operator_table import Op
from support import FLOATS, sample

snake = phi.ElementwiseKernel(lambda x, a, p=1.0: x + p * math.sin(a * x) ** 2 / a)
_pair = phi.ElementwiseKernel(lambda x, a, i: (x * a + i, math.exp(x)))
_NAMES = "sum", "mean", "prod", "max", "min", "logsumexp"


def _record(name, call, reference):
    def arrays(shape, dtype):
        return [sample(shape, dtype, 0, 0.5, 2), sample((shape[-2], 1), dtype, 1, 0.5, 2)]

    return Op(name, call, reference, FLOATS, arrays, (2, 3, 4))


def _reduction(name):
    kernel = phi.ReduceKernel(name)(lambda x, a: x * x * a)
    fold = scipy.special.logsumexp if name == "logsumexp" else getattr(np, name)
    return _record(name, lambda *xs: kernel(*xs, axis=1), lambda x, a: fold(x * x * a, axis=1))


def _scan(name, ufunc, exclusive):
    kernel = phi.ScanKernel(name)(lambda x, a: x * x * a)

    def reference(x, a):
        if exclusive:
            return ufunc.accumulate(x * x * a, 1)[:, :-1]
        return ufunc.accumulate((x * x * a)[..., ::-1], -1)[..., ::-1]

    def call(x, a):
        return (
            kernel(x, a, axis=1, exclusive=True)[:, 1:] if exclusive else kernel(x, a, reverse=True)
        )

    return _record(f"scan_{name}{'_exclusive' * exclusive}", call, reference)


def _then(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


def _recurrence(x, a):
    totals = [x[:, 0]]
    for t in range(1, x.shape[1]):
        totals.append(totals[-1] * a[t] * x[:, t] + x[:, t])
    return np.stack(totals, 1)


_last, _running = (
    cls(_then, (1.0, 0.0))(lambda x, a: (a * x, x)) for cls in (phi.ReduceKernel, phi.ScanKernel)
)
KERNELS = [
    _record("snake", lambda x, a: snake(x, a, p=0.5), lambda x, a: x + np.sin(a * x) ** 2 / a / 2),
    _record(
        "pair",
        lambda x, a: _pair(x, a, phi.lazy.index(1)),
        lambda x, a: (x * a + np.arange(3)[:, None], np.exp(x)),
    ),
    *map(_reduction, _NAMES),
    _record(
        "own_reduction", lambda *xs: _last(*xs, axis=1)[1], lambda *xs: _recurrence(*xs)[:, -1]
    ),
    _record("own_scan", lambda *xs: _running(*xs, axis=1)[1], _recurrence),
    _scan("max", np.maximum, True),
    *(_scan("sum", np.add, exclusive) for exclusive in (False, True)),
    *(_scan("logsumexp", np.logaddexp, exclusive) for exclusive in (False, True)),
]
