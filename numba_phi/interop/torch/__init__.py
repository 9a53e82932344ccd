"""The binding for PyTorch."""
