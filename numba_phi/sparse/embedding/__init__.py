"""The table behind `Embedding` and `EmbeddingBag`."""
