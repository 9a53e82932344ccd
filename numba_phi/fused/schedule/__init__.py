"""Turn a graph into launches."""
