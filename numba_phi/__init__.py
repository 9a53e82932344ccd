"""PaddlePaddle's PHI kernels in pure Python, for GPUs, Numba's CUDA simulator and CPUs."""

import importlib as _importlib

from . import device
from .core import kinds as _kinds
from .core.backend import backend
from .core.generator import Generator, seed
from .funcs.elementwise import ElementwiseKernel
from .funcs.for_range import ForRange
from .funcs.transfer import to_device, to_numpy
from .kernels.box_coder import box_coder
from .kernels.cvm import cvm, cvm_grad
from .kernels.flatten import flatten, flatten_grad, flatten_with_xshape
from .kernels.flip import flip, flip_grad
from .kernels.fused_seqpool_cvm import fused_seqpool_cvm, fused_seqpool_cvm_grad
from .kernels.partial_concat import partial_concat, partial_concat_grad
from .kernels.partial_sum import partial_sum, partial_sum_grad
from .kernels.poisson import poisson, poisson_grad
from .kernels.polygamma import digamma, polygamma, polygamma_grad
from .kernels.prior_box import prior_box
from .kernels.psroi_pool import psroi_pool
from .kernels.psroi_pool_grad import psroi_pool_grad
from .kernels.tril_triu import tril, tril_grad, tril_triu, tril_triu_grad, triu, triu_grad
from .sparse.box_sparse import pull_box_sparse, push_box_sparse
from .sparse.optimizers import SparseAdagrad, SparseAdam
from .sparse.table import SparseTable

__version__ = "0.1.0"

__all__ = [
    "ElementwiseKernel",
    "ForRange",
    "Generator",
    "SparseAdagrad",
    "SparseAdam",
    "SparseTable",
    "backend",
    "box_coder",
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
    "seed",
    "to_device",
    "to_numpy",
    "tril",
    "tril_grad",
    "tril_triu",
    "tril_triu_grad",
    "triu",
    "triu_grad",
]


def _adapter(module: str) -> _kinds.ArrayKind:
    return _importlib.import_module(f"{__name__}.interop.{module}").KIND


_kinds.register("torch", "Tensor", lambda: _adapter("torch_arrays"))
_kinds.register("cupy", "ndarray", lambda: _adapter("cupy_arrays"))
