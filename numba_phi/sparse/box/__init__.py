"""`SparseTable`, with its pull, its push and its optimizers."""
