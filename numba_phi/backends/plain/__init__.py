"""Ordinary `@cuda.jit` kernels: launch them on a GPU, or simulate and check them."""
