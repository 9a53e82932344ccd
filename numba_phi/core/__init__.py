"""Array views and their adapters, dtypes, the device context and the random generator."""
