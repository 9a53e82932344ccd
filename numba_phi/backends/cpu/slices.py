"""A loop for the CPU that pauses after a slice of time, so that Python can see Ctrl-C.

Nothing tells how long an index takes. So the loop runs batches of indices and reads the clock
between them: a batch grows while it stays quick, and starts again from one index when not.
"""

import ctypes
import sys
from collections.abc import Callable

from llvmlite import binding, ir
from numba.core import cgutils

from ...compiler.aliases import IRBuilder, IRValue

_SLICE_NS, _QUICK_NS = 50_000_000, 100_000
_GROWTH, _MAX_BATCH = 8, 4096
_CLOCK, _TIME_UTC = "numba_phi_timespec_get", 1
_INT, _LONG = ir.IntType(32), ir.IntType(64)

if sys.platform == "win32":
    _timespec_get = ctypes.CDLL("ucrtbase")._timespec64_get
else:
    _timespec_get = ctypes.CDLL(None).timespec_get
binding.add_symbol(_CLOCK, ctypes.cast(_timespec_get, ctypes.c_void_p).value)


def _nanoseconds(b: IRBuilder) -> IRValue:
    time = cgutils.alloca_once(b, ir.LiteralStructType([_LONG, _INT, _INT]))
    signature = ir.FunctionType(_INT, [time.type, _INT])
    b.call(cgutils.get_or_insert_function(b.module, signature, _CLOCK), [time, _INT(_TIME_UTC)])
    seconds, rest = (b.load(cgutils.gep_inbounds(b, time, 0, k)) for k in (0, 1))
    return b.add(b.mul(seconds, _LONG(10**9)), b.sext(rest, _LONG))


def emit_loop(
    b: IRBuilder, start: IRValue, stop: IRValue, body: Callable[[IRValue], None]
) -> IRValue:
    """Emit `body(i)` for i from `start` until `stop` or a pause, and return the first i not run."""

    def smaller(x: IRValue, y: IRValue) -> IRValue:
        return b.select(b.icmp_signed("<", x, y), x, y)

    def is_within(limit: int, since: IRValue) -> IRValue:
        return b.icmp_unsigned("<", b.sub(now, since), _LONG(limit))  # false if time went back

    began = _nanoseconds(b)
    position, batch, last = (cgutils.alloca_once_value(b, x) for x in (start, _LONG(1), began))
    again, done = b.append_basic_block("batch"), b.append_basic_block("paused")
    b.branch(again)
    b.position_at_end(again)
    first, size = b.load(position), b.load(batch)
    end = b.add(first, smaller(size, b.sub(stop, first)))
    with cgutils.for_range(b, end, first) as loop:
        body(loop.index)
    now, larger = _nanoseconds(b), smaller(b.mul(size, _LONG(_GROWTH)), _LONG(_MAX_BATCH))
    b.store(b.select(is_within(_QUICK_NS, b.load(last)), larger, _LONG(1)), batch)
    b.store(end, position)
    b.store(now, last)
    b.cbranch(b.and_(b.icmp_signed("<", end, stop), is_within(_SLICE_NS, began)), again, done)
    b.position_at_end(done)
    return end
