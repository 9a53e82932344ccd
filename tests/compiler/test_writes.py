"""Which arrays a `ForRange` body may write."""

import math

import numba
import numpy as np
import pytest

import numba_phi as phi
from numba_phi.backends.cpu.target import CPU
from numba_phi.compiler.body.entry import ArgumentType, Entry, UserFunction
from numba_phi.compiler.body.snapshot import Snapshot
from numba_phi.compiler.compilers import cuda


def direct(i, m, x, out, scale):
    total = m[i, 0]
    total += m[i][1]
    out[i] = math.sqrt(total) * scale + len(x) + x.size + m[i].sum()


def through_a_view(i, m, x, out, scale):
    row = m[i]
    row[0] = x[i]


def through_a_loop(i, m, x, out, scale):
    for k, row in enumerate(m):
        row[1:][0] = x[k]


def either(i, m, x, out, scale):
    (x if scale else out)[i] = m[i, 0]


def in_a_tuple(i, m, x, out, scale):
    for each in x, out:
        each.flat[i] = 0


def _copy(source, target, i=0):
    target[i] = source[i]


def _row(m, i):
    return m[i]


_compiled_copy = numba.njit(_copy)


def atomic(i, m, x, out, scale):
    cuda.atomic.add(out, 0, x[i])


@pytest.mark.parametrize(
    ("body", "written"),
    [
        (direct, {2}),
        (through_a_view, {0}),
        (through_a_loop, {0}),
        (either, {1, 2}),
        (in_a_tuple, {1, 2}),
        (lambda i, m, x, out, scale: _copy(x, out, i), {2}),
        (lambda i, m, x, out, scale: _copy(x, _row(m, i)), {0}),
        (lambda i, m, x, out, scale: _compiled_copy(m[i], x), {1}),
        (lambda i, m, x, out, scale: x.fill(0), {1}),
        (lambda i, m, x, out, scale: _copy(target=x, source=out), {1}),
        (lambda i, m, *rest: _copy(m[0], rest[1]), {1, 2}),
        (lambda i, m, x, out, scale: m[i, 0] + x[i], set()),
    ],
)
def test_it_is_exact_for_ordinary_bodies(body, written):
    args = [ArgumentType(np.dtype("f4"), ndim) for ndim in (2, 1, 1, None)]
    entry = Entry(UserFunction(Snapshot(body)), CPU, [ArgumentType(np.dtype("i8")), *args])
    assert {position - 1 for position in entry.summary.written} == written


def test_an_atomic_update_is_a_write(device):
    x, out = np.ones(3, "f4"), np.zeros(1, "f4")
    phi.ForRange(atomic)(3, np.ones((3, 2)), x, out, 1.0)
    assert out == 3  # only an array that is written comes back from the GPU
