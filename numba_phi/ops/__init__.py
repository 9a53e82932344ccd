"""`Op`, and the plans through which each call of one runs."""
