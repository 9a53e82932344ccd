"""Compile, cache and launch. No other folder imports Numba or the CUDA driver."""
