"""The loops that run a body over tensors, as in PHI's `funcs`."""
