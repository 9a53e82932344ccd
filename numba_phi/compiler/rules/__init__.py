"""What each operation on scalars means, and its derivative."""
