"""Scatters: a sort of the indices, and then sums of the terms of each."""
