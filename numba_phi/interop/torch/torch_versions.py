"""Which version of a kernel's body a graph runs, since what the body reads may change.

`torch.compile` first holds the body that it saw, which a CUDA graph can replay, and a guard
notices a change. The next graph *follows* the kernel: each run asks for the present version, and
saves that for its backward pass. So does a graph with no guards, such as an exported program.
"""

import array
import contextlib
import secrets
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...ops.op import Op
from . import torch_private
from .torch_private import GraphGuard

AnyKernel: TypeAlias = Any

_ENOUGH_GRAPHS = 4  # of a function. From then on all its kernels follow, well within the limit of 8
_changed: weakref.WeakSet[AnyKernel] = weakref.WeakSet()  # under a graph that held their body
_guards: dict[object, GraphGuard] = {}
_numbers: weakref.WeakKeyDictionary[Op, int] = weakref.WeakKeyDictionary()
_ops: weakref.WeakValueDictionary[int, Op] = weakref.WeakValueDictionary()


class _Version(array.array):
    """The memory of a tensor that names an `Op`, and keeps it alive."""

    op: Op


def present(kernel: AnyKernel) -> Op:
    return kernel._present().op


def version_of(op: Op) -> Tensor:
    version = _Version("q", [_numbers.setdefault(op, secrets.randbits(63))])
    version.op = _ops[version[0]] = op
    return torch.frombuffer(version, dtype=torch.int64)


def op_of(version: Tensor) -> Op:
    if (op := _ops.get(version.item())) is None:
        raise ReferenceError("a kernel has changed, and the body of its forward pass is gone")
    return op


def is_live(op: Op) -> bool:
    """Tell whether an operator is that of a kernel's present version."""
    return getattr(op.owner.kernel(), "_version", None) is op.owner


def follows(kernel: AnyKernel) -> bool:
    """Tell whether the graph that is being made has to follow a live kernel."""
    if (earlier := torch_private.earlier_compilations()) is not None:
        return bool(earlier and kernel in _changed) or (
            earlier >= _ENOUGH_GRAPHS and bool(_changed)
        )
    # `torch.func.linearize` keeps the values of the forward pass, so it must keep the body too.
    is_traced = torch_private.mode_is_tracing() and torch_private.dual_level() < 0
    return is_traced or torch.compiler.is_exporting()


def guard(kernel: AnyKernel, name: object, fits: Callable[[Op], bool]) -> None:
    """Let `torch.compile` run the graph only while the present `Op` fits. A name is one test."""

    def holds() -> bool:
        with contextlib.suppress(Exception):  # which the new compilation then reports
            if fits(present(kernel)):
                return True
        _changed.add(kernel)
        return False

    if torch_private.earlier_compilations() is not None:
        text = f"the kernel {kernel._name}, or something that it reads, has changed"
        _guards.setdefault(name, GraphGuard(holds, text)).add_to_graph()
