"""Which bytes of the arrays from `cuda.device_array` or `cuda.Out` have never been written.

The simulator notes each write that it sees. Others, such as NumPy's to an array of Numba's
simulator, show because a new array starts with a mark in every word.
"""

import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...compiler.binding import array_at
from .session import current_session

_MARK = np.uint32(0x7FFDA3C9).tobytes()  # NaN in a float32 or a float64, and huge in an integer
_MOST_BYTES = 64 << 20  # a larger array is left alone, since pages that nothing touches are free


class NewArray:
    def __init__(self, span: range) -> None:
        self.span, self._is_written = span, np.zeros(len(span), bool)

    def _flags(self, start: int, stop: int) -> np.ndarray:
        return self._is_written[max(start - self.span.start, 0) : stop - self.span.start]

    def note_write(self, start: int, stop: int) -> None:
        self._flags(start, stop)[:] = True

    def is_unwritten(self, start: int, value: bytes) -> bool:
        is_marked = value == _MARK * (len(value) // len(_MARK))
        return is_marked and not self._flags(start, start + len(value)).any()


_live: set[NewArray] = set()


def track(array: np.ndarray, owner: np.ndarray) -> None:
    """In a session that checks, mark a new array, whose memory lasts as long as `owner`."""
    span, session = range(*byte_bounds(array)), current_session()
    is_fit = array.size and len(span) <= _MOST_BYTES and not array.dtype.hasobject
    if is_fit and session and session.is_checking:
        marks = np.frombuffer(_MARK * (len(span) // len(_MARK) + 1), np.uint8, len(span))
        array_at(span.start, marks.shape, marks.strides, marks.dtype)[:] = marks
        _live.add(new := NewArray(span))
        weakref.finalize(owner, _live.discard, new)


def among(start: int, stop: int) -> list[NewArray]:
    """List the new arrays that have any of these addresses."""
    return [x for x in _live.copy() if x.span.start < stop and start < x.span.stop]


def note_write(start: int, stop: int) -> None:
    for each in among(start, stop):
        each.note_write(start, stop)
