"""A GPU, and the CUDA driver."""
