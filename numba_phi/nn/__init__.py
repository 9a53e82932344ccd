"""Embedding layers for PyTorch, whose ids are raw 64-bit values with no vocabulary."""

from ..core.saved import publish as _publish
from . import pooling as _pooling  # noqa: F401 (it offers itself to `fused_seqpool_cvm`)
from .layers import Embedding, EmbeddingBag, SparseEmbedding

__all__ = ["Embedding", "EmbeddingBag", "SparseEmbedding"]
_publish(globals())
