"""Find, count, merge and route keys."""
