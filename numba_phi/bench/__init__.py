"""The tour, the benchmark and the accuracy report behind `python -m numba_phi`."""
