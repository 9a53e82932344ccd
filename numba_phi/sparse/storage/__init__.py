"""A table's rows: where they lie, how they grow, and how they are saved."""
