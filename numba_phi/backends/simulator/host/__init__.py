"""Stand in for a GPU and its driver, so that the host code of a Numba project runs unchanged."""
