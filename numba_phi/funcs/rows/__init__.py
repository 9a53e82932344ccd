"""Rows that are folded and then used, in one launch."""
