"""The classes that make a kernel of a user's function."""
