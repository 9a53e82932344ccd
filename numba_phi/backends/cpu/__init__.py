"""The CPU, where a pool of threads runs compiled loops."""
