"""What the threads of a warp, and the blocks of a cluster, do together in traced code.

The instructions are those of the PTX ISA: `shfl.sync`, `mapa` and `barrier.cluster`.
"""

from llvmlite import ir
from numba.core.targetconfig import ConfigStack

from ..aliases import Int, IRValue, Number, Ptr
from ..jit import Emitter
from ..tracing import Value, as_type, current, traced
from .memory import address_of, barrier, in_space, with_side_effect

_WORD, _LONG = ir.IntType(32), ir.IntType(64)


def is_at_least(major: int) -> bool:
    """Tell whether code is being emitted for a GPU of this generation or a later one."""
    e = current.emitter
    return bool(e and e.on_gpu and ConfigStack().top().compute_capability[0] >= major)


def _as_long(e: Emitter, x: Value) -> IRValue:
    width = getattr(x.type, "bitwidth", 1)
    return e.builder.zext(e.builder.bitcast(x.value, ir.IntType(width)), _LONG)


def _emit_shuffle(e: Emitter, x: Value, mask: int, scratch: Ptr, thread: Int) -> Value:
    b, width, whole = e.builder, getattr(x.type, "bitwidth", 1), _as_long(e, x)
    signature, found = ir.FunctionType(_WORD, [_WORD]), _LONG(0)
    assembly = ir.InlineAsm(signature, f"shfl.sync.bfly.b32 $0, $1, {mask}, 31, -1;", "=r,r", True)
    for shift in map(_LONG, range(0, width, 32)):
        word = b.call(assembly, [b.trunc(b.lshr(whole, shift), _WORD)], attrs=("convergent",))
        found = b.or_(found, b.shl(b.zext(word, _LONG), shift))
    return Value(x.type, b.bitcast(b.trunc(found, ir.IntType(width)), x.value.type))


@traced(_emit_shuffle)
def shuffle(x: Number, mask: int, scratch: Ptr, thread: int) -> Number:
    """Return the real number of the thread `thread ^ mask`. All threads of the block must call.

    Only the simulator uses the scratch, which has an element of that dtype for each thread.
    """
    scratch[thread] = x
    barrier()
    found = scratch[thread ^ mask]
    barrier()
    return x.dtype.type(found)


def store_in_block(rank: Value, shared: Value, offset: Value, x: Value) -> None:
    """Store into the shared memory of another block of the cluster."""
    e, width = current.emitter, max(x.type.bitwidth, 8)
    address = e.builder.trunc(in_space(e, address_of(e, shared, offset), 3), _WORD)
    assembly = (
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, $0, $1; "
        f"st.shared::cluster.b{width} [at], $2; }}"
    )
    bits = e.builder.trunc(_as_long(e, x), _LONG if width == 64 else _WORD)
    args = address, e.builder.trunc(as_type(e, rank, rank.type), _WORD), bits
    with_side_effect(e, assembly, "r,r,l," if width == 64 else "r,r,r,", *args)


def arrive_in_cluster(orders_memory: bool = True) -> None:
    """Tell the cluster's other threads that this one has come so far."""
    how = "release" if orders_memory else "relaxed"
    with_side_effect(current.emitter, f"barrier.cluster.arrive.{how};", "")


def wait_in_cluster() -> None:
    """Wait until all threads of the cluster have arrived."""
    with_side_effect(current.emitter, "barrier.cluster.wait;", "")
