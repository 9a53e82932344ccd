"""The embedding table: its hash index, its optimizers and its files."""
