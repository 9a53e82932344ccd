"""A table's files, and the folders of sharded ones."""
