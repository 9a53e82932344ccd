"""The simulator, which interprets a GPU's kernels and finds their races."""
