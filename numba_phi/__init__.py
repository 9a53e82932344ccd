"""Write GPU kernels as plain Python functions, and use PaddlePaddle's PHI operators built on them.

The examples assume `import numpy as np` and `import numba_phi as phi`.
"""

import functools as _functools
import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from . import device, lazy
from .core import adapters as _adapters
from .core import dispatch as _dispatch
from .core import saved as _saved
from .core.backend import backend
from .core.generator import Generator, seed
from .core.tensor import Meta
from .custom.operator import Operator
from .fused.kernel import FusedKernel
from .kernels.box_coder import box_coder
from .kernels.cross_entropy import cross_entropy
from .kernels.cvm import cvm, cvm_grad
from .kernels.flatten import flatten, flatten_grad, flatten_with_xshape
from .kernels.flip import flip, flip_grad
from .kernels.fused_seqpool_cvm import fused_seqpool_cvm, fused_seqpool_cvm_grad
from .kernels.grid_sample import grid_sample
from .kernels.nms import nms
from .kernels.norms import layer_norm, rms_norm
from .kernels.partial_concat import partial_concat, partial_concat_grad
from .kernels.partial_sum import partial_sum, partial_sum_grad
from .kernels.poisson import poisson, poisson_grad
from .kernels.polygamma import digamma, polygamma, polygamma_grad
from .kernels.prior_box import prior_box
from .kernels.psroi_pool import psroi_pool
from .kernels.psroi_pool_grad import psroi_pool_grad
from .kernels.roi_align import roi_align
from .kernels.softmax import log_softmax, softmax
from .kernels.tril_triu import tril, tril_grad, tril_triu, tril_triu_grad, triu, triu_grad
from .ops.transfer import to_device, to_numpy
from .sparse.box.box_sparse import pull_box_sparse, push_box_sparse
from .sparse.box.optimizers import SparseAdagrad, SparseAdam
from .sparse.box.table import SparseTable
from .user.elementwise import ElementwiseKernel
from .user.for_range import ForRange
from .user.plain_kernel import Kernel
from .user.reduce_kernel import ReduceKernel
from .user.scan_kernel import ScanKernel

if _TYPE_CHECKING:
    from . import distributed, nn, optim, testing  # noqa: F401

__version__ = "0.3.0"

__all__ = [
    "ElementwiseKernel",
    "ForRange",
    "FusedKernel",
    "Generator",
    "Kernel",
    "Meta",
    "Operator",
    "ReduceKernel",
    "ScanKernel",
    "SparseAdagrad",
    "SparseAdam",
    "SparseTable",
    "backend",
    "box_coder",
    "cross_entropy",
    "cvm",
    "cvm_grad",
    "device",
    "digamma",
    "flatten",
    "flatten_grad",
    "flatten_with_xshape",
    "flip",
    "flip_grad",
    "fused_seqpool_cvm",
    "fused_seqpool_cvm_grad",
    "grid_sample",
    "layer_norm",
    "lazy",
    "log_softmax",
    "nms",
    "partial_concat",
    "partial_concat_grad",
    "partial_sum",
    "partial_sum_grad",
    "poisson",
    "poisson_grad",
    "polygamma",
    "polygamma_grad",
    "prior_box",
    "psroi_pool",
    "psroi_pool_grad",
    "pull_box_sparse",
    "push_box_sparse",
    "rms_norm",
    "roi_align",
    "seed",
    "softmax",
    "to_device",
    "to_numpy",
    "tril",
    "tril_grad",
    "tril_triu",
    "tril_triu_grad",
    "triu",
    "triu_grad",
]
_restore = _saved.restore
_saved.publish(globals())


def __getattr__(name: str) -> _Any:
    """Import `nn`, `optim`, `distributed` or `testing` at first use, since three load PyTorch."""
    if name not in ("distributed", "nn", "optim", "testing"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return _importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name == "torch":
            error.msg = f'phi.{name} needs PyTorch: in a clone of numba_phi, pip install ".[torch]"'
        raise


@_functools.cache
def _interop(module: str) -> _Any:
    return _importlib.import_module(f"{__name__}.interop.{module}")


def _adapter(module: str) -> _adapters.Loader:
    return lambda cls: _interop(module).adapter_for(cls)


def _torch_ops() -> _Any:
    from .interop.torch import torch_ops  # `torch.compile` follows a statement, but not importlib

    return torch_ops


_adapters.loaders["torch", "Tensor"] = _adapter("torch.torch_arrays")
_adapters.loaders["jaxlib", "ArrayImpl"] = _adapter("jax.jax_arrays")
_adapters.loaders["jax", "Tracer"] = _adapter("jax.jax_arrays")
_adapters.loaders["paddle", "Tensor"] = _adapter("paddle_ops")
_adapters.loaders["xarray", "DataArray"] = _adapter("xarray_arrays")
_adapters.loaders["cupy", "ndarray"] = _adapter("cupy_arrays")
_adapters.loaders["dask", "Array"] = _adapter("dask_arrays")
_adapters.loaders["numba", "ManagedNDArray"] = _adapter("managed_arrays")
_adapters.loaders["numba", "MappedNDArray"] = _adapter("managed_arrays")
_adapters.protocols["__dlpack__"] = _adapter("foreign_arrays")
_adapters.protocols["__cuda_array_interface__"] = _adapter("foreign_arrays")
_dispatch.hooks.torch_ops, _dispatch.hooks.interop = _torch_ops, _interop
