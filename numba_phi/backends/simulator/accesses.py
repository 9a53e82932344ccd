"""How a simulated thread reads, writes and updates the elements of arrays."""

from typing import Any

import numpy as np

from ...compiler.binding import array_at
from ...compiler.body.interpreter import Accesses, Step
from ...compiler.faults import OutOfBounds
from ...compiler.rules.scalars import Interpreted
from . import memory
from .threads import Thrown, running


class ThreadAccesses(Accesses):
    """Unless they are `watched`, accesses only check their bounds, which is much quicker."""

    def __init__(self, watched: bool) -> None:
        self.watch = memory.watch if watched else None

    def step(self, verb: str, name: str, place: str) -> Step:
        checked = super().step(verb, name, place)

        def access(array: np.ndarray, index: Interpreted, *value: Interpreted) -> Any:
            try:
                return checked(array, index, *value)
            except OutOfBounds as error:
                thread = running.thread
                error.args = (f"{thread.name}: {error}",)
                thread.block.grid.report(error)
                thread.block.grid.has_strayed = True
            return _astray(array, index, *value)

        def read(array: np.ndarray, index: Interpreted) -> Any:
            try:
                return array[index]
            except (IndexError, OverflowError):
                pass
            return access(array, index)

        def write(array: np.ndarray, index: Interpreted, value: Interpreted) -> None:
            try:
                array[index] = value
                return
            except (IndexError, OverflowError):
                pass
            access(array, index, value)

        quick: Step = write if verb == "writes" else read

        def watched(*args: Interpreted) -> Any:
            return (quick if running.thread.block.grid.checker.is_spent else access)(*args)

        return watched if self.watch else quick


def _astray(array: Interpreted, index: Interpreted, *value: Interpreted) -> Any:
    """Go on as a GPU does where the address is still in the array. Elsewhere memory holds zeros."""
    if isinstance(array, tuple):  # whose index Numba checks
        raise Thrown(IndexError("tuple index out of range"))
    if isinstance(array, np.flatiter):
        array, index = array.base.flatten()[:0], 0
    parts = index if isinstance(index, tuple) else (index,)
    numbers = [isinstance(part, int | np.integer) for part in parts]
    target = None
    if all(numbers) and array.size:
        axes = zip(map(int, parts), array.shape, array.strides, strict=False)
        address = array.ctypes.data + sum((k + n * (k < 0)) * stride for k, n, stride in axes)
        low, high = np.lib.array_utils.byte_bounds(array)
        if len(parts) == array.ndim and low <= address <= high - array.itemsize:
            target = array_at(address, (), (), array.dtype)
    if target is None:
        shape = [max(n, 1) for n in array.shape]
        inside = tuple(0 if is_number else x for x, is_number in zip(parts, numbers, strict=True))
        target = np.zeros_like(np.broadcast_to(np.zeros((), array.dtype), shape)[inside])
    if value:
        target[...] = value[0]
    return target[()]


def field(label: str, name: str, record: np.void, *value: Interpreted) -> Interpreted:
    """Read or write a record's field. One that is an array or a record is only viewed."""
    view, verb = memory.as_array(record)[name], "reads"
    if value:
        before = view.tobytes()
        view[...] = np.asarray(value[0]).astype(view.dtype)
        verb = "keeps" if view.tobytes() == before else "writes"
    if value or not (view.ndim or view.dtype.names):
        memory.watch(view, ..., verb, label)
    return view[()]
