"""The binding for JAX."""
