"""Read and make DLPack capsules. The structs are those of `dlpack.h`, version 1."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..backends.gpu import driver
from ..core import dtypes
from ..core.adapters import HOST
from ..core.tensor import Shape, contiguous_strides

Producer: TypeAlias = Any  # an array of any library
Version = tuple[int, int]

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
LEGACY_STREAM, NO_STREAM = 1, -1
VERSION = 1, 0
_READ_ONLY, _IS_COPIED = 1, 2
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BFLOAT = 4


def _code(dtype: np.dtype) -> int:
    return _BFLOAT if dtype == dtypes.BFLOAT16 else _CODES[dtype.kind]


_DTYPES = {(_code(dtype), 8 * dtype.itemsize, 1): dtype for dtype in dtypes.ALL}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_int32),
        ("minor", c_int32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Memory(NamedTuple):
    """An array's elements. They stay valid while `owner` lives."""

    address: int
    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype
    device: int | str
    writable: bool
    owner: Any

    def as_numpy(self, writable: bool) -> np.ndarray:
        """View the elements as bits. Unless they are on the host, the array must not be read."""
        bits = dtypes.bits_dtype(self.dtype.itemsize)
        if not self.address:
            return np.empty(self.shape, bits)
        layout = {"shape": self.shape, "strides": self.strides, "typestr": bits.str, "version": 3}
        interface = {**layout, "data": (self.address, not writable)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


def _opened(capsule: object) -> tuple[Any, int]:
    """Return the tensor in a capsule, and its flags."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_in(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise TypeError(f"__dlpack__ must give an unused capsule, got one named {name!r}")
    managed = _Versioned.from_address(_pointer_in(capsule, name))
    if managed.major != VERSION[0]:
        raise TypeError(f"DLPack version {managed.major} is not supported")
    return managed.tensor, managed.flags


def address_in(capsule: object) -> int:
    tensor, _ = _opened(capsule)
    return (tensor.data or 0) + tensor.byte_offset


def borrow(x: Producer) -> Memory:
    """Take an array's memory. On a GPU, its producer makes the default stream wait for it.

    We keep the capsule unused, so that its own destructor calls the producer's deleter.
    """
    device_type, device_id = x.__dlpack_device__()
    if device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise TypeError(f"an array must be on the host or on a CUDA device, got {device_type!r}")
    on_gpu = device_type in (CUDA, CUDA_MANAGED)
    options = {"stream": LEGACY_STREAM} if on_gpu else {}
    try:
        capsule = x.__dlpack__(**options, max_version=VERSION)
    except TypeError:  # a producer from before version 1
        capsule = x.__dlpack__(**options)
    tensor, flags = _opened(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(f"DLPack's dtype {tensor.code} of {tensor.bits} bits is not supported")
    if device_type == CUDA_MANAGED:  # whose id is always 0
        device_id = driver.device_of(address_in(capsule))
    shape = tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else contiguous_strides(shape)
    return Memory(
        address_in(capsule),
        shape,
        tuple(step * dtype.itemsize for step in steps),
        dtype,
        int(device_id or 0) if on_gpu else HOST,
        not flags & (_READ_ONLY | _IS_COPIED),
        (x, capsule),
    )


def device_of(memory: Memory) -> tuple[int, int]:
    return (CUDA, memory.device) if isinstance(memory.device, int) else (CPU, 0)


def export(memory: Memory, max_version: Version | None) -> Any:
    """Make a capsule through NumPy, whose deleter is in C and safe on any thread and at exit.

    An old capsule cannot say that it is read-only.
    """
    is_versioned = max_version is not None and max_version[0] >= 1 and np.__version__[:4] != "2.0."
    array: Any = memory.as_numpy(memory.writable or not is_versioned)
    capsule = array.__dlpack__(max_version=VERSION) if is_versioned else array.__dlpack__()
    tensor, _ = _opened(capsule)
    tensor.device_type, tensor.device_id = device_of(memory)
    tensor.code = _code(memory.dtype)
    if not memory.address:
        tensor.data = None
    return capsule
